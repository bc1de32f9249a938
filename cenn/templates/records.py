"""Immutable records of weights: validation of their fields, and serialisation to JSON."""

import json
import re
import reprlib
from dataclasses import KW_ONLY, dataclass, field, fields, is_dataclass, replace
from typing import ClassVar, Self, overload

import numpy as np
from numpy.typing import NDArray

from cenn.errors import CennError
from cenn.files.atomic import atomic_path
from cenn.files.versioned import ADDED_FIELD, get_stored_fields
from cenn.typing import StrPath

type Weights = NDArray[np.float64]

LINEAR_WEIGHTS = ("A", "B", "C", "A_delayed", "B_delayed")
MAX_WEIGHT = 1e9  # Far below the float32 overflow threshold.
FORMAT_VERSION = 2  # The latest version of both the single-layer and the layered format.


class Record:
    """Equality and copying for frozen dataclasses that hold arrays."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        names = (field.name for field in fields(self) if field.compare)  # type: ignore[arg-type]
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in names)

    def replace(self, **changes: object) -> Self:
        """Return a copy in which the fields named in `changes` have new values."""
        return replace(self, **changes)  # type: ignore[type-var]

    def _set_fields(self, **values: object) -> None:
        vars(self).update(values)


@dataclass(frozen=True, eq=False)
class SerializableRecord(Record):
    """A record that can be saved to a file, with human-readable metadata."""

    FORMAT: ClassVar[str] = "cenn-template"

    _: KW_ONLY
    name: str = field(default="", compare=False)
    description: str = field(default="", compare=False)
    source: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        names = "name", "description", "source"
        self._set_fields(**{name: _validate_text(name, getattr(self, name)) for name in names})

    @property
    def added_fields(self) -> list[str]:
        """The names of the fields in use that version 1 of the file format lacks."""
        names = [field.name for field in fields(self) if field.metadata == ADDED_FIELD]
        return [name for name in get_stored_fields(self) if name in names]

    def save(self, path: StrPath) -> None:
        """Write this record to `path` as versioned JSON, which `load_template` reads losslessly.

        The version is the oldest that holds the record, so that older releases read what they can.
        """
        version = FORMAT_VERSION if self.added_fields else 1
        document = {"format": self.FORMAT, "version": version, **to_fields(self)}
        with atomic_path(path) as temporary_path:
            temporary_path.write_text(format_json(document) + "\n", encoding="utf-8")


@overload
def to_fields(record: Record) -> dict[str, object]: ...
@overload
def to_fields(record: object) -> object: ...
def to_fields(record: object) -> object:
    """Convert a template, chain or nonlinear term to nested lists and dictionaries."""
    if isinstance(record, np.ndarray):
        return record.tolist()
    if isinstance(record, tuple):
        return [to_fields(item) for item in record]
    if not is_dataclass(record):
        return record
    values = {name: to_fields(value) for name, value in get_stored_fields(record).items()}
    return {name: value for name, value in values.items() if value not in (None, "", [])}


def format_json(value: object, indent: str = "") -> str:
    """Format `value` as indented JSON, with each innermost list on one line."""
    inner_indent = indent + "  "
    if isinstance(value, dict):
        items = [f"{json.dumps(key)}: {format_json(value[key], inner_indent)}" for key in value]
    elif isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
        items = [format_json(item, inner_indent) for item in value]
    else:
        return json.dumps(value, ensure_ascii=False)
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    body = f",\n{inner_indent}".join(items)
    return f"{opening}\n{inner_indent}{body}\n{indent}{closing}"


def _validate_text(name: str, value: object) -> str:
    """Return `value`, or "" for None. Raise `CennError` unless UTF-8 can encode it."""
    if not isinstance(value, str | None):
        raise CennError(f"{name} must be a string, but got {reprlib.repr(value)}.")
    if surrogate := re.search("[\ud800-\udfff]", value or ""):
        raise CennError(f"{name} must be valid Unicode, but got the surrogate {surrogate[0]!a}.")
    return value or ""


def validate_array(name: str, values: object) -> Weights:
    """Return `values` as a read-only float64 array, or raise `CennError` for the field `name`."""
    try:
        if np.asarray(values).dtype.kind not in "biuf":
            raise TypeError
        array = np.array(values, dtype=np.float64)
    except TypeError, ValueError:
        raise make_array_error(name, values) from None
    if not (is_valid := np.abs(array) <= MAX_WEIGHT).all():
        raise CennError(
            f"{name} must contain finite numbers of magnitude at most {MAX_WEIGHT:g}, and no NaN, "
            f"but got {array[~is_valid][0]:g}."
        )
    array.flags.writeable = False
    return array


def make_array_error(name: str, values: object) -> CennError:
    """Return the error for `values` of the field `name` that are not an array of numbers."""
    return CennError(
        f"{name} must contain only numbers, in rows of equal length, "
        f"but got {reprlib.repr(values)}."
    )


@overload
def validate_scalar(name: str, value: object) -> float: ...
@overload
def validate_scalar(name: str, value: object, choices: tuple[str, ...]) -> float | str: ...
def validate_scalar(name: str, value: object, choices: tuple[str, ...] = ()) -> float | str:
    """Return `value` as a float or as one of `choices`, or raise `CennError` for `name`."""
    if isinstance(value, str) and choices:
        return parse_choice(name, value, choices, "a number or ")
    array = None if isinstance(value, str | None) else validate_array(name, value)
    if array is None or array.ndim:
        actual = repr(value) if array is None else f"shape {array.shape}"
        remedies = {"z": " Pass a map to simulate as bias.", "initial": " Pass an image as x0."}
        raise CennError(f"{name} must be one number, but got {actual}.{remedies.get(name, '')}")
    return float(array)


def parse_choice(name: str, value: object, choices: tuple[str, ...], alternative: str = "") -> str:
    """Return the member of `choices` that `value` spells, ignoring case and separators.

    `alternative` describes any other accepted values, for the error message.
    """
    choice = str(value).strip().lower().replace("-", "_").replace(" ", "_")
    if choice not in choices:
        raise CennError(
            f"{name} must be {alternative}one of {', '.join(choices)}, but got {value!r}."
        )
    return choice
