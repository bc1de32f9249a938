"""Convolution against NumPy. Each gradient is checked as the adjoint of that reference."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from cenn.kernels.layers.convolution import (
    Filter,
    compute_input_gradient,
    compute_weight_gradient,
    convolve,
)
from cenn.kernels.runtime.threads import use_workers

BORDERS = ["zeros", "edge", "wrap"]


def convolve_reference(x, weight, stride=(1, 1), padding=(0, 0), dilation=(1, 1), border="zeros"):
    pad_width = (0, 0), (padding[0],) * 2, (padding[1],) * 2, (0, 0)
    x = np.pad(x.astype(float), pad_width, border.replace("zeros", "constant"))
    window = [(weight.shape[axis] - 1) * dilation[axis] + 1 for axis in (0, 1)]
    patches = sliding_window_view(x, window, (1, 2))[:, :: stride[0], :: stride[1]]
    return np.tensordot(
        patches[..., :: dilation[0], :: dilation[1]], weight, ([4, 5, 3], [0, 1, 2])
    )


def check_convolution(shape, size, output_channels, *geometry):
    """Check the output and both gradients, and return whether Winograd's algorithm was used."""
    rng = np.random.default_rng(0)

    def draw_normal(*shape):
        return rng.standard_normal(shape, np.float32)

    x, weight, scale, bias = (
        draw_normal(*shape),
        draw_normal(*size, shape[3], output_channels),
        *draw_normal(2, output_channels),
    )
    filter, sums = Filter(weight, *geometry), convolve_reference(x, weight, *geometry)
    gradient, tolerance = draw_normal(*sums.shape), 2e-5 * np.sqrt(weight[..., 0].size)
    expected, out = np.clip(sums * scale + bias + gradient, -2, 3), gradient.copy()
    convolve(x, filter, bias, addend=out, clip=(-2, 3), out=out, scale=scale)
    np.testing.assert_allclose(out, expected, atol=5 * tolerance)

    x_direction, weight_direction, tolerance = (
        draw_normal(*shape),
        draw_normal(*weight.shape),
        tolerance * out.size**0.5,
    )
    d_x = compute_input_gradient(gradient, filter, shape, addend=x) - x.astype(float)
    expected_product = np.vdot(convolve_reference(x_direction, weight, *geometry), gradient)
    assert abs(np.vdot(d_x, x_direction) - expected_product) < tolerance
    expected_product = np.vdot(convolve_reference(x, weight_direction, *geometry), gradient)
    total = compute_weight_gradient(x, gradient, filter, accumulator=weight.copy())
    accumulated = total - weight.astype(float)
    for d_weight in compute_weight_gradient(x, gradient, filter).astype(float), accumulated:
        assert abs(np.vdot(d_weight, weight_direction) - expected_product) < tolerance
    return filter.uses_winograd(shape[3], sums.shape)


def make_pair_strategy(minimum, maximum):
    return st.tuples(*[st.integers(minimum, maximum)] * 2)


@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 12), st.integers(1, 12), st.integers(1, 20)),
    size=make_pair_strategy(1, 4),
    output_channels=st.integers(1, 70),
    geometry=st.tuples(
        make_pair_strategy(1, 3),
        make_pair_strategy(0, 3),
        make_pair_strategy(1, 2),
        st.sampled_from(BORDERS),
    ),
)
def test_convolution_matches_reference_for_any_geometry(shape, size, output_channels, geometry):
    _, padding, dilation, _ = geometry
    assume(all(shape[1 + i] + 2 * padding[i] > (size[i] - 1) * dilation[i] for i in (0, 1)))
    check_convolution(shape, size, output_channels, *geometry)


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(3, 9), st.integers(3, 40), st.integers(3, 40)),
    size=make_pair_strategy(1, 3),
    padding=make_pair_strategy(0, 3),
    border=st.sampled_from(BORDERS),
)
def test_single_channel_convolution_matches_reference(shape, size, padding, border):
    check_convolution(shape, size, 1, (1, 1), padding, (1, 1), border)


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize(
    ("shape", "size", "output_channels", "padding"),
    [
        ((1, 37, 70, 16), 3, 16, (1, 1)),
        ((5, 11, 15, 27), 3, 41, (0, 2)),
        ((9, 8, 7, 131), 3, 101, (1, 1)),
        ((40, 2, 2, 40), 3, 33, (3, 3)),
        ((2, 17, 20, 35), 5, 29, (2, 1)),
    ],
)
def test_winograd_convolution_matches_reference(shape, size, output_channels, padding, border):
    assert check_convolution(shape, (size, size), output_channels, (1, 1), padding, (1, 1), border)


@pytest.mark.parametrize("worker_count", [1, 3, 7])
def test_convolution_matches_reference_for_any_worker_count(worker_count):
    with use_workers(worker_count):
        assert check_convolution((3, 30, 33, 24), (3, 3), 24)
        # With few tiles and a large filter, the workers share the planes.
        assert check_convolution((1, 9, 22, 160), (3, 3), 130, (1, 1), (1, 1))
        assert not check_convolution((3, 60, 63, 24), (3, 3), 24, (2, 2))


def test_convolution_rejects_mismatched_shapes():
    filter, x = Filter(np.ones((3, 3, 2, 4), np.float32)), np.ones((1, 5, 5, 2), np.float32)
    for call in (
        lambda: convolve(x[..., :1], filter),
        lambda: convolve(x[:, :2], filter),
        lambda: convolve(x, filter, bias=np.ones(3)),
        lambda: convolve(x, filter, addend=x),
        lambda: convolve(x, filter, out=np.empty((1, 3, 3, 4))),
        lambda: compute_input_gradient(x, filter, x.shape),
        lambda: compute_weight_gradient(x, x, filter),
    ):
        with pytest.raises(ValueError, match=r"shape|channels"):
            call()
