"""Time each command from start to exit, on a tiny, a typical and a ten times larger input."""

import os
import shutil
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from edges_folder import time_python
from inputs import write_sample_crops
from scipy import ndimage
from timing import format_duration, print_table

import cenn

# An image's width and height, a series' length, and the number of images to classify.
SIZES = {
    "Tiny": ((32, 32), 100, 20),
    "Usual": ((640, 427), 2000, 200),
    "Ten times": ((2024, 1350), 20_000, 2000),
}
COMMANDS = [
    "edges photos -o out/maps",
    "edges photos --model second-order -o out/maps",
    "edges photos --model fine --binary -o out/maps",
    "edges photos --format svg -o out/curves",
    "edges deep -o out/maps",
    "evaluate maps truth",
    "evaluate maps masks",
    "run hole_fill shapes -o out/filled",
    "run skeleton shapes -o out/thin",
    "run diffusion photos -o out/blurred",
    "run halftone_5 photos -o out/dots",
    "run median photos -o out/clean",
    "run spiral_waves shapes --t-end 20 -o out/waves",
    "learn photos truth --edges -o out/lines.json",
    "learn shapes eroded -o out/erode.json",
    "train photos truth --steps 10 -o out/lines.safetensors",
    "classify train classes --network small --epochs 1 -o out/classes.safetensors",
    "forecast series.csv --column level",
    "export multilayer -o out/model.onnx",
]


def write_inputs(size: tuple[int, int], series_length: int, image_count: int) -> None:
    """Write the input files of `COMMANDS` into the current directory."""
    rng = np.random.default_rng(0)
    image = cenn.read_image(write_sample_crops(Path("photos"), 1, size) / "0.jpg")
    shapes = ndimage.gaussian_filter(rng.normal(size=size[::-1]), 3) > 0.02
    edges = cenn.detect_edges(image, "second-order")
    images_by_directory = {"shapes": ~shapes, "eroded": ~ndimage.binary_erosion(shapes)}
    images_by_directory |= {
        "maps": cenn.detect_edges(image),
        "truth": edges > np.quantile(edges, 0.98),
    }
    images_by_directory["masks"] = ndimage.binary_dilation(images_by_directory["truth"])
    for name, pixels in images_by_directory.items():
        cenn.write_image(f"{name}/0.png", (pixels * 255).astype(np.uint8))
    cenn.write_image(
        "deep/0.tif", image * np.uint16(16) + rng.integers(0, 16, image.shape, np.uint16)
    )
    for index in range(image_count):
        pixels = rng.integers(0, 128 << index % 2, (32, 32, 3), np.uint8)
        cenn.write_image(f"classes/{index % 2}/{index}.png", pixels)
    series = np.sin(np.arange(series_length) / 4) + rng.normal(0, 0.1, series_length)
    np.savetxt("series.csv", series, "%.4f", header="level", comments="")


def time_command(command: str) -> float:
    shutil.rmtree("out", ignore_errors=True)
    return time_python("-m", "cenn", *command.split())


def measure_commands(directories: list[Path], cache_directory: Path) -> Iterator[list[str]]:
    for index, command in enumerate(["--help", *COMMANDS]):
        with patch.dict(os.environ, NUMBA_CACHE_DIR=str(cache_directory / str(index))):
            durations = []
            for directory in [directories[1], directories[2], *directories]:
                with chdir(directory):
                    durations.append(time_command(command))
        yield [f"`cenn {command.partition(' -o ')[0]}`", *map(format_duration, durations)]


def main() -> None:
    with TemporaryDirectory() as temporary_directory:
        directories = [Path(temporary_directory, name) for name in SIZES]
        for directory, sizes in zip(directories, SIZES.values(), strict=True):
            directory.mkdir()
            with chdir(directory):
                write_inputs(*sizes)
        header = ["Command", "First run ever", "First large input", *SIZES]
        print_table(header, measure_commands(directories, Path(temporary_directory)))


if __name__ == "__main__":
    main()
