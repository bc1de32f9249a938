"""Time `learn_template` on small and large sets, and the learned edge models against Canny.

python scripts/benchmarks/learning.py
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from inputs import SAMPLE_DIRECTORY
from scipy import ndimage
from skimage import color, feature, transform
from timing import format_duration, print_table, time_jobs

import cenn
from cenn.edges import load_model
from cenn.edges.learned import FEEDBACK_STEP_COUNT, LearnedModel, compute_channel_cells
from cenn.images import to_rgb_image
from cenn.typing import BoolArray, Cells

SAMPLE_PATH = SAMPLE_DIRECTORY / "coffee.jpg"
TASKS: dict[str, tuple[Callable[[BoolArray], BoolArray], float, int]] = {
    # The function from mask to target, the fraction of black pixels, and the template order.
    "Erosion": (ndimage.binary_erosion, 0.8, 1),
    "Shadow": (partial(np.maximum.accumulate, axis=1), 0.02, 1),
    "Hole filling": (ndimage.binary_fill_holes, 0.4, 1),
    "XOR": (lambda mask: mask ^ ndimage.shift(mask, (0, 1), order=0), 0.5, 2),
}
IMAGE_SIZES = (32, 320)


def measure_learning() -> Iterator[list[str]]:
    rng = np.random.default_rng(0)
    for name, (make_target, density, order) in TASKS.items():
        row = [name]
        for size in (IMAGE_SIZES[0], *IMAGE_SIZES):  # The first run loads the kernels.
            masks = rng.random((8, size, size)) < density
            inputs, targets = 2.0 * masks - 1, [2.0 * make_target(mask) - 1 for mask in masks]
            start = time.perf_counter()
            fit = cenn.learn_template(inputs, targets, order)
            row.append(f"{format_duration(time.perf_counter() - start)}, {fit.status}")
        yield [name, *row[2:]]


def simulate_layer(model: LearnedModel, channels: Cells) -> Cells:
    """Run only the layer of `model` on `channels`, with the simulator instead of its own kernel."""
    (first_template, u), *other_channels = zip(model.templates, channels, strict=True)
    bias = None
    for template, cells in other_channels:
        bias = cenn.simulate(template, cells, bias=bias, workers=1).state
    step_options = (
        {"t_end": FEEDBACK_STEP_COUNT, "dt": 1, "method": "euler"} if first_template.A.any() else {}
    )
    return cenn.simulate(first_template, u, bias=bias, workers=1, **step_options).state


def measure_detection() -> Iterator[list[str]]:
    image = transform.resize(cenn.read_image(SAMPLE_PATH), (321, 481), preserve_range=True)
    image = image.astype(np.uint8)
    jobs = {"scikit-image Canny, σ 2": partial(feature.canny, color.rgb2gray(image), 2)}
    for model in ("first-order", "second-order"):
        jobs[f"{model}, one thread"] = partial(cenn.detect_edges, image, model, workers=1)
        jobs[f"{model}, all threads"] = partial(cenn.detect_edges, image, model)
        layer = load_model(model)
        channels = compute_channel_cells(to_rgb_image(image), layer.channels)
        jobs[f"{model}'s layer alone on the simulator, one thread"] = partial(
            simulate_layer, layer, channels
        )
    durations = time_jobs(jobs, seconds=0.3)
    canny_seconds = next(iter(durations.values()))
    return (
        [name, format_duration(seconds), f"{canny_seconds / seconds:.1f}x"]
        for name, seconds in durations.items()
    )


def main() -> None:
    print_table(["481×321 photo, thinned", "Time", "Speed"], measure_detection())
    print_table(
        ["Learning", *(f"8 images of {size}×{size}" for size in IMAGE_SIZES)], measure_learning()
    )


if __name__ == "__main__":
    main()
