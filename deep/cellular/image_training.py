"""Training of an image model on a user's input and target images."""

import math
from collections.abc import Callable
from copy import replace

import numpy as np

from cenn.edges.registry import get_model_path
from cenn.errors import UsageError
from cenn.network import Network
from cenn.network.image_model import (
    get_channel_counts,
    get_pixel_mapping,
    load_image_model,
)
from cenn.network.pixel_mapping import BLOCK_PIXELS, BLOCK_SIZE, PixelMapping, convert_channels
from cenn.typing import FloatArray, Image, StrPath
from deep.cellular.architecture import Architecture
from deep.cellular.image_examples import ImageExamples, ImagePair, find_value_range, pad_to_minimum
from deep.cellular.image_quality import compute_results, measure_psnr
from deep.cellular.training_loop import TrainingTask, train_network
from deep.losses import MeanSquaredError
from deep.training_loop import Progress, TrainingCallback

# Its cell sizes are in blocks of 2×2 pixels.
ARCHITECTURE = Architecture(
    down={1: (48, (1, 1)), 2: (64, (1, 1)), 4: (64, (1,))},
    up={2: (64, (1,)), 1: (48, (1, 1))},
)
CROP_SIZE, BATCH_PIXELS, MAX_BATCH_SIZE = 80, 2**15, 64
GRID_SIZE = BLOCK_SIZE * max(ARCHITECTURE.down)  # The size of the coarsest cells, in pixels.
MAX_SAMPLED_VALUES = 2**22


def train_image_model(
    examples: ImageExamples,
    output: StrPath,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    start: Network | StrPath | None = None,
    turns: bool = True,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    on_step: TrainingCallback = lambda progress: None,
    on_score: TrainingCallback = lambda progress: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Progress:
    """Train an image model on `examples`, and save the one with the best PSNR to `output`.

    Args:
        examples: The training and validation data.
        output: The network file, for `cenn.transform_image` and `cenn run`.
        minutes, steps: The budget, which includes what was spent before a resume. Pass one.
        start: An image model to continue from, or its path. The default is the identity.
        turns: Whether to rotate, mirror and shift the crops. Disable it for a task that depends on
            direction or on the position in the pixel grid.
        seed, resume, overwrite, on_step, on_score, should_stop: As for `train_network`.

    Returns:
        The final progress. Its first score, at step 0, is that of the initial model.

    Raises:
        UsageError: An argument is invalid, or a checkpoint may not be resumed or replaced.
    """
    _, image, target = examples.training[0]
    initial_model: Network | Architecture
    if start is None:
        inputs, outputs = (BLOCK_PIXELS * array.shape[2] for array in (image, target))
        initial_model = replace(ARCHITECTURE, inputs=inputs, outputs=outputs)
        mapping = fit_pixel_mapping(examples)
    else:
        initial_model = load_image_model(
            start if isinstance(start, Network) else get_model_path(start) or start
        )
        mapping = get_pixel_mapping(initial_model)
        expected = *get_channel_counts(initial_model), mapping.input_dtype, mapping.output_dtype
        actual = image.shape[2], target.shape[2], image.dtype.name, target.dtype.name
        if actual != expected:
            raise UsageError(
                "The channel counts and dtypes of the inputs and targets must be those of the "
                f"initial model, {expected}, but got {actual}. Omit --from (start)."
            )
    return train_network(
        _ImageTask(examples, mapping, turns),
        initial_model,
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


def fit_pixel_mapping(examples: ImageExamples) -> PixelMapping:
    """Return the mapping for which the network's input spans 0..1 and its target has an RMS of 1.

    The baseline is the identity, unless even a constant is closer to the targets, as it is if they
    are inverted or in other units. It is then the least-squares line from inputs to targets.
    """
    pairs = examples.training
    x, y = np.concatenate([_sample_values(pair, len(pairs)) for pair in pairs], axis=1)
    gain, offset = examples.identity_gain, 0.0
    if np.mean((y - gain * x) ** 2) > y.var():
        gain = float(np.mean((x - x.mean()) * (y - y.mean())) / (x.var() or 1))
        offset = float(y.mean() - gain * x.mean())
    error = math.sqrt(np.mean((y - gain * x - offset) ** 2))
    input_range = find_value_range([pair.image for pair in pairs], "auto")
    dtypes = pairs[0].image.dtype.name, pairs[0].target.dtype.name
    return PixelMapping(*dtypes, input_range, gain, offset, error or 1.0)


def _sample_values(pair: ImagePair, pair_count: int) -> FloatArray:
    """Return (2, N) corresponding input and target values, from evenly spaced rows of `pair`."""
    rows = slice(None, None, pair.target.size * pair_count // MAX_SAMPLED_VALUES + 1)
    image = convert_channels(pair.image[rows], pair.target.shape[2])
    return np.array([image.ravel(), pair.target[rows].ravel()], float)


def _compute_loss(outputs: list[FloatArray], target: FloatArray) -> tuple[float, list[FloatArray]]:
    loss, gradient = MeanSquaredError()(outputs[0], target)
    return loss, [gradient]


class _ImageTask(TrainingTask[FloatArray]):
    """Regression of the correction from input to target. The score is the mean PSNR."""

    starts_as_identity = True
    rate = 0.005

    def __init__(self, examples: ImageExamples, mapping: PixelMapping, rotate: bool) -> None:
        self._examples, self._mapping, self.mirrored = examples, mapping, rotate
        self.loss = _compute_loss
        self.settings = {
            "--task": "image",
            "the images, targets or --holdout": [examples.training, examples.validation],
            "--no-turns": not rotate,
        }
        self._pairs = [
            (pad_to_minimum(image), pad_to_minimum(target))
            for _, image, target in examples.training
        ]
        self._shapes = np.array([image.shape[:2] for image, _ in self._pairs])

    def sample_batch(
        self, rng: np.random.Generator, completed_fraction: float
    ) -> tuple[FloatArray, FloatArray]:
        areas, short_sides = self._shapes.prod(axis=1), self._shapes.min(axis=1)
        # Most images end in a partial coarse cell, so the crops have every size modulo that cell.
        size = CROP_SIZE - int(rng.integers(GRID_SIZE))
        # The first pair limits the size, and the others are drawn from those that are large enough.
        first_index = rng.choice(len(areas), p=areas / areas.sum())
        size = min(size, short_sides[first_index]) // BLOCK_SIZE * BLOCK_SIZE
        weights, count = areas * (short_sides >= size), min(BATCH_PIXELS // size**2, MAX_BATCH_SIZE)
        indices = first_index, *rng.choice(len(areas), count - 1, p=weights / weights.sum())
        crops = [self._sample_crop(index, size, rng) for index in indices]
        return (
            np.stack([self._mapping.normalize_input(image) for image, _ in crops]),
            np.stack([self._mapping.compute_correction(*crop) for crop in crops]),
        )

    def _sample_crop(self, index: int, size: int, rng: np.random.Generator) -> list[Image]:
        """Return the same random square of `size` from the input and the target at `index`."""
        # Clipping a wider range samples the pixels at the border as often as the others.
        max_corner = self._shapes[index] - size
        corner = rng.integers(-size // 2, max_corner + size // 2 + 1).clip(0, max_corner)
        top, left = corner if self.mirrored else corner // GRID_SIZE * GRID_SIZE
        # The network is mirror-symmetric, so four rotations cover all eight orientations.
        turn_count = int(rng.integers(4)) if self.mirrored else 0
        window = slice(top, top + size), slice(left, left + size)
        return [np.rot90(image[window], turn_count) for image in self._pairs[index]]

    def validate_network(self, network: Network) -> tuple[float, Network]:
        network = network.replace(pixel_mapping=self._mapping)
        psnr = measure_psnr(self._examples, compute_results(self._examples, network))
        notes = {
            "training_images": len(self._examples.training),
            "held_out": self._examples.held_out_names,
            "validation_psnr": round(psnr, 4),
        }
        return psnr, network.replace(notes=notes)
