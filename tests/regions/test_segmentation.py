"""`segment_image` and the cuts of a hierarchy."""

from itertools import pairwise
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import draw, measure

import cenn
from cenn.regions import build_hierarchy
from cenn.regions.calibration import find_region_threshold

COLOURS = np.array([[120, 130, 140], [200, 60, 50], [40, 60, 160], [240, 240, 240]], np.uint8)


def make_model(**attributes):
    """Return an edge model whose strength is the image's red channel."""
    return SimpleNamespace(
        reach=0, alignment=1, threshold=0.3, strength=lambda rgb: rgb[..., 0].copy(), **attributes
    )


def draw_shapes(scale=1):
    labels = np.zeros((120 * scale, 160 * scale), int)
    labels[draw.disk((40 * scale, 40 * scale), 25 * scale)] = 1
    labels[75 * scale : 105 * scale, 70 * scale : 140 * scale] = 2
    labels[draw.polygon(scale * np.array([10, 60, 25]), scale * np.array([85, 105, 150]))] = 3
    return labels


@st.composite
def draw_hierarchy(draw_value):
    """Draw noise with or without plateaus, missing pixels and a smaller working size."""
    shape = draw_value(st.tuples(st.integers(1, 40), st.integers(1, 40)))
    rng = np.random.default_rng(draw_value(st.integers(0, 1000)))
    step = draw_value(st.sampled_from([1, 85]))
    image = (rng.integers(256, size=(*shape, 3)) // step * step).astype(np.uint8)
    missing = rng.random(shape) < draw_value(st.sampled_from([0, 0, 0.3]))
    model = make_model(mask_threshold=draw_value(st.sampled_from([None, None, 0.5])))
    size = draw_value(st.sampled_from([None, 9]))
    return build_hierarchy(image, model, size=size, missing=missing), missing


def is_refinement(fine, coarse):
    return len(set(zip(fine.flat, coarse.flat, strict=True))) == len(set(fine.flat))


@given(draw_hierarchy(), st.floats(0, 1), st.integers(1, 30))
def test_every_valid_pixel_is_in_one_connected_region(case, threshold, min_area):
    hierarchy, missing = case
    labels = hierarchy.cut_regions(threshold=threshold, min_area=min_area)
    np.testing.assert_array_equal(labels == 0, missing)
    areas = np.bincount(labels.ravel())[1:]
    assert areas.all() and measure.label(labels, connectivity=1).max() == labels.max()
    parts = measure.label(~missing, connectivity=1)
    for label in np.flatnonzero(areas < min_area) + 1:  # Only an isolated region may be small.
        np.testing.assert_array_equal(labels == label, parts == parts[labels == label][0])


@given(draw_hierarchy(), st.integers(1, 10))
def test_coarser_cuts_only_merge_regions(case, min_area):
    hierarchy, _ = case
    for name, values in ("threshold", np.linspace(0, 1, 21)), ("region_count", [99, 9, 3, 2, 1]):
        cuts = [hierarchy.cut_regions(min_area=min_area, **{name: value}) for value in values]
        assert all(is_refinement(fine, coarse) for fine, coarse in pairwise(cuts))
    cuts = [hierarchy.cut_regions(threshold=0.1, min_area=area) for area in (1, 5, 20, 200)]
    assert all(is_refinement(fine, coarse) for fine, coarse in pairwise(cuts))


@given(draw_hierarchy(), st.integers(1, 30), st.integers(1, 10))
def test_region_count_is_exact_between_the_finest_and_coarsest_cuts(case, count, min_area):
    hierarchy, missing = case
    part_count = measure.label(~missing, connectivity=1).max()
    finest_count = hierarchy.cut_regions(region_count=10**6, min_area=min_area).max()
    labels = hierarchy.cut_regions(region_count=count, min_area=min_area)
    assert labels.max() == np.clip(count, part_count, finest_count)
    assert hierarchy.cut_regions(threshold=1).max() == part_count


@pytest.mark.parametrize("size", [None, 60])
def test_workers_and_dask_change_nothing(rng, size):
    image = ndimage.zoom(rng.integers(256, size=(15, 20, 3), dtype=np.uint8), (9, 9, 1), order=1)
    expected = cenn.segment_image(image, region_count=40, size=size, workers=1)
    assert expected.dtype == np.int32 and expected.max() == 40
    for source in image, da.from_array(image, 50):
        labels = cenn.segment_image(source, region_count=40, size=size, workers=3)
        np.testing.assert_array_equal(labels, expected)


@pytest.mark.parametrize("model", cenn.edges.model_names())
def test_flat_image_is_one_region(model):
    for shape in (1, 1), (1, 7), (50, 60, 3):
        for value in 0, 128, 255:
            assert (cenn.segment_image(np.full(shape, value, np.uint8), model) == 1).all()


@pytest.mark.parametrize("model", ["multilayer", "fine"])
@pytest.mark.parametrize("convert", [np.asarray, lambda x: x / 255, lambda x: x * np.uint16(257)])
def test_default_cut_finds_each_shape(model, convert):
    expected = draw_shapes()
    labels = cenn.segment_image(convert(COLOURS[expected]), model)
    assert labels.max() == 4 and cenn.score_regions([labels], [expected]).covering > 0.95


def test_downsampled_image_has_boundaries_on_its_own_edges(rng):
    expected = draw_shapes(scale=6)
    image = COLOURS[expected] + rng.integers(10, size=(*expected.shape, 3), dtype=np.uint8)
    labels = cenn.segment_image(image, size=160)
    overlaps = np.zeros((labels.max() + 1, 4), int)
    np.add.at(overlaps, (labels, expected), 1)
    wrong_count = labels.size - overlaps.max(axis=1).sum()
    assert labels.max() == 4 and wrong_count < 0.05 * np.count_nonzero(np.diff(expected))


@pytest.mark.parametrize("labelled_rows", [slice(None), [10, 45]], ids=["masks", "strokes"])
def test_stored_threshold_is_the_default_and_calibration_recovers_the_cells(labelled_rows):
    walls = np.zeros((60, 90), bool)
    walls[28:33] = walls[:, 28:33] = walls[:, 58:63] = True
    strength = np.where(walls, 0.5, 0.0)
    strength[:, 12:17] = np.maximum(strength[:, 12:17], 0.15)  # This weaker line is no wall.
    valid_mask = np.zeros_like(walls)
    valid_mask[labelled_rows] = True
    examples = [(strength, [walls & valid_mask], valid_mask)]
    threshold = find_region_threshold(make_model(mask_threshold=0.5), examples)
    for stored, expected_count in (threshold, 6), (0.01, 8), (0.9, 1):
        model = make_model(mask_threshold=0.5, region_threshold=stored)
        assert cenn.segment_image(strength, model).max() == expected_count
    blank_examples = [(strength, [np.zeros_like(walls)], valid_mask)]
    assert find_region_threshold(make_model(), blank_examples) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1.5}, "threshold must be"),
        ({"threshold": float("nan")}, "threshold must be"),
        ({"region_count": 0}, "region_count must be"),
        ({"region_count": 2.5}, "region_count must be"),
        ({"min_area": -1}, "min_area must be"),
        ({"threshold": 0.5, "region_count": 3}, "both"),
        ({"size": "large"}, "size must be"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(cenn.UsageError, match=message):
        cenn.segment_image(np.zeros((8, 8)), **options)


def test_oversized_image_is_refused_before_it_is_computed():
    with pytest.raises(cenn.CennError, match="at most 250 megapixels"):
        cenn.segment_image(da.zeros((10**5, 10**5), np.uint8, chunks=10**4))
