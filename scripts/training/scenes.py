"""Synthetic scenes with every visible edge labelled, each generated offline from a seed."""

import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage
from training.shapes import (
    SCENE_SIZE,
    Figure,
    draw_blob,
    draw_box,
    draw_facets,
    draw_hatching,
    draw_leaves,
    draw_ring,
    draw_strokes,
    draw_text,
    draw_windows,
)
from training.textures import sample_log_uniform, sample_shading, sample_texture

from cenn.kernels.edges.suppression import suppress_non_maxima
from cenn.typing import Array, BoolArray, FloatArray, Shape

type Generator = np.random.Generator
type FigureWeights = dict[Callable[[Generator, float], Iterator[Figure]], float]


class Style(NamedTuple):
    probability: float  # The probability that a scene has this style.
    figure_weights: FigureWeights  # The relative frequency of each figure type.
    max_figure_count: int
    texture_rate: float  # The fraction of figures with shading and texture.
    depth_cue_rate: float  # The rate of shadows, curvature, fading and defocus.
    full_weight_size: float  # The figure size from which an outline has full strength.
    is_monochrome: bool  # Whether all figures have one foreground colour.


_OBJECT_WEIGHTS: FigureWeights = {
    draw_blob: 6,
    draw_box: 4,
    draw_facets: 1.5,
    draw_windows: 1,
    draw_leaves: 1,
    draw_strokes: 3,
    draw_ring: 0.5,
    draw_text: 0.7,
    draw_hatching: 0.3,
}
_SCREEN_WEIGHTS: FigureWeights = _OBJECT_WEIGHTS | {draw_text: 6, draw_ring: 2, draw_hatching: 2}
_PAGE_WEIGHTS: FigureWeights = {
    draw_text: 4,
    draw_strokes: 5,
    draw_ring: 3,
    draw_hatching: 2,
    draw_blob: 0.5,
}
STYLES = {
    "photo": Style(
        0.76,
        _OBJECT_WEIGHTS,
        90,
        texture_rate=1,
        depth_cue_rate=0.2,
        full_weight_size=50,
        is_monochrome=False,
    ),
    "screen": Style(
        0.1,
        _SCREEN_WEIGHTS,
        40,
        texture_rate=0.1,
        depth_cue_rate=0.03,
        full_weight_size=12,
        is_monochrome=False,
    ),
    "page": Style(
        0.14,
        _PAGE_WEIGHTS,
        20,
        texture_rate=0.3,
        depth_cue_rate=0,
        full_weight_size=12,
        is_monochrome=True,
    ),
}


def draw_scene(seed: int) -> Array:
    """Return scene `seed` as uint8 (SCENE_SIZE, SCENE_SIZE, 4): RGB, then edge visibility."""
    rng = np.random.default_rng(seed)
    styles = list(STYLES.values())
    style = styles[rng.choice(len(styles), p=[style.probability for style in styles])]
    background = 1 - 0.3 * _sample_colour(rng) if style.is_monochrome else _sample_colour(rng)
    foreground = 0.5 * _sample_colour(rng) + rng.choice([0, 0, 0.4]) * rng.random()
    if rng.random() < 0.35:  # Light on dark.
        background, foreground = 1 - background, 1 - foreground
    image = _make_fill(background, (SCENE_SIZE, SCENE_SIZE), style, rng)
    edges = np.zeros((SCENE_SIZE, SCENE_SIZE), np.float32)

    weights = list(style.figure_weights.values())
    probabilities = np.array(weights) / sum(weights)
    figure_count = int(sample_log_uniform(rng, 0.08, 1) * style.max_figure_count)
    # Sort approximately by size, so that large figures tend to lie behind small ones.
    min_size = 30 if style.is_monochrome else 9
    sizes = np.sort([sample_log_uniform(rng, min_size, 330) for _ in range(figure_count)])[::-1]
    order = np.argsort(np.arange(figure_count) + rng.normal(0, figure_count / 4, figure_count))
    for size in sizes[order]:
        for figure in rng.choice(list(style.figure_weights), p=probabilities)(rng, size):
            colour = (
                foreground
                if style.is_monochrome
                else _sample_related_colour(image[figure.window], rng)
            )
            fill = _make_fill(colour, figure.coverage.shape, style, rng)
            _composite_figure(figure, fill, image[figure.window], edges[figure.window], style, rng)
    if style.depth_cue_rate > 0.1:  # In a photograph, step edges are more salient than lines.
        gradients = ndimage.gaussian_gradient_magnitude(image, 3, axes=(0, 1))
        edges *= 1 - 0.6 * np.exp(-np.sqrt(np.square(gradients) @ _CHANNEL_WEIGHTS) / 0.018)
    if rng.random() < style.texture_rate:  # Uneven illumination.
        image *= 1 + rng.uniform(0, 0.12) * sample_shading(image.shape, rng)
    return np.dstack([_simulate_capture(image, rng), np.uint8(255 * edges.clip(0, 1) + 0.5)])


def extract_ground_truth(scene: Array) -> BoolArray:
    """Return a mask of the edge ridges of `scene` that are visible enough to score against."""
    return suppress_non_maxima(scene[..., 3] / 255, fade=0) > 0.15


def _composite_figure(
    figure: Figure,
    fill: FloatArray,
    image: FloatArray,
    edges: FloatArray,
    style: Style,
    rng: Generator,
) -> None:
    """Composite `figure` onto `image` in place, occluding `edges` and adding its own outline."""
    coverage = edge_occlusion = figure.coverage
    blur = 0.0
    if rng.random() < style.depth_cue_rate:  # A soft shadow, which is not labelled as an edge.
        shadow = ndimage.gaussian_filter(coverage, rng.uniform(2, 4), mode="nearest")
        image *= 1 - rng.uniform(0.1, 0.6) * shadow[..., None]
    if rng.random() < style.depth_cue_rate:
        blur = sample_log_uniform(rng, 0.6, 2.6)
    if rng.random() < 2 * style.depth_cue_rate:  # Shade the rim as a curved surface.
        height = ndimage.uniform_filter(
            ndimage.uniform_filter(coverage, filter_size := rng.integers(3, 12)), filter_size
        )
        row_slope, column_slope = np.gradient(filter_size * height)
        light = rng.normal(0, 0.25, 3)
        fill *= (1 + light[0] * row_slope + light[1] * column_slope + light[2] * (1 - height))[
            ..., None
        ]
    if rng.random() < style.depth_cue_rate:  # Fade towards one side, as a fold does.
        opacity = (0.6 + 0.5 * sample_shading(fill.shape, rng)).clip(0, 1)
        fill, edge_occlusion = image + opacity * (fill - image), coverage * opacity[..., 0]
    edges *= 1 - edge_occlusion
    importance = min(0.12 + figure.size / style.full_weight_size, 1) / (1 + 0.1 * blur**2)
    np.maximum(edges, importance * figure.outline * _compute_visibility(fill - image), out=edges)
    if blur:
        coverage = ndimage.gaussian_filter(coverage, blur, mode="nearest")
    image += coverage[..., None] * (fill - image)


def _compute_visibility(difference: FloatArray) -> FloatArray:
    """Map `difference` to a visibility in 0..1, weighting colour steps above texture steps."""
    step = np.sqrt(np.square(ndimage.uniform_filter(difference, (5, 5, 1))) @ _CHANNEL_WEIGHTS)
    rms_difference = np.sqrt(
        ndimage.uniform_filter(np.square(difference) @ _CHANNEL_WEIGHTS, 5).clip(0)
    )
    return 1 - np.exp(-(0.85 * step + 0.15 * rms_difference - 0.015).clip(0) / 0.1)


_CHANNEL_WEIGHTS = np.float32([0.35, 0.45, 0.2])


def _sample_colour(rng: Generator) -> FloatArray:
    return (rng.random() + rng.normal(0, sample_log_uniform(rng, 0.02, 0.3), 3)).clip(0, 1)


def _sample_related_colour(neighbours: FloatArray, rng: Generator) -> FloatArray:
    """Sample a colour near that of `neighbours`, since parts of one object have low contrast."""
    background = neighbours[len(neighbours) // 2].mean(axis=0)
    if rng.random() < 0.3:  # The same material under different illumination.
        return (background * rng.uniform(0.3, 1.6)).clip(0, 1)
    return background + min(sample_log_uniform(rng, 0.2, 2), 1) * (_sample_colour(rng) - background)


def _make_fill(colour: FloatArray, shape: Shape, style: Style, rng: Generator) -> FloatArray:
    fill = np.full((*shape, 3), colour, np.float32)
    if rng.random() < style.texture_rate:
        max_amplitude = 0.06 if style.is_monochrome else rng.choice([0.03, 0.08, 0.2, 0.35])
        layers = [
            (sample_shading, min(3 * max_amplitude, 0.15), 0.12),
            (sample_texture, max_amplitude, 0.15),
        ]
        for sample_field, amplitude, hue_deviation in layers + [
            (sample_texture, max_amplitude / 3, 0.8)
        ] * rng.integers(2):
            tint = (0.3 + colour) * (1 + rng.normal(0, hue_deviation, 3))
            fill += np.float32(amplitude * rng.uniform(0.1, 0.8) * tint) * sample_field(shape, rng)
    return fill.clip(0, 1)


def _simulate_capture(image: FloatArray, rng: Generator) -> Array:
    """Apply random blur, sharpening, noise and JPEG compression to `image`, and return uint8."""
    if rng.random() < 0.65:
        image = ndimage.gaussian_filter(image, [sample_log_uniform(rng, 0.35, 1.1)] * 2 + [0])
    if rng.random() < 0.3:  # Sharpening adds a halo, which is not labelled as an edge.
        blurred = ndimage.gaussian_filter(image, [rng.uniform(0.7, 2)] * 2 + [0])
        image = image + rng.uniform(0.3, 1.2) * (image - blurred)
    if rng.random() < 0.7:
        noise = rng.standard_normal((SCENE_SIZE, SCENE_SIZE, rng.choice([1, 3])), np.float32)
        image = image + sample_log_uniform(rng, 0.002, 0.06) * noise
    captured = Image.fromarray(np.uint8(255 * image.clip(0, 1) + 0.5))
    if rng.random() < 0.6:
        quality, subsampling = int(100 - sample_log_uniform(rng, 5, 85)), int(rng.choice([0, 2, 2]))
        captured.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling)
        captured = Image.open(file)
    return np.asarray(captured)
