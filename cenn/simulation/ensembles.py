"""Building one `Sweep` from templates that have the same structure."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import fields
from functools import lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import UsageError
from cenn.kernels.cells.equations import U
from cenn.kernels.cells.sweeps import BIAS, DELAYED_U, DELAYED_Y
from cenn.simulation.driven_sweeps import DrivenSweep, DriveTerm, Tabulator
from cenn.simulation.grids.cpu import Cpu
from cenn.simulation.integrators import Stepper
from cenn.simulation.model import MAX_STENCIL_TERMS, Model
from cenn.simulation.options import Signal, SimulationOptions
from cenn.simulation.stencils import Stencil
from cenn.simulation.sweeps import Sweep
from cenn.simulation.validation import (
    MAX_CELL_MAGNITUDE,
    MAX_STATE_MAGNITUDE,
    Problem,
    validate_arguments,
)
from cenn.templates.layered import LayeredTemplate
from cenn.templates.records import LINEAR_WEIGHTS
from cenn.templates.template import Template
from cenn.typing import Array, FloatArray, Shape


class _StencilModel(Model):
    """A model that has stencils for any number of layers, as a sweep has no convolution kernel."""

    uses_stencil = True


def get_structure(model: Model) -> Hashable:
    """Return a key that is equal for models that differ only in `LINEAR_WEIGHTS`, z and tau."""
    linear = model.A, model.B, model.C, model.A_delayed, model.B_delayed
    return (
        *[None if weights is None else weights.shape for weights in linear],
        None if model.A2 is None else _describe_products(model.A, model.A2),
        None if model.B2 is None else _describe_products(model.static_B, model.B2),
        tuple(map(id, model.nonlinear)),
        (model.has_layers, model.boundary_condition, model.stride, model.output, model.delay),
    )


def _describe_products(linear: FloatArray, quadratic: FloatArray) -> Hashable:
    # The order in which the products are summed depends on which linear weights are zero.
    return quadratic.shape, quadratic.tobytes(), (linear == 0).tobytes()


def list_unsupported_features(model: Model, options: SimulationOptions) -> list[str]:
    """Return the names of the features of `model` and `options` that a sweep lacks."""
    names = [name for name in ("A_map", "B_map") if getattr(options, name) is not None]
    names += [name for name in ("noise", "tolerance") if getattr(options, name)]
    arrays = [getattr(model, name) for name in (*LINEAR_WEIGHTS, "A2", "B2")]
    weight_count = sum(np.count_nonzero(weights) for weights in arrays if weights is not None)
    if weight_count > MAX_STENCIL_TERMS:
        names.append(f"more than {MAX_STENCIL_TERMS} non-zero weights")
    if model.stride > 1:
        names.append(f"stride={model.stride}")
    return names


def make_sweep(
    templates: Sequence[Template | LayeredTemplate],
    u: Signal | None,
    options: SimulationOptions,
    stepper: Stepper,
) -> Sweep:
    """Return a sweep of `templates`, for `iter_states` with `stepper`.

    They must have the same `get_structure`, `initial` and working dtype.
    """
    models, first, bias = list(map(Model.from_template, templates)), templates[0], options.bias
    problem = validate_cpu_arguments(first, u, options)
    if np.any(first.z):  # The validated bias includes z, which differs between the templates.
        options = replace(options, dtype=problem.inputs.u.dtype)
        problem = validate_arguments(first.replace(z=0 * first.z), u, options)
    inputs, signals, terms = problem.inputs, {}, {}
    if not callable(u) and models[0].B_delayed is not None:
        models = [replace(model, B=model.static_B, B_delayed=None) for model in models]
    ensemble = _Ensemble(models)
    control_weights: FloatArray = np.empty((len(models), 0))
    if callable(u) and problem.signals.u:
        signals[U] = _make_tabulator(u, problem.signals.u, inputs.u.shape, MAX_CELL_MAGNITUDE)
        terms[U] = ensemble.stack_terms(lambda model: replace(model, B_delayed=None).control)
    elif u is not None:
        control_weights = ensemble.stack_terms(lambda model: model.control).weights
    for field, name in (DELAYED_U, "B_delayed"), (DELAYED_Y, "A_delayed"):
        if getattr(models[0], name) is not None:
            terms[field] = ensemble.stack_terms(partial(_make_delay_stencil, name))
    if DELAYED_U in terms:
        signals[DELAYED_U] = signals[U]
    shape = get_state_shape(problem)
    if callable(bias) and problem.signals.bias:
        signals[BIAS] = _make_tabulator(bias, problem.signals.bias, shape, MAX_STATE_MAGNITUDE)

    feedback_weights = ensemble.stack_terms(lambda model: model.feedback).weights
    z = np.array([model.z for model in models], inputs.u.dtype)
    z = z.reshape(len(models), *(1,) * (len(shape) - 1), -1) + inputs.bias
    arguments = ensemble.model, feedback_weights, control_weights, z, inputs.u, inputs.x0
    if not (terms or signals):
        return Sweep(*arguments, inputs.free)
    return DrivenSweep(*arguments, inputs.free, stepper=stepper, terms=terms, signals=signals)


def get_state_shape(problem: Problem) -> Shape:
    """Return the shape of the grid of `problem`."""
    model, shape = problem.model, problem.inputs.u.shape
    if not model.has_layers:
        return shape
    return shape[0] // model.stride, shape[1] // model.stride, model.layer_count


def validate_cpu_arguments(
    template: Template | LayeredTemplate, u: Signal | None, options: SimulationOptions
) -> Problem:
    """Return `validate_arguments`, or raise `UsageError` if its arrays are not NumPy's."""
    problem = validate_arguments(template, u, options)
    if not isinstance(problem.device, Cpu):
        raise UsageError(
            f"Trajectories and Lyapunov exponents are not computed on {problem.device.name}. "
            "Use NumPy arrays on the CPU, or cenn.transient."
        )
    return problem


@lru_cache(maxsize=8)
def _make_delay_stencil(name: str, model: Model) -> Stencil:
    return _use_stencils(model.make_feedforward(getattr(model, name))).control


def _use_stencils(model: Model) -> Model:
    if model.uses_stencil:
        return model
    return _StencilModel(**{field.name: getattr(model, field.name) for field in fields(model)})


def _make_tabulator(
    function: Callable[[float], ArrayLike],
    validated_function: Callable[[float], Array | float],
    shape: Shape,
    max_magnitude: float,
) -> Tabulator:
    """Return a `Tabulator` of `function`, whose values `validated_function` broadcasts to `shape`.

    Validating one value takes longer than a step, so a whole table is checked at once if possible.
    """
    value_shape = np.shape(function(0.0))

    def tabulate(times: FloatArray) -> FloatArray:
        if math.prod(value_shape) == math.prod(shape):
            with suppress(ValueError):  # `validated_function` reports the cause.
                # The function may return the same buffer for every time.
                table = np.array([np.array(function(time)) for time in times.tolist()])
                is_valid = table.shape[1:] == value_shape and table.dtype.kind in "if"
                if is_valid and np.abs(table).max() <= max_magnitude:
                    return table
        return np.array([np.broadcast_to(validated_function(t), shape) for t in times.tolist()])

    return tabulate


class _Ensemble:
    """Models of one structure. `model` has a non-zero weight wherever any of them has one.

    Building a stencil for each model would take longer than simulating it. Instead, the weights of
    `model` are indices into a table of all their values, so its stencils show where each belongs.
    """

    def __init__(self, models: Sequence[Model]) -> None:
        self.model = _use_stencils(models[0])
        self._values: FloatArray | None = None
        if len(models) == 1:
            return
        names = [name for name in LINEAR_WEIGHTS if getattr(self.model, name) is not None]
        # The indices start from 2, since a weight of 0 and a tau of 1 generate no term.
        columns, self._indices = [np.zeros((len(models), 2))], {}
        for name in *names, "tau":
            values = np.array([getattr(model, name) for model in models])
            start = sum(column.shape[1] for column in columns)
            indices = np.arange(start, start + values[0].size).reshape(values[0].shape)
            self._indices[name] = indices * (values != (name == "tau")).any(axis=0)
            columns.append((1 / values if name == "tau" else values).reshape(len(models), -1))
        self._values = np.hstack(columns)
        self.model, self._doubled_model = self._make_index_model(1), self._make_index_model(2)

    def stack_terms(self, get_stencil: Callable[[Model], Stencil]) -> DriveTerm:
        """Return the pattern that `get_stencil` gives, and its weights for each model."""
        stencil = get_stencil(self.model)
        if self._values is None:
            return DriveTerm(stencil.pattern, stencil.weights[None])
        # The weights that all models share, such as those of A2, are not doubled.
        indices = np.rint(get_stencil(self._doubled_model).weights - stencil.weights).astype(int)
        weights = np.where(indices, self._values[:, indices], stencil.weights)
        return DriveTerm(stencil.pattern, weights)

    def _make_index_model(self, factor: float) -> Model:
        arrays = {name: factor * indices for name, indices in self._indices.items()}
        arrays["tau"] = 1 / np.maximum(arrays["tau"], 1)  # A stencil holds 1 / tau.
        return _use_stencils(replace(self.model, **arrays))
