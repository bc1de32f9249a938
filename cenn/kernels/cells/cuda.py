"""The GPU's loop over tiles. This is the only module that imports Numba's CUDA target.

A thread block loads a tile with its halo, and runs many passes before it writes to global memory.
Each thread keeps a short column of cells in registers, and reads its neighbours from shared memory.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numba
import numpy as np
from numba import cuda, int32, int64, types
from numba.core.dispatcher import Dispatcher

from cenn.kernels.cells import equations
from cenn.kernels.cells.equations import (
    ABS_RATE,
    DRIVE,
    FIELD_COUNT,
    FIXED,
    FLAGS,
    FREE,
    OUTPUT_SUM_SCALE,
    PERIODIC,
    ZERO_OFFSET,
    Equation,
    Offset,
    StencilPattern,
    U,
    X,
    Y,
)
from cenn.kernels.runtime import simd
from cenn.kernels.runtime.jit import Kernel, cache_on_disk
from cenn.kernels.runtime.simd import Pointer, TracedFunction, Value
from cenn.typing import DType, FloatArray, IntArray

SIMULATED = bool(numba.config.ENABLE_CUDASIM)
MAX_SHARED_BYTES = 47 * 1024  # For the fields. Every NVIDIA GPU provides 48 KiB per block.
MAX_CELLS = 2**30  # Cell indices are 32-bit integers.
STATE, OUTPUT, STATS = 4, 5, 6  # The bits of `grid_mask` after those of the four source grids.
_MAX_REGISTER_WEIGHTS = 32

type _TileGeometry = tuple[int, int, int, int]  # The tile's top and left, and the grid's shape.
type _BoundaryInfo = tuple[bool, int, float]  # Whether it applies, its type and its fixed value.


class Tile(NamedTuple):
    """The shape of a thread block and of the tile that it computes."""

    columns: int  # The width of the tile and of the thread block.
    thread_rows: int  # The height of the thread block.
    rows_per_thread: int
    blocks: int = 1  # The minimum per multiprocessor, so that one computes while another loads.

    @property
    def height(self) -> int:
        return self.thread_rows * self.rows_per_thread

    def count_shared_cells(self, read_radius: Offset) -> int:
        return (self.height + 2 * read_radius[1]) * (self.columns + 2 * read_radius[2])


class KernelVariant(NamedTuple):
    """The compile-time parameters of a GPU kernel."""

    operation: Equation
    pattern: StencilPattern
    read_radius: Offset
    reads_input: bool
    weight_count: int
    stage_count: int
    tile: Tile
    dtype: DType


def compile_ptx(variant: KernelVariant, capability: tuple[int, int]) -> str:
    """Compile `variant` to PTX for the compute `capability`.

    Arrays are passed as raw pointers, which makes launches much faster.
    """
    float_type, tile = numba.from_dtype(variant.dtype), variant.tile
    signature = (
        *[types.CPointer(float_type)] * 7,
        types.CPointer(int64),
        *[float_type] * 3,
        *[int32] * 7,
    )
    # Larger kernels need all available registers, so they do not set a minimum occupancy.
    is_small_kernel = variant.operation is equations.take_euler_step and variant.dtype == np.float32
    bounds = (
        tile.columns * tile.thread_rows,
        tile.blocks if is_small_kernel and variant.pattern.multiplication_count <= 9 else 1,
    )
    options = {"device": False, "abi": "numba", "cc": capability, "launch_bounds": bounds}
    return cuda.compile_ptx(_make_sweep_function(variant), signature, **options)[0]


def compile_cubin(variant: KernelVariant, capability: tuple[int, int]) -> bytes:
    """Compile `variant` to a cubin with one kernel, `sweep`. Unlike PTX, older drivers load it."""
    from cuda.core import Program, ProgramOptions

    def assemble_cubin() -> bytes:
        ptx = compile_ptx(variant, capability)
        entry_name = ptx.partition(".entry ")[2].partition("(")[0]
        options = ProgramOptions(arch="sm_{}{}".format(*capability))
        return Program(ptx.replace(entry_name, "sweep"), "ptx", options).compile("cubin").code

    return cache_on_disk(assemble_cubin, *variant, capability, numba.__version__)


@cache
def make_simulator_kernel(variant: KernelVariant) -> Dispatcher:
    """Return the kernel of `variant` for Numba's CUDA simulator."""
    return cuda.jit(_make_sweep_function(variant))


def _make_sweep_function(variant: KernelVariant) -> Callable:
    operation, pattern, read_radius, reads_input, weight_count, stage_count, tile, dtype = variant
    columns, rows_per_thread, tile_height = tile.columns, tile.rows_per_thread, tile.height
    pitch, register_count = columns + 2 * read_radius[2], FIELD_COUNT * rows_per_thread
    first_cell = read_radius[1] * pitch + read_radius[2]
    float_type, bits_type = dtype.type, np.dtype(f"i{dtype.itemsize}").type
    is_euler = operation is equations.take_euler_step
    checks_convergence = operation is equations.check_convergence
    reads_output = operation not in (equations.compute_drive, equations.solve_steady_state)
    masked = pattern.masked
    output_cells = tile.count_shared_cells(read_radius) if reads_output else 1
    input_cells = tile.count_shared_cells(read_radius) if reads_input else 1
    register_weight_count = min(weight_count, _MAX_REGISTER_WEIGHTS)
    weight_array_size = max(register_weight_count, 1)

    map_over_cells = partial(_map_over_cells, rows_per_thread, pitch)
    publish_input = map_over_cells(lambda cell: cell.publish_field(U))
    publish_output = map_over_cells(lambda cell: cell.publish_field(Y))
    initialize_fields = map_over_cells(
        lambda cell: equations.initialize_fields(cell, pattern, operation)
    )
    apply_operation = map_over_cells(lambda cell: operation(cell, pattern))
    apply_early_stage = map_over_cells(
        lambda cell: operation(cell._replace(ends_step=False), pattern)
    )
    load_column, store_column = _make_transfer_functions(rows_per_thread)
    sync_and_fill_ghosts = _make_boundary_function(tile, read_radius)
    reduce_stats = _make_stats_reducer(bits_type)

    def sweep_tile(
        x: FloatArray,
        drive: FloatArray,
        u: FloatArray,
        free: FloatArray,
        state: FloatArray,
        output: FloatArray,
        parameters: FloatArray,
        stats: IntArray,
        uniform_x: float,
        uniform_drive: float,
        boundary_value: float,
        grid_mask: int,
        boundary: int,
        pass_count: int,
        height: int,
        width: int,
        halo_rows: int,
        halo_columns: int,
    ) -> None:
        """Run `pass_count` passes on one tile.

        `parameters` holds the weights, followed by the pass coefficients. `grid_mask` has a bit set
        for each array argument that is not null.
        """
        registers = cuda.local.array(register_count, float_type)
        weights = cuda.local.array(weight_array_size, float_type)
        outputs = cuda.shared.array(output_cells, float_type)
        inputs = cuda.shared.array(input_cells, float_type)

        core_height, core_width = tile_height - 2 * halo_rows, columns - 2 * halo_columns
        tiles_per_row = int32((width + core_width - 1) // core_width)
        core_top = int32(cuda.blockIdx.x // tiles_per_row * core_height)
        core_left = int32(cuda.blockIdx.x % tiles_per_row * core_width)
        tile_top, tile_left = int32(core_top - halo_rows), int32(core_left - halo_columns)
        top = int32(tile_top + cuda.threadIdx.y * rows_per_thread)
        column = int32(tile_left + cuda.threadIdx.x)
        is_interior = 0 <= tile_top <= height - tile_height and 0 <= tile_left <= width - columns
        boundary_info = not is_interior and boundary != PERIODIC, boundary, boundary_value
        tile_geometry = tile_top, tile_left, height, width
        cell_arguments = (
            registers,
            outputs,
            inputs,
            first_cell + cuda.threadIdx.y * rows_per_thread * pitch + cuda.threadIdx.x,
        )

        # Out-of-range indices wrap, which is correct if periodic and harmless otherwise.
        start = int32(
            top * width + column if is_interior else top % height * width + column % width
        )
        read_range = start, width, int32(height * width)
        load_column(registers, X, x, grid_mask, uniform_x, read_range)
        load_column(registers, DRIVE, drive, grid_mask, uniform_drive, read_range)
        if masked:
            load_column(registers, FREE, free, grid_mask, float_type(1), read_range)
        if reads_input:
            load_column(registers, U, u, grid_mask, float_type(0), read_range)
            publish_input(*cell_arguments)
            sync_and_fill_ghosts(inputs, tile_geometry, boundary_info)
        for index in range(register_weight_count):
            weights[index] = parameters[index]

        initialize_fields(*cell_arguments)
        for pass_index in range(pass_count):
            if is_euler:  # Recomputing y from x is cheaper than keeping it in registers.
                initialize_fields(*cell_arguments)
            if reads_output:
                publish_output(*cell_arguments)
                sync_and_fill_ghosts(outputs, tile_geometry, boundary_info)
            coefficient_offset = weight_count + pass_index % stage_count * 3
            arguments = *cell_arguments, weights, parameters, coefficient_offset
            if pass_index % stage_count < stage_count - 1:
                apply_early_stage(*arguments)
            else:
                apply_operation(*arguments)
            cuda.syncthreads()
        if is_euler:
            initialize_fields(*cell_arguments)

        in_core = core_left <= column < min(core_left + core_width, width)
        first_row = int32(core_top - top)
        end_row = int32(min(core_top + core_height, height) - top if in_core else 0)
        write_range = int32(top * width + column), width, first_row, end_row
        if grid_mask >> STATE & 1:
            store_column(state, registers, X, write_range)
        if grid_mask >> OUTPUT & 1:
            store_column(output, registers, Y, write_range)
        if checks_convergence and grid_mask >> STATS & 1:
            flags, max_rate, output_sum = int32(0), bits_type(0), int32(0)
            for row in range(rows_per_thread):
                if first_row <= row < end_row:
                    y = registers[Y * rows_per_thread + row]
                    flags = int32(flags | int32(registers[FLAGS * rows_per_thread + row]))
                    max_rate = max(
                        max_rate,
                        float_type(registers[ABS_RATE * rows_per_thread + row]).view(bits_type),
                    )
                    output_sum = int32(
                        output_sum
                        + int32(y * float_type(OUTPUT_SUM_SCALE) if y == y else float_type(0))
                    )
            reduce_stats(stats, flags, max_rate, output_sum)

    return sweep_tile


_device_function = cuda.jit(device=True, inline="always")


def _make_transfer_functions(rows_per_thread: int) -> tuple[Kernel[None], Kernel[None]]:
    """Return device functions that load and store a thread's `rows_per_thread` cells of a field."""

    @_device_function
    def load_column(
        registers: FloatArray,
        field: int,
        grid: FloatArray,
        grid_mask: int,
        uniform_value: float,
        read_range: tuple[int, int, int],
    ) -> None:
        cell, width, size = read_range
        for row in range(rows_per_thread):
            registers[field * rows_per_thread + row] = uniform_value
        if grid_mask >> field & 1:
            for row in range(rows_per_thread):
                registers[field * rows_per_thread + row] = grid[cell]
                cell = int32(cell + width)
                cell = int32(cell - size if cell >= size else cell)

    @_device_function
    def store_column(
        grid: FloatArray, registers: FloatArray, field: int, write_range: tuple[int, int, int, int]
    ) -> None:
        start, width, first_row, end_row = write_range
        for row in range(rows_per_thread):
            if first_row <= row and row < end_row:
                grid[int32(start + row * width)] = registers[field * rows_per_thread + row]

    return load_column, store_column


def _make_boundary_function(tile: Tile, read_radius: Offset) -> Kernel[None]:
    """Return a device function that synchronises the block and fills the ghost cells of `tile`."""
    columns, tile_height, thread_count = tile.columns, tile.height, tile.columns * tile.thread_rows
    _, row_radius, column_radius = read_radius
    pitch, side_ghost_count = columns + 2 * column_radius, 2 * column_radius * tile_height
    ghost_count = side_ghost_count + 2 * row_radius * columns

    @_device_function
    def sync_and_fill_ghosts(
        shared: FloatArray, tile_geometry: _TileGeometry, boundary_info: _BoundaryInfo
    ) -> None:
        top, left, height, width = tile_geometry
        touches_edge, boundary, boundary_value = boundary_info
        cuda.syncthreads()
        if not touches_edge:
            return
        for ghost in range(
            cuda.threadIdx.y * columns + cuda.threadIdx.x, ghost_count, thread_count
        ):
            if ghost < side_ghost_count:
                row, step = ghost % tile_height, ghost // tile_height - column_radius
                column = (step if step < 0 else width + step) - left
            else:
                column = (ghost - side_ghost_count) % columns
                step = (ghost - side_ghost_count) // columns - row_radius
                row = (step if step < 0 else height + step) - top
            if 0 <= row < tile_height and 0 <= column < columns:
                nearest_row = min(max(row, -top), height - 1 - top)
                nearest_column = min(max(column, -left), width - 1 - left)
                nearest = shared[
                    (nearest_row + row_radius) * pitch + nearest_column + column_radius
                ]
                value = boundary_value if boundary == FIXED else nearest
                shared[(row + row_radius) * pitch + column + column_radius] = value
        cuda.syncthreads()

    return sync_and_fill_ghosts


def _make_stats_reducer(bits_type: type[np.int32 | np.int64]) -> Kernel[None]:
    """Return a device function that reduces the convergence statistics of a block's threads."""

    @_device_function
    def reduce_stats(stats: IntArray, flags: int, max_rate: int, output_sum: int) -> None:
        totals = cuda.shared.array(3, bits_type)
        is_first_thread = cuda.threadIdx.x == 0 and cuda.threadIdx.y == 0
        if is_first_thread:
            totals[0] = totals[1] = totals[2] = 0
        cuda.syncthreads()
        cuda.atomic.or_(totals, 0, flags)
        cuda.atomic.max(totals, 1, max_rate)
        cuda.atomic.add(totals, 2, output_sum)
        cuda.syncthreads()
        if is_first_thread:
            for index in range(3):
                stats[3 * cuda.blockIdx.x + index] = totals[index]

    return reduce_stats


def _map_over_cells(
    rows_per_thread: int, pitch: int, action: Callable[[_Cell], None]
) -> TracedFunction:
    """Return a device function that applies `action` to each of a thread's cells."""

    def run_unrolled(*arguments: object) -> None:
        for row in range(rows_per_thread):
            action(_Cell(row, rows_per_thread, pitch, *arguments))  # type: ignore[arg-type]

    if SIMULATED:  # The simulator runs the equations untraced, on NumPy scalars.
        return np.errstate(all="ignore")(run_unrolled)
    from numba.cuda.extending import intrinsic

    return simd.traced(run_unrolled, intrinsic)


class _Cell(NamedTuple):
    """A `Cell` in one GPU thread. The optional fields are passed only to the cell operations."""

    row: int
    rows_per_thread: int
    pitch: int
    registers: Pointer
    outputs: Pointer
    inputs: Pointer
    shared_offset: Value
    register_weights: Pointer = None  # type: ignore[assignment]
    parameters: Pointer = None  # type: ignore[assignment]
    coefficient_offset: Value = None  # type: ignore[assignment]
    ends_step: bool = True

    def read(self, field: int, offset: Offset = ZERO_OFFSET) -> Value:
        if field not in (U, Y):
            return self.registers[field * self.rows_per_thread + self.row]
        shared = self.inputs if field == U else self.outputs
        return shared[self.shared_offset + ((self.row + offset[1]) * self.pitch + offset[2])]

    def write(self, field: int, value: Value) -> None:
        self.registers[field * self.rows_per_thread + self.row] = value

    def publish_field(self, field: int) -> None:
        """Copy `field`, which is U or Y, to shared memory, where the neighbours read it."""
        shared = self.inputs if field == U else self.outputs
        value = self.registers[field * self.rows_per_thread + self.row]
        shared[self.shared_offset + self.row * self.pitch] = value

    def iter_weights(self) -> Iterator[Value]:
        for index in itertools.count():
            source = self.register_weights if index < _MAX_REGISTER_WEIGHTS else self.parameters
            yield source[index]

    def get_coefficient(self, index: int) -> Value:
        return self.parameters[self.coefficient_offset + index]

    def make_constant(self, value: float) -> Value:
        dtype = self.registers.dtype
        return dtype.type(value) if SIMULATED else simd.full(value, dtype)
