"""The search for the simplest parameterization on which the rule converges."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cenn.learning.fit import Fit
from cenn.learning.parameterization import Feedback, Parameterization
from cenn.learning.rules.guided import GuidedRule
from cenn.learning.rules.whitened import WhitenedRule
from cenn.learning.training_data import TrainingPair, sample_cells
from cenn.learning.training_loop import Rule, Schedule, run_training

_INITIAL_SAMPLE_COUNT = 4096  # The other cells are checked once these are satisfied.
_SAMPLE_ELEMENT_COUNT = 2**23  # Bounds the patterns of an approximate fit.
_MAX_COST = 5000  # Epochs times weights. With very few pairs, every candidate looks feasible.
_COMPLEXITY_RATIO = 0.9  # A less common boundary or initial state must reduce complexity to this.
_LOSS_RATIO = 0.98  # A later fit must reduce the loss to this fraction.


def select_fit(fits: Iterable[Fit]) -> Fit:
    """Return the first of `fits` that converged, or else the best, preferring earlier ones."""
    best = None
    for fit in fits:
        if fit.converged:
            return fit
        if best is None or fit.loss < _LOSS_RATIO * best.loss:
            best = fit
    assert best is not None
    return best


class SearchSpace(NamedTuple):
    """The options for each field of the parameterization `base`, most common first.

    `symmetries` ends with the least constrained.
    """

    base: Parameterization
    feedbacks: Sequence[Feedback]
    symmetries: Sequence[str]
    initials: Sequence[float | str]
    boundaries: Sequence[float | str]


@dataclass
class Search:
    """The perceptron stage."""

    pairs: Sequence[TrainingPair]
    space: SearchSpace
    schedule: Schedule
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self._samples = sample_cells(self.pairs, _INITIAL_SAMPLE_COUNT, self.rng)
        self._residuals: dict[Parameterization, float] = {}
        self._fits: list[Fit] = []
        self._cost = 0

    def run(self) -> Fit:
        """Return the first fit that converges, or else the one with the lowest loss."""
        for rules in self.schedule.limit(self._iter_feasible_rules()):
            if fit := self._find_simplest_fit(rules):
                return fit
            if self._cost > _MAX_COST:
                break
        approximate_fits = map(self._train_rule, self._iter_approximate_rules())
        return select_fit(itertools.chain(self.schedule.limit(approximate_fits), self._fits))

    def _iter_feasible_rules(self) -> Iterator[list[GuidedRule]]:
        """Yield groups of rules for which the targets can be steady states, simplest first."""
        for feedback in self.space.feedbacks:
            base = replace(self.space.base, feedback=feedback, symmetry=self.space.symmetries[-1])
            # The initial state matters only for bistable cells with feedback from neighbours.
            depends_on_initial = self.space.base.bistable and feedback != "none"
            initials = self.space.initials if depends_on_initial else [self.space.base.initial]
            settings = itertools.product(self.space.boundaries, initials)
            unconstrained = self._make_feasible_rules(
                [replace(base, boundary=b, initial=i) for b, i in settings]
            )
            for symmetry in self.space.symmetries[:-1]:
                yield self._make_feasible_rules(
                    [replace(rule.params, symmetry=symmetry) for rule in unconstrained]
                )
            yield unconstrained

    def _make_feasible_rules(self, candidates: list[Parameterization]) -> list[GuidedRule]:
        rules = [
            GuidedRule(params, self.pairs, self._samples, self.rng)
            for params in self.schedule.limit(candidates)
        ]
        self._residuals |= {rule.params: rule.residual for rule in rules}
        return [rule for rule in rules if rule.is_feasible]

    def _find_simplest_fit(self, rules: list[GuidedRule]) -> Fit | None:
        chosen, max_complexity = None, np.inf
        for rule in self.schedule.limit(rules):
            if self._cost > _MAX_COST:
                break
            if (
                chosen is None or rule.compute_complexity() < max_complexity
            ):  # Training only raises it.
                self._fits.append(fit := self._train_rule(rule))
                self._cost += len(fit.history) * len(rule.weights)
                if fit.converged and rule.compute_complexity() < max_complexity:
                    chosen, max_complexity = fit, _COMPLEXITY_RATIO * rule.compute_complexity()
        return chosen

    def _iter_approximate_rules(self) -> Iterator[Rule]:
        """Yield the rules to try when no parameterization is exact."""
        nearest = sorted(self._residuals, key=self._residuals.__getitem__)
        boundary = next(
            params for params in nearest if params.feedback == self.space.feedbacks[0]
        ).boundary
        base = replace(self.space.base, symmetry=self.space.symmetries[-1], boundary=boundary)
        for feedback in dict.fromkeys([self.space.feedbacks[0], self.space.feedbacks[-1]]):
            params = replace(base, feedback=feedback)
            samples = sample_cells(
                self.pairs, _SAMPLE_ELEMENT_COUNT // len(params.tie_counts), self.rng
            )
            yield WhitenedRule(params, self.pairs, samples)
        cooperative = [params for params in nearest if params.feedback == "cooperative"]
        # From all black or all white, outputs are monotonic, which is fast to simulate.
        boundaries = dict.fromkeys(
            [self.space.boundaries[0], cooperative[0].boundary] if cooperative else []
        )
        for boundary, initial, symmetry in itertools.product(
            boundaries, self.space.initials[-2:], self.space.symmetries[::2]
        ):
            params = replace(cooperative[0], boundary=boundary, initial=initial, symmetry=symmetry)
            yield GuidedRule(params, self.pairs, self._samples, self.rng, tolerant=True)

    def _train_rule(self, rule: Rule) -> Fit:
        return run_training(rule, self.schedule)
