"""The weight gradient of Winograd's convolution: 36 matrix products, summed over the tiles."""

import math
from functools import cache, lru_cache

from cenn.kernels.layers.borders import Border, Pair
from cenn.kernels.layers.microkernel import (
    ROW_BLOCK,
    ROW_PADDING,
    Strided,
    compute_padded_stride,
    multiply_panels,
)
from cenn.kernels.layers.pointwise import reduce_partial_sums
from cenn.kernels.layers.vectors import (
    FloatDType,
    StridedBuffer,
    ValuePair,
    get_task_range,
    iter_spans,
    loop,
    trace_tasks,
)
from cenn.kernels.layers.winograd_tiles import (
    PatchReader,
    Planes,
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
    transform_output,
)
from cenn.kernels.runtime.buffers import allocate_array, ceil_divide, get_scratch_buffer, round_up
from cenn.kernels.runtime.simd import Pointer, Value, get_lane_count, minimum, where
from cenn.kernels.runtime.threads import ParallelKernel, get_worker_count
from cenn.typing import FloatArray, Shape

_MAX_BLOCK_CHANNELS, _MAX_BLOCK_TILES = 96, 48

type _TracedPlan = tuple[
    ValuePair, Value, ValuePair, ValuePair, tuple[TracedPlaneLayout, ...], tuple[ValuePair, ...]
]


def compute_weight_gradient(
    x: FloatArray,
    gradient: FloatArray,
    padding: Pair,
    border: Border,
    out: FloatArray,
    accumulate: bool,
) -> None:
    """Store the weight gradient for `x` and `gradient` in `out`, or add it if `accumulate`."""
    filter_size, dtype = len(out), out.dtype
    tile_size, grid, tile_count = compute_tile_grid(filter_size, gradient.shape)
    task_counts, plan, scratch_size = _plan_tasks(
        out.shape[2], out.shape[3], tile_count, dtype, get_worker_count()
    )
    split_count = task_counts[2]
    target = out if split_count == 1 else allocate_array((split_count, *out.shape), dtype)
    _make_kernel(filter_size)(
        math.prod(task_counts),
        make_reader_arguments(x, padding, border, grid, tile_size),
        make_reader_arguments(gradient, (0, 0), "zeros", grid, tile_size),
        (target.ravel(), accumulate and split_count == 1),
        plan,
        get_scratch_buffer(scratch_size, dtype),
    )
    if split_count > 1:
        reduce_partial_sums(target, out, accumulate)


@lru_cache(1024)
def _plan_tasks(
    input_channels: int, output_channels: int, tile_count: int, dtype: FloatDType, worker_count: int
) -> tuple[Shape, tuple[object, ...], int]:
    """Return the task counts, the kernel's plan and the scratch size.

    A task sums over a range of tiles, for a block of channels whose sums fit in the cache.
    """
    lane_count = get_lane_count(dtype)
    height, width = (
        min(
            round_up(ceil_divide(count, ceil_divide(count, _MAX_BLOCK_CHANNELS)), lane_count), count
        )
        for count in (input_channels, output_channels)
    )
    block_counts = ceil_divide(input_channels, height), ceil_divide(output_channels, width)
    total_blocks = math.prod(block_counts)
    split_count = (
        1
        if total_blocks >= 4 * worker_count
        else worker_count // math.gcd(total_blocks, worker_count)
    )
    task_size = max(ceil_divide(tile_count, split_count), ROW_BLOCK)
    depth = ceil_divide(task_size, ceil_divide(task_size, _MAX_BLOCK_TILES))

    panel_stride = compute_padded_stride(depth * lane_count, dtype)
    layouts = (
        compute_plane_layout(depth, height, dtype),
        (
            compute_padded_stride(ceil_divide(width, lane_count) * panel_stride, dtype),
            lane_count,
            panel_stride,
        ),
        compute_plane_layout(height + ROW_PADDING, width, dtype),
    )
    bands = compute_band_layout(height, dtype), compute_band_layout(width, dtype)
    scratch_size = PLANE_COUNT * sum(layout[0] for layout in layouts) + PATCH_SIZE * max(
        bands[0][1], bands[1][1]
    )
    plan = (task_size, tile_count), depth, (height, width), block_counts, layouts, bands
    return (*block_counts, ceil_divide(tile_count, task_size)), plan, scratch_size


@cache
def _make_kernel(filter_size: int) -> ParallelKernel:
    tile_size = PATCH_SIZE + 1 - filter_size

    @trace_tasks
    def correlate_tiles(
        task: Value,
        worker_index: Value,
        x: TracedReaderArguments,
        gradient: TracedReaderArguments,
        out: tuple[Pointer, Value],
        plan: _TracedPlan,
        scratch_buffer: StridedBuffer,
    ) -> None:
        partition, depth, block_shape, block_counts, layouts, bands = plan
        patches = Planes(Strided(*scratch_buffer)(worker_index), *layouts[0])
        gradients = Planes(patches(PLANE_COUNT), *layouts[1])
        sums = Planes(gradients(PLANE_COUNT), *layouts[2])
        x_reader = PatchReader(x, tile_size, Strided(sums(PLANE_COUNT), bands[0][1]), bands[0][0])
        gradient_reader = PatchReader(
            gradient, tile_size, Strided(sums(PLANE_COUNT), bands[1][1]), bands[1][0]
        )
        split = task // (block_counts[0] * block_counts[1])
        rows = get_task_range(
            task // block_counts[1] % block_counts[0], block_shape[0], x_reader.channel_count
        )
        columns = get_task_range(
            task % block_counts[1], block_shape[1], gradient_reader.channel_count
        )
        height, width = rows[1] - rows[0], columns[1] - columns[0]

        start, stop = get_task_range(split, *partition)
        for first_tile in loop(start, stop, depth):
            count = minimum(stop - first_tile, depth)
            x_reader.transform_to_planes(
                (first_tile, count), rows, transform_input, PATCH_SIZE, patches
            )
            gradient_reader.transform_to_planes(
                (first_tile, count), columns, evaluate_polynomial, tile_size, gradients
            )
            for plane in loop(0, PLANE_COUNT):
                multiply_panels(
                    Strided(patches(plane), 1),
                    Strided(gradients(plane), gradients.vector_stride),
                    Strided(sums(plane), sums.tile_stride),
                    (height, count, ceil_divide(width, get_lane_count(sums.start.dtype))),
                    lambda k: k * patches.tile_stride,
                    accumulate=first_tile > start,
                )
        tap_size = x_reader.channel_count * gradient_reader.channel_count
        origin = (
            split * filter_size * filter_size * tap_size
            + rows[0] * gradient_reader.channel_count
            + columns[0]
        )
        taps = Planes(out[0] + origin, tap_size, gradient_reader.channel_count, vector_stride=0)
        _transform_to_taps(filter_size, sums, (height, width), taps, accumulate=out[1])

    return correlate_tiles


def _transform_to_taps(
    filter_size: int, sums: Planes, shape: ValuePair, taps: Planes, accumulate: Value
) -> None:
    """Apply the transpose of the filter transform to `sums`, which it overwrites, into `taps`."""
    (height, width), dtype = shape, sums.start.dtype
    lane_count = get_lane_count(dtype)
    for column in loop(0, PATCH_SIZE):
        for offset in loop(0, height * sums.tile_stride, lane_count):
            values = [
                sums(i * PATCH_SIZE + column).load(offset, lane_count) * LAGRANGE_WEIGHTS[i]
                for i in range(PATCH_SIZE)
            ]
            for i, value in enumerate(transform_output(filter_size, values)):
                sums(i * PATCH_SIZE + column).store(offset, value)
    for row in loop(0, filter_size):
        for channel in loop(0, height):
            source = Strided(sums(row * PATCH_SIZE) + channel * sums.tile_stride, sums.plane_stride)
            target = Strided(
                taps(row * filter_size) + channel * taps.tile_stride, taps.plane_stride
            )
            for span in iter_spans(width, dtype):
                values = [
                    source(j).load(span.offset, lane_count) * LAGRANGE_WEIGHTS[j]
                    for j in range(PATCH_SIZE)
                ]
                for j, value in enumerate(transform_output(filter_size, values)):
                    span.store(target(j), value + where(accumulate, span.load(target(j)), 0))
