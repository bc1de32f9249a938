"""Precision-recall plots, and reading of published curves to include in them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cenn.errors import CennError
from cenn.files.plots import open_figure
from cenn.scoring.curves import EdgeScore, OperatingPoint, compute_f_measure, find_best_point
from cenn.typing import Axes, StrPath


class Curve(NamedTuple):
    """A precision-recall curve that was read from a file."""

    recall: NDArray[np.float64]
    precision: NDArray[np.float64]
    best: OperatingPoint


def read_curves(*paths: StrPath) -> dict[str, Curve]:
    """Read precision-recall curves in the official benchmark's format.

    Args:
        *paths: `*_thr.txt` files, or directories that contain some.

    Returns:
        The curves by name, for `plot_scores`.

    Raises:
        CennError: If a file is not a curve, or a directory contains none.
    """
    curves = {}
    for path in map(Path, paths):
        files = sorted(path.rglob("[!.]*_thr.txt")) if path.is_dir() else [path]
        if not files:
            raise CennError(
                f"The directory {path} contains no *_thr.txt files. Pass such a file, or a "
                "directory that contains some."
            )
        for file in files:
            name = re.sub(r"(^eval)?(_bdry)?_thr$", "", file.stem) or file.absolute().parent.name
            curves[str(file) if name in curves else name] = _read_curve(file)
    return curves


def plot_scores(scores: Mapping[str, EdgeScore | Curve], path: StrPath | None = None) -> Axes:
    """Plot precision-recall curves, with ODS markers and iso-F contours.

    Args:
        scores: Results of `score_edges` or `read_curves`, by their names in the legend.
        path: A .png, .svg, .pdf or .jpg file to write. By default, the figure is left to pyplot.

    Returns:
        The Matplotlib axes.

    Raises:
        UsageError: If `path` has another suffix.
    """
    ranked = sorted(scores.items(), key=lambda item: -item[1].best.f)
    with open_figure(path, 5.5, 5.3 + 0.22 * len(scores)) as figure:
        axes = figure.subplots()
        grid = np.linspace(0, 1, 201)
        f_values = np.arange(1, 10) / 10
        axes.contour(
            grid,
            grid,
            compute_f_measure(grid, grid[:, None]),
            f_values,
            colors="0.8",
            linewidths=0.7,
        )
        for f_value in f_values:
            axes.text(
                1.01, f_value / (2 - f_value), f"F {f_value}", color="0.5", size=8, va="center"
            )

        lines = []
        for _, score in ranked:
            # Precision is undefined at thresholds above the maximum strength.
            is_defined = score.recall > 0
            style = "--" if isinstance(score, Curve) else "-"
            lines += axes.plot(score.recall[is_defined], score.precision[is_defined], style)
            axes.plot(score.best.recall, score.best.precision, "o", color=lines[-1].get_color())
        labels = [f"ODS {score.best.f:.3f}  {name}" for name, score in ranked]
        figure.legend(lines, labels, loc="outside lower center", frameon=False)
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Recall", ylabel="Precision", aspect="equal")
    return axes


def _read_curve(path: Path) -> Curve:
    text = path.read_text("utf-8-sig", "replace")
    rows = [re.split(r"[\s,;]+", line.strip(" \t,;")) for line in text.splitlines()]
    try:
        thresholds, recall, precision, f = np.array([row for row in rows if any(row)], float).T
    except ValueError:
        thresholds = recall = precision = f = np.ones(1) * np.inf
    # Some benchmarks write NaN for 0 / 0 at the highest thresholds.
    is_valid = ~np.isnan(recall + precision)
    rates = np.array([recall, precision, f])[:, is_valid]
    if not (is_valid.any() and (np.abs(rates - 0.5) <= 0.5).all()):
        raise CennError(
            f"{path} is not a curve. Each line must contain a threshold, then recall, precision "
            "and F from 0 to 1, as in eval_bdry_thr.txt."
        )
    return Curve(rates[0], rates[1], find_best_point(thresholds[is_valid], rates[0], rates[1]))
