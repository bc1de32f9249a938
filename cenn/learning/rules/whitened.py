"""The rule for tasks that no template solves exactly, such as denoising."""

from collections.abc import Sequence

import numpy as np

from cenn.learning.fit import StopReason
from cenn.learning.parameterization import CENTRE, Parameterization
from cenn.learning.rules.solver import minimize_loss
from cenn.learning.training_data import NeighbourhoodView, PatternSet, TrainingPair
from cenn.learning.training_loop import Rule
from cenn.typing import FloatArray, IntArray

_DECAY = 1e-9
_MAX_GAIN = 0.9  # A gain below 1 guarantees a unique steady state.


class WhitenedRule(Rule):
    """Minimise the loss on the steady-state patterns of the cells in `samples`, each epoch."""

    max_stalled_epochs = 3

    def __init__(
        self,
        params: Parameterization,
        pairs: Sequence[TrainingPair],
        samples: Sequence[IntArray],
    ) -> None:
        super().__init__(params, pairs)
        self._samples, self._observed = samples, list[PatternSet]()
        self._decay = _DECAY * sum(map(len, samples)) * params.tie_counts

    def observe(self, index: int, output: FloatArray) -> None:
        pair = self.pairs[index]
        # A cell's own steady output would trivially predict itself, so use its initial output.
        view = NeighbourhoodView(
            self.params, pair, output, centre_outputs=pair.get_initial_output(self.params)
        )
        self._observed.append(PatternSet.from_cells(view, pair, self._samples[index]))

    def update(self, error_count: int) -> StopReason | None:
        params, previous_weights = self.params, self.weights
        pattern_set, self._observed = PatternSet.concatenate(self._observed), []
        if not error_count:
            return None
        fixed = (np.arange(len(previous_weights)) == CENTRE) & (not params.bistable)
        weights = minimize_loss(
            pattern_set,
            previous_weights,
            self._decay,
            params.get_lower_bounds(),
            fixed,
            self._solver_path,
        )
        if params.compute_gain(weights) > _MAX_GAIN:
            weights = params.limit_gain(weights, _MAX_GAIN)
            fixed = params.get_group_mask("A", "A2")
            fixed[CENTRE] = not params.bistable
            weights = minimize_loss(
                pattern_set,
                weights,
                self._decay,
                params.get_lower_bounds(),
                fixed,
                self._solver_path,
            )
        self.weights = weights
        return "stalled" if np.array_equal(weights, previous_weights) else None
