"""Validation and loading of maps and ground truth, from iterables of arrays or paths."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeIs

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import CennError, UsageError, validate_integer, validate_same_size
from cenn.images import UnreadableImage
from cenn.images.masks import Mask, MaskOptions, as_annotations, read_truth
from cenn.kernels.runtime.threads import map_threads
from cenn.scoring.maps import read_map, to_edge_map, validate_map_polarity
from cenn.typing import EdgeMap, Shape, StrPath

MAX_THRESHOLDS = 9999

type ArrayOrPath = ArrayLike | os.PathLike[str]
# An image's name, and its map, ground truth and optional field of view.
type _Job = tuple[object, tuple[ArrayOrPath, ...]]


@dataclass(frozen=True)
class ScoringInputs:
    """The arguments common to all scoring functions. `score_edges` documents them."""

    maps: Iterable[ArrayOrPath]
    truths: Iterable[ArrayOrPath]
    within: Iterable[ArrayOrPath] | None
    thresholds: int
    invert: bool | None = None
    names: Iterable[object] = ()
    on_image: Callable[[], object] = lambda: None

    def __post_init__(self) -> None:
        validate_integer("thresholds", self.thresholds, maximum=MAX_THRESHOLDS)

    def iter_counts[T](self, count_image: Callable[[EdgeMap, list[Mask]], T]) -> Iterator[T]:
        """Yield `count_image(strength, annotations)` for each image, computed concurrently."""

        def process_job(job: _Job) -> tuple[T, float]:
            name, sources = job
            with name_errors(name):
                strength, annotations = self._read_inputs(*sources)
                return count_image(strength, annotations), float(strength.max())

        iterables = {"maps": self.maps, "truths": self.truths, "within": self.within}
        max_strength = -1.0
        for counts, image_max in map_threads(process_job, iter_jobs(iterables, self.names)):
            max_strength = max(max_strength, image_max)
            self.on_image()
            yield counts
        if max_strength < 0:
            raise CennError("maps must contain at least one edge map, but is empty.")
        if 0 < max_strength < min(0.01, 1 / (self.thresholds + 1)) and self.invert is not False:
            raise CennError(
                f"The maximum strength in maps is {max_strength:.2g} of full scale, below every "
                "threshold. Rescale them if they hold class numbers, or 8-bit values in 16 bits. "
                "To score them unchanged, pass --no-invert (invert=False)."
            )

    def _read_inputs(
        self,
        edge_map: ArrayOrPath,
        ground_truth: ArrayOrPath,
        field_of_view: ArrayOrPath | None = None,
    ) -> tuple[EdgeMap, list[Mask]]:
        strength = read_map(edge_map) if _is_path(edge_map) else to_edge_map(edge_map)
        annotations = _read_masks(ground_truth)
        for mask in annotations:
            validate_same_size("The map", strength.shape, "its ground truth", mask.shape)
        valid_mask = read_valid_mask(field_of_view, "The map", strength.shape)
        if self.invert is None:
            validate_map_polarity(strength, valid_mask & ~np.logical_or.reduce(annotations))
        strength = 1 - strength if self.invert else strength
        return strength * valid_mask, [mask & valid_mask for mask in annotations]


def iter_jobs(arguments: Mapping[str, object], names: Iterable[object]) -> Iterator[_Job]:
    """Yield each image's name, and its item of each of `arguments`. Only "within" may be None."""
    iterables: dict[str, Iterable[ArrayOrPath]] = {}
    for parameter_name, values in arguments.items():
        if isinstance(values, Iterable) and not _is_path(values):
            iterables[parameter_name] = values
        elif not (values is None and parameter_name == "within"):
            raise UsageError(
                f"{parameter_name} must be an iterable of arrays or paths, but got "
                f"{values!r:.80}. For directories, use `cenn evaluate`."
            )
    names = iter(names)
    for index, job in enumerate(zip_longest(*iterables.values())):
        for parameter_name, source in zip(iterables, job, strict=True):
            if source is None:
                raise CennError(
                    f"{parameter_name} must have one item per image, but has only {index}."
                )
        yield next(names, job[0] if _is_path(job[0]) else f"Image {index}"), job


@contextmanager
def name_errors(name: object) -> Iterator[None]:
    """Prefix the message of a `CennError` with `name`."""
    try:
        yield
    except UnreadableImage:  # Its message already includes the file path.
        raise
    except CennError as error:
        raise CennError(f"{name}: {error}") from None


def read_valid_mask(field_of_view: ArrayOrPath | None, subject: str, shape: Shape) -> Mask:
    """Return the pixels to score, of the image of `shape` that errors call `subject`."""
    if field_of_view is None:
        return np.ones(shape, bool)
    valid_mask = _read_masks(field_of_view, MaskOptions("bright"))[0]
    validate_same_size(subject, shape, "its field of view", valid_mask.shape)
    return valid_mask


def _read_masks(source: ArrayOrPath, options: MaskOptions | None = None) -> list[Mask]:
    return read_truth(source, options) if _is_path(source) else as_annotations(source, options)


def _is_path(value: object) -> TypeIs[StrPath]:
    return isinstance(value, str | os.PathLike)
