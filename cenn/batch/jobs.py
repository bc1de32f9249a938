"""Processing of one input file: read it, apply the operation to each page, and write outputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np

from cenn.batch.operations import Content, Operation, Outcome, OutputType, SequentialOperation
from cenn.batch.read_options import ReadOptions
from cenn.errors import CennError
from cenn.files.atomic import atomic_path
from cenn.files.provenance import compute_digest
from cenn.images import Page, Pictures, write_animation, write_image, write_stack
from cenn.images.formats.page import UnreadableImage
from cenn.images.metadata import Metadata
from cenn.images.pixels import Pixels
from cenn.images.video import is_video_file

# Every other suffix has the output type "pixels".
OUTPUT_TYPES_BY_SUFFIX: dict[str, OutputType] = {".npy": "values", ".svg": "svg"}


@dataclass(frozen=True)
class Job:
    """An input file and its output paths. Paths are absolute, so they are valid on any worker."""

    label: str  # The input path as written on the command line.
    source: Path
    outputs: tuple[Path, ...]  # One path per page, or one for a video or a stack.
    page_count: int
    pixel_count: int  # The pixel count of the largest page.
    is_chunked: bool  # Whether Dask processes the image chunk by chunk.
    read_options: ReadOptions

    @property
    def is_video(self) -> bool:
        return is_video_file(self.source)


@dataclass(frozen=True)
class Report:
    """The completion status of one job."""

    job: Job
    error: str | None = None
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    digest: str | None = None  # The input's digest, or None if it is too large to read twice.
    output_digests: Mapping[Path, str] = field(default_factory=dict)  # These are omitted likewise.


def run_job(
    job: Job, operation: Operation, on_frame: Callable[[float], object] | None = None
) -> Report:
    """Apply `operation` to `job`. Errors are returned in the report, so other jobs continue.

    `on_frame` is called with the timestamp, in seconds, of each processed video frame.
    """
    _raise_mmap_threshold()
    warnings: list[str] = []
    notes: dict[str, None] = {}

    def record_outcome(outcome: Outcome, warning_prefix: str) -> None:
        notes.update(dict.fromkeys(outcome.notes))
        # A video reports only its first warning, because later frames would repeat it.
        if outcome.warning and not (job.is_video and warnings):
            warnings.append(warning_prefix + outcome.warning)

    try:
        digest = _compute_digests(job, [job.source]).get(job.source)
        if job.is_video:
            from cenn.batch.video import process_video

            paths = job.source, job.outputs[0]
            scale_note = process_video(
                *paths, operation, job.read_options, record_outcome, on_frame
            )
        else:
            scale_note, alpha_note = _process_pages(job, operation, record_outcome)
            if alpha_note:
                notes[f"where {alpha_note}"] = None
        output_digests = _compute_digests(job, job.outputs)
    except (CennError, OSError, MemoryError) as error:
        return Report(job, format_error(error), tuple(warnings))
    if scale_note:
        notes[f"read as {scale_note}"] = None
    return Report(job, None, tuple(warnings), tuple(notes), digest, output_digests)


def get_output_type(suffix: str) -> OutputType:
    """Return the output type that an operation must produce for a file with `suffix`."""
    return OUTPUT_TYPES_BY_SUFFIX.get(suffix.lower(), "pixels")


def format_error(error: BaseException) -> str:
    """Return the message of `error`, in a form that can follow the input's path."""
    if isinstance(error, UnreadableImage):
        return error.args[1]
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "Out of memory. Try a lower value of --workers."
    return str(error)


def _process_pages(
    job: Job, operation: Operation, record_outcome: Callable[[Outcome, str], None]
) -> tuple[str | None, str | None]:
    """Write the result of each page of `job`, and return the notes on its scale and its alpha."""
    options = job.read_options
    pictures = Pictures(
        job.source, range=options.value_range, channels=options.channels, lazy=job.is_chunked
    )

    def iter_outcomes() -> Iterator[tuple[Outcome, Page[Pixels]]]:
        process_page = (
            operation.start_sequence() if isinstance(operation, SequentialOperation) else operation
        )
        for page_number, page in enumerate(pictures.iter_pages(), 1):
            outcome = process_page(page, get_output_type(job.outputs[0].suffix))
            record_outcome(outcome, f"Page {page_number}: " if job.page_count > 1 else "")
            yield outcome, page._replace(metadata=outcome.metadata or page.metadata, missing=None)

    if len(job.outputs) < job.page_count:
        results = (
            page._replace(pixels=cast("Pixels", outcome.content))
            for outcome, page in iter_outcomes()
        )
        write_stack(job.outputs[0], results)
    else:
        for output, (outcome, page) in zip(job.outputs, iter_outcomes(), strict=True):
            for suffix, content in outcome.side_files.items():
                _write_content(content, page.metadata, output.with_suffix(suffix))
            _write_content(outcome.content, page.metadata, output)
    return pictures.note, pictures.alpha_note


def _compute_digests(job: Job, paths: Iterable[Path]) -> dict[Path, str]:
    return {path: compute_digest(path) for path in paths if path.is_file() and not job.is_chunked}


@cache
def _raise_mmap_threshold() -> None:
    """Make glibc retain freed image buffers, which avoids page faults for the next image.

    Its mmap threshold rises to the size of the largest freed block, up to a limit of 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)


def _write_content(content: Content, metadata: Metadata, path: Path) -> None:
    if isinstance(content, list):
        write_animation(path, content)
    elif isinstance(content, str):
        with atomic_path(path, flush=False) as temporary_path:
            temporary_path.write_bytes(content.encode())
    else:
        write_image(path, content, metadata)
