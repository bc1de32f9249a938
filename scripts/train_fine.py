"""Train the shipped model `fine`, on synthetic scenes only. Run it again to resume.

python scripts/train_fine.py
"""

import argparse
from functools import cache

import numpy as np
from training import common
from training.scenes import draw_scene, extract_ground_truth

from cenn.network import Network
from cenn.typing import FloatArray
from deep.cellular.architecture import Architecture
from deep.cellular.crops import Cropper
from deep.cellular.supervision import EdgeLoss
from deep.cellular.training_loop import TrainingTask

ARCHITECTURE = Architecture(
    down={1: (16, ()), 2: (32, (1,)), 4: (48, (1, 1)), 8: (64, (1, 1)), 16: (64, (2,))},
    up={8: (48, (1,)), 4: (32, (1,)), 2: (16, (1,)), 1: (16, ())},
)
STEP_COUNT, BATCH_SIZE = 15_000, 8
SCENE_COUNT, HELD_OUT_COUNT = 3000, 30
# Interpolation would blur the scenes, which already cover all orientations and scales.
_CROPPER = Cropper(
    128, rotated_fraction=1, pixel_aligned_fraction=1, colour_jitter=0.5, max_noise=0.04
)


class SceneTask(TrainingTask):
    rate, weight_decay = 0.005, 0.05
    loss = EdgeLoss(edge_weight=2, probe_weight=0.7)

    def __init__(self, scene_count: int) -> None:
        self._scene_count, self._get_scene = scene_count, cache(draw_scene)
        held_out = [draw_scene(seed) for seed in range(HELD_OUT_COUNT)]
        self._validation_images = [scene[..., :3] for scene in held_out]
        self._validation_edges = [[extract_ground_truth(scene)] for scene in held_out]
        self.settings = {"the scenes": held_out, "--scenes": scene_count}

    def sample_batch(
        self, rng: np.random.Generator, fraction_done: float
    ) -> tuple[FloatArray, FloatArray]:
        seeds = HELD_OUT_COUNT + rng.integers(self._scene_count, size=BATCH_SIZE)
        images, edges, _ = _CROPPER.sample_batch(
            [self._get_scene(int(seed)) for seed in seeds], rng
        )
        return images, edges

    def validate_network(self, network: Network) -> tuple[float, Network]:
        network = Network(common.to_half_precision(network).stages, sharp=True)
        score = common.score_network(network, self._validation_images, self._validation_edges)
        notes = {"drawn_scenes": self._scene_count, "validation_ods": round(score.ods, 4)}
        network = network.replace(threshold=round(score.best.threshold, 3), notes=notes)
        return score.ods, network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scenes", type=int, default=SCENE_COUNT)
    common.add_options(parser, "fine", STEP_COUNT)
    options = parser.parse_args()
    common.run_training(SceneTask(options.scenes), ARCHITECTURE, options)


if __name__ == "__main__":
    main()
