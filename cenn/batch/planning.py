"""Planning of output paths, which rejects a run that would overwrite inputs or mix outputs."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cenn
from cenn.batch import formats
from cenn.batch.jobs import Job, Report
from cenn.batch.journal import JOURNAL_NAME, Journal
from cenn.batch.operations import Operation
from cenn.batch.output_names import make_output_stems
from cenn.batch.read_options import ReadOptions
from cenn.batch.sources import Source, find_sources
from cenn.errors import UsageError, has_extra
from cenn.files.provenance import Provenance, make_provenance
from cenn.typing import StrPath

DEFAULT_READ_OPTIONS = ReadOptions()


@dataclass
class Plan:
    """The jobs to run, and the status of the inputs that need no job."""

    operation: Operation
    output_directory: Path
    output_file_name: str | None  # None if the output is the directory itself.
    provenance: Provenance
    overwrite: bool
    journal: Journal | None  # A single output file does not create a journal.
    skipped_summary: str | None  # Describes the unprocessed files in the input directories.
    jobs: dict[Job, list[Path]] = field(default_factory=dict)  # Each job and the paths it writes.
    obsolete_outputs: dict[Job, list[Path]] = field(default_factory=dict)  # Of removed pages.
    rejected: list[Report] = field(default_factory=list)
    output_paths: list[Path] = field(default_factory=list)  # Includes the completed outputs.
    completed_count: int = 0
    unverified_count: int = 0  # The completed inputs whose outputs the journal cannot verify.


def make_plan(
    operation: Operation,
    inputs: Sequence[Path],
    output: StrPath,
    *,
    format: str | None = None,
    default_format: str = "png",
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    overwrite: bool = False,
    resume: bool = False,
    side_suffixes: Sequence[str] = (),
    image_only_option: str | None = None,
    protected_paths: Iterable[Path] = (),
) -> Plan:
    """Plan the jobs that apply `operation` to the files and directories `inputs`, without writing.

    `output` is a directory or, if it has a format's suffix, the output file of a single input.
    A TIFF file receives all pages of that input.
    `format` defaults to `default_format`, to MP4 for a video, and to the input's format for an
    image too large for memory. Each output also gets a file with each of `side_suffixes`.
    `image_only_option` names an option or command that excludes videos.
    `protected_paths` are additional files that must not be overwritten.
    """
    file_format = formats.infer_output_format(output)
    output = Path(output)
    if file_format and format not in (None, file_format):
        raise UsageError(f"--format {format} conflicts with --output {output}. Omit --format.")
    format = format or file_format
    formats.validate_format(format, operation.output_types)
    image_only_option = image_only_option or ("--channels" if read_options.channels else None)
    accepts_videos = format not in formats.IMAGE_FORMATS and not image_only_option
    sources, skipped = find_sources(inputs, output, accepts_videos and has_extra("video"))
    skipped_summary = skipped.format_summary(accepts_videos)
    if not sources:
        detail = f", only {skipped_summary}" if skipped_summary else ""
        raise UsageError(f"Found no images in {', '.join(map(str, inputs))}{detail}.")
    workloads = [
        formats.estimate_workload(
            source.path, format, image_only_option, read_options.channels, default_format
        )
        for source in sources
    ]

    requested_directory = output.parent if file_format else output
    directory = requested_directory.resolve()
    if file_format:
        if file_format != "tiff" or side_suffixes or len(sources) > 1:
            _validate_single_input(output, sources, workloads[0].page_count, not side_suffixes)
        names = [[output.name]]
    else:
        stems = make_output_stems(sources, [workload.page_count for workload in workloads])
        names = [
            [f"{stem}.{workload.format}" for stem in page_stems]
            for page_stems, workload in zip(stems, workloads, strict=True)
        ]
    provenance = make_provenance(
        {**operation.settings, **read_options.settings, "the version of cenn": cenn.__version__}
    )
    journal = None
    if not file_format or (directory / JOURNAL_NAME).exists():
        journal = Journal(directory, provenance)
        if resume or overwrite:
            journal.load()

    file_name = output.name if file_format else None
    plan = Plan(operation, directory, file_name, provenance, overwrite, journal, skipped_summary)
    protected_ids = _get_file_ids([*protected_paths, *(source.path for source in sources)])
    planned_outputs = {directory / name for page_names in names for name in page_names}
    conflicts: list[Path] = []
    for source, workload, page_names in zip(sources, workloads, names, strict=True):
        outputs = tuple(directory / name for name in page_names)
        job = Job(
            source.label,
            source.path,
            outputs,
            workload.page_count,
            workload.pixel_count,
            workload.is_chunked,
            read_options,
        )
        if workload.error:
            plan.rejected.append(Report(job, workload.error))
            continue
        paths = [*outputs, *(path.with_suffix(side) for path in outputs for side in side_suffixes)]
        existing = list(filter(os.path.lexists, paths))
        _validate_inputs_preserved(source, existing, protected_ids)
        plan.output_paths += paths
        obsolete = []
        if journal and not file_format:
            obsolete = [
                path
                for path in journal.find_obsolete_outputs(paths, source.path)
                if path not in planned_outputs and not _get_file_ids([path]) & protected_ids
            ]
        if resume and journal:
            for path in obsolete:
                journal.validate_settings(path)
            statuses = [journal.is_up_to_date(path, source.path, source.label) for path in existing]
            if existing == paths and False not in statuses and not obsolete:
                plan.completed_count += 1
                plan.unverified_count += None in statuses
                continue
        elif not overwrite:
            conflicts += existing
        plan.jobs[job], plan.obsolete_outputs[job] = paths, obsolete
    if conflicts:
        first_conflict = requested_directory / conflicts[0].relative_to(directory)
        others = f", as do {len(conflicts) - 1} more outputs" if len(conflicts) > 1 else ""
        resume_hint = "" if file_format else ", or --resume to keep them and process the rest"
        raise UsageError(
            f"The output {first_conflict} exists{others}. "
            f"Pass --overwrite to replace existing outputs{resume_hint}."
        )
    return plan


def _validate_single_input(
    output: Path, sources: list[Source], page_count: int, allows_stack: bool
) -> None:
    if len(sources) > 1 or page_count > 1:
        reason = (
            f"there are {len(sources)} inputs"
            if len(sources) > 1
            else f"{sources[0].label} has {page_count} pages"
        )
        alternative = ", or a .tif file for one stack" if len(sources) == 1 and allows_stack else ""
        raise UsageError(
            f"--output {output} is a single file, but {reason}. "
            f"Specify a directory, such as {output.with_suffix('')}{alternative}."
        )


def _get_file_ids(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Return the device and inode numbers of `paths`, which identify a file through any link."""
    stats = (path.stat() for path in paths if path.exists())
    return {(stat.st_dev, stat.st_ino) for stat in stats}


def _validate_inputs_preserved(
    source: Source, existing_outputs: list[Path], protected_ids: set[tuple[int, int]]
) -> None:
    for path in existing_outputs:
        if _get_file_ids([path]) & protected_ids:
            raise UsageError(
                f"The output for {source.label} would overwrite {path}, which is an input. "
                "Specify a different --output."
            )
