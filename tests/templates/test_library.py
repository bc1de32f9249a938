import numpy as np
import pytest
from scipy import ndimage

from cenn import CennError, load_template, simulate, template_names
from cenn.templates import load_families
from tests.templates import oracles

SHAPES = [(1, 1), (1, 9), (7, 1), (23, 31), (24, 17)]
HALFTONES = ["halftone_3", "halftone_5", "halftone_5_sharp"]
MAJORITY_FILTERS = ["smooth_binary", "small_object_remove"]


def to_cells(black):
    return np.where(black, 1, -1).astype(np.float32)


def run_template(name, *images):
    result = simulate(load_template(name), *images)
    assert result.problem is None
    return result.output


def test_every_template_has_test_description_and_source():
    checked = [*oracles.BINARY, *oracles.WITH_STATE, *oracles.GREY, *HALFTONES, *MAJORITY_FILTERS]
    # These two families are tested in test_layered_templates.py and test_trajectories.py.
    checked += [*load_families()["waves"], *load_families()["oscillators"]]
    assert sorted(template_names()) == sorted([*checked, "diffusion_edge_preserving", "motion"])
    assert all(
        template.description and template.source
        for template in map(load_template, template_names())
    )


@pytest.mark.parametrize("name", oracles.BINARY)
def test_binary_template_matches_oracle(rng, name):
    for shape in SHAPES:
        for density in 0, 0.1, 0.4, 0.6, 0.85:
            image = rng.random(shape) < density
            np.testing.assert_array_equal(
                run_template(name, to_cells(image)), to_cells(oracles.BINARY[name](image))
            )


@pytest.mark.parametrize("name", oracles.WITH_STATE)
def test_template_with_initial_state_matches_oracle(rng, name):
    for shape in SHAPES:
        for density in 0.2, 0.45, 0.8:
            image, other, markers = (
                rng.random(shape) < fraction for fraction in (density, 0.6, 0.03)
            )
            state, expected = oracles.WITH_STATE[name](image, other, markers)
            np.testing.assert_array_equal(
                run_template(name, to_cells(image), to_cells(state)), to_cells(expected)
            )
    with pytest.raises(CennError, match=f"{name} needs a second image"):
        run_template(name, to_cells(image))


@pytest.mark.parametrize("name", oracles.GREY)
def test_grey_template_matches_oracle(rng, name):
    for shape in (1, 1), (1, 9), (11, 13):
        u = (rng.integers(0, 256, shape) / 127.5 - 1).astype(np.float32)
        u[np.isclose(u, 0.4)] = 0
        expected = oracles.GREY[name](u.astype(float), load_template(name))
        half_grey_level = 1 / 255
        tolerance = half_grey_level if name == "median" else 1e-4
        np.testing.assert_allclose(run_template(name, u), expected, atol=tolerance)


@pytest.mark.parametrize("name", HALFTONES)
def test_halftone_is_binary_and_preserves_grey_level(rng, name):
    u = ndimage.gaussian_filter(rng.normal(size=(48, 48)), 6)
    u = (0.7 * u / np.abs(u).max()).astype(np.float32)
    dots = run_template(name, u)
    assert (np.abs(dots) == 1).all()
    assert np.sqrt(np.mean(ndimage.gaussian_filter(dots - u, 2) ** 2)) < 0.1


@pytest.mark.parametrize("name", MAJORITY_FILTERS)
def test_majority_filter_removes_only_isolated_pixels(name):
    expected = np.indices((12, 12))[1] < 6
    noisy = expected.copy()
    noisy[4, 2], noisy[8, 9] = False, True
    np.testing.assert_array_equal(run_template(name, to_cells(noisy)), to_cells(expected))


def test_edge_preserving_diffusion_removes_noise_but_not_the_edge(rng):
    step = 0.5 * to_cells(np.indices((32, 32))[1] < 16)
    error = run_template("diffusion_edge_preserving", step + rng.normal(0, 0.05, step.shape)) - step
    assert error.std() < 0.015
    assert np.abs(error[:, 15:17]).max() < 0.06


def test_name_lookup_ignores_case_and_suggests_close_matches():
    assert load_template("Hole-Fill") is load_template("hole_fill")
    with pytest.raises(CennError, match="Did you mean hole_fill"):
        load_template("hole_filler")
