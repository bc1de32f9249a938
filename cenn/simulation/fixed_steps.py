"""A fixed number of large Euler steps on coupled layers, for network stages and their training.

Every state, output and input here is shifted by +1. The default boundary value of -1 then equals
the convolution's zero padding, and saturation is the clip that its epilogue applies at no cost.
"""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from cenn.errors import CennError
from cenn.kernels.layers.borders import Border
from cenn.kernels.layers.convolution import Filter, convolve
from cenn.kernels.layers.elementwise import compile_elementwise
from cenn.kernels.layers.pointwise import clip
from cenn.kernels.runtime.simd import Value, fma
from cenn.templates.layered import LayeredTemplate
from cenn.templates.template import get_padding_mode
from cenn.typing import Array

SATURATION_BOUNDS = (0.0, 2.0)


class FilterFactory(Protocol):
    def __call__(
        self, weights: Array, stride: int, padding: tuple[int, int], /, *, border: Border
    ) -> Filter: ...


@dataclass(frozen=True)
class Dynamics:
    """A template that acts on shifted values, in arrays of (images, rows, columns, layers)."""

    feedback: Filter | None
    control: Filter | None
    z: Array
    initial: float | None  # the shifted initial state, or None to start from the input
    boundary_value: float = 0.0  # the shifted value outside a fixed boundary

    @classmethod
    def from_template(cls, template: LayeredTemplate, dtype: DTypeLike = np.float32) -> Dynamics:
        validate_fixed_step_template(template)
        if template.initial == "required":
            raise CennError(
                'The initial state of a stage must be a number or "input", but got "required".'
            )
        A, B, boundary = template.A, template.B, template.boundary
        boundary_value = 0.0 if isinstance(boundary, str) else boundary + 1
        border, factory = get_padding_mode(boundary), partial(Filter, persistent=True)
        return cls(
            None if A is None else make_centred_filter(A.astype(dtype), border, 1, factory),
            None
            if B is None
            else make_centred_filter(B.astype(dtype), border, template.stride, factory),
            (template.z + 1 + (boundary_value - 1) * sum_weights(A, B)).astype(dtype),
            None if isinstance(template.initial, str) else template.initial + 1,
            boundary_value,
        )

    def run(
        self,
        u: Array,
        steps: int,
        dt: float,
        bias: Array | None = None,
        saturate: bool = True,
        history: list[Array] | None = None,
    ) -> Array:
        """Take `steps` Euler steps, and return the output, or the state if not `saturate`.

        If `u` is the initial state, it must be within `SATURATION_BOUNDS`. The output that each
        step reads is appended to `history`. The result may overwrite `bias`.
        """
        if self.control is not None and self.feedback is None and dt == 1:
            return self._apply_filter(self.control, u, self.z, bias, saturate, out=bias)
        drive = bias if self.control is None else self._apply_filter(self.control, u, None, bias)
        x = u if self.initial is None else np.full_like(u if drive is None else drive, self.initial)
        y = u if x is u else clip(x, *SATURATION_BOUNDS)
        for remaining_steps in reversed(range(steps)):
            if history is not None:
                history.append(y)
            saturate_step = saturate or remaining_steps > 0
            if dt == 1:  # The new state is independent of x, so only the output is stored.
                y = self._compute_target_state(y, drive, saturate_step)
            else:
                x = _take_euler_step(x, self._compute_target_state(y, drive), scalars=(dt,))
                y = clip(x, *SATURATION_BOUNDS) if saturate_step else x
        return y

    def _compute_target_state(self, y: Array, drive: Array | None, saturate: bool = False) -> Array:
        """Return A*y + `drive` + z, the value towards which the state decays."""
        if self.feedback is None:
            return _add_offset(drive, per_channel=[self.z])  # type: ignore[arg-type]
        return self._apply_filter(self.feedback, y, self.z, drive, saturate)

    def _apply_filter(
        self,
        filter: Filter,
        cells: Array,
        z: Array | None,
        addend: Array | None,
        saturate: bool = False,
        out: Array | None = None,
    ) -> Array:
        if self.boundary_value:
            cells = _add_offset(cells, per_channel=[-self.boundary_value])
        return convolve(cells, filter, z, addend, SATURATION_BOUNDS if saturate else None, out)


@compile_elementwise()
def _add_offset(cells: Value, offset: Value) -> Value:
    return cells + offset


@compile_elementwise()
def _take_euler_step(x: Value, target_state: Value, dt: Value) -> Value:
    return fma(target_state - x, dt, x)


def validate_fixed_step_template(template: LayeredTemplate) -> None:
    """Raise `CennError` if `template` sets a field that `Dynamics` does not implement."""
    ignored_fields = {"dt", "method"} if template.method == "euler" else {"dt"}
    if unsupported := sorted(set(template.added_fields) - ignored_fields):
        raise CennError(
            "A Stage or a Cellular layer takes Euler steps of A, B and z with the saturation, "
            f"but got a template that sets {', '.join(unsupported)}."
        )


def make_centred_filter(
    weights: Array, border: Border, stride: int = 1, factory: FilterFactory = Filter
) -> Filter:
    """Return a filter that is padded so that `weights` are centred on each output cell."""
    return factory(weights, stride, compute_centred_padding(weights, stride), border=border)


def compute_centred_padding(weights: Array, stride: int) -> tuple[int, int]:
    """Return the row and column padding that centres `weights` on each output cell."""
    row_padding, column_padding = ((length - stride) // 2 for length in weights.shape[:2])
    return row_padding, column_padding


def sum_weights(*weight_arrays: Array | None) -> Array:
    """Return the sum of `weight_arrays` for each output layer: its response to an input of 1."""
    sums = [weights.sum((0, 1, 2), np.float64) for weights in weight_arrays if weights is not None]
    return np.sum(sums, 0)
