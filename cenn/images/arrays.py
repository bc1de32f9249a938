"""Reading numeric planes, such as edge maps and ground truth, from image, .npy and .mat files."""

from collections.abc import Iterator, Sequence
from operator import length_hint
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import CennError
from cenn.images.formats.page import Page, wrap_decode_errors
from cenn.images.pixels import validate_image
from cenn.images.reading import read_page_sizes, read_stored_pages
from cenn.typing import Array, Image

ARRAY_SUFFIXES = (".npy", ".mat")
DEFAULT_MAT_FIELD = "Boundaries"


def read_planes(path: Path, field: str | None = None) -> Iterator[Page]:
    """Yield each page or annotation in `path`, with its stored values.

    `field` selects a variable of a MATLAB file, or a field of its groundTruth.
    """
    with wrap_decode_errors(path):
        match path.suffix.lower():
            case ".npy":
                yield from map(Page, as_planes(np.load(path, allow_pickle=False)))
            case ".mat":
                yield from map(Page, as_planes(_read_matlab(path, field)))
            case _:
                for page in read_stored_pages(path):
                    yield Page(as_plane(page.pixels), page.indices)


def count_planes(path: Path) -> int:
    """Return the number of pages or annotations in `path`."""
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return sum(1 for _ in read_planes(path))
    return len(read_page_sizes(path))


def as_planes(planes: Array | Sequence[ArrayLike]) -> list[Image]:
    """Convert `planes`, a single plane or a sequence of planes, to a list of validated arrays."""
    if length_hint(planes) == 0:
        raise CennError(
            "Expected at least one plane, but got no annotators or pages. "
            "For an image without edges, use a blank mask."
        )
    has_channels = isinstance(planes, np.ndarray) and planes.ndim == 3 and planes.shape[2] <= 4
    if has_channels or np.ndim(planes[0]) < 2:
        return [as_plane(planes)]
    return [as_plane(plane) for plane in planes]


def as_plane(array: object) -> Image:
    """Convert `array` to an image, and validate that its values are finite numbers."""
    values = np.asarray(array)
    while values.ndim > 2 and values.shape[0] == 1:  # Networks emit leading singleton axes.
        values = values[0]
    if values.dtype.kind not in "buif":
        raise CennError(f"The array must have a real or boolean dtype, but got {values.dtype}.")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise CennError(
            "The array must be finite, but contains NaN or infinity. "
            "Replace them, for example with numpy.nan_to_num."
        )
    return validate_image(values)


def _read_matlab(path: Path, field: str | None) -> Array | list[Array]:
    from scipy.io import loadmat

    try:
        with path.open("rb") as file:
            variables = loadmat(file, mat_dtype=True)
    except NotImplementedError:
        raise CennError(
            "The MATLAB format must be v7 or older, but got v7.3. Save the file with -v7."
        ) from None
    if "groundTruth" in variables:
        annotations = variables["groundTruth"]
        if annotations.dtype == object:  # Convert a cell array of structs to a struct array.
            annotations = np.array([annotation[0, 0] for annotation in annotations.ravel()])
        if fields := annotations.dtype.names:
            return list(annotations.ravel()[_select_field(fields, field)])
    if "ucm2" in variables and not field:  # It has twice the size, with edges between the pixels.
        return variables["ucm2"][2::2, 2::2]
    names = tuple(name for name, value in variables.items() if np.size(value) > 1)
    return variables[_select_field(names, field)]


def _select_field(names: tuple[str, ...], field: str | None) -> str:
    """Return the name that matches `field` in any case: by default, the only or default one."""
    for name in names:
        if name.lower() == (field or DEFAULT_MAT_FIELD).lower() or (len(names) == 1 and not field):
            return name
    expected = f"a field or variable named {field}" if field else "exactly one matrix"
    raise CennError(
        f"The file must contain {expected}, but contains {', '.join(names) or 'none'}. "
        "For ground truth, select one with --mat-field."
    )
