"""The library of built-in templates."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from cenn.templates.json_format import from_fields
from cenn.templates.layered import LayeredTemplate, assemble_weights
from cenn.templates.records import LINEAR_WEIGHTS, Weights
from cenn.templates.template import Chain, Template

# The flat indices of the eight outer cells of a 3×3 neighbourhood, in clockwise order.
_PERIMETER_INDICES = [0, 1, 2, 5, 8, 7, 6, 3]


@cache
def load_families() -> dict[str, dict[str, dict[str, Any]]]:  # type: ignore[explicit-any]
    """Return the raw entries of templates.toml, keyed by family and then by template name."""
    return tomllib.loads((files("cenn.templates") / "templates.toml").read_text(encoding="utf-8"))


def template_names() -> list[str]:
    """Return the names of the library templates that `load_template` accepts."""
    return [name for entries in load_families().values() for name in entries]


@cache
def load_library_template(name: str) -> Template | LayeredTemplate | Chain:
    """Build the template or chain of the library entry `name`."""
    entry = next(entries[name] for entries in load_families().values() if name in entries)
    entry = {key: value for key, value in entry.items() if key != "binary_input"}
    metadata = {"name": name, "description": entry["description"], "source": entry["source"]}
    if "turns" in entry:
        original, eighths = (
            cast(Template, load_library_template(entry["turns"][0])),
            entry["turns"][1],
        )
        return original.replace(
            A=_rotate_weights(original.A, eighths),
            B=_rotate_weights(original.B, eighths),
            **metadata,
        )
    if "chain" in entry:
        steps = cast(tuple[Template, ...], tuple(map(load_library_template, entry["chain"])))
        return Chain(steps, entry["repeat"], **metadata)
    if isinstance(entry["z"], list):
        layer_count = len(entry["z"])
        fields = entry | metadata
        for key in LINEAR_WEIGHTS:
            matrices = _key_by_layer_pair(entry.get(key, {}))
            fields[key] = assemble_weights(
                matrices, 1 if key[0] == "B" else layer_count, layer_count
            )
        return LayeredTemplate(**fields)
    return from_fields(entry | metadata)


def requires_binary_input(template: Template | LayeredTemplate | Chain) -> bool:
    """Return whether `template`, or its first step, is a library entry with `binary_input`."""
    if isinstance(template, Chain):
        return requires_binary_input(template.steps[0])
    return any(
        entries.get(template.name, {}).get("binary_input", False)
        and template == load_library_template(template.name)
        for entries in load_families().values()
    )


def find_matching_template(template: Template) -> Template | None:
    """Return the library template with the same weights and bias as `template`, or None."""
    for candidate in map(load_library_template, template_names()):
        if isinstance(candidate, Template) and candidate == template.replace(
            initial=candidate.initial, boundary=candidate.boundary, duration=candidate.duration
        ):
            return candidate
    return None


def _key_by_layer_pair(table: dict[str, dict[str, ArrayLike]]) -> dict[tuple[int, int], ArrayLike]:
    return {(int(i), int(j)): matrix for i, row in table.items() for j, matrix in row.items()}


def _rotate_weights(weights: Weights, eighths: int) -> Weights:
    """Return the 3×3 `weights` rotated clockwise by `eighths` × 45 degrees."""
    rotated = weights.copy()
    rotated.flat[_PERIMETER_INDICES] = np.roll(weights.flat[_PERIMETER_INDICES], eighths)
    return rotated
