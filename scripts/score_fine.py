"""Score models on unseen synthetic scenes, and on BSDS500's most detailed annotations.

python scripts/score_fine.py BSDS500 [MODEL ...]
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from benchmarks.timing import print_table
from scipy import ndimage
from score_lines import upsample_image
from training.scenes import draw_scene, extract_ground_truth

import cenn
from cenn.images.labelled import read_labelled
from cenn.images.masks import thin_masks
from cenn.typing import BoolArray, EdgeMap, FloatArray, Image

TEST_SEEDS = range(10**9, 10**9 + 50)
DETAILED_IMAGE_COUNT = 40  # Of the 100 val images.


class ColourGradient:
    reach, alignment, threshold = 4, 1, 0.25

    def strength(self, rgb_image: FloatArray) -> EdgeMap:
        magnitudes = ndimage.gaussian_gradient_magnitude(rgb_image, 1, axes=(0, 1))
        return np.minimum(3 * np.linalg.norm(magnitudes, axis=2), 1)


def format_ods(detect: Callable[[Image], EdgeMap], pairs: list[tuple[Image, BoolArray]]) -> str:
    maps, ground_truths = (detect(image) for image, _ in pairs), [[mask] for _, mask in pairs]
    return f"{cenn.score_edges(maps, ground_truths, invert=False).ods:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bsds500", type=Path)
    parser.add_argument("models", nargs="*", default=["fine", "multilayer", "second-order"])
    options = parser.parse_args()

    synthetic_pairs = [
        (scene[..., :3], extract_ground_truth(scene)) for scene in map(draw_scene, TEST_SEEDS)
    ]
    val = read_labelled(options.bsds500, options.bsds500, split="val").iter_images_and_masks()
    annotated_pairs = [(image, max(masks, key=np.count_nonzero)) for image, masks in val]
    annotated_pairs = sorted(annotated_pairs, key=lambda pair: np.count_nonzero(pair[1]))[
        -DETAILED_IMAGE_COUNT:
    ]

    columns = {}
    for name, pairs in ("drawn scenes", synthetic_pairs), ("val photos", annotated_pairs):
        columns[f"{len(pairs)} {name}"] = pairs
        columns[f"{len(pairs[2::5])} of them, enlarged 4 times"] = [
            (upsample_image(image, 4), thin_masks([upsample_image(mask, 4)])[0])
            for image, mask in pairs[2::5]
        ]
    detectors = {
        **{f"`{name}`": partial(cenn.detect_edges, model=name) for name in options.models},
        "`fine` with `--size full`": partial(cenn.detect_edges, model="fine", size="full"),
        **{f"`--detail {level}`": partial(cenn.detect_edges, detail=level) for level in (0.5, 1)},
        "Colour gradient of a Gaussian, σ 1": partial(cenn.detect_edges, model=ColourGradient()),
    }
    rows = (
        [name, *(format_ods(detect, pairs) for pairs in columns.values())]
        for name, detect in detectors.items()
    )
    print_table(["ODS", *columns], rows)


if __name__ == "__main__":
    main()
