"""Simulating coupled layers for a number of Euler steps, like `deep.Cellular` and a `Stage`."""

from numpy.typing import ArrayLike

from cenn.errors import UsageError, validate_integer, validate_number
from cenn.simulation import Result, simulate
from cenn.simulation.integrators import make_transient_stepper
from cenn.simulation.model import Model
from cenn.templates.layered import LayeredTemplate


def simulate_layers(
    template: LayeredTemplate,
    u: ArrayLike | None = None,
    x0: ArrayLike | None = None,
    *,
    steps: int | None = None,
    dt: float | None = None,
    max_time: float | None = None,
) -> Result:
    """Call `simulate`, with the end time specified as a number of Euler steps.

    Args:
        template: The network. The output and state are (H, W, layers).
        u: Cells (H, W, inputs), or (H, W) for every input.
        x0: The initial state, an array or a number, which overrides `template.initial`.
        steps: The number of steps. By default, the end time is that of `simulate`.
        dt: The step size, at most 1. By default one that resolves the trajectory.
        max_time: The time limit for settling.

    Returns:
        The result of `simulate`.

    Raises:
        CennError: If `template` is not a `LayeredTemplate`, or another argument is invalid.
    """
    if not isinstance(template, LayeredTemplate):
        raise UsageError(
            f"template must be a LayeredTemplate, but got a {type(template).__name__}. "
            "Convert a Template with LayeredTemplate.of."
        )
    dt = None if dt is None else validate_number("dt", dt, above=0, at_most=1)
    if steps is None:
        return simulate(template, u, x0, dt=dt, method="euler" if dt else None, max_time=max_time)
    dt = float(make_transient_stepper(Model.from_template(template), "euler", dt or template.dt).dt)
    t_end = validate_integer("steps", steps, minimum=0) * dt
    return simulate(template, u, x0, t_end=t_end, dt=dt, method="euler")
