import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cenn.kernels.layers.matmul import matmul
from cenn.kernels.layers.packing import pack_matrix
from cenn.kernels.runtime.buffers import allocate_array, recycling
from cenn.kernels.runtime.threads import use_workers

SIZES = st.integers(1, 30) | st.sampled_from([64, 208, 301])
FLOAT32 = np.dtype(np.float32)


@settings(max_examples=120)
@given(SIZES, SIZES, SIZES, st.sampled_from(["CC", "CF", "FC", "FF"]), st.integers(1, 5))
@example(13, 5000, 21, "FC", 3)
@example(1, 700, 4112, "CC", 2)
@example(700, 600, 7, "CF", 1)
def test_matmul_matches_numpy(height, depth, width, orders, worker_count):
    rng = np.random.default_rng(0)
    left = np.asarray(rng.standard_normal((height, depth)), order=orders[0])
    right = np.asarray(rng.standard_normal((depth, width)), order=orders[1])
    bias, total = rng.standard_normal(width), rng.standard_normal((height, width))
    sums = left @ right
    with use_workers(worker_count):
        actual = matmul(left, right, bias, addend=total, clip=(-1, 2))
        np.testing.assert_allclose(actual, np.clip(sums + bias + total, -1, 2), atol=1e-10)
        np.testing.assert_allclose(matmul(left, pack_matrix(right)), sums, atol=1e-10)
        expected = sums + total
        np.testing.assert_allclose(
            matmul(left, right, addend=total, out=total), expected, atol=1e-10
        )


def test_matmul_clip_propagates_nan():
    assert np.isnan(matmul(np.full((2, 3), np.nan), np.ones((3, 5)), clip=(0, 1))).all()


def test_matmul_rejects_mismatched_shapes():
    with pytest.raises(ValueError, match=r"but got \(2, 3\), \(4, 5\) and \(2, 5\)"):
        matmul(np.ones((2, 3)), np.ones((4, 5)))


def test_pool_reuses_memory_only_after_last_view_is_deleted():
    with recycling():
        first = allocate_array((200, 200), FLOAT32)
        address, view = first.ctypes.data, first.ravel()[5:]
        del first
        second = allocate_array((200, 200), FLOAT32)
        assert not np.shares_memory(second, view)
        del view
        assert allocate_array((190, 200), FLOAT32).ctypes.data == address


def test_persistent_pool_retains_memory_between_contexts():
    with recycling(keep=True):
        allocate_array((201, 200), FLOAT32).fill(7)
    with recycling():
        allocate_array((201, 200), FLOAT32).fill(8)
    with recycling(keep=True):
        assert (allocate_array((201, 200), FLOAT32) == 7).all()
