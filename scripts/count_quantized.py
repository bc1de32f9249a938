"""Count the library's black and white templates that stay exact with few-bit weights.

python scripts/count_quantized.py [--weight-bits 4] [--powers-of-two] [--seed 0]

A template is exact if every output equals the original's, on images that the search has not seen:
noise and blobs of several sizes and densities, and one that holds every 3×3 neighbourhood.
"""

import argparse
import time

import numpy as np
from scipy import ndimage

import cenn
from cenn.templates.library import requires_binary_input
from cenn.typing import Cells


def make_test_images(rng: np.random.Generator) -> list[Cells]:
    bits = (np.arange(512)[:, None] >> np.arange(9)) & 1
    masks = [bits.reshape(16, 32, 3, 3).swapaxes(1, 2).reshape(48, 96) == 1]
    for shape in (5, 7), (24, 17), (48, 64):
        for density in 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98:
            for sigma in 0, 1.5:
                noise = ndimage.gaussian_filter(rng.random(shape), sigma)
                masks.append(noise < np.quantile(noise, density))
    return [np.where(mask, 1, -1).astype(np.float32) for mask in masks]


def count_errors(original: cenn.Template, candidate: cenn.Template) -> int:
    """Return the number of test cells at which the outputs of the two templates differ."""
    rng, error_count = np.random.default_rng(20_000), 0
    for u in make_test_images(rng):
        x0 = None
        if original.initial == "required":
            x0 = np.where(rng.random(u.shape) < rng.choice([0.03, 0.5, 0.97]), 1.0, -1.0)
        expected, result = cenn.simulate(original, u, x0), cenn.simulate(candidate, u, x0)
        error_count += u.size if result.problem else np.sum(result.output != expected.output)
    return error_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weight-bits", type=int, default=4)
    parser.add_argument("--powers-of-two", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = vars(parser.parse_args())
    templates = [
        template
        for template in map(cenn.load_template, cenn.template_names())
        if isinstance(template, cenn.Template) and requires_binary_input(template)
    ]
    exact_count = same_initial_count = 0
    for template in templates:
        start = time.process_time()
        quantization = cenn.quantize_template(template, **options)
        seconds, initial = time.process_time() - start, quantization.template.initial
        error_count = count_errors(template, quantization.template)
        exact_count += error_count == 0
        same_initial_count += error_count == 0 and initial == template.initial
        print(
            f"{template.name:<24}step {quantization.step:<8g}initial {initial!s:<9}{seconds:5.1f} s"
            f"{quantization.error_count:6} errors reported{error_count:6} on test images"
        )
    print(
        f"{exact_count} of {len(templates)} are exact, "
        f"{same_initial_count} of them with their own initial state."
    )


if __name__ == "__main__":
    main()
