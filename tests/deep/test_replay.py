"""Small predictions and training steps are replayed, with the results of ordinary passes."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import deep
from cenn.kernels.runtime.buffers import allocate_array, recycling
from cenn.kernels.runtime.threads import call_listener, use_workers
from deep import Conv2d, Dense, ReLU, Sequential
from tests.deep.test_gradients import CASES

EXTRA_CASES = [
    (Dense(3000, 4, bias=False), (2, 3000)),  # The product is split along its depth.
    (deep.LSTM(3, 200, sequences=True), (2, 7, 3)),
    (Sequential(Conv2d(3, 96, 3), ReLU(), Conv2d(96, 96, 3), Conv2d(96, 1, 3)), (1, 18, 18, 3)),
    (deep.Cellular(3, 4), (1, 6, 6, 3)),
    (Sequential(Dense(3, 4).astype(float), Dense(4, 4)), (2, 3)),
]
NETWORK_CASES = [
    (deep.resnet(3, width=0.1, depths=(1, 2)), (2, 16, 16, 3)),
    (deep.googlenet(3, width=0.1), (2, 32, 32, 3)),
    (Conv2d(3, 4, 2, padding="same"), (2, 5, 5, 3)),
]


def count_kernel_calls(function):
    calls = []
    with call_listener.set(lambda *call: calls.append(call)):
        function()
    return len(calls)


def warm_up_network(net, x):
    for _ in range(4):
        net.predict(x)
    return net


@pytest.mark.parametrize(("layer", "shape"), CASES + EXTRA_CASES, ids=lambda value: str(value)[:40])
def test_replayed_prediction_matches_forward_for_new_inputs(layer, shape, rng):
    net = Sequential(copy.deepcopy(layer)).initialize()
    samples = rng.standard_normal((6, *shape))
    with use_workers(3):
        expected = [net(x).copy() for x in samples]
        for model in net, net.compile():
            np.testing.assert_array_equal([model.predict(x) for x in samples], expected)


def test_replay_is_one_call_and_requires_free_persistent_pool(rng):
    x = rng.standard_normal((1, 32, 32, 1))
    net = warm_up_network(deep.lenet().compile(), x)
    assert count_kernel_calls(lambda: net.predict(x)) == 1
    with recycling(keep=True):
        pooled_array = allocate_array((100, 100), np.dtype(float))
    assert count_kernel_calls(lambda: net.predict(x)) > 1
    del pooled_array
    assert count_kernel_calls(lambda: net.predict(x)) == 1


def test_predict_uses_current_weights_and_predictor_keeps_its_snapshot(rng):
    x = rng.standard_normal((4, 3), np.float32)
    net = warm_up_network(Sequential(Dense(3, 5), ReLU()), x)
    weight, bias = net[0].weight.value, net[0].bias.value
    predictor, sums = warm_up_network(net.compile(), x), x @ weight
    weight *= 2
    bias += 1
    np.testing.assert_allclose(net.predict(x), (2 * sums + 1).clip(0), atol=1e-5)
    for snapshot in predictor, pickle.loads(pickle.dumps(predictor)):
        np.testing.assert_allclose(snapshot(x), sums.clip(0), atol=1e-5)


def test_predictor_is_thread_safe(rng):
    net, samples = deep.lenet(), rng.standard_normal((40, 1, 32, 32, 1))
    with ThreadPoolExecutor(3) as executor:
        outputs = list(executor.map(net.compile(), samples))
    np.testing.assert_allclose(outputs, [net.predict(x) for x in samples], atol=1e-5)


def test_custom_layer_is_never_replayed():
    calls = []

    class CountingReLU(ReLU):
        def forward(self, x, training=False):
            calls.append(x)
            return x

    warm_up_network(Sequential(Dense(2, 2), CountingReLU()).compile(), np.ones((1, 2)))
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("layer", "shape"), CASES + EXTRA_CASES + NETWORK_CASES, ids=lambda value: str(value)[:40]
)
def test_replayed_training_matches_training_without_replay(layer, shape, rng, monkeypatch):
    net = Sequential(Dense(shape[-1], shape[-1]), copy.deepcopy(layer)).initialize()
    reference_net, x = copy.deepcopy(net), rng.standard_normal((4 * shape[0] + 1, *shape[1:]))
    y = rng.standard_normal(net.predict(x).shape)
    options = {"loss": deep.MeanSquaredError(), "epochs": 2, "batch_size": shape[0]}
    with use_workers(3):
        net.fit(x, y, **options)
        monkeypatch.setattr(deep.passes, "is_replayable", lambda *_, **__: False)
        reference_net.fit(x, y, **options)
    for name, parameter in net.named_parameters().items():
        np.testing.assert_array_equal(parameter.value, reference_net.named_parameters()[name].value)


def test_training_step_is_replayed_until_weight_is_replaced(rng, monkeypatch):
    net, (x, y) = Sequential(Dense(3, 3, bias=False)), rng.standard_normal((2, 4, 3))
    trainer = deep.Trainer(net, deep.MeanSquaredError(), deep.SGD(0))
    trainer.step(x, y)
    with monkeypatch.context() as patch:
        patch.setattr(Dense, "_validate_batch", None)  # The step fails unless it is replayed.
        trainer.step(x, y)
    net[0].weight.value = np.zeros((3, 3))
    assert trainer.step(x, y) == pytest.approx((y**2).mean())


def test_replay_supports_optimizer_that_replaces_gradients(rng):
    class CustomSGD(deep.SGD):
        def step(self, parameters, *_):
            for parameter in parameters:
                parameter.value -= 0.2 * parameter.grad
                parameter.grad = np.zeros(parameter.shape)

    x = rng.standard_normal((20, 2))
    options = {"loss": deep.MeanSquaredError(), "epochs": 5, "batch_size": None}
    actual, expected = (
        Sequential(Dense(2, 2)).fit(x, x, optimizer=optimizer, **options).loss
        for optimizer in (CustomSGD(), deep.SGD(0.2))
    )
    assert actual == pytest.approx(expected, rel=1e-3)
