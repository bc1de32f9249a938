"""Tests of the kernel cache, run in subprocesses that share a copy of the `jit` module."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cenn.kernels.runtime import jit

CALLEE = """
from cenn.kernels.runtime.jit import kernel

@kernel
def get_offset():
    return {}
"""
CALLER = """
from cenn.kernels.callee import get_offset
from cenn.kernels.runtime.jit import kernel

def make_scaler(factor):
    return kernel(lambda value: factor * value + get_offset())
"""
PROGRAM = """
import sys
from cenn.kernels.caller import make_scaler
kernels = [make_scaler(int(factor)) for factor in sys.argv[1:]]
print([(k(1), k(0.5)) for k in kernels], sum(len(k.stats.cache_misses) for k in kernels))
"""


@pytest.fixture
def kernel_directory(tmp_path):
    directory = tmp_path / "cenn" / "kernels"
    (directory / "runtime").mkdir(parents=True)
    (directory.parent / "__init__.py").touch()
    shutil.copy(jit.__file__, directory / "runtime")
    (directory / "callee.py").write_text(CALLEE.format(100))
    (directory / "caller.py").write_text(CALLER)
    return directory


def start_process(kernel_directory: Path, *factors, **environment):
    command = [sys.executable, "-B", "-c", PROGRAM, *map(str, factors)]
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    options = {"cwd": kernel_directory.parents[1], "env": inherited | environment, "text": True}
    return subprocess.Popen(command, stdout=subprocess.PIPE, **options)


def read_stdout(process):
    return process.communicate()[0].strip()


def test_cache_is_shared_between_processes_and_invalidated_by_changes(kernel_directory):
    concurrent_processes = start_process(kernel_directory, 2), start_process(kernel_directory, 4)
    assert list(map(read_stdout, concurrent_processes)) == ["[(102, 101.0)] 2", "[(104, 102.0)] 2"]
    assert read_stdout(start_process(kernel_directory, 4, 2)) == "[(104, 102.0), (102, 101.0)] 0"

    (kernel_directory / "callee.py").write_text(CALLEE.format(200))
    assert read_stdout(start_process(kernel_directory, 2)) == "[(202, 201.0)] 2"

    for file in kernel_directory.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert read_stdout(start_process(kernel_directory, 2)) == "[(202, 201.0)] 2"


def test_cache_recompiles_corrupt_machine_code(kernel_directory):
    read_stdout(start_process(kernel_directory, 2))
    for file in kernel_directory.rglob("*.nbc"):
        with file.open("r+b") as stream:
            stream.seek(256)
            stream.write(bytes(512))
    assert read_stdout(start_process(kernel_directory, 2)) == "[(102, 101.0)] 2"
    assert read_stdout(start_process(kernel_directory, 2)) == "[(102, 101.0)] 0"


def test_kernel_runs_without_writable_cache_directory(kernel_directory):
    # Unlike permissions, a regular file at the directory's path also blocks the superuser.
    blocker = kernel_directory / "__pycache__"
    blocker.touch()
    unwritable_paths = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], str(blocker))
    assert read_stdout(start_process(kernel_directory, 2, **unwritable_paths)) == "[(102, 101.0)] 2"
