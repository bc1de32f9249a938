"""The accuracy of predicted classes, with its baseline and the recall of each class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from cenn.typing import IntArray


@dataclass(frozen=True)
class Score:
    """The number of scored images of each class, and how many of them are classified correctly.

    Attributes:
        classes: The class names.
        image_counts: The number of images of each class.
        correct_counts: The number of those that are classified correctly.
    """

    classes: Sequence[str]
    image_counts: IntArray
    correct_counts: IntArray

    @classmethod
    def from_labels(cls, classes: Sequence[str], labels: ArrayLike, predictions: ArrayLike) -> Self:
        """Compare `predictions` with `labels`, which are both indices into `classes`."""
        labels = np.asarray(labels)
        correct_counts = np.bincount(labels[labels == predictions], minlength=len(classes))
        return cls(classes, np.bincount(labels, minlength=len(classes)), correct_counts)

    @property
    def accuracy(self) -> float:
        """The fraction of the images that are classified correctly."""
        return float(self.correct_counts.sum() / self.image_counts.sum())

    @property
    def majority_accuracy(self) -> float:
        """The accuracy of always predicting the class with the most scored images."""
        return float(self.image_counts.max() / self.image_counts.sum())

    @property
    def recalls(self) -> dict[str, float | None]:
        """The fraction of correct predictions in each class, or None if it has no image."""
        counts = zip(self.classes, self.correct_counts, self.image_counts, strict=True)
        return {name: float(correct / total) if total else None for name, correct, total in counts}

    def format_report(self, title: str) -> str:
        """Return a line with `title`, the accuracy and its baseline, then a line for each class."""
        warning = "" if self.accuracy > self.majority_accuracy else " The network does no better."
        lines = [
            f"{title}: {self.accuracy:.2%}. "
            f"Always predicting the majority class: {self.majority_accuracy:.2%}.{warning}"
        ]
        for (name, recall), count in zip(self.recalls.items(), self.image_counts, strict=True):
            result = f"recall {recall:.2%} of {count:,}" if count else "not scored, with no image"
            lines.append(f"  {name}: {result}")
        return "\n".join(lines)
