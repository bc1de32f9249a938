"""Writing tiled TIFF files, from NumPy or Dask arrays."""

from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import imagecodecs
import imageio.v3 as imageio
import numpy as np

from cenn.errors import CennError
from cenn.images.formats.page import TILE_SIZE, Page
from cenn.images.metadata import Metadata
from cenn.images.pixels import PixelDType, Pixels, is_dask_array, validate_image
from cenn.typing import Image, IntArray, Shape

COMPRESSION_LEVEL = 1
MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**25  # The range of 32-bit offsets, minus a reserve for the tags.
MAX_RATIONAL = 2**32 - 1


class CompressedBlock(NamedTuple):
    """A temporary file that holds the compressed tiles of a block, in row-major order."""

    path: Path
    byte_counts: IntArray  # One for each tile, with the shape of the block's grid of tiles.


class PageData(NamedTuple):
    """A page that is ready to be written."""

    content: Image | Iterator[bytes]  # An array, or its compressed tiles.
    shape: Shape
    dtype: PixelDType
    metadata: Metadata


def write_tiff(path: Path, image: Image, metadata: Metadata) -> None:
    """Write the NumPy array `image` to `path` as a single page."""
    image = np.asarray(_validate_page(image))
    _write_file(path, [PageData(image, image.shape, image.dtype, metadata)], image.nbytes)


def write_tiff_pages(path: Path, pages: Iterable[Page[Pixels]]) -> None:
    """Write `pages` to `path`, holding one NumPy page or a few Dask blocks in memory at a time.

    A TIFF is written sequentially, and its header depends on its total size, but workers compute
    blocks in any order. So each block is compressed into a temporary file first.
    """
    with TemporaryDirectory(path.suffix, f"{path.stem}.", path.parent) as directory:
        compressed_pages, total_bytes = [], 0
        for page_index, page in enumerate(pages):
            pixels = _validate_page(page.pixels)
            block_rows = _compress_page(pixels, Path(directory, str(page_index)))
            total_bytes += sum(int(block.byte_counts.sum()) for row in block_rows for block in row)
            tiles = _iter_tiles(block_rows)
            compressed_pages.append(PageData(tiles, pixels.shape, pixels.dtype, page.metadata))
        if not compressed_pages:
            raise CennError("pages must have at least one page, but is empty.")
        _write_file(path, compressed_pages, total_bytes)


def _validate_page(image: Pixels) -> Pixels:
    """Return `image` without a channel axis of length 1, which tifffile would take for columns."""
    pixels = validate_image(image)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _write_file(path: Path, pages: list[PageData], total_bytes: int) -> None:
    options = {"extension": ".tif", "bigtiff": total_bytes > MAX_CLASSIC_TIFF_BYTES}
    # imageio's overloads omit the keywords of its plugins.
    with (
        path.open("wb") as file,
        imageio.imopen(file, "w", plugin="tifffile", **options) as writer,  # type: ignore[call-overload]
    ):
        for page in pages:
            channel_count, resolution = (*page.shape, 1)[2], page.metadata.resolution
            # ImageJ reads tiles only through a plugin, so a whole label image gets strips.
            is_striped = page.dtype == np.uint32 and isinstance(page.content, np.ndarray)
            writer.write(
                [page.content],
                is_batch=True,  # Otherwise imageio would convert an iterator to an array.
                shape=page.shape,
                dtype=page.dtype,
                photometric="rgb" if channel_count > 2 else "minisblack",
                planarconfig="contig" if channel_count > 1 else None,
                extrasamples=None if channel_count % 2 else ["unassalpha"],
                tile=None if is_striped else (TILE_SIZE, TILE_SIZE),
                compression="zlib",
                compressionargs={"level": COMPRESSION_LEVEL},
                maxworkers=1,
                resolution=resolution and tuple(min(10 * x, MAX_RATIONAL) for x in resolution),
                resolutionunit=resolution and "centimeter",
                extratags=[(*tag, False) for tag in page.metadata.geotiff_tags],
                metadata=None,  # tifffile's own description would make each page a separate series.
            )


def _compress_page(pixels: Pixels, path: Path) -> list[list[CompressedBlock]]:
    """Return the rows of compressed blocks of `pixels`, in files whose names start with `path`."""
    if not is_dask_array(pixels):
        return [[_compress_block(pixels, path)]]
    from cenn.images.stores import compress_blocks

    return compress_blocks(_compress_block, pixels, path)


def _compress_block(block: Image, path: Path) -> CompressedBlock:
    """Write the compressed tiles of `block` to `path`."""
    tops, lefts = (range(0, length, TILE_SIZE) for length in block.shape[:2])
    byte_counts = []
    with path.open("wb") as file:
        for top, left in product(tops, lefts):
            pixels = block[top : top + TILE_SIZE, left : left + TILE_SIZE]
            tile = np.zeros((TILE_SIZE, TILE_SIZE, *block.shape[2:]), block.dtype.newbyteorder("="))
            tile[: pixels.shape[0], : pixels.shape[1]] = pixels
            if tile.dtype == bool:
                tile = np.packbits(tile)
            byte_counts.append(file.write(imagecodecs.deflate_encode(tile, COMPRESSION_LEVEL)))
    return CompressedBlock(path, np.reshape(byte_counts, (len(tops), len(lefts))))


def _iter_tiles(block_rows: list[list[CompressedBlock]]) -> Iterator[bytes]:
    """Yield the tiles of `block_rows` in row-major order, deleting each file after its use."""
    for blocks in block_rows:
        for tile_row, block in product(range(len(blocks[0].byte_counts)), blocks):
            with block.path.open("rb") as file:
                file.seek(int(block.byte_counts[:tile_row].sum()))
                tiles = [file.read(count) for count in block.byte_counts[tile_row]]
            yield from tiles
        for block in blocks:
            block.path.unlink()
