"""Converting weights to a stencil: a sparsity pattern, and values in the order that it reads them.

Weights have the axes of a neighbourhood, followed by (from layer, to layer).
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cenn.errors import CennError
from cenn.kernels.cells.equations import (
    ZERO_OFFSET,
    DifferenceTerm,
    Offset,
    StencilPattern,
    Terms,
    U,
    X,
    Y,
)
from cenn.templates.layered import expand_to_layers
from cenn.templates.template import Nonlinear, pad_weights
from cenn.typing import FloatArray, IntArray, Shape

MAX_TERMS = 20_000  # per stencil
MAX_MAPPED_WEIGHTS = 1_000  # per cell; each mapped weight occupies one slab of every tile

_FIELD_INDICES = {"x": X, "y": Y, "u": U}


class Stencil(NamedTuple):
    """The feedback terms or the control terms of a network."""

    pattern: StencilPattern
    weights: FloatArray
    read_radius: Offset  # the largest offset at which any field is read
    propagation_radius: Offset  # the largest offset at which x or y is read
    maps: FloatArray | None = None  # per-cell weights, one row for each of `pattern.mapped_indices`


EMPTY_STENCIL = Stencil(StencilPattern(()), np.empty(0), ZERO_OFFSET, ZERO_OFFSET)


def compute_halo(pass_count: int, read_radius: Offset, propagation_radius: Offset) -> Offset:
    """Return the radius of a cell's domain of dependence after `pass_count` passes."""
    z, y, x = (
        (pass_count - 1) * propagation + read if pass_count else 0
        for propagation, read in zip(propagation_radius, read_radius, strict=True)
    )
    return z, y, x


def make_layer_stencil(
    layer: int,
    linear: FloatArray,
    quadratic: FloatArray | None = None,
    weight_map: FloatArray | None = None,
    state_weights: FloatArray | None = None,
    nonlinear: Sequence[Nonlinear] = (),
    tau: float = 1.0,
) -> Stencil:
    """Return the stencil of the terms that `layer` receives.

    `quadratic` and `weight_map` have no layer axes, since they exist only for a single layer.
    """
    terms, weights, maps_by_index = _list_polynomial_terms(layer, linear, quadratic, weight_map)
    state_taps = {} if state_weights is None else _find_layer_taps(state_weights, layer)
    weights += state_taps.values()
    differences = []
    for term in nonlinear:
        taps = _find_layer_taps(expand_to_layers(term.weights, linear.shape[-1]), layer)
        segments = np.c_[term.points[:-1, 0], np.diff(term.points[:, 0]), term.slopes]
        weights += [term.points[0, 1], *segments.ravel(), *taps.values()]
        fields = _FIELD_INDICES[term.neighbour], _FIELD_INDICES[term.centre]
        differences.append(DifferenceTerm(*fields, tuple(taps), len(segments)))
    if tau != 1:
        weights.append(1 / tau)
    pattern = StencilPattern(
        terms,
        tuple(differences),
        mapped_indices=tuple(maps_by_index),
        state_terms=tuple((p, ()) for p in state_taps),
        has_tau=tau != 1,
        shares_state=bool(state_taps),
    )
    _validate_term_count(pattern.multiplication_count)
    offsets = [offset for p, factors in terms for offset in (p, *factors)]
    offsets += [*state_taps, *pattern.get_difference_offsets(Y)]
    read_radius = _compute_radius(offsets + pattern.get_difference_offsets(U))
    maps = np.array(list(maps_by_index.values())) if maps_by_index else None
    return Stencil(pattern, np.array(weights), read_radius, _compute_radius(offsets), maps)


def stack_layer_stencils(stencils: Sequence[Stencil]) -> Stencil:
    """Return the stencil of coupled layers, given the `stencils` of each layer in order."""
    _validate_term_count(sum(stencil.pattern.multiplication_count for stencil in stencils))
    shares_state = any(stencil.pattern.shares_state for stencil in stencils)
    layers = tuple(stencil.pattern._replace(shares_state=shares_state) for stencil in stencils)
    # A tile holds every layer, so the layer axis needs no halo.
    return Stencil(
        StencilPattern((), layers=layers, shares_state=shares_state),
        np.concatenate([stencil.weights for stencil in stencils]),
        _compute_radius([(0, *stencil.read_radius[1:]) for stencil in stencils]),
        _compute_radius([(0, *stencil.propagation_radius[1:]) for stencil in stencils]),
    )


@lru_cache(maxsize=16)
def _list_offsets(shape: Shape) -> tuple[list[Offset], IntArray]:
    """Return the offsets and flat indices of a neighbourhood of `shape`, in column-major order.

    In that order, the kernel can share loads between adjacent rows.
    """
    depth, height, width = (1, 1, *shape)[-3:]
    indices = np.ndindex(width, height, depth)
    offsets = [(z - depth // 2, y - height // 2, x - width // 2) for x, y, z in indices]
    return offsets, np.arange(len(offsets)).reshape(shape).ravel("F")


def _find_taps(weights: FloatArray) -> dict[Offset, float]:
    """Return the non-zero `weights`, keyed by offset, in the order of `_list_offsets`."""
    transposed = weights.reshape((1, 1, *weights.shape)[-3:]).T
    offsets = np.argwhere(transposed) - np.array(transposed.shape) // 2
    values = transposed[transposed != 0].astype(float)
    pairs = zip(offsets.tolist(), values.tolist(), strict=True)
    return {(z, y, x): weight for (x, y, z), weight in pairs}


def _find_layer_taps(weights: FloatArray, layer: int) -> dict[Offset, float]:
    """Return the non-zero `weights` into `layer`. Other layers are offsets on the first axis."""
    return {
        (plane + source - layer, row, column): weight
        for source in range(weights.shape[-2])
        for (plane, row, column), weight in _find_taps(weights[..., source, layer]).items()
    }


def add_weight_map(weights: FloatArray, weight_map: FloatArray) -> FloatArray:
    """Return `weights` + `weight_map` for each cell, with the neighbourhood axes first."""
    ndim = weights.ndim
    map_shape = weight_map.shape[ndim:]
    shape = tuple(map(max, weights.shape, map_shape, strict=False))
    total = np.empty((*shape, *weight_map.shape[:ndim]), weight_map.dtype)
    total[...] = pad_weights(weights, shape).reshape(shape + (1,) * ndim)
    window = (slice((n - m) // 2, (n + m) // 2) for n, m in zip(shape, map_shape, strict=True))
    total[tuple(window)] += np.moveaxis(weight_map, range(ndim), range(ndim, 2 * ndim))
    return total


def _list_polynomial_terms(
    layer: int, linear: FloatArray, quadratic: FloatArray | None, weight_map: FloatArray | None
) -> tuple[Terms, list[float], dict[int, FloatArray]]:
    """Return the terms for `equations.evaluate_polynomial`, with each product counted once.

    Also return their weights, and the per-cell weights keyed by the index of the one they replace.
    """
    product_count = 0 if quadratic is None else np.sum(quadratic != 0) // 2
    _validate_term_count(int(np.count_nonzero(linear) + product_count))
    taps = _find_layer_taps(linear, layer)
    mapped_taps = {} if weight_map is None else _find_mapped_taps(linear[..., 0, 0], weight_map)
    products: dict[Offset, dict[Offset, float]] = {p: {} for p in taps | mapped_taps}
    if quadratic is not None:
        offsets, order = _list_offsets(quadratic.shape[: quadratic.ndim // 2])
        matrix = quadratic.reshape(len(offsets), -1)[np.ix_(order, order)]
        # Pairing each neighbour with its predecessors minimizes register pressure.
        lower_triangle = np.tril(matrix) + np.triu(matrix, 1).T
        for p, q in np.argwhere(lower_triangle):
            products.setdefault(offsets[p], {})[offsets[q]] = lower_triangle[p, q]
    terms: Terms = tuple((p, tuple(factors)) for p, factors in products.items())
    weights: list[float] = []
    maps_by_index = {}
    for p, factors in products.items():
        if p in mapped_taps:
            maps_by_index[len(weights)] = mapped_taps[p]
        weights += [taps.get(p, 0.0), *factors.values()]
    return terms, weights, maps_by_index


def _find_mapped_taps(weights: FloatArray, weight_map: FloatArray) -> dict[Offset, FloatArray]:
    """Return the per-cell weights for each offset at which `weight_map` has a non-zero value."""
    mapped = _find_taps(np.asarray(weight_map.any(tuple(range(weights.ndim)))))
    if len(mapped) > MAX_MAPPED_WEIGHTS:
        raise CennError(
            f"A_map or B_map varies {len(mapped):,} weights per cell, but the limit is "
            f"{MAX_MAPPED_WEIGHTS:,}. Use a smaller neighbourhood."
        )
    total = add_weight_map(weights, weight_map)
    offsets, order = _list_offsets(total.shape[: weights.ndim])
    planes = total.reshape(len(offsets), -1)
    return {p: planes[index] for p, index in zip(offsets, order, strict=True) if p in mapped}


def _validate_term_count(term_count: int) -> None:
    if term_count > MAX_TERMS:
        raise CennError(
            f"template has {term_count:,} terms, but the limit is {MAX_TERMS:,}. "
            "Use a smaller template."
        )


def _compute_radius(offsets: list[Offset]) -> Offset:
    z, y, x = (max(map(abs, axis)) for axis in zip(ZERO_OFFSET, *offsets, strict=True))
    return z, y, x
