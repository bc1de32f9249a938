"""Loading of input and target images, and their split into training and validation sets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cenn.errors import CennError, validate_same_size
from cenn.images import Pictures
from cenn.images.intensity_scale import AS_IS, find_shared_scale
from cenn.images.pairs import Pair, pair_directories
from cenn.images.pixels import Bounds, Range, from_unit_range, get_white_value
from cenn.network.pixel_mapping import convert_channels, find_white_value
from cenn.typing import Image, StrPath
from deep.cellular.examples import MAX_DEFAULT_HOLDOUT, iter_validation_tiles, select_holdout
from deep.holdout import group_identical_samples

MAX_BYTES = 8 * 10**9
MIN_SIZE = 8  # A smaller image is padded, for the window of SSIM and the whitened patches.


class ImagePair(NamedTuple):
    """An input and its target, each (H, W, 1) or (H, W, 3) with the values that its file stores."""

    name: str
    image: Image
    target: Image


@dataclass(frozen=True)
class ImageExamples:
    """The training and validation data of an image-to-image task."""

    training: list[ImagePair]
    validation: list[ImagePair]  # Of a large pair, only the tile in which it differs most.
    held_out_names: list[str]  # Empty if validation has to use a training pair.
    files: list[Path]

    @classmethod
    def read(cls, images: StrPath, targets: StrPath, holdout: int | None = None) -> ImageExamples:
        """Pair the files of the directories `images` and `targets` by name, and pages by index.

        Args:
            images, targets: The directories, or two files. Where they have train, val and test
                subdirectories, train and val are read. If one image is in colour, all on its side
                are read as colour.
            holdout: The number of pairs to validate on, from the val split if there is one. The
                default is 10%, up to 20. Identical targets are never on both sides.

        Returns:
            The examples.

        Raises:
            CennError: The files cannot be paired, differ in size or dtype, have missing pixels or
                are too large, or every input equals its target.
        """
        splits: dict[Pair, str] = {}
        for split in "train", "val":
            file_pairs = pair_directories(images, targets, default_split=split)
            splits |= {pair: split for pair in file_pairs if pair not in splits}
        pairs, pair_splits, byte_count = [], [], 0
        for pair, split in _iter_image_pairs(splits):
            pairs.append(pair)
            pair_splits.append(split)
            if (byte_count := byte_count + pair.image.nbytes + pair.target.nbytes) > MAX_BYTES:
                raise CennError(
                    f"The pixels of {images} and {targets} must take at most {MAX_BYTES:,} bytes, "
                    f"but the first {len(pairs):,} pairs take {byte_count:,}. Use fewer pairs."
                )
        names, inputs, outputs = zip(*pairs, strict=True)
        inputs, outputs = _unify(inputs, names, images), _unify(outputs, names, targets)
        pairs = list(map(ImagePair, names, inputs, outputs, strict=True))

        # An input that equals its target has an infinite PSNR, which no network could improve on.
        candidates = [
            index for index, pair in enumerate(pairs) if (pair.image != pair.target).any()
        ]
        if not candidates:
            raise CennError(
                f"The images in {images} must differ from their targets in {targets}, "
                "but every pair is identical."
            )
        groups = group_identical_samples(pairs[index].target for index in candidates)
        selected = select_holdout(groups, [pair_splits[index] for index in candidates], holdout)
        held_out = [candidates[index] for index in selected]
        scored_indices = held_out or candidates[:MAX_DEFAULT_HOLDOUT]
        return cls(
            training=[pair for index, pair in enumerate(pairs) if index not in held_out],
            validation=[_crop_worst_tile(pairs[index]) for index in scored_indices],
            held_out_names=[pairs[index].name for index in held_out],
            files=[path for _, *paths in splits for path in paths],
        )

    @cached_property
    def input_range(self) -> Bounds:
        """The values of black and white in the training inputs."""
        return find_value_range([pair.image for pair in self.training])

    @cached_property
    def target_range(self) -> Bounds:
        """The values of black and white in the training targets."""
        return find_value_range([pair.target for pair in self.training])

    @cached_property
    def identity_gain(self) -> float:
        """The factor from the inputs' units to the targets', such as 257 from 8 to 16 bits."""
        _, image, target = self.training[0]
        input_white = find_white_value(image.dtype, self.input_range)
        target_white = find_white_value(target.dtype, self.target_range)
        return target_white / input_white if input_white and target_white else 1.0

    @property
    def summary(self) -> str:
        """A one-line description of how the files were read."""
        _, *images = self.training[0]
        source, target = (
            f"{'grey' if image.shape[2] == 1 else 'colour'} {image.dtype}" for image in images
        )
        count, (low, high) = len(self.training) + len(self.held_out_names), self.target_range
        return (
            f"Read {count:,} pair{'s' * (count > 1)}, from {source} to {target}. "
            f"PSNR and SSIM are relative to the range {low:.7g} to {high:.7g}."
        )


def find_value_range(images: list[Image], range: Range | None = None) -> Bounds:
    """Return the values of black and white that `images` share, for the option `range`."""
    scale = find_shared_scale(lambda: images, images[0], range)
    return scale.range or (0, get_white_value(images[0].dtype))


def pad_to_minimum(image: Image) -> Image:
    """Return `image`, (H, W, C), extended to at least `MIN_SIZE` rows and columns."""
    row_count, column_count = (max(MIN_SIZE - length, 0) for length in image.shape[:2])
    padding = (0, row_count), (0, column_count), (0, 0)
    return np.pad(image, padding, "symmetric") if row_count or column_count else image


def _iter_image_pairs(splits: dict[Pair, str]) -> Iterator[tuple[ImagePair, str]]:
    """Yield each page of the file pairs in `splits`, and its split.

    Consecutive pairs that share a multi-page file hold one page each of its counterpart.
    """
    has_stacked_inputs = len({pair.path for pair in splits}) < len(splits)
    for _, group in groupby(splits, lambda pair: pair[1 if has_stacked_inputs else 2]):
        first, *_ = file_pairs = list(group)
        images = _read_pages(pair.path for pair in file_pairs)
        targets = _read_pages(pair.ground_truth_path for pair in file_pairs)
        if len(images) != len(targets):
            raise CennError(
                f"{first.path} has {len(images)} pages, but {first.ground_truth_path} has "
                f"{len(targets)}. Provide one target for each page."
            )
        for number, (image, target) in enumerate(zip(images, targets, strict=True), 1):
            validate_same_size(first.path, image.shape, first.ground_truth_path, target.shape)
            name = f"{first.name} page {number}" if len(images) > 1 else first.name
            yield ImagePair(name, image, target), splits[first]


def _read_pages(paths: Iterable[Path]) -> list[Image]:
    """Read the pages of each distinct file in `paths` as (H, W, C), with Booleans as uint8."""
    images = []
    for path in dict.fromkeys(paths):
        for page in Pictures(path, range=AS_IS).iter_pages():
            if page.missing is not None:
                raise CennError(
                    f"Training images must have data in every pixel, but {path} has "
                    f"{page.missing.sum():,} NaN or no-data pixels. Crop or fill them."
                )
            image = np.atleast_3d(page.pixels)
            images.append(from_unit_range(image, np.uint8) if image.dtype == bool else image)
    return images


def _unify(images: tuple[Image, ...], names: tuple[str, ...], source: StrPath) -> tuple[Image, ...]:
    """Return `images` with their largest channel count. They must all have one dtype."""
    for image, name in zip(images, names, strict=True):
        if image.dtype != images[0].dtype:
            raise CennError(
                f"The images in {source} must have one dtype, but {names[0]} is {images[0].dtype} "
                f"and {name} is {image.dtype}. Convert them to one dtype and scale."
            )
    channel_count = max(image.shape[2] for image in images)
    return tuple(convert_channels(image, channel_count) for image in images)


def _crop_worst_tile(pair: ImagePair) -> ImagePair:
    """Crop `pair` to the tile in which its images differ most, to bound validation time."""
    name, image, target = pair
    tile = max(
        iter_validation_tiles(image.shape),
        key=lambda tile: np.abs(np.subtract(image[tile], target[tile], dtype=float)).sum(),
    )
    return ImagePair(name, image[tile], target[tile])
