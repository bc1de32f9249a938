"""Time `score_edges` and non-maximum suppression against pyEdgeEval, on one core.

The scene is synthetic: 481×321, with five annotations that are about as dense as BSDS500's.
pyEdgeEval is timed at 3 evenly spaced thresholds of the 99, and its time is multiplied by 33.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from peer_process import start_peer
from scipy import ndimage
from skimage import morphology, segmentation
from timing import format_duration, print_table, time_jobs

import cenn
from cenn.kernels.edges.suppression import suppress_non_maxima
from cenn.typing import BoolArray, EdgeMap, FloatArray

PEER_SCRIPT = Path(__file__).with_name("pyedgeeval_peer.py")
PEER_THRESHOLDS = np.array([0.17, 0.5, 0.83])


def make_scene() -> tuple[dict[str, EdgeMap], list[BoolArray]]:
    """Return edge maps of one synthetic scene by name, and its ground truth."""
    rng = np.random.default_rng(0)

    def make_noise(sigma: float) -> FloatArray:
        values = ndimage.gaussian_filter(rng.normal(size=(321, 481)), sigma)
        return values / values.std()

    shapes = make_noise(14)
    outlines = [segmentation.find_boundaries(shapes + 0.15 * make_noise(10) > 0) for _ in range(5)]
    image = (shapes > 0) * make_noise(30) + 0.2 * make_noise(3)
    soft_map = ndimage.gaussian_gradient_magnitude(image, 2)
    soft_map /= soft_map.max()
    edge_maps = {
        "Thinned": suppress_non_maxima(soft_map),
        "Soft, not thinned": soft_map,
        "Soft with noise": np.clip(soft_map + rng.normal(0, 0.15, soft_map.shape), 0, 1),
        "Uniform noise": rng.random(soft_map.shape),
    }
    return edge_maps, [morphology.thin(outline) for outline in outlines]


def format_row(name: str, seconds: float, peer_seconds: float) -> list[str]:
    speedup = f"{peer_seconds / seconds:.0f}x"
    return [name, format_duration(seconds), format_duration(peer_seconds), speedup]


def measure_scoring() -> Iterator[list[str]]:
    edge_maps, ground_truth = make_scene()
    for name, edge_map in edge_maps.items():
        job = partial(cenn.score_edges, [edge_map], [ground_truth])
        with start_peer(PEER_SCRIPT, "matching", PEER_THRESHOLDS, edge_map, ground_truth) as peer:
            seconds = time_jobs({name: job}, 0.5)[name]
            (peer_seconds,) = peer.time_calls(0)  # One call takes seconds.
        yield format_row(name, seconds, peer_seconds * 99 / PEER_THRESHOLDS.size)

    soft_map = edge_maps["Soft, not thinned"].astype(np.float32)
    with start_peer(PEER_SCRIPT, "suppression", soft_map) as peer:
        durations = time_jobs({"cenn": partial(suppress_non_maxima, soft_map), "peer": peer}, 0.3)
    yield format_row("Non-maximum suppression alone", durations["cenn"], durations["peer"])


def main() -> None:
    with cenn.use_workers(1):
        print_table(["One map, 99 thresholds", "cenn", "pyEdgeEval", "Lead"], measure_scoring())


if __name__ == "__main__":
    main()
