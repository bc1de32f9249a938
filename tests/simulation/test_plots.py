import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import cenn

CHAOS = cenn.load_template("three_cell_chaos")


def test_transient_plot_needs_no_path():
    axes = cenn.plot_transient(cenn.Template(0, 0, 0.5), np.zeros((3, 3)), t_end=4)
    (line,) = axes.lines
    np.testing.assert_allclose(line.get_ydata(), 0.5 - 0.5 * np.exp(-line.get_xdata()), atol=1e-4)
    assert axes.figure is pyplot.gcf()
    pyplot.close(axes.figure)


def test_phase_portrait_draws_the_selected_cells_on_given_axes():
    ax = Figure().subplots()
    assert cenn.plot_phase_portrait(CHAOS, x0=[0.1] * 3, cells=[2, 0], t_end=9, ax=ax) is ax
    expected = cenn.simulate(CHAOS, [0.1] * 3, t_end=9).state[[2, 0]]
    np.testing.assert_array_equal(ax.lines[0].get_xydata()[[0, -1]], [[0.1, 0.1], expected])
    with pytest.raises(cenn.UsageError, match="two cells"):
        cenn.plot_phase_portrait(CHAOS, [0.1] * 3, cells=[0])


def test_bifurcation_diagram_shows_equilibrium_and_cycle(tmp_path):
    def make_template(gain):
        return cenn.LayeredTemplate([[[[gain, 2], [-2, gain]]]], None, [0, 0])

    path = tmp_path / "diagram.png"
    axes = cenn.plot_bifurcation_diagram(
        make_template, [0.5, 2], None, path, x0=[0.1, 0.1], t_end=100
    )
    gains, maxima = axes.lines[0].get_data()
    cycle = cenn.transient(make_template(2), None, np.arange(50, 60, 0.02), [0.1, 0.1], dt=0.02)
    np.testing.assert_allclose(maxima[gains == 0.5], 0, atol=1e-9)
    np.testing.assert_allclose(maxima[gains == 2], max(r.state[0] for r in cycle), atol=0.02)
    assert 6 <= np.sum(gains == 2) <= 7 and path.stat().st_size  # The period is 7.58.
