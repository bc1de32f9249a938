"""Batches of randomly augmented crops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from scipy import ndimage

from cenn.kernels.layers.warping import warp_crop
from cenn.kernels.runtime.buffers import allocate_array
from cenn.typing import BoolArray, FloatArray, Image, IntArray, Shape
from deep.cellular.architecture import swap_mirror_pairs

_RGB_TO_YCC = np.array([[0.299, -0.169, 0.5], [0.587, -0.331, -0.419], [0.114, 0.5, -0.081]])
_YCC_TO_RGB = np.linalg.inv(_RGB_TO_YCC)


@dataclass(frozen=True)
class Cropper:
    """A sampler of crops from examples: uint8 arrays (H, W, 4) of red, green, blue and target."""

    crop_size: int = 192
    zoom_range: tuple[float, float] = (0.7, 1.35)
    # The fraction of crops that are rotated by any angle. The rest are limited to `max_tilt`.
    rotated_fraction: float = 0.65
    max_tilt: float = 0.25  # In radians.
    allow_mirroring: bool = True
    # The fraction of crops that need no interpolation: unscaled, and rotated by multiples of 90°.
    pixel_aligned_fraction: float = 0.0
    colour_jitter: float = 1.0  # The strength of hue, saturation, contrast and brightness changes.
    max_noise: float = 0.2  # The maximum peak-to-peak amplitude. Noise is added to 20% of crops.

    def sample_batch(
        self,
        examples: Sequence[Image],
        rng: np.random.Generator,
        valid_masks: Sequence[BoolArray] | None = None,
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Sample one crop from each of `examples`, and return images, targets and transforms.

        Images have shape (N, crop_size, crop_size, 3), and targets (N, crop_size, crop_size).
        Pixel (i, j) of crop n is sampled at `(i, j, 1) @ transforms[n]` in its example. With
        `valid_masks`, which must not be all false, each crop contains a true pixel of its mask.
        """
        shape = len(examples), self.crop_size, self.crop_size
        images = allocate_array((*shape, 3), np.dtype(np.float32))
        targets = allocate_array(shape, np.dtype(np.float32))
        transforms = np.array(
            [
                self._sample_transform(example.shape, rng, mask)
                for example, mask in zip_longest(examples, valid_masks or ())
            ]
        )
        for example, transform, image, target in zip(
            examples, transforms, images, targets, strict=True
        ):
            warp_crop(example, transform, self._sample_colour_matrix(rng), image, target)
            if self.max_noise and rng.random() < 0.2:
                noise = rng.random(image.shape, np.float32) - 0.5
                image += noise * rng.uniform(0, self.max_noise)
                image.clip(0, 1, out=image)
        return images, targets, transforms

    def crop_mask(self, mask: BoolArray, transform: FloatArray) -> FloatArray:
        """Interpolate `mask` as `sample_batch` does an example's target, at `transform`."""
        shape, matrix, offset = (self.crop_size,) * 2, transform[:2].T, transform[2]
        return ndimage.affine_transform(mask, matrix, offset, shape, np.float32, 1, "mirror")

    def _sample_transform(
        self, shape: Shape, rng: np.random.Generator, valid_mask: BoolArray | None
    ) -> FloatArray:
        """Sample an affine transform: rotation, zoom, aspect ratio and translation."""
        angle = rng.uniform(-1, 1)
        angle *= math.pi if rng.random() < self.rotated_fraction else self.max_tilt
        min_log_zoom, max_log_zoom = np.log(self.zoom_range)
        if rng.random() < self.pixel_aligned_fraction:
            angle, min_log_zoom, max_log_zoom = math.pi / 2 * round(2 * angle / math.pi), 0, 0
        spacing = 1 / math.exp(rng.uniform(min_log_zoom, max_log_zoom))
        stretch = math.exp(rng.uniform(-0.2, 0.2) * (max_log_zoom - min_log_zoom))
        mirror_sign = rng.choice([-1, 1]) if self.allow_mirroring else 1
        scaling = np.diag([spacing * stretch, spacing / stretch * mirror_sign])
        linear = scaling @ _make_rotation_matrix(angle)
        if valid_mask is None:
            image_centre = (np.array(shape[:2]) - 1) / 2
            # Crops may extend past the border. Otherwise border pixels would rarely be sampled.
            max_shift = np.maximum(image_centre - 0.4 * spacing * self.crop_size, 0)
            centre = image_centre + rng.uniform(-1, 1, 2) * max_shift
        else:
            offset_in_crop = rng.uniform(-0.4, 0.4, 2) * self.crop_size
            centre = _sample_true_pixel(valid_mask, rng) - offset_in_crop @ linear
        # With an integer origin, a pixel-aligned crop needs no interpolation.
        return np.vstack([linear, np.rint(centre - linear.sum(axis=0) * (self.crop_size - 1) / 2)])

    def _sample_colour_matrix(self, rng: np.random.Generator) -> FloatArray:
        """Sample a change of hue, saturation, contrast and brightness, or a conversion to grey."""
        chroma, hue, contrast, brightness, *colour_cast = self.colour_jitter * rng.uniform(-1, 1, 7)
        saturation = math.exp(0.45 * chroma) * (not self.colour_jitter or rng.random() > 0.08)
        ycc_matrix = np.eye(3)
        ycc_matrix[1:, 1:] = saturation * _make_rotation_matrix(0.35 * hue)
        rgb_matrix = _RGB_TO_YCC @ ycc_matrix @ _YCC_TO_RGB * math.exp(0.36 * contrast)
        matrix = np.zeros((5, 4))
        matrix[:3, :3], matrix[3, 3] = rgb_matrix / 255, 1 / 255
        offset = 0.11 * brightness + 0.03 * np.array(colour_cast) * (saturation > 0)
        matrix[4, :3] = 0.5 - 0.5 * rgb_matrix.sum(axis=0) + offset
        return matrix


def compute_whitening_matrix(
    sample_images: Callable[[np.random.Generator], FloatArray], patch_size: int
) -> FloatArray:
    """Compute the matrix that decorrelates shifted inputs in patches from `sample_images`."""
    rng, second_moments = np.random.default_rng(0), []
    for _ in range(16):
        shifted_inputs = 2 - 2 * sample_images(rng)
        patches = np.lib.stride_tricks.sliding_window_view(
            shifted_inputs, (patch_size, patch_size), axis=(1, 2)
        )
        patches = np.moveaxis(patches[:, ::5, ::5], 3, -1)
        for view in patches, swap_mirror_pairs(patches[..., ::-1, :], -1):
            rows = view.reshape(-1, math.prod(view.shape[3:])).astype(float)
            second_moments.append(rows.T @ rows / len(rows))
    eigenvalues, eigenvectors = np.linalg.eigh(np.mean(second_moments, axis=0))
    return (eigenvectors / np.sqrt(eigenvalues + 0.002) @ eigenvectors.T).astype(np.float32)


def _sample_true_pixel(mask: BoolArray, rng: np.random.Generator) -> IntArray:
    """Return the row and column of a random true element of `mask`, which must have one."""
    while True:  # The time of rejection sampling does not grow with the image size.
        points = rng.integers(mask.shape, size=(1024, 2))
        if len(true_points := points[mask[*points.T]]):
            return true_points[0]


def _make_rotation_matrix(angle: float) -> FloatArray:
    return np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
