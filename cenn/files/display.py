"""Summaries of results and templates, for `print` and for notebooks."""

import base64
import html
import io
from collections.abc import Mapping
from typing import Protocol

from cenn.errors import UsageError
from cenn.files.plots import open_figure
from cenn.typing import Axes, Figure, StrPath

_FIGURE_SIZE = 7, 3  # In inches.


class _PrettyPrinter(Protocol):
    def text(self, text: str) -> None: ...


class Displayable:
    """An object whose `str` is a short summary, which IPython and notebooks show."""

    __slots__ = ()

    def _repr_pretty_(self, printer: _PrettyPrinter, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


class Plottable(Displayable):
    """A `Displayable` that also draws itself, which a notebook shows below the summary."""

    __slots__ = ()

    def plot(self, path: StrPath | None = None) -> list[Axes]:
        """Plot the figure that a notebook shows.

        Args:
            path: A .png, .svg, .pdf or .jpg file to write. By default, it is left to pyplot.

        Returns:
            The axes of the figure.

        Raises:
            UsageError: If `path` has another suffix, or the data is not a NumPy array to plot.
        """
        if not self._is_plottable():
            raise UsageError(
                f"plot requires NumPy arrays of 1 to 3 axes, but this {type(self).__name__} has "
                "others. Convert them with numpy.asarray, and plot a slice."
            )
        with open_figure(path, *_FIGURE_SIZE) as figure:
            self._draw_figure(figure)
        return figure.axes

    def _is_plottable(self) -> bool:
        return True

    def _draw_figure(self, figure: Figure) -> None:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        if not self._is_plottable():
            return super()._repr_html_()
        import matplotlib.figure

        # A figure of pyplot's would be shown a second time.
        figure, png = matplotlib.figure.Figure(_FIGURE_SIZE, layout="constrained"), io.BytesIO()
        self._draw_figure(figure)
        figure.savefig(png, format="png", dpi=90)
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        return f'{super()._repr_html_()}<img src="{source}" alt="Plot of the summary above">'


def format_summary(title: str, rows: Mapping[str, object]) -> str:
    """Return `title` above the aligned labels and values of `rows`, except those that are None."""
    rows = {label: value for label, value in rows.items() if value is not None}
    width = max(map(len, rows), default=0)
    lines = [
        f"  {label:{width}}  {value:{'.4g' if isinstance(value, float) else ''}}"
        for label, value in rows.items()
    ]
    return "\n".join([title, *lines])
