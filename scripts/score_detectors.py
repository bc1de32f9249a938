"""Score scikit-image's edge detectors and ours on BSDS500, and print the table of the docs.

    python scripts/score_detectors.py BSDS500 [--split val] [--plot FILE] [MODEL ...]

Our maps are quantised to 8 bits, so each row is what `cenn edges` and `cenn evaluate` give.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from benchmarks.timing import print_table
from skimage import color, feature, filters

import cenn
from cenn.edges import model_names
from cenn.images.pairs import pair_directories
from cenn.images.pixels import from_unit_range
from cenn.kernels.edges.suppression import suppress_non_maxima
from cenn.kernels.runtime.threads import map_threads
from cenn.scoring import plot_scores
from cenn.typing import Array, Image

type Detector = Callable[[Image], Array]


def run_canny(image: Image) -> Array:
    return feature.canny(color.rgb2gray(image), sigma=2)


def run_swept_canny(image: Image) -> Array:
    """Return the fraction of 25 Canny threshold settings that mark each pixel as an edge."""
    grey = color.rgb2gray(image)
    high_thresholds = np.linspace(0.06, 1.5, 25)
    return np.mean([feature.canny(grey, 2, high / 2, high) for high in high_thresholds], axis=0)


def run_sobel(image: Image, sigma: float) -> Array:
    magnitude = filters.sobel(filters.gaussian(color.rgb2gray(image), sigma))
    return suppress_non_maxima(magnitude / magnitude.max())


def run_cenn(image: Image, model: str) -> Array:
    return from_unit_range(cenn.detect_edges(image, model), np.uint8)


PEERS: dict[str, Detector] = {
    "scikit-image Sobel, thinned": partial(run_sobel, sigma=0),
    "scikit-image Sobel after a Gaussian of σ 2, thinned": partial(run_sobel, sigma=2),
    "scikit-image Canny, σ 2, default thresholds": run_canny,
    "scikit-image Canny, σ 2, thresholds swept": run_swept_canny,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bsds500", type=Path)
    parser.add_argument("models", nargs="*", help="names or files (default: all shipped models)")
    parser.add_argument("--split", default="test")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_intermixed_args()

    pairs = pair_directories(options.bsds500, options.bsds500, split=options.split)
    models = {
        f"cenn {name}": partial(run_cenn, model=name) for name in options.models or model_names()
    }
    scores = {}

    def compute_maps(detect: Detector) -> Iterator[Array]:
        return map_threads(lambda pair: detect(cenn.read_image(pair.path)), pairs)

    def score_detectors() -> Iterator[list[str]]:
        for name, detect in (PEERS | models).items():
            score = scores[name] = cenn.score_edges(
                compute_maps(detect), [pair.ground_truth_path for pair in pairs]
            )
            # A binary map gives one precision-recall point, so it has no AP.
            average_precision = f"{score.ap:.3f}" if score.ap else "–"
            yield [name, f"{score.ods:.3f}", f"{score.ois:.3f}", average_precision]

    print_table(
        [f"BSDS500 {options.split}, {len(pairs)} images", "ODS", "OIS", "AP"], score_detectors()
    )
    if options.plot:
        plot_scores(scores, options.plot)


if __name__ == "__main__":
    main()
