"""Plots of update norms and errors by epoch."""

from collections.abc import Mapping
from pathlib import Path

from cenn.errors import UsageError
from cenn.files.plots import open_figure
from cenn.learning.fit import Fit
from cenn.typing import Array, Line


def plot_fits(
    fits: Mapping[str, Fit], path: str | Path | None = None, *, overlay: bool = False
) -> Array:
    """Plot the update norms of each of `fits` above its errors: wrong cells, or RMSE if grey.

    Args:
        fits: The fits by label, such as one for each rule, rate or seed.
        path: The image file to write. By default the figure is pyplot's, to show or change.
        overlay: Whether all fits share one column, with a colour each and no line for each group.

    Returns:
        The axes, with shape (2, columns).

    Raises:
        UsageError: If `fits` is not a dictionary of fits, or `path` has an unknown suffix.
    """
    if not (
        isinstance(fits, Mapping) and fits and all(isinstance(fit, Fit) for fit in fits.values())
    ):
        raise UsageError(f"fits must map one or more labels to a Fit each, but got {fits!r:.40}.")
    column_count = 1 if overlay else len(fits)
    with open_figure(path, 3.4 + 2.6 * column_count, 4.4) as figure:
        grid = figure.subplots(2, column_count, sharex="col", squeeze=False)
        lines: dict[str, Line] = {}
        for index, (label, fit) in enumerate(fits.items()):
            if overlay:
                lines[str(label)] = fit.draw_totals(grid[0, 0], grid[1, 0], f"C{index}")
            else:
                lines |= fit.draw_history(*grid[:, index])
                title = f"{label}: {fit.status.replace('_', ' ')}"
                grid[0, index].set_title(title, size=10, parse_math=False)
        figure.legend(lines.values(), lines, loc="outside right center", frameon=False)
        for error_axes in grid[1]:
            error_axes.set_xlabel("Epoch")
        grid[0, 0].set_ylabel("Size of the update")
    return grid
