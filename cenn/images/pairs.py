"""Pairing of inputs and ground truth by file name, in plain directories and BSDS500's layout."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cenn.errors import CennError, UsageError
from cenn.images.arrays import ARRAY_SUFFIXES, count_planes
from cenn.images.discovery import is_image_file, walk_files
from cenn.images.name_matching import match_names
from cenn.typing import StrPath

SPLITS = ("train", "val", "test")
PREVIEW_SUFFIX = ".preview.png"  # `cenn segment` writes these beside its labels.
# The path from each level of the official archive to the parent of images/ and groundTruth/.
_DATA_SUBDIRECTORIES = ("BSR/BSDS500/data", "BSDS500/data", "data", ".")
_POLYGON_FORMATS = {".json": "LabelMe or COCO", ".xml": "CVAT or Pascal VOC", ".txt": "YOLO"}

type _PathsByName = dict[str, Path]


class UnmatchedGroundTruth(CennError):
    """A ground-truth file has no matching input."""


class Pair(NamedTuple):
    """An input file and its ground-truth file."""

    name: str  # The input's path relative to the directory or split, without its suffix.
    path: Path
    ground_truth_path: Path


class Pairs(list[Pair]):
    """The pairs of two directories."""

    unlabelled: tuple[Path, ...] = ()  # The inputs that have no ground truth.


def pair_directories(
    inputs: StrPath,
    ground_truth: StrPath,
    *,
    split: str | None = None,
    default_split: str = "test",
    allow_unmatched_ground_truth: bool = False,
    allow_unlabelled: bool = False,
) -> Pairs:
    """Pair the files in `inputs` and `ground_truth` by name, ignoring constant affixes.

    Either may be any directory of the BSDS500 archive, and two files form one pair. If there are
    train, val and test subdirectories, `split` selects one. By default it is the split whose names
    the other directory shares, or else `default_split`. An unmatched file is an error, unless
    `allow_unmatched_ground_truth` or `allow_unlabelled` permits it. A multi-page file appears in
    one pair for each file that holds one of its counterpart's pages.
    """
    inputs, ground_truth = Path(inputs), Path(ground_truth)
    input_splits = _list_splits(inputs, "images")
    target_splits = _list_splits(ground_truth, "groundTruth")
    if inputs.is_file() and ground_truth.is_file():
        return Pairs([Pair(inputs.stem, inputs, ground_truth)])
    if split and not (split in input_splits or split in target_splits):
        raise CennError(f"Neither {inputs} nor {ground_truth} has a split named {split}.")
    shared_splits = (
        name
        for name in (default_split, *SPLITS)
        if _get_split(input_splits, name).keys() & _get_split(target_splits, name)
    )
    split = split or next(shared_splits, default_split)
    paths, target_paths = _get_split(input_splits, split), _get_split(target_splits, split)
    if not (paths and target_paths):
        raise CennError(f"{ground_truth if paths else inputs} has no {split} split. Pass --split.")
    # The ground truth may lie among the inputs: in a subdirectory, or with a suffix in its names.
    if allow_unlabelled and set(paths.values()) <= set(target_paths.values()):
        target_paths = _select_suffixed(paths, ground_truth)
    targets = set(target_paths.values())
    paths = {name: path for name, path in paths.items() if path not in targets} or paths

    matches = _match_pages(paths, target_paths) or match_names(paths, target_paths).items()
    pairs = Pairs(Pair(name, paths[name], target_paths[other]) for name, other in matches)
    paired = {path for pair in pairs for path in (pair.path, pair.ground_truth_path)}
    pairs.unlabelled, unmatched = (
        tuple(path for path in group.values() if path not in paired)
        for group in (paths, target_paths)
    )
    if pairs.unlabelled and not (allow_unlabelled and pairs):
        raise CennError(_describe_unmatched(pairs.unlabelled, ground_truth))
    if unmatched and not (allow_unmatched_ground_truth or inputs.is_file()):
        raise UnmatchedGroundTruth(_describe_unmatched(unmatched, inputs))
    return pairs


def find_first_input(inputs: Path) -> Path:
    """Return the first of the files that `pair_directories` lists for `inputs`."""
    return next(
        path for paths in _list_splits(inputs, "images").values() for path in paths.values()
    )


def _match_pages(paths: _PathsByName, target_paths: _PathsByName) -> list[tuple[str, str]]:
    """Match multi-page files with one numbered file per page. Other layouts give no matches."""
    stacks, pages = sorted((paths, target_paths), key=len)
    groups: dict[str, dict[int, str]] = {}
    for name in pages:
        stem, number = re.findall(r"(?s)^(.*?)(?:[-_. /]?(?:page)?(\d+))?$", name)[0]
        groups.setdefault(stem, {})[int(number or 0)] = name
    if not len(groups) == len(stacks) < len(pages):
        return []
    stack_names = (
        match_names(groups, stacks) if len(stacks) > 1 else dict(zip(groups, stacks, strict=True))
    )
    matches = [
        (groups[stem][number], stack)
        for stem, stack in stack_names.items()
        if max(groups[stem]) - min(groups[stem]) + 1 == count_planes(stacks[stack])
        for number in sorted(groups[stem])
    ]
    page_count = sum(max(group) - min(group) + 1 for group in groups.values())
    is_complete = len(matches) == len(pages) == page_count
    return [match if pages is paths else match[::-1] for match in matches if is_complete]


def _select_suffixed(paths: _PathsByName, directory: Path) -> _PathsByName:
    """Return the `paths` that extend another's name by the one suffix, as a_mask extends a."""
    suffixes = {
        name[index:]
        for name in paths
        for index in range(1, len(name))
        if name[index] in "_-. " and name[:index] in paths
    }
    if len(suffixes) != 1:
        raise CennError(
            _describe_polygons(walk_files(directory) if not suffixes else ())
            or f"{directory} was passed as both images and ground truth. Use separate directories, "
            "or give all ground-truth names the same suffix, as in a.png and a_mask.png."
        )
    return {name: path for name, path in paths.items() if name.endswith(tuple(suffixes))}


def _list_splits(path: Path, subdirectory: str) -> dict[str, _PathsByName]:
    """Return the files of each split below `path`. A plain directory is one split, named ""."""
    if not path.exists():
        raise UsageError(f"The input {path} does not exist.")
    if path.is_file():
        if message := _describe_polygons([path]):
            raise CennError(message)
        return {"": {path.stem: path}}
    candidates = (path / prefix / subdirectory for prefix in _DATA_SUBDIRECTORIES)
    paths = _index_files(next(filter(_is_dataset_directory, candidates), path))
    splits: dict[str, _PathsByName] = {}
    for name, file_path in paths.items():
        split, _, relative_name = name.partition("/")
        if not (relative_name and split in SPLITS):
            return {"": paths}
        splits.setdefault(split, {})[relative_name] = file_path
    return splits


def _is_dataset_directory(directory: Path) -> bool:
    has_ground_truth = directory.is_dir() and directory.with_name("groundTruth").is_dir()
    return has_ground_truth or any((directory / split).is_dir() for split in SPLITS)


def _index_files(directory: Path) -> _PathsByName:
    paths: _PathsByName = {}
    for path in walk_files(directory):
        if path.name.endswith(PREVIEW_SUFFIX):
            continue
        name = path.relative_to(directory).with_suffix("").as_posix()
        is_readable = is_image_file(path) or path.suffix.lower() in ARRAY_SUFFIXES
        if is_readable and paths.setdefault(name, path) != path:
            raise CennError(
                f"{paths[name]} and {path} have the same name, {name}. Remove or rename one."
            )
    if not paths:
        raise CennError(
            _describe_polygons(walk_files(directory))
            or f"{directory} contains no images, .npy files or .mat files."
        )
    return paths


def _get_split(splits: dict[str, _PathsByName], split: str) -> _PathsByName:
    return splits.get(split) or splits.get("", {})


def _describe_polygons(paths: Iterable[Path]) -> str | None:
    """Return the error message for the first of `paths` with a polygon format's suffix, if any."""
    messages = (
        f"Expected mask images, but found {path}. {format_name} annotations are unsupported. "
        "Export them from the annotation tool as one PNG mask per image, or draw each shape in "
        "white on black with PIL.ImageDraw, and pass the directory of those masks."
        for path in paths
        if (format_name := _POLYGON_FORMATS.get(path.suffix.lower()))
    )
    return next(messages, None)


def _describe_unmatched(unmatched: tuple[Path, ...], directory: Path) -> str:
    count = f" {len(unmatched)} files are unmatched." if unmatched[1:] else ""
    return (
        f"{unmatched[0]} has no matching file in {directory}.{count} "
        "Matching names may differ only by a prefix or suffix that all files share."
    )
