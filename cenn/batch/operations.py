"""The interface between batch processing and the operation that a command applies to images."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from cenn.images import Page
from cenn.images.metadata import Metadata
from cenn.images.pixels import Pixels

# "pixels" is an array for an image file, "values" an array for .npy, and "svg" a string. An array
# may have any dtype and channel count that its file format holds.
type OutputType = Literal["pixels", "values", "svg"]
type Content = Pixels | str | list[NDArray[np.uint8]]  # An image, text, or an animation's frames.

ANIMATION_SUFFIX = ".gif"


@dataclass(frozen=True)
class Outcome:
    """The result of an operation on one page or frame."""

    content: Pixels | str  # Has the requested output type. A Dask input produces a Dask array.
    warning: str | None = None
    notes: tuple[str, ...] = ()  # The summary counts the files with each note: "3 downsampled".
    # The files to write beside the output, by the suffix that replaces the output's.
    side_files: Mapping[str, Content] = field(default_factory=dict)
    metadata: Metadata | None = None  # Replaces the page's, if `content` is on another grid.


class Operation(Protocol):
    """A function applied to each image. It must be thread-safe, and picklable for clusters."""

    @property
    def output_types(self) -> Collection[OutputType]:
        """The output types that the operation supports."""

    @property
    def settings(self) -> Mapping[str, object]:
        """Every setting that affects the output, by user-facing name, for `make_provenance`."""

    def __call__(self, page: Page[Pixels], output_type: OutputType) -> Outcome:
        """Process `page`, an opaque NumPy or Dask array, after the run's intensity scale."""


@runtime_checkable
class SequentialOperation(Protocol):
    """An `Operation` whose result also depends on the earlier frames or pages of the file."""

    def start_sequence(self) -> Operation:
        """Return the operation for one file. It must be called with every frame, in order."""
