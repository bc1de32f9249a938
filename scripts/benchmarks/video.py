"""Time `cenn edges` on 1080p video, against decoding and encoding alone.

    python scripts/benchmarks/video.py [VIDEO]

The default is two synthetic H.264 videos of a sample image with sensor noise: a pan, in which every
pixel moves, and a fixed camera with one moving object. Start-up time is excluded.
"""

import sys
from collections.abc import Iterator
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from inputs import SAMPLE_DIRECTORY, load_sample
from PIL import Image
from timing import format_duration, print_table, time_jobs

from cenn import cli
from cenn.images.video import open_video, write_video
from cenn.kernels.runtime.threads import get_worker_count

WIDTH, HEIGHT, FRAME_COUNT = 1920, 1080, 50


def write_synthetic_video(path: Path, is_panning: bool) -> Path:
    rng = np.random.default_rng(0)
    background = load_sample(WIDTH + 8 * FRAME_COUNT, HEIGHT)
    moving_object = np.asarray(Image.open(SAMPLE_DIRECTORY / "astronaut.jpg"))[:400, :400]
    noise = rng.normal(0, 3, (2 * HEIGHT, WIDTH, 1)).round().astype(np.int16)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 25, {"preset": "veryfast", "crf": "20"})
        stream.codec_context.width, stream.codec_context.height = WIDTH, HEIGHT
        for index in range(FRAME_COUNT):
            pixels = background[:, 8 * index * is_panning :][:, :WIDTH].copy()
            pixels[300:700, 20 * index : 20 * index + 400] = moving_object
            pixels = np.clip(pixels + noise[rng.integers(HEIGHT) :][:HEIGHT], 0, 255)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.astype(np.uint8), "rgb24")))
        file.mux(stream.encode())
    return path


def measure_video(source: Path, output: Path) -> list[str]:
    def run_edges_command() -> None:
        with suppress(SystemExit), redirect_stderr(StringIO()):
            cli.main(["edges", str(source), "-o", str(output), "--overwrite"])

    run_edges_command()
    with open_video(output) as video:
        maps = [frame.pixels[..., 1].copy() for frame in video.frames]

    def decode_and_encode() -> None:
        """Decode `source` and encode the precomputed `maps`, with no edge detection."""
        with open_video(source, get_worker_count()) as video:
            pairs = zip(video.frames, maps, strict=True)
            frames = (frame._replace(pixels=pixels) for frame, pixels in pairs)
            write_video(output, video._replace(frames=frames), get_worker_count())

    seconds, codec_seconds = time_jobs(
        {"cenn": run_edges_command, "codecs": decode_and_encode}, seconds=0.1
    ).values()
    frame_count = len(maps)
    return [
        source.stem,
        format_duration(seconds / frame_count),
        f"{frame_count / seconds:.0f}",
        format_duration(codec_seconds / frame_count),
    ]


def measure_videos(temporary_directory: Path, source: Path | None) -> Iterator[list[str]]:
    synthetic_videos = (
        write_synthetic_video(temporary_directory / f"{name}.mp4", name == "Pan")
        for name in ("Pan", "Fixed camera")
    )
    for video in [source] if source else synthetic_videos:
        yield measure_video(video, temporary_directory / "edges.mp4")


def main(source: Path | None = None) -> None:
    with TemporaryDirectory() as name:
        header = ["Video", "A frame", "Frames a second", "Decoding and encoding alone"]
        print_table(header, measure_videos(Path(name), source))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
