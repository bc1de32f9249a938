"""Model files: safetensors, with a JSON description of the layers in the header."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import itemgetter
from typing import TypedDict

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as serialize

from cenn.errors import CennError
from cenn.files.atomic import atomic_path
from cenn.files.versioned import open_tensors
from cenn.typing import Array, StrPath
from deep.layers.base import Layer
from deep.layers.serialization import serialize_layer

FORMAT, VERSION = "deep", 1


class TrainingState(TypedDict):
    """The state that a checkpoint stores in addition to its arrays."""

    optimizer: str  # The class name.
    steps: int
    rng: Mapping[str, object]
    notes: object


class ModelHeader(TypedDict):
    """The decoded JSON fields of a model file."""

    net: object
    metadata: dict[str, object]
    training: TrainingState | None


def save_model(
    net: Layer,
    path: StrPath,
    arrays: Mapping[str, Array] | None = None,
    training: TrainingState | None = None,
) -> None:
    """Write `net` to `path`. A checkpoint also has extra `arrays` and the `training` state."""
    parameters = net.initialize().named_parameters()
    tensors = {name: parameter.value for name, parameter in parameters.items()}
    tensors |= {name: np.asarray(array, order="C") for name, array in (arrays or {}).items()}
    content = {
        "net": serialize_layer(net),
        "metadata": getattr(net, "metadata", {}),
        "training": training,
    }
    header = {name: encode_json(value) for name, value in content.items()}
    header |= {"format": FORMAT, "version": str(VERSION)}
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(serialize(tensors, header))


def is_model_file(path: StrPath) -> bool:
    """Return whether the header of `path` declares the format that `save_model` writes."""
    try:
        with safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("format") == FORMAT
    except OSError, SafetensorError:
        return False


def encode_json(value: object) -> str:
    """Encode `value` as JSON, with NumPy scalars and arrays as numbers and lists."""
    try:
        return json.dumps(value, default=_convert_numpy_value)
    except TypeError as error:
        raise CennError(
            f"Cannot save the model: metadata and layer arguments must be JSON values, but {error}."
        ) from None


@contextmanager
def open_model_file(path: StrPath) -> Iterator[tuple[ModelHeader, dict[str, Array]]]:
    """Yield the header and arrays of `path`.

    An error that their content causes inside the `with` block is reported with the file's path.
    """
    with open_tensors(path, FORMAT, VERSION, "a model saved by deep") as (header, arrays):
        net, metadata, training = map(json.loads, itemgetter("net", "metadata", "training")(header))
        yield ModelHeader(net=net, metadata=metadata, training=training), arrays


def assign_weights(net: Layer, arrays: Mapping[str, Array]) -> None:
    """Copy `arrays` into the parameters of `net`. If any array is invalid, modify none of them."""
    parameters = net.named_parameters()
    for name, parameter in parameters.items():
        if name not in arrays or arrays[name].shape != parameter.shape:
            actual = f"shape {arrays[name].shape}" if name in arrays else "no such tensor"
            raise CennError(
                f"The network requires a tensor {name} of shape {parameter.shape}, "
                f"but got {actual}."
            )
    if parameters:
        net.astype(arrays[next(iter(parameters))].dtype)
    for name, parameter in parameters.items():
        parameter.value = arrays[name]


def _convert_numpy_value(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"{value!r} is not a JSON value")
