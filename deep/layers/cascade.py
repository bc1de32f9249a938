"""A sequence of layers, with adjacent layers fused to minimise passes over memory."""

from collections.abc import Iterator
from typing import NamedTuple, Self, TypeGuard, overload

from cenn.errors import UsageError
from cenn.kernels.layers import pointwise
from cenn.kernels.layers.vectors import Bounds
from cenn.typing import FloatArray, Slice
from deep.layers.activations import Clip
from deep.layers.base import Caching, Clipping, Layer
from deep.layers.builtin import builtin
from deep.layers.linear import Linear
from deep.layers.normalization import BatchNorm
from deep.layers.spatial import Flatten, MaxPool2d
from deep.layers.validation import ShapeError, validate_shortcut_shape
from deep.layers.weight_cache import WeightCache


class _FusedStep(NamedTuple):
    """A layer, with the following normalisation and clip that are fused into it."""

    layer_index: int
    layer: Layer
    norm: BatchNorm | None = None
    clip: Bounds | None = None

    def accepts_addend(self, training: bool) -> bool:
        """Return whether `forward` supports an `addend`, and a clip after the addition."""
        is_folded = _is_builtin(self.layer, Linear) and not training
        return (is_folded or _is_builtin(self.layer, BatchNorm)) and not self.clip

    def forward(
        self,
        x: FloatArray,
        training: bool,
        cache: WeightCache | None,
        addend: FloatArray | None = None,
    ) -> FloatArray:
        operands = {"norm": self.norm, "clip": self.clip, "addend": addend}
        fused = {name: operand for name, operand in operands.items() if operand is not None}
        try:
            return run_forward(self.layer, x, training, cache, **fused)
        except ShapeError as error:
            raise ShapeError(f"Layer {self.layer_index}: {error}") from None


@builtin
class Cascade(Caching):
    """Applies `layers` in order. An index returns a layer, and a slice a network sharing them."""

    _state_attributes = (*Layer._state_attributes, "_steps")

    def __init__(self, *layers: Layer) -> None:
        for layer in layers:
            if not isinstance(layer, Layer):
                raise UsageError(
                    f"Each of layers must be a Layer instance, such as ReLU(), but got {layer!r}. "
                    "Pass the layers as separate arguments."
                )
        self.layers = layers
        self.dtype = max((layer.dtype for layer in layers), default=self.dtype)
        self._steps = {training: _fuse_layers(layers, training) for training in (False, True)}

    @overload
    def __getitem__(self, index: int) -> Layer: ...
    @overload
    def __getitem__(self, index: Slice) -> Self: ...
    def __getitem__(self, index: int | Slice) -> Layer:
        return type(self)(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def forward(
        self, x: FloatArray, training: bool = False, *, cache: WeightCache | None = None
    ) -> FloatArray:
        for step in self._steps[bool(training)]:
            x = step.forward(x, training, cache)
        return x

    def forward_and_add(
        self,
        x: FloatArray,
        training: bool,
        addend: FloatArray,
        clip: Bounds | None,
        cache: WeightCache | None,
    ) -> FloatArray:
        """Compute `clip(forward(x) + addend)`. The caller must backpropagate through `clip`.

        `x`, `training` and `cache` are passed to each layer, and `addend` has the output's shape.
        """
        steps = self._steps[bool(training)]
        for step in steps:
            if step is steps[-1] and step.accepts_addend(training):
                return step._replace(clip=clip).forward(x, training, cache, addend)
            x = step.forward(x, training, cache)
        validate_shortcut_shape(x.shape, addend)
        return pointwise.add(x, addend, clip)

    def backward(self, gradient: FloatArray, addend: FloatArray | None = None) -> FloatArray:
        """Run `Layer.backward`, and add `addend` to the input gradient."""
        steps = self._steps[True]
        for step in reversed(steps):
            if step is steps[0]:
                return run_backward(step.layer, gradient, addend)
            gradient = step.layer.backward(gradient)
        return gradient if addend is None else pointwise.add(gradient, addend)

    def backward_parameters(self, gradient: FloatArray) -> None:
        layers = [step.layer for step in self._steps[True]]
        # The layers before the first trainable parameter need no gradient.
        start = next((i for i, layer in enumerate(layers) if layer.parameters()), len(layers))
        for layer in reversed(layers[start + 1 :]):
            gradient = layer.backward(gradient)
        if start < len(layers):
            layers[start].backward_parameters(gradient)
        for layer in layers[:start]:
            layer.clear_saved_values()

    def _is_read_only(self, name: str) -> bool:
        # `_steps` is derived from `layers`, in a subclass too.
        return super()._is_read_only(name) or (name == "layers" and "_steps" in vars(self))


def get_output_layer(net: Layer) -> Layer:
    """Return the layer of `net` that computes its output values, inside any nested sequences."""
    if not isinstance(net, Cascade):
        return net
    layers = [layer for layer in net if not isinstance(layer, Flatten)]
    return get_output_layer(layers[-1]) if layers else net


def run_forward(
    layer: Layer, x: FloatArray, training: bool, cache: WeightCache | None, **fused: object
) -> FloatArray:
    """Call `layer.forward` with the `fused` operands, and with `cache` if it accepts one."""
    if cache is not None and _is_builtin(layer, Caching):
        fused["cache"] = cache
    return layer.forward(x, training, **fused)


def run_backward(layer: Layer, gradient: FloatArray, addend: FloatArray | None) -> FloatArray:
    """Return `layer.backward(gradient) + addend`, in one pass if `layer` supports that."""
    if layer.is_builtin and isinstance(layer, Linear | Cascade):
        return layer.backward(gradient, addend)
    gradient = layer.backward(gradient)
    return gradient if addend is None else pointwise.add(gradient, addend)


def _is_builtin[T: Layer](layer: Layer, cls: type[T]) -> TypeGuard[T]:
    """Return whether `layer` is a `cls` that no user's subclass may have altered."""
    return layer.is_builtin and isinstance(layer, cls)


def _fuse_layers(layers: tuple[Layer, ...], training: bool) -> list[_FusedStep]:
    steps = [_FusedStep(index, layer) for index, layer in enumerate(layers)]
    # Clipping commutes with max pooling, and has fewer elements to process after it.
    for i in range(len(steps) - 1):
        if _is_builtin(steps[i].layer, Clip) and _is_builtin(steps[i + 1].layer, MaxPool2d):
            steps[i], steps[i + 1] = steps[i + 1], steps[i]
    fused = steps[:1]
    for step in steps[1:]:
        previous, layer = fused[-1], step.layer
        if _is_builtin(layer, Clip) and _is_builtin(previous.layer, Clipping) and not previous.clip:
            fused[-1] = previous._replace(clip=layer.bounds)
        elif _is_builtin(layer, BatchNorm) and not training and _can_fold_norm(previous, layer):
            fused[-1] = previous._replace(norm=layer)
        else:
            fused.append(step)
    return fused


def _can_fold_norm(step: _FusedStep, norm: BatchNorm) -> bool:
    layer = step.layer
    is_unfused = not (step.norm or step.clip)
    return _is_builtin(layer, Linear) and is_unfused and layer.weight.shape[-1] == norm.channels
