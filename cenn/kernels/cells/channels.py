"""The cell equations applied elementwise, for layers whose neighbour sums come from a convolution.

The convolution writes its sum to the DRIVE field, so the `StencilPattern` has no terms.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from cenn.kernels.cells import equations
from cenn.kernels.cells.equations import (
    DRIVE,
    FREE,
    STAGE,
    TOTAL,
    ZERO_OFFSET,
    Equation,
    Offset,
    StencilPattern,
    X,
    Y,
)
from cenn.kernels.layers.elementwise import Elementwise
from cenn.kernels.runtime import simd
from cenn.kernels.runtime.buffers import allocate_array
from cenn.kernels.runtime.simd import Value
from cenn.typing import Array


class IsolatedCells(NamedTuple):
    """A `Cell` without neighbours.

    `fields` (by field index) and `coefficients` hold either traced `Value`s or NumPy arrays and
    scalars. The equations are annotated with `Value`, and NumPy supports the same operations.
    """

    fields: dict
    coefficients: Sequence
    ends_step: bool = True

    def read(self, field: int, offset: Offset = ZERO_OFFSET) -> Value:
        return self.fields[field]

    def write(self, field: int, value: Value) -> None:
        self.fields[field] = value

    def iter_weights(self) -> Iterator[Value]:
        return iter(())

    def get_coefficient(self, index: int) -> Value:
        return self.coefficients[index]

    def make_constant(self, value: float) -> Value:
        x = self.fields[X]
        is_traced = isinstance(x, Value)
        return simd.full(value, x.dtype, x.width) if is_traced else np.full_like(x, value)


def run_passes(
    operation: Equation,
    pattern: StencilPattern,
    pass_coefficients: Sequence[Sequence[float]],
    fields: dict[int, Array],
    initial_state: Array,
    sum_neighbours: Callable[[Array, Array], object],
) -> None:
    """Run one pass of `operation` for each row of `pass_coefficients`, from `initial_state`.

    The result is written to `fields[X]` and `fields[Y]`. `sum_neighbours(y, out)` must write the
    DRIVE of a pass to `out`.
    """
    stage_fields = (STAGE, TOTAL) if operation is equations.take_runge_kutta_stage else ()
    fields = fields | {
        field: allocate_array(initial_state.shape, initial_state.dtype)
        for field in (DRIVE, *stage_fields)
    }
    state_fields = (X, Y, *stage_fields)
    input_fields = (X, DRIVE, *stage_fields, *[FREE] * pattern.masked)
    _compile_pass(operation, pattern, (X,), state_fields, None).run_into(
        [fields[field] for field in state_fields], initial_state
    )
    for coefficients in pass_coefficients:
        sum_neighbours(fields[Y], fields[DRIVE])
        ends_step = coefficients[1] == 0
        output_fields = state_fields if ends_step else state_fields[1:]
        outputs, inputs = (
            [fields[field] for field in indices] for indices in (output_fields, input_fields)
        )
        _compile_pass(operation, pattern, input_fields, output_fields, ends_step).run_into(
            outputs, *inputs, scalars=coefficients
        )


@cache
def _compile_pass(
    operation: Equation,
    pattern: StencilPattern,
    input_fields: tuple[int, ...],
    output_fields: tuple[int, ...],
    ends_step: bool | None,
) -> Elementwise:
    """Return a kernel for one pass of `operation`, or to initialise it if `ends_step` is None."""

    def update_cells(*values: Value) -> tuple[Value, ...]:
        fields = dict(zip(input_fields, values, strict=False))
        cells = IsolatedCells(fields, values[len(input_fields) :], bool(ends_step))
        if ends_step is None:
            equations.initialize_fields(cells, pattern, operation)
        else:
            operation(cells, pattern)
        return tuple(map(cells.read, output_fields))

    return Elementwise(update_cells)
