# /// script
# requires-python = "==3.12.*"
# dependencies = ["opencv-python-headless", "pyEdgeEval>=0.2.8", "scipy"]
# ///
"""pyEdgeEval's matching and non-maximum suppression. scoring.py runs it in a child process.

pyEdgeEval imports OpenCV and SciPy without declaring them as dependencies.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from peer_process import ArrayJob, serve_job
from pyEdgeEval.common.binary_label import evaluate_boundaries_threshold_multiple_gts
from pyEdgeEval.preprocess import fast_nms

type FloatArray = NDArray[np.float32 | np.float64]


def make_matching_job(
    thresholds: FloatArray, edge_map: FloatArray, ground_truth: NDArray[np.bool]
) -> ArrayJob:
    return partial(
        evaluate_boundaries_threshold_multiple_gts, thresholds, edge_map, list(ground_truth)
    )


def make_suppression_job(edge_map: FloatArray) -> ArrayJob:
    return partial(fast_nms, edge_map)


if __name__ == "__main__":
    serve_job(matching=make_matching_job, suppression=make_suppression_job)
