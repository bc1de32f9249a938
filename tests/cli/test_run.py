import numpy as np
import pytest
from PIL import Image, ImageSequence
from scipy import ndimage

from cenn import Template, load_template, simulate, template_names, to_cells, to_image


def save_mask(path, black):
    Image.fromarray(~black).save(path)
    return path


def read_black_pixels(path):
    return np.asarray(Image.open(path).convert("L")) < 128


@pytest.fixture
def shapes(rng):
    return rng.random((30, 40)) < 0.45


@pytest.fixture
def image(tmp_path, shapes):
    return save_mask(tmp_path / "shapes.png", shapes)


def test_chain_accepts_name_and_file(cli, tmp_path, image, shapes):
    load_template("erode4").save(tmp_path / "mine.json")
    assert cli("run", f"hole_fill,{tmp_path}/mine.json", image, "-o", tmp_path / "out").status == 0
    expected = ndimage.binary_erosion(ndimage.binary_fill_holes(shapes))
    assert np.array_equal(read_black_pixels(tmp_path / "out/shapes.png"), expected)


def test_repeat_preserves_frozen_cells(cli, tmp_path, image, shapes):
    frozen_cells = np.indices(shapes.shape)[0] < 5
    mask = save_mask(tmp_path / "mask.png", frozen_cells)
    cli("run", "fill_white", image, "-o", tmp_path / "out", "--repeat", "--frozen", mask)
    assert np.array_equal(read_black_pixels(tmp_path / "out/shapes.png"), shapes & frozen_cells)


def test_state_option_is_required_validated_and_applied(cli, tmp_path, image, shapes):
    missing = cli("run", "and", image, "-o", tmp_path / "out")
    assert missing.status == 2 and "--state" in missing.err
    small = save_mask(tmp_path / "small.png", shapes[:9])
    mismatch = cli("run", "and", image, "-o", tmp_path / "out", "--state", small)
    assert mismatch.status == 1 and "40×9" in mismatch.err
    cli("run", "and", image, "-o", tmp_path / "out", "--state", save_mask(small, shapes[::-1]))
    assert np.array_equal(read_black_pixels(tmp_path / "out/shapes.png"), shapes & shapes[::-1])


@pytest.mark.parametrize("name", ["hole_fill", "hole_fill,copy", "saved.json"])
def test_grey_image_is_thresholded_for_binary_template(cli, tmp_path, monkeypatch, rng, name):
    monkeypatch.chdir(tmp_path)
    load_template("hole_fill").save("saved.json")
    Image.fromarray(grey := rng.integers(0, 256, (30, 40), np.uint8)).save("grey.png")
    assert "1 thresholded at mid-grey" in cli("run", name, "grey.png", "-o", "a.png").err
    assert np.array_equal(read_black_pixels("a.png"), ndimage.binary_fill_holes(grey < 128))
    Image.open("a.png").convert("RGB").save("binary.png")
    assert "thresholded" not in cli("run", name, "binary.png", "-o", "b.png").err
    assert "thresholded" not in cli("run", "copy,hole_fill", "grey.png", "-o", "c.png").err


def test_timeout_and_divergence_are_reported(cli, tmp_path, image):
    Template([[2, 2, -2]], 0, 0, boundary=0, initial="input").save(cycle := tmp_path / "cycle.json")
    assert "did not settle" in cli("run", cycle, image, "-o", tmp_path / "a", "--max-time", 20).err
    diverged = cli("run", cycle, image, "-o", tmp_path / "b", "--dt", 9)
    assert diverged.status == 1 and "diverged" in diverged.err
    assert not (tmp_path / "b/shapes.png").exists()


@pytest.mark.parametrize("name", ["hole_fill", "dilate4,dilate4,not"])
def test_animation_has_several_frames_and_ends_with_output(cli, tmp_path, image, name):
    assert cli("run", name, image, "-o", tmp_path / "out", "--animate").status == 0
    with Image.open(tmp_path / "out/shapes.gif") as gif:
        frames = [np.asarray(frame.convert("L")) for frame in ImageSequence.Iterator(gif)]
    assert len(frames) > 3
    assert np.array_equal(frames[-1], Image.open(tmp_path / "out/shapes.png"))


def test_coupled_layers_are_simulated_animated_and_plotted(cli, tmp_path, image, shapes):
    options = "--t-end", 6, "--layer", 1, "--animate", "--plot", tmp_path / "plot.svg"
    assert cli("run", "spiral_waves", image, "-o", tmp_path / "out", *options).status == 0
    expected = simulate(load_template("spiral_waves"), to_cells(~shapes), t_end=6).output[..., 1]
    assert np.array_equal(Image.open(tmp_path / "out/shapes.png"), to_image(expected))
    with Image.open(tmp_path / "out/shapes.gif") as gif:
        assert gif.n_frames > 20
    assert "cell 15, 20, 1" in (tmp_path / "plot.svg").read_text()
    assert (
        "--layer must be from 0 to 1, but got 2"
        in cli("run", "spiral_waves", image, "-o", tmp_path, "--layer", 2).err
    )
    assert "cannot be chained" in cli("run", "not,spiral_waves", image, "-o", tmp_path).err


def test_resume_compares_template_weights_and_options(cli, tmp_path, image):
    load_template("erode4").save(template_path := tmp_path / "mine.json")
    command = "run", template_path, image, "-o", tmp_path / "out"
    cli(*command)
    assert "already done" in cli(*command, "--resume").err
    assert "--dt" in cli(*command, "--resume", "--dt", 0.5).err
    load_template("dilate4").save(template_path)
    assert "the template" in cli(*command, "--resume").err


def test_plot_shows_selected_cells_and_never_overwrites_input(cli, tmp_path, image):
    command = "run", "hole_fill", image, "-o", tmp_path / "out", "--overwrite", "--plot"
    assert cli(*command, tmp_path / "plot.svg", "--cell", "3,4").status == 0
    assert all(text in (tmp_path / "plot.svg").read_text() for text in ("cell 3, 4", "energy"))
    assert "is an input" in cli(*command, image).err
    assert "no cell (99, 0)" in cli(*command, tmp_path / "plot.svg", "--cell", "99,0").err


def test_templates_command_lists_shows_and_saves(cli, tmp_path):
    assert set(template_names()) <= set(cli("templates").out.split())
    text = cli("templates", "hole_fill", "--save", tmp_path / "copy.json").out
    assert "1  3  1" in text and "Completely stable" in text
    assert load_template(tmp_path / "copy.json") == load_template("hole_fill")
    assert cli("templates", "edge", "--save", tmp_path / "copy.json").status == 2
    assert "repeated until unchanged" in cli("templates", "skeleton").out
    assert "f(u[p] - x)" in cli("templates", "median").out
    assert "A from layer 1 to layer 0" in cli("templates", "autowaves").out
