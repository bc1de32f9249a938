"""`cenn segment`: divide images into labelled regions."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cenn.cli.batch import run_batch
from cenn.cli.batch_options import BatchOptions, add_batch_options
from cenn.cli.model_options import Model, Size, parse_working_size
from cenn.errors import UsageError

app = typer.Typer()

LABEL_FORMATS = ("tiff", "npy", "zarr")


@app.command()
@add_batch_options
def segment_images(
    batch_options: BatchOptions,
    model: Model = None,
    threshold: Annotated[
        float | None,
        Option(
            metavar="0..1",
            help="Merge regions up to this boundary strength.  [default: from the model]",
        ),
    ] = None,
    region_count: Annotated[
        int | None, Option(min=1, help="The number of regions, instead of --threshold.")
    ] = None,
    min_area: Annotated[
        int, Option(min=0, metavar="PIXELS", help="Merge smaller regions into a neighbour.")
    ] = 1,
    size: Size = None,
    preview: Annotated[
        bool, Option("--preview", help="Also write STEM.preview.png, with the boundaries drawn.")
    ] = False,
    csv: Annotated[
        bool, Option("--csv", help="Also write STEM.csv: each region's area, centre and colour.")
    ] = False,
    svg: Annotated[
        bool, Option("--svg", help="Also write STEM.svg, with closed outlines.")
    ] = False,
) -> None:
    """Divide images into regions along their edges.

    Each result is named STEM.tif, and holds 32-bit labels from 1. The input directory structure is
    preserved. --format may be tiff, npy or zarr.
    """
    from cenn.batch.formats import infer_output_format
    from cenn.batch.segment import CSV_SUFFIX, SVG_SUFFIX, Segment
    from cenn.images.pairs import PREVIEW_SUFFIX

    format = batch_options.format or infer_output_format(batch_options.output)
    if format not in (None, *LABEL_FORMATS):
        raise UsageError(
            f"The output format must be one of {', '.join(LABEL_FORMATS)}, which hold 32-bit "
            f"labels, but got {format}. For a PNG or an SVG as well, add --preview or --svg."
        )
    is_requested = {PREVIEW_SUFFIX: preview, CSV_SUFFIX: csv, SVG_SUFFIX: svg}
    side_suffixes = tuple(filter(is_requested.get, is_requested))
    operation = Segment(
        model or Segment.model,
        threshold,
        region_count,
        min_area,
        parse_working_size(size),
        side_suffixes,
    )
    run_batch(
        operation.resolve_options(),
        batch_options,
        default_format="tif",
        side_suffixes=side_suffixes,
        image_only_option="cenn segment",
        protected_paths=[Path(model)] if model else [],
    )
