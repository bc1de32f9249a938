import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from skimage.morphology import thin
from skimage.segmentation import find_boundaries

from cenn import CennError, score_edges


def make_scene(seed, size=60):
    """Return a noisy soft map, and three annotations that approximately match it."""
    rng = np.random.default_rng(seed)

    def make_field():
        return gaussian_filter(rng.normal(size=(size, size)), 5)

    shapes = make_field()
    annotations = [thin(find_boundaries(shapes + 0.3 * make_field() > 0)) for _ in range(3)]
    soft = gaussian_filter(find_boundaries(shapes > 0) * 1.0, 1)
    return np.clip(soft * rng.random(soft.shape) + 0.25 * rng.random(soft.shape), 0, 1), annotations


def compute_reference_rates(edges, annotations, radius):
    """Return recall and precision from the maximum matchings of minimum total distance."""
    points, matched, match_count = np.argwhere(thin(edges)), set(), 0
    for ground_truth in annotations:
        distance = cdist(points, np.argwhere(ground_truth))
        rows, columns = linear_sum_assignment(np.where(distance <= radius, distance, 1e4))
        matched_rows = rows[distance[rows, columns] <= radius]
        matched, match_count = matched | set(matched_rows), match_count + matched_rows.size
    return match_count / np.sum(annotations), len(matched) / max(len(points), 1)


def make_line(row, strength=1.0, columns=slice(50, 150)):
    image = np.zeros((200, 200))  # the tolerance is 2.1 pixels
    image[row, columns] = strength
    return image


@pytest.mark.parametrize(("tolerance", "max_precision_error"), [(0.04, 0.03), (0.1, 0.06)])
def test_curve_matches_exact_assignment(tolerance, max_precision_error):
    soft, annotations = make_scene(0)
    score = score_edges([soft], [annotations], tolerance=tolerance)
    for k in range(4, 99, 10):
        radius = tolerance * np.hypot(60, 60)
        recall, precision = compute_reference_rates(soft >= (k + 1) / 100, annotations, radius)
        assert score.recall[k] == pytest.approx(recall)
        assert score.precision[k] == pytest.approx(
            precision, abs=max_precision_error
        )  # Ties change the union.


def test_scores_match_analytic_example():
    # Half of the ground truth is detected at every threshold, and the rest only together with a
    # false line.
    first = (
        make_line(20, 0.9, slice(50, 100))
        + make_line(20, 0.3, slice(100, 150))
        + make_line(90, 0.3)
    )
    second = make_line(22, 0.6) + make_line(90, 0.3)
    score = score_edges([first, second], [[make_line(20)], [make_line(20)]], thresholds=3)
    assert score.recall.tolist() == [1, 0.75, 0.25]
    assert score.precision.tolist() == [0.5, 1, 1]
    assert (score.ods, score.best.threshold) == pytest.approx((6 / 7, 0.5))
    assert score.ois == pytest.approx(0.8)  # recall 200/200, precision 200/300
    assert score.ap == pytest.approx(0.51 + np.linspace(1, 0.5, 26)[1:].sum() / 100)
    # Halfway between recall 1, precision 0.5 and the reverse.
    assert score.images[0] == pytest.approx((0.375, 0.75, 0.75, 0.75), abs=0.003)


def test_matching_is_one_to_one_and_within_tolerance():
    assert score_edges([make_line(22)], [make_line(20)]).ods == 1
    assert score_edges([make_line(23)], [make_line(20)]).ods == 0
    double = make_line(19) + make_line(21)
    assert score_edges([double], [make_line(20)]).best.precision == 0.5
    assert score_edges([double], [[make_line(19), make_line(21)]]).ods == 1


@given(st.integers(0, 99), st.integers(1, 140))
def test_score_is_independent_of_map_encoding(seed, thresholds):
    soft, annotations = make_scene(seed, 32)
    pixels = (soft * 15).astype(np.uint8) * np.uint8(17)  # Many values equal a threshold.
    encodings = [
        pixels,
        pixels.astype(np.uint16) * 257,
        pixels / 255,
        pixels * np.float32(1 / 255),
        np.dstack([pixels] * 3),
        pixels[None, None],
    ]
    scores = [
        score_edges([encoded_map], [annotations], thresholds=thresholds)
        for encoded_map in encodings
    ]
    assert len({(score.ods, score.ois, score.ap) for score in scores}) == 1


@given(st.integers(0, 999), st.floats(0.5, 4), st.floats(0.6, 0.99))
def test_ground_truth_scores_one_against_itself(seed, smoothness, background_fraction):
    field = gaussian_filter(np.random.default_rng(seed).normal(size=(40, 50)), smoothness)
    ground_truth = field > np.quantile(field, background_fraction)
    score = score_edges([ground_truth], [ground_truth], tolerance=0)
    assert (score.ods, score.ois) == (1, 1)
    assert (score.drawn_pixels, score.true_pixels) == (ground_truth.sum(), thin(ground_truth).sum())


def test_wide_ground_truth_is_thinned_unless_disabled():
    wide = make_line(slice(18, 23))
    assert (
        score_edges([make_line(20)], [[wide] * 9]).ods == 1
    )  # Thinning shortens the ground truth.
    assert score_edges([make_line(19) + make_line(21)], [wide]).best.precision == pytest.approx(
        0.5, abs=0.01
    )
    assert score_edges([make_line(20)], [wide], thin_truth=False).best.recall == pytest.approx(0.2)


def test_pixels_outside_field_of_view_are_ignored():
    field_of_view = np.ones((200, 200))
    field_of_view[150:] = 0
    assert (
        score_edges(
            [make_line(20) + make_line(160)],
            [make_line(20) + make_line(190)],
            within=[field_of_view],
        ).ods
        == 1
    )


def test_threshold_ties_resolve_as_in_matlab():
    third, fifth = (make_line(20, intensity).astype(np.uint8) for intensity in (85, 51))
    assert score_edges([third], [make_line(20)], thresholds=5).recall.sum() == 1
    assert score_edges([fifth], [make_line(20)], thresholds=99).recall.sum() == 20


def test_score_is_independent_of_worker_count():
    maps, ground_truths = zip(*map(make_scene, range(6)), strict=True)
    serial, parallel = (
        score_edges(iter(maps), iter(ground_truths), tolerance=0.03, workers=n) for n in (1, 4)
    )
    assert (serial.ods, serial.ois, serial.ap, serial.images) == (
        parallel.ods,
        parallel.ois,
        parallel.ap,
        parallel.images,
    )


def test_nms_locates_peak_of_asymmetric_ridge():
    offset = np.arange(200) - 100
    profile = np.exp(-((offset / np.where(offset < 0, 1, 12)) ** 2))
    ridge, ground_truth = profile[:, None] * np.ones(200), make_line(100, columns=slice(None))
    assert score_edges([ridge], [ground_truth], thresholds=1).ods == 0
    assert score_edges([ridge], [ground_truth], thresholds=1, nms=True).ods > 0.95


@pytest.mark.parametrize(
    ("edges", "ground_truth"),
    [
        (make_line(9, 0), make_line(9)),
        (make_line(9), make_line(9, 0)),
        (make_line(9, 0), make_line(9, 0)),
        ([[1.0]], [[0]]),
    ],
)
def test_empty_map_or_ground_truth_scores_zero(edges, ground_truth):
    score = score_edges([edges], [ground_truth])
    assert (score.ods, score.ois, score.ap) == (0, 0, 0)


def test_excessive_candidate_pair_count_raises():
    stripes = np.zeros((1000, 1000), bool)
    stripes[::3] = True
    with pytest.raises(CennError, match="Lower the tolerance"):
        score_edges([stripes], [stripes], tolerance=0.1)


def test_bright_map_with_brighter_edges_is_accepted(rng):
    assert score_edges([np.maximum(make_line(9), 0.7)], [make_line(9)]).ods == 1
    assert score_edges([rng.random((200, 200))], [make_line(9)]).ods < 0.5
    assert score_edges([1 - make_line(9)], [make_line(9)], invert=True).ods == 1
    assert score_edges([1 - make_line(9)], [make_line(9)], invert=False).ods < 0.5


@pytest.mark.parametrize(
    ("maps", "ground_truths", "message"),
    [
        ([1 - make_line(9)], [make_line(9)], "dark on light"),
        ([1 - make_line(10, 0.5)], [make_line(9)], "dark on light"),
        ([0.8 - make_line(9, 0.5)], [make_line(9)], "dark on light"),
        ([make_line(9)], [1 - make_line(9)], "ground truth may be dark on light"),
        ([make_line(9)[:100]], [make_line(9)], "200×100, but its ground truth is 200×200"),
        ([make_line(9, 255)], [make_line(9)], "from 0 to 255"),
        ([make_line(9, 255).astype(np.uint16)], [make_line(9)], "8-bit values"),
        ([make_line(9, np.nan)], [make_line(9)], "NaN"),
        ([np.dstack([make_line(9), make_line(8), make_line(7)])], [make_line(9)], "colour"),
        ([make_line(9)] * 2, [make_line(9)], "truths must have one item per image, but has only 1"),
        ([make_line(9)], [[]], "no annotators"),
        ([], [], "maps must contain at least one edge map"),
    ],
)
def test_invalid_input_raises_with_cause(maps, ground_truths, message):
    with pytest.raises(CennError, match=message):
        score_edges(maps, ground_truths)
