"""Expansion of command-line paths into input files."""

import errno
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path, PurePath

from cenn.errors import UsageError
from cenn.images.discovery import is_image_file, is_system_directory, is_zarr, walk_files
from cenn.images.video import VIDEO_SUFFIXES, is_video_file

# File managers create metadata files with these prefixes, which a shell's * can match.
IGNORED_PREFIXES = ("._", ".DS_Store", "Thumbs.db", "desktop.ini")
MAX_LISTED_SUFFIXES = 8  # This limits the summary of skipped files.


@dataclass(frozen=True)
class Source:
    """An input file, and its relative path in the output directory."""

    label: str  # The path as written on the command line.
    path: Path
    relative_path: Path
    qualified_path: Path  # Relative to the common ancestor of all inputs, to resolve collisions.


@dataclass
class Skipped:
    """The entries of the input directories that are not inputs."""

    counts_by_suffix: Counter[str] = field(default_factory=Counter)
    system_directories: list[Path] = field(default_factory=list)

    def format_summary(self, accepts_videos: bool) -> str | None:
        """Describe the entries, most frequent first, such as "12 .cr2, 1 .txt"."""
        listed = self.counts_by_suffix.most_common(MAX_LISTED_SUFFIXES)
        parts = [f"{count} {suffix or 'with no suffix'}" for suffix, count in listed]
        if unlisted_count := self.counts_by_suffix.total() - sum(count for _, count in listed):
            parts.append(f"{unlisted_count} of other types")
        if count := len(self.system_directories):
            names = ", ".join(sorted({path.name for path in self.system_directories}))
            parts.append(f"{count} system director{'y' if count == 1 else 'ies'} ({names})")
        text = ", ".join(parts)
        if self.counts_by_suffix.keys() & VIDEO_SUFFIXES:
            requirement = (
                "pip install 'cenn[video]'"
                if accepts_videos
                else "cenn edges or cenn run, without --format, --channels or --animate"
            )
            text += f" (videos need {requirement})"
        return text or None


def find_sources(
    inputs: Sequence[Path], output: Path, include_videos: bool = True
) -> tuple[list[Source], Skipped]:
    """Return the distinct input files under `inputs`, and the entries that were skipped.

    A single input directory maps to `output` itself. Several each map to a subdirectory.
    """
    for path in inputs:
        if not os.path.lexists(path):
            raise UsageError(f"The input {path} does not exist.")
    # A shell's * also matches system directories. One that is the only input was chosen on purpose.
    skipped = Skipped()
    if len(inputs) > 1:
        skipped.system_directories += filter(is_system_directory, inputs)
        inputs = [path for path in inputs if not is_system_directory(path)]
    original_paths = {_make_absolute(path): path for path in inputs}
    directories = [path for path in original_paths if path.is_dir() and not is_zarr(path)]
    if output.resolve().exists() and any(map(output.resolve().samefile, directories)):
        raise UsageError(
            f"--output {output} is also an input directory, so outputs would overwrite inputs or "
            f"be read as inputs. Specify a different directory, such as {output / 'results'}."
        )
    input_depth = count_common_parts(
        path if path in directories else path.parent for path in original_paths
    )
    directory_depth = count_common_parts(directories)

    sources: dict[Path, Source] = {}
    for absolute_path, path in original_paths.items():
        if absolute_path not in directories and not path.name.startswith(IGNORED_PREFIXES):
            qualified_path = strip_leading_parts(absolute_path, input_depth)
            source = Source(str(path), absolute_path, Path(path.name), qualified_path)
            sources.setdefault(absolute_path, source)
    for directory in directories:
        for path in walk_files(
            original_paths[directory], [output.resolve()], skipped.system_directories
        ):
            absolute_path = directory / path.relative_to(original_paths[directory])
            is_supported = (
                is_image_file(path) or is_zarr(path) or (include_videos and is_video_file(path))
            )
            if is_supported or _is_symlink_loop(path):
                relative_path = strip_leading_parts(absolute_path, directory_depth)
                qualified_path = strip_leading_parts(absolute_path, input_depth)
                source = Source(str(path), absolute_path, relative_path, qualified_path)
                sources.setdefault(absolute_path, source)
            elif absolute_path not in sources and not path.name.startswith(IGNORED_PREFIXES):
                skipped.counts_by_suffix[path.suffix.lower()] += 1
    return list(sources.values()), skipped


def count_common_parts(directories: Iterable[PurePath]) -> int:
    """Return the number of leading parts that `directories` share, which is 0 across drives."""
    parts_by_depth = zip(*(directory.parts for directory in directories), strict=False)
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, parts_by_depth)))


def strip_leading_parts(path: PurePath, depth: int) -> Path:
    """Remove `depth` leading parts from the absolute `path`. A kept drive becomes a directory."""
    drive = re.sub(r"\W+", "-", path.drive).strip("-")
    return Path(*(drive, *path.parts[1:])[depth:])


def _make_absolute(path: Path) -> Path:
    """Resolve `..` and symbolic links in the parents of `path`, but keep its final component."""
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def _is_symlink_loop(path: Path) -> bool:
    """Return whether `path` is a symbolic link loop.

    Its intended target may be an image directory, so it is reported regardless of its suffix.
    """
    try:
        path.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False
