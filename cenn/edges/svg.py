"""SVG export of curves, for plotters, cutters and vector editors."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cenn.edges.curves import compute_tangents, find_neighbours
from cenn.errors import UsageError, validate_integer, validate_number
from cenn.files.atomic import atomic_path
from cenn.images.metadata import Resolution
from cenn.kernels.edges.curves import choose_knots
from cenn.typing import FloatArray, Shape, StrPath

# Maximum distance between an SVG path and its curve, in pixels.
TOLERANCE = 0.2


def write_svg(
    path: StrPath,
    curves: Iterable[ArrayLike],
    shape: Shape,
    *,
    width: float = 1.0,
    resolution: Resolution | None = None,
) -> None:
    """Write `curves` atomically as an SVG file, with one smooth, unfilled path per curve.

    Args:
        path: A path that ends in .svg.
        curves: (N, 2) arrays of (row, column), as from `trace_edges`, in drawing order. A path
            passes within 0.2 pixels of each point. A closed curve repeats its first point.
        shape: The shape of the image, of which the page takes the rows and columns.
        width: The stroke width in pixels, which may be a fraction.
        resolution: Pixels per millimetre as (x, y), which give the page its physical size.

    Raises:
        UsageError: If an argument is invalid.
    """
    if Path(path).suffix.lower() != ".svg":
        raise UsageError(f"path must end in .svg, but got {path}.")
    if np.ndim(shape) != 1 or len(shape) < 2:
        raise UsageError(f"shape must start with (rows, columns), but got {shape!r:.80}.")
    shape = tuple(validate_integer("Each length in shape", length) for length in shape)
    width = validate_number("width", width, above=0)
    if resolution is not None:
        if np.shape(resolution) != (2,):
            raise UsageError(f"resolution must be a pair (x, y), but got {resolution!r:.80}.")
        for value in resolution:
            validate_number("Each value of resolution", value, above=0)
    arrays = [_validate_curve(curve, index) for index, curve in enumerate(curves)]
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(render_svg(arrays, shape, width, resolution).encode())


def render_svg(
    curves: Sequence[FloatArray],
    shape: Shape,
    width: float = 1.0,
    resolution: Resolution | None = None,
) -> str:
    """Return the document of `write_svg`, with one black path of cubic Béziers per curve.

    One unit is one pixel, and pixel centres lie at half-integer coordinates.
    """
    points = np.concatenate([np.empty((0, 2)), *curves])
    starts = np.cumsum([0, *map(len, curves)])
    previous_indices, next_indices, _ = find_neighbours(points, starts)
    tangents = compute_tangents(points, previous_indices, next_indices)
    lengths = np.cumsum(np.hypot(*np.diff(points, axis=0, prepend=points[:1]).T))
    knots = choose_knots(points, tangents, lengths, starts, TOLERANCE)
    coordinates, knot_tangents = points[knots, ::-1] + 0.5, tangents[knots, ::-1]
    handle_lengths = np.diff(lengths[knots])[:, None] / 3
    control_points = (
        coordinates[:-1] + handle_lengths * knot_tangents[:-1],
        coordinates[1:] - handle_lengths * knot_tangents[1:],
    )
    cubics = np.hstack([*control_points, coordinates[1:]])

    rows, columns = shape[:2]
    size = f'width="{columns}" height="{rows}"'
    if resolution is not None:
        size = (
            f'width="{columns / resolution[0]:.6g}mm" height="{rows / resolution[1]:.6g}mm" '
            'preserveAspectRatio="none"'
        )
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {columns} {rows}">',
        f'<g fill="none" stroke="black" stroke-width="{width:g}" stroke-linecap="round" '
        'stroke-linejoin="round">',
    ]
    for first, stop in pairwise(np.searchsorted(knots, starts).tolist()):
        start = coordinates[first].tolist()
        control_values = cubics[first : stop - 1].ravel().tolist()
        path_format = "M{:.2f},{:.2f}" + " C{:.2f},{:.2f} {:.2f},{:.2f} {:.2f},{:.2f}" * (
            stop - 1 - first
        )
        close_command = " Z" if start == control_values[-2:] else ""
        lines.append(f'<path d="{path_format.format(*start, *control_values)}{close_command}"/>')
    return "\n".join([*lines, "</g>", "</svg>", ""])


def _validate_curve(curve: ArrayLike, index: int) -> FloatArray:
    points = np.asarray(curve)
    is_numeric = points.shape[1:] == (2,) and points.dtype.kind in "iuf"
    if not (is_numeric and len(points) >= 2 and np.isfinite(points).all()):
        raise UsageError(
            f"curves[{index}] must be an (N, 2) array of finite numbers with N of at least 2, "
            f"but got {curve!r:.80}."
        )
    return points.astype(float)
