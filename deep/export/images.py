"""The ONNX graph of an image model."""

import numpy as np

from cenn.images.pixels import compute_luma, get_white_value
from cenn.kernels.layers.convolution import Filter
from cenn.network import Network
from cenn.network.image_model import get_channel_counts, get_pixel_mapping
from cenn.network.pixel_mapping import BLOCK_PIXELS, BLOCK_SIZE
from deep.export.edges import emit_network_output
from deep.export.graph import Graph


def emit_image_model(graph: Graph, network: Network, image: str) -> str:
    """Add the equivalent of `transform_image(image, network)` to `graph`, without its rounding.

    Both images are (N, C, H, W). Values of an integer dtype are divided by its white value.
    """
    mapping, (input_count, output_count) = get_pixel_mapping(network), get_channel_counts(network)
    input_dtype, output_dtype = np.dtype(mapping.input_dtype), np.dtype(mapping.output_dtype)
    input_white, output_white = get_white_value(input_dtype), get_white_value(output_dtype)
    (low, high), size = mapping.input_range, graph.get_size(image)

    padding = graph("Concat", [0] * 6, graph("Mod", size, BLOCK_SIZE), axis=0)
    blocks = graph("SpaceToDepth", graph("Pad", image, padding, mode="edge"), blocksize=BLOCK_SIZE)
    if input_count > 1:  # `SpaceToDepth` orders layers by row, column and channel.
        order = np.arange(network.inputs).reshape(BLOCK_PIXELS, input_count).T.ravel()
        blocks = graph("Gather", blocks, order, axis=1)
    blocks = graph("Mul", graph("Sub", blocks, low / input_white), input_white / (high - low))
    correction = emit_network_output(graph, network, blocks)
    correction = graph("Mul", correction, mapping.correction_scale / output_white)
    correction = graph("DepthToSpace", correction, blocksize=BLOCK_SIZE, mode="CRD")

    if input_count > output_count:
        luma_weights = compute_luma(np.eye(3, dtype=np.float32)[None])
        image = graph.convolve(image, Filter(luma_weights.reshape(1, 1, 3, 1)))
    baseline = graph("Mul", image, mapping.gain * input_white / output_white)
    baseline = graph("Add", baseline, mapping.offset / output_white)
    result = graph("Add", baseline, graph.crop(correction, size))
    if output_dtype.kind == "f":
        return result
    return graph("Clip", result, np.iinfo(mapping.output_dtype).min / output_white, 1.0)
