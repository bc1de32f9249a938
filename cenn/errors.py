"""User-facing exceptions, and the argument validation that every package shares.

An error message names the parameter or option, the value it got and what was expected.
"""

import math
from collections.abc import Collection, Hashable
from importlib.util import find_spec
from numbers import Integral, Real

from cenn.typing import Shape

_MODULES_BY_EXTRA = {"dask": ("dask", "distributed", "zarr"), "video": ("av",), "onnx": ("onnx",)}


class CennError(ValueError):
    """Invalid input data."""


class UsageError(CennError):
    """An invalid argument, or an invalid combination of arguments."""


def validate_integer(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an int, or raise `UsageError` unless it is an integer within the bounds."""
    upper_bound = math.inf if maximum is None else maximum
    if isinstance(value, Integral) and minimum <= int(value) <= upper_bound:
        return int(value)
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
    raise UsageError(f"{name} must be an integer {bounds}, but got {value!r}.")


def validate_number(
    name: str,
    value: object,
    *,
    above: float = -math.inf,
    at_least: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
) -> float:
    """Return `value` as a float, or raise `UsageError` unless it is finite and within bounds."""
    number = float(value) if isinstance(value, float | int | Real) else math.nan
    if above < number < below and at_least <= number <= at_most:
        return number
    bounds = {"above": above, "of at least": at_least, "at most": at_most, "below": below}
    phrases = [f" {words} {bound:g}" for words, bound in bounds.items() if math.isfinite(bound)]
    raise UsageError(f"{name} must be a finite number{' and'.join(phrases)}, but got {value!r}.")


def validate_choice[T](name: str, value: T, choices: Collection[object]) -> T:
    """Return `value`, or raise `UsageError` unless it is one of `choices`."""
    if isinstance(value, Hashable) and value in choices:  # An array has no single truth value.
        return value
    raise UsageError(f"{name} must be one of {', '.join(map(str, choices))}, but got {value!r}.")


def validate_same_size(name: object, shape: Shape, other_name: object, other_shape: Shape) -> None:
    """Raise `CennError` unless `shape` and `other_shape` have equal row and column counts."""
    if shape[:2] != other_shape[:2]:
        size, other_size = ("×".join(map(str, lengths[1::-1])) for lengths in (shape, other_shape))
        raise CennError(
            f"{name} is {size}, but {other_name} is {other_size}. The sizes must match."
        )


def has_extra(extra: str) -> bool:
    """Return whether every module of the optional dependency group `extra` is installed."""
    return all(map(find_spec, _MODULES_BY_EXTRA[extra]))


def require_extra(extra: str, feature: str) -> None:
    """Raise `CennError` with the install command if `extra`, which `feature` needs, is missing."""
    if not has_extra(extra):
        raise CennError(
            f"{feature} needs the {extra} extra. Install it: pip install 'cenn[{extra}]'"
        )
