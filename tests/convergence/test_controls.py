"""Negative controls: runs that stop, or whose updates vanish, without converging."""

import numpy as np
import pytest

import cenn
from tests.convergence.tasks import EVEN, LOCAL, SEEDS, WAVES, Task, count_wrong_cells

pytestmark = pytest.mark.parametrize("seed", SEEDS)


@pytest.mark.parametrize("rule", ["perceptron", "plain", "lms"])
def test_random_targets_do_not_converge(rule, seed):
    rng = np.random.default_rng(seed)
    inputs, targets = Task(lambda mask: rng.random(mask.shape) < 0.5, EVEN).sample_pairs(rng, 2)
    fit = cenn.learn_template(inputs, targets, seed=seed, rule=rule, epochs=10)
    assert not fit.converged
    assert fit.error_counts.min() > fit.cells / 4


def test_gated_rule_stops_at_wrongly_saturated_cells(seed):
    inputs, targets = LOCAL["erosion"].sample_pairs(np.random.default_rng(seed))
    options = {"start": cenn.Template(2, 0.5, 0), "feedback": False}
    gated = cenn.learn_template(inputs, targets, rule="lms", **options)
    assert (gated.status, gated.converged) == ("saturated", False)
    assert gated.update_norms.tolist() == [0]
    assert gated.errors == count_wrong_cells(options["start"], inputs, targets) > 0
    assert cenn.learn_template(inputs, targets, rule="plain", **options).converged


def test_cooled_run_returns_best_template(seed):
    inputs, targets = LOCAL["edge"].sample_pairs(np.random.default_rng(seed))
    fit = cenn.learn_template(inputs, targets, seed=seed, rule="plain", feedback=False, cooling=0.5)
    assert (fit.status, fit.converged) == ("cooled", False)
    assert fit.update_norms[-1] < 1e-5 * fit.update_norms[0]
    assert count_wrong_cells(fit.template, inputs, targets) == fit.error_counts.min() > 0


def test_plain_rule_does_not_learn_hole_filling(seed):
    inputs, targets = WAVES["hole filling"].sample_pairs(np.random.default_rng(seed), 4)
    options = {"seed": seed, "symmetry": "point", "initial": 1, "boundary": -1, "epochs": 50}
    assert cenn.learn_template(inputs, targets, rule="plain", **options).status == "epoch_limit"
    assert cenn.learn_template(inputs, targets, **options).converged
