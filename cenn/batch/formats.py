"""Selection of each input's output format, from the options and the input's headers."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from cenn.batch.jobs import format_error, get_output_type
from cenn.batch.operations import OutputType
from cenn.errors import CennError, UsageError, has_extra, require_extra
from cenn.images import MAX_PIXELS, read_page_sizes, video
from cenn.images.discovery import is_zarr
from cenn.images.formats.page import TOO_LARGE_MESSAGE
from cenn.images.reading import is_tiled_tiff
from cenn.typing import StrPath

# An image with more pixels needs about 1 GB of memory, so it is processed in chunks if possible.
LARGE_PIXELS = 32_000_000
IMAGE_FORMATS = ("png", "tiff", "npy", "zarr", "svg")
VIDEO_FORMATS = tuple(suffix[1:] for suffix in video.WRITERS)
OUTPUT_SUFFIXES = ", ".join(f".{format}" for format in IMAGE_FORMATS + VIDEO_FORMATS)
CHUNKED_FORMATS = ("tiff", "zarr")


@dataclass(frozen=True)
class Workload:
    """The output format and size of one input, as determined from its headers."""

    format: str = "png"
    page_count: int = 1
    pixel_count: int = 0
    is_chunked: bool = False
    error: str | None = None


def infer_output_format(output_text: StrPath) -> str | None:
    """Return the format that the suffix of `output_text` specifies, or None for a directory."""
    output = Path(output_text)
    suffix = output.suffix.lower()
    is_store = any((output / name).exists() for name in ("zarr.json", ".zarray"))
    if output.is_dir() and not (is_zarr(output) and is_store):
        return None
    format = "tiff" if suffix == ".tif" else suffix[1:]
    if format in IMAGE_FORMATS + VIDEO_FORMATS:
        return format
    if output.exists():
        raise UsageError(
            f"--output must be a directory or end in {OUTPUT_SUFFIXES}, but {output} is a file."
        )
    # A suffix that starts with a digit, as in "v1.2", is part of a number.
    if re.fullmatch(r"\.[a-z][a-z0-9]*", suffix) and not str(output_text).endswith(("/", os.sep)):
        raise UsageError(
            f"--output has the unsupported suffix {suffix}. Expected {OUTPUT_SUFFIXES}. "
            f"For a directory of that name, pass {output}{os.sep}"
        )
    return None


def validate_format(format: str | None, output_types: Collection[OutputType]) -> None:
    """Raise an error if `format` needs a type outside `output_types`, or a missing extra."""
    if format and get_output_type(f".{format}") not in output_types:
        raise UsageError(
            f"The output format {format} is not supported by this command with these options. "
            "Use png."
        )
    if format == "zarr":
        require_extra("dask", "Zarr")


def estimate_workload(
    path: Path,
    format: str | None,
    image_only_option: str | None,
    channels: tuple[int, ...] | None,
    default_format: str = "png",
) -> Workload:
    """Return the workload of the `channels` of `path`.

    `format` is the requested format, if any. Without one, an image gets `default_format`.
    """
    try:
        if video.is_video_file(path):
            return Workload(_select_video_format(format, image_only_option))
        if format in VIDEO_FORMATS:
            raise CennError(
                f"The output format {format} requires a video input, but got an image. Use png."
            )
        page_sizes = read_page_sizes(path, channels=channels)
        pixel_count = max(page_sizes)
        has_chunks = pixel_count > LARGE_PIXELS and (is_zarr(path) or is_tiled_tiff(path))
        if pixel_count > MAX_PIXELS:
            format = _select_chunked_format(path, format, has_chunks)
    except CennError as error:
        return Workload(error=format_error(error))
    format = format or default_format
    is_chunked = has_chunks and format in CHUNKED_FORMATS and has_extra("dask")
    return Workload(format, len(page_sizes), pixel_count, is_chunked)


def _select_video_format(format: str | None, image_only_option: str | None) -> str:
    if image_only_option:
        raise CennError(f"{image_only_option} requires an image input, but got a video.")
    require_extra("video", "Video")
    if format in IMAGE_FORMATS:
        raise CennError(
            f"A video input requires a video output format, but got {format}. "
            "Set --output to a directory or a .mp4 file, and omit --format."
        )
    return format or "mp4"


def _select_chunked_format(path: Path, format: str | None, has_chunks: bool) -> str:
    """Return the output format for the image at `path`, which is too large to load in full."""
    if not has_chunks:
        raise CennError(TOO_LARGE_MESSAGE)
    subject = f"An image of more than {MAX_PIXELS // 10**6} megapixels"
    require_extra("dask", subject)
    if format is None:
        return "zarr" if is_zarr(path) else "tiff"
    if format not in CHUNKED_FORMATS:
        raise CennError(f"{subject} requires --format tiff or --format zarr, but got {format}.")
    return format
