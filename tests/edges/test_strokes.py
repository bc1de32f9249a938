"""Centre lines of pen drawings."""

from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial import KDTree

import cenn
from cenn.edges.plotting import compute_length
from cenn.images import tiles

SHAPE = 160, 160


def make_line(angle, start=-70, stop=70):
    direction = np.array([np.sin(np.radians(angle)), np.cos(np.radians(angle))])
    return 80 + np.linspace(start, stop, 600)[:, None] * direction


def draw_strokes(strokes, width, shape=SHAPE):
    pixels = np.moveaxis(np.indices(shape), 0, -1)
    distances = KDTree(np.vstack(strokes)).query(pixels, distance_upper_bound=width + 1)[0]
    return np.uint8(240 - 210 * np.clip(width / 2 + 0.5 - distances, 0, 1))


def assert_strokes_are_traced_once(image, strokes, **options):
    curves = cenn.trace_edges(image, centre_line=True, **options)
    assert len(curves) == len(strokes)
    for stroke in strokes:
        curve = min(curves, key=lambda curve: KDTree(stroke).query(curve)[0].mean())
        assert KDTree(stroke).query(curve)[0].mean() < 0.5
        assert compute_length(curve) == pytest.approx(compute_length(stroke), rel=0.06)
    return curves


@pytest.mark.parametrize("width", [1.5, 4, 9])
@pytest.mark.parametrize(("rotation", "angle"), [(0, 90), (45, 90), (17, 55), (100, 30)])
def test_crossing_strokes_continue_through_junction(width, rotation, angle):
    strokes = [make_line(rotation), make_line(rotation + angle)]
    assert_strokes_are_traced_once(draw_strokes(strokes, width), strokes)


def test_stem_of_t_junction_ends_on_bar():
    strokes = [make_line(10), make_line(100, start=0)]
    curves = assert_strokes_are_traced_once(draw_strokes(strokes, 7), strokes)
    stem, bar = sorted(curves, key=len)
    assert KDTree(bar).query(stem[[0, -1]])[0].min() == 0


@pytest.mark.parametrize("is_bright", [False, True])
def test_figure_eight_under_uneven_light_is_one_closed_curve(is_bright, rng):
    angles = np.linspace(0, 2 * np.pi, 3000)
    strokes = [80 + np.column_stack([40 * np.sin(2 * angles), 70 * np.sin(angles)])]
    image = draw_strokes(strokes, 3) * np.linspace(0.5, 1, 160) + rng.normal(0, 3, SHAPE)
    image = np.uint8(image.clip(0, 255))
    (curve,) = assert_strokes_are_traced_once(~image if is_bright else image, strokes)
    assert np.array_equal(curve[0], curve[-1])


def test_threshold_and_min_length_select_strokes():
    image = np.full((60, 80), 250, np.uint8)
    image[10:12, 10:70], image[30:32, 10:70], image[50:53, 40:43] = 0, 190, 0

    def trace_rows(**options):
        curves = cenn.trace_edges(image, centre_line=True, **options)
        return sorted(np.median(curve[:, 0]) for curve in curves)

    assert trace_rows() == pytest.approx([10.5, 30.5, 51])
    assert trace_rows(threshold=0.5) == pytest.approx([10.5, 51])
    assert trace_rows(min_length=5) == pytest.approx([10.5, 30.5])


def test_missing_region_is_not_a_stroke():
    image, missing = draw_strokes([make_line(0)], 3), np.zeros(SHAPE, bool)
    missing[:, 100:110] = True
    strokes = [make_line(0, stop=19), make_line(0, start=30)]
    assert_strokes_are_traced_once(image * ~missing, strokes, missing=missing)


def test_tiled_result_matches_untiled(monkeypatch):
    image = np.tile(draw_strokes([make_line(20), make_line(70)], 5), (1, 4))
    untiled = cenn.trace_edges(image, centre_line=True)
    monkeypatch.setattr(tiles, "TILE_SIZES", (220,))
    assert np.array_equal(np.vstack(cenn.trace_edges(image, centre_line=True)), np.vstack(untiled))


@given(st.integers(0, 9999), st.integers(1, 50), st.integers(1, 50), st.floats(0, 3))
def test_any_image_gives_valid_curves(seed, height, width, blur):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).random((height, width)), blur)
    for curve in cenn.trace_edges(noise > 0.5, centre_line=True):
        assert len(curve) >= 2
        assert ((curve >= 0) & (curve <= (height - 1, width - 1))).all()


@pytest.mark.parametrize("options", [{"model": "fine"}, {"detail": 0}, {"size": 100}])
def test_centre_line_excludes_model_options(options):
    with pytest.raises(cenn.UsageError, match="omit model, detail and size"):
        cenn.trace_edges(np.zeros(SHAPE), centre_line=True, **options)


def test_command_writes_long_strokes_with_fractional_width(cli, tmp_path):
    path, output = tmp_path / "a.png", tmp_path / "a.svg"
    cenn.write_image(path, draw_strokes([make_line(0), make_line(90, 30, 50)], 3))
    options = "--centre-line", "--min-length", 30, "--width", 0.3
    assert cli("edges", path, "-o", output, *options).status == 0
    (group,) = ElementTree.parse(output).getroot()
    assert (len(group), group.get("stroke-width")) == (1, "0.3")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--centre-line"], "Add --format svg"),
        (["--min-length", 5], "Add --format svg"),
        (["--width", 0.3], "width must be"),
        (["--format", "svg", "--width", 0], "width must be"),
        (["--format", "svg", "--min-length", -1], "min_length must be"),
    ],
)
def test_command_rejects_invalid_curve_options(cli, tmp_path, options, message):
    cenn.write_image(tmp_path / "a.png", np.zeros((9, 9), np.uint8))
    result = cli("edges", tmp_path / "a.png", "-o", tmp_path / "out", *options)
    assert result.status == 2
    assert message in result.err
