"""Time edge detection on images larger than memory, and on a cluster of one and two workers.

    python scripts/benchmarks/large_images.py [--side 32768] [--model NAME]

The cluster runs the default model. --side defaults to 8192 for a short run; 32768 gives 1.07
gigapixels. Measuring peak memory requires Unix.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import dask.array as da
import numpy as np
from distributed import LocalCluster
from edges_folder import time_python
from inputs import SAMPLE_DIRECTORY, write_sample_crops
from timing import format_duration, print_table

import cenn
from cenn.images import write_image

IN_MEMORY_SIZE = 5632  # The largest size that `cenn edges` never reads in chunks.
IMAGE_COUNT = 600


def make_mosaic(size: int) -> da.Array:
    """Tile a greyscale sample image to `size` × `size` pixels."""
    block = np.tile(cenn.read_image(SAMPLE_DIRECTORY / "camera.jpg")[:, :509], (4, 5))[:, :2048]
    return da.tile(da.from_array(block), (-(-size // 2048),) * 2)[:size, :size]


def measure_time_and_memory(*arguments: object) -> tuple[float, str]:
    # A child inherits its parent's peak RSS, so a small intermediate process launches the command.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    peak_memory = int(subprocess.run(command, check=True, capture_output=True).stdout)
    gigabytes = peak_memory / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    return time.perf_counter() - start, f"{gigabytes:.2f} GB"


def measure_large_images(size: int, model: str, temporary_directory: Path) -> Iterator[list[str]]:
    def format_row(label: str, size: int, seconds: float, peak_memory: str = "") -> list[str]:
        return [
            label,
            f"{size**2 / 1e6:.0f}",
            format_duration(seconds),
            f"{seconds / size**2 * 1e9:.1f}",
            peak_memory,
        ]

    image = make_mosaic(IN_MEMORY_SIZE).compute()
    cenn.detect_edges(image[:2000, :2000], model)
    start = time.perf_counter()
    edges = cenn.detect_edges(image, model)
    yield format_row(
        "`detect_edges` in memory, no files", IN_MEMORY_SIZE, time.perf_counter() - start
    )
    del edges

    write_image(temporary_directory / "in-memory.tiff", image)
    start = time.perf_counter()
    edges = cenn.detect_edges(cenn.read_image(temporary_directory / "in-memory.tiff"), model)
    write_image(temporary_directory / "edges.tiff", cenn.to_image(1 - 2 * edges))
    yield format_row(
        "In memory, TIFF read and written", IN_MEMORY_SIZE, time.perf_counter() - start
    )

    for name, format in (("Zarr", "zarr"), ("Tiled TIFF", "tiff")):
        with TemporaryDirectory(dir=temporary_directory) as directory:
            source = Path(directory, f"large.{format}")
            write_image(source, make_mosaic(size))
            options = ("--model", model, "--format", format, "-o", Path(directory, "out"))
            measurements = measure_time_and_memory("-m", "cenn", "edges", source, *options)
            yield format_row(f"`cenn edges`, {name} in and out, start to exit", size, *measurements)


def measure_cluster(temporary_directory: Path) -> Iterator[list[str]]:
    input_directory = write_sample_crops(temporary_directory / "photos", IMAGE_COUNT)
    warm_up_directory = write_sample_crops(temporary_directory / "warm-up", 8)
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    durations = []
    with LocalCluster(n_workers=0, **options) as cluster:
        command = ("-m", "cenn", "edges", "--scheduler", cluster.scheduler_address)
        for workers in (1, 2):
            cluster.scale(workers)
            cluster.wait_for_workers(workers)
            time_python(*command, warm_up_directory, "-o", temporary_directory / f"warm-{workers}")
            durations.append(
                time_python(*command, input_directory, "-o", temporary_directory / f"out-{workers}")
            )
            yield [
                str(workers),
                format_duration(durations[-1]),
                f"{durations[0] / durations[-1]:.2f}×",
            ]


def main(size: int = 8192, model: str = "second-order", part: str | None = None) -> None:
    with TemporaryDirectory() as name:
        if part != "cluster":
            header = [f"`{model}`", "Megapixels", "Time", "ns a pixel", "Peak memory"]
            print_table(header, measure_large_images(size, model, Path(name)))
        if part != "size":
            header = ["One-thread workers", f"{IMAGE_COUNT} photos, start to exit", "Speed-up"]
            print_table(header, measure_cluster(Path(name)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--side", type=int, dest="size")
    parser.add_argument("--model")
    parser.add_argument("--part", choices=["size", "cluster"], help="run only this table")
    main(**vars(parser.parse_args()))
