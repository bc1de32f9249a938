"""Layers that centre and scale each channel."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import UsageError, validate_number
from cenn.kernels.layers import normalization as kernels
from cenn.kernels.layers.vectors import UNBOUNDED, Bounds
from cenn.typing import Array, FloatArray
from deep.layers.base import Clipping, Layer
from deep.layers.builtin import builtin
from deep.layers.validation import validate_input, validate_integers, validate_shortcut_shape
from deep.parameters import Parameter


@builtin
class BatchNorm(Clipping):
    """Normalises each channel of vectors, images or sequences over all the other axes.

    Training uses the batch's statistics, and updates their running averages for prediction. If
    neither `weight` nor `bias` is trainable, it uses those averages and leaves them unchanged.

    Args:
        channels: The size of the input's last axis.
        momentum: The weight of each batch in the running averages, from 0 to 1.
        epsilon: Added to the variance, to avoid division by zero.

    Raises:
        UsageError: If an argument is outside its range.
    """

    def __init__(self, channels: int, momentum: float = 0.1, epsilon: float = 1e-5) -> None:
        validate_integers(self, channels=channels)
        self.channels = channels
        self.momentum = validate_number(f"In {self!r}, momentum", momentum, at_least=0, at_most=1)
        self.epsilon = validate_number(f"In {self!r}, epsilon", epsilon, above=0)
        self.weight = Parameter((channels,), 1.0, decays=False)
        self.bias = Parameter((channels,), 0.0, decays=False)
        self.mean = Parameter((channels,), 0.0, decays=False, trainable=False)
        self.variance = Parameter((channels,), 1.0, decays=False, trainable=False)

    def get_scale_and_shift(self) -> tuple[FloatArray, FloatArray]:
        """Return the per-channel affine transform that the layer applies in inference."""
        scale = self.weight.value / np.sqrt(self.variance.value + self.epsilon)
        return scale, self.bias.value - self.mean.value * scale

    def forward(
        self,
        x: FloatArray,
        training: bool = False,
        clip: Bounds | None = None,
        addend: FloatArray | None = None,
    ) -> FloatArray:
        """Normalise `x`. With an `addend`, the caller must backpropagate through `clip`."""
        x = validate_input(self, x, "...", self.channels, dtype=self.weight.dtype)
        bounds = clip or UNBOUNDED
        if training:
            # The kernels use the running statistics if the count is 1.
            is_frozen = not (self.weight.trainable or self.bias.trainable)
            count = 1 if is_frozen else x.size // self.channels
            *coefficients, inverse_std = self._update_statistics(x, count)
            gradient_bounds = bounds if addend is None else UNBOUNDED
            self.remember(x, count, coefficients, inverse_std, gradient_bounds)
        else:
            coefficients = list(self.get_scale_and_shift())
        if addend is None:
            return kernels.apply_affine(x, per_channel=coefficients[:2], scalars=bounds)
        validate_shortcut_shape(x.shape, addend)
        return kernels.apply_affine_with_addend(
            x, addend, per_channel=coefficients[:2], scalars=bounds
        )

    def backward(self, gradient: FloatArray) -> FloatArray:
        x, count, coefficients, inverse_std, bounds = self.recall()
        sums = kernels.sum_gradient_moments.run_into(
            (), gradient, x, per_channel=coefficients, scalars=bounds
        )
        linear_fit = np.empty_like(sums, x.dtype)
        sample_weight = 1 / count if count > 1 else 0  # Each element's weight in the statistics.
        grads = self.weight.grad, self.bias.grad
        kernels.compute_channel_gradients.run_into(
            (*linear_fit, *grads), *sums, inverse_std, *grads, scalars=[sample_weight]
        )
        return kernels.compute_input_gradient(
            gradient, x, per_channel=(*coefficients, *linear_fit), scalars=bounds
        )

    def _update_statistics(self, x: FloatArray, count: int) -> FloatArray:
        """Update the running statistics. Return the scale, shift, mean and inverse std of `x`."""
        rows, statistics = x.reshape(-1, self.channels), np.empty((4, self.channels), x.dtype)
        pivot = rows[len(rows) // 2]
        values = self.weight.value, self.bias.value, self.mean.value, self.variance.value
        sums = kernels.sum_deviations.run_into((), x, per_channel=[pivot])
        scalars = count, self.momentum, self.epsilon
        kernels.compute_statistics.run_into(
            (*statistics, *values[2:]), *sums, pivot, *values, scalars=scalars
        )
        return statistics


@builtin
class Standardize(Layer):
    """`(x - mean) / std` per channel, with constants that are saved with the model.

    Args:
        mean: One mean for all channels, or one for each.
        std: One standard deviation for all channels, or one for each.

    Raises:
        UsageError: If a value is not finite, or `std` is not positive.
    """

    def __init__(self, mean: ArrayLike = 0.0, std: ArrayLike = 1.0) -> None:
        mean, std = np.broadcast_arrays(np.ravel(mean).astype(float), np.ravel(std).astype(float))
        if not (np.isfinite([mean, std]).all() and (std > 0).all()):
            raise UsageError(
                "Standardize expects a finite mean and a finite, positive std, "
                f"but got mean={mean} and std={std}."
            )
        self._scale, self._shift = 1 / std, -mean / std

    @classmethod
    def of(cls, data: Array) -> Self:
        """Create a layer with the statistics of `data`. A constant channel is only centred."""
        rows = np.reshape(data, (-1, np.shape(data)[-1]))
        mean = rows.mean(axis=0, dtype=np.float64)
        chunks = np.array_split(rows, 1 + rows.size // 2**20)  # Limits the float64 temporaries.
        std = np.sqrt(sum(np.square(chunk - mean).sum(axis=0) for chunk in chunks) / len(rows))
        return cls(mean.tolist(), np.where(std > 1e-9 * abs(mean), std, 1).tolist())

    def get_scale_and_shift(self) -> tuple[FloatArray, FloatArray]:
        """Return the per-channel affine transform that the layer applies."""
        return self._scale, self._shift

    def forward(self, x: FloatArray, training: bool = False) -> FloatArray:
        x = validate_input(self, x, "...", self._scale.size if self._scale.size > 1 else "C")
        return kernels.apply_affine(x, per_channel=self.get_scale_and_shift(), scalars=UNBOUNDED)

    def backward(self, gradient: FloatArray) -> FloatArray:
        return kernels.apply_affine(gradient, per_channel=(self._scale, 0), scalars=UNBOUNDED)
