"""A change to a network takes full effect, or is refused."""

import copy
import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import deep
from cenn.errors import CennError, UsageError
from deep import BatchNorm, Conv2d, Dense, ReLU, Sequential
from tests.deep.test_gradients import CASES

LOSS = deep.MeanSquaredError()


class Gain(deep.Layer):
    def __init__(self, factor=1.0):
        self.factor = factor

    def forward(self, x, training=False):
        return x * self.factor

    def backward(self, gradient):
        return gradient * self.factor


class Wrapper(deep.Layer):
    def __init__(self):
        self.inner = Dense(3, 3)

    def forward(self, x, training=False):
        return self.inner.forward(x, training)

    def backward(self, gradient):
        return self.inner.backward(gradient)


@dataclass
class Holder:
    offset: deep.Parameter


CONTAINERS = {
    "dict": (lambda parameter: {"a/b": parameter}, lambda container: container["a/b"]),
    "nested": (lambda parameter: [(parameter,)], lambda container: container[0][0]),
    "namespace": (lambda parameter: SimpleNamespace(offset=parameter), lambda held: held.offset),
    "dataclass": (Holder, lambda holder: holder.offset),
}


class Offset(deep.Layer):
    def __init__(self, container_type):
        wrap, self._unwrap = CONTAINERS[container_type]
        self.container, self.references = wrap(deep.Parameter((3,), 0.0)), {"self": self}

    def forward(self, x, training=False):
        return x + self._unwrap(self.container).value

    def backward(self, gradient):
        self._unwrap(self.container).grad += gradient.sum(axis=0)
        return gradient


def save_and_load(net, directory):
    net.save(directory / "net.safetensors")
    return deep.load(directory / "net.safetensors")


def get_weights(net):
    return {name: parameter.value.copy() for name, parameter in net.named_parameters().items()}


FUSED_LAYERS = [
    Conv2d(3, 3, 3, padding=1),
    Dense(3, 3),
    BatchNorm(3),
    deep.Saturation(),
    deep.MaxPool2d(3, 1, 1),
    deep.Residual(Dense(3, 3)),
    Sequential(Dense(3, 3)),
]
BLOCKS = [
    lambda layer: Sequential(Dense(3, 3), layer, deep.MaxPool2d(3, 1, 1), BatchNorm(3), ReLU()),
    lambda layer: Sequential(deep.Residual(ReLU(), layer), ReLU()),
    lambda layer: Sequential(deep.Parallel(layer, ReLU())),
    lambda layer: Sequential(layer),
]


@pytest.mark.parametrize("make_block", BLOCKS)
@pytest.mark.parametrize("layer", FUSED_LAYERS, ids=repr)
def test_subclass_methods_run_in_every_position(layer, make_block, rng):
    calls, x = [], rng.standard_normal((2, 4, 4, 3))

    class Traced(type(layer)):
        def forward(self, x, training=False):
            calls.append("forward")
            return super().forward(x, training)

        def backward(self, gradient):
            calls.append("backward")
            return super().backward(gradient)

    traced = Traced(*layer.arguments[0], **layer.arguments[1])
    traced.unused = deep.Parameter((1,), 0.0)  # A leading layer without one has no backward pass.
    net = make_block(traced)
    trainer, y = deep.Trainer(net, LOSS, deep.SGD()), net.predict(x) + 1
    for _ in range(3):
        trainer.step(x, y)
    assert calls == ["forward", *3 * ["forward", "backward"]]


@pytest.mark.parametrize("layer", [layer for layer, _ in CASES if layer.is_builtin], ids=repr)
def test_builtin_layer_refuses_assignment(layer):
    names = {*vars(layer), "forward", "stride"} - {"rng", "metadata"}
    for name in (name for name in names if not name.startswith("_")):
        with pytest.raises(UsageError, match=f"Cannot assign {name} "):
            setattr(layer, name, 1)


def test_subclass_of_sequential_refuses_new_layers():
    net = type("Custom", (Sequential,), {})(ReLU())
    with pytest.raises(UsageError, match="Cannot assign layers"):
        net.layers = ()


def test_modifying_argument_does_not_change_saved_layer(tmp_path):
    net = Sequential(deep.Standardize(mean := np.ones(2)))
    mean += 1
    assert not save_and_load(net, tmp_path).predict(np.ones((1, 2))).any()


def test_custom_class_with_builtin_name_is_loaded_only_where_it_was_saved(tmp_path):
    class Tanh(Gain):
        pass

    loaded = save_and_load(Sequential(deep.Tanh(), Tanh()), tmp_path)
    assert [type(layer) for layer in loaded] == [deep.Tanh, Tanh]


def test_moved_class_is_loaded_unless_its_name_is_ambiguous(tmp_path):
    classes = [type("Moved", (Gain,), {"__module__": name}) for name in ("old", "other")]
    assert type(save_and_load(Sequential(classes[0]()), tmp_path)[0]) is classes[0]
    classes[0].__module__ = "new"
    with pytest.raises(CennError, match="new:Moved and other:Moved"):
        deep.load(tmp_path / "net.safetensors")
    classes[1].__name__ = "Renamed"
    assert type(deep.load(tmp_path / "net.safetensors")[0]) is classes[0]


def test_changed_setting_of_custom_layer_is_run_and_saved(tmp_path):
    net, x = Sequential(Gain(2), Gain()), np.ones((1, 3))
    net.predict(x)
    net[0].factor, net[1].factor = 3, 5
    for model in net, save_and_load(net, tmp_path):
        assert (model.predict(x) == 15).all()


def test_replaced_sublayer_is_trained_but_cannot_be_saved(tmp_path, rng):
    net, x = Sequential(Wrapper()), rng.standard_normal((8, 3))
    trainer = deep.Trainer(net, LOSS, deep.SGD(0.5))
    trainer.step(x, x)
    net[0].inner = Dense(3, 3, bias=False)
    assert [trainer.step(x, x) for _ in range(100)][-1] < 1e-4
    with pytest.raises(CennError, match="inner has changed"):
        net.save(tmp_path / "net.safetensors")


@pytest.mark.parametrize("container_type", CONTAINERS)
def test_parameter_in_container_is_trained_and_saved(container_type, tmp_path):
    net, x = Sequential(Offset(container_type)), np.zeros((4, 3))
    trainer = deep.Trainer(net, LOSS, deep.SGD(1))
    for _ in range(20):
        trainer.step(x, x + 2)
    trainer.save(tmp_path / "checkpoint")
    trainer.restore(tmp_path / "checkpoint")
    np.testing.assert_allclose(save_and_load(net, tmp_path).predict(x), 2, atol=1e-4)


def test_file_with_bare_class_name_and_no_nested_parameters_loads(tmp_path):
    Sequential(Dense(3, 3), Offset("dict")).save(path := tmp_path / "net.safetensors")
    with safe_open(path, "numpy") as file:
        header = file.metadata()
    header["net"] = header["net"].replace(f"{__name__}:", "")
    tensors = {name: array for name, array in load_file(path).items() if "layers.0" in name}
    save_file(tensors, path, header)
    np.testing.assert_allclose(deep.load(path).predict(np.eye(3)), tensors["layers.0.weight"])


def test_parameter_in_set_is_refused():
    layer = Gain({deep.Parameter((1,), 0.0)})
    with pytest.raises(UsageError, match="unordered set"):
        layer.parameters()


def test_frozen_base_with_batch_norm_does_not_change(rng):
    base = Sequential(Dense(3, 4), BatchNorm(4), ReLU())
    x, y = rng.standard_normal((2, 16, 3))
    Sequential(base, Dense(4, 3)).fit(x, y, loss=LOSS, epochs=2)
    for parameter in base.parameters():
        parameter.trainable = False
    weights = get_weights(base)
    Sequential(Dense(3, 3), base, Dense(4, 3)).fit(x + 5, y, loss=LOSS, epochs=4)
    np.testing.assert_equal(get_weights(base), weights)
    np.testing.assert_allclose(base(x, training=True), base.predict(x), atol=1e-5)
    assert deep.check_gradients(base, x) < 1e-6


def test_layer_shared_with_frozen_prefix_is_backpropagated(rng):
    tanh, x = deep.Tanh(), rng.standard_normal((4, 3))
    shared, separate = (Sequential(layer, Dense(3, 3), tanh) for layer in (tanh, deep.Tanh()))
    losses = [net.fit(x, x, loss=LOSS, epochs=3).loss for net in (shared, separate)]
    assert losses[0] == losses[1]


def test_muon_attributes_are_its_arguments_and_take_effect(rng):
    options = {"rate": 0.5, "momentum": 0.5, "weight_decay": 0.1, "adam_rate": 0.03}
    constructed, assigned = deep.Muon(**options), deep.Muon()
    for name, value in options.items():
        assert getattr(constructed, name) == value
        setattr(assigned, name, value)
    x = rng.standard_normal((8, 3))
    expected, actual = (
        Sequential(Dense(3, 3)).fit(x, x, loss=LOSS, optimizer=optimizer, epochs=4).loss
        for optimizer in (constructed, assigned)
    )
    assert actual == expected


def make_network():
    block = deep.Residual(Conv2d(4, 4, 3, padding=1), BatchNorm(4))
    stem = Conv2d(3, 4, 3), BatchNorm(4), ReLU()
    return Sequential(*stem, block, ReLU(), deep.GlobalAvgPool2d(), Dense(4, 2))


class NetworkMachine(RuleBasedStateMachine):
    """Compares a long-lived network and trainer with ones that are rebuilt for each operation."""

    names = st.sampled_from(list(make_network().named_parameters()))

    def __init__(self):
        super().__init__()
        self.rng, self.snapshot = np.random.default_rng(0), None
        self.use_network(make_network())

    def use_network(self, net):
        self.net, self.trainer = net, deep.Trainer(net, LOSS, deep.SGD(0.01))
        self.parameters = net.named_parameters()

    def rebuild_network(self):
        net = make_network().astype(self.net.dtype)
        for name, parameter in net.named_parameters().items():
            parameter.value = self.parameters[name].value
            parameter.trainable = self.parameters[name].trainable
        return net

    def sample_inputs(self, sample_count):
        return self.rng.standard_normal((sample_count, 6, 6, 3))

    @rule(name=names, in_place=st.booleans())
    def change_weight(self, name, in_place):
        parameter = self.parameters[name]
        if in_place:
            parameter.value[...] += 0.1
        else:
            parameter.value = parameter.value + 0.1

    @rule(layer_index=st.sampled_from([0, 1, 3, 6]), trainable=st.booleans())
    def set_trainable(self, layer_index, trainable):
        for parameter in self.net[layer_index].named_parameters().values():
            parameter.trainable = trainable

    @rule(
        copy_network=st.sampled_from([copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
    )
    def replace_with_copy(self, copy_network):
        self.use_network(copy_network(self.net))

    @rule(dtype=st.sampled_from([np.float32, np.float64]))
    def convert_dtype(self, dtype):
        self.net.astype(dtype)

    @invariant()
    def check_training(self):
        # The second step is recorded, so that the next rule always has a recording to invalidate.
        self.take_steps(sample_count=2, step_count=2)

    @rule(sample_count=st.integers(1, 3), step_count=st.integers(1, 3))
    def take_steps(self, sample_count, step_count):
        for _ in range(step_count):
            x, y = self.sample_inputs(sample_count), self.rng.random((sample_count, 2))
            rebuilt = self.rebuild_network()
            expected_loss = deep.Trainer(rebuilt, LOSS, deep.SGD(0.01)).step(x, y)
            assert self.trainer.step(x, y) == expected_loss
            np.testing.assert_equal(get_weights(self.net), get_weights(rebuilt))

    @rule(batch_size=st.integers(1, 2))
    def predict(self, batch_size):
        x = self.sample_inputs(2)
        expected = self.rebuild_network()(x)
        np.testing.assert_allclose(self.net.predict(x, batch_size), expected, atol=1e-4)

    @rule()
    def compile_network(self):
        self.snapshot = self.net.compile(), self.rebuild_network()

    @precondition(lambda self: self.snapshot)
    @rule()
    def predict_with_snapshot(self):
        predictor, net = self.snapshot
        for x in (self.sample_inputs(1) for _ in range(3)):
            np.testing.assert_allclose(predictor.predict(x), net(x), atol=1e-4)


TestNetworkMachine = NetworkMachine.TestCase
TestNetworkMachine.settings = settings(max_examples=15, stateful_step_count=10)
