import os
import subprocess
import sys
from pathlib import Path

import pytest

from cenn.errors import CennError
from cenn.files import atomic
from cenn.files.atomic import atomic_path, remove_partial_files

posix_only = pytest.mark.skipif(os.name != "posix", reason="Uses modes, pipes or signals.")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(atomic, "RETRY_DELAYS_SECONDS", (0, 0))


def write_file(path, text):
    with atomic_path(path) as temporary_path:
        temporary_path.write_text(text)


def write_directory(path, text):
    with atomic_path(path) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / "chunk").write_text(text)


def fail_renames(monkeypatch, error_type, call_indices):
    replace, indices = Path.replace, iter(range(100))

    def replace_or_fail(source, target):
        if next(indices) in call_indices:
            raise error_type
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)


@posix_only
@pytest.mark.parametrize(("write", "member"), [(write_file, ""), (write_directory, "chunk")])
def test_link_target_is_replaced_and_keeps_its_mode(write, member):
    write("private/a", "old")
    Path("private/a").chmod(0o700)
    Path("link").symlink_to("private/a")
    write("link", "new")
    assert Path("link").is_symlink()
    assert Path("private/a", member).read_text() == "new"
    assert Path("private/a").stat().st_mode & 0o777 == 0o700


@posix_only
def test_pipe_is_not_replaced():
    os.mkfifo("pipe")
    with pytest.raises(CennError, match="expected a regular file"):
        write_file("pipe", "new")
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("failed_indices", [[0], [1], [1, 2]])
def test_failed_swap_restores_old_directory(monkeypatch, failed_indices):
    write_directory("store", "old")
    fail_renames(monkeypatch, OSError, failed_indices)
    with pytest.raises(OSError):
        write_directory("store", "new")
    assert Path("store").exists() == (len(failed_indices) == 1)
    remove_partial_files([Path("store")])
    assert [path.name for path in Path().iterdir()] == ["store"]
    assert Path("store/chunk").read_text() == "old"


def test_permission_error_is_retried_a_limited_number_of_times(monkeypatch):
    fail_renames(monkeypatch, PermissionError, [0, 1, 3, 4, 5])
    write_file("a", "first")
    with pytest.raises(PermissionError):
        write_file("a", "second")
    assert [path.read_text() for path in Path().iterdir()] == ["first"]


@pytest.mark.parametrize("write", [write_file, write_directory])
def test_data_is_flushed_before_rename(monkeypatch, write):
    calls = []
    monkeypatch.setattr(
        os, "fsync", lambda file: calls.append((os.fstat(file).st_size, Path("a").exists()))
    )
    write("a", "text")
    assert calls == [(4, False)]


@posix_only
def test_sigterm_removes_temporary_file():
    script = """
import signal
from cenn.files.atomic import atomic_path

with atomic_path("a") as path:
    path.touch()
    signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 143
    assert not list(Path().iterdir())
