"""Reading image files as grey or RGB arrays, with their orientation applied."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, overload

import numpy as np

from cenn.errors import CennError, require_extra
from cenn.images.channels import Selection, assemble_page, select_channels, validate_channels
from cenn.images.colour_profiles import apply_profile, is_far_from_srgb
from cenn.images.discovery import is_zarr
from cenn.images.formats import pillow
from cenn.images.formats.page import Page, PageEntry, validate_pixel_count, wrap_decode_errors
from cenn.images.formats.signatures import detect_format
from cenn.images.intensity_scale import AS_IS, IntensityScale, PageReader, find_shared_scale
from cenn.images.missing_data import find_missing_pixels
from cenn.images.pixels import (
    PixelDType,
    Pixels,
    Range,
    get_white_value,
    is_dask_array,
    split_alpha,
    validate_range,
)
from cenn.typing import Image, StrPath

type _ScaleKey = tuple[int, PixelDType, bool]  # The channel, the dtype, and whether it is opaque.

ALPHA_NOTE = (
    "alpha hid part of the image; if that band holds data, such as infrared, "
    "select bands with --channels, as in --channels 0,1,2"
)


@overload
def read_image(path: StrPath, *, lazy: Literal[False] = False) -> Image: ...
@overload
def read_image(path: StrPath, *, lazy: bool) -> Pixels: ...
def read_image(path: StrPath, *, lazy: bool = False) -> Pixels:
    """Read the single-page file `path` as upright, opaque grey (H, W) or RGB (H, W, 3).

    The dtype is the file's: usually uint8, uint16 or float32. Alpha is composited over white.
    A colour profile whose tone curve is far from sRGB's is applied to unsigned integers.

    Args:
        path: An image file or a Zarr store.
        lazy: Whether to open a Zarr store or a tiled TIFF, of any size, as a Dask array.

    Returns:
        A NumPy array, or a Dask array if `lazy` is set.

    Raises:
        UnreadableImage: If the file is damaged, unsupported or too large, or has several pages.

    Examples:
        >>> cenn.write_image("ramp.png", np.array([[0, 128, 255]], np.uint8))
        >>> cenn.read_image("ramp.png").tolist()
        [[0, 128, 255]]
    """
    with wrap_decode_errors(path):
        return _apply_scale(read_stored(path, lazy=lazy), AS_IS)


def read_pages(path: StrPath, *, lazy: bool = False) -> Iterator[Pixels]:
    """Yield each page or frame of `path`, in the form that `read_image` returns.

    Args:
        path: An image file or a Zarr store.
        lazy: Whether to open a Zarr store or a tiled TIFF as a Dask array.

    Raises:
        UnreadableImage: If the file is damaged, unsupported or too large.
    """
    with wrap_decode_errors(path):
        for page in read_stored_pages(path, lazy=lazy):
            yield _apply_scale(page, AS_IS)


def _apply_scale(page: Page[Pixels], scale: IntensityScale) -> Pixels:
    """Apply `scale` to `page`, and then its profile if the result spans the range of its dtype."""
    pixels = scale.apply(page.pixels)
    has_all_bits = pixels.dtype.kind == "u" and page.bit_depth in (None, 8 * pixels.dtype.itemsize)
    return apply_profile(pixels, page.icc_profile) if has_all_bits or scale != AS_IS else pixels


def _find_scale(
    page: Page[Pixels], read_pages: PageReader, range: Range | IntensityScale | None
) -> IntensityScale:
    """Infer the intensity scale of `read_pages()`, which share the dtype and tags of `page`."""
    dtype, bit_depth = page.pixels.dtype, page.bit_depth
    nodata = np.nan if page.nodata is None and dtype.kind == "f" else page.nodata
    if dtype.kind == "u" and is_far_from_srgb(page.icc_profile):  # It defines black and white.
        bit_depth = bit_depth or 8 * dtype.itemsize
    return find_shared_scale(read_pages, page.pixels, range, bit_depth, nodata)


@overload
def read_stored(path: StrPath, *, lazy: Literal[False] = False) -> Page: ...
@overload
def read_stored(path: StrPath, *, lazy: bool) -> Page[Pixels]: ...
def read_stored(path: StrPath, *, lazy: bool = False) -> Page[Pixels]:
    """Read the single-page file `path` upright, keeping its alpha and its palette indices.

    Args:
        path: An image file or a Zarr store.
        lazy: Whether to open a Zarr store or a tiled TIFF as a Dask array.

    Returns:
        The page, with its pixels as stored.

    Raises:
        UnreadableImage: If the file is damaged, unsupported or too large, or has several pages.
    """
    with _open_entries(path) as entries:
        if len(entries) > 1:
            raise CennError(
                f"The file must have one page or frame, but has {len(entries)}. Save one page as "
                "a separate file, or read all of them with cenn.images.read_pages."
            )
        return _read_entry(entries[0], lazy)


def read_stored_pages(path: StrPath, *, lazy: bool = False) -> Iterator[Page[Pixels]]:
    """Yield each page or frame of `path`, in the form that `read_stored` returns."""
    with _open_entries(path) as entries:
        for entry in entries:
            yield _read_entry(entry, lazy)


class Pictures:
    """An iterable over the pages of a file as the commands see them: scaled and opaque.

    The pages of one channel and dtype share an intensity scale and a background.

    Args:
        path: An image file or a Zarr store.
        range: The values of black and white, in place of the inferred ones. `AS_IS` keeps the
            stored values, as `read_image` does.
        channels: The indices of the bands, or of a stack's channels, to read. Three give an RGB
            page. Any other number gives one grey page for each.
        lazy: Whether to open a Zarr store or a tiled TIFF as Dask arrays.

    Attributes:
        note: After iteration, the range of each channel. It is None for 8-bit files.
        alpha_note: After iteration, advice on `channels` if alpha hid part of a TIFF, else None.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        range: Range | IntensityScale | None = None,
        channels: Iterable[int] | None = None,
        lazy: bool = False,
    ) -> None:
        self.path, self.lazy = path, lazy
        self.range = range if isinstance(range, IntensityScale | None) else validate_range(range)
        self.channels = validate_channels(channels)
        self.note: str | None = None
        self.alpha_note: str | None = None

    def __iter__(self) -> Iterator[Pixels]:
        return (page.pixels for page in self.iter_pages())

    def iter_pages(self) -> Iterator[Page[Pixels]]:
        """Yield each page with its `metadata`, its `channel` and its `missing` pixels."""
        scales: dict[_ScaleKey, IntensityScale] = {}
        with _open_entries(self.path, keeps_bands=self.channels is not None) as entries:
            selections = select_channels(entries, self.channels)
            for selection in selections:
                page = self._read_selection(selection)
                alpha = split_alpha(page.pixels)[1]
                key = (page.channel, page.pixels.dtype, alpha is None)
                if key not in scales:
                    read_pages = partial(self._iter_similar_pixels, page, selections)
                    scales[key] = _find_scale(page, read_pages, self.range)
                    self.note = _describe_scales(scales)
                if alpha is not None and self._is_hiding_raster(alpha):
                    self.alpha_note = ALPHA_NOTE
                yield Page(
                    _apply_scale(page, scales[key]),
                    metadata=page.metadata,
                    channel=page.channel,
                    missing=find_missing_pixels(page),
                )

    def _read_selection(self, selection: Selection) -> Page[Pixels]:
        pages = [_read_entry(entry, self.lazy) for entry in selection.entries]
        return assemble_page(pages, selection)

    def _iter_similar_pixels(
        self, page: Page[Pixels], selections: list[Selection]
    ) -> Iterator[Pixels]:
        """Yield the pixels of the `selections` that have the channel and dtype of `page`."""
        selections = [selection for selection in selections if selection.channel == page.channel]
        pages = [page] if len(selections) == 1 else map(self._read_selection, selections)
        return (other.pixels for other in pages if other.pixels.dtype == page.pixels.dtype)

    def _is_hiding_raster(self, alpha: Pixels) -> bool:
        """Return whether `alpha` may be a band of data, which TIFF writers often tag as alpha."""
        path = Path(self.path)
        if is_zarr(path) or detect_format(path) != "TIFF":
            return False
        return is_dask_array(alpha) or alpha.min() < get_white_value(alpha.dtype)


def _describe_scales(scales: dict[_ScaleKey, IntensityScale]) -> str | None:
    notes = {channel: scale.note for (channel, *_), scale in scales.items() if scale.note}
    if len(set(notes.values())) > 1:
        return ", ".join(f"{note} in channel {channel}" for channel, note in notes.items())
    return next(iter(notes.values()), None)


def read_picture(path: StrPath, *, range: Range | None = None) -> tuple[Image, str | None]:
    """Read a single-page file as `Pictures` does.

    Args:
        path: An image file.
        range: The values of black and white, as for `Pictures`.

    Returns:
        The scaled image, and the `note` of its scale or None.

    Raises:
        UnreadableImage: If the file is damaged, unsupported or too large, or has several pages.
    """
    range = range if isinstance(range, IntensityScale | None) else validate_range(range)
    with wrap_decode_errors(path):
        return scale_page(read_stored(path), range)


def scale_page(page: Page, range: Range | IntensityScale | None) -> tuple[Image, str | None]:
    """Return the stored `page` scaled to `range` and opaque, and the description of its range."""
    scale = _find_scale(page, lambda: [page.pixels], range)
    return np.asarray(_apply_scale(page, scale)), scale.note


def read_page_sizes(path: StrPath, *, channels: Iterable[int] | None = None) -> list[int]:
    """Return the pixel count of each page that `Pictures` yields, from the file's headers.

    Args:
        path: An image file.
        channels: The channels to select, as for `Pictures`.

    Raises:
        UnreadableImage: If the file is damaged or unsupported.
    """
    channels = validate_channels(channels)
    with _open_entries(path, keeps_bands=channels is not None) as entries:
        return [item.entries[0].pixel_count for item in select_channels(entries, channels)]


def is_tiled_tiff(path: StrPath) -> bool:
    """Return whether every page of `path` can be read one tile at a time."""
    with _open_entries(path, keeps_bands=True) as entries:
        return all(entry.open_chunked for entry in entries)


def _read_entry(entry: PageEntry, lazy: bool) -> Page[Pixels]:
    page = _read_pixels(entry, lazy)
    if entry.mask is None:
        return page
    mask = _read_pixels(entry.mask, lazy).pixels
    return page._replace(missing=mask == 0)


def _read_pixels(entry: PageEntry, lazy: bool) -> Page[Pixels]:
    if not lazy:
        validate_pixel_count(entry.pixel_count)
        return entry.read()
    require_extra("dask", "Reading in chunks")
    if entry.open_chunked is None:
        raise CennError(
            "lazy=True requires a tiled TIFF or a Zarr store, but the file is not tiled. "
            "Read it with lazy=False."
        )
    from cenn.images.stores import open_page

    return open_page(entry.open_chunked())


@contextmanager
def _open_entries(path: StrPath, keeps_bands: bool = False) -> Iterator[list[PageEntry]]:
    with wrap_decode_errors(path), _dispatch_format(Path(path), keeps_bands) as entries:
        yield entries


def _dispatch_format(path: Path, keeps_bands: bool) -> AbstractContextManager[list[PageEntry]]:
    """Open `path` with the module for its format, imported lazily to keep startup fast."""
    if is_zarr(path):
        require_extra("dask", "Zarr")
        from cenn.images.formats import zarr_store

        return zarr_store.open_entries(path, keeps_bands)
    match detect_format(path):
        case "TIFF":
            from cenn.images.formats import tiff

            return tiff.open_entries(path, keeps_bands)
        case "HEIF":
            from cenn.images.formats import heif

            return heif.open_entries(path)
        case "Netpbm":
            from cenn.images.formats import netpbm

            return netpbm.open_entries(path)
        case plugin:
            return pillow.open_entries(path, plugin)
