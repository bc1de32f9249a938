import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from cenn import CennError, to_cells, to_image
from cenn.images import to_rgb_image

grey_images = arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=9))


@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, np.uint16, ">u2", np.uint32, np.int16, np.int32, np.float16, float]
)
def test_to_cells_maps_black_to_plus_one_and_white_to_minus_one(dtype):
    white = np.iinfo(dtype).max if np.dtype(dtype).kind in "ui" else 1
    image = np.array([[0, white]], dtype)
    cells = to_cells(image)
    assert cells.dtype == np.float32
    assert cells.tolist() == [[1, -1]]
    assert to_image(cells, dtype).tolist() == image.tolist()


def test_to_cells_range_is_independent_of_content():
    assert (to_cells(np.zeros((2, 2), np.uint8)) == 1).all()
    assert to_cells(np.array([[0, 1]], np.uint8)).min() > 0.99


@given(grey_images)
def test_to_image_inverts_to_cells(grey):
    assert np.array_equal(to_image(to_cells(grey)), grey)


@given(grey_images)
def test_equivalent_representations_give_identical_values(grey):
    opaque = np.full_like(grey, 255)
    for variant in (
        grey.astype(np.uint16) * 257,
        grey / 255,
        grey[..., None],
        np.dstack([grey, opaque]),
        np.dstack([grey] * 3),
        np.dstack([grey] * 3 + [opaque]),
    ):
        assert np.array_equal(to_cells(variant), to_cells(grey))
        assert np.array_equal(to_rgb_image(variant), to_rgb_image(grey))


@pytest.mark.parametrize("mode", ["P", "CMYK", "YCbCr"])
def test_to_cells_converts_pillow_modes_to_rgb(rng, mode):
    image = Image.fromarray(rng.integers(0, 256, (5, 6, 3), np.uint8)).convert(mode)
    assert np.array_equal(to_cells(image), to_cells(np.asarray(image.convert("RGB"))))


def test_luma_and_alpha_match_pillow(rng):
    rgba = rng.integers(0, 256, (20, 30, 4), np.uint8)
    background = Image.new("RGBA", (30, 20), "white")
    expected = np.asarray(Image.alpha_composite(background, Image.fromarray(rgba)).convert("L"))
    assert np.abs(to_image(to_cells(rgba)).astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.full((2, 2), 200.0), "Rescale it to 0..1"),
        (np.array([[-1.0, 1.0]]), "Rescale it to 0..1"),
        (np.array([[np.nan]]), "nan_to_num"),
        (np.array([[0, 255]], np.int64), "uint8"),
        (np.array([[-5, 5]], np.int16), "negative"),
        (np.zeros((3, 8, 8), np.uint8), "channels last"),
        (np.zeros((0, 8), np.uint8), "shape"),
        (np.zeros((2, 2), complex), "dtype"),
        ("photo.jpg", "read_image"),
    ],
)
def test_to_cells_rejects_invalid_images(image, message):
    with pytest.raises(CennError, match=message):
        to_cells(image)


def test_to_image_clips_values_and_rejects_nan():
    assert to_image([[3, -3]]).tolist() == [[0, 255]]
    with pytest.raises(CennError, match="NaN"):
        to_image([[np.nan]])
