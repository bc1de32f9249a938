"""Draw the convergence plots of docs/learning.md, and count the starts that converge.

python scripts/plot_convergence.py
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from benchmarks.timing import print_table
from scipy import ndimage

import cenn
from cenn.learning import Fit
from cenn.learning.plot import plot_fits
from cenn.typing import BoolArray, Cells

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs" / "images"
START_COUNT, EPOCH_COUNT, DEVIATIONS = 20, 300, (0.01, 0.3)

type MaskFunction = Callable[[BoolArray], BoolArray]


def learn_mask_function(make_target: MaskFunction, density: float, **options: object) -> Fit:
    masks = np.random.default_rng(0).random((6, 24, 24)) < density
    return cenn.learn_template(
        2.0 * masks - 1, [2.0 * make_target(mask) - 1 for mask in masks], **options
    )


def xor_neighbours(mask: BoolArray) -> BoolArray:
    return ndimage.shift(mask, (0, 1), order=0) ^ ndimage.shift(mask, (0, -1), order=0)


def find_holes(mask: BoolArray) -> BoolArray:
    return ndimage.binary_fill_holes(mask) & ~mask


def count_converged_starts() -> Iterator[list[str]]:
    """Count the random starts that converge on one image, per rule, task and weight deviation."""
    rng = np.random.default_rng(0)

    def make_pair(
        make_target: MaskFunction, shape: tuple[int, int], density: float
    ) -> tuple[Cells, Cells]:
        mask = rng.random(shape) < density
        return np.float32(2 * mask - 1), np.float32(2 * make_target(mask) - 1)

    eroded = make_pair(ndimage.binary_erosion, (24, 24), 0.8)
    shadows = make_pair(lambda mask: np.maximum.accumulate(mask, axis=1), (24, 8), 0.12)
    filled = make_pair(ndimage.binary_fill_holes, (12, 12), 0.55)
    noise = rng.uniform(-1, 1, (24, 24)).astype(np.float32)
    network = cenn.Template(rng.uniform(-0.1, 0.1, (3, 3)), rng.uniform(-0.3, 0.3, (3, 3)), 0)
    grey = noise, cenn.simulate(network, noise).output
    tasks: dict[str, tuple[tuple[Cells, Cells], dict[str, object]]] = {
        "`plain`, erosion": (eroded, {"rule": "plain", "symmetry": "point"}),
        "`plain`, shadows up to 8 cells long": (shadows, {"rule": "plain"}),
        "`plain`, hole filling": (filled, {"rule": "plain", "symmetry": "point", "initial": 1}),
        "`lms`, erosion": (eroded, {"rule": "lms", "symmetry": "point"}),
        "`lms`, a known network's grey outputs": (grey, {"rule": "lms", "rate": 1}),
    }
    for name, (training_pair, options) in tasks.items():
        row = [name]
        for deviation in DEVIATIONS:
            weights = rng.normal(0, deviation, (START_COUNT, 3, 3, 3))
            starts = [cenn.Template(A, B, z[0, 0]) for A, B, z in weights]
            fits = [
                cenn.learn_template(*training_pair, **options, start=start, epochs=EPOCH_COUNT)
                for start in starts
            ]
            row.append(f"{sum(fit.converged for fit in fits)} of {START_COUNT}")
        yield row


def main() -> None:
    erosion, plain = ndimage.binary_erosion, {"rule": "plain", "symmetry": "point"}
    converging = {
        "Erosion, plain": learn_mask_function(erosion, 0.7, **plain),
        "XOR, plain, order 2": learn_mask_function(xor_neighbours, 0.5, order=2, **plain),
        "Holes, perceptron": learn_mask_function(find_holes, 0.5),
    }
    failing = {
        "Erosion, lms": learn_mask_function(erosion, 0.7, rule="lms", rate=2),
        "Erosion, plain": learn_mask_function(erosion, 0.7, cooling=0.5, **plain),
        "Holes, plain": learn_mask_function(find_holes, 0.5, initial=1, epochs=60, **plain),
    }
    plot_fits(converging, OUTPUT_DIRECTORY / "converging.png")
    plot_fits(failing, OUTPUT_DIRECTORY / "not-converging.png")
    titles = (f"Weights of deviation {deviation}" for deviation in DEVIATIONS)
    print_table([f"Converged within {EPOCH_COUNT} epochs", *titles], count_converged_starts())


if __name__ == "__main__":
    main()
