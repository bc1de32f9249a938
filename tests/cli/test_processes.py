"""Behaviour that needs a separate process to observe, or that is specific to other platforms."""

import errno
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from PIL import Image

from cenn.cli.console import COMPILATION_MESSAGE

SAMPLES = Path(__file__).parents[2] / "datasets" / "samples"

# The script records Numba's own compilation events, so it also detects a silently bypassed cache.
COMPILATION_SCRIPT = """
import shlex, sys
from numba.core import event
from cenn.cli import main

with event.install_recorder("numba:run_pass") as passes:
    for command in sys.argv[1:]:
        try:
            main(shlex.split(command))
        except SystemExit as error:
            assert error.code == 0
print(sorted({item.data["qualname"] for _, item in passes.buffer}))
"""
THREAD_COUNT_SCRIPT = """
import typer
from cenn.cli.options import Workers
{}

def print_thread_counts(workers: Workers = None):
    import scipy.linalg, threadpoolctl
    from cenn.kernels.runtime.threads import get_worker_count
    pools = threadpoolctl.threadpool_info()
    print({{get_worker_count(), *(pool["num_threads"] for pool in pools)}})

typer.run(print_thread_counts)
"""


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Image.open(SAMPLES / "coffee.jpg").resize((90, 60)).save("in/a.png")


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | environment,
        check=True,
    )


def test_second_process_compiles_no_kernel():
    commands = "edges in --binary", "edges in --model second-order", "run hole_fill in"
    arguments = [f"{command} -o out --overwrite" for command in commands]
    run_python("-c", COMPILATION_SCRIPT, *arguments)
    second_process = run_python("-c", COMPILATION_SCRIPT, *arguments)
    assert second_process.stdout.strip() == "[]"
    assert COMPILATION_MESSAGE not in second_process.stderr


def test_compilation_script_detects_uncached_kernel():
    script = COMPILATION_SCRIPT.replace(
        "    for command", "    __import__('numba').njit(lambda: 1)()\n    for command"
    )
    assert "lambda" in run_python("-c", script).stdout


@pytest.mark.parametrize("preamble", ["", "import numpy"])
def test_workers_option_limits_blas_regardless_of_import_order(preamble):
    environment = {"OPENBLAS_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2"}
    assert (
        run_python(
            "-c", THREAD_COUNT_SCRIPT.format(preamble), "--workers", "1", **environment
        ).stdout.strip()
        == "{1}"
    )


def test_piped_output_is_utf8_with_legacy_code_page():
    Path("Łódź").mkdir()
    Path("Łódź/BSR/BSDS500").mkdir(parents=True)
    process = run_python("-m", "cenn", "fetch", "bsds500", "-o", "Łódź", PYTHONIOENCODING="cp1252")
    assert process.stdout.strip() == str(Path("Łódź/BSR"))
    assert "Arbeláez" in process.stderr


@pytest.mark.parametrize(
    "command",
    [
        ("edges", "in", "-o", "locked/out", "--model", "classic"),
        ("edges", "in", "-o", "locked/a.png", "--model", "classic"),
        ("forecast", "a.csv", "--column", "a", "-o", "locked/new/a.csv"),
        ("fetch", "bsds500", "-o", "locked", "--url", "file:///nowhere"),
    ],
)
def test_unwritable_directory_is_probed_once(cli, monkeypatch, command):
    """Windows reports such a directory as writable, so `tempfile` would retry indefinitely."""
    Path("locked").mkdir()
    denied_paths, real_open = [], os.open

    def open_or_deny(path, *arguments, **options):
        if "locked" in Path(path).parts:
            denied_paths.append(path)
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", open_or_deny)
    monkeypatch.setattr(
        tempfile, "_get_candidate_names", lambda: pytest.fail("tempfile was called")
    )
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: pytest.fail("tempfile was called"))
    result = cli(*command)
    assert (result.status, len(denied_paths)) == (1, 1)
    assert "Cannot write to" in result.err


def test_output_directory_is_excluded_from_inputs_ignoring_case(cli, monkeypatch):
    """Emulate a case-insensitive file system, on which `realpath` does not normalize case."""
    Path("in/out").mkdir()
    if not Path("in/OUT").exists():
        Path("in/OUT").symlink_to("out")
    monkeypatch.setattr(os.path, "realpath", lambda path, **_: os.path.abspath(path))  # noqa: PTH100
    for _ in range(2):
        assert cli("edges", "in", "-o", "in/OUT", "--model", "classic", "--overwrite").status == 0
    assert [path.name for path in Path("in/out").rglob("*.png")] == ["a.png"]
