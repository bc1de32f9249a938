"""Plots of trajectories: states against time, phase portraits and bifurcation diagrams."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import replace
from numbers import Integral
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import UsageError
from cenn.files.plots import get_plot_format, open_figure
from cenn.simulation.analysis import energy, has_energy
from cenn.simulation.api import Simulation, validate_template
from cenn.simulation.integrators import make_transient_stepper
from cenn.simulation.model import Model
from cenn.simulation.options import Signal, SimulationOptions
from cenn.simulation.trajectories import AnyTemplate, compute_trajectory, find_state_format
from cenn.simulation.visualization import find_end_time, iter_snapshots
from cenn.templates.layered import LayeredTemplate
from cenn.templates.records import validate_array
from cenn.templates.template import Chain
from cenn.typing import Axes, FloatArray, Shape, StrPath

type CellIndex = int | Sequence[int]

# A curve has a sample at each step, within these limits on its samples and on the grid's states.
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT, _MAX_STATE_COUNT = 200, 100_000, 2**22
_BIFURCATION_BATCH_SIZE = 64  # The templates whose trajectories are in memory at once.


def plot_transient(
    template: AnyTemplate | Chain,
    u: Signal | None = None,
    path: StrPath | None = None,
    cells: Sequence[CellIndex] = (),
    *,
    ax: Axes | None = None,
    **options: object,
) -> Axes:
    """Plot the states of `cells` against time and, unless `ax` is given, the energy below them.

    Args:
        template: The template. It cannot be a chain.
        u: As for `simulate`.
        path: A .png, .svg, .pdf or .jpg file to write. By default, the figure is left to pyplot.
        cells: Indices into the state; by default the centre cell. For coupled layers, a cell is
            (row, column, layer), and (row, column) selects every layer.
        ax: Matplotlib axes to draw on, instead of a new figure.
        options: Other arguments of `simulate`, such as `x0` and `t_end`.

    Returns:
        The axes of the states.

    Raises:
        CennError: If an argument is invalid.
    """
    template, settings = _validate_plot(template, path, ax, options)
    simulation = Simulation(template, u, settings)
    shape = simulation.advance_to_time(0).state.shape
    indices = _resolve_cells(template, shape, cells)
    settings = replace(settings, t_end=(t_end := find_end_time(template, u, settings)))
    sample_count = _count_samples(t_end, simulation.stepper.dt, shape)
    bias, maps = settings.bias, {"A_map": settings.A_map, "B_map": settings.B_map}
    energy_interval = sample_count // _MIN_SAMPLE_COUNT if has_energy(template) and not ax else 0
    times, states, energies = [], [], {}
    for index, snapshot in enumerate(iter_snapshots(template, u, sample_count, settings)):
        times.append(snapshot.time)
        states.append([snapshot.state[cell] for cell in indices])
        if energy_interval and index % energy_interval == 0 and not (callable(u) or callable(bias)):
            energies[snapshot.time] = energy(template, u, snapshot.output, bias, **maps)

    with _open_axes(path, ax, row_count=1 + bool(energies)) as axes:
        axes[0].axhspan(-1, 1, color="0.93")  # the linear region of the output function
        for cell, trajectory in zip(indices, np.transpose(states), strict=True):
            axes[0].plot(times, trajectory, label=_format_cell(cell))
        axes[0].set_ylabel("state x")
        axes[0].set_title(template.name, parse_math=False)
        axes[0].legend(loc="upper right")
        if energies:
            axes[1].plot(list(energies), list(energies.values()), color="black")
            axes[1].set_ylabel("energy")
        axes[-1].set_xlabel("time")
    return axes[0]


def plot_phase_portrait(
    template: AnyTemplate,
    u: Signal | None = None,
    path: StrPath | None = None,
    cells: Sequence[CellIndex] = (),
    *,
    ax: Axes | None = None,
    **options: object,
) -> Axes:
    """Plot the state of one cell against that of another, along the orbit from `x0`.

    Args:
        cells: Two indices into the state. By default, the first two layers at the centre, or the
            first two cells of a single layer.
        template, u, path, ax, options: As for `plot_transient`.

    Returns:
        The axes.

    Raises:
        CennError: If an argument is invalid, or the network diverges.
    """
    template, settings = _validate_plot(template, path, ax, options)
    shape, _ = find_state_format(template, u, settings)
    if len(cells):
        indices = _resolve_cells(template, shape, cells)
    elif isinstance(template, LayeredTemplate):
        indices = _resolve_cells(template, shape, cells)[:2]
    else:
        indices = list(itertools.islice(np.ndindex(shape), 2))
    if len(indices) != 2:
        raise UsageError(f"cells must select two cells of the grid {shape}, but got {indices}.")
    t_end = find_end_time(template, u, settings)
    times = np.linspace(0, t_end, _count_samples(t_end, _get_step(template, settings), shape))
    states = compute_trajectory(template, u, times, settings)
    with _open_axes(path, ax) as (axes,):
        axes.plot(*(np.moveaxis(states, 0, -1)[cell] for cell in indices), linewidth=0.5)
        axes.set_xlabel(f"state of {_format_cell(indices[0])}")
        axes.set_ylabel(f"state of {_format_cell(indices[1])}")
        axes.set_title(template.name, parse_math=False)
    return axes


def plot_bifurcation_diagram(
    make_template: Callable[[float], AnyTemplate] | Sequence[AnyTemplate],
    values: ArrayLike,
    u: Signal | None = None,
    path: StrPath | None = None,
    cell: CellIndex | None = None,
    *,
    ax: Axes | None = None,
    t_end: float = 500.0,
    **options: object,
) -> Axes:
    """Plot the local maxima of one cell's state against a parameter of the template.

    The first half of each run is left out as a transient. A state with no maximum is plotted at its
    final value, and a network that diverges is left out.

    Args:
        make_template: A function that returns the template for a value, or a list of templates.
        values: The values of the parameter, one for each template.
        cell: An index into the state; by default the first layer of the centre cell.
        t_end: The length of each run. By default, all take the shortest of their default steps.
        u, path, ax, options: As for `plot_transient`.

    Returns:
        The axes.

    Raises:
        CennError: If an argument is invalid.
    """
    values = validate_array("values", values)
    if values.ndim != 1 or not values.size:
        raise UsageError(f"values must be a list of numbers, but got shape {values.shape}.")
    items = map(make_template, values.tolist()) if callable(make_template) else make_template
    templates = list(map(validate_template, items if np.iterable(items) else [items]))
    if len(templates) != len(values):
        raise UsageError(f"values must have {len(templates)} elements, but got {len(values)}.")
    _, settings = _validate_plot(templates[0], path, ax, options | {"t_end": t_end})
    dt = min(_get_step(template, settings) for template in templates)
    shape, _ = find_state_format(templates[0], u, settings)
    index, *_ = _resolve_cells(templates[0], shape, [] if cell is None else [cell])
    times = np.linspace(t_end / 2, t_end, _count_samples(t_end / 2, dt, shape))
    maxima: list[FloatArray] = []
    for batch in itertools.batched(templates, _BIFURCATION_BATCH_SIZE, strict=False):
        states = compute_trajectory(batch, u, times, replace(settings, dt=dt))
        maxima += map(_find_maxima, np.moveaxis(states, (0, 1), (-2, -1))[index])
    with _open_axes(path, ax) as (axes,):
        parameters = np.repeat(values, list(map(len, maxima)))
        axes.plot(parameters, np.concatenate(maxima), ".", markersize=1, markeredgewidth=0)
        axes.set(xlabel="parameter", ylabel=f"maxima of {_format_cell(index)}")
    return axes


def _find_maxima(states: FloatArray) -> FloatArray:
    """Return the local maxima of `states`, or else its last element, or nothing if that is NaN."""
    if np.isnan(states[-1]):
        return states[:0]
    inner = states[1:-1]
    maxima = inner[(inner > states[:-2]) & (inner >= states[2:])]
    return maxima if maxima.size else states[-1:]


def _validate_plot(
    template: object, path: StrPath | None, ax: Axes | None, options: dict[str, object]
) -> tuple[AnyTemplate, SimulationOptions]:
    if path is not None:
        get_plot_format(Path(path))
        if ax is not None:
            raise UsageError("path and ax cannot both be set. Save with ax.figure.savefig(path).")
    if isinstance(template, Chain):
        raise UsageError("template must be a single template for a plot, but got a Chain.")
    return validate_template(template), SimulationOptions(**options)  # type: ignore[arg-type]


def _get_step(template: AnyTemplate, options: SimulationOptions) -> float:
    method, dt = options.method or template.method, options.dt or template.dt
    return make_transient_stepper(Model.from_template(template), method, dt).dt


def _count_samples(duration: float, dt: float, shape: Shape) -> int:
    limit = min(_MAX_SAMPLE_COUNT, _MAX_STATE_COUNT // math.prod(shape))
    return max(_MIN_SAMPLE_COUNT, math.ceil(min(duration / dt + 1, limit)))


def _resolve_cells(template: AnyTemplate, shape: Shape, cells: Sequence[CellIndex]) -> list[Shape]:
    """Return the full index of each of `cells` in a state of `shape`, by default of the centre."""
    grid_shape = shape[:-1] if isinstance(template, LayeredTemplate) else shape
    indices = []
    for item in cells if len(cells) else [[length // 2 for length in grid_shape]]:
        cell = tuple(item) if np.iterable(item) else (item,)
        is_integer = all(isinstance(index, Integral) for index in cell)
        is_in_bounds = is_integer and all(0 <= i < n for i, n in zip(cell, shape, strict=False))
        if len(cell) not in (len(grid_shape), len(shape)) or not is_in_bounds:
            raise UsageError(
                f"cells must be integer indices, but a grid of shape {shape} has no cell {cell}."
            )
        indices += [cell + layer for layer in np.ndindex(shape[len(cell) :])]
    return indices


def _format_cell(cell: Shape) -> str:
    return f"cell {', '.join(map(str, cell))}"


@contextmanager
def _open_axes(path: StrPath | None, ax: Axes | None, row_count: int = 1) -> Iterator[list[Axes]]:
    """Yield `ax`, or `row_count` axes of a figure that is saved to `path` or managed by pyplot."""
    if ax is not None:
        yield [ax]
        return
    with open_figure(path, 7, 5) as figure:
        yield list(figure.subplots(row_count, sharex=True, squeeze=False)[:, 0])
