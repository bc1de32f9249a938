import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from cenn.kernels.layers.warping import warp_crop


@given(st.integers(0, 999), st.integers(1, 20), st.integers(1, 20))
def test_warp_crop_matches_scipy(seed, height, width):
    rng = np.random.default_rng(seed)
    example = rng.integers(0, 256, (height, width, 4), np.uint8)
    coordinate_matrix, colour_matrix = rng.normal(0, 2, (3, 2)), rng.normal(0, 0.002, (5, 4))
    colour_matrix[4] = 0.5
    rgb_image, target = np.empty((9, 11, 3), np.float32), np.empty((9, 11), np.float32)
    warp_crop(example, coordinate_matrix, colour_matrix, rgb_image, target)

    channels = [
        ndimage.affine_transform(
            plane, coordinate_matrix[:2].T, coordinate_matrix[2], (9, 11), float, 1, "mirror"
        )
        for plane in example.transpose(2, 0, 1)
    ]
    expected = (np.dstack(channels) @ colour_matrix[:4] + colour_matrix[4]).clip(0, 1)
    np.testing.assert_allclose(np.dstack([rgb_image, target]), expected, atol=1e-3)
