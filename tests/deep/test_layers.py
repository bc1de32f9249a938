"""Forward passes against NumPy and SciPy reference implementations."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import ndimage, special

import deep
from cenn.errors import CennError
from deep import BatchNorm, Conv2d, Dense, MaxPool2d, ReLU, Sequential


@pytest.mark.parametrize(
    ("layer", "formula"),
    [
        (ReLU(), lambda x: np.maximum(x, 0)),
        (deep.Saturation(), lambda x: (abs(x + 1) - abs(x - 1)) / 2),
        (deep.Sigmoid(), special.expit),
        (deep.Tanh(), np.tanh),
        (deep.ELU(0.5), lambda x: np.where(x > 0, x, 0.5 * np.expm1(np.minimum(x, 0)))),
        (deep.LeakyReLU(0.125), lambda x: np.maximum(x, x / 8)),
        (deep.PReLU(7), lambda x: np.maximum(x, x / 4)),
        (deep.Softmax(), lambda x: special.softmax(x, axis=-1)),
        (deep.Standardize(np.arange(7), 2), lambda x: (x - np.arange(7)) / 2),
        (deep.GlobalAvgPool2d(), lambda x: x.mean(axis=(1, 2))),
        (deep.Upsample(2, "nearest"), lambda x: x.repeat(2, 1).repeat(2, 2)),
        (
            deep.Upsample(3),
            lambda x: ndimage.zoom(x, (1, 3, 3, 1), None, 1, "nearest", grid_mode=True),
        ),
        (deep.Parallel(ReLU(), Sequential()), lambda x: np.concatenate([x.clip(0), x], -1)),
        (deep.Residual(deep.Tanh(), shortcut=ReLU()), lambda x: np.tanh(x) + x.clip(0)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_forward_matches_formula(layer, formula, rng):
    x = 3 * rng.standard_normal((2, 5, 3, 7))
    x.flat[:2] = 1e4, -1e4
    np.testing.assert_allclose(layer.forward(x), formula(x), atol=1e-9)


@given(st.tuples(*[st.integers(1, 11)] * 3), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_pooling_matches_sliding_window(shape, size, stride, is_padded):
    padding = size // 2 * is_padded
    assume(min(shape[:2]) + 2 * padding >= size)
    x = np.random.default_rng(0).standard_normal((2, *shape))
    padded = np.pad(x, [(0, 0), *[(padding, padding)] * 2, (0, 0)], constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
    for layer_class, reduce in (MaxPool2d, np.nanmax), (deep.AvgPool2d, np.nanmean):
        expected = reduce(windows[:, ::stride, ::stride], axis=(4, 5))
        np.testing.assert_allclose(
            layer_class(size, stride, padding).forward(x), expected, atol=1e-12
        )


@pytest.mark.parametrize("layer_class", [deep.RNN, deep.LSTM])
@pytest.mark.parametrize(("batch_size", "hidden"), [(1, 35), (5, 3), (110, 16), (1, 300), (3, 261)])
def test_recurrent_layer_matches_reference(layer_class, batch_size, hidden, rng):
    sequence_layer, last_step_layer = (
        layer_class(3, hidden, sequences).initialize(0).astype(float) for sequences in (True, False)
    )
    x, outputs = rng.standard_normal((batch_size, 6, 3)), []
    output = cell_state = np.zeros((batch_size, hidden))
    for step in x.swapaxes(0, 1):
        sums = np.hstack([output, step]) @ sequence_layer.weight.value + sequence_layer.bias.value
        if layer_class is deep.LSTM:
            i, f, g, o = np.hsplit(sums, 4)
            cell_state = special.expit(f) * cell_state + special.expit(i) * np.tanh(g)
        output = (
            special.expit(o) * np.tanh(cell_state) if layer_class is deep.LSTM else np.tanh(sums)
        )
        outputs.append(output)
    for training in False, True:
        np.testing.assert_allclose(
            sequence_layer.forward(x, training), np.stack(outputs, 1), atol=1e-12
        )
        np.testing.assert_allclose(last_step_layer.forward(x, training), output, atol=1e-12)


def test_batch_norm_statistics_are_accurate_for_large_mean(rng):
    x = (1000 + [1, 2, 3] * rng.standard_normal((500, 100, 3))).astype(np.float32)
    norm, x64 = BatchNorm(3, momentum=1), x.astype(float)
    expected = (x64 - x64.mean(axis=(0, 1))) / x64.std(axis=(0, 1))
    np.testing.assert_allclose(norm.forward(x, training=True), expected, atol=1e-3)
    np.testing.assert_allclose(norm.variance.value, x64.var(axis=(0, 1), ddof=1), rtol=1e-4)
    np.testing.assert_allclose(norm.forward(x[:1]), expected[:1], atol=1e-3)


def test_dropout_is_unbiased_uncorrelated_and_disabled_in_prediction():
    layer, x = deep.Dropout(0.4), np.ones((400, 512))
    first, second = layer.forward(x, training=True), layer.forward(x, training=True)
    assert set(np.unique(first)) == {0, 1 / 0.6}
    assert abs(first.mean() - 1) < 0.01
    for other in second, *(np.roll(first, shift) for shift in (1, 4, 8, 512)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
    assert (layer.forward(x) == x).all()


@pytest.mark.parametrize("training", [False, True])
def test_fused_layers_match_separate_layers(training, rng):
    first = [Conv2d(3, 5, 2), BatchNorm(5), ReLU(), MaxPool2d(2), Dense(5, 4), deep.Saturation()]
    body = [Conv2d(4, 4, 1), BatchNorm(4)]
    net = Sequential(*first, deep.Residual(*body), ReLU()).astype(float)
    for parameter in net.named_parameters().values():
        parameter.value = rng.uniform(-parameter.trainable, 1, parameter.shape)
    x = y = rng.standard_normal((2, 7, 9, 3))
    for layer in first:
        y = layer.forward(y, training)
    expected = np.maximum(y + body[1].forward(body[0].forward(y), training), 0)
    np.testing.assert_allclose(net.forward(x, training), expected, atol=1e-12)


@given(*[st.tuples(st.integers(1, 5), st.integers(1, 5))] * 2, st.integers(1, 3), st.integers(0, 2))
def test_same_padding_matches_scipy(shape, size, stride, border_index):
    border, mode = [("zeros", "constant"), ("edge", "nearest"), ("wrap", "wrap")][border_index]
    layer = Conv2d(1, 1, size, stride, "same", border=border).astype(float)
    x = np.random.default_rng(0).standard_normal((1, *shape, 1))
    y, taps = layer(x)[0, ..., 0], layer.weight.value[..., 0, 0]
    origin = [length % 2 - 1 for length in size]
    expected = ndimage.correlate(x[0, ..., 0], taps, mode=mode, origin=origin)
    np.testing.assert_allclose(y, expected[::stride, ::stride], atol=1e-9)
    assert deep.check_gradients(layer, x, samples=4) < 1e-6


def test_same_padding_preserves_size_with_dilation_and_pooling():
    dilated = [Conv2d(1, 1, size, padding="same", dilation=(2, 3)) for size in (2, 3)]
    net = Sequential(*dilated, MaxPool2d((3, 5), 1, "same"))
    assert net(np.ones((2, 4, 5, 1))).shape == (2, 4, 5, 1)


def test_network_supports_calls_indexing_and_slicing(rng):
    dense, inner = Dense(3, 4), Dense(4, 4)
    net = Sequential(dense, ReLU(), deep.Residual(inner), deep.Parallel(ReLU(), inner))
    x = rng.integers(-9, 9, (5, 3))
    assert np.array_equal(net(x), net.predict(x))
    assert len(net) == 4 and net[0] is dense and net[2][0] is net[-1][1] is inner
    assert list(net) == list(net.layers)
    np.testing.assert_allclose(net[:2].predict(x), (x @ dense.weight.value).clip(0), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["layers.0.weight", "layers.0.bias", "layers.1.mean"])
@pytest.mark.parametrize(
    "get_reference", [None, lambda value: value, np.ravel], ids=["none", "array", "view"]
)
def test_prediction_reflects_in_place_weight_changes(dtype, name, get_reference, rng):
    net = Sequential(Conv2d(16, 16, 3), BatchNorm(16)).initialize().astype(dtype)
    x, parameter = rng.standard_normal((1, 20, 20, 16)), net.named_parameters()[name]
    reference = get_reference and get_reference(parameter.value)
    before = net.predict(x)
    (reference if get_reference else parameter.value)[...] += 1
    expected = net[1].forward(net[0].forward(x))
    assert abs(expected - before).max() > 0.5
    np.testing.assert_allclose(net.predict(x), expected, atol=1e-2)
    np.testing.assert_allclose(net[:1].predict(x), net[0].forward(x), atol=1e-2)


def test_weights_are_packed_once_per_predict_call_or_predictor(rng, monkeypatch):
    net, x = Sequential(Conv2d(2, 2, 3), BatchNorm(2)), rng.standard_normal((3, 4, 4, 2))
    calls, make_filter = [], Conv2d.make_filter
    monkeypatch.setattr(
        Conv2d, "_prepare_weights", lambda *args: calls.append(args) or make_filter(*args)
    )
    predictor = net.compile()
    for model, expected_call_count in (net, 1), (net, 2), (predictor, 3), (predictor, 3):
        model.predict(x, batch_size=1)
        assert len(calls) == expected_call_count


def test_initial_weights_have_documented_variance():
    for name, variance in ("he", 2 / (9 * 40)), ("glorot", 2 / (9 * 100)):
        weight = Conv2d(40, 60, 3, initial=name).initialize(0).weight.value
        assert weight.var() == pytest.approx(variance, rel=0.05)


def test_standardize_centres_data_with_a_constant_channel(rng):
    x = rng.random((50, 3)) * [255, 1, 0] + 0.1
    y = deep.Standardize.of(x).forward(x)
    np.testing.assert_allclose([y.mean(0), y.std(0)], [[0, 0, 0], [1, 1, 0]], atol=1e-9)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (Dense(4, 2), (2, 5), r"Layer 1: Dense\(4, 2\) expects shape \(..., 4\).*\(2, 5\)"),
        (Conv2d(3, 2, 3), (2, 3, 8, 8), r"Conv2d.*\(N, H, W, 3\).*\(2, 3, 8, 8\)"),
        (Conv2d(3, 2, 5), (2, 4, 8, 3), r"at least \(5, 5\).*\(2, 4, 8, 3\)"),
        (MaxPool2d(3), (2, 2, 8, 3), r"MaxPool2d.*\(3, 3\).*\(2, 2, 8, 3\)"),
        (deep.LSTM(1, 2), (2, 9), r"LSTM.*\(N, T, 1\).*\(2, 9\)"),
        (BatchNorm(3), (2, 4), r"BatchNorm.*3\).*\(2, 4\)"),
        (deep.Residual(Dense(4, 2)), (2, 4), r"Residual.*\(2, 2\).*\(2, 4\)"),
        (deep.Parallel(MaxPool2d(2), ReLU()), (1, 2, 2, 1), r"\(1, 1, 1, 1\), \(1, 2, 2, 1\)"),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_shape_error_names_layer_and_both_shapes(layer, shape, message, training):
    with pytest.raises(deep.ShapeError, match=message):
        Sequential(deep.Dropout(), layer).forward(np.ones(shape, np.float32), training)


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: Dense(0, 2),
        lambda: Dense(2.5, 2),
        lambda: Dense((2, 2), 2),
        lambda: Conv2d(1, 1, 3, stride=0),
        lambda: Conv2d(1, 1, 3, padding=-1),
        lambda: Conv2d(1, 1, 3, border="mirror"),
        lambda: Conv2d(1, 1, 3, padding="full"),
        lambda: MaxPool2d(2, padding=2),
        lambda: MaxPool2d(2, padding="same"),
        lambda: ReLU()(np.ma.masked_less([[1, -1]], 0)),
        lambda: ReLU()([[1], [1, 2]]),
        lambda: deep.Dropout(1),
        lambda: Sequential([ReLU()]),
        lambda: Sequential(ReLU),
        lambda: ReLU().backward(np.ones((1, 1))),
    ],
)
def test_invalid_arguments_raise_cenn_error(invalid_call):
    with pytest.raises(CennError, match=r"^[A-Z\[<].*\.$"):
        invalid_call()
