"""Train on ISBI 2012's masks, and on scribbles, then score the cells of held-out slices.

    python scripts/score_cells.py DIRECTORY masks|scribbles [--steps N]

DIRECTORY is data/membrane/train of github.com/zhixuhao/unet, with image/ and label/. Slices 24 to
29 are held out. The scribbles are simulated strokes, on 5% of the pixels of three other slices.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import ndimage
from skimage.draw import line
from skimage.morphology import skeletonize

import cenn
from cenn.images.masks import MaskOptions
from cenn.network import load_network
from cenn.scoring.regions import label_enclosed_regions
from cenn.typing import BoolArray, Image
from deep.cellular.examples import Examples
from deep.cellular.training import train_edges

TRAINING_SLICES = {"masks": range(24), "scribbles": (0, 10, 20)}
HELD_OUT_SLICES = range(24, 30)
SCRIBBLED_FRACTION, STROKE_RADIUS = 0.05, 20
WALL_CLASS, CELL_CLASS = 1, 2


def read_slice(directory: Path, index: int) -> tuple[Image, BoolArray]:
    """Return the image of slice `index`, and its mask of cell walls."""
    image, mask = (
        cenn.read_image(directory / name / f"{index}.png") for name in ("image", "label")
    )
    return image, mask < 128


def draw_scribbles(walls: BoolArray, rng: np.random.Generator) -> Image:
    """Return strokes three pixels wide: along `walls` and straight across cells, in turn."""
    scribbles, centre_lines = np.zeros(walls.shape, np.uint8), skeletonize(walls)
    max_index = np.array(walls.shape) - 1
    while np.mean(scribbles > 0) < SCRIBBLED_FRACTION:
        for class_id, area in (WALL_CLASS, walls), (CELL_CLASS, ~walls):
            centre, stroke = rng.integers(walls.shape), np.zeros_like(walls)
            if class_id == WALL_CLASS:
                window = tuple(slice(max(x - STROKE_RADIUS, 0), x + STROKE_RADIUS) for x in centre)
                stroke[window] = centre_lines[window]
            else:
                end = np.clip(centre + rng.integers(-3, 4, 2) * STROKE_RADIUS, 0, max_index)
                stroke[line(*centre, *end)] = True
            scribbles[ndimage.binary_dilation(stroke, np.ones((3, 3))) & area] = class_id
    return scribbles


def train_model(directory: Path, mode: str, steps: int | None, output: Path) -> None:
    rng = np.random.default_rng(0)
    images, targets = output.parent / "images", output.parent / "targets"
    for index in TRAINING_SLICES[mode]:
        image, walls = read_slice(directory, index)
        is_scribbled = mode == "scribbles"
        target = draw_scribbles(walls, rng) if is_scribbled else np.where(walls, 1, 2)
        cenn.write_image(images / f"{index}.png", image)
        cenn.write_image(targets / f"{index}.png", target.astype(np.uint8))
    options = MaskOptions(marks=str(WALL_CLASS), ignore_class="0")
    examples = Examples.read(images, targets, marking=options, on_note=print)
    progress = train_edges(examples, output, minutes=None if steps else 1, steps=steps)
    print(f"Trained for {progress.steps} steps, in {progress.seconds:.0f} s.")


def print_scores(directory: Path, model_path: Path) -> None:
    model = load_network(model_path)
    images, walls = zip(*(read_slice(directory, index) for index in HELD_OUT_SLICES), strict=True)
    masks = np.array([cenn.detect_edges(image, model, mask=True) for image in images])
    print(f"Dice of the walls: {2 * np.sum(masks * walls) / (masks.sum() + np.sum(walls)):.3f}")
    print(f"Stored cut: {model.region_threshold}")
    labels = [cenn.segment_image(image, model) for image in images]
    cells = list(map(label_enclosed_regions, walls))
    for name, within in ("left out", [~wall for wall in walls]), ("counted", None):
        score = cenn.score_regions(labels, cells, within=within)
        print(f"F of the cells, with wall pixels {name}: {score.object_f:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("mode", choices=TRAINING_SLICES)
    parser.add_argument("--steps", type=int, help="The number of batches, instead of one minute.")
    parser.add_argument("-o", "--output", type=Path, help="Also keep the model in this file.")
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        model_path = Path(temporary_directory, "model.safetensors")
        train_model(arguments.directory, arguments.mode, arguments.steps, model_path)
        if arguments.output:
            model_path.copy(arguments.output)
        print_scores(arguments.directory, model_path)


if __name__ == "__main__":
    main()
