"""Files that declare their format and version, in JSON or in a safetensors header."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

from safetensors import SafetensorError, safe_open

from cenn.errors import CennError
from cenn.typing import Array, StrPath

# The `metadata` of a dataclass field that the first format version lacks. While such a field has
# its default, it is left out of files and digests, which therefore do not change.
ADDED_FIELD = {"added": True}

_CORRUPTION_ERRORS = (
    SafetensorError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


def get_stored_fields(record: object) -> dict[str, object]:
    """Return the fields of the dataclass `record`, except added fields that have their default."""
    values = {}
    for field in fields(record):  # type: ignore[arg-type]
        value = getattr(record, field.name)
        has_default = type(value) is type(field.default) and value == field.default
        if not (field.metadata == ADDED_FIELD and has_default):
            values[field.name] = value
    return values


def validate_format(
    header: Mapping[str, object], format: str, latest_version: int, description: str
) -> int:
    """Return the version in `header`, which must declare `format` and at most `latest_version`.

    `description` names the expected file type in the error message.
    """
    if header.get("format") != format:
        raise CennError(
            f"The file is not {description}: format must be {format!r}, "
            f"but got {header.get('format')!r}."
        )
    version = header.get("version")
    if str(version) not in map(str, range(1, latest_version + 1)):
        raise CennError(
            f"The format version is {version!r}, but this release supports versions 1 to "
            f"{latest_version}. To open the file, upgrade cenn."
        )
    return int(str(version))


@contextmanager
def open_tensors(
    path: StrPath, format: str, latest_version: int, description: str
) -> Iterator[tuple[dict[str, str], dict[str, Array]]]:
    """Yield the header and arrays of the safetensors file `path`, after `validate_format`.

    An error that invalid content causes inside the block becomes a `CennError` that names `path`.
    """
    Path(path).open("rb").close()  # Raises the standard OSError for a missing or unreadable file.
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            validate_format(header, format, latest_version, description)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        yield header, arrays
    except CennError as error:
        raise CennError(f"Cannot load {path}: {error}") from None
    except _CORRUPTION_ERRORS as error:
        raise CennError(
            f"Cannot load {path}: The file is damaged or is not {description} ({error})."
        ) from None
