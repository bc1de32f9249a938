"""Loss functions. `loss(prediction, target)` returns the mean loss and its gradient."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import CennError, UsageError, validate_number
from cenn.kernels.layers import pointwise
from cenn.kernels.runtime.buffers import allocate_array
from cenn.typing import Array, FloatArray, Shape
from deep.layers.activations import Softmax
from deep.layers.validation import ShapeError

type Targets = Array | tuple[Array, ...]
# `T` is the type of the targets. The gradient is with respect to the prediction.
type Loss[T] = Callable[[Array, T], tuple[float, Array]]


class MeanSquaredError:
    """The mean of the squared differences between prediction and target."""

    def __call__(self, prediction: FloatArray, target: Array) -> tuple[float, FloatArray]:
        target = _reshape_target(target, prediction.shape, self)
        error = prediction - target.astype(prediction.dtype)
        return pointwise.sum_squares(error) / error.size, error * (2 / error.size)


class CrossEntropy:
    """Softmax cross-entropy over the last axis of the logits, per sample or per time step.

    Targets are class indices, or probabilities with the shape of the logits.

    Args:
        label_smoothing: The fraction of each target that is spread evenly over all classes.

    Raises:
        UsageError: If `label_smoothing` is negative, or 1 or more.
    """

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = validate_number(
            "label_smoothing", label_smoothing, at_least=0, below=1
        )

    def __call__(self, logits: FloatArray, target: Array) -> tuple[float, FloatArray]:
        class_count = logits.shape[-1]
        rows = logits.reshape(-1, class_count)
        target = self._encode_target(target, logits).reshape(rows.shape)
        if self.label_smoothing:
            target = target * (1 - self.label_smoothing) + self.label_smoothing / class_count
        shifted = rows - rows.max(axis=1, keepdims=True)
        gradient = np.exp(shifted)
        exp_sums, target_sums = gradient.sum(axis=1), target.sum(axis=1)
        row_losses = np.log(exp_sums) * target_sums - np.einsum("nc,nc->n", target, shifted)
        gradient *= (target_sums / exp_sums)[:, None]
        gradient -= target
        gradient /= len(rows)
        return float(row_losses.mean(dtype=float)), gradient.reshape(logits.shape)

    def _encode_target(self, target: Array, logits: FloatArray) -> FloatArray:
        """Convert `target` to probabilities with the shape and dtype of `logits`."""
        class_count = logits.shape[-1]
        if class_count < 2:
            raise ShapeError(
                f"CrossEntropy requires two or more logits per sample, but got {class_count}. "
                "Use BinaryCrossEntropy."
            )
        if np.shape(target) == logits.shape:
            return _validate_probabilities(np.asarray(target, logits.dtype))
        labels = _reshape_target(target, logits.shape[:-1], self)
        if labels.dtype.kind not in "biuf":
            raise CennError(f"Class labels must be numbers, but got dtype {labels.dtype}.")
        one_hot = labels[..., None] == np.arange(class_count)
        if np.count_nonzero(one_hot) != labels.size:
            invalid_label = labels[~one_hot.any(axis=-1)][0]
            raise CennError(
                f"With {class_count} outputs, class labels must be integers from 0 to "
                f"{class_count - 1}, but got {invalid_label}."
            )
        return one_hot.astype(logits.dtype)


class BinnedCrossEntropy(CrossEntropy):
    """Regression as classification, with one logit for each bin between consecutive `edges`.

    Targets outside the range of `edges` are assigned to the first or last bin.

    Args:
        edges: The boundaries of the bins.
        label_smoothing: As for `CrossEntropy`.

    Raises:
        UsageError: If `edges` is not three or more strictly increasing values.
    """

    def __init__(self, edges: ArrayLike, label_smoothing: float = 0.0) -> None:
        super().__init__(label_smoothing)
        self.edges = np.ravel(edges).astype(float)
        if len(self.edges) < 3 or not (np.diff(self.edges) > 0).all():
            raise UsageError(
                f"edges must be three or more strictly increasing values, but got {self.edges}."
            )

    def expected(self, logits: FloatArray) -> FloatArray:
        """Return the expected value of the distribution that `logits` predict."""
        return Softmax().forward(logits) @ ((self.edges[:-1] + self.edges[1:]) / 2)

    def _encode_target(self, target: Array, logits: FloatArray) -> FloatArray:
        bin_count = len(self.edges) - 1
        if logits.shape[-1] != bin_count:
            raise ShapeError(
                f"logits must have a last axis of size {bin_count}, one per bin, "
                f"but got shape {logits.shape}."
            )
        values = _reshape_target(target, logits.shape[:-1], self)
        if np.isnan(values).any():
            raise CennError("Targets must be numbers, but got NaN. Remove those samples.")
        return super()._encode_target(np.digitize(values, self.edges[1:-1]), logits)


class BinaryCrossEntropy:
    """Sigmoid cross-entropy for each logit, with targets from 0 to 1.

    The target may also be a pair `(targets, weights)`, with one weight per element.

    Args:
        positive_weight: The factor for the loss of the positive class.

    Raises:
        UsageError: If `positive_weight` is not positive.
    """

    def __init__(self, positive_weight: float = 1.0) -> None:
        self.positive_weight = validate_number("positive_weight", positive_weight, above=0)

    def __call__(
        self, logits: FloatArray, target: Array | tuple[Array, Array]
    ) -> tuple[float, FloatArray]:
        if not isinstance(target, tuple):
            target = target, np.ones_like(logits)
        targets, weights = (_reshape_target(array, logits.shape, self) for array in target)
        _validate_probabilities(targets)
        if weights.min() < 0:
            raise CennError(f"Weights must be at least 0, but got {weights.min()}.")
        gradient = allocate_array(logits.shape, logits.dtype)
        scalars = self.positive_weight, 1 / logits.size
        (partial_sums,) = pointwise.compute_binary_cross_entropy.run_into(
            (gradient,), logits, targets, weights, scalars=scalars
        )
        return float(partial_sums.sum(dtype=np.float64)) / logits.size, gradient


def accuracy(logits: FloatArray, target: Array, threshold: float | None = None) -> float:
    """Return the fraction of samples or time steps that `logits` classify as `target` does.

    Args:
        logits: The scores of the classes on the last axis. One score means two classes.
        target: Class indices, or probabilities with the shape of `logits`.
        threshold: The value above which a single score predicts the positive class: 0 for a
            logit, which is the default, or 0.5 for a probability. `fit` supplies it.

    Raises:
        UsageError: `threshold` is None and single scores all lie in 0..1, where logits and
            probabilities give different classes.
    """
    if logits.shape[-1] == 1:
        is_in_unit_range = logits.min() >= 0 and logits.max() <= 1
        if threshold is None and is_in_unit_range and ((logits > 0) != (logits > 0.5)).any():
            raise UsageError(
                "accuracy requires threshold for single outputs that all lie in 0..1. "
                "Pass threshold=0.5 for probabilities, as after Sigmoid, or threshold=0 for logits."
            )
        is_positive = _reshape_target(target, logits.shape, accuracy) > 0.5
        return float(np.mean((logits > (threshold or 0)) == is_positive))
    labels = np.argmax(target, -1) if np.shape(target) == logits.shape else target
    return float(np.mean(logits.argmax(-1) == _reshape_target(labels, logits.shape[:-1], accuracy)))


def _validate_probabilities(targets: Array) -> Array:
    if targets.min() < 0 or targets.max() > 1:
        raise CennError(
            f"Targets must be probabilities from 0 to 1, but got {targets.min()} to "
            f"{targets.max()}. Convert targets of ±1 with (targets + 1) / 2."
        )
    return targets


def _reshape_target(target: Array, shape: Shape, caller: object) -> Array:
    """Reshape `target` to `shape`, from which it may differ only by axes of length 1."""
    target = np.asarray(target)
    if [size for size in target.shape if size != 1] != [size for size in shape if size != 1]:
        name = getattr(caller, "__name__", type(caller).__name__)
        raise ShapeError(f"{name} expects targets of shape {shape}, but got shape {target.shape}.")
    return target.reshape(shape)
