"""Measure how the time of `score_edges` scales with image size, on one core.

The tolerance grows with the diagonal, so a larger map has more candidate matches per pixel.
The scenes are synthetic. Their line density is equal at every size, which is the worst case.
"""

import time
from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from skimage.segmentation import find_boundaries
from timing import format_duration, print_table, time_jobs

import cenn
from cenn.images.masks import thin_masks
from cenn.kernels.edges.suppression import suppress_non_maxima
from cenn.typing import BoolArray, EdgeMap, FloatArray


def make_scene(
    height: int, width: int, annotator_count: int, spacing: int
) -> tuple[EdgeMap, list[BoolArray]]:
    """Return a thinned edge map with clutter, and ground truth slightly offset from its lines."""
    rng = np.random.default_rng(0)

    def make_noise(size: int) -> FloatArray:
        coarse = rng.normal(size=(height // size + 2, width // size + 2)).astype(np.float32)
        return ndimage.zoom(coarse, size, order=2)[:height, :width]

    shapes = make_noise(spacing)
    ground_truth = [
        find_boundaries(shapes + 0.2 * make_noise(20) > 0) for _ in range(annotator_count)
    ]
    soft_map = ndimage.gaussian_gradient_magnitude(
        (shapes > 0) * make_noise(60) + 0.2 * make_noise(6), 2
    )
    return suppress_non_maxima(np.minimum(soft_map / np.quantile(soft_map, 0.999), 1)), thin_masks(
        ground_truth
    )


def measure_scoring() -> Iterator[list[str]]:
    def format_row(edges: EdgeMap, ground_truth: list[BoolArray], seconds: float) -> list[str]:
        size = "{1}×{0}".format(*edges.shape)
        true_pixels = f"{len(ground_truth)} × {ground_truth[0].sum():,}"
        return [size, true_pixels, format_duration(seconds), f"{seconds / durations['usual']:.1f}x"]

    scenes = {"usual": make_scene(321, 481, 5, 28), "larger": make_scene(803, 1203, 5, 28)}
    jobs = {
        name: lambda scene=scene: cenn.score_edges(*zip(scene)) for name, scene in scenes.items()
    }
    durations = time_jobs(jobs)
    yield from (format_row(*scenes[name], seconds) for name, seconds in durations.items())

    edges, ground_truth = make_scene(3000, 4000, 1, 49)
    start = time.perf_counter()
    cenn.score_edges([edges], [ground_truth])
    yield format_row(edges, ground_truth, time.perf_counter() - start)


def main() -> None:
    with cenn.use_workers(1):
        print_table(
            ["One map, 99 thresholds", "True pixels", "Time", "Against 481×321"], measure_scoring()
        )


if __name__ == "__main__":
    main()
