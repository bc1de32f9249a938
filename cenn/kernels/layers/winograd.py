"""Winograd's convolution (Lavin and Gray 2016), for 3×3 and 5×5 filters at stride 1.

A 6×6 patch and a filter are each transformed to values at 6×6 interpolation points. There the
convolution is 36 independent matrix products, which the microkernel computes. They give 4×4 outputs
for a 3×3 filter, with a quarter of the direct multiplications, and 2×2 outputs for a 5×5 filter.
"""

import math
from functools import cache, lru_cache

import numpy as np

from cenn.kernels.layers.borders import Border, Pair
from cenn.kernels.layers.microkernel import (
    ROW_BLOCK,
    ROW_PADDING,
    Strided,
    compute_padded_stride,
    make_panel_prefetcher,
    multiply_panels,
)
from cenn.kernels.layers.packing import TracedMatrix, pack_block
from cenn.kernels.layers.vectors import (
    EpilogueArguments,
    FloatDType,
    StridedBuffer,
    TracedEpilogueArguments,
    ValuePair,
    Values,
    get_task_range,
    loop,
    trace_tasks,
)
from cenn.kernels.layers.winograd_tiles import (
    PatchReader,
    Planes,
    TileWriter,
    TracedPlaneLayout,
    TracedReaderArguments,
    compute_band_layout,
    compute_plane_layout,
    compute_tile_grid,
    make_reader_arguments,
)
from cenn.kernels.layers.winograd_transforms import (
    LAGRANGE_WEIGHTS,
    PATCH_SIZE,
    PLANE_COUNT,
    evaluate_polynomial,
    transform_input,
)
from cenn.kernels.runtime.buffers import (
    Allocator,
    allocate_array,
    ceil_divide,
    get_scratch_buffer,
    round_up,
    split_range,
)
from cenn.kernels.runtime.simd import Pointer, Value, get_lane_count, if_then, minimum, where
from cenn.kernels.runtime.threads import ParallelKernel, get_worker_count
from cenn.typing import FloatArray, IntArray, Shape

type TransformedFilter = tuple[FloatArray, int]  # 36 packed matrices and their panel stride.

FILTER_SIZES = (3, 5)
_CACHE_BYTES = 1 << 20  # The approximate size of a core's private cache.
_FILTER_BLOCK = 32  # The number of input and output channels whose taps are transformed together.


def estimate_cycles(
    filter_size: int, input_channels: int, out_shape: Shape, dtype: FloatDType
) -> int:
    """Estimate the CPU cycles of a convolution, including the transform of its filter."""
    in_vectors, out_vectors = (
        ceil_divide(count, get_lane_count(dtype)) for count in (input_channels, out_shape[3])
    )
    tile_count = compute_tile_grid(filter_size, out_shape)[2]
    return (tile_count + 16) * PLANE_COUNT * input_channels * out_vectors // 2 + tile_count * (
        150 * in_vectors + 220 * out_vectors
    )


def transform_filter(
    weight: FloatArray, reverse: bool, allocate: Allocator = allocate_array
) -> TransformedFilter:
    """Transform and pack `weight`. With `reverse`, flip and transpose it for the input gradient."""
    size, dtype, lane_count = len(weight), weight.dtype, get_lane_count(weight.dtype)
    input_channels, output_channels = weight.shape[:1:-1] if reverse else weight.shape[2:]
    stride = compute_padded_stride(input_channels * lane_count, dtype)
    packed = allocate((PLANE_COUNT * ceil_divide(output_channels, lane_count) * stride,), dtype)
    _make_filter_kernel(size)(
        ceil_divide(input_channels, _FILTER_BLOCK) * ceil_divide(output_channels, _FILTER_BLOCK),
        (weight.ravel(), (input_channels, output_channels), reverse),
        (packed, stride),
        get_scratch_buffer(
            (PATCH_SIZE + size) * size * compute_padded_stride(_FILTER_BLOCK**2, dtype), dtype
        ),
    )
    return packed, stride


@cache
def _make_filter_kernel(size: int) -> ParallelKernel:
    @trace_tasks
    def transform_taps(
        task: Value,
        worker_index: Value,
        taps: TracedMatrix,
        packed: StridedBuffer,
        scratch_buffer: StridedBuffer,
    ) -> None:
        (weight, (input_channels, output_channels), reverse), panels = taps, Strided(*packed)
        lane_count, row_blocks = (
            get_lane_count(weight.dtype),
            ceil_divide(input_channels, _FILTER_BLOCK),
        )
        top, bottom = get_task_range(task % row_blocks, _FILTER_BLOCK, input_channels)
        left, right = get_task_range(task // row_blocks, _FILTER_BLOCK, output_channels)
        tap = Strided(
            Strided(*scratch_buffer)(worker_index),
            compute_padded_stride(_FILTER_BLOCK**2, weight.dtype),
        )
        intermediate = Strided(tap(size * size), tap.stride)

        for index in loop(0, size * size):
            source = (
                weight
                + where(reverse, size * size - 1 - index, index) * input_channels * output_channels
            )
            matrix, block_size = (
                (source, (input_channels, output_channels), reverse),
                (bottom - top, right - left),
            )
            pack_block(
                matrix, (top, left), block_size, Strided(tap(index), _FILTER_BLOCK * lane_count)
            )
        for first_channel in loop(0, right - left, lane_count):
            start, length = first_channel * _FILTER_BLOCK, (bottom - top) * lane_count
            for column in loop(0, size):
                for offset in loop(start, start + length, lane_count):
                    values = [tap(i * size + column).load(offset, lane_count) for i in range(size)]
                    for i, value in enumerate(evaluate_polynomial(values)):
                        intermediate(i * size + column).store(offset, value * LAGRANGE_WEIGHTS[i])
            origin = panels((left + first_channel) // lane_count) + top * lane_count
            plane = Strided(origin, ceil_divide(output_channels, lane_count) * panels.stride)
            for row in loop(0, PATCH_SIZE):
                for offset in loop(0, length, lane_count):
                    values = [
                        intermediate(row * size + j).load(start + offset, lane_count)
                        for j in range(size)
                    ]
                    for j, value in enumerate(evaluate_polynomial(values)):
                        plane(row * PATCH_SIZE + j).store(offset, value * LAGRANGE_WEIGHTS[j])

    return transform_taps


def convolve(
    x: FloatArray,
    weights: TransformedFilter,
    filter_size: int,
    padding: Pair,
    border: Border,
    out: FloatArray,
    epilogue: EpilogueArguments,
) -> None:
    """Correlate `x` with `weights`, and write to `out` through the `epilogue` made for it."""
    tile_size, grid, passes, plan, scratch_size = _plan_tasks(
        filter_size, x.shape[3], out.shape, x.dtype, get_worker_count()
    )
    arguments = make_reader_arguments(x, padding, border, grid, tile_size), weights, epilogue, plan
    for tasks in passes:
        _make_convolution_kernel(filter_size)(
            len(tasks), tasks.ravel(), *arguments, get_scratch_buffer(scratch_size, x.dtype)
        )


@lru_cache(1024)
def _plan_tasks(
    filter_size: int, input_channels: int, out_shape: Shape, dtype: FloatDType, worker_count: int
) -> tuple[int, Pair, list[IntArray], tuple[Shape, ...], int]:
    """Return the tile size, the grid, each pass's tasks, the kernel's plan and the scratch size.

    A task is a tile range, a plane range, and flags for the input and output transforms. Usually it
    runs all three phases. With few tiles, reading the filter would dominate each task. Then each
    phase is a separate pass over shared planes, and a task multiplies some planes for every tile.
    """
    (tile_size, grid, tile_count), channels = (
        compute_tile_grid(filter_size, out_shape),
        (input_channels, out_shape[3]),
    )
    is_filter_large = PLANE_COUNT * math.prod(channels) * dtype.itemsize > _CACHE_BYTES
    is_sharing_cheap = 8 * tile_count * sum(channels) < math.prod(channels) * worker_count
    is_shared = is_filter_large and is_sharing_cheap and 1 < worker_count >= tile_count / ROW_BLOCK
    if is_shared:
        block_size, tile_ranges = tile_count, split_range(tile_count, worker_count, ROW_PADDING)
        passes = [
            [(*tile_range, 0, 0, True, False) for tile_range in tile_ranges],
            [
                (0, tile_count, *plane_range, False, False)
                for plane_range in split_range(PLANE_COUNT, 2 * worker_count)
            ],
            [(*tile_range, 0, 0, False, True) for tile_range in tile_ranges],
        ]
    else:
        block_size = 5 * ROW_PADDING if is_filter_large else ROW_BLOCK
        tasks_per_worker = min(max(tile_count // (2 * block_size * worker_count), 1), 16)
        task_count = min(
            tasks_per_worker * worker_count,
            estimate_cycles(filter_size, input_channels, out_shape, dtype) // 50_000 + 1,
        )
        passes = [
            [
                (*tile_range, 0, PLANE_COUNT, True, True)
                for tile_range in split_range(tile_count, task_count, ROW_PADDING)
            ]
        ]
    layouts = [
        compute_plane_layout(round_up(block_size, ROW_PADDING), count, dtype) for count in channels
    ]
    planes = [(max(layouts)[0], *layout[1:]) for layout in layouts]
    bands = [compute_band_layout(count, dtype) for count in channels]
    bands_size = (PATCH_SIZE + 2) * (bands[0][1] + bands[1][1])
    scratch_size = bands_size + (2 * PLANE_COUNT if is_shared else PLANE_COUNT + 1) * planes[0][0]
    plan = out_shape, (tile_count, block_size, bands_size, is_shared), *planes, *bands
    return tile_size, grid, [np.array(tasks, np.int64) for tasks in passes], plan, scratch_size


@cache
def _make_convolution_kernel(filter_size: int) -> ParallelKernel:
    tile_size = PATCH_SIZE + 1 - filter_size

    @trace_tasks
    def convolve_tiles(
        task: Value,
        worker_index: Value,
        tasks: Pointer,
        x: TracedReaderArguments,
        packed: StridedBuffer,
        epilogue: TracedEpilogueArguments,
        plan: tuple[Values, Values, TracedPlaneLayout, TracedPlaneLayout, ValuePair, ValuePair],
        scratch_buffer: StridedBuffer,
    ) -> None:
        start, stop, *plane_range, transforms_input, transforms_output = (
            tasks[6 * task + i] for i in range(6)
        )
        out_shape, sizes, in_layout, out_layout, in_band, out_band = plan
        tile_count, max_block_size, bands_size, is_shared = sizes
        panels, band = Strided(*packed), Strided(Strided(*scratch_buffer)(worker_index), in_band[1])
        reader = PatchReader(x, tile_size, band, in_band[0])
        writer = TileWriter(
            out_shape,
            x[2],
            epilogue,
            tile_size,
            Strided(band(PATCH_SIZE), out_band[1]),
            out_band[0],
        )
        panel_count = ceil_divide(writer.channel_count, get_lane_count(panels.start.dtype))

        # Unless planes are shared, a product overwrites the previous input plane, which is cached.
        base = Strided(*scratch_buffer)(where(is_shared, 0, worker_index)) + bands_size
        input_offset, row = (
            where(is_shared, PLANE_COUNT * in_layout[0], in_layout[0]),
            where(is_shared, start, 0),
        )
        products = Planes(base + row * out_layout[1], *out_layout)
        patches = Planes(base + input_offset + row * in_layout[1], *in_layout)

        block_size = round_up(
            ceil_divide(stop - start, ceil_divide(stop - start, max_block_size)), ROW_PADDING
        )
        for first_tile in loop(start, stop, block_size):
            count = minimum(stop - first_tile, block_size)
            with if_then(transforms_input != 0):
                reader.transform_to_planes(
                    (first_tile, count),
                    (0, reader.channel_count),
                    transform_input,
                    PATCH_SIZE,
                    patches,
                )
            for plane in loop(*plane_range):
                with if_then((plane < count) & (is_shared == 0)):
                    reader.prefetch_tile(minimum(first_tile + count + plane, tile_count - 1))
                    writer.prefetch_tile(first_tile + plane)
                weights = Strided(panels(plane * panel_count), panels.stride)
                multiply_panels(
                    Strided(patches(plane), patches.tile_stride),
                    weights,
                    Strided(products(plane), products.tile_stride),
                    (count, reader.channel_count, panel_count),
                    prefetcher=make_panel_prefetcher(weights),
                )
            with if_then(transforms_output != 0):
                writer.transform_from_planes((first_tile, count), products)

    return convolve_tiles
