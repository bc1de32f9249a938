"""The edge-detection pipeline: from an image to strengths, and then to a map or to curves."""

import math
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from cenn.edges import lines
from cenn.edges.curves import Curves
from cenn.edges.missing_data import fill_missing, resize_mask
from cenn.edges.model import EdgeModel, is_mask_model
from cenn.edges.registry import DEFAULT_MODEL, ModelLike, load_model
from cenn.edges.working_size import (
    Shape2D,
    WorkingSize,
    compute_working_shape,
    validate_working_size,
)
from cenn.errors import CennError, UsageError, validate_number
from cenn.images import AS_IS, MAX_PIXELS, IntensityScale, to_rgb_image
from cenn.images.pixels import (
    Bounds,
    Pixels,
    from_unit_range,
    get_white_value,
    is_dask_array,
    map_pixels,
    map_row_bands,
)
from cenn.images.tiles import MapFunction, map_full_image, map_tiles
from cenn.kernels.edges import suppression
from cenn.kernels.edges.downsampling import downsample_image
from cenn.typing import Array, EdgeMap, Image

MAX_WIDTH = 200
# Relative to the model's threshold. Weaker lines would be barely visible, and are not drawn.
MIN_DRAWN_RATIO = 1 / 6

_KERNEL_DTYPES = (np.uint8, np.uint16, np.float32, np.float64)
# The dependency radius of junction resolution and curve smoothing.
_CURVE_READ_RADIUS = 16
_LINE_TILE_SIZE = 1024


@dataclass(frozen=True)
class Detector:
    """A model with the options of `detect_edges`. If `threshold` is set, maps are binary."""

    model: EdgeModel
    thin: bool = True
    threshold: float | None = None
    size: WorkingSize = None
    width: float | None = None

    @classmethod
    def from_options(
        cls,
        model: ModelLike,
        thin: bool,
        binary: bool,
        threshold: float | None,
        mask: bool,
        size: WorkingSize,
        width: float | None,
        detail: float | None = None,
    ) -> Detector:
        """Validate the options of `detect_edges`, and load `model`."""
        size, threshold = validate_working_size(size), validate_threshold(threshold)
        default_detector = cls(_select_model(model, size, detail))
        if width is not None and (mask or not thin):
            raise UsageError(
                f"width={width} requires mask=False and thin=True, but got mask={mask} and "
                f"thin={thin}. Omit width for a mask or a soft map."
            )
        if width is not None:
            width = validate_number("width", width, at_least=1, at_most=MAX_WIDTH)
        if mask and threshold is None and not is_mask_model(default_detector.model):
            raise UsageError(
                "mask=True requires a model trained on masks or a threshold, but got an edge model "
                "and threshold=None. Train on your masks with `cenn train`, or pass a threshold "
                "to select every pixel that reaches it."
            )
        if threshold is None and (binary or mask):
            threshold = default_detector._line_threshold
        return cls(default_detector.model, thin and not mask, threshold, size, width)

    def get_working_shape(self, image: Pixels) -> Shape2D:
        rows, columns = image.shape[:2]
        working_pixels = getattr(self.model, "working_pixels", None)
        return compute_working_shape((rows, columns), self.size, working_pixels)

    def get_line_width(self, image: Pixels) -> float:
        """Return `width`, or by default the size of a working pixel in pixels of `image`."""
        scale_factor = max(image.shape[:2]) / max(self.get_working_shape(image))
        return self.width or max(round(scale_factor), 1)

    def compute_edge_map(
        self,
        image: Pixels,
        intensity_scale: IntensityScale,
        dtype: DTypeLike = np.float32,
        missing: Pixels | None = None,
    ) -> Pixels:
        """Compute the edge map of `image` in `dtype`, float32 or uint8. Dask input stays lazy.

        The map is 0 where the (H, W) mask `missing` is True, and ignores the boundary of that mask.
        """
        if missing is not None:
            filled = fill_missing(image, missing, self.get_working_shape(image))
            return self.compute_edge_map(filled, intensity_scale, dtype) * ~missing
        if self.get_working_shape(image) == image.shape[:2]:
            return _convert_dtype(self._compute_full_size_map(image, intensity_scale), dtype)
        compute_map = partial(
            self._compute_resampled_map, intensity_scale=intensity_scale, dtype=dtype
        )
        if is_dask_array(image):
            _validate_in_memory_size(image, "Downsampling", "Omit size")
            return map_full_image(compute_map, image, dtype)
        return compute_map(np.asarray(image))

    def trace_curves(
        self,
        image: Pixels,
        intensity_scale: IntensityScale,
        missing: Pixels | None = None,
        refine: bool = False,
    ) -> Curves:
        """Trace the lines of the binary map of `image`, and weaker ones if `threshold` is None.

        Curves end at the boundary of the (H, W) mask `missing`, and do not follow it. `refine` also
        centres them on blurred edges, a precision that a raster map does not need.
        """
        image, shape = load_into_memory(image), self.get_working_shape(image)
        if missing is not None:
            image = np.asarray(fill_missing(image, missing, shape))
        pixels, intensity_range = _prepare_pixels(image, intensity_scale)
        if shape == image.shape[:2]:
            strength = self._compute_strength(image, intensity_scale)
        else:
            strength = self._compute_strength(
                downsample_image(pixels, intensity_range, shape), AS_IS
            )
        line_map = map_tiles(
            self._extract_lines, strength, lines.READ_RADIUS, tile_size=_LINE_TILE_SIZE
        )
        if missing is not None:
            line_map *= ~resize_mask(np.asarray(missing), shape)
        curves = Curves.from_lines(line_map, strength).rescale_points(pixels.shape[:2])
        # Do not snap centre lines: the image edges are the outline of the structure.
        if is_mask_model(self.model):
            return curves
        curves = curves.snap_to_edges(
            pixels, intensity_range, (self.threshold or self.model.threshold) / 2
        )
        return curves.centre_on_ramps(pixels, intensity_range) if refine else curves

    @property
    def _is_sharp(self) -> bool:
        return getattr(self.model, "sharp", False)

    @property
    def _line_threshold(self) -> float:
        return getattr(self.model, "mask_threshold", None) or self.model.threshold

    def _compute_full_size_map(self, image: Pixels, intensity_scale: IntensityScale) -> Pixels:
        if not self.thin:
            return self._compute_strength(image, intensity_scale, self._apply_threshold)
        is_wide = self.get_line_width(image) > 1
        if self.threshold is None and not is_wide and not is_mask_model(self.model):
            return self._compute_strength(
                image, intensity_scale, self._extract_ridges, suppression.READ_RADIUS
            )
        # Line extraction has a large radius. Tiling it separately keeps the model's halo small.
        read_radius = lines.READ_RADIUS + is_wide * (
            _CURVE_READ_RADIUS + math.ceil(self.get_line_width(image) / 2)
        )
        postprocess = self._draw_wide_lines if is_wide else self._draw_narrow_lines
        return map_tiles(
            postprocess,
            self._compute_strength(image, intensity_scale),
            read_radius,
            tile_size=_LINE_TILE_SIZE,
        )

    def _compute_resampled_map(
        self, image: Image, intensity_scale: IntensityScale, dtype: DTypeLike
    ) -> Array:
        if self.thin:
            curves = self.trace_curves(image, intensity_scale)
            return curves.draw_edge_map(
                self.get_line_width(image), self.threshold is not None, dtype
            )
        pixels, intensity_range = _prepare_pixels(image, intensity_scale)
        rgb_image = downsample_image(pixels, intensity_range, self.get_working_shape(image))
        strength = _resize_map(self._compute_strength(rgb_image, AS_IS), pixels.shape[:2])
        return _convert_dtype(self._apply_threshold(strength), dtype)

    def _compute_strength[T: Pixels](
        self,
        image: T,
        intensity_scale: IntensityScale,
        postprocess: MapFunction | None = None,
        read_radius: int = 0,
    ) -> T:
        """Run the model on `image`, then `postprocess`, which reads up to `read_radius` away."""
        model, postprocess = self.model, postprocess or np.asarray
        if model.reach is None:
            scaled = intensity_scale.apply(image)
            strength = _run_model(model, scaled if is_dask_array(scaled) else to_rgb_image(scaled))
            return cast("T", map_tiles(postprocess, strength, read_radius))
        detect_in_tile = partial(
            _detect_in_tile, model=model, intensity_scale=intensity_scale, postprocess=postprocess
        )
        tile_size = getattr(model, "tile_size", None)
        return map_tiles(
            detect_in_tile, image, model.reach + read_radius, model.alignment, tile_size
        )

    def _apply_threshold(self, strength: EdgeMap) -> EdgeMap:
        if self.threshold is None:
            return strength
        return (strength >= self.threshold).astype(np.float32)

    def _extract_ridges(self, strength: EdgeMap) -> EdgeMap:
        if is_mask_model(self.model):
            return lines.thin_mask_map(strength, self._line_threshold)
        if self._is_sharp:
            return lines.thin_sharp_map(strength)
        return getattr(self.model, "thin", suppression.suppress_non_maxima)(strength)

    def _extract_lines(self, strength: EdgeMap) -> EdgeMap:
        if is_mask_model(self.model) and self.threshold:
            return lines.extract_mask_lines(strength, self.threshold)
        threshold = self.threshold or MIN_DRAWN_RATIO * self._line_threshold
        line_map = lines.extract_ridge_lines(strength, self._extract_ridges(strength), threshold)
        if self._is_sharp:
            return lines.add_small_components(line_map, strength, threshold)
        return line_map

    def _draw_narrow_lines(self, strength: EdgeMap) -> EdgeMap:
        if self.threshold is None:
            return self._extract_ridges(strength)
        return (self._extract_lines(strength) > 0).astype(np.float32)

    def _draw_wide_lines(self, strength: EdgeMap) -> EdgeMap:
        curves = Curves.from_lines(self._extract_lines(strength), strength)
        return curves.draw_edge_map(self.width or 1, self.threshold is not None, np.float32)


def validate_threshold(threshold: object) -> float | None:
    if threshold is None:
        return None
    return validate_number("threshold", threshold, above=0, at_most=1)


def load_into_memory(image: Pixels) -> Image:
    """Return `image` as a NumPy array for tracing, or raise `CennError` if it is too large."""
    if is_dask_array(image):
        _validate_in_memory_size(image, "Tracing", "Trace one crop at a time")
    return np.asarray(image)


def _select_model(model: ModelLike, size: WorkingSize, detail: float | None) -> EdgeModel:
    # The imports are on demand, since importing kernels dominates the start-up time.
    if detail is not None:
        if model != DEFAULT_MODEL:
            raise UsageError(
                f"detail={detail!r} blends the models multilayer and fine, but got "
                f"model={model!r:.80}. Omit one of the two."
            )
        from cenn.edges.detail import DetailModel

        return DetailModel(validate_number("detail", detail, at_least=0, at_most=1))
    if model == "fine" and size is None:
        from cenn.edges.scales import ScaleSelectingModel, load_bundled_network

        return ScaleSelectingModel(load_bundled_network("fine"))
    return load_model(model)


def _detect_in_tile(
    image: Image, model: EdgeModel, intensity_scale: IntensityScale, postprocess: MapFunction
) -> EdgeMap:
    return postprocess(_run_model(model, to_rgb_image(intensity_scale.apply(image))))


def _run_model[T: Pixels](model: EdgeModel, rgb_image: T) -> T:
    # A model with reach=None also accepts a Dask array, and then returns one.
    strength = model.strength(cast("Image", rgb_image))
    if (shape := getattr(strength, "shape", None)) != rgb_image.shape[:2]:
        raise UsageError(
            f"model.strength must return an array of shape {rgb_image.shape[:2]}, "
            f"but got shape {shape}."
        )
    return cast("T", strength.astype(np.float32, copy=False))


def _prepare_pixels(image: Image, intensity_scale: IntensityScale) -> tuple[Array, Bounds]:
    """Return `image` as opaque (H, W, 1, 3 or 4) pixels, and its (black, white) range.

    Most images need no copy.
    """
    is_opaque = image.ndim == 2 or image.shape[2] in (1, 3)
    # Screenshots are usually saved as opaque RGBA.
    if image.shape[2:] == (4,) and intensity_scale.range is None:
        is_opaque = image[..., 3].min() == get_white_value(image.dtype)
    if not (is_opaque and intensity_scale.nodata is None and image.dtype in _KERNEL_DTYPES):
        image, intensity_scale = map_row_bands(intensity_scale.apply, image), AS_IS
        if image.dtype not in _KERNEL_DTYPES:
            image = map_row_bands(to_rgb_image, image)
    pixels = np.atleast_3d(image).view()
    # Numba would otherwise compile separate versions for writeable and read-only arrays.
    pixels.flags.writeable = False
    return pixels, intensity_scale.range or (0, get_white_value(pixels.dtype))


def _resize_map(strength: EdgeMap, shape: Shape2D) -> EdgeMap:
    """Resize `strength` to `shape`, one axis at a time.

    The other axis serves as the channel axis, along which the kernel is vectorised.
    """
    from cenn.kernels.layers.resizing import resize

    for size in shape[::-1]:
        strength = resize(np.ascontiguousarray(strength.T)[None, :, None], (size, 1))[0, :, 0]
    return np.minimum(strength, 1, out=strength)


def _convert_dtype[T: Pixels](edges: T, dtype: DTypeLike) -> T:
    if dtype == np.float32:
        return edges
    convert = partial(from_unit_range, dtype=dtype)
    if is_dask_array(edges):
        return cast("T", map_pixels(convert, edges))
    return cast("T", map_row_bands(convert, edges))


def _validate_in_memory_size(image: Pixels, operation: str, remedy: str) -> None:
    if math.prod(image.shape[:2]) > MAX_PIXELS:
        raise CennError(
            f"{operation} loads the full image into memory, so image must have at most "
            f"{MAX_PIXELS // 10**6} megapixels, but got shape {image.shape}. {remedy}."
        )
