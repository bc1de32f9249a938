"""Run-time loops over the terms of a `StencilPattern`, as the alternative to unrolling them.

`pack_pattern` splits a pattern into a skeleton, which a kernel is compiled for, and a table of
integers, which the kernel reads. One kernel then serves every pattern with that skeleton, and its
size does not depend on the number of terms. It runs the same operations in the same order as the
unrolled kernel, so the two give the same bits.

A table starts with the index of each of its sections. Each layer has one section for its weights,
one for its terms, one for its state terms, and one for each difference term.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from cenn.kernels.cells.equations import (
    SHARED_X,
    ZERO_OFFSET,
    Offset,
    RuntimeSequence,
    StencilPattern,
    Term,
    Terms,
)
from cenn.kernels.runtime import simd
from cenn.kernels.runtime.simd import Pointer, Value
from cenn.typing import IntArray

FIRST_MAP_SLAB = SHARED_X + 2
# This many first-order terms in consecutive rows are one iteration, in which they share loads.
_COLUMN_LENGTH = 4
_COLUMN_MARKER = -1  # It replaces the factor count of such an entry.


def pack_pattern(pattern: StencilPattern, strides: Offset) -> tuple[StencilPattern, IntArray]:
    """Return the skeleton of `pattern`, and its table for slabs with `strides`."""
    sections, weight_start = [], 0
    for layer in pattern.layers or [pattern]:
        map_slabs = [0] * layer.weight_count
        for slab, index in enumerate(layer.mapped_indices, FIRST_MAP_SLAB):
            map_slabs[index] = slab
        sections.append([weight_start, *map_slabs])
        sections += [_pack_terms(terms, strides) for terms in (layer.terms, layer.state_terms)]
        sections += [_pack_offsets(term.offsets, strides) for term in layer.differences]
        weight_start += layer.weight_count
    starts = itertools.accumulate(map(len, sections[:-1]), initial=len(sections))
    return _make_skeleton(pattern), np.array([*starts, *itertools.chain(*sections)], np.int64)


def _make_skeleton(pattern: StencilPattern) -> StencilPattern:
    """Return `pattern` with placeholders for its offsets, and for its mapped indices."""
    return pattern._replace(
        terms=((ZERO_OFFSET, (ZERO_OFFSET,) * pattern.has_products),),
        differences=tuple(term._replace(offsets=()) for term in pattern.differences),
        mapped_indices=(0,) * bool(pattern.mapped_indices),
        layers=tuple(map(_make_skeleton, pattern.layers)),
        state_terms=(),
    )


def _pack_offsets(offsets: Sequence[Offset], strides: Offset) -> list[int]:
    return [len(offsets), *(z * strides[0] + y * strides[1] + x for z, y, x in offsets)]


def _pack_terms(terms: Terms, strides: Offset) -> list[int]:
    """Return the entry count, then for each entry its offset and the offsets of its factors."""
    entries, index = [], 0
    while index < len(terms):
        p, factor_offsets = terms[index]
        _, flat_offset = _pack_offsets([p], strides)
        if terms[index : index + _COLUMN_LENGTH] == _make_column(p):
            entries.append([flat_offset, _COLUMN_MARKER])
            index += _COLUMN_LENGTH
        else:
            entries.append([flat_offset, *_pack_offsets(factor_offsets, strides)])
            index += 1
    return [len(entries), *itertools.chain(*entries)]


def _make_column(top: Offset) -> Terms:
    return tuple(((top[0], top[1] + row, top[2]), ()) for row in range(_COLUMN_LENGTH))


def iter_sections(table: Pointer) -> Iterator[Pointer]:
    """Yield a pointer to each section of `table`, in order."""
    return (table + table[index] for index in itertools.count())


def bind_layer(
    skeleton: StencilPattern, sections: Iterator[Pointer], weights: Pointer, width: int
) -> tuple[StencilPattern, TabulatedWeights]:
    """Return one layer's pattern and weights, from the next `sections`, for `width` lanes."""
    weight_section = next(sections)
    terms = _TermSection(next(sections), skeleton.has_products, width)
    state_terms = _TermSection(next(sections), False, width)
    # The equations accept a `RuntimeSequence` wherever a pattern holds a tuple of terms or offsets.
    differences = tuple(
        term._replace(offsets=cast("tuple[Offset, ...]", _OffsetSection(next(sections), width)))
        for term in skeleton.differences
    )
    pattern = skeleton._replace(
        terms=cast("Terms", terms),
        state_terms=cast("Terms", state_terms if skeleton.shares_state else ()),
        differences=differences,
    )
    map_slabs = weight_section + 1 if skeleton.mapped_indices else None
    return pattern, TabulatedWeights(weights + weight_section[0], map_slabs)


@dataclass
class TabulatedWeights:
    """A layer's weights, with the slab of each one that varies per cell, and 0 for the others."""

    values: Pointer
    map_slabs: Pointer | None

    def iter_values(self, read_slab: Callable[[Value], Value]) -> Iterator[Value]:
        """Yield the weights by a run-time index, so that each iteration of a loop gets the next."""
        cursor = simd.Variable(simd.full(0, "i8"))

        def read_next_weight() -> Value:
            index = cursor.value
            cursor.value = index + 1
            if self.map_slabs is None:
                return self.values[index]
            slab = self.map_slabs[index]
            return simd.where(slab != 0, read_slab(slab), self.values[index])

        # The cursor must be initialised here: a generator would start inside the first loop.
        return (read_next_weight() for _ in itertools.count())


def _make_offset(flat_offset: Value) -> Offset:
    return cast("Offset", (0, 0, flat_offset))


@dataclass
class _OffsetSection(RuntimeSequence[Offset]):
    start: Pointer
    width: int

    def emit_loop(self, accumulate: Callable[[Value, Offset], Value], initial: Value) -> Value:
        total = simd.Variable(simd.full(initial, initial.dtype, self.width))
        for index in simd.for_range(0, self.start[0], unroll=1):
            total.value = accumulate(total.value, _make_offset(self.start[index + 1]))
        return total.value


@dataclass
class _TermSection(RuntimeSequence[Term]):
    start: Pointer
    has_products: bool
    width: int

    def emit_loop(self, accumulate: Callable[[Value, Term], Value], initial: Value) -> Value:
        total, cursor = simd.Variable(initial), simd.Variable(simd.full(1, "i8"))
        for _ in simd.for_range(0, self.start[0], unroll=1):
            entry = self.start + cursor.value
            p, factor_count = _make_offset(entry[0]), entry[1]
            with simd.if_then(factor_count == _COLUMN_MARKER):
                for term in _make_column(p):
                    total.value = accumulate(total.value, term)
            with simd.if_then(factor_count != _COLUMN_MARKER):
                factors = _OffsetSection(entry + 1, self.width) if self.has_products else ()
                total.value = accumulate(total.value, cast("Term", (p, factors)))
            cursor.value += 2 + (simd.maximum(factor_count, 0) if self.has_products else 0)
        return total.value
