"""Resampling between scales. A coarse cell covers 2×2 cells of the next finer scale."""

from cenn.kernels.layers.pooling import average_pool, compute_average_pool_gradient
from cenn.kernels.layers.resizing import AxisMap, make_resize_map, resample
from cenn.typing import Array, Shape


def downsample(cells: Array) -> Array:
    return average_pool(cells, _get_pool_window(cells.shape), ceil=True)


def downsample_backward(gradient: Array, shape: Shape, add: Array | None = None) -> Array:
    return compute_average_pool_gradient(
        gradient, shape, _get_pool_window(shape), ceil=True, addend=add
    )


def upsample(cells: Array, shape: Shape, factor: int) -> Array:
    """Interpolate `cells` bilinearly by exactly `factor`, so that no value depends on `shape`."""
    row_map, column_map = _make_axis_maps(cells.shape, shape, factor)
    return resample(cells, row_map, column_map)


def upsample_backward(gradient: Array, shape: Shape, factor: int) -> Array:
    row_map, column_map = _make_axis_maps(shape, gradient.shape, factor)
    return resample(gradient, row_map.transposed, column_map.transposed)


def _get_pool_window(shape: Shape) -> tuple[int, int]:
    return min(shape[1], 2), min(shape[2], 2)


def _make_axis_maps(coarse_shape: Shape, fine_shape: Shape, factor: int) -> list[AxisMap]:
    return [make_resize_map(coarse_shape[axis], fine_shape[axis], factor=factor) for axis in (1, 2)]
