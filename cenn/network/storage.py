"""Network files: safetensors holding each stage's A, B and z, with the topology in the header."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from safetensors.numpy import save as serialize

from cenn.files.atomic import atomic_path
from cenn.files.versioned import open_tensors
from cenn.network.multiscale import Network, Stage
from cenn.network.pixel_mapping import PixelMapping
from cenn.templates.layered import LayeredTemplate
from cenn.typing import Array, FloatArray, StrPath

FORMAT, VERSION = "cenn-network", 3
_WEIGHT_NAMES = ("A", "B", "z")
_TEMPLATE_FIELDS = ("initial", "boundary", "stride")
# Version 1 files have only the first two.
_NETWORK_FIELDS = ("threshold", "notes", "working_pixels", "mask_threshold", "sharp")
_VERSION_3_FIELDS = ("region_threshold", "pixel_mapping")


def save_network(network: Network, path: StrPath) -> None:
    """Write `network` to `path`, with weights in float32, or in float16 where that is lossless.

    The version is 2 for an edge model that needs no more, so that older releases can read it.

    Args:
        network: The network.
        path: The .safetensors file to write.
    """
    tensors = {
        f"{stage.name}.{name}": _downcast_weights(weights)
        for stage in network.stages
        for name in _WEIGHT_NAMES
        if (weights := getattr(stage.template, name)) is not None
    }
    stages = [
        vars(stage)
        | {"template": {name: getattr(stage.template, name) for name in _TEMPLATE_FIELDS}}
        for stage in network.stages
    ]
    content = {"stages": stages} | {name: getattr(network, name) for name in _NETWORK_FIELDS}
    added_fields = {name: value for name in _VERSION_3_FIELDS if (value := getattr(network, name))}
    version = VERSION if added_fields or (network.inputs, network.outputs) != (3, 1) else 2
    encoded_content = json.dumps(content | added_fields, default=_to_dict)
    header = {"format": FORMAT, "version": str(version), "network": encoded_content}
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(serialize(tensors, header))


def load_network(path: StrPath) -> Network:
    """Read a network.

    Args:
        path: A file that `save_network` or `cenn train` wrote.

    Returns:
        The network.

    Raises:
        CennError: If the file is damaged, has another format, or is from a later release.
    """
    expected = "a cellular network, such as `cenn train -o` writes"
    with open_tensors(path, FORMAT, VERSION, expected) as (header, tensors):
        content = json.loads(header["network"])
        stages = [_parse_stage(fields, tensors) for fields in content["stages"]]
        if "pixel_mapping" in content:
            content["pixel_mapping"] = PixelMapping(**content["pixel_mapping"])
        names = content.keys() & {*_NETWORK_FIELDS, *_VERSION_3_FIELDS}
        return Network(stages, **{name: content[name] for name in names})


def _to_dict(value: PixelMapping | Mapping[str, object]) -> dict[str, object]:
    return asdict(value) if isinstance(value, PixelMapping) else dict(value)


def _downcast_weights(weights: FloatArray) -> FloatArray:
    with np.errstate(over="ignore"):
        half_precision = weights.astype(np.float16, order="C")
    return (
        half_precision
        if np.array_equal(half_precision, weights)
        else weights.astype(np.float32, order="C")
    )


def _parse_stage(fields: dict[str, Any], tensors: dict[str, Array]) -> Stage:  # type: ignore[explicit-any]
    A, B = (tensors.get(f"{fields['name']}.{name}") for name in ("A", "B"))
    z = tensors[f"{fields['name']}.z"]
    fields["template"] = LayeredTemplate(A, B, z, **fields["template"])
    return Stage(**fields)
