"""The template of a network of coupled layers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import CennError
from cenn.files.versioned import ADDED_FIELD
from cenn.templates.formatting import WeightDisplay
from cenn.templates.records import (
    LINEAR_WEIGHTS,
    SerializableRecord,
    Weights,
    parse_choice,
    validate_array,
)
from cenn.templates.template import (
    OUTPUTS,
    Nonlinear,
    Template,
    pad_weights,
    validate_conditions,
    validate_items,
    validate_positive,
    validate_timing,
)
from cenn.typing import Array


@dataclass(frozen=True, eq=False, init=False)
class LayeredTemplate(SerializableRecord, WeightDisplay):
    """Coupled layers of cells, with the equation of a `Template` except for A2 and B2.

    Args:
        A: Feedback weights (rows, columns, from layer, to layer), or None.
        B: Control weights (rows, columns, from input, to layer), or None.
        z: The bias of each layer.
        initial: The initial state: a number, "input" if there is an input for each layer, or
            "required" if the caller must give one.
        boundary: u, x and y outside the grid: a number, "zero_flux" or "periodic".
        stride: 2 for one cell per 2×2 inputs. The height and width of B are then even, not odd.
        duration: The stop time, for a network whose result is a transient state.
        output: "saturation", "tanh", "sign" (discrete time) or "limiter" (full signal range).
        nonlinear: Additional `Nonlinear` terms.
        C: Weights of the neighbours' states, in the layout of A, or None.
        tau: The time constant of all layers, or one for each layer.
        A_delayed, B_delayed: Weights of earlier outputs and inputs, in the layouts of A and B.
        delay: How much earlier. Before t = 0, the state and the input have their initial values.
        dt, method: The defaults for these arguments of `simulate`.
        name, description, source: Human-readable metadata.

    Raises:
        CennError: If the shapes disagree on the number of layers, or a value is invalid.
    """

    A: Weights | None
    B: Weights | None
    z: Weights
    initial: float | str = 0.0
    boundary: float | str = -1.0
    stride: int = 1
    duration: float | None = None
    output: str = field(default="saturation", metadata=ADDED_FIELD)
    nonlinear: tuple[Nonlinear, ...] = field(default=(), metadata=ADDED_FIELD)
    C: Weights | None = field(default=None, metadata=ADDED_FIELD)
    tau: float | Weights = field(default=1.0, metadata=ADDED_FIELD)
    A_delayed: Weights | None = field(default=None, metadata=ADDED_FIELD)
    B_delayed: Weights | None = field(default=None, metadata=ADDED_FIELD)
    delay: float = field(default=0.0, metadata=ADDED_FIELD)
    dt: float | None = field(default=None, metadata=ADDED_FIELD)
    method: str | None = field(default=None, metadata=ADDED_FIELD)

    FORMAT: ClassVar[str] = "cenn-layered-template"
    # These constants let code that reads the fields of a `Template` accept this class.
    A2 = B2 = None

    def __init__(
        self,
        A: ArrayLike | None,
        B: ArrayLike | None,
        z: ArrayLike,
        initial: float | str = 0.0,
        boundary: float | str = -1.0,
        stride: int = 1,
        *,
        duration: float | None = None,
        output: str = "saturation",
        nonlinear: Iterable[Nonlinear] = (),
        C: ArrayLike | None = None,
        tau: ArrayLike = 1.0,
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
        z = validate_array("z", z)
        if z.ndim != 1 or not z.size:
            raise CennError(f"z must have one number for each layer, but got shape {z.shape}.")
        if stride not in (1, 2) or (stride == 2 and B is None and B_delayed is None):
            raise CennError(f"stride must be 1, or 2 if B is not None, but got {stride!r}.")
        self._set_fields(
            A=_validate_layer_weights("A", A, z.size, stride=1),
            B=_validate_layer_weights("B", B, z.size, stride),
            C=_validate_layer_weights("C", C, z.size, stride=1),
            A_delayed=_validate_layer_weights("A_delayed", A_delayed, z.size, stride=1),
            B_delayed=_validate_layer_weights("B_delayed", B_delayed, z.size, stride),
            z=z,
            tau=_validate_time_constants(tau, z.size),
            output=parse_choice("output", output, OUTPUTS),
            nonlinear=validate_items("nonlinear", nonlinear, Nonlinear),
            stride=int(stride),
            **validate_conditions(initial, boundary, duration),
            **validate_timing(delay, dt, method),
        )
        self._validate_sources()
        if self.initial == "input" and (self.inputs, self.stride) != (self.layers, 1):
            raise CennError(
                'initial="input" requires one input for each layer and stride=1, but got '
                f"inputs={self.inputs}, layers={self.layers} and stride={self.stride}."
            )

    def _validate_sources(self) -> None:
        """Raise `CennError` unless every term reads as many layers as its field has."""
        sources = [(name, getattr(self, name), name[0] == "B") for name in LINEAR_WEIGHTS]
        for term in self.nonlinear:
            weights = expand_to_layers(term.weights, self.layers)
            _validate_layer_weights("nonlinear weights", weights, self.layers, stride=1)
            sources.append(("nonlinear weights", weights, term.neighbour == "u"))
            if term.centre == "u" and self.inputs != self.layers:
                raise CennError(
                    'centre="u" requires one input for each layer, '
                    f"but got inputs={self.inputs} and layers={self.layers}."
                )
        if all(weights is None for _, weights, _ in sources):
            raise CennError("A and B are both None, so there are no weights. Pass A, B or both.")
        for name, weights, reads_input in sources:
            count, unit = (self.inputs, "inputs") if reads_input else (self.layers, "layers")
            if weights is not None and weights.shape[2] != count:
                raise CennError(
                    f"{name} must couple {count} {unit}, but got shape {weights.shape}."
                )

    @classmethod
    def of(cls, template: Template) -> LayeredTemplate:
        """Convert the first-order 2-D `template` to an equivalent network of one layer."""
        if not (isinstance(template, Template) and (template.ndim, template.order) == (2, 1)):
            raise CennError("template must be a Template with ndim=2, and with no A2 or B2.")
        fields = {name: value for name, value in vars(template).items() if name not in ("A2", "B2")}
        for name in LINEAR_WEIGHTS:
            if (weights := getattr(template, name)) is not None:
                fields[name] = expand_to_layers(weights, 1)
        fields["z"] = [template.z]
        return cls(**fields)

    @property
    def layers(self) -> int:
        """The number of layers of x and y."""
        return len(self.z)

    @property
    def inputs(self) -> int:
        """The number of layers of u."""
        control = self.B_delayed if self.B is None else self.B
        return self.layers if control is None else control.shape[2]


def expand_to_layers(weights: Array, layer_count: int) -> Weights:
    """Return the neighbourhood `weights` with (from, to) axes, so that it acts within each layer.

    Weights with four axes already have them.
    """
    return weights if weights.ndim == 4 else weights[..., None, None] * np.eye(layer_count)


def assemble_weights(
    matrices: Mapping[tuple[int, int], ArrayLike], source_count: int, layer_count: int
) -> Weights | None:
    """Combine `matrices` into the A or B of a `LayeredTemplate`, or return None if it is empty.

    `matrices` maps (source layer, target layer) to a matrix or to a scalar centre weight.
    """
    if not matrices:
        return None
    arrays = {pair: np.atleast_2d(matrix) for pair, matrix in matrices.items()}
    rows, columns = np.max([array.shape for array in arrays.values()], axis=0)
    weights = np.zeros((rows, columns, source_count, layer_count))
    for (source, layer), array in arrays.items():
        weights[:, :, source, layer] = pad_weights(array, (rows, columns))
    return weights


def _validate_time_constants(tau: ArrayLike, layer_count: int) -> float | Weights:
    """Return `tau` as an array with one value per layer, or as a float if they are all equal."""
    values = validate_array("tau", tau)
    if values.shape not in ((), (layer_count,)):
        raise CennError(
            f"tau must be one number, or one for each of {layer_count} layers, "
            f"but got shape {values.shape}."
        )
    shortest = validate_positive("tau", values.min())
    return values if np.ptp(values) else shortest


def _validate_layer_weights(
    name: str, values: ArrayLike | None, layer_count: int, stride: int
) -> Weights | None:
    if values is None:
        return None
    weights = validate_array(name, values)
    if weights.ndim != 4 or weights.shape[3] != layer_count or not weights.size:
        raise CennError(
            f"{name} must have shape (rows, columns, from, {layer_count}), but got {weights.shape}."
        )
    if any((size - stride) % 2 for size in weights.shape[:2]):
        parity = "odd" if stride == 1 else "even"
        raise CennError(
            f"{name} must have an {parity} height and width to be centred, "
            f"but got shape {weights.shape}."
        )
    return weights
