"""The options of every command that runs an edge model."""

from typing import TYPE_CHECKING, Annotated, cast

import typer

if TYPE_CHECKING:
    from cenn.edges import working_size

type WorkingSize = working_size.WorkingSize

Model = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FILE",
        help="multilayer for object boundaries, fine for every visible edge, second-order for "
        "speed, first-order, classic, or a .json or .safetensors file.  [default: multilayer]",
    ),
]
Size = Annotated[
    str | None,
    typer.Option(
        metavar="N|full",
        help="The working size of the longer dimension; larger values detect finer edges. "
        "multilayer downsamples large images by default. Outputs have the input's size.",
    ),
]


def parse_working_size(text: str | None) -> WorkingSize:
    """Convert the `text` of --size. `validate_working_size` rejects any string but "full"."""
    return cast("WorkingSize", text and (int(text) if text.isdecimal() else text.lower()))
