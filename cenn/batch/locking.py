"""Mutual exclusion between runs that would write the same output with different settings.

Each run holds an operating system lock on a file of its own, whose name contains the digest of its
settings. The lock ends with the process, so the file of a killed run blocks nobody.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cenn.errors import UsageError
from cenn.files.provenance import compute_digest

LOCK_PREFIX = ".cenn-lock"


@contextmanager
def lock_output(
    directory: Path, file_name: str | None, provenance_key: str, clean_up: Callable[[], None]
) -> Iterator[None]:
    """Share an output only with the runs that have the same `provenance_key`.

    Args:
        directory: The existing output directory.
        file_name: The name of the single output file, or None if the output is `directory`.
        provenance_key: The digest of this run's settings.
        clean_up: Called on normal exit if no other run is active, before another can start.

    Raises:
        UsageError: If a run with another `provenance_key` is active.
    """
    guard_path = directory / f"{LOCK_PREFIX}-{compute_digest(file_name)}"
    own_path = Path(f"{guard_path}.{provenance_key}.{os.urandom(6).hex()}")
    own_lock = FileLock(own_path, thread_local=False)
    with _hold_guard(guard_path):
        if _find_active_keys(guard_path) - {provenance_key}:
            raise UsageError(
                f"Another run is writing to {directory / (file_name or '')} with different "
                "settings. Wait for it to finish, or specify a different --output."
            )
        own_lock.acquire()
    try:
        yield
    finally:
        own_lock.release()
        own_path.unlink(missing_ok=True)
    with _hold_guard(guard_path):
        if not _find_active_keys(guard_path):
            clean_up()


@contextmanager
def _hold_guard(guard_path: Path) -> Iterator[None]:
    """Exclude other runs while this one reads or extends the set of lock files."""
    with FileLock(guard_path):
        try:
            yield
        finally:
            # On Unix, a waiter notices the unlink and retries. On Windows, the release unlinks.
            with suppress(PermissionError):
                guard_path.unlink()


def _find_active_keys(guard_path: Path) -> set[str]:
    """Return the provenance keys of the active runs, and remove the files of killed ones."""
    keys = set()
    for path in guard_path.parent.glob(f"{guard_path.name}.*.*"):
        try:
            FileLock(path).acquire(blocking=False).lock.release()
            path.unlink(missing_ok=True)
        except Timeout:
            keys.add(path.name.split(".")[-2])
    return keys
