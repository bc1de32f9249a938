"""One pass of a cell operation over a tile in the CPU cache, compiled for one `StencilPattern`.

A pass is a small C function, so a new template compiles quickly and the loop over tiles is compiled
only once. Each field occupies one slab of the tile buffer, at a constant offset. Y is
double-buffered in two slabs, as is SHARED_X. The slabs of the per-cell weights come last.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numba
from numba import types

from cenn.kernels.cells.equations import (
    FIELD_COUNT,
    SHARED_X,
    ZERO_OFFSET,
    Equation,
    Offset,
    StencilPattern,
    Y,
    initialize_fields,
    take_euler_step,
    take_runge_kutta_stage,
)
from cenn.kernels.cells.term_tables import (
    FIRST_MAP_SLAB,
    TabulatedWeights,
    bind_layer,
    iter_sections,
)
from cenn.kernels.runtime import simd
from cenn.kernels.runtime.buffers import ceil_divide, round_up
from cenn.kernels.runtime.jit import compile_c_function
from cenn.kernels.runtime.simd import Index, Pointer, Value
from cenn.typing import DType

SLAB_COUNT = FIELD_COUNT + 1  # The slabs that every template can use.
ALIGNMENT = 16  # In cells. This is a multiple of every vector width.
# Up to this many weights are loaded once, outside the loops, and stay in registers.
_MAX_REGISTER_WEIGHTS = simd.VECTOR_REGISTERS // 2
# Rows that are processed together share their neighbour loads and hide instruction latency.
ROW_GROUP = 8

type Weights = Pointer | Sequence[Value] | TabulatedWeights


class SlabLayout(NamedTuple):
    """The memory layout of a tile's slabs, in elements."""

    strides: Offset
    first_offset: int  # The offset of the first loaded cell. Ghost cells precede it.
    slab_stride: int

    @classmethod
    def from_capacity(cls, capacity: Offset, read_radius: Offset) -> SlabLayout:
        """Return the layout for a tile of shape `capacity`, with margins for `read_radius`."""
        column_margin = round_up(read_radius[2], ALIGNMENT)
        # A pass can overrun its cells to complete a vector and a group of rows.
        row_margin = read_radius[1] + ROW_GROUP if capacity[1] > 1 else 0
        row_stride = (ceil_divide(capacity[2] + 2 * column_margin, ALIGNMENT) | 1) * ALIGNMENT
        plane_stride = row_stride * (capacity[1] + 2 * row_margin)
        size = plane_stride * (capacity[0] + 2 * read_radius[0])
        # With a stride that is a multiple of the page size, slabs would map to the same cache sets.
        slab_stride = round_up(size, 1024) + 9 * ALIGNMENT
        first_offset = read_radius[0] * plane_stride + row_margin * row_stride + column_margin
        return cls((plane_stride, row_stride, 1), first_offset, slab_stride)


@cache
def compile_pass(
    pattern: StencilPattern,
    is_skeleton: bool,
    operation: Equation,
    layout: SlabLayout,
    dtype: DType,
) -> int:
    """Compile one pass of `operation`, and return the address of the C function `run_pass`.

    A negative `pass_index` runs `initialize_fields`. Otherwise its parity selects the slab that
    holds the current Y. If `is_skeleton`, the pass reads the terms from `table`.
    """
    plane_stride, row_stride, _ = layout.strides
    has_stages, width = operation is take_runge_kutta_stage, simd.get_lane_count(dtype)
    layer_patterns = [
        layer._replace(output=pattern.output, masked=pattern.masked)
        for layer in pattern.layers or [pattern]
    ]
    weight_counts = [layer.weight_count for layer in layer_patterns]

    @simd.traced
    def emit_pass(
        tile: Pointer,
        start: Value,
        shape: tuple[Value, Value, Value],
        pass_index: Value,
        weights: Pointer,
        coefficients: Pointer,
        table: Pointer,
    ) -> None:
        def iter_blocks(
            read_slab: Index, write_slab: Index, ends_step: bool = True
        ) -> Iterator[CellBlock]:
            y_offsets = read_slab * layout.slab_stride, write_slab * layout.slab_stride
            sections = iter_sections(table)
            for layer, stencil in enumerate(layer_patterns):
                # A loop holds no neighbours in registers, so it can process a full group of rows.
                height = ROW_GROUP if is_skeleton else _get_block_height(operation, stencil)
                height = 1 if plane_stride == row_stride else height
                first_weight = weights + sum(weight_counts[:layer])
                layer_weights: Weights = first_weight
                if is_skeleton:
                    stencil, layer_weights = bind_layer(stencil, sections, weights, height * width)
                elif weight_counts[layer] <= _MAX_REGISTER_WEIGHTS and not stencil.differences:
                    layer_weights = [first_weight[index] for index in range(weight_counts[layer])]
                common_arguments = (
                    stencil,
                    layout,
                    (height, width),
                    y_offsets,
                    layer_weights,
                    [coefficients[i] for i in range(3)],
                )
                planes = [layer] if pattern.layers else simd.for_range(0, shape[0])
                for plane in planes:
                    for row in simd.for_range(0, shape[1], height):
                        row_start = tile + (start + plane * plane_stride + row * row_stride)
                        for column in simd.for_range(0, shape[2], width, unroll=1):
                            yield CellBlock(row_start + column, *common_arguments, ends_step)

        with simd.if_then(pass_index < 0):
            for block in iter_blocks(Y, Y):
                initialize_fields(block, block.pattern, operation)
        for ends_step in (False, True) if has_stages else (True,):
            with simd.if_then(
                (pass_index >= 0) & ((coefficients[1] == 0) == ends_step if has_stages else True)
            ):
                for block in iter_blocks(Y + (pass_index & 1), Y + 1 - (pass_index & 1), ends_step):
                    operation(block, block.pattern)

    def run_pass(
        tile: types.CPointer,
        start: int,
        plane_count: int,
        row_count: int,
        column_count: int,
        pass_index: int,
        weights: types.CPointer,
        coefficients: types.CPointer,
        table: types.CPointer,
    ) -> None:
        shape = plane_count, row_count, column_count
        emit_pass(tile, start, shape, pass_index, weights, coefficients, table)

    pointer_type = types.CPointer(numba.from_dtype(dtype))
    return compile_c_function(
        run_pass,
        pointer_type,
        *[types.int64] * 5,
        pointer_type,
        pointer_type,
        types.CPointer(types.int64),
    )


def _get_block_height(operation: Equation, pattern: StencilPattern) -> int:
    """Return the number of rows for which the values of `operation` fit in registers."""
    # Second-order terms need all the neighbours in registers at the same time.
    if pattern.has_products:
        return simd.VECTOR_REGISTERS // 8
    is_linear = not pattern.differences and not pattern.mapped_indices
    is_small = operation is take_euler_step and pattern.multiplication_count <= 27
    return ROW_GROUP if is_linear and (is_small or simd.VECTOR_REGISTERS >= 32) else ROW_GROUP // 2


@dataclass
class CellBlock:
    """A `Cell` whose values are the rows of a block of cells, concatenated into one vector."""

    origin: Pointer
    pattern: StencilPattern
    layout: SlabLayout
    shape: tuple[int, int]
    y_offsets: Sequence[Index]  # The offsets of the Y slabs to read and to write.
    weights: Weights
    coefficients: Pointer | Sequence[Value]
    ends_step: bool

    def read(self, field: int, offset: Offset = ZERO_OFFSET) -> Value:
        (plane, row, column), plane_stride = offset, self.layout.strides[0]
        slab_offset = self._get_slab_offset(field, self.y_offsets[0])
        return self.load(slab_offset + plane * plane_stride + column, row)

    def _get_slab_offset(self, field: int, y_offset: Index) -> Index:
        if field == SHARED_X:
            return y_offset + (SHARED_X - Y) * self.layout.slab_stride
        return y_offset if field == Y else field * self.layout.slab_stride

    def load(self, start: Index, first_row: int = 0) -> Value:
        """Load the block that is `start` elements and `first_row` rows after `origin`."""
        (height, width), stride = self.shape, self.layout.strides[1]
        rows = range(first_row, first_row + height)
        vectors = [(self.origin + start).load(row * stride, width) for row in rows]
        while len(vectors) > 1:
            pairs = itertools.batched(vectors, 2, strict=True)
            vectors = [a.shuffle(b, list(range(2 * a.width))) for a, b in pairs]
        return vectors[0]

    def write(self, field: int, value: Value) -> None:
        slab = self.origin + self._get_slab_offset(field, self.y_offsets[1])
        height, width = self.shape
        for row in range(height):
            lanes = list(range(row * width, (row + 1) * width))
            slab.store(row * self.layout.strides[1], value.shuffle(value, lanes))

    def iter_weights(self) -> Iterator[Value]:
        weights = self.weights
        if isinstance(weights, TabulatedWeights):
            return weights.iter_values(lambda slab: self.load(slab * self.layout.slab_stride))
        slabs = {
            index: slab for slab, index in enumerate(self.pattern.mapped_indices, FIRST_MAP_SLAB)
        }
        return (
            self.read(slabs[index]) if index in slabs else weights[index]
            for index in itertools.count()
        )

    def get_coefficient(self, index: int) -> Value:
        return self.coefficients[index]

    def make_constant(self, value: float) -> Value:
        return simd.full(value, self.origin.dtype, math.prod(self.shape))
