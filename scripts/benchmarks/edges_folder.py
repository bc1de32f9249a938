"""Time `cenn edges` from start to exit, against an equivalent scikit-image Canny script.

    python scripts/benchmarks/edges_folder.py [DIRECTORY]

DIRECTORY holds JPEG files. The default is 200 crops of the sample images, each 481×321.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import write_sample_crops
from timing import format_duration, print_table

from cenn.edges import model_names

CANNY_SCRIPT = """
import sys
from pathlib import Path
from skimage import color, feature, io, util

output_directory, input_directory = map(Path, sys.argv[1:])
output_directory.mkdir()
for path in input_directory.glob("*.jpg"):
    edges = feature.canny(color.rgb2gray(io.imread(path)), sigma=2)
    output_path = output_directory / f"{path.stem}.png"
    io.imsave(output_path, util.img_as_ubyte(edges), check_contrast=False)
"""


def time_python(*arguments: object) -> float:
    """Run Python with `arguments`, and return the seconds from start to exit."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def time_batch_command(input_directory: Path, temporary_directory: Path, *command: str) -> float:
    """Return the minimum of two timings of `python *command OUTPUT_DIRECTORY input_directory`."""
    durations = []
    for _ in range(2):
        with TemporaryDirectory(dir=temporary_directory) as parent_directory:
            durations.append(
                time_python(*command, Path(parent_directory, "edges"), input_directory)
            )
    return min(durations)


def compare_with_canny(
    directory: Path, single_image_directory: Path, temporary_directory: Path
) -> Iterator[list[str]]:
    single_seconds, canny_seconds = (
        time_batch_command(input_directory, temporary_directory, "-c", CANNY_SCRIPT)
        for input_directory in (single_image_directory, directory)
    )
    yield [
        "scikit-image Canny",
        format_duration(single_seconds),
        format_duration(canny_seconds),
        "",
    ]
    for model in model_names():
        command = ("-m", "cenn", "edges", "--model", model, "-o")
        single_seconds, batch_seconds = (
            time_batch_command(input_directory, temporary_directory, *command)
            for input_directory in (single_image_directory, directory)
        )
        yield [
            f"`{model}`",
            format_duration(single_seconds),
            format_duration(batch_seconds),
            f"{canny_seconds / batch_seconds:.1f}×",
        ]


def main(directory: Path | None = None) -> None:
    with TemporaryDirectory() as name:
        temporary_directory = Path(name)
        directory = directory or write_sample_crops(temporary_directory / "photos", 200)
        image_count = len(list(directory.glob("*.jpg")))
        header = ["From start to exit", "1 photo", f"{image_count} photos", "Speed beside Canny"]
        print_table(
            header,
            compare_with_canny(
                directory, write_sample_crops(temporary_directory / "one", 1), temporary_directory
            ),
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
