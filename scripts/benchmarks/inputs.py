"""Input images, cells and templates that several benchmarks share."""

from pathlib import Path

import numpy as np
import PIL.Image
from scipy import ndimage

import cenn
from cenn.typing import Cells, FloatArray, Image

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "datasets" / "samples"
STEP_COUNT, DT = 100, 0.1
RNG = np.random.default_rng(0)


def load_sample(width: int, height: int, name: str = "coffee") -> Image:
    """Return the sample image `name`, resized to `width` × `height`."""
    return np.array(PIL.Image.open(SAMPLE_DIRECTORY / f"{name}.jpg").resize((width, height)))


def write_sample_crops(directory: Path, count: int, size: tuple[int, int] = (481, 321)) -> Path:
    """Create `directory` with `count` JPEG crops of the sample images, and return it."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    samples = [PIL.Image.open(path).convert("RGB") for path in sorted(SAMPLE_DIRECTORY.iterdir())]
    for index in range(count):
        sample = samples[index % len(samples)]
        left, top = rng.uniform(0, 40, 2)
        crop = sample.resize(size, box=(left, top, sample.width, sample.height))
        crop.save(directory / f"{index}.jpg", quality=92)
    return directory


def make_smooth_noise(size: int) -> FloatArray:
    """Return `size` × `size` smooth noise of unit variance, to threshold into random shapes."""
    noise = ndimage.gaussian_filter(RNG.normal(size=(size, size)), 8)
    return noise / noise.std()


def make_dense_template(radius: int = 1, order: int = 1) -> cenn.Template:
    size = 2 * radius + 1
    A, B = RNG.normal(0, 1 / size, (2, size, size))
    A2, B2 = RNG.normal(0, 0.05, (2, *[size] * 4)) if order == 2 else (None, None)
    return cenn.Template(A, B, 0.1, A2, B2, initial="input", boundary="zero_flux")


def make_random_cells(shape: tuple[int, int]) -> Cells:
    return RNG.uniform(-1, 1, shape).astype(np.float32)


def run_steps(
    template: cenn.Template | cenn.LayeredTemplate, u: Cells, method: str = "euler"
) -> Cells:
    return cenn.simulate(template, u, t_end=STEP_COUNT * DT, dt=DT, method=method).output
