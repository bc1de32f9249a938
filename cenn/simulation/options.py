"""The options of a simulation, which every entry point collects into one object."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cenn.errors import UsageError, validate_integer, validate_number

# A constant array, or a function that returns the array for a time.
type Signal = ArrayLike | Callable[[float], ArrayLike]

MIN_TOLERANCE = 1e-13  # Below this, rounding error in float64 dominates the error estimate.
_BOUNDS_BY_NAME: dict[str, dict[str, float]] = {
    "t_end": {"at_least": 0},
    "max_time": {"at_least": 0},
    "dt": {"above": 0},
    "noise": {"at_least": 0},
    "tolerance": {"at_least": MIN_TOLERANCE},
}


@dataclass(frozen=True, eq=False, kw_only=True)
class SimulationOptions:
    """The arguments of `simulate` other than the template and `u`. It documents each of them.

    Scalars are validated here. Arrays are validated against the grid when a simulation starts.
    """

    x0: ArrayLike | None = None
    t_end: float | None = None
    dt: float | None = None
    method: str | None = None
    tolerance: float | None = None
    max_time: float | None = None
    bias: Signal | None = None
    frozen: ArrayLike | None = None
    A_map: ArrayLike | None = None
    B_map: ArrayLike | None = None
    noise: float | None = None
    seed: int | np.random.Generator | None = None
    dtype: DTypeLike | None = None
    workers: int | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        for name, bounds in _BOUNDS_BY_NAME.items():
            if (value := getattr(self, name)) is not None:
                validate_number(name, value, **bounds)
        if self.tolerance and self.noise:
            raise UsageError(
                f"tolerance cannot be met with noise={self.noise:g}, since the trajectory is not "
                "smooth. Set dt instead."
            )
        if self.seed is not None and not isinstance(self.seed, np.random.Generator):
            validate_integer("seed", self.seed, minimum=0)
