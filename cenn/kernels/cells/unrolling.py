"""The choice between a kernel that is unrolled for one pattern, and one that loops over a table.

Unrolled code is faster, but each pattern must be compiled, and compiled code is never freed. So a
process unrolls its first patterns at once, within a fixed budget. Any other is unrolled when the
loop has lost as much time as compiling takes. Both kernels give the same bits.
"""

from collections.abc import Callable
from functools import lru_cache

from cenn.kernels.cells.equations import Offset, StencilPattern
from cenn.kernels.cells.term_tables import pack_pattern

# The loop is about a quarter slower, so it loses the time of compiling one small kernel (0.1 s) in
# this many multiplications. That time is the unit of cost.
_MULTIPLICATIONS_PER_COST = 5 * 10**9
_TERMS_PER_COST = 32  # The cost of compiling grows by 1 for this many terms.
# Beyond these term counts, the loop is as fast. Products also share neighbours in registers.
_MAX_FIRST_ORDER_TERMS, _MAX_SECOND_ORDER_TERMS = 128, 1000

_remaining_budget = 100.0  # This is enough for every template of the library.
_unrolled_addresses: dict[tuple[object, ...], int] = {}


class TieredKernel[*Arguments]:
    """The kernel `compile_kernel(pattern, is_skeleton, *arguments)`, for slabs with `strides`."""

    def __init__(
        self,
        compile_kernel: Callable[[StencilPattern, bool, *Arguments], int],
        pattern: StencilPattern,
        strides: Offset,
        *arguments: *Arguments,
    ) -> None:
        self._compile_kernel, self._pattern = compile_kernel, pattern
        self._arguments = arguments
        self._skeleton, self._table = pack_pattern(pattern, strides)
        self._key = compile_kernel, pattern, *arguments
        self._address = _unrolled_addresses.get(self._key)
        self._term_count = sum(layer.multiplication_count for layer in pattern.layers or [pattern])
        max_term_count = _MAX_SECOND_ORDER_TERMS if pattern.has_products else _MAX_FIRST_ORDER_TERMS
        self._can_unroll = self._term_count <= max_term_count * max(len(pattern.layers), 1)
        self._unpaid_cost = 1 + self._term_count / _TERMS_PER_COST

    def select_addresses(self, cell_count: int) -> tuple[int, int]:
        """Return the addresses of the code and of its table, to update `cell_count` cells.

        The table is valid for as long as this object exists.
        """
        global _remaining_budget
        if self._address is None and self._can_unroll:
            self._unpaid_cost -= cell_count * (self._term_count + 1) / _MULTIPLICATIONS_PER_COST
            if self._unpaid_cost <= _remaining_budget:
                _remaining_budget -= max(self._unpaid_cost, 0)
                self._address = self._compile_kernel(self._pattern, False, *self._arguments)
                _unrolled_addresses[self._key] = self._address
        if self._address is not None:
            return self._address, 0
        return self._compile_kernel(self._skeleton, True, *self._arguments), self._table.ctypes.data


# Runs with the same pattern share one object, so that their costs add up.
get_tiered_kernel = lru_cache(maxsize=1024)(TieredKernel)
