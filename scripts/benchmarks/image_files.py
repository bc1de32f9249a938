"""Time one thread reading and writing 12-megapixel files, against OpenCV and imageio.

python scripts/benchmarks/image_files.py [IMAGE]
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import imageio.v3 as imageio
import numpy as np
from inputs import SAMPLE_DIRECTORY
from PIL import Image
from timing import format_duration, print_table, time_jobs

import cenn
from cenn.images import find_levels, to_unit_range
from cenn.images.pixels import from_unit_range
from cenn.kernels.runtime.threads import use_workers

SAMPLE_PATH = SAMPLE_DIRECTORY / "coffee.jpg"


def main(directory: Path) -> None:
    jpeg_path, png_path = directory / "image.jpg", directory / "map.png"
    Image.open(sys.argv[1] if sys.argv[1:] else SAMPLE_PATH).resize((4000, 3000)).save(
        jpeg_path, quality=92
    )
    rgb_pixels = cenn.read_image(jpeg_path)
    edges = from_unit_range(cenn.detect_edges(rgb_pixels), np.uint8)
    comparisons = {
        "Read a JPEG": ((cenn.read_image, cv2.imread, imageio.imread), (str(jpeg_path),)),
        "Write its map as PNG": (
            (cenn.write_image, cv2.imwrite, partial(imageio.imwrite, compress_level=1)),
            (str(png_path), edges),
        ),
    }
    rows = []
    for title, (functions, arguments) in comparisons.items():
        durations = time_jobs(
            {str(function): partial(function, *arguments) for function in functions}
        )
        rows.append([title, *map(format_duration, durations.values())])
    print_table(["12 megapixels", "cenn", "OpenCV", "imageio"], rows)

    encodings = {
        "16 bits": rgb_pixels * np.uint16(257),
        "12 bits in 16": rgb_pixels * np.uint16(16),
        "floats from 0 to 1": to_unit_range(rgb_pixels),
    }
    durations = time_jobs({name: partial(find_levels, image) for name, image in encodings.items()})
    print_table(
        ["RGB in", "Finding the scale"],
        zip(durations, map(format_duration, durations.values()), strict=True),
    )


if __name__ == "__main__":
    cv2.setNumThreads(1)
    with TemporaryDirectory() as name, use_workers(1):
        main(Path(name))
