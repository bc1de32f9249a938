"""Validating the arguments of a simulation, and converting them to one dtype and device."""

import math
import reprlib
from collections.abc import Callable
from copy import replace
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cenn.errors import CennError, UsageError
from cenn.simulation.devices import Device, select_device
from cenn.simulation.grids.base import FloatDType, Inputs
from cenn.simulation.grids.cpu import Cpu
from cenn.simulation.grids.forcing import Signals
from cenn.simulation.model import Model
from cenn.simulation.options import Signal, SimulationOptions
from cenn.templates.layered import LayeredTemplate
from cenn.templates.template import Template
from cenn.typing import Array, Shape

MAX_CELL_MAGNITUDE = 8  # This accepts noisy cells beyond ±1, and rejects raw pixel values.
MAX_STATE_MAGNITUDE = 1e9
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def _resolve_dtype(u: Array, dtype: DTypeLike | None) -> FloatDType:
    """Return `dtype` or, if it is None, float64 for a float64 `u` and float32 otherwise."""
    if dtype is None:
        return FLOAT64 if u.dtype == FLOAT64 else FLOAT32
    for supported in (FLOAT32, FLOAT64):
        if (
            dtype is supported.type
            or str(dtype) == supported.name
            or (dtype is float and supported is FLOAT64)
        ):
            return supported
    raise UsageError(f"dtype must be float32 or float64, but got {dtype!r}.")


class Problem(NamedTuple):
    """The validated arguments of a simulation."""

    model: Model
    device: Device
    inputs: Inputs  # at t = 0, without a `bias` that is a function
    signals: Signals
    convert_result: Callable[[Array], Array]  # to the caller's array type, dtype and shape


def validate_arguments(
    template: Template | LayeredTemplate, u: Signal | None, options: SimulationOptions
) -> Problem:
    """Validate `u` and the arrays in `options` for `template`, and load them on their device."""
    model = Model.from_template(template)
    initial_input = _call_signal(u, 0.0) if callable(u) else u
    name, like = _select_grid_argument(model, initial_input, options)
    device = select_device(like, options.device)
    _validate_device(device, model, u, options)
    array = device.as_array(like)
    dtype = _resolve_dtype(array, options.dtype)
    needs_float64 = model.needs_float64 or options.tolerance
    validator = _ArrayValidator(device, model, FLOAT64 if needs_float64 else dtype, name, array)

    x0: Array | float
    if initial_input is None:
        # The model does not read an input, so the initial state can stand in for one.
        x0 = cells = cast("Array", validator.validate_field("x0", array))
    else:
        values = array if name == "u" else initial_input
        cells = validator.validate_input("u(0)" if callable(u) else "u", values)
        x0 = _resolve_initial_state(template, validator, cells, options.x0)
    if options.A_map is not None or options.B_map is not None:
        A_map = validator.validate_weight_map("A_map", options.A_map)
        B_map = validator.validate_weight_map("B_map", options.B_map)
        model = replace(model, A_map=A_map, B_map=B_map)

    bias = validator.broadcast_bias()
    signals = Signals(
        _wrap_signal("u", u, validator.validate_input),
        _wrap_signal("bias", options.bias, validator.validate_field),
    )
    if signals.bias:
        signals.bias(0.0)
    elif options.bias is not None:
        bias = validator.validate_field("bias", cast("ArrayLike", options.bias)) + bias
    free = None if options.frozen is None else validator.make_free_mask(options.frozen)

    def convert_result(result: Array) -> Array:
        is_single_network = model.has_layers and array.ndim == 1
        return device.convert_result(result[0, 0] if is_single_network else result, dtype, like)

    return Problem(model, device, Inputs(cells, x0, bias, free), signals, convert_result)


def list_time_dependencies(model: Model, u: Signal | None, options: SimulationOptions) -> list[str]:
    """Return the names of the terms that make dx/dt depend on more than the current state."""
    names = []
    if model.A_delayed is not None:
        names.append("delayed feedback (A_delayed)")
    if callable(u):
        names.append("u as a function of time")
    if callable(options.bias):
        names.append("bias as a function of time")
    if options.noise:
        names.append("noise")
    return names


def _select_grid_argument(
    model: Model, u: ArrayLike | None, options: SimulationOptions
) -> tuple[str, ArrayLike]:
    """Return the name and the value of the argument that defines the grid: `u` or x0."""
    if u is None and (model.uses_input or options.B_map is not None):
        raise UsageError("u must be an array for a network that reads its input, but got None.")
    for name, values in ("u", u), ("x0", options.x0):
        if values is not None and not _is_scalar(values):
            return name, values
    raise UsageError(
        f"x0 must be an array to define the grid's shape when u is {reprlib.repr(u)}, "
        f"but got {options.x0!r}."
    )


def _is_scalar(values: object) -> bool:
    return isinstance(values, (int, float)) or getattr(values, "shape", None) == ()


def _validate_device(
    device: Device, model: Model, u: Signal | None, options: SimulationOptions
) -> None:
    """Raise `UsageError` if the simulation uses a feature that `device` or `model` lacks."""
    has_maps = options.A_map is not None or options.B_map is not None
    if has_maps and model.has_layers:
        raise UsageError(
            "A_map and B_map require a single-layer Template, but got a LayeredTemplate. Omit them."
        )
    if options.tolerance and model.is_discrete:
        raise UsageError('tolerance requires continuous time, but got output="sign". Omit it.')
    if isinstance(device, Cpu):
        return
    features = ["A_map and B_map"] * has_maps + ["Coupled layers"] * model.has_layers
    features += [f"Simulations with {name}" for name in list_time_dependencies(model, u, options)]
    features += ["Simulations with tolerance"] * bool(options.tolerance)
    if features:
        raise UsageError(f"{features[0]} do not run on {device.name}. Use NumPy arrays on the CPU.")


def _resolve_initial_state(
    template: Template | LayeredTemplate, validator: _ArrayValidator, u: Array, x0: ArrayLike | None
) -> Array | float:
    if x0 is not None:
        return validator.validate_field("x0", x0)
    if template.initial == "required":
        raise UsageError(
            f"{template.name or 'This template'} needs a second image as its initial state. "
            f"Pass x0, or --state on the command line. {template.description}".strip()
        )
    return u if isinstance(template.initial, str) else template.initial


def _call_signal(function: Callable[[float], ArrayLike], time: float) -> ArrayLike:
    values = function(time)
    if values is None:
        raise CennError(f"A function of time must return an array, but got None at t = {time:g}.")
    # The function may return the same buffer for every time.
    return values.copy() if isinstance(values, np.ndarray) else values


def _wrap_signal[T](
    name: str, signal: Signal | None, validate: Callable[[str, ArrayLike], T]
) -> Callable[[float], T] | None:
    """Return a function of time that validates each value of `signal`, unless it is constant."""
    if not callable(signal):
        return None
    return lambda time: validate(f"{name}({time:g})", _call_signal(signal, time))


class _ArrayValidator:
    """Validates arrays against the grid that `array`, the argument `name`, defines."""

    def __init__(
        self, device: Device, model: Model, dtype: FloatDType, name: str, array: Array
    ) -> None:
        self.device, self.dtype, self._model = device, dtype, model
        if model.has_layers:
            self.shape, self._input_shape = _find_layered_shapes(model, name, array.shape)
        elif array.ndim == model.A.ndim - 2 and 0 not in array.shape:
            self.shape = self._input_shape = array.shape
        else:
            is_colour = array.ndim == 3 and array.shape[2] in (2, 3, 4)
            remedy = "Convert a colour image with cenn.to_cells" if is_colour else "Reshape it"
            raise CennError(
                f"{name} must have {model.A.ndim - 2} axes and at least one cell, "
                f"but got shape {array.shape}. {remedy}."
            )

    def broadcast_bias(self) -> Array | float:
        """Return the model's z as a float, or as an array if it differs between layers."""
        z = self._model.z
        if len(z) > 1 and np.ptp(z):
            return np.broadcast_to(z.astype(self.dtype), self.shape)
        return float(z[0])

    def validate_input(self, name: str, values: ArrayLike) -> Array:
        """Convert `values`, a scalar or one value per input cell, to a device array."""
        array = self._broadcast_layers(values, self._input_shape)
        if not array.shape:
            array = np.broadcast_to(array, self._input_shape)
        if array.shape != self._input_shape:
            raise CennError(
                f"{name} must have shape {self._input_shape}, but got {np.shape(values)}."
            )
        return cast("Array", self.validate_values(name, array, MAX_CELL_MAGNITUDE))

    def validate_field(self, name: str, values: ArrayLike) -> Array | float:
        """Convert `values`, a scalar or one value per cell, to a float or a device array."""
        array = self._broadcast_layers(values, self.shape)
        if array.shape not in (self.shape, ()):
            reference = "the grid" if self._model.has_layers else "u"
            raise CennError(
                f"{name} must have the shape of {reference}, {self.shape}, "
                f"but got {np.shape(values)}."
            )
        return self.validate_values(name, array, MAX_STATE_MAGNITUDE)

    def make_free_mask(self, frozen: ArrayLike) -> Array:
        """Validate `frozen`, and return a device array that is 1 where `frozen` is false."""
        mask = self._broadcast_layers(frozen, self.shape)
        if mask.dtype.kind != "b" or mask.shape != self.shape:
            raise CennError(
                f"frozen must be a boolean array of shape {self.shape}, "
                f"but got dtype {mask.dtype} and shape {mask.shape}."
            )
        return self.device.load_array(~mask, self.dtype)

    def validate_weight_map(self, name: str, values: ArrayLike | None) -> Array | None:
        if values is None:
            return None
        array, ndim = self.device.as_array(values), len(self.shape)
        parities = [length % 2 for length in array.shape[ndim:]]
        if array.shape[:ndim] != self.shape or parities != [1] * ndim:
            raise CennError(
                f"{name} must hold a neighbourhood of odd lengths for each cell, as in shape "
                f"{self.shape + (3,) * ndim}, but got shape {array.shape}."
            )
        if array.dtype.kind not in "biuf":
            raise CennError(f"{name} must hold real numbers, but got dtype {array.dtype}.")
        array = self.device.load_array(array, self.dtype)
        if not (magnitude := self.device.find_max_magnitude(array)) <= MAX_STATE_MAGNITUDE:
            raise CennError(
                f"{name} must have magnitudes of at most {MAX_STATE_MAGNITUDE:g} and no NaN, "
                f"but got {magnitude:g}."
            )
        return array

    def validate_values(self, name: str, array: Array, max_magnitude: float) -> Array | float:
        """Check the dtype and range of `array`, and load it. A 0-D array becomes a float."""
        if array.dtype.kind not in "if":
            raise CennError(
                f"{name} must have a float or signed integer dtype, but got {array.dtype}. "
                "Convert it with cenn.to_cells."
            )
        values = self.device.load_array(array, self.dtype) if array.shape else float(array)
        magnitude = (
            abs(values) if isinstance(values, float) else self.device.find_max_magnitude(values)
        )
        if not math.isfinite(magnitude):
            raise CennError(
                f"{name} must be finite, but got NaN or infinity. Apply numpy.nan_to_num to it."
            )
        if magnitude > max_magnitude:
            raise CennError(
                f"{name} must hold cell values, nominally from -1 to 1, but got a magnitude of "
                f"{magnitude:g}. Convert an image with cenn.to_cells."
            )
        return values

    def _broadcast_layers(self, values: ArrayLike, shape: Shape) -> Array:
        """For coupled layers, broadcast one value per position, or one per layer, to `shape`."""
        array = self.device.as_array(values)
        if self._model.has_layers and array.shape in (shape[:2], shape[2:]):
            return np.broadcast_to(array[..., None] if array.ndim == 2 else array, shape)
        return array


def _find_layered_shapes(model: Model, name: str, shape: Shape) -> tuple[Shape, Shape]:
    """Return the shapes of the state and of the input, given the `shape` of the argument `name`."""
    channel_count, stride = model.input_count if name == "u" else model.layer_count, model.stride
    if shape == (channel_count,):
        shape = 1, 1
    if len(shape) < 2 or shape[2:] not in ((), (channel_count,)) or 0 in shape:
        raise CennError(
            f"{name} must have shape (rows, columns, {channel_count}), or ({channel_count},) for "
            f"one network, but got {shape}."
        )
    if name == "x0" and stride > 1:
        raise UsageError(f"u must be an array when stride is {stride}.")
    if min(shape[:2]) < stride:
        raise CennError(
            f"u must have at least stride={stride} rows and columns, but got shape {shape}."
        )
    state_shape = shape[0] // stride, shape[1] // stride, model.layer_count
    return state_shape, (*shape[:2], model.input_count)
