"""Network parameters and their initialisers."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cenn.errors import UsageError
from cenn.kernels.layers.vectors import FloatDType
from cenn.kernels.runtime.buffers import allocate_aligned
from cenn.typing import Array, FloatArray, Shape

type Initializer = Callable[[Shape, np.random.Generator], FloatArray]


def he(shape: Shape, rng: np.random.Generator) -> FloatArray:
    """Sample normal weights with variance 2 / fan-in, which preserves variance through ReLUs.

    Args:
        shape: The shape of the weights, whose last two axes are the inputs and the outputs.
        rng: The random generator.

    Returns:
        A float32 array of `shape`.
    """
    return rng.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[:-1]))


def glorot(shape: Shape, rng: np.random.Generator) -> FloatArray:
    """Sample uniform weights with variance 2 / (fan-in + fan-out), for tanh and linear layers.

    Args:
        shape: The shape of the weights, whose last two axes are the inputs and the outputs.
        rng: The random generator.

    Returns:
        A float32 array of `shape`.
    """
    fan_sum = math.prod(shape[:-2]) * (shape[-2] + shape[-1])
    return (2 * rng.random(shape, np.float32) - 1) * math.sqrt(6 / fan_sum)


INITIALIZERS: dict[str, Initializer] = {"he": he, "glorot": glorot}


class Parameter:
    """An array and its gradient. Initialisation is lazy, so that the `seed` of `fit` applies.

    `version` increases when either array is replaced or `trainable` changes, since a recorded
    training pass refers to the arrays by address. Modifying them in place leaves it unchanged.

    Args:
        shape: The shape of the value and of the gradient.
        initial: The initial value of every element, or a function such as `he` that samples them.
        decays: Whether weight decay and the L1 and L2 penalties apply.
        trainable: Whether optimisers update the value.
    """

    def __init__(
        self,
        shape: Shape,
        initial: Initializer | float,
        decays: bool = True,
        trainable: bool = True,
    ) -> None:
        self.shape, self.is_regularized, self._trainable = tuple(shape), decays, trainable
        self.dtype: FloatDType = np.dtype(np.float32)
        self._initializer = initial
        self._value: Array | None = None
        self._grad: Array | None = None
        self.version = 0

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_initialized(self) -> bool:
        """Whether the value has been set."""
        return self._value is not None

    @property
    def trainable(self) -> bool:
        """Whether optimisers update the value."""
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        if trainable != self._trainable:
            self._trainable = trainable
            self.clear_gradient()  # No optimiser resets the gradient of a frozen parameter.

    @property
    def value(self) -> Array:
        """The underlying array, which may be modified in place."""
        return self.initialize(np.random.default_rng()) if self._value is None else self._value

    @value.setter
    def value(self, value: ArrayLike) -> None:
        if np.shape(value) != self.shape:
            raise UsageError(
                f"Parameter.value must have shape {self.shape}, but got shape {np.shape(value)}."
            )
        if value is not self._value:
            self._value = allocate_aligned(self.shape, self.dtype, value)
            self.version += 1

    @property
    def grad(self) -> Array:
        """The gradient. Backward passes accumulate into it, and optimisers reset it to zero."""
        if self._grad is None:
            self._grad = allocate_aligned(self.shape, self.dtype, 0)
        return self._grad

    @grad.setter
    def grad(self, gradient: ArrayLike) -> None:
        if gradient is not self._grad:
            self.clear_gradient()
            self.grad[...] = gradient

    def initialize(self, rng: np.random.Generator) -> Array:
        """Replace the value with a new initial value sampled from `rng`, and return it."""
        initial = self._initializer
        self.value = initial(self.shape, rng) if callable(initial) else np.full(self.shape, initial)
        return self.value

    def clear_gradient(self) -> None:
        """Free the gradient. The next access allocates a zero gradient."""
        self._grad = None
        self.version += 1

    def convert_dtype(self, dtype: DTypeLike) -> None:
        """Convert the value to `dtype`, and clear the gradient."""
        self.dtype = cast(FloatDType, np.dtype(dtype))
        self.clear_gradient()
        if self._value is not None and self._value.dtype != self.dtype:
            self._value = allocate_aligned(self.shape, self.dtype, self._value)
