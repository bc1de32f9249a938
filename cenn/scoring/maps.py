"""Conversion of edge maps in any supported format to float32 strengths."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import CennError
from cenn.images import find_levels, flatten_alpha, to_unit_range
from cenn.images.arrays import as_plane, read_planes
from cenn.images.formats.page import wrap_decode_errors
from cenn.images.pixels import split_alpha
from cenn.typing import BoolArray, EdgeMap, StrPath

_ROUNDING_TOLERANCE = 1e-3


def read_map(path: StrPath) -> EdgeMap:
    """Read an edge map.

    Args:
        path: A single-page file.

    Returns:
        (H, W) strengths in 0..1.

    Raises:
        CennError: If the file is unreadable, or has several pages.
    """
    first_page, *other_pages = read_maps(Path(path))
    if other_pages:
        raise CennError(
            f"The map file {path} must have 1 page, but has {1 + len(other_pages)}. "
            "Score the pages with `cenn evaluate`, or individually."
        )
    return first_page


def read_maps(path: Path) -> Iterator[EdgeMap]:
    """Yield each page of `path` as strengths."""
    with wrap_decode_errors(path):
        yield from (to_edge_map(page.pixels) for page in read_planes(path))


def to_edge_map(edge_map: ArrayLike) -> EdgeMap:
    """Convert `edge_map` to (H, W) strengths in 0..1.

    Integers are scaled by the range of their dtype, unless they are all 0 or 1.
    """
    values = as_plane(edge_map)
    has_alpha = split_alpha(values)[1] is not None
    values = flatten_alpha(values, find_levels(values).background if has_alpha else 1)
    if values.ndim == 3 and np.ptp(values.astype(np.float32), axis=2).max() > 0.1 * values.max():
        raise CennError(
            "The map must be a greyscale image of strengths, but got a colour image. "
            "If it is a mask in colours, save it as white on black."
        )
    values = values if values.ndim == 2 else values[..., 1]
    low, high = values.min(), values.max()
    if values.dtype.kind != "f" and low >= 0 and high <= 1:
        return values.astype(np.float32)
    if values.dtype.kind == "f" and (low < -_ROUNDING_TOLERANCE or high > 1 + _ROUNDING_TOLERANCE):
        raise CennError(
            f"A floating-point map must lie in 0..1, but got values from {low:g} to {high:g}. "
            "Divide by the full scale, or apply a sigmoid to logits."
        )
    return to_unit_range(values)


def validate_map_polarity(strength: EdgeMap, background: BoolArray) -> None:
    """Raise `CennError` if the mean of `strength` on `background` is in its range's top third."""
    low, high = float(strength.min()), float(strength.max())
    if high > low and background.any() and strength[background].mean() > (low + 2 * high) / 3:
        raise CennError(
            "The map appears to be dark on light, but edges must be bright on black. Pass "
            "--invert (invert=True) to invert it, or --no-invert to score it unchanged."
        )
