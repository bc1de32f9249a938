"""Tests of the training scripts, except the teacher model, which requires a download."""

import argparse
import importlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import ndimage

from cenn.network import load_network, save_network
from deep.cellular.architecture import Architecture
from deep.cellular.supervision import EdgeLoss
from deep.cellular.training_loop import TrainingTask, train_network
from tests.cli.test_train import make_disc_image, write_pairs

SMALL_ARCHITECTURE = Architecture({2: (6, (1,)), 4: (8, (2,))}, {2: (4, ())})
LARGE_ARCHITECTURE = Architecture(
    {2: (6, (1,)), 4: (12, (2, 1)), 8: (8, (1,)), 16: (8, (1,)), 32: (8, ())},
    {16: (8, (1,)), 8: (8, (1,)), 4: (10, (1,)), 2: (4, ())},
)


@pytest.fixture
def import_script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module


def test_draw_scene_is_deterministic_and_labels_high_gradients(import_script):
    scenes = import_script("training.scenes")
    scene = scenes.draw_scene(4)
    assert np.array_equal(scene, scenes.draw_scene(4))
    assert not np.array_equal(scene, scenes.draw_scene(5))
    gradient = ndimage.morphological_gradient(scene[..., :3].mean(axis=2), 3)
    ground_truth = scenes.extract_ground_truth(scene)
    background = ~ndimage.binary_dilation(ground_truth, iterations=2)
    assert gradient[ground_truth].mean() > 3 * gradient[background].mean()


def test_expand_network_preserves_edge_map(import_script, rng):
    small = SMALL_ARCHITECTURE.make_network(np.eye(48))
    rgb_image = rng.random((40, 70, 3), np.float32)
    expanded = import_script("training.common").expand_network(
        small, LARGE_ARCHITECTURE.make_network(np.eye(48), seed=1)
    )
    assert len(expanded.stages) > 2 * len(small.stages)
    assert np.ptp(small.strength(rgb_image)) > 0.002
    np.testing.assert_allclose(expanded.strength(rgb_image), small.strength(rgb_image), atol=1e-5)


def test_half_precision_preserves_edge_map_and_reduces_file_size(import_script, rng, tmp_path):
    network = LARGE_ARCHITECTURE.make_network(np.eye(48))
    rgb_image = rng.random((40, 70, 3), np.float32)
    save_network(network, float32_path := tmp_path / "float32")
    rounded = import_script("training.common").to_half_precision(network)
    save_network(rounded, float16_path := tmp_path / "float16")
    assert float16_path.stat().st_size < 0.7 * float32_path.stat().st_size
    expected = network.strength(rgb_image)
    np.testing.assert_allclose(load_network(float16_path).strength(rgb_image), expected, atol=1e-3)


def test_outline_task_reduces_loss_on_outlines_and_features(import_script, tmp_path, monkeypatch):
    multilayer = import_script("train_multilayer")
    monkeypatch.setattr(multilayer, "HELD_OUT_COUNT", 2)
    for split, seeds in {"train": [0], "val": [1]}.items():
        write_pairs(tmp_path / "images" / split, tmp_path / "groundTruth" / split, seeds)
    coordinates = np.moveaxis(np.indices((3, 4), np.float16), 0, -1).copy()
    for seed in range(4):
        image, mask = make_disc_image(seed)
        example = np.dstack([image, np.uint8(255) * mask])[:48]
        save_file({"example": example, "features": coordinates}, tmp_path / f"{seed}.safetensors")
    task = multilayer.OutlineTask(tmp_path, tmp_path)

    # Each feature equals its own coordinates, so the result shows which points were sampled.
    translation = np.array([[1, 0], [0, 1], [16, 8]])
    features, inside = multilayer.interpolate_features(
        {"features": coordinates}, translation, crop_size=40
    )
    assert features[0, 0].tolist() == [1, 0.5]
    assert inside[:3, 0, 0].tolist() == [1, 1, 0]

    losses, output = [], tmp_path / "new" / "net.safetensors"
    train_network(
        task,
        LARGE_ARCHITECTURE,
        output,
        steps=16,
        on_step=lambda progress: losses.append(progress.loss),
    )
    assert np.mean(losses[-4:]) < np.mean(losses[:4])
    assert load_network(output).working_pixels == multilayer.WORKING_PIXELS


def test_script_writes_to_current_directory_and_keeps_existing_file(
    import_script, tmp_path, monkeypatch
):
    common, parser = import_script("training.common"), argparse.ArgumentParser()
    common.add_options(parser, "fine", 1)
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "fine.safetensors").write_text("existing")
    with pytest.raises(SystemExit, match="--overwrite"):
        common.run_training(None, SMALL_ARCHITECTURE, parser.parse_args([]))
    assert path.read_text() == "existing"


def test_script_resumes_run_that_replaced_its_initial_network(import_script, tmp_path):
    common, parser = import_script("training.common"), argparse.ArgumentParser()
    common.add_options(parser, "fine", 2)
    save_network(SMALL_ARCHITECTURE.make_network(np.eye(48)), path := tmp_path / "net.safetensors")

    class InterruptedTask(TrainingTask):
        loss, settings, batch_count = EdgeLoss(1), {"name": "test"}, 0

        def sample_batch(self, rng, completed_fraction):
            self.batch_count += completed_fraction > 0
            if completed_fraction > 0 and self.batch_count == 1:
                raise KeyboardInterrupt
            return rng.random((2, 16, 16, 3), np.float32), np.zeros((2, 16, 16), np.float32)

        def validate_network(self, network):
            return self.batch_count, common.to_half_precision(network)

    task, arguments = InterruptedTask(), ["-o", str(path), "--from", str(path)]
    with pytest.raises(KeyboardInterrupt):
        common.run_training(
            task, SMALL_ARCHITECTURE, parser.parse_args([*arguments, "--overwrite"])
        )
    common.run_training(task, SMALL_ARCHITECTURE, parser.parse_args(arguments))
    assert load_network(path).notes["steps"] == 2
