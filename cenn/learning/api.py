"""The entry point for learning a template from inputs and targets."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import UsageError, validate_choice, validate_integer, validate_number
from cenn.hardware.quantization import list_levels, quantize_template
from cenn.learning.fit import Fit
from cenn.learning.parameterization import SYMMETRIES, Feedback, Parameterization
from cenn.learning.rules.published import PUBLISHED_RULES, PublishedRule
from cenn.learning.search import SearchSpace
from cenn.learning.stages import run_all_stages, run_evolution
from cenn.learning.training_data import TOLERANCE, TrainingPair, score_templates
from cenn.learning.training_loop import EpochCallback, Schedule, run_training
from cenn.learning.validation import (
    MAX_RATE,
    CellArrays,
    restrict_training_pairs,
    split_validation_pairs,
    validate_positive,
    validate_training_pairs,
)
from cenn.templates.template import Template
from cenn.typing import FloatArray

RULES = ("perceptron", "evolution", *PUBLISHED_RULES)
MAX_WEIGHTS = 3000
DEFAULT_TIME_LIMIT = 300
MAX_DURATION = 10_000
_INITIALS = ("input", 1.0, -1.0)
_BOUNDARIES = (-1.0, "zero_flux", 1.0, 0.0, "periodic")


def learn_template(
    inputs: CellArrays,
    targets: CellArrays,
    order: int = 1,
    radius: int = 1,
    seed: int = 0,
    *,
    states: CellArrays | None = None,
    within: Iterable[ArrayLike] | None = None,
    validation: float | tuple[CellArrays, ...] | None = None,
    duration: float | None = None,
    weight_bits: int | None = None,
    feedback: bool | None = None,
    symmetry: str | None = None,
    stable: bool = False,
    initial: float | str | None = None,
    boundary: float | str | None = None,
    rule: str = "perceptron",
    epochs: int = 2000,
    time_limit: float | None = None,
    rate: float | None = None,
    cooling: float | None = None,
    start: Template | Literal["evolution"] | None = None,
    tolerance: float | None = None,
    constrain_centre: bool = True,
    on_epoch: EpochCallback = lambda error_count: None,
) -> Fit:
    """Learn a template whose output for each input is its target.

    Options that are None are searched over, from the simplest network to the most general.

    Args:
        inputs, targets: Lists of cell arrays, from -1 (white) to +1 (black), of any sizes.
        order: 1 learns A, B and z (RPLA); 2 learns A2 and B2 as well (SORPLA).
        radius: 1 for 3×3 weights, 2 for 5×5, and so on.
        seed: The same seed and data give the same template, unless `time_limit` is reached.
        states: For a task on two images, such as recall: each input's initial state.
        within: For each target, a Boolean mask of the cells to learn from; by default all.
        validation: Pairs that are scored but not learned from: the fraction of the pairs to hold
            out, or (inputs, targets), or (inputs, targets, states).
        duration: The time at which the output must be the target; by default the steady state.
        weight_bits: The bits of each weight, as for `quantize_template`; by default no limit.
        feedback: Whether a cell may depend on its neighbours' outputs.
        symmetry: "isotropic", "point" (the papers' 11 weights) or "none".
        stable: Keep the feedback symmetric, so that the network settles on every image.
        initial, boundary: As for `Template`.
        rule: "perceptron", which goes on by least squares or evolution if it stalls; "evolution"
            alone; or, exactly as published, "plain" or the saturation-gated "lms".
        epochs: The maximum number of epochs for each parameterization, and of generations in all.
        time_limit: Seconds after which no epoch starts; by default 300, or none if published.
        rate: For the published rules, α times the number of cells.
        cooling: For the published rules, the factor applied to `rate` after each epoch.
        start: For the published rules, the template to start from in place of random weights,
            or "evolution" for that search's result. Fields that are not learned are kept.
        tolerance: For the published rules, the maximum error of a correct output.
        constrain_centre: For "plain" on binary targets, whether A's centre is raised after each
            update so that the outputs stay binary.
        on_epoch: Called with each epoch's number of wrong cells.

    Returns:
        The best template, with its scores and the history of the stage that found it.

    Raises:
        CennError: If the pairs are invalid, or an option is out of range or does not apply.

    Examples:
        >>> cells = np.random.default_rng(0).choice([-1.0, 1.0], (16, 16))
        >>> fit = cenn.learn_template([cells], [-cells])
        >>> fit.status, fit.errors
        ('converged', 0)
    """
    validate_choice("order", order, (1, 2))
    validate_choice("rule", rule, RULES)
    validate_choice("feedback", feedback, (None, False, True))
    validate_choice("symmetry", symmetry, (None, *SYMMETRIES))
    radius = validate_integer("radius", radius, minimum=0)
    rng = np.random.default_rng(validate_integer("seed", seed, minimum=0))
    is_published = rule in PUBLISHED_RULES
    published_options = rate, cooling, start, tolerance, None if constrain_centre else False
    if not is_published and any(option is not None for option in published_options):
        raise UsageError(
            "rate, cooling, start, tolerance and constrain_centre require rule='plain' or "
            f"rule='lms', but got rule={rule!r}."
        )
    if weight_bits is not None:
        list_levels(weight_bits)  # This validates it before any training.
    default_time_limit = math.inf if is_published else DEFAULT_TIME_LIMIT
    time_limit = validate_positive("time_limit", time_limit, default_time_limit, math.inf)
    schedule = Schedule(validate_integer("epochs", epochs), on_epoch, time_limit)

    pairs = validate_training_pairs(inputs, targets, states)
    if within is not None:
        restrict_training_pairs(pairs, within)
    pairs, held_out_pairs = split_validation_pairs(pairs, validation, rng)
    for pair in pairs + held_out_pairs:
        pair.tolerance = validate_positive("tolerance", tolerance, TOLERANCE, 1)
    base = _make_base_template(start, initial, boundary, duration, states is not None)
    params = Parameterization(
        pairs[0].target.ndim,
        radius,
        int(order),
        feedback="none" if feedback is False else "full" if order == 2 else "linear",
        symmetry=symmetry or "none",
        stable=bool(stable),
        bistable=not any(pair.is_grey for pair in pairs) and rule != "lms" and constrain_centre,
        centre_products=is_published,
        initial=base.initial,
        boundary=base.boundary,
        base=base,
    )
    _validate_weight_count(params)
    space = SearchSpace(
        params,
        _list_feedback_types(params, required=bool(feedback)),
        [symmetry] if symmetry else SYMMETRIES,
        _INITIALS if initial is None and states is None else [params.initial],
        _BOUNDARIES if boundary is None else [params.boundary],
    )
    if is_published:
        rate = validate_positive("rate", rate, 0.2 if rule == "lms" else 1.0, MAX_RATE)
        cooling = validate_positive("cooling", cooling, 1.0, 1)
        if isinstance(start, str):
            start = run_evolution(pairs, space, schedule, rng).template
            params = replace(params, initial=start.initial, boundary=start.boundary)
        weights = _make_start_weights(params, start, rng)
        learner = PublishedRule(params, pairs, weights, rule == "lms", rate, cooling)
        fit = run_training(learner, schedule)
    elif rule == "evolution":
        fit = run_evolution(pairs, space, schedule, rng)
    else:
        fit = run_all_stages(pairs, space, schedule, rng)
    if weight_bits is not None:
        fit = _quantize_fit(fit, pairs, weight_bits, keep_initial=initial is not None, seed=seed)
    held_out_score = score_templates(fit.templates, held_out_pairs) if held_out_pairs else None
    return replace(fit, validation=held_out_score, pairs=pairs)


def _make_base_template(
    start: Template | str | None,
    initial: float | str | None,
    boundary: float | str | None,
    duration: float | None,
    has_states: bool,
) -> Template:
    """Validate the fields that are not learned, and return a template that has them."""
    if not isinstance(start, Template | None) and not (
        isinstance(start, str) and start == "evolution"
    ):
        raise UsageError(f"start must be a Template or 'evolution', but got {start!r:.40}.")
    if duration is not None:
        validate_number("duration", duration, above=0, at_most=MAX_DURATION)
    overrides = {
        "initial": "required" if has_states and initial is None else initial,
        "boundary": boundary,
        "duration": duration,
    }
    template = start if isinstance(start, Template) else Template(0, 0, 0)
    template = template.replace(
        **{name: value for name, value in overrides.items() if value is not None}
    )
    if (template.initial == "required") != has_states:
        raise UsageError(
            "states must be given if and only if initial='required', but got "
            f"initial={template.initial!r} {'with' if has_states else 'without'} states."
        )
    return template.replace(name="", description="", source="")


def _validate_weight_count(params: Parameterization) -> None:
    neighbour_count = math.prod(params.shape)
    weight_count = (
        1 + 2 * neighbour_count + (params.order == 2) * neighbour_count * (neighbour_count + 1)
    )
    if weight_count > MAX_WEIGHTS:
        raise UsageError(
            f"order={params.order} and radius={params.radius} give {weight_count:,} weights, but "
            f"the limit is {MAX_WEIGHTS:,}. Reduce radius."
        )


def _list_feedback_types(params: Parameterization, required: bool) -> list[Feedback]:
    """List the feedback types to try, from the simplest up to `params.feedback`."""
    feedback_types: list[Feedback] = ["none", "cooperative", "linear", "full"]
    feedback_types = feedback_types[required : feedback_types.index(params.feedback) + 1]
    return [
        feedback_type
        for feedback_type in feedback_types
        if params.bistable or feedback_type != "cooperative"
    ]


def _make_start_weights(
    params: Parameterization, start: Template | None, rng: np.random.Generator
) -> FloatArray:
    if start is None:
        return params.apply_bounds(rng.normal(0, 0.01, len(params.tie_counts)))
    return params.extract_weights(start)


def _quantize_fit(
    fit: Fit, pairs: list[TrainingPair], weight_bits: int, keep_initial: bool, seed: int
) -> Fit:
    """Return `fit` with the few-bit template that matches it best on `pairs`, scored again."""
    quantization = quantize_template(
        fit.template,
        weight_bits,
        inputs=[pair.inputs[0] for pair in pairs],
        x0=[pair.state for pair in pairs if pair.state is not None] or None,
        keep_initial=keep_initial,
        seed=seed,
    )
    score = score_templates([quantization.template], pairs)
    status = "converged" if not score.errors else "quantized" if fit.converged else fit.status
    return replace(fit, templates=(quantization.template,), score=score, status=status)
