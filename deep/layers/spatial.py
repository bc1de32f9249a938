"""Layers that change the size of (N, H, W, C) images."""

from typing import Literal

from cenn.errors import UsageError, validate_choice
from cenn.kernels.layers import pooling
from cenn.kernels.layers.borders import Pair, to_pair
from cenn.kernels.layers.resizing import compute_resize_gradient, resize
from cenn.kernels.layers.vectors import Bounds
from cenn.typing import FloatArray
from deep.layers.base import Clipping, Layer
from deep.layers.builtin import builtin
from deep.layers.validation import make_shape_error, validate_input, validate_integers


class Pool(Layer):
    """Pools windows of `size` that are `stride` apart. With `ceil`, the last may be partial."""

    def __init__(
        self,
        size: int | Pair,
        stride: int | Pair | None = None,
        padding: int | Pair | Literal["same", "valid"] = 0,
        ceil: bool = False,
    ) -> None:
        stride = size if stride is None else stride
        validate_integers(self, allow_pairs=True, size=size, stride=stride)
        (rows, columns), max_size = to_pair(size), pooling.MAX_WINDOW_SIZE
        if isinstance(padding, str):
            validate_choice(f"In {self!r}, padding", padding, ("same", "valid"))
            if padding == "same" and not rows % 2 == columns % 2 == 1:
                raise UsageError(
                    f"In {self!r}, padding='same' requires an odd size, but got {size}. "
                    "For an even size, pass ceil=True instead."
                )
            padding = (rows // 2, columns // 2) if padding == "same" else 0
        validate_integers(self, 0, allow_pairs=True, padding=padding)
        for axis_size, axis_padding in zip(to_pair(size), to_pair(padding), strict=True):
            if not 2 * axis_padding <= axis_size <= max_size:
                raise UsageError(
                    f"In {self!r}, size must be from 2 × padding to {max_size}, "
                    f"but got size={size} and padding={padding}."
                )
        self.geometry = to_pair(size), to_pair(stride), to_pair(padding), bool(ceil)

    def _validate_batch(self, x: FloatArray) -> tuple[FloatArray, pooling.Windows]:
        x = validate_input(self, x, "N", "H", "W", "C")
        try:
            return x, pooling.compute_windows(x.shape, *self.geometry)
        except ValueError:
            raise make_shape_error(
                self, f"images that fit a window of size {self.geometry[0]}", x
            ) from None


@builtin
class MaxPool2d(Pool, Clipping):
    """The maximum of the pixels in each window.

    Args:
        size: The height and width of a window: one integer, or a pair.
        stride: The distance between windows. By default `size`.
        padding: The number of pixels added on each side, "valid" for 0, or "same" for `size // 2`.
        ceil: Whether to keep a partial last window.

    Raises:
        UsageError: If an argument is outside its range.
    """

    def forward(
        self, x: FloatArray, training: bool = False, clip: Bounds | None = None
    ) -> FloatArray:
        x, windows = self._validate_batch(x)
        y, argmax = pooling.max_pool(x, windows, clip, return_argmax=training)
        if training:
            self.remember(argmax, windows)
        return y

    def backward(self, gradient: FloatArray) -> FloatArray:
        return pooling.compute_max_pool_gradient(gradient, *self.recall())


@builtin
class AvgPool2d(Pool):
    """The mean of the pixels in each window, excluding padding.

    Args:
        size, stride, padding, ceil: As for `MaxPool2d`.

    Raises:
        UsageError: If an argument is outside its range.
    """

    def forward(self, x: FloatArray, training: bool = False) -> FloatArray:
        x, _ = self._validate_batch(x)
        if training:
            self.remember(x.shape)
        return pooling.average_pool(x, *self.geometry)

    def backward(self, gradient: FloatArray) -> FloatArray:
        (shape,) = self.recall()
        return pooling.compute_average_pool_gradient(gradient, shape, *self.geometry)


@builtin
class GlobalAvgPool2d(Layer):
    """The per-channel mean of each image, with shape (N, C)."""

    def forward(self, x: FloatArray, training: bool = False) -> FloatArray:
        x = validate_input(self, x, "N", "H", "W", "C")
        if training:
            self.remember(x.shape)
        return pooling.average_pool(x, (x.shape[1], x.shape[2])).reshape(len(x), -1)

    def backward(self, gradient: FloatArray) -> FloatArray:
        (shape,) = self.recall()
        return pooling.compute_average_pool_gradient(gradient[:, None, None], shape, shape[1:3])


@builtin
class Upsample(Layer):
    """Upsamples (N, H, W, C) images.

    Args:
        scale: The integer factor, or a pair of them for the rows and the columns.
        mode: The interpolation: "bilinear" or "nearest".

    Raises:
        UsageError: If an argument is outside its range.
    """

    def __init__(self, scale: int | Pair = 2, mode: str = "bilinear") -> None:
        validate_integers(self, allow_pairs=True, scale=scale)
        validate_choice(f"In {self!r}, mode", mode, ("bilinear", "nearest"))
        self.scale, self.nearest = to_pair(scale), mode == "nearest"

    def forward(self, x: FloatArray, training: bool = False) -> FloatArray:
        x = validate_input(self, x, "N", "H", "W", "C")
        size = x.shape[1] * self.scale[0], x.shape[2] * self.scale[1]
        return resize(x, size, nearest=self.nearest)

    def backward(self, gradient: FloatArray) -> FloatArray:
        size = gradient.shape[1] // self.scale[0], gradient.shape[2] // self.scale[1]
        return compute_resize_gradient(gradient, size, self.nearest)


@builtin
class Flatten(Layer):
    """Reshapes each sample to a vector."""

    def forward(self, x: FloatArray, training: bool = False) -> FloatArray:
        x = validate_input(self, x)
        if training:
            self.remember(x.shape)
        return x.reshape(len(x), -1)

    def backward(self, gradient: FloatArray) -> FloatArray:
        return gradient.reshape(*self.recall())
