"""Time `estimate_yield` against a loop over `simulate`, in CPU time on one thread.

python scripts/benchmarks/hardware.py
"""

import time
from collections.abc import Iterator

import numpy as np
from timing import format_duration, print_table

import cenn
from cenn.typing import Cells

# For each template, a mismatch at which some chips fail.
MISMATCHES = {"edge": 0.045, "hole_fill": 0.05, "shadow_left": 0.07, "ccd_horizontal": 0.1}
SIZES = 16, 32, 64
TRIAL_COUNT, LOOP_TRIAL_COUNT = 1000, 200


def estimate_yield_in_loop(template: cenn.Template, u: Cells, mismatch: float, count: int) -> float:
    rng, expected, pass_count = np.random.default_rng(1), cenn.simulate(template, u).output, 0
    for _ in range(count):
        A_map, B_map = (
            weights * rng.normal(0, mismatch, u.shape + weights.shape) if weights.any() else None
            for weights in (template.A, template.B)
        )
        output = cenn.simulate(template, u, A_map=A_map, B_map=B_map).output
        pass_count += np.abs(output - expected).max() <= 1 / 255
    return pass_count / count


def measure_yields() -> Iterator[list[str]]:
    for name, mismatch in MISMATCHES.items():
        template = cenn.load_template(name)
        for size in SIZES:
            u = np.random.default_rng(0).choice(np.float32([-1, 1]), (size, size))
            estimate_yield_in_loop(template, u, mismatch, 2)  # These two calls load the kernels.
            cenn.estimate_yield(template, u, mismatch, 2)
            start = time.process_time()
            loop_yield = estimate_yield_in_loop(template, u, mismatch, LOOP_TRIAL_COUNT)
            loop_seconds = (time.process_time() - start) / LOOP_TRIAL_COUNT
            start = time.process_time()
            estimate = cenn.estimate_yield(template, u, mismatch, TRIAL_COUNT)
            seconds = (time.process_time() - start) / TRIAL_COUNT
            yield [
                f"`{name}`, {size}×{size}",
                *map(format_duration, (loop_seconds, seconds)),
                f"{loop_seconds / seconds:.1f}x",
                f"{loop_yield:.3f}",
                f"{estimate.fraction:.3f}",
            ]


if __name__ == "__main__":
    with cenn.use_workers(1):
        header = (
            "Chip",
            "A trial in a loop",
            "In `estimate_yield`",
            "Speed",
            "Loop's yield",
            "Yield",
        )
        print_table(header, measure_yields())
