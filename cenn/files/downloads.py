"""Downloading, verifying and extracting the public data sets that the commands use."""

import gzip
import hashlib
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path

import requests
import urllib3

from cenn.errors import CennError, validate_choice
from cenn.files.atomic import atomic_path, remove_partial_files, validate_writable

CHUNK_SIZE = 2**16
TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Archive:
    """The published archive of a data set."""

    url: str
    sha256: str
    size: int
    directory_name: str  # The archive's top-level directory.
    credit: str

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


ARCHIVES = {
    "bsds500": Archive(
        "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/BSR/BSR_bsds500.tgz",
        "97e49d31764f3912f0c4122707d53062ac9e783ba0f095e447a4d53c1a41af8e",
        70_763_455,
        "BSR",
        "Arbeláez, Maire, Fowlkes and Malik, 2011; for research and education",
    ),
    "cifar10": Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        170_052_171,
        "cifar-10-batches-bin",
        "Krizhevsky, Nair and Hinton, 2009",
    ),
}


def get_archive(name: str) -> Archive:
    """Return the archive of the data set `name`, which is case-insensitive."""
    return ARCHIVES[validate_choice("The data set name", name.lower(), ARCHIVES)]


def fetch_archive(
    archive: Archive,
    parent_directory: Path,
    mirror_url: str | None = None,
    on_bytes: Callable[[int], object] = lambda count: None,
) -> Path:
    """Download, verify and extract `archive` into `parent_directory`, unless already extracted.

    A copy of the archive file in `parent_directory` replaces the download from `mirror_url` or
    `archive.url`, which reports its progress to `on_bytes`. The returned directory is created
    atomically.
    """
    directory = parent_directory / archive.directory_name
    if any(directory.glob("[!.]*")):
        return directory
    validate_writable(directory)
    parent_directory.mkdir(parents=True, exist_ok=True)
    if (local_path := parent_directory / archive.file_name).is_file():
        opened_archive = _open_local_archive(archive, local_path)
    else:
        url = mirror_url or archive.url
        opened_archive = _download_archive(archive, url, parent_directory, on_bytes)
    with opened_archive as file, atomic_path(directory) as temporary_path:
        _extract_directory(file, archive.directory_name, temporary_path)
        if directory.is_dir():  # It may contain hidden files, such as .gitkeep.
            shutil.copytree(directory, temporary_path, symlinks=True, dirs_exist_ok=True)
    remove_partial_files([directory])
    return directory


@contextmanager
def _open_local_archive(archive: Archive, path: Path) -> Iterator[BufferedIOBase]:
    with path.open("rb") as file:
        if (checksum := _compute_checksum(file)) != archive.sha256:
            raise CennError(
                f"{path} is not the official archive: its SHA-256 must be {archive.sha256}, "
                f"but got {checksum}. Move or delete the file."
            )
        yield file


@contextmanager
def _download_archive(
    archive: Archive, url: str, directory: Path, on_bytes: Callable[[int], object]
) -> Iterator[BufferedIOBase]:
    """Yield the verified body of `url`, as a file in `directory` that ends with the process."""
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            headers = {"Accept-Encoding": "identity"}
            with requests.get(
                url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS
            ) as response:
                response.raise_for_status()
                for chunk in response.raw.stream(CHUNK_SIZE, decode_content=False):
                    on_bytes(file.write(chunk))
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise CennError(
                f"Could not download {url} ({error}). Retry, pass a mirror with --url, "
                f"or copy {archive.file_name} to {directory}."
            ) from None
        # "Content-Encoding: gzip" may label the archive's own compression, or a second layer.
        for candidate in (file, gzip.GzipFile(fileobj=file, mode="rb")):
            file.seek(0)
            if _compute_checksum(candidate) == archive.sha256:
                yield candidate
                return
    raise CennError(
        f"The file at {url} is damaged or is a different archive: "
        f"its SHA-256 checksum is not {archive.sha256}."
    )


def _compute_checksum(file: BufferedIOBase) -> str | None:
    """Return the SHA-256 of `file` and rewind it, or return None if it cannot be decompressed."""
    try:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    except gzip.BadGzipFile, EOFError, zlib.error:
        return None
    file.seek(0)
    return checksum


def _extract_directory(file: BufferedIOBase, directory_name: str, destination: Path) -> None:
    """Extract the contents of `directory_name`, in the tar archive `file`, to `destination`."""
    with tarfile.open(fileobj=file, mode="r|*") as tar_file:
        for member in tar_file:
            if (path := Path(member.name)).is_relative_to(directory_name):
                relative_name = str(path.relative_to(directory_name))
                tar_file.extract(member.replace(name=relative_name), destination, filter="data")
