"""Messages and progress bars. They use standard error, because standard output is for results."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Protocol, TextIO, cast

COMPILATION_MESSAGE = "Compiling for this processor. Later runs will use the cache."
# A terminal executes the C0 and C1 control characters. Only tab and newline are safe.
CONTROL_ESCAPES = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"
}


class ProgressCallback(Protocol):
    """Advances a progress bar by `amount`, and displays `note` next to it."""

    def __call__(self, amount: float = 1, note: str = "") -> None: ...


class _EscapingStream:
    """A proxy for `stream` that writes control characters as visible escape sequences."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(str.translate(text, CONTROL_ESCAPES))
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)


@contextmanager
def configure_streams() -> Iterator[None]:
    """Escape control characters on both standard streams, and write UTF-8 to pipes and files.

    Names of files, templates and classes can contain such characters. Windows defaults to a legacy
    code page for pipes and files.
    """
    # An undecodable file name keeps its bytes on standard output, and is escaped on standard error.
    for stream, errors in (sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace"):
        if isinstance(stream, io.TextIOWrapper):
            if stream.isatty():
                stream.reconfigure(errors="backslashreplace")
            else:
                stream.reconfigure(encoding="utf-8", errors=errors)
    with redirect_stdout(_escape_stream(sys.stdout)), redirect_stderr(_escape_stream(sys.stderr)):
        yield


def _escape_stream(stream: TextIO) -> TextIO:
    return cast("TextIO", _EscapingStream(stream))


def print_message(message: str) -> None:
    """Print `message` to standard error."""
    print(message, file=sys.stderr)


def print_error(error: BaseException | str) -> None:
    """Print `error` to standard error as a single line."""
    if isinstance(error, OSError) and error.filename:
        error = f"{error.filename}: {error.strerror}"
    elif isinstance(error, MemoryError):
        error = f"Out of memory. {error}"
    print_message(f"error: {error}")


@contextmanager
def report_compilation() -> Iterator[None]:
    """Print `COMPILATION_MESSAGE` on the first kernel cache miss inside the context."""
    logger = logging.getLogger("cenn.kernels.runtime.jit")

    def filter_record(record: logging.LogRecord) -> bool:
        logger.setLevel(logging.NOTSET)
        print_message(COMPILATION_MESSAGE)
        return False

    logger.setLevel(logging.INFO)
    logger.addFilter(filter_record)
    try:
        yield
    finally:
        logger.removeFilter(filter_record)


@contextmanager
def show_progress(label: str, total: float | None) -> Iterator[ProgressCallback]:
    """Show a progress bar from 0 to `total` if standard error is a terminal. Yield its callback."""
    if not sys.stderr.isatty():
        yield lambda amount=1, note="": None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    # The bar needs control characters. Rich replaces `sys.stderr` to print messages above the bar.
    console = Console(file=getattr(sys.stderr, "stream", sys.stderr))
    with (
        progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar,
        redirect_stderr(_escape_stream(sys.stderr)),
    ):
        task = bar.add_task(label.translate(CONTROL_ESCAPES), total=total, note="")
        yield lambda amount=1, note="": bar.update(
            task, advance=amount, note=note.translate(CONTROL_ESCAPES)
        )
