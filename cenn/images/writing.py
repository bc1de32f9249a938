"""Atomic writing of image files."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cenn.errors import require_extra, validate_choice
from cenn.files.atomic import atomic_path, validate_writable
from cenn.images.formats.encoders import write_npy, write_png
from cenn.images.formats.page import Page
from cenn.images.metadata import NO_METADATA, Metadata
from cenn.images.pixels import Pixels, as_pixels, is_dask_array, validate_image
from cenn.typing import StrPath

TIFF_SUFFIXES = (".tif", ".tiff")


def write_image(path: StrPath, image: ArrayLike, metadata: Metadata | None = None) -> None:
    """Write `image` atomically, in the format of the suffix of `path`.

    Args:
        path: A path that ends in .png, .tif, .tiff, .npy or .zarr.
        image: Grey (H, W) or colour (H, W, C) pixels. PNG holds uint8 and uint16, and the other
            formats hold any numeric dtype. TIFF and Zarr also accept a Dask array.
        metadata: TIFF keeps all of it, PNG and Zarr keep the resolution, and .npy keeps none.

    Raises:
        CennError: If the suffix is unknown, or the format cannot hold `image`.
    """
    path, metadata = Path(path), metadata or NO_METADATA
    pixels = image if is_dask_array(image) else as_pixels(image)
    suffix = path.suffix.lower()
    suffixes = (*TIFF_SUFFIXES, ".zarr", *(() if is_dask_array(pixels) else (".png", ".npy")))
    validate_choice(f"Cannot write {path}: the suffix", suffix, suffixes)
    if is_dask_array(pixels) and suffix in TIFF_SUFFIXES:
        write_stack(path, [Page(pixels, metadata=metadata)])
        return
    # Waiting for the disk after each image would slow a batch, whose journal detects lost data.
    with atomic_path(path.absolute() if suffix == ".zarr" else path, flush=False) as temporary_path:
        if suffix == ".png":
            write_png(temporary_path, np.asarray(pixels), metadata)
        elif suffix == ".npy":
            write_npy(temporary_path, np.asarray(pixels))
        elif suffix == ".zarr":
            require_extra("dask", "Zarr")
            from cenn.images.stores import write_zarr

            write_zarr(temporary_path, validate_image(pixels), metadata)
        else:
            from cenn.images.tiff_writer import write_tiff

            write_tiff(temporary_path, np.asarray(pixels), metadata)


def write_stack(path: StrPath, pages: Iterable[Page[Pixels]]) -> None:
    """Write `pages` atomically as one multi-page TIFF, holding one page in memory at a time.

    Args:
        path: A path that ends in .tif or .tiff.
        pages: Pages with NumPy or Dask `pixels`. Each keeps its own shape, dtype and `metadata`.

    Raises:
        CennError: If the suffix is not that of a TIFF, or `pages` is empty.
    """
    from cenn.images.tiff_writer import write_tiff_pages

    path = Path(path)
    validate_choice(f"Cannot write {path}: the suffix", path.suffix.lower(), TIFF_SUFFIXES)
    validate_writable(path)  # On Windows, `TemporaryDirectory` would retry indefinitely.
    with atomic_path(path.absolute()) as temporary_path:
        write_tiff_pages(temporary_path, pages)


def write_animation(
    path: StrPath, frames: Iterable[NDArray[np.uint8]], frames_per_second: float = 12
) -> None:
    """Write a looping GIF.

    Args:
        path: The file to write.
        frames: 8-bit grey or RGB images of one shape.
        frames_per_second: The frame rate.
    """
    import imageio.v3 as imageio

    data = imageio.imwrite(
        "<bytes>",
        list(frames),
        plugin="pillow",
        extension=".gif",
        duration=1000 / frames_per_second,
        loop=0,
    )
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(data)
