"""Validation of the settings and inputs of layers. Each error message names `layer`."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import CennError, validate_integer
from cenn.kernels.layers.borders import Pair
from cenn.kernels.layers.vectors import FloatDType
from cenn.kernels.runtime.buffers import allocate_array
from cenn.typing import Array, FloatArray, Shape

FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


class ShapeError(CennError):
    """An array has the wrong shape for a layer or a loss."""


def validate_input(
    layer: object, x: Array, *shape: int | str, dtype: FloatDType | None = None
) -> FloatArray:
    """Return `x` as contiguous floats, if its rank and last axis match `shape`.

    A letter in `shape` matches any size, and a leading "..." matches any leading axes.
    """
    x = np.asarray(x)
    if shape and not _matches_pattern(x.shape, shape):
        raise make_shape_error(layer, f"shape ({', '.join(map(str, shape))})", x)
    if not x.size:
        raise make_shape_error(layer, "a non-empty array", x)
    return np.asarray(
        x, dtype or (x.dtype if x.dtype in FLOAT_DTYPES else FLOAT_DTYPES[0]), order="C"
    )


def make_shape_error(layer: object, expected: str, x: Array) -> ShapeError:
    """Return the error for an input `x` that is not as `expected` describes."""
    return ShapeError(f"{layer!r} expects {expected}, but got shape {x.shape}.")


def validate_integers(
    layer: object, minimum: int = 1, allow_pairs: bool = False, **settings: int | Pair
) -> None:
    """Raise `UsageError` unless each of `settings` is an integer of at least `minimum`.

    With `allow_pairs`, a setting may also be a pair of such integers.
    """
    for name, setting in settings.items():
        is_pair = allow_pairs and isinstance(setting, (tuple, list)) and len(setting) == 2
        for value in setting if is_pair else [setting]:  # type: ignore[union-attr]
            validate_integer(f"In {layer!r}, {name}", value, minimum)


def convert_input(x: ArrayLike, dtype: FloatDType) -> FloatArray:
    """Return the batch `x` as a contiguous, writeable array of `dtype`."""
    x = convert_to_array(x)
    if x.dtype.kind not in "biuf":
        raise CennError(f"x must hold real numbers, but got dtype {x.dtype}.")
    if x.dtype == dtype and x.flags.c_contiguous and x.flags.writeable:
        return x
    batch = allocate_array(x.shape, dtype)
    batch[...] = x
    return batch


def convert_to_array(x: ArrayLike) -> Array:
    """Return `x` as an `ndarray`. Raise `CennError` if it has masked values or is ragged."""
    if type(x) is np.ndarray:
        return x
    if np.ma.is_masked(x):
        raise CennError(
            f"Expected an array with no masked values, but got {np.ma.count_masked(x)}. "
            "Fill them, or remove those samples."
        )
    try:
        return np.asarray(x)
    except ValueError:
        raise ShapeError(
            f"Expected samples of equal shape, but got a ragged {type(x).__name__}. "
            "Resize or pad them to one shape."
        ) from None


def validate_shortcut_shape(shape: Shape, shortcut: FloatArray) -> None:
    """Raise `ShapeError` unless `shortcut` has the `shape` of a residual block's main path."""
    if shape != shortcut.shape:
        raise ShapeError(
            "Residual expects equal output shapes, "
            f"but got {shape} from layers and {shortcut.shape} from shortcut."
        )


@lru_cache(1024)
def _matches_pattern(shape: Shape, pattern: tuple[int | str, ...]) -> bool:
    rank_matches = len(shape) == len(pattern) or (len(shape) > len(pattern) and pattern[0] == "...")
    return rank_matches and (shape[-1] == pattern[-1] or isinstance(pattern[-1], str))
