import itertools

import numpy as np
import pytest

from cenn import CennError, LayeredTemplate, Nonlinear, Template, load_template, simulate, transient

EDGE = load_template("edge")
CELLS = np.zeros((4, 5), np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"u": np.full((4, 5), np.nan)}, "nan_to_num"),
        (
            {"x0": np.r_[np.zeros(19), -np.inf].reshape(4, 5)},
            "x0 must be finite, but got NaN or infinity",
        ),
        ({"u": np.zeros((4, 5), np.uint8)}, "to_cells"),
        ({"u": np.full((4, 5), 255.0)}, "to_cells"),
        ({"u": np.full((4, 5), 200)}, "to_cells"),
        ({"u": np.zeros((4, 5), bool)}, "to_cells"),
        ({"u": np.zeros((4, 5, 3))}, "colour image"),
        ({"u": np.zeros((0, 5))}, "at least one cell"),
        ({"u": [[1, 2], [3]]}, "array of numbers"),
        ({"x0": np.zeros((5, 4))}, "shape of u"),
        ({"frozen": CELLS}, "boolean"),
        ({"u": np.ma.masked_less(CELLS, 0)}, "masked array"),
        ({"bias": np.ma.masked_less(CELLS, 0)}, "masked array"),
        ({"u": None, "x0": CELLS}, "u must be an array .* but got None"),
        (
            {"template": load_template("threshold"), "u": None, "x0": 0.5},
            "x0 must be an array .* but got 0.5",
        ),
        ({"A_map": np.zeros((4, 5, 2, 2))}, r"\(4, 5, 3, 3\)"),
        ({"A_map": np.ones((4, 5, 33, 33))}, "limit is 1,000"),
        ({"B_map": np.full((4, 5, 1, 1), np.nan)}, "B_map must .* no NaN, but got nan"),
        (
            {"template": load_template("autowaves"), "A_map": np.ones((4, 5, 3, 3))},
            "single-layer Template",
        ),
        ({"workers": 0}, "must be an integer"),
        ({"dt": 0}, "dt must be a finite number above 0"),
        ({"t_end": -1}, "t_end must be a finite number of at least 0"),
        ({"max_time": float("nan")}, "finite"),
        ({"t_end": 1e300, "dt": 1e-300}, "steps"),
        ({"method": "midpoint"}, "euler, heun, rk4"),
        ({"dtype": "float16"}, "float32 or float64"),
        ({"device": "tpu"}, "cpu or cuda"),
        ({"template": "edge"}, "load_template"),
        ({"template": load_template("recall")}, "second image"),
        ({"template": Template(0, np.ones((201, 201)), 0)}, "limit"),
    ],
)
def test_simulate_rejects_invalid_arguments(arguments, message):
    with pytest.raises(CennError, match=message):
        simulate(**{"template": EDGE, "u": CELLS} | arguments)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"A": np.ones((2, 2))}, "pad it with zeros"),
        ({"B": [[1, 2, 3], [4]]}, "equal length"),
        ({"A": [["1", "2", "3"]]}, "only numbers"),
        ({"A": [[np.nan]]}, "finite"),
        ({"A": [1, 1, 1]}, "same number of axes"),
        ({"A2": np.ones((9, 3, 3))}, r"\(3, 3, 3, 3\)"),
        ({"z": [1, 2]}, "bias"),
        ({"boundary": "mirror"}, "zero_flux"),
        ({"initial": np.ones((2, 2))}, "x0"),
        ({"output": "relu"}, "tanh"),
        ({"tau": 0}, "tau must be positive"),
        ({"delay": -1}, "delay must not be negative"),
        ({"C": [1, 1, 1]}, "same number of axes"),
        ({"A_delayed": np.ones((2, 2))}, "A_delayed must have an odd size"),
        ({"dt": 0}, "dt must be positive"),
        ({"method": "midpoint"}, "euler, heun, rk4"),
    ],
)
def test_template_rejects_invalid_fields(fields, message):
    with pytest.raises(CennError, match=message):
        EDGE.replace(**fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tau": [1, -1]}, "tau must be positive"),
        ({"tau": [1, 2, 3]}, "one for each of 2 layers"),
        ({"C": np.ones((1, 1, 3, 2))}, "C must couple 2 layers"),
        ({"B_delayed": np.ones((1, 1, 3, 2))}, "B_delayed must couple 1 inputs"),
        ({"nonlinear": [Nonlinear([1], [(0, 0), (1, 1)])]}, "nonlinear weights must have shape"),
        ({"nonlinear": [Nonlinear([[1]], [(0, 0), (1, 1)], "y", "u")]}, "one input for each layer"),
    ],
)
def test_layered_template_rejects_invalid_fields(fields, message):
    with pytest.raises(CennError, match=message):
        LayeredTemplate(None, np.ones((1, 1, 1, 2)), [0, 0], **fields)


def test_template_stores_read_only_copy_of_weights():
    weights = np.ones((3, 3))
    template = Template(weights, 0, 0)
    weights[0, 0] = 5
    assert template.A[0, 0] == 1
    with pytest.raises(ValueError, match="read-only"):
        template.A[0, 0] = 5


def test_simulate_result_is_independent_of_memory_layout(rng):
    u = np.sign(rng.normal(size=(6, 7)))
    read_only, expected = u.copy(), simulate(EDGE, u).output
    read_only.flags.writeable = False
    for variant in (
        np.asfortranarray(u),
        u[::-1].copy()[::-1],
        read_only,
        u.astype(">f8"),
        u.astype(int),
    ):
        assert np.array_equal(simulate(EDGE, variant).output, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"times": [1, 0.5]}, "must be non-decreasing"),
        ({"times": [None]}, "finite"),
        ({"times": 3}, "iterable of numbers"),
        ({"dt": -1}, "dt must be a finite number above 0"),
        ({"template": load_template("skeleton")}, "but got a Chain"),
    ],
)
def test_transient_validates_arguments_before_iteration(arguments, message):
    with pytest.raises(CennError, match=message):
        transient(**{"template": EDGE, "u": CELLS, "times": [1]} | arguments)


def test_result_time_is_float():
    assert type(simulate(EDGE, CELLS, t_end=1).time) is float
    assert type(next(transient(EDGE, CELLS, np.arange(2))).time) is float


def test_transient_accepts_infinite_iterator_of_times():
    assert next(transient(EDGE, CELLS, itertools.count(2))).time == 2


def test_simulate_accepts_x0_without_u_if_input_is_unused(rng):
    x0, diffusion = rng.uniform(-20, 20, (4, 5)), load_template("diffusion")
    assert np.array_equal(simulate(diffusion, x0=x0).state, simulate(diffusion, 0 * x0, x0).state)
