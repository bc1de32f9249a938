"""The trainable cellular layer."""

import math
from functools import partial

import numpy as np

from cenn.errors import CennError
from cenn.kernels.layers.convolution import compute_input_gradient, compute_weight_gradient
from cenn.kernels.layers.pointwise import add, clip, compute_clip_gradient, sum_by_channel
from cenn.simulation.fixed_steps import (
    SATURATION_BOUNDS,
    Dynamics,
    make_centred_filter,
    sum_weights,
)
from cenn.templates.layered import LayeredTemplate
from cenn.templates.template import BOUNDARIES, get_padding_mode
from cenn.typing import Array, Cells, FloatArray, Shape
from deep.layers.base import Layer
from deep.layers.builtin import builtin
from deep.layers.validation import (
    validate_input,
    validate_integers,
)
from deep.parameters import Parameter

_BOUNDARIES = (-1.0, *BOUNDARIES)  # Zero padding of the shifted state x + 1 is a boundary of -1.


@builtin
class Cellular(Layer):
    """Coupled layers of cells, from inputs (N, H, W, inputs) to outputs y (N, H, W, layers).

    It takes Euler steps of dx/dt = -x + A*y + B*u + z from x = -1.

    Args:
        inputs: The number of input channels.
        layers: The number of layers of cells.
        steps: The number of Euler steps.
        dt: The step size, above 0 and at most 1.
        feedback: The kernel size of A, or 0 to omit A.
        control: The kernel size of B, or 0 to omit B and start from the saturated input.
        stride: 2 for one cell per 2×2 inputs, which requires an even `control`.
        boundary: -1, "zero_flux" or "periodic".

    Raises:
        CennError: If an argument is outside its range, or a kernel has no centre.
    """

    def __init__(
        self,
        inputs: int,
        layers: int,
        steps: int = 3,
        dt: float = 1.0,
        feedback: int = 3,
        control: int = 3,
        stride: int = 1,
        boundary: float | str = -1.0,
    ) -> None:
        validate_integers(self, inputs=inputs, layers=layers, steps=steps, stride=stride)
        validate_integers(self, 0, feedback=feedback, control=control)
        if not 0 < dt <= 1 or boundary not in _BOUNDARIES or not (control or inputs == layers):
            raise CennError(
                f"dt must be above 0 and at most 1, boundary must be one of {_BOUNDARIES}, and "
                f"control=0 requires inputs equal to layers, but got {self!r}."
            )
        self.inputs, self.layers, self.steps, self.dt = inputs, layers, steps, dt
        self.stride, self.boundary = stride, boundary
        shapes = (feedback, feedback, layers, layers), (control, control, inputs, layers)
        self.A = Parameter(shapes[0], partial(_sample_weights, gain=0.4)) if feedback else None
        self.B = Parameter(shapes[1], _sample_weights) if control else None
        self.z = Parameter((layers,), 0.0, decays=False)
        # If the initial state is the input, the parameter A is a residual on the identity kernel.
        self._feedback_offset = np.zeros(shapes[0], np.float32)
        if feedback and not control:
            self._feedback_offset[feedback // 2, feedback // 2] = np.eye(layers)
        A, B = (np.zeros(shape) if shape[0] else None for shape in shapes)
        # The constructor rejects kernel shapes that have no centre.
        LayeredTemplate(A, B, np.zeros(layers), stride=stride)

    @classmethod
    def of(cls, template: LayeredTemplate, steps: int, dt: float = 1.0) -> Cellular:
        """Create the layer that takes `steps` Euler steps of size `dt` and exports `template`."""
        A, B = template.A, template.B
        sizes = [0 if weights is None else len(weights) for weights in (A, B)]
        if template.initial != ("input" if B is None else -1):
            raise CennError(
                'To be trained, template.initial must be -1, or "input" if there is no B, '
                f"but got {template.initial!r}."
            )
        counts = template.inputs, template.layers
        layer = cls(*counts, steps, dt, sizes[0], sizes[1], template.stride, template.boundary)
        layer.z.value = Dynamics.from_template(template).z
        if layer.A and A is not None:
            layer.A.value = A - layer._feedback_offset
        if layer.B and B is not None:
            layer.B.value = B
        return layer

    def export(self) -> LayeredTemplate:
        """Return the template whose simulation takes the same Euler steps to the same output."""
        dynamics = self._make_dynamics()
        filters = dynamics.feedback, dynamics.control
        A, B = (kernel.weight if kernel else None for kernel in filters)
        z = dynamics.z - 1.0 + sum_weights(A, B)
        template = LayeredTemplate(A, B, z, -1.0 if self.B else "input", self.boundary, self.stride)
        return template.replace(duration=self.steps * self.dt, dt=self.dt, method="euler")

    def supports_replay(self, training: bool) -> bool:
        return False

    def forward(self, x: Cells, training: bool = False) -> Cells:
        u = validate_input(self, x, "N", "H", "W", self.inputs, dtype=self.z.dtype) + 1
        output = self.forward_shifted(u if self.B else clip(u, *SATURATION_BOUNDS), training)
        if training:
            self.remember(u)
        return output - 1

    def backward(self, gradient: FloatArray) -> FloatArray:
        (u,) = self.recall()
        input_gradient, _ = self.backward_shifted(gradient)
        assert input_gradient is not None
        return input_gradient if self.B else _backpropagate_saturation(input_gradient, u)

    def forward_shifted(
        self, u: FloatArray, training: bool, bias: FloatArray | None = None, saturate: bool = True
    ) -> FloatArray:
        """Run `forward` with the input and output shifted by +1, as in `Dynamics.run`.

        Args:
            u: The shifted input.
            training: Whether to save the values that `backward_shifted` needs.
            bias: A per-cell value that is added to z.
            saturate: Whether to return the shifted output instead of the shifted state.
        """
        history: list[Array] | None = [] if training else None
        dynamics = self._make_dynamics()
        result = dynamics.run(u, self.steps, self.dt, bias, saturate, history)
        if training:
            self.remember(dynamics, u, history, result if saturate else None)
        return result

    def backward_shifted(
        self, gradient: FloatArray, needs_input_gradient: bool = True
    ) -> tuple[FloatArray | None, FloatArray]:
        """Backpropagate `gradient` through `forward_shifted`.

        Return the gradients of the input and of the bias map. That of the input may be None if
        `needs_input_gradient` is false.
        """
        dynamics, u, history, output = self.recall()
        state_gradient = gradient if output is None else _backpropagate_saturation(gradient, output)
        drive_gradient = state_gradient
        for index, y in enumerate(reversed(history)):
            # A step is x += dt * (target - x), so the gradient splits between the target and x.
            target_gradient = state_gradient if self.dt == 1 else self.dt * state_gradient
            drive_gradient = add(drive_gradient, target_gradient) if index else target_gradient
            if not self.A:
                state_gradient = state_gradient - target_gradient
                continue
            compute_weight_gradient(y, target_gradient, dynamics.feedback, self.A.grad)
            feedback_gradient = compute_input_gradient(target_gradient, dynamics.feedback, y.shape)
            if y is not u:
                feedback_gradient = _backpropagate_saturation(feedback_gradient, y)
            if self.dt == 1:
                state_gradient = feedback_gradient
            else:
                state_gradient = state_gradient - target_gradient + feedback_gradient
        self.z.grad += sum_by_channel(drive_gradient)
        if not self.B:
            return state_gradient, drive_gradient
        compute_weight_gradient(u, drive_gradient, dynamics.control, self.B.grad)
        if not needs_input_gradient:
            return None, drive_gradient
        return compute_input_gradient(drive_gradient, dynamics.control, u.shape), drive_gradient

    def _make_dynamics(self) -> Dynamics:
        mode = get_padding_mode(self.boundary)
        A = make_centred_filter(self.A.value + self._feedback_offset, mode) if self.A else None
        B = make_centred_filter(self.B.value, mode, self.stride) if self.B else None
        return Dynamics(A, B, self.z.value, 0.0 if self.B else None)


def _backpropagate_saturation(gradient: FloatArray, shifted_state: FloatArray) -> FloatArray:
    return compute_clip_gradient(gradient, shifted_state, *SATURATION_BOUNDS)


def _sample_weights(shape: Shape, rng: np.random.Generator, gain: float = 1.0) -> FloatArray:
    return rng.standard_normal(shape) * gain / math.sqrt(math.prod(shape[:-1]))
