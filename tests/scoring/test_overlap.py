import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from skimage.morphology import thin

from cenn.scoring import best_dice, score_masks


def make_scene(rng):
    field = gaussian_filter(rng.normal(size=(30, 40)), 2)
    return np.clip(0.3 + 2 * field + rng.normal(0, 0.1, field.shape), 0, 1), field > 0.1


def compute_dice(predicted, ground_truth):
    return 2 * np.sum(predicted & ground_truth) / (np.sum(predicted) + np.sum(ground_truth))


@given(st.integers(0, 999), st.integers(1, 140))
def test_overlap_metrics_match_definitions(seed, thresholds):
    rng = np.random.default_rng(seed)
    maps, ground_truths = map(np.array, zip(make_scene(rng), make_scene(rng), strict=True))
    fields_of_view = rng.random(maps.shape) < 0.95
    score = score_masks(
        maps, ground_truths, within=fields_of_view, thresholds=thresholds, invert=False
    )
    threshold_and_dice = best_dice(
        maps, ground_truths, within=fields_of_view, thresholds=thresholds
    )
    assert threshold_and_dice == (score.threshold, score.dice)

    maps, ground_truths = maps * fields_of_view, ground_truths & fields_of_view
    predicted = maps >= score.threshold
    cutoffs = np.arange(1, thresholds + 1) / (thresholds + 1)
    assert score.dice == pytest.approx(
        max(compute_dice(maps >= cutoff, ground_truths) for cutoff in cutoffs)
    )
    assert score.dice == pytest.approx(compute_dice(predicted, ground_truths))
    assert score.images[1].dice == pytest.approx(compute_dice(predicted[1], ground_truths[1]))
    assert score.iou == pytest.approx(
        np.sum(predicted & ground_truths) / np.sum(predicted | ground_truths)
    )
    precision = ground_truths[np.array([thin(mask) for mask in predicted])].mean()
    recall = predicted[np.array([thin(mask) for mask in ground_truths])].mean()
    assert score.centre_line_dice == pytest.approx(2 * precision * recall / (precision + recall))


def test_best_dice_selects_median_of_tied_thresholds():
    ground_truth = np.eye(20, dtype=bool)
    assert best_dice([np.where(ground_truth, 0.805, 0.195)], [ground_truth]) == (0.5, 1)
