import numpy as np
import pytest

import cenn
from cenn.simulation.integrators import Stepper
from cenn.simulation.model import Model
from cenn.simulation.sweeps import Sweep


def make_sweep(templates, u, x0):
    models = [Model.from_template(template) for template in templates]
    feedback = np.array([model.feedback.weights for model in models])
    control = np.array([model.control.weights for model in models])
    z = np.reshape([template.z for template in templates], (-1, 1, 1))
    return Sweep(models[0], feedback, control, z, u, x0)


@pytest.mark.parametrize("boundary", [-1, 0.5, "zero_flux", "periodic"])
@pytest.mark.parametrize("method", ["euler", "rk4"])
def test_each_network_equals_its_own_simulation(boundary, method, rng):
    u, x0 = rng.uniform(-1, 1, (2, 5, 7)).astype(np.float32)
    weights = rng.normal(0, 0.5, (19, 3, 3, 3))
    templates = [cenn.Template(A, B, z[0, 0], boundary=boundary) for A, B, z in weights]
    sweep = make_sweep(templates, u, x0)
    sweep.advance(Stepper(method, 0.25), 3)
    sweep.advance(Stepper(method, 0.25), 5)
    for template, state, output in zip(templates, sweep.state, sweep.output, strict=True):
        expected = cenn.simulate(template, u, x0, t_end=2, dt=0.25, method=method)
        np.testing.assert_array_equal(state, expected.state)
        np.testing.assert_array_equal(output, expected.output)


def test_per_cell_weights_equal_a_weight_map(rng):
    u = rng.uniform(-1, 1, (5, 7)).astype(np.float32)
    maps = rng.normal(0, 0.5, (3, 5, 7, 3, 3))
    model = Model.from_template(cenn.Template(np.ones((3, 3)), 0, 0))
    feedback = maps.swapaxes(-1, -2).reshape(3, 5, 7, 9)
    sweep = Sweep(model, feedback, np.empty((3, 0)), 0, u, u)
    sweep.advance(Stepper("euler", 0.25), 8)
    for A_map, state in zip(maps, sweep.state, strict=True):
        options = {"A_map": A_map, "t_end": 2, "dt": 0.25, "method": "euler"}
        expected = cenn.simulate(cenn.Template(0, 0, 0), u, u, **options).state
        np.testing.assert_allclose(state, expected, atol=1e-5)


def test_only_networks_that_settle_are_reported_as_settled(rng):
    u = np.where(rng.random((6, 12)) < 0.5, 1, -1).astype(np.float32)
    # On a ring, patterns travel forever unless the self-feedback holds them.
    templates = [cenn.Template([[1, a, -1]], 0, 0, boundary="periodic") for a in [2, 4] * 9]
    sweep = make_sweep(templates, u, u)
    assert sweep.advance_to_steady_state(Stepper("rk4", 0.25), 50).tolist() == [False, True] * 9
    np.testing.assert_array_equal(sweep.output[-1], u)


def test_cache_key_of_a_time_loop_has_no_address():
    sweep = make_sweep([cenn.load_template("edge")], np.zeros((3, 3)), 0)
    key = repr(sweep._make_step_layout(Stepper("rk4", 1)))
    assert "take_runge_kutta_stage" in key and "0x" not in key
