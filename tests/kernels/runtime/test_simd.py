import operator

import numpy as np
import pytest

from cenn.kernels.runtime import simd
from cenn.kernels.runtime.jit import kernel


def make_elementwise_kernel(function):
    @simd.traced
    def apply_function(source, out, count):
        width = simd.get_lane_count(source.dtype)
        for offset in simd.for_range(0, count, width):
            mask = simd.make_prefix_mask(count - offset, width)
            out.store(offset, function(source.load(offset, width, mask)), mask)

    return kernel(lambda source, out: apply_function(source, out, source.size))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("function", "reference"), [(simd.exp, np.exp), (simd.tanh, np.tanh)])
def test_math_function_matches_numpy_within_rounding_error(function, reference, dtype):
    values = np.r_[np.linspace(-80, 80, 4001), np.geomspace(1e-20, 1, 50), np.nan].astype(dtype)
    out = np.full(values.size + 3, 7, dtype)
    make_elementwise_kernel(function)(values, out)
    np.testing.assert_allclose(
        out[:-3], reference(values.astype(float)), rtol=4 * np.finfo(dtype).eps
    )
    assert (out[-3:] == 7).all()


def test_variable_accumulates_across_loops_and_branches():
    @simd.traced
    def add_even_rows(rows, count, out):
        total = simd.Variable(simd.full(0, out.dtype, 8))
        for row in simd.for_range(0, count):
            with simd.if_then(row % 2 == 0):
                total.value += rows.load(row * 8, 8)
        out[0] = total.value.reduce(operator.add)

    rows, out = np.arange(200, 240, dtype=np.uint8).reshape(5, 8), np.zeros(1, np.float32)
    kernel(lambda rows, out: add_even_rows(rows, len(rows), out))(rows, out)
    assert out[0] == rows[::2].sum()
