import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import cenn
from cenn.errors import CennError
from cenn.learning.parameterization import Parameterization
from tests.convergence.tasks import (
    LOCAL,
    WAVES,
    count_black_neighbours,
    count_wrong_cells,
    mask_to_cells,
)


@given(st.lists(st.integers(-2, 2), min_size=9, max_size=9), st.integers(-3, 3))
def test_any_threshold_function_is_learned(weights, bias):
    inputs = list(mask_to_cells(np.random.default_rng(0).random((2, 16, 16)) < 0.5))
    control = np.reshape(weights, (3, 3))
    drives = [ndimage.correlate(u, control, mode="constant", cval=-1) for u in inputs]
    fit = cenn.learn_template(inputs, [mask_to_cells(drive + bias + 0.5 > 0) for drive in drives])
    assert fit.converged
    assert not np.delete(fit.template.A, 4).any()


@pytest.mark.parametrize(("symmetry", "count"), [("isotropic", 7), ("point", 11), ("none", 19)])
def test_symmetry_determines_weight_count(symmetry, count):
    assert len(Parameterization(symmetry=symmetry).tie_counts) == count


def test_point_symmetry_gives_symmetric_template(rng):
    template = cenn.learn_template(*WAVES["shadow"].sample_pairs(rng, 2), symmetry="point").template
    np.testing.assert_array_equal(template.A, np.flip(template.A))
    np.testing.assert_array_equal(template.B, np.flip(template.B))


def test_radius_two_learns_distant_neighbour(rng):
    masks = rng.random((4, 20, 20)) < 0.5
    inputs, targets = (
        list(mask_to_cells(masks)),
        list(mask_to_cells(masks & np.roll(masks, (2, -1), (1, 2)))),
    )
    fit = cenn.learn_template(inputs[:2], targets[:2], radius=2)
    assert (fit.template.B.shape, fit.template.boundary) == ((5, 5), "periodic")
    assert count_wrong_cells(fit.template, inputs[2:], targets[2:]) == 0


def test_colour_preserved_by_all_targets_is_always_preserved(rng):
    masks = rng.random((2, 16, 16)) < 0.3
    isolated = [mask & (count_black_neighbours(mask) < 3) for mask in masks]
    template = cenn.learn_template(mask_to_cells(masks), mask_to_cells(np.array(isolated))).template
    strongest = np.abs(np.delete(template.B, 4)).sum() - template.B[1, 1] + template.z
    assert strongest <= -1


def test_one_dimensional_task_is_learned(rng):
    masks = rng.random((20, 30)) < 0.05
    inputs, targets = (
        list(mask_to_cells(masks)),
        list(mask_to_cells(np.maximum.accumulate(masks, axis=1))),
    )
    fit = cenn.learn_template(inputs[:12], targets[:12])
    assert count_wrong_cells(fit.template, inputs[12:], targets[12:]) == 0


def test_grey_threshold_with_narrow_margin_is_learned(rng):
    u = rng.uniform(-1, 1, (80, 80))
    fit = cenn.learn_template(u, mask_to_cells(u > 0.3))
    assert fit.converged
    assert -fit.template.z / fit.template.B[1, 1] == pytest.approx(0.3, abs=0.01)


def test_grey_targets_recover_their_filter(rng):
    u, control = rng.uniform(-1, 1, (20, 20)), rng.uniform(-0.1, 0.1, (3, 3))
    fit = cenn.learn_template(u, ndimage.correlate(u, control, mode="nearest"))
    assert (fit.converged, fit.template.boundary) == (True, "zero_flux")
    np.testing.assert_allclose(fit.template.B, control, atol=1e-5)


def test_hole_filling_is_learned_despite_label_noise(rng):
    inputs, targets = WAVES["hole filling"].sample_pairs(rng)
    mislabelled = [np.where(rng.random(d.shape) < 0.005, -d, d) for d in targets]
    fit = cenn.learn_template(inputs, mislabelled, epochs=50)
    assert not fit.converged
    assert count_wrong_cells(fit.template, inputs, targets) == 0


def test_seed_determines_template(rng):
    data = LOCAL["corner"].sample_pairs(rng, 2)
    first, again, other = (
        cenn.learn_template(*data, seed=seed, rule="plain", epochs=3) for seed in (1, 1, 2)
    )
    assert first.template == again.template != other.template
    assert cenn.learn_template(*data).template == cenn.learn_template(*data).template


VALID, COLOUR = np.ones((4, 4)), np.ones((8, 8, 3))


@pytest.mark.parametrize(
    ("inputs", "targets", "options", "message"),
    [
        ([], [], {}, "one or more inputs"),
        ([VALID, VALID], [VALID], {}, "2 inputs and 1 targets"),
        ([VALID, VALID], [VALID, VALID[:3]], {}, "Input 1 is 4×4, but its target is 4×3"),
        ([VALID], [VALID > 0], {}, "to_cells"),
        ([255 * VALID], [VALID], {}, "to_cells"),
        ([VALID], [np.eye(4)], {}, "only 0 and 1"),
        ([VALID], [np.nan * VALID], {}, "NaN"),
        (COLOUR, COLOUR[..., 0], {}, "colour image"),
        ([COLOUR], [COLOUR], {}, "colour image"),
        ([np.ma.masked_equal(VALID, 1)], [VALID], {}, "masked"),
        ([VALID], [VALID], {"rule": "lms", "tolerance": 0}, "tolerance must be"),
        ("directory", [VALID], {}, "list of arrays"),
        ([VALID], [VALID], {"order": 3}, "order must be"),
        ([VALID], [VALID], {"order": 2, "radius": 9}, "limit"),
        ([VALID], [VALID], {"rate": 0.1}, "require rule='plain' or rule='lms'"),
        ([VALID], [VALID], {"rule": "lms", "rate": -1}, "rate must be"),
        ([VALID], [VALID], {"initial": "required"}, "states must be given"),
        ([VALID], [VALID], {"validation": 0.5}, "requires two or more"),
        ([VALID], [VALID], {"validation": 1}, "validation must be a fraction"),
        ([VALID], [VALID], {"validation": ([VALID], [])}, "In validation: .*1 inputs and 0"),
        ([VALID], [VALID], {"validation": (VALID[0], VALID[0])}, "must have 2 axes"),
        ([VALID], [VALID], {"duration": 0}, "duration must be"),
        ([VALID], [VALID], {"weight_bits": 1}, "weight_bits must be"),
        ([VALID], [VALID], {"time_limit": -1}, "time_limit must be"),
        ([VALID], [VALID], {"constrain_centre": False}, "require rule='plain' or rule='lms'"),
        ([VALID], [VALID], {"rule": "plain", "start": "edge"}, "Template or 'evolution'"),
        ([np.ones((129, 129))], [np.ones((129, 129))], {"rule": "evolution"}, "at most 16,384"),
        ([VALID], [VALID], {"boundary": "mirror"}, "boundary must be"),
    ],
)
def test_invalid_arguments_raise(inputs, targets, options, message):
    with pytest.raises(CennError, match=message):
        cenn.learn_template(inputs, targets, **options)
