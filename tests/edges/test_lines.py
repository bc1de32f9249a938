"""Connectivity and accuracy of binary edge maps and curves."""

import re
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial import KDTree
from skimage import morphology, segmentation

import cenn
from cenn.edges import detector, model_names, trace_edges
from cenn.kernels.edges.skeletons import trace_paths
from tests.edges.shapes import (
    SAMPLE_DIRECTORY,
    IdentityMaskModel,
    IdentityModel,
    compute_radii,
    count_regions,
    get_component_sizes,
    make_disc,
)


def make_ridges(*strokes, shape=(60, 80)):
    """Return Gaussian ridges for `strokes`, each a peak height and a centre-line index."""
    strength = np.zeros(shape)
    for height, centre_line in strokes:
        background = np.ones(shape, bool)
        background[centre_line] = False
        ridge = height * np.exp(-(ndimage.distance_transform_edt(background) ** 2) / 4)
        strength = np.maximum(strength, ridge)
    return np.uint8(255 * strength)


def detect_lines(strength, model=None, **options):
    return cenn.detect_edges(strength, model or IdentityModel(), binary=True, **options) > 0


def make_random_field(seed, shape, blur):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).random(shape), blur)
    return np.uint8(255 * (noise - noise.min()) / (np.ptp(noise) + 1e-9))


@pytest.mark.parametrize("model", model_names())
class TestEveryModel:
    def test_step_edge_spans_full_image_height(self, model):
        step = np.full((100, 90), 220, np.uint8)
        step[:, 45:] = 30
        rows, columns = np.nonzero(detect_lines(step, model))
        assert set(rows) == set(range(100))
        assert abs(columns - 44.5).max() <= 1.5

    def test_natural_image_has_few_small_components(self, model):
        sizes = get_component_sizes(
            detect_lines(cenn.read_image(SAMPLE_DIRECTORY / "astronaut.jpg")[:256], model)
        )
        assert (sizes < 10).mean() < 0.15

    def test_blank_image_has_no_curves(self, model):
        assert trace_edges(np.full((30, 40), 128, np.uint8), model) == []


# `first-order` responds only on the dark side of an edge, so its curve is offset from the edge.
@pytest.mark.parametrize("model", sorted({*model_names()} - {"first-order"}))
def test_disc_is_one_closed_curve_within_half_pixel(model):
    (curve,) = trace_edges(make_disc((120, 140), 40), model)
    assert np.array_equal(curve[0], curve[-1])
    assert abs(compute_radii((120, 140), curve) - 40).max() < 0.5


def test_weak_line_ends_on_strong_line_at_t_junction():
    tee = make_ridges((1, np.s_[20]), (0.5, np.s_[20:, 40]))
    assert count_regions(detect_lines(tee)) == 3
    stem, bar = sorted(trace_edges(tee, IdentityModel()), key=len)
    assert sorted(bar[[0, -1], 1]) == [0, 79]
    assert sorted(KDTree(bar).query(stem[[0, -1]])[0])[0] == 0
    assert stem[:, 0].max() == 59


def test_weak_ridge_is_kept_only_to_close_gap():
    strong = (0.9, np.s_[30, 10:35]), (0.9, np.s_[30, 44:70])
    assert len(get_component_sizes(detect_lines(make_ridges(*strong)))) == 2
    joined = detect_lines(make_ridges(*strong, (0.24, np.s_[30, 35:44]), (0.24, np.s_[10])))
    assert len(get_component_sizes(joined)) == 1
    assert not joined[:20].any()


def test_lines_three_pixels_apart_are_not_merged():
    strength = np.zeros((40, 40), np.uint8)
    strength[8:32, [17, 20]] = 255
    assert (
        len(get_component_sizes(detect_lines(strength)))
        == len(trace_edges(strength, IdentityModel()))
        == 2
    )


@given(st.integers(0, 9999), st.integers(1, 40), st.integers(1, 40), st.floats(0, 2))
def test_trace_paths_uses_each_link_once(seed, height, width, blur):
    lines = np.pad(morphology.thin(make_random_field(seed, (height, width), blur) > 128), 1)
    order, starts = trace_paths(lines.ravel(), width + 2, np.flatnonzero(lines))
    traced_links = [sorted(link) for a, b in pairwise(starts) for link in pairwise(order[a:b])]
    links = [
        [y * (width + 2) + x, (y + dy) * (width + 2) + x + dx]
        for y, x in np.argwhere(lines)
        for dy, dx in [(0, 1), (1, -1), (1, 0), (1, 1)]
        if lines[y + dy, x + dx] and not (dy and dx and (lines[y + dy, x] or lines[y, x + dx]))
    ]
    assert sorted(traced_links) == sorted(links)


@given(st.integers(0, 9999), st.integers(1, 60), st.integers(1, 60), st.floats(0.5, 3))
def test_lines_are_thin_and_curves_follow_them(seed, height, width, blur):
    strength = make_random_field(seed, (height, width), blur)
    for model in IdentityModel(), IdentityMaskModel():
        lines = detect_lines(strength, model)
        assert np.array_equal(morphology.thin(lines), lines)
        for curve in trace_edges(strength, model):
            assert ((curve >= 0) & (curve <= (height - 1, width - 1))).all()
            assert KDTree(np.argwhere(lines)).query(curve)[0].max() < 3


@pytest.mark.parametrize("model", [IdentityModel(), IdentityMaskModel()])
@pytest.mark.parametrize("options", [{"binary": True}, {"width": 3}, {}])
def test_tiled_and_chunked_results_match_untiled(model, options, monkeypatch):
    da = pytest.importorskip("dask.array")
    strength = make_random_field(0, (420, 330), 3)
    untiled = cenn.detect_edges(strength, model, **options)
    monkeypatch.setattr(detector, "_LINE_TILE_SIZE", 100)
    tiled = cenn.detect_edges(strength, model, **options)
    np.testing.assert_allclose(tiled, untiled, atol=1e-4)
    chunked = cenn.detect_edges(da.from_array(strength, 130), model, **options)
    assert np.array_equal(chunked.compute(), tiled)


class TestMasks:
    @pytest.fixture
    def walls(self, rng):
        """Return the distance to the centres of wide cell walls, and their flat strength map."""
        seeds = np.stack(np.mgrid[20:160:40, 20:200:40], -1).reshape(-1, 2)
        pixels = np.moveaxis(np.indices((160, 200)), 0, -1)
        cells = KDTree(seeds + rng.uniform(-6, 6, seeds.shape)).query(pixels)[1]
        wall_distance = ndimage.distance_transform_edt(~segmentation.find_boundaries(cells))
        return wall_distance, np.uint8(
            np.clip(4.5 - wall_distance, 0, 1) * rng.uniform(230, 255, wall_distance.shape)
        )

    def test_mask_equals_thresholded_strength(self, walls):
        _, strength = walls
        assert np.array_equal(
            cenn.detect_edges(strength, IdentityMaskModel(), mask=True), strength > 127
        )

    @pytest.mark.parametrize("options", [{"binary": True}, {}])
    def test_lines_are_centred_and_enclose_every_cell(self, walls, options):
        wall_distance, strength = walls
        lines = cenn.detect_edges(strength, IdentityMaskModel(), **options) > 0.1
        assert count_regions(lines) == 20
        assert wall_distance[lines].mean() < 0.3
        # At the image border, a skeleton bends towards a corner of its mask.
        assert (wall_distance * lines)[8:-8, 8:-8].max() <= 1.5

    def test_curves_are_centred(self, walls):
        wall_distance, strength = walls
        points = np.vstack(trace_edges(strength, IdentityMaskModel()))
        assert ndimage.map_coordinates(wall_distance, points.T, order=1).mean() < 0.3


def test_svg_approximates_disc_with_few_cubics(cli, tmp_path):
    cenn.write_image(tmp_path / "disc.png", make_disc((120, 140), 40))
    assert cli("edges", tmp_path / "disc.png", "-o", tmp_path / "disc.svg").status == 0
    svg_root = ElementTree.parse(tmp_path / "disc.svg").getroot()
    assert svg_root.get("viewBox") == "0 0 140 120"
    (path,) = (element.get("d") for element in svg_root.iter("{http://www.w3.org/2000/svg}path"))
    assert re.fullmatch(r"M\S+( C\S+ \S+ \S+){4,24} Z", path)
    controls = np.array(re.findall(r"([-\d.]+),([-\d.]+)", path), float)[:, ::-1] - 0.5
    t = np.linspace(0, 1, 20)[:, None]
    bernstein_basis = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    points = np.vstack(
        [bernstein_basis @ controls[index : index + 4] for index in range(0, len(controls) - 1, 3)]
    )
    assert abs(compute_radii((120, 140), points) - 40).max() < 0.5
