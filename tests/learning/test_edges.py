import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import color

import cenn
from cenn.edges import load_model
from cenn.edges.learned import COLOURS, DIFFUSION, Channel, compute_channel_cells
from cenn.edges.registry import MODEL_DIRECTORY
from cenn.errors import CennError
from cenn.learning import learn_edge_model
from tests.convergence.tasks import make_scene

SHIPPED = ["first-order", "second-order"]
RECURRENT = Path(__file__).parents[1] / "files" / "version1" / "edge-model.json"
UNDIFFUSED = [Channel(colour, 0) for colour in COLOURS]


def test_colour_channels_correlate_with_cielab(rng):
    image = rng.random((20, 20, 3), np.float32)
    actual, lab = (
        compute_channel_cells(image, UNDIFFUSED),
        np.moveaxis(color.rgb2lab(image), -1, 0),
    )
    for actual_channel, expected_channel in zip(actual, [-lab[0], lab[1], lab[2]], strict=True):
        assert np.corrcoef(actual_channel.ravel(), expected_channel.ravel())[0, 1] > 0.995


@given(st.integers(1, 40), st.integers(1, 70))
def test_diffusion_matches_simulator(height, width):
    image = np.random.default_rng(0).random((height, width, 3), np.float32)
    plain, *diffused = compute_channel_cells(image, [Channel("darkness", n) for n in (0, 6, 28)])
    for steps, actual in zip((6, 28), diffused, strict=True):
        expected = cenn.simulate(DIFFUSION, plain, t_end=steps, dt=1, method="euler").output
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("name", [*SHIPPED, RECURRENT])
def test_layer_reaches_simulator_steady_state(name, rng):
    model, (image, _) = load_model(name), make_scene(rng)
    first, *others = zip(model.templates, compute_channel_cells(image, model.channels), strict=True)
    bias = sum(cenn.simulate(template, u, dtype="float64").state for template, u in others)
    expected = cenn.simulate(*first, bias=bias, dtype="float64")
    assert expected.settled
    np.testing.assert_allclose(model.compute_state(image), expected.state, atol=0.02)


@pytest.mark.parametrize("name", [*SHIPPED, RECURRENT])
def test_crop_is_exact_beyond_read_radius(name, rng):
    model, image = load_model(name), rng.random((90, 100, 3), np.float32)
    crop, reach = model.strength(image[7:, 13:].copy()), model.reach
    np.testing.assert_array_equal(
        crop[reach:, reach:], model.strength(image)[7 + reach :, 13 + reach :]
    )


@pytest.mark.parametrize("name", SHIPPED)
@given(st.tuples(*[st.integers(0, 255)] * 3))
def test_blank_image_has_no_edges(name, colour):
    assert not cenn.detect_edges(np.full((9, 9, 3), colour, np.uint8), name, thin=False).any()


def test_requested_feedback_is_kept_and_saved(rng, tmp_path):
    image, ground_truth = make_scene(rng)
    model, fit = learn_edge_model([image], [ground_truth], feedback="full", epochs=10)
    assert model.templates == fit.templates
    assert fit.template.A.any()
    assert fit.template.A2.any()
    model.save(tmp_path / "mine.json")
    saved = cenn.detect_edges(image, tmp_path / "mine.json")
    np.testing.assert_array_equal(saved, cenn.detect_edges(image, model))


def test_feedback_without_score_gain_is_dropped():
    halves = np.tile(np.arange(64) >= 32, (64, 1))
    ground_truth = halves & ~np.roll(halves, 1, axis=1)
    model, fit = learn_edge_model([np.uint8(200) * halves], [ground_truth], epochs=10)
    assert fit.template.A.any()
    assert not model.templates[0].A.any()
    assert model.reach < model.with_templates(*fit.templates).reach


def test_large_image_is_learned_in_tiles(rng):
    image, ground_truth = make_scene(rng)
    wide = (
        np.pad(image, ((0, 0), (1400, 0), (0, 0)), "edge"),
        np.pad(ground_truth, ((0, 0), (1400, 0))),
    )
    model, _ = learn_edge_model(wide[:1], wide[1:], epochs=15)
    assert (
        cenn.score_edges([cenn.detect_edges(image, model)], [ground_truth], tolerance=0.03).ods
        > 0.7
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"truths": [np.eye(60, 64, dtype=bool)]},
            "Image 0 is 64×64, but its ground truth is 64×60",
        ),
        ({"truths": []}, "as many truths"),
        ({"truths": [np.zeros((64, 64), bool)]}, "no edge"),
        ({"images": [], "truths": []}, "one or more"),
        ({"images": "photos"}, "lists of arrays"),
        ({"rule": "perceptron"}, "plain, lms"),
        ({"rate": 0}, "rate must be"),
        ({"channels": ["darkness"]}, "pairs of a colour"),
    ],
)
def test_invalid_arguments_raise(arguments, message, rng):
    image, ground_truth = make_scene(rng)
    with pytest.raises(CennError, match=message):
        learn_edge_model(**{"images": [image], "truths": [ground_truth]} | arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields.update(version=2), "version is 2"),
        (lambda fields: fields.pop("floor"), "'floor' is missing"),
        (lambda fields: fields.update(half="1"), "wrong type"),
        (lambda fields: fields.update(channels=[]), "from 1 to 32"),
        (lambda fields: fields["channels"][0].update(diffusion=10**9), "from 0 to 400"),
        (lambda fields: fields["channels"][0].update(colour="pink"), "colour must be"),
        (lambda fields: fields["channels"][0]["template"].update(A=2), "feedback"),
        (lambda fields: fields["channels"][0]["template"].update(B=[[1]]), "3×3"),
    ],
)
def test_invalid_model_file_raises(change, message, tmp_path):
    fields = json.loads((MODEL_DIRECTORY / "second-order.json").read_text())
    change(fields)
    (tmp_path / "bad.json").write_text(json.dumps(fields))
    with pytest.raises(CennError, match=f"bad.json: .*{message}"):
        load_model(tmp_path / "bad.json")
