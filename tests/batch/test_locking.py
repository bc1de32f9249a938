import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cenn.batch import make_plan, run_plan
from cenn.errors import UsageError
from cenn.files.atomic import atomic_path
from tests.batch.operations import Invert

LOCK_SCRIPT = """
from pathlib import Path
from cenn.batch.locking import lock_output

with lock_output(Path("out"), None, "other", print):
    print("locked", flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def input_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Image.new("L", (4, 3)).save(f"{name}.bmp")


def start_run(white, source, output="out", **options):
    return run_plan(make_plan(Invert(white), [Path(source)], output, **options))


def list_outputs():
    return sorted(path.name for path in Path("out").iterdir())


@pytest.mark.parametrize("output", ["out", "out/a.png"])
def test_run_with_other_settings_stops_until_first_ends(output):
    first = start_run(255, "a.bmp", output)
    next(first)
    with pytest.raises(UsageError, match="Another run is writing"):
        list(start_run(99, "a.bmp", output, overwrite=True))
    list(first)
    assert np.asarray(Image.open("out/a.png")).max() == 255
    list(start_run(99, "a.bmp", output, overwrite=True))
    assert set(list_outputs()) <= {".cenn-record", "a.png"}


@pytest.mark.parametrize("output", ["out", "out/a.png"])
def test_output_written_since_planning_is_not_replaced(output):
    first, second = start_run(255, "a.bmp", output), start_run(99, "a.bmp", output)
    list(first)
    with pytest.raises(UsageError, match="--overwrite"):
        list(second)
    assert np.asarray(Image.open("out/a.png")).max() == 255


def test_runs_to_different_files_do_not_conflict():
    first = start_run(255, "a.bmp", "out/a.png")
    next(first), list(start_run(99, "a.bmp", "out/b.png")), list(first)
    assert list_outputs() == ["a.png", "b.png"]


def test_run_keeps_temporary_files_of_active_run_with_same_settings():
    first = start_run(255, "a.bmp")
    next(first)
    with atomic_path("out/b.png") as temporary_path:
        temporary_path.touch()
        list(start_run(255, "b.bmp"))
        assert temporary_path.exists()
    list(first)


def test_killed_run_leaves_no_blocking_lock():
    Path("out").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LOCK_SCRIPT], text=True, **pipes) as process:
        assert process.stdout.readline() == "locked\n"
        with pytest.raises(UsageError, match="Another run is writing"):
            list(start_run(255, "a.bmp"))
        process.kill()
    list(start_run(255, "a.bmp"))
    assert list_outputs() == [".cenn-record", "a.png"]
