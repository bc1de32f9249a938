"""The one-dimensional transforms of Winograd's convolution, for six interpolation points.

For data `d`, a filter `f` and `n` outputs, `correlate(d, f)` equals
`transform_output(n, transform_input(d) * evaluate_polynomial(f) * LAGRANGE_WEIGHTS)`.
"""

import math
from collections.abc import Sequence

from cenn.kernels.runtime.simd import Value, fma

PATCH_SIZE, PLANE_COUNT = 6, 36
_INNER_POINT, _OUTER_POINT = 0.625, 1.5  # These give less rounding error than the usual 1 and 2.
_POINTS = (0, _INNER_POINT, -_INNER_POINT, _OUTER_POINT, -_OUTER_POINT)  # The sixth is infinity.
LAGRANGE_WEIGHTS = [1 / math.prod(p - q for q in _POINTS if q != p) for p in _POINTS] + [1]


def transform_input(d: Sequence[Value]) -> list[Value]:
    """Map the six pixels `d` to their values at the six interpolation points."""
    square_product, square_sum = (
        (_INNER_POINT * _OUTER_POINT) ** 2,
        _INNER_POINT**2 + _OUTER_POINT**2,
    )
    values = [fma(d[0], square_product, fma(d[2], -square_sum, d[4]))]
    for point, other in (_INNER_POINT, _OUTER_POINT), (_OUTER_POINT, _INNER_POINT):
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        values += [fma(odd, point, even), fma(odd, -point, even)]
    return [*values, fma(d[1], square_product, fma(d[3], -square_sum, d[5]))]


def evaluate_polynomial(coefficients: Sequence[Value]) -> list[Value]:
    """Evaluate the polynomial with `coefficients` at the six interpolation points."""
    values = [coefficients[0]]
    for point in _INNER_POINT, _OUTER_POINT:
        even, odd = (_evaluate_horner(coefficients[start::2], point**2) for start in (0, 1))
        values += [fma(odd, point, even), fma(odd, -point, even)]
    return [*values, coefficients[-1]]


def _evaluate_horner(coefficients: Sequence[Value], point: float) -> Value:
    first, *rest = coefficients
    return fma(_evaluate_horner(rest, point), point, first) if rest else first


def transform_output(count: int, m: Sequence[Value]) -> list[Value]:
    """Map the six values `m` to `count` outputs. This is the transpose of `evaluate_polynomial`."""
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    results = [m[0] + even[0] + even[1]]
    for power in range(1, count):
        inner, outer = odd if power % 2 else even
        partial_sum = (
            fma(inner, _INNER_POINT**power, m[5])
            if power == count - 1
            else inner * _INNER_POINT**power
        )
        results.append(fma(outer, _OUTER_POINT**power, partial_sum))
    return results
