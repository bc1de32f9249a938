"""Train an image model for each of four tasks with the defaults, and measure it on other images.

    python scripts/benchmarks/image_tasks.py BSDS500_DIRECTORY [--tasks noise,blur,jpeg,stains]

The denoiser is compared with BM3D, non-local means and its own network in OpenVINO. That requires
the `onnx` extra, and:

    .venv/bin/pip install bm3d && .venv/bin/pip install --no-deps openvino
"""

import argparse
import io
import string
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import PIL.Image
import PIL.ImageDraw
from scipy import ndimage
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from skimage.restoration import denoise_nl_means
from timing import format_duration, print_table, time_calls, time_jobs

import cenn
from cenn.network import Network, load_network
from cenn.typing import Array, Image
from deep.cellular.image_examples import ImageExamples
from deep.cellular.image_training import train_image_model
from deep.export import to_onnx

TRAINING_COUNT, NOISE_SIGMA, BLUR_SIGMA, JPEG_QUALITY = 40, 25, 1.5, 10
PAGE_SHAPE = 321, 481

type Degradation = Callable[[Image, np.random.Generator], Array]


def add_noise(image: Image, rng: np.random.Generator) -> Array:
    return image + rng.normal(0, NOISE_SIGMA, image.shape)


def blur_image(image: Image, rng: np.random.Generator) -> Array:
    """Blur `image`, and add the noise of a good sensor."""
    return ndimage.gaussian_filter(image.astype(float), BLUR_SIGMA) + rng.normal(0, 2, image.shape)


def compress_image(image: Image, rng: np.random.Generator) -> Array:
    file = io.BytesIO()
    PIL.Image.fromarray(image).save(file, "JPEG", quality=JPEG_QUALITY)
    return np.asarray(PIL.Image.open(file))


def stain_page(page: Image, rng: np.random.Generator) -> Array:
    """Add shading, blots with dark rims, text from the reverse side and grain to `page`."""
    fields = [ndimage.gaussian_filter(rng.normal(size=page.shape), sigma) for sigma in (50, 14)]
    shading, blots = ((field - field.mean()) / field.std() for field in fields)
    paper = 0.85 + 0.05 * shading - 0.25 * (blots > 0.9) - 0.15 * (abs(blots - 0.9) < 0.06)
    reverse_side = 0.85 + 0.15 * ndimage.gaussian_filter(draw_page(rng)[:, ::-1] / 255, 1)
    return (40 + 0.84 * page) * paper * reverse_side + rng.normal(0, 4, page.shape)


DEGRADATIONS: dict[str, Degradation] = {
    "noise": add_noise,
    "blur": blur_image,
    "jpeg": compress_image,
    "stains": stain_page,
}


def draw_page(rng: np.random.Generator) -> Image:
    """Return a page of random words in black on white."""
    page, font_size = PIL.Image.new("L", PAGE_SHAPE[::-1], 255), int(rng.integers(12, 24))
    characters = rng.choice(list(string.ascii_letters + " " * 10), (30, 90))
    text = "\n".join(map("".join, characters))
    PIL.ImageDraw.Draw(page).text(tuple(rng.integers(30, size=2)), text, 0, font_size=font_size)
    return np.asarray(page)


def make_pairs(task: str, directory: Path, count: int, seed: int) -> list[tuple[Image, Image]]:
    """Return `count` grey inputs and targets, from the first photos of `directory` or drawn."""
    rng = np.random.default_rng(seed)
    if task == "stains":
        targets = [draw_page(rng) for _ in range(count)]
    else:
        paths = sorted(directory.glob("*.jpg"))[:count]
        if len(paths) < count:
            sys.exit(f"{directory} must have at least {count} photos, but has {len(paths)}.")
        targets = [np.asarray(PIL.Image.open(path).convert("L")) for path in paths]
    inputs = [DEGRADATIONS[task](target, rng).round().clip(0, 255) for target in targets]
    return [(image.astype(np.uint8), target) for image, target in zip(inputs, targets, strict=True)]


def train_model(pairs: list[tuple[Image, Image]], minutes: float) -> Network:
    with TemporaryDirectory() as name:
        inputs, targets, output = (Path(name, part) for part in ("a", "b", "model.safetensors"))
        for index, (image, target) in enumerate(pairs):
            cenn.write_image(inputs / f"{index}.png", image)
            cenn.write_image(targets / f"{index}.png", target)
        train_image_model(ImageExamples.read(inputs, targets), output, minutes=minutes)
        return load_network(output)


def score_method(method: Callable[[Image], Array], pairs: list[tuple[Image, Image]]) -> Array:
    """Return the mean PSNR and SSIM of the results of `method`, which are from 0 to 255."""
    results = [(target / 255, method(image).clip(0, 255) / 255) for image, target in pairs]
    metrics = peak_signal_noise_ratio, structural_similarity
    return np.mean([[metric(*pair, data_range=1) for metric in metrics] for pair in results], 0)


def compare_denoisers(network: Network, pairs: list[tuple[Image, Image]]) -> Iterator[list[str]]:
    """Yield the quality of each denoiser on `pairs`, and its time on the first input."""
    import bm3d
    from openvino_peer import get_openvino_precisions, make_openvino_runner

    image, sigma = pairs[0][0], NOISE_SIGMA / 255
    methods: dict[str, Callable[[Image], Array]] = {
        "`transform_image`": partial(cenn.transform_image, model=network),
        "scikit-image's non-local means": lambda image: (
            255 * denoise_nl_means(image / 255, 5, 6, 0.6 * sigma, sigma=sigma)
        ),
        "BM3D": lambda image: 255 * bm3d.bm3d(image / 255, sigma),
    }
    scores = {name: score_method(method, pairs) for name, method in methods.items()}
    jobs = {name: partial(method, image) for name, method in methods.items()}
    bm3d_seconds = min(time_calls(jobs.pop("BM3D"), 0))

    model = to_onnx(network, image.shape).SerializeToString()
    batch = np.float32(image / 255)[None, None]
    runners = {
        f"The same network in OpenVINO, {name}": make_openvino_runner(model, batch, precision)
        for name, precision in get_openvino_precisions().items()
    }
    error = abs(255 * next(iter(runners.values()))() - cenn.transform_image(image, network)).max()
    if error > 0.51:  # Only our result is rounded.
        sys.exit(f"OpenVINO in float32 must differ by at most 0.51, but differs by {error}.")
    durations = time_jobs(jobs | runners, 3) | {"BM3D": bm3d_seconds}
    for name, seconds in durations.items():
        quality = (
            [f"{scores[name][0]:.2f}", f"{scores[name][1]:.4f}"] if name in scores else [""] * 2
        )
        ratio = seconds / durations["`transform_image`"]
        yield [name, *quality, format_duration(seconds), f"{ratio:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bsds", type=Path, help="The directory that contains images/train.")
    parser.add_argument("--tasks", default=",".join(DEGRADATIONS))
    parser.add_argument("--minutes", type=float, default=3, help="The training time of each task.")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--count", type=int, default=12, help="The number of images to measure on.")
    options = parser.parse_args()
    for task in options.tasks.split(","):
        training_pairs = make_pairs(task, options.bsds / "images/train", TRAINING_COUNT, 0)
        network = train_model(training_pairs, options.minutes)
        pairs = make_pairs(task, options.bsds / "images" / options.split, options.count, 1)
        before = score_method(np.asarray, pairs)
        after = score_method(partial(cenn.transform_image, model=network), pairs)
        print_table(
            [f"{task}, {network.notes['steps']} steps", "Input", "Result", "Gain"],
            [
                ["PSNR", *(f"{value[0]:.2f}" for value in (before, after, after - before))],
                ["SSIM", *(f"{value[1]:.4f}" for value in (before, after, after - before))],
            ],
        )
        if task == "noise":
            header = ["Denoiser", "PSNR", "SSIM", "Time a photo", "Times ours"]
            print_table(header, compare_denoisers(network, pairs))


if __name__ == "__main__":
    main()
