import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import cenn
from cenn import LayeredTemplate
from cenn.network import Network, Stage, load_network, save_network
from tests.network import reference


def make_small_network():
    rng = np.random.default_rng(1)

    def make_template(feedback_size, control_size, input_count, layer_count, **options):
        A, B = (
            rng.normal(0, 0.5 / size, (size, size, count, layer_count)).astype("f4")
            if size
            else None
            for size, count in ((feedback_size, layer_count), (control_size, input_count))
        )
        return LayeredTemplate(A, B, rng.normal(0, 0.1, layer_count).astype("f4"), **options)

    stages = [
        Stage("fine", make_template(0, 4, 3, 4, stride=2, boundary="zero_flux"), "picture"),
        Stage("coarse", make_template(3, 3, 4, 5, boundary=0.5), "fine", 2, 0.5, shrinks=True),
        Stage("later", make_template(3, 0, 5, 5, initial="input"), "coarse", steps=2),
        Stage("context", make_template(3, 1, 5, 2), "later", steps=1, shrinks=True),
        Stage("joined", make_template(0, 3, 4, 2), "fine", 2, 0.7, bias="context"),
        Stage("edges", make_template(0, 3, 2, 1), "joined"),
    ]
    return Network(stages, threshold=0.25, notes={"made": "at random"})


NETWORK = make_small_network()


@given(st.integers(2, 40), st.integers(2, 40))
def test_strength_matches_reference(height, width):
    rgb_image = np.random.default_rng(0).random((height, width, 3), np.float32)
    expected = reference.compute_strength(NETWORK, rgb_image)
    np.testing.assert_allclose(NETWORK.strength(rgb_image), expected, atol=1e-4)


def test_replayed_strength_matches_reference_for_each_image(rng):
    for rgb_image in rng.random((4, 70, 90, 3), np.float32):
        expected = reference.compute_strength(NETWORK, rgb_image)
        np.testing.assert_allclose(NETWORK.strength(rgb_image), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1)])
def test_strength_preserves_shape_of_single_row_or_column(shape, rng):
    strength = NETWORK.strength(rng.random((*shape, 3), np.float32))
    assert strength.shape == shape
    assert ((strength > 0) & (strength < 1)).all()


def test_cropping_affects_only_pixels_within_reach(rng):
    rgb_image, split_column, reach = rng.random((16, 160, 3), np.float32), 80, NETWORK.reach
    assert split_column % NETWORK.alignment == 0
    full_strength = NETWORK.strength(rgb_image)
    stitched_strength = np.hstack(
        [NETWORK.strength(part.copy()) for part in np.split(rgb_image, [split_column], 1)]
    )
    changed = np.flatnonzero(abs(stitched_strength - full_strength).max(axis=0) > 1e-5)
    assert split_column - reach <= changed[0] < split_column - reach / 2
    assert split_column + reach / 2 <= changed[-1] < split_column + reach


def test_save_and_load_round_trip_network(tmp_path):
    save_network(NETWORK, tmp_path / "net.safetensors")
    loaded = load_network(tmp_path / "net.safetensors")
    assert (loaded.stages, loaded.threshold) == (NETWORK.stages, 0.25)
    assert loaded.notes == {"made": "at random"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cenn-network", "other", "not a cellular network"),
        ('"steps": 2', '"steps": 1000000', "steps of coarse .* to 1,000"),
        ('"source": "coarse"', '"source": "edges"', "source of later"),
        ('"bias": "context"', '"bias": "fine"', "source of coarse"),
        ('"name": "edges"', '"name": "lost"', "damaged .*lost.z"),
        ('"threshold": 0.25', '"threshold": "high"', "threshold must be .* but got 'high'"),
        ("{", "[", "damaged"),
    ],
)
def test_load_network_rejects_corrupted_header(tmp_path, old, new, message):
    save_network(NETWORK, path := tmp_path / "net.safetensors")
    with safe_open(path, "numpy") as file:
        header = {name: text.replace(old, new) for name, text in file.metadata().items()}
    save_file(load_file(path), corrupted_path := tmp_path / "other.safetensors", header)
    with pytest.raises(cenn.CennError, match=f"other.safetensors: .*{message}"):
        load_network(corrupted_path)


@pytest.mark.parametrize("byte_count", [0, 7, 300, -1])
def test_load_network_rejects_truncated_file(tmp_path, byte_count):
    save_network(NETWORK, path := tmp_path / "net.safetensors")
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(cenn.CennError, match="damaged"):
        load_network(path)


def test_network_rejects_every_mutation():
    notes = {"held_out": ["a"], "scores": {"ods": 0.5}}
    network = NETWORK.replace(notes=notes)
    notes["scores"]["ods"] = 0
    assert network.notes == {"held_out": ("a",), "scores": {"ods": 0.5}}
    for record, name in (network, "threshold"), (network, "stages"), (network.stages[0], "steps"):
        with pytest.raises(AttributeError):
            setattr(record, name, 1)
    for mapping in network.notes, network.notes["scores"], network.scales:
        with pytest.raises(TypeError):
            mapping["ods"] = 1


def test_used_network_is_pickled_without_caches(rng):
    network, image = NETWORK.replace(notes={"a": {"b": 1}}), rng.random((20, 24, 3), np.float32)
    unused_size = len(pickle.dumps(network))
    strengths = [network.strength(image) for _ in range(3)]
    assert len(pickle.dumps(network)) == unused_size
    restored = pickle.loads(pickle.dumps(network))
    assert (restored, restored.notes) == (network, network.notes)
    np.testing.assert_array_equal(restored.strength(image), strengths[-1])


def test_strength_is_logistic_of_run(rng):
    for image in rng.random((3, 20, 24, 3), np.float32):
        expected = 1 / (1 + np.exp(-NETWORK.run(image)[..., 0]))
        np.testing.assert_allclose(NETWORK.strength(image), expected, atol=1e-5)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 3), (1, 2)])
def test_network_with_other_channel_counts_runs_but_is_no_edge_model(inputs, outputs, rng):
    B, image = rng.normal(size=(1, 1, inputs, outputs)), rng.random((5, 6, inputs), np.float32)
    network = Network([Stage("only", LayeredTemplate(None, B, np.zeros(outputs)), "picture")])
    np.testing.assert_allclose(network.run(image), (1 - 2 * image) @ B[0, 0] + 1, atol=1e-5)
    with pytest.raises(cenn.CennError, match="edge model must have 3 inputs"):
        network.strength(image)


@pytest.mark.parametrize("options", [{"tau": 2}, {"output": "tanh"}, {"method": "rk4"}])
def test_stage_refuses_template_fields_that_it_would_ignore(options):
    template = LayeredTemplate(None, np.ones((1, 1, 3, 1)), [0], **options)
    with pytest.raises(cenn.CennError, match=f"sets {min(options)}"):
        Stage("only", template, "picture")
