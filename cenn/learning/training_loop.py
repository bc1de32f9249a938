"""The training loop of every rule: settle the network, count errors, update and test for a stop."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from cenn.learning.fit import Epoch, Fit, StopReason
from cenn.learning.parameterization import Parameterization
from cenn.learning.training_data import Score, TrainingPair, score_templates, score_trial
from cenn.typing import FloatArray

type EpochCallback = Callable[[int], object]
# Each point that a solver leaves, with the number of cells that are wrong there.
type SolverPath = list[tuple[FloatArray, int]]


class Schedule:
    """The limits that all stages of one call share, and its progress callback."""

    def __init__(self, epochs: int, on_epoch: EpochCallback, time_limit: float = math.inf) -> None:
        self.epochs, self.on_epoch = epochs, on_epoch
        self._deadline = time.monotonic() + time_limit

    @property
    def has_expired(self) -> bool:
        """Whether `time_limit` seconds have passed."""
        return time.monotonic() > self._deadline

    def limit[T](self, items: Iterable[T]) -> Iterator[T]:
        """Yield the first of `items`, and the others until the time limit."""
        for item in items:
            yield item
            if self.has_expired:
                return


class Rule(ABC):
    """A learning rule, which updates `weights` from the steady states that they produce."""

    stage = "perceptron"
    max_stalled_epochs: float  # Epochs without a lower loss before training stops.
    keeps_last_weights = False  # Whether to return the last weights, regardless of their loss.

    def __init__(self, params: Parameterization, pairs: Sequence[TrainingPair]) -> None:
        self.params, self.pairs = params, pairs
        self.weights = params.make_initial_weights()
        # These accumulate until `finish_epoch`.
        self._constraint_change = np.zeros(len(self.weights))
        self._solver_path: SolverPath = []

    @abstractmethod
    def observe(self, index: int, output: FloatArray) -> None:
        """Record `output`, the steady output for the pair at `index`."""

    @abstractmethod
    def update(self, error_count: int) -> StopReason | None:
        """Update `weights` after an epoch with `error_count` wrong cells.

        Returns a stop reason if no later epoch could change them.
        """

    def run_epoch(self) -> Score:
        """Observe the steady state of every pair, and return their score."""
        return self._evaluate_weights(self.weights, range(len(self.pairs)))

    def finish_epoch(self, previous_weights: FloatArray, score: Score) -> Epoch:
        """Return the record of the epoch that began with `previous_weights` and had `score`."""
        change, self._constraint_change = self._constraint_change, np.zeros(len(self.weights))
        path, self._solver_path = self._solver_path, []
        # The first step includes any jump to the solver's start, and the last any rounding.
        points = [previous_weights, *(weights for weights, _ in path[1:]), self.weights]
        steps = list(zip(np.diff(points, axis=0), (count for _, count in path), strict=False))
        update = self.weights - change - previous_weights
        return Epoch(previous_weights, score, update, change, steps)

    def _evaluate_weights(self, weights: FloatArray, indices: Sequence[int]) -> Score:
        return score_templates(
            self.params.make_templates(weights),
            [self.pairs[index] for index in indices],
            lambda position, output: self.observe(indices[position], output),
        )


def run_training(rule: Rule, schedule: Schedule) -> Fit:
    """Run `rule` until it stops, or reaches a limit of `schedule`."""
    params, history = rule.params, []
    min_loss, best_epoch, best_weights, last_improvement = math.inf, 0, rule.weights, 0
    status: StopReason | None = None
    for epoch in range(schedule.epochs):
        previous_weights = rule.weights
        score = rule.run_epoch()
        weights = rule.weights  # An online rule updates them during the epoch.
        status = rule.update(score.errors)
        history.append(rule.finish_epoch(previous_weights, score))
        schedule.on_epoch(score.errors)

        loss = score.get_loss(params)
        if loss < min_loss * (1 - 1e-3):
            last_improvement = epoch
        if loss < min_loss or not score.errors or rule.keeps_last_weights:
            min_loss, best_epoch, best_weights = loss, epoch, weights
        if not score.errors:
            status = "converged"
        elif epoch - last_improvement >= rule.max_stalled_epochs:
            status = status or "stalled"
        elif schedule.has_expired:
            status = status or "time_limit"
        if status:
            break
    templates, score = params.make_templates(best_weights), history[best_epoch].score
    return Fit(templates, score, status or "epoch_limit", rule.stage, best_epoch, params, history)


def record_path(
    stage: str, params: Parameterization, pairs: Sequence[TrainingPair], path: Iterable[FloatArray]
) -> Fit:
    """Return the fit of an optimiser's last weights, with one epoch for each point of `path`."""
    points = np.array(list(path))
    updates = np.diff(points, axis=0, append=points[-1:])
    templates = params.make_templates(points[-1])
    score = score_templates(templates, pairs)
    scores = [*(score_trial(params, weights, pairs) for weights in points[:-1]), score]
    history = list(map(Epoch, points, scores, updates, np.zeros_like(updates), strict=True))
    status: StopReason = "stalled" if score.errors else "converged"
    return Fit(templates, score, status, stage, len(history) - 1, params, history)
