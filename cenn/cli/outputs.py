"""The overwrite policy that every command follows, and CSV output.

An input is never overwritten. An existing output or checkpoint is an error before any processing,
unless --overwrite requests a restart, or --resume continues a run with the same provenance.
"""

import csv
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from cenn.errors import UsageError
from cenn.files.atomic import validate_writable
from cenn.files.plots import get_plot_format


def validate_output(
    path: Path | None,
    inputs: Iterable[Path] = (),
    overwrite: bool = False,
    *,
    plot: Path | None = None,
) -> None:
    """Raise an error, before a long job starts, if `path` or `plot` may not be written."""
    inputs = list(filter(Path.exists, inputs))
    if plot:
        get_plot_format(plot)
        if path and os.path.realpath(path).casefold() == os.path.realpath(plot).casefold():
            raise UsageError(f"--output and --plot must be different paths, but both are {plot}.")
    for output in filter(None, (path, plot)):
        if output.is_dir():
            raise UsageError(f"The output must be a file, but {output} is a directory.")
        if output.exists() and any(map(output.samefile, inputs)):
            raise UsageError(
                f"The output {output} is an input and would be overwritten. "
                "Specify a different path."
            )
        if os.path.lexists(output) and not overwrite:
            raise UsageError(f"The output {output} exists. Pass --overwrite to replace it.")
        validate_writable(output)


def validate_resumable_output(
    output: Path, checkpoint: Path, inputs: Iterable[Path] = (), *, resume: bool, overwrite: bool
) -> bool:
    """Validate `output` for a resumable job, and return whether to resume from `checkpoint`."""
    validate_resume_flags(resume, overwrite)
    has_checkpoint = checkpoint.exists()
    if has_checkpoint and not (resume or overwrite):
        raise UsageError(
            f"An interrupted run for {output} left the checkpoint {checkpoint}. "
            "Pass --resume to continue from it, or --overwrite to restart."
        )
    validate_output(output, inputs, overwrite or has_checkpoint)
    return resume and has_checkpoint


def validate_resume_flags(resume: bool, overwrite: bool) -> None:
    """Raise `UsageError` if both `resume` and `overwrite` are true."""
    if resume and overwrite:
        raise UsageError("Pass either --overwrite or --resume, not both.")


def write_csv(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """Write `rows` to `file`, escaping strings that a spreadsheet would evaluate as formulas."""
    csv.writer(file, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
