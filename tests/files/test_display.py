"""Summaries for `print`, and their HTML and figures for notebooks."""

import base64
import io
import subprocess
import sys
from html.parser import HTMLParser

import dask.array as da
import numpy as np
import pytest
from matplotlib import pyplot
from PIL import Image

import cenn
import deep
from cenn.scoring import EdgeScore, MaskScore, OperatingPoint, RegionScore, plot_scores

CURVE = np.array([0.9, 0.5, 0.0])
EDGE_SCORE = EdgeScore(
    0.75, 0.8, 0.7, OperatingPoint(0.3, 0.7, 0.8, 0.75), 9, 9, [], CURVE, CURVE, 1 - CURVE
)


class NotebookOutput(HTMLParser):
    """The tags, text and images in the HTML that a notebook shows for `value`."""

    def __init__(self, value):
        super().__init__()
        self.tags, self.text, self.images = [], "", []
        self.feed(value._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "img":
            png = base64.b64decode(dict(attributes)["src"].removeprefix("data:image/png;base64,"))
            self.images.append(np.asarray(Image.open(io.BytesIO(png))))

    def handle_data(self, data):
        self.text += data


def make_result(output, status="settled"):
    return cenn.Result(output, output, 2.5, 10, status)


def test_result_prints_its_status_first_and_no_cells():
    result = make_result(np.ones((30, 30), np.float32))
    expected = ["Result: settled", "  time    2.5", "  steps   10"]
    assert repr(result).splitlines() == [*expected, "  output  ndarray (30, 30), float32"]
    failed = make_result(np.ones(3), "diverged")
    assert str(failed).startswith("Result: diverged") and failed.problem in str(failed)


@pytest.mark.parametrize(
    ("value", "expected_line", "image_count"),
    [
        (cenn.Template([1, 2, 1], 0, -1), "z = -1", 1),
        (cenn.Template(np.ones((3, 3, 3)), 0, 0, tau=2), "tau 2", 1),
        (cenn.LayeredTemplate(np.ones((3, 3, 2, 2)), None, [0, 1]), "z = 0, 1", 1),
        (cenn.LayeredTemplate(np.ones((3, 3, 9, 9)), None, [0] * 9), "A shape (3, 3, 9, 9)", 1),
        (cenn.load_template("edge,hole_fill"), "steps edge, hole_fill", 0),
        (make_result(np.ones(5)), "steps 10", 1),
        (make_result(np.ones((4, 5, 9))), "steps 10", 1),
        (EDGE_SCORE, "ods 0.75", 1),
        (MaskScore(0.5, 1 / 3, 0.6, 0.4, []), "iou 0.3333", 0),
        (RegionScore(0.6, 0.8, 1.5, 0.4), "vi 1.5", 0),
        (deep.History([3.0, 2.0]), "loss 2", 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_notebook_shows_the_summary_and_a_figure(value, expected_line, image_count):
    output = NotebookOutput(value)
    assert output.text == str(value) and len(output.text) < 700
    assert expected_line.split() in [line.split() for line in output.text.splitlines()]
    assert len(output.images) == image_count and all(image.std() for image in output.images)


def test_names_from_a_file_stay_text(tmp_path):
    text = '</pre><script>alert("&amp;")</script><img src=x onerror=alert(1)> $\\frac$'
    cenn.Template(2, 1, 0, name=text, description=text, source=text).save(tmp_path / "t.json")
    output = NotebookOutput(cenn.load_template(tmp_path / "t.json"))
    assert output.tags == ["pre", "img"] and output.text.count(text) == 3


def test_showing_a_result_does_not_compute_a_dask_array():
    def fail(block):
        raise AssertionError("The array was computed.")

    result = make_result(da.ones((4, 4)).map_blocks(fail, meta=np.empty((0, 0))))
    assert NotebookOutput(result).tags == ["pre"]
    with pytest.raises(cenn.UsageError, match="NumPy"):
        result.plot()


def test_result_plots_positive_cells_black(tmp_path):
    (axes,) = make_result(np.array([[1.0, -1.0]])).plot(tmp_path / "result.png")
    (image,) = axes.images
    assert image.to_rgba(image.get_array())[0, :, 0].tolist() == [0, 1]


def test_history_plots_each_epoch():
    loss_axes, metric_axes = deep.History([3.0, 2.0], [4.0, 2.5], [0.5, 0.9]).plot()
    pyplot.close(loss_axes.figure)
    curves = [line.get_xydata().tolist() for line in (*loss_axes.lines, *metric_axes.lines)]
    assert curves == [[[1, 3], [2, 2]], [[1, 4], [2, 2.5]], [[1, 0.5], [2, 0.9]]]


def test_fit_prints_its_status_first_and_plots_its_updates(rng, tmp_path):
    cells = rng.choice([-1.0, 1.0], (16, 16))
    fit = cenn.learn_template([cells], [-cells])
    assert NotebookOutput(fit).text.startswith("Fit: converged\n") and "0 of 256 cells" in str(fit)
    update_axes, error_axes = fit.plot(tmp_path / "fit.svg")
    np.testing.assert_array_equal(update_axes.lines[0].get_ydata(), fit.update_norms)
    np.testing.assert_array_equal(error_axes.lines[0].get_ydata(), fit.error_counts)


def test_plot_scores_returns_its_axes(tmp_path):
    axes = plot_scores({"model": EDGE_SCORE}, tmp_path / "scores.png")
    assert axes.lines[0].get_xdata().tolist() == [0.9, 0.5]


def test_printing_does_not_import_matplotlib():
    program = "import sys, cenn; str(cenn.Template(2, 1, 0)); sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
