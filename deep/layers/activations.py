"""Elementwise activations, softmax and dropout."""

import math

import numpy as np

from cenn.errors import validate_number
from cenn.kernels.layers import pointwise
from cenn.kernels.layers.vectors import Bounds
from cenn.kernels.runtime.buffers import allocate_array
from cenn.kernels.runtime.replay import run_before_each_replay
from cenn.typing import FloatArray
from deep.layers.base import Layer
from deep.layers.builtin import builtin
from deep.layers.validation import validate_input, validate_integers
from deep.parameters import Parameter


class Activation(Layer):
    """A function whose derivative can be computed from its output."""

    def forward(self, x: FloatArray, training: bool = False) -> FloatArray:
        y = self._compute_output(validate_input(self, x))
        if training:
            self.remember(y)
        return y

    def backward(self, gradient: FloatArray) -> FloatArray:
        return self._compute_gradient(gradient, *self.recall())

    def _compute_output(self, x: FloatArray) -> FloatArray:
        raise NotImplementedError

    def _compute_gradient(self, gradient: FloatArray, y: FloatArray) -> FloatArray:
        raise NotImplementedError


class Clip(Activation):
    """Clips each element to `bounds`."""

    bounds: Bounds

    def _compute_output(self, x: FloatArray) -> FloatArray:
        return pointwise.clip(x, *self.bounds)

    def _compute_gradient(self, gradient: FloatArray, y: FloatArray) -> FloatArray:
        return pointwise.compute_clip_gradient(gradient, y, *self.bounds)


@builtin
class ReLU(Clip):
    """`max(x, 0)`."""

    bounds = (0.0, math.inf)


@builtin
class Saturation(Clip):
    """The output function of a cellular network, (|x + 1| - |x - 1|) / 2."""

    bounds = (-1.0, 1.0)


@builtin
class Sigmoid(Activation):
    """`1 / (1 + exp(-x))`."""

    def _compute_output(self, x: FloatArray) -> FloatArray:
        return pointwise.sigmoid(x)

    def _compute_gradient(self, gradient: FloatArray, y: FloatArray) -> FloatArray:
        return pointwise.compute_sigmoid_gradient(gradient, y)


@builtin
class Tanh(Activation):
    """The hyperbolic tangent."""

    def _compute_output(self, x: FloatArray) -> FloatArray:
        return pointwise.tanh(x)

    def _compute_gradient(self, gradient: FloatArray, y: FloatArray) -> FloatArray:
        return pointwise.compute_tanh_gradient(gradient, y)


@builtin
class ELU(Activation):
    """`alpha * (exp(x) - 1)` for negative `x`, and `x` otherwise.

    Args:
        alpha: The magnitude of the output's lower bound.

    Raises:
        UsageError: If `alpha` is negative.
    """

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = validate_number(f"In {self!r}, alpha", alpha, at_least=0)

    def _compute_output(self, x: FloatArray) -> FloatArray:
        return pointwise.compute_elu(x, scalars=[self.alpha])

    def _compute_gradient(self, gradient: FloatArray, y: FloatArray) -> FloatArray:
        return pointwise.compute_elu_gradient(gradient, y, scalars=[self.alpha])


@builtin
class Softmax(Activation):
    """Probabilities along the last axis. `CrossEntropy` applies its own softmax."""

    def supports_replay(self, training: bool) -> bool:
        return False

    def _compute_output(self, x: FloatArray) -> FloatArray:
        exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
        return exponentials / exponentials.sum(axis=-1, keepdims=True)

    def _compute_gradient(self, gradient: FloatArray, y: FloatArray) -> FloatArray:
        return y * (gradient - (gradient * y).sum(axis=-1, keepdims=True))


@builtin
class PReLU(Layer):
    """`slope * x` for negative `x`, with a learned `slope`.

    Args:
        channels: The number of channels, each with its own slope, or 1 for a shared slope.
        slope: The initial slope.

    Raises:
        UsageError: If `channels` is not a positive integer.
    """

    def __init__(self, channels: int = 1, slope: float = 0.25) -> None:
        validate_integers(self, channels=channels)
        self.slope = Parameter((channels,), float(slope), decays=False)

    def supports_replay(self, training: bool) -> bool:
        return not training

    def forward(self, x: FloatArray, training: bool = False) -> FloatArray:
        x = validate_input(self, x, "...", self.slope.size if self.slope.size > 1 else "C")
        if training:
            self.remember(x)
        return pointwise.compute_leaky_relu(x, per_channel=[self.slope.value])

    def backward(self, gradient: FloatArray) -> FloatArray:
        (x,), slopes = self.recall(), [self.slope.value]
        out = allocate_array(x.shape, gradient.dtype)
        (sums,) = pointwise.compute_leaky_relu_gradients.run_into(
            (out,), gradient, x, per_channel=slopes
        )
        if self.slope.trainable:
            self.slope.grad += sums if self.slope.size > 1 else sums.sum()
        return out


@builtin
class LeakyReLU(PReLU):
    """`slope * x` for negative `x`, and `x` otherwise.

    Args:
        slope: The slope, which is not learned.
    """

    def __init__(self, slope: float = 0.01) -> None:
        super().__init__(1, slope)
        self.slope.trainable = False


@builtin
class Dropout(Layer):
    """In training, zeroes random elements and rescales the others.

    Args:
        chance: The probability that an element is zeroed.

    Raises:
        UsageError: If `chance` is negative, or 1 or more.
    """

    _state_attributes = (*Layer._state_attributes, "rng")

    def __init__(self, chance: float = 0.5) -> None:
        self.chance = validate_number(f"In {self!r}, chance", chance, at_least=0, below=1)
        self.rng = np.random.default_rng(0)  # `Trainer` replaces this with its own generator.

    def forward(self, x: FloatArray, training: bool = False) -> FloatArray:
        if not training:
            return x
        seed = np.empty(1, np.int64)
        run_before_each_replay(lambda: seed.fill(self.rng.integers(2**31)))
        self.remember(seed)
        return pointwise.apply_dropout(validate_input(self, x), self.chance, seed)

    def backward(self, gradient: FloatArray) -> FloatArray:
        return pointwise.apply_dropout(gradient, self.chance, *self.recall())
