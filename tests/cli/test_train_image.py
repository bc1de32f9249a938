import re
from fractions import Fraction

import numpy as np
import pytest
import tifffile
from scipy import ndimage
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import cenn
import deep
from cenn.batch import formats
from cenn.edges.registry import get_model_path
from cenn.images.video import Frame, Video, open_video, write_video
from cenn.network import Network, Stage, load_network, save_network
from cenn.network.pixel_mapping import PixelMapping
from deep.cellular import image_training
from deep.cellular.architecture import Architecture
from deep.cellular.image_examples import ImageExamples
from deep.cellular.image_training import train_image_model


@pytest.fixture(autouse=True)
def small_training(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    architecture = Architecture({1: (16, (1,)), 2: (16, ())}, {1: (16, ())})
    monkeypatch.setattr(image_training, "ARCHITECTURE", architecture)
    monkeypatch.setattr(image_training, "BATCH_PIXELS", 80**2)
    monkeypatch.setattr(image_training._ImageTask, "rate", 0.01)  # The runs here are very short.


def make_scene(rng, shape=(33, 40)):
    return 0.25 + 0.5 * (ndimage.gaussian_filter(rng.normal(size=shape), 4, axes=(0, 1)) > 0)


def write_pairs(pairs, suffix="tif"):
    for index, (image, target) in enumerate(pairs):
        cenn.write_image(f"inputs/{index}.{suffix}", image)
        cenn.write_image(f"targets/{index}.{suffix}", target)


def write_noisy_pairs(rng, dtype=np.uint8, white=255):
    scenes = [make_scene(rng) for _ in range(6)]
    pairs = [
        (white * (scene + rng.normal(0, 0.05, scene.shape)), white * scene) for scene in scenes
    ]
    write_pairs([(image.astype(dtype), target.astype(dtype)) for image, target in pairs])


def run_training(cli, *options):
    return cli("train", "inputs", "targets", "--task", "image", "-o", "m.safetensors", *options)


def save_affine_model(dtype, gain=1, offset=0):
    """Write m.safetensors, a grey model whose result is `gain * input + offset`."""
    template = cenn.LayeredTemplate(None, np.zeros((3, 3, 4, 4)), [-1] * 4, -1.0)
    mapping = PixelMapping(dtype, dtype, (0, 255), gain, offset)
    save_network(Network([Stage("a", template, "picture")], pixel_mapping=mapping), "m.safetensors")


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 4000), ("float32", -900)])
def test_trained_model_denoises_at_target_scale_and_reports_its_quality(cli, rng, dtype, white):
    write_noisy_pairs(rng, dtype, white)
    result = run_training(cli, "--steps", 100)
    assert result.status == 0, result.err
    assert cenn.read_image("m-held-out.png").size
    assert cli("run", "m.safetensors", "inputs", "-o", "out").status == 0

    (name,) = load_network("m.safetensors").notes["held_out"]
    image, target = (cenn.read_image(f"{side}/{name}.tif") for side in ("inputs", "targets"))
    output = cenn.read_image(f"out/{name}.{'tiff' if dtype == 'float32' else 'png'}")
    assert output.dtype == dtype
    np.testing.assert_array_equal(output, cenn.transform_image(image, "m.safetensors"))
    low, high = map(float, re.search(r"range (\S+) to (\S+)\.\n", result.err).groups())
    expected = [
        [
            metric(target.astype(float), array.astype(float), data_range=high - low)
            for metric in (peak_signal_noise_ratio, structural_similarity)
        ]
        for array in (image, output)
    ]
    reported = np.array(re.findall(r"PSNR (\S+) dB, SSIM ([\d.]+)", result.err), float)
    np.testing.assert_allclose(reported, expected, rtol=1e-3)
    assert expected[1][0] > expected[0][0] + 2


def test_initial_model_is_identity(rng):
    write_noisy_pairs(rng)
    image, results = cenn.read_image("inputs/3.tif"), []
    train_image_model(
        ImageExamples.read("inputs", "targets"),
        "m.safetensors",
        steps=1,
        on_score=lambda progress: results.append(cenn.transform_image(image, "m.safetensors")),
    )
    np.testing.assert_array_equal(results[0], image)


def test_pairs_of_any_size_train_from_colour_to_inverted_grey(cli, rng):
    shapes = (20, 31), (1, 1), (3, 90), (101, 7), (24, 24)
    images = [rng.integers(256, size=(*shape, 3), dtype=np.uint8) for shape in shapes]
    write_pairs([(image, 1000 - image @ np.float32([0.6, 1.2, 0.2])) for image in images])
    assert run_training(cli, "--steps", 5, "--holdout", 2).status == 0
    result = cenn.transform_image(images[0], "m.safetensors")
    np.testing.assert_allclose(result, cenn.read_image("targets/0.tif"), atol=10)


def test_directional_task_is_learned_without_turns(cli, rng):
    images = rng.integers(256, size=(4, 32, 32), dtype=np.uint8)
    write_pairs([(image, np.roll(image, 1, axis=1)) for image in images])
    assert run_training(cli, "--steps", 150, "--no-turns").status == 0
    error = cenn.transform_image(images[0], "m.safetensors") - np.roll(images[0], 1, 1).astype(
        float
    )
    assert error[:, 1:].std() < images.std() / 2


def test_resumed_run_matches_uninterrupted_run_and_can_be_continued(cli, rng):
    write_noisy_pairs(rng)
    examples, stops = ImageExamples.read("inputs", "targets"), iter([False, False, True])
    train_image_model(examples, "whole.safetensors", steps=8)
    train_image_model(examples, "m.safetensors", steps=8, should_stop=lambda: next(stops))
    assert run_training(cli, "--steps", 8, "--resume").status == 0
    assert load_network("m.safetensors") == load_network("whole.safetensors")
    progress = train_image_model(examples, "next.safetensors", steps=1, start="m.safetensors")
    expected = load_network("m.safetensors").notes["validation_psnr"]
    assert progress.scores[0][1] == pytest.approx(expected, abs=1e-3)


def test_stack_pages_pair_with_numbered_files(rng):
    pages = rng.integers(256, size=(3, 9, 9), dtype=np.uint8)
    for index, page in enumerate(pages):
        cenn.write_image(f"targets/s_{index}.png", page // 2)
    tifffile.imwrite("s.tif", pages, photometric="minisblack")
    examples = ImageExamples.read("s.tif", "targets")
    assert (len(examples.training), len(examples.validation)) == (2, 1)
    for _, image, target in examples.training + examples.validation:
        np.testing.assert_array_equal(image // 2, target)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (np.ones((8, 9), np.float32), "is 8×8, but targets/1.tif is 9×8"),
        (np.ones((8, 8), np.uint8), "must have one dtype"),
        (np.full((8, 8), np.nan, np.float32), "64 NaN or no-data pixels"),
        (np.zeros((8, 8), np.float32), "every pair is identical"),
    ],
)
def test_unusable_pairs_are_refused(cli, target, message):
    blank = np.zeros((8, 8), np.float32)
    write_pairs([(blank, blank), (blank, target)])
    result = run_training(cli, "--steps", 1)
    assert result.status != 0 and message in result.err


def test_wrong_model_or_option_is_refused_with_remedy(cli, rng):
    write_noisy_pairs(rng)
    save_affine_model("uint16")
    training = "train inputs targets -o n.safetensors"
    for command, remedy in {
        f"run {get_model_path('fine')} inputs -o out": "cenn edges --model",
        "run multilayer inputs -o out": "cenn edges --model multilayer",
        "run second-order inputs -o out": "cenn edges --model second-order",
        "edges inputs -o out --model m.safetensors": "cenn run FILE",
        "run m.safetensors,edge inputs -o out": "Apply it alone",
        "run m.safetensors inputs -o out --t-end 3": "Omit --t-end",
        "run m.safetensors inputs -o out --range auto": "Omit --range",
        f"{training} --task image --regions": "Omit --regions",
        f"{training} --task image --from m.safetensors": "Omit --from",
        f"{training} --task image --from fine": "got an edge model",
        f"{training} --from m.safetensors": "--task image",
    }.items():
        result = cli(*command.split())
        assert result.status != 0 and remedy in result.err, command


def test_run_keeps_stored_values_of_stack_and_chunked_image(cli, rng, monkeypatch):
    save_affine_model("int16", gain=2, offset=-5)
    stack = rng.integers(-300, 900, (3, 80, 70), dtype=np.int16)
    tifffile.imwrite("stack.tif", stack, photometric="minisblack")
    assert cli("run", "m.safetensors", "stack.tif", "-o", "a.tif").status == 0
    np.testing.assert_array_equal(tifffile.imread("a.tif"), 2 * stack - 5, strict=True)

    monkeypatch.setattr(formats, "LARGE_PIXELS", 100)
    stack[0, :9] = -9999
    tifffile.imwrite("tiled.tif", stack[0], tile=(32, 32), extratags=[(42113, "s", 0, "-9999")])
    assert cli("run", "m.safetensors", "tiled.tif", "-o", "out").status == 0
    expected = np.where(stack[0] == -9999, -9999, 2 * stack[0] - 5)
    np.testing.assert_array_equal(tifffile.imread("out/tiled.tiff"), expected, strict=True)


def test_run_keeps_colours_of_video(cli, tmp_path):
    save_affine_model("uint8", gain=-1, offset=255)
    colours = np.uint8([[200, 30, 60], [20, 180, 90], [70, 40, 220]])
    frames = (Frame(np.tile(colour, (32, 32, 1)), time, 1) for time, colour in enumerate(colours))
    write_video(tmp_path / "a.mp4", Video(frames, Fraction(1, 25), Fraction(25), Fraction(1), None))
    result = cli("run", "m.safetensors", "a.mp4", "-o", "b.mp4")
    assert "channel by channel" in result.err
    with open_video(tmp_path / "b.mp4") as video:
        np.testing.assert_allclose(
            [frame.pixels[9, 9] for frame in video.frames], 255 - colours, atol=6
        )


def test_saved_cellular_layer_runs_its_trained_steps(cli, rng):
    layer = deep.Cellular(1, 2, steps=5, dt=0.3).initialize(1)
    layer.export().save("layer.json")
    cenn.write_image("a.png", image := rng.integers(256, size=(9, 8), dtype=np.uint8))
    assert cli("run", "layer.json", "a.png", "-o", "a.npy").status == 0
    expected = layer.forward(cenn.to_cells(image)[None, ..., None])[0, ..., 0]
    np.testing.assert_allclose(np.load("a.npy"), expected, atol=1e-5)
