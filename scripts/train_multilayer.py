"""Train the shipped model `multilayer`. Run it again to resume.

python scripts/train_multilayer.py BSDS500 LABELS

LABELS is the output directory of label_photos.py, which may still be running.
"""

import argparse
import math
from copy import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from training import common

from cenn.kernels.edges.suppression import suppress_non_maxima
from cenn.network import Network
from cenn.typing import Array, FloatArray
from deep.cellular.architecture import Architecture
from deep.cellular.crops import Cropper
from deep.cellular.examples import Examples
from deep.cellular.supervision import EdgeLoss
from deep.cellular.training_loop import TrainingTask

ARCHITECTURE = Architecture(
    down={
        2: (24, (1,)),
        4: (48, (2, 1)),
        8: (128, (2, 1, 1)),
        16: (192, (2, 1, 1)),
        32: (224, (1, 1)),
    },
    up={16: (192, (1,)), 8: (96, (1,)), 4: (32, (2,)), 2: (16, ())},
)
STEP_COUNT = 33_000
WORKING_PIXELS = 160_000
HELD_OUT_COUNT = 100
OUTLINE_THRESHOLD = 0.1  # The teacher probability above which a ridge counts as ground truth.
EDGE_WEIGHT, FEATURE_STRIDE = 16, 16

# The fractions of batches that have small crops, and that have one crop of uniform colour.
SMALL_CROP_RATE, BLANK_CROP_RATE = 0.15, 0.25
_UPRIGHT_CROPPER = Cropper(
    zoom_range=(0.65, 1.5),
    rotated_fraction=0,
    max_tilt=0.2,
    allow_mirroring=False,
    colour_jitter=0.7,
    max_noise=0.3,
)
_ROTATING_CROPPER = replace(
    _UPRIGHT_CROPPER, rotated_fraction=0.8, allow_mirroring=True, colour_jitter=1.0
)

type Targets = tuple[FloatArray, FloatArray, FloatArray]  # (outlines, features, feature weights)


class OutlineTask(TrainingTask):
    """Training on model-labelled outlines and features, mixed with BSDS500's annotations."""

    rate, weight_decay, feature_weight = 0.002, 0.05, 0.5
    # The teacher's features encode which side of a line the object is on, so they are valid only
    # for upright, unmirrored crops. The other crops of a batch are supervised by outlines alone.
    upright_count, rotated_count, annotated_count = 8, 2, 2

    def __init__(self, bsds500: Path, label_directory: Path) -> None:
        self._bsds500, self._label_directory = Examples.read(bsds500, bsds500), label_directory
        held_out = [load_file(path) for path in self._update_label_paths()]
        self._validation_images = [record["example"][..., :3] for record in held_out]
        self._validation_outlines = [
            [suppress_non_maxima(record["example"][..., 3] / 255) > OUTLINE_THRESHOLD]
            for record in held_out
        ]
        self._edge_loss = EdgeLoss(EDGE_WEIGHT, probe_weight=0.7)
        self.extra_probes = {"up16": held_out[0]["features"].shape[2]}
        self.settings = {"BSDS500": self._bsds500.training, "the labels": self._validation_outlines}

    def sample_batch(
        self, rng: np.random.Generator, fraction_done: float
    ) -> tuple[FloatArray, Targets]:
        records = [
            load_file(path)
            for path in rng.choice(self._training_paths, self.upright_count + self.rotated_count)
        ]
        examples = [record["example"] for record in records]
        if rng.random() < BLANK_CROP_RATE:
            examples[-1] = np.uint8([[[*rng.integers(-60, 316, 3).clip(0, 255), 0]]])
        annotated = self._bsds500.training
        examples += [annotated[index] for index in rng.choice(len(annotated), self.annotated_count)]
        # Vary the size: most images end in a partial coarse cell, which must not give an edge.
        crop_size = 2 * int(
            rng.integers(12, 96) if rng.random() < SMALL_CROP_RATE else rng.integers(112, 144)
        )
        upright_cropper = replace(_UPRIGHT_CROPPER, crop_size=crop_size)
        rotating_cropper = replace(_ROTATING_CROPPER, crop_size=crop_size)
        *upright, transforms = upright_cropper.sample_batch(examples[: self.upright_count], rng)
        *rotated, _ = rotating_cropper.sample_batch(examples[self.upright_count :], rng)
        images, outlines = map(np.concatenate, zip(upright, rotated, strict=True))
        interpolate = partial(interpolate_features, crop_size=crop_size)
        features, inside = zip(*map(interpolate, records, transforms, strict=False), strict=True)
        # The feature loss decays to zero, so that the last steps optimise the outlines alone.
        weights = self.feature_weight * min(1.5 * (1 - fraction_done), 1) * np.stack(inside)
        return images, (outlines, np.stack(features), weights)

    def loss(self, maps: list[FloatArray], targets: Targets) -> tuple[float, list[FloatArray]]:
        (*edges, predicted_features), (outlines, features, weights) = maps, targets
        value, gradients = self._edge_loss(edges, outlines)
        error = predicted_features[: self.upright_count] - features
        gradient = np.zeros_like(predicted_features)
        gradient[: self.upright_count] = 2 * weights * error / error.size
        return value + float((weights * error**2).mean()), [*gradients, gradient]

    def validate_network(self, network: Network) -> tuple[float, Network]:
        """Score `network` by the mean of two ODS values, since 20 annotated images are too few."""
        self._update_label_paths()
        network = common.to_half_precision(network)
        images, ground_truths, _ = zip(*self._bsds500.validation, strict=True)
        val = common.score_network(network, images, ground_truths)
        agreement = common.score_network(
            network, self._validation_images, self._validation_outlines
        ).ods
        print(f"val ODS {val.ods:.4f}, agreement with the teacher {agreement:.4f}")
        notes = {
            "training_images": len(self._bsds500.training),
            "model_labelled_photos": len(self._training_paths),
            "held_out": self._bsds500.held_out_names,
            "validation_ods": round(val.ods, 4),
            "agreement_with_teacher": round(agreement, 4),
        }
        threshold = round(val.best.threshold, 3)
        final_network = Network(network.stages, threshold, notes, working_pixels=WORKING_PIXELS)
        return (val.ods + agreement) / 2, final_network

    def _update_label_paths(self) -> list[Path]:
        """Rescan the label directory for training files, and return the held-out paths."""
        paths = sorted(self._label_directory.glob("*.safetensors"))
        if len(paths) < 2 * HELD_OUT_COUNT:
            raise SystemExit(
                f"LABELS ({self._label_directory}) must hold at least {2 * HELD_OUT_COUNT} "
                f"labelled images, but got {len(paths)}."
            )
        self._training_paths = np.array(paths[HELD_OUT_COUNT:])
        return paths[:HELD_OUT_COUNT]


def interpolate_features(
    record: dict[str, Array], transform: FloatArray, crop_size: int
) -> tuple[FloatArray, FloatArray]:
    """Return the features at a crop's cell centres, and a mask of the centres inside the image.

    `transform` is the affine map from crop coordinates to coordinates in the image of `record`.
    """
    features, centre_offset = record["features"].astype(np.float32), (FEATURE_STRIDE - 1) / 2
    cells = np.moveaxis(np.indices((math.ceil(crop_size / FEATURE_STRIDE),) * 2), 0, -1)
    points = (
        (cells * FEATURE_STRIDE + centre_offset) @ transform[:2] + transform[2] - centre_offset
    ) / FEATURE_STRIDE
    last_index = np.array(features.shape[:2]) - 1
    inside = ((points > -0.5) & (points < last_index + 0.5)).all(axis=-1, keepdims=True)
    corners, interpolated = np.floor(points).astype(int), 0
    for corner_offset in np.ndindex(2, 2):
        weight = (1 - abs(corners + corner_offset - points)).prod(
            axis=-1, keepdims=True, dtype=np.float32
        )
        interpolated += (
            weight * features[*np.moveaxis((corners + corner_offset).clip(0, last_index), -1, 0)]
        )
    return interpolated, inside.astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bsds500", type=Path)
    parser.add_argument("labels", type=Path)
    common.add_options(parser, "multilayer", STEP_COUNT)
    options = parser.parse_args()
    common.run_training(OutlineTask(options.bsds500, options.labels), ARCHITECTURE, options)


if __name__ == "__main__":
    main()
