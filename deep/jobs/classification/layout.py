"""The directory layout of a data set: CLASS/IMAGE, or SPLIT/CLASS/.../IMAGE."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from cenn.errors import CennError
from cenn.images.discovery import is_image_file, walk_files

type PathsByClass = dict[str, list[Path]]

_SPLITS_BY_DIRECTORY_NAME = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_MAX_LISTED_COUNT = 10


def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC, since macOS can store a directory's name decomposed."""
    return unicodedata.normalize("NFC", name)


def list_images(directory: Path, notes: list[str]) -> dict[str, PathsByClass]:
    """Return the image files of each split and class, and append what is skipped to `notes`.

    Raises:
        CennError: An image is outside the layout, a class has files but no image, or there are
            fewer than two classes. The message names each such directory.
    """
    system_directories: list[Path] = []
    paths = list(walk_files(directory, system_directories=system_directories))
    parents = {path: path.relative_to(directory).parent.parts for path in paths}
    has_splits = _has_splits({parents[path] for path in paths if is_image_file(path)})

    listings: dict[str, PathsByClass] = defaultdict(dict)
    misplaced_counts: Counter[Path] = Counter()
    for path, names in parents.items():
        split, class_name = _parse_parents(names, has_splits)
        if split and class_name:
            images = listings[split].setdefault(normalize_class_name(class_name), [])
            if is_image_file(path):
                images.append(path)
        elif is_image_file(path):
            misplaced_counts[path.parent] += 1
    _validate_layout(directory, listings, misplaced_counts, has_splits)

    if system_directories:
        names_text = _join_items({path.name for path in system_directories})
        notes.append(f"Skipped system directories: {len(system_directories):,} ({names_text}).")
    if suffixes := [path.suffix or path.name for path in paths if not is_image_file(path)]:
        notes.append(f"Skipped files of other types: {len(suffixes):,} ({_join_items(suffixes)}).")
    return dict(listings)


def _has_splits(parents: set[tuple[str, ...]]) -> bool:
    """Return whether the image directories `parents` are in splits. A lone "train" is a class."""
    in_splits = [
        names for names in parents if names and names[0].lower() in _SPLITS_BY_DIRECTORY_NAME
    ]
    return len(in_splits) > 1 or any(len(names) > 1 for names in in_splits)


def _parse_parents(names: tuple[str, ...], has_splits: bool) -> tuple[str | None, str | None]:
    """Return the split and class of a file below the directories `names`, or None for either."""
    match names:
        case (split_name, class_name, *_) if has_splits:
            return _SPLITS_BY_DIRECTORY_NAME.get(split_name.lower()), class_name
        case (class_name,) if not has_splits:
            return "train", class_name
    return None, None


def _validate_layout(
    directory: Path,
    listings: dict[str, PathsByClass],
    misplaced_counts: Counter[Path],
    has_splits: bool,
) -> None:
    classes = listings["train"]
    problems = [f"{path} has images ({count:,})" for path, count in misplaced_counts.items()]
    for split, listing in listings.items():
        for name, paths in listing.items():
            if not paths:
                problems.append(f"the {split} class {name!r} has no image of a supported type")
            elif name not in classes:
                problems.append(f"the {split} class {name!r} has no training images")
    if problems or len(classes) < 2:
        layout = (
            "train/CLASS, val/CLASS or test/CLASS"
            if has_splits
            else "a directory CLASS (or in train/CLASS, val/CLASS or test/CLASS)"
        )
        raise CennError(
            f"{directory} must have two or more classes, with each image in {layout}, but "
            f"{_join_items(problems, '; ') or f'has {len(classes)}'}."
        )


def _join_items(items: Iterable[str], separator: str = ", ") -> str:
    distinct_items = sorted(set(items))
    if (excess_count := len(distinct_items) - _MAX_LISTED_COUNT) > 0:
        distinct_items[_MAX_LISTED_COUNT:] = [f"and {excess_count:,} more"]
    return separator.join(distinct_items)
