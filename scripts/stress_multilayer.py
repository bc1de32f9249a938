"""Score a network on its held-out images: unmodified, transformed, and without feedback.

python scripts/stress_multilayer.py BSDS500 [MODEL]
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from benchmarks.timing import print_table
from PIL import Image
from skimage.morphology import thin

import cenn
from cenn.edges import load_model
from cenn.images.pairs import pair_directories
from cenn.network import Network
from cenn.scoring import read_truth
from cenn.typing import Array, BoolArray

type Example = tuple[Array, list[BoolArray]]


def remove_feedback(network: Network) -> Network:
    """Return `network` without its A templates, so that each state stays at its B*u value."""
    sources: dict[str, str] = {}
    stages = []
    for stage in network.stages:
        source = sources.get(stage.source, stage.source)
        if stage.template.B is None:
            sources[stage.name] = source
        else:
            stages.append(stage.replace(source=source, template=stage.template.replace(A=None)))
    return Network(stages, network.threshold)


def keep_example(image: Array, masks: list[BoolArray]) -> Example:
    return image, masks


def mirror_example(image: Array, masks: list[BoolArray]) -> Example:
    return image[:, ::-1], [mask[:, ::-1] for mask in masks]


def rotate_example(image: Array, masks: list[BoolArray]) -> Example:
    return np.rot90(image), [np.rot90(mask) for mask in masks]


def convert_to_grey(image: Array, masks: list[BoolArray]) -> Example:
    return np.array(Image.fromarray(image).convert("L")), masks


def add_noise(image: Array, masks: list[BoolArray], sigma: float) -> Example:
    noise = np.random.default_rng(0).normal(0, sigma, image.shape)
    return (image + noise).round().clip(0, 255).astype(np.uint8), masks


def resize_example(image: Array, masks: list[BoolArray], factor: float) -> Example:
    size = round(image.shape[1] * factor), round(image.shape[0] * factor)
    resized_masks = (
        Image.fromarray(np.float32(mask)).resize(size, Image.Resampling.BOX) for mask in masks
    )
    return np.array(Image.fromarray(image).resize(size)), [
        thin(np.array(mask) > 0) for mask in resized_masks
    ]


TRANSFORMS: dict[str, Callable[[Array, list[BoolArray]], Example]] = {
    "As they are": keep_example,
    "Mirrored": mirror_example,
    "Turned by 90°": rotate_example,
    "Grey": convert_to_grey,
    "Noise of σ 10 in 255": partial(add_noise, sigma=10),
    "Noise of σ 25 in 255": partial(add_noise, sigma=25),
    "Half the width and height": partial(resize_example, factor=0.5),
    "Twice the width and height": partial(resize_example, factor=2),
}


def score_transforms(network: Network, examples: list[Example]) -> Iterator[list[str]]:
    cases = [(name, transform, network) for name, transform in TRANSFORMS.items()]
    cases.append(("As they are, with the feedback removed", keep_example, remove_feedback(network)))
    for name, transform, model in cases:
        images, ground_truths = zip(*(transform(*example) for example in examples), strict=True)
        maps = (cenn.detect_edges(image, model) for image in images)
        score = cenn.score_edges(maps, ground_truths, invert=False)
        recall, precision = (
            np.interp(model.threshold, score.thresholds, rate)
            for rate in (score.recall, score.precision)
        )
        f_measure = 2 * recall * precision / max(recall + precision, 1e-9)
        yield [name, f"{score.ods:.3f}", f"{f_measure:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bsds500", type=Path)
    parser.add_argument("model", nargs="?", default="multilayer")
    options = parser.parse_args()

    network = load_model(options.model)
    examples = [
        (cenn.read_image(pair.path), read_truth(pair.ground_truth_path))
        for pair in pair_directories(options.bsds500, options.bsds500, split="val")
        if pair.name in network.notes["held_out"]
    ]
    header = f"{len(examples)} held-out val images", "ODS", "F at the stored threshold"
    print_table(header, score_transforms(network, examples))


if __name__ == "__main__":
    main()
