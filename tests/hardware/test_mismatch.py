import numpy as np
import pytest
from scipy import stats

from cenn import Template, UsageError, estimate_yield, load_template, simulate, use_workers
from cenn.hardware.sampling import draw_normal


def count_errors_in_loop(template, inputs, mismatch, bias_mismatch, tolerance, rng, trial_count):
    shape, counts = inputs[0].shape, np.zeros(trial_count, int)
    expected = [simulate(template, u).output for u in inputs]
    for trial in range(trial_count):
        A_map, B_map = (
            weights * rng.normal(0, mismatch, shape + weights.shape)
            for weights in (template.A, template.B)
        )
        bias = template.z * rng.normal(0, bias_mismatch, shape)
        for u, target in zip(inputs, expected, strict=True):
            output = simulate(template, u, A_map=A_map, B_map=B_map, bias=bias).output
            counts[trial] += np.sum(np.abs(output - target) > tolerance)
    return counts


@pytest.mark.parametrize(
    ("name", "changes", "mismatch", "bias_mismatch", "tolerance"),
    [
        ("corner_chua", {}, 0.025, 0.03, 0.01),
        ("edge", {"initial": "input"}, 0.09, 0, 0.01),
        ("hole_fill", {"tau": 3}, 0.1, 0, 0.01),
        ("concavity_fill", {}, 0.06, 0, 0.01),
        ("ccd_horizontal", {}, 0.15, 0, 1),
        ("diffusion", {"duration": 1.3}, 0.05, 0, 0.025),
    ],
)
def test_yield_agrees_with_a_loop(rng, name, changes, mismatch, bias_mismatch, tolerance):
    template = load_template(name).replace(**changes)
    inputs = rng.choice(np.float32([-1, 1]), (2, 6, 7))
    counts = count_errors_in_loop(template, inputs, mismatch, bias_mismatch, tolerance, rng, 200)
    estimate = estimate_yield(
        template, inputs, mismatch, 2000, bias_mismatch=bias_mismatch, tolerance=tolerance
    )
    assert 0.1 < estimate.fraction < 0.9
    assert stats.binomtest(np.sum(counts == 0), 200, estimate.fraction).pvalue > 0.003
    assert stats.mannwhitneyu(counts, estimate.error_counts).pvalue > 0.003


@pytest.mark.parametrize("input_count", [1, 5])
def test_yield_of_one_weight_follows_the_normal_distribution(input_count):
    # A cell fails if its weight is 2.5 standard deviations low. The same cells fail on each input.
    inputs = [np.ones(50) * (-1) ** index for index in range(input_count)]
    estimate = estimate_yield(
        Template([0], [2], 0), inputs, 0.2, 20_000, tolerance=0, confidence=0.999
    )
    low, high = estimate.interval
    assert low < stats.norm.cdf(2.5) ** 50 < high < low + 0.025
    test = stats.binomtest(np.sum(estimate.error_counts == 0), 20_000)
    assert estimate.interval == pytest.approx(tuple(test.proportion_ci(0.999)))
    assert (estimate.error_counts % input_count == 0).all()


def test_no_mismatch_gives_full_yield_with_an_exact_interval(rng):
    u, x0 = rng.choice([-1, 1], (2, 5, 5))
    estimate = estimate_yield(load_template("and"), u, 0, 20, x0=x0)
    assert estimate.fraction == 1
    assert estimate.interval == pytest.approx((0.025 ** (1 / 20), 1))


def test_chip_that_oscillates_fails():
    # The output alternates if the self-feedback outweighs the bias, which is so for half the chips.
    template = Template([-1], [0], 1, initial=1, output="sign")
    assert estimate_yield(template, [0], 0.1, 400, tolerance=2).fraction == pytest.approx(
        0.5, abs=0.1
    )


def test_result_depends_on_the_seed_but_not_on_the_threads(rng):
    template, u = load_template("hole_fill"), rng.choice([-1, 1], (30, 30))
    counts = []
    for seed, worker_count in (0, 1), (0, 3), (1, 1):
        with use_workers(worker_count):
            counts.append(estimate_yield(template, u, 0.1, 200, seed).error_counts.tolist())
    assert counts[0] == counts[1] != counts[2]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"mismatch": 5}, "mismatch must be .* but got 5"),
        ({}, {"mismatch": np.nan}, "got nan"),
        ({}, {"trial_count": 0}, "trial_count must be an integer"),
        ({}, {"inputs": [np.ones((2, 2)), np.ones((3, 2))]}, r"\(2, 2\) and \(3, 2\)"),
        ({"C": 0.1, "B_delayed": 1}, {}, "template with C or B_delayed"),
    ],
)
def test_invalid_arguments_are_named(changes, options, message):
    with pytest.raises(UsageError, match=message):
        estimate_yield(load_template("edge").replace(**changes), **{"inputs": [[1]]} | options)


def test_samples_are_normal_in_the_centre_and_in_the_tails(rng):
    values = draw_normal(rng, (4_000_001,))
    edges = np.r_[-np.inf, np.arange(-4.25, 4.3, 0.125), np.inf]
    expected = np.diff(stats.norm.cdf(edges)) * values.size
    assert stats.chisquare(np.histogram(values, edges)[0], expected).pvalue > 0.003
