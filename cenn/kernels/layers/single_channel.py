"""Convolution with one output channel, where the microkernel would use one lane of each vector.

Here the lanes hold the input channels. Each output pixel of a span has a vector of partial sums,
and all the vectors of the span are then reduced across their lanes together.
"""

from functools import cache

from cenn.kernels.layers.borders import Border, Pair, compute_source_indices
from cenn.kernels.layers.vectors import (
    Epilogue,
    EpilogueArguments,
    Span,
    TracedEpilogueArguments,
    ValuePair,
    Values,
    compute_task_size,
    get_constant_array,
    get_task_range,
    iter_spans,
    loop,
    make_zero_vector,
    trace_tasks,
)
from cenn.kernels.runtime.buffers import ceil_divide
from cenn.kernels.runtime.simd import Pointer, Value, Variable, fma, get_lane_count, if_then, where
from cenn.kernels.runtime.threads import ParallelKernel
from cenn.typing import FloatArray

MAX_FILTER_WIDTH = 7


def convolve(
    x: FloatArray,
    weight: FloatArray,
    padding: Pair,
    border: Border,
    out: FloatArray,
    epilogue: EpilogueArguments,
) -> None:
    """Correlate `x` with `weight`, and write to `out` through the `epilogue` made for it."""
    (image_count, height, width, _), (filter_height, filter_width, channel_count, _) = (
        out.shape,
        weight.shape,
    )
    row_count, lane_count = image_count * height, get_lane_count(x.dtype)
    task_size = compute_task_size(row_count, width * (weight.size / lane_count + 2))
    padding_tables = (
        compute_source_indices(x.shape[1], padding[0], height + filter_height, border),
        compute_source_indices(x.shape[2], padding[1], width + filter_width + lane_count, border),
        get_constant_array(0, channel_count, x.dtype),
    )
    plan = x.shape, out.shape, filter_height, (task_size, row_count)
    _make_kernel(filter_width)(
        ceil_divide(row_count, task_size), x.ravel(), weight.ravel(), padding_tables, epilogue, plan
    )


@cache
def _make_kernel(filter_width: int) -> ParallelKernel:
    @trace_tasks
    def convolve_rows(
        task: Value,
        _: Value,
        x: Pointer,
        weight: Pointer,
        padding_tables: tuple[Pointer, ...],
        epilogue_arguments: TracedEpilogueArguments,
        plan: tuple[Values, Values, Value, ValuePair],
    ) -> None:
        (
            (_, height, width, channel_count),
            (_, out_height, out_width, _),
            filter_height,
            partition,
        ) = plan
        (source_rows, source_columns, zeros), lane_count = padding_tables, get_lane_count(x.dtype)
        epilogue = Epilogue(epilogue_arguments)
        for out_row in loop(*get_task_range(task, *partition)):
            image = x + out_row // out_height * height * width * channel_count
            for pixel_span in iter_spans(out_width, x.dtype):
                totals = [Variable(make_zero_vector(x.dtype)) for _ in range(lane_count)]
                prefetch_pixel = (
                    source_rows[out_row % out_height + filter_height] * width + pixel_span.offset
                )
                image.prefetch_range(prefetch_pixel * channel_count, lane_count * channel_count)
                for i in loop(0, filter_height):
                    row = source_rows[out_row % out_height + i]
                    pixels = [
                        where(column >= 0, image + (row * width + column) * channel_count, zeros)
                        for column in (
                            source_columns[pixel_span.offset + j]
                            for j in range(lane_count + filter_width - 1)
                        )
                    ]
                    with if_then(row >= 0):
                        for span in iter_spans(channel_count, x.dtype):
                            taps = [
                                span.load(weight + (i * filter_width + j) * channel_count)
                                for j in range(filter_width)
                            ]
                            _accumulate_row(totals, taps, pixels, span)
                sums = _sum_lanes([total.value for total in totals])
                epilogue.make_writer(pixel_span, lanes_are_pixels=True)(out_row * out_width, sums)

    return convolve_rows


def _accumulate_row(
    totals: list[Variable], taps: list[Value], pixels: list[Pointer], span: Span
) -> None:
    for i, pixel in enumerate(pixels):
        value = span.load(pixel)
        for j, tap in enumerate(taps):
            if 0 <= i - j < len(totals):
                totals[i - j].value = fma(value, tap, totals[i - j].value)


def _sum_lanes(vectors: list[Value]) -> Value:
    """Return a vector whose lane i is the sum of `vectors[i]`, by pairwise horizontal addition."""
    even, odd = (list(range(start, 2 * len(vectors), 2)) for start in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(b, even) + a.shuffle(b, odd) for a, b in pairs]
    return vectors[0]
