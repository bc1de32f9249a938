"""The stages of a learned edge network, each a single pass over planes of cells.

A plane is an image whose rows have margins, so that full vectors always fit. The margin cell on
each side of a row repeats its neighbour, which gives a zero-flux boundary.

The layer uses the simulator's `evaluate_polynomial` but not its tiled loop, which takes twice as
long for one pass, and multiplies cell values where this module multiplies their differences.
"""

import itertools
import math
from functools import cache

import numpy as np

from cenn.kernels.cells.equations import ZERO_OFFSET, StencilPattern, evaluate_polynomial
from cenn.kernels.edges.borders import reflect_index
from cenn.kernels.runtime import simd
from cenn.kernels.runtime.buffers import allocate_array, ceil_divide, get_scratch_buffer, round_up
from cenn.kernels.runtime.jit import inner_kernel
from cenn.kernels.runtime.simd import Pointer, Value
from cenn.kernels.runtime.threads import ParallelKernel, get_worker_count, parallel
from cenn.typing import FloatArray, IntArray

_MARGIN = simd.get_lane_count(np.float32)
# Cells per loop iteration, which share each weight load.
_BLOCK_SIZE = 4 * _MARGIN
# Subtracting a third of a float's bits from this approximates the bits of its -1/3 power.
CUBE_ROOT_BITS = 0x54A2FA8C
_ROWS_PER_TASK = 32
# In columns. The rows of a strip stay in the L1 cache during the vertical filter pass.
_STRIP_WIDTH = 128
_NEIGHBOURS = tuple((0, row, column) for row in (-1, 0, 1) for column in (-1, 0, 1))
_OFF_CENTRE_NEIGHBOURS = tuple(p for p in _NEIGHBOURS if p != ZERO_OFFSET)
_LINEAR = StencilPattern(tuple((p, ()) for p in _NEIGHBOURS))
_QUADRATIC = [
    StencilPattern(tuple((p, cells[index:]) for index, p in enumerate(cells)))
    for cells in (_NEIGHBOURS, _OFF_CENTRE_NEIGHBOURS)
]
_PATTERNS_BY_WEIGHT_COUNT = {
    pattern.multiplication_count: pattern for pattern in (_LINEAR, *_QUADRATIC)
}


def get_scratch_planes(plane_count: int, height: int, width: int) -> FloatArray:
    """Return `plane_count` scratch planes, valid until the calling thread's next call.

    Newly allocated pages would add a third to the run time.
    """
    shape = plane_count, height, round_up(width, _BLOCK_SIZE) + 2 * _MARGIN
    scratch_buffer, _ = get_scratch_buffer(
        ceil_divide(math.prod(shape), get_worker_count()), np.dtype(np.uint32)
    )
    # Use the uint32 buffer, since the margins would leave garbage in the float32 buffer that the
    # layers use.
    return scratch_buffer[: math.prod(shape)].view(np.float32).reshape(shape)


def strip_margins(planes: FloatArray, width: int) -> FloatArray:
    """Return a view of the `width` columns of `planes` that lie between the margins."""
    return planes[..., _MARGIN : _MARGIN + width]


def convert_to_opponent_colours(rgb_image: FloatArray, *planes: FloatArray) -> None:
    """Convert `rgb_image` in 0..1 to the three `planes`: darkness, red-green and yellow-blue."""
    rgb_image = np.ascontiguousarray(rgb_image, np.float32).reshape(len(rgb_image), -1)
    # Numba would otherwise compile separate versions for writeable and read-only arrays.
    rgb_image.flags.writeable = False
    _convert_band_colours(_count_bands(rgb_image), rgb_image, planes)


def smooth_plane(source: FloatArray, width: int, taps: FloatArray, result: FloatArray) -> None:
    """Filter `source` vertically and then horizontally into `result`, with symmetric padding.

    `taps` is one half of a symmetric filter, starting at its centre.
    """
    pitch = source.shape[1] + 2 * round_up(len(taps), _MARGIN)
    rows = allocate_array((get_worker_count(), _ROWS_PER_TASK, pitch), source.dtype)
    starts = np.empty((get_worker_count(), 2 * len(taps) + 2 * _ROWS_PER_TASK), np.int64)
    _smooth_band(_count_bands(source), source, width, taps, rows, starts, result)


def add_template(
    source: FloatArray,
    width: int,
    weights: FloatArray,
    total: FloatArray,
    limit: float,
    result: FloatArray,
) -> None:
    """Compute result = clip(total + template(source), ±limit) for the packed `weights`.

    `total` may alias `result`, or be a single row that is broadcast.
    """
    apply_to_band = _make_template_kernel(len(weights))
    apply_to_band(_count_bands(source), source, width, weights, total, np.float32(limit), result)


def pack_weights(linear_weights: FloatArray, quadratic_weights: FloatArray | None) -> FloatArray:
    """Pack the weights of a 3×3 template in the order in which `add_template` reads them."""
    if quadratic_weights is None or not quadratic_weights.any():
        return linear_weights.astype(np.float32).ravel()
    basis, centre = np.eye(linear_weights.size), linear_weights.size // 2
    basis[:, centre] = 1  # u[p] = (u[p] - u[centre]) + u[centre]
    linear = linear_weights.ravel() @ basis
    quadratic = basis.T @ quadratic_weights.reshape(basis.shape) @ basis
    centre_terms = np.r_[linear[centre], quadratic[centre], quadratic[:, centre]]
    # If the response depends only on differences from the centre, drop the centre's terms.
    if np.abs(centre_terms).max() < 1e-9 * np.abs(quadratic).max():
        linear = np.delete(linear, centre)
        quadratic = np.delete(np.delete(quadratic, centre, 0), centre, 1)
    triangular = np.triu(quadratic) + np.tril(quadratic, -1).T
    rows = [np.r_[linear[p], triangular[p, p:]] for p in range(len(linear))]
    return np.concatenate(rows, dtype=np.float32)


def compress_states(
    states: FloatArray, width: int, floor: float, half_saturation: float
) -> FloatArray:
    """Map `states` to strengths: 0 up to `floor`, 0.5 at `floor + half_saturation`, limit 1."""
    strength = np.empty((len(states), width), np.float32)
    _compress_band(
        _count_bands(states), states, np.float32(floor), np.float32(half_saturation), strength
    )
    return strength


def _count_bands(plane: FloatArray) -> int:
    return ceil_divide(len(plane), _ROWS_PER_TASK)


@inner_kernel
def _fill_margins(row: FloatArray, width: int) -> None:
    row[_MARGIN - 1], row[_MARGIN + width] = row[_MARGIN], row[_MARGIN + width - 1]


@parallel
def _convert_band_colours(
    band_index: int, worker_index: int, rgb_image: FloatArray, planes: tuple[FloatArray, ...]
) -> None:
    width = rgb_image.shape[1] // 3
    for y in range(
        band_index * _ROWS_PER_TASK, min((band_index + 1) * _ROWS_PER_TASK, len(rgb_image))
    ):
        rows = planes[0][y], planes[1][y], planes[2][y]
        _convert_row_colours(rgb_image[y], width, rows)
        for row in rows:
            _fill_margins(row, width)


@simd.traced
def _convert_row_colours(pixels: Pointer, width: Value, rows: tuple[Pointer, ...]) -> None:
    """Convert one row of `pixels` to approximate CIELAB, with a gamma of 2 and a smooth toe.

    Both chroma values of a grey pixel are exactly zero.
    """
    for x in simd.for_range(0, width, _BLOCK_SIZE):
        interleaved = pixels.load(
            3 * x, 3 * _BLOCK_SIZE, simd.make_prefix_mask(3 * (width - x), 3 * _BLOCK_SIZE)
        )
        linear_rgb = interleaved * interleaved
        red, green, blue = (
            linear_rgb.shuffle(linear_rgb, [*range(c, 3 * _BLOCK_SIZE, 3)]) for c in range(3)
        )
        long, middle, short = (
            _approximate_cube_root(
                simd.fma(r, red - green, simd.fma(b, blue - green, green + 0.004))
            )
            for r, b in ((0.4339, 0.1899), (0.2126, 0.0722), (0.0178, 0.8727))
        )
        opponents = 1 - 2 * middle, 4 * (long - middle), 2 * (middle - short)
        for row, values in zip(rows, opponents, strict=True):
            row.store(_MARGIN + x, values)


def _approximate_cube_root(value: Value) -> Value:
    """Return the cube root of `value` to five digits.

    An estimate of value^(-1/3) from the exponent bits is refined by two Newton steps.
    """
    inverse = (CUBE_ROOT_BITS - (value.view("i4").astype("f4") * (1 / 3)).astype("i4")).view("f4")
    for _ in range(2):
        inverse = inverse * simd.fma(value * inverse * (inverse * inverse), -1 / 3, 4 / 3)
    return value * inverse * inverse


@parallel
def _smooth_band(
    band_index: int,
    worker_index: int,
    source: FloatArray,
    width: int,
    taps: FloatArray,
    rows: FloatArray,
    starts: IntArray,
    result: FloatArray,
) -> None:
    (height, pitch), radius, worker_starts = source.shape, len(taps) - 1, starts[worker_index]
    top = band_index * _ROWS_PER_TASK
    row_count = min(_ROWS_PER_TASK, height - band_index * _ROWS_PER_TASK)
    left = (rows.shape[2] - pitch) // 2
    for index in range(row_count + 2 * radius):
        worker_starts[index] = reflect_index(top - radius + index, height) * pitch + _MARGIN
    for x in range(0, width, _STRIP_WIDTH):
        for y in range(row_count):
            span = x, min(x + _STRIP_WIDTH, width)
            _filter_row(source, worker_starts[y:], taps, radius, span, rows[worker_index, y, left:])
    for index in range(2 * radius + 1):
        worker_starts[index] = left - radius + index
    for y in range(row_count):
        row = rows[worker_index, y]
        for step in range(1, radius + 1):
            row[left - step] = row[left + reflect_index(-step, width)]
            row[left + width - 1 + step] = row[left + reflect_index(width - 1 + step, width)]
        _filter_row(row, worker_starts, taps, radius, (0, width), result[top + y, _MARGIN:])
        _fill_margins(result[top + y], width)


@simd.traced
def _filter_row(
    source: Pointer,
    starts: Pointer,
    taps: Pointer,
    radius: Value,
    span: tuple[Value, Value],
    result: Pointer,
) -> None:
    for x in simd.for_range(span[0], span[1], _BLOCK_SIZE):
        total = simd.Variable(source.load(starts[radius] + x, _BLOCK_SIZE) * taps[0])
        for step in simd.for_range(1, radius + 1, unroll=1):
            before, after = (
                source.load(starts[radius + offset] + x, _BLOCK_SIZE) for offset in (-step, step)
            )
            total.value = simd.fma(before + after, taps[step], total.value)
        result.store(x, total.value)


@cache
def _make_template_kernel(weight_count: int) -> ParallelKernel:
    @simd.traced
    def apply_to_row(
        rows: tuple[Pointer, ...],
        width: Value,
        weights: Pointer,
        total: Pointer,
        limit: Value,
        result: Pointer,
    ) -> None:
        pattern = _PATTERNS_BY_WEIGHT_COUNT[weight_count]
        has_products = pattern is not _LINEAR
        # The factors of the products must fit in registers.
        block_size = _BLOCK_SIZE // 2 if has_products else _BLOCK_SIZE
        for x in simd.for_range(_MARGIN, _MARGIN + width, block_size):
            neighbours = {p: rows[1 + p[1]].load(x + p[2], block_size) for p in _NEIGHBOURS}
            # Multiply differences: products of the raw cell values would cancel catastrophically.
            if has_products:
                neighbours |= {
                    p: neighbours[p] - neighbours[ZERO_OFFSET] for p in _OFF_CENTRE_NEIGHBOURS
                }
            coefficients = (weights[index] for index in itertools.count())
            state = evaluate_polynomial(
                pattern.terms, coefficients, neighbours.__getitem__, total.load(x, block_size)
            )
            result.store(x, simd.clip(state, -limit, limit))

    @parallel
    def apply_to_band(
        band_index: int,
        worker_index: int,
        source: FloatArray,
        width: int,
        weights: FloatArray,
        total: FloatArray,
        limit: float,
        result: FloatArray,
    ) -> None:
        last_row = len(source) - 1
        for y in range(
            band_index * _ROWS_PER_TASK, min((band_index + 1) * _ROWS_PER_TASK, last_row + 1)
        ):
            rows = source[max(y - 1, 0)], source[y], source[min(y + 1, last_row)]
            apply_to_row(rows, width, weights, total[min(y, len(total) - 1)], limit, result[y])
            _fill_margins(result[y], width)

    return apply_to_band


@parallel
def _compress_band(
    band_index: int,
    worker_index: int,
    states: FloatArray,
    floor: float,
    half_saturation: float,
    strength: FloatArray,
) -> None:
    for y in range(
        band_index * _ROWS_PER_TASK, min((band_index + 1) * _ROWS_PER_TASK, len(states))
    ):
        row, result = states[y, _MARGIN:], strength[y]
        for x in range(len(result)):
            excess = max(row[x] - floor, np.float32(0))
            result[x] = excess / (excess + half_saturation)
