import numpy as np
import pytest
from PIL import Image

import cenn
from cenn.learning import learn_edge_model
from tests.convergence.tasks import WAVES, count_wrong_cells, make_scene, mask_to_cells


def write_images(directory, images, suffix=".png", **options):
    directory.mkdir(exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index}{suffix}", **options)
    return directory


@pytest.fixture
def hole_fill_directories(rng, tmp_path):
    inputs, targets = WAVES["hole filling"].sample_pairs(rng)
    directories = zip(("in", "targets"), (inputs, targets), strict=True)
    return [
        write_images(tmp_path / name, map(cenn.to_image, images)) for name, images in directories
    ]


def test_saved_template_reproduces_targets(cli, hole_fill_directories, tmp_path):
    template_path, plot = tmp_path / "holes.json", tmp_path / "holes.png"
    result = cli("learn", *hole_fill_directories, "-o", template_path, "--plot", plot)
    assert result.status == 0
    assert "Converged" in result.err
    assert cenn.read_image(plot).std() > 0
    assert (
        cli("run", template_path, hole_fill_directories[0], "-o", tmp_path / "outputs").status == 0
    )
    for target_path in hole_fill_directories[1].iterdir():
        actual = cenn.read_image(tmp_path / "outputs" / target_path.name)
        np.testing.assert_array_equal(actual, cenn.read_image(target_path))


@pytest.mark.parametrize(("white", "suffix"), [(1, ".png"), (2, ".png"), (255, ".jpg")])
def test_binary_and_jpeg_targets_are_accepted(cli, rng, tmp_path, white, suffix):
    inputs, targets = WAVES["shadow"].sample_pairs(rng)
    masks = [np.uint8(white) * (target < 0) for target in targets]
    directories = write_images(tmp_path / "in", map(cenn.to_image, inputs)), tmp_path / "targets"
    write_images(directories[1], masks, suffix, quality=90)
    assert cli("learn", *directories, "-o", tmp_path / "t.json").status == 0
    assert count_wrong_cells(cenn.load_template(tmp_path / "t.json"), inputs, targets) == 0


def test_marks_and_ignore_class_select_template_targets(cli, rng, tmp_path):
    inputs, targets = WAVES["shadow"].sample_pairs(rng)
    labels = [np.where(target < 0, np.uint8(2), np.uint8(1)) for target in targets]
    for plane in labels:
        plane[3:8] = 0
    directories = (
        write_images(tmp_path / "in", map(cenn.to_image, inputs)),
        write_images(tmp_path / "targets", labels),
    )
    command = ("learn", *directories, "-o", tmp_path / "t.json", "--marks", 2)
    assert cli(*command, "--ignore-class", 0).status == 0
    assert count_wrong_cells(cenn.load_template(tmp_path / "t.json"), inputs, targets) == 0


@pytest.mark.parametrize(("noise", "status"), [(0, 0), (10, 0), (None, 1)])
def test_grey_targets_succeed_if_fit_is_better_than_constant(cli, rng, tmp_path, noise, status):
    images = rng.integers(0, 256, (2, 16, 16), np.uint8)
    targets = 64 + images // 2 + rng.integers(0, (noise or 0) + 1, images.shape, np.uint8)
    directories = write_images(tmp_path / "in", images), write_images(tmp_path / "targets", targets)
    # One epoch of the plain rule evaluates only its random initial weights.
    options = ["--rule", "plain", "--epochs", 1] if noise is None else ["--no-feedback"]
    result = cli("learn", *directories, "-o", tmp_path / "t.json", *options)
    assert result.status == status and ("RMSE" in result.err) == (noise != 0)


def test_edge_detector_learns_nothing_from_ignored_pixels(rng):
    image, ground_truth = make_scene(rng)
    valid_mask = np.indices(ground_truth.shape)[1] < ground_truth.shape[1] // 2
    fits = [
        learn_edge_model([image], [mask], within=[valid_mask], epochs=3)[1]
        for mask in (ground_truth, ground_truth | ~valid_mask)
    ]
    assert np.array_equal(fits[0].template.B, fits[1].template.B) and fits[0].template.B.any()


def test_states_option_sets_initial_states(cli, rng, tmp_path):
    first, second = rng.random((2, 2, 16, 16)) < 0.5
    arrays = {
        "in": mask_to_cells(first),
        "targets": mask_to_cells(first & second),
        "states": mask_to_cells(second),
    }
    *directories, state_directory = (
        write_images(tmp_path / n, map(cenn.to_image, a)) for n, a in arrays.items()
    )
    assert (
        cli("learn", *directories, "--states", state_directory, "-o", tmp_path / "t.json").status
        == 0
    )
    assert (
        count_wrong_cells(cenn.load_template(tmp_path / "t.json"), *map(list, arrays.values())) == 0
    )


def test_held_out_error_is_reported_by_default(cli, tmp_path):
    messages = ""
    for index in range(5):  # Only this pair has a black target, and once it is the held-out one.
        inputs, targets = -np.ones((2, 5, 6, 6))
        inputs[:, 2, 2] = inputs[index, 2, 3] = targets[index, 2, 2] = 1
        directories = [
            write_images(tmp_path / name, map(cenn.to_image, images))
            for name, images in (("in", inputs), ("targets", targets))
        ]
        result = cli("learn", *directories, "-o", tmp_path / "t.json", "--overwrite")
        assert result.status == 0, result.err
        assert count_wrong_cells(cenn.load_template(tmp_path / "t.json"), inputs, targets) == 0
        messages += result.err
    assert "held-out pairs it gets 1 of 36 cells wrong" in messages
    assert "held-out pairs it gets 0 of 36 cells wrong" in messages


def test_learning_options_reach_the_template(cli, hole_fill_directories, tmp_path):
    command = "learn", *hole_fill_directories, "--overwrite", "-o", tmp_path / "t.json"
    result = cli(*command, "--weight-bits", 4, "--validation-pairs", *hole_fill_directories)
    assert result.status == 0
    assert "held-out pairs it gets 0 of" in result.err and "margin" in result.err
    assert cli(*command, "--rule", "evolution", "--duration", 2, "--epochs", 2).status == 1
    assert cenn.load_template(tmp_path / "t.json").duration == 2
    options = "--rule", "plain", "--start", "hole_fill", "--no-constrain-centre"
    assert "Converged by epoch 1" in cli(*command, *options).err


def test_non_convergence_is_reported(cli, hole_fill_directories, tmp_path):
    result = cli("learn", *hole_fill_directories, "-o", tmp_path / "t.json", "--no-feedback")
    assert result.status == 1 and "Did not converge" in result.err
    assert "cells wrong" in cenn.load_template(tmp_path / "t.json").description


@pytest.mark.parametrize("rule", ["plain", "lms"])
def test_learned_edge_detector_generalizes(cli, rng, tmp_path, rule):
    images, ground_truths = zip(*(make_scene(rng) for _ in range(3)), strict=True)
    uint16_images = [np.uint16(4095 * image[..., 1]) for image in images]
    directories = write_images(tmp_path / "in", uint16_images), tmp_path / "targets"
    write_images(directories[1], [~ground_truth for ground_truth in ground_truths[:2]], "_mask.png")
    model, options = tmp_path / "mine.json", ["--edges", "--rule", rule, "--epochs", 20]
    options += ["--marks", "dark"]
    assert cli("learn", *directories, "-o", model, "--edges", "--radius", 2).status == 2
    result = cli("learn", *directories, "-o", model, *options, "--range", 0, 4095, "--workers", 1)
    assert result.status == 0
    assert "Read 2 pairs" in result.err
    assert "left out 1" in result.err
    edges = cenn.detect_edges(uint16_images[2], model)
    assert cenn.score_edges([edges], ground_truths[2:], tolerance=0.03).ods > 0.6


def test_range_option_scales_high_bit_depth_inputs(cli, rng, tmp_path):
    values = rng.integers(0, 1000, (2, 16, 16), np.uint16)
    directories = (
        write_images(tmp_path / "in", values),
        write_images(tmp_path / "targets", values > 750),
    )
    assert cli("learn", *directories, "-o", tmp_path / "t.json", "--range", 0, 1000).status == 0
    template = cenn.load_template(tmp_path / "t.json")
    assert -template.z / template.B[1, 1] == pytest.approx(-0.5, abs=0.05)


def test_invalid_pairs_are_reported_before_training(cli, hole_fill_directories, tmp_path):
    write_images(hole_fill_directories[1], np.zeros((2, 5, 6), np.uint8))
    result = cli("learn", *hole_fill_directories, "-o", tmp_path / "t.json")
    assert result.status == 1
    assert "0.png is 6×5" in result.err
    assert "1.png is 6×5" in result.err
    (hole_fill_directories[0] / "3.png").unlink()
    assert (
        "3.png has no matching file"
        in cli("learn", *hole_fill_directories, "-o", tmp_path / "t.json").err
    )
    assert not (tmp_path / "t.json").exists()


def test_existing_output_and_inputs_are_not_overwritten(cli, hole_fill_directories, tmp_path):
    (tmp_path / "t.json").write_text("mine")
    assert cli("learn", *hole_fill_directories, "-o", tmp_path / "t.json").status == 2
    arguments = (
        "-o",
        tmp_path / "t.json",
        "--overwrite",
        "--plot",
        hole_fill_directories[0] / "0.png",
    )
    assert cli("learn", *hole_fill_directories, *arguments).status == 2
    assert (tmp_path / "t.json").read_text() == "mine"
