"""The partition of a grid into blocks, and the windows of their neighbours that form the halos."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from cenn.typing import Shape, Slice, Window

type BlockIndex = tuple[int, ...]


def split_length(length: int, chunk_size: int, min_size: int) -> tuple[int, ...]:
    """Split `length` into chunks of `chunk_size`. A remainder below `min_size` extends the last."""
    count, remainder = divmod(length, chunk_size)
    if count and remainder < max(min_size, 1):
        count, remainder = count - 1, chunk_size + remainder
    return (chunk_size,) * count + (remainder,)


@dataclass(frozen=True)
class Layout:
    """A grid of blocks, each padded by `halo` on every side that has a neighbour."""

    chunks: tuple[tuple[int, ...], ...]
    halo: int
    periodic: bool

    @cached_property
    def block_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.chunks))

    @cached_property
    def block_indices(self) -> list[BlockIndex]:
        return list(product(*map(range, self.block_counts)))

    def get_block_shape(self, block_index: BlockIndex) -> Shape:
        return tuple(sizes[index] for sizes, index in zip(self.chunks, block_index, strict=True))

    def get_core_window(self, block_index: BlockIndex) -> Window:
        """Return the window of the padded block `block_index` that excludes its halo."""
        starts = (
            self.halo * self._has_neighbour(axis, index - 1)
            for axis, index in enumerate(block_index)
        )
        shape = self.get_block_shape(block_index)
        return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))

    def count_parts(self, block_index: BlockIndex) -> tuple[int, ...]:
        """Return the number of parts of the padded block `block_index` along each axis."""
        return tuple(len(self._list_parts(axis, index)) for axis, index in enumerate(block_index))

    def iter_parts(self, block_index: BlockIndex) -> Iterator[tuple[BlockIndex, Window]]:
        """Yield the source block and window of each part of a padded block, in row-major order."""
        parts_by_axis = (self._list_parts(axis, index) for axis, index in enumerate(block_index))
        for part in product(*parts_by_axis):
            source_index, window = zip(*part, strict=True)
            yield source_index, window

    def add_neighbours(self, block_indices: set[BlockIndex]) -> set[BlockIndex]:
        """Return the union of `block_indices` and their neighbours."""
        return {neighbour for index in block_indices for neighbour, _ in self.iter_parts(index)}

    def _has_neighbour(self, axis: int, index: int) -> bool:
        """Return whether block `index` on `axis` supplies a halo.

        A single block on a periodic axis needs none, because it wraps around internally.
        """
        count = self.block_counts[axis]
        return self.halo > 0 and count > 1 and (self.periodic or 0 <= index < count)

    def _list_parts(self, axis: int, index: int) -> list[tuple[int, Slice]]:
        count = self.block_counts[axis]
        before = [((index - 1) % count, slice(-self.halo, None))]
        after = [((index + 1) % count, slice(self.halo))]
        return [
            *before * self._has_neighbour(axis, index - 1),
            (index, slice(None)),
            *after * self._has_neighbour(axis, index + 1),
        ]
