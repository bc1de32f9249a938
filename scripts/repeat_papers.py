"""Repeat the papers' experiment: one grey second-order layer learns edges by the published rule.

    python scripts/repeat_papers.py BSDS500 -o DIR [--split val]

It learns at a constant rate in two ways: from a small exact pair, and from the annotators' lines
in the training split. It saves a figure and a model of each, and prints their scores.
"""

import argparse
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmarks.timing import format_duration, print_table
from matplotlib.figure import SubFigure
from scipy import ndimage

import cenn
from cenn.edges.learned import LearnedModel
from cenn.files.plots import open_figure
from cenn.images.labelled import LabelledDataset, read_labelled
from cenn.images.pairs import pair_directories
from cenn.images.pixels import from_unit_range
from cenn.learning import Fit, learn_edge_model
from cenn.learning.edges import GREY_CHANNELS
from cenn.typing import BoolArray, Image

# Images of the test split. The first is the swan that the paper shows.
FIGURE_IMAGE_NAMES = ("8068", "100007", "100039", "10081")
PAPERS_SECONDS = 29


class Experiment(NamedTuple):
    """A learned model, with one training image and its target."""

    title: str
    model: cenn.Template | LearnedModel
    fit: Fit
    image: Image
    target: BoolArray


def learn_from_exact_pair() -> Experiment:
    """Learn from noisy regions of four intensities, with every region boundary as the target."""
    rng = np.random.default_rng(0)
    patches = ndimage.gaussian_filter(rng.normal(size=(2, 32, 32)), (0, 4, 4)) > 0
    intensities = 1.2 * patches[0] + 0.6 * patches[1] - 0.9
    u = np.float32(intensities + rng.uniform(-0.1, 0.1, intensities.shape))
    edges = ndimage.morphological_gradient(intensities, 3) > 0
    options = {"rule": "plain", "symmetry": "isotropic", "boundary": "zero_flux", "stable": True}
    fit = cenn.learn_template(u, 2.0 * edges - 1, order=2, **options)
    return Experiment("one exact pair", fit.template, fit, cenn.to_image(u), edges)


def learn_from_annotations(train: LabelledDataset) -> Experiment:
    images, ground_truths = zip(*train.iter_images_and_masks(), strict=True)
    options = {
        "order": 2,
        "channels": GREY_CHANNELS,
        "feedback": "full",
        "rate": 0.01,
        "cooling": 1,
    }
    model, fit = learn_edge_model(images, ground_truths, **options)
    title = f"the annotators' lines in {len(images)} photos"
    return Experiment(title, model, fit, images[0], np.any(ground_truths[0], axis=0))


def draw_experiment(experiment: Experiment, images: dict[str, Image], path: Path) -> None:
    with open_figure(path, 10, 8.8) as figure:
        figure.suptitle(f"Learned from {experiment.title}\n{experiment.fit.reason}", size=10)
        history_figure, weight_figure, edge_figure = figure.subfigures(
            3, height_ratios=(2.3, 2.2, 3.7)
        )
        update_axes, error_axes = history_figure.subplots(1, 2)
        lines = experiment.fit.draw_history(update_axes, error_axes)
        history_figure.legend(lines.values(), lines, loc="outside left center", frameon=False)
        update_axes.set(xlabel="Epoch", ylabel="Size of the update")
        error_axes.set(xlabel="Epoch", ylabel="Wrong cells")
        draw_weights(experiment, weight_figure)
        draw_edges(experiment, images, edge_figure)


def draw_weights(experiment: Experiment, figure: SubFigure) -> None:
    input_axes, target_axes, *weight_axes = figure.subplots(
        1, 6, subplot_kw={"xticks": [], "yticks": []}
    )
    input_axes.imshow(cenn.to_cells(experiment.image), "gray_r", vmin=-1, vmax=1)
    target_axes.imshow(experiment.target, "gray_r")
    input_axes.set_title("A training input", size=9)
    target_axes.set_title("Its edges", size=9)
    template = experiment.fit.template
    for axes, name in zip(weight_axes, ("A", "B", "A2", "B2"), strict=True):
        values = getattr(template, name)
        values = values.reshape(9, 9) if values.ndim == 4 else values
        peak = np.abs(values).max()
        axes.imshow(values, "RdBu_r", vmin=-1.5 * peak, vmax=1.5 * peak)
        axes.set_title(name if len(values) == 3 else f"{name}, up to ±{peak:.2g}", size=9)
        for (row, column), value in np.ndenumerate(values) if len(values) == 3 else ():
            axes.text(column, row, f"{value:.3f}", ha="center", va="center", size=7)
    weight_axes[1].set_xlabel(f"z = {template.z:.3f}")


def draw_edges(experiment: Experiment, images: dict[str, Image], figure: SubFigure) -> None:
    columns = figure.subplots(2, len(images), subplot_kw={"xticks": [], "yticks": []}).T
    for (image_axes, edge_axes), (name, image) in zip(columns, images.items(), strict=True):
        detect = partial(cenn.detect_edges, image, experiment.model, workers=1)
        edges, start = detect(), time.process_time()
        for _ in range(5):
            detect()
        timing_label = format_duration((time.process_time() - start) / 5)
        timing_label += (
            f"; the paper's took {PAPERS_SECONDS} s" if name == FIGURE_IMAGE_NAMES[0] else ""
        )
        image_axes.imshow(cenn.to_cells(image), "gray_r", vmin=-1, vmax=1)
        image_axes.set_title(name, size=9)
        edge_axes.imshow(edges, "gray_r", vmin=0, vmax=np.quantile(edges[edges > 0], 0.9))
        edge_axes.set_xlabel(timing_label, size=9)
        print(f"From {experiment.title}, {name} on one thread: {timing_label}")
    columns[0, 1].set_ylabel("Edges, and CPU time", size=9)


def score_models(
    models: dict[str, cenn.Template | LearnedModel], dataset: LabelledDataset
) -> Iterator[list[str]]:
    """Score `models` on `dataset`, with maps quantised to 8 bits as `cenn edges` writes them."""
    for name, model in models.items():
        maps = (cenn.detect_edges(image, model) for image, _ in dataset.iter_images_and_masks())
        rounded = (from_unit_range(edges, np.uint8) for edges in maps)
        score = cenn.score_edges(rounded, map(dataset.get_masks, dataset.samples), invert=False)
        yield [name, f"{score.ods:.3f}", f"{score.ois:.3f}", f"{score.ap:.3f}" if score.ap else "–"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bsds500", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="output directory")
    parser.add_argument("--split", default="test", help="the split to score on")
    options = parser.parse_args()
    directories = options.bsds500, options.bsds500

    paths = {pair.name: pair.path for pair in pair_directories(*directories, split="test")}
    images = {name: cenn.read_image(paths[name]) for name in FIGURE_IMAGE_NAMES}
    exact, lines = learn_from_exact_pair(), learn_from_annotations(read_labelled(*directories))
    for name, experiment in ("exact", exact), ("lines", lines):
        draw_experiment(experiment, images, options.output / f"papers-{name}.png")
        experiment.model.save(options.output / f"papers-{name}.json")

    models = {f"Learned from {experiment.title}": experiment.model for experiment in (exact, lines)}
    models["The same with A and A2 at zero"] = lines.model.without_feedback()
    dataset = read_labelled(*directories, split=options.split)
    title = f"The papers' setting, on BSDS500 {options.split}"
    print_table([title, "ODS", "OIS", "AP"], score_models(models, dataset))


if __name__ == "__main__":
    main()
