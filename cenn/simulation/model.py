"""The simulator's form of either template type, and provable properties of its dynamics."""

import math
import weakref
from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cenn.errors import CennError
from cenn.kernels.cells import equations
from cenn.kernels.cells.equations import ZERO_OFFSET
from cenn.simulation.stencils import (
    EMPTY_STENCIL,
    Stencil,
    add_weight_map,
    make_layer_stencil,
    stack_layer_stencils,
)
from cenn.templates.layered import LayeredTemplate, expand_to_layers
from cenn.templates.template import Nonlinear, Template, pad_weights
from cenn.typing import FloatArray

# Above these limits, a convolution can fill its vectors with layers, and a stencil compiles slowly.
MAX_STENCIL_LAYERS, MAX_STENCIL_TERMS = 8, 600

# Keyed by the `id` of a template, for as long as that template exists.
_MODEL_CACHE: dict[int, Model] = {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """The terms of a network's equation, with cached properties that are derived from them.

    First-order weights have the axes of a neighbourhood, followed by (from layer, to layer), even
    for a single layer. `z` and `tau` have one value per layer. An optional term that is zero is
    None. The axes of `A_map` and `B_map` are those of the grid, then those of a neighbourhood.
    """

    A: FloatArray
    B: FloatArray
    z: FloatArray
    tau: FloatArray
    has_layers: bool  # whether the last axis of the grid indexes layers
    boundary_condition: float | str
    stride: int = 1
    output: str = "saturation"
    C: FloatArray | None = None
    A_delayed: FloatArray | None = None
    B_delayed: FloatArray | None = None
    delay: float = 0.0
    A2: FloatArray | None = None
    B2: FloatArray | None = None
    nonlinear: tuple[Nonlinear, ...] = ()
    A_map: FloatArray | None = None
    B_map: FloatArray | None = None

    @staticmethod
    def from_template(template: Template | LayeredTemplate) -> Model:
        """Return the model of `template`. It is cached, since templates are immutable."""
        if (key := id(template)) not in _MODEL_CACHE:
            _MODEL_CACHE[key] = _build_model(template)
            weakref.finalize(template, _MODEL_CACHE.pop, key, None)
        return _MODEL_CACHE[key]

    def make_feedforward(self, B: FloatArray, stride: int = 1) -> Model:
        """Return a model of the same grid and boundary, whose only term is `B`*u."""
        return Model(
            A=np.zeros((1,) * (B.ndim - 2) + (self.layer_count,) * 2),
            B=B,
            z=np.zeros_like(self.z),
            tau=np.ones_like(self.tau),
            has_layers=self.has_layers,
            boundary_condition=self.boundary_condition,
            stride=stride,
        )

    @property
    def layer_count(self) -> int:
        return len(self.z)

    @property
    def input_count(self) -> int:
        return self.B.shape[-2]

    @property
    def is_discrete(self) -> bool:
        return self.output == "sign"

    @cached_property
    def tau_range(self) -> tuple[float, float]:
        """The shortest and the longest time constant."""
        return min(self.tau.tolist()), max(self.tau.tolist())

    @cached_property
    def static_B(self) -> FloatArray:
        """The control weights of a constant input, which is the same after any delay."""
        return _add_weights(self.B, self.B_delayed)

    @cached_property
    def uses_stencil(self) -> bool:
        """Whether the stencil kernel computes the sums, instead of the convolution kernel."""
        needs_stencil = self.C is not None or self.nonlinear or self.tau_range != (1, 1)
        if self.stride > 1 and needs_stencil:
            raise CennError(
                f"C, tau and nonlinear require stride=1, but got stride={self.stride}. "
                "Compute B*u with a separate template, and pass it as bias."
            )
        if needs_stencil or not self.has_layers:
            return True
        return bool(
            max(self.layer_count, self.input_count) <= MAX_STENCIL_LAYERS
            and np.count_nonzero(self.A) + np.count_nonzero(self.static_B) <= MAX_STENCIL_TERMS
            and self.stride == 1
        )

    @cached_property
    def control(self) -> Stencil:
        """The terms in a constant u. They are empty unless `uses_stencil`."""
        stencil = self._combine_layers(
            make_layer_stencil(layer, self.static_B, self.B2, self.B_map)
            for layer in range(self.layer_count)
        )
        return stencil._replace(propagation_radius=ZERO_OFFSET)

    @cached_property
    def feedback(self) -> Stencil:
        """The terms in the current x and y. They are empty unless `uses_stencil`."""
        stencil = self._combine_layers(
            make_layer_stencil(layer, self.A, self.A2, self.A_map, self.C, self.nonlinear, tau)
            for layer, tau in enumerate(self.tau.tolist())
        )
        return stencil._replace(pattern=stencil.pattern._replace(output=self.output))

    def _combine_layers(self, stencils: Iterator[Stencil]) -> Stencil:
        if not self.uses_stencil:
            return EMPTY_STENCIL
        return stack_layer_stencils(list(stencils)) if self.has_layers else next(stencils)

    @cached_property
    def boundary(self) -> tuple[int, float]:
        """The boundary type, and the value outside the grid if the boundary is fixed."""
        if isinstance(self.boundary_condition, str):
            return getattr(equations, self.boundary_condition.upper()), 0.0
        return equations.FIXED, self.boundary_condition

    @cached_property
    def _linear_weights(self) -> tuple[FloatArray, FloatArray]:
        """The first-order feedback, one column per distinct cell, and each self-feedback weight."""
        if self.A_map is None:
            return self.A.reshape(-1, self.layer_count), get_self_weights(self.A)
        combined = add_weight_map(self.A[..., 0, 0], self.A_map)
        weights = combined.reshape(math.prod(combined.shape[: self.A.ndim - 2]), -1)
        return weights, weights[len(weights) // 2].astype(np.float64)

    @cached_property
    def min_self_feedback(self) -> float:
        """The minimum, over all cells, of the weight of a cell's own output."""
        return float(self._linear_weights[1].min())

    @cached_property
    def _coupling_bounds(self) -> FloatArray:
        """For each distinct cell, a bound on the gain of all feedback but linear self-feedback."""
        weights, self_weights = self._linear_weights
        quadratic_sum = 0.0 if self.A2 is None else np.abs(self.A2).sum()
        max_output = max(1.0, abs(self.boundary[1]))
        linear_sum = np.abs(weights).sum(0, np.float64) - np.abs(self_weights)
        linear_sum += _sum_magnitudes(self.C) + _sum_magnitudes(self.A_delayed)
        return linear_sum + 2 * quadratic_sum * max_output + self.nonlinear_gain

    @cached_property
    def nonlinear_gain(self) -> float:
        """The contribution of the nonlinear terms to the coupling bound."""
        gain = 0.0
        for term in self.nonlinear:
            variable_operands = (term.neighbour != "u") + (term.centre != "u")
            weight_sum = np.max(_sum_magnitudes(expand_to_layers(term.weights, self.layer_count)))
            gain += variable_operands * weight_sum * np.abs(term.slopes).max()
        return float(gain)

    @cached_property
    def eigenvalue_bound(self) -> float:
        """A bound on the magnitude of the Jacobian's eigenvalues, for every state."""
        diagonal = np.maximum(1.0, np.abs(self._linear_weights[1] - 1))
        return float(np.max((diagonal + self._coupling_bounds) / self.tau))

    @cached_property
    def contraction_rate(self) -> float:
        """If positive, the rate per time constant of convergence to the unique equilibrium."""
        if self.is_discrete or self.nonlinear or self.C is not None or self.A_delayed is not None:
            return 0.0
        return min(1.0, float(np.min(1 - self._linear_weights[1] - self._coupling_bounds)))

    @cached_property
    def is_linear(self) -> bool:
        """Whether A*y is the only feedback term."""
        has_products = any(factors for _, factors in self.feedback.pattern.terms)
        return not (has_products or self.nonlinear) and self.C is None and self.A_delayed is None

    @cached_property
    def is_uncoupled(self) -> bool:
        """Whether each cell's only feedback is through its own current output."""
        if self.C is not None or self.A_delayed is not None:
            return False
        if not self.has_layers:
            return self.feedback.propagation_radius == ZERO_OFFSET
        weights, self_weights = self._linear_weights
        has_own_weights_only = np.count_nonzero(weights) == np.count_nonzero(self_weights)
        return bool(has_own_weights_only) and not self.nonlinear

    @cached_property
    def is_cooperative(self) -> bool:
        """Whether the feedback is linear with no negative weight, so the dynamics are monotone."""
        return self.is_linear and bool(self._linear_weights[0].min() >= 0)

    @cached_property
    def has_closed_form(self) -> bool:
        is_uniform = bool(self._linear_weights[1].max() == self.min_self_feedback)
        return is_uniform and self.is_linear and self.is_uncoupled and self.output == "saturation"

    @cached_property
    def uses_input(self) -> bool:
        control_weights = self.B, self.B_delayed, self.B2, self.B_map
        if any(weights is not None and weights.any() for weights in control_weights):
            return True
        return any("u" in (term.neighbour, term.centre) for term in self.nonlinear)

    @cached_property
    def needs_float64(self) -> bool:
        """Whether float32 would round a near tie, such as z = -1.00000001, to an exact tie."""
        parameters = self.A, self.static_B, self.C, self.z, self.boundary[1]
        exact = np.concatenate([np.ravel(values) for values in parameters if values is not None])
        rounded = exact.astype(np.float32)
        # Among thousands of weights, some have a short mantissa by chance, so require more zeros.
        has_short_mantissa = rounded.view(np.uint32) % 2 ** (16 if len(exact) < 1000 else 21) == 0
        return bool((has_short_mantissa & (np.abs(exact - rounded) > 1e-14 * np.abs(exact))).any())


def get_self_weights(weights: FloatArray) -> FloatArray:
    """Return, for each layer, the element of `weights` that couples a cell to itself."""
    return weights[tuple(length // 2 for length in weights.shape[:-2])].diagonal()


def _build_model(template: Template | LayeredTemplate) -> Model:
    has_layers = isinstance(template, LayeredTemplate)
    z, stride = np.atleast_1d(template.z), getattr(template, "stride", 1)
    layer_count = len(z)

    def convert_weights(weights: FloatArray | None) -> FloatArray | None:
        return None if weights is None else expand_to_layers(weights, layer_count)

    def convert_optional_weights(weights: FloatArray | None) -> FloatArray | None:
        return convert_weights(weights) if weights is not None and weights.any() else None

    A, B = convert_weights(template.A), convert_weights(template.B)
    input_count = getattr(template, "inputs", 1)
    model = Model(
        A=np.zeros((1, 1, layer_count, layer_count)) if A is None else A,
        B=np.zeros((stride, stride, input_count, layer_count)) if B is None else B,
        z=z,
        tau=np.full(layer_count, template.tau),
        has_layers=has_layers,
        boundary_condition=template.boundary,
        stride=stride,
        output=template.output,
        C=convert_optional_weights(template.C),
        A_delayed=convert_optional_weights(template.A_delayed),
        B_delayed=convert_optional_weights(template.B_delayed),
        delay=template.delay,
        A2=template.A2,
        B2=template.B2,
        nonlinear=template.nonlinear,
    )
    if model.delay or (model.A_delayed is None and model.B_delayed is None):
        return model
    # With no delay, the delayed weights are ordinary ones.
    A = _add_weights(model.A, model.A_delayed)
    return replace(model, A=A, B=model.static_B, A_delayed=None, B_delayed=None)


def _add_weights(weights: FloatArray, addend: FloatArray | None) -> FloatArray:
    if addend is None:
        return weights
    shape = tuple(map(max, weights.shape, addend.shape, strict=True))
    return pad_weights(weights, shape) + pad_weights(addend, shape)


def _sum_magnitudes(weights: FloatArray | None) -> FloatArray | float:
    """Return the sum of the magnitudes of the `weights` into each layer."""
    return 0.0 if weights is None else np.abs(weights).reshape(-1, weights.shape[-1]).sum(0)
