import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import deep
from deep.jobs.classification import Classifier, load_dataset


def write_stripe_images(directory, count, rng):
    """Write `count` noisy images of random size per class: horizontal and vertical stripes."""
    for name, transform in {"=horizontal": np.transpose, "vertical": np.asarray}.items():
        Path(directory, name).mkdir(parents=True)
        for index in range(count):
            size = rng.integers(16, 40)
            wave = np.sin(np.linspace(0, 20, size) + rng.uniform(0, 6))
            pixels = transform(128 + 80 * wave + rng.uniform(-40, 40, (size, size)))
            Image.fromarray(pixels.astype(np.uint8)).save(Path(directory, name, f"{index}.png"))


@pytest.fixture
def run_training(cli, tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    write_stripe_images("data/Train", 30, rng)
    write_stripe_images("data/test", 5, rng)
    return lambda *options: cli("classify", "train", "data", "--size", 16, *options)


@pytest.mark.parametrize("network", ["dense", "small", "residual"])
def test_trained_classifier_predicts_test_classes(cli, run_training, network):
    result = run_training("-o", "net.safetensors", "--network", network, "--epochs", 12, "--json")
    assert result.status == 0 and json.loads(result.out)["test_accuracy"] == 1
    assert [path.name for path in Path().glob("*net*")] == ["net.safetensors"]

    Path("data/test/broken.png").write_bytes(b"nothing")
    result = cli("classify", "predict", "net.safetensors", "data/test")
    assert result.status == 1 and "broken.png" in result.err and "10 images" in result.err
    labels = [row["class"] for row in csv.DictReader(result.out.splitlines())]
    assert labels == ["'=horizontal"] * 5 + ["vertical"] * 5


@pytest.fixture
def options(run_training, monkeypatch):
    """Interrupt a run with the output `resumed` after one epoch, and return its options."""

    def raise_interrupt(history):
        raise KeyboardInterrupt

    options = "--network", "small", "--epochs", 3, "-o"
    with monkeypatch.context() as patch:
        patch.setattr(deep.History, "format_last_epoch", raise_interrupt)
        assert run_training(*options, "resumed").status
    return options


def test_resumed_training_matches_uninterrupted_training(run_training, options):
    run_training(*options, "uninterrupted")
    assert "--resume" in run_training(*options, "resumed").err
    assert "epoch 1" not in run_training(*options, "resumed", "--resume").err
    for first, second in zip(
        *(deep.load(name).parameters() for name in ("uninterrupted", "resumed")), strict=True
    ):
        assert np.array_equal(first.value, second.value)


def test_resume_rejects_changed_options_and_images(run_training, options):
    def get_resume_error(*extra):
        result = run_training(*options, "resumed", "--resume", *extra)
        assert result.status == 2 and not Path("resumed").exists()
        return result.err

    for extra in "--seed 1", "--flip", "--epochs 4", "--size 17", "--network dense", "--range 0 99":
        assert extra.split()[0] + " (" in get_resume_error(*extra.split())
    first, second, temporary = (
        Path("data/Train", name) for name in ("=horizontal", "vertical", "spare")
    )
    for source, target in (first, temporary), (second, first), (temporary, second):
        source.rename(target)
    assert "the images" in get_resume_error()
    assert run_training(*options, "resumed", "--overwrite").status == 0


@pytest.mark.parametrize("has_provenance", [True, False])
def test_resume_rejects_renamed_classes(run_training, options, has_provenance):
    if not has_provenance:
        with safe_open("resumed.checkpoint", "numpy") as file:
            header = file.metadata()
        header["metadata"] = json.dumps({"classes": ["=horizontal", "vertical"], "size": 16})
        save_file(load_file("resumed.checkpoint"), "resumed.checkpoint", header)
    for split in "Train", "test":
        Path("data", split, "=horizontal").rename(Path("data", split, "wide"))
    result = run_training(*options, "resumed", "--resume")
    assert result.status == 2 and "the classes" in result.err


def test_high_bit_depth_images_use_model_intensity_range(cli, run_training):
    def predict_probability(model, image, *extra):
        result = cli("classify", "predict", model, image, "--json", *extra)
        return pytest.approx(json.loads(result.out)["images"][0]["probability"], abs=0.01)

    uint8_path, pixels = "8.png", np.tile(np.arange(10.0, 250, 5), (48, 1))
    Image.fromarray(np.uint8(pixels)).save(uint8_path)
    for name, white in ("12.png", 4095), ("odd.png", 2550), ("16.png", 65535):
        Image.fromarray(np.uint16(np.round(pixels * white / 255))).save(name)
    net = deep.Sequential(deep.GlobalAvgPool2d(), deep.Dense(3, 2))
    net[1].weight.value = [[0.003, 0]] * 3  # The probability increases with brightness.
    for name, extra in {
        "old": {},
        "inferred": {"range": None},
        "8-bit": {"range": None, "dtype_ranges": {}},
        "explicit": {"range": [0, 2550]},
    }.items():
        net.metadata = {"classes": ["a", "b"], "size": 16} | extra
        net.save(name)
    expected = predict_probability("inferred", uint8_path).expected
    assert (
        expected
        == predict_probability("inferred", "12.png")
        != predict_probability("old", "12.png").expected
    )
    assert expected == predict_probability("old", "16.png") and expected == predict_probability(
        "explicit", "odd.png"
    )
    assert expected == predict_probability("inferred", "odd.png", "--range", 0, 2550)
    assert "read as 0 to 4095" in cli("classify", "predict", "inferred", "12.png").err
    assert "stretched to the values" in cli("classify", "predict", "8-bit", "12.png").err
    run_training("-o", "net", "--network", "dense", "--epochs", 1, "--range", 0, 200)
    assert deep.load("net").metadata["range"] == [0, 200]


def test_invalid_arguments_are_rejected_without_writing(cli, run_training, rng):
    Path("kept").write_text("mine")
    assert "--overwrite" in run_training("-o", "kept").err
    assert (
        "would be overwritten" in run_training("-o", "data/Train/vertical/0.png", "--overwrite").err
    )
    assert run_training("-o", "net", "--network", "huge").status == 2
    assert "two or more classes" in cli("classify", "train", "data/test/vertical", "-o", "net").err
    Path("data/test/vertical").rename("data/test/other")
    assert "'other' has no training images" in run_training("-o", "net").err
    deep.Sequential(deep.Dense(1, 1)).save("foreign")
    assert "not a model from" in cli("classify", "predict", "foreign", "data").err
    assert Path("kept").read_text() == "mine" and not Path("net").exists()


def write_noise_images(rng, counts):
    """Write the number of noise images that `counts` gives for each directory below data."""
    for directory, count in counts.items():
        Path("data", directory).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = rng.integers(0, 256, (16, 16), np.uint8)
            Image.fromarray(pixels).save(Path("data", directory, f"{index}.png"))


@pytest.fixture
def train_briefly(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "classify train data -o net --network dense --epochs 1"
    return lambda *options: cli(*command.split(), *options)


@pytest.mark.parametrize(
    ("directories", "expected_names"),
    [
        ("seg_train/forest seg_train/sea seg_test/forest seg_test/sea", "seg_train seg_test"),
        ("car bus train/steam train/diesel", "car bus"),
        ("train/a train/b val dev/a", "val dev"),
        ("train test", "data/train data/test"),
        ("a b .", "data"),
        ("test/a test/b", "'a' 'b'"),
    ],
)
def test_unknown_layout_is_rejected_by_name(train_briefly, rng, directories, expected_names):
    write_noise_images(rng, dict.fromkeys(directories.split(), 2))
    result = train_briefly()
    problems = result.err.partition(", but ")[2].partition(". ")[0].replace("\\", "/")
    assert result.status == 1 and not Path("net").exists()
    assert all(name in problems for name in expected_names.split())


def test_class_without_supported_images_is_rejected(train_briefly, rng):
    write_noise_images(rng, {"a": 2, "b": 2, "raw": 0})
    Path("data/raw/0.xcf").touch()
    assert "'raw' has no image of a supported type" in train_briefly().err


def test_report_has_counts_recalls_and_baseline(train_briefly, rng):
    write_noise_images(rng, {"good": 60, "defect": 3, "train": 1, "#recycle": 2, "good/@eaDir": 2})
    result = train_briefly("--json")
    report = json.loads(result.out)
    assert report["classes"] == ["defect", "good", "train"]
    assert report["validation_majority_accuracy"] == pytest.approx(6 / 7)
    recalls = report["validation_recalls"]
    assert recalls["train"] is None and "train: not scored" in result.err
    assert report["validation_accuracy"] == pytest.approx(
        (recalls["defect"] + 6 * recalls["good"]) / 7
    )
    assert "defect: 2 training, 1 validation" in result.err
    assert "system directories: 2 (#recycle, @eaDir)" in result.err


def test_identical_images_stay_in_one_split(train_briefly, rng):
    write_noise_images(rng, {"train/a": 20, "train/b": 20, "test/a": 2, "test/b": 2})
    for path in list(Path("data/train").glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"copy{path.stem}"))
        shutil.copy(path, Path("data/test", path.parent.name, f"leak{path.name}"))
    data = load_dataset("data")
    splits = data.train, data.validation, data.test
    images = [{image.tobytes() for image in split.pixels} for split in splits]
    assert list(map(len, images)) == [36, 4, 4] and len(set.union(*images)) == 44
    assert "test images that are also in another split: 40" in train_briefly().err

    shutil.copytree("data/test", "data/val")
    data = load_dataset("data")
    assert (len(data.train.labels), len(data.validation.labels), data.test) == (80, 4, None)


def test_composed_and_decomposed_names_are_one_class(cli, train_briefly, rng):
    write_noise_images(rng, {"train/caf\xe9": 3, "train/tea/green": 3, "test/cafe\u0301": 2})
    assert json.loads(train_briefly("--json").out)["classes"] == ["caf\xe9", "tea"]
    assert "2 images of a known class" in cli("classify", "predict", "net", "data/test").err


def test_high_bit_depth_images_share_one_range(cli, train_briefly, rng):
    images = {}
    for name, peak in {"bright": 4000, "dim": 1000}.items():
        Path("data", name).mkdir(parents=True)
        for index in range(4):
            images[name] = rng.integers(0, peak, (16, 16), np.uint16)
            Image.fromarray(images[name]).save(f"data/{name}/{index}.png")
    pixels, labels = load_dataset("data").train
    assert pixels[labels == 0].mean() == pytest.approx(4 * pixels[labels == 1].mean(), rel=0.1)

    assert "(the training set's range): 8" in train_briefly().err
    classifier = Classifier.load("net")
    expected = classifier.probabilities([np.uint8(np.round(images["dim"] * 255.0 / 4000))]).max()
    result = cli("classify", "predict", "net", "data/dim/3.png", "--json")
    assert json.loads(result.out)["images"][0]["probability"] == pytest.approx(expected, abs=0.02)
    assert classifier.probabilities([images["dim"]]).max() == pytest.approx(expected, abs=0.02)
