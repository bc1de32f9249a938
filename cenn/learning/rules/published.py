"""The rules exactly as published: RPLA and SORPLA, and their saturation-gated LMS form."""

import math
from collections.abc import Sequence

import numpy as np

from cenn.kernels.cells.perceptron import add_corrections
from cenn.learning.fit import StopReason
from cenn.learning.parameterization import CENTRE, Parameterization
from cenn.learning.training_data import NeighbourhoodView, Score, TrainingPair
from cenn.learning.training_loop import Rule
from cenn.typing import FloatArray

PUBLISHED_RULES = ("plain", "lms")
_MIN_RATE_FACTOR = 1e-6  # Relative to the initial rate.


def compute_correction(
    params: Parameterization, pair: TrainingPair, output: FloatArray, gated: bool
) -> FloatArray:
    """Return Σ (d - y) pattern over the cells of `pair`. `gated` omits saturated cells."""
    update, cell_indices, y = np.zeros(len(params.tie_counts)), pair.cell_indices, output.ravel()
    errors = pair.target.ravel() - y
    for cells, patterns in NeighbourhoodView(params, pair, output).iter_batches(
        cell_indices[errors[cell_indices] != 0]
    ):
        gates = np.abs(y[cells]) < 1 if gated else np.ones(len(cells))
        add_corrections(patterns, errors[cells].astype(float), gates.astype(float), update)
    return update / params.tie_counts


class PublishedRule(Rule):
    """Δw = α Σ (d - y) pattern, where α is `rate` over the number of cells."""

    max_stalled_epochs = math.inf  # The error count may fluctuate for long before it reaches 0.

    def __init__(
        self,
        params: Parameterization,
        pairs: Sequence[TrainingPair],
        weights: FloatArray,
        gated: bool,
        rate: float,
        cooling: float,
    ) -> None:
        super().__init__(params, pairs)
        self.weights, self._gated, self._cooling = weights, gated, cooling
        self.stage = "lms" if gated else "plain"
        self._rate = rate / sum(len(pair.cell_indices) for pair in pairs)
        self._rate_factor, self._correction = 1.0, np.zeros(len(weights))

    def observe(self, index: int, output: FloatArray) -> None:
        self._correction += compute_correction(self.params, self.pairs[index], output, self._gated)

    def update(self, error_count: int) -> StopReason | None:
        previous_weights, is_gated_off = self.weights, self._gated and not self._correction.any()
        self._apply_correction()
        if np.array_equal(self.weights, previous_weights):
            return "saturated" if is_gated_off else "stalled"
        return self._decay_rate()

    def _apply_correction(self) -> None:
        updated = self.weights + self._rate_factor * self._rate * self._correction
        self.weights, self._correction = self._constrain_weights(updated), np.zeros(len(updated))
        self._constraint_change += self.weights - updated

    def _constrain_weights(self, weights: FloatArray) -> FloatArray:
        return self.params.apply_bounds(weights)

    def _decay_rate(self) -> StopReason | None:
        self._rate_factor *= self._cooling
        return "cooled" if self._rate_factor < _MIN_RATE_FACTOR else None


class PerImageRule(PublishedRule):
    """The same update after each image, in random order. α is `rate` over an image's cell count.

    A's centre stays 0, and the gain of the feedback from neighbours is limited to `max_gain`.
    """

    keeps_last_weights = True  # An epoch's loss is measured under a different template per image.

    def __init__(
        self,
        params: Parameterization,
        pairs: Sequence[TrainingPair],
        gated: bool,
        rate: float,
        cooling: float,
        max_gain: float,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(
            params, pairs, params.make_initial_weights(), gated, rate * len(pairs), cooling
        )
        self._max_gain, self._rng = max_gain, rng

    def run_epoch(self) -> Score:
        scores = []
        for index in self._rng.permutation(len(self.pairs)):
            scores.append(self._evaluate_weights(self.weights, [index]))
            self._correction[CENTRE] = 0
            self._apply_correction()
        return Score.combine(scores)

    def _constrain_weights(self, weights: FloatArray) -> FloatArray:
        return self.params.limit_gain(weights, self._max_gain)

    def update(self, error_count: int) -> StopReason | None:
        return self._decay_rate()
