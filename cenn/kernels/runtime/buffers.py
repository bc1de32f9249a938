"""Allocation of output and scratch arrays, aligned to cache lines and pooled when large."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from cenn.kernels.runtime.threads import get_worker_count
from cenn.typing import Array, DType, Shape

type Allocator = Callable[[Shape, DType], Array]

CACHE_LINE = 64
_MIN_POOLED_BYTES = 1 << 15  # The system allocator serves smaller requests without page faults.
_MAX_ARENA_BYTES = 1 << 25  # A pool splits its blocks from arenas of at most this size.


class MemoryPool:
    """A pool of memory blocks, each of which backs one array at a time."""

    def __init__(self) -> None:
        self._free_blocks: defaultdict[int, list[memoryview]] = defaultdict(list)  # Keyed by size.
        self._allocations: dict[int, tuple[weakref.ref, memoryview]] = {}
        self._dead_references: list[weakref.ref] = []
        self._arena, self._total_bytes = memoryview(b""), 0

    def reclaim_blocks(self) -> bool:
        """Free the blocks of garbage-collected arrays, and return whether all blocks are free."""
        while self._dead_references:
            _, block = self._allocations.pop(id(self._dead_references.pop(0)))
            self._free_blocks[len(block)].append(block)
        return not self._allocations

    def allocate(self, count: int, dtype: DType) -> Array:
        """Return an uninitialised array of `count` elements, backed by a block of the pool."""
        self.reclaim_blocks()
        memory = self._acquire_block(count * dtype.itemsize)
        # `array` is the base of all its views, so it is collected only after the last of them.
        array = np.frombuffer(memory, dtype, count)
        reference = weakref.ref(array, self._dead_references.append)
        self._allocations[id(reference)] = reference, memory
        return array

    def _acquire_block(self, size: int) -> memoryview:
        """Return the best-fitting block for `size` bytes.

        Among blocks of equal size, prefer the most recently used, which may still be in the cache.
        """
        if self._free_blocks.get(size):
            return self._free_blocks[size].pop()
        free_sizes = [other for other, blocks in self._free_blocks.items() if blocks]
        if larger_sizes := [other for other in free_sizes if size <= other <= 4 * size]:
            return self._free_blocks[min(larger_sizes)].pop()
        # Release a block that the new one replaces, so that growing requests do not accumulate.
        if smaller_sizes := [other for other in free_sizes if size / 2 <= other < size]:
            self._free_blocks[max(smaller_sizes)].pop()
        return self._allocate_block(size)

    def _allocate_block(self, size: int) -> memoryview:
        """Return a new block of `size` bytes, split from the arena unless it is large.

        NumPy requests huge pages for a large arena, which avoids most page faults.
        """
        if size > _MAX_ARENA_BYTES // 2:
            return _allocate_bytes(size)
        self._total_bytes += size
        if len(self._arena) < size:
            self._arena = _allocate_bytes(min(2 * self._total_bytes, _MAX_ARENA_BYTES))
        block, self._arena = self._arena[:size], self._arena[round_up(size, CACHE_LINE) :]
        return block


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.pool: MemoryPool | None = None
        self.persistent_pool = MemoryPool()
        self.scratch_buffers: dict[DType, Array] = {}


_thread_state = _ThreadState()


def recycling(keep: bool = False) -> AbstractContextManager[None]:
    """Return a context in which this thread reuses the memory of garbage-collected arrays.

    Newly mapped memory costs a page fault per 4 kB, which takes longer than most layers compute.

    Args:
        keep: Whether the thread retains the memory for the next such context, for small jobs.
    """
    return use_pool(_thread_state.persistent_pool if keep else _thread_state.pool or MemoryPool())


@contextmanager
def use_pool(pool: MemoryPool) -> Iterator[None]:
    """Make `allocate_array` use `pool` in this thread, for the duration of the context."""
    previous_pool, _thread_state.pool = _thread_state.pool, pool
    try:
        yield
    finally:
        _thread_state.pool = previous_pool


def is_persistent_pool_free() -> bool:
    """Return whether the pool of `recycling(keep=True)` has no live arrays in this thread."""
    return _thread_state.persistent_pool.reclaim_blocks()


def allocate_array(shape: Shape, dtype: DType) -> Array:
    """Return an uninitialised array of `shape` and `dtype`, from the active pool if it is large."""
    count, pool = math.prod(shape), _thread_state.pool
    if count * dtype.itemsize < _MIN_POOLED_BYTES:
        return np.empty(shape, dtype)
    return pool.allocate(count, dtype).reshape(shape) if pool else allocate_aligned(shape, dtype)


def allocate_aligned(shape: Shape, dtype: DType, fill: ArrayLike | None = None) -> Array:
    """Return a cache-line-aligned array outside any pool, initialised to `fill` if given."""
    array = np.frombuffer(_allocate_bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    if fill is not None:
        array[...] = fill
    return array


def prepare_output(out: Array | None, shape: Shape, dtype: DType) -> Array:
    """Validate `out` against `shape` and `dtype` and return it, or allocate it if it is None."""
    if out is None:
        return allocate_array(shape, dtype)
    if out.shape != shape or out.dtype != dtype or not out.flags.c_contiguous:
        raise ValueError(
            f"out must be a C-contiguous {dtype} array of shape {shape}, but got "
            f"dtype={out.dtype}, shape={out.shape} and c_contiguous={out.flags.c_contiguous}."
        )
    return out


def get_scratch_buffer(
    size: int, dtype: DType, worker_count: int | None = None
) -> tuple[Array, int]:
    """Return a buffer with `size` elements for each worker, and the stride between workers.

    `worker_count` defaults to the current limit on workers.
    The buffer is valid until this thread's next call with the same `dtype`.
    """
    # The padding stops one worker's hardware prefetches from taking the next one's cache lines.
    stride = round_up(size + min(size, 1 << 18) + 1024, CACHE_LINE)
    count = stride * (worker_count or get_worker_count())
    buffer = _thread_state.scratch_buffers.get(dtype)
    if buffer is None or buffer.size < count:
        # Padding lanes are computed too, and uninitialised values could be slow denormals.
        buffer = _thread_state.scratch_buffers[dtype] = allocate_aligned((count,), dtype, 0)
    return buffer, stride


class IntegerLike(Protocol):
    """An `int`, a NumPy integer or array, or a traced `Value`."""

    def __add__(self, other: Self | int, /) -> Self: ...
    def __sub__(self, other: Self | int, /) -> Self: ...
    def __mul__(self, other: Self | int, /) -> Self: ...
    def __floordiv__(self, other: Self | int, /) -> Self: ...


def ceil_divide[T: IntegerLike](count: T, step: T | int) -> T:
    return (count + step - 1) // step


def round_up[T: IntegerLike](count: T, step: T | int) -> T:
    return ceil_divide(count, step) * step


def split_range(
    count: int, max_ranges: int, multiple: int = 1, start: int = 0
) -> list[tuple[int, int]]:
    """Split `count` items from `start` into at most `max_ranges` (start, stop) pairs.

    The length of every range except the last is divisible by `multiple`.
    """
    group_count = ceil_divide(count, multiple)
    bounds = {
        start + min(index * group_count // max_ranges * multiple, count)
        for index in range(max_ranges + 1)
    }
    return list(pairwise(sorted(bounds)))


def _allocate_bytes(size: int) -> memoryview:
    """Return `size` uninitialised bytes that start on a cache line."""
    raw = np.empty(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw.data[start : start + size]
