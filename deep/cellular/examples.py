"""Loading of image and target pairs, and their split into training and validation sets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cenn.errors import CennError, UsageError, validate_integer
from cenn.images import to_rgb_image
from cenn.images.labelled import read_labelled
from cenn.images.masks import MaskOptions
from cenn.images.pixels import Range, from_unit_range
from cenn.kernels.runtime.buffers import ceil_divide
from cenn.typing import BoolArray, Image, IntArray, Shape, Slice, StrPath, Window
from deep.holdout import group_identical_samples, split_holdout

MAX_PIXELS = 2_000_000_000  # Each pixel takes four bytes.
MAX_DEFAULT_HOLDOUT = 20
VALIDATION_TILE_SIZE = 640
_DRAWING_HINT = (
    "Draw the edges as bright pixels on a black background. With --ignore-class, label some "
    "pixels of both the foreground and the background."
)


class ValidationTile(NamedTuple):
    """The part of an image on which a network is scored."""

    image: Image
    masks: list[BoolArray]  # The ground truth of each annotator.
    valid_mask: BoolArray


@dataclass(frozen=True)
class Examples:
    """The training and validation data of a run."""

    # uint8 arrays (H, W, 4): red, green, blue, and the fraction of annotators who marked the pixel.
    training: list[Image]
    training_valid_masks: list[BoolArray] | None  # False where ignored; None if no pixel is.
    validation: list[ValidationTile]
    held_out_names: list[str]  # Empty if validation has to use a training image.
    has_wide_targets: bool  # Whether the targets are full-width masks instead of thin lines.
    files: list[Path]

    @classmethod
    def read(
        cls,
        images: StrPath,
        targets: StrPath,
        holdout: int | None = None,
        *,
        marking: MaskOptions | None = None,
        range: Range | None = None,
        on_note: Callable[[str], object] = lambda note: None,
    ) -> Examples:
        """Pair the files of the directories `images` and `targets` by name.

        Args:
            images, targets: The directories. Of BSDS500, the train and val splits are read.
            holdout: The number of pairs to validate on, from the val split if there is one. The
                default is 10%, up to 20. Identical images are never on both sides.
            marking: The rule for the targets' foreground and ignored pixels.
            range: The values of black and white in `images`.
            on_note: Receives messages about how the files were read.

        Raises:
            CennError: The files cannot be paired, are too large, or lack foreground or background.
        """
        data = read_labelled(images, targets, marking, usual_splits=("train", "val"))
        on_note(data.summary)
        pixel_count = sum(np.prod(sample.labels[0].shape) for sample in data.samples)
        if pixel_count > MAX_PIXELS:
            raise CennError(
                f"The images in {images} must have at most {MAX_PIXELS:,} pixels in total, "
                f"but have {pixel_count:,}. Use fewer images."
            )
        samples, examples, valid_masks = [], [], []
        for sample, (pixels, masks) in zip(
            data.samples, data.iter_images_and_masks(range, on_note), strict=True
        ):
            if (valid_mask := data.get_valid_mask(sample)).any():
                target = np.stack(masks).mean(axis=0, dtype=np.float32) * valid_mask
                planes = to_rgb_image(pixels), target
                examples.append(np.dstack([from_unit_range(plane, np.uint8) for plane in planes]))
                samples.append(sample)
                # A view of one value takes no memory.
                is_full = valid_mask.all()
                valid_masks.append(np.broadcast_to(True, target.shape) if is_full else valid_mask)
        if not samples:
            raise CennError(f"Every pixel in {targets} is ignored. {_DRAWING_HINT}")
        if unlabelled_count := len(data.samples) - len(samples):
            on_note(f"Left out {unlabelled_count:,} images in which every pixel is ignored.")

        groups = group_identical_samples(example[..., :3] for example in examples)
        held_out = select_holdout(groups, [sample.split for sample in samples], holdout)
        training = [index for index, _ in enumerate(samples) if index not in held_out]
        tiles = [
            _crop_densest_tile(examples[index], data.get_masks(samples[index]), valid_masks[index])
            for index in held_out or training
        ]
        if any(max(examples[index].shape) > VALIDATION_TILE_SIZE for index in held_out or training):
            on_note(
                f"Large validation images are scored on the {VALIDATION_TILE_SIZE}×"
                f"{VALIDATION_TILE_SIZE} tile with the most foreground."
            )
        training_valid_masks = [valid_masks[index] for index in training]
        is_fully_labelled = all(mask.all() for mask in valid_masks)
        result = cls(
            training=[examples[index] for index in training],
            training_valid_masks=None if is_fully_labelled else training_valid_masks,
            validation=tiles,
            held_out_names=[samples[index].name for index in held_out],
            has_wide_targets=data.has_wide_foreground,
            files=data.files,
        )
        result._validate_targets(targets)
        return result

    @cached_property
    def valid_pixel_counts(self) -> IntArray:
        """The number of pixels that are not ignored, in each training example."""
        if self.training_valid_masks is None:
            return np.array([example[..., 3].size for example in self.training])
        return np.array([np.count_nonzero(mask) for mask in self.training_valid_masks])

    @cached_property
    def edge_fraction(self) -> float:
        """The mean of the training targets that are not ignored, from 0 to 1."""
        target_sum = sum(int(example[..., 3].sum()) for example in self.training)
        return target_sum / 255 / int(self.valid_pixel_counts.sum())

    def _validate_targets(self, directory: StrPath) -> None:
        if self.edge_fraction in (0, 1):
            missing = "background" if self.edge_fraction else "edges"
            raise CennError(
                f"The training targets in {directory} contain no {missing}. {_DRAWING_HINT}"
            )
        if not any(mask.any() for tile in self.validation for mask in tile.masks):
            raise CennError(
                f"At least one held-out target in {directory} must contain an edge, "
                f"but there is none in {', '.join(self.held_out_names)}. Increase holdout."
            )


def select_holdout(groups: IntArray, splits: list[str], count: int | None) -> list[int]:
    """Return about `count` evenly spaced indices of the val split, or of all samples without one.

    The result is empty if all samples are in one of `groups`.
    """
    indices = range(len(splits))
    candidates = [index for index in indices if splits[index] == "val"] or indices
    max_count = min(len(candidates), len(splits) - 1)
    if count is None:
        count = min(ceil_divide(len(splits), 10), MAX_DEFAULT_HOLDOUT, max_count)
    elif groups.any():
        validate_integer(f"With {len(splits)} pairs, holdout", count, maximum=max_count)
    else:
        raise UsageError(
            f"holdout={count} requires at least two different images, but got one. "
            "Add pairs, or omit holdout."
        )
    preferred = [candidates[index * len(candidates) // count] for index in range(count)]
    order = list(dict.fromkeys([*preferred, *candidates, *indices]))
    return split_holdout(groups, count / len(splits), order=order)[1].tolist()


def _crop_densest_tile(
    example: Image, masks: list[BoolArray], valid_mask: BoolArray
) -> ValidationTile:
    """Crop the arguments to the tile with the most edge pixels, to bound validation time."""
    masks = [mask & valid_mask for mask in masks]
    tiles = iter_validation_tiles(example.shape)
    tile = max(tiles, key=lambda tile: sum(np.count_nonzero(mask[tile]) for mask in masks))
    image = example[tile][..., :3].copy()
    return ValidationTile(image, [mask[tile].copy() for mask in masks], valid_mask[tile].copy())


def iter_validation_tiles(shape: Shape) -> Iterator[Window]:
    """Yield equal windows of at most `VALIDATION_TILE_SIZE` that cover an image of `shape`."""
    return product(_make_tile_slices(shape[0]), _make_tile_slices(shape[1]))


def _make_tile_slices(length: int) -> list[Slice]:
    starts = range(0, length, VALIDATION_TILE_SIZE)
    stops = (min(start + VALIDATION_TILE_SIZE, length) for start in starts)
    return [slice(max(stop - VALIDATION_TILE_SIZE, 0), stop) for stop in stops]
