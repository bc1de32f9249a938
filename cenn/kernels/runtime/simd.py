"""Explicit SIMD, written as ordinary Python.

A `@traced` function runs once, while its caller compiles, on `Value`s that emit LLVM instructions.
Python loops and lists are unrolled into registers. `for_range`, `if_then` and `Variable` are the
run-time counterparts. Arrays are passed as flat `Pointer`s, with no bounds checks::

    @traced
    def scale_array(source, factor, out, count):
        width = get_lane_count(source.dtype)
        for offset in for_range(0, count, width):
            mask = make_prefix_mask(count - offset, width)
            out.store(offset, source.load(offset, width, mask) * factor, mask)

A Python number takes the dtype of the other operand, so float32 stays float32. Operations are never
reordered, and are fused only by `fma`, so a result does not depend on the vector width.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, overload

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from cenn.kernels.runtime.buffers import CACHE_LINE
from cenn.typing import DType

_TRIPLE, _, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_CPU_FEATURES, _IS_ARM = set(_FEATURE_LIST.split(",")), _TRIPLE.startswith(("aarch64", "arm64"))
VECTOR_BYTES = (
    64 if "+avx512f" in _CPU_FEATURES else 32 if _CPU_FEATURES & {"+avx", "+avx2"} else 16
)
VECTOR_REGISTERS = 32 if "+avx512f" in _CPU_FEATURES or _IS_ARM else 16

_INT64, _INT32 = ir.IntType(64), ir.IntType(32)
_DTYPES = {
    "float": "f4",
    "double": "f8",
    "i1": "?",
    "i8": "u1",
    "i16": "u2",
    "i32": "i4",
    "i64": "i8",
}
_tracing = threading.local()

# An integer that is known either at run time or while tracing: an offset, a count or a stride.
type Index = Value | int
# An argument of traced arithmetic. A plain number takes the dtype of the other operand.
type Operand = Value | float | np.float32 | np.int32 | np.int64
# A traced mask, or the result of comparing two plain numbers.
type Condition = Value | bool | np.bool
# What a traced function receives for one argument of its caller.
type TracedArgument = Value | Pointer | tuple[TracedArgument, ...] | None


class TracedFunction(Protocol):
    """A traced function as kernels call it: with arrays for `Pointer`s and numbers for `Value`s."""

    def __call__(self, *arguments: object) -> None: ...


def get_lane_count(dtype: DTypeLike) -> int:
    """Return the number of `dtype` elements in one of the host's vector registers."""
    return VECTOR_BYTES // np.dtype(dtype).itemsize


def traced[**P](
    function: Callable[P, None], target_intrinsic: Callable = intrinsic
) -> TracedFunction:
    """Make `function`, which returns nothing, callable from kernels."""

    def type_intrinsic(
        typing_context: Context, *argument_types: types.Type
    ) -> tuple[Signature, Callable]:
        def generate_code(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: Sequence[ir.Value],
        ) -> None:
            unpacked = cgutils.unpack_tuple(builder, values[0])
            trace_function(function, context, builder, argument_types, unpacked)

        return types.void(types.StarArgTuple.from_types(argument_types)), generate_code

    type_intrinsic.__name__ = function.__name__
    traced_function = target_intrinsic(type_intrinsic)
    traced_function.__wrapped__ = function
    return traced_function


def trace_function(
    function: Callable,
    context: BaseContext,
    builder: ir.IRBuilder,
    argument_types: Sequence[types.Type],
    values: Sequence[ir.Value],
) -> None:
    """Emit the instructions of `function` for the LLVM `values` of Numba `argument_types`."""

    def wrap_argument(numba_type: types.Type, value: ir.Value) -> TracedArgument:
        if isinstance(numba_type, types.BaseTuple):
            return tuple(
                map(wrap_argument, numba_type, cgutils.unpack_tuple(builder, value), strict=False)
            )
        if isinstance(numba_type, types.Array):
            return Pointer(context.make_array(numba_type)(context, builder, value).data)
        if isinstance(numba_type, types.CPointer):
            return Pointer(value)
        return None if isinstance(numba_type, types.NoneType) else Value(value)

    _tracing.builder = builder
    # Without this attribute, LLVM splits each 512-bit vector in two on Intel processors.
    if VECTOR_BYTES == 64 and builder.module.triple == _TRIPLE:
        set.add(builder.function.attributes, '"min-legal-vector-width"="512"')
    function(*map(wrap_argument, argument_types, values, strict=False))


def _make_operator(
    float_operation: str | None, integer_operation: str, reflected: bool = False
) -> Callable[[Value, Operand], Value]:
    def apply_operator(self: Value, other: Operand) -> Value:
        operands = _promote_operands(other, self) if reflected else _promote_operands(self, other)
        name = float_operation if _is_float(operands[0].type) else integer_operation
        return Value(getattr(_tracing.builder, str(name))(*operands))

    return apply_operator


def _make_comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply_operator(self: Value, other: Operand) -> Value:
        left, right = _promote_operands(self, other)
        builder = _tracing.builder
        float_operation = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return Value(
            (float_operation if _is_float(left.type) else builder.icmp_signed)(symbol, left, right)
        )

    return apply_operator


class Value:
    """A scalar or vector whose value is known only at run time."""

    __array_ufunc__ = None  # Makes NumPy scalars defer to this class's reflected operators.

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm

    __add__ = __radd__ = _make_operator("fadd", "add")
    __mul__ = __rmul__ = _make_operator("fmul", "mul")
    __sub__, __rsub__ = _make_operator("fsub", "sub"), _make_operator("fsub", "sub", reflected=True)
    __truediv__ = _make_operator("fdiv", "sdiv")
    __rtruediv__ = _make_operator("fdiv", "sdiv", reflected=True)
    __floordiv__, __mod__ = _make_operator(None, "sdiv"), _make_operator(None, "srem")
    __and__ = _make_operator(None, "and_")
    __or__ = _make_operator(None, "or_")
    __xor__ = _make_operator(None, "xor")
    __lshift__, __rshift__ = _make_operator(None, "shl"), _make_operator(None, "lshr")
    __lt__, __le__ = _make_comparison("<"), _make_comparison("<=")
    __gt__, __ge__ = _make_comparison(">"), _make_comparison(">=")
    __eq__, __ne__ = _make_comparison("=="), _make_comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        # Clear the sign bit, because NVIDIA's compiler does not support llvm.fabs.
        integer_dtype = np.dtype(f"i{self.dtype.itemsize}")
        return (self.view(integer_dtype) & np.iinfo(integer_dtype).max).view(self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("A traced Value cannot be converted to bool. Use `where` or `if_then`.")

    @property
    def dtype(self) -> DType:
        return np.dtype(_DTYPES[str(_get_element_type(self.llvm.type))])

    @property
    def width(self) -> int:
        return getattr(self.llvm.type, "count", 1)

    def astype(self, dtype: DTypeLike) -> Value:
        """Convert each lane to `dtype`. Masks and 8-bit and 16-bit integers are unsigned."""
        source, target = self.dtype, np.dtype(dtype)
        is_signed = source.kind == "i"
        widens = target.itemsize > source.itemsize or source.kind == "b"
        if source.kind == "f":
            name = "fptosi" if target.kind != "f" else "fpext" if widens else "fptrunc"
        elif target.kind == "f":
            name = "sitofp" if is_signed else "uitofp"
        else:
            name = "trunc" if not widens else "sext" if is_signed else "zext"
        return Value(
            getattr(_tracing.builder, name)(self.llvm, _make_llvm_type(target, self.width))
        )

    def view(self, dtype: DTypeLike) -> Value:
        """Reinterpret the bits as `dtype`, which must have the same item size."""
        return Value(_tracing.builder.bitcast(self.llvm, _make_llvm_type(dtype, self.width)))

    def pack_mask(self) -> Value:
        """Pack a 64-lane mask into one integer, with lane 0 as the least significant bit."""
        return Value(_tracing.builder.bitcast(self.llvm, _INT64))

    def shuffle(self, other: Value, indices: list[int]) -> Value:
        """Select the lanes at `indices` from the concatenation of this vector and `other`."""
        mask = ir.Constant(ir.VectorType(_INT32, len(indices)), indices)
        return Value(_tracing.builder.shuffle_vector(self.llvm, other.llvm, mask))

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce the lanes to a scalar by applying `combine` pairwise."""
        if self.width == 1:
            return self
        if self.width == 2:
            first, second = (_tracing.builder.extract_element(self.llvm, _INT32(i)) for i in (0, 1))
            return combine(Value(first), Value(second))
        lanes, half = list(range(self.width)), self.width // 2
        halves = self.shuffle(self, lanes[:half]), self.shuffle(self, lanes[half:])
        return combine(*halves).reduce(combine)


class Pointer:
    """A pointer into an array. Offsets are in elements."""

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm
        self.dtype = np.dtype(_DTYPES[str(llvm.type.pointee)])

    @classmethod
    def from_address(cls, address: Value, dtype: DTypeLike) -> Pointer:
        return cls(_tracing.builder.inttoptr(address.llvm, _make_llvm_type(dtype, 1).as_pointer()))

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(
            _tracing.builder.gep(self.llvm, [_convert_operand(offset, _INT64)], inbounds=True)
        )

    def __getitem__(self, offset: Index) -> Value:
        return self.load(offset, 1)

    def __setitem__(self, offset: Index, value: Operand) -> None:
        self.store(offset, value)

    def load(self, offset: Index, width: int, mask: Value | None = None) -> Value:
        """Load `width` elements from `offset`. Lanes that `mask` disables are 0 and not read."""
        llvm_type = _make_llvm_type(self.dtype, width)
        address = _tracing.builder.bitcast((self + offset).llvm, llvm_type.as_pointer())
        if mask is None:
            return Value(_tracing.builder.load(address, align=self.dtype.itemsize))
        operands = [address, _INT32(self.dtype.itemsize), mask.llvm, ir.Constant(llvm_type, None)]
        return Value(
            _emit_call(
                f"llvm.masked.load.{_get_intrinsic_suffix(llvm_type)}.p0", llvm_type, operands
            )
        )

    def store(self, offset: Index, value: Operand, mask: Value | None = None) -> None:
        """Store a scalar or vector `value` at `offset`. A `mask` is slow on some processors."""
        llvm_type = _make_llvm_type(self.dtype, getattr(value, "width", 1))
        address = _tracing.builder.bitcast((self + offset).llvm, llvm_type.as_pointer())
        if mask is None:
            _tracing.builder.store(
                _convert_operand(value, llvm_type), address, align=self.dtype.itemsize
            )
        else:
            operands = [
                _convert_operand(value, llvm_type),
                address,
                _INT32(self.dtype.itemsize),
                mask.llvm,
            ]
            _emit_call(
                f"llvm.masked.store.{_get_intrinsic_suffix(llvm_type)}.p0", ir.VoidType(), operands
            )

    def prefetch(self, offset: Index, level: int = 1) -> None:
        """Prefetch the element at `offset` into cache `level`. An invalid address is harmless."""
        address = _tracing.builder.gep(self.llvm, [_convert_operand(offset, _INT64)])
        address = _tracing.builder.bitcast(address, ir.IntType(8).as_pointer())
        hints = [_INT32(0), _INT32(4 - level), _INT32(1)]  # Read access, locality, data cache.
        _emit_call("llvm.prefetch.p0", ir.VoidType(), [address, *hints])

    def prefetch_range(self, offset: Index, count: Index) -> None:
        """Prefetch `count` elements from `offset` into the L2 cache, for a later block of work."""
        for index in for_range(offset, offset + count, CACHE_LINE // self.dtype.itemsize, unroll=1):
            self.prefetch(index, level=2)


class Variable:
    """A value that a run-time loop or branch can reassign. LLVM promotes it to a register."""

    def __init__(self, initial: Value) -> None:
        self._slot = cgutils.alloca_once_value(_tracing.builder, initial.llvm)

    @property
    def value(self) -> Value:
        return Value(_tracing.builder.load(self._slot))

    @value.setter
    def value(self, new_value: Operand) -> None:
        _tracing.builder.store(_convert_operand(new_value, self._slot.type.pointee), self._slot)


def for_range(
    start: Index, stop: Index, step: Index = 1, *, unroll: int | None = None
) -> Iterator[Value]:
    """Emit a run-time loop over `range(start, stop, step)`, where `step` is positive.

    The body is traced once, so it must not `break`. `unroll` overrides LLVM's unroll count, because
    aggressive unrolling slows both short loops and compilation.
    """
    builder = _tracing.builder
    bounds = (_convert_operand(bound, _INT64) for bound in (start, stop, step))
    with cgutils.for_range_slice(builder, *bounds) as (index, _):
        yield Value(index)
        last_block = builder.block
    if unroll:
        hints = [["llvm.loop.unroll.count", _INT32(unroll)], ["llvm.loop.isvectorized", _INT32(1)]]
        nodes = [builder.module.add_metadata(hint) for hint in hints]
        loop_id = ir.MDValue(builder.module, nodes, str(len(builder.module.metadata)))
        loop_id.operands = (loop_id, *nodes)  # LLVM requires a loop ID to reference itself.
        last_block.terminator.set_metadata("llvm.loop", loop_id)


@contextmanager
def if_then(condition: Value) -> Iterator[None]:
    """Emit a run-time branch that executes the `with` block if `condition` is true."""
    with _tracing.builder.if_then(condition.llvm):
        yield


def pin_registers(*vectors: Value) -> None:
    """Force LLVM to compute `vectors` before any subsequent load. This emits no instruction."""
    llvm_type = ir.FunctionType(ir.VoidType(), [vector.llvm.type for vector in vectors])
    registers = ",".join(("w" if _IS_ARM else "v") * len(vectors))
    _tracing.builder.asm(
        llvm_type, "", registers, [vector.llvm for vector in vectors], side_effect=True
    )


def align_stack() -> None:
    """Align the stack frame for vectors. LLVM otherwise spills them across cache lines."""
    builder = _tracing.builder
    slot = cgutils.alloca_once(builder, ir.IntType(8))
    slot.align = VECTOR_BYTES
    builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], side_effect=True)


def full(value: Operand, dtype: DTypeLike, width: int = 1) -> Value:
    """Return a vector of `width` lanes of `dtype`, each set to `value`."""
    return Value(_convert_operand(value, _make_llvm_type(dtype, width)))


def make_constant_vector(numbers: Sequence[int], dtype: DTypeLike) -> Value:
    """Return a vector of `dtype` whose lanes are the constants `numbers`."""
    return Value(ir.Constant(_make_llvm_type(dtype, len(numbers)), list(map(int, numbers))))


def make_prefix_mask(count: Index, width: int) -> Value:
    """Return a mask of `width` lanes, of which the first `count` are true."""
    return make_constant_vector(range(width), "i4") < full(count, "i4")


# These also accept NumPy arrays and scalars, so that a formula written with them runs untraced.
# The annotations describe the traced use.


@overload
def where(condition: Condition, if_true: Operand, if_false: Operand) -> Value: ...
@overload
def where(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer: ...
def where(condition: Condition, if_true: Operand | Pointer, if_false: Operand | Pointer) -> object:
    if not isinstance(condition, Value):
        return np.where(condition, if_true, if_false)[()]  # type: ignore[arg-type, misc]
    if isinstance(if_true, Pointer) and isinstance(if_false, Pointer):
        return Pointer(_tracing.builder.select(condition.llvm, if_true.llvm, if_false.llvm))
    branches = _promote_operands(if_true, if_false, width=condition.width)  # type: ignore[arg-type]
    return Value(_tracing.builder.select(condition.llvm, *branches))


def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    """Return `left * right + addend`, as a fused multiply-add if the processor supports it."""
    if not any(isinstance(operand, Value) for operand in (left, right, addend)):
        return left * right + addend  # type: ignore[return-value]
    return _call_math_intrinsic("llvm.fmuladd", left, right, addend)


def minimum(value: Operand, limit: Operand) -> Value:
    """Return the smaller of `value` and `limit`. NaN in `value` is propagated."""
    return where(limit < value, limit, value)


def maximum(value: Operand, limit: Operand) -> Value:
    """Return the larger of `value` and `limit`. NaN in `value` is propagated."""
    return where(limit > value, limit, value)


def clip(value: Operand, low: Operand, high: Operand) -> Value:
    return minimum(maximum(value, low), high)


def sqrt(value: Value) -> Value:
    return _call_math_intrinsic("llvm.sqrt", value) if isinstance(value, Value) else np.sqrt(value)


def exp(value: Value) -> Value:
    """Return e**`value` to within rounding error, clipping `value` so that the result is normal."""
    return _compute_exp_plus(value, 0) if isinstance(value, Value) else np.exp(value)


def tanh(value: Value) -> Value:
    if not isinstance(value, Value):
        return np.tanh(value)
    expm1 = _compute_exp_plus(value + value, -1)
    return expm1 / (expm1 + 2)


def _compute_exp_plus(value: Value, addend: int) -> Value:
    """Return `exp(value) + addend`, without cancellation when `value` is near 0.

    The exponential is evaluated as 2**n * exp(r), with |r| <= ln(2) / 2.
    """
    info, integer_dtype = np.finfo(value.dtype), f"i{value.dtype.itemsize}"
    max_argument = (info.maxexp - 3) * math.log(2)
    value = clip(value, -max_argument, max_argument)
    # Adding this constant rounds to an integer n, with the exponent of 2**n in the low bits.
    rounding_constant = 1.5 * 2**info.nmant + info.maxexp - 1
    shifted = fma(value, 1 / math.log(2), rounding_constant)
    exponent = shifted - rounding_constant
    scale = (shifted.view(integer_dtype) << info.nmant).view(value.dtype)
    # ln(2) is split in two parts. The first has few enough bits that its product is exact.
    remainder = fma(exponent, 2.1219444005469058e-4, fma(exponent, -0.693359375, value))
    degree = 7 if info.bits == 32 else 13
    series: Operand = 1 / math.factorial(degree)
    for order in range(degree - 1, 0, -1):
        series = fma(series, remainder, 1 / math.factorial(order))
    return fma(series * remainder, scale, scale + addend if addend else scale)


def _get_element_type(llvm_type: ir.Type) -> ir.Type:
    return getattr(llvm_type, "element", llvm_type)


def _is_float(llvm_type: ir.Type) -> bool:
    return not isinstance(_get_element_type(llvm_type), ir.IntType)


def _make_llvm_type(dtype: DTypeLike, width: int) -> ir.Type:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return element if width == 1 else ir.VectorType(element, width)


def _convert_operand(operand: Operand, llvm_type: ir.Type) -> ir.Value:
    """Convert `operand` to an LLVM value of `llvm_type`, broadcasting a scalar to all lanes."""
    element, width = _get_element_type(llvm_type), getattr(llvm_type, "count", 1)
    if not isinstance(operand, Value):
        number = ir.Constant(element, float(operand) if _is_float(llvm_type) else int(operand))
        return number if width == 1 else ir.Constant(llvm_type, [number] * width)
    if _get_element_type(operand.llvm.type) != element:
        operand = operand.astype(_DTYPES[str(element)])
    if operand.width == width:
        return operand.llvm
    first = Value(
        _tracing.builder.insert_element(ir.Constant(llvm_type, None), operand.llvm, _INT32(0))
    )
    return first.shuffle(first, [0] * width).llvm


def _promote_operands(*operands: Operand, width: int = 1) -> list[ir.Value]:
    """Convert `operands` to a common type with at least `width` lanes.

    The dtype is chosen by precedence: floats over integers, then more lanes, then larger item size.
    """
    values = [operand for operand in operands if isinstance(operand, Value)]
    dominant = max(
        values, key=lambda value: (value.dtype.kind == "f", value.width, value.dtype.itemsize)
    )
    llvm_type = _make_llvm_type(dominant.dtype, max(width, *(value.width for value in values)))
    return [_convert_operand(operand, llvm_type) for operand in operands]


def _get_intrinsic_suffix(llvm_type: ir.Type) -> str:
    name = _get_element_type(llvm_type).intrinsic_name
    return f"v{llvm_type.count}{name}" if isinstance(llvm_type, ir.VectorType) else name


def _emit_call(name: str, return_type: ir.Type, operands: list[ir.Value]) -> ir.Value:
    llvm_type = ir.FunctionType(return_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(_tracing.builder.module, llvm_type, name)
    return _tracing.builder.call(function, operands)


def _call_math_intrinsic(name: str, *operands: Operand) -> Value:
    promoted = _promote_operands(*operands)
    return Value(
        _emit_call(f"{name}.{_get_intrinsic_suffix(promoted[0].type)}", promoted[0].type, promoted)
    )
