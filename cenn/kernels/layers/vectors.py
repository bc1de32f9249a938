"""Utilities of the traced layer kernels: task partitioning, vector loops and the epilogue."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike

from cenn.kernels.runtime import simd
from cenn.kernels.runtime.buffers import ceil_divide
from cenn.kernels.runtime.simd import (
    Index,
    Pointer,
    Value,
    Variable,
    fma,
    get_lane_count,
    if_then,
    make_prefix_mask,
    where,
)
from cenn.kernels.runtime.threads import ParallelKernel, bind_worker_pool, get_worker_count
from cenn.kernels.runtime.work_queue import make_launcher
from cenn.typing import FloatArray

type FloatDType = np.dtype[np.float32 | np.float64]
type Bounds = tuple[float, float]
type EpilogueArguments = tuple[FloatArray, FloatArray, FloatArray, FloatArray, bool, float, float]

# Tuples as a traced function receives them.
type Values = tuple[Value, ...]
type ValuePair = tuple[Value, Value]
type StridedBuffer = tuple[Pointer, Value]  # An array and its stride.
type TracedEpilogueArguments = tuple[Pointer, Pointer, Pointer, Pointer, Value, Value, Value]

UNBOUNDED = (-math.inf, math.inf)

loop = partial(simd.for_range, unroll=1)


def trace_tasks[**P](function: Callable[P, None]) -> ParallelKernel:
    """Compile the traced `function` as `parallel` compiles an ordinary one.

    Pass flattened arrays to the result, so that it is not specialised on their rank.
    """
    # Trace into the launcher: a separate kernel would be compiled twice, alone and in its caller.
    return bind_worker_pool(make_launcher(function, simd.trace_function))


def compute_task_size(item_count: int, item_cycles: float, multiple: int = 1) -> int:
    """Return the number of items per task, for items that each cost about `item_cycles`."""
    return _compute_task_size(item_count, item_cycles, multiple, get_worker_count())


@lru_cache(4096)
def _compute_task_size(
    item_count: int, item_cycles: float, multiple: int, worker_count: int
) -> int:
    max_tasks = int(item_count * item_cycles / 30_000)  # Dispatch would dominate a shorter task.
    task_count = min(max_tasks // worker_count, 8) * worker_count or max(max_tasks, 1)
    return max(ceil_divide(item_count, task_count * multiple), 1) * multiple


def get_task_range(task: Value, task_size: Index, item_count: Value) -> ValuePair:
    """Return the half-open range of the item indices that `task` processes."""
    return task * task_size, simd.minimum(task * task_size + task_size, item_count)


class Span:
    """A vector of `width` elements at `offset` in an array, masked to `count` lanes if not None."""

    def __init__(self, offset: Value, width: int, count: Value | None = None) -> None:
        self.offset, self.width, self.count = offset, width, count
        self._mask = None if count is None else make_prefix_mask(count, width)

    def load(self, array: Pointer) -> Value:
        return array.load(self.offset, self.width, self._mask)

    def store(self, array: Pointer, value: Value) -> None:
        if self.count is None or simd.VECTOR_BYTES == 64:
            array.store(self.offset, value, self._mask)
            return
        # Without AVX-512, a few narrow stores are much faster than a masked store.
        array += self.offset
        while value.width > 1:
            half = value.width // 2
            low = value.shuffle(value, list(range(half)))
            high = value.shuffle(value, list(range(half, 2 * half)))
            stores_low = (self.count & half) != 0
            with if_then(stores_low):
                array.store(0, low if half > 1 else value.reduce(lambda first, _: first))
            array, value = array + (self.count & half), where(stores_low, high, low)


def iter_spans(count: Value, dtype: FloatDType, interleave: int = 1) -> Iterator[Span]:
    """Yield spans that cover `count` elements.

    The loop body is traced for full vectors, and again for the remainder. Processing `interleave`
    vectors per iteration hides the latency of a long formula.
    """
    width = get_lane_count(dtype)
    remainder, start = count & (width - 1), count * 0
    if interleave > 1:
        start = count - count % (interleave * width)
        for offset in loop(0, start, interleave * width):
            yield Span(offset, interleave * width)
    for offset in loop(start, count - remainder, width):
        yield Span(offset, width)
    with if_then(remainder != 0):
        yield Span(count - remainder, width, remainder)


def make_zero_vector(dtype: FloatDType) -> Value:
    return simd.full(0, dtype, get_lane_count(dtype))


def copy_elements(source: Pointer, target: Pointer, count: Value) -> None:
    for span in iter_spans(count, source.dtype):
        span.store(target, span.load(source))


def clear_elements(target: Pointer, count: Value) -> None:
    for span in iter_spans(count, target.dtype):
        span.store(target, make_zero_vector(target.dtype))


@lru_cache(64)
def get_constant_array(value: float, count: int, dtype: FloatDType) -> FloatArray:
    """Return a cached array of `count` copies of `value`. Callers must not modify it."""
    return np.full(count, value, dtype)


def flatten_array(array: ArrayLike, dtype: FloatDType) -> FloatArray:
    return np.asarray(array, dtype).ravel()


def validate_addend(addend: FloatArray | None, out: FloatArray) -> None:
    """Raise `ValueError` unless `addend` is None or has the shape of `out`."""
    if addend is not None and addend.shape != out.shape:
        raise ValueError(f"addend must have the output shape {out.shape}, but got {addend.shape}.")


def make_epilogue_arguments(
    out: FloatArray,
    scale: FloatArray | None = None,
    bias: FloatArray | None = None,
    addend: FloatArray | None = None,
    clip: Bounds | None = None,
) -> EpilogueArguments:
    """Validate and return the arguments of `Epilogue`. Kernels do no bounds checks."""
    channel_count, dtype, flat_out = out.shape[-1], out.dtype, out.ravel()
    scale = (
        get_constant_array(1, channel_count, dtype)
        if scale is None
        else flatten_array(scale, dtype)
    )
    bias = (
        get_constant_array(0, channel_count, dtype) if bias is None else flatten_array(bias, dtype)
    )
    if scale.size != channel_count or bias.size != channel_count:
        raise ValueError(
            f"scale and bias must have one element for each of {channel_count} channels, "
            f"but have {scale.size} and {bias.size}."
        )
    validate_addend(addend, out)
    low, high = clip or UNBOUNDED
    flat_addend = flat_out if addend is None else flatten_array(addend, dtype)
    return flat_out, scale, bias, flat_addend, addend is not None, float(low), float(high)


class Epilogue:
    """Writes `clip(sum * scale + bias + addend)` while the sum is still in a register."""

    def __init__(self, arguments: TracedEpilogueArguments) -> None:
        self._out, self._scale, self._bias, self._addend, self._has_addend, *bounds = arguments
        dtype = self._out.dtype
        self._bounds = [simd.full(bound, dtype, get_lane_count(dtype)) for bound in bounds]

    def prefetch_range(self, offset: Value, count: Index) -> None:
        self._out.prefetch_range(offset, count)
        self._addend.prefetch_range(offset, count)

    def make_writer(
        self, span: Span, first_channel: Index = 0, lanes_are_pixels: bool = False
    ) -> Callable[[Value, Value], None]:
        """Return a function of a pixel's offset and its sums that writes the lanes of `span`.

        The lanes are channels from `first_channel`, or with `lanes_are_pixels`, consecutive pixels
        of a single-channel output.
        """
        scale, bias = (
            array[0] if lanes_are_pixels else span.load(array + first_channel)
            for array in (self._scale, self._bias)
        )

        def write(pixel_offset: Value, sums: Value) -> None:
            result = Variable(fma(sums, scale, bias))
            with if_then(self._has_addend):
                result.value += span.load(self._addend + pixel_offset + first_channel)
            span.store(
                self._out + pixel_offset + first_channel, simd.clip(result.value, *self._bounds)
            )

        return write
