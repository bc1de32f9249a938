"""Reading and writing video, one frame at a time.

PyAV is called directly, because imageio's plugin supports neither timestamps nor display rotation.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from cenn.errors import CennError, require_extra
from cenn.files.atomic import atomic_path
from cenn.images.formats.page import apply_orientation, wrap_decode_errors
from cenn.images.video_containers import validate_container
from cenn.typing import Image

if TYPE_CHECKING:
    from av import AVRational, VideoFormat, VideoFrame, VideoStream
    from av.container import InputContainer

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".mpg", ".mpeg"}
    | {".mts", ".m2ts"}
)
# FFmpeg selects the demuxer by content. Playlists are excluded, as they refer to files and URLs.
ALLOWED_DEMUXERS = "mov,matroska,avi,asf,mpeg,mpegts,mpegvideo"
# FFmpeg's own VP8 and VP9 decoders ignore the alpha plane of WebM.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}

# The fastest preset neither blurs thin lines nor reorders frames, which would lose their
# durations. One quantiser for all frame types prevents flicker in static scenes.
_H264 = "libx264", {"preset": "ultrafast", "qp": "18", "i_qfactor": "1", "coder": "cabac"}
_VP9 = "libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "20", "b": "0"}
WRITERS = {
    ".mp4": ("mp4", *_H264),
    ".mov": ("mov", *_H264),
    ".mkv": ("matroska", *_H264),
    ".webm": ("webm", *_VP9),
}

# Maps the signs of a display matrix's a, b, c and d to the equivalent EXIF orientation.
ORIENTATIONS: dict[tuple[int, ...], int] = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class Frame(NamedTuple):
    """An image, with its presentation time and duration in units of `Video.time_base`."""

    pixels: Image
    time: int  # Relative to the start of the video.
    duration: int


class Video(NamedTuple):
    """A single-pass iterator of frames, with the properties of their stream."""

    frames: Iterator[Frame]
    time_base: Fraction  # In seconds.
    frame_rate: Fraction  # The nominal number of frames per second.
    pixel_aspect: Fraction = Fraction(1)  # A pixel's width divided by its height.
    bit_depth: int | None = None  # The number of significant bits of a pixel, if it is known.


def is_video_file(path: Path) -> bool:
    """Return whether `path` has a video suffix and is not hidden."""
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.name.startswith(".")


@contextmanager
def open_video(path: Path, thread_count: int = 1) -> Iterator[Video]:
    """Open `path` as upright, progressive frames of one size: 8-bit RGB or RGBA, or grey."""
    require_extra("video", "Video")
    import av

    from cenn.images.video_filters import filter_frames

    with _wrap_ffmpeg_errors(path):
        if path.is_fifo():
            raise CennError("The path must be a regular file, but is a named pipe.")
        options = {"format_whitelist": ALLOWED_DEMUXERS}
        container = av.open(path.absolute(), "r", container_options=options)
    with container:
        with _wrap_ffmpeg_errors(path):
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream):
                raise CennError("The file has no video stream, or is truncated.")
            validate_container(path, container.format.name, stream.id)
            decoded_frames = _decode_frames(container, stream, thread_count)
            if (first_frame := next(decoded_frames, None)) is None:
                raise CennError("The video stream has no frames.")
        orientation = _get_orientation(first_frame)
        aspect = _to_fraction(stream.sample_aspect_ratio or 1) ** (-1 if orientation > 4 else 1)
        frame_rate = _to_fraction(stream.guessed_rate or stream.average_rate or 25)
        time_base = _to_fraction(stream.time_base)
        default_duration = max(1, round(1 / (frame_rate * time_base)))
        to_pixels = _make_converter(first_frame, orientation)
        all_frames = filter_frames(chain([first_frame], decoded_frames))
        frames = _assign_timestamps(path, all_frames, to_pixels, default_duration)
        # Conversion scales 9 to 15 bits to 16. Samples stored in 16 bits may use any part of them.
        bit_depth = 16 if 8 < first_frame.format.components[0].bits < 16 else None
        yield Video(frames, time_base, frame_rate, aspect, bit_depth)


def write_video(path: Path, video: Video, thread_count: int = 1) -> None:
    """Write the 8-bit grey or RGB `video` as H.264 in .mp4, .mov or .mkv, or VP9 in .webm."""
    import av
    from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

    format, codec, options = WRITERS[path.suffix.lower()]
    first_frame = next(video.frames)
    height, width = first_frame.pixels.shape[:2]
    pixel_format = "gray" if first_frame.pixels.ndim == 2 else "rgb24"
    reformatter = VideoReformatter()
    try:
        with (
            atomic_path(path) as temporary_path,
            av.open(temporary_path.absolute(), "w", format) as container,
        ):
            stream = container.add_stream(
                codec, video.frame_rate, options, time_base=video.time_base
            )
            assert isinstance(stream, av.VideoStream)
            encoder = stream.codec_context
            encoder.width, encoder.height, encoder.time_base = width, height, video.time_base
            # Every player supports 4:2:0, but it requires an even width and height.
            encoder.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
            encoder.color_range, encoder.sample_aspect_ratio = ColorRange.MPEG, video.pixel_aspect
            encoder.colorspace = Colorspace.ITU709
            encoder.thread_type, encoder.thread_count = "FRAME", thread_count
            for pixels, time, duration in chain([first_frame], video.frames):
                frame = reformatter.reformat(
                    av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), pixel_format),
                    format=encoder.pix_fmt,
                    dst_colorspace=Colorspace.ITU709,
                    src_color_range=ColorRange.JPEG,
                    dst_color_range=ColorRange.MPEG,
                    threads=1,
                )
                frame.pts, frame.duration, frame.time_base = time, duration, video.time_base
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise CennError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def _wrap_ffmpeg_errors(path: Path) -> Iterator[None]:
    import av

    with wrap_decode_errors(path):
        try:
            yield
        except av.FFmpegError as error:
            if isinstance(error, OSError):
                raise
            raise CennError(
                f"The file is damaged, truncated or in an unsupported format ({error.strerror})."
            ) from error


def _decode_frames(
    container: InputContainer, stream: VideoStream, thread_count: int
) -> Iterator[VideoFrame]:
    """Yield the frames of `stream`, and raise `CennError` if one is corrupt or missing."""
    import av

    if (decoder := stream.codec_context) is None:
        raise CennError("The codec of the video stream is unsupported.")
    if "ALPHA_MODE" in map(str.upper, stream.metadata) and decoder.name in ALPHA_DECODERS:
        decoder = cast(
            "av.VideoCodecContext", av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r")
        )
    decoder.thread_type, decoder.thread_count = "AUTO", thread_count
    packet_count = 0
    for packet in container.demux(stream):
        packet_count += packet.size > 0
        frames = decoder.decode(packet)
        if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            raise CennError(f"The file is damaged or truncated near frame {packet_count}.")
        for frame in frames:
            if container.format.name == "avi":  # AVI has no PTS, and FFmpeg infers it wrongly.
                frame.pts = frame.dts
            yield frame
    if packet_count < len(stream.index_entries):
        raise CennError(
            f"The file is damaged or truncated: its index lists {len(stream.index_entries)} "
            f"frames, but it contains {packet_count}."
        )


def _to_fraction(value: AVRational | int) -> Fraction:
    return Fraction(value.numerator, value.denominator)


def _get_orientation(frame: VideoFrame) -> int:
    if (display_matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    transform = np.frombuffer(display_matrix, np.int32)[[0, 1, 3, 4]]
    signs = np.rint(transform / max(1, np.abs(transform).max()))
    return ORIENTATIONS.get(tuple(map(int, signs)), 1)


def _make_converter(first_frame: VideoFrame, orientation: int) -> Callable[[VideoFrame], Image]:
    from av.video.reformatter import ColorRange, VideoReformatter

    reformatter, size = VideoReformatter(), (first_frame.width, first_frame.height)
    format = _select_pixel_format(first_frame.format)

    def to_pixels(frame: VideoFrame) -> Image:
        frame = reformatter.reformat(
            frame, *size, format, dst_color_range=ColorRange.JPEG, threads=1
        )
        return apply_orientation(frame.to_ndarray(), orientation)

    return to_pixels


def _select_pixel_format(format: VideoFormat) -> str:
    """Return the format in which to read frames that are stored in `format`."""
    if format.has_palette or any(component.is_alpha for component in format.components):
        return "rgba"
    if len(format.components) > 1:
        return "rgb24"
    return "gray16le" if format.components[0].bits > 8 else "gray"


def _assign_timestamps(
    path: Path,
    frames: Iterable[VideoFrame],
    to_pixels: Callable[[VideoFrame], Image],
    default_duration: int,
) -> Iterator[Frame]:
    """Yield `frames` with strictly increasing times that start at 0."""
    offset, time, duration = None, 0, 0
    with _wrap_ffmpeg_errors(path):
        for frame in frames:
            if offset is None and frame.pts is not None:
                offset = frame.pts - time - duration
            if frame.pts is not None and offset is not None and frame.pts - offset > time:
                time = frame.pts - offset
            else:
                time += duration
            duration = frame.duration or default_duration
            yield Frame(to_pixels(frame), time, duration)
