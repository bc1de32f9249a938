"""Reading and writing Zarr and tiled TIFF as Dask arrays, one block per task on any worker."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import numpy as np

from cenn.errors import CennError
from cenn.images.formats.page import MAX_PIXELS, TILE_SIZE, ChunkedPage, Page
from cenn.images.metadata import ZARR_RESOLUTION_KEY, Metadata
from cenn.images.pixels import Pixels, is_dask_array
from cenn.kernels.runtime.buffers import round_up
from cenn.kernels.runtime.threads import get_worker_count
from cenn.typing import Image

MAX_CHUNKED_PIXELS = 200_000_000_000
BLOCK_SIZE = 2048
ZARR_CHUNK_SIZE = 1024


def open_page(source: ChunkedPage) -> Page[da.Array]:
    """Return `source` as a page of a Dask array, which reads no pixels until it is computed."""
    if source.shape[0] * source.shape[1] > MAX_CHUNKED_PIXELS:
        raise CennError(
            f"The image must have at most {MAX_CHUNKED_PIXELS // 10**9} gigapixels, "
            f"but has shape {source.shape}."
        )
    if source.chunk_shape[0] * source.chunk_shape[1] > MAX_PIXELS:
        raise CennError(
            f"The stored chunks must have at most {MAX_PIXELS // 10**6} megapixels each, "
            f"but have shape {source.chunk_shape}."
        )
    chunks = (*_compute_block_shape(*source.chunk_shape), *source.shape[2:])
    meta = np.empty((0,) * source.ndim, source.dtype)
    return source.make_page(
        da.from_array(source, chunks, name=False, meta=meta, fancy=False, inline_array=True)
    )


def _compute_block_shape(chunk_height: int, chunk_width: int) -> tuple[int, int]:
    """Return a block shape of at least one chunk, since a block decodes each chunk it overlaps."""

    def compute_length(length: int, other_length: int) -> int:
        min_length = max(length, BLOCK_SIZE**2 // max(other_length, BLOCK_SIZE))
        return round_up(min_length, TILE_SIZE)

    return compute_length(chunk_height, chunk_width), compute_length(chunk_width, chunk_height)


def write_zarr(path: Path, image: Pixels, metadata: Metadata) -> None:
    """Write the NumPy or Dask `image` to `path` as a Zarr array."""
    import zarr

    scheduler = None
    if is_dask_array(image):
        array = image
    else:  # The caller may be a task on a cluster, and the array must stay on that worker.
        array, scheduler = da.from_array(image, name=False), "threads"
    store = zarr.create_array(
        path,
        shape=image.shape,
        dtype=image.dtype,
        chunks=tuple(min(ZARR_CHUNK_SIZE, length) for length in image.shape),
        attributes={ZARR_RESOLUTION_KEY: metadata.resolution} if metadata.resolution else None,
        config={"write_empty_chunks": True},  # Testing for empty chunks is slower than compressing.
    )
    with _make_pool() as pool:
        blocks = array.rechunk(BLOCK_SIZE)
        da.store(blocks, store, lock=False, scheduler=scheduler, pool=pool)  # type: ignore[arg-type]


def compress_blocks[Result](
    compress: Callable[[Image, Path], Result], image: da.Array, path: Path
) -> list[list[Result]]:
    """Call `compress` on each block of `image`, with a distinct path that starts with `path`."""
    blocks = image.rechunk(BLOCK_SIZE).to_delayed()
    tasks = [
        [
            dask.delayed(compress)(block, Path(f"{path}-{row}-{column}"))
            for column, block in enumerate(blocks[row].flat)
        ]
        for row in range(len(blocks))
    ]
    with _make_pool() as pool:
        return list(dask.compute(*tasks, pool=pool))


def _make_pool() -> ThreadPoolExecutor:
    """Return a private pool. Closing it joins all tasks, so none writes during error cleanup."""
    return ThreadPoolExecutor(get_worker_count())
