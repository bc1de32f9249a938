"""Atomic file writes, so that neither a concurrent reader nor a crash observes a partial file."""

import atexit
import hashlib
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from cenn.errors import CennError
from cenn.files.signals import exit_on_sigterm
from cenn.typing import StrPath

BACKUP_SUFFIX = ".old.part"
# On Windows, a rename fails while a virus scanner or an indexer has the file open.
RETRY_DELAYS_SECONDS = (0.01, 0.05, 0.2, 1.0)


@contextmanager
def atomic_path(path: StrPath, *, flush: bool = True) -> Iterator[Path]:
    """Yield a hidden temporary path, and rename it to `path` if the block does not raise.

    The caller may create a file or a directory there. The name ends in `.part`, so that the
    partial output of a killed process is not mistaken for a result.

    Args:
        path: The destination. If it is a symbolic link, its target is replaced. An existing
            destination keeps its permissions.
        flush: Whether the data reaches the disk before the rename, so that a power failure leaves
            either the old or the new content.

    Raises:
        CennError: If `path` is a device, a socket or a pipe.
    """
    target = _follow_link(Path(path))
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise CennError(f"Cannot write to {path}: expected a regular file, not a device or a pipe.")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{_hash_name(target)}.{os.urandom(6).hex()}.part")
    # The process may exit while another thread is still inside this block.
    remove_temporary_path = atexit.register(partial(remove_path, temporary_path))
    with exit_on_sigterm():
        try:
            yield temporary_path
            if flush:
                _flush_files(temporary_path)
            _replace_path(temporary_path, target)
        except OSError as error:
            if error.errno and error.filename in (None, str(temporary_path)):
                raise OSError(error.errno, error.strerror, str(path)) from error
            raise
        finally:
            remove_temporary_path()
            atexit.unregister(remove_temporary_path)


def validate_writable(path: Path) -> None:
    """Raise `CennError` if `path` cannot be created, so that a long job can fail early."""
    target = _follow_link(path)
    existing_path = next(filter(os.path.exists, (target, *target.absolute().parents)), target)
    is_file = existing_path == target and not target.is_dir()
    directory = existing_path.parent if is_file else existing_path
    # `tempfile` is avoided because on Windows it retries a permission error indefinitely.
    probe_path = directory / f".{os.urandom(6).hex()}.part"
    try:
        probe_path.touch()
        probe_path.unlink()
    except OSError as error:
        raise CennError(f"Cannot write to {path}: {error.strerror}.") from None


def remove_partial_files(paths: Iterable[Path]) -> None:
    """Remove the temporary files that killed processes left while writing `paths`.

    A directory that was moved aside, and whose replacement never arrived, is moved back.
    """
    targets_by_directory: dict[Path, dict[str, Path]] = defaultdict(dict)
    for target in map(_follow_link, paths):
        targets_by_directory[target.parent][_hash_name(target)] = target
    for directory, targets_by_hash in targets_by_directory.items():
        for partial_path in directory.glob(".*.part"):
            if owner := targets_by_hash.get(partial_path.name.split(".")[1]):
                with suppress(OSError):
                    _restore_or_remove(partial_path, owner)


def remove_path(path: Path) -> None:
    """Remove the file, link or directory tree at `path`, if there is one."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _follow_link(path: Path) -> Path:
    return path.resolve() if path.is_symlink() else path


def _hash_name(path: Path) -> str:
    """Return a short hash of `path.name`, which may be too long to extend with a suffix."""
    return hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]


def _flush_files(path: Path) -> None:
    for file_path in filter(Path.is_file, (path, *path.rglob("*"))):
        with file_path.open("r+b") as file:  # Windows flushes only a writable descriptor.
            os.fsync(file.fileno())


def _replace_path(source: Path, target: Path) -> None:
    if target.exists() and target.is_dir() == source.is_dir():
        with suppress(PermissionError):  # FAT and some network file systems have no modes.
            shutil.copymode(target, source)
    if not (source.is_dir() and target.exists()):
        _rename_with_retries(source, target)
        return
    backup_path = source.with_suffix(BACKUP_SUFFIX)  # A directory cannot be renamed over another.
    try:
        _rename_with_retries(target, backup_path)
        _rename_with_retries(source, target)
    finally:
        _restore_or_remove(backup_path, target)


def _restore_or_remove(partial_path: Path, target: Path) -> None:
    if partial_path.name.endswith(BACKUP_SUFFIX) and not target.exists():
        _rename_with_retries(partial_path, target)
    else:
        remove_path(partial_path)


def _rename_with_retries(source: Path, target: Path) -> None:
    for delay in RETRY_DELAYS_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    source.replace(target)
