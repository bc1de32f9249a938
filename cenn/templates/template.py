"""Templates: the weights that every cell of a network shares, and chains of them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import CennError
from cenn.files.display import Displayable, format_summary
from cenn.files.versioned import ADDED_FIELD
from cenn.templates.formatting import WeightDisplay
from cenn.templates.records import (
    LINEAR_WEIGHTS,
    MAX_WEIGHT,
    Record,
    SerializableRecord,
    Weights,
    parse_choice,
    validate_array,
    validate_scalar,
)
from cenn.typing import Array, Shape

# The padding mode, of both `numpy.pad` and the convolution kernels, for each named boundary.
BOUNDARIES: dict[str, Literal["edge", "wrap"]] = {"zero_flux": "edge", "periodic": "wrap"}
INITIAL_STATES = ("input", "required")
OUTPUTS = ("saturation", "tanh", "sign", "limiter")
METHOD_NAMES = ("euler", "heun", "rk4")
MAX_CHAIN_DEPTH = 32  # Running, comparing, saving and pickling a chain are recursive.


@dataclass(frozen=True, eq=False, init=False)
class Nonlinear(Record):
    """A term Σp weights[p] f(neighbour[p] - centre) of dx/dt.

    Args:
        weights: A neighbourhood. For coupled layers, it is (rows, columns, from, to), or
            (rows, columns) in every layer.
        points: (difference, value) pairs. f interpolates linearly between them, and is constant
            outside their range.
        neighbour: The neighbour's field: "y" or "u".
        centre: The cell's own field: "y", "u" or "x".

    Raises:
        CennError: If a shape or a field is invalid, or the differences do not increase.
    """

    weights: Weights
    points: Weights
    neighbour: str = "y"
    centre: str = "y"

    def __init__(
        self, weights: ArrayLike, points: ArrayLike, neighbour: str = "y", centre: str = "y"
    ) -> None:
        points = validate_array("points", points)
        if points.ndim != 2 or points.shape[1] != 2 or len(points) < 2:
            raise CennError(
                "points must be two or more (difference, value) pairs, "
                f"but got shape {points.shape}."
            )
        if (np.diff(points[:, 0]) < 1 / MAX_WEIGHT).any():
            raise CennError(
                "The differences in points must be strictly increasing, "
                f"but got {points[:, 0].tolist()!s:.60}. For a discontinuity, use a steep ramp."
            )
        weights = validate_array("weights", weights)
        self._set_fields(
            # A `LayeredTemplate` validates four axes against its layers.
            weights=weights if weights.ndim == 4 else _validate_neighbourhood("weights", weights),
            points=points,
            neighbour=parse_choice("neighbour", neighbour, ("y", "u")),
            centre=parse_choice("centre", centre, ("y", "u", "x")),
        )

    @property
    def slopes(self) -> Weights:
        """The slope of f between each pair of consecutive points."""
        dx, dy = np.diff(self.points, axis=0).T
        return dy / dx


@dataclass(frozen=True, eq=False, init=False)
class Template(SerializableRecord, WeightDisplay):
    """The weights of a network with state x, input u and output y = clip(x, -1, 1).

        tau dx/dt = -x + A*y + B*u + z + A2(y, y) + B2(u, u) + C*x
                    + A_delayed*y(t - delay) + B_delayed*u(t - delay)

    `*` is correlation, and black is +1.

    Args:
        A, B: Feedback and control weights, with 1, 2 or 3 axes of odd length. They may differ in
            size. A scalar is the weight of the cell itself.
        z: The bias.
        A2, B2: Second-order weights. At radius 1, `A2[i, j, k, l]` multiplies the outputs of
            neighbours (i, j) and (k, l).
        initial: The initial state: a number, "input", or "required" if the caller must give one.
        boundary: u, x and y outside the grid: a number, "zero_flux" or "periodic".
        duration: The stop time, for a network whose result is a transient state.
        output: "saturation", "tanh", "sign" (discrete time) or "limiter" (full signal range).
        nonlinear: Additional `Nonlinear` terms.
        C: Weights of the neighbours' states, in the form of A.
        tau: The time constant.
        A_delayed, B_delayed: Weights of earlier outputs and inputs, in the form of A.
        delay: How much earlier. Before t = 0, the state and the input have their initial values.
        dt, method: The defaults for these arguments of `simulate`.
        name, description, source: Human-readable metadata.

    Raises:
        CennError: If a weight is not finite, a shape has no centre, or an option is invalid.

    Examples:
        >>> invert = cenn.Template(A=0, B=-1, z=0)
        >>> cenn.simulate(invert, [[1.0, -1.0]]).output.tolist()
        [[-1.0, 1.0]]
    """

    A: Weights
    B: Weights
    z: float
    A2: Weights | None = None
    B2: Weights | None = None
    initial: float | str = 0.0
    boundary: float | str = -1.0
    duration: float | None = None
    output: str = "saturation"
    nonlinear: tuple[Nonlinear, ...] = ()
    C: Weights | None = field(default=None, metadata=ADDED_FIELD)
    tau: float = field(default=1.0, metadata=ADDED_FIELD)
    A_delayed: Weights | None = field(default=None, metadata=ADDED_FIELD)
    B_delayed: Weights | None = field(default=None, metadata=ADDED_FIELD)
    delay: float = field(default=0.0, metadata=ADDED_FIELD)
    dt: float | None = field(default=None, metadata=ADDED_FIELD)
    method: str | None = field(default=None, metadata=ADDED_FIELD)

    def __init__(
        self,
        A: ArrayLike,
        B: ArrayLike,
        z: float,
        A2: ArrayLike | None = None,
        B2: ArrayLike | None = None,
        initial: float | str = 0.0,
        boundary: float | str = -1.0,
        *,
        duration: float | None = None,
        output: str = "saturation",
        nonlinear: Iterable[Nonlinear] = (),
        C: ArrayLike | None = None,
        tau: float = 1.0,
        A_delayed: ArrayLike | None = None,
        B_delayed: ArrayLike | None = None,
        delay: float = 0.0,
        dt: float | None = None,
        method: str | None = None,
        name: str = "",
        description: str = "",
        source: str = "",
    ) -> None:
        super().__init__(name=name, description=description, source=source)
        terms = validate_items("nonlinear", nonlinear, Nonlinear)
        first_order = {"A": validate_array("A", A), "B": validate_array("B", B)}
        for key, values in ("C", C), ("A_delayed", A_delayed), ("B_delayed", B_delayed):
            if values is not None:
                first_order[key] = validate_array(key, values)
        second_order = {
            "A2": _validate_second_order("A2", A2),
            "B2": _validate_second_order("B2", B2),
        }
        axes = {weights.ndim for weights in first_order.values() if weights.ndim}
        axes |= {weights.ndim // 2 for weights in second_order.values() if weights is not None}
        axes |= {_validate_neighbourhood("weights", term.weights).ndim for term in terms}
        if len(axes) > 1:
            raise CennError(
                f"{', '.join(first_order)}, A2, B2 and nonlinear must be for the same number of "
                f"axes, but got {sorted(axes)}."
            )
        shapes = [
            _validate_neighbourhood(key, weights).shape
            for key, weights in first_order.items()
            if weights.ndim
        ]
        shape = shapes[0] if shapes else (3,) * (axes.pop() if axes else 2)
        self._set_fields(
            **{
                key: weights if weights.ndim else pad_weights(weights, shape)
                for key, weights in first_order.items()
            },
            **second_order,
            **validate_conditions(initial, boundary, duration),
            **validate_timing(delay, dt, method),
            z=validate_scalar("z", z),
            tau=validate_positive("tau", tau),
            output=parse_choice("output", output, OUTPUTS),
            nonlinear=terms,
        )

    @property
    def ndim(self) -> int:
        """The number of axes: 1 for signals, 2 for images, 3 for volumes."""
        return self.A.ndim

    @property
    def order(self) -> int:
        """The polynomial order: 2 if `A2` or `B2` is set, and otherwise 1."""
        return 1 if self.A2 is None and self.B2 is None else 2

    @property
    def radius(self) -> int:
        """The radius of the largest neighbourhood, in cells."""
        arrays = [getattr(self, name) for name in (*LINEAR_WEIGHTS, "A2", "B2")]
        arrays += [term.weights for term in self.nonlinear]
        return max(max(weights.shape) // 2 for weights in arrays if weights is not None)


@dataclass(frozen=True, eq=False)
class Chain(SerializableRecord, Displayable):
    """A sequence of templates, each of which takes the previous one's output as its input.

    Args:
        steps: The templates or chains, in order.
        repeat: Whether to repeat the sequence until the output no longer changes.
        name, description, source: Human-readable metadata.

    Raises:
        CennError: If `steps` is empty, holds another type, or is nested too deeply.
    """

    steps: tuple[Template | Chain, ...]
    repeat: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(steps=validate_items("steps", self.steps, Template, Chain))
        if not self.steps:
            raise CennError("steps must contain at least one template, but is empty.")
        if not isinstance(self.repeat, bool):
            raise CennError(f"repeat must be true or false, but got {self.repeat!r}.")
        if self.depth > MAX_CHAIN_DEPTH:
            raise CennError(
                f"Chains must be nested at most {MAX_CHAIN_DEPTH} deep, but got {self.depth} "
                "levels or more. List the steps in one chain."
            )

    def __str__(self) -> str:
        names = ", ".join(step.name or type(step).__name__ for step in self.steps)
        rows = {"description": self.description or None, "steps": names, "repeat": self.repeat}
        return format_summary(f"Chain {self.name}".strip(), rows)

    @property
    def added_fields(self) -> list[str]:
        return [name for step in self.steps for name in step.added_fields]

    @property
    def depth(self) -> int:
        """The number of levels of nesting: 1 if no step is a chain."""
        return 1 + max(step.depth if isinstance(step, Chain) else 0 for step in self.steps)


def pad_cells(cells: Array, radii: Iterable[int], boundary: float | str) -> Array:
    """Return `cells` with `radii[axis]` cells of `boundary` added at both ends of each axis."""
    widths = [(radius, radius) for radius in radii]
    if isinstance(boundary, str):
        return np.pad(cells, widths, BOUNDARIES[boundary])
    return np.pad(cells, widths, constant_values=boundary)


def get_padding_mode(boundary: float | str) -> Literal["zeros", "edge", "wrap"]:
    """Return the padding mode with which a convolution implements `boundary`.

    For a fixed boundary the mode is "zeros", and the caller must account for the boundary value.
    """
    return BOUNDARIES[boundary] if isinstance(boundary, str) else "zeros"


def validate_conditions(initial: object, boundary: object, duration: object) -> dict[str, object]:
    """Validate `initial`, `boundary` and `duration`, and return them keyed by field name."""
    if duration is not None and (duration := validate_scalar("duration", duration)) < 0:
        raise CennError(f"duration must not be negative, but got {duration}.")
    return {
        "initial": validate_scalar("initial", initial, INITIAL_STATES),
        "boundary": validate_scalar("boundary", boundary, tuple(BOUNDARIES)),
        "duration": duration,
    }


def validate_timing(delay: object, dt: object, method: object) -> dict[str, object]:
    """Validate `delay`, `dt` and `method`, and return them keyed by field name."""
    if (delay := validate_scalar("delay", delay)) < 0:
        raise CennError(f"delay must not be negative, but got {delay:g}.")
    return {
        "delay": delay,
        "dt": None if dt is None else validate_positive("dt", dt),
        "method": None if method is None else parse_choice("method", method, METHOD_NAMES),
    }


def validate_positive(name: str, value: object) -> float:
    """Return `value` as a float, or raise `CennError` unless it can be a divisor."""
    if (number := validate_scalar(name, value)) < 1 / MAX_WEIGHT:
        raise CennError(
            f"{name} must be positive, and at least {1 / MAX_WEIGHT:g}, but got {number:g}."
        )
    return number


def pad_weights(weights: Array, shape: Shape) -> Weights:
    """Return `weights`, a neighbourhood or a scalar, centred in a zero array of `shape`."""
    sizes = zip(weights.shape or (1,) * len(shape), shape, strict=True)
    padded = np.zeros(shape)
    padded[
        tuple(
            slice((size - weight_size) // 2, (size + weight_size) // 2)
            for weight_size, size in sizes
        )
    ] = weights
    padded.flags.writeable = False
    return padded


def _validate_neighbourhood(name: str, values: ArrayLike, max_ndim: int = 3) -> Weights:
    array = validate_array(name, values)
    if not 1 <= array.ndim <= max_ndim:
        raise CennError(
            f"{name} must have 1, 2 or 3 axes, as in (3, 3), but got shape {array.shape}."
        )
    if not all(length % 2 for length in array.shape):
        raise CennError(
            f"{name} must have an odd size on every axis, but got shape {array.shape}. "
            "To give it a centre, pad it with zeros."
        )
    return array


def _validate_second_order(name: str, values: ArrayLike | None) -> Weights | None:
    if values is None:
        return None
    shape = validate_array(name, values).shape
    if not shape or shape[: len(shape) // 2] != shape[len(shape) // 2 :]:
        raise CennError(
            f"{name} must have one neighbourhood for each neighbour, but got shape {shape}. "
            "At radius 1, reshape it to (3, 3, 3, 3)."
        )
    return _validate_neighbourhood(name, values, max_ndim=6)


def validate_items[T](name: str, values: Iterable[T], *item_types: type) -> tuple[T, ...]:
    """Return `values` as a tuple, or raise `CennError` if an item is not of `item_types`."""
    items = tuple(values) if isinstance(values, Iterable) else (values,)
    if not all(isinstance(item, item_types) for item in items):
        invalid_type = next(
            type(item).__name__ for item in items if not isinstance(item, item_types)
        )
        raise CennError(
            f"{name} must be a list of {item_types[0].__name__} objects, "
            f"but got an item of type {invalid_type}."
        )
    return items
