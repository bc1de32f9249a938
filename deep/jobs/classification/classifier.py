"""Training of an image classifier, and prediction with it."""

import math
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

import deep
from cenn.errors import CennError, validate_choice
from cenn.images import AS_IS, IntensityScale, Page, find_images
from cenn.images.pixels import Bounds, Range, as_pixels
from cenn.typing import FloatArray, StrPath
from deep.jobs.classification import cifar
from deep.jobs.classification.datasets import VALID_SIZES, Dataset, Split
from deep.jobs.classification.layout import normalize_class_name
from deep.jobs.classification.networks import PRESETS, Preset
from deep.jobs.classification.preprocessing import (
    ByteImage,
    ErrorCallback,
    ScaleCallback,
    SquareImageReader,
    jitter_batch,
    resize_to_square,
    select_range,
)
from deep.jobs.classification.scores import Score

_MIN_TRAINING_STEPS = 200  # A small data set is trained for more epochs, to reach this count.
_PREDICTION_BATCH_SIZE = 256


class Classifier:
    """A network with its class names, input image size and intensity range.

    Args:
        net: A network whose `metadata` has "classes" and "size", as `train_classifier` sets them.
    """

    def __init__(self, net: deep.Sequential) -> None:
        self.net = net
        self.classes: list[str] = net.metadata["classes"]
        self.size: int = net.metadata["size"]
        # A model without the "range" key was trained on the full range of each dtype.
        self.range: Range | IntensityScale | None = net.metadata.get("range", AS_IS)
        self.dtype_ranges: dict[str, Bounds] | None = net.metadata.get("dtype_ranges")

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Load a classifier that `save` or `cenn classify train` wrote to `path`."""
        match net := deep.load(path):
            case deep.Sequential(metadata={"classes": list(), "size": int(size)}) if (
                size in VALID_SIZES
            ):
                return cls(net)
        raise CennError(
            f"{path} is not a model from `cenn classify train`: "
            "its metadata must have a list of classes and a valid size."
        )

    def save(self, path: StrPath) -> None:
        """Write the network to `path` as a `deep` model file."""
        self.net.save(path)

    def probabilities(self, images: Iterable[ArrayLike]) -> FloatArray:
        """Return the class probabilities of `images`, which may have any size and dtype."""
        resized_images = [
            resize_to_square(
                image, self.size, self.range or select_range(Page(image), self.dtype_ranges)
            )
            for image in map(as_pixels, images)
        ]
        return self._predict_probabilities(resized_images)

    def accuracy(self, examples: Split) -> float:
        """Return the fraction of `examples` that are classified correctly."""
        return self.score_split(examples).accuracy

    def score_split(self, examples: Split) -> Score:
        """Return the accuracy on `examples`, with its baseline and the recall of each class."""
        predictions = self.net.predict(examples.pixels).argmax(axis=1)
        return Score.from_labels(self.classes, examples.labels, predictions)

    def _predict_probabilities(self, resized_images: ArrayLike) -> FloatArray:
        return deep.Softmax().forward(self.net.predict(resized_images))


class Prediction(NamedTuple):
    """The most probable class of an image."""

    image: str
    label: str
    probability: float
    true_label: str | None  # From the image's directory name or CIFAR-10 record.


def get_preset(network: str) -> Preset:
    """Return the architecture and the hyperparameters of a named network.

    Args:
        network: A choice of `cenn classify train --network`.

    Raises:
        UsageError: If there is no such network.
    """
    return PRESETS[validate_choice("network", network, PRESETS)]


def train_classifier(  # type: ignore[explicit-any]
    data: Dataset,
    network: str = "residual",
    *,
    epochs: int | None = None,
    flip: bool = False,
    seed: int = 0,
    checkpoint: StrPath | None = None,
    resume: bool = False,
    **options: Any,
) -> Classifier:
    """Train a classifier from random weights.

    Args:
        data: The result of `load_dataset`.
        network: The name of the architecture: "residual", "small" or "dense".
        epochs: The number of passes over the training set. The default depends on `network`.
        flip: Augment the images with horizontal flips, which must not change their class.
        seed: The seed for the initial weights and the batches.
        checkpoint: The file to write after each epoch.
        resume: Continue from `checkpoint` if it exists.
        **options: Further arguments of `fit`, such as `overwrite`.

    Returns:
        The trained classifier.

    Raises:
        UsageError: `network` is unknown, or `checkpoint` exists and `resume` is false or the
            classes, images or settings differ.
    """
    preset = get_preset(network)
    image_count, size = data.train.pixels.shape[:2]
    batch_size = int(np.clip(image_count // 32, 16, 128))
    min_epochs = math.ceil(_MIN_TRAINING_STEPS / math.ceil(image_count / batch_size))
    epochs = max(preset.epochs, min_epochs) if epochs is None else epochs
    sample = data.train.pixels[:: 1 + image_count // 2000]

    net = deep.Sequential(deep.Standardize.of(sample), *preset.make_layers(size, len(data.classes)))
    net.metadata = {
        "classes": data.classes,
        "size": size,
        "range": data.range,
        "dtype_ranges": data.dtype_ranges,
    }
    sources = {"the classes": data.classes, "the images": [data.train, data.validation]}
    settings = {"--network": network, "--epochs": epochs, "--size": size, "--flip": flip}
    net.fit(
        *data.train,
        loss=deep.CrossEntropy(),
        optimizer=deep.Adam(preset.rate * math.sqrt(batch_size / 128), weight_decay=0.05),
        schedule=deep.one_cycle(),
        epochs=epochs,
        batch_size=batch_size,
        augment=lambda pixels, labels, rng: (jitter_batch(pixels, rng, flip), labels),
        validation=data.validation,
        metric=deep.accuracy if data.validation else None,
        seed=seed,
        checkpoint=checkpoint,
        resume=resume,
        checkpoint_settings=sources | settings | {"--seed": seed, "--range": data.range},
        **options,
    )
    return Classifier(net)


def classify_files(
    classifier: Classifier,
    inputs: Iterable[Path],
    on_error: ErrorCallback | None = None,
    *,
    range: Range | None = None,
    on_scale: ScaleCallback | None = None,
) -> Iterator[Prediction]:
    """Yield a prediction for each image in `inputs`.

    Args:
        classifier: The trained classifier.
        inputs: Image files, directories of images and CIFAR-10 batch files. The CIFAR-10 directory
            stands for its test batch.
        on_error: Called for each file that cannot be read. By default, the error is raised.
        range: The values of black and white, which override those used in training.
        on_scale: Called for each file whose intensity scale has a note.
    """
    reader = SquareImageReader(
        classifier.size, range or classifier.range, on_error, on_scale, classifier.dtype_ranges
    )
    known_classes = {normalize_class_name(name): name for name in classifier.classes}
    samples = (sample for path in inputs for sample in _iter_samples(path, reader))
    for batch in batched(samples, _PREDICTION_BATCH_SIZE, strict=False):
        names, labels, images = zip(*batch, strict=True)
        probabilities = classifier._predict_probabilities(images)
        for name, label, row in zip(names, labels, probabilities, strict=True):
            true_label = known_classes.get(normalize_class_name(label))
            predicted_label = classifier.classes[row.argmax()]
            yield Prediction(name, predicted_label, round(float(row.max()), 4), true_label)


def _iter_samples(path: Path, reader: SquareImageReader) -> Iterator[tuple[str, str, ByteImage]]:
    """Yield the name, label and resized pixels of each image in the file or directory `path`."""
    if path.is_dir() and (cifar_directory := cifar.find_cifar(path)):
        path = cifar_directory / cifar.TEST_FILE
    if path.suffix.lower() == ".bin":
        for index, (image, label) in enumerate(zip(*cifar.read_batch(path), strict=True)):
            resized_image = resize_to_square(image, reader.size, reader.range)
            yield f"{path}#{index}", cifar.CLASSES[label], resized_image
        return
    paths = find_images(path) if path.is_dir() else [path]
    if not paths:
        raise CennError(f"The input directory {path} must contain images, but has none.")
    for index, image in reader(paths):
        yield str(paths[index]), paths[index].parent.name, image
