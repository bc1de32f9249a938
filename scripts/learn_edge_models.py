"""Learn the models first-order and second-order from the training split of BSDS500.

    python scripts/learn_edge_models.py BSDS500 [-o DIR] [--overwrite] [NAME ...]

A is learned with the other weights. Each model is scored on the val split with and without A.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import cenn
from cenn.edges.learned import LearnedModel
from cenn.images.labelled import LabelledDataset, read_labelled
from cenn.learning import learn_edge_model
from cenn.learning.edges import COLOUR_CHANNELS, GREY_CHANNELS

SETTINGS = {
    "first-order": (1, GREY_CHANNELS),
    "second-order": (2, COLOUR_CHANNELS),
}  # (order, channels)
DESCRIPTION = "Learned by the recurrent perceptron rule from the training split of BSDS500."


def compute_ods(model: LearnedModel, dataset: LabelledDataset) -> float:
    maps = (cenn.detect_edges(image, model) for image, _ in dataset.iter_images_and_masks())
    return cenn.score_edges(maps, map(dataset.get_masks, dataset.samples)).ods


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bsds500", type=Path)
    parser.add_argument("names", nargs="*", default=list(SETTINGS), help=", ".join(SETTINGS))
    parser.add_argument("-o", "--output", type=Path, default=Path())
    parser.add_argument("--overwrite", action="store_true", help="replace existing models")
    options = parser.parse_intermixed_args()
    if not set(options.names) <= set(SETTINGS):
        parser.error(
            f"names must be among {', '.join(SETTINGS)}, but got {' '.join(options.names)}"
        )
    paths = {name: options.output / f"{name}.json" for name in options.names}
    if not options.overwrite and (existing_path := next(filter(Path.exists, paths.values()), None)):
        parser.error(f"{existing_path} exists. Pass --overwrite to replace it.")

    train, val = (read_labelled(*[options.bsds500] * 2, split=split) for split in ("train", "val"))
    for name, path in paths.items():
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        images = (image for image, _ in train.iter_images_and_masks())
        ground_truths = map(train.get_masks, train.samples)
        order, channels = SETTINGS[name]
        model, fit = learn_edge_model(images, ground_truths, order=order, channels=channels)
        seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
        replace(model, description=DESCRIPTION).save(path)
        print(f"{path}: {seconds:.0f} s, and {cpu_seconds:.0f} s of CPU time.")

        recurrent = model.with_templates(*fit.templates)
        full_ods = compute_ods(recurrent, val)
        ablated_ods = compute_ods(recurrent.without_feedback(), val)
        choice = "kept" if model.templates[0].A.any() else "dropped"
        print(f"Val ODS is {full_ods:.4f} with A and {ablated_ods:.4f} without. A is {choice}.")


if __name__ == "__main__":
    main()
