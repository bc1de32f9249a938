"""The loss of a whole population of weight vectors, simulated as one sweep for each pair."""

import math
from collections.abc import Sequence

import numpy as np

from cenn.learning.parameterization import BIAS, CENTRE, Parameterization
from cenn.learning.training_data import TrainingPair
from cenn.simulation.integrators import Stepper
from cenn.simulation.model import Model
from cenn.simulation.sweeps import Sweep
from cenn.typing import FloatArray

_MAX_DT = 0.25  # Euler steps this coarse only rank candidates. `simulate` verifies the best.


class PopulationSimulator:
    """Runs weight vectors of the first-order `params`, with one kernel for every sparsity."""

    def __init__(self, params: Parameterization) -> None:
        self._params = params
        # Each entry of this template holds its own number, which shows the order of its stencils.
        entries, size = params.entries, math.prod(params.shape)
        A, B = 1.0 + np.arange(2 * size).reshape(2, *params.shape)
        self._model = Model.from_template(params.base.replace(A=A, B=B, boundary=params.boundary))
        numbers = (1 + entries.flat_indices + size * (entries.groups == "B")) * (
            entries.groups != "z"
        )
        matrix = np.zeros((len(params.tie_counts), 1 + 2 * size))
        matrix[entries.weight_indices, numbers] = 1
        self._feedback_matrix = matrix[:, self._model.feedback.weights.astype(int)]
        self._control_matrix = matrix[:, self._model.control.weights.astype(int)]

    def compute_losses(self, population: FloatArray, pairs: Sequence[TrainingPair]) -> FloatArray:
        """Return Σ (d - y)² for each row of `population`, plus 1 for each pair left unsettled."""
        params, losses = self._params, np.zeros(len(population))
        weights = population.copy()
        weights[:, CENTRE] += params.bistable
        feedback, control = weights @ self._feedback_matrix, weights @ self._control_matrix
        z = weights[:, BIAS].reshape(-1, *(1,) * params.ndim)
        for pair in pairs:
            x0 = pair.get_initial_state(params)
            sweep = Sweep(self._model, feedback, control, z, pair.inputs[0], x0)
            end_time, step_count = self._plan_steps(pair)
            stepper = Stepper("euler", end_time / step_count)
            if params.base.duration is None:
                losses += ~sweep.advance_to_steady_state(stepper, end_time)
            else:
                sweep.advance(stepper, step_count)
            errors = (sweep.output - pair.target)[:, pair.valid_mask]
            losses += np.square(errors).sum(axis=1, dtype=np.float64)
        return losses

    def estimate_work(self, pairs: Sequence[TrainingPair]) -> int:
        """Return an upper bound on the multiplications that one weight vector takes on `pairs`."""
        cell_steps = sum(pair.target.size * self._plan_steps(pair)[1] for pair in pairs)
        return cell_steps * math.prod(self._params.shape)

    def _plan_steps(self, pair: TrainingPair) -> tuple[float, int]:
        """Return the duration, or a time in which a pattern crosses `pair`, and its step count."""
        end_time = self._params.base.duration or 10 + 3 * max(pair.target.shape)
        return end_time, math.ceil(end_time / _MAX_DT)
