"""Executors for the rounds of a Dask simulation: local threads, or the current cluster.

The tasks of a round are independent, so a round is one `map` call. Building a Dask graph for each
round would cost more than its steps.
"""

import operator
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Protocol, cast

import dask
import numpy as np
from dask.delayed import Delayed, delayed

from cenn.images.chunked.blocks import call_serially
from cenn.kernels.runtime.threads import get_worker_count, map_threads
from cenn.typing import Array, Window

if TYPE_CHECKING:
    import distributed

type Client = distributed.Client

# Above this cell count, `ThreadRunner` stores blocks on disk.
MAX_CELLS_IN_MEMORY = 64_000_000


class StoredBlock:
    """A block retained between rounds, in memory or in a file that is deleted with this object."""

    def __init__(self, array: Array, on_disk: bool = False, changed: bool = True) -> None:
        self.changed = changed
        self._storage = self._write_file(array) if on_disk else np.ascontiguousarray(array)

    def __getitem__(self, window: Window | EllipsisType) -> Array:
        if isinstance(self._storage, Path):
            return np.array(np.load(self._storage, mmap_mode="r")[window])
        return self._storage[window]

    def __reduce__(self) -> tuple[type[StoredBlock], tuple[Array, bool, bool]]:
        return StoredBlock, (self[...], False, self.changed)  # This process owns the file.

    def __sizeof__(self) -> int:
        """Return the bytes held in memory, which a cluster worker uses to decide when to spill."""
        return getattr(self._storage, "nbytes", 0)

    def _write_file(self, array: Array) -> Path:
        directory = dask.config.get("temporary-directory", None)
        if directory:
            Path(directory).mkdir(parents=True, exist_ok=True)
        descriptor, filename = tempfile.mkstemp(prefix="cenn-", suffix=".npy", dir=directory)
        weakref.finalize(self, Path(filename).unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as file:
            np.save(file, array)
        return Path(filename)


class BlockView:
    """A window of a `StoredBlock` that is not read until a task indexes it."""

    def __init__(self, block: StoredBlock, window: Window) -> None:
        self.block, self.window = block, window

    def __getitem__(self, window: Window | EllipsisType) -> Array:
        return self.block[self.window][window]


class Runner(Protocol):
    """An executor of per-block tasks.

    On a cluster, each result that is typed as a value is a future of that value. Callers therefore
    only pass results to the runner's methods or to a Dask graph, until `gather` resolves them.
    """

    on_disk: bool

    def persist_blocks(self, blocks: Sequence[Delayed]) -> Sequence[StoredBlock]: ...

    def slice_blocks(
        self, blocks: Sequence[StoredBlock], windows: Sequence[Window]
    ) -> Sequence[BlockView | Array]: ...

    def map[**P, R](self, function: Callable[P, R], *arguments: Sequence[object]) -> list[R]: ...

    def gather[R](self, results: list[R]) -> list[R]: ...


class ThreadRunner:
    """The `Runner` for local threads. Results are plain values."""

    def __init__(self, cell_count: int) -> None:
        self.on_disk = cell_count > MAX_CELLS_IN_MEMORY

    def persist_blocks(self, blocks: Sequence[Delayed]) -> Sequence[StoredBlock]:
        tasks = map(delayed(partial(StoredBlock, on_disk=self.on_disk)), blocks)
        return dask.compute(*tasks, num_workers=get_worker_count())

    def slice_blocks(
        self, blocks: Sequence[StoredBlock], windows: Sequence[Window]
    ) -> list[BlockView]:
        return list(map(BlockView, blocks, windows, strict=False))

    def map[**P, R](self, function: Callable[P, R], *arguments: Sequence[object]) -> list[R]:
        calls: list[Callable[[], R]] = [
            partial(function, *row) for row in zip(*arguments, strict=True)
        ]
        if len(calls) == 1:
            return [calls[0]()]
        return list(map_threads(operator.call, calls))

    def gather[R](self, results: list[R]) -> list[R]:
        return results


class ClusterRunner:
    """The `Runner` for a cluster, which spills results to disk and recomputes lost ones."""

    on_disk = False

    def __init__(self, client: Client) -> None:
        self._client = client

    def persist_blocks(self, blocks: Sequence[Delayed]) -> Sequence[StoredBlock]:
        return self._client.compute(list(map(delayed(StoredBlock), blocks)))

    def slice_blocks(self, blocks: Sequence[StoredBlock], windows: Sequence[Window]) -> list[Array]:
        """Slice each block on its own worker, so that only halos cross the network."""
        return self.map(StoredBlock.__getitem__, blocks, windows)

    def map[**P, R](self, function: Callable[P, R], *arguments: Sequence[object]) -> list[R]:
        futures = self._client.map(partial(call_serially, function), *arguments, pure=False)
        return cast("list[R]", futures)

    def gather[R](self, results: list[R]) -> list[R]:
        return self._client.gather(results)


def select_runner(cell_count: int) -> Runner:
    """Return a runner for the current `distributed.Client`, or for threads if there is none."""
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    return ThreadRunner(cell_count) if client is None else ClusterRunner(client)
