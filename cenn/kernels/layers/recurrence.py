"""The forward pass of recurrent layers, and backpropagation through time.

Each step is one matrix product, `gates = [h, x] @ weight + bias`, followed by the cell's formula.
Sequences are independent, so a task runs a few of them through all steps without a barrier.

With few sequences and a wide layer, reading the weights would dominate. Then the input projection
is computed first, for all steps at once, and a task runs some of the hidden units for one step.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from cenn.kernels.layers.matmul import matmul
from cenn.kernels.layers.microkernel import (
    ROW_PADDING,
    Strided,
    compute_padded_stride,
    make_panel_prefetcher,
    multiply_panels,
)
from cenn.kernels.layers.optimizer_steps import flush_to_zero
from cenn.kernels.layers.packing import PackedMatrix, pack_matrix
from cenn.kernels.layers.pointwise import compute_sigmoid
from cenn.kernels.layers.vectors import (
    StridedBuffer,
    ValuePair,
    Values,
    clear_elements,
    copy_elements,
    get_task_range,
    iter_spans,
    loop,
    trace_tasks,
)
from cenn.kernels.runtime.buffers import (
    allocate_aligned,
    allocate_array,
    ceil_divide,
    get_scratch_buffer,
    round_up,
)
from cenn.kernels.runtime.simd import (
    Pointer,
    Value,
    Variable,
    fma,
    get_lane_count,
    if_then,
    minimum,
    tanh,
    where,
)
from cenn.kernels.runtime.threads import ParallelKernel, get_worker_count
from cenn.typing import FloatArray

_MAX_SEQUENCES_PER_TASK = 48
# Tasks split the hidden units for at most this many sequences, from this recurrent weight size.
_MAX_SPLIT_SEQUENCES, _MIN_SPLIT_BYTES = 8, 1 << 19

type _BackwardStep = Callable[[list[Value], Value, Value, Value], tuple[list[Value], Value]]


def _activate_lstm_gate(gate: int, total: Value) -> Value:
    return tanh(total) if gate == 2 else compute_sigmoid(total)


def _compute_lstm_step(gates: list[Value], state: Value) -> ValuePair:
    input_gate, forget_gate, candidate, output_gate = gates
    state = fma(forget_gate, state, input_gate * candidate)
    return state, output_gate * tanh(state)


def _compute_lstm_gradients(
    gates: list[Value], state: Value, d_state: Value, d_output: Value
) -> tuple[list[Value], Value]:
    input_gate, forget_gate, candidate, output_gate = gates
    tanh_state = tanh(fma(forget_gate, state, input_gate * candidate))
    d_state = fma(d_output * output_gate, 1 - tanh_state * tanh_state, d_state)
    d_gates = [
        d_state * candidate * input_gate * (1 - input_gate),
        d_state * state * forget_gate * (1 - forget_gate),
        d_state * input_gate * (1 - candidate * candidate),
        d_output * tanh_state * output_gate * (1 - output_gate),
    ]
    return d_gates, flush_to_zero(d_state * forget_gate)


def _activate_rnn_gate(gate: int, total: Value) -> Value:
    return tanh(total)


def _compute_rnn_step(gates: list[Value], state: Value) -> ValuePair:
    return state, gates[0]


def _compute_rnn_gradients(
    gates: list[Value], state: Value, d_state: Value, d_output: Value
) -> tuple[list[Value], Value]:
    return [d_output * (1 - gates[0] * gates[0])], d_state


class RecurrentCell(NamedTuple):
    """A cell's formulas. `forward` maps the activated gates and state to a new state and output."""

    gate_count: int
    activate_gate: Callable[[int, Value], Value]
    forward: Callable[[list[Value], Value], ValuePair]
    backward: _BackwardStep


LSTM_CELL = RecurrentCell(4, _activate_lstm_gate, _compute_lstm_step, _compute_lstm_gradients)
RNN_CELL = RecurrentCell(1, _activate_rnn_gate, _compute_rnn_step, _compute_rnn_gradients)


class Activations(NamedTuple):
    """The values that the backward pass needs, with shape (step, sequence, channel).

    `operands` holds `[h, x]`. It and `states` have one more step than `gates`.
    """

    operands: FloatArray
    states: FloatArray
    gates: FloatArray


class RecurrentWeights:
    """A layer's weights, packed on first use, and outside the memory pool if `persistent`."""

    def __init__(
        self, weight: FloatArray, bias: FloatArray, hidden_size: int, persistent: bool
    ) -> None:
        self.weight, self.bias, self.hidden_size = weight, bias, hidden_size
        self._pack_matrix = partial(
            pack_matrix, allocate=allocate_aligned if persistent else allocate_array
        )

    @cached_property
    def combined_matrix(self) -> PackedMatrix:
        return self._pack_matrix(self.weight)

    @cached_property
    def split_matrices(self) -> tuple[PackedMatrix, PackedMatrix]:
        """The recurrent weights and the input weights."""
        return self._pack_matrix(self.weight[: self.hidden_size]), self._pack_matrix(
            self.weight[self.hidden_size :]
        )


def run_forward(
    cell: RecurrentCell,
    x: FloatArray,
    weights: RecurrentWeights,
    return_sequences: bool,
    training: bool,
) -> tuple[FloatArray, Activations]:
    """Run `x` (N, T, C) from a zero state. The activations cover every step only if `training`."""
    (batch_size, step_count, input_size), hidden_size, bias = (
        x.shape,
        weights.hidden_size,
        weights.bias,
    )
    dtype, column_count, worker_count = bias.dtype, bias.size, get_worker_count()
    splits_units = (
        hidden_size * bias.nbytes >= _MIN_SPLIT_BYTES
        and batch_size <= _MAX_SPLIT_SEQUENCES
        and not training
    )
    if splits_units:
        weight, input_size = weights.split_matrices[0], 0
        bias = matmul(x, weights.split_matrices[1], bias)
        task_units = round_up(ceil_divide(hidden_size, worker_count), 8 * get_lane_count(dtype))
        task_sequences, task_steps, tasks_per_barrier = (
            batch_size,
            1,
            ceil_divide(hidden_size, task_units),
        )
    else:
        weight, task_units, task_sequences = (
            weights.combined_matrix,
            hidden_size,
            _compute_sequences_per_task(batch_size),
        )
        task_steps, tasks_per_barrier = step_count, ceil_divide(batch_size, task_sequences)
    out = allocate_array(
        (batch_size, step_count, hidden_size) if return_sequences else (batch_size, hidden_size),
        dtype,
    )
    slot_count, stride = (
        step_count + 1 if training else 2,
        compute_padded_stride(column_count, dtype),
    )
    activations = Activations(
        allocate_array((slot_count, batch_size, hidden_size + input_size), dtype),
        allocate_array((slot_count, batch_size, hidden_size), dtype),
        allocate_array((step_count * training, batch_size, column_count), dtype),
    )
    _make_forward_kernel(cell)(
        tasks_per_barrier * step_count // task_steps,
        (x.ravel(), bias.ravel(), out.ravel()),
        tuple([array.ravel() for array in activations]),
        weight[:2],
        (
            batch_size,
            step_count,
            input_size,
            hidden_size,
            stride,
            int(return_sequences),
            int(training),
        ),
        (task_sequences, task_units, task_steps, tasks_per_barrier, splits_units),
        get_scratch_buffer((task_sequences + ROW_PADDING) * stride, dtype),
        tasks_per_barrier=tasks_per_barrier,
    )
    return out, activations


def run_backward(
    cell: RecurrentCell,
    gradient: FloatArray,
    activations: Activations,
    weight: FloatArray,
    needs_input_gradient: bool,
) -> FloatArray:
    """Overwrite `activations.gates` with their gradients, and return the input gradient.

    The result is empty unless `needs_input_gradient` is true.
    """
    (step_count, batch_size, _), hidden_size, dtype = (
        activations.gates.shape,
        activations.states.shape[2],
        weight.dtype,
    )
    if gradient.shape not in ((batch_size, hidden_size), (batch_size, step_count, hidden_size)):
        raise ValueError(
            f"gradient must have shape {(batch_size, hidden_size)} or "
            f"{(batch_size, step_count, hidden_size)}, but got {gradient.shape}."
        )
    input_size = len(weight) - hidden_size
    out = allocate_array((batch_size, step_count, input_size if needs_input_gradient else 0), dtype)
    column_count = hidden_size + out.shape[2]
    task_sequences, stride = (
        _compute_sequences_per_task(batch_size),
        compute_padded_stride(column_count, dtype),
    )
    _make_backward_kernel(cell.gate_count, cell.backward)(
        ceil_divide(batch_size, task_sequences),
        (
            np.asarray(gradient, dtype).ravel(),
            out.ravel(),
            activations.states.ravel(),
            activations.gates.ravel(),
        ),
        pack_matrix(weight[:column_count].T)[:2],
        (
            batch_size,
            step_count,
            out.shape[2],
            hidden_size,
            task_sequences,
            stride,
            gradient.ndim - 2,
        ),
        get_scratch_buffer((task_sequences + ROW_PADDING) * stride, dtype),
    )
    return out


def _compute_sequences_per_task(batch_size: int) -> int:
    count = ceil_divide(
        batch_size, round_up(ceil_divide(batch_size, _MAX_SEQUENCES_PER_TASK), get_worker_count())
    )
    return round_up(count, 4) if count > 1 else 1


@cache
def _make_forward_kernel(cell: RecurrentCell) -> ParallelKernel:
    gate_count, activate_gate, forward, _ = cell

    @trace_tasks
    def run_forward_steps(
        task: Value,
        worker_index: Value,
        arrays: tuple[Pointer, ...],
        activations: tuple[Pointer, ...],
        weight: StridedBuffer,
        sizes: Values,
        plan: Values,
        scratch_buffer: StridedBuffer,
    ) -> None:
        (x, bias, out), dtype = arrays, arrays[0].dtype
        batch_size, step_count, input_size, hidden_size, stride, return_sequences, training = sizes
        task_sequences, task_units, task_steps, tasks_per_barrier, splits_units = plan
        lane_count = get_lane_count(dtype)
        start, stop = get_task_range(where(splits_units, 0, task), task_sequences, batch_size)
        unit_start, unit_stop = get_task_range(
            where(splits_units, task % tasks_per_barrier, 0), task_units, hidden_size
        )
        operands, states = (
            Strided(activations[0], hidden_size + input_size),
            Strided(activations[1], hidden_size),
        )
        gates, panels = Strided(activations[2], gate_count * hidden_size), Strided(*weight)
        sums = Strided(Strided(*scratch_buffer)(worker_index), stride)
        segment_count = where(splits_units, gate_count, task * 0 + 1)

        with if_then(task < tasks_per_barrier):
            clear_elements(operands(start), (stop - start) * operands.stride)
            clear_elements(states(start), (stop - start) * hidden_size)
        for t in loop(*get_task_range(task // tasks_per_barrier, task_steps, step_count)):
            row, next_row = (
                where(training != 0, slot, slot & 1) * batch_size for slot in (t, t + 1)
            )
            for n in loop(start, stop):
                copy_elements(
                    x + (n * step_count + t) * input_size,
                    operands(row + n) + hidden_size,
                    input_size,
                )
            for segment in loop(0, segment_count):
                # Reverse the order at each step, so that it starts with weights still in the cache.
                segment = where(t & 1 == 0, segment, segment_count - 1 - segment)
                panel_start = (segment * hidden_size + unit_start) // lane_count
                panel_stop = ceil_divide(
                    where(splits_units, segment * hidden_size + unit_stop, gates.stride), lane_count
                )
                right = Strided(panels(panel_start), panels.stride)
                multiply_panels(
                    _make_row_getter(operands, row + start, row + stop),
                    right,
                    Strided(sums.start + panel_start * lane_count, stride),
                    (stop - start, operands.stride, panel_stop - panel_start),
                    prefetcher=make_panel_prefetcher(right),
                )
            # Short separate loops let the processor overlap their long dependency chains.
            for n in loop(start, stop):
                totals = Strided(sums(n - start) + unit_start, hidden_size)
                biases = Strided(
                    bias + where(splits_units, (n * step_count + t) * gates.stride, 0) + unit_start,
                    hidden_size,
                )
                activated = Strided(where(training != 0, gates(row + n), totals.start), hidden_size)
                for gate in range(gate_count):
                    for span in iter_spans(unit_stop - unit_start, dtype, interleave=4):
                        total = span.load(totals(gate)) + span.load(biases(gate))
                        span.store(activated(gate), activate_gate(gate, total))
                for span in iter_spans(unit_stop - unit_start, dtype, interleave=4):
                    values = [span.load(activated(gate)) for gate in range(gate_count)]
                    state, output = forward(values, span.load(states(row + n) + unit_start))
                    span.store(states(next_row + n) + unit_start, state)
                    span.store(operands(next_row + n) + unit_start, output)
                    span.store(
                        out
                        + _get_output_row(n, t, step_count, return_sequences) * hidden_size
                        + unit_start,
                        output,
                    )

    return run_forward_steps


def _make_row_getter(matrix: Strided, start: Value, stop: Value) -> Callable[[Value], Pointer]:
    """Return rows `start` to `stop` of `matrix` as a left operand, padded with the last row."""
    return lambda i: matrix(minimum(start + i, stop - 1))


def _get_output_row(n: Value, t: Value, step_count: Value, return_sequences: Value) -> Value:
    return n + return_sequences * (n * (step_count - 1) + t)


@cache
def _make_backward_kernel(gate_count: int, backward: _BackwardStep) -> ParallelKernel:
    @trace_tasks
    def run_backward_steps(
        task: Value,
        worker_index: Value,
        arrays: tuple[Pointer, ...],
        weight: StridedBuffer,
        plan: Values,
        scratch_buffer: StridedBuffer,
    ) -> None:
        (gradient, out), dtype = arrays[:2], arrays[0].dtype
        (
            batch_size,
            step_count,
            input_size,
            hidden_size,
            task_sequences,
            stride,
            return_sequences,
        ) = plan
        start, stop = get_task_range(task, task_sequences, batch_size)
        states, gates = (
            Strided(arrays[2], hidden_size),
            Strided(arrays[3], gate_count * hidden_size),
        )
        d_operands, panels = (
            Strided(Strided(*scratch_buffer)(worker_index), stride),
            Strided(*weight),
        )
        # The final state is no longer needed, so its memory holds the state gradient.
        d_states = Strided(states(step_count * batch_size), hidden_size)
        shape = (
            stop - start,
            gates.stride,
            ceil_divide(hidden_size + input_size, get_lane_count(dtype)),
        )

        clear_elements(d_operands.start, (stop - start) * stride)
        clear_elements(d_states(start), (stop - start) * hidden_size)
        for iteration in loop(0, step_count):
            t = step_count - 1 - iteration
            for n in loop(start, stop):
                gate_arrays = [
                    gates(t * batch_size + n) + gate * hidden_size for gate in range(gate_count)
                ]
                for span in iter_spans(hidden_size, dtype):
                    d_output = Variable(span.load(d_operands(n - start)))
                    with if_then((return_sequences != 0) | (iteration == 0)):
                        row = _get_output_row(n, t, step_count, return_sequences)
                        d_output.value += span.load(gradient + row * hidden_size)
                    state, d_state = span.load(states(t * batch_size + n)), span.load(d_states(n))
                    d_gates, d_previous_state = backward(
                        list(map(span.load, gate_arrays)), state, d_state, d_output.value
                    )
                    span.store(d_states(n), d_previous_state)
                    for target, d_gate in zip(gate_arrays, d_gates, strict=True):
                        span.store(target, flush_to_zero(d_gate))
            d_gate_rows = _make_row_getter(gates, t * batch_size + start, t * batch_size + stop)
            multiply_panels(
                d_gate_rows, panels, d_operands, shape, prefetcher=make_panel_prefetcher(panels)
            )
            for n in loop(start, stop):
                copy_elements(
                    d_operands(n - start) + hidden_size,
                    out + (n * step_count + t) * input_size,
                    input_size,
                )

    return run_backward_steps
