"""The parameterization of a template under training: which weights exist, and which are tied."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cenn.errors import UsageError
from cenn.templates.template import Template
from cenn.typing import BoolArray, FloatArray, IntArray

GROUPS = ("A", "B", "z", "A2", "B2")
SYMMETRIES = ("isotropic", "point", "none")
CENTRE, BIAS = 0, 1  # The indices of A's centre and of z in every weight vector.
MIN_HYSTERESIS = 0.25  # The minimum excess over 1 of a bistable cell's self-feedback.
TINY_WEIGHT = 1e-20  # It replaces zeros in trials, since each sparsity pattern compiles a kernel.

# In order: no feedback from neighbours; non-negative A; any A; A and A2.
type Feedback = Literal["none", "cooperative", "linear", "full"]
type Neighbour = tuple[int, ...]


class Term(NamedTuple):
    """One entry of a template."""

    group: str
    channel: int
    neighbours: tuple[Neighbour, ...]


class Entries(NamedTuple):
    """One row for each template entry that is learned."""

    terms: IntArray  # For `gather_patterns`: the indices of two factors and of a weight.
    groups: NDArray[np.str_]
    channels: IntArray
    flat_indices: IntArray  # Into the group's flattened array.

    @property
    def weight_indices(self) -> IntArray:
        return self.terms[:, 2]


@dataclass(frozen=True)
class Parameterization:
    """A family of networks, each defined by a vector of weights.

    `bistable` adds 1 to A's centre, so that weights · pattern is the rate of a cell that is
    not saturated: its sign says which way the output moves. Otherwise it is the cell's state.
    """

    ndim: int = 2
    radius: int = 1
    order: int = 1
    feedback: Feedback = "full"
    symmetry: str = "none"
    stable: bool = False
    bistable: bool = True
    initial: float | str = 0.0
    boundary: float | str = -1.0
    centre_products: bool = False  # Whether a bistable cell's own output is a factor in A2.
    # If not empty, patterns hold u[p] - u[centre], multiplied by the channel's contrast.
    contrasts: tuple[float, ...] = ()
    direction: Neighbour | None = None  # If set, only neighbours on this line have weights.
    local_control: bool = False  # Whether B has only its centre.
    # It supplies the fields that are not learned, such as `duration`.
    base: Template = field(default_factory=lambda: Template(0, 0, 0), compare=False)

    @property
    def channels(self) -> int:
        return max(1, len(self.contrasts))

    @property
    def shape(self) -> tuple[int, ...]:
        return (2 * self.radius + 1,) * self.ndim

    @cached_property
    def entries(self) -> Entries:
        canonical = replace(self, initial=0.0, boundary=0.0, contrasts=(1.0,) * len(self.contrasts))
        return _make_entries(canonical)

    @cached_property
    def tie_counts(self) -> IntArray:
        """The number of template entries that share each weight."""
        return np.bincount(self.entries.weight_indices)

    @property
    def centre_input_index(self) -> int:
        """The index of the weight at B's centre."""
        entries, centre = self.entries, math.prod(self.shape) // 2
        return entries.weight_indices[(entries.groups == "B") & (entries.flat_indices == centre)][0]

    def get_group_mask(self, *groups: str) -> BoolArray:
        """Return a mask of the weights that belong to `groups`."""
        entries = self.entries
        return np.bincount(entries.weight_indices, np.isin(entries.groups, groups)) > 0

    def make_initial_weights(self) -> FloatArray:
        """Return the weights nearest to zero that satisfy the lower bounds."""
        return np.maximum(self.get_lower_bounds(), 0)

    def get_lower_bounds(self) -> FloatArray:
        """Return the lower bound of each weight."""
        bounds = np.where(self.get_group_mask("A") & (self.feedback == "cooperative"), 0, -np.inf)
        bounds[CENTRE] = MIN_HYSTERESIS if self.bistable else -np.inf
        return bounds

    def apply_bounds(self, weights: FloatArray) -> FloatArray:
        """Raise `weights` to their lower bounds, and A's centre until cells are bistable."""
        weights = np.maximum(weights, self.get_lower_bounds())
        if self.bistable and self.centre_products:
            entries, centre_factor = self.entries, self.entries.terms[CENTRE, 0]
            products = (entries.groups == "A2") & (entries.terms[:, :2] == centre_factor).any(
                axis=1
            )
            product_sum = np.abs(weights[entries.weight_indices[products]]).sum()
            weights[CENTRE] = max(weights[CENTRE], MIN_HYSTERESIS + product_sum)
        return weights

    def compute_gain(self, weights: FloatArray) -> float:
        """Return a bound on the derivative of a cell's rate by its neighbours' outputs."""
        slopes = self.get_group_mask("A") + 2 * self.get_group_mask("A2")
        slopes[CENTRE] = 0
        return float(slopes * self.tie_counts @ np.abs(weights))

    def limit_gain(self, weights: FloatArray, max_gain: float) -> FloatArray:
        """Scale the neighbours' feedback in `weights` so that the gain is at most `max_gain`."""
        scales = np.where(
            self.get_group_mask("A", "A2"), max_gain / max(self.compute_gain(weights), max_gain), 1
        )
        scales[CENTRE] = 1
        return weights * scales

    def compute_group_norms(self, updates: Sequence[FloatArray]) -> dict[str, FloatArray]:
        """Return, for each of `GROUPS`, the Euclidean norm of its entries in each of `updates`."""
        squares = np.reshape(updates, (-1, len(self.tie_counts))) ** 2 * self.tie_counts
        return {group: np.sqrt(squares @ self.get_group_mask(group)) for group in GROUPS}

    def make_templates(self, weights: FloatArray) -> tuple[Template, ...]:
        """Return one template for each channel. Only the first has feedback and z."""
        entries, values = self.entries, weights[self.entries.weight_indices]
        values[CENTRE] += self.bistable

        def make_array(group: str, channel: int) -> FloatArray | None:
            if _get_degree(group) > self.order:
                return None
            dense = np.zeros(self.shape * _get_degree(group))
            selected = (entries.groups == group) & (entries.channels == channel)
            dense.flat[entries.flat_indices[selected]] = values[selected]
            if self.contrasts and "B" in group:
                return _expand_differences(dense, self.ndim) * self.contrasts[
                    channel
                ] ** _get_degree(group)
            return dense

        conditions = {"initial": self.initial, "boundary": self.boundary}
        return tuple(
            self.base.replace(
                **{group: make_array(group, channel) for group in GROUPS} | conditions
            )
            for channel in range(self.channels)
        )

    def extract_weights(self, template: Template) -> FloatArray:
        """Return the weights nearest to `template`, which must have this radius."""
        entries = self.entries
        arrays = {group: getattr(template, group) for group in GROUPS}
        for group, array in arrays.items():
            if array is not None and np.shape(array) != self.shape * _get_degree(group):
                raise UsageError(
                    f"start.{group} has shape {np.shape(array)}; expected radius {self.radius}."
                )
        values = [
            0.0 if arrays[group] is None else np.ravel(arrays[group])[index]
            for group, index in zip(entries.groups, entries.flat_indices, strict=True)
        ]
        values[CENTRE] -= self.bistable
        return self.apply_bounds(np.bincount(entries.weight_indices, values) / self.tie_counts)


def list_offsets(radius: int, ndim: int) -> list[Neighbour]:
    """Return the offsets of a neighbourhood, in row-major order."""
    return list(itertools.product(range(-radius, radius + 1), repeat=ndim))


def _expand_differences(weights: FloatArray, ndim: int) -> FloatArray:
    """Convert `weights` on u[p] - u[centre] to equivalent weights on u[p]."""
    size = math.prod(weights.shape[:ndim])
    flat = weights.reshape((size,) * (weights.ndim // ndim))
    for axis in range(flat.ndim):
        np.moveaxis(flat, axis, 0)[size // 2] -= flat.sum(axis)
    return flat.reshape(weights.shape)


def _get_degree(group: str) -> int:
    return 0 if group == "z" else len(group)


@cache
def _make_entries(params: Parameterization) -> Entries:
    offsets = list_offsets(params.radius, params.ndim)
    index_by_offset = {offset: index for index, offset in enumerate(offsets)}
    terms = dict.fromkeys(_iter_terms(params, offsets))
    rows, weight_indices = [], itertools.count()
    seen: set[Term] = set()
    for first in terms:
        if first in seen:
            continue
        tied = _compute_closure(
            first, lambda term: _iter_tied_terms(term, params.symmetry, params.stable)
        )
        seen |= tied
        if not tied <= terms.keys():  # A tied entry lies outside the radius.
            continue
        weight_index = next(weight_indices)
        for group, channel, neighbours in sorted(tied):
            flat_indices = [index_by_offset[offset] for offset in neighbours]
            start = 1 + len(offsets) * (0 if group.startswith("A") else 1 + channel)
            factors = [*(start + index for index in flat_indices), 0, 0][:2]
            index = sum(
                index * len(offsets) ** power for power, index in enumerate(flat_indices[::-1])
            )
            rows.append(((*factors, weight_index), group, channel, index))
    return Entries(*map(np.array, zip(*rows, strict=True)))


def _iter_terms(params: Parameterization, offsets: list[Neighbour]) -> Iterator[Term]:
    origin = offsets[len(offsets) // 2]
    if params.direction:
        steps = range(-params.radius, params.radius + 1)
        offsets = [tuple(step * length for length in params.direction) for step in steps]
    pairs = list(itertools.product(offsets, repeat=2)) if params.order == 2 else []
    yield from (Term("A", 0, (origin,)), Term("z", 0, ()))
    if params.feedback != "none":
        yield from (Term("A", 0, (p,)) for p in offsets)
    for channel in range(params.channels):
        control = [
            Term("B", channel, (p,)) for p in ([origin] if params.local_control else offsets)
        ]
        control += [Term("B2", channel, pair) for pair in pairs]
        yield from (
            term for term in control if not (params.contrasts and origin in term.neighbours)
        )
    for p, q in pairs if params.feedback == "full" else ():
        # A saturated output's square is 1, as z's pattern is. A product with the cell's own output
        # can undo bistability.
        if not params.bistable or (p != q and (params.centre_products or origin not in (p, q))):
            yield Term("A2", 0, (p, q))


def _iter_tied_terms(term: Term, symmetry: str, stable: bool) -> Iterator[Term]:
    """Yield the entries that `symmetry` and `stable` tie to `term`."""

    def transform_term(transform: Callable[[Neighbour], Neighbour]) -> Term:
        return term._replace(neighbours=tuple(map(transform, term.neighbours)))

    yield term._replace(neighbours=term.neighbours[::-1])
    if symmetry == "point":
        yield transform_term(_negate_offset)
    if symmetry == "isotropic":  # These generate all rotations and reflections.
        yield transform_term(lambda p: (-p[0], *p[1:]))
        yield transform_term(lambda p: (*p[1:], p[0]))
        yield transform_term(lambda p: p[::-1])
    if stable and term.group.startswith("A"):  # The same coupling, relative to neighbour p.
        p, *others = term.neighbours
        seen = [tuple(b - a for a, b in zip(p, q, strict=True)) for q in others]
        yield term._replace(neighbours=(_negate_offset(p), *seen))


def _negate_offset(offset: Neighbour) -> Neighbour:
    return tuple(-step for step in offset)


def _compute_closure(first: Term, get_tied_terms: Callable[[Term], Iterator[Term]]) -> set[Term]:
    closure, frontier = {first}, {first}
    while frontier:
        frontier = {tied_term for term in frontier for tied_term in get_tied_terms(term)} - closure
        closure |= frontier
    return closure
