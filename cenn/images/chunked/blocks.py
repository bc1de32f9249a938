"""Applying image functions to the blocks of a Dask array."""

from collections.abc import Callable
from functools import partial

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from numpy.typing import DTypeLike, NDArray

from cenn.errors import CennError
from cenn.images.chunked.layout import BlockIndex, Layout
from cenn.kernels.runtime.threads import use_workers
from cenn.typing import Array, Image, Window

_CELLS_KEY_PREFIX = "cenn_cells"


def map_channels(function: Callable[[Image], Image], image: da.Array) -> da.Array:
    """Apply the pointwise `function`, which takes and returns (H, W) or (H, W, C), to `image`."""
    output_pixel = function(np.zeros((1, 1, *image.shape[2:]), image.dtype))
    return da.map_blocks(
        partial(call_serially, function),
        image.rechunk({2: -1}) if image.ndim == 3 else image,
        chunks=(*image.chunks[:2], *output_pixel.shape[2:]),
        drop_axis=list(range(output_pixel.ndim, image.ndim)),
        meta=np.empty((0,) * output_pixel.ndim, output_pixel.dtype),
    )


def measure_blocks[Result](
    measure: Callable[[Image], Result], image: da.Array, layout: Layout
) -> list[Result]:
    """Compute `measure` for each padded (H, W, C) block of `image`, in row-major order."""

    def measure_block(block: Image) -> NDArray[np.object_]:
        result = np.empty((1, 1, 1), object)
        result[0, 0, 0] = measure(block)
        return result

    meta = np.empty((0, 0, 0), object)
    results = da.map_blocks(measure_block, add_halos(image, layout), chunks=(1, 1, 1), meta=meta)
    return list(results.compute().flat)


def map_with_halo(
    function: Callable[[Image, Window], Array],
    image: da.Array,
    chunks: tuple[tuple[int, ...], ...],
    halo: int,
    pixel_dtype: DTypeLike,
) -> da.Array:
    """Map `function(padded_block, core_window)` over `image`, partitioned into `chunks`.

    `function` returns the core's pixels, of `pixel_dtype`. Blocks have no halo at the image border,
    where `function` applies its own boundary condition.
    """
    layout = Layout(chunks, halo, periodic=False)
    output_pixel = np.empty((1, 1), pixel_dtype)

    def process_block(block: Image, block_id: BlockIndex) -> Array:
        return call_serially(function, block, layout.get_core_window(block_id[:2]))

    return da.map_blocks(
        process_block,
        add_halos(image, layout),
        chunks=(*chunks, *output_pixel.shape[2:]),
        drop_axis=list(range(output_pixel.ndim, image.ndim)),
        new_axis=list(range(image.ndim, output_pixel.ndim)),
        meta=meta_from_array(output_pixel),
    )


def add_halos(array: da.Array, layout: Layout) -> da.Array:
    """Rechunk `array` into the padded blocks of `layout`. Trailing axes become single chunks."""
    depth = {axis: layout.halo * (count > 1) for axis, count in enumerate(layout.block_counts)}
    blocks = array.rechunk((*layout.chunks, *array.shape[len(depth) :]))
    return da.overlap.overlap(blocks, depth, "periodic" if layout.periodic else "none")


def call_serially[Result](function: Callable[..., Result], *arguments: object) -> Result:  # type: ignore[explicit-any]
    """Call `function` with single-threaded kernels, since Dask already runs one task per core."""
    with use_workers(1):
        return function(*arguments)


def mark_as_cells(array: da.Array) -> da.Array:
    """Return `array` under a graph key that declares it within -1..1, to skip its validation."""
    return array.map_blocks(np.asarray, token=_CELLS_KEY_PREFIX, meta=meta_from_array(array))


def is_marked_as_cells(array: da.Array) -> bool:
    """Return whether `mark_as_cells` returned `array`. Any assignment gives it another key."""
    return array.name.startswith(_CELLS_KEY_PREFIX)


def validate_dask_array(array: da.Array) -> None:
    """Raise `CennError` if Dask has not computed the shape of `array`, or plans its queries."""
    if da.array_expr_enabled():  # Its arrays cannot be built from a graph of tasks.
        raise CennError(
            "Dask's array.query-planning setting must be False, but got True. "
            "Change it before dask.array is imported."
        )
    if np.isnan(array.shape).any():
        raise CennError(
            f"The Dask array must have a known shape, but got {array.shape}. "
            "Call its compute_chunk_sizes() first."
        )
