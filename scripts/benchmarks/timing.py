"""Timing and table output for the benchmarks. Peer processes import it under Python 3.12."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, runtime_checkable

type Job = Callable[[], object]


@runtime_checkable
class SelfTimedJob(Protocol):
    """A job that runs in another process, and is timed there to exclude the communication."""

    def time_calls(self, seconds: float) -> list[float]: ...


def time_calls(job: Job, seconds: float) -> list[float]:
    """Call `job` repeatedly for about `seconds`, at least once, and return each call's duration."""
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not durations:
        job()
        durations.append(time.perf_counter() - start)
    return durations


def time_jobs(jobs: Mapping[str, Job], seconds: float = 1.0) -> dict[str, float]:
    """Return the median duration of each job, run for about `seconds` after one warm-up call.

    Jobs are interleaved in three rounds, so that drift in the machine's speed affects all equally.
    """
    durations: dict[str, list[float]] = {name: [] for name in jobs}
    for job in jobs.values():
        job()
    for _ in range(3):
        for name, job in jobs.items():
            if isinstance(job, SelfTimedJob):
                durations[name] += job.time_calls(seconds / 3)
            else:
                durations[name] += time_calls(job, seconds / 3)
    return {name: statistics.median(samples) for name, samples in durations.items()}


def format_duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a Markdown table, flushing each of `rows` as soon as it is produced."""
    titles = list(header)
    print("\n| " + " | ".join(titles) + " |\n|" + "---|" * len(titles))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
