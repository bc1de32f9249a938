"""Random figures, rasterised to the per-pixel coverage of their interior and their outline."""

import math
import string
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from training.textures import sample_log_uniform

from cenn.typing import FloatArray, Window

SCENE_SIZE = 256
SUPERSAMPLING = 4  # Figures are rasterised at this multiple of the output resolution.
MAX_LINE_WIDTH = 2.5  # A narrower stroke is labelled as one line, and a wider one as two edges.
_FONTS = ["DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono", "DejaVuSerif-Italic"]
_FONTS += ["STIXGeneral", "STIXGeneralBol", "cmr10", "cmss10"]
_LETTERS = list(
    4 * string.ascii_lowercase + string.ascii_uppercase + string.digits + 24 * " " + ",."
)

type Generator = np.random.Generator
type Points = NDArray[np.complex128 | np.float64]  # Each point is column + 1j * row.
type PathPainter = Callable[[ImageDraw.ImageDraw, Sequence[list[float]]], None]


class Figure(NamedTuple):
    window: Window  # The region of the scene that the two arrays occupy.
    coverage: FloatArray
    outline: FloatArray
    size: float  # The typical size of its parts, in pixels.


def draw_blob(rng: Generator, size: float) -> Iterator[Figure]:
    """Yield an ellipse whose contour is perturbed by noise of random roughness."""
    count, roughness = 256, rng.choice([0, 0.15, 0.25, 0.3]) * rng.uniform(0.3, 1)
    orders = np.arange(count // 2 + 1)
    spectrum = rng.normal(size=(len(orders), 2)) @ [1, 1j] / orders.clip(1) ** rng.uniform(0.9, 2.2)
    log_radii = np.fft.irfft(spectrum * (orders > 1) * (orders < size)) * count
    contour = np.exp(roughness * log_radii + 2j * math.pi * np.arange(count) / count)
    yield from _rasterize_polygons(
        [_transform_randomly(rng, size * _compress_vertically(rng, contour) / 2)], size
    )


def draw_box(rng: Generator, size: float) -> Iterator[Figure]:
    """Yield one to four concentric rectangles."""
    half_size = _compress_vertically(rng, np.array(1 + 1j)) * size / 2
    transform = _sample_transform(rng)
    for _ in range(rng.choice([1, 1, 2, 3, 4])):
        if min(half_size.real, half_size.imag) > 1.4:
            yield from _rasterize_polygons([transform(_get_corners(half_size))], size)
        half_size = half_size - (1 + 1j) * sample_log_uniform(rng, 2.8, 9)


def draw_facets(rng: Generator, size: float) -> Iterator[Figure]:
    """Yield a fan of adjacent triangles."""
    contour = np.exp(1j * np.sort(rng.uniform(0, 2 * math.pi, rng.integers(3, 7))))
    centre, *rim = _transform_randomly(
        rng, size / 2 * np.r_[0, contour * rng.uniform(0.5, 1.3, len(contour))]
    )
    for first, second in pairwise(rim):
        yield from _rasterize_polygons([np.array([centre, first, second])], size)


def draw_windows(rng: Generator, size: float) -> Iterator[Figure]:
    """Yield a grid of rectangles, or a row of long ones."""
    pane = complex(
        sample_log_uniform(rng, 3, 24), rng.choice([sample_log_uniform(rng, 4, 30), size])
    )
    pitch = pane + complex(sample_log_uniform(rng, 2.8, 14), sample_log_uniform(rng, 2.8, 14))
    columns, rows = (np.arange(-size / 2, size / 2, step) for step in (pitch.real, pitch.imag))
    transform, centres = _sample_transform(rng), (columns + 1j * rows[:, None]).ravel()
    yield from _rasterize_polygons(
        [transform(centre + _get_corners(pane / 2)) for centre in centres], 1.5 * abs(pane)
    )


def draw_leaves(rng: Generator, size: float) -> Iterator[Figure]:
    """Yield clusters of small polygons, whose outlines get a low weight."""
    length, centre = sample_log_uniform(rng, 4, 13), _transform_randomly(rng, np.zeros(1))
    contour = np.exp(2j * math.pi * np.arange(7) / 7)
    for _ in range(3):
        count = int(min(0.3 * (size / length) ** 2, 150)) + 1
        centres = centre + rng.normal(0, size / 4, (count, 2)) @ [1, 1j]
        rotations = length / 2 * np.exp(rng.normal(0, 0.3, count) + 1j * rng.uniform(0, 7, count))
        leaf = _compress_vertically(rng, contour) * rng.uniform(0.6, 1.4, (count, len(contour)))
        yield from _rasterize_polygons(
            list(centres[:, None] + rotations[:, None] * leaf), length / 3
        )


def draw_strokes(rng: Generator, size: float) -> Iterator[Figure]:
    """Yield one or more parallel lines, straight or curved."""
    width, positions = sample_log_uniform(rng, 0.7, 7), np.linspace(-1, 1, 40)
    bends = rng.normal(0, rng.choice([0, 0.15, 0.5]), 3) @ [
        positions**2,
        positions**3,
        np.sin(5 * positions) / 3,
    ]
    pitch = width + sample_log_uniform(rng, 2, 14)
    offsets, transform = pitch * np.arange(rng.choice([1, 1, 1, 2, 3, 8])), _sample_transform(rng)
    lines = [transform(size / 2 * (positions + 1j * bends) + 1j * offset) for offset in offsets]
    yield from _rasterize_strokes(lines, width, size)


def draw_hatching(rng: Generator, size: float) -> Iterator[Figure]:
    """Yield thin parallel lines at the resolution limit, sometimes aligned to the pixel grid."""
    pitch, width, transform = rng.uniform(2.8, 5), rng.uniform(0.8, 1.4), _sample_transform(rng)
    if rng.random() < 0.4:
        corner, rotation = complex(*rng.integers(SCENE_SIZE, size=2)), 1j ** rng.integers(4)
        pitch, width = rng.choice([3, 3, 4, 5]), 1
        transform = lambda points: corner + 0.4 + 0.4j + rotation * points  # noqa: E731
    ends = np.array([-1, 1]) * round(size / 2)
    lines = [
        transform(ends + 1j * pitch * index) for index in range(int(sample_log_uniform(rng, 2, 20)))
    ]
    yield from _rasterize_strokes(lines, width, size)


def draw_ring(rng: Generator, size: float) -> Iterator[Figure]:
    """Yield the stroked outline of a rectangle or an ellipse."""
    circle = np.exp(2j * math.pi * np.arange(48) / 48)
    corners = _compress_vertically(rng, circle if rng.random() < 0.5 else _get_corners(1 + 1j))
    line = _transform_randomly(rng, size / 2 * np.r_[corners, corners[:2]])
    yield from _rasterize_strokes([line], sample_log_uniform(rng, 0.8, 5), size)


def draw_text(rng: Generator, size: float) -> Iterator[Figure]:
    height, name = int(sample_log_uniform(rng, 9, 70)), rng.choice(_FONTS)
    lines, letters = 1 + int(size / height * rng.random() ** 2), 2 + int(2 * size / height)
    words = "\n".join("".join(rng.choice(_LETTERS, letters)) for _ in range(lines))
    corner = _transform_randomly(rng, np.zeros(1)) - size / 2
    (font, stem_width) = _load_font(name, height)

    def draw_paths(context: ImageDraw.ImageDraw, points: Sequence[list[float]]) -> None:
        context.text(points[0], words, 255, font, spacing=height)

    extent = complex(letters * height * 0.7, lines * height * 1.5)
    yield from _rasterize_paths(
        [corner], draw_paths, 40, stem_width, np.r_[corner, corner + extent]
    )


@cache
def _load_font(name: str, height: int) -> tuple[ImageFont.FreeTypeFont, float]:
    """Return the font `name` at `height` pixels, and the width of its vertical stems."""
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")
    font = ImageFont.truetype(path, SUPERSAMPLING * height)
    glyph = font.getmask("l")
    return font, np.reshape(glyph, glyph.size[::-1])[glyph.size[1] // 2].sum() / 255 / SUPERSAMPLING


def _get_corners(half_size: complex) -> Points:
    return np.array([half_size, np.conj(half_size), -half_size, -np.conj(half_size)])


def _compress_vertically(rng: Generator, points: Points) -> Points:
    return points.real + 1j * points.imag * sample_log_uniform(rng, 0.2, 1)


def _sample_transform(rng: Generator) -> Callable[[Points], Points]:
    """Sample a translation, rotation and perspective. Half are axis-aligned, as in buildings."""
    centre = complex(*rng.uniform(0, SCENE_SIZE, 2))
    upright = math.pi / 2 * rng.integers(4) + rng.choice([0, 0.04]) * rng.normal()
    rotation = np.exp(1j * (upright if rng.random() < 0.5 else rng.uniform(0, 2 * math.pi)))
    depth = rng.choice([0, 1e-3]) * complex(*rng.uniform(-1, 1, 2))
    return lambda points: centre + rotation * points / (1 + (depth * points).real)


def _transform_randomly(rng: Generator, points: Points) -> Points:
    return _sample_transform(rng)(points)


def _rasterize_polygons(polygons: list[Points], size: float) -> Iterator[Figure]:
    def draw_paths(context: ImageDraw.ImageDraw, points: Sequence[list[float]]) -> None:
        for polygon in points:
            context.polygon(polygon, 255)

    return _rasterize_paths(polygons, draw_paths, size, MAX_LINE_WIDTH, np.concatenate(polygons))


def _rasterize_strokes(lines: list[Points], width: float, size: float) -> Iterator[Figure]:
    def draw_paths(context: ImageDraw.ImageDraw, points: Sequence[list[float]]) -> None:
        for line in points:
            context.line(line, 255, round(SUPERSAMPLING * width), joint="curve")

    return _rasterize_paths(lines, draw_paths, size, width, np.concatenate(lines))


def _rasterize_paths(
    paths: list[Points], draw_paths: PathPainter, size: float, width: float, bounds: Points
) -> Iterator[Figure]:
    """Yield the figure that `draw_paths` paints from `paths`, if `bounds` overlaps the scene."""
    (left, right), (top, bottom) = (
        np.clip([axis.min() - 8, axis.max() + 8], 0, SCENE_SIZE).astype(int)
        for axis in (bounds.real, bounds.imag)
    )
    if min(right - left, bottom - top) < 2:
        return
    canvas = Image.new("L", (SUPERSAMPLING * (right - left), SUPERSAMPLING * (bottom - top)))
    origin = complex(left, top)
    draw_paths(
        ImageDraw.Draw(canvas),
        [(SUPERSAMPLING * (path - origin)).view(float).tolist() for path in paths],
    )
    coverage = np.float32(canvas.reduce(SUPERSAMPLING)) / 255
    if width < MAX_LINE_WIDTH:  # Label the centre of the stroke, with the strength of one line.
        outline = np.minimum(coverage, coverage ** max(width, 1) * 1.3 / math.sqrt(max(width, 1)))
    else:
        row_slope, column_slope = np.gradient(np.float32(canvas.reduce(SUPERSAMPLING // 2)) / 255)
        outline = 2 * np.asarray(Image.fromarray(np.sqrt(row_slope**2 + column_slope**2)).reduce(2))
    yield Figure((slice(top, bottom), slice(left, right)), coverage, outline.clip(0, 1), size)
