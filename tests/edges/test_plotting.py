"""The order of curves for a plotter, and their export as SVG."""

from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cenn
from cenn.edges.plotting import order_curves
from tests.edges.shapes import SAMPLE_DIRECTORY

SQUARE = np.array([[1, 2], [1, 8], [7, 8], [7, 2], [1, 2]])


def measure_travel(curves):
    """Return the distance that a raised pen travels, from the origin."""
    moves = pairwise([np.zeros((1, 2)), *curves])
    return sum(np.linalg.norm(second[0] - first[-1]) for first, second in moves)


def order_greedily(curves):
    remaining, ordered, pen = dict(enumerate(curves)), [], np.zeros(2)
    while remaining:
        options = [(key, curve[::step]) for key, curve in remaining.items() for step in (1, -1)]
        key, curve = min(options, key=lambda option: np.hypot(*(option[1][0] - pen)))
        del remaining[key]
        ordered.append(curve)
        pen = curve[-1]
    return ordered


def list_segments(curves):
    return sorted(sorted(pair) for curve in curves for pair in pairwise(curve.tolist()))


@given(st.integers(0, 9999), st.integers(0, 40), st.sampled_from([0.01, 1, 100]))
def test_order_keeps_segments_and_travels_no_more_than_greedy_order(seed, count, aspect_ratio):
    rng = np.random.default_rng(seed)
    curves = [rng.random((4, 2)) ** 3 * (50, 50 * aspect_ratio) for _ in range(count)]
    for loop in curves[::3]:
        loop[-1] = loop[0]
    ordered = order_curves(curves)
    assert len(ordered) == count
    assert list_segments(ordered) == list_segments(curves)
    assert measure_travel(ordered) <= measure_travel(order_greedily(curves)) + 1e-6


def test_write_svg_sets_page_stroke_and_closed_path(tmp_path):
    path = tmp_path / "a.svg"
    cenn.write_svg(path, [SQUARE, SQUARE[:2]], (10, 20, 3), width=0.25, resolution=(2, 4))
    root = ElementTree.parse(path).getroot()
    assert [root.get(name) for name in ("width", "height")] == ["10mm", "2.5mm"]
    assert root.get("viewBox") == "0 0 20 10"
    assert root[0].get("stroke-width") == "0.25"
    square, line = (element.get("d") for element in root[0])
    assert square.startswith("M2.50,1.50 ") and square.endswith(" 2.50,1.50 Z")
    assert line == "M2.50,1.50 C4.50,1.50 6.50,1.50 8.50,1.50"


def test_write_svg_accepts_no_curves(tmp_path):
    cenn.write_svg(tmp_path / "a.svg", [], (10, 20))
    assert len(ElementTree.parse(tmp_path / "a.svg").getroot()[0]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "a.png"}, "path must end in .svg"),
        ({"curves": SQUARE}, r"curves\[0\] must be an \(N, 2\) array"),
        ({"curves": [SQUARE, SQUARE * np.nan]}, r"curves\[1\] must be"),
        ({"shape": np.zeros((4, 4))}, "shape must start with"),
        ({"shape": (0, 4)}, "length in shape must be"),
        ({"width": 0}, "width must be"),
        ({"width": "1"}, "width must be"),
        ({"resolution": 300}, "resolution must be"),
    ],
)
def test_write_svg_rejects_invalid_argument(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cenn.UsageError, match=message):
        cenn.write_svg(**{"path": "a.svg", "curves": [SQUARE], "shape": (9, 9), **arguments})
    assert not list(tmp_path.iterdir())


def test_traced_curves_are_ordered_and_reach_min_length():
    image = cenn.read_image(SAMPLE_DIRECTORY / "astronaut.jpg")[:256]
    curves = cenn.trace_edges(image)
    assert measure_travel(curves) < measure_travel(order_greedily(curves))
    lengths = [np.linalg.norm(np.diff(curve, axis=0), axis=1).sum() for curve in curves]
    expected_count = sum(length >= 30 for length in lengths)
    assert 0 < len(cenn.trace_edges(image, min_length=30)) == expected_count < len(curves)
