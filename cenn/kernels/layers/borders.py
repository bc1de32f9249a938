"""Padding: the values that a filter reads outside an image."""

from functools import lru_cache
from typing import Literal

import numpy as np

from cenn.kernels.layers.vectors import (
    ValuePair,
    Values,
    clear_elements,
    compute_task_size,
    copy_elements,
    get_task_range,
    loop,
    trace_tasks,
)
from cenn.kernels.runtime.buffers import allocate_array, ceil_divide
from cenn.kernels.runtime.simd import Pointer, Value, if_then
from cenn.typing import FloatArray, IntArray

Border = Literal["zeros", "edge", "wrap"]  # Not a `type` alias, because `get_args` reads it.
type Pair = tuple[int, int]


def to_pair(value: int | Pair) -> Pair:
    """Return `value` as (rows, columns). A single integer applies to both axes."""
    rows, columns = value if isinstance(value, (tuple, list)) else (value, value)
    return int(rows), int(columns)


@lru_cache(1024)
def compute_source_indices(
    length: int, leading_padding: int, padded_length: int, border: Border
) -> IntArray:
    """Return the source index of each position on a padded axis, or -1 for zero padding."""
    positions = np.arange(padded_length) - leading_padding
    if border == "zeros":
        return np.where((positions >= 0) & (positions < length), positions, -1)
    return positions % length if border == "wrap" else positions.clip(0, length - 1)


def pad_images(x: FloatArray, leading_padding: Pair, size: Pair, border: Border) -> FloatArray:
    """Pad the images `x` to `size`, with `leading_padding` rows above and columns to the left."""
    image_count, height, width, channel_count = x.shape
    if size == (height, width):
        return x
    out = allocate_array((image_count, *size, channel_count), x.dtype)
    source_rows = compute_source_indices(height, leading_padding[0], size[0], border)
    source_columns = compute_source_indices(width, leading_padding[1], size[1], border)
    row_count = image_count * size[0]
    task_size = compute_task_size(row_count, size[1] * channel_count / 4 + 50)
    plan = x.shape, size, leading_padding[1], (task_size, row_count)
    _pad_rows(
        ceil_divide(row_count, task_size), x.ravel(), source_rows, source_columns, out.ravel(), plan
    )
    return out


@trace_tasks
def _pad_rows(
    task: Value,
    _: Value,
    x: Pointer,
    source_rows: Pointer,
    source_columns: Pointer,
    out: Pointer,
    plan: tuple[Values, ValuePair, Value, ValuePair],
) -> None:
    (_, height, width, channel_count), (out_height, out_width), left, partition = plan
    for out_row in loop(*get_task_range(task, *partition)):
        row, target = source_rows[out_row % out_height], out + out_row * out_width * channel_count
        with if_then(row < 0):
            clear_elements(target, out_width * channel_count)
        with if_then(row >= 0):
            source = x + (out_row // out_height * height + row) * width * channel_count
            copy_elements(source, target + left * channel_count, width * channel_count)
            for start, stop in (0, left), (left + width, out_width):
                for column in loop(start, stop):
                    with if_then(source_columns[column] < 0):
                        clear_elements(target + column * channel_count, channel_count)
                    with if_then(source_columns[column] >= 0):
                        copy_elements(
                            source + source_columns[column] * channel_count,
                            target + column * channel_count,
                            channel_count,
                        )
