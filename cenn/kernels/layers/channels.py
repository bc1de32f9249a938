"""Concatenating and slicing arrays along the channel axis."""

from collections.abc import Sequence
from itertools import accumulate

from cenn.kernels.layers.microkernel import Strided
from cenn.kernels.layers.vectors import (
    StridedBuffer,
    ValuePair,
    compute_task_size,
    copy_elements,
    flatten_array,
    get_task_range,
    loop,
    trace_tasks,
)
from cenn.kernels.runtime.buffers import allocate_array, ceil_divide
from cenn.kernels.runtime.simd import Value
from cenn.typing import FloatArray


def concatenate_channels(arrays: Sequence[FloatArray]) -> FloatArray:
    """Concatenate `arrays`, whose shapes must differ only in the last axis."""
    starts = [0, *accumulate(array.shape[-1] for array in arrays)]
    out = allocate_array((*arrays[0].shape[:-1], starts.pop()), arrays[0].dtype)
    for array, start in zip(arrays, starts, strict=True):
        _copy_channels(array, 0, out, start, array.shape[-1])
    return out


def slice_channels(array: FloatArray, start: int, count: int) -> FloatArray:
    """Return a contiguous copy of `array[..., start : start + count]`."""
    out = allocate_array((*array.shape[:-1], count), array.dtype)
    _copy_channels(array, start, out, 0, count)
    return out


def _copy_channels(
    source: FloatArray, source_start: int, target: FloatArray, target_start: int, count: int
) -> None:
    if source.shape[:-1] != target.shape[:-1] or source_start + count > source.shape[-1]:
        raise ValueError(
            f"source must have the leading axes {target.shape[:-1]} and at least "
            f"{source_start + count} channels, but got shape {source.shape}."
        )
    pixel_count = source.size // source.shape[-1]
    task_size = compute_task_size(pixel_count, count / 2 + 2)
    _copy_pixels(
        ceil_divide(pixel_count, task_size),
        (flatten_array(source, target.dtype)[source_start:], source.shape[-1]),
        (target.ravel()[target_start:], target.shape[-1]),
        count,
        (task_size, pixel_count),
    )


@trace_tasks
def _copy_pixels(
    task: Value,
    _: Value,
    source: StridedBuffer,
    target: StridedBuffer,
    channel_count: Value,
    partition: ValuePair,
) -> None:
    for pixel in loop(*get_task_range(task, *partition)):
        copy_elements(Strided(*source)(pixel), Strided(*target)(pixel), channel_count)
