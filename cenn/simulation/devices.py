"""Selecting the device of a simulation. Dask and CUDA are imported only when selected."""

from importlib.util import find_spec
from typing import Protocol, cast

import numba
import numpy as np

from cenn.errors import CennError, UsageError
from cenn.simulation.grids.base import FloatDType, Inputs, Steppable
from cenn.simulation.grids.cpu import Cpu
from cenn.simulation.model import Model
from cenn.typing import Array

_CPU = Cpu()


class Device(Protocol):
    """An array backend. `Array` here includes Dask and CuPy arrays, which implement its API."""

    name: str

    def as_array(self, values: object) -> Array:
        """Return `values` as an array with a NumPy `dtype` and `shape`, avoiding a copy."""

    def load_array(self, array: Array, dtype: FloatDType) -> Array:
        """Return `array` on this device, contiguous and cast to `dtype`."""

    def find_max_magnitude(self, array: Array) -> float: ...

    def make_grid(self, model: Model, inputs: Inputs) -> Steppable: ...

    def convert_result(self, array: Array, dtype: FloatDType, like: object) -> Array:
        """Cast `array` to `dtype`, and convert it to the array type of `like`."""


def select_device(u: object, name: str | None) -> Device:
    """Return the device called `name` or, if `name` is None, the device that holds `u`."""
    if name not in (None, "cpu", "cuda"):
        raise UsageError(f"device must be cpu or cuda, but got {name!r}.")
    if name != "cuda" and isinstance(u, np.ndarray):
        return _CPU
    if hasattr(u, "__dask_graph__"):
        if name == "cuda":
            raise UsageError("device must be 'cpu' or None for a Dask array, but got 'cuda'.")
        from cenn.simulation.grids.dask import DaskDevice

        return cast("Device", DaskDevice())
    is_on_gpu = getattr(u, "is_cuda", False) or hasattr(u, "__cuda_array_interface__")
    return _make_gpu_device() if name == "cuda" or (name is None and is_on_gpu) else _CPU


def _make_gpu_device() -> Device:
    if not numba.config.ENABLE_CUDASIM and not all(map(find_spec, ("numba_cuda", "cupy"))):
        raise CennError(
            "device='cuda' requires numba-cuda and CuPy. Install them: pip install 'cenn[cuda]'"
        )
    from cenn.simulation.grids.gpu import Gpu

    return Gpu()
