"""Type aliases that several packages share.

A `type` statement is evaluated lazily, so annotating with these aliases imports neither NumPy nor
an optional dependency, and `typing.get_type_hints` works on every public function.
"""

from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import dask.array
    import matplotlib.axes
    import matplotlib.figure
    import matplotlib.lines
    import numpy as np
    from numpy.typing import NDArray

type StrPath = str | PathLike[str]
type Shape = tuple[int, ...]
# A rectangular region of an array: one slice for each leading axis.
type Window = tuple[Slice, ...]
type Slice = slice[Any, Any, Any]  # type: ignore[explicit-any]

# An array, and a dtype, that the caller chooses. Prefer one of the narrower aliases below.
type Array = NDArray[Any]  # type: ignore[explicit-any]
type DType = np.dtype[Any]  # type: ignore[explicit-any]
type FloatArray = NDArray[np.floating]  # type: ignore[explicit-any]
type IntArray = NDArray[np.integer]  # type: ignore[explicit-any]
type BoolArray = NDArray[np.bool]

# Pixels of any real dtype, with shape (rows, columns) or (rows, columns, channels).
type Image = Array
# One value per cell of a network: an input, a state or an output. Black is +1 and white is -1.
type Cells = FloatArray
# Edge strengths from 0 to 1, with shape (rows, columns).
type EdgeMap = FloatArray

type DaskArray = dask.array.Array
type Axes = matplotlib.axes.Axes
type Figure = matplotlib.figure.Figure
type Line = matplotlib.lines.Line2D
