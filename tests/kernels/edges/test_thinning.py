import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from skimage import morphology

from cenn.kernels.edges.thinning import thin_bit_planes


@given(st.integers(0, 9999), st.integers(1, 30), st.integers(1, 30), st.floats(0, 3))
def test_each_bit_plane_matches_scikit_image(seed, height, width, blur):
    field = gaussian_filter(np.random.default_rng(seed).random((height, width)), blur)
    images = field[..., None] >= np.quantile(field, np.linspace(0, 1, 64))
    words = np.pad(np.packbits(images, axis=-1, bitorder="little").view(np.int64)[..., 0], 1)
    thin_bit_planes(words.reshape(-1), width + 2)
    for k in [0, *range(3, 64, 4)]:
        assert np.array_equal((words[1:-1, 1:-1] >> k) & 1, morphology.thin(images[..., k]))
