"""Training of a multi-scale network on a task, by the loop of `deep.training_loop`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import cast, override

import numpy as np

from cenn.files.provenance import DIGEST_PREFIX, Provenance, make_provenance
from cenn.network import Network, load_network, save_network
from cenn.network.multiscale import IMAGE_SOURCE
from cenn.typing import FloatArray, StrPath
from deep.cellular.architecture import Architecture
from deep.cellular.crops import compute_whitening_matrix
from deep.cellular.muon import Muon
from deep.cellular.network import CellularNetwork
from deep.cellular.supervision import Probed
from deep.losses import Loss
from deep.storage import ModelHeader
from deep.trainer import Trainer
from deep.training_loop import Budget, Checkpoint, Progress, TrainingCallback, TrainingRun

WARMUP_STEPS, DECAY_FRACTION = 40, 0.6
MIN_STEPS_PER_VALIDATION = 25
SECONDS_PER_CHECKPOINT = 30


class TrainingTask[T]:
    """The data, loss and validation of a training run. `T` is the type of the targets."""

    # The loss takes the outputs of `Probed`, and returns one gradient for each.
    loss: Callable[[list[FloatArray], T], tuple[float, list[FloatArray]]]
    rate, weight_decay = 0.004, 0.1
    mirrored = True
    starts_as_identity = False  # If so, even a new network is scored before the first step.
    extra_probes: Mapping[str, int] = {}
    # The settings that must be equal for a run to resume, keyed by their user-facing names.
    settings: Mapping[str, object]

    def sample_batch(
        self, rng: np.random.Generator, completed_fraction: float
    ) -> tuple[FloatArray, T]:
        """Sample images and their targets, at `completed_fraction` of the schedule."""
        raise NotImplementedError

    def validate_network(self, network: Network) -> tuple[float, Network]:
        """Return the validation score, and `network` with its thresholds and notes set."""
        raise NotImplementedError

    def compute_whitening(self, patch_size: int) -> FloatArray:
        """Compute the matrix that decorrelates training patches of size `patch_size`."""
        return compute_whitening_matrix(lambda rng: self.sample_batch(rng, 0)[0], patch_size)


def get_checkpoint_path(output: Path) -> Path:
    """Return the checkpoint path for `output`: a hidden file, to distinguish it from a model."""
    return output.parent / f".{output.name}.checkpoint"


def train_network[T](
    task: TrainingTask[T],
    start: Network | Architecture,
    output: StrPath,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    max_validations: int = 20,
    on_step: TrainingCallback = lambda progress: None,
    on_score: TrainingCallback = lambda progress: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Progress:
    """Train a network on `task`, and save the one with the best score to `output`.

    Args:
        task: The data, loss and validation.
        start: The initial network, which is scored first, or an architecture for random weights.
        output: The network file. Its checkpoint is removed once the budget is spent.
        minutes, steps: The budget, which includes what was spent before a resume. Pass one.
        seed: The seed of the batches and of any random weights.
        resume: Continue from the checkpoint of an interrupted run, if there is one.
        overwrite: Replace the checkpoint of an interrupted run.
        max_validations: The maximum number of evenly spaced validations.
        on_step, on_score: Called after each step, and after each validation.
        should_stop: Polled after each step. If true, the run validates and returns, and can resume.

    Returns:
        The final progress, whose `done` is below 1 if the run was stopped.

    Raises:
        UsageError: The budget is invalid, or a checkpoint may not be resumed or replaced.
    """
    budget, output = Budget(minutes, steps), Path(output)
    is_pretrained = isinstance(start, Network)
    weights = start.stages if isinstance(start, Network) else start
    provenance = make_provenance({**task.settings, "--from": weights, "--seed": seed})
    checkpoint = Checkpoint(get_checkpoint_path(output), provenance, resume, overwrite)
    compute_whitening = cache(task.compute_whitening)
    if isinstance(start, Architecture):
        start = start.make_network(compute_whitening(start.patch_size), seed)
    net = CellularNetwork(start)
    whitening = {
        cells.B: compute_whitening(cells.B.shape[0])
        for stage, cells in zip(start.stages, net.cells, strict=True)
        if stage.source == IMAGE_SOURCE and cells.B
    }
    optimizer = Muon(task.rate, weight_decay=task.weight_decay, whitening=whitening)
    probed = Probed(net, task.mirrored, task.extra_probes)
    # `Trainer` passes the list of outputs from `probed` to the loss unchanged.
    trainer = Trainer(probed, cast("Loss[T]", task.loss), optimizer, seed, clip_norm=2.0)
    run = _NetworkRun(
        trainer=trainer,
        budget=budget,
        checkpoint=checkpoint,
        seconds_per_checkpoint=SECONDS_PER_CHECKPOINT,
        task=task,
        net=net,
        output=output,
        max_validations=max_validations,
        starts_from_output=resume and output.exists() and load_network(output).stages == weights,
    )
    run.train(
        on_step, on_score, should_stop, validate_first=is_pretrained or task.starts_as_identity
    )
    if run.progress.done == 1:
        checkpoint.path.unlink(missing_ok=True)
    return run.progress


@dataclass(kw_only=True)
class _NetworkRun[T](TrainingRun[T]):
    """A run that trains `net` on `task`, and saves the best network to `output`."""

    task: TrainingTask[T]
    net: CellularNetwork
    output: Path
    max_validations: int
    # A run in place replaces its initial network, so only its checkpoint records how it began.
    starts_from_output: bool

    @override
    def train_batch(self) -> float:
        progress = self.progress
        warmup = min(max((progress.steps + 1) / WARMUP_STEPS, 10 * progress.done), 1)
        rate_factor = min(warmup, (1 - progress.done) / DECAY_FRACTION)
        images, targets = self.task.sample_batch(self.trainer.rng, progress.done)
        return self.trainer.step(images, targets, rate_factor)

    @override
    def is_validation_due(self, previous_fraction: float) -> bool:
        progress, count = self.progress, self.max_validations
        elapsed_steps = progress.steps - (progress.scores[-1][0] if progress.scores else 0)
        is_new_interval = int(progress.done * count) > int(previous_fraction * count)
        return is_new_interval and elapsed_steps >= MIN_STEPS_PER_VALIDATION

    @override
    def validate_model(self) -> float:
        progress = self.progress
        score, network = self.task.validate_network(self.net.export())
        duration = {"steps": progress.steps, "minutes": round(progress.seconds / 60, 2)}
        progress.notes = {**network.notes, **duration}
        self._validated_network = network.replace(notes=progress.notes)
        return score

    @override
    def keep_best_model(self) -> None:
        save_network(self._validated_network, self.output)

    @override
    def dump_progress(self) -> dict[str, object]:
        return super().dump_progress() | {"rate": self.trainer.optimizer.rate}

    @override
    def load_progress(self, notes: Mapping[str, object]) -> None:
        super().load_progress(notes)
        if self.starts_from_output and "rate" in notes:
            self.trainer.optimizer.rate = cast(float, notes["rate"])
        if not self.output.exists():  # The network with the best score has been deleted.
            self.progress.scores.clear()

    @override
    def get_stored_provenance(self, header: ModelHeader) -> Provenance | None:
        if (stored := super().get_stored_provenance(header)) is None:
            return None
        current = cast(Checkpoint, self.checkpoint).provenance
        if self.starts_from_output:
            stored["--from"] = current["--from"]
        # The checkpoints of earlier releases have digests of only part of the data.
        digests = {name: text for name, text in current.items() if text.startswith(DIGEST_PREFIX)}
        return digests | stored
