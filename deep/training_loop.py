"""The training loop, with its budget, best model, early stopping and checkpoints."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import cast

from cenn.errors import UsageError
from cenn.files.atomic import validate_writable
from cenn.files.provenance import Provenance, validate_provenance
from cenn.kernels.runtime.buffers import recycling
from deep import storage
from deep.trainer import Trainer

_LOSS_WINDOW_STEPS = 500

type TrainingCallback = Callable[[Progress], object]


@dataclass
class Progress:
    """The progress of a training run. Checkpoints store these field names."""

    done: float = 0.0  # The completed fraction of the budget.
    steps: int = 0
    seconds: float = 0.0
    loss: float = 0.0  # The running mean of the training loss.
    scores: list[tuple[int, float]] = field(default_factory=list)  # (step count, score) pairs.
    notes: dict[str, object] = field(default_factory=dict)  # From the latest validation.

    @property
    def best_score(self) -> float:
        """The highest validation score, or -inf before the first validation."""
        return max((score for _, score in self.scores), default=-math.inf)


@dataclass(frozen=True)
class Budget:
    """The length of a run, as either `minutes` or `steps`."""

    minutes: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        lengths = [length for length in (self.minutes, self.steps) if length is not None]
        if len(lengths) != 1 or not 0 < lengths[0] < math.inf:
            raise UsageError(
                "Training requires either minutes or steps, as a finite number above 0, "
                f"but got minutes={self.minutes} and steps={self.steps}."
            )

    def record_step(self, progress: Progress, seconds: float) -> None:
        """Advance `progress` by one step that took `seconds`.

        The step completes a fraction of what remains, so a resumed run may have another budget.
        """
        if self.minutes is None:
            cost, remaining = 1.0, cast(float, self.steps) - progress.steps
        else:
            cost, remaining = seconds, 60 * self.minutes - progress.seconds
        progress.done = (
            progress.done + (1 - progress.done) * cost / remaining if cost < remaining else 1.0
        )
        progress.steps += 1
        progress.seconds += seconds


@dataclass(frozen=True)
class Checkpoint:
    """The checkpoint file `path` of the run that `provenance` describes.

    An existing file is continued with `resume`, or replaced with `overwrite`. It is otherwise an
    error, as is a path that cannot be written.
    """

    path: Path
    provenance: Provenance
    resume: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.resume and self.overwrite:
            raise UsageError("Pass either resume=True or overwrite=True, not both.")
        if self.path.is_dir():
            raise UsageError(f"The checkpoint must be a file, but {self.path} is a directory.")
        if self.path.exists() and not (self.resume or self.overwrite):
            raise UsageError(
                f"The checkpoint {self.path} exists. Pass resume=True to continue from it, "
                "or overwrite=True to replace it."
            )
        validate_writable(self.path)


@dataclass(kw_only=True)
class TrainingRun[T](ABC):
    """A run of `trainer` for `budget`. A subclass supplies the batches and the validation.

    `T` is the type of the targets. `checkpoint` is written after each validation, and at least
    every `seconds_per_checkpoint`.
    """

    trainer: Trainer[T]
    budget: Budget
    checkpoint: Checkpoint | None = None
    seconds_per_checkpoint: float = math.inf
    progress: Progress = field(default_factory=Progress)

    @abstractmethod
    def train_batch(self) -> float:
        """Take one step of `trainer` at the scheduled learning rate, and return its loss."""

    @abstractmethod
    def is_validation_due(self, previous_fraction: float) -> bool:
        """Return whether to validate after the step that began at `previous_fraction`."""

    @abstractmethod
    def validate_model(self) -> float:
        """Return the validation score of the current weights. Higher is better."""

    @abstractmethod
    def keep_best_model(self) -> None:
        """Keep the model that was just validated, which has the highest score so far."""

    def has_converged(self) -> bool:
        """Return whether the validations so far end the run before its budget is spent."""
        return False

    def dump_progress(self) -> dict[str, object]:
        """Return the JSON values that a checkpoint stores."""
        return asdict(self.progress)

    def load_progress(self, notes: Mapping[str, object]) -> None:
        """Restore the state that `dump_progress` returned as `notes`."""
        vars(self.progress).update({name: notes[name] for name in vars(self.progress)})

    def get_stored_provenance(self, header: storage.ModelHeader) -> Provenance | None:
        """Return the provenance in a checkpoint's `header`, or None if it has none."""
        match header:
            case {"training": {"notes": {"origin": dict(provenance)}}}:
                return provenance
            case {"metadata": {"origin": dict(provenance)}}:  # As `cenn classify` 0.2 stored it.
                return provenance
        return None

    def train(
        self,
        on_step: TrainingCallback = lambda progress: None,
        on_score: TrainingCallback = lambda progress: None,
        should_stop: Callable[[], bool] = lambda: False,
        validate_first: bool = False,
    ) -> None:
        """Train until the budget is spent, from the checkpoint if the run resumes.

        Args:
            on_step: Called after each step.
            on_score: Called after each validation.
            should_stop: Polled after each step. If true, validate, save a checkpoint and return.
            validate_first: Whether a new run validates its initial weights.
        """
        if self.checkpoint and self.checkpoint.resume and self.checkpoint.path.exists():
            self._restore_checkpoint(self.checkpoint)
        elif validate_first:
            self._record_validation(on_score)
        progress, is_stopped = self.progress, self.has_converged()
        step_time = save_time = time.perf_counter()
        with recycling():
            while progress.done < 1 and not is_stopped:
                loss, previous_fraction = self.train_batch(), progress.done
                previous_time, step_time = step_time, time.perf_counter()
                self.budget.record_step(progress, step_time - previous_time)
                progress.loss += (loss - progress.loss) / min(progress.steps, _LOSS_WINDOW_STEPS)
                is_stopped = should_stop()
                if is_stopped or progress.done == 1 or self.is_validation_due(previous_fraction):
                    self._record_validation(on_score)
                    is_stopped, save_time = is_stopped or self.has_converged(), step_time
                elif step_time - save_time > self.seconds_per_checkpoint:
                    self._save_checkpoint()
                    save_time = step_time
                on_step(progress)

    def _record_validation(self, on_score: TrainingCallback) -> None:
        score = self.validate_model()
        if score > self.progress.best_score:
            self.keep_best_model()
        self.progress.scores.append((self.progress.steps, score))
        self._save_checkpoint()
        on_score(self.progress)

    def _save_checkpoint(self) -> None:
        if self.checkpoint:
            notes = {"origin": self.checkpoint.provenance} | self.dump_progress()
            self.trainer.save(self.checkpoint.path, notes)

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore `checkpoint`. If it is from another run, raise and leave the weights as is."""
        with storage.open_model_file(checkpoint.path) as (header, _):
            provenance = self.get_stored_provenance(header)
        hint = "pass --overwrite (overwrite=True)"
        validate_provenance(checkpoint.path, provenance, checkpoint.provenance, hint)
        self.load_progress(self.trainer.restore(checkpoint.path))
