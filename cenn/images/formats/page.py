"""The result types and the error handling that all format readers share."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from cenn.errors import CennError
from cenn.images.metadata import NO_METADATA, Metadata
from cenn.images.orientation import decode_orientation, orient_metadata
from cenn.images.pixels import PixelDType, Pixels, from_unit_range
from cenn.typing import Array, Image, IntArray, Shape, StrPath, Window

MAX_PIXELS = 250_000_000
TILE_SIZE = 256  # Of written TIFF files. Blocks are read and written in multiples of it.
TOO_LARGE_MESSAGE = (
    f"The image has more than {MAX_PIXELS // 10**6} megapixels, the limit for reading into memory. "
    "Larger images are read in chunks, from tiled TIFF or Zarr."
)

# mypy infers an inline type parameter of a NamedTuple as invariant.
Pixels_co = TypeVar("Pixels_co", bound=Pixels, default=Image, covariant=True)


class Page(NamedTuple, Generic[Pixels_co]):
    """An upright page or frame, with the file's metadata about its values.

    Attributes:
        pixels: Grey (H, W) or RGB (H, W, 3), optionally with alpha as an extra channel.
        indices: The palette index of each pixel, if there is a palette.
        bit_depth: The number of significant bits, if the file declares it.
        nodata: The value of missing pixels.
        metadata: The resolution and the georeferencing.
        channel: The index of the page's channel in a stack.
        missing: A Boolean (H, W) mask of the pixels that have no data.
        icc_profile: The colour profile of `pixels`, which has not been applied.
    """

    pixels: Pixels_co
    indices: IntArray | None = None
    bit_depth: int | None = None
    nodata: float | None = None
    metadata: Metadata = NO_METADATA
    channel: int = 0
    missing: Pixels_co | None = None
    icc_profile: bytes | None = None


class ChunkedPage(Protocol):
    """A page with random access to windows. It holds no open file, so it can be pickled."""

    shape: Shape
    chunk_shape: tuple[int, int]
    ndim: int
    dtype: PixelDType

    def __getitem__(self, window: Window) -> Image: ...

    def make_page[T: Pixels](self, pixels: T) -> Page[T]:
        """Apply this page's orientation and metadata to `pixels`, the array of all its chunks."""


class PageEntry(NamedTuple):
    """A page as listed in the file's headers. `read` is valid while the file is open."""

    pixel_count: int
    read: Callable[[], Page]
    open_chunked: Callable[[], ChunkedPage] | None = None
    channel: int = 0
    mask: PageEntry | None = None  # A page that is 0 where this page has no data.


def apply_orientation[T: Pixels](pixels: T, orientation: int) -> T:
    """Return a view of the NumPy or Dask array `pixels` with the EXIF `orientation` applied."""
    view: Pixels = pixels
    is_transposed, is_x_flipped, is_y_flipped = decode_orientation(orientation)
    if is_transposed:
        view = view.swapaxes(0, 1)
    if is_x_flipped:
        view = view[:, ::-1]
    if is_y_flipped:
        view = view[::-1]
    return cast("T", view)


def orient_page[T: Pixels](page: Page[T], orientation: int) -> Page[T]:
    """Apply the EXIF `orientation` to the pixels, palette indices and metadata of `page`."""
    return page._replace(
        pixels=apply_orientation(page.pixels, orientation),
        indices=None if page.indices is None else apply_orientation(page.indices, orientation),
        metadata=orient_metadata(page.metadata, orientation, page.pixels.shape),
    )


def rescale_to_dtype(samples: Array, white: int, dtype: DTypeLike) -> Array:
    """Scale `samples` from 0..`white`, as for 4 or 12 bits, to the range of the integer `dtype`."""
    values = np.divide(samples, white, dtype=np.float32)
    return from_unit_range(np.minimum(values, 1, out=values), dtype)


def get_bit_depth(max_value: int) -> int:
    """Return n if `max_value` is 2**n - 1, or else 0, since it is then only the brightest pixel."""
    return max_value.bit_length() if max_value & (max_value + 1) == 0 else 0


def make_band_error(band_count: int) -> CennError:
    """Return the error for a page of `band_count` bands that are neither grey nor colour."""
    return CennError(
        f"The image has {band_count} bands that are not tagged as colours. Select them with "
        "--channels, or channels= in Pictures: one for grey, or three for RGB, as in 0,1,2."
    )


def validate_pixel_count(pixel_count: int) -> None:
    """Raise `CennError` if `pixel_count` exceeds `MAX_PIXELS`."""
    if pixel_count > MAX_PIXELS:
        raise CennError(TOO_LARGE_MESSAGE)


class UnreadableImage(CennError):
    """A file cannot be decoded. `args` holds its path and the reason."""

    def __str__(self) -> str:
        return "{}: {}".format(*self.args)


@contextmanager
def wrap_decode_errors(path: StrPath) -> Iterator[None]:
    """Convert any exception from a decoder to an `UnreadableImage` that names `path`."""
    try:
        yield
    except MemoryError, UnreadableImage:
        raise
    except Exception as error:  # Decoders raise almost every exception type on damaged data.
        raise UnreadableImage(path, _describe_error(error)) from error


def _describe_error(error: Exception) -> str:
    if isinstance(error, CennError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}."
    detail = " ".join(str(error).split())
    if isinstance(error, ImportError):
        return f"The decoder library cannot be imported ({detail}). Reinstall that library."
    # Decoders have no exception type for a valid file in a variant that they do not implement.
    pattern = r"unsupported (?!marker)|not (supported|implemented|available)|cannot handle"
    if isinstance(error, NotImplementedError) or re.search(pattern, detail, re.IGNORECASE):
        return (
            f"This variant of the format is unsupported ({detail}). Save it as PNG or plain TIFF."
        )
    return f"The file is damaged or truncated ({detail})."
