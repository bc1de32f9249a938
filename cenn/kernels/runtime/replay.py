"""Recording and replaying a job's kernel calls, to avoid Python's overhead on small jobs."""

import threading
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from cenn.kernels.runtime import work_queue
from cenn.kernels.runtime.buffers import allocate_aligned, is_persistent_pool_free, recycling
from cenn.kernels.runtime.threads import bind_worker_pool, call_listener, get_worker_count
from cenn.typing import Array, IntArray

_MAX_RECORDINGS = 4  # Per owner and per thread.

_replay_calls = bind_worker_pool(work_queue.replay_calls)


class Replayer(threading.local):
    """Each thread's recordings for one immutable owner, which holds this object."""

    def __init__(self) -> None:
        # None marks a key that was seen once.
        self._recordings: dict[Hashable, Recording | None] = {}

    def run(self, job: Callable[[Array], Array], x: Array, job_key: Hashable = None) -> Array:
        """Return a copy of `job(x)`. The second call with an equal shape records it for replay.

        `job` must process the values of `x` only in parallel kernels, and all other data that it
        reads must be constant. An owner with several jobs distinguishes them by `job_key`. The
        recording uses the thread's persistent memory pool.
        """
        recordings, key = self._recordings, (job_key, x.shape, x.dtype, get_worker_count())
        is_cached = key in recordings and is_persistent_pool_free()
        if is_cached and (recording := recordings[key]):
            return recording.replay(x).copy()
        with recycling(keep=True):
            if is_cached:
                recordings[key] = recording = Recording(job, x)
                return recording.result.copy()
            recordings.setdefault(key, None)
            if len(recordings) > _MAX_RECORDINGS:
                del recordings[next(iter(recordings))]
            return job(x).copy()


def run_before_each_replay(callback: Callable[[], object]) -> None:
    """Call `callback` now and before each replay. It must not depend on any kernel's output."""
    callback()
    if isinstance(recording := call_listener.get(), Recording):
        recording.callbacks.append(callback)


class Recording:
    """The kernel calls that `job(x)` makes, recorded by running it once.

    A replay requires the active memory pool to have the same live allocations as at recording time.
    """

    def __init__(self, job: Callable[[Array], Array | None], x: Array) -> None:
        self._input = allocate_aligned(x.shape, x.dtype, x)
        self.callbacks: list[Callable[[], object]] = []
        self._pending_records: list[IntArray] = []
        self._referenced_buffers: list[object] = []
        with call_listener.set(self):
            result = job(self._input)
        self.result = self._input if result is None else _make_untracked_view(result)
        records = np.array(self._pending_records, np.int64)
        self._records = records.reshape(-1, work_queue.CALL_RECORD_SIZE)
        self._max_tasks = int(self._records[:, work_queue.TASKS_PER_BARRIER].max(initial=1))
        self._pending_records.clear()

    def __call__(
        self,
        launcher: work_queue.Launcher,
        task_count: int,
        tasks_per_barrier: int,
        arguments: tuple[object, ...],
    ) -> None:
        record = work_queue.record_call(launcher, task_count, tasks_per_barrier, arguments)
        self._pending_records.append(record)
        self._referenced_buffers += map(_get_base_buffer, _iter_arrays(arguments))

    def replay(self, x: Array) -> Array:
        """Rerun the calls on `x`. The result is valid until the memory pool is next used."""
        self._input[...] = x
        for callback in self.callbacks:
            callback()
        _replay_calls(self._max_tasks, self._records)
        return self.result


def _make_untracked_view(array: Array) -> Array:
    """Return a view of `array` that does not prevent the pool from reusing its memory."""
    memory = np.frombuffer(_get_base_buffer(array), np.uint8)
    offset = array.ctypes.data - memory.ctypes.data
    return np.ndarray(array.shape, array.dtype, memory, offset, array.strides)


def _iter_arrays(arguments: tuple[object, ...]) -> Iterator[Array]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _iter_arrays(argument)
        elif isinstance(argument, np.ndarray):
            yield argument


def _get_base_buffer(array: Array) -> Array | memoryview:
    """Return the object at the end of the `base` chain of `array`, which owns its memory."""
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return array
