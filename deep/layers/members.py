"""Discovery of the parameters and sublayers among a layer's attributes."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace

from cenn.errors import UsageError


def iter_members[T](
    attributes: Mapping[str, object], classes: tuple[type[T], ...]
) -> Iterator[tuple[str, T]]:
    """Yield each instance of `classes` in `attributes`, or in containers there, with its name.

    Files store these names: `gain` for an attribute, `layers.0` for an item of its list or tuple,
    and a subscript such as `gains['red']` or `rows.0[1]` for anything in another container.
    """
    for name, value in attributes.items():
        if isinstance(value, list | tuple):
            for index, item in enumerate(value):
                yield from _search_value(f"{name}.{index}", item, classes)
        else:
            yield from _search_value(name, value, classes)


def is_subscripted(name: str) -> bool:
    """Return whether `name`, from `iter_members`, has a subscript."""
    return "[" in name


def _search_value[T](
    name: str, value: object, classes: tuple[type[T], ...]
) -> Iterator[tuple[str, T]]:
    if isinstance(value, classes):
        yield name, value
    elif isinstance(value, set | frozenset) and any(isinstance(item, classes) for item in value):
        raise UsageError(
            f"{name} holds layers or parameters, so it must be ordered, such as a list or a dict, "
            "but got an unordered set."
        )
    else:
        for key, item in _get_items(value):
            yield from _search_value(f"{name}[{key!r}]", item, classes)


def _get_items(container: object) -> Iterable[tuple[object, object]]:
    if isinstance(container, list | tuple | deque):
        return enumerate(container)
    if isinstance(container, Mapping):
        return container.items()
    if isinstance(container, SimpleNamespace):
        return vars(container).items()
    if is_dataclass(type(container)):
        return ((field.name, getattr(container, field.name, None)) for field in fields(container))  # type: ignore[arg-type]
    return ()
