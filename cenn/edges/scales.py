"""Running a model at several scales. Factors are powers of two, so that tiles stay seamless."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from cenn.edges.registry import load_model
from cenn.images.tiles import map_tiles
from cenn.kernels.edges.sharpness import compute_gradient_moments
from cenn.network import resampling
from cenn.network.multiscale import Network
from cenn.typing import Array, EdgeMap, FloatArray, Shape

# Halving the resolution multiplies the mean fourth power of the gradient by about 2 at a sharp
# edge, and by up to 16 at a blurred one. These are the ratios from which the next scale takes over,
# first from full size and then from half size. The first exceeds that of `fine`'s training scenes.
MIN_BLUR_RATIOS = (9, 5)
# Thinning dims a wide ridge less than a sharp one. This factor per scale keeps one threshold valid.
_COARSE_GAIN = 0.86
# A gradient moment below this is shading, which has no edge at any scale.
_MIN_MOMENT = 1e-8
_BLOCK_SIZE = 16
# Binomial weights over blocks, with a standard deviation of two blocks.
_WINDOW = np.polynomial.polynomial.polypow([0.5, 0.5], 16)


@dataclass(frozen=True)
class ScaleSelectingModel:
    """An `EdgeModel` that runs `network` at half or quarter size where edges are blurred.

    A sharp network doubles or misses an edge that is wider than those it was trained on. Where the
    image is sharp, the strengths are exactly those of `network`.
    """

    network: Network
    sharp = True
    # Large, since the halo is. `network` runs in smaller tiles within each.
    tile_size = 4096

    @property
    def reach(self) -> int:
        return 2 ** len(MIN_BLUR_RATIOS) * (cast("int", self.network.reach) + 2)

    @property
    def alignment(self) -> int:
        return 2 ** len(MIN_BLUR_RATIOS) * self.network.alignment

    @property
    def threshold(self) -> float:
        return self.network.threshold

    def strength(self, picture: FloatArray) -> EdgeMap:
        return self._select_scale(picture, MIN_BLUR_RATIOS)

    def _select_scale(self, rgb_image: FloatArray, min_ratios: tuple[float, ...]) -> EdgeMap:
        strength = run_in_tiles(self.network, rgb_image)
        if not min_ratios:
            return strength
        half_image = halve_size(rgb_image)
        ratios = _pool_moments(half_image, _BLOCK_SIZE // 2) / (
            _pool_moments(rgb_image, _BLOCK_SIZE) + _MIN_MOMENT
        )
        weights = np.clip(ratios - min_ratios[0], 0, 1).astype(np.float32)
        if weights.any():
            coarse = upsample_array(self._select_scale(half_image, min_ratios[1:]), strength.shape)
            coarse *= _COARSE_GAIN
            strength += upsample_array(weights, strength.shape, _BLOCK_SIZE) * (coarse - strength)
        return strength


def load_bundled_network(name: str) -> Network:
    return cast("Network", load_model(name))


def run_in_tiles(network: Network, rgb_image: FloatArray) -> EdgeMap:
    """Return the strengths of `network` for `rgb_image`, in bounded memory."""

    def run_on_crop(crop: FloatArray) -> EdgeMap:
        return network.strength(np.ascontiguousarray(crop, np.float32))

    return map_tiles(run_on_crop, rgb_image, cast("int", network.reach), network.alignment)


def halve_size(array: Array) -> Array:
    """Average each 2×2 block of the (H, W) or (H, W, C) `array`."""
    result = resampling.downsample(np.atleast_3d(array)[None])
    return result.reshape(result.shape[1:3] + array.shape[2:])


def upsample_array(array: Array, shape: Shape, factor: int = 2) -> Array:
    """Interpolate the (H, W) or (H, W, C) `array` by `factor`, to the rows and columns `shape`."""
    result = resampling.upsample(np.atleast_3d(array)[None], (1, *shape), factor)
    return result.reshape(shape + array.shape[2:])


def _pool_moments(rgb_image: FloatArray, block_size: int) -> FloatArray:
    """Return the gradient moment of `rgb_image` in a window around each block."""
    moments = compute_gradient_moments(rgb_image, block_size)
    for _ in range(2):
        padded = np.pad(moments.T, ((0, 0), (len(_WINDOW) // 2,) * 2), "edge")
        moments = np.lib.stride_tricks.sliding_window_view(padded, len(_WINDOW), axis=1) @ _WINDOW
    return moments
