"""A `Fit` reports what happened, as independent simulations of its templates show."""

import numpy as np
import pytest
from scipy import ndimage

import cenn
from cenn.learning import plot_fits
from tests.convergence.tasks import LOCAL, WAVES, count_wrong_cells, mask_to_cells


def compute_rmse(template, inputs, targets):
    outputs = [cenn.simulate(template, u).output for u in inputs]
    return np.sqrt(np.mean(np.square(np.subtract(outputs, targets))))


def test_held_out_errors_are_reported_for_a_converged_fit(rng):
    inputs, targets = WAVES["hole filling"].sample_pairs(rng)
    ring = np.pad(np.pad([[False]], 1, constant_values=True), 3)
    pair = mask_to_cells(ring), mask_to_cells(ndimage.binary_fill_holes(ring))
    fit = cenn.learn_template(*pair, validation=(inputs, targets))
    assert fit.converged
    assert fit.validation.errors == count_wrong_cells(fit.template, inputs, targets) > 0
    assert f"held-out pairs it gets {fit.validation.errors} of" in fit.reason


def test_validation_fraction_is_not_learned_from(rng):
    masks = rng.random((4, 10, 10)) < 0.5
    fit = cenn.learn_template(mask_to_cells(masks), mask_to_cells(~masks), validation=0.25)
    assert (fit.cells, fit.validation.cells, fit.validation.errors) == (300, 100, 0)


def test_grey_fit_is_reported_by_rmse(rng):
    clean = ndimage.gaussian_filter(rng.uniform(-2, 2, (3, 16, 16)), (0, 2, 2))
    noisy = clean + rng.normal(0, 0.1, clean.shape)
    fit = cenn.learn_template(
        noisy[:2], clean[:2], feedback=False, validation=(noisy[2:], clean[2:])
    )
    assert fit.rmse == pytest.approx(compute_rmse(fit.template, noisy[:2], clean[:2]), rel=1e-4)
    held_out_rmse = compute_rmse(fit.template, noisy[2:], clean[2:])
    assert fit.validation.rmse == pytest.approx(held_out_rmse, rel=1e-4)
    assert f"RMSE of {fit.rmse:.3g}" in fit.reason and "cells wrong" not in fit.reason
    assert fit.margin is None


def test_margin_without_feedback_is_the_smallest_response(rng):
    inputs, targets = LOCAL["corner"].sample_pairs(rng, 3)
    fit = cenn.learn_template(inputs, targets, boundary=-1)
    responses = [
        d * (ndimage.correlate(u, fit.template.B, mode="constant", cval=-1) + fit.template.z)
        for u, d in zip(inputs, targets, strict=True)
    ]
    assert fit.margin == pytest.approx(min(map(np.min, responses)), rel=0.01)


def test_solver_history_has_the_steps_within_an_epoch(rng):
    fit = cenn.learn_template(*WAVES["hole filling"].sample_pairs(rng))
    steps = fit.solver_history
    assert len(steps.epochs) > len(fit.error_counts)
    assert steps.error_counts[0] > steps.error_counts[1] > steps.error_counts[2] > 0
    for index, epoch in enumerate(fit.history[:-1]):
        total = sum(update for update, _ in epoch.solver_steps)
        np.testing.assert_allclose(epoch.weights + total, fit.history[index + 1].weights, atol=1e-9)
    np.testing.assert_array_equal(fit.weights["A"][fit.best_epoch], fit.template.A)


def test_fields_of_start_that_are_not_learned_are_kept(rng):
    u = rng.uniform(-1, 1, (12, 12))
    start = cenn.Template(0, 0.1, 0, duration=1, tau=2)
    target = 0.8 * (1 - np.exp(-1 / 2)) * u
    fit = cenn.learn_template(u, target, rule="lms", start=start, rate=2, feedback=False)
    assert fit.converged
    assert (fit.template.duration, fit.template.tau) == (1, 2)
    np.testing.assert_allclose(cenn.simulate(fit.template, u).output, target, atol=0.02)


@pytest.mark.parametrize("overlay", [False, True])
def test_plot_shows_each_fit(overlay, rng):
    from matplotlib import pyplot

    data = LOCAL["erosion"].sample_pairs(rng, 2)
    fits = {rule: cenn.learn_template(*data, rule=rule, epochs=5) for rule in ("plain", "lms")}
    update_axes, error_axes = plot_fits(fits, overlay=overlay)
    pyplot.close(update_axes[0].figure)
    assert len(update_axes) == (1 if overlay else 2)
    np.testing.assert_array_equal(update_axes[0].lines[0].get_ydata(), fits["plain"].update_norms)
    np.testing.assert_array_equal(error_axes[-1].lines[-1].get_ydata(), fits["lms"].error_counts)


def test_second_order_template_prints_with_published_labels(cli, tmp_path):
    B2 = np.zeros((3, 3, 3, 3))
    B2[1, 2, 0, 0] = 7
    template = cenn.Template(2, 0, -1.5, np.zeros_like(B2), B2)
    template.save(tmp_path / "t.json")
    for text in str(template), cli("templates", tmp_path / "t.json").out:
        lines = text.splitlines()
        assert [line for line in lines if line.endswith(" =")] == ["A1 =", "B26 ="]
        assert lines[lines.index("B26 =") + 1].split() == ["7", "0", "0"]
        assert "I = -1.5" in lines
