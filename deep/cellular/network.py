"""The trainable form of a multi-scale network."""

from cenn.kernels.layers.pointwise import add
from cenn.network.multiscale import IMAGE_SOURCE, Network, to_shifted_cells
from cenn.network.resampling import downsample_backward, upsample, upsample_backward
from cenn.typing import FloatArray
from deep.cellular.layer import Cellular
from deep.layers.base import Layer
from deep.layers.builtin import builtin
from deep.layers.validation import (
    validate_input,
)


@builtin
class CellularNetwork(Layer):
    """A copy of `network` that maps images (N, H, W, inputs) in 0..1 as `Network.run` does."""

    _state_attributes = (*Layer._state_attributes, "topology")

    def __init__(self, network: Network) -> None:
        # Checkpoints need only the weights. `export` creates the model that is saved.
        self.arguments = (), {}
        self.topology = network
        self.cells = tuple(
            Cellular.of(stage.template, stage.steps, stage.dt) for stage in network.stages
        )

    def export(self) -> Network:
        """Return a `Network` with the current weights."""
        pairs = zip(self.topology.stages, self.cells, strict=True)
        stages = [stage.replace(template=cells.export()) for stage, cells in pairs]
        return Network(stages)

    def forward(self, x: FloatArray, training: bool = False) -> FloatArray:
        return self.forward_stages(x, training)[0]

    def backward(self, gradient: FloatArray) -> FloatArray:
        return -2 * self.backward_stages(gradient, {}, needs_image_gradient=True)[IMAGE_SOURCE]

    def backward_parameters(self, gradient: FloatArray) -> None:
        self.backward_stages(gradient, {})

    def forward_stages(
        self, x: FloatArray, training: bool
    ) -> tuple[FloatArray, dict[str, FloatArray]]:
        """Return the logits for `x`, and the shifted state of each stage by name."""
        x = validate_input(
            self, x, "N", "H", "W", self.topology.inputs, dtype=self.cells[0].z.dtype
        )
        states, scales = {IMAGE_SOURCE: to_shifted_cells(x)}, self.topology.scales
        for stage, cells in zip(self.topology.stages, self.cells, strict=True):
            u, bias = self.topology.compute_stage_inputs(stage, states)
            saturate = stage.name not in self.topology.unsaturated_stages
            states[stage.name] = cells.forward_shifted(u, training, bias, saturate)
        if training:
            self.remember({name: state.shape for name, state in states.items()})
        return upsample(states[stage.name], x.shape, scales[stage.name]), states

    def backward_stages(
        self,
        gradient: FloatArray,
        stage_gradients: dict[str, FloatArray],
        needs_image_gradient: bool = False,
    ) -> dict[str, FloatArray]:
        """Backpropagate the logits' `gradient`, and `stage_gradients` of named stages' states."""
        (shapes,), stages, scales = self.recall(), self.topology.stages, self.topology.scales
        output_name = stages[-1].name
        output_gradient = upsample_backward(gradient, shapes[output_name], scales[output_name])
        gradients = stage_gradients | {output_name: output_gradient}

        def accumulate_gradient(name: str, addend: FloatArray) -> None:
            gradients[name] = add(gradients[name], addend) if name in gradients else addend

        for stage, cells in zip(reversed(stages), reversed(self.cells), strict=True):
            source = stage.source
            needs_input_gradient = needs_image_gradient or source != IMAGE_SOURCE
            input_gradient, bias_gradient = cells.backward_shifted(
                gradients.pop(stage.name), needs_input_gradient
            )
            if needs_input_gradient:
                assert input_gradient is not None
                if stage.shrinks:
                    gradients[source] = downsample_backward(
                        input_gradient, shapes[source], gradients.get(source)
                    )
                else:
                    accumulate_gradient(source, input_gradient)
            if stage.bias is not None:
                factor = scales[stage.bias] // scales[stage.name]
                accumulate_gradient(
                    stage.bias, upsample_backward(bias_gradient, shapes[stage.bias], factor)
                )
        return gradients
