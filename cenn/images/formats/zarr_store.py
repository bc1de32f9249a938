"""The images in a Zarr store: a plain array, or the planes and channels of OME-Zarr."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, cast

import zarr
from zarr.types import AnyArray

from cenn.errors import CennError
from cenn.images.formats.page import (
    Page,
    PageEntry,
    get_bit_depth,
    make_band_error,
    wrap_decode_errors,
)
from cenn.images.metadata import (
    ZARR_RESOLUTION_KEY,
    Metadata,
    Resolution,
    convert_pixel_size,
    convert_resolution,
)
from cenn.images.pixels import Pixels
from cenn.typing import Image, Shape, Window

MAX_PLANES = 1_000_000
CHANNEL_NAMES = ("c", "channel", "channels", "band")
RGB_CHANNEL_COLOURS = ["FF0000", "00FF00", "0000FF"]
AUXILIARY_IMAGES = ("label image", "macro image")  # Bio-Formats' names for images of a glass slide.

# Parsed JSON that is not validated: `wrap_decode_errors` reports a schema violation as damage.
type _Attributes = dict[str, Any]  # type: ignore[explicit-any]


class StoredImage(NamedTuple):
    """An array of a store, and the meaning of its axes and values."""

    array: AnyArray
    axes: list[int]  # The row and column axes, and the axis of a page's bands if it has any.
    channel_axis: int | None = None  # The axis along which each channel is a separate page.
    bit_depth: int | None = None
    resolution: Resolution | None = None


@contextmanager
def open_entries(path: Path, keeps_bands: bool) -> Iterator[list[PageEntry]]:
    """List each time point, channel and plane of each image in `path`, at full resolution.

    With `keeps_bands`, a page may have more bands than colour and alpha.
    """
    path = path.absolute()
    entries, has_chunks = [], False
    for image in _iter_images(zarr.open(path, mode="r")):
        array = image.array
        if "pickle" in str((array.filters, array.compressors)).lower():
            raise CennError("The chunks use the pickle codec, which can execute arbitrary code.")
        counts = [1 if axis in image.axes else length for axis, length in enumerate(array.shape)]
        if not 0 < math.prod(counts) <= MAX_PLANES:
            raise CennError(
                f"The array must have 1 to {MAX_PLANES:,} planes, but has shape {array.shape}."
            )
        if len(image.axes) == 3 and array.shape[image.axes[2]] > 4 and not keeps_bands:
            raise make_band_error(array.shape[image.axes[2]])
        if chunk_path := next(filter(_has_files, (path / array.path).glob("[0-9c]*")), None):
            has_chunks = True
            image = image._replace(array=_match_separator(array, chunk_path))
        for plane_index in product(*map(range, counts)):
            plane = ZarrPlane(path, image, plane_index)
            open_chunked = partial(lambda page: page, plane)
            channel = 0 if image.channel_axis is None else plane_index[image.channel_axis]
            entries.append(PageEntry(math.prod(plane.shape[:2]), plane.read, open_chunked, channel))
    if not has_chunks:
        raise CennError(
            "The Zarr store contains no image: no chunk was found. Check that it was copied whole."
        )
    yield entries


def _has_files(path: Path) -> bool:
    return path.is_file() or any(map(_has_files, path.iterdir()))


def _match_separator(array: AnyArray, chunk_path: Path) -> AnyArray:
    """Return `array` with nested chunk keys if `chunk_path`, one of its members, is a directory.

    Early OME-Zarr writers nested the chunks of Zarr 2 without declaring `dimension_separator`.
    """
    if array.metadata.zarr_format == 3 or not chunk_path.is_dir():
        return array
    metadata = replace(array.metadata, dimension_separator="/")
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path))


class ZarrPlane:
    """The `ChunkedPage` of `image` at `plane_index`, the position on the axes outside a page."""

    def __init__(self, path: Path, image: StoredImage, plane_index: tuple[int, ...]) -> None:
        self.path, self.image, self.plane_index = path, image, plane_index
        self.array, self.axes = array, axes = image.array, image.axes
        self.shape = tuple(array.shape[axis] for axis in axes)
        self.ndim, self.dtype = len(axes), array.dtype
        height, width = (min(array.chunks[axis], array.shape[axis]) for axis in axes[:2])
        self.chunk_shape = (height, width)

    def __getitem__(self, window: Window) -> Image:
        slices = dict(zip(self.axes, window, strict=True))
        selection = tuple(slices.get(axis, index) for axis, index in enumerate(self.plane_index))
        with wrap_decode_errors(self.path):
            pixels = cast("Image", self.array[selection])
        return pixels.transpose([sorted(self.axes).index(axis) for axis in self.axes])

    def make_page[T: Pixels](self, pixels: T) -> Page[T]:
        return Page(
            pixels, bit_depth=self.image.bit_depth, metadata=Metadata(self.image.resolution)
        )

    def read(self) -> Page:
        return self.make_page(self[(slice(None),) * self.ndim])


def _iter_images(node: AnyArray | zarr.Group) -> Iterator[StoredImage]:
    """Yield the images in `node`, each at its finest level."""
    if isinstance(node, zarr.Array):
        yield _describe_plain_array(node)
        return
    attributes = cast("_Attributes", node.attrs.get("ome", node.attrs))
    if "multiscales" not in attributes:
        for name in _list_members(node, attributes):
            yield from _iter_images(node[name])
    elif (multiscale := attributes["multiscales"][0]).get("name") not in AUXILIARY_IMAGES:
        array = cast("AnyArray", node[multiscale["datasets"][0]["path"]])
        channels = attributes.get("omero", {}).get("channels", [])
        maxima = (channel.get("window", {}).get("max", 0) for channel in channels)
        stated_depth = get_bit_depth(int(max(maxima, default=0)))
        declared_axes = multiscale.get("axes", "tczyx"[-array.ndim :])
        axes, channel_axis = _select_image_axes(array.shape, declared_axes, channels)
        bit_depth = stated_depth if 8 <= stated_depth < 8 * array.dtype.itemsize else None
        yield StoredImage(array, axes, channel_axis, bit_depth, _read_resolution(multiscale, axes))


def _describe_plain_array(array: AnyArray) -> StoredImage:
    """Interpret `array` by the axis names of Zarr 3 or xarray, or else as (H, W) or (H, W, C)."""
    attributes = cast("_Attributes", array.attrs)
    x, y = attributes.get(ZARR_RESOLUTION_KEY, (0, 0))
    resolution = convert_resolution(x, y, "mm")
    names = getattr(array.metadata, "dimension_names", None) or attributes.get("_ARRAY_DIMENSIONS")
    names = [str(name).lower() for name in names or ()]
    is_channels_last = array.ndim == 3 and names[:2] == ["y", "x"] and names[2] in CHANNEL_NAMES
    if {"y", "x"} <= set(names) and not is_channels_last:
        return StoredImage(array, *_select_image_axes(array.shape, names, []), None, resolution)
    if array.ndim not in (2, 3):
        raise CennError(
            f"The array shape {array.shape} is unsupported without axis names. Save one image as "
            "(H, W) or (H, W, C), name its row and column axes y and x, or save it as OME-Zarr."
        )
    return StoredImage(array, list(range(array.ndim)), resolution=resolution)


def _read_resolution(multiscale: _Attributes, axes: list[int]) -> Resolution | None:
    """Return the resolution of the finest level of `multiscale` along the row and column `axes`."""
    scales = [
        transform["scale"]
        for level in (multiscale["datasets"][0], multiscale)
        for transform in level.get("coordinateTransformations", ())
        if "scale" in transform
    ]
    if not scales:
        return None
    height, width = (
        (math.prod(scale[axis] for scale in scales), multiscale["axes"][axis].get("unit"))
        for axis in axes[:2]
    )
    return convert_pixel_size(width, height)


def _list_members(group: zarr.Group, attributes: _Attributes) -> list[str]:
    """Return the paths of the members of `group`, which is a collection and not an image."""
    if "plate" in attributes:
        return [well["path"] for well in attributes["plate"]["wells"]]
    if "well" in attributes:
        return [image["path"] for image in attributes["well"]["images"]]
    if "bioformats2raw.layout" in attributes:
        return sorted(filter(str.isdecimal, group.group_keys()), key=int)
    names = list(group.array_keys()) or list(group.group_keys())
    if len(names) != 1:
        raise CennError(
            f"A group that is not OME-Zarr is unsupported unless it has 1 member, but it has "
            f"{len(names)}. Save the image as a separate store."
        )
    return names


def _select_image_axes(
    shape: Shape, declared_axes: Sequence[_Attributes | str], channels: list[_Attributes]
) -> tuple[list[int], int | None]:
    """Return `axes` and `channel_axis` of a `StoredImage`.

    Three `channels` are one RGB page, unless they declare other colours. Otherwise each is a page.
    """
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in declared_axes]
    if not 2 <= len(axes) == len(shape):
        raise CennError(f"The store is damaged: it declares {len(axes)} axes for shape {shape}.")
    names = ["c" if axis.get("type") == "channel" else axis["name"].lower() for axis in axes]
    names = ["c" if name in CHANNEL_NAMES else name for name in names]
    if "y" in names and "x" in names:
        spatial_axes = [names.index("y"), names.index("x")]
    else:
        spatial_axes = [axis for axis, name in enumerate(names) if name != "c"][-2:]
    colours = [channel.get("color", "").upper() for channel in channels]
    channel_axis = names.index("c") if "c" in names else None
    if (
        channel_axis is not None
        and shape[channel_axis] == 3
        and colours in ([], RGB_CHANNEL_COLOURS)
    ):
        return [*spatial_axes, channel_axis], None
    return spatial_axes, channel_axis
