import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from deep.cellular.crops import Cropper

NO_JITTER = {"crop_size": 16, "colour_jitter": 0, "max_noise": 0}
SEEDS = st.integers(0, 2**32 - 1)


@given(SEEDS)
def test_crop_equals_bilinear_sampling_at_returned_transform(seed):
    rng = np.random.default_rng(seed)
    example = rng.integers(256, size=(30, 41, 4), dtype=np.uint8)
    (image,), (target,), (transform,) = Cropper(**NO_JITTER).sample_batch([example], rng)
    points = np.tensordot(transform[:2], np.indices((16, 16)), (0, 0)) + transform[2, :, None, None]
    planes = [
        ndimage.map_coordinates(plane, points, order=1, mode="mirror")
        for plane in example.T.mT / 255
    ]
    np.testing.assert_allclose(np.dstack([image, target]), np.dstack(planes), atol=1e-3)


@given(SEEDS)
def test_pixel_aligned_crop_does_not_interpolate(seed):
    rng = np.random.default_rng(seed)
    example = 255 * rng.integers(2, size=(30, 41, 4), dtype=np.uint8)
    images, targets, _ = Cropper(**NO_JITTER, pixel_aligned_fraction=1).sample_batch([example], rng)
    for values in images, targets:
        np.testing.assert_allclose(values, values.round(), atol=1e-3)


@given(SEEDS)
def test_crop_without_rotation_or_mirroring_preserves_axes(seed):
    cropper = Cropper(
        **NO_JITTER,
        rotated_fraction=0,
        max_tilt=0,
        allow_mirroring=False,
        pixel_aligned_fraction=0.5,
    )
    *_, (transform,) = cropper.sample_batch(
        [np.zeros((9, 9, 4), np.uint8)], np.random.default_rng(seed)
    )
    assert np.array_equal(np.sign(transform[:2]), np.eye(2))


@given(SEEDS)
def test_crop_contains_valid_pixel_and_mask_is_warped_like_target(seed):
    rng, cropper = np.random.default_rng(seed), Cropper(**NO_JITTER)
    mask, example = np.zeros((200, 300), bool), np.zeros((200, 300, 4), np.uint8)
    row, column = rng.integers(198), rng.integers(298)
    mask[row : row + 3, column : column + 3] = True
    example[mask, 3] = 255
    _, (target,), (transform,) = cropper.sample_batch([example], rng, [mask])
    assert target.max() > 0.5
    np.testing.assert_allclose(cropper.crop_mask(mask, transform), target, atol=1e-3)
