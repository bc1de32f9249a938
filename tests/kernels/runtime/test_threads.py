import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cenn.kernels.runtime.threads import get_worker_count, map_threads, parallel, use_workers


@parallel
def record_task(task_index, worker_index, run_counts, worker_indices):
    run_counts[task_index] += 1
    worker_indices[task_index] = worker_index


def check_tasks_run_once(worker_count, task_count=5000):
    run_counts, worker_indices = np.zeros((2, task_count), np.int64)
    with use_workers(worker_count):
        for _ in range(20):
            record_task(task_count, run_counts, worker_indices)
    return bool((run_counts == 20).all() and (worker_indices < worker_count).all())


@pytest.mark.parametrize("worker_count", [5, 1, 2])
@pytest.mark.parametrize("task_count", [0, 1, 3, 5000])
def test_parallel_runs_each_task_once_with_valid_worker_index(worker_count, task_count):
    assert check_tasks_run_once(worker_count, task_count)


@parallel
def sum_previous_batch(task_index, worker_index, sums):
    sums[task_index // 4 + 1, task_index % 4] = sums[task_index // 4, 0] + sums[task_index // 4, 3]


def test_barrier_completes_each_batch_before_the_next():
    sums = np.zeros((61, 4), np.int64)
    sums[0] = 1
    with use_workers(4):
        sum_previous_batch(240, sums, tasks_per_barrier=4)
    assert (sums[-1] == 2**60).all()


def test_parallel_supports_concurrent_callers():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check_tasks_run_once, [2, 3] * 10))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not support fork")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")  # Forking is under test.
def test_forked_child_gets_new_worker_pool():
    assert check_tasks_run_once(2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(check_tasks_run_once, [2]).get(60)


def test_map_threads_preserves_order_and_runs_kernels_serially():
    results = map_threads(lambda item: (item, get_worker_count()), range(50), workers=3)
    assert list(results) == [(item, 1) for item in range(50)]
