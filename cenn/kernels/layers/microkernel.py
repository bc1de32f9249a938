"""The matrix microkernel: the inner loop of every convolution, dense layer and recurrent gate.

    sums[i, j] = Σk left(i)[get_term_offset(k)] * right[k, j]

A tile of the sums stays in registers. The left operand is read in place, one scalar at a time, so
it may be a matrix, its transpose or the patches of an image. The right operand is packed into
panels, each of which holds one vector's width of columns.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cenn.kernels.layers.vectors import FloatDType, loop, make_zero_vector
from cenn.kernels.runtime import simd
from cenn.kernels.runtime.buffers import CACHE_LINE, round_up
from cenn.kernels.runtime.simd import (
    Index,
    Pointer,
    Value,
    Variable,
    fma,
    get_lane_count,
    if_then,
    maximum,
    where,
)

ROW_BLOCK = 24  # A multiple of every tile's height.
ROW_PADDING = 8  # A tile may read and write this many rows past the last.
TILE_PANELS = 4 if simd.VECTOR_REGISTERS >= 32 else 3  # The panel count of the fastest tile.


class Strided(NamedTuple):
    """Rows of a matrix, or panels of a packed one, that are `stride` elements apart."""

    start: Pointer
    stride: Index

    def __call__(self, index: Index, /) -> Pointer:
        return self.start + index * self.stride


def compute_padded_stride(size: int, dtype: FloatDType) -> int:
    """Round `size` up to an odd number of cache lines, so that rows do not evict each other."""
    line_size = CACHE_LINE // dtype.itemsize
    return ((size + line_size - 1) // line_size | 1) * line_size


class RegisterTile(NamedTuple):
    """The block of `height` rows and `panel_count` panels whose sums are held in registers."""

    top: Value
    first_panel: Value
    height: int
    panel_count: int


type PointerGetter = Strided | Callable[[Value], Pointer]
# Called at the start of a tile. Each result maps a term's index to an address to prefetch, so that
# memory accesses are spread evenly over the arithmetic.
type Prefetcher = Callable[[RegisterTile], Sequence[PointerGetter]]


def make_panel_prefetcher(right: Strided) -> Prefetcher:
    """Return a prefetcher for an uncached `right`, which divides the next panels among tiles."""

    def select_panels(tile: RegisterTile) -> list[PointerGetter]:
        period = 2 if tile.panel_count == 4 else tile.panel_count
        next_panel = tile.first_panel + tile.panel_count + tile.top // tile.height % period
        offsets = range(0, tile.panel_count - 1, period) if tile.height > 1 else ()
        return [
            Strided(right(next_panel + offset), get_lane_count(right.start.dtype))
            for offset in offsets
        ]

    return select_panels


def multiply_panels(
    left: PointerGetter,
    right: Strided,
    sums: Strided,
    shape: tuple[Value, Index, Value],
    get_term_offset: Callable[[Value], Value] = lambda k: k,
    accumulate: Value | None = None,
    prefetcher: Prefetcher | None = None,
) -> None:
    """Store `left @ right` in `sums`, or add it if `accumulate`.

    `shape` holds the numbers of rows, terms and panels.
    """
    row_count, depth, total_panels = shape
    dtype = right.start.dtype
    lane_count = get_lane_count(dtype)

    def compute_tile(tile: RegisterTile) -> None:
        prefetch_streams = prefetcher(tile) if prefetcher else []
        rows = [left(tile.top + i) for i in range(tile.height)]
        panels = [right(tile.first_panel + j) for j in range(tile.panel_count)]
        indices = [(i, j) for i in range(tile.height) for j in range(tile.panel_count)]
        targets = {
            (i, j): sums(tile.top + i) + (tile.first_panel + j) * lane_count for i, j in indices
        }
        totals = {index: Variable(make_zero_vector(dtype)) for index in indices}
        if accumulate is not None:
            with if_then(accumulate):
                for index in indices:
                    totals[index].value = targets[index].load(0, lane_count)
        for k in loop(0, depth):
            offset, vectors = (
                get_term_offset(k),
                [panel.load(k * lane_count, lane_count) for panel in panels],
            )
            for stream in prefetch_streams:
                stream(k).prefetch(0, level=2)
            for i, row in enumerate(rows):
                scalar = row[offset]
                for j, vector in enumerate(vectors):
                    totals[i, j].value = fma(scalar, vector, totals[i, j].value)
                # Otherwise LLVM may load every row's scalar first, and have to spill the sums.
                simd.pin_registers(*(totals[i, j].value for j in range(tile.panel_count)))
        for index in indices:
            targets[index].store(0, totals[index].value)

    def compute_panel_range(start: Value, stop: Value, height: int, panel_count: int) -> None:
        for first_panel in loop(start, stop, panel_count):
            row_stop = row_count
            if height == 6:  # End with tiles of four rows, so that 8, 16 or 32 need no padding.
                padded_rows = round_up(row_count, 6)
                row_stop = maximum(padded_rows - (padded_rows - row_count) // 2 * 6, 0)
            for top in loop(0, row_stop, height):
                compute_tile(RegisterTile(top, first_panel, height, panel_count))
            if height == 6:
                for top in loop(row_stop, row_count, 4):
                    compute_tile(RegisterTile(top, first_panel, 4, panel_count))

    # A single row needs many panels per tile to saturate the arithmetic units.
    next_panel = where(row_count == 1, total_panels - total_panels % 8, total_panels * 0)
    compute_panel_range(total_panels * 0, next_panel, 1, 8)
    for panel_count in range(TILE_PANELS, 0, -1):
        remainder = (total_panels - next_panel) % panel_count
        # A tile of one panel is slow, so enlarge a remainder of 1 for the narrower tiles to split.
        remainder += where(
            (remainder == 1) & (total_panels - next_panel > panel_count) & (panel_count > 2),
            panel_count,
            remainder * 0,
        )
        compute_panel_range(
            next_panel, total_panels - remainder, _compute_tile_height(panel_count), panel_count
        )
        next_panel = total_panels - remainder


def _compute_tile_height(panel_count: int) -> int:
    """Return how many rows of sums fit in registers with `panel_count` vectors and one scalar."""
    return min((simd.VECTOR_REGISTERS - panel_count - 1) // panel_count, ROW_PADDING)
