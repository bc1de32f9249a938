"""Learn each single-layer 3×3 binary template of the library from its own results.

    python scripts/learn_library.py [NAME...] [--seed N]

Each is learned from ten random 20×20 pairs, and is exact if no cell of five fresh 64×64 images
differs. Times are CPU times.
"""

import argparse
import time
from collections.abc import Iterator

import numpy as np
from benchmarks.timing import format_duration, print_table

import cenn
from cenn.templates.library import requires_binary_input
from cenn.typing import FloatArray

# Every task sees the same range of black fractions, from sparse to dense.
DENSITY_RANGE = 0.1, 0.9


def list_binary_templates() -> list[cenn.Template]:
    """List the library's single-layer 3×3 templates for black-and-white images."""
    return [
        template
        for template in map(cenn.load_template, cenn.template_names())
        if isinstance(template, cenn.Template)
        and template.radius == 1
        and requires_binary_input(template)
    ]


def make_pairs(
    template: cenn.Template, count: int, size: int, rng: np.random.Generator
) -> list[tuple[FloatArray, FloatArray, FloatArray | None]]:
    """Return `count` random inputs, each with the output of `template` and its initial state."""
    pairs = []
    for density in np.linspace(*DENSITY_RANGE, count):
        u = np.where(rng.random((size, size)) < density, 1, -1).astype(np.float32)
        x0 = None
        if template.initial == "required":
            x0 = np.where(rng.random(u.shape) < rng.uniform(0, 0.5), 1, -1).astype(np.float32)
        pairs.append((u, cenn.simulate(template, u, x0).output, x0))
    return pairs


def iter_rows(templates: list[cenn.Template], seed: int) -> Iterator[list[str]]:
    """Yield a row for each of `templates`, and then their total."""
    exact_count = 0
    for template in templates:
        rng = np.random.default_rng(seed)
        inputs, targets, states = zip(*make_pairs(template, 10, 20, rng), strict=True)
        start = time.process_time()
        fit = cenn.learn_template(
            inputs, targets, seed=seed, states=None if states[0] is None else states
        )
        duration = format_duration(time.process_time() - start)
        fresh_errors = sum(
            np.count_nonzero(np.abs(cenn.simulate(fit.template, u, x0).output - target) > 0.02)
            for u, target, x0 in make_pairs(template, 5, 64, rng)
        )
        exact_count += not fresh_errors
        yield [f"`{template.name}`", fit.stage, f"{fit.errors:,}", f"{fresh_errors:,}", duration]
    yield [f"{exact_count} of {len(templates)} are exact", "", "", "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the templates to learn; by default all")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the images and the search")
    options = parser.parse_args()
    templates = list(map(cenn.load_template, options.names)) or list_binary_templates()
    titles = ["Task", "Stage", "Wrong training cells", "Wrong fresh cells", "CPU time"]
    print_table(titles, iter_rows(templates, options.seed))


if __name__ == "__main__":
    main()
