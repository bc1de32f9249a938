"""The video pipeline: decode, apply the operation and encode, a few frames at a time."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from cenn.batch.operations import Operation, Outcome, SequentialOperation
from cenn.batch.read_options import ReadOptions
from cenn.batch.temporal_denoising import TemporalDenoiser
from cenn.images import IntensityScale, Page
from cenn.images.intensity_scale import find_shared_scale
from cenn.images.pixels import convert_depth
from cenn.images.video import Frame, Video, open_video, write_video
from cenn.kernels.runtime.threads import get_worker_count, map_threads
from cenn.typing import Image

# One thread decodes every frame, and its throughput saturates about this many workers.
MAX_THREAD_COUNT = 16


def process_video(
    source: Path,
    output: Path,
    operation: Operation,
    read_options: ReadOptions,
    record_outcome: Callable[[Outcome, str], None],
    on_frame: Callable[[float], object] | None,
) -> str | None:
    """Apply `operation` to each frame of `source`, and write the resulting video to `output`.

    Return the description of the intensity scale with which the frames were read.
    """
    thread_count = min(get_worker_count(), MAX_THREAD_COUNT)
    with open_video(source, thread_count) as video:
        first_pixels = next(video.frames).pixels

    def iter_pixels() -> Iterator[Image]:
        with open_video(source, thread_count) as video:
            yield from (frame.pixels for frame in video.frames)

    scale = find_shared_scale(iter_pixels, first_pixels, read_options.value_range, video.bit_depth)
    denoiser = (
        TemporalDenoiser(scale.apply(first_pixels)) if read_options.temporal_denoise else None
    )

    def iter_output_frames(video: Video) -> Generator[Frame]:
        input_frames = _prepare_frames(video.frames, scale, denoiser)
        results: Iterator[tuple[Frame, Outcome | None]]
        if isinstance(operation, SequentialOperation):
            process_page = operation.start_sequence()
            results = (_process_frame(process_page, (frame, True)) for frame, _ in input_frames)
        else:
            results = map_threads(partial(_process_frame, operation), input_frames, thread_count)
        for frame_number, (frame, outcome) in enumerate(results, 1):
            if outcome:  # An unchanged frame has no outcome, and reuses the previous pixels.
                record_outcome(outcome, f"Frame {frame_number}: ")
                pixels = convert_depth(cast("Image", outcome.content), np.uint8)
            if on_frame:
                on_frame(float(frame.time * video.time_base))
            yield frame._replace(pixels=pixels)

    with open_video(source, thread_count) as video, closing(iter_output_frames(video)) as frames:
        write_video(output, video._replace(frames=frames), thread_count)
    return scale.note


def _prepare_frames(
    frames: Iterable[Frame], scale: IntensityScale, denoiser: TemporalDenoiser | None
) -> Iterator[tuple[Frame, bool]]:
    """Yield each of `frames` as the operation's input, and whether it differs from the last."""
    previous_pixels = None
    for frame in frames:
        pixels = scale.apply(frame.pixels)
        if denoiser:
            pixels = denoiser(pixels)
        has_changed = previous_pixels is None or not _are_equal(pixels, previous_pixels)
        yield frame._replace(pixels=pixels), has_changed
        previous_pixels = pixels


def _are_equal(pixels: Image, other: Image) -> bool:
    middle = len(pixels) // 2  # One row almost always settles the comparison.
    return np.array_equal(pixels[middle], other[middle]) and np.array_equal(pixels, other)


def _process_frame(operation: Operation, item: tuple[Frame, bool]) -> tuple[Frame, Outcome | None]:
    frame, has_changed = item
    return frame, operation(Page(frame.pixels), "pixels") if has_changed else None
