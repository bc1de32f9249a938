"""`fit`: training on arrays, in epochs of shuffled batches."""

import inspect
import math
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from numbers import Real
from pathlib import Path
from typing import cast, override

import numpy as np

from cenn.errors import CennError, UsageError, validate_integer
from cenn.files.display import Plottable, format_summary
from cenn.files.provenance import DIGEST_PREFIX, Provenance, make_provenance
from cenn.kernels.runtime.buffers import ceil_divide
from cenn.typing import Array, Figure, IntArray, StrPath
from deep import storage
from deep.holdout import group_identical_samples, split_holdout
from deep.layers.activations import Sigmoid
from deep.layers.base import Layer
from deep.layers.cascade import get_output_layer
from deep.layers.serialization import serialize_layer
from deep.layers.validation import ShapeError, convert_to_array
from deep.losses import BinaryCrossEntropy, CrossEntropy, Loss, MeanSquaredError, Targets, accuracy
from deep.optimizers import Adam, Optimizer, Schedule
from deep.prediction import convert_samples, predict
from deep.trainer import Diverged, Trainer
from deep.training_loop import Budget, Checkpoint, Progress, TrainingRun

type Metric[T] = Callable[[Array, T], float]
type Augmentation[T] = Callable[[Array, T, np.random.Generator], tuple[Array, T]]


@dataclass
class History(Plottable):
    """Training statistics, with one list entry per epoch.

    Attributes:
        loss: The mean loss of the training batches.
        validation_loss: The loss on the validation data, if there is any.
        validation_metric: The `metric` of `fit` on the validation data, if there is one.
        seconds: The duration of the epoch.
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_metric: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    @property
    def epochs(self) -> int:
        """The number of completed epochs."""
        return len(self.loss)

    @property
    def best_epoch(self) -> int:
        """The index of the lowest validation loss, or of the last epoch without validation."""
        return int(np.argmin(self.validation_loss)) if self.validation_loss else self.epochs - 1

    def format_last_epoch(self) -> str:
        """Format the statistics of the last epoch as one line of text."""
        columns = {name.replace("_", " "): values for name, values in vars(self).items()}
        parts = [f"{name} {values[-1]:.4g}" for name, values in columns.items() if values]
        return f"epoch {self.epochs}: {', '.join(parts)}"

    def __str__(self) -> str:
        rows = {name: values[-1] for name, values in vars(self).items() if values}
        return format_summary(f"History: epoch {self.epochs}", rows)

    def _draw_figure(self, figure: Figure) -> None:
        panels = {"Loss": {"training": self.loss, "validation": self.validation_loss}}
        if self.validation_metric:
            panels["Metric"] = {"validation": self.validation_metric}
        for index, (title, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), index, xlabel="Epoch", ylabel=title)
            for label, values in curves.items():
                if values:
                    colour = "C0" if label == "training" else "C1"
                    axes.plot(range(1, len(values) + 1), values, f".-{colour}", label=label)
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.legend()


def fit[T: Targets](
    net: Layer,
    x: Array,
    y: T,
    *,
    loss: Loss[T],
    optimizer: Optimizer | None = None,
    epochs: int = 1,
    batch_size: int | None = 32,
    seed: int = 0,
    augment: Augmentation[T] | None = None,
    validation: float | tuple[Array, T] | None = None,
    metric: Metric[T] | None = None,
    patience: int | None = None,
    schedule: Schedule | None = None,
    clip_norm: float | None = None,
    l1: float = 0.0,
    l2: float = 0.0,
    checkpoint: StrPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_settings: Mapping[str, object] | None = None,
    progress: bool = False,
    on_batch: Callable[[int, int, float], object] | None = None,
    on_epoch: Callable[[History], object] | None = None,
) -> History:
    """Train `net` on the samples `x` and the targets `y`.

    Args:
        net: The network, which is modified in place.
        x, y: The samples and their targets, along the first axis.
        loss: The function to minimise.
        optimizer: By default `Adam()`.
        epochs: The number of passes over the training samples, including any before a resume.
        batch_size: The number of samples per step, or None for all.
        seed: The seed of the initial weights, the sample order, dropout and `augment`.
        augment: Returns a modified batch.
        validation: A pair (x, y), or the fraction of the samples to hold out. The hold-out is
            random but independent of `seed`, and shares no identical sample with the rest.
        metric: Evaluated on the validation data after each epoch.
        patience: Stop after this many epochs without a lower validation loss, and restore the
            best weights.
        schedule: Maps the completed fraction of the run to a factor for the learning rate.
        clip_norm, l1, l2: As for `Trainer`.
        checkpoint: The file to write after each epoch.
        resume: Continue from `checkpoint` if it exists, as if the run had not been interrupted.
        overwrite: Replace an existing `checkpoint`.
        checkpoint_settings: The named values that must be equal for a run to resume. By default
            they are the data, the layers and the arguments above, except `epochs`.
        progress: Print the hold-out and each epoch's statistics to standard error.
        on_batch: Called after each step with the completed steps, the total steps and the loss.
        on_epoch: Called after each epoch.

    Returns:
        The statistics of each epoch.

    Raises:
        UsageError: An argument is invalid, or `checkpoint` exists and may not be resumed or
            replaced.
        Diverged: The loss is not finite. `net` and `checkpoint` then have the weights of the
            last completed epoch.

    Examples:
        >>> x = np.linspace(-1, 1, 32).reshape(-1, 1)
        >>> net = deep.Sequential(deep.Dense(1, 1))
        >>> history = net.fit(
        ...     x, 2 * x, loss=deep.MeanSquaredError(), optimizer=deep.SGD(0.5), epochs=30
        ... )
        >>> round(net.predict([[3.0]]).item(), 2)
        6.0
    """
    x, y = _convert_dataset(x, y)
    training_indices, validation_data = _split_dataset(x, y, validation)
    sample_count = len(training_indices)
    epochs = validate_integer("epochs", epochs)
    batch_size = sample_count if batch_size is None else validate_integer("batch_size", batch_size)
    patience = None if patience is None else validate_integer("patience", patience)
    if (patience or metric) and not validation_data:
        raise UsageError(
            f"patience and metric require validation data, but got validation={validation!r}. "
            "Pass a fraction such as 0.2, or a pair (x, y)."
        )
    if resume and checkpoint is None:
        raise UsageError("resume=True requires checkpoint=PATH, but got checkpoint=None.")
    trainer = Trainer(net, loss, optimizer or Adam(), seed, clip_norm, l1, l2)
    if cast(object, metric) is accuracy:
        threshold = _get_decision_threshold(net, loss, y)
        metric = cast("Metric[T]", partial(accuracy, threshold=threshold))
    run = _EpochRun(
        trainer=trainer,
        budget=Budget(steps=epochs * ceil_divide(sample_count, batch_size)),
        x=x,
        y=y,
        training_indices=training_indices,
        validation_data=validation_data,
        batch_size=batch_size,
        augment=augment,
        schedule=schedule,
        metric=metric,
        max_stalled_epochs=patience,
        on_batch=on_batch,
    )
    if checkpoint is not None:
        provenance = make_provenance(checkpoint_settings or run.get_settings() | {"seed": seed})
        run.checkpoint = Checkpoint(Path(checkpoint), provenance, resume, overwrite)
    if progress and validation_data:
        print(_format_holdout(sample_count, validation_data[1], loss), file=sys.stderr)

    def report_epoch(_: Progress) -> None:
        if progress:
            print(run.history.format_last_epoch(), file=sys.stderr)
        if on_epoch:
            on_epoch(run.history)

    try:
        run.train(on_score=report_epoch)
    except Diverged:
        storage.assign_weights(net, run.epoch_start_weights)
        raise
    if patience and trainer.extra_arrays:
        storage.assign_weights(net, trainer.extra_arrays)
    net.reset_state()
    return run.history


@dataclass(kw_only=True)
class _EpochRun[T: Targets](TrainingRun[T]):
    """A run that validates after each epoch. The fields are the validated arguments of `fit`."""

    x: Array
    y: T
    training_indices: IntArray
    validation_data: tuple[Array, T] | None
    batch_size: int
    augment: Augmentation[T] | None
    schedule: Schedule | None
    metric: Metric[T] | None
    max_stalled_epochs: int | None
    on_batch: Callable[[int, int, float], object] | None

    def __post_init__(self) -> None:
        self.history, self._step_count = History(), cast(int, self.budget.steps)
        self._steps_per_epoch = ceil_divide(len(self.training_indices), self.batch_size)

    @override
    def train_batch(self) -> float:
        step, rng = self.progress.steps, self.trainer.rng
        start = step % self._steps_per_epoch * self.batch_size
        if start == 0:
            self._order, self._loss_sum = rng.permutation(self.training_indices), 0.0
            self._epoch_start_time = time.perf_counter()
            self.epoch_start_weights = _copy_weights(self.trainer.net)
        indices = self._order[start : start + self.batch_size]
        batch = self.x[indices], _select_targets(self.y, indices)
        if self.augment:
            batch = self.augment(*batch, rng)
        rate_factor = self.schedule((step + 0.5) / self._step_count) if self.schedule else 1.0
        loss = self.trainer.step(*batch, rate_factor)
        self._loss_sum += loss * len(indices)
        if self.on_batch:
            self.on_batch(step + 1, self._step_count, loss)
        return loss

    @override
    def is_validation_due(self, previous_fraction: float) -> bool:
        return self.progress.steps % self._steps_per_epoch == 0

    @override
    def validate_model(self) -> float:
        history, score = self.history, 0.0
        self.trainer.validate_weights()
        history.loss.append(self._loss_sum / len(self.training_indices))
        if self.validation_data:
            x, y = self.validation_data
            outputs = predict(self.trainer.net, x)
            score = -self.trainer.loss(outputs, y)[0]
            if not math.isfinite(score):
                raise Diverged(
                    f"The validation loss must be finite, but got {-score}. "
                    "Check the validation data for NaN."
                )
            history.validation_loss.append(-score)
            if self.metric:
                history.validation_metric.append(float(self.metric(outputs, y)))
        history.seconds.append(time.perf_counter() - self._epoch_start_time)
        return score

    @override
    def keep_best_model(self) -> None:
        if self.max_stalled_epochs:
            self.trainer.extra_arrays = _copy_weights(self.trainer.net)

    @override
    def has_converged(self) -> bool:
        stalled_epochs = self.history.epochs - 1 - self.history.best_epoch
        return stalled_epochs >= (self.max_stalled_epochs or math.inf)

    @override
    def dump_progress(self) -> dict[str, object]:
        return {"history": asdict(self.history)}

    @override
    def load_progress(self, notes: object) -> None:
        if not isinstance(notes, dict) or "history" not in notes:
            raise CennError("checkpoint must be a file that fit wrote, but has no history.")
        self.history = History(**notes["history"])
        steps = self.history.epochs * self._steps_per_epoch
        losses = enumerate(self.history.validation_loss, 1)
        scores = [(epoch * self._steps_per_epoch, -loss) for epoch, loss in losses]
        self.progress = Progress(steps / self._step_count, steps, scores=scores)

    @override
    def get_stored_provenance(self, header: storage.ModelHeader) -> Provenance | None:
        stored = super().get_stored_provenance(header)
        if stored is None and storage.encode_json(header["net"]) != self._encode_layers():
            # A checkpoint without provenance still shows that its layers differ.
            return cast(Checkpoint, self.checkpoint).provenance | {"the layers": DIGEST_PREFIX}
        return stored

    def get_settings(self) -> dict[str, object]:
        """Return the values that determine the weights, keyed by the arguments of `fit`."""
        trainer, fractions = self.trainer, np.linspace(0.05, 0.95, 10).tolist()
        parameters = trainer.net.named_parameters()
        return {
            "x": self.x,
            "y": self.y,
            "validation": [self.validation_data],
            "the layers": self._encode_layers(),
            "trainable": [name for name, parameter in parameters.items() if parameter.trainable],
            "loss": _describe_instance(trainer.loss),
            "optimizer": _describe_instance(trainer.optimizer),
            "schedule": self.schedule and [f"{self.schedule(done):.6g}" for done in fractions],
            "batch_size": self.batch_size,
            "clip_norm": trainer.clip_norm and float(trainer.clip_norm),
            "l1 and l2": (float(trainer.l1), float(trainer.l2)),
            "augment": self.augment is not None,
            "metric": self.metric is not None,
            "patience": self.max_stalled_epochs is not None,
        }

    def _encode_layers(self) -> str:
        return storage.encode_json(serialize_layer(self.trainer.net))


def _describe_instance(instance: object) -> list[object]:
    """Return the name of a loss or an optimiser, and its numeric constructor arguments."""
    names = inspect.signature(type(instance).__init__).parameters
    values = [getattr(instance, name, None) for name in names]
    numbers = [value for value in values if isinstance(value, Real | tuple | np.ndarray)]
    return [getattr(instance, "__name__", type(instance).__name__), *numbers]


def _get_decision_threshold(net: Layer, loss: object, y: Targets) -> float:
    """Return the value above which a single output of `net` predicts the positive class."""
    is_probability = isinstance(get_output_layer(net), Sigmoid) or (
        isinstance(loss, MeanSquaredError) and np.min(y) >= 0
    )
    return 0.5 if is_probability else 0.0


def _format_holdout(training_count: int, y: Targets, loss: object) -> str:
    """Describe the validation targets `y`, by class if `loss` takes them as class labels."""
    targets = y[0] if isinstance(y, tuple) else y
    text = f"Training on {training_count:,} samples, and validating on {len(targets):,}"
    is_classifier = type(loss) in (CrossEntropy, BinaryCrossEntropy)
    if is_classifier and targets.size == len(targets) and not (targets % 1).any():
        counts = zip(*np.unique_counts(targets), strict=True)
        text += ": " + ", ".join(f"{count:,} of class {int(label)}" for label, count in counts)
    return f"{text}."


def _convert_dataset[T: Targets](x: Array, y: T) -> tuple[Array, T]:
    x = convert_samples(x)
    targets = tuple(map(convert_to_array, y if isinstance(y, tuple) else [y]))
    for target in targets:
        if target.shape[:1] != x.shape[:1]:
            raise ShapeError(
                "x and y must have the same number of samples, "
                f"but got shapes {x.shape} and {target.shape}."
            )
    return x, cast(T, targets if isinstance(y, tuple) else targets[0])


def _select_targets[T: Targets](y: T, indices: IntArray) -> T:
    return cast(T, tuple(target[indices] for target in y) if isinstance(y, tuple) else y[indices])


def _split_dataset[T: Targets](
    x: Array, y: T, validation: object
) -> tuple[IntArray, tuple[Array, T] | None]:
    """Return the indices of the training samples, and the validation data or None."""
    if isinstance(validation, tuple | list) and len(validation) == 2:
        return np.arange(len(x)), _convert_dataset(*validation)
    if validation is None or (isinstance(validation, Real) and validation == 0):
        return np.arange(len(x)), None
    if not (isinstance(validation, float | np.floating) and 0 < validation < 1):
        raise UsageError(
            "validation must be a fraction between 0 and 1, or a pair (x, y), "
            f"but got {validation!r:.80}."
        )
    training_indices, validation_indices = split_holdout(
        group_identical_samples(x), float(validation)
    )
    if not validation_indices.size or round(validation * len(x)) == len(x):
        raise UsageError(
            "validation must leave at least one training sample that differs from the held-out "
            f"samples, but {validation} of these {len(x)} samples does not."
        )
    return training_indices, (x[validation_indices], _select_targets(y, validation_indices))


def _copy_weights(net: Layer) -> dict[str, Array]:
    return {name: parameter.value.copy() for name, parameter in net.named_parameters().items()}
