"""Help text and value conversion, for every command."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from cenn.cli import COMMANDS, app
from cenn.cli.options import join_range_values

LEAF_COMMANDS = [*sorted(COMMANDS.keys() - {"classify"}), "classify train", "classify predict"]


def parse_arguments(name, *arguments):
    group = typer.main.get_command(app)
    command = group.get_command(typer.Context(group), name)
    with command.make_context(name, join_range_values(list(arguments))) as context:
        return context.params


@pytest.mark.parametrize("command", ["", "classify", *LEAF_COMMANDS])
def test_help_contains_no_python_syntax(cli, command):
    result = cli(*command.split(), "--help")
    assert (result.status, result.err) == (0, "")
    assert result.out.startswith(f"Usage: cenn {command}")
    assert re.findall(r"[{}<>]|\[\[|\.{4}|\w\[|[a-z]\.{3}", result.out) == []


@pytest.mark.parametrize(
    ("command", "expected_entries"),
    [
        ("edges", ["Usage: cenn edges [OPTIONS] INPUT...", "--format png|tiff|npy|zarr|svg"]),
        ("evaluate", ["Usage: cenn evaluate [OPTIONS] MAPS... GROUND_TRUTH", "--tolerance NUMBER"]),
        ("templates", ["Usage: cenn templates [OPTIONS] [NAME]", "NAME"]),
        ("forecast", ["FILE", "--column TEXT", "--horizon N", "-o, --output PATH"]),
    ],
)
def test_help_shows_conventional_metavars(cli, command, expected_entries):
    first_column = [line.strip().split("  ")[0] for line in cli(command, "-h").out.splitlines()]
    assert set(expected_entries) <= set(first_column)


def test_help_shows_bounds_in_words(cli):
    text = " ".join(cli("forecast", "-h").out.split())
    assert "[default: 1; at least 1]" in text and "[from 1 to 1024]" in text


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run --device tpu", "--device must be one of cpu, cuda, but got 'tpu'."),
        ("edges --workers 0", "--workers must be an integer (from 1 to 1024), but got '0'."),
        ("edges --workers 1025", "--workers must be an integer (from 1 to 1024), but got '1025'."),
        ("classify train --seed x", "--seed must be an integer (at least 0), but got 'x'."),
        ("evaluate --thresholds 1.5", "--thresholds must be an integer, but got '1.5'."),
        ("edges --width wide", "--width must be a number, but got 'wide'."),
        (
            "edges --range 0 x",
            "--range must be auto, or two finite numbers with LOW < HIGH such as --range 0 4095, "
            "but got '0 x'.",
        ),
    ],
)
def test_invalid_value_error_names_option_value_and_expectation(cli, command, expected):
    result = cli(*command.split())
    assert (result.status, result.out, result.err) == (2, "", f"error: {expected}\n")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("edges -o out", "Missing argument 'INPUT'."),
        ("learn images", "Missing argument 'TARGETS'."),
        ("edges in", "Missing option '--output' / '-o'."),
    ],
)
def test_missing_parameter_is_named_as_in_help(cli, command, expected):
    result = cli(*command.split())
    assert result.status == 2 and expected in result.err


def test_unreadable_path_is_rejected(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root can read any file
    result = cli("edges", tmp_path, "-o", tmp_path / "out")
    assert result.status == 2
    assert f"INPUT must be a readable path, but got {str(tmp_path)!r}." in result.err


def test_values_are_converted_to_annotated_types():
    undecodable = "caf\udce9.png"
    options = "-o out --range -1 2e3 --method RK4 --layer 0 --cell 1,2 --cell 3,4 --repeat"
    values = parse_arguments("run", "not", "a.png", undecodable, *options.split())
    expected = {
        "template": "not",
        "inputs": [Path("a.png"), Path(undecodable)],
        "output": "out",
        "value_range": (-1.0, 2000.0),
        "method": "rk4",
        "layer": 0,
        "cell": ["1,2", "3,4"],
        "repeat": True,
        "animate": False,
        "device": "cpu",
        "dt": None,
    }
    assert repr({name: values[name] for name in expected}) == repr(expected)


def test_parsing_imports_neither_pydantic_nor_numpy():
    script = (
        "import atexit, sys; from cenn.cli import main;"
        "atexit.register(lambda: print(sorted({'pydantic', 'numpy'} & sys.modules.keys())));"
        "main(['edges', 'in', '--format', 'png', '--width', '2'])"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Missing option '--output'" in process.stderr
    assert process.stdout.strip() == "[]"
