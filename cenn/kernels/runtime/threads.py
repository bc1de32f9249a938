"""Threading: a worker pool for the tasks of one kernel call, and a map over independent jobs.

Numba's `prange` is either fork-safe or thread-safe, but not both, and waking a Python thread takes
longer than many kernels run. So idle workers spin briefly in compiled code before they block.
Workers claim tasks from a queue. The calling thread is also a worker, and runs all the tasks itself
if no other worker wakes in time.
"""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Protocol, overload

import numba
import numpy as np

from cenn.errors import validate_integer
from cenn.kernels.runtime.jit import kernel
from cenn.kernels.runtime.work_queue import (
    MAX_WORKERS,
    QUEUE_SIZE,
    YIELD_FUNCTION,
    Launcher,
    emit_kernel_call,
    make_launcher,
    run_worker,
)

DEFAULT_WORKER_COUNT: int = min(numba.config.NUMBA_NUM_THREADS, MAX_WORKERS)

_worker_count = ContextVar("worker_count", default=DEFAULT_WORKER_COUNT)
# A callback `(launcher, task_count, tasks_per_barrier, arguments)` for each parallel kernel call.
type CallListener = Callable[[Launcher, int, int, tuple[object, ...]], None]
call_listener: ContextVar[CallListener | None] = ContextVar("call_listener", default=None)


class ParallelKernel(Protocol):
    """A function that runs `task_count` tasks on the worker pool, passing `arguments` to each."""

    def __call__(
        self, task_count: int, /, *arguments: object, tasks_per_barrier: int = 0
    ) -> None: ...


class ParallelDecorator(Protocol):
    def __call__[**P](self, function: Callable[P, None], /) -> ParallelKernel: ...


def get_worker_count() -> int:
    """Return the maximum number of threads for a parallel kernel in the current context."""
    return _worker_count.get()


def use_workers(count: int | None) -> AbstractContextManager[None]:
    """Return a context that limits this thread's kernel calls to `count` threads.

    Args:
        count: The maximum number of threads, or None to keep the current limit.

    Raises:
        UsageError: If `count` is not a positive integer, or is too large.
    """
    if count is None:
        return nullcontext()
    return _limit_workers(validate_integer("workers", count, maximum=MAX_WORKERS))


@contextmanager
def _limit_workers(count: int) -> Iterator[None]:
    with _worker_count.set(count):
        yield


@overload
def parallel[**P](function: Callable[P, None], /, **options: object) -> ParallelKernel: ...
@overload
def parallel(**options: object) -> ParallelDecorator: ...
def parallel(function: Callable | None = None, /, **options: object) -> Callable:
    """Compile `function(task_index, worker_index, *arguments)` into a `ParallelKernel`.

    Calling it as `function(task_count, *arguments)` runs each index in `range(task_count)` once.
    `worker_index` is less than `get_worker_count()`, and selects the thread's scratch buffer. A
    task must not allocate or raise. With `tasks_per_barrier=N`, each batch of N tasks completes
    before the next batch starts.
    """
    if function is None:
        return lambda function: parallel(function, **options)
    # Disabling reference counting avoids contention on the arrays that the threads share.
    task = kernel(function, _nrt=False, no_cpython_wrapper=True, **options)
    return bind_worker_pool(make_launcher(task, emit_kernel_call))


def bind_worker_pool(launcher: Launcher) -> ParallelKernel:
    """Return a function that calls `launcher` with the pool's work queue and worker count."""

    def run_tasks(task_count: int, *arguments: object, tasks_per_barrier: int = 0) -> None:
        tasks_per_barrier = tasks_per_barrier or task_count
        if listener := call_listener.get():
            listener(launcher, task_count, tasks_per_barrier, arguments)
        pool, worker_count = _worker_pool, min(_worker_count.get(), tasks_per_barrier)
        # The pool serves one caller at a time. Concurrent callers run their tasks serially.
        if worker_count < 2 or not pool.lock.acquire(blocking=False):
            launcher(pool.queue, 1, task_count, tasks_per_barrier, arguments)
            return
        try:
            pool.wake_workers(worker_count - 1)
            launcher(pool.queue, worker_count, task_count, tasks_per_barrier, arguments)
        finally:
            pool.lock.release()

    return run_tasks


def map_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, computed on `workers` threads.

    About `2 * workers` items are in flight at a time. Kernels that `function` calls run serially.
    """
    workers = workers or get_worker_count()
    executor = ThreadPoolExecutor(workers, initializer=_worker_count.set, initargs=(1,))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


class _WorkerPool:
    """The background threads that run the tasks of parallel kernels, started on demand."""

    def __init__(self) -> None:
        if sys.platform == "win32":
            yield_function = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_function = ctypes.CDLL(None).sched_yield
        self.queue = np.zeros(QUEUE_SIZE, np.int64)
        self.queue[YIELD_FUNCTION] = ctypes.cast(yield_function, ctypes.c_void_p).value or 0
        self.lock = threading.Lock()
        self._wake_locks: list[threading.Lock] = []

    def wake_workers(self, count: int) -> None:
        while len(self._wake_locks) < count:
            # Compile in the calling thread, so that no worker is compiling at exit or fork.
            run_worker(self.queue, 0, 0)
            self._wake_locks.append(threading.Lock())
            worker_index = len(self._wake_locks)
            threading.Thread(
                target=self._run_thread, args=(worker_index,), name="cenn", daemon=True
            ).start()
        for wake_lock in self._wake_locks[:count]:
            if wake_lock.locked():
                wake_lock.release()

    def _run_thread(self, worker_index: int) -> None:
        spin_count = 1000  # Polls of the queue, which take about 0.5 ms in total.
        while self._wake_locks[worker_index - 1].acquire():
            run_worker(self.queue, worker_index, spin_count)


def _reset_worker_pool() -> None:
    global _worker_pool
    _worker_pool = _WorkerPool()


_worker_pool = _WorkerPool()
if sys.platform != "win32":
    # A forked child process inherits none of the worker threads.
    os.register_at_fork(after_in_child=_reset_worker_pool)
