"""Dense and convolutional layers."""

from typing import Literal, TypedDict, Unpack, get_args

import numpy as np

from cenn.errors import validate_choice
from cenn.kernels.layers import convolution, pointwise
from cenn.kernels.layers.borders import Border, Pair, to_pair
from cenn.kernels.layers.matmul import matmul
from cenn.kernels.layers.packing import PackedMatrix, pack_matrix
from cenn.kernels.layers.vectors import Bounds
from cenn.kernels.runtime.buffers import allocate_aligned
from cenn.typing import FloatArray, Shape
from deep.layers.base import Caching, Clipping
from deep.layers.builtin import builtin
from deep.layers.normalization import BatchNorm
from deep.layers.validation import (
    make_shape_error,
    validate_input,
    validate_integers,
    validate_shortcut_shape,
)
from deep.layers.weight_cache import WeightCache, get_weights
from deep.parameters import INITIALIZERS, Parameter

type _Matrix = FloatArray | PackedMatrix


class _EpilogueOptions(TypedDict, total=False):
    scale: FloatArray | None
    bias: FloatArray | None
    addend: FloatArray | None
    clip: Bounds | None


class Linear[Weights](Clipping, Caching):
    """Weighted sums plus a bias. `Weights` is the form in which its kernel takes the weights."""

    def __init__(self, shape: Shape, bias: bool, initial: str) -> None:
        validate_choice(f"In {self!r}, initial", initial, INITIALIZERS)
        self.weight = Parameter(shape, INITIALIZERS[initial])
        self.bias = Parameter(shape[-1:], 0.0, decays=False) if bias else None

    def forward(
        self,
        x: FloatArray,
        training: bool = False,
        clip: Bounds | None = None,
        *,
        norm: BatchNorm | None = None,
        addend: FloatArray | None = None,
        cache: WeightCache | None = None,
    ) -> FloatArray:
        """Compute `clip(norm(self(x)) + addend)`.

        `norm`, `addend` and `cache` are for inference only.
        """
        x = self._validate_batch(x)

        def fold_norm(persistent: bool) -> tuple[Weights, FloatArray | None, FloatArray | None]:
            scale, bias = None, self.bias.value if self.bias else None
            if norm:
                scale, shift = norm.get_scale_and_shift()
                bias = shift if bias is None else bias * scale + shift
            return self._prepare_weights(persistent), scale, bias

        weights, scale, bias = get_weights(cache, (self, norm), fold_norm)
        if addend is not None:
            validate_shortcut_shape(self._get_output_shape(x.shape, weights), addend)
        y = self._compute_output(x, weights, scale=scale, bias=bias, addend=addend, clip=clip)
        if training:
            self.remember(x, y if clip else None, clip)
        return y

    def backward(self, gradient: FloatArray, addend: FloatArray | None = None) -> FloatArray:
        """Run `Layer.backward`, and add `addend` to the input gradient."""
        return self._compute_input_gradient(*self._accumulate_gradients(gradient), addend)

    def backward_parameters(self, gradient: FloatArray) -> None:
        self._accumulate_gradients(gradient)

    def _accumulate_gradients(self, gradient: FloatArray) -> tuple[FloatArray, Shape]:
        """Add to the parameter gradients; return the pre-clip gradient and the input shape."""
        x, y, clip = self.recall()
        gradient = np.asarray(gradient, x.dtype)
        if clip:
            gradient, sums = pointwise.compute_clip_gradient_and_sums(gradient, y, clip)
        if self.bias:
            pointwise.add_in_place(
                self.bias.grad, sums if clip else pointwise.sum_by_channel(gradient)
            )
        self._add_weight_gradient(x, gradient)
        return gradient, x.shape

    def _prepare_weights(self, persistent: bool = False) -> Weights:
        """Return the weights for `_compute_output`, optimised for reuse if `persistent`."""
        raise NotImplementedError

    def _get_output_shape(self, shape: Shape, weights: Weights) -> Shape:
        raise NotImplementedError

    def _validate_batch(self, x: FloatArray) -> FloatArray:
        raise NotImplementedError

    def _compute_output(
        self, x: FloatArray, weights: Weights, **epilogue: Unpack[_EpilogueOptions]
    ) -> FloatArray:
        raise NotImplementedError

    def _add_weight_gradient(self, x: FloatArray, gradient: FloatArray) -> None:
        raise NotImplementedError

    def _compute_input_gradient(
        self, gradient: FloatArray, shape: Shape, addend: FloatArray | None
    ) -> FloatArray:
        raise NotImplementedError


@builtin
class Dense(Linear[_Matrix]):
    """`x @ weight + bias` along the last axis, and so also on each step of a sequence.

    Args:
        inputs: The size of the input's last axis.
        outputs: The size of the output's last axis.
        bias: Whether to add a learned bias.
        initial: The initialiser of the weights: "glorot" or "he".

    Raises:
        UsageError: If an argument is outside its range.
    """

    def __init__(
        self, inputs: int, outputs: int, bias: bool = True, initial: str = "glorot"
    ) -> None:
        validate_integers(self, inputs=inputs, outputs=outputs)
        super().__init__((inputs, outputs), bias, initial)

    def _prepare_weights(self, persistent: bool = False) -> _Matrix:
        return pack_matrix(self.weight.value, allocate_aligned) if persistent else self.weight.value

    def _get_output_shape(self, shape: Shape, weights: _Matrix) -> Shape:
        return *shape[:-1], weights.shape[1]

    def _validate_batch(self, x: FloatArray) -> FloatArray:
        return validate_input(self, x, "...", self.weight.shape[0], dtype=self.weight.dtype)

    def _compute_output(
        self, x: FloatArray, weights: _Matrix, **epilogue: Unpack[_EpilogueOptions]
    ) -> FloatArray:
        return matmul(x, weights, **epilogue)

    def _add_weight_gradient(self, x: FloatArray, gradient: FloatArray) -> None:
        (inputs, outputs), total = self.weight.shape, self.weight.grad
        matmul(x.reshape(-1, inputs).T, gradient.reshape(-1, outputs), addend=total, out=total)

    def _compute_input_gradient(
        self, gradient: FloatArray, shape: Shape, addend: FloatArray | None
    ) -> FloatArray:
        return matmul(gradient, self.weight.value.T, addend=addend)


@builtin
class Conv2d(Linear[convolution.Filter]):
    """Correlates (N, H, W, inputs) images with weights of shape (*size, inputs, outputs).

    Args:
        inputs: The number of input channels.
        outputs: The number of output channels.
        size: The height and width of the kernel: one integer, or a pair.
        stride: The distance between outputs, in input pixels.
        padding: The number of pixels added on each side, "valid" for 0, or "same" for one output
            per `stride` pixels.
        dilation: The distance between the kernel's taps.
        bias: Whether to add a learned bias.
        border: The values of the padding: "zeros", "edge" or "wrap".
        initial: The initialiser of the weights: "he" or "glorot".

    Raises:
        UsageError: If an argument is outside its range.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int | Pair,
        stride: int | Pair = 1,
        padding: int | Pair | Literal["same", "valid"] = 0,
        dilation: int | Pair = 1,
        bias: bool = True,
        border: Border = "zeros",
        initial: str = "he",
    ) -> None:
        validate_integers(self, inputs=inputs, outputs=outputs)
        validate_integers(self, allow_pairs=True, size=size, stride=stride, dilation=dilation)
        validate_choice(f"In {self!r}, border", border, get_args(Border))
        super().__init__((*to_pair(size), inputs, outputs), bias, initial)
        extent = (np.array(to_pair(size)) - 1) * dilation
        # Padding is symmetric, so a filter with no centre pixel gets a leading zero tap.
        self._zero_taps = to_pair((extent % 2 * (padding == "same")).tolist())
        extent += np.multiply(self._zero_taps, dilation)
        if isinstance(padding, str):
            validate_choice(f"In {self!r}, padding", padding, ("same", "valid"))
            padding = to_pair((extent // 2).tolist()) if padding == "same" else 0
        validate_integers(self, 0, allow_pairs=True, padding=padding)
        self._geometry = to_pair(stride), to_pair(padding), to_pair(dilation), border
        self._min_input_size = (extent + 1 - np.multiply(2, padding)).tolist()

    def supports_replay(self, training: bool) -> bool:
        return not (training and any(self._zero_taps))

    def make_filter(self, persistent: bool = False) -> convolution.Filter:
        """Return a `Filter` of the current weights, optimised for reuse if `persistent`."""
        weight, (top, left) = self.weight.value, self._zero_taps
        if top or left:
            weight = np.pad(weight, [(top, 0), (left, 0), (0, 0), (0, 0)])
        return convolution.Filter(weight, *self._geometry, persistent)

    _prepare_weights = make_filter

    def _get_output_shape(self, shape: Shape, weights: convolution.Filter) -> Shape:
        return weights.get_output_shape(shape)

    def _validate_batch(self, x: FloatArray) -> FloatArray:
        x = validate_input(self, x, "N", "H", "W", self.weight.shape[2], dtype=self.weight.dtype)
        if x.shape[1] < self._min_input_size[0] or x.shape[2] < self._min_input_size[1]:
            raise make_shape_error(self, f"images of at least {tuple(self._min_input_size)}", x)
        return x

    def _compute_output(
        self, x: FloatArray, weights: convolution.Filter, **epilogue: Unpack[_EpilogueOptions]
    ) -> FloatArray:
        return convolution.convolve(x, weights, **epilogue)

    def _add_weight_gradient(self, x: FloatArray, gradient: FloatArray) -> None:
        top, left = self._zero_taps
        if top or left:
            self.weight.grad += convolution.compute_weight_gradient(
                x, gradient, self.make_filter()
            )[top:, left:]
        else:
            convolution.compute_weight_gradient(
                x, gradient, self.make_filter(), accumulator=self.weight.grad
            )

    def _compute_input_gradient(
        self, gradient: FloatArray, shape: Shape, addend: FloatArray | None
    ) -> FloatArray:
        return convolution.compute_input_gradient(gradient, self.make_filter(), shape, addend)
