"""Transforms between images and the 36 planes in which Winograd's convolution is a matrix product.

Horizontally adjacent tiles are transformed together, in a scratch band. In the vertical pass their
pixels are one contiguous range for any channel count, and shared columns are transformed once.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from cenn.kernels.layers.borders import Border, Pair, compute_source_indices
from cenn.kernels.layers.microkernel import Strided, compute_padded_stride
from cenn.kernels.layers.vectors import (
    Epilogue,
    FloatDType,
    TracedEpilogueArguments,
    ValuePair,
    Values,
    copy_elements,
    get_constant_array,
    iter_spans,
    loop,
)
from cenn.kernels.layers.winograd_transforms import PATCH_SIZE, transform_output
from cenn.kernels.runtime.buffers import ceil_divide, round_up
from cenn.kernels.runtime.simd import (
    Index,
    Pointer,
    Value,
    get_lane_count,
    if_then,
    maximum,
    minimum,
    where,
)
from cenn.typing import FloatArray, IntArray, Shape

# The pixels, their shape, the tile grid, and (zeros, source rows, source columns, left padding).
type ReaderArguments = tuple[FloatArray, Shape, Pair, tuple[FloatArray, IntArray, IntArray, int]]
type TracedReaderArguments = tuple[
    Pointer, Values, ValuePair, tuple[Pointer, Pointer, Pointer, Value]
]
type TracedPlaneLayout = tuple[Value, Value, Value]
type Transform = Callable[[Sequence[Value]], list[Value]]

_BAND_SIZE = 128  # The number of tiles that are transformed together, times their channel count.


class Planes(NamedTuple):
    """The memory layout of the tiles' channels in each plane. Strides count elements."""

    start: Pointer
    plane_stride: Value
    tile_stride: Value
    vector_stride: Index

    def __call__(self, plane: Index) -> Pointer:
        return self.start + plane * self.plane_stride


def compute_tile_grid(filter_size: int, out_shape: Shape) -> tuple[int, Pair, int]:
    """Return the output tile size, the tile rows and columns per image, and the total count."""
    tile_size = PATCH_SIZE + 1 - filter_size
    rows, columns = ceil_divide(out_shape[1], tile_size), ceil_divide(out_shape[2], tile_size)
    return tile_size, (rows, columns), out_shape[0] * rows * columns


@lru_cache(1024)
def compute_plane_layout(rows: int, columns: int, dtype: FloatDType) -> tuple[int, int, int]:
    """Return the strides of `Planes` that each hold a row-major (`rows`, `columns`) matrix."""
    columns = round_up(columns, get_lane_count(dtype))
    row_stride = (
        compute_padded_stride(columns, dtype) if columns * dtype.itemsize > 256 else columns
    )
    return compute_padded_stride(rows * row_stride, dtype), row_stride, get_lane_count(dtype)


def compute_band_layout(channel_count: int, dtype: FloatDType) -> Pair:
    """Return the tile count of a band that fits the L1 cache, and the band's row stride."""
    tile_count = max(_BAND_SIZE // channel_count, 1)
    return tile_count, compute_padded_stride(
        (4 * tile_count + PATCH_SIZE) * channel_count + get_lane_count(dtype), dtype
    )


def make_reader_arguments(
    x: FloatArray, padding: Pair, border: Border, grid: Pair, tile_size: int
) -> ReaderArguments:
    """Return the arguments of `PatchReader`, for a `grid` of patches `tile_size` apart in `x`."""
    _, height, width, channel_count = x.shape
    source_rows = compute_source_indices(
        height, padding[0], grid[0] * tile_size + PATCH_SIZE, border
    )
    source_columns = compute_source_indices(
        width, padding[1], grid[1] * tile_size + PATCH_SIZE, border
    )
    zeros = get_constant_array(0, (4 + PATCH_SIZE) * max(channel_count, _BAND_SIZE), x.dtype)
    return x.ravel(), x.shape, grid, (zeros, source_rows, source_columns, padding[1])


def _iter_bands(
    grid: ValuePair, first_tile: Value, tile_count: Value, max_tiles: Value
) -> Iterator[Values]:
    """Split a tile range into bands, yielding (offset in the range, image, row, column, count)."""
    rows, columns = grid
    for flat_row in loop(first_tile // columns, ceil_divide(first_tile + tile_count, columns)):
        start = first_tile - flat_row * columns
        stop = minimum(start + tile_count, columns)
        image, row = flat_row // rows, flat_row % rows
        for column in loop(maximum(start, 0), stop, max_tiles):
            yield column - start, image, row, column, minimum(stop - column, max_tiles)


def _unravel_tile_index(grid: ValuePair, tile: Value) -> tuple[Value, Value, Value]:
    """Return the image, row and column of `tile`."""
    flat_row = tile // grid[1]
    return flat_row // grid[0], flat_row % grid[0], tile % grid[1]


class PatchReader:
    """Reads and transforms overlapping square patches of padded images."""

    def __init__(
        self, arguments: TracedReaderArguments, tile_size: int, band: Strided, max_tiles: Value
    ) -> None:
        self._pixels, (_, self._height, self._width, self.channel_count), self._grid = arguments[:3]
        self._zeros, self._source_rows, self._source_columns, self._left_padding = arguments[3]
        self._tile_size, self._band, self._max_tiles = tile_size, band, max_tiles

    def prefetch_tile(self, tile: Value) -> None:
        """Prefetch the pixels of `tile` that the tiles above it and to its left do not read."""
        (image, row, column), tile_size = _unravel_tile_index(self._grid, tile), self._tile_size
        left = (column + 1) * tile_size - self._left_padding
        for i in loop(PATCH_SIZE - tile_size, PATCH_SIZE):
            flat_row = image * self._height + self._source_rows[row * tile_size + i]
            pixel = flat_row * self._width + left + PATCH_SIZE - 2 * tile_size
            self._pixels.prefetch_range(pixel * self.channel_count, tile_size * self.channel_count)

    def transform_to_planes(
        self,
        tiles: ValuePair,
        channel_range: tuple[Index, Value],
        transform: Transform,
        size: int,
        planes: Planes,
    ) -> None:
        """Apply `transform` along both axes of `size` × `size` patches, and store to `planes`.

        `tiles` is (first, count) and `channel_range` is (start, stop).
        """
        lane_count, channel_count = (
            get_lane_count(self._pixels.dtype),
            channel_range[1] - channel_range[0],
        )
        for tile_offset, image, row, column, count in _iter_bands(
            self._grid, *tiles, self._max_tiles
        ):
            rows = [self._source_rows[row * self._tile_size + i] for i in range(size)]
            columns = column * self._tile_size, (count - 1) * self._tile_size + size
            self._transform_columns(image, rows, columns, channel_range, transform)
            for i in loop(0, PATCH_SIZE):
                for tile in loop(0, count):
                    pixel = Strided(
                        self._band(i) + tile * self._tile_size * channel_count, channel_count
                    )
                    target = Strided(
                        planes(i * PATCH_SIZE) + (tile_offset + tile) * planes.tile_stride,
                        planes.plane_stride,
                    )
                    for vector in loop(0, ceil_divide(channel_count, lane_count)):
                        values = transform(
                            [pixel(j).load(vector * lane_count, lane_count) for j in range(size)]
                        )
                        for j, value in enumerate(values):
                            target(j).store(vector * planes.vector_stride, value)

    def _transform_columns(
        self,
        image: Value,
        rows: list[Value],
        columns: ValuePair,
        channel_range: tuple[Index, Value],
        transform: Transform,
    ) -> None:
        (left, count), channel_count = columns, channel_range[1] - channel_range[0]
        # If all channels are selected, the pixels inside the image form one contiguous segment.
        inner_start = maximum(self._left_padding - left, 0)
        inner_stop = minimum(self._left_padding + self._width - left, count)
        merged_count = where(
            channel_count == self.channel_count, maximum(inner_stop - inner_start - 1, 0), 0
        )
        row_offsets = [
            (image * self._height + row) * self._width * self.channel_count for row in rows
        ]
        for segment in loop(0, count - merged_count):
            offset = segment + where(segment > inner_start, merged_count, 0)
            column = self._source_columns[left + offset]
            pixel = self._pixels + column * self.channel_count + channel_range[0]
            sources = [
                where((row | column) >= 0, pixel + row_offset, self._zeros)
                for row, row_offset in zip(rows, row_offsets, strict=True)
            ]
            length = (where(segment == inner_start, merged_count, 0) + 1) * channel_count
            for span in iter_spans(length, self._pixels.dtype):
                for i, value in enumerate(transform(list(map(span.load, sources)))):
                    self._band(i).store(offset * channel_count + span.offset, value)


class TileWriter:
    """Writes square tiles of output images. Its `band` has two extra rows, for scale and bias."""

    def __init__(
        self,
        shape: Values,
        grid: ValuePair,
        epilogue_arguments: TracedEpilogueArguments,
        tile_size: int,
        band: Strided,
        max_tiles: Value,
    ) -> None:
        (_, self._height, self._width, self.channel_count), self._grid = shape, grid
        self._tile_size, self._band, self._max_tiles = tile_size, band, max_tiles
        out, scale, bias = epilogue_arguments[:3]
        for pixel in loop(0, max_tiles * tile_size):
            copy_elements(scale, band(PATCH_SIZE) + pixel * self.channel_count, self.channel_count)
            copy_elements(
                bias, band(PATCH_SIZE + 1) + pixel * self.channel_count, self.channel_count
            )
        self._epilogue = Epilogue(
            (out, band(PATCH_SIZE), band(PATCH_SIZE + 1), *epilogue_arguments[3:])
        )

    def prefetch_tile(self, tile: Value) -> None:
        (image, row, column), tile_size = _unravel_tile_index(self._grid, tile), self._tile_size
        for pixel_row in loop(row * tile_size, row * tile_size + tile_size):
            pixel = (image * self._height + pixel_row) * self._width + column * tile_size
            self._epilogue.prefetch_range(
                pixel * self.channel_count, tile_size * self.channel_count
            )

    def transform_from_planes(self, tiles: ValuePair, planes: Planes) -> None:
        """Apply the output transform to `tiles`, (first, count), of `planes`, and write them."""
        tile_size, channel_count, band = self._tile_size, self.channel_count, self._band
        dtype, lane_count = band.start.dtype, get_lane_count(band.start.dtype)
        last_vector = round_up(channel_count, lane_count) - lane_count
        for tile_offset, image, row, column, count in _iter_bands(
            self._grid, *tiles, self._max_tiles
        ):
            for i in loop(0, PATCH_SIZE):
                for tile in loop(0, count):
                    source = Strided(
                        planes(i * PATCH_SIZE) + (tile_offset + tile) * planes.tile_stride,
                        planes.plane_stride,
                    )
                    pixel = Strided(band(i) + tile * tile_size * channel_count, channel_count)
                    # Iterate backwards, to overwrite the last vector's overrun into the next pixel.
                    for offset in loop(0, channel_count, lane_count):
                        values = [
                            source(j).load(last_vector - offset, lane_count)
                            for j in range(PATCH_SIZE)
                        ]
                        for j, value in enumerate(transform_output(tile_size, values)):
                            pixel(j).store(last_vector - offset, value)
            top, left = row * tile_size, column * tile_size
            origin = ((image * self._height + top) * self._width + left) * channel_count
            for span in iter_spans(
                minimum(count * tile_size, self._width - left) * channel_count, dtype
            ):
                write = self._epilogue.make_writer(span)
                values = transform_output(
                    tile_size, [band(i).load(span.offset, lane_count) for i in range(PATCH_SIZE)]
                )
                for row_offset, value in enumerate(values):
                    with if_then(top + row_offset < self._height):
                        write(origin + row_offset * self._width * channel_count, value)
