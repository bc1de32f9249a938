import itertools

import numpy as np
import pytest
from scipy import ndimage

import cenn
from cenn.learning import training_loop
from cenn.learning.parameterization import Parameterization
from cenn.learning.population import PopulationSimulator
from cenn.learning.training_data import TrainingPair
from tests.convergence.tasks import COMPONENTS, LOCAL, count_wrong_cells, mask_to_cells


def test_travelling_pattern_is_learned_by_evolution(rng):
    fit = cenn.learn_template(*COMPONENTS.sample_pairs(rng, 6), boundary=-1, initial="input")
    assert (fit.stage, fit.converged) == ("evolution", True)
    masks = rng.random((3, 8, 100)) < np.reshape([0.2, 0.5, 0.8], (3, 1, 1))
    targets = [mask_to_cells(COMPONENTS.target(mask)) for mask in masks]
    assert count_wrong_cells(fit.template, mask_to_cells(masks), targets) == 0


def test_seed_determines_the_search_that_starts_a_published_rule(rng):
    data = LOCAL["corner"].sample_pairs(rng, 2)
    alone = cenn.learn_template(*data, rule="evolution", epochs=4)
    continued = cenn.learn_template(*data, rule="plain", start="evolution", epochs=4)
    assert (alone.stage, continued.stage) == ("evolution", "plain")
    np.testing.assert_array_equal(continued.weights["B"][0], alone.template.B)
    assert continued.error_counts[0] == alone.errors


@pytest.mark.parametrize("options", [{"symmetry": "point"}, {"direction": (1, -1)}])
def test_population_losses_equal_those_of_each_template(options, rng):
    params = Parameterization(initial="input", base=cenn.Template(0, 0, 0, duration=1), **options)
    u, target = rng.uniform(-1, 1, (2, 5, 7)).astype(np.float32)
    population = rng.normal(0, 0.3, (3, len(params.tie_counts)))
    losses = PopulationSimulator(params).compute_losses(population, [TrainingPair(u[None], target)])
    for weights, loss in zip(population, losses, strict=True):
        (template,) = params.make_templates(weights)
        output = cenn.simulate(template, u, dt=0.25, method="euler").output
        assert loss == pytest.approx(np.sum((output - target) ** 2), rel=1e-5)


def test_wide_blur_is_learned_by_least_squares(rng):
    inputs = np.tanh(ndimage.gaussian_filter(rng.normal(0, 12, (2, 32, 32)), (0, 4, 4)))
    targets = ndimage.gaussian_filter(inputs, (0, 4, 4))
    options = {"symmetry": "isotropic", "boundary": "zero_flux"}
    fit = cenn.learn_template(inputs, targets, **options)
    assert fit.stage == "least_squares"
    # It is at least as good as plain diffusion with the best gain.
    cross = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) / 4
    templates = [
        cenn.Template(gain * cross, 1 - gain, 0, boundary="zero_flux")
        for gain in np.arange(0.9, 0.99, 0.005)
    ]
    learned_error, *diffusion_errors = (
        np.linalg.norm([cenn.simulate(template, u).output for u in inputs] - targets)
        for template in (fit.template, *templates)
    )
    assert learned_error < min(diffusion_errors)


def test_duration_learns_a_moment_of_the_transient(rng):
    u, fresh = rng.uniform(-1, 1, (2, 16, 16))
    network = cenn.Template([[0, 1, 0], [1, -3, 1], [0, 1, 0]], 0, 0, None, None, "input", 0.0)
    fit = cenn.learn_template(u, cenn.simulate(network, u, t_end=1).output, duration=1, boundary=0)
    assert (fit.converged, fit.template.duration) == (True, 1)
    expected = cenn.simulate(network, fresh, t_end=1).output
    np.testing.assert_allclose(cenn.simulate(fit.template, fresh).output, expected, atol=0.02)


@pytest.mark.parametrize(("weight_bits", "status"), [(4, "converged"), (2, "quantized")])
def test_weight_bits_limit_the_weights(weight_bits, status, rng):
    inputs, targets = LOCAL["corner"].sample_pairs(rng, 2)
    fit = cenn.learn_template(inputs, targets, weight_bits=weight_bits, initial=0)
    magnitudes = np.abs(np.r_[fit.template.A.flat, fit.template.B.flat, fit.template.z])
    scales = np.arange(1, 2 ** (weight_bits - 1))[:, None] * magnitudes / magnitudes.max()
    assert np.isclose(scales, np.round(scales)).all(axis=1).any()
    assert fit.status == status
    assert fit.converged == (count_wrong_cells(fit.template, inputs, targets) == 0)


@pytest.mark.parametrize("rule", ["perceptron", "evolution", "plain"])
def test_time_limit_stops_an_impossible_task(rule, rng, monkeypatch):
    class Clock:
        monotonic = itertools.count().__next__  # Each reading takes one second.

    monkeypatch.setattr(training_loop, "time", Clock)
    inputs, targets = mask_to_cells(rng.random((2, 2, 10, 10)) < 0.5)
    error_counts = []
    options = {"rule": rule, "time_limit": 10, "on_epoch": error_counts.append}
    assert cenn.learn_template(inputs, targets, **options).status == "time_limit"
    assert 0 < len(error_counts) <= 12
