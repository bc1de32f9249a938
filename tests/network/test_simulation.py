import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cenn
from cenn import LayeredTemplate
from cenn.network import simulate_layers
from tests.network import reference

boundaries = st.sampled_from([-1.0, 0.0, 0.7, "zero_flux", "periodic"])
lengths = st.integers(1, 14)


@given(st.integers(0, 99), lengths, lengths, boundaries, st.sampled_from([0.3, "input"]))
def test_single_layer_transient_matches_simulate(seed, height, width, boundary, initial):
    rng = np.random.default_rng(seed)
    A, B = rng.normal(0, 0.5, (2, 3, 3))
    template = cenn.Template(A, B, rng.normal(), initial=initial, boundary=boundary)
    u = rng.uniform(-1, 1, (height, width)).astype(np.float32)
    expected = cenn.simulate(template, u, t_end=2, dt=0.25, method="euler")
    result = simulate_layers(LayeredTemplate.of(template), u, steps=8, dt=0.25)
    np.testing.assert_allclose(result.state[..., 0], expected.state, atol=1e-4)
    np.testing.assert_allclose(result.output[..., 0], expected.output, atol=1e-4)
    assert (result.time, result.steps, result.status) == (2, 8, "reached_time")


@pytest.mark.parametrize("name", ["hole_fill", "edge_grey"])
def test_single_layer_steady_state_matches_simulate(name, rng):
    template = cenn.load_template(name)
    u = np.where(rng.random((16, 19)) < 0.5, 1, -1).astype(np.float32)
    result = simulate_layers(LayeredTemplate.of(template), u)
    assert result.settled
    np.testing.assert_allclose(result.output[..., 0], cenn.simulate(template, u).output, atol=1e-5)


@given(st.integers(0, 99), lengths, lengths, boundaries, st.integers(1, 9), st.integers(1, 2))
def test_coupled_layers_match_reference(seed, height, width, boundary, layer_count, stride):
    rng = np.random.default_rng(seed)
    A = rng.normal(0, 0.2, (3, 5, layer_count, layer_count))
    B = rng.normal(0, 0.3, (2 + stride, stride, 2, layer_count))
    template = LayeredTemplate(A, B, rng.normal(size=layer_count), 0.2, boundary, stride)
    u = rng.uniform(-1, 1, (height + 1, width + 1, 2))
    expected = reference.compute_state(template, u, 4, 0.5)
    result = simulate_layers(template, u, steps=4, dt=0.5)
    np.testing.assert_allclose(result.state, expected, atol=1e-10)


def test_unsaturated_steady_state_solves_linear_system():
    A = np.array([[0.2, 0.3], [-0.4, 0.1]])
    template = LayeredTemplate(A[None, None], np.zeros((1, 1, 1, 2)), [0.1, 0.2])
    result = simulate_layers(template, np.zeros((2, 2)))
    assert result.settled
    np.testing.assert_allclose(result.state[0, 0], np.linalg.solve(np.eye(2) - A.T, [0.1, 0.2]))


def test_oscillating_layers_reach_time_limit():
    A = np.array([[2.0, 2.0], [-2.0, 2.0]])[None, None]
    template = LayeredTemplate(A, None, [0, 0])
    result = simulate_layers(template, np.zeros((1, 1, 2)), x0=0.1, max_time=30)
    assert result.status == "time_limit"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": np.ones((3, 3))}, "rows, columns, from"),
        ({"A": np.ones((2, 3, 2, 2))}, "A must have an odd height and width"),
        ({"A": np.ones((3, 3, 1, 2))}, "couple 2 layers"),
        ({"A": None, "B": None}, "A, B or both"),
        ({"z": [0, np.nan]}, "NaN"),
        ({"stride": 2}, "B must have an even height and width"),
        ({"initial": "input"}, "one input for each layer"),
    ],
)
def test_layered_template_rejects_invalid_fields(changes, message):
    fields = {"A": np.ones((3, 3, 2, 2)), "B": np.ones((3, 3, 1, 2)), "z": [0, 0]}
    with pytest.raises(cenn.CennError, match=message):
        LayeredTemplate(**fields | changes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"u": np.zeros((4, 4, 3))}, r"\(rows, columns, 1\)"),
        ({"u": np.zeros((4, 4), np.uint8)}, "to_cells"),
        ({"x0": np.zeros((3, 4, 2))}, "x0 must have the shape"),
        ({"steps": -1}, "must be an integer"),
        ({"dt": 0}, "above 0"),
    ],
)
def test_simulate_layers_rejects_invalid_arguments(arguments, message):
    template = LayeredTemplate(None, np.ones((3, 3, 1, 2)), [0, 0])
    with pytest.raises(cenn.CennError, match=message):
        simulate_layers(template, **{"u": np.zeros((4, 4))} | arguments)
