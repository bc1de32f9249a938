"""Converting a model of any supported type to ONNX."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cenn.edges import EdgeModel, load_model
from cenn.edges.learned import LearnedModel
from cenn.errors import CennError, UsageError, require_extra, validate_integer
from cenn.files.atomic import atomic_path
from cenn.network import Network, load_network
from cenn.network.image_model import get_channel_counts
from cenn.typing import StrPath
from deep.export.edges import emit_learned_strength, emit_network_output
from deep.export.graph import Dimensions, Graph, OnnxModel
from deep.export.images import emit_image_model
from deep.export.layers import Tensor, emit_prediction, infer_sample_shape
from deep.layers.base import Layer
from deep.prediction import predict
from deep.sequential import load
from deep.storage import encode_json, is_model_file

MAX_SIZE = 2**24  # The maximum length of an axis of fixed size.

type Exportable = StrPath | EdgeModel | Layer


def save_onnx(model: Exportable, path: StrPath, sample_shape: Sequence[int] | None = None) -> None:
    """Write the result of `to_onnx` to a file, atomically.

    Args:
        model, sample_shape: As for `to_onnx`.
        path: The .onnx file to write.

    Raises:
        CennError: If `to_onnx` cannot convert `model`.
    """
    content = to_onnx(model, sample_shape).SerializeToString()
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)


def to_onnx(model: Exportable, sample_shape: Sequence[int] | None = None) -> OnnxModel:
    """Convert `model` to ONNX in float32.

    Args:
        model: An edge model, an image model or a `deep` network, or its name or path.
        sample_shape: The fixed shape of one sample, such as (32, 32, 3), or the image size (H, W)
            of an edge or image model. By default sizes are dynamic, which OpenCV 4 rejects.

    Returns:
        For an edge model, a graph from `image`, RGB (N, 3, H, W) in 0..1, to unthinned `strength`
        (N, 1, H, W). For an image model, one from `image` to `result`, both (N, C, H, W), with
        integer dtypes scaled to 0..1. For a network, one from `input` to `output` that matches
        its `predict`.

    Raises:
        CennError: `model` cannot be exported, or does not accept `sample_shape`.
    """
    require_extra("onnx", "Exporting")
    from onnx import helper

    if sample_shape is not None:
        sample_shape = [
            validate_integer("Each size in sample_shape (--shape)", size, maximum=MAX_SIZE)
            for size in sample_shape
        ]
    if isinstance(model, str | os.PathLike):
        model = _load_exportable(model)
    if isinstance(model, Layer):
        onnx_model, metadata = _convert_layers(model, sample_shape), getattr(model, "metadata", {})
    elif isinstance(model, Network) and model.pixel_mapping:
        onnx_model = _convert_image_model(model, sample_shape)
        metadata = {
            name: getattr(model.pixel_mapping, name) for name in ("input_dtype", "output_dtype")
        }
    else:
        names = "threshold", "mask_threshold", "working_pixels"
        onnx_model = _convert_edge_model(model, sample_shape)
        metadata = {name: value for name in names if (value := getattr(model, name, None))}
    helper.set_model_props(
        onnx_model, {str(name): encode_json(value) for name, value in metadata.items()}
    )
    return onnx_model


def _load_exportable(source: StrPath) -> EdgeModel | Layer:
    if is_model_file(source):
        return load(source)
    is_network = Path(source).suffix.lower() == ".safetensors" and Path(source).is_file()
    return load_network(source) if is_network else load_model(source)


def _get_image_size(sample_shape: Sequence[int] | None, channel_count: int) -> Dimensions:
    if sample_shape is None:
        return "H", "W"
    if len(sample_shape) < 2 or sample_shape[2:] not in ([], [channel_count]):
        raise UsageError(
            f"sample_shape (--shape) of this model must be H,W or H,W,{channel_count}, "
            f"but got {sample_shape}."
        )
    return sample_shape[:2]


def _convert_image_model(network: Network, sample_shape: Sequence[int] | None) -> OnnxModel:
    input_count, output_count = get_channel_counts(network)
    size = _get_image_size(sample_shape, input_count)
    graph = Graph("image", ("N", input_count, *size))
    result = emit_image_model(graph, network, "image")
    return graph.build_model(result, ("N", output_count, *size), "result")


def _convert_edge_model(model: object, sample_shape: Sequence[int] | None) -> OnnxModel:
    size = _get_image_size(sample_shape, 3)
    graph = Graph("image", ("N", 3, *size))
    if isinstance(model, Network):
        model.validate_edge_model()
        strength = graph("Sigmoid", emit_network_output(graph, model, "image"))
    elif isinstance(model, LearnedModel):
        strength = emit_learned_strength(graph, model, "image")
    else:
        description = "plain template, such as classic," if hasattr(model, "template") else None
        raise CennError(
            f"A {description or type(model).__name__} cannot be exported. "
            "model must be a cellular network, a learned edge model or a deep model."
        )
    return graph.build_model(strength, ("N", 1, *size), "strength")


def _convert_layers(net: Layer, sample_shape: Sequence[int] | None) -> OnnxModel:
    match getattr(net, "metadata", None):
        case {"classes": list(), "size": int(size)} if sample_shape is None:
            sample_shape = size, size, 3  # `cenn classify train` wrote this metadata.
    input_shape = ["N", *(sample_shape or infer_sample_shape(net))]
    graph = Graph("input", input_shape)
    y = emit_prediction(graph, net, Tensor("input", len(input_shape)))
    output_shape = (
        predict(net, np.zeros((1, *sample_shape))).shape[1:]
        if sample_shape
        else [None] * (y.rank - 1)
    )
    return graph.build_model(y.name, ["N", *output_shape], "output")
