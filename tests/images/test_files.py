import errno
import io
import struct
import sys
import zlib

import imagecodecs
import imageio.v3 as imageio
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageOps

from cenn import CennError, read_image
from cenn.images import (
    find_images,
    read_page_sizes,
    read_pages,
    read_picture,
    read_stored,
    to_rgb_image,
    write_animation,
    write_image,
)


@pytest.fixture
def rgb(rng):
    return rng.choice(np.array([0, 51, 204, 255], np.uint8), (9, 14, 3))


def assert_image_equal(path, expected):
    assert np.array_equal(to_rgb_image(read_image(path)), to_rgb_image(expected))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *(("1", suffix) for suffix in ("png", "tif", "bmp", "pbm", "gif")),
        *(("L", suffix) for suffix in ("png", "tif", "bmp", "pgm", "gif", "webp")),
        *(("P", suffix) for suffix in ("png", "tif", "bmp", "gif")),
        *(("RGB", suffix) for suffix in ("png", "tif", "bmp", "ppm", "webp")),
        *((mode, suffix) for mode in ("LA", "RGBA") for suffix in ("png", "tif")),
        ("CMYK", "tif"),
    ],
)
def test_read_image_matches_pillow_for_lossless_modes(tmp_path, rgb, mode, suffix):
    image = Image.fromarray(rgb).convert(mode)
    image.save(tmp_path / f"a.{suffix}", lossless=True)
    assert_image_equal(tmp_path / f"a.{suffix}", np.asarray(image.convert("RGB")))


@pytest.mark.parametrize(
    ("mode", "name", "options"),
    [
        ("CMYK", "a.jpg", {}),
        ("RGB", "a.jpg", {"progressive": True}),
        ("RGB", "a.tif", {"compression": "jpeg"}),
        ("YCbCr", "a.tif", {"compression": "jpeg"}),
        ("RGB", "a.tif", {"compression": "tiff_lzw"}),
        ("YCbCr", "a.tif", {}),
        ("YCbCr", "a.tif", {"compression": "tiff_lzw"}),
        ("LAB", "a.tif", {}),
        ("RGB", "a.jpg", {"keep_rgb": True}),
        ("RGB", "a.avif", {"quality": 100}),
        ("RGB", "wrong-suffix.png", {"format": "TIFF"}),
        ("RGB", "wrong-suffix.tif", {"format": "JPEG"}),
    ],
)
def test_read_image_preserves_colour_of_compressed_files(tmp_path, mode, name, options):
    Image.new("RGB", (16, 16), (200, 90, 30)).convert(mode).save(tmp_path / name, **options)
    assert np.abs(read_image(tmp_path / name) - np.array([200, 90, 30])).max() <= 3


def test_read_image_decodes_group4_tiff(tmp_path, rgb):
    mask = rgb[..., 0] > 100
    Image.fromarray(mask).save(tmp_path / "a.tif", compression="group4")
    assert_image_equal(tmp_path / "a.tif", mask)


def test_read_image_preserves_16_bit_values(tmp_path, rng):
    rgb_16_bit = rng.integers(0, 4096, (9, 14, 3), np.uint16)
    grey = rgb_16_bit[..., 0].copy()
    (tmp_path / "rgb.png").write_bytes(imagecodecs.png_encode(rgb_16_bit))
    tifffile.imwrite(tmp_path / "rgb.tif", rgb_16_bit, byteorder=">")
    (tmp_path / "rgb.ppm").write_bytes(b"P6 14 9 65535\n" + rgb_16_bit.astype(">u2").tobytes())
    for name in ("grey.png", "grey.pgm", "grey.tif"):
        Image.fromarray(grey).save(tmp_path / name)
    for path in tmp_path.iterdir():
        assert_image_equal(path, rgb_16_bit if path.stem == "rgb" else grey)
    assert (
        imageio.imread(tmp_path / "rgb.png").dtype == np.uint8
    )  # This is why imageio is not used.


def test_pgm_maxval_maps_to_white(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 15\n" + bytes([0, 3, 15]))
    assert_image_equal(tmp_path / "a.pgm", np.array([[0, 51, 255]], np.uint8))


def test_read_image_decodes_tiff_layouts(tmp_path, rgb):
    grey = rgb[..., 0]
    for data, options, expected in [
        ((rgb / 255).astype(np.float32), {"photometric": "rgb"}, rgb),
        (grey / 255, {}, grey),
        (np.moveaxis(rgb, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}, rgb),
        (255 - grey, {"photometric": "miniswhite"}, grey),
        (grey > 100, {"photometric": "miniswhite"}, grey <= 100),
        (np.dstack([rgb, grey]), {"photometric": "rgb", "extrasamples": ["unspecified"]}, rgb),
        (np.dstack([0 * rgb, grey]), {"extrasamples": ["assocalpha"]}, 255 - grey),
    ]:
        tifffile.imwrite(tmp_path / "a.tif", data, **options)
        assert_image_equal(tmp_path / "a.tif", expected)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "a.gif", "palette.png"])
def test_read_image_composites_alpha_over_white(tmp_path, name):
    image = Image.fromarray(np.array([[[9, 9, 9, 0], [0, 0, 0, 255]]], np.uint8))
    (image.quantize() if "palette" in name else image).save(tmp_path / name, lossless=True)
    assert_image_equal(tmp_path / name, np.array([[255, 0]], np.uint8))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(tmp_path, rgb, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(rgb).save(tmp_path / f"a.{suffix}", exif=exif)
    with Image.open(tmp_path / f"a.{suffix}") as image:
        assert_image_equal(tmp_path / f"a.{suffix}", np.asarray(ImageOps.exif_transpose(image)))


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_read_pages_yields_every_page(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    first, *rest = (Image.new("L", (5, 4), value) for value in (0, 100, 200))
    first.save(path, save_all=True, append_images=rest, lossless=True)
    assert [page.mean() for page in read_pages(path)] == [0, 100, 200]
    assert read_page_sizes(path) == [20] * 3
    with pytest.raises(CennError, match="one page or frame, but has 3"):
        read_image(path)


def test_tiff_thumbnail_is_not_a_page(tmp_path, rgb):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(rgb)
        file.write(rgb[::2, ::2], subfiletype=1)
    assert_image_equal(tmp_path / "a.tif", rgb)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp", "gif", "webp", "ppm"])
@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.6])
def test_truncated_file_error_names_path(tmp_path, rng, suffix, kept_fraction):
    path = tmp_path / f"truncated.{suffix}"
    Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(CennError, match=f"truncated.{suffix}"):
        read_image(path)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
@pytest.mark.parametrize("kept_fraction", [0.4, 0.55, 0.9])
def test_truncated_multipage_file_is_rejected(tmp_path, rng, suffix, kept_fraction):
    path = tmp_path / f"truncated.{suffix}"
    first, *rest = map(Image.fromarray, rng.integers(0, 256, (4, 64, 64), np.uint8))
    first.save(path, save_all=True, append_images=rest, compression="tiff_lzw")
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(CennError, match="damaged"):
        list(read_pages(path))


def make_grey_png(width, height, bit_depth, *chunks):
    header = b"IHDR" + struct.pack(">IIB4x", width, height, bit_depth)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))
        for data in (header, *chunks, b"IEND")
    )


def make_png_header(size):
    return make_grey_png(size, size, 8, b"IDAT")


@pytest.mark.parametrize("bit_depth", [1, 2, 4, 8, 16])
def test_png_transparent_grey_has_zero_alpha(tmp_path, bit_depth):
    row = (1 << bit_depth << -2 * bit_depth % 8).to_bytes(
        -(-bit_depth // 4)
    )  # Two pixels: 1 and 0.
    data = make_grey_png(2, 1, bit_depth, b"tRNS\0\1", b"IDAT" + zlib.compress(b"\0" + row))
    (tmp_path / "a.png").write_bytes(data)
    assert (read_stored(tmp_path / "a.png").pixels[..., 1] > 0).tolist() == [[False, True]]


def test_png_sbit_chunk_sets_range(tmp_path):
    row = np.array([0, 200], ">u2").tobytes()
    data = make_grey_png(2, 1, 16, b"sBIT\x0c", b"IDAT" + zlib.compress(b"\0" + row))
    (tmp_path / "a.png").write_bytes(data)
    assert read_picture(tmp_path / "a.png")[0][0, 1] == np.float32(200 / 4095)


@pytest.mark.parametrize("size", [16_000, 100_000])
def test_pixel_limit_is_checked_before_decoding(tmp_path, size):
    (tmp_path / "a.png").write_bytes(make_png_header(size))
    with pytest.raises(CennError, match="250 megapixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.filterwarnings("error")
def test_pixel_limit_exceeds_pillow_limit_without_changing_it(tmp_path):
    (tmp_path / "a.png").write_bytes(make_png_header(15_000))
    assert read_page_sizes(tmp_path / "a.png") == [15_000**2]
    assert Image.MAX_IMAGE_PIXELS < 10**8
    with pytest.raises((Image.DecompressionBombError, OSError)):
        imageio.improps(tmp_path / "a.png", plugin="pillow")


def write_jpeg_header(path, size, mode="L", **options):
    """Write an 8x8 JPEG, and replace the (width, height) in its frame headers with `size`."""
    Image.new(mode, (8, 8), 128).save(path, **options)
    declared = struct.pack(">BHH", 8, *size[::-1])
    path.write_bytes(path.read_bytes().replace(struct.pack(">BHH", 8, 8, 8), declared))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("size", [(12_000, 9_000), (16_320, 12_240), (25_000, 10_000)])
def test_jpeg_within_max_pixels_opens_without_warning(tmp_path, mode, size):
    write_jpeg_header(tmp_path / "a.jpg", size, mode)
    assert read_page_sizes(tmp_path / "a.jpg") == [size[0] * size[1]]


def test_jpeg_above_max_pixels_is_rejected(tmp_path):
    write_jpeg_header(tmp_path / "a.jpg", (25_000, 10_001))
    with pytest.raises(CennError, match="250 megapixels"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "mode", "frame_count"),
    [("a.jpg", "RGB", 1), ("a.jpg", "CMYK", 1), ("a.webp", "RGB", 3), ("a.gif", "L", 3)],
)
def test_pillow_size_limit_applies_only_to_other_callers(
    tmp_path, monkeypatch, name, mode, frame_count
):
    first, *rest = (Image.new(mode, (20, 10), 60 * index) for index in range(frame_count))
    options = {"save_all": True, "append_images": rest, "disposal": 2} if rest else {}
    first.save(tmp_path / name, **options)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50)
    shapes = []
    for page in read_pages(tmp_path / name):
        shapes.append(page.shape[:2])
        with pytest.raises(Image.DecompressionBombError):
            Image.open(tmp_path / name)
    assert shapes == [(10, 20)] * frame_count
    assert Image.MAX_IMAGE_PIXELS == 50


def test_find_images_skips_other_files_and_symlink_cycles(tmp_path):
    expected = ["B.JPG", "a.v2.png", "sub/ảnh.Tiff"]
    for name in [*expected, "Thumbs.db", "._a.jpg", ".git/c.png", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in expected]


def test_self_referencing_symlink_is_listed_and_unreadable(tmp_path):
    (tmp_path / "a.png").symlink_to("a.png")
    (tmp_path / "b.png").touch()
    assert find_images(tmp_path) == [tmp_path / "a.png", tmp_path / "b.png"]
    with pytest.raises(CennError, match=r"a\.png"):
        read_image(tmp_path / "a.png")


def test_written_files_are_readable_by_other_libraries(tmp_path, rgb):
    for image in (rgb, rgb[..., 0], rgb[..., 0].astype(np.uint16) * 3, rgb[:1, :3, 0]):
        for name in ("a.png", "a.TIFF"):
            write_image(tmp_path / name, image)
            with Image.open(tmp_path / name) as written:
                assert np.array_equal(written, image)
    write_image(tmp_path / "a.npy", rgb)
    assert np.array_equal(np.load(tmp_path / "a.npy"), rgb)
    write_animation(tmp_path / "a.gif", [rgb[..., 0], rgb[..., 1]])
    assert np.array_equal(list(read_pages(tmp_path / "a.gif"))[1][..., 0], rgb[..., 1])


@given(
    arrays(
        st.sampled_from([np.uint8, np.uint16]),
        st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4)),
    )
)
def test_write_image_round_trips_png_tiff_and_npy(tmp_path_factory, image):
    directory, image = tmp_path_factory.mktemp("written"), image[::-1].swapaxes(0, 1)
    readers = {"a.png": imagecodecs.imread, "a.tif": tifffile.imread, "a.npy": np.load}
    for name, read in readers.items():
        write_image(directory / name, image)
        assert np.array_equal(read(directory / name).squeeze(), image.squeeze())


@pytest.mark.skipif(sys.platform == "win32", reason="requires RLIMIT_FSIZE")
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.npy", "a.gif", "a.zarr", "dask.tif"])
def test_write_error_names_path_and_leaves_no_file(tmp_path, rng, name):
    import resource

    image = rng.integers(0, 256, (300, 300), np.uint8)
    if name in ("a.zarr", "dask.tif"):
        image = pytest.importorskip("dask.array").from_array(image)
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, original_limits[1]))
    try:
        with pytest.raises(OSError, match=name) as exception_info:
            if name == "a.gif":
                write_animation(tmp_path / name, [image])
            else:
                write_image(tmp_path / name, image)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert exception_info.value.errno == errno.EFBIG
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("frame_count", [1, 2, 3, 4])
def test_write_animation_keeps_every_grey_frame(tmp_path, rng, frame_count):
    frames = rng.integers(0, 256, (frame_count, 5, 3), np.uint8)
    write_animation(tmp_path / "a.gif", iter(frames))
    assert np.array_equal(
        [*map(to_rgb_image, read_pages(tmp_path / "a.gif"))], [*map(to_rgb_image, frames)]
    )


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
def test_jpeg_pixels_match_imageio(tmp_path, rgb, mode, options):
    Image.fromarray(rgb).convert(mode).save(tmp_path / "a.jpg", **options)
    assert (
        np.abs(
            read_image(tmp_path / "a.jpg") - imageio.imread(tmp_path / "a.jpg").astype(int)
        ).max()
        <= 1
    )


@pytest.mark.parametrize("progressive", [False, True])
def test_truncated_jpeg_with_embedded_end_marker_is_rejected(tmp_path, rng, progressive):
    path = tmp_path / "a.jpg"
    image = Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8))
    image.save(path, comment=b"\xff\xd8\xff\xda\xff\xd9", progressive=progressive)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(CennError, match="truncated"):
        read_image(path)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"P5\n# A comment\n2 1 255\n\x00\x33", [[0, 0.2]]),
        (b"P4 9 1\n\x80\x00", [[0, *[1] * 8]]),
        (b"P1 2 1\n1 0\n", [[0, 1]]),
        (b"P6 1 1 1023\n" + b"\x03\xff" * 3, [[1]]),
        (b"P2 1 1 5\n2\n", [[0.4]]),
        (b"Pf 1 2 -1.0\n" + struct.pack("<2f", 0.25, 0.5), [[0.5], [0.25]]),
    ],
)
def test_netpbm_variants_have_expected_intensities(tmp_path, data, expected):
    (tmp_path / "a.pnm").write_bytes(data)
    assert np.allclose(to_rgb_image(read_image(tmp_path / "a.pnm"))[..., 0], expected)


def test_concatenated_netpbm_images_are_unsupported(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 255\n\x00\x33" * 2)
    with pytest.raises(CennError, match=r"unsupported.*pamsplit"):
        read_image(tmp_path / "a.pgm")


@pytest.mark.parametrize("suffix", ["png", "tif", "gif"])
def test_read_stored_keeps_palette_indices(tmp_path, suffix):
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    image.save(tmp_path / f"a.{suffix}")
    page = read_stored(tmp_path / f"a.{suffix}")
    assert page.indices.tolist() == [[0, 1, 2]]
    assert page.pixels[0, 2].tolist() == [0, 128, 0]


@pytest.fixture
def quadrants():
    return np.kron([[0, 80], [160, 240]], np.ones((33, 41))).astype(np.uint8)


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_heic_is_upright_and_thumbnail_is_not_a_page(tmp_path, quadrants, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    image = Image.fromarray(quadrants).convert("RGB")
    options = {"exif": exif.tobytes(), "thumbnails": [32]}
    pillow_heif.encode(
        "RGB", image.size, image.tobytes(), tmp_path / "a.heic", quality=-1, **options
    )
    image.info["exif"] = exif.tobytes()
    upright = np.asarray(ImageOps.exif_transpose(image), int)
    assert np.abs(read_image(tmp_path / "a.heic") - upright).max() <= 2


def test_ten_bit_heic_keeps_precision_and_brightness(tmp_path, quadrants):
    dark = np.dstack([quadrants] * 3).astype(np.uint16) * 16
    pillow_heif.from_bytes("RGB;16", (82, 66), dark.tobytes()).save(tmp_path / "a.heic", quality=-1)
    result, note = read_picture(tmp_path / "a.heic")
    assert np.abs(result - dark.astype(int)).max() <= 128
    assert "states" in note
    (tmp_path / "a.heic").write_bytes((tmp_path / "a.heic").read_bytes()[:-30])
    with pytest.raises(CennError, match="truncated"):
        read_image(tmp_path / "a.heic")


def encode_with_pillow(format):
    buffer = io.BytesIO()
    Image.new("RGB", (16, 16)).save(buffer, format)
    return buffer.getvalue()


BLACK = np.zeros((16, 16), np.uint8)
UNSUPPORTED_FILES = {
    "PostScript": encode_with_pillow("EPS"),
    "PDF": encode_with_pillow("PDF"),
    "ICO": encode_with_pillow("ICO"),
    "JPEG 2000": imagecodecs.jpeg2k_encode(BLACK),
    "JPEG XL": imagecodecs.jpegxl_encode(BLACK),
    "DICOM": bytes(128) + b"DICM\2\0",
    "Raw camera": b"II*\0\x10\0\0\0CR\2\0",
    "The file format": b"\0\0\0\x18ftypmp42\0\0\0\0",
    "This variant": imagecodecs.jpeg_encode(BLACK.astype(np.uint16), bitspersample=12),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_unsupported_format_is_named_and_not_reported_as_damaged(tmp_path, name):
    (tmp_path / "a.jpg").write_bytes(UNSUPPORTED_FILES[name])
    with pytest.raises(CennError, match=f"^(?!.*damaged).*{name}.*unsupported.*(Convert|Save)"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("filler", [b"", bytes(1024)], ids=["removed", "zeroed"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpeg_with_hole_is_damaged(tmp_path, rng, mode, options, filler):
    path = tmp_path / "a.jpg"
    Image.fromarray(rng.integers(0, 256, (128, 128, 3), np.uint8)).convert(mode).save(
        path, **options
    )
    data = path.read_bytes()
    path.write_bytes(data[:-3000] + filler + data[-3000 + 1024 :])
    with pytest.raises(CennError, match="damaged"):
        read_image(path)


@pytest.mark.parametrize("padding", [bytes(600), b"padding" * 30])
@pytest.mark.parametrize("marker", [b"\xff\xd9", b"\xff\xda"])
def test_jpeg_with_padding_is_read(tmp_path, rgb, marker, padding):
    path = tmp_path / "a.jpg"
    Image.fromarray(rgb).save(path)
    expected = imageio.imread(path)
    path.write_bytes(path.read_bytes().replace(marker, padding + marker))
    assert_image_equal(path, expected)


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("exif", [b"garbage!" * 3, b"II*\0", b"II*\0\x08\0\0\0\x09\0\x12\x01"])
def test_malformed_exif_is_ignored(tmp_path, rgb, suffix, exif):
    Image.fromarray(rgb).save(tmp_path / f"plain.{suffix}", dpi=(300, 300))
    Image.fromarray(rgb).save(tmp_path / f"a.{suffix}", dpi=(300, 300), exif=b"Exif\0\0" + exif)
    assert_image_equal(tmp_path / f"a.{suffix}", read_image(tmp_path / f"plain.{suffix}"))
