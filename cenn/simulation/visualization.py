"""Evenly spaced snapshots of a transient, and animation frames from them."""

from collections.abc import Iterator
from copy import replace

import numpy as np

from cenn.images import to_image
from cenn.simulation import Result
from cenn.simulation.api import Simulation, run_simulation
from cenn.simulation.chains import run_chain
from cenn.simulation.integrators import make_transient_stepper
from cenn.simulation.model import Model
from cenn.simulation.options import Signal, SimulationOptions
from cenn.templates.layered import LayeredTemplate
from cenn.templates.template import Chain, Template
from cenn.typing import Cells, Image

FRAME_COUNT = 48
_MAX_UNSETTLED_TIME = 50.0  # An oscillation is visible long before the default time limit.


def iter_snapshots(
    template: Template | LayeredTemplate,
    u: Signal | None,
    count: int,
    options: SimulationOptions,
) -> Iterator[Result]:
    """Yield `count` evenly spaced snapshots of the run that `simulate` would compute."""
    t_end = find_end_time(template, u, options)
    times = np.linspace(0, t_end, count)
    if template.output == "sign":  # A discrete-time network has no state between its steps.
        dt = options.dt or template.dt or 1.0
        times = np.unique(np.minimum(np.round(times / dt) * dt, t_end))
    return Simulation(template, u, options).iter_results(times)


def find_end_time(
    template: Template | LayeredTemplate, u: Signal | None, options: SimulationOptions
) -> float:
    """Return the end time of the run that `simulate` would compute, or of its first part."""
    if (t_end := template.duration if options.t_end is None else options.t_end) is not None:
        return t_end
    # An explicit method disables the steady-state steppers, whose times are not accurate.
    method = options.method or template.method
    stepper = make_transient_stepper(Model.from_template(template), method, None)
    result = run_simulation(template, u, replace(options, method=stepper.method))
    time_limit = options.max_time or _MAX_UNSETTLED_TIME
    return min(result.time, time_limit) if result.problem else result.time


def select_layer(output: Cells, layer: int) -> Cells:
    """Return index `layer` of the third axis of `output`, or `output` itself if it has none."""
    return output[..., layer] if output.ndim == 3 else output


def make_animation_frames(
    template: Template | LayeredTemplate | Chain,
    u: Cells,
    result: Result,
    layer: int,
    options: SimulationOptions,
) -> list[Image]:
    """Return 8-bit frames of the output, ending with `result`. A chain has a frame per step."""
    if isinstance(template, Chain):
        frames = _make_chain_frames(template, u, options)
    else:
        has_fixed_stepper = options.dt or options.method or template.output == "sign"
        is_plain = isinstance(template, Template) and not template.added_fields
        if is_plain and result.settled and not has_fixed_stepper:
            # Euler steps of this size are accurate enough for display.
            dt = min(0.1, 0.5 / Model.from_template(template).eigenvalue_bound)
            options = replace(options, dt=dt, method="euler")
        snapshots = iter_snapshots(template, u, FRAME_COUNT, options)
        frames = [to_image(select_layer(snapshot.output, layer)) for snapshot in snapshots]
    last_frame = to_image(select_layer(result.output, layer))
    while frames and np.array_equal(frames[-1], last_frame):
        frames.pop()
    return frames + [last_frame] * (FRAME_COUNT // 4)  # Repetition pauses the loop at its end.


def _make_chain_frames(chain: Chain, u: Cells, options: SimulationOptions) -> list[Image]:
    frames, step_count, frame_interval = [to_image(u)], 0, 1

    def record_step(step: Template | Chain, u: Signal | None, options: SimulationOptions) -> Result:
        nonlocal frames, step_count, frame_interval
        if isinstance(step, Chain):
            return run_chain(step, u, options, record_step)
        result, step_count = run_simulation(step, u, options), step_count + 1
        if step_count % frame_interval == 0:
            frames.append(to_image(result.output))
        if len(frames) > 2 * FRAME_COUNT:
            frames, frame_interval = frames[::2], 2 * frame_interval
        return result

    run_chain(chain, u, options, record_step)
    return frames
