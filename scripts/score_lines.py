"""Score the binary lines, and the maps of upsampled images, on BSDS500's val images.

python scripts/score_lines.py BSDS500 [MODEL] [--enlarged COUNT]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from benchmarks.timing import print_table
from PIL import Image
from scipy import ndimage

import cenn
from cenn.edges import EdgeModel, load_model
from cenn.images.masks import thin_masks
from cenn.images.pairs import pair_directories
from cenn.scoring import read_truth
from cenn.typing import Array, BoolArray

type Example = tuple[Array, list[BoolArray]]


def score_binary_lines(model: EdgeModel, examples: list[Example]) -> Iterator[list[str]]:
    images, ground_truths = zip(*examples, strict=True)
    detectors = {
        "The thinned map at the threshold": lambda image: (
            cenn.detect_edges(image, model) >= model.threshold
        ),
        "`--binary`": lambda image: cenn.detect_edges(image, model, binary=True),
    }
    for name, detect in detectors.items():
        maps = [np.float32(detect(image)) for image in images]
        labels = (ndimage.label(lines, np.ones((3, 3)))[0] for lines in maps)
        sizes = np.concatenate([np.bincount(label_image.ravel())[1:] for label_image in labels])
        score = cenn.score_edges(maps, ground_truths, thresholds=1, invert=False)
        yield [
            name,
            f"{score.ods:.4f}",
            f"{len(sizes) / len(maps):.0f}",
            f"{(sizes < 10).mean():.1%}",
        ]


def upsample_image(pixels: Array, factor: int) -> Array:
    image = Image.fromarray(pixels)
    return np.array(image.resize((image.width * factor, image.height * factor)))


def score_upsampled_images(model: EdgeModel, examples: list[Example]) -> Iterator[list[str]]:
    for name, factor in ("As they are", 1), ("Enlarged seven times", 7):
        maps = (cenn.detect_edges(upsample_image(image, factor), model) for image, _ in examples)
        ground_truths = (
            thin_masks([upsample_image(mask, factor) for mask in masks]) for _, masks in examples
        )
        yield [
            name,
            f"{cenn.score_edges(maps, ground_truths, thresholds=19, invert=False).ods:.3f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bsds500", type=Path)
    parser.add_argument("model", nargs="?", default="multilayer")
    parser.add_argument("--enlarged", type=int, default=20, metavar="COUNT")
    options = parser.parse_args()

    model = load_model(options.model)
    pairs = pair_directories(options.bsds500, options.bsds500, split="val")
    examples = [(cenn.read_image(pair.path), read_truth(pair.ground_truth_path)) for pair in pairs]
    header = f"{len(examples)} val images", "F", "Pieces in each", "Of under 10 pixels"
    print_table(header, score_binary_lines(model, examples))
    if options.enlarged:
        subset = examples[:: max(len(examples) // options.enlarged, 1)][: options.enlarged]
        print_table(
            [f"{len(subset)} of them, 19 thresholds", "ODS"], score_upsampled_images(model, subset)
        )


if __name__ == "__main__":
    main()
