import json

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from cenn import CennError, Chain, LayeredTemplate, Template, load_template, simulate

CNNSIM = (
    "A\n\t0 0 2\n\t0 2 0\n\t0 0 0\n\nB\n\t0 0 0\n\t0 2 0\n\t0 0 0\n\nZ\n\t0\n\nC\n\tConstant -1\n"
)
CELNN = {"name": "n", "feedback": [[0, 2, 0]], "control": [[1, 0.5, 0]], "bias": 0.25}
VERSION_1 = """{
  "format": "cenn-template",
  "version": 1,
  "name": "sample",
  "A": [
    [0.5, 2.0, 0.0]
  ],
  "B": [
    [1.0]
  ],
  "z": -0.25,
  "initial": "input",
  "boundary": "periodic",
  "output": "saturation"
}
"""


@pytest.fixture(scope="module")
def load_content(tmp_path_factory):
    path = tmp_path_factory.mktemp("templates") / "template"

    def load_content(content):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_template(path)

    return load_content


def test_version_1_format_round_trips(load_content, tmp_path):
    template = Template(
        [[0.5, 2, 0]], [[1]], -0.25, initial="input", boundary="periodic", name="sample"
    )
    assert load_content(VERSION_1) == template
    template.save(tmp_path / "t.json")
    assert (tmp_path / "t.json").read_text() == VERSION_1


def test_templates_and_chains_round_trip(rng, tmp_path):
    second_order = Template(*rng.normal(size=(2, 3, 3)), 1 / 3, *rng.normal(size=(2, 3, 3, 3, 3)))
    for template in second_order, *map(load_template, ["median", "diffusion", "edge,skeleton"]):
        template.save(tmp_path / "t.json")
        assert load_template(tmp_path / "t.json") == template
    assert second_order != second_order.replace(B2=None)


@pytest.mark.parametrize(
    "content",
    [
        CNNSIM,
        CNNSIM.lower().replace("\n", "\r\n").encode("utf-16"),
        ("My shadow, a test\n" + CNNSIM.replace(" ", "; ")).encode("utf-8-sig"),
        CNNSIM.replace("C\n", "Boundary: ").replace("Z\n", "# the bias\nZ ="),
    ],
)
def test_cnnsim_parser_sets_orientation_and_initial_state(load_content, content):
    u = [[-1.0, 1], [-1, -1]]
    assert simulate(load_content(content), u).output.tolist() == [[-1, 1], [1, -1]]


def test_cnnsim_parser_requires_ambiguous_initial_state(load_content):
    assert load_content(CNNSIM.replace("\t0\n", "\t0.3\n")).initial == "required"


def test_celnn_template_has_same_effect_on_image(load_content, rng):
    # celnn correlates, with white at +1 and zeros outside.
    white = rng.uniform(-1, 1, (1, 20))
    expected = np.sign(np.c_[0, white[:, :-1]] + 0.5 * white + 0.25 - 0.5)
    template = load_content(CELNN | {"initial_state": [[-0.5] * 20]})
    np.testing.assert_array_equal(-simulate(template, -white).output, expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VERSION_1[:60], "line 4"),
        (VERSION_1.replace(": 1,", ": 3,"), "upgrade"),
        (VERSION_1.replace("boundary", "boundry"), "did you mean 'boundary'"),
        (VERSION_1.replace('"name": "sample"', '"z": 1'), "'z' is duplicated"),
        (VERSION_1.replace("-0.25", "NaN"), "z must contain finite numbers .* but got nan"),
        ({"A": 1, "z": 0}, "'B' is missing"),
        ({"format": "other"}, "its format is 'other'"),
        (VERSION_1.replace('"sample"', "5"), "name must be a string, but got 5"),
        (VERSION_1.replace("sample", r"\ud800"), "name must be valid Unicode"),
        ('{"steps": [' * 200 + '{"A": 1, "B": 1, "z": 0}' + "]}" * 200, "nested at most 32 deep"),
        ([1, 2], "one JSON object"),
        ("[" * 100_000, "while decoding a JSON array"),
        (CNNSIM.replace("0 0 2", "0 0 2,5"), "line 2, A must contain numbers .* but got '2,5'"),
        (CNNSIM.replace("0 0 2", "0 2"), "line 1, A must have 9 numbers, but got 8"),
        (CNNSIM.replace("Constant", "Mirror"), "line 14"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", "neither JSON nor"),
        ("", "neither JSON nor"),
        (CELNN | {"boundary": "reflect"}, "boundary must be"),
        (CELNN | {"bias": [[1, 2]]}, "bias must be one number, but got a map"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_file_error_names_field_or_line(load_content, content, message):
    with pytest.raises(CennError, match=message):
        load_content(content)


def test_layered_template_round_trips(load_content, rng, tmp_path):
    strided = LayeredTemplate(None, rng.normal(size=(2, 4, 3, 2)), [1 / 3, 0], stride=2)
    for template in strided, *map(load_template, ["autowaves", "three_cell_chaos"]):
        template.save(tmp_path / "t.json")
        assert load_template(tmp_path / "t.json") == template
    assert load_content({"a": [[[[0, 1], [2, 3]]]], "z": [0, 0]}).A[0, 0, 1, 0] == 2


def test_only_added_fields_raise_format_version(tmp_path):
    plain, path = load_template("edge"), tmp_path / "t.json"
    timed = plain.replace(C=0.5, tau=2, B_delayed=[[1, 0, 0]], delay=0.3, dt=0.1, method="heun")
    cases = [
        (Chain([plain, Chain([plain])]), 1),
        (load_template("autowaves").replace(tau=[1, 1]), 1),
        (Chain([plain, Chain([timed])]), 2),
        (LayeredTemplate.of(timed), 2),
        (LayeredTemplate.of(load_template("median")), 2),
        (LayeredTemplate(None, None, [0, 0], C=np.ones((1, 1, 2, 2)), tau=[1, 2]), 2),
    ]
    for template, version in cases:
        template.save(path)
        assert json.loads(path.read_text())["version"] == version
        assert load_template(path) == template


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
NAMES = "A B z A2 initial boundary duration nonlinear steps repeat points weights name version"
NAMES += " C tau A_delayed B_delayed delay dt method"
KEYS = st.sampled_from([*NAMES.split(), "bias", "feedback", "initial_state", "boundary_value"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200)
@given(
    base=st.sampled_from([json.loads(VERSION_1), CELNN, {}]),
    changes=st.dictionaries(KEYS, VALUES, max_size=2),
)
def test_fuzzed_json_raises_cenn_error_or_round_trips(
    load_content, tmp_path_factory, base, changes
):
    try:
        template = load_content(base | changes)
    except CennError:
        reject()  # Hypothesis fails the test if too few examples reach the assertion.
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    template.save(path)
    assert load_template(path) == template


@settings(max_examples=100)
@given(start=st.integers(0, len(CNNSIM)), length=st.integers(0, 9), insertion=st.binary(max_size=4))
def test_fuzzed_cnnsim_file_raises_cenn_error_or_loads(load_content, start, length, insertion):
    try:
        template = load_content(
            CNNSIM[:start].encode() + insertion + CNNSIM[start + length :].encode()
        )
    except CennError:
        reject()  # Hypothesis fails the test if too few examples reach the assertion.
    assert template.radius == 1
