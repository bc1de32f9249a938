"""`cenn export`: export a model to ONNX."""

from pathlib import Path
from typing import Annotated

import typer

from cenn.cli.console import print_message
from cenn.cli.options import Overwrite, parse_integers
from cenn.cli.outputs import validate_output
from cenn.errors import UsageError

app = typer.Typer()


@app.command()
def export_model(
    model: Annotated[
        str,
        typer.Argument(
            metavar="NAME|FILE", help="An edge model's name, or the file of any trained model."
        ),
    ],
    output: Annotated[Path, typer.Option("-o", "--output", help="The .onnx file to write.")],
    shape: Annotated[
        str | None,
        typer.Option(
            metavar="H,W|H,W,C",
            help="A fixed shape for one input sample. OpenCV 4 requires it.  [default: any size]",
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Export an edge model, an image model or a deep model to ONNX."""
    if output.suffix.lower() != ".onnx":
        raise UsageError(f"--output must end in .onnx, but got {output}.")
    validate_output(output, [Path(model)], overwrite)
    sample_shape = None if shape is None else parse_integers("--shape", shape, "32,32,3")
    from deep.export import save_onnx

    save_onnx(model, output, sample_shape)
    hint = "" if sample_shape else " For OpenCV 4, fix the input size with --shape."
    print_message(f"Wrote {output}.{hint}")
