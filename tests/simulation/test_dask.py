import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import cenn
from cenn.templates.template import Chain

da = pytest.importorskip("dask.array")

import dask  # noqa: E402

from cenn.simulation.grids import dask as dask_grid  # noqa: E402
from cenn.simulation.grids import runners  # noqa: E402


@pytest.fixture(autouse=True, scope="module")
def allow_small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dask_grid, "MIN_BLOCK_SIZES", {1: 1, 2: 1, 3: 1})
        yield


def make_dense_template(boundary, **options):
    rng = np.random.default_rng(1)
    A, B = rng.uniform(-1, 1, (2, 3, 3))
    return cenn.Template(A, B, 0.1, initial="input", boundary=boundary, **options)


def make_random_cells(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def assert_results_equal(chunked, in_memory):
    assert chunked.status == in_memory.status
    for lazy, expected in [(chunked.state, in_memory.state), (chunked.output, in_memory.output)]:
        assert isinstance(lazy, da.Array)
        assert lazy.dtype == expected.dtype
        assert np.array_equal(lazy.compute(), expected)


lengths = st.integers(1, 70)
boundaries = st.sampled_from([-1.0, 0.5, "zero_flux", "periodic"])


@settings(max_examples=15)
@given(
    lengths,
    lengths,
    st.integers(7, 40),
    st.integers(7, 40),
    boundaries,
    st.sampled_from(["euler", "rk4"]),
)
def test_transient_is_independent_of_chunk_shape(
    height, width, chunk_height, chunk_width, boundary, method
):
    u = make_random_cells(height, width)
    lazy = da.from_array(u, (chunk_height, chunk_width))
    options = {"t_end": 1.05, "dt": 0.1 if method == "euler" else 0.4, "method": method}
    chunked = cenn.simulate(make_dense_template(boundary), lazy, **options)
    assert_results_equal(chunked, cenn.simulate(make_dense_template(boundary), u, **options))
    assert chunked.output.chunks == lazy.chunks


@pytest.mark.parametrize("boundary", [0.5, "zero_flux", "periodic"])
def test_closed_form_is_lazy_and_matches_numpy(boundary):
    image = (make_random_cells(50, 60) + 1) / 2
    template = make_dense_template(boundary).replace(A=[[0.5]])
    with dask.config.set(
        scheduler=lambda *_, **__: pytest.fail("the closed form must not trigger a computation")
    ):
        chunked = cenn.simulate(template, cenn.to_cells(da.from_array(image, (13, 17))))
    assert_results_equal(chunked, cenn.simulate(template, cenn.to_cells(image)))


def test_simulate_accepts_mixed_chunks_and_numpy_arrays():
    u, x0, bias = make_random_cells(3, 45, 50)
    options = {"frozen": bias > 0.5, "t_end": 1, "dt": 0.1, "method": "euler"}
    chunked = cenn.simulate(
        make_dense_template(-1), da.from_array(u, 20), da.from_array(x0, 33), bias=bias, **options
    )
    assert_results_equal(
        chunked, cenn.simulate(make_dense_template(-1), u, x0, bias=bias, **options)
    )


@pytest.fixture
def outlines():
    """Return two outlines that span many blocks. One has a gap, connected by a serpentine path."""
    foreground = np.zeros((60, 90), bool)
    foreground[2:58, 2:43] = foreground[2:58, 46:88] = True
    foreground[3:57, 3:42] = foreground[3:57, 47:87] = False
    foreground[20, 2:40] = foreground[40, 5:43] = True
    foreground[57, 41] = False
    return foreground


@pytest.mark.parametrize("on_disk", [False, True])
def test_hole_fill_propagates_across_chunks(outlines, on_disk, monkeypatch, tmp_path):
    monkeypatch.setattr(runners, "MAX_CELLS_IN_MEMORY", 0 if on_disk else 10**9)
    with dask.config.set({"temporary-directory": str(tmp_path / "missing")}):
        u = cenn.to_cells(da.from_array(~outlines, 32))
        result = cenn.simulate(cenn.load_template("hole_fill"), u)
    assert result.settled
    assert np.array_equal(result.output.compute() > 0, ndimage.binary_fill_holes(outlines))
    assert any(tmp_path.glob("missing/*")) == on_disk
    del result
    gc.collect()
    assert not any(tmp_path.glob("missing/*"))


def test_state_feedback_and_partial_steps_match_numpy(rng):
    template = cenn.Template(
        [[1, 2, 0]], 2, 0.1, C=[[0, 0.4, 0], [-0.3, 0.2, 0], [0, 0, 0.5]], tau=0.7
    )
    u = rng.uniform(-1, 1, (70, 90)).astype(np.float32)
    for result in cenn.transient(template, da.from_array(u, 32), [0.05, 0.25, 0.63], dt=0.1):
        expected = cenn.simulate(template, u, t_end=result.time, dt=0.1)
        assert np.array_equal(result.state.compute(), expected.state)


def test_one_oscillating_block_prevents_settling():
    oscillator = cenn.Template(
        [[0, 0, 0], [2, 2, -2], [0, 0, 0]], 0, 0, initial="input", boundary=0
    )
    u = np.zeros((40, 40), np.float32)
    u[35, 35] = 0.1
    frozen = np.ones(u.shape, bool)
    frozen[35, 35:37] = False
    options = {"frozen": frozen, "max_time": 12, "dt": 0.25, "method": "euler"}
    chunked = cenn.simulate(oscillator, da.from_array(u, 20), **options)
    assert chunked.status == "time_limit"
    assert_results_equal(chunked, cenn.simulate(oscillator, u, **options))


def test_repeating_chain_matches_numpy(outlines):
    dilate_left = cenn.Template(2, [[0, 0, 0], [0, 1, 1], [0, 0, 0]], 1)
    chain = Chain((dilate_left,), repeat=True)
    u = cenn.to_cells(~outlines[15:25, 36:50])
    assert_results_equal(cenn.simulate(chain, da.from_array(u, 5)), cenn.simulate(chain, u))


def test_simulate_rejects_out_of_range_dask_array():
    with pytest.raises(cenn.CennError, match="to_cells"):
        cenn.simulate(make_dense_template(-1), da.full((9, 9), 255.0, chunks=4))


def test_simulate_rejects_features_unsupported_on_dask():
    u = da.zeros((9, 9), chunks=4)
    with pytest.raises(cenn.CennError, match="A_map and B_map do not run on Dask"):
        cenn.simulate(make_dense_template(-1), u, B_map=np.ones((9, 9, 3, 3)))
    with pytest.raises(cenn.CennError, match="Coupled layers do not run on Dask"):
        cenn.simulate(cenn.load_template("autowaves"), u)
    with pytest.raises(cenn.CennError, match="masked array"):
        cenn.simulate(make_dense_template(-1), da.ma.masked_less(u, 0))


def test_query_planning_is_refused_by_name(monkeypatch):
    array = da.zeros((4, 4))
    monkeypatch.setattr(da, "array_expr_enabled", lambda: True)
    with pytest.raises(cenn.CennError, match=r"array\.query-planning"):
        cenn.simulate(cenn.load_template("edge"), array)
