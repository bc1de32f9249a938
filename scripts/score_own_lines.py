"""Train on DRIVE and on CrackForest as a user would, and score the results on their test images.

python scripts/score_own_lines.py DRIVE CRACKFOREST
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.timing import print_table

# Class 1 is road, and 3 is road that cracks enclose. Only test images have cracks of class 4.
CRACK_OPTIONS = "--mat-field", "Segmentation", "--marks"
CRACK_TRAINING_COUNT = 72  # The dataset defines no split, so the first images by name are used.
METRICS = {"Dice": "dice", "IoU": "iou", "Centre-line Dice": "centre_line_dice"}


def run_cenn(*arguments: object) -> str:
    command = [sys.executable, "-m", "cenn", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def evaluate_masks(*arguments: object) -> list[str]:
    scores = json.loads(run_cenn("evaluate", *arguments, "--json"))
    return [f"{scores[key]:.3f}" for key in METRICS.values()]


def train_and_predict(
    work_directory: Path, image_directory: Path, *train_arguments: object
) -> Path:
    """Train a model, run it on `image_directory`, and return the directory of its masks."""
    run_cenn(
        "train",
        *train_arguments,
        "-o",
        model := work_directory / "model.safetensors",
        "--overwrite",
    )
    run_cenn(
        "edges",
        image_directory,
        "-o",
        work_directory / "masks",
        "--model",
        model,
        "--mask",
        "--overwrite",
    )
    return work_directory / "masks"


def score_drive(dataset_directory: Path, work_directory: Path, minutes: float) -> list[list[str]]:
    training, test = dataset_directory / "training", dataset_directory / "test"
    pairs = training / "images", training / "1st_manual"
    mask_directory = train_and_predict(
        work_directory, test / "images", *pairs, "--minutes", minutes
    )
    reference_arguments = test / "1st_manual", "--field-of-view", test / "mask"
    return [
        ["DRIVE, inside the field of view", *evaluate_masks(mask_directory, *reference_arguments)],
        ["DRIVE's second observer", *evaluate_masks(test / "2nd_manual", *reference_arguments)],
    ]


def score_crack_forest(
    dataset_directory: Path, work_directory: Path, minutes: float
) -> list[list[str]]:
    for index, mat_path in enumerate(sorted((dataset_directory / "groundTruth").glob("*.mat"))):
        split = work_directory / ("training" if index < CRACK_TRAINING_COUNT else "test")
        for subdirectory, path in (
            ("truth", mat_path),
            ("images", dataset_directory / "image" / f"{mat_path.stem}.jpg"),
        ):
            (split / subdirectory).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, split / subdirectory)
    pairs = work_directory / "training" / "images", work_directory / "training" / "truth"
    mask_directory = train_and_predict(
        work_directory,
        work_directory / "test" / "images",
        *pairs,
        *CRACK_OPTIONS,
        "2",
        "--minutes",
        minutes,
    )
    return [
        [
            "CrackForest",
            *evaluate_masks(
                mask_directory, work_directory / "test" / "truth", *CRACK_OPTIONS, "2,4"
            ),
        ]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("drive", type=Path)
    parser.add_argument("crackforest", type=Path)
    parser.add_argument(
        "--minutes", type=float, nargs=2, default=(3, 2), help="training time per dataset"
    )
    parser.add_argument("--keep", type=Path, help="directory to keep the models and masks in")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        work_directory = options.keep or Path(temporary_directory)
        rows = score_drive(options.drive, work_directory / "drive", options.minutes[0])
        rows += score_crack_forest(
            options.crackforest, work_directory / "cracks", options.minutes[1]
        )
    print_table(["Test images", *METRICS], rows)


if __name__ == "__main__":
    main()
