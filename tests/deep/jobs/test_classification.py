import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deep
from cenn import CennError, write_image
from deep.jobs.classification import Classifier, classify_files, load_dataset
from deep.jobs.classification.preprocessing import jitter_batch, resize_to_square


@pytest.fixture
def cifar_directory(tmp_path):
    """Write CIFAR-10 batches. Each record is a label and row-major red, green and blue planes."""
    directory = tmp_path / "cifar-10-batches-bin"
    directory.mkdir()
    for number, name in enumerate(["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]):
        records = (
            bytes([index % 10])
            + bytes([20 * number + index]) * 1024
            + bytes(range(32)) * 32
            + bytes(1024)
            for index in range(20)
        )
        (directory / f"{name}.bin").write_bytes(b"".join(records))
    return directory


def test_load_dataset_reads_and_splits_cifar(cifar_directory):
    data = load_dataset(cifar_directory.parent)
    assert data.classes[data.test.labels[13]] == "cat"
    assert data.test.pixels[13, 5, 7].tolist() == [13, 7, 0]
    assert sorted(data.validation.labels) == list(range(10))
    red_values = np.concatenate(
        [split.pixels[:, 0, 0, 0] for split in (data.train, data.validation)]
    )
    assert sorted(red_values) == list(range(20, 120))
    assert np.array_equal(data.train.pixels[:, 0, 0, 0] % 10, data.train.labels)


def test_load_dataset_rejects_truncated_and_pickled_cifar(cifar_directory):
    batch = cifar_directory / "data_batch_2.bin"
    batch.write_bytes(batch.read_bytes()[:-1])
    with pytest.raises(CennError, match=r"data_batch_2\.bin is truncated"):
        load_dataset(cifar_directory)
    for path in list(cifar_directory.iterdir()):
        path.rename(path.with_suffix(""))
    with pytest.raises(CennError, match="Download the binary format"):
        load_dataset(cifar_directory)


@given(st.integers(1, 70), st.integers(1, 70))
def test_resize_to_square_is_independent_of_dtype_and_channels(height, width):
    grey = np.random.default_rng(0).integers(0, 256, (height, width), np.uint8)
    variants = [grey.astype(np.uint16) * 257, grey / 255, np.dstack([grey] * 3 + [grey | 255])]
    for variant in variants:
        assert np.array_equal(resize_to_square(variant, 16), resize_to_square(grey, 16))


@pytest.mark.parametrize(("flip", "columns"), [(False, {3, 4, 5}), (True, {3, 4, 5, 10, 11, 12})])
def test_jitter_batch_shifts_and_mirrors_only_with_flip(rng, flip, columns):
    batch = np.zeros((100, 16, 16, 3), np.uint8)
    batch[:, 8, 4, 0] = 1
    _, rows, actual_columns, channels = np.nonzero(jitter_batch(batch, rng, flip))
    assert (set(rows), set(actual_columns), set(channels), len(rows)) == (
        {7, 8, 9},
        columns,
        {0},
        100,
    )


@pytest.mark.parametrize(("dtype", "white"), [("u2", 1023), ("u2", 4095), ("f4", 255), ("f4", 1)])
def test_model_without_dtype_ranges_reads_images_at_their_nominal_depth(
    tmp_path, rng, dtype, white
):
    net = deep.Sequential(deep.Standardize(128, 64), deep.Flatten(), deep.Dense(16 * 16 * 3, 2))
    net.metadata = {"classes": ["a", "b"], "size": 16, "range": None}
    classifier = Classifier(net)
    byte_image = rng.integers(60, 160, (16, 16), np.uint8)
    image = (byte_image / 255 * white + 0.5 * (dtype == "u2")).astype(dtype)
    write_image(tmp_path / "image.tif", image)
    expected = classifier.probabilities([byte_image])
    assert classifier.probabilities([image]) == pytest.approx(expected)
    (prediction,) = classify_files(classifier, [tmp_path / "image.tif"])
    assert prediction.probability == pytest.approx(expected.max(), abs=1e-4)
