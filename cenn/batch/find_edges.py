"""Edge detection as an operation for `cenn.batch`."""

import math
from copy import replace
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cenn.batch.operations import Outcome, OutputType
from cenn.edges.detector import MAX_WIDTH, Detector
from cenn.edges.registry import DEFAULT_MODEL, get_model_path, model_names
from cenn.edges.svg import render_svg
from cenn.edges.tracer import Tracer
from cenn.edges.working_size import WorkingSize
from cenn.errors import UsageError, validate_number
from cenn.images import AS_IS, Page
from cenn.images.pixels import Pixels


@dataclass(frozen=True)
class FindEdges:
    """The options of `cenn edges`. `model` is a name or path, which each worker loads once."""

    model: str = DEFAULT_MODEL
    soft: bool = False
    binary: bool = False
    threshold: float | None = None
    mask: bool = False
    size: WorkingSize = None
    width: float | None = None
    invert: bool = False
    detail: float | None = None
    centre_line: bool = False
    min_length: float = 0

    def resolve_options(self, is_svg: bool) -> FindEdges:
        """Validate the options once per run, and make a `model` path absolute for the workers."""
        if is_svg:
            self._make_tracer()
            if self.width is not None:
                validate_number("width", self.width, above=0, at_most=MAX_WIDTH)
        elif self.centre_line or self.min_length:
            raise UsageError("--centre-line and --min-length apply to curves. Add --format svg.")
        else:
            self._make_detector()
        is_bundled = self.model in model_names()
        return self if is_bundled else replace(self, model=str(Path(self.model).absolute()))

    @property
    def output_types(self) -> tuple[OutputType, ...]:
        return ("pixels", "values") if self.soft or self.mask else ("pixels", "values", "svg")

    @property
    def settings(self) -> dict[str, object]:
        options = {f"--{name.replace('_', '-')}": value for name, value in vars(self).items()}
        del options["--model"]
        return {"the model": get_model_path(self.model) or self.model, **options}

    def __call__(self, page: Page[Pixels], output_type: OutputType) -> Outcome:
        if output_type == "svg":
            return self._trace_page(page)
        detector = self._make_detector()
        dtype = np.uint8 if output_type == "pixels" else np.float32
        edges = detector.compute_edge_map(page.pixels, AS_IS, dtype, missing=page.missing)
        if self.invert:
            edges = ~edges if output_type == "pixels" else 1 - edges
        return Outcome(edges, notes=_get_notes(detector, page.pixels))

    def _trace_page(self, page: Page[Pixels]) -> Outcome:
        image, tracer = page.pixels, self._make_tracer()
        curves = tracer.trace_curves(image, AS_IS, page.missing)
        width = self.width or (tracer.detector.get_line_width(image) if tracer.detector else 1)
        svg = render_svg(curves, image.shape, width, page.metadata.resolution)
        return Outcome(svg, notes=_get_notes(tracer.detector, image) if tracer.detector else ())

    def _make_detector(self) -> Detector:
        return Detector.from_options(
            self.model,
            not self.soft,
            self.binary,
            self.threshold,
            self.mask,
            self.size,
            self.width,
            self.detail,
        )

    def _make_tracer(self) -> Tracer:
        return Tracer.from_options(
            self.model,
            threshold=self.threshold,
            size=self.size,
            detail=self.detail,
            centre_line=self.centre_line,
            min_length=self.min_length,
        )


def _get_notes(detector: Detector, image: Pixels) -> tuple[str, ...]:
    is_downsampled = math.prod(detector.get_working_shape(image)) < math.prod(image.shape[:2])
    return ("downsampled to a working size",) if is_downsampled else ()
