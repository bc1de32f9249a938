"""Packed weights that are reused while a network's parameters are known to be constant."""

from collections.abc import Callable, Hashable
from typing import cast

# Its owner is a `Predictor`, or one call of `predict`. Layers only receive it as an argument.
type WeightCache = dict[Hashable, object]


def get_weights[T](cache: WeightCache | None, key: Hashable, derive: Callable[[bool], T]) -> T:
    """Return the result of `derive`, which is stored under `key` unless `cache` is None.

    The argument of `derive` is whether its result is stored, and so worth optimising for reuse.
    """
    if cache is None:
        return derive(False)
    return cast(T, cache[key] if key in cache else cache.setdefault(key, derive(True)))
