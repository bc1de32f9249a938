"""Running a chain, in which each template's input is the previous template's output."""

from collections.abc import Callable
from copy import replace

import numpy as np

from cenn.simulation.options import Signal, SimulationOptions
from cenn.simulation.stopping import Result, estimate_crossing_time
from cenn.templates.template import Chain, Template

type SimulateFunction = Callable[[Template | Chain, Signal | None, SimulationOptions], Result]


def run_chain(
    chain: Chain, u: Signal | None, options: SimulationOptions, simulate: SimulateFunction
) -> Result:
    """Apply `simulate` to each step of `chain`, starting from the input `u`.

    `options.x0` goes to every step that requires an initial state or, if none does, to the first.
    """
    requires_state = [_requires_state(step) for step in chain.steps]
    if options.noise:  # With a shared generator, each step gets different noise.
        options = replace(options, seed=np.random.default_rng(options.seed))
    default_state_options = replace(options, x0=None)
    time, step_count, iteration, cycle_reference = 0.0, 0, 0, u
    while True:
        previous_output, iteration = u, iteration + 1
        for index, step in enumerate(chain.steps):
            uses_x0 = requires_state[index] if any(requires_state) else (index, iteration) == (0, 1)
            result = simulate(step, u, options if uses_x0 else default_state_options)
            u, time, step_count = result.output, time + result.time, step_count + result.steps
            if result.problem:
                break
        result = replace(result, time=time, steps=step_count)
        if result.problem or not chain.repeat or (result.output == previous_output).all():
            return result
        # Brent's algorithm: updating the reference at each power of two detects any cycle length.
        has_cycle = bool((result.output == cycle_reference).all())
        if has_cycle or iteration > estimate_crossing_time(result.output.shape):
            return replace(result, status="time_limit", oscillates=has_cycle)
        if iteration.bit_count() == 1:
            cycle_reference = u


def _requires_state(template: Template | Chain) -> bool:
    if isinstance(template, Chain):
        return any(map(_requires_state, template.steps))
    return template.initial == "required"
