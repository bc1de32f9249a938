"""Score `segment_image` on BSDS500, and time it beside scikit-image's `felzenszwalb`.

    python scripts/score_regions.py BSDS500 [--split val]

Times are for a whole decoded image, edges included. `felzenszwalb` uses one core.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from skimage.segmentation import felzenszwalb

import cenn
from cenn.images.pairs import pair_directories
from cenn.typing import Image, IntArray

METHODS: dict[str, Callable[[Image], IntArray]] = {
    "segment_image": cenn.segment_image,
    "segment_image, one worker": partial(cenn.segment_image, workers=1),
    "felzenszwalb": partial(felzenszwalb, scale=500, sigma=0.8, min_size=1000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    pairs = pair_directories(arguments.dataset, arguments.dataset, split=arguments.split)
    images = [cenn.read_image(pair.path) for pair in pairs]
    print("| Method | Covering | PRI | VI | Median time | Median CPU time |\n" + "|---" * 6 + "|")
    for name, segment in METHODS.items():
        segment(images[0])  # Loads the kernels.
        labels, durations = [], []
        for image in images:
            start = time.perf_counter(), time.process_time()
            labels.append(segment(image))
            durations.append(np.subtract((time.perf_counter(), time.process_time()), start))
        score = cenn.score_regions(labels, [pair.ground_truth_path for pair in pairs])
        wall_ms, cpu_ms = 1000 * np.median(durations, axis=0)
        print(
            f"| {name} | {score.covering:.3f} | {score.pri:.3f} | {score.vi:.2f} "
            f"| {wall_ms:.0f} ms | {cpu_ms:.0f} ms |"
        )


if __name__ == "__main__":
    main()
