"""Validation of the templates and inputs that the functions of this package share."""

import reprlib
from collections.abc import Collection, Sequence
from dataclasses import MISSING, fields
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import CennError, UsageError
from cenn.simulation import Result, simulate
from cenn.simulation.grids.cpu import Cpu
from cenn.templates.template import Chain, Template
from cenn.typing import Array

HALF_GREY_LEVEL = 1 / 255  # of an 8-bit image, in cell units

# Every function of this package handles these optional fields of a `Template`.
_COMMON_FIELDS = ("initial", "boundary", "duration", "output", "tau", "delay", "dt", "method")


class ReferenceRun(NamedTuple):
    """An input and its initial state, with the result that the ideal template gives."""

    u: Array
    x0: Array | None
    expected: Result


def validate_template(
    template: object, purpose: str, extra_fields: Collection[str] = ()
) -> Template:
    """Return `template` if it has one layer and no optional field that `purpose` would ignore."""
    if not isinstance(template, Template):
        remedy = " Pass each of its steps separately." if isinstance(template, Chain) else ""
        raise UsageError(
            f"{purpose} requires a single-layer Template, "
            f"but got a {type(template).__name__}.{remedy}"
        )
    unsupported = [
        field.name
        for field in fields(template)
        if field.compare
        and field.default is not MISSING
        and field.name not in (*_COMMON_FIELDS, *extra_fields)
        and not np.array_equal(getattr(template, field.name), field.default)
    ]
    if unsupported:
        raise UsageError(f"{purpose} does not support a template with {' or '.join(unsupported)}.")
    return template


def run_references(
    template: Template, inputs: ArrayLike, x0: ArrayLike | None
) -> list[ReferenceRun]:
    """Simulate `template` on `inputs`, one grid or a sequence. `x0` is one state, or one each."""
    grids = _list_grids(inputs, template.ndim)
    if not grids or grids[0].ndim != template.ndim:
        raise UsageError(
            f"inputs must be at least one grid of cells with {template.ndim} axes, "
            f"but got {reprlib.repr(inputs)}."
        )
    states = [None] if x0 is None else _list_grids(x0, template.ndim)
    if len(states) not in (1, len(grids)):
        raise UsageError(
            f"x0 must be one initial state, or one for each of {len(grids)} inputs, "
            f"but got {len(states)}."
        )
    references = []
    for index, u in enumerate(grids):
        state = states[index % len(states)]
        expected = simulate(template, u, state)
        if expected.problem:
            raise CennError(
                f"template has no result to match on input {index}: its status at "
                f"t = {expected.time:g} is {expected.status!r}. Give it a duration."
            )
        references.append(ReferenceRun(u, state, expected))
    return references


def _list_grids(values: ArrayLike, ndim: int) -> list[Array]:
    """Return `values`, which is one grid of `ndim` axes or a sequence of grids, as a list."""
    if isinstance(values, Sequence) and all(np.ndim(item) == ndim for item in values):
        return list(map(Cpu().as_array, values))
    array = Cpu().as_array(values)
    return list(array) if array.ndim > ndim else [array]
