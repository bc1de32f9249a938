"""An evolutionary search on the simulated output, for results that depend on the transient.

When patterns travel or race, a cell may change sign many times, and the steady state does not show
why. Differential evolution needs only the error of the result. It succeeds when there are few
weights, so each trial searches one small family, with weights on a lattice. Coarse lattices and
small weights come first, since the simplest exact template does best on other images.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy  # Its `optimize` loads on first use, which most fits never reach.

from cenn.learning.fit import Fit
from cenn.learning.parameterization import CENTRE, Parameterization, list_offsets
from cenn.learning.population import PopulationSimulator
from cenn.learning.search import SearchSpace
from cenn.learning.training_data import TrainingPair, score_trial
from cenn.learning.training_loop import Schedule, record_path
from cenn.typing import FloatArray

MAX_PAIR_CELLS = 128**2  # Larger pairs only verify what the search finds.
MAX_WORK = 10**12  # In multiplications, if no network settled early.
_POPULATION_SIZE, _MAX_GENERATIONS = 48, 40
_MAX_MAGNITUDE = 4
_BINARY_SPACINGS, _GREY_SPACINGS = (1, 1 / 2, 1 / 4, 1 / 16), (1 / 256,)
_EXPLORATION_CELLS, _REFINEMENT_CELLS = 800, 4000
_REFINEMENT_RATIO = 1.5  # A trial is refined if its loss is within this factor of the lowest.
_VERIFIED_COUNT = 4  # Per refined trial.
_NORM_PENALTY = 1e-3  # Only large enough to break ties among equal losses.


class _Trial(NamedTuple):
    """A `population` of `params` on a lattice, and the `path` of its best member so far."""

    params: Parameterization
    spacing: float
    population: FloatArray
    path: list[FloatArray]


@dataclass
class Evolution:
    """A search over the first-order families of `space`, for `schedule.epochs` generations."""

    pairs: Sequence[TrainingPair]
    space: SearchSpace
    schedule: Schedule
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self._small_pairs = [
            pair
            for pair in self.pairs
            if pair.target.size <= MAX_PAIR_CELLS and pair.valid_mask.any()
        ]
        self._generation_count = self._work = 0

    def iter_fits(self) -> Iterator[Fit]:
        """Yield the first exact fit or else the best, or nothing if every pair is too large."""
        if not self._small_pairs:
            return
        best, min_loss = None, np.inf
        for trial in self._iter_refined_trials():
            for weights in trial.population[:_VERIFIED_COUNT]:
                score = score_trial(trial.params, weights, self.pairs)
                if (loss := score.get_loss(trial.params)) < min_loss:
                    best, min_loss = trial._replace(path=[*trial.path, weights]), loss
                    is_exact = not score.errors
            if is_exact:
                break
        assert best is not None
        path = [np.array(point) for point, _ in itertools.groupby(map(tuple, best.path))]
        yield record_path("evolution", best.params, self.pairs, path)

    @property
    def _is_exhausted(self) -> bool:
        has_generations = self._generation_count < self.schedule.epochs
        return not has_generations or self._work > MAX_WORK or self.schedule.has_expired

    def _iter_refined_trials(self) -> Iterator[_Trial]:
        """Explore each family on a few pairs. Refine it on more if it does well on those too."""
        pairs = self._sample_pairs(_REFINEMENT_CELLS)
        boundary, min_loss = self.space.boundaries[0], np.inf
        spacings = _BINARY_SPACINGS if self.space.base.bistable else _GREY_SPACINGS
        for spacing, family in itertools.cycle(itertools.product(spacings, self._list_families())):
            params = replace(family, boundary=boundary)
            trial = _Trial(params, spacing, self._sample_population(params), [])
            trial = self._evolve(trial, self._sample_pairs(_EXPLORATION_CELLS))
            loss, trial = self._select_boundary(trial, pairs)
            if loss <= _REFINEMENT_RATIO * min_loss:
                if loss < min_loss:
                    min_loss, boundary = loss, trial.params.boundary
                # New members restore the diversity that exploration used up.
                population = self._sample_population(params)
                population[::2] = np.resize(trial.population, population[::2].shape)
                trial = self._evolve(trial._replace(population=population), pairs)
                yield self._select_boundary(trial, pairs)[1]
            if self._is_exhausted:
                return

    def _list_families(self) -> list[Parameterization]:
        """List the symmetric families and those along one line, with the fewest weights first."""
        base = replace(self.space.base, order=1, initial=self.space.initials[0])
        families = [replace(base, symmetry=symmetry) for symmetry in self.space.symmetries]
        if self.space.symmetries[-1] != "isotropic" and base.radius:
            offsets = list_offsets(1, base.ndim)
            families += [replace(families[-1], direction=p) for p in offsets[: len(offsets) // 2]]
        families += [replace(family, local_control=True) for family in families]
        return sorted(families, key=lambda family: len(family.tie_counts))

    def _sample_pairs(self, cell_count: int) -> list[TrainingPair]:
        """Return random pairs that have at least `cell_count` cells, if there are as many."""
        pairs = [self._small_pairs[index] for index in self.rng.permutation(len(self._small_pairs))]
        sizes = np.cumsum([pair.target.size for pair in pairs])
        return pairs[: 1 + np.searchsorted(sizes, cell_count)]

    def _sample_population(self, params: Parameterization) -> FloatArray:
        shape = _POPULATION_SIZE, len(params.tie_counts)
        population = self.rng.normal(0, 1.5, shape) / np.sqrt(params.tie_counts)
        if params.bistable:
            population[:, CENTRE] = np.abs(population[:, CENTRE])
        return population

    def _select_boundary(
        self, trial: _Trial, pairs: Sequence[TrainingPair]
    ) -> tuple[float, _Trial]:
        """Return the lowest loss of the best members of `trial`, and `trial` with its boundary."""
        candidates = [
            replace(trial.params, boundary=boundary) for boundary in self.space.boundaries
        ]
        members = trial.population[:_VERIFIED_COUNT]
        losses = [
            self._compute_losses(PopulationSimulator(params), members, pairs).min()
            for params in candidates
        ]
        return float(min(losses)), trial._replace(params=candidates[np.argmin(losses)])

    def _compute_losses(
        self, simulator: PopulationSimulator, population: FloatArray, pairs: Sequence[TrainingPair]
    ) -> FloatArray:
        self._work += len(population) * simulator.estimate_work(pairs)
        return simulator.compute_losses(population, pairs)

    def _evolve(self, trial: _Trial, pairs: Sequence[TrainingPair]) -> _Trial:
        """Return `trial` after evolution on `pairs`, with its distinct members, best first."""
        params, spacing, path = trial.params, trial.spacing, list(trial.path)
        simulator = PopulationSimulator(params)

        def compute_objective(integers: FloatArray) -> FloatArray:
            population = spacing * integers.T
            norms = np.abs(population) @ params.tie_counts
            return self._compute_losses(simulator, population, pairs) + _NORM_PENALTY * norms

        def record_generation(intermediate_result: scipy.optimize.OptimizeResult) -> bool:
            path.append(spacing * intermediate_result.x)
            self._generation_count += 1
            self.schedule.on_epoch(round(intermediate_result.fun / 4))  # A wrong sign costs 2².
            return self._is_exhausted

        lower_bounds = np.maximum(params.get_lower_bounds(), -_MAX_MAGNITUDE)
        result = scipy.optimize.differential_evolution(
            compute_objective,
            scipy.optimize.Bounds(lower_bounds / spacing, _MAX_MAGNITUDE / spacing),
            maxiter=_MAX_GENERATIONS,
            mutation=(0.4, 0.9),
            recombination=0.9,
            rng=self.rng,
            callback=record_generation,
            polish=False,
            init=trial.population / spacing,
            updating="deferred",
            integrality=True,
            vectorized=True,
        )
        ranked = result.population[np.argsort(result.population_energies, kind="stable")]
        distinct = np.array(list(dict.fromkeys(map(tuple, ranked))))
        return trial._replace(population=spacing * distinct + 0.0, path=path)
