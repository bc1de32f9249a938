"""The order of the stages: the perceptron rule, and then optimisers of the simulated output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cenn.errors import UsageError
from cenn.learning.evolution import MAX_PAIR_CELLS, Evolution
from cenn.learning.fit import Fit
from cenn.learning.least_squares import iter_refined_fits
from cenn.learning.search import Search, SearchSpace, select_fit
from cenn.learning.training_data import TrainingPair
from cenn.learning.training_loop import Schedule


def run_all_stages(
    pairs: Sequence[TrainingPair], space: SearchSpace, schedule: Schedule, rng: np.random.Generator
) -> Fit:
    """Return the first fit that converges, or else the best of all stages."""
    return _select_stage(schedule.limit(_iter_fits(pairs, space, schedule, rng)), schedule)


def run_evolution(
    pairs: Sequence[TrainingPair], space: SearchSpace, schedule: Schedule, rng: np.random.Generator
) -> Fit:
    """Return the result of the evolutionary search alone."""
    if fits := list(Evolution(pairs, space, schedule, rng).iter_fits()):
        return _select_stage(iter(fits), schedule)
    raise UsageError(
        f"The evolutionary search requires a pair of at most {MAX_PAIR_CELLS:,} cells, but the "
        f"smallest has {min(pair.target.size for pair in pairs):,}. Add smaller pairs."
    )


def _select_stage(fits: Iterator[Fit], schedule: Schedule) -> Fit:
    fit = select_fit(fits)
    return replace(fit, status="time_limit") if fit.errors and schedule.has_expired else fit


def _iter_fits(
    pairs: Sequence[TrainingPair], space: SearchSpace, schedule: Schedule, rng: np.random.Generator
) -> Iterator[Fit]:
    yield (fit := Search(pairs, space, schedule, rng).run())
    base = space.base
    # With no feedback, the steady state is a perceptron's output, so the rule found the optimum.
    if base.feedback == "none" and base.base.duration is None:
        return
    if base.bistable:
        yield from Evolution(pairs, space, schedule, rng).iter_fits()
        return
    # Non-negative feedback comes first, since mixed signs have many local minima.
    cooperative = replace(base, feedback="none" if base.feedback == "none" else "cooperative")
    forms = [replace(cooperative, symmetry=space.symmetries[0]), cooperative, base]
    # A transient also depends on the initial state.
    initials = [base.initial] if base.base.duration is None else [space.initials[0], base.initial]
    for initial in dict.fromkeys(initials):
        candidates = [
            replace(params, initial=initial, boundary=fit.template.boundary)
            for params in dict.fromkeys(forms)
        ]
        yield from iter_refined_fits(candidates, pairs, schedule, rng)
