"""Training pairs, their simulation, and the input pattern of each cell's perceptron."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from cenn.kernels.cells.perceptron import gather_patterns
from cenn.learning.parameterization import TINY_WEIGHT, Parameterization
from cenn.simulation import Result, simulate
from cenn.simulation.model import Model
from cenn.templates.template import Template, pad_cells
from cenn.typing import BoolArray, FloatArray, IntArray

TOLERANCE = 0.02  # The maximum error of a correct output: about 2.5 steps of an 8-bit image.
_BATCH_ELEMENT_COUNT = 2**20  # Pattern elements held in memory at once.
_MARGIN_RANGE, _MARGIN_RATIO = (1e-6, 1e6), 1.005  # The bounds and precision of a margin.


class Score(NamedTuple):
    """The number of wrong cells and Σ (d - y)² over some `cells`, whose targets may be grey."""

    errors: int
    squared_error: float
    cells: int
    is_grey: bool

    @classmethod
    def combine(cls, scores: Sequence[Score]) -> Score:
        errors, squared_errors, cells, are_grey = zip(*scores, strict=True)
        return cls(sum(errors), sum(squared_errors), sum(cells), any(are_grey))

    @property
    def rmse(self) -> float:
        """The root mean square of d - y."""
        return math.sqrt(self.squared_error / self.cells)

    def get_loss(self, params: Parameterization) -> float:
        """Return `errors` if the cells of `params` are bistable, or else `squared_error`."""
        return self.errors if params.bistable else self.squared_error

    def describe(self) -> str:
        """Return the end of a sentence about a template, with the measure for these targets."""
        if self.is_grey:
            return f"has an RMSE of {self.rmse:.3g}"
        return f"gets {self.errors:,} of {self.cells:,} cells wrong"


class TrainingPair:
    """`inputs` of shape (channels, *grid), their `target`, and an optional initial `state`.

    Only the cells in `valid_mask` have a known target.
    """

    tolerance = TOLERANCE

    def __init__(
        self, inputs: FloatArray, target: FloatArray, state: FloatArray | None = None
    ) -> None:
        self.inputs, self.target, self.state = inputs, target, state
        self.valid_mask = np.ones(target.shape, bool)

    def restrict_to(self, valid_mask: BoolArray) -> None:
        """Exclude the cells outside `valid_mask` from the loss.

        A rule may still read their targets as neighbours' outputs, so each is replaced by the
        nearest valid one.
        """
        self.valid_mask = valid_mask
        if valid_mask.any() and not valid_mask.all():
            nearest = ndimage.distance_transform_edt(
                ~valid_mask, return_distances=False, return_indices=True
            )
            self.target = self.target[tuple(nearest)]

    @property
    def cell_indices(self) -> IntArray:
        """The flat indices of the cells that contribute to the loss."""
        return np.flatnonzero(self.valid_mask)

    @cached_property
    def is_grey(self) -> bool:
        """Whether a valid cell's target is further than `TOLERANCE` from both -1 and +1."""
        return bool((np.abs(self.target[self.valid_mask]) < 1 - TOLERANCE).any())

    def get_initial_state(self, params: Parameterization) -> FloatArray:
        """Return the states at time 0 under `params.initial`."""
        initial = self.inputs[0] if params.initial == "input" else params.initial
        initial = initial if self.state is None else self.state
        return np.broadcast_to(initial, self.target.shape).astype(np.float32)

    def get_initial_output(self, params: Parameterization) -> FloatArray:
        """Return the outputs at time 0 under `params.initial`."""
        return np.clip(self.get_initial_state(params), -1, 1)

    def simulate(self, templates: Sequence[Template]) -> Result:
        """Simulate the one template in `templates` for its duration, or to its steady state."""
        (template,) = templates
        model = Model.from_template(template)
        # If the template may oscillate, stop after the time that a slow wave takes to cross.
        settles = model.is_cooperative or model.contraction_rate > 0
        max_time = None if settles else template.tau * (50 + 5 * sum(self.target.shape))
        return simulate(template, self.inputs[0], self.state, max_time=max_time)

    def find_wrong_cells(self, output: FloatArray) -> BoolArray:
        """Return a mask of the cells where `output` is not within `tolerance` of the target."""
        return (np.abs(self.target - output) > self.tolerance) & self.valid_mask

    def preserves_colour(self, colour: int) -> bool:
        """Return whether input cells equal to `colour` have its sign in the target and state."""
        images = [self.target] if self.state is None else [self.target, self.state]
        has_colour = (self.inputs[0] == colour) & self.valid_mask
        return all((image[has_colour] * colour > 0).all() for image in images)

    def measure_errors(self, output: FloatArray) -> Score:
        """Return the score of `output` against the target."""
        loss = np.square(self.target - output).sum(dtype=np.float64, where=self.valid_mask)
        errors, cells = map(np.count_nonzero, (self.find_wrong_cells(output), self.valid_mask))
        return Score(int(errors), float(loss), int(cells), self.is_grey)


def score_templates(
    templates: Sequence[Template],
    pairs: Sequence[TrainingPair],
    on_output: Callable[[int, FloatArray], object] = lambda index, output: None,
) -> Score:
    """Return the score of `templates` on `pairs`. Call `on_output` with each index and output."""
    scores = []
    for index, pair in enumerate(pairs):
        result = pair.simulate(templates)
        score = pair.measure_errors(result.output)
        # A correct output that has not settled counts as an error.
        scores.append(score._replace(errors=max(score.errors, int(bool(result.problem)))))
        on_output(index, result.output)
    return Score.combine(scores)


def score_trial(
    params: Parameterization, weights: FloatArray, pairs: Sequence[TrainingPair]
) -> Score:
    """Return the score of `weights` on `pairs`, by the one kernel for dense A and B."""
    (template,) = params.make_templates(weights)
    dense = template.replace(A=template.A + TINY_WEIGHT, B=template.B + TINY_WEIGHT)
    return score_templates([dense], pairs)


def find_margin(template: Template, pairs: Sequence[TrainingPair]) -> float:
    """Bisect for the largest change of z, either way, after which `template` is still exact."""
    low, high = _MARGIN_RANGE
    while high > _MARGIN_RATIO * low:
        change = math.sqrt(low * high)
        shifted = [template.replace(z=template.z + sign * change) for sign in (-1, 1)]
        if any(score_templates([trial], [pair]).errors for pair in pairs for trial in shifted):
            high = change
        else:
            low = change
    return 0.0 if low == _MARGIN_RANGE[0] else low


class NeighbourhoodView:
    """The neighbourhood of each cell of `pair`, given the network's `outputs`.

    `centre_outputs` overrides each cell's own output. Cells are addressed by flat index.
    """

    def __init__(
        self,
        params: Parameterization,
        pair: TrainingPair,
        outputs: FloatArray,
        centre_outputs: FloatArray | None = None,
    ) -> None:
        self._params, self._shape = params, outputs.shape
        self._centre_outputs = (outputs if centre_outputs is None else centre_outputs).ravel()
        fields = np.concatenate([outputs[None], pair.inputs], dtype=np.float32)
        padded = pad_cells(fields, [0] + [params.radius] * params.ndim, params.boundary)
        self._fields, self._padded_shape = padded.reshape(len(fields), -1), padded.shape[1:]
        self._offsets = np.ravel_multi_index(np.indices(params.shape), self._padded_shape).ravel()

    def gather_patterns(self, cells: IntArray) -> FloatArray:
        """Return one row for each of `cells`, with the factor that each weight multiplies."""
        corners = np.ravel_multi_index(np.unravel_index(cells, self._shape), self._padded_shape)
        values = np.empty(1 + len(self._fields) * len(self._offsets))
        patterns = np.zeros((len(cells), len(self._params.tie_counts)))
        centre_outputs, contrasts = (
            self._centre_outputs[cells].astype(np.float64),
            np.array(self._params.contrasts, float),
        )
        layout = self._fields, self._offsets, corners
        gather_patterns(
            *layout, centre_outputs, contrasts, self._params.entries.terms, values, patterns
        )
        return patterns

    def iter_batches(self, cells: IntArray) -> Iterator[tuple[IntArray, FloatArray]]:
        """Yield batches of `cells` with their patterns, to bound memory."""
        for batch in np.array_split(
            cells, 1 + len(cells) * len(self._params.tie_counts) // _BATCH_ELEMENT_COUNT
        ):
            yield batch, self.gather_patterns(batch)

    def compute_responses(self, cells: IntArray, weights: FloatArray) -> FloatArray:
        """Return the dot product of `weights` with the pattern of each of `cells`."""
        return np.concatenate([patterns @ weights for _, patterns in self.iter_batches(cells)])


class PatternSet(NamedTuple):
    """Perceptron input `patterns`, with the target and the multiplicity of each."""

    patterns: FloatArray
    targets: FloatArray
    counts: FloatArray

    @classmethod
    def from_cells(cls, view: NeighbourhoodView, pair: TrainingPair, cells: IntArray) -> PatternSet:
        targets = pair.target.ravel()[cells].astype(np.float64)
        return cls(view.gather_patterns(cells), targets, np.ones(len(cells)))

    @classmethod
    def concatenate(cls, parts: Sequence[PatternSet]) -> PatternSet:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def compute_errors(self, weights: FloatArray) -> FloatArray:
        """Return d - y for each pattern, where y = clip(pattern · `weights`)."""
        return self.targets - np.clip(self.patterns @ weights, -1, 1)

    def count_errors(self, errors: FloatArray) -> int:
        """Return how many cells have `errors` beyond `TOLERANCE`."""
        return int(self.counts @ (np.abs(errors) > TOLERANCE))

    def compute_margins(self, weights: FloatArray) -> FloatArray:
        return self.targets * (self.patterns @ weights)

    def select(self, rows: IntArray | BoolArray | list[np.intp]) -> PatternSet:
        return PatternSet(*(column[rows] for column in self))

    def deduplicate(self) -> PatternSet:
        """Merge rows with equal `patterns` and `targets`, and sum their `counts`."""
        hash_weights = np.random.default_rng(0).random(self.patterns.shape[1])
        keys = (self.patterns * hash_weights).sum(axis=1) + np.pi * self.targets
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return self.select(first)._replace(counts=np.bincount(inverse, self.counts))


def sample_cells(
    pairs: Sequence[TrainingPair], count: int, rng: np.random.Generator
) -> list[IntArray]:
    """Sample `count` cells uniformly from all `pairs`, and return each pair's indices."""
    starts = np.cumsum([0, *(len(pair.cell_indices) for pair in pairs)])
    sampled = np.sort(rng.choice(starts[-1], min(count, starts[-1]), replace=False))
    parts = np.split(sampled, np.searchsorted(sampled, starts[1:-1]))
    return [
        pair.cell_indices[part - start]
        for pair, part, start in zip(pairs, parts, starts, strict=False)
    ]
