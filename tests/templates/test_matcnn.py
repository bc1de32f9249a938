import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from cenn import CennError, Template, load_template, simulate

SETTING = "Input:P, IniState:1, Boundary:Fixed(-1)"
SHADOW = f"""
%Function:\tA shadow.
%CNNModel:\tSingle-layer, CT-CNN
%Setting:\t{SETTING}
%%%%%%%%

Neighborhood: 1
Feedback:
0 0 0
0 2 2
0 0 0
Current: .25 % a comment
Control:
0 0 0
0 2 0
0 0 0
"""
PEAKS = """NEIGHBORHOOD 1
FEEDBACK
0 0 0  0 3 0  0 0 0
NONLIN_CONTROL
0 0 0
a- 0 b-
0 0 0
a 0 2  0 0  2 1
b 1 2  0 0  0.001 1
CURRENT -1.5
%Setting: Input:P, IniState:Arbitrary(0), Boundary:Zero-flux
"""
LAYERS = """NRLAYERS 2
NEIGHBORHOOD 1
LAYER 1 - the first layer
CONTROL FROM 1
0 0 0  1 0 0  0 0 0
LAYER 2
FEEDBACK FROM 1
0 0 0  0 -1 0  0 0 0
CURRENT 0.5
"""


@pytest.fixture(scope="module")
def load_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("matcnn") / "SAMPLE.tem"

    def load_text(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return load_template(path)

    return load_text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SHADOW, "utf-8-sig"),
        (SHADOW.upper().replace("\n", "\r\n") + "\x1a\0\0", "utf-16"),
        (SHADOW.replace("\n", "\r").replace("A shadow", "árnyék"), "latin-1"),
        (SHADOW.replace("Neighborhood: 1", "").replace(":", " : "), "ascii"),
    ],
)
def test_linear_template_loads_in_any_encoding_and_line_ending(load_text, text, encoding):
    assert load_text(text, encoding) == Template(
        [[0, 0, 0], [0, 2, 2], [0, 0, 0]], 2, 0.25, initial=1
    )


@pytest.mark.parametrize(
    ("setting", "initial", "boundary"),
    [
        ("Input:-, IniState:P, Boundary:Zero-flux", "input", "zero_flux"),
        ("Input:P, IniState:Arbitrary(0), Boundary:Fixed(0.5)", 0, 0.5),
        ("Input:P1, IniState:P2, Boundary:Periodic", "required", "periodic"),
        ("Input:Arbitrary(0), IniState:P1, Boundary:Fixed(0), BiasMap:P2", "input", 0),
        ("-", "required", "zero_flux"),
    ],
)
def test_header_sets_initial_state_and_boundary(load_text, setting, initial, boundary):
    template = load_text(SHADOW.replace(SETTING, setting))
    assert (template.initial, template.boundary) == (initial, boundary)


def test_nonlinear_function_takes_centre_minus_neighbour(load_text, rng):
    u = rng.integers(-3, 4, (1, 200)) / 4
    padded = np.pad(u, [(0,), (1,)], "edge")
    assert np.array_equal(
        simulate(load_text(PEAKS), u).output > 0, (u > padded[:, :-2]) & (u > padded[:, 2:])
    )


def test_from_clause_selects_source_layer(load_text):
    output = simulate(load_text(LAYERS), [[0.5, 0.25, 0]]).output
    np.testing.assert_allclose(output[0].T, [[0.5, 0.5, 0.25], [0, 0, 0.25]], atol=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SHADOW + "delay: 10\ndelay: 5", "several different delays"),
        (SHADOW + "delayed_control:\n" + "1 " * 9, "but no delay"),
        (SHADOW + "delay: -1", "delay must not be negative"),
        (SHADOW + "NONLIN_D:\nx-u#", "NONLIN_D"),
        (SHADOW + "loop: 1 9", "program of several templates"),
        (PEAKS.replace("a-", "a0"), "one cell's value"),
        (PEAKS.replace("_CONTROL", "_FEEDBACK"), "step function in the feedback"),
        (LAYERS + PEAKS.replace("CURRENT", "%"), "nonlinear terms in several layers"),
        (SHADOW.replace("0 2 2", "0 2 2 0"), "line 8, feedback must have 9 numbers, but got 10"),
        (SHADOW.replace(".25", "0,25"), "line 12, current must contain numbers .* got '0,25'"),
        (SHADOW + "current 1", "line 17, current is duplicated"),
        (SHADOW.replace("Current", "Curent"), "line 12, 'curent' is not a MatCNN keyword"),
        (SHADOW.replace("Fixed(-1)", "Mirror"), "Boundary must be .* but got 'mirror'"),
        (LAYERS.replace("FROM 1\n0 0 0  0", "FROM 3\n0 0 0  0"), "from 1 to 2, but got 3"),
    ],
    ids=lambda value: value[-30:],
)
def test_error_names_unsupported_feature_or_syntax_error(load_text, text, message):
    with pytest.raises(CennError, match=message):
        load_text(text)


def test_delayed_sections_become_delayed_weights(load_text):
    sections = (
        "delay: 2.5\ndelayed_Feedback:\n0 1 0 0 0 0 0 0 0\nDELAYED_CONTROL\n0 0 0 3 0 0 0 0 0"
    )
    A_delayed, B_delayed = np.zeros((2, 3, 3))
    A_delayed[0, 1], B_delayed[1, 0] = 1, 3
    expected = load_text(SHADOW).replace(A_delayed=A_delayed, B_delayed=B_delayed, delay=2.5)
    assert load_text(SHADOW + sections) == expected
    layered = load_text("%CNNModel: DT-CNN\n" + LAYERS + sections)
    assert (layered.output, layered.delay) == ("sign", 2.5)
    assert (layered.A_delayed[0, 1, 1, 1], layered.B_delayed[1, 0, 0, 1]) == (1, 3)


@settings(max_examples=200)
@given(
    text=st.sampled_from([SHADOW, PEAKS, LAYERS]),
    start=st.integers(0, len(SHADOW)),
    length=st.integers(0, 12),
    insertion=st.text("ab-0129. \n", max_size=3),
)
def test_fuzzed_matcnn_file_raises_cenn_error_or_loads(load_text, text, start, length, insertion):
    try:
        template = load_text(text[:start] + insertion + text[start + length :])
    except CennError:
        reject()  # Hypothesis fails the test if too few examples reach the assertion.
    assert np.isfinite(template.z).all()
