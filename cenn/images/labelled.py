"""A labelled data set on disk: images or edge maps, each with one mask per annotator."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from cenn.errors import CennError, validate_same_size
from cenn.images.arrays import DEFAULT_MAT_FIELD, count_planes
from cenn.images.labels import Labels
from cenn.images.masks import Mask, MaskOptions, MaskRule, read_labels, thin_masks
from cenn.images.pairs import Pair, Pairs, pair_directories
from cenn.images.pixels import Range
from cenn.images.reading import Pictures
from cenn.kernels.runtime.threads import map_threads
from cenn.typing import Image, StrPath

MIN_WIDE_FOREGROUND = 1.5  # In pixels. The width of 4-connected thin lines is below it.
_MAX_WIDTH_SAMPLES = 16  # The width is measured on this many evenly spaced samples.


class Sample(NamedTuple):
    """One image or edge map, which is a file or a page of a file, with its ground truth."""

    name: str
    path: Path
    ground_truth_path: Path
    split: str  # The requested or default split in which the sample was found.
    labels: Sequence[Labels]


@dataclass(frozen=True, eq=False)
class LabelledDataset:
    """The result of `read_labelled`. Ground truth is in memory, and images are read on demand."""

    samples: list[Sample]
    mask_rule: MaskRule
    pairs: Pairs

    @property
    def files(self) -> list[Path]:
        """The paths of all images and ground truth."""
        return [path for _, *paths in self.pairs for path in paths]

    def get_masks(self, sample: Sample) -> list[Mask]:
        """Return the unthinned (H, W) mask of each annotator of `sample`."""
        return [self.mask_rule.make_mask(labels) for labels in sample.labels]

    def get_valid_mask(self, sample: Sample) -> Mask:
        """Return the (H, W) pixels of `sample` to which no annotator gave an ignored class."""
        return np.all([self.mask_rule.make_valid_mask(labels) for labels in sample.labels], axis=0)

    def iter_images_and_masks(
        self, range: Range | None = None, on_note: Callable[[str], object] = lambda note: None
    ) -> Iterator[tuple[Image, list[Mask]]]:
        """Yield each sample's image, with its intensity scale applied, and its masks.

        `on_note` is called for the first file whose range comes from each source.
        """
        first_paths: dict[str, Path] = {}

        def read_scaled_pages(path: Path) -> Iterator[Image]:
            pages = Pictures(path, range=range)
            yield from cast("Iterable[Image]", pages)
            if pages.note and first_paths.setdefault(pages.note.partition("(")[2], path) == path:
                on_note(f"{path} is read as {pages.note}.")

        images = self.read_images(read_scaled_pages)
        return zip(images, map(self.get_masks, self.samples), strict=True)

    def read_images(self, reader: Callable[[Path], Iterable[Image]]) -> Iterator[Image]:
        """Yield each sample's image, which must have the size of its ground truth.

        `reader` returns the pages of one file.
        """

        def read_file(samples: list[Sample]) -> list[Image]:
            path, ground_truth_path = samples[0].path, samples[0].ground_truth_path
            pages = list(reader(path))
            if len(pages) != len(samples):
                raise CennError(
                    f"{path} has {len(pages)} pages, but {ground_truth_path} has {len(samples)}. "
                    "Provide one ground-truth plane for each page."
                )
            for page, sample in zip(pages, samples, strict=True):
                for labels in sample.labels:
                    validate_same_size(path, page.shape, sample.ground_truth_path, labels.shape)
            return pages

        groups = (list(group) for _, group in groupby(self.samples, lambda sample: sample.path))
        return (page for pages in map_threads(read_file, groups) for page in pages)

    @cached_property
    def foreground_width(self) -> float:
        """The mean foreground width in pixels: area over length, or 0 if it is empty."""
        non_blank = [sample for sample in self.samples if sample.labels[0].classes.size > 1]
        stride = len(non_blank) // _MAX_WIDTH_SAMPLES + 1
        masks = [self.get_masks(sample)[0] for sample in non_blank[::stride]]
        return sum(map(np.count_nonzero, masks)) / max(sum(map(_measure_length, masks)), 1.0)

    @property
    def has_wide_foreground(self) -> bool:
        """Whether the ground truth covers the full width of structures, not only centre lines."""
        return self.foreground_width >= MIN_WIDE_FOREGROUND

    @property
    def summary(self) -> str:
        """A one-line description of how the data set was interpreted."""
        count, first = len(self.samples), self.samples[0]
        is_paged = any(
            count != len(set(paths)) for paths in list(zip(*self.pairs, strict=True))[1:]
        )
        unlabelled_count = len(self.pairs.unlabelled)
        annotator_count = max(len(sample.labels) for sample in self.samples)
        default_field = f"{DEFAULT_MAT_FIELD} where there is a choice (--mat-field takes another)"
        parts = [
            f"Read {count:,} pair{'s' * (count > 1)}{', page by page' * is_paged}, "
            f"starting with {first.path.name} and {first.ground_truth_path.name}",
            unlabelled_count
            and f"left out {unlabelled_count:,} image{'s' * (unlabelled_count > 1)} "
            "with no ground truth",
            any(pair.ground_truth_path.suffix.lower() == ".mat" for pair in self.pairs)
            and f"took the .mat files' {self.mask_rule.options.mat_field or default_field}",
            annotator_count > 1 and f"up to {annotator_count} annotators",
            self.mask_rule,
            self.has_wide_foreground and f"it is {self.foreground_width:.1f} pixels wide",
        ]
        return "; ".join(str(part) for part in parts if part) + "."


def _measure_length(mask: Mask) -> float:
    """Sum the skeleton lengths of the components of `mask`.

    A compact component thins to a point, so each counts as at least as long as it is wide.
    """
    from scipy.ndimage import label

    components, count = label(mask, np.ones((3, 3)))
    areas, skeleton_lengths = (
        np.bincount(components[pixels], minlength=count + 1)
        for pixels in (mask, thin_masks([mask])[0])
    )
    return float(np.maximum(skeleton_lengths, np.sqrt(areas)).sum())


def read_labelled(
    images: StrPath,
    truths: StrPath,
    marking: MaskOptions | None = None,
    *,
    split: str | None = None,
    usual_splits: Sequence[str] = ("train",),
    partial: bool = False,
    unlabelled: bool = True,
) -> LabelledDataset:
    """Pair images with their ground truth, and apply the rule for masks to all of it.

    Args:
        images: A directory of images or maps, or one file.
        truths: The directory or file of their ground truth.
        marking: Overrides the rule for masks.
        split: The subdirectory to read: train, val or test.
        usual_splits: The splits to read if `split` is None.
        partial: Allow ground truth without an image.
        unlabelled: Allow images without ground truth.

    Returns:
        The data set, whose `summary` states how it was read.

    Raises:
        CennError: A file is unmatched or unreadable, or the rule does not decide the foreground.
    """
    marking = marking or MaskOptions()
    splits: dict[Pair, str] = {}
    pairs = Pairs()
    for default_split in usual_splits:
        split_pairs = pair_directories(
            images,
            truths,
            split=split,
            default_split=default_split,
            allow_unmatched_ground_truth=partial,
            allow_unlabelled=unlabelled,
        )
        splits |= {pair: split or default_split for pair in split_pairs if pair not in splits}
        pairs.unlabelled = tuple(dict.fromkeys(pairs.unlabelled + split_pairs.unlabelled))
    pairs.extend(splits)
    labels_by_path = read_labels((pair.ground_truth_path for pair in pairs), marking.mat_field)
    mask_rule = MaskRule(labels_by_path, marking)
    mask_rule.validate_polarity()
    samples = [
        Sample(name, pair.path, pair.ground_truth_path, splits[pair], annotations)
        for pair, name, annotations in _assign_planes(pairs, labels_by_path)
    ]
    return LabelledDataset(samples, mask_rule, pairs)


def _assign_planes(
    pairs: Pairs, labels_by_path: dict[Path, list[Labels]]
) -> Iterator[tuple[Pair, str, Sequence[Labels]]]:
    """Yield each sample's pair, name and annotations.

    The planes of a ground-truth file are pages if the input has several, and else annotators.
    """
    for ground_truth_path, group in groupby(pairs, lambda pair: pair.ground_truth_path):
        file_pairs, planes = list(group), labels_by_path[ground_truth_path]
        pair = file_pairs[0]
        if len(file_pairs) > 1:
            for page_pair, plane in zip(file_pairs, planes, strict=True):
                yield page_pair, page_pair.name, [plane]
        elif len(planes) == 1 or count_planes(pair.path) == 1:
            yield pair, pair.name, planes
        else:
            for number, plane in enumerate(planes, 1):
                yield pair, f"{pair.name} page {number}", [plane]
