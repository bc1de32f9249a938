"""Tiled and chunked results equal the untiled result, for a model sensitive to tiling errors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from cenn import detect_edges
from cenn.images import tiles, to_rgb_image
from cenn.kernels.edges.suppression import suppress_non_maxima


class TwoScaleModel:
    """A model that depends on the image border, a 4-pixel grid, and every pixel within `reach`."""

    reach, alignment, threshold = 11, 4, 0.3

    def strength(self, rgb_image):
        height, width, _ = rgb_image.shape
        coarse = ndimage.maximum_filter(rgb_image[::4, ::4, 0], 5, mode="constant", cval=0.99)
        return coarse.repeat(4, 0).repeat(4, 1)[:height, :width] * rgb_image[..., 1]


def make_noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def detect_untiled(image):
    return suppress_non_maxima(TwoScaleModel().strength(to_rgb_image(image)))


@pytest.fixture(autouse=True, scope="module")
def small_tiles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "TILE_SIZES", (42, 1000))
        patch.setattr(tiles, "MIN_TILE_TO_HALO_RATIO", 1)
        yield


image_sizes = st.integers(1, 260)


@given(image_sizes, image_sizes, st.integers(1, 3))
def test_tiled_result_equals_untiled(height, width, workers):
    image = make_noise(height, width)
    assert np.array_equal(
        detect_edges(image, TwoScaleModel(), workers=workers), detect_untiled(image)
    )


@given(image_sizes, image_sizes, st.integers(9, 130), st.integers(9, 130), st.integers(1, 3))
def test_chunked_result_equals_untiled(height, width, chunk_height, chunk_width, chunk_depth):
    da = pytest.importorskip("dask.array")
    image = make_noise(height, width)
    edges = detect_edges(
        da.from_array(image, (chunk_height, chunk_width, chunk_depth)), TwoScaleModel()
    )
    assert isinstance(edges, da.Array)
    assert (edges.shape, edges.dtype) == ((height, width), np.float32)
    assert np.array_equal(edges.compute(), detect_untiled(image))


@given(image_sizes, image_sizes, st.integers(9, 130), st.integers(9, 130))
def test_crop_sizes_are_bounded_and_independent_of_chunks(height, width, chunk_height, chunk_width):
    da = pytest.importorskip("dask.array")

    def fill_with_crop_size(crop):
        return np.full(crop.shape, crop.size, np.float32)

    image = np.zeros((height, width))
    sizes = tiles.map_tiles(fill_with_crop_size, image, read_radius=7, alignment=4)
    assert sizes.max() <= (44 + 2 * 8) ** 2
    chunked = tiles.map_tiles(
        fill_with_crop_size,
        da.from_array(image, (chunk_height, chunk_width)),
        read_radius=7,
        alignment=4,
    )
    assert np.array_equal(chunked.compute(), sizes)
