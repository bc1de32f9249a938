"""Job execution on a `dask.distributed` cluster that shares the client's file system."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from importlib.metadata import version

from distributed import Client, Future, KilledWorker

from cenn.batch.jobs import Job, Report, run_job
from cenn.batch.operations import Operation
from cenn.errors import CennError
from cenn.kernels.runtime.buffers import recycling
from cenn.kernels.runtime.threads import use_workers

TIMEOUT_SECONDS = 5
# The scheduler's overhead is about a millisecond per task, so one task processes several files.
MAX_GROUP_SIZE = 16
MAX_GROUP_PIXELS = 2_000_000
TASKS_PER_THREAD = 8
KILLED_WORKER_MESSAGE = (
    "Every worker process that ran this job terminated. Try increasing the workers' memory limit."
)

logger = logging.getLogger("cenn")


def run_on_cluster(jobs: Sequence[Job], operation: Operation, address: str) -> Iterator[Report]:
    """Run `jobs` through the scheduler at `address`, and yield a report for each.

    Dask reschedules the tasks of a terminated worker on the remaining workers.
    """
    with _connect_client(address) as client:
        thread_count = _wait_for_threads(client)
        _validate_worker_versions(client)
        in_memory_jobs = [job for job in jobs if not job.is_chunked]
        group_size = min(MAX_GROUP_SIZE, len(in_memory_jobs) // (TASKS_PER_THREAD * thread_count))
        suspects = []
        for report in _run_groups(client, _iter_job_groups(in_memory_jobs, group_size), operation):
            if report.error == KILLED_WORKER_MESSAGE:
                suspects.append(report.job)
            else:
                yield report
        # The scheduler blames every task on a terminated worker, so each suspect is rerun alone.
        for job in suspects:
            yield from _run_groups(client, [[job]], operation)
        yield from (_run_chunked_job(job, operation) for job in jobs if job.is_chunked)


class _Client(Client):
    """A client that stops its event loop, with its thread and sockets, if it cannot connect."""

    def start(self, **options: object) -> None:
        try:
            super().start(**options)
        except Exception:
            self.close()
            self._loop_runner.stop()  # close() skips this once the status is "closed".
            raise


@contextmanager
def _connect_client(address: str) -> Iterator[Client]:
    try:
        client = _Client(address, timeout=TIMEOUT_SECONDS)
    except (OSError, ValueError, RuntimeError) as error:
        raise CennError(
            f"Cannot connect to a Dask scheduler at {address}. Start one with `dask scheduler`, "
            "and pass the address that it prints to --scheduler, such as tcp://127.0.0.1:8786."
        ) from error
    with client:
        try:
            yield client
        except (CancelledError, OSError) as error:
            raise CennError(
                f"Lost the connection to the scheduler at {address}. "
                "Rerun with --resume to process the remaining files."
            ) from error


def _wait_for_threads(client: Client) -> int:
    """Block until the cluster has a worker, and return its total thread count."""
    while not (thread_count := sum(client.nthreads().values())):
        logger.warning(
            "The scheduler has no workers. Waiting for one; start it with `dask worker`."
        )
        client.wait_for_workers(1)
    return thread_count


def _validate_worker_versions(client: Client) -> None:
    """Raise `CennError` unless every worker has the client's version of cenn.

    A worker terminates if it cannot deserialize a task, and another version may write other bytes.
    """
    expected = version("cenn")
    worker_versions = client.run(version, "cenn", on_error="return")
    for worker_address, actual in worker_versions.items():
        if actual != expected:
            raise CennError(
                f"The worker at {worker_address} must have cenn {expected}, but reported "
                f"{actual!r}. Install it on every node: pip install 'cenn[dask]=={expected}'"
            )


def _iter_job_groups(jobs: Sequence[Job], max_size: int) -> Iterator[list[Job]]:
    group: list[Job] = []
    for job in jobs:
        group.append(job)
        if (
            len(group) >= max_size
            or job.is_video
            or sum(member.pixel_count for member in group) >= MAX_GROUP_PIXELS
        ):
            yield group
            group = []
    if group:
        yield group


def _run_groups(
    client: Client, groups: Iterable[list[Job]], operation: Operation
) -> Iterator[Report]:
    """Submit `groups` as tasks, with at most `TASKS_PER_THREAD` pending per worker thread."""
    pending: deque[tuple[list[Job], Future]] = deque()
    max_pending = 0
    for group_index, group in enumerate(groups):
        if group_index % 64 == 0:  # The worker count can change during a run.
            max_pending = TASKS_PER_THREAD * _wait_for_threads(client)
        pending.append((group, client.submit(_run_group, group, operation, pure=False)))
        while len(pending) >= max_pending:
            yield from _collect_reports(client, *pending.popleft())
    while pending:
        yield from _collect_reports(client, *pending.popleft())


def _collect_reports(client: Client, group: list[Job], future: Future) -> Iterator[Report]:
    while not future.done():
        try:
            future.exception(timeout=TIMEOUT_SECONDS)
        except TimeoutError:
            _wait_for_threads(client)  # This logs a warning if no worker remains.
    try:
        yield from future.result()
    except KilledWorker:
        yield from (Report(job, KILLED_WORKER_MESSAGE) for job in group)


def _run_chunked_job(job: Job, operation: Operation) -> Report:
    """Run `job` in this process, which submits its chunks to the current client."""
    try:
        return run_job(job, operation)
    except KilledWorker:
        return Report(job, KILLED_WORKER_MESSAGE)


def _run_group(group: list[Job], operation: Operation) -> list[Report]:
    # Dask already runs one task per core, so kernels are serial. It also configures the allocator
    # to return all freed memory to the operating system, so buffers are pooled.
    with use_workers(1), recycling():
        return [run_job(job, operation) for job in group]
