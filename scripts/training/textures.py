"""Textures and shading that fill the synthetic figures. They are not labelled as edges."""

import math
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from skimage import data

from cenn.typing import FloatArray, Shape

TEXTURE_SIZE, TEXTURE_COUNT = 384, 400
_TYPE_PROBABILITIES = [0.34, 0.18, 0.15, 0.28, 0.05]
SAMPLE_DIRECTORY = Path(__file__).parents[2] / "datasets" / "samples"
# Grass, wood, fur and hair in the sample images: left, top, right, bottom.
_SAMPLE_PATCHES = [
    ("camera", (400, 240, 512, 440)),
    ("coffee", (490, 60, 600, 400)),
    ("coffee", (0, 130, 70, 400)),
    ("cat", (170, 0, 320, 85)),
    ("cat", (212, 60, 290, 200)),
    ("astronaut", (175, 25, 285, 72)),
]


def sample_texture(shape: Shape, rng: np.random.Generator) -> FloatArray:
    """Return a crop of `shape` from a random texture with zero mean and unit variance."""
    return _sample_crop(_make_texture(int(rng.integers(TEXTURE_COUNT))), shape, rng)


def sample_shading(shape: Shape, rng: np.random.Generator) -> FloatArray:
    """Return a crop of `shape` from a low-frequency illumination field with unit variance."""
    return _sample_crop(_make_shading(int(rng.integers(TEXTURE_COUNT // 8))), shape, rng)


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _sample_crop(field: FloatArray, shape: Shape, rng: np.random.Generator) -> FloatArray:
    field = np.rot90(field, rng.integers(4))
    top, left = (rng.integers(TEXTURE_SIZE - length + 1) for length in shape[:2])
    return field[top : top + shape[0], left : left + shape[1], None]


@cache
def _make_shading(seed: int) -> FloatArray:
    rng = np.random.default_rng([seed, 1])
    return _standardize(
        _make_smooth_noise(rng, sample_log_uniform(rng, 6, 60), sample_log_uniform(rng, 1, 4))
    )


@cache
def _make_texture(seed: int) -> FloatArray:
    rng = np.random.default_rng([seed, 2])
    field = rng.choice(
        [_make_natural_texture, _make_multiscale_noise, _make_spots, _make_clutter, _make_weave],
        p=_TYPE_PROBABILITIES,
    )(rng)
    # Attenuate low frequencies, which would appear as unlabelled edges.
    field = field - rng.uniform(0.3, 1) * ndimage.gaussian_filter(field, 7)
    return _standardize(field * np.exp(rng.uniform(0, 0.5) * _make_smooth_noise(rng, 15)))


def _make_natural_texture(rng: np.random.Generator) -> FloatArray:
    if (index := rng.integers(len(_SAMPLE_PATCHES) + 4)) < len(_SAMPLE_PATCHES):
        name, box = _SAMPLE_PATCHES[index]
        patch, zoom = Image.open(SAMPLE_DIRECTORY / f"{name}.jpg").convert("L").crop(box), 1.0
    else:
        patch, zoom = Image.fromarray([data.grass, data.gravel][index % 2]()), 0.55
    size = np.int64(np.multiply(patch.size, zoom * sample_log_uniform(rng, 0.55, 1.6)))
    pixels = np.float32(patch.resize(tuple(size), Image.Resampling.LANCZOS))
    tiled = np.pad(
        pixels, [(0, max(TEXTURE_SIZE - length, 0)) for length in pixels.shape], "symmetric"
    )
    return ndimage.rotate(tiled, rng.uniform(0, 90), reshape=False, mode="reflect")[
        :TEXTURE_SIZE, :TEXTURE_SIZE
    ]


def _make_multiscale_noise(rng: np.random.Generator) -> FloatArray:
    stretch, slope = rng.choice([1, sample_log_uniform(rng, 1.5, 8)]), rng.uniform(-0.7, 0.3)
    return sum(
        size**slope * _make_smooth_noise(rng, size, stretch) for size in (0.4, 0.8, 1.6, 3.2, 6)
    )


def _make_spots(rng: np.random.Generator) -> FloatArray:
    """Return soft-thresholded noise: isolated spots, or irregular gaps as in foliage."""
    field = _standardize(
        _make_multiscale_noise(rng) + _make_smooth_noise(rng, sample_log_uniform(rng, 0.5, 2))
    )
    return rng.choice([-1, 1]) * np.tanh(2 * (field - rng.uniform(0, 2.2)))


def _make_clutter(rng: np.random.Generator) -> FloatArray:
    """Return many overlapping short line segments, rasterised with 2× supersampling."""
    canvas = Image.new("L", (2 * TEXTURE_SIZE, 2 * TEXTURE_SIZE), 128)
    draw, width = ImageDraw.Draw(canvas), sample_log_uniform(rng, 1.5, 10)
    length = width + sample_log_uniform(rng, 1, 60 / width)
    angle_deviation = sample_log_uniform(rng, 0.2, 3)
    count = int(sample_log_uniform(rng, 0.3, 2) * 4 * TEXTURE_SIZE**2 / (width * length))
    starts = rng.uniform(0, 2 * TEXTURE_SIZE, (count, 2))
    angles = rng.uniform(0, math.pi) + angle_deviation * rng.normal(size=count)
    ends = (
        starts + length * rng.uniform(0.4, 1.6, (count, 1)) * np.c_[np.cos(angles), np.sin(angles)]
    )
    intensities = rng.integers(256, size=count)
    widths = np.ceil(width * rng.uniform(0.3, 1.3, count))
    for line, intensity, thickness in zip(np.c_[starts, ends], intensities, widths, strict=True):
        draw.line(line.tolist(), int(intensity), int(thickness))
    return _standardize(np.float32(canvas.reduce(2))) + rng.uniform(0, 0.8) * _standardize(
        _make_multiscale_noise(rng)
    )


def _make_weave(rng: np.random.Generator) -> FloatArray:
    """Return two perpendicular sine gratings, as in cloth or halftone print."""
    angle, period = rng.uniform(0, math.pi), rng.uniform(2, 4)
    rows, columns = np.indices((TEXTURE_SIZE, TEXTURE_SIZE)) + rng.uniform(
        0, 1
    ) * _make_smooth_noise(rng, 4)
    waves = (
        np.sin(2 * math.pi / period * (rows * math.cos(direction) + columns * math.sin(direction)))
        for direction in (angle, angle + math.pi / 2)
    )
    return sum(waves) + rng.uniform(0, 1) * _make_smooth_noise(rng, 0.6)


def _make_smooth_noise(rng: np.random.Generator, size: float, stretch: float = 1) -> FloatArray:
    """Filter white noise with a Gaussian of sigma `size`, times `stretch` along a random axis."""
    row_frequencies = np.fft.fftfreq(TEXTURE_SIZE)[:, None]
    column_frequencies = np.fft.rfftfreq(TEXTURE_SIZE)
    cosine, sine = math.cos(angle := rng.uniform(0, math.pi)), math.sin(angle)
    squares = (stretch * (row_frequencies * cosine + column_frequencies * sine)) ** 2 + (
        column_frequencies * cosine - row_frequencies * sine
    ) ** 2
    spectrum = np.fft.rfft2(rng.standard_normal((TEXTURE_SIZE, TEXTURE_SIZE), np.float32))
    return _standardize(np.fft.irfft2(spectrum * np.exp(-2 * (math.pi * size) ** 2 * squares)))


def _standardize(field: FloatArray) -> FloatArray:
    return np.float32((field - field.mean()) / field.std())
