"""Discovery of the image files in a directory tree."""

import os
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path

from cenn.errors import CennError

IMAGE_SUFFIXES = frozenset(
    {".png", ".apng", ".gif", ".webp", ".avif", ".heic", ".heif", ".hif", ".bmp"}
    | {".tif", ".tiff", ".btf", ".stk", ".svs", ".ndpi", ".qptiff"}
    | {".jpg", ".jpeg", ".jpe", ".jfif", ".pbm", ".pgm", ".ppm", ".pnm"}
)
ZARR_SUFFIX = ".zarr"
# Where Synology, QNAP, Windows, macOS archives and Linux keep thumbnails, deleted files, snapshots
# and metadata. Windows varies the case of its names, so these are case-folded.
SYSTEM_DIRECTORY_NAMES = frozenset(
    {"@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot"}
    | {"$recycle.bin", "system volume information", "__macosx", "lost+found"}
)


def is_system_directory(path: Path) -> bool:
    """Return whether the name of `path` is in `SYSTEM_DIRECTORY_NAMES`, in any case."""
    return path.name.casefold() in SYSTEM_DIRECTORY_NAMES


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image suffix and is not hidden, as macOS's `._x.jpg` is.

    Args:
        path: The path, which need not exist.
    """
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def is_zarr(path: Path) -> bool:
    """Return whether `path` has the suffix of a Zarr store, a directory that holds one image."""
    return path.suffix.lower() == ZARR_SUFFIX


def find_images(directory: Path) -> list[Path]:
    """Return the image files in `directory` and its subdirectories, in a deterministic order.

    Args:
        directory: The directory to search.
    """
    return [path for path in walk_files(directory) if is_image_file(path)]


def walk_files(
    directory: Path, excluded: Collection[Path] = (), system_directories: list[Path] | None = None
) -> Iterator[Path]:
    """Yield the files and Zarr stores below `directory`.

    Hidden entries, system directories and `excluded` directories are skipped. Each skipped system
    directory is appended to `system_directories`. Symbolic links are followed, unless they point to
    an ancestor directory. A dangling or circular link is yielded as a file.
    """

    def walk_directory(parent: Path, excluded_ids: set[Hashable]) -> Iterator[Path]:
        excluded_ids = excluded_ids | {_get_directory_id(parent)}
        for entry in sorted(os.scandir(parent), key=lambda entry: entry.name):
            path = parent / entry.name
            if entry.name.startswith("."):
                continue
            is_directory = path.is_dir() if entry.is_symlink() else entry.is_dir()
            if not is_directory or is_zarr(path):
                yield path
            elif is_system_directory(path):
                if system_directories is not None:
                    system_directories.append(path)
            elif _get_directory_id(path) not in excluded_ids:
                yield from walk_directory(path, excluded_ids)

    try:
        # A case-insensitive file system has many paths for one directory, so compare identifiers.
        excluded_ids = {_get_directory_id(path) for path in excluded if path.is_dir()}
        yield from walk_directory(directory, excluded_ids)
    except OSError as error:
        raise CennError(f"Cannot list {error.filename}: {error.strerror}.") from error


def _get_directory_id(directory: Path) -> Hashable:
    stat = directory.stat()
    # Some network file systems report an inode number of 0 for every file.
    return (stat.st_dev, stat.st_ino) if stat.st_ino else directory.resolve()
