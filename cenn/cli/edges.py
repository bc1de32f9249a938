"""`cenn edges`: detect edges in images and videos."""

from pathlib import Path
from typing import Annotated

import typer

from cenn.cli.batch import run_batch
from cenn.cli.batch_options import BatchOptions, add_batch_options
from cenn.cli.model_options import Model, Size, parse_working_size

app = typer.Typer()


@app.command()
@add_batch_options
def detect_edges(
    batch_options: BatchOptions,
    model: Model = None,
    detail: Annotated[
        float | None,
        typer.Option(
            metavar="0..1",
            help="From the outlines of objects to every visible edge, instead of --model.",
        ),
    ] = None,
    soft: Annotated[bool, typer.Option("--soft", help="Do not thin the edges.")] = False,
    binary: Annotated[
        bool, typer.Option("--binary", help="Write a binary map of connected lines.")
    ] = False,
    threshold: Annotated[
        float | None, typer.Option(metavar="0..1", help="Apply --binary with this threshold.")
    ] = None,
    mask: Annotated[
        bool,
        typer.Option("--mask", help="Write a segmentation mask, from a model trained on masks."),
    ] = False,
    size: Size = None,
    width: Annotated[
        float | None,
        typer.Option(
            metavar="PIXELS",
            help="The line width; in SVG it may be below 1.  [default: one working pixel]",
        ),
    ] = None,
    invert: Annotated[bool, typer.Option("--invert", help="Draw dark lines on white.")] = False,
    centre_line: Annotated[
        bool,
        typer.Option(
            "--centre-line",
            help="In SVG, draw each stroke of a pen drawing once, along its centre.",
        ),
    ] = False,
    min_length: Annotated[
        float, typer.Option(metavar="PIXELS", help="In SVG, omit the curves that are shorter.")
    ] = 0,
) -> None:
    """Detect edges in images, videos and directories.

    Each edge map is bright on black and named STEM.png. The input directory structure is preserved.
    """
    from cenn.batch.find_edges import FindEdges
    from cenn.batch.formats import infer_output_format

    operation = FindEdges(
        model or FindEdges.model,
        soft,
        binary,
        threshold,
        mask,
        parse_working_size(size),
        width,
        invert,
        detail,
        centre_line,
        min_length,
    )
    protected_paths = [Path(model)] if model else []
    is_svg = "svg" in (batch_options.format, infer_output_format(batch_options.output))
    run_batch(operation.resolve_options(is_svg), batch_options, protected_paths=protected_paths)
