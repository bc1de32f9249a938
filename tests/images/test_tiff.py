import numpy as np
import pytest
import tifffile
from PIL import Image

from cenn import CennError, read_image
from cenn.images import read_page_sizes, read_pages


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.fixture
def rgb(rng):
    return rng.integers(40, 216, (4, 6, 3), np.uint8).repeat(8, 0).repeat(8, 1)


def set_tags(path, **values):
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in values.items():
            file.pages.first.tags[name].overwrite(value)


def write_ifd_last(path, rgb):
    Image.fromarray(rgb).quantize().save(path, compression="tiff_lzw", strip_size=400)


@pytest.mark.parametrize(
    "options",
    [
        *({"compression": name} for name in (None, "lzw", "jpeg", "packbits", "zlib", "zstd")),
        {"compression": "jpeg", "tile": (16, 16)},
        {"tile": (16, 16), "bigtiff": True},
        {"imagej": True, "truncate": True},
        write_ifd_last,
    ],
)
def test_truncated_tiff_is_rejected_or_read_completely(path, rgb, options):
    if callable(options):
        options(path, rgb)
    else:
        tifffile.imwrite(path, np.stack([rgb, rgb[::-1]]), rowsperstrip=8, **options)
    data, expected = path.read_bytes(), list(read_pages(path))
    for length in {*range(0, len(data), len(data) // 30), *range(len(data) - 99, len(data), 9)}:
        path.write_bytes(data[:length])
        try:
            assert np.array_equal(list(read_pages(path)), expected)
        except CennError as error:
            assert "damaged" in str(error)


def test_slide_pyramid_is_one_page(path, rgb):
    with tifffile.TiffWriter(path) as file:
        for step, tile, text in [
            (1, (16, 16), ""),
            (4, None, ""),
            (2, (16, 16), ""),
            (8, None, "label"),
        ]:
            description = f"Aperio Image Library v11\n{text}"
            file.write(rgb[::step, ::step], tile=tile, description=description, metadata=None)
    assert np.array_equal(read_image(path), rgb)
    pytest.importorskip("dask")
    assert np.array_equal(read_image(path, lazy=True).compute(), rgb)


def test_pages_of_different_sizes_keep_file_order(path, rgb):
    with tifffile.TiffWriter(path) as file:
        for step in (1, 2, 1, 4):
            file.write(rgb[::step, ::step], metadata=None)
    assert read_page_sizes(path) == [1536, 384, 1536, 96]


@pytest.mark.parametrize("options", [{"imagej": True, "byteorder": ">"}, {}])
def test_stack_with_single_ifd_yields_every_plane(path, rng, options):
    stack = rng.integers(0, 4096, (5, 6, 7), np.uint16)
    tifffile.imwrite(path, stack, truncate=True, **options)
    assert np.array_equal(list(read_pages(path)), stack)


@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_planar_ycbcr_is_converted_to_rgb(path, rgb, compression):
    planes = np.asarray(Image.fromarray(rgb).convert("YCbCr")).transpose(2, 0, 1)
    options = {"planarconfig": "separate", "compression": compression, "subsampling": (1, 1)}
    tifffile.imwrite(path, planes, photometric="ycbcr", **options)
    assert np.abs(read_image(path) - rgb.astype(int)).max() <= 3


def test_ycbcr_applies_reference_black_white(path):
    limited_range = np.array([[[16, 128, 128], [235, 128, 128], [81, 90, 240]]], np.uint8)
    tifffile.imwrite(path, limited_range, photometric="ycbcr")
    set_tags(path, ReferenceBlackWhite=(16, 1, 235, 1, 128, 1, 240, 1, 128, 1, 240, 1))
    assert np.abs(read_image(path) - [[[0, 0, 0], [255, 255, 255], [255, 0, 0]]]).max() <= 1


@pytest.mark.parametrize(("orientation", "rotation_count"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_subsampled_ycbcr_is_upsampled_and_upright(path, rgb, orientation, rotation_count):
    ycc = np.asarray(Image.fromarray(rgb).convert("YCbCr"))
    data_units = ycc[::2, ::2][..., [0, 0, 0, 0, 1, 2]].ravel()  # Four Y samples, then Cb and Cr.
    tags = [(274, "H", 1, orientation)]
    tifffile.imwrite(path, np.resize(data_units, rgb.shape), photometric="ycbcr", extratags=tags)
    set_tags(path, YCbCrSubSampling=(2, 2), StripByteCounts=data_units.size)
    assert np.abs(read_image(path) - np.rot90(rgb, rotation_count).astype(int)).max() <= 3


@pytest.mark.parametrize("photometric", ["cielab", "icclab"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_lab_is_converted_to_srgb(path, photometric, dtype):
    # sRGB's (200, 90, 30), and a grey, under D50.
    lab = np.array([[[52.4, 43, 53], [53.6, 0, 0]]]) * [2.55, 1, 1]
    lab[..., 1:] += 128 * (photometric == "icclab")
    samples = np.rint(lab).astype(int) * (256 if dtype == np.uint16 else 1)
    tifffile.imwrite(path, samples.astype(dtype), photometric=photometric)
    assert np.abs(read_image(path) - [[[200, 90, 30], [128, 128, 128]]]).max() <= 4


@pytest.mark.parametrize(
    ("data", "options", "tags"),
    [
        (np.zeros((4, 4), np.uint8), {}, {"Compression": 34661}),
        (np.zeros((4, 4), np.uint8), {}, {"Compression": 54321}),
        (np.zeros((4, 4, 3), np.uint8), {}, {"BitsPerSample": (5, 6, 5)}),
        (np.zeros((4, 4), np.uint8), {}, {"PhotometricInterpretation": 77}),
        (np.zeros((4, 4), np.complex64), {}, {}),
        (np.zeros((5, 16, 16), np.uint8), {"volumetric": True, "tile": (16, 16)}, {}),
    ],
)
def test_unsupported_encoding_is_not_reported_as_damaged(path, data, options, tags):
    tifffile.imwrite(path, data, **options)
    set_tags(path, **tags)
    with pytest.raises(CennError, match=r"a\.tif: The TIFF .* is unsupported\. Save"):
        read_image(path)


@pytest.mark.parametrize("page_count", [1, 3, 150])
def test_circular_ifd_chain_is_damaged(path, page_count):
    tifffile.imwrite(path, np.zeros((page_count, 8, 8), np.uint8), photometric="minisblack")
    with tifffile.TiffFile(path, mode="r+") as file:
        target_offset = file.pages[page_count // 2].offset
        file.filehandle.seek(file.pages.next_page_offset)
        file.filehandle.write(target_offset.to_bytes(4, "little"))
    with pytest.raises(CennError, match="damaged"):
        read_page_sizes(path)


@pytest.mark.parametrize(
    ("name", "photometric", "tags", "message"),
    [
        ("a.tif", "minisblack", [(50706, "B", 4, (1, 4, 0, 0))], "Raw camera"),
        ("a.tif", "cfa", [], "Raw camera"),
        ("a.ARW", "minisblack", [], "Raw camera"),
        ("a.tif", "minisblack", [], "SubIFD"),
    ],
)
def test_thumbnail_is_never_read_for_its_image(tmp_path, rgb, name, photometric, tags, message):
    with tifffile.TiffWriter(tmp_path / name) as file:
        file.write(rgb[::4, ::4], subfiletype=1, subifds=1, extratags=tags)
        file.write(rgb[..., 0], photometric=photometric)
    with pytest.raises(CennError, match=f"{message}.*unsupported"):
        read_image(tmp_path / name)


def test_stale_shape_description_is_ignored(path, rng):
    stack = rng.integers(0, 256, (5, 8, 9), np.uint8)
    tifffile.imwrite(path, stack)
    set_tags(path, ImageDescription='{"shape": [7, 8, 9], "axes": "CYX"}')
    assert np.array_equal(list(read_pages(path)), stack)


def test_packed_12_bit_samples_span_16_bits(path):
    tifffile.imwrite(path, np.array([[0, 819, 4095, 1365]], np.uint16), bitspersample=12)
    assert np.array_equal(list(read_pages(path)), [[[0, 13107, 65535, 21845]]])
