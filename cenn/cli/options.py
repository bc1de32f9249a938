"""Options that have the same meaning in every command."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from cenn.errors import UsageError

# OpenBLAS, MKL, Apple's Accelerate and OpenMP each read one of these variables at load time.
THREAD_COUNT_VARIABLES = (
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OMP_NUM_THREADS",
)


def _limit_threads(context: typer.Context, thread_count: int | None) -> int | None:
    """Limit the kernels and BLAS, loaded or not, to `thread_count` until `context` closes."""
    if thread_count is not None:
        if "numpy" in sys.modules:
            from threadpoolctl import threadpool_limits

            context.with_resource(threadpool_limits(thread_count))
        variables = dict.fromkeys(THREAD_COUNT_VARIABLES, str(thread_count))
        context.with_resource(_override_environment(variables))
        from cenn.kernels.runtime.threads import use_workers

        context.with_resource(use_workers(thread_count))
    return thread_count


@contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous_values)


def join_range_values(arguments: list[str]) -> list[str]:
    """Return `arguments` with each `--range LOW HIGH` as `--range "LOW HIGH"`.

    Typer's options have a fixed number of values, whereas `--range auto` has only one.
    """
    joined: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        name, _, inline_value = argument.partition("=")
        if name == "--range":
            value = inline_value or next(remaining, "")
            joined += [name, value if value == "auto" else f"{value} {next(remaining, '')}".strip()]
        else:
            joined += [argument, *remaining] if argument == "--" else [argument]
    return joined


def parse_integers(option: str, text: str, example: str) -> tuple[int, ...]:
    """Return the comma-separated integers in `text`, or raise `UsageError` for `option`."""
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise UsageError(
            f"{option} must be comma-separated integers, such as {example}, but got {text!r}."
        ) from None


def _parse_range(text: str | None) -> tuple[float, float] | str | None:
    if text is None or text == "auto":
        return text
    with suppress(ValueError):
        low, high = map(float, text.split())
        if -math.inf < low < high < math.inf:
            return low, high
    raise UsageError(
        "--range must be auto, or two finite numbers with LOW < HIGH such as --range 0 4095, "
        f"but got {text!r}."
    )


Workers = Annotated[
    int | None,
    typer.Option(
        "--workers",
        min=1,
        max=1024,
        metavar="N",
        callback=_limit_threads,
        help="The number of threads; one per core by default.",
    ),
]
if TYPE_CHECKING:
    from cenn.images import pixels

    type _RangeValue = pixels.Range
else:  # Typer needs the type of the text that it passes to the callback.
    _RangeValue = str
Range = Annotated[
    _RangeValue | None,
    typer.Option(
        "--range",
        metavar="LOW HIGH|auto",
        callback=_parse_range,
        help="The pixel values of black and white, or auto to stretch each file's values."
        "  [default: from the file's depth and values]",
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing outputs.")]
Resume = Annotated[
    bool, typer.Option("--resume", help="Resume an interrupted run, keeping up-to-date outputs.")
]
