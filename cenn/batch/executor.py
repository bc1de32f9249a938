"""Execution of a plan's jobs on local threads or on a cluster."""

import os
from collections.abc import Callable, Generator, Iterator
from functools import partial

from cenn.batch.formats import LARGE_PIXELS
from cenn.batch.jobs import Job, Report, run_job
from cenn.batch.locking import lock_output
from cenn.batch.planning import Plan
from cenn.errors import UsageError, require_extra
from cenn.files.atomic import remove_partial_files, remove_path, validate_writable
from cenn.files.provenance import compute_digest
from cenn.kernels.runtime.threads import get_worker_count, map_threads, use_workers

# Concurrent jobs may total `LARGE_PIXELS` per thread, and always at least this many pixels, which
# is enough for two images from all but the highest-resolution phone cameras.
MIN_PIXEL_BUDGET = 130_000_000


def run_plan(
    plan: Plan,
    workers: int | None = None,
    scheduler: str | None = None,
    on_frame: Callable[[float], object] | None = None,
) -> Generator[Report]:
    """Run the jobs of `plan`, and yield a report for each job and each rejected input."""
    yield from plan.rejected
    jobs, journal = list(plan.jobs), plan.journal
    if scheduler is None:
        execute_job = partial(run_job, operation=plan.operation, on_frame=on_frame)
        reports = _run_local_jobs(execute_job, jobs, workers or get_worker_count())
    else:
        require_extra("dask", "--scheduler")
        from cenn.batch.cluster import run_on_cluster

        reports = run_on_cluster(jobs, plan.operation, scheduler)
    if not jobs:
        return
    directory = plan.output_directory
    validate_writable(directory)
    directory.mkdir(parents=True, exist_ok=True)
    provenance_key = compute_digest(plan.provenance)
    with lock_output(directory, plan.output_file_name, provenance_key, partial(_clean_up, plan)):
        _validate_concurrent_outputs(plan)
        if journal:
            journal.record_pending(
                {path: job.source for job, paths in plan.jobs.items() for path in paths}
            )
        for report in reports:
            if not report.error:
                for path in plan.obsolete_outputs[report.job]:
                    remove_path(path)
            if journal:
                journal.record_completion(plan.jobs[report.job], report)
            yield report


def _validate_concurrent_outputs(plan: Plan) -> None:
    """Raise `UsageError` if a run with other settings has written an output since planning."""
    existing = [path for paths in plan.jobs.values() for path in paths if os.path.lexists(path)]
    if plan.overwrite or not existing:
        return
    if plan.journal is None:
        raise UsageError(f"The output {existing[0]} exists. Pass --overwrite to replace it.")
    plan.journal.load()
    for path in existing:
        plan.journal.validate_settings(path)


def _clean_up(plan: Plan) -> None:
    remove_partial_files(plan.output_paths)
    if plan.journal and plan.output_file_name is None:  # The lock on a file omits the journal.
        remove_partial_files([plan.journal.path])
        plan.journal.compact_entries()


def _run_local_jobs(
    execute_job: Callable[[Job], Report], jobs: list[Job], worker_count: int
) -> Iterator[Report]:
    """Run one of `jobs` per thread within the pixel budget, which also parallelizes decoding.

    Videos, and images too few or too large for that, run sequentially with multithreaded kernels.
    """
    pixel_budget = max(MIN_PIXEL_BUDGET, worker_count * LARGE_PIXELS)
    jobs_by_concurrency: dict[int, list[Job]] = {}
    for job in jobs:
        limit = 1 if job.is_video or job.is_chunked else pixel_budget // max(job.pixel_count, 1)
        jobs_by_concurrency.setdefault(max(1, min(worker_count, limit)), []).append(job)
    for concurrency, group in sorted(jobs_by_concurrency.items(), reverse=True):
        if min(concurrency, len(group)) > max(1, worker_count / 2):
            yield from map_threads(execute_job, group, concurrency)
            continue
        for job in group:
            with use_workers(worker_count):
                report = execute_job(job)
            yield report
