"""The pipeline of `trace_edges`: from an image to curves in drawing order."""

from dataclasses import dataclass

import numpy as np

from cenn.edges.detector import Detector, load_into_memory, validate_threshold
from cenn.edges.missing_data import fill_missing
from cenn.edges.plotting import compute_length, order_curves
from cenn.edges.registry import DEFAULT_MODEL, ModelLike
from cenn.edges.working_size import WorkingSize
from cenn.errors import UsageError, validate_number
from cenn.images import IntensityScale
from cenn.images.pixels import Pixels
from cenn.typing import FloatArray, Image


@dataclass(frozen=True)
class Tracer:
    """The options of `trace_edges`. Without `detector`, it traces the centre lines of strokes."""

    detector: Detector | None
    threshold: float | None
    min_length: float

    @classmethod
    def from_options(
        cls,
        model: ModelLike,
        *,
        threshold: float | None,
        size: WorkingSize,
        detail: float | None,
        centre_line: bool,
        min_length: float,
    ) -> Tracer:
        """Validate the options of `trace_edges`, and load `model`."""
        min_length = validate_number("min_length", min_length, at_least=0)
        detector = None
        if not centre_line:
            detector = Detector.from_options(
                model, True, True, threshold, mask=False, size=size, width=None, detail=detail
            )
        elif model != DEFAULT_MODEL or detail is not None or size not in (None, "full"):
            raise UsageError(
                "centre_line uses no model and works at full size, so omit model, detail and size. "
                f"Got model={model!r:.80}, detail={detail!r} and size={size!r}."
            )
        return cls(detector, validate_threshold(threshold), min_length)

    def trace_curves(
        self, image: Pixels, intensity_scale: IntensityScale, missing: Pixels | None
    ) -> list[FloatArray]:
        """Return the curves of `image` outside the mask `missing`, in drawing order."""
        if self.detector is None:
            curves = self._trace_strokes(load_into_memory(image), intensity_scale, missing)
        else:
            curves = self.detector.trace_curves(
                image, intensity_scale, missing, refine=True
            ).split()
        if self.min_length:
            curves = [curve for curve in curves if compute_length(curve) >= self.min_length]
        return order_curves(curves)

    def _trace_strokes(
        self, image: Image, intensity_scale: IntensityScale, missing: Pixels | None
    ) -> list[FloatArray]:
        # Imported on demand, since SciPy adds to the start-up time.
        from cenn.edges.strokes import MIN_CONTRAST, trace_strokes

        mask = None if missing is None else np.asarray(missing)
        if mask is not None:
            image = np.asarray(fill_missing(image, mask, image.shape[:2]))
        return trace_strokes(image, intensity_scale, self.threshold or MIN_CONTRAST, mask)
