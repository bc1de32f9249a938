"""Blurred edges: the scale at which `fine` runs, and the accuracy of curves."""

import numpy as np
import pytest
from scipy import ndimage

import cenn
from cenn.edges.registry import get_model_path
from cenn.edges.scales import ScaleSelectingModel
from cenn.kernels.edges.sharpness import compute_gradient_moments
from tests.edges.shapes import SAMPLE_DIRECTORY, compute_radii, get_component_sizes, make_disc


@pytest.mark.parametrize("model", ["multilayer", "fine"])
@pytest.mark.parametrize("is_bright", [False, True])
@pytest.mark.parametrize("sigma", [0, 1, 2.5, 4])
def test_blurred_disc_is_one_closed_curve_on_true_edge(model, is_bright, sigma):
    disc = np.uint8(np.rint(ndimage.gaussian_filter(make_disc((120, 140), 35) * 1.0, sigma)))
    (curve,) = cenn.trace_edges(~disc if is_bright else disc, model)
    assert np.array_equal(curve[0], curve[-1])
    assert abs(compute_radii(disc.shape, curve) - 35).mean() < 0.15


def test_fine_runs_at_full_size_on_sharp_image():
    image = cenn.read_image(SAMPLE_DIRECTORY / "camera.jpg")[100:260, 150:330]
    expected = cenn.detect_edges(image, get_model_path("fine"))
    assert np.array_equal(cenn.detect_edges(image, "fine"), expected)


def test_fine_separates_close_lines_and_finds_blurred_edge_in_one_image():
    page = np.full((96, 500), 230.0)
    page[:, 400:] = 60
    page = np.uint8(ndimage.gaussian_filter(page, 4))
    page[10:86, 20:120:5] = 20
    lines = cenn.detect_edges(page, "fine", binary=True) > 0
    assert len(get_component_sizes(lines[20:76, :200])) == 20
    assert lines[:, 398:402].sum() == lines[:, 200:].sum() == 96


@pytest.mark.parametrize("options", [{"model": get_model_path("fine")}, {"size": "full"}])
def test_model_file_or_explicit_size_uses_one_scale(options):
    image = ndimage.gaussian_filter(make_disc((64, 64), 20) / 255, 4).astype(np.float32)
    expected = cenn.edges.load_model("fine").strength(np.dstack([image] * 3))
    strength = cenn.detect_edges(image, **{"model": "fine", "thin": False, **options})
    assert np.array_equal(strength, expected)
    assert abs(cenn.detect_edges(image, "fine", thin=False) - expected).max() > 0.3


def test_scale_selection_in_tiles_matches_untiled(monkeypatch, rng):
    noise = rng.random((41, 2101)) > 0.5
    blurs = [ndimage.gaussian_filter(noise * 1.0, sigma) for sigma in (1, 2.5, 5)]
    field = np.choose(np.arange(2101) // 290 % 3, [(blur - 0.5) / blur.std() for blur in blurs])
    image = np.uint8(128 + 100 * np.tanh(field))
    untiled = cenn.detect_edges(image, "fine", thin=False)
    monkeypatch.setattr(ScaleSelectingModel, "tile_size", 640)
    np.testing.assert_allclose(cenn.detect_edges(image, "fine", thin=False), untiled, atol=1e-3)


def test_gradient_moments_match_reference(rng):
    image = rng.random((11, 14, 3), np.float32)
    squared = sum(np.diff(image, axis=axis)[:10, :13] ** 2 for axis in (0, 1)).sum(axis=2)
    expected = np.pad(squared**2, ((0, 2), (0, 3))).reshape(3, 4, 4, 4).mean(axis=(1, 3))
    np.testing.assert_allclose(compute_gradient_moments(image, 4), expected, rtol=1e-5)
