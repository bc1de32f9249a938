"""Draw the manual's figure of three cuts of one hierarchy."""

from pathlib import Path

import numpy as np
import PIL.Image

import cenn
from cenn.regions.rendering import draw_preview

ROOT = Path(__file__).parents[1]
THRESHOLDS = 0.2, None, 0.75
GAP = 6


def main() -> None:
    image = cenn.read_image(ROOT / "datasets" / "samples" / "coffee.jpg")
    hierarchy = cenn.regions.build_hierarchy(image)
    previews = (draw_preview(image, hierarchy.cut_regions(threshold=t)) for t in THRESHOLDS)
    panels = [np.pad(panel, [(0, 0), (0, GAP), (0, 0)], constant_values=255) for panel in previews]
    figure = PIL.Image.fromarray(np.hstack(panels)[:, :-GAP])
    figure.save(ROOT / "docs" / "images" / "regions.jpg", quality=80, subsampling=0)


if __name__ == "__main__":
    main()
