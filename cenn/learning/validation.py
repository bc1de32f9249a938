"""Validation of the training data and options, before any training."""

from collections.abc import Iterable, Sequence
from itertools import compress
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import CennError, UsageError, validate_number, validate_same_size
from cenn.learning.training_data import TOLERANCE, TrainingPair
from cenn.simulation.validation import MAX_CELL_MAGNITUDE, MAX_STATE_MAGNITUDE
from cenn.typing import Array, FloatArray

type CellArrays = ArrayLike | Iterable[ArrayLike]

MAX_RATE = 1000
_MAX_CHANNEL_COUNT = 4
_REMEDY = "Convert an image with cenn.to_cells."


def validate_training_pairs(
    inputs: CellArrays, targets: CellArrays, states: CellArrays | None = None
) -> list[TrainingPair]:
    """Validate `inputs`, `targets` and `states`, and zip them. One image is a list of one."""
    arguments = {"input": inputs, "target": targets} | ({} if states is None else {"state": states})
    limits = {"input": MAX_CELL_MAGNITUDE, "target": 1 + TOLERANCE, "state": MAX_STATE_MAGNITUDE}
    arrays = {
        role: _validate_arrays(role, values, limits[role]) for role, values in arguments.items()
    }
    for role, role_arrays in arrays.items():
        if len(role_arrays) != len(arrays["input"]) or not role_arrays:
            counts = f"{len(arrays['input'])} inputs and {len(role_arrays)} {role}s"
            raise CennError(f"Expected one or more inputs with one {role} each, but got {counts}.")
        for index, (u, other) in enumerate(zip(arrays["input"], role_arrays, strict=True)):
            validate_same_size(f"Input {index}", u.shape, f"its {role}", other.shape)
            if u.shape != other.shape:
                shapes = f"{u.shape}, but its {role} has {other.shape}"
                raise CennError(f"Input {index} has shape {shapes}. The shapes must be equal.")
    if len(ndims := sorted({u.ndim for u in arrays["input"]})) > 1:
        raise CennError(f"inputs must all have the same number of axes, but got {ndims}.")
    if _are_boolean_masks(arrays["target"]):
        raise CennError(
            "targets hold only 0 and 1, but cells run from -1 (white) to +1 (black). "
            "Convert an image with cenn.to_cells, or a mask with 2 * mask - 1."
        )
    return [
        TrainingPair(u[None], *role_arrays)
        for u, *role_arrays in zip(*arrays.values(), strict=True)
    ]


def restrict_training_pairs(pairs: Sequence[TrainingPair], within: Iterable[ArrayLike]) -> None:
    """Validate that `within` has one mask for each of `pairs`, and restrict the pair to it."""
    masks = [np.asarray(mask, bool) for mask in within]
    if [mask.shape for mask in masks] != [pair.target.shape for pair in pairs]:
        raise CennError("within must hold one mask for each target, with the shape of that target.")
    if not any(mask.any() for mask in masks):
        raise CennError("Every cell of the targets is ignored; expected at least one valid cell.")
    for pair, mask in zip(pairs, masks, strict=True):
        pair.restrict_to(mask)


def split_validation_pairs(
    pairs: list[TrainingPair], validation: object, rng: np.random.Generator
) -> tuple[list[TrainingPair], list[TrainingPair]]:
    """Return the pairs to train on and those held out, for `validation` of `learn_template`."""
    if validation is None:
        return pairs, []
    names = ["inputs", "targets"] + ["states"] * (pairs[0].state is not None)
    if isinstance(validation, tuple | list) and len(validation) == len(names):
        try:
            held_out = validate_training_pairs(*validation)
        except CennError as error:
            raise type(error)(f"In validation: {error}") from None
        if (ndim := held_out[0].target.ndim) != pairs[0].target.ndim:
            raise CennError(
                f"validation must have {pairs[0].target.ndim} axes as inputs do, but has {ndim}."
            )
        return pairs, held_out
    if not (isinstance(validation, Real) and 0 <= float(validation) < 1):
        raise UsageError(
            f"validation must be a fraction from 0 to below 1, or ({', '.join(names)}), "
            f"but got {validation!r:.40}."
        )
    if not validation:
        return pairs, []
    pairs = [pair for pair in pairs if pair.valid_mask.any()]
    if len(pairs) < 2:
        raise UsageError(
            f"validation={validation} holds out whole pairs, so it requires two or more, but got 1."
        )
    count = np.clip(round(float(validation) * len(pairs)), 1, len(pairs) - 1)
    is_held_out = rng.permutation(len(pairs)) < count
    return list(compress(pairs, ~is_held_out)), list(compress(pairs, is_held_out))


def validate_positive(name: str, value: float | None, default: float, maximum: float) -> float:
    """Return `value` if it is finite and in (0, `maximum`], or `default` if it is None."""
    return default if value is None else validate_number(name, value, above=0, at_most=maximum)


def _validate_arrays(role: str, values: CellArrays, limit: float) -> list[FloatArray]:
    if isinstance(values, str) or not np.iterable(values):
        raise UsageError(f"{role}s must be a list of arrays, but got {values!r:.40}.")
    is_single_image = isinstance(values, np.ndarray) and (values.ndim <= 2 or _is_colour(values))
    items = [values] if is_single_image else values
    return [
        _validate_cells(f"{role.title()} {index}", item, limit) for index, item in enumerate(items)
    ]


def _validate_cells(name: str, values: object, limit: float) -> FloatArray:
    if np.ma.is_masked(values):
        raise CennError(f"{name} has masked cells; expected a plain array. Call its filled method.")
    try:
        array = np.asarray(values)
    except ValueError:
        raise CennError(
            f"{name} has rows of different lengths; expected a rectangular array."
        ) from None
    if _is_colour(array):
        raise CennError(
            f"{name} has shape {array.shape}, that of a colour image; expected one channel. "
            f"{_REMEDY} For a thin volume, put its short axis first."
        )
    if array.dtype.kind not in "if":
        raise CennError(
            f"{name} has dtype {array.dtype}; expected floats or signed integers. " + _REMEDY
        )
    if not 1 <= array.ndim <= 3 or not array.size:
        raise CennError(
            f"{name} has shape {array.shape}; expected 1 to 3 axes, none of them empty."
        )
    if not np.isfinite(array).all():
        raise CennError(
            f"{name} has NaN or infinity; expected finite values. See numpy.nan_to_num."
        )
    if (peak := max(float(array.max()), -float(array.min()))) > limit:
        raise CennError(f"{name} has values up to {peak:g}, but cells run from -1 to 1. {_REMEDY}")
    return np.ascontiguousarray(array, np.float32)


def _is_colour(array: Array) -> bool:
    return array.ndim == 3 and array.shape[2] <= _MAX_CHANNEL_COUNT < min(array.shape[:2])


def _are_boolean_masks(targets: list[FloatArray]) -> bool:
    """Return whether `targets` hold only 0 and 1, where 0 would mean grey and not white."""
    is_zero_or_one = all(((target == 0) | (target == 1)).all() for target in targets)
    return is_zero_or_one and not all(target.all() for target in targets)
