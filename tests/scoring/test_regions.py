"""`score_regions`, against the definitions of its measures."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import variation_of_information

import cenn


def compute_ious(labels, ground_truth):
    """Return the IoU of each pair of a label and a true label."""
    return {
        (a, b): np.sum((labels == a) & (ground_truth == b))
        / np.sum((labels == a) | (ground_truth == b))
        for a in set(labels.flat)
        for b in set(ground_truth.flat)
    }


def compute_rand_index(labels, ground_truth):
    first, second = (
        np.equal.outer(plane.ravel(), plane.ravel()) for plane in (labels, ground_truth)
    )
    return (first == second)[np.triu_indices(labels.size, 1)].mean()


@given(st.integers(0, 1000))
def test_scores_match_their_definitions(seed):
    rng = np.random.default_rng(seed)
    images = [rng.choice([0, 1, 7, 10**9], rng.integers(5, 9, 2)) for _ in range(3)]
    truths = [
        [np.where(rng.random(image.shape) < 0.3, 7, image) for _ in range(annotator_count)]
        for annotator_count, image in enumerate(images, 1)
    ]
    covered = area = match_count = object_count = 0
    rand_indices, vis = [], []
    for labels, annotations in zip(images, truths, strict=True):
        for truth in annotations:
            ious = compute_ious(labels, truth)
            covered += sum(max(ious[a, b] for a in set(labels.flat)) for b in truth.flat)
            area += truth.size
            match_count += sum(iou > 0.5 for pair, iou in ious.items() if 0 not in pair)
            object_count += len(set(labels.flat) - {0}) + len(set(truth.flat) - {0})
        rand_indices.append(np.mean([compute_rand_index(labels, truth) for truth in annotations]))
        # scikit-image's table has a row for each integer up to the highest label.
        vis.append(
            np.mean([sum(variation_of_information(labels % 11, t % 11)) for t in annotations])
        )
    score = cenn.score_regions(images, truths)
    assert (score.covering, score.pri, score.vi, score.object_f) == pytest.approx(
        (covered / area, np.mean(rand_indices), np.mean(vis), 2 * match_count / object_count)
    )
    assert [image.vi for image in score.images] == pytest.approx(vis)


def test_colours_are_labels_and_within_leaves_pixels_out():
    labels = np.arange(48).reshape(6, 8) // 24 + 1
    colours = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0]], np.uint8)[labels]
    within = np.ones(labels.shape, bool)
    labels[:, 0], within[:, 0] = 3, False
    assert cenn.score_regions([labels], [colours]).covering == pytest.approx(7 / 8)
    score = cenn.score_regions([labels], [colours], within=[within])
    assert (score.covering, score.pri, score.vi, score.object_f) == (1, 1, 0, 1)


@pytest.mark.parametrize(
    ("images", "truths", "message"),
    [
        ([], [], "at least one image"),
        ("labels", [], "must be an iterable"),
        ([np.ones((5, 5))] * 2, [np.ones((5, 5))], "ground_truths must have one item per image"),
        ([np.ones((5, 5))], [np.ones((5, 6))], "Image 0: .* sizes must match"),
        ([np.full((5, 5), 0.5)], [np.ones((5, 5))], "must be integers, but got 0.5"),
    ],
)
def test_invalid_inputs_are_refused(images, truths, message):
    with pytest.raises(cenn.CennError, match=message):
        cenn.score_regions(images, truths)
