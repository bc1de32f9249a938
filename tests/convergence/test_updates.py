"""Every update that a published rule makes is the papers' sum over that epoch's own outputs."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

import cenn
from cenn.learning import learn_edge_model
from cenn.learning.rules.published import PublishedRule
from tests.convergence.paper import (
    compute_errors,
    compute_update_sums,
    gather_neighbours,
    get_weights,
    make_contracting_template,
    make_grey_pair,
)
from tests.convergence.tasks import LOCAL, make_scene

pytestmark = pytest.mark.parametrize("rule", ["plain", "lms"])


class Run(NamedTuple):
    rule: PublishedRule
    index: int
    templates: tuple
    output: np.ndarray


@pytest.fixture
def runs(monkeypatch):
    """Record each steady output that the rule observes, with its templates at that time."""
    recorded, observe = [], PublishedRule.observe

    def record_run(rule, index, output):
        recorded.append(Run(rule, index, rule.params.make_templates(rule.weights), output.copy()))
        observe(rule, index, output)

    monkeypatch.setattr(PublishedRule, "observe", record_run)
    return recorded


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("grey", "constrain_centre"), [(False, True), (False, False), (True, True)]
)
def test_template_updates_match_published_sums(rule, order, grey, constrain_centre, runs, rng):
    if grey:
        network = make_contracting_template(order, rng)
        inputs, targets = zip(
            *(make_grey_pair(network, rng, size) for size in (9, 14)), strict=True
        )
    else:
        inputs, targets = LOCAL["corner"].sample_pairs(rng, 2)
    options = {"rate": 0.1, "cooling": 0.9, "epochs": 8, "constrain_centre": constrain_centre}
    fit = cenn.learn_template(inputs, targets, order, rule=rule, **options)
    assert len(runs) == 2 * len(fit.error_counts) == 16

    for epoch in range(8):
        (template,), alpha = runs[2 * epoch].templates, 0.1 * 0.9**epoch / fit.cells
        expected, wrong = get_weights(template), 0
        for run, u, target in zip(runs[2 * epoch :], inputs, targets, strict=False):
            np.testing.assert_array_equal(
                run.output, cenn.simulate(template, u, max_time=50 + 5 * sum(u.shape)).output
            )
            totals = compute_update_sums(
                compute_errors(target, run.output, rule), *map(gather_neighbours, (run.output, u))
            )
            expected = {name: value + alpha * totals[name] for name, value in expected.items()}
            wrong += np.sum(np.abs(target - run.output) > 0.02)
        centre_increase = 0
        if rule == "plain" and not grey and constrain_centre:
            product_sum = 0
            if order == 2:  # Outputs are binary, so y² equals z's constant pattern.
                np.einsum("abab->ab", expected["A2"])[:] = 0
                product_sum = 2 * np.abs(expected["A2"][1, 1]).sum()
            centre_increase = max(0, 1.25 + product_sum - expected["A"][1, 1])

        assert fit.error_counts[epoch] == wrong
        assert fit.constraint_norms[epoch] == pytest.approx(centre_increase, rel=1e-4, abs=1e-9)
        for name, before in get_weights(template).items():
            norm = np.linalg.norm(expected[name] - before)
            assert fit.group_norms[name][epoch] == pytest.approx(norm, rel=1e-4, abs=1e-9)
            np.testing.assert_array_equal(fit.weights[name][epoch], before)
            if name == "A":
                expected["A"][1, 1] += centre_increase
            if epoch < 7:
                after = getattr(runs[2 * epoch + 2].templates[0], name)
                np.testing.assert_allclose(after, expected[name], atol=1e-7)


def test_cells_within_tolerance_contribute_to_update(rule):
    u = np.linspace(-1, 1, 36).reshape(6, 6)
    start = cenn.Template(0, 0.5, 0)
    fit = cenn.learn_template(u, u / 2 + 0.01, rule=rule, start=start, rate=1)
    assert fit.error_counts.tolist() == [0]
    assert fit.group_norms["z"][0] == pytest.approx(0.01, rel=1e-4)


def average_symmetries(values):
    """Return the mean of `values` over all rotations and reflections of the grid."""
    pairs = np.arange(values.ndim).reshape(-1, 2)
    images = [values, values.transpose(pairs[:, ::-1].ravel())]
    for axes in pairs.T:
        images += [np.flip(image, tuple(axes)) for image in images]
    return np.mean(images, axis=0)


def test_edge_model_updates_match_published_sums(rule, runs, rng):
    images, ground_truths = zip(*(make_scene(rng) for _ in range(2)), strict=True)
    learn_edge_model(images, ground_truths, rule=rule, rate=0.05, cooling=1, epochs=3)
    assert sorted(run.index for run in runs) == [0, 0, 0, 1, 1, 1]
    pairs, contrasts = runs[0].rule.pairs, runs[0].rule.params.contrasts
    alpha = 0.05 / np.mean([len(pair.cell_indices) for pair in pairs])
    off_centre = (
        np.arange(9).reshape(3, 3) != 4
    )  # The centre is 0 in A, and is derived in B and B2.

    for run, next_run in pairwise(runs):
        pair, y = pairs[run.index], gather_neighbours(run.output, "zero_flux")
        sample_counts = np.bincount(pair.cell_indices, minlength=run.output.size).reshape(
            run.output.shape
        )
        errors = sample_counts * compute_errors(pair.target, run.output, rule)
        for channel, (u, contrast) in enumerate(zip(pair.inputs, contrasts, strict=True)):
            totals = compute_update_sums(
                errors, y, contrast * (gather_neighbours(u, "zero_flux") - u)
            )
            old, new = run.templates[channel], next_run.templates[channel]
            actual = {"B": (new.B - old.B) / contrast, "B2": (new.B2 - old.B2) / contrast**2}
            if channel == 0:
                actual["A"] = new.A - old.A
                assert new.z - old.z == pytest.approx(alpha * totals["z"], rel=1e-5)
            for name, change in actual.items():
                kept = np.multiply.outer(off_centre, off_centre) if name == "B2" else off_centre
                expected = alpha * average_symmetries(totals[name])
                np.testing.assert_allclose(change[kept], expected[kept], atol=1e-7)
