"""The architecture of a multi-scale network, and its weight initialisation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

import numpy as np

from cenn.files.versioned import ADDED_FIELD
from cenn.network.multiscale import IMAGE_SOURCE, Network, Stage
from cenn.typing import FloatArray
from deep.cellular.layer import Cellular

# Maps a cell size in pixels to the layer count and the step count of each feedback stage.
type Scales = Mapping[int, tuple[int, tuple[int, ...]]]

_CORRECTION_STAGE = "correction"


class _Connections(TypedDict):
    """The fields of `Stage` that define the network's topology."""

    name: str
    source: str
    shrinks: NotRequired[bool]
    bias: NotRequired[str]


@dataclass(frozen=True)
class Architecture:
    """An encoder-decoder network, with the scales `down` in the encoder and `up` in the decoder.

    At each scale, B*u initialises the state of the cells, and feedback stages then update it.
    The default `inputs` and `outputs` are those of an edge model. Any other network's output is
    initially zero.
    """

    down: Scales
    up: Scales
    inputs: int = field(default=3, metadata=ADDED_FIELD)
    outputs: int = field(default=1, metadata=ADDED_FIELD)

    @property
    def patch_size(self) -> int:
        """The size in pixels of the receptive field of a cell in the first stage."""
        return min(self.down) + 2

    def make_network(self, whitening: FloatArray, seed: int = 0) -> Network:
        """Build a network with random symmetric weights, whose first stage applies `whitening`."""
        stages: list[Stage] = []
        for connections, cells in self._iter_stages():
            cells.initialize(seed * 100 + len(stages))
            for weights in filter(None, (cells.A, cells.B)):
                # Shifted states are non-negative, so a non-zero weight sum would saturate cells.
                centred = weights.value - weights.value.mean((0, 1, 2))
                weights.value = symmetrize_weights(centred) * 2**0.5
            if cells.B and connections["source"] == IMAGE_SOURCE:
                matrix = cells.B.value.reshape(len(whitening), -1)
                cells.B.value = (0.5 * whitening @ matrix).reshape(cells.B.shape)
                # This bias maps mid grey to the lower saturation bound.
                cells.z.value = -cells.B.value.sum(axis=(0, 1, 2))
            if cells.B and cells.layers == 1:
                # The output bias is negative because most pixels are not edges.
                cells.B.value, cells.z.value = 0.1 * cells.B.value, [-2]
            elif cells.B and connections["name"] == _CORRECTION_STAGE:
                cells.B.value.fill(0)
            stages.append(Stage(template=cells.export(), steps=cells.steps, **connections))
        return Network(stages)

    def _iter_stages(self) -> Iterator[tuple[_Connections, Cellular]]:
        previous, inputs, encoder_outputs = IMAGE_SOURCE, self.inputs, {}
        for scale, (layers, steps) in self.down.items():
            name, is_first = f"enter{scale}", previous == IMAGE_SOURCE
            if is_first:
                # A fixed boundary value would be detected as an edge along the image border.
                cells = _make_control_layer(inputs, layers, self.patch_size, scale, "zero_flux")
            else:
                cells = _make_control_layer(inputs, layers, 3)
            yield {"name": name, "source": previous, "shrinks": not is_first}, cells
            yield from (stages := _make_feedback_stages(f"down{scale}", name, layers, steps))
            previous, inputs = stages[-1][0]["name"] if steps else name, layers
            encoder_outputs[scale] = previous, inputs
        for scale, (layers, steps) in self.up.items():
            name, context = f"join{scale}", f"context{scale}"
            source, source_layers = encoder_outputs[scale]
            yield {"name": context, "source": previous}, _make_control_layer(inputs, layers, 1)
            # Without a feedback stage after it, B must cover the neighbouring cells.
            cells = _make_control_layer(source_layers, layers, 1 if steps else 3)
            yield {"name": name, "source": source, "bias": context}, cells
            yield from (stages := _make_feedback_stages(f"up{scale}", name, layers, steps))
            previous, inputs = stages[-1][0]["name"] if steps else name, layers
        name = "edges" if self.outputs == 1 else _CORRECTION_STAGE
        yield {"name": name, "source": previous}, _make_control_layer(inputs, self.outputs, 3)


def symmetrize_weights(weights: FloatArray) -> FloatArray:
    """Project `weights` onto those for which layers 2i and 2i + 1 are mirror images.

    Such a network is equivariant to horizontal flips, so each example also trains its mirror image.
    """
    mirrored = weights[:, ::-1] if weights.ndim == 4 else weights
    for axis in (2, 3) if weights.ndim == 4 else (0,):
        mirrored = swap_mirror_pairs(mirrored, axis)
    return (weights + mirrored) / 2


def swap_mirror_pairs(array: FloatArray, axis: int) -> FloatArray:
    """Swap the layers 2i and 2i + 1 along `axis` of `array`."""
    # Axes of odd size, which hold the colour channels or the edge layer, are not paired.
    layer_count = array.shape[axis]
    return array if layer_count % 2 else array.take(np.arange(layer_count) ^ 1, axis)


def _make_control_layer(
    inputs: int, layers: int, size: int, stride: int = 1, boundary: float | str = -1.0
) -> Cellular:
    return Cellular(inputs, layers, 1, feedback=0, control=size, stride=stride, boundary=boundary)


def _make_feedback_stages(
    prefix: str, source: str, layers: int, steps: tuple[int, ...]
) -> list[tuple[_Connections, Cellular]]:
    names = [source, prefix, *(f"{prefix}_{number}" for number in range(2, len(steps) + 1))]
    return [
        ({"name": name, "source": previous}, Cellular(layers, layers, step_count, control=0))
        for previous, name, step_count in zip(names, names[1:], steps, strict=False)
    ]
