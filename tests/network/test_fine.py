import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

import cenn


def detect_lines(image):
    return cenn.detect_edges(np.uint8(image), "fine", binary=True) > 0


def compress_jpeg(image, quality):
    Image.fromarray(np.uint8(image)).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


@pytest.mark.parametrize(("foreground", "background"), [(30, 220), (220, 30)])
@pytest.mark.parametrize("rotation_count", [0, 1])
def test_fine_model_resolves_lines_three_pixels_apart(foreground, background, rotation_count):
    columns = [21, 24, 27, 30, 33]
    image = np.full((60, 60), background)
    image[:, columns] = foreground
    detected = np.rot90(detect_lines(np.rot90(image, rotation_count)), -rotation_count)
    assert all(np.flatnonzero(row).tolist() == columns for row in detected[5:-5])


@pytest.mark.parametrize("intensity", [0, 128, 255])
def test_fine_model_finds_no_edges_in_uniform_image(intensity):
    assert cenn.detect_edges(np.full((70, 90), intensity, np.uint8), "fine").max() < 0.02


def test_fine_model_ignores_gaussian_and_jpeg_noise(rng):
    inside = np.hypot(*(np.indices((96, 96)) - 47.5)) < 30
    image = np.where(inside, 90, 160) + rng.normal(0, 10, inside.shape)
    detected, outline = (
        detect_lines(compress_jpeg(image, 25)),
        inside & ~ndimage.binary_erosion(inside),
    )
    for source, target in (detected, outline), (outline, detected):
        assert ndimage.distance_transform_edt(~target)[source].max() <= 2


def test_fine_model_detects_only_letters_in_scanned_text(rng):
    page = Image.new("L", (220, 60))
    ImageDraw.Draw(page).text((12, 20), "a c e r i t l o n s z x", 255, ImageFont.load_default(14))
    foreground = np.asarray(page) / 255
    background = np.linspace(170, 240, 220) + rng.normal(0, 4, foreground.shape)
    detected = detect_lines(
        compress_jpeg(background * (1 - 0.8 * ndimage.gaussian_filter(foreground, 0.5)), 70)
    )
    letters, count = ndimage.label(
        ndimage.binary_dilation(foreground > 0.3, np.ones((5, 1))), np.ones((3, 3))
    )
    assert count == 12
    assert min(ndimage.sum(detected, letters, range(1, count + 1))) >= 5
    assert ndimage.distance_transform_edt(foreground == 0)[detected].max() <= 2
