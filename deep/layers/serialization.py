"""Conversion between layers and the JSON descriptions that model files store."""

import inspect
from collections.abc import Iterator

import numpy as np

from cenn.errors import CennError
from deep.layers.base import Layer
from deep.layers.builtin import BUILTIN_LAYERS


def serialize_layer(value: object, visited: list[Layer] | None = None) -> object:
    """Convert a layer or a layer's argument to JSON values.

    A layer that occurs again is stored as its index in `visited`.
    """
    visited = [] if visited is None else visited
    if isinstance(value, list | tuple):
        return [serialize_layer(item, visited) for item in value]
    if not isinstance(value, Layer):
        return value
    if value in visited:
        return {"repeat": visited.index(value)}
    args, kwargs = _get_current_arguments(value)
    description = {
        "layer": _format_class_name(value),
        "arguments": serialize_layer(args, visited),
        "options": {name: serialize_layer(option, visited) for name, option in kwargs.items()},
    }
    visited.append(value)
    return description


def deserialize_layer(value: object, layers: list[Layer]) -> object:
    """Invert `serialize_layer`, and append each constructed layer to `layers`."""
    if isinstance(value, list):
        return tuple(deserialize_layer(item, layers) for item in value)
    if isinstance(value, dict) and value.keys() == {"repeat"}:
        return layers[value["repeat"]]
    if not isinstance(value, dict) or value.keys() != {"layer", "arguments", "options"}:
        return value
    args = [deserialize_layer(argument, layers) for argument in value["arguments"]]
    kwargs = {name: deserialize_layer(option, layers) for name, option in value["options"].items()}
    layers.append(_find_class(value["layer"])(*args, **kwargs))
    return layers[-1]


def _format_class_name(layer: Layer) -> str:
    cls = type(layer)
    return cls.__name__ if layer.is_builtin else f"{cls.__module__}:{cls.__qualname__}"


def _find_class(stored_name: str) -> type[Layer]:
    """Return the built-in class `stored_name`, or the imported class of a user that it refers to.

    A class may have moved, such as out of `__main__`, if no other class has its name.
    """
    if stored_name in BUILTIN_LAYERS:
        return BUILTIN_LAYERS[stored_name]
    class_name = stored_name.replace(":", ".").rpartition(".")[2]
    # A class that is defined again, as in a notebook, replaces its earlier definition.
    candidates = {
        f"{cls.__module__}:{cls.__qualname__}": cls
        for cls in _iter_subclasses(Layer)
        if cls.__name__ == class_name and not _is_library_class(cls)
    }
    if stored_name in candidates:
        return candidates[stored_name]
    if not candidates:
        raise CennError(
            f"The layer class {class_name} is not defined. Import it before loading the model."
        )
    if len(candidates) > 1:
        raise CennError(
            f"The layer class {stored_name} must match one imported class, "
            f"but got {' and '.join(candidates)}. Import only one of them."
        )
    return candidates.popitem()[1]


def _iter_subclasses(cls: type[Layer]) -> Iterator[type[Layer]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


def _is_library_class(cls: type[Layer]) -> bool:
    return any(issubclass(builtin_class, cls) for builtin_class in BUILTIN_LAYERS.values())


def _get_current_arguments(layer: Layer) -> tuple[tuple[object, ...], dict[str, object]]:
    """Return the arguments that rebuild `layer`, including settings that were assigned later.

    Raises:
        CennError: If no such arguments reproduce its settings, sublayers and parameters.
    """
    args, kwargs = layer.arguments
    if layer.is_builtin:
        return args, kwargs
    cls = type(layer)
    rebuilt = cls(*args, **kwargs)
    if changes := _get_settings(layer).items() - _get_settings(rebuilt).items():
        bound = inspect.signature(layer.__init__).bind(*args, **kwargs)  # type: ignore[misc]
        bound.arguments.update(changes)
        args, kwargs = bound.args, bound.kwargs
        rebuilt = cls(*args, **kwargs)
    if differences := _describe_layer(layer) ^ _describe_layer(rebuilt):
        raise CennError(
            f"Cannot save {layer!r}: its constructor must rebuild it, but {min(differences)[0]} "
            "has changed since it was constructed. Construct it with that change."
        )
    return args, kwargs


def _get_settings(layer: Layer) -> dict[str, object]:
    """Return the scalar and tuple attributes of `layer` that are named like its arguments."""
    names = inspect.signature(layer.__init__).parameters  # type: ignore[misc]
    return {
        name: value for name, value in vars(layer).items() if name in names and _is_plain(value)
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or np.isscalar(value)


def _describe_layer(root: Layer) -> set[tuple[str, str]]:
    """Return pairs of a name and a value for everything in `root` that a file must reproduce."""
    description: set[tuple[str, str]] = {
        (name, str(parameter.shape)) for name, parameter in root.named_parameters().items()
    }
    for prefix, layer in root.named_layers():
        is_builtin_leaf = layer.is_builtin and len(list(layer.named_layers())) == 1
        label = repr(layer) if is_builtin_leaf else _format_class_name(layer)
        description.add((prefix.removesuffix("."), label))
        description |= {(prefix + name, str(value)) for name, value in _get_settings(layer).items()}
    return description
