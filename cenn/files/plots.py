"""Figure creation and saving, shared by every `--plot` option."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cenn.errors import UsageError
from cenn.files.atomic import atomic_path
from cenn.typing import Array, Axes, Cells, Figure, Image, Line, StrPath

MAX_PLOTTED_IMAGES = 4
_MAX_PLOTTED_SIZE = 1024  # Longer axes are subsampled.


def get_plot_format(path: Path) -> str:
    """Return the Matplotlib format for the suffix of `path`. Call it before a long job starts."""
    suffix = path.suffix.lower()
    if suffix not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise UsageError(f"The plot path must end in .png, .svg, .pdf or .jpg, but got {path}.")
    return suffix[1:]


@contextmanager
def open_figure(path: StrPath | None, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of `width` by `height` inches, and save it to `path` on exit.

    If `path` is None, the figure belongs to pyplot, so that the caller can show or change it.
    """
    import matplotlib.figure

    with matplotlib.rc_context({"text.parse_math": False}):  # A $ in user text is literal.
        if path is None:
            from matplotlib import pyplot

            yield pyplot.figure(figsize=(width, height), layout="constrained")
            return
        figure = matplotlib.figure.Figure((width, height), dpi=120, layout="constrained")
        yield figure
        with atomic_path(path) as temporary_path:
            figure.savefig(temporary_path, format=get_plot_format(Path(path)))


def draw_cells(figure: Figure, cells: Cells, title: str) -> None:
    """Draw `cells` as a curve, as an image, or as the first few images along a third axis."""
    step = 1 + max(cells.shape[:2]) // _MAX_PLOTTED_SIZE
    if cells.ndim == 1:
        axes = figure.subplots()
        axes.plot(range(0, len(cells), step), cells[::step])
        axes.set(xlabel="Index", ylabel=title)
        return
    images = {title: cells}
    if cells.ndim == 3:
        indices = range(min(cells.shape[2], MAX_PLOTTED_IMAGES))
        images = {f"{title}[..., {index}]": cells[..., index] for index in indices}
    for index, (label, image) in enumerate(images.items(), 1):
        axes = figure.add_subplot(1, len(images), index, title=label, xticks=[], yticks=[])
        axes.imshow(image[::step, ::step], "gray_r", vmin=-1, vmax=1)


def draw_symlog_line(
    axes: Axes, epochs: Array, values: Array, colour: str, style: str = "-"
) -> Line:
    """Plot `values`, and rescale `axes` to cover all of its lines."""
    (line,) = axes.plot(epochs, values, style, color=colour, linewidth=1)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    _set_symlog_scale(axes)
    return line


def _set_symlog_scale(axes: Axes) -> None:
    """Give `axes` a logarithmic scale that covers its lines and includes zero."""
    import numpy as np  # Commands import this module before `--workers` limits BLAS.

    values = np.concatenate([line.get_ydata() for line in axes.lines])
    positive = values[values > 0] if values.any() else np.ones(1)
    smallest = 10 ** np.floor(np.log10(max(positive.min(), 1e-7 * positive.max())))
    axes.set_yscale("symlog", linthresh=smallest)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylim(-smallest / 10, 3 * float(positive.max()))


def plot_image_rows(path: Path, rows: Sequence[Sequence[Image]], titles: Sequence[str]) -> None:
    """Plot `rows` of grey images in 0..1, or RGB images, under the column `titles` to `path`."""
    height = sum(min(max(len(image) / image.shape[1], 0.2), 2) for image, *_ in rows)
    with open_figure(path, 5 * len(titles), 5 * height + 0.4) as figure:
        grid = figure.subplots(len(rows), len(titles), squeeze=False)
        for row_axes, row in zip(grid, rows, strict=True):
            for axes, image in zip(row_axes, row, strict=True):
                axes.imshow(image, "gray", vmin=0, vmax=1)
                axes.set_axis_off()
        for axes, title in zip(grid[0], titles, strict=True):
            axes.set_title(title)
