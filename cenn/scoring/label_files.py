"""Reading of label images and their ground truth from a data set, for `cenn evaluate`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cenn.images.arrays import read_planes
from cenn.images.labelled import LabelledDataset, Sample
from cenn.images.labels import Labels
from cenn.images.pairs import find_first_input
from cenn.scoring.regions import label_enclosed_regions, number_regions
from cenn.typing import Image, IntArray


def has_label_images(path: Path) -> bool:
    """Return whether the first image at `path` is uint32, as those of `cenn segment` are."""
    return next(read_label_pages(find_first_input(path))).dtype == np.uint32


def read_label_pages(path: Path) -> Iterator[Image]:
    """Yield the stored values of each page of `path`."""
    return (page.pixels for page in read_planes(path))


def get_true_regions(dataset: LabelledDataset, sample: Sample) -> list[IntArray]:
    """Return one label image for each annotator of `sample`.

    With the option `marks`, the regions are what the foreground encloses. Otherwise each class is
    a region, except that a mask of 0 and one other class has an object for each connected part.
    """
    if dataset.mask_rule.options.marks:
        return list(map(label_enclosed_regions, dataset.get_masks(sample)))
    return list(map(_label_objects, sample.labels))


def _label_objects(labels: Labels) -> IntArray:
    regions = number_regions(labels)
    is_binary = labels.classes.size == 2 and 0 in labels.classes
    return label_enclosed_regions(regions == 0) if is_binary else regions
