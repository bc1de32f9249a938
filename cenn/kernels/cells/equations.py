"""The equations of one cell, shared by every device.

Each operation is traced for the `StencilPattern` of a template, so zero weights and unused features
generate no code. An operation accesses a cell only through `Cell`, whose values can be CPU vectors,
GPU scalars or NumPy scalars. Grids have three axes: a signal or image has leading axes of length 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple, Protocol

from cenn.kernels.runtime.simd import Value, clip, fma, tanh, where

type Offset = tuple[int, int, int]
ZERO_OFFSET: Offset = (0, 0, 0)
# The offset of each neighbour, with the offsets of the neighbours that it is multiplied by.
type Term = tuple[Offset, tuple[Offset, ...]]
type Terms = tuple[Term, ...]

# Field indices. The first four are loaded from grids. Neighbours read U and Y.
X, DRIVE, U, FREE, STAGE, TOTAL, Y = range(7)
FIELD_COUNT = 7
# The state as the neighbours read it, for state feedback. Like Y, it is double-buffered.
SHARED_X = Y + 2
# A convergence check has no Runge-Kutta stages, so it reuses their fields for its results.
FLAGS, ABS_RATE = STAGE, TOTAL
MOVING, STATIONARY, RISING, FALLING = 1, 2, 4, 8
# Outputs are summed in fixed point, so that the sum does not depend on the order of addition.
OUTPUT_SUM_SCALE = 1024

FIXED, ZERO_FLUX, PERIODIC = range(3)


class DifferenceTerm(NamedTuple):
    """The structure of a term Σ w[p] f(neighbour[p] - centre), where f is piecewise linear."""

    neighbour: int
    centre: int
    offsets: tuple[Offset, ...]
    segment_count: int


class StencilPattern(NamedTuple):
    """The sparsity pattern of a template's weights.

    Their values are passed at run time, in the order in which `compute_rate` reads them.
    """

    terms: Terms
    differences: tuple[DifferenceTerm, ...] = ()
    output: str = "saturation"
    masked: bool = False
    mapped_indices: tuple[int, ...] = ()  # The indices of the weights that vary per cell.
    layers: tuple[StencilPattern, ...] = ()  # Each coupled layer's pattern. Layers are planes.
    state_terms: Terms = ()  # The terms of C*x.
    has_tau: bool = False  # Whether the last weight is 1 / tau.
    shares_state: bool = False  # Whether any layer has `state_terms`, and so reads SHARED_X.

    @property
    def has_products(self) -> bool:
        """Whether any term is of second order."""
        return any(factor_offsets for _, factor_offsets in self.terms)

    @property
    def weight_count(self) -> int:
        """The number of weights that `compute_rate` reads."""
        products = sum(1 + len(factors) for _, factors in self.terms + self.state_terms)
        differences = sum(
            1 + 3 * term.segment_count + len(term.offsets) for term in self.differences
        )
        return products + differences + self.has_tau

    @property
    def multiplication_count(self) -> int:
        """The number of multiplications in `compute_rate`."""
        products = sum(1 + len(factors) for _, factors in self.terms + self.state_terms)
        return (
            products
            + self.has_tau
            + sum(len(term.offsets) * (1 + term.segment_count) for term in self.differences)
        )

    def get_difference_offsets(self, field: int) -> list[Offset]:
        """Return the offsets at which the difference terms read `field`, including the centre."""
        offsets = [p for term in self.differences if term.neighbour == field for p in term.offsets]
        offsets += [ZERO_OFFSET for term in self.differences if term.centre == field]
        return offsets + [p for layer in self.layers for p in layer.get_difference_offsets(field)]


class Cell(Protocol):
    @property
    def ends_step(self) -> bool:
        """Whether this pass is the last stage of a step, for which coefficient 1 is zero."""

    def read(self, field: int, offset: Offset = ZERO_OFFSET) -> Value: ...

    def write(self, field: int, value: Value) -> None: ...

    def iter_weights(self) -> Iterator[Value]:
        """Yield the template's weights in order, starting from the first."""

    def get_coefficient(self, index: int) -> Value:
        """Return the coefficient at `index`, from 0 to 2, of the current pass."""

    def make_constant(self, value: float) -> Value:
        """Return `value` with the dtype and width of the cell's fields."""


type Equation = Callable[[Cell, StencilPattern], None]


class RuntimeSequence[T](ABC):
    """A replacement for a tuple of a `StencilPattern`, whose items are known only at run time."""

    @abstractmethod
    def emit_loop(self, accumulate: Callable[[Value, T], Value], initial: Value) -> Value:
        """Emit a loop that computes `functools.reduce(accumulate, self, initial)`."""


def _fold[T](
    accumulate: Callable[[Value, T], Value],
    items: tuple[T, ...] | RuntimeSequence[T],
    initial: Value,
) -> Value:
    """Reduce `items` in order: unrolled if they are a tuple, and otherwise in a run-time loop."""
    if isinstance(items, RuntimeSequence):
        return items.emit_loop(accumulate, initial)
    return reduce(accumulate, items, initial)


def compute_output(cell: Cell, pattern: StencilPattern, x: Value) -> Value:
    """Apply the output function `pattern.output` to the state `x`."""
    if pattern.output == "tanh":
        return tanh(x)
    if pattern.output == "sign":
        return where(x >= 0, cell.make_constant(1), -1)
    # Unlike `clip`, this does not propagate NaN, so each bound is one instruction on every device.
    bounded_below = where(x > -1, x, -1)
    return where(bounded_below < 1, bounded_below, 1)


def evaluate_polynomial(
    terms: Terms,
    weights: Iterator[Value],
    read_neighbour: Callable[[Offset], Value],
    total: Value,
) -> Value:
    """Return `total` + Σp v[p] (A[p] + Σq A2[p, q] v[q]), where v[p] is `read_neighbour(p)`."""

    def add_product(factor: Value, q: Offset) -> Value:
        return fma(next(weights), read_neighbour(q), factor)

    def add_term(total: Value, term: Term) -> Value:
        p, factor_offsets = term
        return fma(_fold(add_product, factor_offsets, next(weights)), read_neighbour(p), total)

    return _fold(add_term, terms, total)


def _sum_feedback(
    pattern: StencilPattern,
    weights: Iterator[Value],
    read: Callable[[int, Offset], Value],
) -> Value:
    """Return the drive + A*y + A2(y, y) + C*x, with the fields that `read` returns."""
    total = evaluate_polynomial(pattern.terms, weights, partial(read, Y), read(DRIVE, ZERO_OFFSET))
    return evaluate_polynomial(pattern.state_terms, weights, partial(read, SHARED_X), total)


def _add_differences(
    cell: Cell, term: DifferenceTerm, weights: Iterator[Value], x: Value, total: Value
) -> Value:
    """Return `total` + Σp w[p] f(neighbour[p] - centre), for `term` at the state `x`."""
    centre = x if term.centre == X else cell.read(term.centre)
    first_value = next(weights)
    segments = [(next(weights), next(weights), next(weights)) for _ in range(term.segment_count)]

    def add_difference(total: Value, p: Offset) -> Value:
        difference, value = cell.read(term.neighbour, p) - centre, first_value
        for start, length, slope in segments:
            value = fma(slope, clip(difference - start, 0, length), value)
        return fma(next(weights), value, total)

    return _fold(add_difference, term.offsets, total)


def compute_target_state(
    cell: Cell, pattern: StencilPattern, weights: Iterator[Value], x: Value
) -> Value:
    """Return the state towards which `x` relaxes: tau dx/dt = target_state - x."""
    total = _sum_feedback(pattern, weights, cell.read)
    for term in pattern.differences:
        total = _add_differences(cell, term, weights, x, total)
    return where(cell.read(FREE) != 0, total, x) if pattern.masked else total


def compute_rate(cell: Cell, pattern: StencilPattern, x: Value) -> Value:
    """Return dx/dt at the state `x`."""
    weights = cell.iter_weights()
    rate = compute_target_state(cell, pattern, weights, x) - x
    return rate * next(weights) if pattern.has_tau else rate


def _publish_state(cell: Cell, pattern: StencilPattern, x: Value) -> None:
    """Write the fields through which the neighbours read the state `x` in the next pass."""
    cell.write(Y, compute_output(cell, pattern, x))
    if pattern.shares_state:
        cell.write(SHARED_X, x)


def _limit_state(pattern: StencilPattern, x: Value) -> Value:
    return clip(x, -1, 1) if pattern.output == "limiter" else x


def initialize_fields(cell: Cell, pattern: StencilPattern, operation: Equation) -> None:
    """Compute, from the loaded state, the fields that the first pass of `operation` reads."""
    if operation in (compute_drive, solve_steady_state):
        return
    x = cell.read(X)
    _publish_state(cell, pattern, x)
    if operation is take_runge_kutta_stage:
        cell.write(STAGE, x)
        cell.write(TOTAL, cell.make_constant(0))


def _evaluate_drive(cell: Cell, pattern: StencilPattern) -> Value:
    return evaluate_polynomial(
        pattern.terms, cell.iter_weights(), partial(cell.read, U), cell.read(DRIVE)
    )


def compute_drive(cell: Cell, pattern: StencilPattern) -> None:
    """Write the constant part of the target state, z + B*u + B2(u, u), to X."""
    cell.write(X, _evaluate_drive(cell, pattern))


def store_rate(cell: Cell, pattern: StencilPattern) -> None:
    """Write dx/dt to X."""
    cell.write(X, compute_rate(cell, pattern, cell.read(X)))


def solve_steady_state(cell: Cell, pattern: StencilPattern) -> None:
    """Write the steady state of dx/dt = -x + a y + drive, for an uncoupled saturating cell."""
    a, gain = cell.get_coefficient(0), cell.get_coefficient(1)
    drive = _evaluate_drive(cell, pattern)
    # For a >= 1, the output saturates with the sign of the initial rate. For a < 1, it does not
    # depend on the initial state.
    initial_y = clip(cell.read(X), -1, 1)
    initial_rate = fma(a - 1, initial_y, drive)
    saturated_y = where(initial_rate > 0, 1, where(initial_rate < 0, -1, initial_y))
    y = where(a >= 1, saturated_y, clip(drive * gain, -1, 1))
    x = fma(a, y, drive)
    if pattern.masked:
        is_free = cell.read(FREE) != 0
        x, y = where(is_free, x, cell.read(X)), where(is_free, y, initial_y)
    cell.write(X, x)
    cell.write(Y, y)


def take_euler_step(cell: Cell, pattern: StencilPattern) -> None:
    """Advance `cell` by one forward Euler step, whose size dt is coefficient 0."""
    x, dt = cell.read(X), cell.get_coefficient(0)
    # Folding dt into the weights would save an instruction, but rounding would break exact ties.
    x = _limit_state(pattern, fma(dt, compute_rate(cell, pattern, x), x))
    cell.write(X, x)
    _publish_state(cell, pattern, x)


def take_runge_kutta_stage(cell: Cell, pattern: StencilPattern) -> None:
    """Advance `cell` by one stage of a method whose stages each use only the previous rate."""
    # This stage's rate is scaled by `weight` in the step, and by `stage_offset` in the next stage.
    weight, stage_offset = cell.get_coefficient(0), cell.get_coefficient(1)
    stage = cell.read(STAGE)
    rate = compute_rate(cell, pattern, stage)
    total = fma(weight, rate, cell.read(TOTAL))
    if cell.ends_step:
        stage, total = _limit_state(pattern, cell.read(X) + total), cell.make_constant(0)
        cell.write(X, stage)
    else:
        stage = _limit_state(pattern, fma(stage_offset, rate, cell.read(X)))
    cell.write(TOTAL, total)
    cell.write(STAGE, stage)
    _publish_state(cell, pattern, stage)


def check_convergence(cell: Cell, pattern: StencilPattern) -> None:
    """Write to FLAGS whether the output of `cell` can still change, and to X its limiting state.

    A cell is locked if it is saturated and its target state has the same output. Any other cell is
    MOVING, or STATIONARY if its rate is within the rounding error of the rate's terms.
    """
    state_tolerance, term_tolerance, absolute_tolerance = (
        cell.get_coefficient(index) for index in range(3)
    )
    x, y = cell.read(X), cell.read(Y)
    target_state = compute_target_state(cell, pattern, cell.iter_weights(), x)
    next_y, abs_rate = compute_output(cell, pattern, target_state), abs(target_state - x)
    abs_weights = (abs(weight) for weight in cell.iter_weights())
    magnitude = _sum_feedback(pattern, abs_weights, lambda field, p: abs(cell.read(field, p)))
    tolerance = fma(state_tolerance, abs(x), fma(term_tolerance, magnitude, absolute_tolerance))

    is_locked = (abs(y) == 1) & (next_y == y)
    if pattern.get_difference_offsets(X) and pattern.output != "limiter":
        # A target state that depends on x can still change sign while x is changing.
        is_locked = is_locked & (abs_rate <= tolerance)
    if pattern.shares_state and pattern.output != "limiter":
        # A saturated cell still drives others through C, so only an equilibrium is final.
        is_locked = is_locked & (abs(y) < 1)
    if pattern.masked:
        is_locked = is_locked | (cell.read(FREE) == 0)
    motion_flag = where(abs_rate <= tolerance, cell.make_constant(STATIONARY), MOVING)
    direction_flag = where(next_y > y, RISING, where(next_y < y, cell.make_constant(FALLING), 0))
    cell.write(FLAGS, where(is_locked, 0, motion_flag + direction_flag))
    cell.write(ABS_RATE, abs(_limit_state(pattern, target_state) - x))
    cell.write(X, where(is_locked, _limit_state(pattern, target_state), x))
    cell.write(Y, y)
