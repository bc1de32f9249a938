"""The perceptron rule for tasks that a template can solve exactly.

The published rule corrects every wrong cell. But most cells that a wave did not reach respond
correctly to their neighbourhood, and correcting them undoes earlier updates. This rule enforces
only two necessary conditions. First, the target is a steady state: a cell whose neighbours are
correct moves to its target, or stays there. Second, a wrong output is not a steady state: in
each connected region of wrong cells, at least one cell must change sign.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from cenn.learning.fit import StopReason
from cenn.learning.parameterization import BIAS, CENTRE, TINY_WEIGHT, Parameterization
from cenn.learning.rules.solver import solve_max_margin, solve_sparse
from cenn.learning.training_data import (
    TOLERANCE,
    NeighbourhoodView,
    PatternSet,
    Score,
    TrainingPair,
)
from cenn.learning.training_loop import Rule
from cenn.typing import BoolArray, FloatArray, IntArray

_MAX_NEW_PATTERNS = 2000  # Per scan of the training pairs.
_MAX_NEW_REGIONS = 64  # Per epoch.
_MAX_CANDIDATES = 4096  # Per region.
_MAX_RETRIES = 12  # Per epoch, of the selection of candidates.
_MAX_GAIN = 200


class GuidedRule(Rule):
    """Accumulate patterns, and solve for the simplest weights that satisfy all with a margin.

    With `tolerant`, training continues when no weights do, as mislabelled targets require.
    `is_feasible` is False once no weights satisfy every pattern. `residual` is the squared error
    on the initial patterns.
    """

    def __init__(
        self,
        params: Parameterization,
        pairs: Sequence[TrainingPair],
        samples: Sequence[IntArray],
        rng: np.random.Generator,
        tolerant: bool = False,
    ) -> None:
        super().__init__(params, pairs)
        self._rng, self._tolerant, self._regions = rng, tolerant, list[PatternSet]()
        parts = [
            PatternSet.from_cells(view, pair, cells[constrained.ravel()[cells]])
            for pair, cells in zip(pairs, samples, strict=True)
            if len(cells)
            for view, constrained in self._list_constraints(pair)
        ]
        self._is_trained = False
        self._max_region_count, self.max_stalled_epochs = _MAX_NEW_REGIONS, 3 if tolerant else 12
        self._pattern_set = PatternSet.concatenate(parts).deduplicate()
        self._solution = self.weights
        self._solve(self._pattern_set)
        self.is_feasible = self._satisfies_patterns(self._pattern_set, self._solution)
        self.residual = float(
            self._pattern_set.counts @ self._pattern_set.compute_errors(self._solution) ** 2
        )

    def compute_complexity(self) -> float:
        """Return the L1 norm of the current solution, excluding z and A's centre."""
        weights = (
            self._solution
            if self._is_trained
            else solve_sparse(self.params, self._pattern_set, self._solution)
        )
        return float(self.params.tie_counts[BIAS + 1 :] @ np.abs(weights[BIAS + 1 :]))

    def run_epoch(self) -> Score:
        trial = self._make_trial_weights()
        score = self._evaluate_weights(trial, range(len(self.pairs)))
        return score if score.errors or trial is self.weights else super().run_epoch()

    def _make_trial_weights(self) -> FloatArray:
        """Replace zeros by `TINY_WEIGHT`, since each sparsity pattern compiles a kernel."""
        weights = self.weights
        for name in ("A", "B", "A2", "B2") if self.params.feedback != "none" else ():
            group = self.params.get_group_mask(name) & (np.arange(len(weights)) != CENTRE)
            if weights[group].any() and not weights[group].all():
                weights = np.where(group & (weights == 0), TINY_WEIGHT, weights)
        return weights

    def observe(self, index: int, output: FloatArray) -> None:
        pair, params, count = self.pairs[index], self.params, len(self.pairs)
        # Untrained weights, or a network with one steady state, can only fail the first condition.
        if not self._is_trained or params.feedback == "none" or not params.bistable:
            return
        wrong = pair.find_wrong_cells(output)
        if not wrong.any():
            return
        if params.feedback == "cooperative":  # Each cell changes sign at most once.
            output = np.where(wrong, pair.get_initial_output(params), pair.target)
        view = NeighbourhoodView(params, pair, output)
        labels = ndimage.label(wrong, np.ones((3,) * params.ndim))[0].ravel()
        largest_first = 1 + np.argsort(-np.bincount(labels)[1:], kind="stable")
        for label in largest_first[: max(1, _MAX_NEW_REGIONS // count)]:
            if len(self._regions) < self._max_region_count:
                self._regions.append(
                    self._find_candidates(view, pair, np.flatnonzero(labels == label))
                )

    def update(self, error_count: int) -> StopReason | None:
        if not error_count:
            self._solver_path.clear()
            return None
        retries = iter(range(1, _MAX_RETRIES))
        while True:
            pattern_set = self._select_candidates()
            self.is_feasible = self._satisfies_patterns(pattern_set, self._solution)
            if self._tolerant:
                # The violated patterns are treated as mislabelled.
                pattern_set = pattern_set.select(pattern_set.compute_margins(self._solution) > 0)
            elif not self.is_feasible:
                if next(retries, None) and self._remove_infeasible_candidate():
                    continue
                break
            self._solve(pattern_set)
            self._solution = solve_sparse(
                self.params, pattern_set, self._solution, self._solver_path
            )
            if not (self.is_feasible and self._add_violated_patterns()):
                break
        if self._is_too_stiff():
            return "stalled"
        previous_weights, self.weights, self._is_trained = (
            self.weights,
            self._preserve_colours(),
            True,
        )
        self._max_region_count = len(self._regions) + _MAX_NEW_REGIONS
        can_continue = self.is_feasible or self._tolerant
        return (
            None
            if can_continue and not np.array_equal(self.weights, previous_weights)
            else "stalled"
        )

    def _solve(self, pattern_set: PatternSet) -> None:
        self._solution = solve_max_margin(
            self.params, pattern_set, self._solution, self._solver_path
        )

    def _list_constraints(self, pair: TrainingPair) -> list[tuple[NeighbourhoodView, BoolArray]]:
        """List network states, each with a mask of the cells that must approach the target."""
        params, start = self.params, pair.get_initial_output(self.params)
        constraints = [
            (
                NeighbourhoodView(params, pair, pair.target, centre_outputs=start),
                pair.valid_mask,
            )
        ]
        if params.feedback == "cooperative" and isinstance(params.initial, str):
            constraints.append(
                (
                    NeighbourhoodView(params, pair, start),
                    pair.valid_mask & ~pair.find_wrong_cells(start),
                )
            )
        return constraints

    def _find_candidates(
        self, view: NeighbourhoodView, pair: TrainingPair, region: IntArray
    ) -> PatternSet:
        """Return the patterns of `region` nearest to a sign change, weighted by its size."""
        margins = view.compute_responses(region, self._solution) * pair.target.ravel()[region]
        cells = region[np.argsort(-margins, kind="stable")[:_MAX_CANDIDATES]]
        pattern_set = PatternSet.from_cells(view, pair, cells).deduplicate()
        return pattern_set._replace(counts=np.full_like(pattern_set.counts, len(region)))

    def _select_candidates(self) -> PatternSet:
        """Alternate between selecting each region's best candidate and solving, until stable."""
        previous_selection = None
        # The maximum-margin solution has fewer ties than the sparse one.
        self._solve(self._pattern_set)
        for _ in range(8):
            selection = [
                [region.compute_margins(self._solution).argmax()] for region in self._regions
            ]
            if selection == previous_selection:
                break
            pattern_set = PatternSet.concatenate(
                [self._pattern_set, *map(PatternSet.select, self._regions, selection, strict=False)]
            )
            self._solve(pattern_set)
            previous_selection = selection
        return pattern_set

    def _remove_infeasible_candidate(self) -> bool:
        """Remove a selected candidate that conflicts with the patterns. Return whether one did."""
        margins = [region.compute_margins(self._solution) for region in self._regions]
        for index in np.argsort([values.max() for values in margins], kind="stable")[:3]:
            region, selected = self._regions[index], margins[index].argmax()
            trial = PatternSet.concatenate([self._pattern_set, region.select([selected])])
            if not self._satisfies_patterns(
                trial, solve_max_margin(self.params, trial, self._solution)
            ):
                kept = [
                    (other.patterns != region.patterns[selected]).any(1) for other in self._regions
                ]
                if not all(map(np.any, kept)):
                    return False
                self._regions = list(map(PatternSet.select, self._regions, kept, strict=False))
                return True
        return False

    def _add_violated_patterns(self) -> bool:
        """Add the patterns of all cells that the solution violates. Return whether any is new."""
        violated, remaining_capacity = [], _MAX_NEW_PATTERNS
        for pair in self.pairs:
            for view, constrained in self._list_constraints(pair) if remaining_capacity else ():
                cells = np.flatnonzero(constrained)
                outputs = np.clip(view.compute_responses(cells, self._solution), -1, 1)
                deviations = np.abs(pair.target.ravel()[cells] - outputs)
                failed = cells[deviations > (0.5 if self.params.bistable else TOLERANCE)]
                violated.append(
                    PatternSet.from_cells(
                        view, pair, self._rng.permutation(failed)[:remaining_capacity]
                    )
                )
                remaining_capacity -= len(violated[-1].targets)
        previous_count = len(self._pattern_set.targets)
        self._pattern_set = PatternSet.concatenate([self._pattern_set, *violated]).deduplicate()
        return len(self._pattern_set.targets) > previous_count

    def _preserve_colours(self) -> FloatArray:
        """Return the solution, adjusted to preserve black or white if every target does.

        This decides the patterns that the training pairs do not contain.
        """
        params, weights, centre_input = (
            self.params,
            self._solution.copy(),
            self.params.centre_input_index,
        )
        if not (params.bistable and all((np.abs(pair.inputs) == 1).all() for pair in self.pairs)):
            return weights
        other_sum = (
            params.tie_counts @ np.abs(weights) - np.abs(weights[[BIAS, centre_input]]).sum()
        )
        for colour in (-1, 1):
            if all(pair.preserves_colour(colour) for pair in self.pairs):
                deficit = max(0, 1 + other_sum - weights[centre_input] - colour * weights[BIAS])
                # The two increments cancel for inputs of the other colour.
                weights[[BIAS, centre_input]] += colour * deficit / 2, deficit / 2
        return np.round(weights, 12)

    def _is_too_stiff(self) -> bool:
        """Return whether the solution's gain would need impractically short time steps."""
        params = self.params
        is_monotonic = params.feedback == "cooperative" and params.initial in (-1, 1)
        return not is_monotonic and params.compute_gain(self._solution) > _MAX_GAIN

    def _satisfies_patterns(self, pattern_set: PatternSet, weights: FloatArray) -> bool:
        # A bistable cell only needs a rate of the correct sign.
        max_error = 0.9 if self.params.bistable else TOLERANCE
        return bool(np.abs(pattern_set.compute_errors(weights)).max() < max_error)
