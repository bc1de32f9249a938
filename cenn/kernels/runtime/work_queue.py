"""The compiled half of the thread team: a shared board where a job is posted and claimed.

Each seat has its own slot, with a run of the tasks. So threads do not fight over a cache line, and
each gets the rows that it had last time. One that has emptied its slot helps with the others.

A slot's ticket packs the number of seats with the range of unclaimed tasks, so that one atomic swap
claims a task. The job is read only after a claim, while its caller is sure to be waiting.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cenn.kernels.runtime.jit import inner_kernel, kernel
from cenn.typing import IntArray

MAX_WORKERS = 1024
TICKET, FUNCTION, ARGUMENTS, FIRST_TASK, UNFINISHED, _SLOT_SIZE = 0, 1, 2, 3, 4, 16
YIELD_FUNCTION = MAX_WORKERS * _SLOT_SIZE
QUEUE_SIZE = YIELD_FUNCTION + 1
TASK_COUNT, TASKS_PER_BARRIER, _NOTED_ARGUMENTS, CALL_RECORD_SIZE = (
    0,
    2,
    4,
    160,
)  # a note has FUNCTION too

_TASK_BITS = 24
_MOST_TASKS = (1 << _TASK_BITS) - 1
_WORD = ir.IntType(64)

# A kernel `(board, seats, count, wave, arguments)` that runs a job.
type Launcher = Callable[[IntArray, int, int, int, tuple], None]


def make_launcher(task: Callable, emit: Callable) -> Launcher:
    """A kernel `(board, seats, count, wave, arguments)` that runs `task` for every index.

    With no seats, it only writes a note of the call in place of the board.
    `emit(task, context, builder, types, values)` writes the instructions for one task.
    """

    def package(typing_context: Any, board: Any, to_board: Any, arguments: Any) -> Any:
        """The addresses of a C entry to the task, and of a copy of its arguments."""

        def generate(context: Any, builder: Any, own_signature: Any, values: Any) -> Any:
            note, is_noted, given = values
            entry_type = ir.FunctionType(ir.VoidType(), [_WORD] * 3)
            entry = ir.Function(builder.module, entry_type, "entry")
            entry.linkage = "internal"
            inside = ir.IRBuilder(entry.append_basic_block())
            index, seat, address = entry.args
            packed = inside.load(inside.inttoptr(address, given.type.as_pointer()))
            kinds = types.int64, types.int64, *arguments
            emit(task, context, inside, kinds, [index, seat, *cgutils.unpack_tuple(inside, packed)])
            inside.ret_void()
            copy = cgutils.alloca_once(builder, given.type)
            if context.get_abi_sizeof(given.type) > 8 * (CALL_RECORD_SIZE - _NOTED_ARGUMENTS):
                raise TypeError(f"{task.__name__} has too many arguments")
            words = context.make_array(board)(context, builder, note).data
            note = builder.gep(words, [_WORD(_NOTED_ARGUMENTS)])
            copy = builder.select(is_noted, builder.bitcast(note, copy.type), copy)
            builder.store(given, copy)
            addresses = [builder.ptrtoint(pointer, _WORD) for pointer in (entry, copy)]
            return context.make_tuple(builder, own_signature.return_type, addresses)

        return types.UniTuple(types.int64, 2)(board, to_board, arguments), generate

    packaged = intrinsic(package)

    def call(board: np.ndarray, seats: int, count: int, wave: int, arguments: tuple) -> None:
        entry, address = packaged(board, seats == 0, arguments)
        if seats:
            dispatch_tasks(board, seats, count, wave, entry, address)
        else:
            board[TASK_COUNT], board[TASKS_PER_BARRIER], board[FUNCTION] = count, wave, entry

    packaged.__wrapped__ = task  # the cache tells one call from another by what it wraps
    call.__name__ = task.__name__
    return kernel(call, _nrt=False)


def emit_kernel_call(task: Any, context: Any, builder: Any, kinds: tuple, values: list) -> None:
    """The `emit` for a task that is a kernel."""
    task.compile(kinds)
    compiled = task.overloads[kinds]
    context.add_linking_libs([compiled.library])
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)


def record_call(call: Any, count: int, wave: int, arguments: tuple) -> np.ndarray:
    """A `team_call`, written down for `play`."""
    note = np.zeros(CALL_RECORD_SIZE, np.int64)
    call(note, 0, count, wave, arguments)
    return note


@kernel(_nrt=False)
def replay_calls(
    board: np.ndarray, seats: int, count: int, wave: int, arguments: tuple[np.ndarray]
) -> None:
    """Make the calls that some notes describe, one after another."""
    for note in arguments[0]:
        address = np.int64(note.ctypes.data) + 8 * _NOTED_ARGUMENTS
        dispatch_tasks(
            board,
            min(seats, note[TASKS_PER_BARRIER]),
            note[TASK_COUNT],
            note[TASKS_PER_BARRIER],
            note[FUNCTION],
            address,
        )


@intrinsic
def call_address(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with a tuple of arguments."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), unpacked)

    return types.void(types.int64, arguments), generate


def _atomic(operation: Callable[..., Any]) -> Any:
    """An intrinsic `(board, slot, *operands)` from `operation(builder, pointer, *operands)`."""

    def typer(typing_context: Any, board: Any, slot: Any, *operands: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            data = context.make_array(board)(context, builder, values[0]).data
            pointer = builder.gep(data, [values[1]])
            return operation(builder, pointer, *cgutils.unpack_tuple(builder, values[2]))

        words = types.StarArgTuple.from_types([types.int64] * len(operands))
        return types.int64(board, types.int64, words), generate

    return intrinsic(typer)


_load = _atomic(lambda builder, pointer: builder.load_atomic(pointer, "acquire", 8))
_add = _atomic(lambda builder, pointer, step: builder.atomic_rmw("add", pointer, step, "acq_rel"))
_swap = _atomic(
    lambda builder, pointer, old, new: builder.extract_value(
        builder.cmpxchg(pointer, old, new, "acq_rel", "acquire"), 0
    )
)


@_atomic
def _put(builder: Any, pointer: Any, new: Any) -> Any:
    builder.store_atomic(new, pointer, "release", 8)
    return new


@kernel(_nrt=False)
def run_worker(board: np.ndarray, seat: int, patience: int) -> None:
    """Do tasks until the seat's slot has had none for `patience` looks in a row."""
    idle = 0
    while idle < patience:
        seats, low, high = _unpacked(_load(board, seat * _SLOT_SIZE + TICKET))
        if low < high:
            _work_round(board, seat, seats)
            idle = 0
        else:
            idle += 1
            call_address(board[YIELD_FUNCTION], ())


@inner_kernel
def dispatch_tasks(
    board: np.ndarray, seats: int, count: int, wave: int, entry: int, arguments: int
) -> None:
    """Post a job, work on it from seat 0, and wait for the tasks that others took."""
    if seats <= 1:
        for task in range(count):
            call_address(entry, (task, 0, arguments))
        return
    wave = min(wave, _MOST_TASKS)
    for first in range(0, count, wave):
        tasks = min(count - first, wave)
        busy = min(seats, tasks)
        for seat in range(busy):
            slot, start = seat * _SLOT_SIZE, seat * tasks // busy
            share = (seat + 1) * tasks // busy - start
            board[slot + FUNCTION], board[slot + ARGUMENTS] = entry, arguments
            board[slot + FIRST_TASK], board[slot + UNFINISHED] = first + start, share
            _put(board, slot + TICKET, busy << 2 * _TASK_BITS | share)
        _work_round(board, np.int64(0), busy)
        for seat in range(busy):
            while _load(board, seat * _SLOT_SIZE + UNFINISHED):
                call_address(board[YIELD_FUNCTION], ())


@inner_kernel
def _work_round(board: np.ndarray, seat: int, seats: int) -> None:
    """Empty the seat's own slot from its first task, and then each other slot from its last."""
    for turn in range(seats):
        slot = (seat + turn) % seats * _SLOT_SIZE
        while True:
            ticket = _load(board, slot + TICKET)
            allowed, low, high = _unpacked(ticket)
            if low >= high or seat >= allowed:  # by now this may be another job's ticket
                break
            task, rest = (high - 1, ticket - 1) if turn else (low, ticket + _MOST_TASKS + 1)
            if _swap(board, slot + TICKET, ticket, rest) == ticket:
                task += board[slot + FIRST_TASK]
                call_address(board[slot + FUNCTION], (task, seat, board[slot + ARGUMENTS]))
                _add(board, slot + UNFINISHED, -1)


@inner_kernel
def _unpacked(ticket: int) -> tuple[int, int, int]:
    return ticket >> 2 * _TASK_BITS, ticket >> _TASK_BITS & _MOST_TASKS, ticket & _MOST_TASKS
