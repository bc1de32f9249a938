"""The BSDS500 region benchmark, and the matching of objects."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array

from cenn.errors import CennError, validate_same_size
from cenn.files.display import Displayable, format_summary
from cenn.images.arrays import as_planes, read_planes
from cenn.images.labels import Labels
from cenn.kernels.runtime.threads import map_threads, use_workers
from cenn.scoring.inputs import ArrayOrPath, iter_jobs, name_errors, read_valid_mask
from cenn.typing import BoolArray, FloatArray, IntArray

REGION_MAT_FIELD = "Segmentation"

type Annotations = ArrayOrPath | Sequence[ArrayOrPath]


class Comparison(NamedTuple):
    """The measures of one label image against one annotator."""

    pixel_count: float
    covering: float
    rand_index: float
    vi: float
    match_count: int
    object_count: int  # In the label image and the ground truth together.


@dataclass(frozen=True, eq=False)
class RegionScore(Displayable):
    """The agreement of label images with their ground truth.

    Attributes:
        covering: Each true region's best IoU with a region, averaged by area.
        pri: The probabilistic Rand index: the fraction of pixel pairs on which both agree.
        vi: The variation of information, in bits. Lower is better.
        object_f: The F-measure of the nonzero labels, matched at an IoU above 0.5.
        images: The scores of each image.
    """

    covering: float
    pri: float
    vi: float
    object_f: float
    images: Sequence[RegionScore] = field(default=(), repr=False)

    def __str__(self) -> str:
        return format_summary("RegionScore", vars(self) | {"images": len(self.images) or None})


def score_regions(
    label_images: Iterable[ArrayOrPath],
    ground_truths: Iterable[Annotations],
    *,
    within: Iterable[ArrayOrPath] | None = None,
    names: Iterable[object] = (),
    workers: int | None = None,
    on_image: Callable[[], object] = lambda: None,
) -> RegionScore:
    """Score `label_images` by covering, PRI and VI as BSDS500 defines them, and by object F.

    Each value or colour is one region. For `object_f` alone, 0 is the background.

    Args:
        label_images: One (H, W) array or path for each image.
        ground_truths: For each image, a label image, a list with one for each annotator, or a
            path. From a BSDS500 .mat file, every Segmentation is read.
        within: For each image, a mask of the pixels to score.
        names: The images' names, for error messages.
        workers: The number of threads; by default one per core.
        on_image: Called after each image.

    Returns:
        The scores of all images together, and of each.

    Raises:
        CennError: The arguments are empty or differ in length or size, or an image has no labels.
    """

    def process_job(job: tuple[object, tuple[ArrayOrPath, ...]]) -> list[Comparison]:
        with name_errors(job[0]):
            return _compare_image(*job[1])

    iterables = {"label_images": label_images, "ground_truths": ground_truths, "within": within}
    images = []
    with use_workers(workers):
        for comparisons in map_threads(process_job, iter_jobs(iterables, names)):
            images.append(comparisons)
            on_image()
    if not images:
        raise CennError("label_images must contain at least one image, but is empty.")
    return pool_comparisons(images, [pool_comparisons([image]) for image in images])


def count_overlaps(labels: IntArray, ground_truth: IntArray) -> coo_array:
    """Return the table of the pixel count for each label and true label, from flat arrays."""
    # Counting runs is much faster than sorting the pixels.
    has_changed = (labels[1:] != labels[:-1]) | (ground_truth[1:] != ground_truth[:-1])
    starts = np.flatnonzero(np.append(True, has_changed))
    lengths = np.diff(starts, append=labels.size).astype(np.float64)
    return sum_overlaps(lengths, labels[starts], ground_truth[starts])


def sum_overlaps(counts: FloatArray, labels: IntArray, true_labels: IntArray) -> coo_array:
    """Return the table that sums `counts` for each distinct pair of `labels` and `true_labels`."""
    return coo_array((counts, (labels, true_labels))).tocsr().tocoo()


def compare_regions(table: coo_array) -> Comparison:
    """Compute the measures from the `table` of `count_overlaps`."""
    (rows, columns), overlaps = table.coords, table.data
    areas, true_areas = np.bincount(rows, overlaps), np.bincount(columns, overlaps)
    pixel_count = overlaps.sum()
    ious = overlaps / (areas[rows] + true_areas[columns] - overlaps)
    best_ious = np.zeros(true_areas.size)
    np.maximum.at(best_ious, columns, ious)
    # An ordered pair of pixels is in one region of exactly one of the two segmentations.
    disagreements = np.sum(areas**2) + np.sum(true_areas**2) - 2 * np.sum(overlaps**2)
    bits = np.log2(areas[rows] / overlaps) + np.log2(true_areas[columns] / overlaps)
    return Comparison(
        pixel_count=pixel_count,
        covering=np.average(best_ious, weights=true_areas),
        rand_index=1 - disagreements / max(pixel_count * (pixel_count - 1), 1),
        vi=np.average(bits, weights=overlaps),
        # Above an IoU of 0.5, an object has at most one match.
        match_count=int(np.count_nonzero((ious > 0.5) & (rows > 0) & (columns > 0))),
        object_count=int(np.count_nonzero(areas[1:]) + np.count_nonzero(true_areas[1:])),
    )


def pool_comparisons(
    images: Sequence[Sequence[Comparison]], image_scores: Sequence[RegionScore] = ()
) -> RegionScore:
    """Pool covering and F over all annotations of `images`, and average PRI and VI by image."""
    pooled = Comparison(*np.concatenate(images).T)
    image_means = Comparison(*np.mean([np.mean(image, axis=0) for image in images], axis=0))
    object_count = np.sum(pooled.object_count)
    return RegionScore(
        covering=float(np.average(pooled.covering, weights=pooled.pixel_count)),
        pri=float(image_means.rand_index),
        vi=float(image_means.vi),
        object_f=float(2 * np.sum(pooled.match_count) / object_count) if object_count else 1.0,
        images=image_scores,
    )


def number_regions(labels: Labels) -> IntArray:
    """Return the plane of `labels` with small positive numbers for its classes, and 0 for 0."""
    numbers = np.arange(1, labels.classes.size + 1, dtype=np.int32)
    return labels.decode_plane(numbers * (labels.classes != 0))


def label_enclosed_regions(boundaries: BoolArray) -> IntArray:
    """Number the 4-connected regions between `boundaries`, whose own pixels get 0."""
    return ndimage.label(~boundaries)[0]


def _compare_image(
    label_image: ArrayOrPath, ground_truth: Annotations, field_of_view: ArrayOrPath | None = None
) -> list[Comparison]:
    labels, *other_pages = _read_label_images(label_image)
    if other_pages:
        raise CennError(f"The label image must have 1 page, but has {1 + len(other_pages)}.")
    valid_mask = read_valid_mask(field_of_view, "The label image", labels.shape)
    if not valid_mask.any():
        raise CennError("At least one pixel must be scored, but every pixel is left out.")
    comparisons = []
    for annotation in _read_label_images(ground_truth):
        validate_same_size("The label image", labels.shape, "its ground truth", annotation.shape)
        table = count_overlaps(labels[valid_mask], annotation[valid_mask])
        comparisons.append(compare_regions(table))
    return comparisons


def _read_label_images(source: Annotations) -> list[IntArray]:
    if isinstance(source, str | os.PathLike):
        planes = [page.pixels for page in read_planes(Path(source), REGION_MAT_FIELD)]
    else:
        planes = as_planes(cast("Sequence[IntArray]", source))
    for plane in planes:
        if plane.dtype.kind == "f" and (fractions := plane[plane != np.rint(plane)]).size:
            raise CennError(f"Labels must be integers, but got {fractions[0]:g}.")
    return [number_regions(Labels.from_plane(plane)) for plane in planes]
