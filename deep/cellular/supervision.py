"""Deep supervision: the edge loss at the output and at the coarse scales."""

from collections.abc import Mapping

import numpy as np

from cenn.network.resampling import downsample
from cenn.typing import FloatArray
from deep.cellular.architecture import symmetrize_weights
from deep.cellular.layer import Cellular
from deep.cellular.network import CellularNetwork
from deep.layers.base import Layer
from deep.layers.builtin import builtin
from deep.losses import BinaryCrossEntropy

# Targets (N, H, W), or a pair: the targets multiplied by the pixels' validity, and that validity.
type EdgeTargets = FloatArray | tuple[FloatArray, FloatArray]


@builtin
class Probed(Layer):
    """A training wrapper that adds linear probes, which predict edges, to `net`'s coarse stages.

    Annotators disagree by one or two pixels, so coarse targets are less noisy. `further` maps the
    names of more stages to the output counts of their probes. With `mirrored`, gradients are
    symmetrised, so that the network's layers remain pairs of mirror images. A network with several
    outputs does not predict edges, and has only the probes of `further`.
    """

    def __init__(
        self, net: CellularNetwork, mirrored: bool = True, further: Mapping[str, int] | None = None
    ) -> None:
        self.net, self._mirrored = net, mirrored
        stages = {stage.name: stage for stage in net.topology.stages}
        edge_probes = [(stages[stage.bias].source, 1) for stage in stages.values() if stage.bias]
        edge_probes = edge_probes if net.topology.outputs == 1 else []
        self._stage_names, self.probes = [], []
        for name, outputs in [*edge_probes, *(further or {}).items()]:
            probe = Cellular(stages[name].template.layers, outputs, steps=1, feedback=0, control=1)
            for parameter, value in zip(probe.parameters(), (0, -2 * (outputs == 1)), strict=True):
                parameter.value.fill(value)
            self._stage_names.append(name)
            self.probes.append(probe)

    def forward(  # type: ignore[override]
        self, x: FloatArray, training: bool = False
    ) -> list[FloatArray]:
        """Return the output logits for `x`, followed by the logits of each probe."""
        logits, states = self.net.forward_stages(x, training)
        probe_logits = (
            probe.forward_shifted(states[name], training, saturate=False)
            for name, probe in zip(self._stage_names, self.probes, strict=True)
        )
        return [logits, *probe_logits]

    def backward_parameters(self, gradients: list[FloatArray]) -> None:  # type: ignore[override]
        stage_gradients: dict[str, FloatArray] = {}
        probes = zip(self._stage_names, self.probes, gradients[1:], strict=True)
        for name, probe, gradient in probes:
            input_gradient, _ = probe.backward_shifted(gradient)
            assert input_gradient is not None
            stage_gradients[name] = input_gradient + stage_gradients.get(name, 0)
        self.net.backward_stages(gradients[0], stage_gradients)
        for parameter in self.net.parameters() if self._mirrored else ():
            parameter.grad[...] = symmetrize_weights(parameter.grad)


class EdgeLoss:
    """Binary cross-entropy over the outputs of `Probed`.

    `edge_weight` weights the rare edge pixels, and `probe_weight` weights each probe's loss.
    """

    def __init__(self, edge_weight: float, probe_weight: float = 0.2) -> None:
        self._cross_entropy, self._probe_weight = BinaryCrossEntropy(edge_weight), probe_weight

    def __call__(
        self, outputs: list[FloatArray], target: EdgeTargets
    ) -> tuple[float, list[FloatArray]]:
        pyramid = [
            [plane[..., None] for plane in (target if isinstance(target, tuple) else [target])]
        ]
        while pyramid[-1][0].size > min(logits.size for logits in outputs):
            pyramid.append([downsample(plane) for plane in pyramid[-1]])
        targets_by_shape = {planes[0].shape: _normalize_targets(*planes) for planes in pyramid}
        total_loss, gradients = 0.0, []
        for logits in outputs:
            weight = 1.0 if logits is outputs[0] else self._probe_weight
            loss, gradient = self._cross_entropy(logits, targets_by_shape[logits.shape])
            gradient *= weight
            total_loss += weight * loss
            gradients.append(gradient)
        return total_loss, gradients


def _normalize_targets(targets: FloatArray, validity: FloatArray | None = None) -> EdgeTargets:
    """Return the targets of `BinaryCrossEntropy` for which it averages over valid pixels only."""
    if validity is None:
        return targets
    fractions = np.divide(targets, validity, out=np.zeros_like(targets), where=validity > 0)
    return fractions.clip(0, 1), validity / (validity.mean() or 1)
