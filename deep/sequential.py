"""The top-level network class, and the function that loads it."""

import copy
from typing import Any, cast

import numpy as np

from cenn.typing import Shape, StrPath
from deep import fitting, prediction, storage
from deep.layers.base import Layer
from deep.layers.builtin import builtin
from deep.layers.cascade import Cascade
from deep.layers.members import is_subscripted
from deep.layers.serialization import deserialize_layer
from deep.layers.validation import ShapeError


@builtin
class Sequential(Cascade):
    """Layers applied in order. `metadata` holds JSON values, and is saved with the weights.

    Args:
        *layers: The layers, from the input to the output.

    Examples:
        >>> net = deep.Sequential(deep.Dense(4, 8), deep.ReLU(), deep.Dense(8, 2))
        >>> net.predict(np.zeros((5, 4))).shape
        (5, 2)
    """

    _state_attributes = (*Cascade._state_attributes, "metadata")

    fit = fitting.fit
    predict = prediction.predict

    def __init__(self, *layers: Layer) -> None:
        super().__init__(*layers)
        self.metadata: dict[str, Any] = {}  # type: ignore[explicit-any]

    def compile(self) -> prediction.Predictor:
        """Return an immutable snapshot whose `predict` is several times faster on small batches."""
        return prediction.Predictor(self)

    def save(self, path: StrPath) -> None:
        """Write the layers, weights and metadata to `path`, which `deep.load` reads."""
        storage.save_model(self, path)

    def summary(self, sample_shape: Shape) -> str:
        """Format a table of each layer's output shape and parameter count.

        `sample_shape` is the shape of one input sample, such as (32, 32, 3).
        """
        # Run a copy, so that this network stays uninitialised until `fit` applies its seed.
        layers = copy.deepcopy(self).layers
        x, rows = np.zeros((1, *sample_shape), np.float32), [("Layer", "Output", "Parameters")]
        for index, layer in enumerate(layers):
            try:
                x = layer.forward(x)
            except ShapeError as error:
                raise ShapeError(f"Layer {index}: {error}") from None
            name = repr(layer) if len(repr(layer)) <= 50 else f"{type(layer).__name__}(...)"
            rows.append((name, str(x.shape[1:]), _format_parameter_count(layer)))
        rows.append(("Total", "", _format_parameter_count(self)))
        name_width, shape_width = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(
            f"{name:{name_width}}  {shape:{shape_width}}  {count:>11}"
            for name, shape, count in rows
        )


def load(path: StrPath) -> Sequential:
    """Load a network. Import the classes of any custom layers first.

    Args:
        path: A model file or a checkpoint.

    Returns:
        The network, with its weights and its `metadata`.

    Raises:
        CennError: If the file is damaged, is not a model, or names an unknown layer.

    Examples:
        >>> deep.Sequential(deep.Dense(4, 2)).initialize().save("model.safetensors")
        >>> deep.load("model.safetensors")
        Sequential(Dense(4, 2))
    """
    with storage.open_model_file(path) as (header, arrays):
        net = cast(Sequential, deserialize_layer(header["net"], []))
        # Files from earlier releases have no tensors for parameters in dicts or nested lists.
        for name in filter(is_subscripted, net.named_parameters().keys() - arrays.keys()):
            arrays[name] = net.initialize().named_parameters()[name].value
        storage.assign_weights(net, arrays)
        net.metadata = header["metadata"]
    return net


def _format_parameter_count(layer: Layer) -> str:
    return f"{sum(parameter.size for parameter in layer.parameters()):,}"
