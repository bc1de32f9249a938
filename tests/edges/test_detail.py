"""The `detail` option, from the outlines of objects to every visible edge."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import cenn
from cenn.edges.detail import DetailMaps, DetailModel, compute_detail_maps
from cenn.images import tiles, to_rgb_image
from tests.edges.shapes import SAMPLE_DIRECTORY

detail_pairs = st.lists(st.floats(0, 1), min_size=2, max_size=2).map(sorted)


@cache
def read_portrait():
    return cenn.read_image(SAMPLE_DIRECTORY / "astronaut.jpg")[:320, 100:356]


@cache
def compute_portrait_maps():
    return compute_detail_maps(to_rgb_image(read_portrait()))


def detect_portrait_lines(detail):
    model = DetailModel(detail, lambda _: compute_portrait_maps())
    return cenn.detect_edges(read_portrait(), model, binary=True) > 0


@given(st.integers(0, 9999), detail_pairs)
def test_pixels_above_threshold_are_only_gained(seed, details):
    maps = DetailMaps(*np.random.default_rng(seed).random((2, 30, 30)))
    lower, higher = (DetailModel(detail, lambda _: maps) for detail in details)
    is_selected = lower.strength(None) >= lower.threshold
    assert is_selected.any()
    assert (higher.strength(None)[is_selected] >= higher.threshold - 1e-12).all()


@settings(max_examples=25)
@given(detail_pairs)
def test_lines_are_retained_as_detail_rises(details):
    lower, higher = map(detect_portrait_lines, details)
    # A line may move onto a sharper ridge, or lose a spur to a new junction.
    assert (ndimage.distance_transform_edt(~higher)[lower] <= 2).mean() > 0.96


def test_line_count_rises_with_detail():
    counts = [detect_portrait_lines(detail).sum() for detail in (0, 0.25, 0.5, 0.75, 1)]
    assert counts == sorted(counts)
    assert counts[-1] > 1.5 * counts[0]


def test_zero_detail_equals_default():
    image = read_portrait()[:130, :99]
    assert np.array_equal(cenn.detect_edges(image, detail=0), cenn.detect_edges(image))


def test_cached_maps_give_same_lines_as_option():
    lines = cenn.detect_edges(read_portrait(), detail=0.5, binary=True)
    assert np.array_equal(lines, detect_portrait_lines(0.5))


def test_tiled_and_chunked_strengths_match_untiled(monkeypatch):
    da = pytest.importorskip("dask.array")
    strip = np.tile(read_portrait()[100:117, :251], (1, 4, 1))
    untiled = cenn.detect_edges(strip, detail=0.7, thin=False)
    monkeypatch.setattr(tiles, "TILE_SIZES", (512,))
    tiled = cenn.detect_edges(strip, detail=0.7, thin=False)
    np.testing.assert_allclose(tiled, untiled, atol=1e-3)
    chunked = cenn.detect_edges(da.from_array(strip, 400), detail=0.7, thin=False)
    assert np.array_equal(chunked.compute(), tiled)


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (5, 3)])
def test_tiny_image_keeps_its_shape(shape):
    assert cenn.detect_edges(np.zeros(shape), detail=1).shape == shape


@pytest.mark.parametrize("function", [cenn.detect_edges, cenn.trace_edges])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detail": 1.5}, "detail must be"),
        ({"detail": np.nan}, "detail must be"),
        ({"detail": 0, "model": "fine"}, "Omit one of the two"),
    ],
)
def test_invalid_detail_is_rejected(function, options, message):
    with pytest.raises(cenn.UsageError, match=message):
        function(np.zeros((9, 9)), **options)


def test_command_passes_detail_to_maps_and_curves(cli, tmp_path):
    image, path = read_portrait()[60:160, 70:180], tmp_path / "a.png"
    cenn.write_image(path, image)
    for name in "a.npy", "a.svg":
        assert cli("edges", path, "-o", tmp_path / name, "--detail", 0.8).status == 0
    assert np.array_equal(np.load(tmp_path / "a.npy"), cenn.detect_edges(image, detail=0.8))
    cenn.write_svg(tmp_path / "b.svg", cenn.trace_edges(image, detail=0.8), image.shape)
    assert (tmp_path / "a.svg").read_text() == (tmp_path / "b.svg").read_text()
