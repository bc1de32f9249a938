"""Rejection of TIFF segments (strips and tiles) that hold fewer pixels than the tags declare.

tifffile pads such a segment and reports it only to a logger that any program may disable. The
JPEG, JPEG XR and CCITT decoders and libtiff pad it without any report.
"""

import copy
import math
import struct
from collections.abc import Buffer, Iterator
from functools import partial
from typing import cast

import imagecodecs
from tifffile import COMPRESSION, FILLORDER, TIFF, TiffPage

from cenn.errors import CennError
from cenn.images.formats.jpeg import END_OF_IMAGE

JPEG_START_OF_SCAN = b"\xff\xda"
JPEG_XR_OFFSET_TAG = 0xBCC0
JPEG_XR_BYTE_COUNT_TAG = 0xBCC1

_JPEG = (COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.ALT_JPEG)
_JPEG_XR = (COMPRESSION.JPEGXR, COMPRESSION.JPEGXR_NDPI)
_CCITT = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4)


def add_segment_validation(page: TiffPage) -> TiffPage:
    """Return a copy of `page` whose `decode` and `asarray` raise on a truncated segment."""
    is_byte_stream = _is_byte_stream(page)
    decoder_page = page
    if is_byte_stream:
        # Segments are decompressed here to measure them, so tifffile receives them uncompressed.
        decoder_page = copy.copy(page)
        decoder_page.compression, decoder_page.fillorder = COMPRESSION.NONE, FILLORDER.MSB2LSB
        for cached_property in ("hash", "decode"):
            vars(decoder_page).pop(cached_property, None)

    def decode(data: Buffer | None, index: int, /, **options: object) -> object:
        if data is not None:  # None is a segment that a sparse file omits.
            if is_byte_stream:
                data = _decompress(page, data)
                is_complete = _has_all_bytes(page, index, memoryview(data).nbytes)
            else:
                is_complete = _is_complete_codestream(page, index, bytes(data))
            if not is_complete:
                raise _make_truncation_error(page, index)
        return decoder_page.decode(data, index, **options)

    validating_page = copy.copy(page)
    vars(validating_page)["decode"] = decode
    return validating_page


def validate_subsampled_segments(page: TiffPage) -> None:
    """Raise if a segment of the chroma-subsampled `page` is truncated, which libtiff would pad."""
    if not _is_byte_stream(page) or page.subsampling is None:
        return
    # A data unit holds the luma of a block of pixels, and one Cb and one Cr sample.
    unit_width, unit_height = page.subsampling
    unit_size = (unit_width * unit_height + 2) * page.bitspersample // 8
    units_per_row = math.ceil(_get_segment_shape(page)[1] / unit_width)
    segments = page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts)
    for data, index in cast("Iterator[tuple[bytes | None, int]]", segments):
        unit_count = units_per_row * math.ceil(_get_visible_shape(page, index)[0] / unit_height)
        if data is not None and memoryview(_decompress(page, data)).nbytes < unit_count * unit_size:
            raise _make_truncation_error(page, index)


def _make_truncation_error(page: TiffPage, index: int) -> CennError:
    segment_type = "tile" if page.is_tiled else "strip"
    return CennError(
        f"The file is damaged or truncated: {segment_type} {index} holds fewer pixels than its "
        "tags declare."
    )


def _is_byte_stream(page: TiffPage) -> bool:
    """Return whether the codec of `page` yields raw bytes, as opposed to an array of pixels."""
    return not (page.compression in TIFF.IMAGE_COMPRESSIONS or page.compression in _CCITT)


def _decompress(page: TiffPage, data: Buffer) -> Buffer:
    """Decompress one segment of `page`, to at most the size of a full segment."""
    data = _normalize_bit_order(page, data)
    if page.compression == COMPRESSION.NONE:
        return data
    # Subsampled data is padded to whole data units, so a segment of one row may hold four.
    unit_shape = (page.subsampling or (1, 1))[::-1]
    padded_shape = (
        math.ceil(length / unit) * unit
        for length, unit in zip(_get_segment_shape(page), unit_shape, strict=True)
    )
    sample_count = math.prod(padded_shape) * page.shaped[-1]
    assert page.dtype is not None
    return TIFF.DECOMPRESSORS[page.compression](data, out=sample_count * page.dtype.itemsize)


def _normalize_bit_order(page: TiffPage, data: Buffer) -> Buffer:
    return imagecodecs.bitorder_decode(data) if page.fillorder == FILLORDER.LSB2MSB else data


def _get_segment_shape(page: TiffPage) -> tuple[int, int]:
    return page.tilelength or page.rowsperstrip, page.tilewidth or page.imagewidth


def _get_visible_shape(page: TiffPage, index: int) -> tuple[int, int]:
    """Return the number of rows and columns of segment `index` that lie inside the image."""
    height, width = _get_segment_shape(page)
    row, column = divmod(index, math.ceil(page.imagewidth / width))
    top, left = row % math.ceil(page.imagelength / height) * height, column * width
    return min(height, page.imagelength - top), min(width, page.imagewidth - left)


def _has_all_bytes(page: TiffPage, index: int, byte_count: int) -> bool:
    """Return whether `byte_count` decompressed bytes cover the visible part of segment `index`."""
    row_count, column_count = _get_visible_shape(page, index)
    pixel_bits = page.shaped[-1] * page.bitspersample
    full_size, cropped_size = (
        row_count * -(-width * pixel_bits // 8)
        for width in (_get_segment_shape(page)[1], column_count)
    )
    # Some writers crop the tiles at the image's border, and tifffile accepts those.
    return byte_count >= full_size or byte_count == cropped_size


def _is_complete_codestream(page: TiffPage, index: int, data: bytes) -> bool:
    """Return whether `data` is complete, for the codecs that do not raise when it is not."""
    if page.compression in _JPEG:
        # NDPI segments are the restart intervals of one JPEG, and have no markers of their own.
        is_ndpi = page.jpegheader is not None
        return is_ndpi or data.rfind(END_OF_IMAGE) > data.find(JPEG_START_OF_SCAN)
    if page.compression in _JPEG_XR:
        return len(data) >= _read_jpeg_xr_size(data)
    if page.compression in _CCITT:
        decode = TIFF.DECOMPRESSORS[page.compression]
        if page.compression == COMPRESSION.CCITTFAX3:
            decode = partial(decode, t4options=int(page.tags.valueof("T4Options", 0)))
        # With height=0, the decoder returns only the rows that the data encodes.
        rows = decode(_normalize_bit_order(page, data), 0, _get_segment_shape(page)[1])
        return len(rows) >= _get_visible_shape(page, index)[0]
    return True


def _read_jpeg_xr_size(data: bytes) -> int:
    """Return the end offset of the image plane that the JPEG XR container `data` declares."""
    (directory_offset,) = struct.unpack_from("<I", data, 4)
    (tag_count,) = struct.unpack_from("<H", data, directory_offset)
    directory = data[directory_offset + 2 :][: 12 * tag_count]
    tags = dict(struct.iter_unpack("<H6xI", directory))
    return tags[JPEG_XR_OFFSET_TAG] + tags[JPEG_XR_BYTE_COUNT_TAG]
