"""Each rule converges on its training set, and generalises to unseen images."""

import numpy as np
import pytest
from scipy import ndimage

import cenn
from cenn.learning import learn_edge_model
from cenn.learning.parameterization import Parameterization
from cenn.learning.rules.guided import GuidedRule
from cenn.learning.training_data import TrainingPair
from cenn.learning.training_loop import Schedule, run_training
from tests.convergence.paper import gather_neighbours, make_contracting_template, make_grey_pair
from tests.convergence.tasks import (
    BLOCK,
    LOCAL,
    PRODUCTS,
    SEEDS,
    SIERPINSKI,
    WAVES,
    cast_shadow,
    count_wrong_cells,
    make_scene,
    mask_to_cells,
)

pytestmark = pytest.mark.parametrize("seed", SEEDS)


def assert_converged(fit, inputs, targets, states=None):
    """Assert that `fit` began with errors, and that an independent simulation finds none."""
    assert fit.converged
    assert fit.error_counts[0] > 0
    assert count_wrong_cells(fit.template, inputs, targets, states) == 0


def learn_and_verify(task, seed, **options):
    rng = np.random.default_rng(seed)
    inputs, targets = task.sample_pairs(rng)
    fit = cenn.learn_template(inputs, targets, seed=seed, **options)
    assert_converged(fit, inputs, targets)
    assert count_wrong_cells(fit.template, *task.sample_pairs(rng)) == 0
    return fit


def fails_to_converge(task, seed, **options):
    inputs, targets = task.sample_pairs(np.random.default_rng(seed))
    fit = cenn.learn_template(inputs, targets, seed=seed, boundary=-1, epochs=50, **options)
    return not fit.converged and fit.error_counts.min() > 0


@pytest.mark.parametrize(("order", "rate", "tolerance"), [(1, 1.0, 0.005), (2, 0.5, 0.02)])
def test_lms_converges_on_grey_outputs_of_contracting_network(order, rate, tolerance, seed):
    """The gated rule with feedback, at a constant rate, on grey targets that a network made."""
    rng = np.random.default_rng(seed)
    network = make_contracting_template(order, rng)
    u, target = make_grey_pair(network, rng, size=32)
    options = {"rule": "lms", "rate": rate, "seed": seed, "tolerance": tolerance}
    fit = cenn.learn_template(u, target, order, **options, epochs=1000)
    assert fit.converged
    assert fit.error_counts[0] > 0.9 * u.size
    assert np.abs(cenn.simulate(fit.template, u).output - target).max() <= tolerance
    for group in ("A", "B", "z", "A2", "B2")[: 1 + 2 * order]:
        quarters = [part.max() for part in np.array_split(fit.group_norms[group], 4)]
        assert quarters[0] > 20 * quarters[-1] > 0
        assert fit.group_norms[group][-1] < quarters[0] / 50

    u, target = make_grey_pair(network, rng)
    assert np.abs(cenn.simulate(fit.template, u).output - target).max() < 2 * tolerance
    # Even fitted to this very image, a filter with no feedback has a much larger error.
    filtered = cenn.learn_template(u, target, order, feedback=False, boundary=-1).template
    assert np.abs(cenn.simulate(filtered, u).output - target).max() > 0.1


def test_guided_rule_converges_without_search(seed):
    """In the search, `WhitenedRule` would mask a failure on a local task."""
    rng = np.random.default_rng(seed)
    (u,), (target,) = LOCAL["corner"].sample_pairs(rng, 1)
    rule = GuidedRule(
        Parameterization(feedback="none"), [TrainingPair(u[None], target)], [np.arange(u.size)], rng
    )
    assert_converged(run_training(rule, Schedule(10, lambda errors: None)), [u], [target])


@pytest.mark.parametrize("name", LOCAL)
def test_first_order_learns_local_task(name, seed):
    learn_and_verify(LOCAL[name], seed)


@pytest.mark.parametrize("name", WAVES)
def test_propagating_task_requires_feedback(name, seed):
    fit = learn_and_verify(WAVES[name], seed)
    assert np.delete(fit.template.A, 4).any()
    assert fails_to_converge(WAVES[name], seed, feedback=False)


def test_recall_is_learned_from_initial_states(seed):
    rng = np.random.default_rng(seed)
    shapes = rng.random((16, 20, 20)) < 0.4
    markers = shapes & (rng.random(shapes.shape) < 0.03)
    kept = [ndimage.binary_propagation(m, BLOCK, s) for m, s in zip(markers, shapes, strict=True)]
    inputs, targets, states = (
        list(mask_to_cells(np.array(arrays))) for arrays in (shapes, kept, markers)
    )
    fit = cenn.learn_template(inputs[:8], targets[:8], states=states[:8], seed=seed)
    assert_converged(fit, inputs[:8], targets[:8], states[:8])
    assert count_wrong_cells(fit.template, inputs[8:], targets[8:], states[8:]) == 0


@pytest.mark.parametrize("name", PRODUCTS)
def test_nonseparable_task_requires_second_order(name, seed):
    assert learn_and_verify(PRODUCTS[name], seed, order=2).group_norms["B2"][0] > 0
    assert fails_to_converge(PRODUCTS[name], seed, order=1, symmetry="none")


def test_sierpinski_task_requires_output_products(seed):
    fit = learn_and_verify(SIERPINSKI, seed, order=2, boundary=-1)
    assert fit.group_norms["A2"][0] > 0
    inputs, targets = SIERPINSKI.sample_pairs(np.random.default_rng(seed))
    assert fails_to_converge(SIERPINSKI, seed, order=2, feedback=False)
    assert fails_to_converge(SIERPINSKI, seed, order=1, symmetry="none")
    without = cenn.simulate(fit.template.replace(A2=None), inputs[0], max_time=200)
    assert (without.output != targets[0]).any()


@pytest.mark.parametrize(("name", "order"), [("corner", 1), ("erosion", 1), ("xor", 2)])
def test_plain_rule_learns_local_task(name, order, seed):
    """The rule stops without a margin, so a few cells of unseen images are wrong."""
    rng, task = np.random.default_rng(seed), (LOCAL | PRODUCTS)[name]
    inputs, targets = task.sample_pairs(rng, 4)
    fit = cenn.learn_template(inputs, targets, order, seed=seed, rule="plain", symmetry="point")
    assert_converged(fit, inputs, targets)
    assert all(
        fit.group_norms[group][0] > 0 for group in ("A", "B", "z", "A2", "B2")[: 1 + 2 * order]
    )
    inputs, targets = task.sample_pairs(rng, 4)
    assert count_wrong_cells(fit.template, inputs, targets) < 0.02 * sum(map(np.size, targets))


def test_plain_rule_learns_short_shadows(seed):
    masks = np.random.default_rng(seed).random((2, 48, 8)) < 0.12
    (u, unseen), (target, unseen_target) = (
        mask_to_cells(masks),
        [mask_to_cells(cast_shadow(mask)) for mask in masks],
    )
    fit = cenn.learn_template(u, target, seed=seed, rule="plain", initial="input")
    assert_converged(fit, [u], [target])
    local = cenn.learn_template(u, target, feedback=False, boundary=-1)
    assert local.errors > u.size / 10
    output = cenn.simulate(fit.template, unseen, max_time=100).output  # A few cells may oscillate.
    assert np.sum(output != unseen_target) < local.errors / 3


@pytest.mark.parametrize("name", ["corner", "xor"])
def test_lms_converges_from_linear_region(name, seed):
    inputs, targets = (LOCAL | PRODUCTS)[name].sample_pairs(np.random.default_rng(seed), 3)
    options = {"rule": "lms", "feedback": False, "symmetry": "point", "seed": seed}
    fit = cenn.learn_template(inputs, targets, 1 + (name in PRODUCTS), **options)
    assert fit.converged
    for u, target in zip(inputs, targets, strict=True):
        np.testing.assert_allclose(cenn.simulate(fit.template, u).output, target, atol=0.02)


def test_inexact_fit_matches_least_squares_filter(seed):
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, (20, 20))
    target = np.tensordot(rng.uniform(-0.08, 0.08, (3, 3)), gather_neighbours(u))
    target += rng.uniform(-0.2, 0.2, u.shape)
    patterns = np.c_[gather_neighbours(u).reshape(9, -1).T, np.ones(u.size)]
    expected = np.linalg.lstsq(patterns, target.ravel(), rcond=None)[0]
    actual = cenn.learn_template(u, target, feedback=False, boundary=-1).template
    np.testing.assert_allclose([*actual.B.flat, actual.z], expected, atol=1e-4)


def test_inexact_fit_with_feedback_beats_median_filter(seed):
    rng = np.random.default_rng(seed)
    clean = mask_to_cells(ndimage.gaussian_filter(rng.normal(size=(2, 48, 48)), (0, 4, 4)) > 0)
    noisy = np.where(rng.random(clean.shape) < 0.2, -clean, clean)
    options = {"boundary": "zero_flux", "initial": "input", "symmetry": "isotropic"}
    fit = cenn.learn_template(noisy[0], clean[0], **options, epochs=50)
    assert fit.status == "stalled"
    assert count_wrong_cells(fit.template, noisy[:1], clean[:1]) == fit.errors
    majority = ndimage.median_filter(noisy[1], 3)
    assert count_wrong_cells(fit.template, noisy[1:], clean[1:]) < np.sum(majority != clean[1])


@pytest.mark.parametrize("rule", ["plain", "lms"])
def test_published_rule_learns_edge_detector(rule, seed):
    rng = np.random.default_rng(seed)
    images, ground_truths = zip(*(make_scene(rng) for _ in range(7)), strict=True)
    model, fit = learn_edge_model(images[:4], ground_truths[:4], rule=rule, epochs=15, seed=seed)
    assert fit.errors < fit.cells / 6  # Predicting no edges has an error rate of 1/3.
    maps = [cenn.detect_edges(image, model) for image in images[4:]]
    assert cenn.score_edges(maps, ground_truths[4:], tolerance=0.03).ods > 0.8
