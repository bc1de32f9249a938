"""An adapter that uses any template as an edge detector: black output cells are edges."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cenn.errors import CennError
from cenn.images import to_cells
from cenn.images.pixels import Pixels
from cenn.kernels.edges.suppression import suppress_non_maxima
from cenn.simulation import simulate
from cenn.simulation.model import Model
from cenn.templates.template import Chain, Template


@dataclass(frozen=True)
class TemplateModel:
    """An `EdgeModel` that runs `template` on the greyscale image."""

    template: Template | Chain
    alignment = 1
    threshold = 0.5

    @property
    def reach(self) -> int | None:
        template = self.template
        if isinstance(template, Chain) or template.boundary == "periodic":
            return None
        return template.radius if Model.from_template(template).has_closed_form else None

    def strength(self, picture: Pixels) -> NDArray[np.float32]:
        result = simulate(self.template, to_cells(picture))
        if not result.settled and getattr(self.template, "duration", None) is None:
            raise CennError(
                f"model must be a template that settles, but its simulation ended with status "
                f"{result.status!r}. Inspect it with `cenn run`."
            )
        return ((result.output + 1) / 2).astype(np.float32, copy=False)

    def thin(self, strength: NDArray[np.float32]) -> NDArray[np.float32]:
        """Keep the ridges of `strength` unsmoothed, since smoothing would dim a thin white line."""
        return strength * (suppress_non_maxima(strength, fade=0) > 0)
