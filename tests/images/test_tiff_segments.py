"""Strips and tiles that hold fewer pixels than their tags declare."""

import logging

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from cenn import CennError, read_image

BYTE_CODECS = {
    "lzw": imagecodecs.lzw_encode,
    "packbits": imagecodecs.packbits_encode,
    "zlib": imagecodecs.zlib_encode,
    "zstd": imagecodecs.zstd_encode,
    "lzma": imagecodecs.lzma_encode,
}
IMAGE_CODECS = ["jpeg", "jpeg2000", "jpegxl", "jpegxr", "png", "webp", "lerc"]
STRIPS, TILES = {"rowsperstrip": 32}, {"tile": (32, 32)}
parametrize_read_mode = pytest.mark.parametrize(
    ("layout", "lazy"), [(STRIPS, False), (TILES, False), (TILES, True)]
)


@pytest.fixture(autouse=True)
def disable_tifffile_logger(monkeypatch):
    monkeypatch.setattr(logging.getLogger("tifffile"), "disabled", True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.fixture
def rgb(rng):
    return rng.integers(1, 256, (70, 50, 3), np.uint8)


def read_array(path, lazy=False):
    if lazy:
        pytest.importorskip("dask")
    return np.asarray(read_image(path, lazy=lazy))


def scale_first_byte_count(path, factor):
    with tifffile.TiffFile(path, mode="r+") as file:
        page = file.pages.first
        first, *rest = page.databytecounts
        tag = page.tags["TileByteCounts" if page.is_tiled else "StripByteCounts"]
        tag.overwrite([int(first * factor), *rest])


@parametrize_read_mode
@pytest.mark.parametrize("compression", [None, *BYTE_CODECS, *IMAGE_CODECS])
def test_truncated_segment_is_rejected(path, rgb, compression, layout, lazy):
    tifffile.imwrite(path, rgb, compression=compression, **layout)
    assert np.array_equal(read_array(path, lazy), tifffile.imread(path))
    scale_first_byte_count(path, 0.6)
    with pytest.raises(CennError, match=r"a\.tif: The file is damaged"):
        read_array(path, lazy)


@parametrize_read_mode
@pytest.mark.parametrize("compression", BYTE_CODECS)
def test_valid_stream_that_is_one_byte_short_is_rejected(path, compression, layout, lazy):
    segments = (BYTE_CODECS[compression](b"\7" * size) for size in (32 * 32, 32 * 32 - 1))
    tifffile.imwrite(path, segments, shape=(64, 32), dtype="u1", compression=compression, **layout)
    with pytest.raises(CennError, match=r"damaged.*(strip|tile) 1 holds fewer pixels"):
        read_array(path, lazy)


@pytest.mark.parametrize("fill_order", [1, 2])
@pytest.mark.parametrize(
    ("compression", "tags"),
    [("group3", {}), ("group3", {292: 1}), ("group4", {}), ("tiff_ccitt", {}), ("tiff_lzw", {})],
)
def test_truncated_bilevel_strip_is_rejected(path, rgb, compression, tags, fill_order):
    mask = rgb[..., 0] > 128
    options = {"strip_size": 200, "tiffinfo": {266: fill_order, **tags}}
    Image.fromarray(mask).save(path, compression=compression, **options)
    assert np.array_equal(read_array(path), mask * 255)
    scale_first_byte_count(path, 0.6)
    with pytest.raises(CennError, match="damaged"):
        read_array(path)


@pytest.mark.parametrize("compression", [None, "lzw", "packbits"])
def test_truncated_subsampled_strip_is_rejected(path, rng, compression):
    encode = BYTE_CODECS.get(compression, bytes)
    strips = (encode(rng.bytes(32 * 32 * 3 // 2)) for _ in range(2))
    options = {"photometric": "ycbcr", "compression": compression or "lzw", **STRIPS}
    tifffile.imwrite(path, strips, shape=(64, 32, 3), dtype="u1", **options)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["YCbCrSubSampling"].overwrite((2, 2))
        if compression is None:
            file.pages.first.tags["Compression"].overwrite(1)
    assert read_array(path).shape == (64, 32, 3)
    scale_first_byte_count(path, 0.6)
    with pytest.raises(CennError, match="damaged"):
        read_array(path)


def test_single_strip_with_understated_byte_count_is_read(path, rgb):
    tifffile.imwrite(path, rgb)
    scale_first_byte_count(path, 0.6)
    assert np.array_equal(read_array(path), rgb)


def test_single_strip_that_overlaps_next_page_is_rejected(path, rgb):
    with tifffile.TiffWriter(path) as file:
        for _ in range(2):
            file.write(rgb, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name in ("ImageLength", "RowsPerStrip"):
            file.pages.first.tags[name].overwrite(len(rgb) + 10)
    with pytest.raises(CennError, match="damaged"):
        read_array(path)


@pytest.mark.parametrize("lazy", [False, True])
def test_cropped_and_omitted_tiles_are_read(path, rgb, lazy):
    expected = rgb[..., 0].copy()
    expected[:32, :32] = 0
    tiles = [
        imagecodecs.lzw_encode(expected[top : top + 32, left : left + 32].tobytes())
        for top in (0, 32, 64)
        for left in (0, 32)
    ]
    options = {"shape": expected.shape, "dtype": "u1", "compression": "lzw", **TILES}
    tifffile.imwrite(path, iter([b"", *tiles[1:]]), **options)
    assert np.array_equal(read_array(path, lazy), expected)
