"""Time 12-megapixel images: as arrays against a small image, and as files against OpenCV.

    python scripts/benchmarks/large_photos.py [DIRECTORY]

DIRECTORY holds JPEG files. The default is the sample images, upsampled, with sensor noise.
"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from edges_folder import time_batch_command
from inputs import SAMPLE_DIRECTORY
from PIL import Image
from timing import Job, format_duration, print_table, time_jobs

import cenn
from cenn.batch.find_edges import FindEdges

IMAGE_COUNT = 48
OPENCV_SCRIPT = """
import sys
from pathlib import Path
import cv2

output_directory, input_directory = map(Path, sys.argv[1:])
output_directory.mkdir()
for path in input_directory.glob("*.jpg"):
    grey = READ_EXPRESSION
    cv2.imwrite(str(output_directory / f"{path.stem}.png"), cv2.Canny(grey, 100, 200))
"""
READ_EXPRESSIONS = {
    "read as grey": "cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)",
    "read in colour": "cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2GRAY)",
}


def write_large_images(directory: Path) -> Path:
    directory.mkdir()
    sensor_noise = np.random.default_rng(0).standard_normal((3000, 4000, 1), np.float32) * 4
    samples = sorted(SAMPLE_DIRECTORY.iterdir())
    for index, sample in enumerate(samples):
        image = np.array(Image.open(sample).convert("RGB").resize((4000, 3000))) + sensor_noise
        first_path = directory / f"{index}.jpg"
        Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(first_path, quality=92)
        for copy_index in range(index + len(samples), IMAGE_COUNT, len(samples)):
            (directory / f"{copy_index}.jpg").write_bytes(first_path.read_bytes())
    return directory


def measure_arrays(path: Path) -> Iterator[list[str]]:
    sizes = (481, 321), (1920, 1080), (4000, 3000)
    small, frame, large = (np.array(Image.open(path).convert("RGB").resize(size)) for size in sizes)
    jobs: dict[str, Job] = {
        "481×321, `detect_edges`": partial(cenn.detect_edges, small),
        "481×321, `binary=True`": partial(cenn.detect_edges, small, binary=True),
        "481×321, `trace_edges`": partial(cenn.trace_edges, small),
        "481×321, as SVG text": partial(FindEdges(), small, "svg"),
        "1920×1080, as 8-bit pixels": partial(FindEdges(), frame, "pixels"),
        "4000×3000, `detect_edges`": partial(cenn.detect_edges, large),
        "4000×3000, `thin=False`": partial(cenn.detect_edges, large, thin=False),
        "4000×3000, `trace_edges`": partial(cenn.trace_edges, large),
    }
    durations = time_jobs(jobs, 0.5)
    for name, seconds in durations.items():
        yield [name, format_duration(seconds), f"{seconds / next(iter(durations.values())):.1f}"]


def compare_with_opencv(directory: Path, temporary_directory: Path) -> Iterator[list[str]]:
    seconds = time_batch_command(directory, temporary_directory, "-m", "cenn", "edges", "-o")
    yield ["`cenn edges`", format_duration(seconds), "1.00"]
    for name, expression in READ_EXPRESSIONS.items():
        peer_seconds = time_batch_command(
            directory,
            temporary_directory,
            "-c",
            OPENCV_SCRIPT.replace("READ_EXPRESSION", expression),
        )
        yield [
            f"OpenCV: {name}, Canny, write PNG",
            format_duration(peer_seconds),
            f"{peer_seconds / seconds:.2f}",
        ]


def main(directory: Path | None = None) -> None:
    with TemporaryDirectory() as name:
        directory = directory or write_large_images(Path(name, "photos"))
        image_paths = sorted(directory.glob("*.jpg"))
        print_table(["In memory", "Time", "Small photos"], measure_arrays(image_paths[0]))
        header = [f"{len(image_paths)} photos, from start to exit", "Time", "Times ours"]
        print_table(header, compare_with_opencv(directory, Path(name)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
