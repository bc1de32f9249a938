"""Parsing of this package's JSON template files, which `save` writes."""

import dataclasses
import difflib
from collections.abc import Callable

from cenn.errors import CennError
from cenn.files.versioned import validate_format
from cenn.templates.layered import LayeredTemplate
from cenn.templates.records import FORMAT_VERSION, LINEAR_WEIGHTS
from cenn.templates.template import Chain, Nonlinear, Template


def from_document(document: dict[str, object]) -> Template | LayeredTemplate | Chain:
    """Build a template or chain from parsed JSON. `document` may omit its format and version."""
    fields = {key: value for key, value in document.items() if key not in ("format", "version")}
    template_type = LayeredTemplate if _has_layers(fields) else Template
    expected_format = template_type.FORMAT
    header = {"format": expected_format, "version": FORMAT_VERSION} | document
    if isinstance(version := header["version"], float) and version.is_integer():
        header["version"] = int(version)  # Some JSON writers store the integer 1 as 1.0.
    description = f"a template: its format is {header['format']!r:.40}, not {expected_format!r}"
    validate_format(header, expected_format, FORMAT_VERSION, description)
    if template_type is Template:
        return from_fields(fields)
    missing_weights = {name: None for name in "AB" if name not in map(str.upper, fields)}
    return _build_record(LayeredTemplate, missing_weights | fields, nonlinear=_build_nonlinear_term)


def from_fields(fields: object) -> Template | Chain:
    """Build the template or chain that `to_fields` converted to `fields`."""
    if isinstance(fields, dict) and "steps" in map(str.lower, fields):
        return _build_record(Chain, fields, steps=from_fields)
    return _build_record(Template, fields, nonlinear=_build_nonlinear_term)


def _build_nonlinear_term(fields: object) -> Nonlinear:
    return _build_record(Nonlinear, fields)


def _has_layers(fields: dict[str, object]) -> bool:
    """Return whether any first-order weights in `fields` have four axes."""

    def count_axes(value: object) -> int:
        return 1 + count_axes(value[0]) if isinstance(value, list) and value else 0

    keys = [name.lower() for name in LINEAR_WEIGHTS]
    return any(count_axes(value) == 4 for key, value in fields.items() if key.lower() in keys)


def _build_record[T: (Template, LayeredTemplate, Chain, Nonlinear)](
    record_type: type[T], fields: object, **item_parsers: Callable[[object], object]
) -> T:
    """Return `record_type(**fields)`, matching the field names case-insensitively.

    Each field that `item_parsers` names must be a list, and is parsed item by item.
    """
    if not isinstance(fields, dict):
        raise CennError(f"A {record_type.__name__} must be a JSON object, but got {fields!r:.40}.")
    declared = {field.name.lower(): field for field in dataclasses.fields(record_type)}
    values = {}
    for key, value in fields.items():
        if key.lower() not in declared:
            matches = difflib.get_close_matches(key.lower(), declared, 1)
            hint = f": did you mean {declared[matches[0]].name!r}?" if matches else ". Remove it."
            raise CennError(f"The field {key!r} is unknown{hint}")
        name = declared[key.lower()].name
        if name in values:
            raise CennError(f"The field {name!r} is duplicated. Remove one occurrence.")
        if name in item_parsers:
            if not isinstance(value, list):
                raise CennError(f"{name} must be a list, but got {value!r:.40}.")
            value = [item_parsers[name](item) for item in value]
        values[name] = value
    for field in declared.values():
        if field.default is dataclasses.MISSING and field.name not in values:
            raise CennError(f"The required field {field.name!r} is missing.")
    return record_type(**values)
