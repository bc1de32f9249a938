"""Weights as text and as images."""

from collections.abc import Mapping, Sized

import numpy as np

from cenn.files.display import Plottable, format_summary
from cenn.files.versioned import get_stored_fields
from cenn.templates.records import LINEAR_WEIGHTS
from cenn.typing import Figure, FloatArray

_MAX_PRINTED_WEIGHTS = 200  # In a summary, a larger array is replaced by its shape.


class WeightDisplay(Plottable):
    """The summary and the figure of a `Template` or a `LayeredTemplate`."""

    nonlinear: Sized

    def __str__(self) -> str:
        rows = get_stored_fields(self)
        title = f"{type(self).__name__} {rows.pop('name')}".strip()
        rows["nonlinear"] = len(self.nonlinear) or None
        arrays = {name: rows.pop(name, None) for name in (*LINEAR_WEIGHTS, "A2", "B2", "z")}
        weights = {name: np.asarray(array) for name, array in arrays.items() if array is not None}
        for name in [name for name in weights if weights[name].size > _MAX_PRINTED_WEIGHTS]:
            rows[name] = f"shape {weights.pop(name).shape}"
        header = format_summary(title, {name: value for name, value in rows.items() if str(value)})
        return "\n".join([header, *format_weights(weights)])

    def _draw_figure(self, figure: Figure) -> None:
        fields = {name: getattr(self, name) for name in LINEAR_WEIGHTS}
        weights = {name: array for name, array in fields.items() if array is not None}
        for index, (name, array) in enumerate(weights.items(), 1):
            axes = figure.add_subplot(1, len(weights), index, title=name, xticks=[], yticks=[])
            limit = abs(array).max() or 1
            image = axes.imshow(_tile_weights(array), "RdBu_r", vmin=-limit, vmax=limit)
            figure.colorbar(image, shrink=0.8)


def _tile_weights(weights: FloatArray) -> FloatArray:
    """Return `weights` as one image: coupled layers in a (from, to) grid, and planes in a row."""
    if weights.ndim == 4:
        return np.block([list(row) for row in weights.transpose(2, 3, 0, 1)])
    return np.hstack(list(weights)) if weights.ndim == 3 else np.atleast_2d(weights)


def format_weights(weights: Mapping[str, FloatArray]) -> list[str]:
    """Format the arrays in `weights` by field name. With A2 or B2, the labels are the papers'."""
    remaining, blocks, bias_label = dict(weights), [], "z"
    if remaining.keys() & {"A2", "B2"}:
        blocks = format_second_order(*(remaining.pop(key, None) for key in ("A", "B", "A2", "B2")))
        bias_label = "I"
    bias = remaining.pop("z", None)
    for name, array in remaining.items():
        blocks += format_couplings(name, array, reads_input=name.startswith("B"))
    if bias is not None:
        blocks.append(f"\n{bias_label} = " + ", ".join(f"{value:g}" for value in bias.flat))
    return blocks


def format_couplings(title: str, weights: FloatArray, reads_input: bool) -> list[str]:
    """Format one neighbourhood or, for coupled layers, each that is not zero."""
    if weights.ndim != 4:
        return [format_matrix(title, weights)]
    unit = "input" if reads_input else "layer"
    return [
        format_matrix(f"{title} from {unit} {source} to layer {layer}", weights[..., source, layer])
        for source, layer in np.argwhere(weights.any((0, 1)))
    ]


def format_matrix(title: str, weights: FloatArray) -> str:
    """Return an empty line, `title`, and `weights` in aligned columns."""
    width = max(len(f"{weight:.4g}") for weight in weights.flat)
    text = np.array2string(
        weights,
        200,
        formatter={"float": lambda weight: f"{weight + 0:{width}.4g}"},
        separator="  ",
        threshold=weights.size,
    )
    return f"\n{title} =\n" + text.replace("[", " ").replace("]", "")


def format_second_order(
    A: FloatArray | None, B: FloatArray | None, A2: FloatArray | None, B2: FloatArray | None
) -> list[str]:
    """Format each block of weights that is not zero, with its label in the papers.

    A1 and B1 are `A` and `B`. A2k is `A2[i, j]` for the kth neighbour (i, j) in row-major order.
    """
    blocks = {"A1": A, "B1": B}
    for name, weights in ("A2", A2), ("B2", B2):
        if weights is not None:
            rows = weights.reshape(-1, *weights.shape[weights.ndim // 2 :])
            blocks |= {f"{name}{number}": block for number, block in enumerate(rows, 1)}
    return [
        format_matrix(label, block)
        for label, block in blocks.items()
        if block is not None and block.any()
    ]
