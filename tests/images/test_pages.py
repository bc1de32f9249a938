"""What a page keeps of its file: resolution, position, channels, missing data and tone curve."""

import pickle

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from cenn import CennError, read_image
from cenn.errors import UsageError
from cenn.images import (
    Metadata,
    Page,
    Pictures,
    read_page_sizes,
    read_stored,
    to_unit_range,
    write_image,
    write_stack,
)

GREY = np.arange(35, dtype=np.uint8).reshape(5, 7)
LINEAR_RGB = imagecodecs.cms_profile("linearrgb")
BANDS = {"photometric": "minisblack", "planarconfig": "contig"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def read_single_page(path, **options):
    (page,) = Pictures(path, **options).iter_pages()
    return page


def make_exif(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif


def make_geo_key_tags(raster_type=1):
    keys = (1, 1, 0, 3, 1025, 0, 1, raster_type, 1026, 34737, 8, 0, 3072, 0, 1, 32633)
    return [(34735, "H", 16, keys), (34737, "s", 0, " Réseau|".encode("latin-1"))]


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "tif"])
@pytest.mark.parametrize("output_name", ["b.png", "b.tif"])
def test_resolution_reaches_written_file(tmp_path, suffix, output_name):
    Image.fromarray(GREY).save(tmp_path / f"a.{suffix}", dpi=(300, 150))
    page = read_single_page(tmp_path / f"a.{suffix}")
    write_image(tmp_path / output_name, page.pixels, page.metadata)
    with Image.open(tmp_path / output_name) as written:
        assert written.info["dpi"] == pytest.approx((300, 150), abs=0.02)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "avif", "heic"])
def test_exif_resolution_is_swapped_by_rotation(tmp_path, suffix):
    path, exif = tmp_path / f"a.{suffix}", make_exif({274: 6, 282: 100, 283: 50, 296: 3})
    if suffix == "heic":
        pillow_heif.encode("L", (7, 5), GREY.tobytes(), path, exif=exif.tobytes())
    else:
        Image.fromarray(GREY).save(path, exif=exif)
    page = read_single_page(path)
    assert page.pixels.shape[:2] == (7, 5)
    assert page.metadata.resolution == pytest.approx((5, 10))


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "gif"])
def test_unstated_resolution_is_none(tmp_path, suffix):
    camera_exif = make_exif({282: 72, 283: 72, 296: 2} if suffix == "jpg" else {})
    Image.fromarray(GREY).save(tmp_path / f"a.{suffix}", exif=camera_exif)
    assert read_single_page(tmp_path / f"a.{suffix}").metadata == Metadata()


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}},
        {"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}},
        {"description": "Aperio Image Library\n7x5|AppMag = 20|MPP = 0.5", "metadata": None},
    ],
)
def test_microscope_pixel_size_is_read(path, options):
    tifffile.imwrite(path, GREY, **options)
    assert read_single_page(path).metadata.resolution == pytest.approx((2000, 2000))


def test_resolution_with_zero_denominator_is_none(path):
    tifffile.imwrite(path, GREY, resolution=(300, 300))
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["XResolution"].overwrite((0, 0))
    assert read_single_page(path).metadata.resolution is None


def locate_pixel(path, row, column, centre):
    """Return the model coordinates of the centre of a pixel, as the GeoTIFF standard defines."""
    with tifffile.TiffFile(path) as file:
        tags = file.pages.first.tags
        raster = np.array([column + centre, row + centre, 0, 1])
        if 34264 in tags:
            return (np.reshape(tags[34264].value, (4, 4)) @ raster)[:2]
        tie_points = np.reshape(tags[33922].value, (-1, 6))
        if 33550 in tags:
            offset = (raster[:2] - tie_points[0, :2]) * tags[33550].value[:2]
            return tie_points[0, 3:5] + offset * [1, -1]
        affine = np.linalg.solve(np.c_[tie_points[:, :2], np.ones(3)], tie_points[:, 3:5])
        return raster[[0, 1, 3]] @ affine


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("raster_type", "centre"), [(1, 0.5), (2, 0)])
@pytest.mark.parametrize(
    "position_tags",
    [
        [(33550, "d", 3, (10, 20, 0)), (33922, "d", 6, (1, 2, 0, 500_000, 4_600_000, 0))],
        [(34264, "d", 16, (3, 1, 0, 70, 2, -4, 0, 90, 0, 0, 0, 0, 0, 0, 0, 1))],
        [(33922, "d", 18, (0, 0, 0, 5, 6, 0, 7, 0, 0, 40, 9, 0, 0, 5, 0, 2, -30, 0))],
    ],
    ids=["scale", "matrix", "control points"],
)
def test_written_pixel_keeps_its_position(path, position_tags, raster_type, centre, orientation):
    tags = [*position_tags, *make_geo_key_tags(raster_type), (274, "H", 1, orientation)]
    tifffile.imwrite(path, GREY, extratags=tags)
    page, output = read_single_page(path), path.with_stem("b")
    write_image(output, page.pixels, pickle.loads(pickle.dumps(page.metadata)))
    ((row, column),) = np.argwhere(tifffile.imread(output) == GREY[1, 2])
    expected = locate_pixel(path, 1, 2, centre)
    assert np.allclose(locate_pixel(output, row, column, centre), expected, rtol=0, atol=1e-6)
    assert b" R\xe9seau|\0" in output.read_bytes()


def test_write_stack_keeps_each_page(path, rng):
    arrays = [GREY > 9, rng.integers(0, 2**16, (300, 520, 3), np.uint16), GREY.astype(">f4")]
    write_stack(path, (Page(array, metadata=Metadata((2, 3))) for array in arrays))
    with tifffile.TiffFile(path) as file:
        for page, expected in zip(file.pages, arrays, strict=True):
            assert np.array_equal(page.asarray(), expected)
            assert page.get_resolution("millimeter") == pytest.approx((2, 3))


def test_failed_stack_leaves_no_file(path):
    with pytest.raises(CennError, match="shape"):
        write_stack(path, [Page(GREY), Page(GREY[0])])
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("planar", [False, True])
def test_channels_select_bands(path, rng, planar):
    bands = rng.integers(0, 256, (5, 7, 6), np.uint8)
    options = BANDS | {"planarconfig": "separate"} if planar else BANDS
    tifffile.imwrite(path, bands.transpose(2, 0, 1) if planar else bands, **options)
    assert np.array_equal(read_single_page(path, channels=[4]).pixels, bands[..., 4])
    assert np.array_equal(read_single_page(path, channels=[5, 0, 2]).pixels, bands[..., [5, 0, 2]])
    assert np.array_equal(list(Pictures(path, channels=[3, 1])), [bands[..., 3], bands[..., 1]])
    assert read_page_sizes(path, channels=[3, 1]) == [35, 35]
    with pytest.raises(CennError, match=r"6 bands.*--channels"):
        read_image(path)
    with pytest.raises(CennError, match=r"from 0 to 5.*got 6"):
        read_single_page(path, channels=[6])


@pytest.mark.parametrize("channels", [[], [-1], [0.5], 2, "0,1"])
def test_invalid_channels_are_rejected(path, channels):
    with pytest.raises(UsageError, match="channels"):
        Pictures(path, channels=channels)


def test_channels_bypass_alpha_and_note_names_them(path, rng):
    bands = rng.integers(0, 256, (5, 7, 4), np.uint8)
    tifffile.imwrite(path, bands)
    default, selected = Pictures(path), Pictures(path, channels=[0, 1, 2])
    assert not np.array_equal(list(default), [bands[..., :3]])
    assert np.array_equal(list(selected), [bands[..., :3]])
    assert "--channels" in default.alpha_note
    assert selected.alpha_note is None


@pytest.mark.parametrize(
    "options", [{"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}]
)
def test_channels_have_own_scales_and_time_points_share_them(path, options):
    ramp = np.linspace(0, 1, 32 * 32).reshape(32, 32)
    peaks = np.array([[60_000, 300], [30_000, 150]])
    stack = np.multiply.outer(peaks, ramp).astype(np.uint16)
    tifffile.imwrite(path, stack, metadata={"axes": "TCYX"}, **options)
    pages = list(Pictures(path).iter_pages())
    assert [page.channel for page in pages] == [0, 1, 0, 1]
    maxima = [to_unit_range(page.pixels).max() for page in pages]
    assert maxima == pytest.approx([0.95, 0.95, 0.48, 0.48], abs=0.06)
    assert np.array_equal(list(Pictures(path, channels=[1])), [pages[1].pixels, pages[3].pixels])
    first_rgb, _ = Pictures(path, channels=[1, 0, 1], range=(0, 65535))
    assert np.allclose(to_unit_range(first_rgb) * 65535, np.dstack(stack[0, [1, 0, 1]]), atol=0.1)


@pytest.mark.parametrize(
    ("dtype", "fill", "nodata"),
    [
        ("float32", -9999, "-9999"),
        ("float32", np.nan, None),
        ("int16", -1, "-1"),
        ("uint8", 0, "0"),
    ],
)
def test_missing_marks_nodata_and_nan(path, dtype, fill, nodata):
    pixels = GREY.astype(dtype) + 1
    pixels[:2] = fill
    tifffile.imwrite(path, pixels, extratags=[(42113, "s", 0, nodata)] if nodata else [])
    page = read_single_page(path)
    assert np.array_equal(page.missing, GREY < 14)
    assert np.isfinite(page.pixels).all()
    tifffile.imwrite(path, pixels[2:])
    assert read_single_page(path).missing is None


def test_saturated_colour_is_not_missing(path):
    red_and_black = np.array([[[255, 0, 0], [0, 0, 0]]], np.uint8)
    tifffile.imwrite(path, red_and_black, extratags=[(42113, "s", 0, "0")])
    assert read_single_page(path).missing.tolist() == [[False, True]]


def test_mask_page_and_georeferenced_alpha_mark_missing_pixels(path):
    with tifffile.TiffWriter(path) as file:
        file.write(GREY)
        file.write(GREY > 9, subfiletype=4, photometric="mask")
    assert np.array_equal(read_single_page(path).missing, GREY <= 9)
    rgba = np.dstack([GREY, GREY, GREY, (GREY > 9) * np.uint8(255)])
    tifffile.imwrite(path, rgba, extratags=make_geo_key_tags())
    assert np.array_equal(read_single_page(path).missing, GREY <= 9)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize("is_grey", [False, True])
def test_linear_profile_is_applied(path, rng, dtype, is_grey):
    srgb = rng.uniform(0.05, 0.5, (20, 30) if is_grey else (20, 30, 3))
    linear = ((srgb + 0.055) / 1.055) ** 2.4
    stored = (linear * 65535 if dtype == np.uint16 else linear).astype(dtype)
    profile = imagecodecs.cms_profile("gray", gamma=1) if is_grey else LINEAR_RGB
    photometric = "minisblack" if is_grey else "rgb"
    tifffile.imwrite(path, stored, photometric=photometric, iccprofile=profile)
    assert np.abs(to_unit_range(read_single_page(path).pixels) - srgb).max() < 0.004
    assert np.array_equal(read_stored(path).pixels, stored)
    if dtype == np.uint16:
        assert np.abs(to_unit_range(read_image(path)) - srgb).max() < 0.004


@pytest.mark.parametrize("name", ["srgb", "adobergb", "displayp3", "lab4", "invalid"])
def test_ordinary_and_invalid_profiles_leave_pixels_unchanged(tmp_path, rng, name):
    rgb = rng.integers(0, 256, (5, 7, 3), np.uint8)
    profile = b"not a profile" if name == "invalid" else imagecodecs.cms_profile(name)
    Image.fromarray(rgb).save(tmp_path / "a.png", icc_profile=profile)
    assert np.array_equal(read_image(tmp_path / "a.png"), rgb)


def test_tiff_of_one_channel_is_one_grey_page(tmp_path, rng):
    image = rng.integers(0, 256, (20, 30, 1), np.uint8)
    write_image(tmp_path / "image.tif", image)
    write_stack(tmp_path / "stack.tif", [Page(image)] * 2)
    assert np.array_equal(tifffile.imread(tmp_path / "image.tif"), image[..., 0])
    assert np.array_equal(tifffile.imread(tmp_path / "stack.tif"), [image[..., 0]] * 2)
