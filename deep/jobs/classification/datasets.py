"""Labelled images, split into training, validation and test sets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cenn.errors import CennError, validate_integer
from cenn.images import read_page_sizes
from cenn.images.pixels import Bounds, Range, validate_range
from cenn.typing import IntArray, StrPath
from deep.holdout import group_identical_samples, split_holdout
from deep.jobs.classification import cifar
from deep.jobs.classification.layout import PathsByClass, list_images
from deep.jobs.classification.preprocessing import (
    ByteImage,
    ErrorCallback,
    ScaleCallback,
    SquareImageReader,
    find_dtype_ranges,
    resize_to_square,
)

VALID_SIZES = range(16, 513)
MAX_BYTES = 16 * 10**9

# Just below 10%, so that a half rounds down. Checkpoints store a digest of the resulting split.
_VALIDATION_FRACTION = 0.1 - 1e-9


class Split(NamedTuple):
    """Images and their class indices.

    Attributes:
        pixels: 8-bit RGB images of shape (N, size, size, 3).
        labels: The class index of each image.
    """

    pixels: ByteImage
    labels: IntArray

    def select_images(self, indices: IntArray) -> Split:
        """Return the images at `indices`."""
        return Split(self.pixels[indices], self.labels[indices])


@dataclass
class Dataset:
    """The class names, and the images of each split.

    Attributes:
        classes: The class names, in the order of the labels.
        train, validation, test: The images of each split. The last two may be None.
        range: The values of black and white, if the caller set them.
        dtype_ranges: Otherwise, those of each dtype.
        notes: Messages about what was left out.
    """

    classes: list[str]
    train: Split
    validation: Split | None
    test: Split | None
    range: Range | None = None
    dtype_ranges: dict[str, Bounds] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def load_dataset(
    folder: StrPath,
    size: int | None = None,
    on_error: ErrorCallback | None = None,
    on_image: Callable[[], object] = lambda: None,
    *,
    range: Range | None = None,
    on_scale: ScaleCallback | None = None,
) -> Dataset:
    """Load the images in `folder`, resized to `size` × `size` pixels.

    No validation or test image is identical to a training image. Without a validation directory,
    10% of each class is held out of the training images.

    Args:
        folder: A directory with CIFAR-10, with one subdirectory of images per class, or with
            train, val and test directories that have such subdirectories.
        size: The side of each image. The default is the images' own, up to 64.
        on_error: Called for each unreadable image. By default the error is raised.
        on_image: Called after each image is read.
        range: The values of black and white. By default 8-bit images keep theirs, and the images
            of any other dtype share one range, which is found from the training images.
        on_scale: Called with the intensity scale of each image whose dtype does not determine it.

    Returns:
        The classes and the splits.

    Raises:
        CennError: `folder` has another layout, or a class has no readable training image.
    """
    notes: list[str] = []
    dtype_ranges: dict[str, Bounds] = {}
    folder, range = Path(folder), None if range is None else validate_range(range)
    size = None if size is None else validate_integer("size", size, VALID_SIZES[0], VALID_SIZES[-1])
    if not folder.is_dir():
        raise CennError(f"The data set must be an existing directory, but got {folder}.")
    if cifar_directory := cifar.find_cifar(folder):
        classes = cifar.CLASSES
        splits = {
            "train": _read_cifar(cifar_directory, cifar.TRAIN_FILES, size or 32, range),
            "test": _read_cifar(cifar_directory, [cifar.TEST_FILE], size or 32, range),
        }
    else:
        listings = list_images(folder, notes)
        classes = list(listings["train"])
        size = size or _choose_image_size([paths[0] for paths in listings["train"].values()])
        if range is None:
            dtype_ranges = find_dtype_ranges(list(listings["train"].values()))
        reader = SquareImageReader(size, range, on_error, on_scale, dtype_ranges)
        splits = _read_splits(listings, reader, on_image)
    train, validation, test = _separate_splits(splits, notes)
    return Dataset(classes, train, validation, test, range, dtype_ranges, notes)


def _read_cifar(directory: Path, file_names: list[str], size: int, range: Range | None) -> Split:
    batches = [cifar.read_batch(directory / name) for name in file_names]
    pixels, labels = map(np.concatenate, zip(*batches, strict=True))
    _validate_memory_use(len(pixels), size)
    if size != 32 or range:
        pixels = np.stack([resize_to_square(image, size, range) for image in pixels])
    return Split(pixels, labels)


def _read_splits(
    listings: dict[str, PathsByClass], reader: SquareImageReader, on_image: Callable[[], object]
) -> dict[str, Split]:
    classes, size = list(listings["train"]), reader.size
    image_count = sum(len(paths) for listing in listings.values() for paths in listing.values())
    _validate_memory_use(image_count, size)

    splits = {}
    for split, listing in listings.items():
        paths = [path for paths in listing.values() for path in paths]
        labels = np.array([classes.index(name) for name, paths in listing.items() for _ in paths])
        pixels = np.empty((len(paths), size, size, 3), np.uint8)
        readable_indices: list[int] = []
        for index, image in reader(paths):
            pixels[len(readable_indices)] = image
            readable_indices.append(index)
            on_image()
        splits[split] = Split(pixels[: len(readable_indices)], labels[readable_indices])
    if missing_labels := set(range(len(classes))) - set(splits["train"].labels):
        raise CennError(
            "Every class must have a readable training image, "
            f"but the class {classes[min(missing_labels)]!r} has none."
        )
    return splits


def _choose_image_size(paths: list[Path]) -> int:
    """Return the median image size of `paths`, at most 64 so that CPU training takes minutes."""
    sizes = []
    for path in paths[:20]:
        try:
            sizes.append(read_page_sizes(path)[0] ** 0.5)
        except CennError:  # The error is reported when the image is read.
            continue
    return int(np.clip(np.median(sizes or [64]), VALID_SIZES[0], 64))


def _validate_memory_use(image_count: int, size: int) -> None:
    if image_count * size * size * 3 > MAX_BYTES:
        raise CennError(
            f"{image_count:,} images of {size}×{size} pixels exceed the memory limit of "
            f"{MAX_BYTES // 10**9} GB. Pass a smaller --size."
        )


def _separate_splits(
    splits: dict[str, Split], notes: list[str]
) -> tuple[Split, Split | None, Split | None]:
    """Return training, validation and test sets of which no two share an identical image."""
    train = splits["train"]
    held_out = {name: splits[name] for name in ("validation", "test") if name in splits}
    groups = group_identical_samples(
        image for split in (train, *held_out.values()) for image in split.pixels
    )
    start, distinct = len(train.labels), {}
    for name, split in held_out.items():
        # A group is the index of its first image, so one below `start` is in an earlier split.
        indices = np.flatnonzero(groups[start : start + len(split.labels)] >= start)
        start += len(split.labels)
        if copy_count := len(split.labels) - len(indices):
            notes.append(f"Left out {name} images that are also in another split: {copy_count:,}.")
        if len(indices):
            distinct[name] = split.select_images(indices)
    if "validation" not in distinct:
        training, validation = _hold_out_validation(groups[: len(train.labels)], train.labels)
        if len(validation):
            distinct["validation"] = train.select_images(validation)
            train = train.select_images(training)
    return train, distinct.get("validation"), distinct.get("test")


def _hold_out_validation(groups: IntArray, labels: IntArray) -> tuple[IntArray, IntArray]:
    """Return the sorted indices of the training images and of the validation images."""
    rng = np.random.default_rng(0)  # A fixed seed selects the same images in every run.
    order = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    training, validation = split_holdout(
        groups, _VALIDATION_FRACTION, labels, np.concatenate(order)
    )
    return np.sort(training), np.sort(validation)
