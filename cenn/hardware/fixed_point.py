"""Bit-exact simulation of a first-order template in two's complement fixed point."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import UsageError, validate_choice, validate_integer
from cenn.hardware.neighbours import view_neighbours
from cenn.hardware.validation import validate_template
from cenn.simulation.grids.cpu import Cpu
from cenn.simulation.options import SimulationOptions
from cenn.simulation.validation import validate_arguments
from cenn.templates.template import Template, pad_weights
from cenn.typing import Cells, IntArray

type Rounding = Literal["nearest", "floor"]
type Overflow = Literal["saturate", "wrap"]

MAX_WORD_BITS, MAX_STEPS = 32, 10**7
DEFAULT_DT, DEFAULT_STEPS = 0.25, 100  # DEFAULT_DT is in time constants.


@dataclass(frozen=True)
class FixedPointFormat:
    """Signed words of `word_bits` bits, whose value is the integer divided by `one`."""

    word_bits: int = 16
    fraction_bits: int = 8
    rounding: Rounding = "nearest"
    overflow: Overflow = "saturate"

    def __post_init__(self) -> None:
        word_bits = validate_integer("word_bits", self.word_bits, 2, MAX_WORD_BITS)
        fraction_bits = validate_integer("fraction_bits", self.fraction_bits, minimum=0)
        if word_bits < fraction_bits + 2:
            raise UsageError(
                f"word_bits={word_bits} is too few to hold +1 with fraction_bits={fraction_bits}. "
                f"word_bits must be at least fraction_bits + 2 = {fraction_bits + 2}."
            )
        vars(self).update(
            word_bits=word_bits,
            fraction_bits=fraction_bits,
            rounding=validate_choice("rounding", self.rounding, ("nearest", "floor")),
            overflow=validate_choice("overflow", self.overflow, ("saturate", "wrap")),
        )

    @property
    def one(self) -> int:
        """The integer that represents 1."""
        return 1 << self.fraction_bits

    @property
    def limit(self) -> int:
        """The integers of a word are from `-limit` to `limit - 1`."""
        return 1 << (self.word_bits - 1)

    def encode(self, name: str, values: ArrayLike) -> IntArray:
        """Return the nearest words to `values`, with ties to even, or raise `UsageError`."""
        words = np.rint(np.asarray(values, np.float64) * self.one)
        if words.min() < -self.limit or words.max() >= self.limit:
            extreme = max(int(words.min()), int(words.max()), key=_measure_magnitude)
            raise UsageError(f"{name} overflows: {self.describe_overflow(extreme)}")
        return words.astype(np.int64)

    def describe_overflow(self, integer: int) -> str:
        """Say that a word cannot hold `integer`, and how many bits it needs."""
        return (
            f"it reaches {integer / self.one:g}, but word_bits={self.word_bits} with "
            f"fraction_bits={self.fraction_bits} holds {-self.limit / self.one:g} to "
            f"{(self.limit - 1) / self.one:.10g}. "
            f"That value needs word_bits={_measure_magnitude(integer).bit_length() + 1}."
        )


@dataclass(frozen=True, eq=False)
class FixedPointResult:
    """The end of a fixed-point simulation.

    Attributes:
        output, state: y and x as floats, which are exactly the words divided by 2**fraction_bits.
        integer_output, integer_state: The words of y and x.
        steps: The number of steps taken.
        settled: Whether the last step left every state unchanged.
        overflow_count: How many updates of a cell's state did not fit in a word.
        problem: A description of any overflow and of weights that round to 0, or None.
    """

    output: Cells
    state: Cells
    integer_output: IntArray
    integer_state: IntArray
    steps: int
    settled: bool
    overflow_count: int
    problem: str | None


def simulate_fixed_point(
    template: Template,
    u: ArrayLike | None = None,
    x0: ArrayLike | None = None,
    *,
    word_bits: int = 16,
    fraction_bits: int = 8,
    dt: float | None = None,
    steps: int | None = None,
    rounding: Rounding = "nearest",
    overflow: Overflow = "saturate",
) -> FixedPointResult:
    """Take Euler steps in integers, as a digital cell does. Every machine gives the same bits.

    The weights, `u`, `x0` and the boundary are rounded to the nearest word, with ties to even.
    With f = `fraction_bits` and dt / tau = 2**-k, each step rounds once, after an exact sum::

        total = A*y + B*u + C*x + ((z - x) << f)
        x = x + ((total + half) >> (f + k))

    Args:
        template: A single-layer, first-order template with no delayed or nonlinear terms, and
            any output but "tanh".
        u, x0: The input and the initial state, as for `simulate`.
        word_bits: The bits of every word, including the sign: at most 32.
        fraction_bits: How many of them follow the binary point: at most `word_bits - 2`.
        dt: The step size, which is tau times 1, 1/2, 1/4, ... By default the template's, or else
            tau / 4, or tau for the output "sign".
        steps: The number of steps. By default enough for the template's duration, or else 100.
        rounding: "nearest", where `half` is 2**(f + k) // 2 and so ties round up, or "floor",
            where it is 0.
        overflow: Whether a state that does not fit in a word should "saturate" or "wrap".

    Returns:
        A `FixedPointResult`, whose `problem` reports overflow of the state.

    Raises:
        UsageError: If an argument is out of range, a weight or an input does not fit in a word,
            or `template` has an unsupported field.
        CennError: If `u` or `x0` is invalid.
    """
    number_format = FixedPointFormat(word_bits, fraction_bits, rounding, overflow)
    network = FixedPointNetwork(template, u, x0, number_format, dt, steps)
    network.advance(network.step_count)
    return network.make_result()


class FixedPointNetwork:
    """The words of a network. The arguments are those of `simulate_fixed_point`.

    Attributes:
        weights: "A", "B" and "C", padded to one shape, and "z".
        dt_shift: k, where dt / tau = 2**-k.
    """

    def __init__(
        self,
        template: Template,
        u: ArrayLike | None,
        x0: ArrayLike | None,
        number_format: FixedPointFormat,
        dt: float | None,
        steps: int | None,
    ) -> None:
        validate_template(template, "Fixed point", ["C"])
        if template.output == "tanh":
            raise UsageError('Fixed point does not support a template with output="tanh".')
        u = None if u is None else Cpu().as_array(u)
        options = SimulationOptions(x0=x0, dt=dt, dtype="float64")
        inputs = validate_arguments(template, u, options).inputs
        self.template, self.format = template, number_format
        self.dt_shift = _compute_dt_shift(template, dt)
        if steps is None and template.duration is not None:
            steps = math.ceil(template.duration / template.tau * 2**self.dt_shift)
        steps = DEFAULT_STEPS if steps is None else steps
        self.step_count = validate_integer("steps", steps, 0, MAX_STEPS)

        C = 0 * template.A if template.C is None else template.C
        matrices = {"A": template.A, "B": template.B, "C": C}
        shape = tuple(np.max([weights.shape for weights in matrices.values()], axis=0))
        self._ideal_weights = {name: pad_weights(matrices[name], shape) for name in matrices}
        self._ideal_weights["z"] = np.array(template.z)
        encode = number_format.encode
        self.weights = {name: encode(name, value) for name, value in self._ideal_weights.items()}
        boundary = template.boundary
        self.boundary = boundary if isinstance(boundary, str) else int(encode("boundary", boundary))
        self.u = encode("x0" if u is None else "u", inputs.u)
        self.state = encode("x0", np.broadcast_to(inputs.x0, self.u.shape))
        self._validate_accumulator()
        self._drive = self._correlate("B", self.u) + self.weights["z"] * number_format.one
        self._has_settled, self._overflow_count, self._extreme_state = False, 0, 0

    @property
    def output(self) -> IntArray:
        one = self.format.one
        if self.template.output == "sign":
            return np.where(self.state >= 0, one, -one)
        return self.state.clip(-one, one)

    def advance(self, step_count: int) -> None:
        for _ in range(step_count):
            if self._take_step():  # Every later step would be the same.
                return

    def _take_step(self) -> bool:
        """Advance `state` by one step. Return whether it is unchanged, with no overflow."""
        one, limit = self.format.one, self.format.limit
        shift = self.format.fraction_bits + self.dt_shift
        total = self._drive - self.state * one
        total += self._correlate("A", self.output)
        total += self._correlate("C", self.state)
        total += (1 << shift) // 2 if self.format.rounding == "nearest" else 0
        state = self.state + (total >> shift)
        if self.template.output == "limiter":
            state = state.clip(-one, one)
        low, high = int(state.min()), int(state.max())
        if has_overflow := low < -limit or high >= limit:
            self._overflow_count += int(np.count_nonzero((state < -limit) | (state >= limit)))
            self._extreme_state = max(self._extreme_state, low, high, key=_measure_magnitude)
            if self.format.overflow == "wrap":
                state = (state + limit) % (2 * limit) - limit
            state = state.clip(-limit, limit - 1)
        self._has_settled, self.state = np.array_equal(state, self.state), state
        return self._has_settled and not has_overflow

    def make_result(self) -> FixedPointResult:
        output, one = self.output, self.format.one
        return FixedPointResult(
            output / one,
            self.state / one,
            output,
            self.state,
            self.step_count,
            self._has_settled,
            self._overflow_count,
            " ".join(self._list_problems()) or None,
        )

    def _list_problems(self) -> list[str]:
        problems = []
        for name, weights in self._ideal_weights.items():
            if (lost := weights[(weights != 0) & (self.weights[name] == 0)]).size:
                problems.append(
                    f"fraction_bits={self.format.fraction_bits} is too few for {name}: "
                    f"{lost[np.abs(lost).argmax()]:g} rounds to 0."
                )
        if self._overflow_count:
            problems.append(
                f"The state overflows in {self._overflow_count:,} cell updates, with overflow="
                f'"{self.format.overflow}": {self.format.describe_overflow(self._extreme_state)}'
            )
        return problems

    def _validate_accumulator(self) -> None:
        """Raise `UsageError` unless every sum of a step fits in the 64 bits that hold it."""
        one, limit = self.format.one, self.format.limit
        operand_bounds = {"A": one, "B": int(np.abs(self.u).max()), "C": limit, "z": one}
        boundary = 0 if isinstance(self.boundary, str) else abs(self.boundary)
        bound = limit * one + (one << self.dt_shift)
        for name, operand_bound in operand_bounds.items():
            bound += int(np.abs(self.weights[name]).sum()) * max(operand_bound, boundary)
        if (bit_count := (bound + limit).bit_length() + 1) > 64:
            raise UsageError(
                f"A step's sum must fit in 64 bits, but needs {bit_count} with word_bits="
                f"{self.format.word_bits}, fraction_bits={self.format.fraction_bits} and "
                f"dt / tau = 2**-{self.dt_shift}. Reduce fraction_bits."
            )

    def _correlate(self, name: str, words: IntArray) -> IntArray:
        """Return the exact correlation of `words` with the weights `name`.

        SciPy's filters would sum in float64, which has too few bits.
        """
        weights, total = self.weights[name], np.zeros((), np.int64)
        if not weights.any():
            return total
        neighbours = view_neighbours(words, weights.shape, self.boundary)
        for index in map(tuple, np.argwhere(weights)):
            total = total + weights[index] * neighbours[index]
        return total


def _measure_magnitude(integer: int) -> int:
    """Return a magnitude whose bit length, plus a sign bit, holds `integer` in two's complement."""
    return max(integer, ~integer)


def _compute_dt_shift(template: Template, dt: float | None) -> int:
    """Return k such that dt / tau = 2**-k, or raise `UsageError` if there is none."""
    tau = template.tau
    dt = dt or template.dt or tau * (1 if template.output == "sign" else DEFAULT_DT)
    exact_shift = math.log2(tau) - math.log2(dt)
    shift = max(0, round(exact_shift))
    if math.ldexp(tau, -shift) != dt:
        below = math.ldexp(tau, -max(0, math.ceil(exact_shift)))
        raise UsageError(
            f"dt / tau must be a power of two of at most 1, so that it is a shift, but got "
            f"dt={dt} with tau={tau:g}. Use dt={below}."
        )
    return shift
