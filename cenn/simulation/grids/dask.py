"""`simulate` for Dask arrays: blocks are stepped independently, and exchange halos between rounds.

Each task runs a `CpuGrid` on one padded block. That applies the template's boundary condition at
the block's border, but the error cannot cross the halo within a round. `stopping.Run` decides when
to stop, from the combined convergence statistics of all blocks.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cached_property, partial, reduce
from itertools import islice
from typing import cast
from uuid import uuid4

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from cenn.files.signals import exit_on_sigterm
from cenn.images.chunked.blocks import (
    add_halos,
    call_serially,
    is_marked_as_cells,
    validate_dask_array,
)
from cenn.images.chunked.layout import BlockIndex, Layout, split_length
from cenn.simulation.grids.base import ConvergenceStats, FloatDType, Inputs
from cenn.simulation.grids.cpu import Cpu, CpuGrid
from cenn.simulation.grids.runners import BlockView, StoredBlock, select_runner
from cenn.simulation.integrators import PassCoefficients, Stepper
from cenn.simulation.model import Model
from cenn.typing import Array, Shape, Window

# Keyed by the number of axes. Smaller chunks are merged, or scheduling would dominate the run time.
MIN_BLOCK_SIZES = {1: 65_536, 2: 512, 3: 64}
BLOCK_TO_HALO_RATIO = 16
MIN_PASSES_PER_ROUND, MAX_PASSES_PER_ROUND = 4, 64  # One RK4 step takes four passes.

type BlockFunction[R] = Callable[[Model, Inputs, Window], R]
# The fields of `Inputs` for each block: padded blocks, their Dask keys, or scalars.
type FieldsByBlock = dict[BlockIndex, list[object]]


class _ResultLayer(MaterializedLayer):
    """A graph layer that computes a simulation's results."""


class DaskGrid:
    """A `Steppable` over a Dask array. It skips blocks whose neighbourhood did not change."""

    extra_step_count = 0

    def __init__(self, model: Model, inputs: Inputs[da.Array]) -> None:
        self.model, self.inputs = model, inputs
        self.shape: Shape = inputs.u.shape
        self.dtype = inputs.u.dtype
        self._layout, self._passes_per_round = _choose_layout(model, inputs.u)
        self._runner = select_runner(math.prod(self.shape))
        self._state: dict[BlockIndex, StoredBlock] = {}  # empty until the first step
        self._last_round: tuple[Stepper, int] | None = None
        self._active_indices = self._layout.block_indices
        self._last_coefficients: PassCoefficients = ()
        self._cached_stats: dict[BlockIndex, ConvergenceStats] = {}

    def get_steps_per_round(self, stepper: Stepper) -> int:
        return self._passes_per_round // stepper.stage_count

    def advance(self, stepper: Stepper, step_count: int, will_read: bool = False) -> float:
        max_steps = self.get_steps_per_round(stepper)
        counts = (min(max_steps, step_count - start) for start in range(0, step_count, max_steps))
        return sum(count * self._run_round(stepper, count) for count in counts)

    def check_convergence(self, coefficients: PassCoefficients) -> ConvergenceStats:
        if coefficients != self._last_coefficients:
            self._last_coefficients, self._cached_stats = coefficients, {}
        indices = [index for index in self._layout.block_indices if index not in self._cached_stats]
        results = self._map_blocks(partial(_check_block_convergence, coefficients), indices)
        self._cached_stats.update(zip(indices, self._runner.gather(results), strict=True))
        flags, max_rates, output_sums = zip(*self._cached_stats.values(), strict=True)
        return ConvergenceStats(
            reduce(operator.or_, flags), float(np.max(max_rates)), sum(output_sums)
        )

    def read(self, at_equilibrium: bool = False) -> tuple[da.Array, da.Array]:
        read_block = partial(_read_block, at_equilibrium)
        return self._make_lazy_results(read_block, "read", self._persisted_fields)

    def solve_steady_state(self) -> tuple[da.Array, da.Array]:
        # A single pass can stay lazy. In a chain, though, each template would recompute all of its
        # predecessors, so an input that is itself a result is persisted.
        if any(isinstance(layer, _ResultLayer) for layer in self.inputs.u.dask.layers.values()):
            return self._make_lazy_results(_solve_block, "solve", self._persisted_fields)
        keys = self._split_fields(
            lambda array: [(array.name, *index) for index in self._layout.block_indices]
        )
        return self._make_lazy_results(_solve_block, "solve", keys, self._padded_arrays.values())

    def fork(self) -> DaskGrid:
        grid = copy(self)
        grid._persisted_fields = self._persisted_fields
        grid._state, grid._cached_stats = dict(self._state), {}
        return grid

    def promote_to_float64(self) -> DaskGrid:
        promoted = (
            field.astype(np.float64) if isinstance(field, da.Array) else field
            for field in self.inputs._replace(x0=self.read()[0])
        )
        return DaskGrid(self.model, Inputs._make(promoted))

    def _run_round(self, stepper: Stepper, step_count: int) -> float:
        """Advance the active blocks by `step_count` steps, and return their fraction of all."""
        # Repeating the same steps on an unchanged neighbourhood cannot change a block.
        is_repeat = self._last_round == (stepper, step_count)
        indices = self._active_indices if is_repeat else self._layout.block_indices
        runner = self._runner
        advance_block = partial(_advance_block, stepper, step_count, runner.on_disk)
        blocks = self._map_blocks(advance_block, indices)
        change_flags = runner.gather(runner.map(operator.attrgetter("changed"), blocks))
        self._state.update(zip(indices, blocks, strict=True))
        changed = {index for index, flag in zip(indices, change_flags, strict=True) if flag}
        self._active_indices = sorted(self._layout.add_neighbours(changed))
        self._last_round = stepper, step_count
        for index in self._active_indices:
            self._cached_stats.pop(index, None)
        return len(indices) / len(self._state)

    @exit_on_sigterm()  # Blocks may be temporary files, which are deleted at a normal exit.
    def _map_blocks[R](self, function: BlockFunction[R], indices: Sequence[BlockIndex]) -> list[R]:
        fields = [self._persisted_fields[index] for index in indices]
        task = partial(_apply_to_block, function, self.model, self._layout)
        return self._runner.map(task, indices, fields, self._get_state_parts(indices))

    def _make_lazy_results(
        self,
        function: BlockFunction[list[Array]],
        label: str,
        fields: FieldsByBlock,
        dependencies: Iterable[da.Array] = (),
    ) -> tuple[da.Array, da.Array]:
        """Return the state and output of `function`. `fields` may hold keys of `dependencies`."""
        layout, name = self._layout, f"{label}-{uuid4().hex}"
        task = partial(call_serially, _apply_to_block, function, self.model, layout)
        indices = layout.block_indices
        tasks = {
            (name, *index): (partial(task, index), fields[index], state_parts)
            for index, state_parts in zip(indices, self._get_state_parts(indices), strict=True)
        }
        graph = HighLevelGraph.from_collections(name, _ResultLayer(tasks), list(dependencies))
        meta = np.empty((0,) * len(self.shape), self.dtype)
        pairs = da.Array(graph, name, layout.chunks, meta=meta)
        state, output = (pairs.map_blocks(operator.itemgetter(i), meta=meta) for i in (0, 1))
        return state, output

    def _get_state_parts(self, indices: Sequence[BlockIndex]) -> list[list[BlockView | Array]]:
        """Return the parts of the padded state of each block in `indices`; none before a step."""
        if not self._state:
            return [[] for _ in indices]
        sources = [source for index in indices for source in self._layout.iter_parts(index)]
        blocks = [self._state[index] for index, _ in sources]
        parts = iter(self._runner.slice_blocks(blocks, [window for _, window in sources]))
        return [
            list(islice(parts, math.prod(self._layout.count_parts(index)))) for index in indices
        ]

    @cached_property
    def _padded_arrays(self) -> dict[str, da.Array]:
        """The inputs with halos, keyed by Dask name because `x0` is often `u` itself."""
        arrays = {field.name: field for field in self.inputs if isinstance(field, da.Array)}
        return {name: add_halos(array, self._layout) for name, array in arrays.items()}

    @cached_property
    def _persisted_fields(self) -> FieldsByBlock:
        """The fields of each block, computed once for all rounds."""
        with exit_on_sigterm():
            return self._split_fields(
                lambda array: self._runner.persist_blocks(array.to_delayed().ravel())
            )

    def _split_fields(self, get_blocks: Callable[[da.Array], Sequence[object]]) -> FieldsByBlock:
        blocks = {name: get_blocks(array) for name, array in self._padded_arrays.items()}
        return {
            block_index: [
                blocks[field.name][flat_index] if isinstance(field, da.Array) else field
                for field in self.inputs
            ]
            for flat_index, block_index in enumerate(self._layout.block_indices)
        }


class DaskDevice:
    """The `Device` for Dask arrays."""

    name, make_grid = "Dask arrays", DaskGrid

    def as_array(self, values: object) -> Array | da.Array:
        if not isinstance(values, da.Array):
            return Cpu().as_array(values)
        validate_dask_array(values)
        Cpu().as_array(meta_from_array(values))  # This raises if the blocks are masked arrays.
        return values

    def load_array(self, array: Array | da.Array, dtype: FloatDType) -> da.Array:
        return da.asarray(array).astype(dtype)

    def find_max_magnitude(self, array: da.Array) -> float:
        # Computing the maximum would decode a large image one more time.
        return 1.0 if is_marked_as_cells(array) else float(abs(array).max())

    def convert_result(self, array: da.Array, dtype: FloatDType, like: da.Array) -> da.Array:
        return array.astype(dtype).rechunk(like.chunks)


def _choose_layout(model: Model, u: da.Array) -> tuple[Layout, int]:
    """Return the block layout for `u`, and the number of passes that its halo allows."""
    control_radius = max(model.control.read_radius)
    feedback_radius = max(model.feedback.read_radius)
    sizes = [max(*lengths, MIN_BLOCK_SIZES[u.ndim]) for lengths in u.chunks]
    pass_count = min(sizes) // (BLOCK_TO_HALO_RATIO * feedback_radius or 1)
    pass_count = min(max(pass_count, MIN_PASSES_PER_ROUND), MAX_PASSES_PER_ROUND)
    halo = control_radius + pass_count * feedback_radius
    sizes = [max(size, 4 * halo) for size in sizes]  # Otherwise halos would dominate the cost.
    chunks = tuple(
        split_length(length, size, halo) for length, size in zip(u.shape, sizes, strict=True)
    )
    return Layout(chunks, halo, model.boundary_condition == "periodic"), pass_count


def _concatenate_parts(parts: Sequence[BlockView | Array], part_counts: Shape) -> Array:
    """Assemble `parts`, in row-major order, with `part_counts` of them along each axis."""
    nested: list[object] = [part[...] for part in parts]
    for count in reversed(part_counts[1:]):
        nested = [nested[start : start + count] for start in range(0, len(nested), count)]
    return np.block(cast("list[Array]", nested))


def _apply_to_block[R](
    function: BlockFunction[R],
    model: Model,
    layout: Layout,
    block_index: BlockIndex,
    fields: list[object],
    state_parts: list[BlockView | Array],
) -> R:
    u, x0, bias, free = fields
    if state_parts:
        x0 = _concatenate_parts(state_parts, layout.count_parts(block_index))
    inputs = Inputs._make(map(_load_field, (u, x0, bias, free)))
    return function(model, inputs, layout.get_core_window(block_index))


def _load_field(field: object) -> object:
    values = field[...] if isinstance(field, StoredBlock) else field
    return Cpu().load_array(values, values.dtype) if isinstance(values, np.ndarray) else values


def _advance_block(
    stepper: Stepper, step_count: int, on_disk: bool, model: Model, inputs: Inputs, core: Window
) -> StoredBlock:
    grid = CpuGrid(model, inputs)
    grid.advance(stepper, step_count)
    old_state, new_state = np.broadcast_to(inputs.x0, grid.shape), cast("Array", grid.state)
    changed = not np.array_equal(old_state[core], new_state[core])
    return StoredBlock(new_state[core], on_disk, changed)


def _check_block_convergence(
    coefficients: PassCoefficients, model: Model, inputs: Inputs, core: Window
) -> ConvergenceStats:
    return CpuGrid(model, inputs, core).check_convergence(coefficients)


def _read_block(at_equilibrium: bool, model: Model, inputs: Inputs, core: Window) -> list[Array]:
    return [field[core] for field in CpuGrid(model, inputs, core).read(at_equilibrium)]


def _solve_block(model: Model, inputs: Inputs, core: Window) -> list[Array]:
    return [field[core] for field in CpuGrid(model, inputs, core).solve_steady_state()]
