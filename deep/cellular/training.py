"""Training of an edge detector on a user's image and target pairs."""

import math
from collections.abc import Callable
from copy import replace
from pathlib import Path

import numpy as np

from cenn.edges import detect_edges, load_model
from cenn.errors import UsageError
from cenn.files.plots import MAX_PLOTTED_IMAGES, plot_image_rows
from cenn.kernels.runtime.buffers import round_up
from cenn.network import Network, load_network, save_network
from cenn.regions.calibration import find_region_threshold
from cenn.scoring import best_dice, score_edges
from cenn.typing import FloatArray, StrPath
from deep.cellular.crops import Cropper
from deep.cellular.examples import Examples
from deep.cellular.supervision import EdgeLoss, EdgeTargets
from deep.cellular.training_loop import TrainingTask, train_network
from deep.training_loop import Progress, TrainingCallback

# This model was trained on synthetic scenes only, so no data set's licence terms apply to it.
DEFAULT_INITIAL_MODEL = "fine"
BATCH_PIXELS, MIN_CROP_SIZE = 2**17, 128
EDGE_WEIGHT = 0.3  # The total weight of edge pixels, relative to that of all other pixels.


def train_edges(
    examples: Examples,
    output: StrPath,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    start: Network | StrPath | None = None,
    turns: bool = True,
    recolour: bool = True,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    on_step: TrainingCallback = lambda progress: None,
    on_score: TrainingCallback = lambda progress: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Progress:
    """Train an edge detector on `examples`, and save the one with the best score to `output`.

    Args:
        examples: The training and validation data.
        output: The network file.
        minutes, steps: The budget, which includes what was spent before a resume. Pass one.
        start: The initial network, or its name or path. The default is `fine`.
        turns: Whether to rotate and mirror the crops.
        recolour: Whether to jitter the crops' colours.
        seed, resume, overwrite, on_step, on_score, should_stop: As for `train_network`.

    Returns:
        The final progress. Its first score, at step 0, is that of `start`.

    Raises:
        UsageError: An argument is invalid, or a checkpoint may not be resumed or replaced.
    """
    network = load_initial_network(start)
    task = _FineTuningTask(examples, network, turns, recolour)
    progress = train_network(
        task,
        network,
        output,
        minutes=minutes,
        steps=steps,
        seed=seed,
        resume=resume,
        overwrite=overwrite,
        on_step=on_step,
        on_score=on_score,
        should_stop=should_stop,
    )
    best_network = load_network(output)
    region_threshold = find_region_threshold(best_network, examples.validation)
    save_network(best_network.replace(region_threshold=region_threshold), output)
    return progress


def load_initial_network(start: Network | StrPath | None) -> Network:
    """Load the network with the name or path `start`, by default `DEFAULT_INITIAL_MODEL`."""
    network = load_model(start or DEFAULT_INITIAL_MODEL)
    if not isinstance(network, Network):
        raise UsageError(
            "The initial model must be multilayer, fine or a network file, "
            f"but got {start}, which is a single template."
        )
    network.validate_edge_model()
    return network


def plot_validation_results(examples: Examples, network: Network, path: Path) -> None:
    """Plot the first validation images, their ground truth and `network`'s output to `path`."""
    is_mask, rows = network.mask_threshold is not None, []
    for image, masks, valid_mask in examples.validation[:MAX_PLOTTED_IMAGES]:
        result = detect_edges(image, network, binary=not is_mask, mask=is_mask)
        ground_truth = np.where(valid_mask, np.mean(masks, axis=0), 0.5)  # Grey is ignored.
        rows.append((image, ground_truth, result))
    plot_image_rows(path, rows, ("Image", "Truth", "--mask" if is_mask else "--binary"))


class _FineTuningTask(TrainingTask[EdgeTargets]):
    """Fine-tuning on `examples`. The score is ODS for thin targets, and Dice for wide targets."""

    def __init__(self, examples: Examples, start: Network, rotate: bool, recolour: bool) -> None:
        self._examples, self.mirrored, self._alignment = examples, rotate, start.alignment
        self.settings = {
            "the images, targets or --holdout": [
                examples.training,
                [tile.image for tile in examples.validation],
            ],
            "the labelled pixels": [examples.validation, examples.training_valid_masks],
            "--ignore-class": examples.training_valid_masks is not None,
            "--no-turns": not rotate,
            "--no-recolour": not recolour,
        }
        if "drawn_scenes" not in start.notes:
            # A lower learning rate preserves the features of a network trained on real images.
            self.rate *= 0.3
        # Muon's step size does not depend on the gradient's, so it would overfit sparse labels.
        pixel_count = sum(example[..., 3].size for example in examples.training)
        self.rate *= math.sqrt(examples.valid_pixel_counts.sum() / pixel_count)
        weight = max(EDGE_WEIGHT * (1 - examples.edge_fraction) / examples.edge_fraction, 1)
        # A large positive weight would dilate the predicted masks.
        self.loss = EdgeLoss(math.sqrt(weight) if examples.has_wide_targets else weight)

        max_image_size = max(max(example.shape[:2]) for example in examples.training)
        crop_size = min(
            max(8 * start.alignment, MIN_CROP_SIZE), round_up(max_image_size, 2 * start.alignment)
        )
        self._sampling_probabilities = (
            examples.valid_pixel_counts / examples.valid_pixel_counts.sum()
        )
        self._batch_size = min(max(BATCH_PIXELS // crop_size**2, 4), 8)
        cropper = Cropper(
            crop_size,
            (0.8, 1.25),
            pixel_aligned_fraction=0.5,
            colour_jitter=0.7 * recolour,
            max_noise=0.08,
        )
        if not rotate:
            cropper = replace(cropper, rotated_fraction=0, max_tilt=0, allow_mirroring=False)
        self._cropper = cropper

    def sample_batch(
        self, rng: np.random.Generator, completed_fraction: float
    ) -> tuple[FloatArray, EdgeTargets]:
        training, valid_masks = self._examples.training, self._examples.training_valid_masks
        indices = rng.choice(len(training), self._batch_size, p=self._sampling_probabilities)
        # Most images end in a partial coarse cell. Varying the crop size trains the network not to
        # detect an edge there.
        crop_size = self._cropper.crop_size - 2 * int(rng.integers(self._alignment // 2 or 1))
        cropper = replace(self._cropper, crop_size=crop_size)
        masks = valid_masks and [valid_masks[index] for index in indices]
        examples = [training[index] for index in indices]
        images, targets, transforms = cropper.sample_batch(examples, rng, masks)
        if masks is None:
            return images, targets
        return images, (
            targets,
            np.stack(list(map(cropper.crop_mask, masks, transforms, strict=True))),
        )

    def validate_network(self, network: Network) -> tuple[float, Network]:
        images, ground_truths, valid_masks = zip(*self._examples.validation, strict=True)
        notes: dict[str, object] = {
            "training_images": len(self._examples.training),
            "held_out": self._examples.held_out_names,
        }
        if self._examples.has_wide_targets:
            unthinned_maps = [detect_edges(image, network, thin=False) for image in images]
            mask_threshold, dice = best_dice(unthinned_maps, ground_truths, within=valid_masks)
            network = network.replace(mask_threshold=mask_threshold)
            notes["validation_dice"] = round(dice, 4)
        edge_maps = [detect_edges(image, network) for image in images]
        score = score_edges(edge_maps, ground_truths, invert=False, within=valid_masks)
        notes["validation_ods"] = round(score.ods, 4)
        network = network.replace(threshold=round(score.best.threshold, 3), notes=notes)
        return dice if self._examples.has_wide_targets else score.ods, network
