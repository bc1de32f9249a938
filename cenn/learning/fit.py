"""The record of a training run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from cenn.files.display import Plottable, format_summary
from cenn.files.plots import draw_symlog_line
from cenn.learning.parameterization import GROUPS, Parameterization
from cenn.learning.training_data import Score, TrainingPair, find_margin
from cenn.templates.template import Template
from cenn.typing import Axes, Figure, FloatArray, IntArray, Line

type StopReason = Literal[
    "converged", "stalled", "saturated", "cooled", "epoch_limit", "time_limit", "quantized"
]

_REASONS = {
    "converged": "no cell is wrong",
    "stalled": "more updates do not help",
    "saturated": "every wrong cell is saturated, so the gated rule makes no update",
    "cooled": "the updates vanished because cooling reduced the rate to zero",
    "epoch_limit": "the limit on epochs was reached",
    "time_limit": "the time limit was reached",
    "quantized": "the template was exact before its weights were limited to weight_bits",
}
_STAGE_LABELS = {"least_squares": " of least squares", "evolution": " of the evolutionary search"}


class Epoch(NamedTuple):
    """The `weights` that one epoch ran, their `score`, and how they were then changed."""

    weights: FloatArray
    score: Score
    update: FloatArray  # The rule's own update.
    constraint_change: FloatArray
    # Each step by which a solver computed `update`, with the count of wrong patterns before it.
    solver_steps: Sequence[tuple[FloatArray, int]] = ()


class SolverHistory(NamedTuple):
    """For each step of the default rule: its epoch's index, wrong patterns and update norms."""

    epochs: IntArray
    error_counts: IntArray
    group_norms: dict[str, FloatArray]


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Plottable):
    """The learned template and its training history, with one update for each epoch.

    Attributes:
        templates: The best epoch's templates, one for each input channel.
        score: Their `errors`, `cells` and `rmse` on the training pairs.
        status: "converged", "stalled", "saturated", "cooled", "epoch_limit", "time_limit" or
            "quantized".
        stage: What found them: "perceptron", "plain", "lms", "least_squares" or "evolution".
        best_epoch: The index of the epoch that ran them.
        params: Which weights were learned, and which of them were tied.
        history: The weights, score and update of each epoch.
        validation: The templates' `errors`, `cells` and `rmse` on the held-out pairs, or None.
        pairs: The training pairs, on which `margin` is measured.
    """

    templates: tuple[Template, ...]
    score: Score
    status: StopReason
    stage: str
    best_epoch: int
    params: Parameterization
    history: Sequence[Epoch]
    validation: Score | None = None
    pairs: Sequence[TrainingPair] = ()

    @property
    def template(self) -> Template:
        """The template, or an edge detector's first."""
        return self.templates[0]

    @property
    def converged(self) -> bool:
        """Whether every training image settled with no wrong cell."""
        return self.status == "converged"

    @property
    def errors(self) -> int:
        """The number of training cells that `template` gets wrong."""
        return self.score.errors

    @property
    def cells(self) -> int:
        """The number of cells in the training set."""
        return self.score.cells

    @property
    def rmse(self) -> float:
        """The root mean square of d - y over the training cells."""
        return self.score.rmse

    @property
    def loss(self) -> float:
        """`errors` for bistable cells, and otherwise Σ (d - y)²."""
        return self.score.get_loss(self.params)

    @cached_property
    def margin(self) -> float | None:
        """The largest change of z, either way, that leaves every training cell correct.

        It is None if a cell is wrong or the targets are grey. Reading it runs simulations.
        """
        if self.errors or self.score.is_grey or not self.pairs:
            return None
        return find_margin(self.template, self.pairs)

    @property
    def error_counts(self) -> IntArray:
        """The number of wrong cells in each epoch."""
        return np.array([epoch.score.errors for epoch in self.history])

    @property
    def rmse_values(self) -> FloatArray:
        """The RMSE of each epoch."""
        return np.array([epoch.score.rmse for epoch in self.history])

    @cached_property
    def weights(self) -> dict[str, FloatArray]:
        """The weights that each epoch ran, by group, with the epoch as the first axis."""
        templates = [self.params.make_templates(epoch.weights)[0] for epoch in self.history]
        return {
            group: np.array([getattr(template, group) for template in templates])
            for group in GROUPS
            if getattr(self.template, group) is not None
        }

    @cached_property
    def group_norms(self) -> dict[str, FloatArray]:
        """The norm of each epoch's update to "A", "B", "z", "A2" and "B2", before constraints."""
        return self.params.compute_group_norms([epoch.update for epoch in self.history])

    @property
    def update_norms(self) -> FloatArray:
        """The Euclidean norm of each epoch's update, over all groups."""
        return np.linalg.norm(list(self.group_norms.values()), axis=0)

    @property
    def constraint_norms(self) -> FloatArray:
        """The norm of the change that constraints, as on A's centre, added to each update."""
        changes = np.array([epoch.constraint_change for epoch in self.history])
        return np.sqrt(changes**2 @ self.params.tie_counts)

    @cached_property
    def solver_history(self) -> SolverHistory:
        """The steps that add up to each epoch's update. Only the default rule has any."""
        step_counts = [len(epoch.solver_steps) for epoch in self.history]
        steps = [step for epoch in self.history for step in epoch.solver_steps]
        return SolverHistory(
            np.repeat(np.arange(len(step_counts)), step_counts),
            np.array([error_count for _, error_count in steps], int),
            self.params.compute_group_norms([update for update, _ in steps]),
        )

    @property
    def reason(self) -> str:
        """Sentences that say why training stopped, and how large the errors are."""
        verb = "Converged" if self.converged else "Did not converge"
        stage_label = _STAGE_LABELS.get(self.stage, "")
        text = f"{verb} by epoch {len(self.history)}{stage_label}: {_REASONS[self.status]}."
        if not self.converged:
            text += f" The best template {self.score.describe()}."
        if self.validation:
            text += f" On the held-out pairs it {self.validation.describe()}."
        return text

    def draw_history(self, update_axes: Axes, error_axes: Axes) -> dict[str, Line]:
        """Draw the totals and their parts on `update_axes` and `error_axes`; return the lines."""
        lines = {"all": self.draw_totals(update_axes, error_axes, "black")}
        epochs = 1 + np.arange(len(self.history))
        for index, (group, norms) in enumerate(self.group_norms.items()):
            if norms.any():
                lines[f"Δ{group}"] = draw_symlog_line(update_axes, epochs, norms, f"C{index}")
        if self.constraint_norms.any():
            lines["constraint"] = draw_symlog_line(
                update_axes, epochs, self.constraint_norms, "grey", ":"
            )
        steps = self.solver_history
        if len(steps.epochs):
            # Each epoch's steps are spread evenly over the interval before the next epoch.
            ranks = np.arange(len(steps.epochs)) - np.searchsorted(steps.epochs, steps.epochs)
            positions = 1 + steps.epochs + ranks / np.bincount(steps.epochs)[steps.epochs]
            norms = np.linalg.norm(list(steps.group_norms.values()), axis=0)
            lines["solver steps"] = draw_symlog_line(update_axes, positions, norms, "grey")
            if not self.score.is_grey:
                draw_symlog_line(error_axes, positions, steps.error_counts, "grey")
        return lines

    def draw_totals(self, update_axes: Axes, error_axes: Axes, colour: str) -> Line:
        """Draw the update norms on `update_axes` and the errors on `error_axes`, in `colour`."""
        epochs, is_grey = 1 + np.arange(len(self.history)), self.score.is_grey
        style = ".-" if len(epochs) < 40 else "-"
        draw_symlog_line(
            error_axes, epochs, self.rmse_values if is_grey else self.error_counts, colour, style
        )
        error_axes.set_ylabel("RMSE" if is_grey else "Wrong cells")
        return draw_symlog_line(update_axes, epochs, self.update_norms, colour, style)

    def __repr__(self) -> str:
        rows = {
            "reason": _REASONS[self.status],
            "stage": self.stage,
            "epochs": len(self.history),
            "errors": f"{self.errors} of {self.cells} cells",
            "rmse": self.rmse,
            "validation": self.validation.describe() if self.validation else None,
        }
        return format_summary(f"Fit: {self.status}", rows)

    def _draw_figure(self, figure: Figure) -> None:
        update_axes, error_axes = figure.subplots(1, 2, subplot_kw={"xlabel": "Epoch"})
        lines = self.draw_history(update_axes, error_axes)
        update_axes.set_ylabel("Size of the update")
        figure.legend(lines.values(), lines, loc="outside right center", frameon=False)
