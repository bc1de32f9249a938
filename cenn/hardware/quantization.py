"""Quantising a template: a search for few-bit weights that give the same outputs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import UsageError, validate_integer
from cenn.hardware.validation import (
    HALF_GREY_LEVEL,
    ReferenceRun,
    run_references,
    validate_template,
)
from cenn.simulation import simulate
from cenn.templates.library import requires_binary_input, template_names
from cenn.templates.records import LINEAR_WEIGHTS
from cenn.templates.template import Template
from cenn.typing import Array, FloatArray, IntArray

WEIGHT_FIELDS = (*LINEAR_WEIGHTS, "A2", "B2", "z")
MAX_WEIGHT_BITS, MAX_POWER_OF_TWO_BITS = 16, 6
# The limits of one search. A template that matches ends it sooner.
MAX_CANDIDATES, MAX_CELL_STEPS = 3000, 5 * 10**8
CANDIDATES_PER_CLIMB = 100
RANDOM_INPUT_COUNT, RANDOM_INPUT_CELLS = 16, 1024


@dataclass(frozen=True, eq=False)
class Quantization:
    """A template with few-bit weights, and how closely it matches the original.

    Attributes:
        template: The quantised template. Each weight, and z, is an integer times `step`.
        step: The value of the integer 1.
        weight_bits: The number of bits of each weight, including its sign.
        error_count: How many outputs differ by more than half a grey level of an 8-bit image.
        cell_count: How many outputs were compared.
        rmse: The root mean square difference between the outputs.
    """

    template: Template
    step: float
    weight_bits: int
    error_count: int
    cell_count: int
    rmse: float

    @property
    def integers(self) -> dict[str, IntArray]:
        """The weights divided by `step`, keyed by field name: "A", "B", "z" and any others."""
        weights = _get_weights(self.template)
        return {name: np.rint(weights[name] / self.step).astype(np.int64) for name in weights}

    @property
    def problem(self) -> str | None:
        """A description of the difference from the original, or None if no cell differs."""
        if not self.error_count:
            return None
        return (
            f"With weight_bits={self.weight_bits}, {self.error_count:,} of {self.cell_count:,} "
            f"cells differ from the original's output (RMSE {self.rmse:.3g}). Increase weight_bits."
        )


def quantize_template(
    template: Template,
    weight_bits: int = 4,
    *,
    powers_of_two: bool = False,
    inputs: ArrayLike | None = None,
    x0: ArrayLike | None = None,
    keep_initial: bool = False,
    seed: int = 0,
) -> Quantization:
    """Find few-bit weights whose simulated outputs are those of `template`, or the closest to them.

    Zero weights stay zero, and equal weights of one matrix stay equal, except for its centre.

    Args:
        template: A single-layer template with no `nonlinear` terms.
        weight_bits: The bits of each weight and of z, including the sign: from 2 to 16. With 4,
            each is an integer from -7 to 7 times one shared step.
        powers_of_two: Whether each weight is 0 or ±2**k. Its bits, at most 6, then encode the
            sign and the exponent: with 4, the integers are 0, ±1, ±2, ±4, ..., ±64.
        inputs: The cells to match on: one grid, or a sequence of them. By default random black and
            white images, or random grey images for the library's grey templates.
        x0: The initial state for `inputs`: one for all, or one for each.
        keep_initial: Whether `template.initial` must stay as it is. Otherwise, if no weights match
            and `x0` is None, the search also tries -1, 1 and "input", which add to the bias or to
            B's centre through the self-feedback.
        seed: The seed of the search and of the default inputs.

    Returns:
        A `Quantization`, whose `problem` says how many cells differ if any does.

    Raises:
        UsageError: If an argument is out of range, or `template` has an unsupported field.
        CennError: If `inputs` are invalid, or `template` does not settle on them.
    """
    validate_template(template, "Quantisation", WEIGHT_FIELDS)
    levels = list_levels(weight_bits, powers_of_two)
    rng = np.random.default_rng(validate_integer("seed", seed, minimum=0))
    if inputs is None:
        if x0 is not None:
            raise UsageError("x0 requires inputs, but got inputs=None.")
        inputs = _make_random_inputs(template, rng)
        x0 = rng.permutation(inputs[::-1], axis=1) if template.initial == "required" else None
    search = _Search(template, levels, powers_of_two, run_references(template, inputs, x0), rng)
    best = search.find_best([template.initial])
    if best.error_count and not keep_initial and x0 is None:
        alternative = search.find_best([-1.0, 1.0, "input"])
        best = best if alternative.error_count else alternative
    cell_count = sum(reference.u.size for reference in search.references)
    return Quantization(
        search.make_template(best.candidate),
        best.candidate.step,
        int(weight_bits),
        best.error_count,
        cell_count,
        math.sqrt(best.squared_error / cell_count),
    )


def list_levels(weight_bits: int, powers_of_two: bool = False) -> IntArray:
    """Return the integers that `weight_bits` can encode, sorted. Raise `UsageError` if invalid."""
    name = "With powers_of_two, weight_bits" if powers_of_two else "weight_bits"
    maximum = MAX_POWER_OF_TWO_BITS if powers_of_two else MAX_WEIGHT_BITS
    magnitudes = np.arange(1, 2 ** (validate_integer(name, weight_bits, 2, maximum) - 1))
    if powers_of_two:
        magnitudes = 2 ** (magnitudes - 1)
    return np.r_[-magnitudes[::-1], 0, magnitudes]


def _get_weights(template: Template) -> dict[str, FloatArray]:
    values = {name: getattr(template, name) for name in WEIGHT_FIELDS}
    return {name: np.asarray(value) for name, value in values.items() if value is not None}


def _make_random_inputs(template: Template, rng: np.random.Generator) -> Array:
    """Return grids from nearly white to nearly black, so that rare neighbourhoods occur too."""
    shape = (round(RANDOM_INPUT_CELLS ** (1 / template.ndim)),) * template.ndim
    offsets = rng.permutation(np.linspace(-0.9, 0.9, RANDOM_INPUT_COUNT))
    cells = np.array([rng.uniform(-1, 1, shape) + offset for offset in offsets], np.float32)
    if template.name in template_names() and not requires_binary_input(template):
        return np.clip(cells, -1, 1)
    return np.where(cells > 0, np.float32(1), np.float32(-1))


def _list_steps(low: float, high: float, powers_of_two: bool) -> list[float]:
    """Return steps for the octaves from `low` to `high`, with powers of two first."""
    # A step with a short mantissa keeps every sum exact, in floating and in fixed point.
    mantissas = [1.0] if powers_of_two else [1 + index / 8 for index in range(8)]
    exponents = range(math.floor(math.log2(high)), math.floor(math.log2(low)) - 1, -1)
    return [math.ldexp(mantissa, exponent) for mantissa in mantissas for exponent in exponents]


class _Candidate(NamedTuple):
    integers: tuple[int, ...]  # one for each group of tied weights
    step: float
    initial: float | str


class _Score(NamedTuple):
    absolute_error: float  # The search minimises this. A squared error would favour grey outputs.
    squared_error: float
    error_count: int
    candidate: _Candidate


class _Search:
    """A search over the step and the integers, which starts from plain rounding at many steps."""

    def __init__(
        self,
        template: Template,
        levels: IntArray,
        powers_of_two: bool,
        references: list[ReferenceRun],
        rng: np.random.Generator,
    ) -> None:
        self.references = references
        self._template, self._levels, self._rng = template, levels, rng
        self._group_indices: dict[str, IntArray] = {}
        groups: dict[tuple[str, bool, float], int] = {}
        for name, weights in _get_weights(template).items():
            indices = [
                groups.setdefault((name, index == weights.size // 2, value), len(groups))
                for index, value in enumerate(weights.ravel().tolist())
            ]
            self._group_indices[name] = np.reshape(indices, weights.shape)
        self._values = np.array([value for _, _, value in groups])
        self._largest = float(np.abs(self._values).max()) or 1.0
        self._steps = _list_steps(self._largest / levels[-1] / 2, self._largest, powers_of_two)
        self._cell_steps = 0

    def make_template(self, candidate: _Candidate) -> Template:
        values = np.array(candidate.integers) * candidate.step
        weights = {name: values[indices] for name, indices in self._group_indices.items()}
        return self._template.replace(**weights, initial=candidate.initial)

    def find_best(self, initial_states: list[float | str]) -> _Score:
        """Return the first candidate that matches or, failing that, the one with least error."""
        roundings = [
            _Candidate(self._round(self._values / step), step, initial)
            for step in self._steps
            for initial in initial_states
        ]
        roundings.sort(key=self._measure_weight_error)
        self._cell_steps = 0
        scores = self._iter_scores(roundings)
        best = next(scores)
        for score in itertools.islice(scores, MAX_CANDIDATES):
            best = score if score.absolute_error < best.absolute_error else best
            if not best.error_count or self._cell_steps > MAX_CELL_STEPS:
                break
        return best

    def _iter_scores(self, roundings: list[_Candidate]) -> Iterator[_Score]:
        """Yield the best of `roundings` so far, and then the progress of hill climbs from them."""
        best = self._score(roundings[0], math.inf)
        yield best
        for candidate in roundings[1:]:
            yield (best := self._select(best, candidate))
        for start in itertools.cycle([best.candidate, *roundings]):
            best = self._score(start, math.inf)
            for _ in range(CANDIDATES_PER_CLIMB):
                yield (best := self._select(best, self._mutate(best.candidate)))

    def _select(self, best: _Score, candidate: _Candidate) -> _Score:
        """Return the score of `candidate`, unless its error is above that of `best`."""
        if candidate == best.candidate:
            return best
        score = self._score(candidate, best.absolute_error)
        return score if score.absolute_error <= best.absolute_error else best

    def _round(self, values: FloatArray) -> tuple[int, ...]:
        midpoints = (self._levels[1:] + self._levels[:-1]) / 2
        magnitudes = self._levels[np.searchsorted(midpoints, np.abs(values))]
        return tuple(np.where(values < 0, -magnitudes, magnitudes))

    def _measure_weight_error(self, candidate: _Candidate) -> float:
        return float(np.sum((np.array(candidate.integers) * candidate.step - self._values) ** 2))

    def _mutate(self, candidate: _Candidate) -> _Candidate:
        """Move about two integers of `candidate` to nearby levels, and maybe redraw its step."""
        integers = np.array(candidate.integers)
        moves = self._rng.choice([-2, -1, -1, 1, 1, 2], len(integers))
        moves *= self._rng.random(len(integers)) < 2 / (np.count_nonzero(integers) + 1)
        moved = self._levels.take(np.searchsorted(self._levels, integers) + moves, mode="clip")
        # Each pattern of zero weights compiles its own kernel, so only z may become or leave zero.
        is_free = (integers != 0) & (moved != 0)
        is_free[self._group_indices["z"]] = True
        integers = np.where(is_free, moved, integers)
        step = self._steps[self._rng.integers(len(self._steps))]
        # Far larger weights than the original's would need a far shorter time step.
        changes_step = (
            self._rng.random() < 0.5 and np.abs(integers).max() * step <= 2 * self._largest
        )
        return _Candidate(
            tuple(integers), step if changes_step else candidate.step, candidate.initial
        )

    def _score(self, candidate: _Candidate, max_absolute_error: float) -> _Score:
        """Simulate `candidate` on each input, until its error exceeds `max_absolute_error`."""
        template = self.make_template(candidate)
        absolute_error, squared_error, error_count = 0.0, 0.0, 0
        for u, x0, expected in self.references:
            # An oscillating candidate would otherwise cost as much as hundreds of others.
            max_time = 100 + 4 * expected.time if math.isfinite(expected.time) else None
            result = simulate(template, u, x0, max_time=max_time)
            self._cell_steps += u.size * max(1, result.steps)
            errors = np.full(u.shape, 2) if result.problem else result.output - expected.output
            errors = np.abs(errors)
            absolute_error += float(errors.sum())
            squared_error += float(np.square(errors).sum())
            error_count += int(np.count_nonzero(errors > HALF_GREY_LEVEL))
            if absolute_error > max_absolute_error:
                break
        return _Score(absolute_error, squared_error, error_count, candidate)
