"""The options of every command that reads ground truth. They are the fields of `MaskOptions`."""

from typing import Annotated

from typer import Option

Marks = Annotated[
    str | None,
    Option(
        metavar="WHICH",
        help="The ground truth's foreground: bright, dark, all, or classes such as 1,2 or "
        "'#ff0000'.  [default: all but the darkest class]",
    ),
]
IgnoreClass = Annotated[
    str | None,
    Option(metavar="CLASS", help="The class of unlabelled pixels to leave out, such as 255."),
]
Regions = Annotated[
    bool,
    Option("--regions", help="Use the boundaries of the ground truth's regions or objects."),
]
MatField = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The field to read from .mat files, such as Segmentation.  [default: Boundaries]",
    ),
]
