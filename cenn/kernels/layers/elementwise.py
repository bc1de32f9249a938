"""Compiling a scalar formula into a parallel kernel over arrays."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from cenn.kernels.layers.microkernel import Strided
from cenn.kernels.layers.vectors import (
    FloatDType,
    StridedBuffer,
    Values,
    clear_elements,
    compute_task_size,
    copy_elements,
    flatten_array,
    get_task_range,
    iter_spans,
    loop,
    trace_tasks,
)
from cenn.kernels.runtime.buffers import allocate_array, ceil_divide, get_scratch_buffer
from cenn.kernels.runtime.simd import Pointer, Value, Variable, full, get_lane_count, minimum
from cenn.kernels.runtime.threads import get_worker_count
from cenn.typing import FloatArray

# A function of any fixed number of values, which only `...` can express.
type Formula = Callable[..., Value | Values]  # type: ignore[explicit-any]


class Elementwise:
    """Evaluates `formula(*arrays, *per_channel, *scalars)` for each element of same-shape arrays.

    Each of `per_channel` has one value for each index of the last axis. `formula` returns a value
    for each output, followed by `sum_count` terms that are summed per channel.
    """

    def __init__(self, formula: Formula, sum_count: int = 0) -> None:
        self._sum_count = sum_count

        def run_task(
            task: Value,
            worker_index: Value,
            arrays: tuple[Pointer, ...],
            per_channel: tuple[Pointer, ...],
            scalars: Values,
            outputs: tuple[Pointer, ...],
            partial_sums: Pointer,
            scratch_buffer: StridedBuffer,
            plan: Values,
        ) -> None:
            (task_size, element_count, period, channel_count), dtype = plan, arrays[0].dtype
            start, stop = get_task_range(task, task_size, element_count)
            constants = [full(scalar, dtype, get_lane_count(dtype)) for scalar in scalars]
            scratch_row = Strided(Strided(*scratch_buffer)(worker_index), period)
            totals, tables = (
                scratch_row.start,
                [scratch_row(sum_count + i) for i in range(len(per_channel))],
            )
            if sum_count:
                clear_elements(totals, sum_count * period)
            for values, table in zip(per_channel, tables, strict=True):
                for offset in loop(0, period, channel_count):
                    copy_elements(values, table + offset, channel_count)
            for offset in loop(start, stop, period):
                for span in iter_spans(minimum(stop - offset, period), dtype):
                    operands = [array + offset for array in arrays] + tables
                    results = formula(*map(span.load, operands), *constants)
                    results = results if isinstance(results, tuple) else (results,)
                    for output, result in zip(outputs, results, strict=False):
                        span.store(output + offset, result)
                    for index, term in enumerate(results[len(outputs) :]):
                        span.store(scratch_row(index), span.load(scratch_row(index)) + term)
            if sum_count:
                copy_elements(totals, partial_sums + task * sum_count * period, sum_count * period)

        run_task.__name__ = formula.__name__
        self._kernel = trace_tasks(run_task)

    def __call__(
        self,
        *arrays: FloatArray,
        per_channel: Sequence[ArrayLike] = (),
        scalars: Sequence[SupportsFloat] = (),
    ) -> FloatArray:
        """Return the only output of the formula as a new array."""
        out = allocate_array(arrays[0].shape, arrays[0].dtype)
        self.run_into((out,), *arrays, per_channel=per_channel, scalars=scalars)
        return out

    def run_into(
        self,
        outputs: Sequence[FloatArray],
        *arrays: FloatArray,
        per_channel: Sequence[ArrayLike] = (),
        scalars: Sequence[SupportsFloat] = (),
    ) -> FloatArray:
        """Fill the contiguous `outputs`, which may alias `arrays`, and return one row per sum."""
        shape, dtype, element_count = arrays[0].shape, arrays[0].dtype, arrays[0].size
        for array in (*arrays[1:], *outputs):
            if array.shape != shape:
                raise ValueError(
                    f"All arrays and outputs must have shape {shape}, but got {array.shape}."
                )
        channel_count = shape[-1] if per_channel or self._sum_count else 1
        plan = _plan_tasks(element_count, channel_count, len(arrays), dtype, get_worker_count())
        task_count, period = ceil_divide(element_count, plan[0]), plan[2]
        partial_sums = np.empty(task_count * self._sum_count * period, dtype)
        self._kernel(
            task_count,
            tuple([flatten_array(array, dtype) for array in arrays]),
            tuple([_broadcast_to_channels(values, channel_count, dtype) for values in per_channel]),
            tuple(map(float, scalars)),
            tuple([output.ravel() for output in outputs]),
            partial_sums,
            get_scratch_buffer((self._sum_count + len(per_channel)) * period, dtype),
            plan,
        )
        sums = np.empty((self._sum_count, channel_count), dtype)
        if self._sum_count:
            _reduce_task_sums(
                1, partial_sums, sums.ravel(), (task_count, self._sum_count, period, channel_count)
            )
        return sums


def compile_elementwise(sum_count: int = 0) -> Callable[[Formula], Elementwise]:
    """Return a decorator that wraps a formula in `Elementwise(formula, sum_count)`."""
    return lambda formula: Elementwise(formula, sum_count)


@lru_cache(4096)
def _plan_tasks(
    element_count: int, channel_count: int, array_count: int, dtype: FloatDType, worker_count: int
) -> tuple[int, ...]:
    """Return the task size, `element_count`, the period and `channel_count`.

    The period is a multiple of `channel_count`, and for few channels also of the lane count.
    """
    common_multiple = math.lcm(channel_count, get_lane_count(dtype))
    period = (
        channel_count
        if channel_count >= 128
        else common_multiple * ceil_divide(128, common_multiple)
    )
    max_task_size = 1024 * period  # A longer float32 sum would accumulate too much rounding error.
    return (
        min(compute_task_size(element_count, array_count / 4, period), max_task_size),
        element_count,
        period,
        channel_count,
    )


def _broadcast_to_channels(values: ArrayLike, channel_count: int, dtype: FloatDType) -> FloatArray:
    values = flatten_array(values, dtype)
    return values if len(values) == channel_count else np.full(channel_count, values, dtype)


@trace_tasks
def _reduce_task_sums(
    _: Value, __: Value, partial_sums: Pointer, out: Pointer, sizes: Values
) -> None:
    """Sum `partial_sums` per channel into `out`, in float64 and in a fixed order."""
    task_count, sum_count, period, channel_count = sizes
    for index in loop(0, sum_count):
        for span in iter_spans(channel_count, out.dtype):
            total = Variable(full(0, np.float64, span.width))
            for task in loop(0, task_count):
                for offset in loop(0, period, channel_count):
                    total.value += span.load(
                        partial_sums + (task * sum_count + index) * period + offset
                    )
            span.store(out + index * channel_count, total.value.astype(out.dtype))
