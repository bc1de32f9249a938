"""Edge lines as smooth curves with sub-pixel coordinates."""

from copy import replace
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cenn.edges.working_size import Shape2D
from cenn.images.pixels import Bounds
from cenn.kernels.edges import curves, drawing
from cenn.kernels.edges.skeletons import trace_paths
from cenn.typing import Array, FloatArray, Image, IntArray

# Maximum distance from a curve to the image edge that it snaps to, in working pixels.
SEARCH_RADIUS = 2
# Approximates a Gaussian with a standard deviation of 1.4 points.
_SMOOTHING_PASS_COUNT = 4
# Likewise 4 points, over which the centres of a blurred edge are averaged.
_RAMP_PASS_COUNT = 32
# The scatter of ramp centres along a curve that is still trusted, relative to the blur.
_MAX_RAMP_ERROR = 0.15


@dataclass(frozen=True)
class Curves:
    """Concatenated curves in an image of `shape`. A closed curve repeats its first point."""

    shape: Shape2D
    # Size of a working pixel, in pixels of `shape`.
    spacing: float
    # Rows of (row, column).
    points: FloatArray
    strengths: FloatArray
    # The start index of each curve, followed by the number of points.
    starts: IntArray
    # The neighbours of each point on its curve. An endpoint is its own neighbour.
    previous_indices: IntArray
    next_indices: IntArray
    endpoints: IntArray
    # For each endpoint, the index of the coincident point of another curve, or its own index.
    junctions: IntArray
    # For each endpoint and axis, -1 or 1 if it lies on the low or high image border, else 0.
    border_sides: IntArray

    @classmethod
    def from_lines(cls, lines: NDArray[np.float32], strength: NDArray[np.float32]) -> Curves:
        """Trace the one-pixel-wide `lines`, and move the points onto the ridges of `strength`."""
        (height, width), on_line = lines.shape, np.pad(lines > 0, 1).ravel()
        pixels, starts = trace_paths(on_line, width + 2, np.flatnonzero(on_line))
        coordinates = np.stack(np.divmod(pixels, width + 2), axis=1) - 1
        previous_indices, next_indices, endpoints = find_neighbours(coordinates, starts)
        on_high_border = coordinates[endpoints] == (height - 1, width - 1)
        border_sides = on_high_border.astype(np.int64) - (coordinates[endpoints] == 0)
        # An endpoint takes its neighbour's strength, since a junction pixel has the strength of the
        # other line.
        source_indices = np.arange(len(pixels))
        source_indices[endpoints] = (
            previous_indices[endpoints] + next_indices[endpoints] - endpoints
        )
        strengths = lines[tuple(coordinates[source_indices].T)].astype(float)[:, None]
        strengths = curves.smooth_along_curves(strengths, previous_indices, next_indices, 2).ravel()
        junctions = _find_junctions(pixels, endpoints)
        links = previous_indices, next_indices, endpoints, junctions, border_sides
        initial = cls((height, width), 1.0, coordinates.astype(float), strengths, starts, *links)
        normals = replace(initial, points=initial._smooth_values(initial.points))._compute_normals()
        offsets = curves.compute_ridge_offsets(strength[..., None].copy(), initial.points, normals)
        ridge_points = initial.points + offsets * normals
        points = initial._smooth_values(ridge_points)
        # Smoothing rounds corners and contracts loops. Adding the smoothed residual corrects this.
        points += initial._smooth_values(ridge_points - points)
        return initial._replace_points(points)

    def rescale_points(self, shape: Shape2D) -> Curves:
        """Return the curves in the coordinates of an image of `shape`."""
        factors = np.divide(shape, self.shape)
        scaled = replace(self, shape=shape, spacing=self.spacing * float(factors.max()))
        return scaled._replace_points((self.points + 0.5) * factors - 0.5)

    def snap_to_edges(self, pixels: Image, intensity_range: Bounds, min_strength: float) -> Curves:
        """Move the points along their normals onto unambiguous edges of `pixels`.

        `intensity_range` is (black, white). Points weaker than `min_strength` are skipped for
        speed.
        """
        selected_indices = np.flatnonzero(self.strengths >= min_strength)
        snap = partial(
            Curves._snap_points,
            pixels=pixels,
            intensity_range=intensity_range,
            selected_indices=selected_indices,
        )
        radius = SEARCH_RADIUS * max(self.spacing, 1)
        if self.spacing <= 4:
            return snap(self, radius, _SMOOTHING_PASS_COUNT, use_nearest=False)
        # With coarse spacing, a second, narrower search recovers detail that the first one lost.
        coarse = snap(self, radius, _SMOOTHING_PASS_COUNT, use_nearest=True)
        return snap(coarse, self.spacing, 1, use_nearest=False)

    def centre_on_ramps(self, pixels: Image, intensity_range: Bounds) -> Curves:
        """Move the points to the centres of blurred edges, which are too wide for `snap_to_edges`.

        A point stays fixed unless its neighbours lie on a ramp too, and agree on its centre.
        """
        smooth = partial(self._smooth_values, pass_count=_RAMP_PASS_COUNT)
        normals = replace(self, points=smooth(self.points))._compute_normals()
        ramps = curves.locate_ramps(
            pixels, tuple(map(float, intensity_range)), self.points, normals
        )
        is_on_ramp, offsets, blur_variances = ramps.T[..., None]
        centres = self.points + offsets * normals
        # Smoothing moves a curve towards its centre of curvature, in proportion to its variance.
        smoothed = smooth(centres)
        contraction = _project_vectors(smooth(smoothed - centres), normals)
        residuals = _project_vectors(smoothed - centres, normals) - contraction
        ramp_fraction, blur_variance, squared_error = self._average_values(
            np.hstack([is_on_ramp, blur_variances, residuals**2])
        ).T[..., None]
        # The blur has contracted the edge in the same way, so undo both.
        smoothing_variance = _RAMP_PASS_COUNT / 2 * self._compute_squared_spacings()
        blur_contraction = contraction * np.minimum(blur_variance / smoothing_variance, 2)
        shifts = offsets + residuals - blur_contraction
        relative_error = squared_error / (_MAX_RAMP_ERROR**2 * blur_variance + 1e-12)
        uncertainty = self._average_values(
            np.clip(np.maximum(relative_error - 1, 1 - ramp_fraction), 0, 1)
        )
        return self._replace_points(self.points + (1 - uncertainty) ** 8 * shifts * normals)

    def split(self) -> list[FloatArray]:
        """Return one array of points per curve."""
        return [self.points[start:stop] for start, stop in pairwise(self.starts)]

    def draw_edge_map(self, width: float, is_binary: bool, dtype: DTypeLike) -> Array:
        """Draw the curves `width` pixels wide, at their strengths or, if `is_binary`, in white."""
        brightness = np.ones_like(self.strengths) if is_binary else self.strengths
        return drawing.draw_polylines(
            self.shape, dtype, self.points, self.starts, brightness, width, not is_binary
        )

    def _snap_points(
        self,
        radius: float,
        pass_count: int,
        use_nearest: bool,
        pixels: Image,
        intensity_range: Bounds,
        selected_indices: IntArray,
    ) -> Curves:
        """Move the points at `selected_indices` to the colour step within `radius`.

        A point stays fixed if texture or blur makes the step ambiguous, or its neighbours disagree.
        """
        spans, sample_count = radius * self._compute_normals(), int(np.clip(radius, 4, 8))
        moments = np.zeros((len(spans), 3))
        moments[selected_indices] = curves.compute_step_moments(
            pixels,
            intensity_range,
            self.points[selected_indices],
            spans[selected_indices],
            sample_count,
            use_nearest,
        )
        # Compress the weights, so that no point dominates its neighbours.
        moments /= np.sqrt(moments[:, :1]) + 1e-12
        weight_sum, first_moment, second_moment = self._smooth_values(moments, pass_count).T
        mean = first_moment / (weight_sum + 1e-9)
        # Normalised to 1 for a uniform step profile.
        variance = (second_moment / (weight_sum + 1e-9) - mean**2) * 7
        shift = mean * np.clip(1.5 - 2 * variance, 0, 1)
        return self._replace_points(
            self.points + self._smooth_values(shift[:, None] * spans, pass_count)
        )

    def _compute_squared_spacings(self) -> FloatArray:
        differences = self.points[self.next_indices] - self.points[self.previous_indices]
        return (differences**2).sum(axis=1, keepdims=True) / 4 + 1e-12

    def _compute_normals(self) -> FloatArray:
        tangents = compute_tangents(self.points, self.previous_indices, self.next_indices)
        return tangents[:, ::-1] * (1, -1)

    def _smooth_values(
        self, values: FloatArray, pass_count: int = _SMOOTHING_PASS_COUNT
    ) -> FloatArray:
        return curves.smooth_along_curves(
            values, self.previous_indices, self.next_indices, pass_count
        )

    def _average_values(self, values: FloatArray) -> FloatArray:
        """Smooth `values` widely, at the endpoints too, by reflecting each curve there."""
        indices = np.arange(len(values))
        before, after = self.previous_indices, self.next_indices
        reflected = (
            np.where(before == indices, after, before),
            np.where(after == indices, before, after),
        )
        return curves.smooth_along_curves(values, *reflected, _RAMP_PASS_COUNT)

    def _replace_points(self, points: FloatArray) -> Curves:
        """Return the curves at `points`, corrected so that junctions and border contacts remain."""
        max_coordinates = np.subtract(self.shape, 1)
        displacements = np.zeros_like(points)
        displacements[self.endpoints] = points[self.junctions] - points[self.endpoints]
        points = points + self._smooth_values(displacements)
        points[self.endpoints] = np.where(
            self.border_sides, max_coordinates * (self.border_sides > 0), points[self.endpoints]
        )
        points[self.endpoints] = points[self.junctions]
        return replace(self, points=np.clip(points, 0, max_coordinates, out=points))


def _project_vectors(vectors: FloatArray, directions: FloatArray) -> FloatArray:
    """Return the component of each of `vectors` along the unit `directions`, as a column."""
    return vectors[:, :1] * directions[:, :1] + vectors[:, 1:] * directions[:, 1:]


def compute_tangents(
    points: FloatArray, previous_indices: IntArray, next_indices: IntArray
) -> FloatArray:
    """Return the unit tangent at each of `points`, from its neighbours on the curve."""
    differences = points[next_indices] - points[previous_indices]
    return differences / (np.sqrt(differences[:, :1] ** 2 + differences[:, 1:] ** 2) + 1e-12)


def find_neighbours(points: Array, starts: IntArray) -> tuple[IntArray, IntArray, IntArray]:
    """Return the previous and next index of each point, and the endpoints of the open curves."""
    previous_indices, next_indices = np.arange(len(points)) - 1, np.arange(len(points)) + 1
    first_indices, last_indices = starts[:-1], starts[1:] - 1
    is_closed = (points[first_indices] == points[last_indices]).all(axis=1)
    previous_indices[first_indices] = np.where(is_closed, last_indices - 1, first_indices)
    next_indices[last_indices] = np.where(is_closed, first_indices + 1, last_indices)
    endpoints = np.concatenate([first_indices[~is_closed], last_indices[~is_closed]])
    return previous_indices, next_indices, endpoints


def _find_junctions(pixels: IntArray, endpoints: IntArray) -> IntArray:
    """For each of `endpoints`, return a point on the same pixel, preferring an interior point."""
    is_endpoint = np.zeros(len(pixels), bool)
    is_endpoint[endpoints] = True
    order = np.argsort(2 * pixels + is_endpoint, kind="stable")
    return order[np.searchsorted(pixels[order], pixels[endpoints])]
