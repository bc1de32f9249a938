"""The public entry points `detect_edges` and `trace_edges`."""

from typing import cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cenn.edges.detector import Detector
from cenn.edges.missing_data import validate_missing
from cenn.edges.registry import DEFAULT_MODEL, ModelLike
from cenn.edges.tracer import Tracer
from cenn.edges.working_size import WorkingSize
from cenn.images import IntensityScale, find_levels
from cenn.images.pixels import Range, validate_image
from cenn.kernels.runtime.threads import use_workers


def detect_edges(
    image: ArrayLike,
    model: ModelLike = DEFAULT_MODEL,
    *,
    detail: float | None = None,
    thin: bool = True,
    binary: bool = False,
    threshold: float | None = None,
    mask: bool = False,
    size: WorkingSize = None,
    width: float | None = None,
    range: Range | IntensityScale | None = None,
    missing: ArrayLike | None = None,
    workers: int | None = None,
) -> NDArray[np.float32]:
    """Return the edge strengths of `image`: float32 of shape (H, W), from 0 (none) to 1 (certain).

    Args:
        image: Grey or RGB, with or without alpha. A Dask array gives a Dask array.
        model: A name from `cenn.edges.model_names()`, a .json or .safetensors file, a `Template`, a
            `Chain` or an `EdgeModel`.
        detail: From 0, the outlines of objects, to 1, every visible edge. It blends `multilayer`
            and `fine`, so it excludes another `model`. The default threshold falls as it rises.
        thin: Keep only the ridge of each edge, by non-maximum suppression.
        binary: Return connected lines of 1 on 0, at the threshold stored with the model.
        threshold: Like `binary`, at this threshold. With `thin=False`, every pixel whose strength
            reaches it is 1.
        mask: Return the structure at its full width. Requires a network trained on masks, or
            `threshold`.
        size: The longer dimension of the working size in pixels, or "full". By default `multilayer`
            downsamples a large image, and `fine` its blurred regions. The result always has the
            size of `image`.
        width: The line width in pixels of `image`; by default one pixel at the working size.
        range: The values of black and white, or "auto" to stretch the values of `image`. By default
            they are found as by `cenn.images.find_levels`.
        missing: A Boolean (H, W) mask of the pixels that have no data. They have no edges, and
            their boundary is not one.
        workers: The number of threads; by default one per core.

    Returns:
        The edge map, bright on black.

    Raises:
        CennError: If `image` is not a single finite image, or an option is invalid.

    Examples:
        >>> image = np.zeros((32, 32), np.uint8)
        >>> image[:, 16:] = 255
        >>> edges = cenn.detect_edges(image, "classic")
        >>> edges.shape, int(edges[16].argmax()) in (15, 16)
        ((32, 32), True)
    """
    detector = Detector.from_options(model, thin, binary, threshold, mask, size, width, detail)
    pixels = validate_image(image)
    with use_workers(workers):
        missing_mask = validate_missing(missing, pixels)
        edges = detector.compute_edge_map(pixels, find_levels(pixels, range), missing=missing_mask)
    return cast("NDArray[np.float32]", edges)


def trace_edges(
    image: ArrayLike,
    model: ModelLike = DEFAULT_MODEL,
    *,
    detail: float | None = None,
    centre_line: bool = False,
    threshold: float | None = None,
    min_length: float = 0,
    size: WorkingSize = None,
    range: Range | IntensityScale | None = None,
    missing: ArrayLike | None = None,
    workers: int | None = None,
) -> list[NDArray[np.float64]]:
    """Return the lines of `detect_edges(image, binary=True)` as smooth curves.

    Args:
        image: Grey or RGB, with or without alpha.
        model: As for `detect_edges`.
        detail: From 0, the outlines of objects, to 1, every visible edge.
        centre_line: Trace each stroke of a drawing once, along its centre, instead of its two
            edges. It excludes `model`, `detail` and `size`.
        threshold: The strength from which an edge is a line; by default the model's own. With
            `centre_line`, the minimum contrast of a stroke, by default 0.15.
        min_length: Omit the curves that are shorter than this, in pixels of `image`.
        size: The longer dimension of the working size in pixels, or "full".
        range: The values of black and white, or "auto" to stretch the values of `image`.
        missing: A Boolean (H, W) mask of the pixels that have no data. Curves end at its boundary.
        workers: The number of threads; by default one per core.

    Returns:
        (N, 2) arrays of (row, column), with pixel centres at integer coordinates, ordered and
        oriented so that a plotter's pen travels little between them. A closed curve repeats its
        first point. At a junction the straightest curve continues, and the others end on it.

    Raises:
        CennError: If `image` is not a single finite image, or an option is invalid.
    """
    tracer = Tracer.from_options(
        model,
        threshold=threshold,
        size=size,
        detail=detail,
        centre_line=centre_line,
        min_length=min_length,
    )
    pixels = validate_image(image)
    with use_workers(workers):
        missing_mask = validate_missing(missing, pixels)
        curves = tracer.trace_curves(pixels, find_levels(pixels, range), missing_mask)
    return cast("list[NDArray[np.float64]]", curves)
