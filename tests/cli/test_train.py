import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.draw import disk
from skimage.morphology import dilation, thin
from skimage.segmentation import find_boundaries

import cenn
from cenn.edges import load_model
from cenn.network import load_network, save_network
from deep.cellular.examples import Examples
from deep.cellular.training import train_edges
from deep.cellular.training_loop import get_checkpoint_path


def make_disc_image(seed):
    """Return an image with a red disc and a green distractor, and the red disc's boundary."""
    rng = np.random.default_rng(seed)
    image, target = rng.integers(110, 130, (56, 64, 3), np.uint8), np.zeros((56, 64), bool)
    image[disk(rng.uniform(14, 42, 2), 11, shape=target.shape)] = 60, 160, 60
    target[disk(rng.uniform(20, 36, 2), 12)] = True
    image[target] = 220, 70, 70
    return image, find_boundaries(target)


def write_pairs(images, targets, seeds):
    for seed in seeds:
        for directory, pixels in zip((images, targets), make_disc_image(seed), strict=True):
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / f"{seed}.png")
    return images, targets


def parse_scores(result, name="ODS"):
    return [float(line.split(name)[1][:7]) for line in result.err.splitlines() if "%" in line]


@pytest.fixture
def directories(tmp_path):
    return write_pairs(tmp_path / "images", tmp_path / "targets", range(6))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "new" / "discs.safetensors"


def test_training_learns_custom_edges_and_saves_best_network(cli, directories, output):
    result = cli("train", *directories, "-o", output, "--steps", 80)
    assert result.status == 0
    scores = parse_scores(result, "Dice")
    assert len(scores) > 1
    assert load_network(output).notes["validation_dice"] == max(scores)
    assert sorted(output.parent.iterdir()) == [output.with_name("discs-held-out.png"), output]
    image, outline = make_disc_image(100)
    prediction = cenn.detect_edges(image, output, binary=True) > 0
    assert prediction.sum() > 50
    assert dilation(outline)[prediction].mean() > 0.9
    mask = cenn.detect_edges(image, output, mask=True) > 0
    assert 2 * (mask & outline).sum() / (mask.sum() + outline.sum()) > 0.8

    image, outline = make_disc_image(0)  # This is the validation image.
    evaluated = cenn.score_edges([cenn.detect_edges(image, output)], [outline])
    assert round(evaluated.ods, 4) == load_network(output).notes["validation_ods"]


def test_no_turns_learns_oriented_single_pixel_lines(cli, tmp_path, output):
    def make_hatched_image(seed):
        rng, (rows, columns) = np.random.default_rng(seed), np.indices((32, 32))
        falling, rising = (rng.random(64) < 0.3) & (np.arange(64) % 3 == 0), rng.random(64) < 0.1
        target = falling[rows - columns]
        return np.uint8(200 - 120 * (target | rising[rows + columns])), target

    for seed in range(8):
        for directory, pixels in zip(("images", "lines"), make_hatched_image(seed), strict=True):
            (tmp_path / directory).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / directory / f"{seed}.png")
    directories = tmp_path / "images", tmp_path / "lines"
    assert cli("train", *directories, "-o", output, "--steps", 100, "--no-turns").status == 0
    image, target = make_hatched_image(100)
    prediction = cenn.detect_edges(image, output, thin=False) > 0.5
    assert (prediction & target).sum() > 0.85 * (prediction | target).sum()


def make_cell_image(seed):
    """Return a noisy image of Voronoi cells with dark walls of varying width, and a wall mask."""
    rng, coordinates = np.random.default_rng(seed), np.indices((64, 64)).reshape(2, -1).T
    centres = np.indices((4, 4)).reshape(2, -1).T * 16 + rng.uniform(3, 13, (16, 2))
    cells = KDTree(centres).query(coordinates)[1].reshape(64, 64)
    widths = 1 + 8 * ndimage.gaussian_filter(rng.normal(size=(64, 64)), 5)
    walls = ndimage.distance_transform_edt(~find_boundaries(cells)) <= widths.clip(0)
    intensities = rng.uniform(140, 200, 16)[cells] - 70 * ndimage.gaussian_filter(1.0 * walls, 1)
    return np.uint8(intensities + rng.uniform(-25, 25, (64, 64))), walls


def test_training_on_tiff_stacks_yields_closed_contours(cli, tmp_path, output):
    images, walls = map(np.stack, zip(*map(make_cell_image, range(8)), strict=True))
    tifffile.imwrite(volume := tmp_path / "volume.tif", images)
    tifffile.imwrite(labels := tmp_path / "labels.tif", np.uint8(255 * ~walls))
    assert cli("train", volume, labels, "-o", output, "--steps", 50, "--marks", "dark").status == 0
    closed_count = 0
    for image, target in map(make_cell_image, range(100, 110)):
        prediction, _ = ndimage.label(cenn.detect_edges(image, output, binary=True) == 0)
        cells, _ = ndimage.label(~target)
        large_cells = np.flatnonzero(np.bincount(cells.ravel()) > 30)[1:]
        closed_count += len(
            {np.bincount(prediction[cells == cell]).argmax() for cell in large_cells}
        )
    assert closed_count >= 0.9 * 10 * 16
    assert load_network(output).region_threshold is not None
    images, walls = zip(*map(make_cell_image, range(100, 110)), strict=True)
    regions = [cenn.segment_image(image, output) for image in images]
    cells, interiors = [ndimage.label(~wall)[0] for wall in walls], [~wall for wall in walls]
    assert cenn.score_regions(regions, cells, within=interiors).object_f > 0.9


def test_fine_tuning_never_scores_below_initial_model(cli, directories, output):
    for seed in range(6):
        Image.fromarray(thin(make_disc_image(seed)[1])).save(directories[1] / f"{seed}.png")
    result = cli("train", *directories, "-o", output, "--minutes", 0.002, "--from", "multilayer")
    initial_score, *later_scores = parse_scores(result)
    image, outline = make_disc_image(0)  # This is the validation image.
    bundled_score = cenn.score_edges([cenn.detect_edges(image, "multilayer")], [thin(outline)])
    assert initial_score == round(bundled_score.ods, 4)
    assert later_scores
    assert load_network(output).notes["validation_ods"] >= initial_score


def test_resumed_training_matches_uninterrupted_training(
    cli, directories, output, tmp_path, monkeypatch
):
    def raise_interrupt(progress):
        if progress.steps == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr("deep.cellular.training_loop.SECONDS_PER_CHECKPOINT", -1)
    examples = Examples.read(*directories)
    with pytest.raises(KeyboardInterrupt):
        train_edges(examples, output, steps=6, on_step=raise_interrupt)
    assert get_checkpoint_path(output).exists()
    command = "train", *directories, "-o", output, "--steps", 6
    assert "--resume" in cli(*command).err
    for modification in ["--holdout", 3], ["--seed", 1], ["--no-turns"], ["--no-recolour"]:
        assert modification[0] in cli(*command, "--resume", *modification).err
    assert "differs in --from" in cli(*command, "--resume", "--from", "multilayer").err
    assert cli(*command, "--resume").status == 0
    train_edges(examples, uninterrupted := tmp_path / "uninterrupted.safetensors", steps=6)
    assert load_network(output).notes["steps"] == 6
    assert load_network(output).stages == load_network(uninterrupted).stages


def test_holdout_uses_val_split_and_never_reads_test_split(tmp_path):
    for split, seeds in {"train": range(4), "val": range(4, 7), "test": [7]}.items():
        write_pairs(tmp_path / "images" / split, tmp_path / "groundTruth" / split, seeds)
    (tmp_path / "images" / "test" / "7.png").write_text("unreadable")
    examples = Examples.read(tmp_path, tmp_path, holdout=2)
    assert (len(examples.training), examples.held_out_names) == (5, ["4", "5"])


def test_single_pair_trains_without_holdout(cli, tmp_path, output):
    directories = write_pairs(tmp_path / "images", tmp_path / "targets", [0])
    result = cli("train", *directories, "-o", output, "--steps", 1)
    assert result.status == 0
    assert "held out" not in result.err


@pytest.mark.parametrize(
    ("modification", "message"),
    [(np.zeros_like, "no edges"), (np.transpose, "is 56×64")],
)
def test_invalid_targets_are_reported(cli, directories, output, modification, message):
    for path in directories[1].iterdir():
        Image.fromarray(modification(np.array(Image.open(path)))).save(path)
    result = cli("train", *directories, "-o", output, "--steps", 1)
    assert result.status == 1
    assert message in result.err
    assert not output.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--minutes", "0"], "above 0"),
        (["--minutes", "nan"], "above 0"),
        (["--minutes", "1", "--steps", "1"], "either"),
        (["--holdout", "6"], "from 1 to 5"),
        (["--from", "classic"], "single template"),
        (["-o", "net.json"], ".safetensors"),
    ],
)
def test_invalid_options_are_reported(cli, directories, output, options, message):
    result = cli("train", *directories, "-o", output, *options)
    assert result.status == 2
    assert message in result.err


def test_existing_output_requires_overwrite(cli, directories, output):
    output.parent.mkdir()
    output.write_text("existing")
    for options in [], ["--resume"]:
        assert "--overwrite" in cli("train", *directories, "-o", output, *options).err
    assert output.read_text() == "existing"
    command = "train", *directories, "-o", output, "--steps", 1, "--overwrite"
    assert cli(*command).status == 0
    assert cli(*command, "--from", output).status == 0


def test_stopped_run_in_place_resumes_like_uninterrupted_run(cli, directories, output, tmp_path):
    examples, completed_steps = Examples.read(*directories), []
    save_network(load_model("fine"), output)
    progress = train_edges(
        examples,
        output,
        steps=12,
        start=output,
        on_step=completed_steps.append,
        should_stop=lambda: len(completed_steps) == 7,
    )
    assert progress.done < 1 and load_network(output).notes["steps"] == progress.steps == 8
    with pytest.raises(cenn.CennError, match="resume=True"):
        train_edges(examples, output, steps=12)
    result = cli("train", *directories, "-o", output, "--from", output, "--steps", 12, "--resume")
    assert result.status == 0
    assert f"initial network's Dice was {progress.scores[0][1]:.4f}." in result.err
    train_edges(examples, uninterrupted := tmp_path / "uninterrupted.safetensors", steps=12)
    assert load_network(output).stages == load_network(uninterrupted).stages


def test_holdout_shares_no_image_with_training_set(tmp_path):
    directories = write_pairs(tmp_path / "images", tmp_path / "targets", range(4))
    for path in list(tmp_path.glob("*/*.png")):
        Image.open(path).save(path.with_name(f"1{path.stem}.tif"))
    examples = Examples.read(*directories)
    assert (len(examples.training), examples.held_out_names) == (6, ["0", "10"])


def test_initial_network_that_detects_nothing_scores_zero(cli, tmp_path, output):
    directories = write_pairs(tmp_path / "images", tmp_path / "targets", range(2))
    for seed in range(2):
        mask = np.hypot(*np.indices((56, 64)) - 28) < 12 + seed
        image = np.uint8(100 + 40 * ndimage.gaussian_filter(1.0 * mask, 8))
        for directory, pixels in zip(directories, (image, mask), strict=True):
            Image.fromarray(pixels).save(directory / f"{seed}.png")
    result = cli("train", *directories, "-o", output, "--steps", 2)
    assert result.status == 0
    assert parse_scores(result, "Dice")[0] == 0


IS_LABELLED = (np.indices((56, 64)) // 8 % 2).all(axis=0)  # Squares on a quarter of the pixels.


def write_scribbles(directories, ignored_value, classes=(0, 1)):
    """Label `IS_LABELLED` in each target but the last, and ignore all other pixels."""
    for seed in range(6):
        labels = np.uint8(dilation(make_disc_image(seed)[1]))
        is_labelled = np.isin(labels, classes) & IS_LABELLED & (seed < 5)
        labels[~is_labelled] = ignored_value
        Image.fromarray(labels).save(directories[1] / f"{seed}.png")
    return "--marks", 1, "--ignore-class", ignored_value


def test_ignored_pixels_are_neither_learned_nor_scored(cli, directories, output):
    options = write_scribbles(directories, 255)
    result = cli("train", *directories, "-o", output, "--steps", 30, *options)
    assert result.status == 0 and "Training on 4 images" in result.err
    image, outline = make_disc_image(0)  # This is the validation image.
    mask = cenn.detect_edges(image, output, mask=True) > 0
    mask, labelled_outline = mask[IS_LABELLED], dilation(outline)[IS_LABELLED]
    dice = 2 * (mask & labelled_outline).sum() / (mask.sum() + labelled_outline.sum())
    assert load_network(output).notes["validation_dice"] == pytest.approx(dice, abs=1e-3)
    assert cenn.detect_edges(image, output, thin=False)[outline & ~IS_LABELLED].mean() > 0.7
    assert load_network(output).region_threshold is not None


@pytest.mark.parametrize("classes", [(0,), (1,), ()])
def test_labels_without_both_classes_are_refused(cli, directories, output, classes):
    options = write_scribbles(directories, 255, classes)
    result = cli("train", *directories, "-o", output, "--steps", 1, *options)
    assert result.status and not output.exists()
    assert "Draw" in result.err and "background" in result.err
