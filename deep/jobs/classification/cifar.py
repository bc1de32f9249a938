"""The binary format of CIFAR-10."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cenn.errors import CennError

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
TRAIN_FILES = [f"data_batch_{number}.bin" for number in range(1, 6)]
TEST_FILE = "test_batch.bin"

_RECORD_DTYPE = np.dtype([("label", np.uint8), ("planes", np.uint8, (3, 32, 32))])


def find_cifar(directory: Path) -> Path | None:
    """Return `directory` or its subdirectory if it contains CIFAR-10 batch files, or else None."""
    for candidate in (directory, directory / "cifar-10-batches-bin"):
        if (candidate / TRAIN_FILES[0]).is_file() or (candidate / TEST_FILE).is_file():
            return candidate
    pickle_directories = directory, directory / "cifar-10-batches-py"
    if any((candidate / "data_batch_1").is_file() for candidate in pickle_directories):
        raise CennError(
            f"{directory} must contain CIFAR-10 in the binary format, but contains pickle files, "
            "which are unsafe to load. Download the binary format with `cenn fetch cifar10`."
        )
    return None


def read_batch(path: Path) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Read the pixels (N, 32, 32, 3) and the labels (N,) from the batch file `path`."""
    records = np.fromfile(path, _RECORD_DTYPE)
    is_complete = 0 < records.nbytes == path.stat().st_size
    if not is_complete or records["label"].max() >= len(CLASSES):
        raise CennError(
            f"{path} is truncated or is not a CIFAR-10 batch file: expected complete records of "
            f"{_RECORD_DTYPE.itemsize:,} bytes with labels below {len(CLASSES)}."
        )
    return np.ascontiguousarray(records["planes"].transpose(0, 2, 3, 1)), records["label"]
