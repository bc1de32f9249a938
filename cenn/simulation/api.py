"""The public entry points, `simulate` and `transient`."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cenn.errors import UsageError, validate_number
from cenn.kernels.runtime.threads import use_workers
from cenn.simulation.chains import run_chain
from cenn.simulation.grids.base import Grid, Inputs, Steppable
from cenn.simulation.grids.cpu import CpuGrid
from cenn.simulation.grids.driven import DrivenGrid
from cenn.simulation.integrators import make_transient_stepper
from cenn.simulation.model import Model
from cenn.simulation.options import Signal, SimulationOptions
from cenn.simulation.stopping import Result, Run
from cenn.simulation.validation import list_time_dependencies, validate_arguments
from cenn.templates.layered import LayeredTemplate
from cenn.templates.template import Chain, Template


def simulate(
    template: Template | LayeredTemplate | Chain,
    u: Signal | None = None,
    x0: ArrayLike | None = None,
    *,
    t_end: float | None = None,
    dt: float | None = None,
    method: str | None = None,
    tolerance: float | None = None,
    max_time: float | None = None,
    bias: Signal | None = None,
    frozen: ArrayLike | None = None,
    A_map: ArrayLike | None = None,
    B_map: ArrayLike | None = None,
    noise: float | None = None,
    seed: int | np.random.Generator | None = None,
    dtype: DTypeLike | None = None,
    workers: int | None = None,
    device: str | None = None,
) -> Result:
    """Run a network on the input `u` until it settles, or until `t_end`.

    For coupled layers, arrays have shape (rows, columns, layers). An array of shape
    (rows, columns) is broadcast to every layer, and one of shape (layers,) to every position.
    `u`, or else `x0`, defines the grid. With one axis it is one network, as are the results.

    Args:
        template: The template, or a chain of templates.
        u: Cells, from -1 (white) to +1 (black); `to_cells` converts an image. A NumPy,
            Dask, CuPy or PyTorch array. A network with no input can start from `x0` alone.
            A function that returns the cells for a time is an input that changes.
        x0: The initial state, an array or a number, which overrides `template.initial`.
        t_end: The end time. By default `template.duration` or, if that is None, the steady state.
        dt: The step size. By default `template.dt` or, if that is None, a stable one.
        method: "euler", "heun" or "rk4". By default `template.method`, or else RK4. With no `dt`
            either, a faster method is used if it provably gives the same steady state.
        tolerance: The error to aim for, relative to max(1, |x|). Steps of `dt` are subdivided,
            in float64, until the estimated error of each is a tenth of it.
        max_time: The time limit for settling. By default, the run stops when progress stalls.
        bias: A per-cell value that is added to z, or a function that returns it for a time.
        frozen: A boolean mask of the cells that keep their initial state.
        A_map, B_map: A neighbourhood for each cell, such as (rows, columns, 3, 3), that is added
            to A or to B.
        noise: The intensity σ of a term σ dW in dx, with an independent Wiener process per cell.
        seed: An integer or a NumPy generator for the noise. By default, each call differs.
        dtype: "float32" or "float64". By default float64 for float64 cells, or else float32.
        workers: The number of threads, by default one per core. It never changes the result.
        device: "cpu" or "cuda". By default, the device that holds `u`.

    Returns:
        The output and state at the end, and the reason that the run stopped.

    Raises:
        CennError: If an argument is invalid, or the device lacks a feature, or there is no end
            time although delayed feedback, noise or a function of time precludes a steady state.

    Examples:
        >>> ring = np.array([[1.0, 1, 1], [1, -1, 1], [1, 1, 1]])
        >>> result = cenn.simulate(cenn.load_template("hole_fill"), ring)
        >>> result.status, result.output[1].tolist()
        ('settled', [1.0, 1.0, 1.0])
    """
    options = SimulationOptions(
        x0=x0,
        t_end=t_end,
        dt=dt,
        method=method,
        tolerance=tolerance,
        max_time=max_time,
        bias=bias,
        frozen=frozen,
        A_map=A_map,
        B_map=B_map,
        noise=noise,
        seed=seed,
        dtype=dtype,
        workers=workers,
        device=device,
    )
    return run_simulation(template, u, options)


def transient(
    template: Template | LayeredTemplate,
    u: Signal | None = None,
    times: Iterable[float] | None = None,
    x0: ArrayLike | None = None,
    *,
    dt: float | None = None,
    method: str | None = None,
    tolerance: float | None = None,
    bias: Signal | None = None,
    frozen: ArrayLike | None = None,
    A_map: ArrayLike | None = None,
    B_map: ArrayLike | None = None,
    noise: float | None = None,
    seed: int | np.random.Generator | None = None,
    dtype: DTypeLike | None = None,
    workers: int | None = None,
    device: str | None = None,
) -> Iterator[Result]:
    """Yield a `Result` at each of `times`, with only the current one held in memory.

    Each equals the result of `simulate` with that time as `t_end`, whatever the other times are.

    Args:
        template: The template. It cannot be a chain.
        times: Non-decreasing times, which are required. An iterator may be infinite.
        u, x0, dt, method, tolerance, bias, frozen: As for `simulate`.
        A_map, B_map, noise, seed, dtype, workers, device: As for `simulate`.

    Returns:
        An iterator, which ends early with the status "diverged" if the network diverges.

    Raises:
        CennError: If an argument is invalid, or the device lacks a feature.

    Examples:
        >>> results = cenn.transient(cenn.Template(A=0, B=1, z=0), [[1.0]], times=[0, 1, 2])
        >>> [round(result.state.item(), 2) for result in results]  # x = 1 - exp(-t)
        [0.0, 0.63, 0.86]
    """
    options = SimulationOptions(
        x0=x0,
        dt=dt,
        method=method,
        tolerance=tolerance,
        bias=bias,
        frozen=frozen,
        A_map=A_map,
        B_map=B_map,
        noise=noise,
        seed=seed,
        dtype=dtype,
        workers=workers,
        device=device,
    )
    return Simulation(template, u, options).iter_results(validate_times(times))


def run_simulation(
    template: Template | LayeredTemplate | Chain, u: Signal | None, options: SimulationOptions
) -> Result:
    """Return the result of `simulate` for `template`, `u` and `options`."""
    if isinstance(template, Chain):
        return run_chain(template, u, options, run_simulation)
    simulation = Simulation(template, u, options)
    t_end = template.duration if options.t_end is None else options.t_end
    if t_end is None:
        return simulation.advance_to_steady_state()
    return simulation.advance_to_time(t_end)


def validate_template(template: object) -> Template | LayeredTemplate:
    """Return `template`, or raise `UsageError` if it is not one network's template."""
    if not isinstance(template, (Template, LayeredTemplate)):
        raise UsageError(
            "template must be a Template or LayeredTemplate, but got a "
            f"{type(template).__name__}. Create one with cenn.Template or cenn.load_template."
        )
    return template


def validate_times(times: Iterable[float] | None) -> Iterable[float]:
    """Return `times` as floats, which must be finite, non-negative and non-decreasing."""
    if times is None or not np.iterable(times):
        raise UsageError(f"times must be an iterable of numbers, but got {times!r}.")
    # An iterator may be infinite, so it is validated lazily. A collection is validated now.
    valid_times = _iter_valid_times(times)
    return list(valid_times) if isinstance(times, Collection) else valid_times


def _iter_valid_times(times: Iterable[float]) -> Iterator[float]:
    previous_time = 0.0
    for time in times:
        validate_number("Each element of times", time, at_least=0)
        if time < previous_time:
            raise UsageError(
                f"times must be non-decreasing, but got {time:g} after {previous_time:g}. "
                "Sort them."
            )
        yield (previous_time := float(time))


class Simulation:
    """A `Run` on validated inputs, with the dtype and array type of its results."""

    def __init__(
        self, template: Template | LayeredTemplate, u: Signal | None, options: SimulationOptions
    ) -> None:
        validate_template(template)
        self._options = options
        with use_workers(options.workers):
            self._problem = problem = validate_arguments(template, u, options)
            model, inputs = problem.model, problem.inputs
            method, dt = options.method or template.method, options.dt or template.dt
            self.stepper = stepper = make_transient_stepper(model, method, dt)
            self._time_dependencies = list_time_dependencies(model, u, options)
            grid: Steppable
            if self._time_dependencies or options.tolerance:
                grid = DrivenGrid(model, inputs, problem.signals, stepper, options, _make_cpu_grid)
            elif model.has_layers:
                grid = _make_cpu_grid(model, inputs)
            else:
                grid = problem.device.make_grid(model, inputs)
        self._run = Run(grid, stepper, not (method or dt or options.tolerance))

    def advance_to_time(self, time: float) -> Result:
        """Return the result at `time`. Its state is valid until the next call."""
        with use_workers(self._options.workers):
            return self._convert_result(self._run.advance_to_time(float(time)))

    def advance_to_steady_state(self) -> Result:
        """Return the result once the network has settled, or at the time limit."""
        if self._time_dependencies:
            raise UsageError(
                f"A network with {' and '.join(self._time_dependencies)} cannot be proved to have "
                "settled. Pass an end time: t_end, or --t-end on the command line."
            )
        with use_workers(self._options.workers):
            return self._convert_result(self._run.advance_to_steady_state(self._options.max_time))

    def iter_results(self, times: Iterable[float]) -> Iterator[Result]:
        """Yield the result at each of the non-decreasing `times`, until one has a problem."""
        for time in times:
            with use_workers(self._options.workers):
                result = self._run.advance_to_time(float(time))
            result.state = result.state.copy()  # The grid reuses its state buffer.
            yield self._convert_result(result)
            if result.problem:
                return

    def _convert_result(self, result: Result) -> Result:
        result.output = self._problem.convert_result(result.output)
        result.state = self._problem.convert_result(result.state)
        return result


def _make_cpu_grid(model: Model, inputs: Inputs) -> Grid:
    if not model.has_layers:
        return CpuGrid(model, inputs)
    # This import is deferred because it also imports the convolution kernels.
    from cenn.simulation.grids.layers import make_layered_grid

    return make_layered_grid(model, inputs)
