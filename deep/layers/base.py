"""The base class of all layers."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cenn.errors import UsageError
from cenn.kernels.layers.vectors import Bounds, FloatDType
from cenn.typing import FloatArray
from deep.layers.members import is_subscripted, iter_members
from deep.layers.validation import FLOAT_DTYPES, convert_input
from deep.layers.weight_cache import WeightCache
from deep.parameters import Parameter

type _Members = list[tuple[str, Layer | Parameter]]


class Layer:
    """A differentiable function. Its parameters and sublayers are found among its attributes.

    Attributes:
        arguments: The constructor's arguments, for `repr` and for saving.
        is_builtin: Whether the layer's exact class is one of `deep`. Only such a layer is fused
            or replayed, and its settings and sublayers are therefore read-only.
    """

    arguments: tuple[tuple[object, ...], dict[str, object]]
    is_builtin = False
    dtype: FloatDType = FLOAT_DTYPES[0]
    _saved_values: list[tuple[object, ...]]
    _fixed_members: _Members
    _is_initialized = False
    # These stay assignable in a built-in layer, and are not searched for parameters.
    _state_attributes: ClassVar[tuple[str, ...]] = ("_saved_values", "_is_initialized")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # An inherited `backward_parameters` would bypass an overriding `backward`.
        for base in cls.__mro__:
            if "backward_parameters" in vars(base):
                break
            if "backward" in vars(base):
                cls.backward_parameters = Layer.backward_parameters  # type: ignore[method-assign]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        layer = super().__new__(cls)
        layer.arguments, layer._saved_values = (args, kwargs), []
        return layer

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_read_only(name):
            raise UsageError(
                f"Cannot assign {name} of {self!r}: its settings and sublayers are read-only. "
                "Construct a new layer or network, or assign the value of a parameter."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        args, kwargs = self.arguments
        parts = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return f"{type(self).__name__}({', '.join(parts)})"

    def __call__(self, x: ArrayLike, training: bool = False) -> FloatArray:
        """Return the output for the batch `x`, which may have any real dtype."""
        return self.initialize().forward(convert_input(x, self.dtype), training)

    def forward(self, x: FloatArray, training: bool = False) -> FloatArray:
        """Return the output for `x`. If `training`, also save the values that `backward` needs."""
        raise NotImplementedError

    def backward(self, gradient: FloatArray) -> FloatArray:
        """Accumulate the parameter gradients for the output `gradient`; return the input's."""
        raise NotImplementedError

    def backward_parameters(self, gradient: FloatArray) -> None:
        """Run `backward` on `gradient` for a first layer, which may skip the input gradient."""
        self.backward(gradient)

    def remember(self, *values: object) -> None:
        """Push `values` for `recall`. The stack lets a layer run several times in one pass."""
        self._saved_values.append(values)

    def recall(self) -> tuple[Any, ...]:  # type: ignore[explicit-any]
        """Pop and return the values that the latest forward pass passed to `remember`."""
        if not self._saved_values:
            raise UsageError(
                f"{self!r} has no saved forward pass for backward. "
                "Call forward with training=True first."
            )
        return self._saved_values.pop()

    def supports_replay(self, training: bool) -> bool:
        """Return whether this built-in layer does all its own arithmetic on data in kernels.

        `training` selects the training passes instead of inference.
        """
        return True

    def clear_saved_values(self) -> None:
        """Discard the values that an unfinished pass saved in this layer and its sublayers."""
        for _, layer in self.named_layers():
            layer._saved_values.clear()

    def reset_state(self) -> None:
        """Discard the values saved by an unfinished pass, and the gradients."""
        self.clear_saved_values()
        for parameter in self.named_parameters().values():
            parameter.clear_gradient()

    def named_layers(
        self, prefix: str = "", ancestor_ids: tuple[int, ...] = ()
    ) -> Iterator[tuple[str, Layer]]:
        """Yield this layer and all its sublayers, each with its dotted name after `prefix`.

        A reference back to a layer in `ancestor_ids` does not make that layer a sublayer.
        """
        yield prefix, self
        ancestor_ids = (*ancestor_ids, id(self))
        for name, member in self._get_members():
            if isinstance(member, Layer) and id(member) not in ancestor_ids:
                yield from member.named_layers(f"{prefix}{name}.", ancestor_ids)

    def has_fixed_structure(self) -> bool:
        """Return whether no sublayer or parameter can be added, removed or replaced."""
        return all(layer.is_builtin for _, layer in self.named_layers())

    def named_parameters(self) -> dict[str, Parameter]:
        """Return each parameter once, by its dotted name, including non-trainable ones."""
        members = [
            (prefix + name, parameter)
            for prefix, layer in self.named_layers()
            for name, parameter in layer._get_members()
            if isinstance(parameter, Parameter)
        ]
        names: dict[Parameter, str] = {}
        # Listing a parameter in a dict as well does not change the name that files store.
        for name, parameter in sorted(members, key=lambda member: is_subscripted(member[0])):
            names.setdefault(parameter, name)
        return {name: parameter for parameter, name in names.items()}

    def parameters(self) -> list[Parameter]:
        """Return the trainable parameters."""
        return [parameter for parameter in self.named_parameters().values() if parameter.trainable]

    def initialize(self, seed: int = 0) -> Self:
        """Initialise the parameters that have no value yet, using the random `seed`."""
        if not self._is_initialized:
            rng = np.random.default_rng(seed)
            for parameter in self.named_parameters().values():
                if not parameter.is_initialized:
                    parameter.initialize(rng)
            self._is_initialized = self.has_fixed_structure()
        return self

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert this layer and its sublayers to `dtype`, in place."""
        if np.dtype(dtype) not in FLOAT_DTYPES:
            raise UsageError(f"dtype must be float32 or float64, but got {np.dtype(dtype)}.")
        for parameter in self.named_parameters().values():
            parameter.convert_dtype(np.dtype(dtype))
        for _, layer in self.named_layers():
            vars(layer)["dtype"] = np.dtype(dtype)
        return self

    def _is_read_only(self, name: str) -> bool:
        return self.is_builtin and name not in self._state_attributes

    def _get_members(self) -> _Members:
        if self.is_builtin:
            return self._fixed_members
        excluded = "arguments", *self._state_attributes
        attributes = {name: value for name, value in vars(self).items() if name not in excluded}
        return list(iter_members(attributes, (Layer, Parameter)))


class Clipping(Layer):
    """A layer that can fuse a following ReLU or saturation into its own pass."""

    def forward(
        self, x: FloatArray, training: bool = False, clip: Bounds | None = None
    ) -> FloatArray:
        """Run `Layer.forward`, and clip the output to the bounds `clip`."""
        raise NotImplementedError


class Caching(Layer):
    """A layer that can reuse its packed weights, or its sublayers', from the caller's `cache`."""

    def forward(
        self, x: FloatArray, training: bool = False, *, cache: WeightCache | None = None
    ) -> FloatArray:
        """Run `Layer.forward`, with the packed weights in `cache`."""
        raise NotImplementedError


def is_replayable(net: Layer, training: bool) -> bool:
    """Return whether a recording of the kernel calls of `net` reproduces its passes."""
    return all(
        layer.is_builtin and layer.supports_replay(training) and layer.dtype == net.dtype
        for _, layer in net.named_layers()
    )
