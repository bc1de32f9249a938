"""Segmentation as an operation for `cenn.batch`."""

from copy import replace
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cenn.batch.operations import Content, Outcome, OutputType
from cenn.edges.registry import DEFAULT_MODEL, get_model_path, load_model, model_names
from cenn.edges.svg import render_svg
from cenn.edges.working_size import WorkingSize, validate_working_size
from cenn.images import AS_IS, Page
from cenn.images.pairs import PREVIEW_SUFFIX
from cenn.images.pixels import Pixels
from cenn.regions import rendering
from cenn.regions.hierarchy import validate_cut
from cenn.regions.segmentation import convert_to_bytes, load_pixels, segment_image

CSV_SUFFIX, SVG_SUFFIX = ".csv", ".svg"


@dataclass(frozen=True)
class Segment:
    """The options of `cenn segment`. `model` is a name or path, which each worker loads once."""

    model: str = DEFAULT_MODEL
    threshold: float | None = None
    region_count: int | None = None
    min_area: int = 1
    size: WorkingSize = None
    side_suffixes: tuple[str, ...] = ()

    def resolve_options(self) -> Segment:
        """Validate the options once per run, and make a `model` path absolute for the workers."""
        validate_cut(self.threshold, self.region_count, self.min_area)
        validate_working_size(self.size)
        load_model(self.model)
        is_bundled = self.model in model_names()
        return self if is_bundled else replace(self, model=str(Path(self.model).absolute()))

    @property
    def output_types(self) -> tuple[OutputType, ...]:
        return ("pixels", "values")

    @property
    def settings(self) -> dict[str, object]:
        # `side_suffixes` changes no file's content, so a resumed run may add to it.
        return {
            "the model": get_model_path(self.model) or self.model,
            "--threshold": self.threshold,
            "--region-count": self.region_count,
            "--min-area": self.min_area,
            "--size": self.size,
        }

    def __call__(self, page: Page[Pixels], output_type: OutputType) -> Outcome:
        image, resolution = load_pixels(page.pixels), page.metadata.resolution
        labels = segment_image(
            image,
            self.model,
            threshold=self.threshold,
            region_count=self.region_count,
            min_area=self.min_area,
            size=self.size,
            range=AS_IS,
            missing=page.missing,
        )
        side_files: dict[str, Content] = {}
        if PREVIEW_SUFFIX in self.side_suffixes:
            pixels = convert_to_bytes(image, AS_IS)
            side_files[PREVIEW_SUFFIX] = rendering.draw_preview(pixels, labels)
        if CSV_SUFFIX in self.side_suffixes:
            side_files[CSV_SUFFIX] = rendering.render_csv(image, labels, resolution)
        if SVG_SUFFIX in self.side_suffixes:
            outlines = rendering.trace_outlines(labels)
            side_files[SVG_SUFFIX] = render_svg(outlines, labels.shape, resolution=resolution)
        return Outcome(labels.view(np.uint32), side_files=side_files)
