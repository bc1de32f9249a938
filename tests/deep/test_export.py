"""Exported models, run by ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cenn
import deep
from cenn import LayeredTemplate
from cenn.edges import load_model, model_names
from cenn.edges.learned import Channel, LearnedModel
from cenn.network import Network, Stage, save_network
from deep import BatchNorm, Conv2d, Dense, MaxPool2d, ReLU, Sequential
from deep.export import to_onnx
from deep.layers.builtin import BUILTIN_LAYERS

IMAGE = np.asarray(Image.open(Path(__file__).parents[2] / "datasets/samples/coffee.jpg"))
IMAGE_SHAPE, SEQUENCE_SHAPE, VECTOR_SHAPE = (3, 7, 10, 4), (3, 5, 4), (3, 4)


def make_runner(model):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(None, {model.graph.input[0].name: np.float32(x)})[0]


def compute_strengths(run_model, *rgb_images):
    return run_model(np.stack(rgb_images).transpose(0, 3, 1, 2))[:, 0]


@pytest.mark.parametrize("name", sorted(set(model_names()) - {"classic"}))
def test_exported_builtin_model_matches_at_any_size(name):
    run_model = make_runner(to_onnx(name))
    for height, width in (1, 1), (1, 9), (8, 1), (2, 3), (17, 5), (64, 96), (67, 131):
        crops = [IMAGE[top:, 100:][:height, :width] for top in (0, 90)]
        expected = [cenn.detect_edges(crop, name, thin=False, size="full") for crop in crops]
        np.testing.assert_allclose(
            compute_strengths(run_model, *np.divide(crops, 255)), expected, atol=1e-3
        )
    assert np.max(expected) > 0.3


@pytest.mark.parametrize("name", sorted(set(model_names()) - {"classic"}))
def test_exported_builtin_model_of_fixed_size_has_no_shape_arithmetic(name):
    model, crop = to_onnx(name, (35, 66)), IMAGE[:35, 100:166]
    assert not {"Shape", "Range", "Mod"} & {node.op_type for node in model.graph.node}
    (actual,) = compute_strengths(make_runner(model), crop / 255)
    expected = cenn.detect_edges(crop, name, thin=False, size="full")
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_exported_second_order_model_matches_on_saturated_colours(rng):
    rgb_image = np.kron(rng.integers(2, size=(9, 9, 3)), np.ones((12, 12, 1))).astype(np.float32)
    (actual,) = compute_strengths(make_runner(to_onnx("second-order")), rgb_image)
    np.testing.assert_allclose(actual, load_model("second-order").strength(rgb_image), atol=1e-3)


def test_exported_learned_model_matches_with_second_order_feedback(rng):
    A, B, A2, B2 = (rng.normal(size=(3,) * rank) for rank in (2, 2, 4, 4))
    weights = {"A2": A2 / 1000, "B2": B2 / 9, "initial": 0, "boundary": "zero_flux"}
    model = LearnedModel((Channel("red-green", 2),), (cenn.Template(A / 30, B, 0.1, **weights),))
    rgb_image = rng.random((9, 12, 3), np.float32)
    (actual,) = compute_strengths(make_runner(to_onnx(model)), rgb_image)
    np.testing.assert_allclose(actual, model.strength(rgb_image), atol=1e-3)


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 2]),
    st.sampled_from([-1.0, 0.3, "zero_flux", "periodic"]),
    st.sampled_from([1.0, 0.5]),
    st.sampled_from([-1.0, 0.2, "input"]),
)
def test_exported_network_matches_for_every_stage_type(
    size, stride, last_stride, boundary, dt, initial
):
    rng = np.random.default_rng(0)

    def make_stage(
        name, source, feedback, control, inputs=2, layers=2, stride=1, initial=0.0, **stage_options
    ):
        A, B = (
            rng.normal(size=(filter_size, filter_size, count, layers)) / (filter_size * count)
            if filter_size
            else None
            for filter_size, count in ((feedback, layers), (control, inputs))
        )
        template = LayeredTemplate(A, B, rng.normal(size=layers) / 4, initial, boundary, stride)
        return Stage(name, template, source, 2, dt, **stage_options)

    network = Network(
        [
            make_stage("a", "picture", 0, 2 + stride, inputs=3, stride=stride),
            make_stage("b", "a", 3, 0, initial=initial, shrinks=True),
            make_stage("c", "b", 3, 1, initial=initial, shrinks=True),
            make_stage("d", "c", 5, 3, shrinks=True),
            make_stage("e", "a", 1, 0, initial=initial, bias="d"),
            make_stage("f", "e", 0, 3, layers=1, shrinks=stride < last_stride),
            make_stage("g", "picture", 3, last_stride, 3, 1, last_stride, bias="f"),
        ]
    )
    rgb_image = rng.random((*size, 3), np.float32)
    (actual,) = compute_strengths(make_runner(to_onnx(network)), rgb_image)
    np.testing.assert_allclose(actual, network.strength(rgb_image), atol=1e-4)


ANY_RANK_LAYERS = [
    Dense(4, 3),
    Dense(4, 3, bias=False),
    BatchNorm(4),
    deep.Standardize([1, 2, 3, 4], 2),
    deep.Standardize(1, 2),
    ReLU(),
    deep.LeakyReLU(0.2),
    deep.PReLU(),
    deep.PReLU(4),
    deep.ELU(0.5),
    deep.Sigmoid(),
    deep.Tanh(),
    deep.Softmax(),
    deep.Saturation(),
    deep.Dropout(),
    deep.Flatten(),
    Sequential(),
    deep.Residual(Dense(4, 4), ReLU()),
    deep.Residual(Dense(4, 2), shortcut=Dense(4, 2)),
    deep.Parallel(ReLU(), Dense(4, 2)),
]
IMAGE_LAYERS = [
    Conv2d(4, 2, (3, 2), stride=(1, 2), padding=(2, 0), dilation=(2, 1), bias=False),
    Conv2d(4, 2, 3, padding=(1, 2), border="edge"),
    Conv2d(4, 2, 3, padding=(9, 1), border="wrap"),
    Conv2d(4, 2, 2, padding="same"),
    *(
        layer_class(*settings)
        for layer_class in (MaxPool2d, deep.AvgPool2d)
        for settings in [(2,), (3, 2, 1), (2, 2, 0, True), (3, (2, 4), 1, True), (2, 2, 1, True)]
    ),
    deep.GlobalAvgPool2d(),
    deep.Upsample((2, 3)),
    deep.Upsample((3, 7), "nearest"),
    deep.Cellular(4, 3),
    deep.Cellular(4, 4, dt=0.5, control=0, boundary="periodic"),
    deep.Cellular(4, 2, feedback=0, control=4, stride=2, boundary="zero_flux"),
]
SEQUENCE_LAYERS = [
    layer_class(4, 6, sequences)
    for layer_class in (deep.LSTM, deep.RNN)
    for sequences in (True, False)
]
CASES = [
    *(
        (layer, shape)
        for layer in ANY_RANK_LAYERS
        for shape in (VECTOR_SHAPE, SEQUENCE_SHAPE, IMAGE_SHAPE)
    ),
    *((layer, IMAGE_SHAPE) for layer in IMAGE_LAYERS),
    *((layer, SEQUENCE_SHAPE) for layer in SEQUENCE_LAYERS),
]


@pytest.mark.parametrize(("layer", "shape"), CASES, ids=repr)
def test_exported_layer_matches_forward(layer, shape, rng):
    for name, parameter in layer.named_parameters().items():
        parameter.value = rng.uniform(0.1 if name == "variance" else -0.5, 0.5, parameter.shape)
    x = 2 * rng.standard_normal(shape)
    np.testing.assert_allclose(make_runner(to_onnx(layer, shape[1:]))(x), layer(x), atol=1e-4)


def test_cases_cover_every_public_layer():
    public = [getattr(deep, name) for name in deep.__all__]
    layer_classes = {
        layer_class for layer_class in public if layer_class in BUILTIN_LAYERS.values()
    }
    assert layer_classes == {type(layer) for layer, _ in CASES}


@pytest.mark.parametrize(
    ("net", "shapes"),
    [
        (deep.resnet(3, width=1 / 16, depths=(1, 1)), [(2, 16, 16, 3), (1, 21, 9, 3)]),
        (Sequential(Dense(2, 3), deep.LSTM(3, 5), Dense(5, 1)), [(2, 1, 2), (3, 8, 2)]),
        (Sequential(BatchNorm(2), Dense(2, 3)), [(1, 2), (5, 2)]),
    ],
)
def test_exported_network_has_dynamic_sizes(net, shapes, rng):
    run_model = make_runner(to_onnx(net))
    for x in map(rng.standard_normal, shapes):
        np.testing.assert_allclose(run_model(x), net.predict(x), atol=1e-4)


def test_export_rejects_custom_layer_by_name():
    class CustomClip(ReLU):
        bounds = (-0.5, 2.0)

    with pytest.raises(cenn.CennError, match="layer CustomClip cannot be exported"):
        to_onnx(Sequential(Dense(2, 2), deep.Residual(CustomClip())))


def test_export_command_writes_models_and_reports_errors(cli, tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    net = Sequential(deep.Flatten(), Dense(768, 2))
    net.metadata = {"classes": ["cat", "dog"], "size": 16}
    net.save("pets")
    save_network(load_model("multilayer"), "network.safetensors")
    for name in "pets", "network.safetensors", "first-order":
        assert cli("export", name, "-o", f"{name}.onnx").status == 0
    model, x = onnx.load("pets.onnx"), rng.random((2, 16, 16, 3))
    assert {entry.key: json.loads(entry.value) for entry in model.metadata_props} == net.metadata
    np.testing.assert_allclose(make_runner(model)(x), net.predict(x), atol=1e-4)

    Path("truncated.safetensors").write_bytes(Path("pets").read_bytes()[:-9])
    for arguments, message in {
        "pets -o pets.onnx": "--overwrite",
        "pets -o pets --overwrite": "end in .onnx",
        "classic -o new.onnx": "classic, cannot be exported",
        "nothing -o new.onnx": "no model or file named 'nothing'",
        "truncated.safetensors -o new.onnx": "truncated.safetensors",
        "pets -o new.onnx --shape 8,8,3": "Dense(768, 2) expects",
        "pets -o new.onnx --shape big": "--shape must be comma-separated integers",
        "first-order -o new.onnx --shape 3,8,8": "must be H,W or H,W,3",
    }.items():
        result = cli("export", *arguments.split())
        assert result.status and message in result.err and not Path("new.onnx").exists()
