"""Learning an edge detector from images and their ground truth, by the published rule."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise, product, zip_longest

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from cenn.edges import detect_edges
from cenn.edges.learned import (
    MAX_FEEDBACK_GAIN,
    Channel,
    LearnedModel,
    compute_channel_cells,
    validate_channels,
)
from cenn.errors import CennError, UsageError, validate_choice, validate_integer, validate_same_size
from cenn.images import AS_IS, IntensityScale, find_levels, to_rgb_image
from cenn.images.masks import as_annotations
from cenn.images.pixels import Range, validate_image
from cenn.kernels.edges.suppression import suppress_non_maxima
from cenn.kernels.runtime.buffers import ceil_divide
from cenn.learning.fit import Fit
from cenn.learning.parameterization import Feedback, Parameterization
from cenn.learning.rules.published import PUBLISHED_RULES, PerImageRule
from cenn.learning.training_data import Score, TrainingPair
from cenn.learning.training_loop import EpochCallback, Schedule, run_training
from cenn.learning.validation import MAX_RATE, validate_positive
from cenn.scoring import score_edges
from cenn.simulation import Result
from cenn.templates.template import Template
from cenn.typing import Array, BoolArray, FloatArray, Image, IntArray, Slice

GREY_CHANNELS = (Channel("darkness", 0),)
COLOUR_CHANNELS = (
    Channel("darkness", 4),
    Channel("darkness", 40),
    Channel("red-green", 24),
    Channel("yellow-blue", 24),
)
_TILE_SIZE = 512  # Larger images are tiled, so that every update has a similar cost.
_SAMPLE_COUNT = 750  # Per image, for each of the three types of sample.
_POSITIVE_RADIUS = 2  # A ridge within this many pixels of an annotation is an edge.
_NEGATIVE_RADIUS = 3  # A cell beyond this many pixels is not.
_TARGET_DEVIATION = 1.0  # Each channel's differences are scaled to this, so one rate suits all.
_MIN_DEVIATION = 0.002  # Bounds the amplification of a nearly constant channel.
_DEFAULT_UPDATE_COUNT, _MIN_EPOCHS, _MAX_EPOCHS = 5000, 2, 100
_DEFAULT_RATE, _FINAL_RATE_FRACTION = 0.1, 0.01
_CALIBRATION_IMAGE_COUNT = 50  # Images used to choose the threshold.
_MIN_FEEDBACK_ODS_GAIN = 0.003  # Feedback is dropped unless it raises their ODS by this much.


def learn_edge_model(
    images: Iterable[ArrayLike],
    truths: Iterable[ArrayLike],
    *,
    within: Iterable[ArrayLike] | None = None,
    order: int = 2,
    channels: Sequence[tuple[str, int]] = COLOUR_CHANNELS,
    feedback: Feedback | None = None,
    rule: str = "plain",
    epochs: int | None = None,
    rate: float | None = None,
    cooling: float | None = None,
    seed: int = 0,
    range: Range | IntensityScale | None = None,
    on_epoch: EpochCallback = lambda error_count: None,
) -> tuple[LearnedModel, Fit]:
    """Learn a model for `detect_edges`, and return it with its training history.

    For each image in turn the network settles, and then Δw = α Σ (d - y) pattern.

    Args:
        images: Images, as for `detect_edges`.
        truths: For each image, a mask of its edges, or a list of annotators' masks.
        within: For each image, a Boolean mask of the pixels to learn from; by default all.
        order: 1 or 2.
        channels: The layer's inputs, as pairs of a colour and a number of steps of diffusion.
        feedback: "none", "linear" to learn A, or "full" to learn A2 as well. By default A is
            learned, and then dropped unless it raises the score on `images`.
        rule: "plain", or the saturation-gated "lms".
        epochs: The maximum epoch count; by default enough for 5,000 updates, from 2 to 100.
        rate: The first α, times the number of sampled cells in an image; by default 0.1.
        cooling: The factor on `rate` after each epoch; by default 0.01 over all epochs.
        seed: Seeds the sampling of cells and the order of the images.
        range: The values that are black and white; by default inferred for each image.
        on_epoch: Called with each epoch's number of wrong cells.

    Returns:
        The model, and the record of its training.

    Raises:
        CennError: If an option is invalid, or `truths` marks no edge that is visible in `images`.
    """
    inputs = validate_channels(channels)
    validate_choice("order", order, (1, 2))
    validate_choice("feedback", feedback, (None, "none", "linear", "full"))
    validate_choice("For an edge detector, rule", rule, PUBLISHED_RULES)
    rate = validate_positive("rate", rate, _DEFAULT_RATE, MAX_RATE)
    validate_positive("cooling", cooling, 1, 1)
    epochs = None if epochs is None else validate_integer("epochs", epochs)
    rng = np.random.default_rng(validate_integer("seed", seed, minimum=0))

    pairs = [_EdgePair(*tile, inputs, rng) for tile in _iter_tiles(images, truths, within, range)]
    if not pairs:
        raise CennError("images is empty; expected one or more images, each with its ground truth.")
    if not any(pair.has_edges for pair in pairs):
        raise CennError(
            "truths marks no edge that is visible in images; expected at least one. "
            "Check that they are paired correctly."
        )
    deviations = np.sqrt(np.mean([pair.variances for pair in pairs], axis=0))
    params = Parameterization(
        order=int(order),
        feedback=feedback or "linear",
        symmetry="isotropic",
        bistable=False,
        boundary="zero_flux",
        contrasts=tuple(_TARGET_DEVIATION / np.maximum(deviations, _MIN_DEVIATION)),
    )
    epochs = epochs or min(max(_DEFAULT_UPDATE_COUNT // len(pairs), _MIN_EPOCHS), _MAX_EPOCHS)
    schedule = rate, cooling or _FINAL_RATE_FRACTION ** (1 / max(1, epochs - 1))
    learner = PerImageRule(params, pairs, rule == "lms", *schedule, MAX_FEEDBACK_GAIN, rng)
    fit = run_training(learner, Schedule(epochs, on_epoch))

    shuffled = (pairs[index] for index in rng.permutation(len(pairs)))
    calibration_pairs = list(
        islice((pair for pair in shuffled if pair.has_edges), _CALIBRATION_IMAGE_COUNT)
    )
    model, score = _calibrate_model(LearnedModel(inputs, fit.templates), calibration_pairs)
    if feedback is None:
        feedforward_model, feedforward_score = _calibrate_model(
            model.without_feedback(), calibration_pairs
        )
        model = feedforward_model if score < feedforward_score + _MIN_FEEDBACK_ODS_GAIN else model
    return model, fit


def _iter_tiles(
    images: Iterable[ArrayLike],
    truths: Iterable[ArrayLike],
    within: Iterable[ArrayLike] | None,
    range: Range | IntensityScale | None,
) -> Iterator[tuple[Image, BoolArray, BoolArray]]:
    """Yield each image, or each tile of a large one, with its annotator masks and valid pixels."""
    if any(isinstance(argument, str) or not np.iterable(argument) for argument in (images, truths)):
        raise UsageError(
            f"images and truths must be lists of arrays, but got {type(images).__name__} and "
            f"{type(truths).__name__}. Read files with read_image."
        )
    valid_masks = None if within is None else iter(within)
    for index, (image, ground_truth) in enumerate(zip_longest(images, truths)):
        if image is None or ground_truth is None:
            raise CennError(
                f"{'images' if image is None else 'truths'} ends after {index} items. "
                "Give as many truths as images."
            )
        pixels, masks = validate_image(image), as_annotations(ground_truth)
        pixels = np.asarray(find_levels(pixels, range).apply(pixels))
        for mask in masks:
            validate_same_size(f"Image {index}", pixels.shape, "its ground truth", mask.shape)
        shape = pixels.shape[:2]
        valid_mask = np.asarray(
            np.ones(shape) if valid_masks is None else next(valid_masks, ()), bool
        )
        if valid_mask.shape != shape:
            raise CennError(
                f"Mask {index} of within must have shape {shape}, but got {valid_mask.shape}."
            )
        for tile in product(*map(_split_axis, shape)):
            if valid_mask[tile].any():
                yield (
                    pixels[tile],
                    np.array([mask[tile] for mask in masks]) & valid_mask[tile],
                    valid_mask[tile],
                )


def _split_axis(length: int) -> list[Slice]:
    boundaries = np.linspace(0, length, 1 + ceil_divide(length, _TILE_SIZE)).astype(int)
    return [slice(*ends) for ends in pairwise(boundaries)]


class _EdgePair(TrainingPair):
    """An image whose sampled cells are scored by sign. `inputs` is computed on demand.

    Annotations are off by a pixel or two, and thinning keeps only ridges. So positive samples
    are gradient ridges near an annotated line, weighted by the annotator count. Negative samples
    are far from every line: half of them ridges, and half any cells.
    """

    def __init__(
        self,
        image: Image,
        masks: BoolArray,
        valid_mask: BoolArray,
        channels: tuple[Channel, ...],
        rng: np.random.Generator,
    ) -> None:
        self.image, self.state, self._channels = image, None, channels
        self.valid_mask = valid_mask
        self._packed_masks, inputs = np.packbits(masks, axis=2), self.inputs
        squares = sum(ndimage.correlate1d(inputs, [-0.5, 0, 0.5], axis) ** 2 for axis in (1, 2))
        ridges = suppress_non_maxima(np.sqrt(np.sum(squares, axis=0)), fade=0) > 1e-4
        votes = ndimage.maximum_filter(masks, 2 * _POSITIVE_RADIUS + 1, axes=(1, 2)).sum(axis=0) * (
            ridges & valid_mask
        )
        far = valid_mask & ~ndimage.maximum_filter(masks.any(axis=0), 2 * _NEGATIVE_RADIUS + 1)
        self._cell_indices = np.sort(
            np.concatenate([_sample_weighted(p, rng) for p in (votes, far & ridges, far)])
        )
        self.target = np.where(votes > 0, np.int8(1), np.int8(-1))
        self.has_edges = bool(votes.any())
        sampled = np.reshape(squares, (len(channels), -1))[:, self._cell_indices]
        self.variances = sampled.sum(axis=1) / max(1, len(self._cell_indices))

    @property
    def inputs(self) -> FloatArray:  # type: ignore[override]
        return compute_channel_cells(to_rgb_image(self.image), self._channels)

    @property
    def cell_indices(self) -> IntArray:
        return self._cell_indices

    @property
    def masks(self) -> list[BoolArray]:
        return list(
            np.unpackbits(self._packed_masks, axis=2, count=self.target.shape[1]).view(bool)
        )

    def simulate(self, templates: Sequence[Template]) -> Result:
        state = LearnedModel(self._channels, tuple(templates)).compute_state(
            to_rgb_image(self.image)
        )
        return Result(np.clip(state, -1, 1), state, np.inf, 0, "settled")

    def measure_errors(self, output: FloatArray) -> Score:
        expected, actual = self.target.ravel()[self.cell_indices], output.ravel()[self.cell_indices]
        errors, loss = np.count_nonzero(expected * actual <= 0), np.square(expected - actual).sum()
        return Score(int(errors), float(loss), len(expected), is_grey=False)

    def compute_edge_states(self, model: LearnedModel) -> FloatArray:
        edges = self.cell_indices[self.target.ravel()[self.cell_indices] > 0]
        return model.compute_state(to_rgb_image(self.image)).ravel()[edges]


def _sample_weighted(weights: Array, rng: np.random.Generator) -> IntArray:
    cells = np.flatnonzero(weights)
    probabilities = weights.ravel()[cells].astype(np.float64)
    return (
        rng.choice(cells, _SAMPLE_COUNT, p=probabilities / probabilities.sum())
        if len(cells)
        else cells
    )


def _calibrate_model(model: LearnedModel, pairs: list[_EdgePair]) -> tuple[LearnedModel, float]:
    """Map a blank image to strength 0 and a mean edge to 0.5. Return the model and its ODS."""
    blank_state = model.blank_state
    states = np.concatenate([pair.compute_edge_states(model) for pair in pairs])
    half = max(float(np.abs(states - blank_state).mean()), 1e-3)
    model = replace(model, floor=blank_state + half / 100, half=half)  # Above rounding error.
    maps = (detect_edges(pair.image, model, range=AS_IS) for pair in pairs)
    within = (pair.valid_mask for pair in pairs)
    score = score_edges(
        maps, (pair.masks for pair in pairs), within=within, thresholds=49, invert=False
    )
    return replace(model, threshold=round(float(score.best.threshold), 3)), score.ods
