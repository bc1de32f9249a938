"""Every backward pass against finite differences, in float64 and on odd shapes."""

import numpy as np
import pytest

import deep
from deep import BatchNorm, Conv2d, Dense, MaxPool2d, ReLU, Sequential

IMAGE_SHAPE, SEQUENCE_SHAPE, VECTOR_SHAPE = (3, 7, 9, 5), (7, 4, 5), (3, 5)
ACTIVATIONS = [
    deep.ReLU(),
    deep.Saturation(),
    deep.Sigmoid(),
    deep.Tanh(),
    deep.ELU(0.7),
    deep.LeakyReLU(0.1),
    deep.PReLU(),
    deep.PReLU(5),
    deep.Softmax(),
]
SHARED_LAYER = Conv2d(5, 5, 1)
CASES = [
    *((layer, IMAGE_SHAPE) for layer in ACTIVATIONS),
    *((Dense(5, 11), shape) for shape in (VECTOR_SHAPE, SEQUENCE_SHAPE)),
    *((BatchNorm(5), shape) for shape in ((1, 5), VECTOR_SHAPE, SEQUENCE_SHAPE, IMAGE_SHAPE)),
    (Conv2d(5, 3, (2, 3), stride=(2, 1), padding=(0, 2)), IMAGE_SHAPE),
    (Conv2d(5, 7, 3, stride=3, padding=1, dilation=2, bias=False), IMAGE_SHAPE),
    (Conv2d(5, 7, 1, stride=2), IMAGE_SHAPE),
    (Conv2d(5, 3, 2, padding=1, border="wrap"), IMAGE_SHAPE),
    (Conv2d(13, 11, 3, padding=1), (3, 11, 15, 13)),
    (Conv2d(13, 11, 3, padding=1, border="edge"), (3, 11, 15, 13)),
    (MaxPool2d(2), IMAGE_SHAPE),
    (MaxPool2d(3, 2, 1), IMAGE_SHAPE),
    (MaxPool2d(2, 3, ceil=True), IMAGE_SHAPE),
    (deep.AvgPool2d(2, ceil=True), IMAGE_SHAPE),
    (deep.AvgPool2d((3, 2), 1, 1), IMAGE_SHAPE),
    (deep.GlobalAvgPool2d(), IMAGE_SHAPE),
    (deep.Upsample((2, 3)), IMAGE_SHAPE),
    (deep.Upsample(2, "nearest"), IMAGE_SHAPE),
    (deep.Flatten(), IMAGE_SHAPE),
    (deep.Dropout(0.3), IMAGE_SHAPE),
    (deep.Standardize([1, 2, 3, 4, 5], 3), IMAGE_SHAPE),
    *(
        (layer_class(5, 7, sequences), SEQUENCE_SHAPE)
        for layer_class in (deep.RNN, deep.LSTM)
        for sequences in (False, True)
    ),
    (deep.LSTM(5, 19), (1, 3, 5)),
    (Sequential(deep.LSTM(5, 9, sequences=True), BatchNorm(9), deep.LSTM(9, 3)), SEQUENCE_SHAPE),
    (
        Sequential(Conv2d(5, 3, 2), deep.Saturation(), ReLU(), Dense(3, 4), deep.Saturation()),
        IMAGE_SHAPE,
    ),
    (Sequential(Conv2d(5, 3, 2), BatchNorm(3), ReLU(), MaxPool2d(2)), IMAGE_SHAPE),
    (Sequential(BatchNorm(5), deep.Saturation()), IMAGE_SHAPE),
    (Sequential(SHARED_LAYER, deep.Tanh(), SHARED_LAYER), IMAGE_SHAPE),
    (Sequential(deep.Residual(Conv2d(5, 5, 1), BatchNorm(5)), ReLU()), IMAGE_SHAPE),
    (deep.Residual(deep.Tanh(), Dense(5, 3), shortcut=Dense(5, 3)), VECTOR_SHAPE),
    (
        deep.Parallel(Conv2d(5, 2, 1), MaxPool2d(3, 1, 1), Sequential(Dense(5, 3), ReLU())),
        IMAGE_SHAPE,
    ),
]


@pytest.mark.parametrize(("layer", "shape"), CASES, ids=str)
def test_layer_gradient_matches_finite_differences(layer, shape, rng):
    assert deep.check_gradients(layer, rng.standard_normal(shape), samples=25) < 1e-6


def test_check_gradients_detects_small_error(rng):
    class InaccurateDense(Dense):
        def backward(self, gradient):
            result = super().backward(gradient)
            self.bias.grad *= 1.001
            return result

    assert deep.check_gradients(InaccurateDense(5, 3), rng.standard_normal(VECTOR_SHAPE)) > 1e-4


@pytest.mark.parametrize(
    ("loss", "draw_target"),
    [
        (deep.MeanSquaredError(), lambda rng: rng.random((3, 7, 5))),
        (deep.CrossEntropy(), lambda rng: rng.integers(5, size=(3, 7))),
        (deep.CrossEntropy(label_smoothing=0.1), lambda rng: rng.dirichlet(np.ones(5), (3, 7))),
        (deep.BinnedCrossEntropy(np.linspace(-1, 1, 6)), lambda rng: rng.normal(size=(3, 7))),
        (deep.BinaryCrossEntropy(), lambda rng: rng.random((3, 7, 5)) < 0.5),
        (deep.BinaryCrossEntropy(3), lambda rng: tuple(rng.random((2, 3, 7, 5)))),
    ],
)
def test_loss_gradient_matches_finite_differences(loss, draw_target, rng):
    prediction, target = 3 * rng.standard_normal((3, 7, 5)), draw_target(rng)
    steps = 1e-6 * np.eye(prediction.size).reshape(-1, *prediction.shape)
    differences = [
        loss(prediction + step, target)[0] - loss(prediction - step, target)[0] for step in steps
    ]
    np.testing.assert_allclose(
        loss(prediction, target)[1].ravel(), np.divide(differences, 2e-6), atol=1e-8
    )


@pytest.mark.parametrize("first_layer", [Conv2d(5, 3, 2), deep.Flatten()], ids=str)
def test_backward_parameters_matches_backward(first_layer, rng):
    net = Sequential(
        first_layer, ReLU(), deep.Flatten(), Dense(315 if not first_layer.parameters() else 144, 2)
    )
    x, gradient = rng.standard_normal(IMAGE_SHAPE), rng.standard_normal((3, 2))
    net.astype(np.float64).forward(x, training=True)
    net.backward(gradient)
    single_pass_gradients = [parameter.grad.copy() for parameter in net.parameters()]
    net.forward(x, training=True)
    net.backward_parameters(gradient)
    for parameter, expected in zip(net.parameters(), single_pass_gradients, strict=True):
        np.testing.assert_allclose(parameter.grad, 2 * expected)
