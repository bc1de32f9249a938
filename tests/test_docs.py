"""Run every `sh` and `python` example in the docs on small synthetic data sets."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import cenn
from cenn.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BSDS_DIRECTORY = "BSR/BSDS500/data"
# These options are appended to the examples that would otherwise train for minutes.
SHORT_RUN_OPTIONS = {
    "train": ["--minutes", "0.01"],
    "classify train": ["--epochs", "1", "--network", "dense"],
}


def find_examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def iter_commands(block):
    """Yield the arguments of each `cenn` command in `block`, except `fetch` (tested separately)."""
    for line in re.split(r"\n|&&", block):
        program, *arguments = shlex.split(line.partition(" > ")[0], comments=True) or [""]
        if Path(program).name == "cenn" and arguments[0] != "fetch":
            matches = (
                options
                for name, options in SHORT_RUN_OPTIONS.items()
                if line.startswith(f"cenn {name} ")
            )
            yield arguments + next(matches, [])


def write_synthetic_data(page, rng):
    def write_images(directories, name, image):
        for directory in directories.split():
            cenn.write_image(f"{directory}/{name}.png", image.astype(np.uint8))

    shutil.copytree(ROOT / "datasets", "datasets")
    for index in range(8):
        shapes = ndimage.gaussian_filter(rng.normal(size=(48, 64)), 3) > 0
        eroded = ndimage.binary_erosion(shapes)
        rgb_image = 80 + 90 * shapes[..., None] + rng.uniform(0, 20, (48, 64, 3))
        image_directory = f"photos/{index % 2}" if page.stem == "classifying" else "photos"
        write_images(
            f"{image_directory} new more-photos {BSDS_DIRECTORY}/images/test", index, rgb_image
        )
        write_images(
            f"lines theirs others {BSDS_DIRECTORY}/groundTruth/test", index, 255 * (shapes ^ eroded)
        )
        write_images("inputs fresh", index, 255 * ~shapes)
        write_images("targets", index, 255 * ~eroded)
    shutil.copytree("photos", "cifar-10-batches-bin")
    rows = [
        f"{2000 + n // 12}-{n % 12 + 1:02},{n + n % 4},{n % 7},{n % 5},{'NS'[n % 2]}"
        for n in range(80)
    ]
    for name in "sales.csv", "air.csv":
        Path(name).write_text("\n".join(["month,Revenue,pm2.5,TEMP,wind", *rows]))


@pytest.mark.parametrize("page", list(filter(find_examples, PAGES)), ids=lambda page: page.name)
def test_documented_examples_succeed(page, cli, rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_synthetic_data(page, rng)
    namespace = {"__name__": "example"}
    for language, block in find_examples(page):
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
            continue
        for arguments in iter_commands(block):
            result = cli(*arguments)
            assert result.status == 0, (arguments, result.err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_reference_and_gallery_list_every_public_name():
    reference, gallery = (
        (ROOT / "docs" / f"{n}.md").read_text("utf-8") for n in ("reference", "gallery")
    )
    assert [name for name in cenn.__all__ if f"`{name}`" not in reference] == []
    assert [name for name in COMMANDS if f"`cenn {name} " not in reference] == []
    assert [name for name in cenn.template_names() if f"`{name}`" not in gallery] == []
