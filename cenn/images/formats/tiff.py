"""Selection of the image pages of a TIFF, and reading them in full or by tiles."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import cast

import imagecodecs
import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffPage

from cenn.errors import CennError
from cenn.images.formats.exif import ORIENTATION_TAG
from cenn.images.formats.page import Page, PageEntry, apply_orientation, wrap_decode_errors
from cenn.images.formats.signatures import RAW_MESSAGE
from cenn.images.formats.tiff_metadata import find_channels
from cenn.images.formats.tiff_samples import JPEG_COMPRESSIONS, Encoding
from cenn.images.formats.tiff_segments import add_segment_validation, validate_subsampled_segments
from cenn.images.pixels import Pixels
from cenn.typing import Array, Image, Window

SLIDE_FLAGS = {"svs", "ndpi", "scn", "bif", "qpi", "philips"}
RAW_PHOTOMETRICS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)


@contextmanager
def open_entries(path: Path, keeps_bands: bool) -> Iterator[list[PageEntry]]:
    """List the pages of `path`, excluding thumbnails, labels, pyramid levels and masks.

    With `keeps_bands`, a page has all of its samples, not only its colour and alpha.
    """
    with TiffFile(path, _multifile=False) as file:  # OME-XML may name other files.
        pages = [page.aspage() for page in file.pages]
        if pages:
            _validate_not_preview(pages)
        if not pages or _has_broken_ifd_chain(file):
            raise CennError("The file is damaged or truncated: its IFD chain is broken.")
        plane_count = _count_planes_per_ifd(file, len(pages))
        channels = find_channels(file) if len(pages) * plane_count > 1 else {}
        image_pages = _select_image_pages(file, pages)
        mask = _find_mask(pages, image_pages[0]) if len(image_pages) == 1 else None
        mask_entry = None if mask is None else _make_entry(path, mask, 0, keeps_bands=False)
        entries = []
        for page in image_pages:
            _validate_data_extent(page, plane_count, pages)
            for plane_index in range(plane_count):
                entry = _make_entry(path, page, plane_index, keeps_bands)
                channel = channels.get((page.offset, plane_index), 0)
                entries.append(entry._replace(channel=channel, mask=mask_entry))
        yield entries


def _make_entry(path: Path, page: TiffPage, plane_index: int, keeps_bands: bool) -> PageEntry:
    is_chunked = page.is_tiled and not _is_subsampled(page)
    return PageEntry(
        page.imagelength * page.imagewidth,
        partial(_read_page, page, plane_index, keeps_bands),
        partial(TiledPage, path.absolute(), page, keeps_bands) if is_chunked else None,
    )


def _find_mask(pages: list[TiffPage], image: TiffPage) -> TiffPage | None:
    """Return the mask among `pages` that has the layout of `image`, as GDAL writes for no data."""

    def get_layout(page: TiffPage) -> object:
        return page.shaped[2:4], page.is_tiled, page.tags.valueof(ORIENTATION_TAG, 1)

    masks = (page for page in pages if page.is_mask and page is not image)
    return next((mask for mask in masks if get_layout(mask) == get_layout(image)), None)


def _validate_not_preview(pages: list[TiffPage]) -> None:
    """Raise if `pages` are only previews, of sensor data or of an image in a SubIFD."""
    sub_pages = [page.aspage() for page in pages[0].pages or ()]
    if pages[0].is_dng or any(page.photometric in RAW_PHOTOMETRICS for page in pages + sub_pages):
        raise CennError(RAW_MESSAGE)
    if all(page.is_reduced for page in pages) and not all(page.is_reduced for page in sub_pages):
        raise CennError(
            "The TIFF layout (a thumbnail, with the image in a SubIFD) is unsupported. "
            "Save it as plain TIFF."
        )


def _select_image_pages(file: TiffFile, pages: list[TiffPage]) -> list[TiffPage]:
    if not pages[0].flags & SLIDE_FLAGS:
        # `file.series` would group pages by size, and treat a smaller page as a pyramid level.
        return [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
    slides = [series for series in file.series if series.name == "Baseline"] or file.series
    return [page.aspage() for series in slides for page in series if page is not None]


def _has_broken_ifd_chain(file: TiffFile) -> bool:
    """Return whether the last readable IFD points to another one, which tifffile only logs."""
    file.filehandle.seek(file.pages.next_page_offset or 0)
    return file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize)


def _count_planes_per_ifd(file: TiffFile, ifd_count: int) -> int:
    """Return the number of contiguous planes that each IFD of `file` describes.

    ImageJ (above 4 GB), MetaMorph and tifffile may write a single IFD for a whole stack.
    """
    first_page = file.pages.first
    if first_page.is_imagej:
        declared_count = int((file.imagej_metadata or {}).get("images", 1))
    elif first_page.is_stk:
        declared_count = first_page.tags["UIC2tag"].count
    elif first_page.is_shaped and '"truncated": true' in first_page.description:
        declared_count = math.prod((file.shaped_metadata or ())[0]["shape"]) // first_page.size
    else:
        return 1
    if declared_count > ifd_count and (ifd_count > 1 or not first_page.is_final):
        raise CennError(
            f"The file is damaged or truncated: it declares {declared_count} pages, "
            f"but has {ifd_count}."
        )
    return declared_count if declared_count > ifd_count else 1


def _validate_data_extent(page: TiffPage, plane_count: int, pages: list[TiffPage]) -> None:
    """Raise if the data of `page` extends past the file or over an IFD, which decoders accept."""
    offsets, byte_counts = page.dataoffsets, page.databytecounts
    overlaps_ifd = False
    if page.is_final and not _is_subsampled(page):
        end = offsets[0] + plane_count * page.nbytes  # Some writers overstate the last byte count.
        # Others understate that of a single strip, so it is short only if an IFD lies within it.
        if sum(byte_counts) < page.nbytes:
            overlaps_ifd = any(offsets[0] < other.offset < end for other in pages)
    else:
        end = max(map(sum, zip(offsets, byte_counts, strict=False)), default=0)
    segment_count = min(len(offsets), len(byte_counts))
    has_all_segments = any(offsets) and segment_count >= math.prod(page.chunked)
    if overlaps_ifd or not has_all_segments or end > page.parent.filehandle.size:
        raise CennError(
            f"The file is damaged or truncated: the pixel data of page {page.index} is incomplete."
        )


def _is_subsampled(page: TiffPage) -> bool:
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression not in JPEG_COMPRESSIONS
    return is_ycbcr and page.subsampling not in (None, (1, 1))


def _read_page(page: TiffPage, plane_index: int, keeps_bands: bool) -> Page:
    encoding, file = Encoding.from_page(page, keeps_bands), page.parent.filehandle
    if _is_subsampled(page):  # Only libtiff upsamples the chroma. It also applies the flips.
        validate_subsampled_segments(page)
        file.seek(0)
        rgba = imagecodecs.tiff_decode(file.read(), index=page.index, asrgb=True)
        flips = (encoding.orientation - 1) % 4 + 1
        return encoding.make_page(apply_orientation(rgba[..., :3], flips))
    if plane_index:
        file.seek(page.dataoffsets[0] + plane_index * page.nbytes)
        samples = file.read_array(page.parent.byteorder + np.dtype(page.dtype).char, page.size)
    else:
        samples = add_segment_validation(page).asarray(maxworkers=1)
    planar_count, _, height, width, interleaved_count = page.shaped
    samples = np.moveaxis(samples.reshape(planar_count, height, width, interleaved_count), 0, 2)
    samples = samples.reshape(height, width, planar_count * interleaved_count)
    indices = samples[..., 0] if page.photometric == PHOTOMETRIC.PALETTE else None
    return encoding.make_page(encoding.decode(samples), indices)


class TiledPage:
    """The `ChunkedPage` implementation for a tiled TIFF page."""

    def __init__(self, path: Path, page: TiffPage, keeps_bands: bool) -> None:
        self.path, self.index = path, page.index
        self.encoding = Encoding.from_page(page, keeps_bands)
        self.chunk_shape = (page.tilelength, page.tilewidth)
        pixel = self.encoding.decode(np.zeros((1, 1, page.samplesperpixel), page.dtype))
        self.shape = (page.imagelength, page.imagewidth, *pixel.shape[2:])
        self.ndim, self.dtype = pixel.ndim, pixel.dtype

    def __getitem__(self, window: Window) -> Image:
        rows, columns = (range(self.shape[axis])[window[axis]] for axis in (0, 1))
        with wrap_decode_errors(self.path), TiffFile(self.path) as file:
            page = add_segment_validation(cast(TiffPage, file.pages[self.index]))
            return self.encoding.decode(_read_samples(page, rows, columns))[:, :, *window[2:]]

    def make_page[T: Pixels](self, pixels: T) -> Page[T]:
        return self.encoding.make_page(pixels)


def _read_samples(page: TiffPage, rows: range, columns: range) -> Array:
    """Decode the tiles of `page` that overlap `rows` and `columns`, and return that window."""
    height, width = page.tilelength, page.tilewidth
    tile_rows = range(rows.start // height, -(-rows.stop // height))
    tile_columns = range(columns.start // width, -(-columns.stop // width))
    grid_shape = (page.shaped[0], -(-page.imagelength // height), -(-page.imagewidth // width))
    top, left = tile_rows.start * height, tile_columns.start * width
    shape = (len(tile_rows) * height, len(tile_columns) * width, page.samplesperpixel)
    samples = np.full(shape, page.nodata, page.dtype)

    index_grid = np.arange(np.prod(grid_shape)).reshape(grid_shape)
    indices = index_grid[:, tile_rows][:, :, tile_columns].ravel().tolist()
    offsets = [page.dataoffsets[index] for index in indices]
    byte_counts = [page.databytecounts[index] for index in indices]
    for data, index in page.parent.filehandle.read_segments(offsets, byte_counts, indices):
        tile, (channel, _, y, x, _), _ = page.decode(
            data, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader
        )
        if tile is not None:
            _, row_count, column_count, channel_count = tile.shape
            destination = samples[y - top :, x - left :, channel:]
            destination[:row_count, :column_count, :channel_count] = tile[0]
    return samples[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
