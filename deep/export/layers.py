"""ONNX graphs of the layers of `deep`. Inside the graph, images have the channel axis first."""

from typing import NamedTuple

import numpy as np

import deep
from cenn.errors import CennError
from cenn.kernels.layers.convolution import Filter
from cenn.simulation.fixed_steps import SATURATION_BOUNDS, Dynamics
from cenn.typing import FloatArray
from deep.export.edges import emit_euler_steps
from deep.export.graph import Dimensions, Graph
from deep.layers.cascade import Cascade
from deep.layers.recurrent import Recurrent
from deep.layers.spatial import Pool

_IMAGE_RANK, _SEQUENCE_RANK = 4, 3
_SPATIAL_LAYERS = deep.Conv2d | deep.Cellular | deep.Upsample | deep.GlobalAvgPool2d | Pool
_LSTM_GATE_ORDER = [0, 3, 1, 2]  # ONNX orders the gates as input, output, forget, candidate.


class Tensor(NamedTuple):
    """A value in the graph."""

    name: str
    rank: int


def emit_prediction(graph: Graph, net: deep.Layer, x: Tensor) -> Tensor:
    """Add the equivalent of `net.predict(x)` to `graph`, with channels-last input and output."""
    if x.rank == _IMAGE_RANK:
        x = Tensor(graph("Transpose", x.name, perm=(0, 3, 1, 2)), x.rank)
    return _move_channels_last(graph, _emit_layer(graph, net.initialize(), x))


def infer_sample_shape(net: deep.Layer) -> Dimensions:
    """Infer a sample's shape from `net`: a vector, unless a layer requires images or sequences."""
    leaves = [layer for _, layer in net.named_layers() if len(list(layer.named_layers())) == 1]
    channels: int | str = "C"
    match leaves[:1]:
        case [deep.Dense() | deep.Conv2d() as first]:
            channels = first.weight.shape[-2]
        case [Recurrent() | deep.Cellular() as first]:
            channels = first.inputs
    for layer in leaves:
        if isinstance(layer, Recurrent):
            return "T", channels
        if isinstance(layer, _SPATIAL_LAYERS | deep.Flatten):
            return "H", "W", channels
    return (channels,)


def _emit_layer(graph: Graph, layer: deep.Layer, x: Tensor) -> Tensor:
    # A class defined outside `deep` may compute anything, even if it extends a built-in layer.
    if not layer.is_builtin:
        raise _make_unsupported_error(layer)
    for layer_type, rank in (_SPATIAL_LAYERS, _IMAGE_RANK), (Recurrent, _SEQUENCE_RANK):
        if isinstance(layer, layer_type) and x.rank != rank:
            raise deep.ShapeError(f"{layer!r} expects an input of {rank} axes, but got {x.rank}.")
    match layer:
        case Cascade():
            for sublayer in layer:
                x = _emit_layer(graph, sublayer, x)
            return x
        case deep.Residual():
            body, shortcut = (
                _emit_layer(graph, branch, x) for branch in (layer.body, layer.shortcut)
            )
            return Tensor(graph("Add", body.name, shortcut.name), body.rank)
        case deep.Parallel():
            names, ranks = zip(
                *(_emit_layer(graph, branch, x) for branch in layer.branches), strict=True
            )
            return Tensor(graph("Concat", *names, axis=_get_channel_axis(ranks[0])), ranks[0])
        case deep.Flatten():
            return Tensor(graph("Flatten", _move_channels_last(graph, x).name), 2)
        case deep.GlobalAvgPool2d():
            return Tensor(graph("Flatten", graph("GlobalAveragePool", x.name)), 2)
        case Recurrent():
            return _emit_recurrent_layer(graph, layer, x.name)
    return Tensor(_emit_rank_preserving_layer(graph, layer, *x), x.rank)


def _emit_rank_preserving_layer(graph: Graph, layer: deep.Layer, x: str, rank: int) -> str:
    def align_with_channels(values: FloatArray) -> FloatArray:
        return values.reshape(-1, 1, 1) if rank == _IMAGE_RANK else values

    match layer:
        case deep.Dense() if rank == _IMAGE_RANK:
            return graph.convolve(x, Filter(layer.weight.value[None, None]), _get_bias(layer))
        case deep.Dense():
            return graph("Add", graph("MatMul", x, layer.weight.value), _get_bias(layer))
        case deep.Conv2d():
            return graph.convolve(x, layer.make_filter(), _get_bias(layer))
        case deep.Cellular():
            u, dynamics = graph("Add", x, 1.0), Dynamics.from_template(layer.export())
            u = u if layer.B else graph("Clip", u, *SATURATION_BOUNDS)
            return graph("Sub", emit_euler_steps(graph, dynamics, u, layer.steps, layer.dt), 1.0)
        case deep.BatchNorm() | deep.Standardize():
            scale, shift = map(align_with_channels, layer.get_scale_and_shift())
            return graph("Add", graph("Mul", x, scale), shift)
        case Pool():
            return _emit_pooling(graph, layer, x)
        case deep.Upsample():
            return graph.upsample(x, layer.scale, layer.nearest)
        case deep.ReLU():
            return graph("Relu", x)
        case deep.Saturation():
            return graph("Clip", x, *layer.bounds)
        case deep.Sigmoid() | deep.Tanh():
            return graph(type(layer).__name__, x)
        case deep.ELU():
            return graph("Elu", x, alpha=float(layer.alpha))
        case deep.PReLU() if layer.slope.size == 1:
            return graph("LeakyRelu", x, alpha=float(layer.slope.value[0]))
        case deep.PReLU():
            return graph("PRelu", x, align_with_channels(layer.slope.value))
        case deep.Softmax():
            return graph("Softmax", x, axis=_get_channel_axis(rank))
        case deep.Dropout():
            return x
    raise _make_unsupported_error(layer)


def _emit_pooling(graph: Graph, layer: Pool, x: str) -> str:
    size, stride, padding, ceil = layer.geometry
    # Runtimes disagree on `ceil_mode`, so extra trailing padding adds the partial window instead.
    trailing = np.minimum(np.add(padding, stride) - 1, np.subtract(size, 1)) if ceil else padding
    operator = "MaxPool" if isinstance(layer, deep.MaxPool2d) else "AveragePool"
    return graph(
        operator, x, kernel_shape=size, strides=stride, pads=[*padding, *map(int, trailing)]
    )


def _emit_recurrent_layer(graph: Graph, layer: Recurrent, x: str) -> Tensor:
    hidden_size, gate_order = (
        layer.hidden,
        _LSTM_GATE_ORDER if isinstance(layer, deep.LSTM) else [0],
    )
    columns = np.arange(layer.bias.size).reshape(-1, hidden_size)[gate_order].ravel()
    recurrent_weight, input_weight = np.split(
        layer.weight.value[:, columns].T[None], [hidden_size], axis=2
    )
    bias = np.pad(layer.bias.value[columns], (0, len(columns)))[None]
    time_major = graph("Transpose", x, perm=(1, 0, 2))
    y = graph(
        type(layer).__name__,
        time_major,
        input_weight,
        recurrent_weight,
        bias,
        hidden_size=hidden_size,
    )
    y = graph("Squeeze", y, [1])
    if layer.sequences:
        return Tensor(graph("Transpose", y, perm=(1, 0, 2)), _SEQUENCE_RANK)
    return Tensor(graph("Gather", y, -1), 2)


def _get_bias(layer: deep.Dense | deep.Conv2d) -> FloatArray:
    return layer.bias.value if layer.bias else np.zeros(layer.weight.shape[-1])


def _get_channel_axis(rank: int) -> int:
    return 1 if rank == _IMAGE_RANK else rank - 1


def _move_channels_last(graph: Graph, x: Tensor) -> Tensor:
    return (
        Tensor(graph("Transpose", x.name, perm=(0, 2, 3, 1)), x.rank)
        if x.rank == _IMAGE_RANK
        else x
    )


def _make_unsupported_error(layer: deep.Layer) -> CennError:
    name = type(layer).__name__
    return CennError(
        f"The layer {name} cannot be exported. model must consist of the built-in layers of deep."
    )
