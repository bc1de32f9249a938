"""The arguments and options of every command that processes files and directories."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from cenn.cli.options import Overwrite, Range, Resume, Workers, parse_integers
from cenn.errors import validate_integer

type Command = Callable[..., None]  # type: ignore[explicit-any]


@dataclass(frozen=True)
class BatchOptions:
    """The declarations of the shared command-line parameters, and their values in one run."""

    inputs: Annotated[
        list[Path],
        Argument(metavar="INPUT", help="Images, videos, and directories to search recursively."),
    ]
    output: Annotated[
        str,  # A Path would drop the trailing separator that marks a directory.
        Option(
            "--output",
            "-o",
            metavar="DIR|FILE",
            help="The output directory, or the output file for a single input.",
        ),
    ]
    value_range: Range = None
    channels: Annotated[
        str | None,
        Option(
            metavar="N,...",
            help="The bands to read, numbered from 0. Three are read as RGB, and any other number "
            "as one grey page each.",
        ),
    ] = None
    temporal_denoise: Annotated[
        bool,
        Option(
            "--temporal-denoise",
            help="Hold the static parts of a video constant, which stops flicker but delays "
            "faint changes.",
        ),
    ] = False
    format: Annotated[
        Literal["png", "tiff", "npy", "zarr", "svg"] | None,
        Option(
            case_sensitive=False,
            help="The output format. npy is float32 unless it holds labels, and svg is the curves "
            "of `cenn edges`.  [default: png, or tiff for labels]",
        ),
    ] = None
    workers: Workers = None
    overwrite: Overwrite = False
    resume: Resume = False
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Use a Dask cluster that shares this file system."),
    ] = None

    def parse_channels(self) -> tuple[int, ...] | None:
        """Return the indices in `channels`, or raise `UsageError` if it has other text."""
        if self.channels is None:
            return None
        indices = parse_integers("--channels", self.channels, "3 or 0,1,2")
        return tuple(validate_integer("Each of --channels", index, minimum=0) for index in indices)


def add_batch_options(command: Command) -> Command:
    """Give `command` every parameter of `BatchOptions`, which it receives as `batch_options`."""
    shared_parameters = inspect.signature(BatchOptions).parameters
    own_parameters = dict(inspect.signature(command).parameters)
    del own_parameters["batch_options"]

    @functools.wraps(command)
    def call_command(**arguments: object) -> None:
        shared_arguments = {name: arguments.pop(name) for name in shared_parameters}
        command(batch_options=BatchOptions(**shared_arguments), **arguments)  # type: ignore[arg-type]

    parameters = [*own_parameters.values(), *shared_parameters.values()]
    parameters.sort(key=lambda parameter: parameter.default is not parameter.empty)
    call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return call_command
