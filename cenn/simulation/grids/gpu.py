"""A grid in the memory of an NVIDIA GPU. CuPy allocates arrays, and Numba compiles kernels."""

import math
from functools import cache, lru_cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from cenn.errors import CennError
from cenn.kernels.cells import cuda, equations
from cenn.kernels.cells.cuda import KernelVariant, Tile
from cenn.kernels.cells.equations import Offset, U
from cenn.simulation.grids.base import Fields, FloatDType, Grid, Inputs, Routine
from cenn.simulation.grids.cpu import Cpu
from cenn.simulation.integrators import Stepper
from cenn.simulation.model import Model
from cenn.simulation.stencils import compute_halo
from cenn.typing import Array, IntArray

if TYPE_CHECKING:
    import cupy
    import torch

type GpuArray = cupy.ndarray
type GpuField = GpuArray | float | None
type _CudaFunction = cupy.cuda.Function
type _Tensor = torch.Tensor

# The array namespace. Numba's CUDA simulator uses host memory as device memory.
xp: ModuleType = np if cuda.SIMULATED else import_module("cupy")

_MIN_COMPUTE_CAPABILITY = 75  # CUDA 13 does not compile for older architectures.

# Each entry is a tile, its optimal halo width and the maximum cell count that it is used for. A
# large grid needs a low halo-to-core ratio. A small one cannot saturate the GPU, so it minimizes
# the number of launches.
TILE_CONFIGURATIONS = (
    (Tile(16, 2, 8), 4, 256),
    (Tile(32, 4, 8), 8, 4096),
    (Tile(64, 4, 16), 8, 0),  # the fallback if the larger tiles exceed shared memory
    (Tile(96, 8, 12), 25, 2**19),
    (Tile(128, 2, 32, blocks=2), 8, math.inf),
)


class GpuGrid(Grid):
    """A `Grid` of 2-D CuPy arrays."""

    def __init__(self, model: Model, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        if len(self.shape) != 2:
            raise CennError(
                f"device='cuda' requires a 2-D grid, but got shape {self.shape}. "
                "Use device='cpu' for signals and volumes."
            )
        if (cell_count := math.prod(self.shape)) > cuda.MAX_CELLS:
            raise CennError(
                f"device='cuda' supports at most {cuda.MAX_CELLS:,} cells, but got {cell_count:,}. "
                "Use device='cpu'."
            )
        if model.C is not None:
            raise CennError("State feedback (C) does not run on the GPU. Use device='cpu'.")
        self._constants_cache: dict[tuple[object, ...], GpuArray] = {}

    def get_steps_per_round(self, stepper: Stepper) -> int:
        routine = self._make_routine(equations.take_euler_step, stepper.coefficients)
        _, halo = self._get_tile(routine)
        read_radius = max(routine.stencil.read_radius)
        return max(1, halo // (read_radius * stepper.stage_count)) if read_radius else 64

    def _allocate_field(self) -> GpuArray:
        return xp.empty(self.shape, self.dtype)

    def _run_sweep(
        self,
        routine: Routine,
        pass_count: int,
        fields: Fields,
        state: GpuArray,
        output: GpuArray | None = None,
    ) -> None:
        self._launch_kernel(routine, pass_count, (*fields, state, output), collect_stats=False)

    def _collect_stats(self, routine: Routine, fields: Fields) -> IntArray:
        stats = self._launch_kernel(routine, 1, (*fields, None, None), collect_stats=True)
        return _copy_to_host(stats).reshape(-1, 3)

    def _make_variant(self, routine: Routine) -> KernelVariant:
        pattern, weights, read_radius, *_ = routine.stencil
        sizes = len(weights), len(routine.coefficients), self._get_tile(routine)[0]
        reads_input = U in routine.loaded_fields
        return KernelVariant(
            routine.operation, pattern, read_radius, reads_input, *sizes, self.dtype
        )

    def _get_tile(self, routine: Routine) -> tuple[Tile, int]:
        stencil = routine.stencil
        shared_field_count = 1 + bool(U in routine.loaded_fields and stencil.pattern.differences)
        bytes_per_cell = shared_field_count * self.dtype.itemsize
        return _choose_tile(
            math.prod(self.shape), stencil.read_radius, len(routine.coefficients), bytes_per_cell
        )

    def _launch_kernel(
        self, routine: Routine, pass_count: int, fields: tuple[GpuField, ...], collect_stats: bool
    ) -> GpuArray | None:
        variant, stencil, (height, width) = self._make_variant(routine), routine.stencil, self.shape
        _, halo_rows, halo_columns = compute_halo(
            pass_count, stencil.read_radius, stencil.propagation_radius
        )
        core_shape = variant.tile.height - 2 * halo_rows, variant.tile.columns - 2 * halo_columns
        block_count = math.ceil(height / core_shape[0]) * math.ceil(width / core_shape[1])
        stats = xp.empty(3 * block_count, np.int64) if collect_stats else None
        array_mask = sum(
            hasattr(field, "shape") << bit for bit, field in enumerate((*fields, stats))
        )
        boundary_type, boundary_value = self.model.boundary
        uniform_values = (field if isinstance(field, float) else 0.0 for field in fields[:2])
        integers = array_mask, boundary_type, pass_count, height, width, halo_rows, halo_columns
        arguments = (
            *map(_get_pointer, (*fields, self._upload_constants(routine), stats)),
            *map(self.dtype.type, (*uniform_values, boundary_value)),
            *map(np.int32, integers),
        )
        if cuda.SIMULATED:
            cuda.make_simulator_kernel(variant)[block_count, variant.tile[:2]](*arguments)
        else:
            kernel = _load_kernel(variant, xp.cuda.runtime.getDevice())
            kernel((block_count,), variant.tile[:2], arguments)
        return stats

    def _upload_constants(self, routine: Routine) -> GpuArray:
        """Return the weights and coefficients of `routine` in device memory, caching the latest."""
        stencil = routine.stencil
        key = routine.operation, stencil.pattern, routine.coefficients
        if key not in self._constants_cache:
            constants = np.concatenate([stencil.weights, *routine.coefficients], dtype=self.dtype)
            self._constants_cache = {key: xp.asarray(constants)}
        return self._constants_cache[key]


@cache
def _load_kernel(variant: KernelVariant, device_id: int) -> _CudaFunction:
    """Compile `variant` for `device_id` with Numba, and load it with CuPy.

    CuPy launches on its current stream, with several times less overhead than Numba.
    """
    capability = divmod(int(xp.cuda.Device(device_id).compute_capability), 10)
    module = xp.cuda.Module()
    module.load(cuda.compile_cubin(variant, capability))
    return module.get_function("sweep")


@lru_cache(maxsize=256)
def _choose_tile(
    cell_count: int, read_radius: Offset, stage_count: int, bytes_per_cell: int
) -> tuple[Tile, int]:
    """Return the tile for a grid of `cell_count` cells, and its halo width."""
    candidates = [
        (tile, halo, max_cells)
        for tile, halo, max_cells in TILE_CONFIGURATIONS
        if tile.count_shared_cells(read_radius) * bytes_per_cell <= cuda.MAX_SHARED_BYTES
        and 2 * stage_count * max(read_radius) <= tile.height - 8
    ]
    if not candidates:
        raise CennError(
            f"A template radius of {max(read_radius)} exceeds the GPU's tile size for this method "
            "and dtype. Use device='cpu', method='euler' or dtype='float32'."
        )
    tile, halo, max_cells = next(
        (entry for entry in candidates if cell_count <= entry[2]), candidates[-1]
    )
    return tile, halo if cell_count <= max_cells else tile.height // 8


def _get_pointer(field: GpuArray) -> Array | int:
    """Return the kernel argument for `field`: a null pointer if it is a scalar or None."""
    if not hasattr(field, "shape"):
        return 0
    return field.reshape(-1) if cuda.SIMULATED else field.data.ptr


def _copy_to_host(array: GpuArray) -> Array:
    if cuda.SIMULATED:
        return array
    # A copy to page-locked memory is ten times as fast, and CuPy pools that memory.
    return array.get(out=import_module("cupyx").empty_like_pinned(array))


@cache
def _has_gpu() -> bool:
    try:
        return xp.cuda.runtime.getDeviceCount() > 0
    except RuntimeError:
        return False


def _is_torch_tensor(values: object) -> TypeGuard[_Tensor]:
    return type(values).__module__.startswith("torch")


class Gpu:
    """The `Device` for CuPy and PyTorch arrays, and for NumPy arrays with `device="cuda"`."""

    name, make_grid = "the GPU", GpuGrid

    def __init__(self) -> None:
        if cuda.SIMULATED:
            return
        if not _has_gpu():
            raise CennError(
                "device='cuda' found no NVIDIA GPU with a working driver. Use device='cpu'."
            )
        if (capability := int(xp.cuda.Device().compute_capability)) < _MIN_COMPUTE_CAPABILITY:
            raise CennError(
                f"device='cuda' requires a GPU of architecture sm_{_MIN_COMPUTE_CAPABILITY} "
                f"(Turing) or later, but got sm_{capability}. Use device='cpu'."
            )

    def as_array(self, values: object) -> GpuArray:
        values = values.detach() if _is_torch_tensor(values) else values
        if not hasattr(values, "__cuda_array_interface__"):
            return Cpu().as_array(values)
        # DLPack also synchronizes CuPy's current stream with PyTorch's.
        array = xp.from_dlpack(values) if _is_torch_tensor(values) else xp.asarray(values)
        if array.device != (current_device := xp.cuda.Device()):
            raise CennError(
                f"Arrays must be on the current device, GPU {current_device.id}, but got one on "
                f"GPU {array.device.id}. Make that the current device."
            )
        return array

    def load_array(self, array: GpuArray, dtype: FloatDType) -> GpuArray:
        return xp.asarray(array, dtype, order="C")

    def find_max_magnitude(self, array: GpuArray) -> float:
        return float(abs(array).max())

    def convert_result(self, array: GpuArray, dtype: FloatDType, like: object) -> GpuArray:
        array = array.astype(dtype, copy=False)
        if _is_torch_tensor(like) and like.is_cuda:
            return import_module("torch").from_dlpack(array)
        if not _is_torch_tensor(like) and hasattr(like, "__cuda_array_interface__"):
            return array
        return _copy_to_host(array)
