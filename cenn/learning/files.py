"""Reading a training set from paired files."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from cenn.errors import CennError, validate_same_size
from cenn.images import read_picture, to_cells
from cenn.images.formats.page import wrap_decode_errors
from cenn.images.masks import Mask, MaskOptions, MaskRule, read_labels
from cenn.images.pairs import Pair
from cenn.images.pixels import Range
from cenn.kernels.runtime.threads import map_threads
from cenn.typing import FloatArray

_MAX_REPORTED_MISMATCHES = 10
_MASK_VALUES = (*range(32), 255)  # Class numbers, which are too dark for a grey target, and white.


def read_cells(
    paths: Sequence[Path], range: Range | None, on_note: Callable[[str], object]
) -> list[FloatArray]:
    """Read each of `paths` as cells. Call `on_note` for the first inferred intensity scale."""
    cells, notes = zip(*map_threads(partial(_read_file, range=range), paths), strict=True)
    if scaled := [(path, note) for path, note in zip(paths, notes, strict=True) if note]:
        on_note("{} is read as {}.".format(*scaled[0]))
    return list(cells)


def read_targets(
    paths: Sequence[Path], options: MaskOptions, on_note: Callable[[str], object]
) -> tuple[list[FloatArray], list[Mask] | None]:
    """Read `paths` as target cells. If they are masks, also return the valid pixels of each.

    They are masks if `options` sets anything, or if they are images with only `_MASK_VALUES`. The
    foreground of a mask is white, so a black-and-white target is the same by either reading.
    """
    has_options = options != MaskOptions()
    if not (has_options or all(map(_has_mask_values, paths))):
        return read_cells(paths, None, on_note), None
    labels_by_path = read_labels(paths, options.mat_field)
    rule = MaskRule(labels_by_path, options)
    on_note(f"The targets are masks, with the foreground as white: {rule}.")
    planes = [labels_by_path[path][0] for path in paths]
    targets = [1 - 2 * rule.make_mask(labels).astype(np.float32) for labels in planes]
    return targets, list(map(rule.make_valid_mask, planes))


def validate_sizes(
    pairs: Sequence[Pair], inputs: Sequence[FloatArray], counterparts: Sequence[FloatArray]
) -> None:
    """Raise one `CennError` for all `pairs` whose `inputs` and `counterparts` differ in size."""
    mismatches = []
    for pair, cells, counterpart in zip(pairs, inputs, counterparts, strict=True):
        try:
            validate_same_size(pair.path, cells.shape, pair.ground_truth_path, counterpart.shape)
        except CennError as error:
            mismatches.append(str(error))
    if remainder := mismatches[_MAX_REPORTED_MISMATCHES:]:
        mismatches[_MAX_REPORTED_MISMATCHES:] = [f"{len(remainder)} more pairs differ in size."]
    if mismatches:
        raise CennError("\n".join(mismatches))


def _read_file(path: Path, range: Range | None) -> tuple[FloatArray, str | None]:
    """Return the cells in `path` and a note on their scale. A .npy file already holds cells."""
    if path.suffix.lower() == ".npy":
        with wrap_decode_errors(path):
            return np.load(path, allow_pickle=False), None
    image, note = read_picture(path, range=range)
    return to_cells(image), note


def _has_mask_values(path: Path) -> bool:
    return path.suffix.lower() != ".npy" and all(
        np.isin(labels.class_numbers, _MASK_VALUES).all() for labels in read_labels([path])[path]
    )
