"""Files of every released format version reproduce the results that were saved with them."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.linalg import expm

import cenn
import deep
from cenn.files.versioned import validate_format
from cenn.network import load_network

FIXTURE_DIRECTORY = Path(__file__).with_name("version1")
RESULTS = load_file(FIXTURE_DIRECTORY / "results.safetensors")
IMAGE = RESULTS["picture"]


def test_version1_template_reproduces_results():
    result = cenn.simulate(
        cenn.load_template(FIXTURE_DIRECTORY / "template.json"), cenn.to_cells(IMAGE)
    )
    np.testing.assert_allclose(result.output, RESULTS["template"], atol=1e-4)


@pytest.mark.parametrize(
    ("file", "result"), [("edge-model.json", "edge_model"), ("network.safetensors", "network")]
)
def test_version1_edge_detector_reproduces_results(file, result):
    edges = cenn.detect_edges(IMAGE, FIXTURE_DIRECTORY / file, thin=False)
    np.testing.assert_allclose(edges, RESULTS[result], atol=1e-4)


def test_version2_network_reproduces_results():
    network = load_network(FIXTURE_DIRECTORY.with_name("version2") / "network.safetensors")
    assert (network.working_pixels, network.mask_threshold, network.sharp) == (160_000, 0.55, True)
    edges = cenn.detect_edges(IMAGE, network, thin=False)
    np.testing.assert_allclose(edges, RESULTS["network"], atol=1e-4)


def test_version1_layered_template_matches_closed_form():
    template = cenn.load_template(FIXTURE_DIRECTORY / "layered-template.json")
    state = cenn.simulate(template, np.zeros((2, 2, 2))).state
    expected = expm(3 * np.array([[-0.1, -2], [2, -0.1]])) @ [0.1, 0.1]  # No cell saturates.
    np.testing.assert_allclose(state[0, 0], expected, atol=1e-4)


def test_version2_template_matches_closed_form():
    template = cenn.load_template(FIXTURE_DIRECTORY.with_name("version2") / "template.json")
    # Two Euler steps of 2 dx/dt = -x / 2 + 1.5 + y(t - 3), where the delayed output is still 0.5.
    assert cenn.simulate(template, [[1.0]]).state[0, 0] == 4 - 3.5 * (1 - 1 / 8) ** 2


def test_version2_layered_template_matches_closed_form():
    template = cenn.load_template(FIXTURE_DIRECTORY.with_name("version2") / "layered-template.json")
    result = cenn.simulate(template, np.zeros((2, 2)))
    expected = expm(3 * np.array([[-0.1, -2], [1, -0.05]])) @ [2, 2]
    np.testing.assert_allclose(result.output[0, 0], np.tanh(expected), atol=1e-4)


def test_version1_deep_model_reproduces_results():
    logits = deep.load(FIXTURE_DIRECTORY / "deep.safetensors").predict(
        IMAGE[None] / np.float32(255)
    )
    np.testing.assert_allclose(logits, RESULTS["deep"], atol=1e-5)


def test_validate_format_accepts_only_released_versions():
    def validate_header(format, version):
        return validate_format({"format": format, "version": version}, "ours", 2, "one of ours")

    assert [validate_header("ours", version) for version in (1, "2")] == [1, 2]
    with pytest.raises(cenn.CennError, match=r"version is 3.*upgrade cenn"):
        validate_header("ours", 3)
    with pytest.raises(cenn.CennError, match="not one of ours"):
        validate_header("theirs", 1)
