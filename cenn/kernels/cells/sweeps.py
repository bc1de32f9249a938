"""A time loop over many small networks at once, with one network in each lane.

The fields of a group of networks have shape (slab, position, layer, lane). A table holds the index
of each position's neighbours, so the kernel does not depend on the grid's shape or boundary. With
very few cells it does: their loop is unrolled, and the fields stay in registers.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from cenn.kernels.cells.equations import (
    DRIVE,
    FLAGS,
    SHARED_X,
    STAGE,
    ZERO_OFFSET,
    Equation,
    Offset,
    StencilPattern,
    X,
    Y,
    compute_output,
    compute_rate,
    evaluate_polynomial,
    initialize_fields,
)
from cenn.kernels.runtime import simd
from cenn.kernels.runtime.simd import Index, Pointer, Value
from cenn.kernels.runtime.threads import ParallelKernel, parallel
from cenn.typing import Array, FloatArray, IntArray

SAVED_X, CONSTANT_DRIVE, BIAS, DELAYED_U, DELAYED_Y, SLAB_COUNT = range(SHARED_X + 2, SHARED_X + 8)
_DOUBLE_BUFFERED_FIELDS = Y, SHARED_X
# The parts of a step in the history, in the order of the arguments of `interpolate_step`.
START_STATE, END_STATE, START_RATE, END_RATE, HISTORY_PART_COUNT = range(5)


class SweepLayout(NamedTuple):
    """All that a time loop is compiled for.

    A position's weights are those of each of `layers`, and then those of each of `drive_terms`.
    """

    operation: Equation
    stage_offsets: tuple[float, ...]  # The time of each pass, as a fraction of the step.
    layers: tuple[StencilPattern, ...]
    has_layers: bool  # Whether the first axis of an offset is the layer, not a spatial axis.
    channel_count: int  # The length of a slab's layer axis, which also holds the inputs.
    vector_count: int  # The vectors of a cell. They are independent, which hides their latency.
    width: int  # The lanes of each vector.
    offsets: tuple[Offset, ...]  # The spatial offset of each column of the neighbour table.
    unrolled_neighbours: tuple[tuple[int, ...], ...] = ()  # That table, to unroll the positions.
    signal_fields: tuple[int, ...] = ()  # The fields that are loaded at each stage time.
    # Each field that is summed into the drive at each stage time, with its pattern in each layer.
    drive_terms: tuple[tuple[int, tuple[StencilPattern, ...]], ...] = ()

    def __repr__(self) -> str:
        # This is a key of the kernel cache, and a function's own repr has its address.
        return f"SweepLayout({self.operation.__name__}, {self[1:]})"

    @property
    def lane_count(self) -> int:
        return self.vector_count * self.width

    @property
    def is_driven(self) -> bool:
        return bool(self.signal_fields or self.drive_terms)

    @property
    def has_history(self) -> bool:
        return DELAYED_Y in dict(self.drive_terms)

    @property
    def stage_times(self) -> tuple[float, ...]:
        """The distinct values of `stage_offsets`."""
        return tuple(dict.fromkeys(self.stage_offsets))


class StepTables[Floats = FloatArray, Integers = IntArray](NamedTuple):
    """The arguments of each step, with one row for each whole step and then one for each remainder.

    In a loop that is not driven, all whole steps share the first row, and only `sizes` is read.
    """

    sizes: Floats
    signals: Floats  # (row, stage time, signal field, position, channel)
    history_slots: Integers  # (row, stage time + 1): the delayed steps, then this step
    interpolations: Floats  # (row, stage time, 2): `dt` and `elapsed` in each delayed step


def interpolate_step[T: (Array, Value)](
    start_state: T, end_state: T, start_rate: T, end_rate: T, dt: T | float, elapsed: T | float
) -> T:
    """Return the state after the fraction `elapsed` of a step, from the cubic Hermite polynomial.

    With the rates of the first and last stage, it is the Runge-Kutta method's continuous extension,
    which preserves its order.
    """
    remaining = 1 - elapsed
    state = start_state + elapsed * elapsed * (1 + 2 * remaining) * (end_state - start_state)
    state += dt * elapsed * remaining * remaining * start_rate
    state -= dt * elapsed * elapsed * remaining * end_rate
    return state


@cache
def compile_time_loop(layout: SweepLayout) -> ParallelKernel:
    """Return a kernel with one task for each index in `groups`.

    For each sample, it steps until `step_stops[sample]` steps are done. If `has_remainder[sample]`,
    it takes one more step, which it undoes once the sample is stored. The last elements of both
    arrays have no sample. With no step, the kernel only computes Y from X.

    `weights` has shape (group, position, weight, lane), with one position if all share their
    weights. `coefficients` has a row for each pass, which is multiplied by the step size.
    """

    @simd.traced
    def emit_loop(
        sizes: tuple[Value, Value],
        arrays: tuple[Pointer, Pointer, Pointer, Pointer, Pointer],
        tables: tuple[Pointer, Pointer, Pointer, Pointer],
        schedule: tuple[Pointer, Pointer, Value],
        samples: Pointer,
        sample_count: Value,
    ) -> None:
        simd.align_stack()
        step_stops, has_remainder, first_remainder_row = schedule
        group = _Group(layout, *sizes, *arrays, StepTables(*tables))
        step_count = simd.Variable(simd.full(0, "i8"))
        remainder_row = simd.Variable(first_remainder_row)
        group.initialize()
        for sample in simd.for_range(0, sample_count + 1, unroll=1):
            # With this loop, a step is emitted only once for the whole steps and the remainder.
            for is_remainder in simd.for_range(0, 1 + has_remainder[sample], unroll=1):
                is_whole = is_remainder == 0
                start = simd.where(is_whole, step_count.value, remainder_row.value)
                with simd.if_then(is_remainder == 1):
                    group.copy_field(X, SAVED_X)
                    remainder_row.value += 1
                stop = simd.where(is_whole, step_stops[sample], start + 1)
                if not layout.is_driven:
                    coefficients = group.compute_coefficients(simd.where(is_whole, 0, start))
                for row in simd.for_range(start, stop, unroll=1):
                    if layout.is_driven:
                        coefficients = group.compute_coefficients(row)
                    group.take_step(row, coefficients)
            step_count.value = step_stops[sample]
            with simd.if_then(sample < sample_count):
                group.store_state(samples, sample)
            with simd.if_then(has_remainder[sample] != 0):
                group.copy_field(SAVED_X, X)
                group.initialize()
        group.fields.flush()

    def run_group(
        task_index: int,
        worker_index: int,
        groups: IntArray,
        fields: FloatArray,
        history: FloatArray,
        neighbours: IntArray,
        weights: FloatArray,
        coefficients: FloatArray,
        tables: tuple[Array, ...],
        schedule: tuple[IntArray, Array, int],
        samples: FloatArray,
    ) -> None:
        group = groups[task_index]
        weight_stride = weights[0, 0].size if weights.shape[1] > 1 else 0
        arrays = fields[group], history[group], neighbours, weights[group], coefficients
        sizes = len(neighbours), weight_stride
        emit_loop(sizes, arrays, tables, schedule, samples[group], samples.shape[1])

    return parallel(run_group)


class _MemoryFields:
    """The fields of a group, which are loaded and stored at each use.

    `index` selects one of the vectors at a position: channel * `vector_count` + vector.
    """

    def __init__(self, layout: SweepLayout, pointer: Pointer, position_count: Index) -> None:
        self._layout, self._pointer, self._position_count = layout, pointer, position_count
        self._parity = simd.Variable(simd.full(1, "i8"))  # The first swap selects the first slabs.

    def read(self, field: int, position: Index, index: int) -> Value:
        slab = field + self._parity.value if field in _DOUBLE_BUFFERED_FIELDS else field
        return self._locate(slab, position, index).load(0, self._layout.width)

    def write(self, field: int, position: Index, index: int, value: Value) -> None:
        slab = field + 1 - self._parity.value if field in _DOUBLE_BUFFERED_FIELDS else field
        self._locate(slab, position, index).store(0, value)

    def swap_buffers(self) -> None:
        """Make the latest values of Y and SHARED_X visible to `read`."""
        self._parity.value ^= 1

    def flush(self) -> None:
        """Store the results that are held in registers."""

    def _locate(self, slab: Index, position: Index, index: int) -> Pointer:
        # The last position of each slab is a ghost, which holds the value of a fixed boundary.
        layout, row = self._layout, slab * (self._position_count + 1) + position
        return self._pointer + (
            row * layout.channel_count * layout.lane_count + index * layout.width
        )


class _RegisterFields(_MemoryFields):
    """The fields of a group whose positions are unrolled. LLVM removes the unused ones."""

    def __init__(self, layout: SweepLayout, pointer: Pointer, position_count: int) -> None:
        super().__init__(layout, pointer, position_count)
        self._cells = list(
            itertools.product(
                range(position_count + 1), range(layout.channel_count * layout.vector_count)
            )
        )
        self._variables: dict[tuple[int, Index, int], simd.Variable] = {
            (slab, *cell): simd.Variable(self._locate(slab, *cell).load(0, layout.width))
            for slab in range(SLAB_COUNT)
            for cell in self._cells
        }

    def read(self, field: int, position: Index, index: int) -> Value:
        return self._variables[field, position, index].value

    def write(self, field: int, position: Index, index: int, value: Value) -> None:
        self._variables[field + (field in _DOUBLE_BUFFERED_FIELDS), position, index].value = value

    def swap_buffers(self) -> None:
        for field, cell in itertools.product(_DOUBLE_BUFFERED_FIELDS, self._cells):
            self._variables[field, *cell].value = self.read(field + 1, *cell)

    def flush(self) -> None:
        for field, cell in itertools.product((X, FLAGS, Y), self._cells):
            self._locate(field, *cell).store(0, self.read(field, *cell))


@dataclass
class _Group:
    """The operations of the time loop on one group of networks."""

    layout: SweepLayout
    position_count: Index
    weight_stride: Value
    pointer: Pointer
    history: Pointer  # (slot, part, position, layer, lane)
    neighbours: Pointer
    weights: Pointer
    coefficients: Pointer
    tables: StepTables[Pointer, Pointer]

    def __post_init__(self) -> None:
        if self.layout.unrolled_neighbours:
            self.position_count = count = len(self.layout.unrolled_neighbours)
            self.fields: _MemoryFields = _RegisterFields(self.layout, self.pointer, count)
        else:
            self.fields = _MemoryFields(self.layout, self.pointer, self.position_count)
        self._state_size = self.position_count * len(self.layout.layers) * self.layout.lane_count

    def initialize(self) -> None:
        for cell in self._iter_cells():
            initialize_fields(cell, cell.pattern, self.layout.operation)
        self.fields.swap_buffers()

    def copy_field(self, source: int, target: int) -> None:
        for cell in self._iter_cells():
            cell.write(target, cell.read(source))

    def store_state(self, states: Pointer, index: Index) -> None:
        for cell in self._iter_cells():
            self._locate(states, index, cell).store(0, cell.read(X))

    def compute_coefficients(self, row: Value) -> list[list[Value]]:
        """Return the coefficients of each pass of the step at `row` of the tables."""
        dt, dtype = self.tables.sizes[row], self.pointer.dtype
        return [
            [(dt * self.coefficients[3 * stage + index]).astype(dtype) for index in range(3)]
            for stage in range(len(self.layout.stage_offsets))
        ]

    def take_step(self, row: Value, coefficients: Sequence[Sequence[Value]]) -> None:
        offsets = self.layout.stage_offsets
        for stage, offset in enumerate(offsets):
            if self.layout.is_driven and offset not in offsets[:stage]:
                self._update_drive(row, self.layout.stage_times.index(offset))
            for cell in self._iter_cells(coefficients[stage], ends_step=stage == len(offsets) - 1):
                if self.layout.has_history:
                    self._apply_and_record(cell, row, starts_step=stage == 0)
                else:
                    self.layout.operation(cell, cell.pattern)
            self.fields.swap_buffers()

    def _apply_and_record(self, cell: _LaneCell, row: Value, starts_step: bool) -> None:
        """Apply the operation to `cell`, and store the parts of the step that it determines."""
        x = cell.read(X if starts_step else STAGE)
        rate = compute_rate(cell, cell.pattern, x)  # LLVM merges this with the operation's own.
        self.layout.operation(cell, cell.pattern)
        parts = {START_STATE: x, START_RATE: rate} if starts_step else {}
        if cell.ends_step:
            parts |= {END_STATE: cell.read(X), END_RATE: rate}
        for part, value in parts.items():
            self._locate_history(row, len(self.layout.stage_times), part, cell).store(0, value)

    def _update_drive(self, row: Value, time_index: int) -> None:
        layout = self.layout
        table_index = row * len(layout.stage_times) + time_index
        for index, field in enumerate(layout.signal_fields):
            self._load_signal(field, table_index * len(layout.signal_fields) + index)
        if layout.has_history:
            dt, elapsed = (self.tables.interpolations[2 * table_index + i] for i in range(2))
            for cell in self._iter_cells():
                start_state, end_state, start_rate, end_rate = (
                    self._locate_history(row, time_index, part, cell).load(0, layout.width)
                    for part in range(HISTORY_PART_COUNT)
                )
                x = interpolate_step(start_state, end_state, start_rate, end_rate, dt, elapsed)
                cell.write(DELAYED_Y, compute_output(cell, cell.pattern, x))
        for cell in self._iter_cells():
            drive, start = cell.read(CONSTANT_DRIVE), _count_weights(layout.layers)
            if BIAS in layout.signal_fields:
                drive += cell.read(BIAS)
            for field, patterns in layout.drive_terms:
                weights = cell.iter_weights_from(start + _count_weights(patterns[: cell.layer]))
                terms = patterns[cell.layer].terms
                drive = evaluate_polynomial(terms, weights, partial(cell.read, field), drive)
                start += _count_weights(patterns)
            cell.write(DRIVE, drive)

    def _load_signal(self, field: int, plane_index: Value) -> None:
        """Broadcast the plane at `plane_index` of the table of signals to each lane of `field`."""
        channel_count, vector_count = self.layout.channel_count, self.layout.vector_count
        for position, _ in self._iter_positions():
            start = (plane_index * self.position_count + position) * channel_count
            for index in range(channel_count * vector_count):
                value = self.tables.signals[start + index // vector_count]
                vector = simd.full(value, value.dtype, self.layout.width)
                self.fields.write(field, position, index, vector)

    def _locate_history(self, row: Value, column: int, part: int, cell: _LaneCell) -> Pointer:
        slot = self.tables.history_slots[row * (len(self.layout.stage_times) + 1) + column]
        return self._locate(self.history, slot * HISTORY_PART_COUNT + part, cell)

    def _locate(self, states: Pointer, index: Index, cell: _LaneCell) -> Pointer:
        """Return the address of `cell` in `states`, which is (index, position, layer, lane)."""
        cell_index = cell.positions[ZERO_OFFSET] * len(self.layout.layers) + cell.layer
        lane = cell.vector * self.layout.width
        return states + (index * self._state_size + cell_index * self.layout.lane_count + lane)

    def _iter_positions(self) -> Iterator[tuple[Index, Sequence[Index]]]:
        """Yield each position, with its row of the neighbour table."""
        if self.layout.unrolled_neighbours:
            yield from enumerate(self.layout.unrolled_neighbours)
            return
        count = len(self.layout.offsets)
        for position in simd.for_range(0, self.position_count, unroll=1):
            yield position, [self.neighbours[position * count + index] for index in range(count)]

    def _iter_cells(
        self, coefficients: Sequence[Value] = (), ends_step: bool = True
    ) -> Iterator[_LaneCell]:
        for position, neighbours in self._iter_positions():
            positions = dict(zip(self.layout.offsets, neighbours, strict=True))
            positions[ZERO_OFFSET] = position
            weights = self.weights + position * self.weight_stride
            indices = range(self.layout.vector_count), range(len(self.layout.layers))
            for vector, layer in itertools.product(*indices):
                yield _LaneCell(
                    self.layout,
                    self.fields,
                    positions,
                    layer,
                    vector,
                    weights,
                    coefficients,
                    ends_step,
                )


@dataclass
class _LaneCell:
    """A `Cell` whose values hold the same cell of the networks in one vector."""

    layout: SweepLayout
    fields: _MemoryFields
    positions: dict[Offset, Index]  # The position at each spatial offset.
    layer: int
    vector: int
    weights: Pointer
    coefficients: Sequence[Value]
    ends_step: bool

    @property
    def pattern(self) -> StencilPattern:
        return self.layout.layers[self.layer]

    def read(self, field: int, offset: Offset = ZERO_OFFSET) -> Value:
        plane, row, column = offset
        if self.layout.has_layers:
            return self.fields.read(field, self.positions[0, row, column], self._get_index(plane))
        return self.fields.read(field, self.positions[offset], self.vector)

    def write(self, field: int, value: Value) -> None:
        self.fields.write(field, self.positions[ZERO_OFFSET], self._get_index(0), value)

    def _get_index(self, layer_offset: int) -> int:
        return (self.layer + layer_offset) * self.layout.vector_count + self.vector

    def iter_weights(self) -> Iterator[Value]:
        return self.iter_weights_from(_count_weights(self.layout.layers[: self.layer]))

    def iter_weights_from(self, start: int) -> Iterator[Value]:
        width, stride = self.layout.width, self.layout.lane_count
        offsets = itertools.count(start * stride + self.vector * width, stride)
        return (self.weights.load(offset, width) for offset in offsets)

    def get_coefficient(self, index: int) -> Value:
        return self.coefficients[index]

    def make_constant(self, value: float) -> Value:
        return simd.full(value, self.weights.dtype, self.layout.width)


def _count_weights(patterns: Sequence[StencilPattern]) -> int:
    return sum(pattern.weight_count for pattern in patterns)
