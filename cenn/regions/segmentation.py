"""The public entry points `segment_image` and `build_hierarchy`."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cenn.edges import EdgeModel, detect_edges, load_model
from cenn.edges.missing_data import validate_missing
from cenn.edges.model import is_mask_model
from cenn.edges.registry import DEFAULT_MODEL, ModelLike
from cenn.edges.working_size import WorkingSize, compute_working_shape
from cenn.errors import CennError
from cenn.images import MAX_PIXELS, IntensityScale, find_levels
from cenn.images.pixels import (
    Pixels,
    Range,
    convert_depth,
    map_row_bands,
    validate_image,
)
from cenn.kernels.regions import merging, watershed
from cenn.kernels.runtime.threads import use_workers
from cenn.regions.hierarchy import Hierarchy, LabelImage, validate_cut
from cenn.regions.levels import compute_levels, measure_wall_heights, weigh_colour_contrasts
from cenn.typing import EdgeMap, Image

_WALL_BLUR_SIGMA = 1  # In working pixels. It turns the flat top of a wide wall into a ridge.
_MIN_SNAPPED_STRENGTH = 0.1


def segment_image(
    image: ArrayLike,
    model: ModelLike = DEFAULT_MODEL,
    *,
    threshold: float | None = None,
    region_count: int | None = None,
    min_area: int = 1,
    size: WorkingSize = None,
    range: Range | IntensityScale | None = None,
    missing: ArrayLike | None = None,
    workers: int | None = None,
) -> LabelImage:
    """Divide `image` into connected regions, along the edges that `model` detects.

    To try several cuts of one image, use `cenn.regions.build_hierarchy`.

    Args:
        image: Grey or RGB, with or without alpha.
        model, size, range, workers: As for `detect_edges`.
        threshold: From 0 to 1. A higher value only merges the regions of a lower one. The default
            depends on the model, and `cenn train` stores it in the file.
        region_count: The number of regions, instead of `threshold`. There are fewer if the finest
            cut has fewer, and more if missing pixels divide the image into more parts.
        min_area: A region with fewer pixels is merged into a neighbour.
        missing: A Boolean (H, W) mask of the pixels that have no data, which get the label 0.

    Returns:
        int32 labels of shape (H, W), numbered consecutively from 1.

    Raises:
        CennError: If `image` is not a single finite image that fits in memory, or an option is
            invalid.
    """
    validate_cut(threshold, region_count, min_area)
    with use_workers(workers):
        hierarchy = build_hierarchy(image, model, size=size, range=range, missing=missing)
        return hierarchy.cut_regions(
            threshold=threshold, region_count=region_count, min_area=min_area
        )


def build_hierarchy(
    image: ArrayLike,
    model: ModelLike = DEFAULT_MODEL,
    *,
    size: WorkingSize = None,
    range: Range | IntensityScale | None = None,
    missing: ArrayLike | None = None,
    workers: int | None = None,
) -> Hierarchy:
    """Compute every segmentation of `image` that `segment_image` can return.

    Args:
        image, model, size, range, missing, workers: As for `segment_image`.

    Returns:
        The hierarchy, whose `cut_regions` is much faster than this function.

    Raises:
        CennError: As for `segment_image`.
    """
    model, pixels = load_model(model), load_pixels(validate_image(image))
    missing_mask = validate_missing(missing, pixels)
    has_walls = is_mask_model(model)
    with use_workers(workers):
        intensity_scale = find_levels(pixels, range)
        strength = detect_edges(
            pixels, model, thin=False, size=size, range=intensity_scale, missing=missing
        )
        working_pixels = getattr(model, "working_pixels", None)
        working_shape = compute_working_shape(strength.shape, size, working_pixels)
        spacing = math.sqrt(strength.size / math.prod(working_shape))
        if has_walls:
            from scipy.ndimage import gaussian_filter

            strength = gaussian_filter(strength, _WALL_BLUR_SIGMA * spacing)
        # The kernels require a contiguous map in 0..1, whatever a user's model returns.
        strength = np.clip(strength, 0, 1, order="C")
        byte_pixels = convert_to_bytes(pixels, intensity_scale)
        basins, minima = watershed.label_basins(strength)
        # Do not snap centre lines: the image edges are the outline of the wall.
        if spacing > 1 and not has_walls:
            _snap_basins(basins, minima, strength, byte_pixels, spacing)
    if missing_mask is not None:
        from skimage.measure import label

        basins = label(basins * ~missing_mask, connectivity=1).astype(np.int32)

    label_count = int(basins.max()) + 1
    pairs, sums, lengths = merging.measure_boundaries(basins, strength)
    merge_indices, mean_strengths = merging.merge_regions(pairs, sums, lengths, label_count)
    merges, basin_sums = pairs[merge_indices], merging.sum_basins(basins, byte_pixels, label_count)
    region_sums = merging.sum_merged_regions(merges, basin_sums)
    if has_walls:
        evidence = measure_wall_heights(mean_strengths, merges, basins, strength)
    else:
        evidence = mean_strengths * weigh_colour_contrasts(region_sums)
    levels = compute_levels(evidence, mean_strengths, region_sums[..., 0] / spacing**2)
    order = np.argsort(levels, kind="stable")
    return Hierarchy(
        basins, basin_sums[:, 0].copy(), merges[order], levels[order], _get_default_threshold(model)
    )


def load_pixels(image: Pixels) -> Image:
    """Return `image` as a NumPy array, or raise `CennError` if it is too large to segment."""
    rows, columns = image.shape[:2]
    if rows * columns > MAX_PIXELS:
        raise CennError(
            f"Segmentation holds the full image in memory, so image must have at most "
            f"{MAX_PIXELS // 10**6} megapixels, but got {columns}×{rows}. Segment crops of it."
        )
    return np.asarray(image)


def convert_to_bytes(image: Image, intensity_scale: IntensityScale) -> NDArray[np.uint8]:
    """Return `image` after `intensity_scale`, as contiguous read-only (H, W, 1 or 3) bytes."""

    def convert_band(band: Image) -> Image:
        return convert_depth(intensity_scale.apply(band), np.uint8)

    pixels = np.ascontiguousarray(np.atleast_3d(map_row_bands(convert_band, image))).view()
    # Numba would otherwise compile separate versions for writeable and read-only arrays.
    pixels.flags.writeable = False
    return pixels


def _get_default_threshold(model: EdgeModel) -> float:
    if (stored := getattr(model, "region_threshold", None)) is not None:
        return stored
    if is_mask_model(model):
        return 0.5
    # The ratios are the best on BSDS500 val. A one-pixel line lies on only one side of a boundary.
    ratio = 1 if getattr(model, "sharp", False) else 4 / 3
    return min(ratio * model.threshold, 0.5)


def _snap_basins(
    basins: LabelImage,
    minima: NDArray[np.int32],
    strength: EdgeMap,
    pixels: NDArray[np.uint8],
    spacing: float,
) -> None:
    """Move the boundaries of `basins` in place from the ridges of `strength` to edges of `pixels`.

    An upsampled ridge is only accurate to about `spacing` pixels. Each basin shrinks to its minimum
    and its weak pixels, which are connected by their paths of descent, and then grows again.
    """
    basins *= strength < _MIN_SNAPPED_STRENGTH
    basins.flat[minima] = np.arange(1, minima.size + 1)
    radii = 2 ** np.arange(max(int(math.log2(spacing)), 1))
    relief = np.zeros(strength.shape, np.uint16)
    watershed.compute_relief_row(len(relief), pixels, strength, basins, radii, relief)
    watershed.flood_unlabelled(relief, basins)
