"""The inputs and options that produced a result, so that resuming never mixes different runs."""

import dataclasses
import hashlib
import logging
from collections.abc import Buffer, Callable, Mapping
from pathlib import Path

import numpy as np

from cenn.errors import UsageError
from cenn.files.versioned import get_stored_fields

# Maps a user-facing name, such as "--seed" or "the images", to text. It is JSON-serializable.
type Provenance = dict[str, str]

DIGEST_PREFIX = "#"
MAX_LITERAL_LENGTH = 60


def make_provenance(settings: Mapping[str, object]) -> Provenance:
    """Describe `settings`: short scalars literally, and other values by a digest of their content.

    A value may be an array, a `Path` to a file, a dataclass or plain object, or a collection of
    these. None and False denote an unset option, and are omitted.
    """
    return {
        name: _describe_value(value)
        for name, value in settings.items()
        if value is not None and value is not False
    }


def compute_digest(value: object) -> str:
    """Return a short content hash of `value`, of any type that `make_provenance` accepts."""
    digest = hashlib.sha256()
    _hash_value(digest.update, value)
    return digest.hexdigest()[:16]


def describe_differences(previous: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Return a phrase for each setting that differs between `previous` and `current`.

    A literal value gives "--seed (0 before, 1 now)", and a digest gives only the setting's name.
    """
    phrases = []
    for name in {**current, **previous}:
        old, new = (provenance.get(name, "not given") for provenance in (previous, current))
        if old != new:
            is_digest = old.startswith(DIGEST_PREFIX) or new.startswith(DIGEST_PREFIX)
            phrases.append(name if is_digest else f"{name} ({old} before, {new} now)")
    return phrases


def validate_provenance(
    checkpoint: object,
    previous: Mapping[str, str] | None,
    current: Mapping[str, str],
    restart_hint: str = "pass --overwrite",
) -> None:
    """Raise `UsageError` if `previous`, the provenance of `checkpoint`, differs from `current`.

    If `previous` is None, log a warning instead.
    """
    if previous is None:
        logging.getLogger("cenn").warning(
            "Could not check that %s is from the same data and options: it stores no provenance.",
            checkpoint,
        )
    elif differences := describe_differences(previous, current):
        raise UsageError(
            f"Cannot resume from {checkpoint}, since that run differs in {', '.join(differences)}. "
            f"Use the same data and options, or {restart_hint} to restart."
        )


def _describe_value(value: object) -> str:
    if value is True:
        return "given"  # Checkpoints and journals store this text.
    items = value if isinstance(value, tuple) else (value,)
    if all(isinstance(item, str | int | float) for item in items):
        text = " ".join(map(str, items))
        if len(text) <= MAX_LITERAL_LENGTH:
            return text
    return DIGEST_PREFIX + compute_digest(value)


def _hash_value(update: Callable[[Buffer], None], value: object) -> None:
    """Serialize `value` recursively into `update`, the update method of a hash object."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        update(f"{value.dtype}{value.shape}".encode())
        update(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
    elif isinstance(value, Path):
        with value.open("rb") as file:
            update(hashlib.file_digest(file, "sha256").digest())
    elif isinstance(value, str | bytes | int | float | np.generic | None):
        update(f"{value!r},".encode())
    elif isinstance(value, list | tuple | np.ndarray):
        update(f"[{len(value)}".encode())
        for item in value:
            _hash_value(update, item)
    elif isinstance(value, Mapping):
        _hash_value(update, [(key, value[key]) for key in sorted(value, key=str)])
    elif dataclasses.is_dataclass(value):
        _hash_value(update, get_stored_fields(value))
    else:
        _hash_value(update, vars(value))
