"""The rule that selects the foreground of ground truth, and the conversion to masks.

The darkest class of a data set is its background, and every other class is foreground. A mask with
soft edges is thresholded halfway between its darkest and brightest values. If a mask may have
another meaning, the rule raises an error that names the option to pass.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import CennError, UsageError
from cenn.images.arrays import as_planes, read_planes
from cenn.images.formats.page import wrap_decode_errors
from cenn.images.labels import COLOUR_OFFSET, Labels, compute_brightness, format_class, parse_class
from cenn.kernels.edges.thinning import thin_bit_planes
from cenn.kernels.runtime.threads import map_threads
from cenn.typing import BoolArray, IntArray, StrPath

type Mask = BoolArray

_MAX_CLASSES = 16  # More values in one plane are shades, instance labels or a photograph.
_UNLABELLED_CLASSES = (-1, 255)  # The values that data sets use for pixels of unknown class.
_WHITE_CLASSES = (255, 65535)
_MAX_LISTED_CLASSES = 6
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")


@dataclass(frozen=True)
class MaskOptions:
    """The user's options for reading ground truth."""

    marks: str | None = None  # The foreground: bright, dark, all, or classes like "1,2", "#ff0000".
    regions: bool = False  # If True, the masks are the boundaries of the labelled regions.
    mat_field: str | None = None  # The field or variable of MATLAB files. Default: Boundaries.
    ignore_class: str | None = None  # The classes of unlabelled pixels, such as "255".


class MaskRule:
    """The conversion of a data set's labels to masks, under `options`.

    Raises:
        CennError: The classes in `labels_by_file` are ambiguous, or lack one of `options.marks`.
    """

    def __init__[Name](
        self, labels_by_file: Mapping[Name, Sequence[Labels]], options: MaskOptions
    ) -> None:
        self.options = options
        self._marked = _parse_classes("--marks", options.marks, ("bright", "dark", "all"))
        self._ignored = _parse_classes("--ignore-class", options.ignore_class)
        self._planes = [
            (name, labels) for name, planes in labels_by_file.items() for labels in planes
        ]
        classes = self._collect_classes(lambda labels: ~labels.match_classes(self._ignored))
        for class_id in self._marked:
            if not classes & self._collect_classes(methodcaller("match_classes", [class_id])):
                remedy = "Select among those with --marks."
                if self._ignored and len(classes) < 2:
                    remedy = (
                        f"Draw strokes of class {format_class(class_id)} on the lines or walls, "
                        "and strokes of another class on the background between them."
                    )
                raise CennError(
                    f"The ground truth has no class {format_class(class_id)}, only "
                    f"{_format_classes(classes)}. {remedy}"
                )
        # A data set with one class has no contrast, so that class is compared with black.
        candidates = np.array(sorted(classes if len(classes) > 1 else {0, *classes}))
        self._background = candidates[compute_brightness(candidates).argmin()]
        if not (options.marks or options.regions):
            for name, labels in self._planes:
                self._validate_classes(name, labels)

    def make_mask(self, labels: Labels) -> Mask:
        """Return the unthinned foreground of `labels`, or its one-pixel region boundaries."""
        if not self.options.regions:
            return labels.decode_plane(self._number_classes(labels) > 0)
        regions = np.pad(labels.decode_plane(self._number_classes(labels)), (0, 1), "edge")
        centre, neighbours = regions[:-1, :-1], np.array([regions[1:, :-1], regions[:-1, 1:]])
        return ((neighbours != centre) & (neighbours >= 0)).any(axis=0) & (centre >= 0)

    def make_valid_mask(self, labels: Labels) -> Mask:
        """Return the pixels of `labels` whose class is not ignored."""
        return labels.decode_plane(~labels.match_classes(self._ignored))

    def validate_polarity(self) -> None:
        """Raise `CennError` if the darkest class was taken as the background of an inverted mask.

        A mask may be inverted if one foreground class covers most of its margin, which is the outer
        tenth of its height and width on each side.
        """
        if self.options.regions or self.options.marks not in (None, "all"):
            return
        for name, labels in self._planes:
            regions = labels.decode_plane(self._number_classes(labels))
            rows, columns = (size // 10 + 1 for size in regions.shape)
            interior = regions[rows:-rows, columns:-columns]
            interior[:] = 0
            max_area = np.bincount(regions[regions > 0]).max(initial=0)
            if 2 * max_area > regions.size - interior.size:
                raise CennError(
                    f"{name} may be dark on light: its background is taken to be the darkest "
                    f"class, {format_class(self._background)}, but a brighter one covers most of "
                    "its margin. Pass --marks dark, --marks bright, or the foreground classes, and "
                    "use one polarity in all files. In Python, pass a Boolean array."
                )

    def __str__(self) -> str:
        foreground, background, ignored = (
            _format_classes(self._collect_classes(select))
            for select in (
                lambda labels: self._number_classes(labels) > 0,
                lambda labels: self._number_classes(labels) == 0,
                lambda labels: self._number_classes(labels) < 0,
            )
        )
        return (
            f"the foreground is {'the boundaries of ' * self.options.regions}{foreground}, on a "
            f"background of {background}{f', ignoring {ignored}' * bool(self._ignored)}"
        )

    def _number_classes(self, labels: Labels) -> IntArray:
        """Return, for each class, -1 if ignored, 0 if background, or a positive region number."""
        is_valid = ~labels.match_classes(self._ignored)
        numbers = np.arange(1, labels.classes.size + 1)
        if self._marked:
            numbers *= labels.match_classes(self._marked)
        elif self.options.marks in ("bright", "dark") or self._is_soft(labels):
            is_dark = self.options.marks == "dark"
            # Transparency has the background's shade, and a blank plane is compared with that.
            brightness = compute_brightness(labels.classes, 255 * is_dark)
            shades = brightness[is_valid]
            if shades.size < 2:
                shades = np.append(shades, compute_brightness(np.array([self._background]), 0))
            numbers = (brightness > (shades.min() + shades.max()) / 2) != is_dark
        else:
            numbers *= labels.classes != self._background
        return np.where(is_valid, numbers, -1).astype(np.min_scalar_type(-numbers.size - 1))

    def _is_soft(self, labels: Labels) -> bool:
        """Return whether `labels` has shades up to white, and no option gives them a meaning."""
        classes = labels.classes[~labels.match_classes(self._ignored)]
        return (
            not (self.options.marks or self.options.regions)
            and classes.size > _MAX_CLASSES
            and classes[-1] in _WHITE_CLASSES
            and labels.is_two_tone()
        )

    def _validate_classes(self, name: object, labels: Labels) -> None:
        numbers = labels.class_numbers[~labels.match_classes(self._ignored)]
        if numbers.size <= 2 or self._is_soft(labels):
            return
        if numbers.size > _MAX_CLASSES:
            raise CennError(
                f"{name} has {numbers.size:,} values, but a mask has at most {_MAX_CLASSES} "
                "classes. For instance labels, pass --marks all or --regions; for shades, --marks "
                "bright or --marks dark. If it is a photo, check the order of the arguments."
            )
        unlabelled = np.intersect1d(numbers, _UNLABELLED_CLASSES)
        if unlabelled.size and np.abs(numbers).max() < COLOUR_OFFSET:
            raise CennError(
                f"{name} has the classes {_format_classes(numbers.tolist())}, and {unlabelled[0]} "
                f"may mean unlabelled. If it does, pass --ignore-class {unlabelled[0]}. Otherwise "
                "select the foreground with --marks: bright, dark, all, or a list of classes."
            )

    def _collect_classes(self, select: Callable[[Labels], BoolArray]) -> set[int]:
        """Return the classes for which `select` is true in any plane."""
        return set().union(*(labels.classes[select(labels)].tolist() for _, labels in self._planes))


def read_labels(paths: Iterable[Path], mat_field: str | None = None) -> dict[Path, list[Labels]]:
    """Read each page or annotation of each of `paths`. A two-tone JPEG becomes black and white."""

    def read_file(path: Path) -> tuple[Path, list[Labels]]:
        with wrap_decode_errors(path):
            pages = read_planes(path, mat_field)
            planes = [Labels.from_plane(page.pixels, page.indices) for page in pages]
        is_lossy = path.suffix.lower() in _JPEG_SUFFIXES
        return path, list(map(_remove_artefacts, planes)) if is_lossy else planes

    return dict(map_threads(read_file, dict.fromkeys(paths)))


def read_truth(path: StrPath, marking: MaskOptions | None = None) -> list[Mask]:
    """Read one ground-truth file. For a data set, use `read_labelled`.

    Args:
        path: An image, a .npy file or a .mat file.
        marking: Overrides the rule for masks, as in `MaskOptions(marks="dark")`.

    Returns:
        One Boolean (H, W) mask per annotator or page.

    Raises:
        CennError: The file is unreadable, or the rule does not decide its foreground.
    """
    marking = marking or MaskOptions()
    return _make_masks(path, read_labels([Path(path)], marking.mat_field)[Path(path)], marking)


def as_annotations(
    ground_truth: ArrayLike | Sequence[ArrayLike], mask_options: MaskOptions | None = None
) -> list[Mask]:
    """Convert `ground_truth`, an array or a sequence of arrays, to one mask per annotator."""
    planes = as_planes(cast("Sequence[ArrayLike]", ground_truth))
    if all(plane.dtype == bool and plane.ndim == 2 for plane in planes):
        return planes
    labels = list(map(Labels.from_plane, planes))
    return _make_masks("The ground truth", labels, mask_options or MaskOptions())


def thin_masks(masks: Sequence[Mask]) -> list[Mask]:
    """Thin `masks`, all of one shape, as the benchmark thins maps. Thin lines are unchanged."""
    if len(masks) > 8:
        return thin_masks(masks[:8]) + thin_masks(masks[8:])
    bit_planes = sum(mask * np.uint8(1 << bit_index) for bit_index, mask in enumerate(masks))
    words = np.pad(bit_planes, 1).astype(np.int64, order="C")
    thin_bit_planes(words.ravel(), words.shape[1])
    thinned = words[1:-1, 1:-1].astype(np.uint8)
    return [thinned & (1 << bit_index) != 0 for bit_index in range(len(masks))]


def _make_masks(name: object, planes: list[Labels], options: MaskOptions) -> list[Mask]:
    rule = MaskRule({name: planes}, options)
    rule.validate_polarity()
    return list(map(rule.make_mask, planes))


def _remove_artefacts(labels: Labels) -> Labels:
    """Threshold `labels` to 0 and 255 if it has two tones, with compression noise around them."""
    if labels.classes.size <= 2 or not labels.is_two_tone():
        return labels
    (mask,) = _make_masks("The JPEG", [labels], MaskOptions("bright"))
    return Labels.from_plane(mask * np.uint8(255))


def _parse_classes(option: str, text: str | None, keywords: Sequence[str] = ()) -> list[int]:
    """Return the classes that `text` lists, or none if it is None or one of `keywords`."""
    if text is None or text in keywords:
        return []
    try:
        return [parse_class(name.strip()) for name in str(text).split(",")]
    except ValueError:
        expected = ", or ".join(filter(None, [", ".join(keywords), "classes such as 1,2"]))
        raise UsageError(f"{option} must be {expected} or '#ff0000', but got {text!r}.") from None


def _format_classes(classes: Collection[int]) -> str:
    names = [format_class(class_id) for class_id in sorted(classes)]
    if len(names) > _MAX_LISTED_CLASSES:
        return f"{len(names):,} values from {names[0]} to {names[-1]}"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]])) or "nothing"
