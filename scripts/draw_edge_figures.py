"""Draw the README's figure of images and their edges, and the manual's figure of every model.

python scripts/draw_edge_figures.py LARGE_IMAGE

The README credits LARGE_IMAGE, which is not part of the project.
"""

import argparse
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont
from scipy import ndimage
from training.scenes import draw_scene

import cenn
from cenn.typing import Image

ROOT = Path(__file__).parents[1]
SAMPLE_DIRECTORY, OUTPUT_DIRECTORY = ROOT / "datasets" / "samples", ROOT / "docs" / "images"
HEIGHT, GAP = 340, 6
MODELS = "multilayer", "fine", "second-order", "first-order", "classic"
SCENE_SEED = 9  # No model was trained on this scene.
SCAN_TEXT = """Each cell hears only its
neighbours, and all of them
share one template. Yet a
wave can cross the grid."""


def detect_edges_uint8(image: Image, model: str = "multilayer") -> Image:
    return np.uint8(255 * cenn.detect_edges(image, model) + 0.5)


def make_synthetic_scan() -> Image:
    """Return an image of printed text with noise and uneven illumination."""
    page = PIL.Image.new("L", (256, 150))
    canvas = ImageDraw.Draw(page)
    canvas.text((12, 10), "Cellular networks", 255, ImageFont.load_default(26))
    canvas.text((12, 50), SCAN_TEXT, 255, ImageFont.load_default(15))
    text_coverage = ndimage.gaussian_filter(
        np.asarray(page.rotate(1, PIL.Image.Resampling.BICUBIC)) / 255, 0.5
    )
    noise = np.random.default_rng(0).normal(0, 6, text_coverage.shape)
    return np.uint8((np.linspace(140, 230, 256) * (1 - 0.85 * text_coverage) + noise).clip(0, 255))


def add_margin(image: Image, height: int | None = None) -> Image:
    panel = PIL.Image.fromarray(image).convert("RGB")
    if height:
        panel = panel.resize((round(panel.width * height / panel.height), height))
    return np.pad(panel, [(0, GAP), (0, GAP), (0, 0)], constant_values=255)


def add_title(column: Image, title: str) -> Image:
    bar = PIL.Image.new("RGB", (column.shape[1], 30), "white")
    ImageDraw.Draw(bar).text((2, 2), title, "black", ImageFont.load_default(20))
    return np.vstack([bar, column])


def save_figure(columns: list[Image], name: str) -> None:
    figure = PIL.Image.fromarray(np.hstack(columns)[:-GAP, :-GAP])
    figure.save(OUTPUT_DIRECTORY / name, quality=85, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("large_image", type=Path)
    paths = (
        parser.parse_args().large_image,
        SAMPLE_DIRECTORY / "astronaut.jpg",
        SAMPLE_DIRECTORY / "coffee.jpg",
    )
    inputs = list(map(cenn.read_image, paths))
    columns = [
        [add_margin(part, HEIGHT) for part in (image, detect_edges_uint8(image))]
        for image in inputs
    ]
    save_figure(list(map(np.vstack, columns)), "edges.jpg")

    images = inputs[1][10:266, 96:352], draw_scene(SCENE_SEED)[..., :3], make_synthetic_scan()
    results = {
        model: [255 - detect_edges_uint8(image, model) for image in images] for model in MODELS
    }
    panels = {"": images} | results
    save_figure(
        [add_title(np.vstack(list(map(add_margin, panels[name]))), name) for name in panels],
        "models.jpg",
    )


if __name__ == "__main__":
    main()
