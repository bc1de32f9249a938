"""The states of one or more networks at many times, as one array."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cenn.errors import CennError, UsageError
from cenn.kernels.runtime.buffers import ceil_divide
from cenn.kernels.runtime.threads import use_workers
from cenn.simulation.api import Simulation, validate_template, validate_times
from cenn.simulation.ensembles import (
    get_state_shape,
    get_structure,
    list_unsupported_features,
    make_sweep,
    validate_cpu_arguments,
)
from cenn.simulation.integrators import Stepper, make_transient_stepper
from cenn.simulation.model import Model
from cenn.simulation.options import Signal, SimulationOptions
from cenn.simulation.stopping import Result, validate_step_count
from cenn.simulation.sweeps import LANE_COUNT
from cenn.simulation.validation import list_time_dependencies
from cenn.templates.layered import LayeredTemplate
from cenn.templates.template import Template
from cenn.typing import DType, FloatArray, Shape

type AnyTemplate = Template | LayeredTemplate

MAX_TRAJECTORY_BYTES = 4 * 2**30
MAX_TIME_COUNT = 10**7  # Unless the times are an array, each is validated in Python.
MAX_STATE = 1e15  # A state of larger magnitude has diverged.
# With more cells than these, the tile kernel is faster than a sweep: for any number of networks,
# and for each network in a vector.
_MAX_SWEEP_CELLS, _MAX_CELLS_PER_NETWORK = 4096, 64
_MAX_BATCH_CELLS = 2**20  # The cells of all the networks in one sweep.


def simulate_trajectory(
    template: AnyTemplate | Sequence[AnyTemplate],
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
) -> FloatArray:
    """Return the state x of a network, or of each network in a list, at each of `times`.

    Each state is that of `simulate` with that template, and with that time as `t_end`. It does not
    depend on the other times or templates. Templates that have the same `dt` and differ only in
    their first-order weights, z and tau run together, one in each vector lane.

    Args:
        template: A template, or a list of templates whose grids have the same shape.
        times: Non-decreasing times, which are required.
        u, x0, dt, method, tolerance, bias, frozen, A_map, B_map, noise, seed, dtype, workers:
            As for `simulate`, on the CPU. They apply to every template.

    Returns:
        A NumPy array of shape (times, *cells), or (templates, times, *cells) for a list. In a list,
        a network's states are NaN from the time at which it diverges.

    Raises:
        CennError: If an argument is invalid, or the result would exceed 4 GiB, or a single
            template's network diverges.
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
    )
    return compute_trajectory(template, u, times, options)


def compute_trajectory(
    template: AnyTemplate | Sequence[AnyTemplate],
    u: Signal | None,
    times: Iterable[float] | None,
    options: SimulationOptions,
) -> FloatArray:
    """Return the result of `simulate_trajectory` for `template`, `u`, `times` and `options`."""
    is_list = isinstance(template, Iterable) and not isinstance(template, str)
    templates = [validate_template(item) for item in (template if is_list else [template])]  # type: ignore[union-attr]
    if not templates:
        raise UsageError("template must be a template or a list of them, but got an empty list.")
    valid_times = _validate_time_array(times)
    with use_workers(options.workers):
        shape, dtype = find_state_format(templates[0], u, options)
        states = _allocate_states(len(templates), len(valid_times), shape, dtype)
        groups = _group_templates(templates, u, options, dtype)
        for stepper, (index, *_) in groups:
            validate_step_count(float(valid_times.max(initial=0)), stepper.dt)
            if index and (other := find_state_format(templates[index], u, options)[0]) != shape:
                raise CennError(
                    f"Every template must have a grid of shape {shape}, like the first, "
                    f"but the one at index {index} has {other}."
                )
        batch_size = min(len(templates), ceil_divide(_MAX_BATCH_CELLS, math.prod(shape)))
        for stepper, indices in groups:
            for batch in itertools.batched(indices, batch_size, strict=False):
                _simulate_batch(templates, batch, u, valid_times, options, stepper, states)
    diverged_indices = _mark_divergence(states)
    if is_list:
        return states
    if diverged_indices:
        raise make_divergence_error(valid_times[diverged_indices[0]])
    return states[0]


def make_divergence_error(time: float) -> CennError:
    """Return the error for a network that diverged by `time`."""
    return CennError(str(Result(np.empty(0), np.empty(0), time, 0, "diverged").problem))


def find_state_format(
    template: AnyTemplate, u: Signal | None, options: SimulationOptions
) -> tuple[Shape, DType]:
    """Validate the arguments, and return the shape and dtype of the state that `simulate` gives."""
    problem = validate_cpu_arguments(template, u, options)
    state = problem.convert_result(np.empty(get_state_shape(problem), problem.inputs.u.dtype))
    return state.shape, state.dtype


def _validate_time_array(times: Iterable[float] | None) -> FloatArray:
    """Return `times` as a float64 array. A valid array skips the loop of `validate_times`."""
    if isinstance(times, np.ndarray) and times.ndim == 1 and times.dtype.kind in "iuf":
        array = times.astype(np.float64, copy=False)
        if array.size and 0 <= array[0] <= array[-1] < math.inf and (array[1:] >= array[:-1]).all():
            return array
    # An iterator may be infinite, and validating a very long collection would take minutes.
    if isinstance(times, Iterator):
        times = list(itertools.islice(times, MAX_TIME_COUNT + 1))
    if operator.length_hint(times) > MAX_TIME_COUNT:
        raise CennError(
            f"times must be an array if it has more than {MAX_TIME_COUNT:,} elements, "
            "but got a longer iterable. Use numpy.linspace, or fewer times."
        )
    return np.fromiter(validate_times(times), np.float64)


def _group_templates(
    templates: Sequence[AnyTemplate], u: Signal | None, options: SimulationOptions, dtype: DType
) -> list[tuple[Stepper, list[int]]]:
    """Return the stepper and the indices of each set of `templates` that can share a sweep."""
    groups = defaultdict(list)
    for index, template in enumerate(templates):
        model = Model.from_template(template)
        method, dt = options.method or template.method, options.dt or template.dt
        stepper = make_transient_stepper(model, method, dt)
        # Only the first template of a group is validated, so all must have the same outcome.
        outcome = u is None and model.uses_input, dtype == np.float32 and model.needs_float64
        groups[stepper, template.initial, outcome, get_structure(model)].append(index)
    return [(stepper, indices) for (stepper, *_), indices in groups.items()]


def _allocate_states(
    template_count: int, time_count: int, shape: Shape, dtype: DType
) -> FloatArray:
    byte_count = template_count * time_count * math.prod(shape) * dtype.itemsize
    if byte_count > MAX_TRAJECTORY_BYTES:
        raise CennError(
            f"The states of {template_count * math.prod(shape):,} cells at {time_count:,} times "
            f"need {byte_count / 2**30:,.1f} GiB of memory, but the limit is "
            f"{MAX_TRAJECTORY_BYTES / 2**30:g} GiB. Use fewer times or templates, or "
            "cenn.transient, which holds one state at a time."
        )
    return np.empty((template_count, time_count, *shape), dtype)


def _simulate_batch(
    templates: Sequence[AnyTemplate],
    indices: Sequence[int],
    u: Signal | None,
    times: FloatArray,
    options: SimulationOptions,
    stepper: Stepper,
    states: FloatArray,
) -> None:
    """Write `states` at `indices`, whose `templates` are of one group, by the fastest method."""
    batch = [templates[index] for index in indices]
    model, cell_count = Model.from_template(batch[0]), math.prod(states.shape[2:])
    # A driven grid takes one stage for each kernel call, so a sweep is faster even for one network.
    is_full = len(batch) >= LANE_COUNT // 2 or list_time_dependencies(model, u, options)
    max_cell_count = _MAX_SWEEP_CELLS if is_full else _MAX_CELLS_PER_NETWORK
    if cell_count <= max_cell_count and not list_unsupported_features(model, options):
        start = 0
        for chunk in make_sweep(batch, u, options, stepper).iter_states(stepper, times):
            stop = start + chunk.shape[1]
            states[indices, start:stop] = chunk.reshape(*chunk.shape[:2], *states.shape[2:])
            start = stop
        return
    for index, template in zip(indices, batch, strict=True):
        for step, result in enumerate(Simulation(template, u, options).iter_results(times)):
            states[index, step] = result.state
            if result.problem:
                states[index, step:] = np.nan


def _mark_divergence(states: FloatArray) -> list[int]:
    """Set each network's `states` to NaN from its divergence on, and return those time indices."""
    cell_axes, time_indices = tuple(range(2, states.ndim)), []
    for index in np.flatnonzero(~(np.abs(states[:, -1:]) <= MAX_STATE).all((1, *cell_axes))):
        is_bounded = (np.abs(states[index : index + 1]) <= MAX_STATE).all(cell_axes)
        time_indices.append(int(is_bounded.argmin()))
        states[index, time_indices[-1] :] = np.nan
    return time_indices
