import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from cenn import Template, UsageError, load_template, simulate, simulate_fixed_point


def step_with_python_integers(template, u, x, word_bits, fraction_bits, dt, rounding, overflow):
    """Return the next state and its overflow count. `u` and `x` map coordinates to integers."""
    one, limit, shape = 2**fraction_bits, 2 ** (word_bits - 1), np.add(max(x), 1).tolist()

    def encode(value):
        return round(Fraction(value) * one)

    def read(field, index):
        if template.boundary == "periodic":
            return field[tuple(i % n for i, n in zip(index, shape, strict=True))]
        if template.boundary == "zero_flux":
            return field[tuple(min(max(i, 0), n - 1) for i, n in zip(index, shape, strict=True))]
        return field.get(tuple(index), encode(template.boundary))

    y = {cell: max(-one, min(one, value)) for cell, value in x.items()}
    if template.output == "sign":
        y = {cell: one if value >= 0 else -one for cell, value in x.items()}
    next_x, overflow_count = {}, 0
    for cell in x:
        rate = Fraction(encode(template.z) - x[cell])
        for weights, field in (template.A, y), (template.B, u), (template.C, x):
            for tap, weight in np.ndenumerate(weights):
                index = [c + t - n // 2 for c, t, n in zip(cell, tap, weights.shape, strict=True)]
                rate += Fraction(encode(weight) * read(field, index), one)
        change = rate * Fraction(dt) / Fraction(template.tau)
        value = x[cell] + math.floor(change + Fraction(rounding == "nearest", 2))
        if template.output == "limiter":
            value = max(-one, min(one, value))
        overflow_count += not -limit <= value < limit
        if overflow == "wrap":
            value = (value & (limit - 1)) - (value & limit)
        next_x[cell] = max(-limit, min(limit - 1, value))
    return next_x, overflow_count


@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**32),
    ndim=st.integers(1, 3),
    fraction_bits=st.sampled_from([0, 1, 5, 8, 26]),
    integer_bits=st.integers(3, 6),
    dt_shift=st.integers(0, 4),
    rounding=st.sampled_from(["nearest", "floor"]),
    overflow=st.sampled_from(["saturate", "wrap"]),
    output=st.sampled_from(["saturation", "sign", "limiter"]),
    boundary=st.sampled_from([-1, 0.3, "zero_flux", "periodic"]),
)
def test_states_equal_python_integers(
    seed, ndim, fraction_bits, integer_bits, dt_shift, rounding, overflow, output, boundary
):
    rng = np.random.default_rng(seed)
    A, B, C = (rng.uniform(-3, 3, rng.choice([1, 3, 5][: 4 - ndim + 1], ndim)) for _ in range(3))
    tau = rng.choice([1, 0.3])
    template = Template(
        A, B, rng.uniform(-3, 3), C=C / 8, tau=tau, output=output, boundary=boundary
    )
    u, x0 = rng.uniform(-1, 1, (2, *rng.integers(1, 4, ndim)))
    options = {
        "word_bits": fraction_bits + integer_bits,
        "fraction_bits": fraction_bits,
        "dt": tau / 2**dt_shift,
        "rounding": rounding,
        "overflow": overflow,
    }
    u_words, x_words = (
        {cell: round(value * 2**fraction_bits) for cell, value in np.ndenumerate(field)}
        for field in (u, x0)
    )
    overflow_count = 0
    for _ in range(4):
        x_words, count = step_with_python_integers(template, u_words, x_words, **options)
        overflow_count += count
    result = simulate_fixed_point(template, u, x0, steps=4, **options)
    assert dict(np.ndenumerate(result.integer_state)) == x_words
    assert result.overflow_count == overflow_count
    np.testing.assert_array_equal(result.state * 2**fraction_bits, result.integer_state)


def test_default_format_fills_holes(rng):
    mask = rng.random((12, 12)) < 0.55
    result = simulate_fixed_point(load_template("hole_fill"), np.where(mask, 1, -1))
    np.testing.assert_array_equal(result.output, np.where(ndimage.binary_fill_holes(mask), 1, -1))
    assert (result.settled, result.problem, result.steps) == (True, None, 100)


def test_wide_words_follow_floating_point_for_the_duration(rng):
    template, u = load_template("diffusion"), rng.uniform(-1, 1, (9, 9))
    result = simulate_fixed_point(template, u, word_bits=32, fraction_bits=24)
    np.testing.assert_allclose(
        result.state, simulate(template, u, dt=0.25, method="euler").state, atol=1e-6
    )
    assert (result.steps, result.settled) == (8, False)


def test_state_overflow_is_reported_with_its_value():
    result = simulate_fixed_point(Template(0, 3, 3), [[1]], word_bits=7, fraction_bits=4, dt=1)
    assert (result.state.item(), result.overflow_count) == (3.9375, 100)
    assert "reaches 6, but word_bits=7 with fraction_bits=4 holds -4 to 3.9375" in result.problem
    assert "needs word_bits=8" in result.problem


def test_weight_that_rounds_to_zero_is_reported():
    result = simulate_fixed_point(load_template("lowpass"), [[1]], fraction_bits=2)
    assert result.problem == "fraction_bits=2 is too few for B: 0.125 rounds to 0."


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"dt": 0.3}, r"power of two.*dt=0\.3 with tau=1\. Use dt=0\.25"),
        ({}, {"dt": 2}, r"dt=2 with tau=1\. Use dt=1"),
        ({"tau": 3}, {"dt": 0.25}, r"Use dt=0\.1875"),
        ({}, {"dt": 2**-60}, "fit in 64 bits, but needs 70"),
        ({}, {"word_bits": 9}, r"word_bits=9 is too few.*fraction_bits \+ 2 = 10"),
        ({}, {"word_bits": 33}, "from 2 to 32, but got 33"),
        ({}, {"word_bits": 12}, "B overflows: it reaches 8.*needs word_bits=13"),
        ({}, {"x0": -200}, "x0 overflows: it reaches -200.*needs word_bits=17"),
        ({}, {"steps": -1}, "steps must be an integer"),
        ({"output": "tanh"}, {}, 'output="tanh"'),
        ({"B2": np.ones((3, 3, 3, 3))}, {}, "template with B2"),
        ({"A_delayed": 1, "delay": 1}, {}, "template with A_delayed"),
    ],
)
def test_invalid_arguments_are_named(changes, options, message):
    with pytest.raises(UsageError, match=message):
        simulate_fixed_point(load_template("edge").replace(**changes), [[1]], **options)
