"""Layers that pass their input through several branches."""

from typing import cast

from cenn.errors import UsageError
from cenn.kernels.layers import channels, pointwise
from cenn.kernels.layers.vectors import Bounds
from cenn.typing import FloatArray
from deep.layers.base import Caching, Clipping, Layer
from deep.layers.builtin import builtin
from deep.layers.cascade import Cascade, run_backward, run_forward
from deep.layers.validation import ShapeError, validate_input
from deep.layers.weight_cache import WeightCache


@builtin
class Residual(Clipping, Caching):
    """`layers(x) + shortcut(x)`.

    Args:
        *layers: The layers of the main branch, in order.
        shortcut: The other branch, which must give the same shape. By default the identity.
    """

    def __init__(self, *layers: Layer, shortcut: Layer | None = None) -> None:
        self.body = Cascade(*layers)
        self.shortcut = Cascade() if shortcut is None else Cascade(shortcut)

    def __getitem__(self, index: int) -> Layer:
        return self.body[index]

    def forward(
        self,
        x: FloatArray,
        training: bool = False,
        clip: Bounds | None = None,
        *,
        cache: WeightCache | None = None,
    ) -> FloatArray:
        x = validate_input(self, x)
        shortcut = self.shortcut.forward(x, training, cache=cache)
        y = self.body.forward_and_add(x, training, shortcut, clip, cache)
        if training:
            self.remember(y if clip else None, clip)
        return y

    def backward(self, gradient: FloatArray) -> FloatArray:
        y, clip = self.recall()
        if clip:
            gradient = pointwise.compute_clip_gradient(gradient, y, *clip)
        if not self.shortcut.layers:
            return self.body.backward(gradient, addend=gradient)
        return self.shortcut.backward(gradient, addend=self.body.backward(gradient))


@builtin
class Parallel(Caching):
    """An inception block, which concatenates the channels of several branches.

    Args:
        *branches: The layers or networks that each receive the input.

    Raises:
        UsageError: If `branches` is empty.
    """

    def __init__(self, *branches: Layer) -> None:
        if not branches:
            raise UsageError(f"In {self!r}, branches must have at least one layer, but got none.")
        self.branches = tuple(
            branch if isinstance(branch, Cascade) else Cascade(branch) for branch in branches
        )

    def __getitem__(self, index: int) -> Layer:
        return cast(Layer, self.arguments[0][index])

    def forward(
        self, x: FloatArray, training: bool = False, *, cache: WeightCache | None = None
    ) -> FloatArray:
        x = validate_input(self, x)
        outputs = [run_forward(branch, x, training, cache) for branch in self.branches]
        if len({output.shape[:-1] for output in outputs}) > 1:
            shapes = ", ".join(str(output.shape) for output in outputs)
            raise ShapeError(
                f"Parallel expects branch outputs that differ only in channels, but got {shapes}."
            )
        if training:
            self.remember([output.shape[-1] for output in outputs])
        return channels.concatenate_channels(outputs)

    def backward(self, gradient: FloatArray) -> FloatArray:
        (channel_counts,), total = self.recall(), None
        for index in reversed(range(len(channel_counts))):
            branch_gradient = channels.slice_channels(
                gradient, sum(channel_counts[:index]), channel_counts[index]
            )
            total = run_backward(self.branches[index], branch_gradient, total)
        assert total is not None
        return total
