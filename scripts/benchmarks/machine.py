"""Measure the machine's peak rates: multiply-adds in registers, and memory bandwidth."""

from collections.abc import Iterator

import numpy as np
from timing import print_table, time_jobs

from cenn.kernels.runtime import simd
from cenn.kernels.runtime.threads import get_worker_count, parallel, use_workers
from cenn.typing import FloatArray

ACCUMULATOR_COUNT = simd.VECTOR_REGISTERS - 4  # Enough independent sums to hide the latency.
LANE_COUNT = simd.get_lane_count(np.float32)
ITERATION_COUNT = 10**6


@simd.traced
def _multiply_add(values: simd.Pointer, offset: simd.Value) -> None:
    factor = values.load(offset, LANE_COUNT)
    accumulators = [simd.Variable(factor + index) for index in range(ACCUMULATOR_COUNT)]
    for _ in simd.for_range(0, ITERATION_COUNT):
        for accumulator in accumulators:
            accumulator.value = simd.fma(factor, factor, accumulator.value)
    values.store(offset, sum(accumulator.value for accumulator in accumulators) * 0)


@parallel
def multiply_add(task_index: int, worker_index: int, values: FloatArray) -> None:
    _multiply_add(values, task_index * LANE_COUNT)


@parallel
def copy_row(
    task_index: int, worker_index: int, source: FloatArray, destination: FloatArray
) -> None:
    for index in range(source.shape[1]):
        destination[task_index, index] = source[task_index, index]


def measure_limits() -> Iterator[list[str]]:
    task_count = 4 * get_worker_count()
    values = np.zeros(task_count * LANE_COUNT, np.float32)
    source, destination = np.ones((2, task_count, 2**26 // task_count), np.float32)
    jobs = {
        "arithmetic": lambda: multiply_add(task_count, values),
        "memory": lambda: copy_row(task_count, source, destination),
    }
    for worker_count in sorted({1, get_worker_count()}):
        with use_workers(worker_count):
            durations = time_jobs(jobs, 0.3)
        operation_count = 2 * task_count * ITERATION_COUNT * ACCUMULATOR_COUNT * LANE_COUNT
        flops = operation_count / durations["arithmetic"]
        bandwidth = 2 * source.nbytes / durations["memory"]
        yield [str(worker_count), f"{flops / 1e9:.0f}", f"{bandwidth / 1e9:.0f}"]


def main() -> None:
    print_table(["Threads", "GFLOP/s in float32", "GB/s read and written"], measure_limits())


if __name__ == "__main__":
    main()
