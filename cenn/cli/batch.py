"""Execution and status reporting for the commands that process files and directories in batches."""

import atexit
import logging
import os
import signal
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from cenn.cli.batch_options import BatchOptions
from cenn.cli.console import print_error, print_message, show_progress
from cenn.cli.outputs import validate_resume_flags

if TYPE_CHECKING:
    from cenn.batch import Plan, Report, operations

# A lazy alias keeps annotations resolvable, although `cenn.batch` is imported only when needed.
type Operation = operations.Operation

SHUTDOWN_TIMEOUT_SECONDS = 1.5
MAX_LISTED_NOTES = 5  # Each floating-point input can add a note about its own intensity scale.


def run_batch(
    operation: Operation,
    options: BatchOptions,
    *,
    default_format: str = "png",
    keeps_stored_values: bool = False,
    side_suffixes: Sequence[str] = (),
    image_only_option: str | None = None,
    protected_paths: Iterable[Path] = (),
) -> None:
    """Apply `operation` to `options.inputs`, print each failure, and exit with 1 if any failed.

    With `keeps_stored_values`, no intensity scale is applied to the inputs. The other keyword
    arguments are those of `make_plan`.
    """
    from cenn.batch import ReadOptions, make_plan, run_plan
    from cenn.images.intensity_scale import AS_IS

    validate_resume_flags(options.resume, options.overwrite)
    value_range = AS_IS if keeps_stored_values else options.value_range
    read_options = ReadOptions(value_range, options.parse_channels(), options.temporal_denoise)
    start_time = time.perf_counter()
    # These libraries' warnings and log records are harmless, or duplicate an exception.
    warnings.filterwarnings("ignore", module="PIL")
    for logger_name in ("tifffile", "imagecodecs", "distributed.client"):
        logging.getLogger(logger_name).disabled = True
    with show_progress("Reading headers", None):
        plan = make_plan(
            operation,
            options.inputs,
            options.output,
            format=options.format,
            default_format=default_format,
            read_options=read_options,
            overwrite=options.overwrite,
            resume=options.resume,
            side_suffixes=side_suffixes,
            image_only_option=image_only_option,
            protected_paths=protected_paths,
        )
    if plan.journal and plan.journal.damaged_line_count:
        print_message(
            f"warning: {plan.journal.path} is damaged. "
            f"Ignored {plan.journal.damaged_line_count} of its lines."
        )
    if plan.unverified_count:
        print_message(
            f"warning: Could not check the provenance of {plan.unverified_count} of the outputs "
            f"in {options.output}, because they have no journal entry or were modified. "
            "They are kept; pass --overwrite to recompute them."
        )
    successes: list[Report] = []
    input_count = len(plan.jobs) + len(plan.rejected)
    with ExitStack() as cleanup, _handle_termination_signals(cleanup):
        advance = cleanup.enter_context(show_progress("Files", input_count))
        reports = run_plan(
            plan,
            options.workers,
            options.scheduler,
            lambda seconds: advance(0, f"video at {seconds:.0f} s"),
        )
        with closing(reports):
            for report in reports:
                _print_problems(report)
                if not report.error:
                    successes.append(report)
                advance()
    failure_count = input_count - len(successes)
    elapsed_seconds = time.perf_counter() - start_time
    print_message(_format_summary(plan, successes, failure_count, options.output, elapsed_seconds))
    if failure_count:
        raise typer.Exit(1)


def _print_problems(report: Report) -> None:
    for warning in report.warnings:
        print_message(f"warning: {report.job.label}: {warning}")
    if report.error:
        print_error(f"{report.job.label}: {report.error}")


def _format_summary(
    plan: Plan, successes: list[Report], failure_count: int, output: str, elapsed_seconds: float
) -> str:
    type_counts = Counter("video" if report.job.is_video else "image" for report in successes)
    totals = [f"{count} {name}{'s' * (count > 1)}" for name, count in sorted(type_counts.items())]
    note_counts = Counter(note for report in successes for note in report.notes)
    counts = [
        *note_counts.most_common(MAX_LISTED_NOTES),
        ("failed", failure_count),
        ("already done", plan.completed_count),
    ]
    parts = [f"{' and '.join(totals) or '0 images'} done in {elapsed_seconds:.1f} s, into {output}"]
    parts += [f"{count} {label}" for label, count in counts if count]
    if len(note_counts) > MAX_LISTED_NOTES:
        parts.insert(MAX_LISTED_NOTES + 1, f"{len(note_counts) - MAX_LISTED_NOTES} more notes")
    if plan.skipped_summary:
        parts.append(f"skipped {plan.skipped_summary}")
    return "; ".join(parts) + "."


@contextmanager
def _handle_termination_signals(cleanup: ExitStack) -> Iterator[None]:
    """On SIGINT or SIGTERM, close `cleanup` and exit without waiting for long-running threads."""

    def handle_signal(signal_number: int, frame: object) -> None:
        cleanup.close()
        print_message("Interrupted. Rerun with --resume to process the remaining files.")
        exit_timer = threading.Timer(
            SHUTDOWN_TIMEOUT_SECONDS, _exit_immediately, [128 + signal_number]
        )
        exit_timer.daemon = True
        exit_timer.start()
        raise SystemExit(128 + signal_number)

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _exit_immediately(status: int) -> None:
    atexit._run_exitfuncs()  # These remove the temporary files of the threads that still run.
    os._exit(status)
