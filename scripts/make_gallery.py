"""Rebuild docs/gallery.md and its images: one template per family, then each example program.

An example is a file NAME.py in scripts/gallery that saves NAME.png. Its docstring holds its title
and its description.
"""

import contextlib
import runpy
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import cenn
from cenn.files.plots import open_figure
from cenn.templates import load_families
from cenn.typing import Cells

ROOT = Path(__file__).resolve().parents[1]
SIZE = 96


def render_text(text: str) -> Cells:
    page = Image.new("1", (SIZE, SIZE), "white")
    font, centre = ImageFont.load_default(44), (SIZE / 2, SIZE / 2)
    ImageDraw.Draw(page).multiline_text(centre, text, 0, font, "mm", spacing=0, stroke_width=1)
    return cenn.to_cells(np.asarray(page))


def make_examples() -> dict[str, tuple[str, list[Cells]]]:
    """Return a template name and its images (input, then any initial state) for each family."""
    with Image.open(ROOT / "datasets/samples/camera.jpg") as image:
        grey_cells = cenn.to_cells(np.asarray(image.resize((SIZE, SIZE), Image.Resampling.LANCZOS)))
    rng = np.random.default_rng(0)
    letters, uniform_noise = render_text("AB8\nog%"), rng.random(grey_cells.shape)
    salt_and_pepper = np.select(
        [uniform_noise < 0.04, uniform_noise > 0.96], [1, -1], grey_cells
    ).astype(np.float32)
    stripes = np.where(np.indices(grey_cells.shape).sum(0) % 12 < 6, 1, -1)
    return {
        "edges": ("edge", [letters]),
        "logic": ("difference", [letters, stripes]),
        "morphology": ("dilate8", [letters]),
        "shifts": ("shift_se", [letters[4:20, 10:26]]),
        "patterns": ("point_remove", [np.where(uniform_noise < 0.02, 1, letters)]),
        "skeletons": ("skeleton", [letters]),
        "connectivity": ("hole_fill", [letters]),
        "components": ("ccd_horizontal", [letters]),
        "shadows": ("shadow_diagonal", [render_text("o")]),
        "filters": ("horizontal_gradient", [grey_cells]),
        "diffusion": ("diffusion", [grey_cells]),
        "halftones": ("halftone_5", [grey_cells]),
        "nonlinear": ("median", [salt_and_pepper]),
    }


def draw_images(path: Path, panels: dict[str, Cells]) -> None:
    with open_figure(path, 1.5 * len(panels), 1.7) as figure:
        for axes, title in zip(figure.subplots(1, len(panels)), panels, strict=True):
            axes.imshow(panels[title], "gray_r", vmin=-1, vmax=1, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
            axes.set_title(title, fontsize=9)


def draw_waves(path: Path, grey_cells: Cells) -> None:
    spots = np.full_like(grey_cells, -1)
    spots[24:30, 24:30] = spots[60:66, 66:72] = 1
    panels = {}
    for title, u, names in [
        ("input", grey_cells, ["spiral_waves", "turing_patterns"]),
        ("another input", spots, ["autowaves"]),
    ]:
        panels[title] = u
        panels |= {
            name: cenn.simulate(cenn.load_template(name), u).output[..., 0] for name in names
        }
    draw_images(path, panels)


def draw_orbits(path: Path) -> None:
    end_times = {"two_cell_oscillator": 30, "three_cell_chaos": 300}
    with open_figure(path, 5, 2.5) as figure:
        for axes, (name, t_end) in zip(figure.subplots(1, 2), end_times.items(), strict=True):
            frames = cenn.transient(cenn.load_template(name), [[0.1]], np.arange(0, t_end, 0.05))
            orbit = np.array([frame.state[0, 0] for frame in frames])
            axes.plot(orbit[:, 0], orbit[:, 1], color="black", linewidth=0.4)
            axes.set(xlabel="state of layer 0", ylabel="state of layer 1")
            axes.set_title(name, fontsize=9)


def run_example(path: Path) -> list[str]:
    """Run the example at `path`, which saves its image, and return the lines of its section."""
    with contextlib.chdir(ROOT / "docs/images/gallery"):
        runpy.run_path(str(path))
    _, docstring, code = path.read_text(encoding="utf-8").split('"""', 2)
    title, description = docstring.split("\n\n", 1)
    image = f"![{title}](images/gallery/{path.stem}.png)"
    return [f"\n## {title}\n", description, f"{image}\n", f"```python\n{code.strip()}\n```"]


def main() -> None:
    page = ["# Template gallery\n", "Made by `python scripts/make_gallery.py`."]
    examples_by_family = make_examples()
    for family in load_families():
        image_path = f"images/gallery/{family}.png"
        name, images = examples_by_family.get(family, (family, []))
        if family == "waves":
            draw_waves(ROOT / "docs" / image_path, examples_by_family["diffusion"][1][0])
        elif family == "oscillators":
            draw_orbits(ROOT / "docs" / image_path)
        else:
            output = cenn.simulate(cenn.load_template(name), *images).output
            input_panels = dict(zip(["input", "second image"], images, strict=False))
            draw_images(ROOT / "docs" / image_path, input_panels | {name: output})
        page += [f"\n## {family.capitalize()}\n", f"![{name}]({image_path})\n"]
        page += ["| Name | What it does |", "|---|---|"]
        page += [
            f"| `{template_name}` | {entry['description']} |"
            for template_name, entry in load_families()[family].items()
        ]
    for path in sorted(ROOT.glob("scripts/gallery/*.py")):
        page += run_example(path)
    (ROOT / "docs/gallery.md").write_text("\n".join(page) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
