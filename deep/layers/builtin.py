"""The decorator that marks a layer class as part of `deep`."""

import copy
from functools import wraps

import numpy as np

from deep.layers.base import Layer

#: The classes that files refer to by name alone. A subclass is never added implicitly.
BUILTIN_LAYERS: dict[str, type[Layer]] = {}


def builtin[T: Layer](cls: type[T]) -> type[T]:
    """Make each instance of exactly `cls` read-only once it is constructed, as `is_builtin`."""
    construct = cls.__init__

    @wraps(construct)
    def construct_and_freeze(layer: T, *args: object, **kwargs: object) -> None:
        if construct is not object.__init__:
            construct(layer, *args, **kwargs)
        if type(layer) is cls:
            positional, keywords = layer.arguments
            keywords = {name: _copy_argument(value) for name, value in keywords.items()}
            layer.arguments = tuple(map(_copy_argument, positional)), keywords
            layer._fixed_members = layer._get_members()
            layer.is_builtin = True

    cls.__init__ = construct_and_freeze  # type: ignore[assignment, method-assign]
    BUILTIN_LAYERS[cls.__name__] = cls
    return cls


def _copy_argument(value: object) -> object:
    """Copy `value` if it is a list or an array, which the caller could modify before a save."""
    return copy.copy(value) if isinstance(value, list | np.ndarray) else value
