"""Time each type of job on 1, 2, 4, … threads, up to the number of cores.

    python scripts/benchmarks/scaling.py [FILTER...]

With filters, only jobs whose name contains one of them run.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import networks
from edges_folder import time_batch_command
from inputs import (
    load_sample,
    make_dense_template,
    make_random_cells,
    make_smooth_noise,
    run_steps,
    write_sample_crops,
)
from timing import Job, format_duration, print_table, time_jobs

import cenn
from cenn.kernels.runtime.threads import get_worker_count, use_workers

THREAD_COUNTS = sorted(
    {2**power for power in range(get_worker_count().bit_length())} | {get_worker_count()}
)


def make_euler_job(width: int, height: int) -> Job:
    return partial(run_steps, make_dense_template(), make_random_cells((height, width)))


def make_hole_fill_job() -> Job:
    return partial(
        cenn.simulate, cenn.load_template("hole_fill"), cenn.to_cells(make_smooth_noise(2048) > 0.5)
    )


def make_halftone_job() -> Job:
    return partial(
        cenn.simulate, cenn.load_template("halftone_5"), cenn.to_cells(load_sample(1203, 803))
    )


def make_edge_job(model: str, width: int, height: int) -> Job:
    return partial(cenn.detect_edges, load_sample(width, height), model)


def make_scoring_job() -> Job:
    image = load_sample(481, 321)
    edge_map = cenn.detect_edges(image, "second-order")
    ground_truth = cenn.detect_edges(image, binary=True)
    return partial(cenn.score_edges, [edge_map] * 64, [ground_truth] * 64)


def make_network_job(name: str, job_name: str) -> Job:
    return networks.make_deep_jobs(networks.CASES[name])[networks.JOB_NAMES.index(job_name)]


JOB_FACTORIES: dict[str, Callable[[], Job]] = {
    "100 Euler steps, 481×321": partial(make_euler_job, 481, 321),
    "100 Euler steps, 3848×2568": partial(make_euler_job, 3848, 2568),
    "`hole_fill`, 2048×2048": make_hole_fill_job,
    "`halftone_5`, 1203×803": make_halftone_job,
    "`multilayer`, 481×321": partial(make_edge_job, "multilayer", 481, 321),
    "`multilayer`, 4000×3000": partial(make_edge_job, "multilayer", 4000, 3000),
    "`fine`, 1920×1080": partial(make_edge_job, "fine", 1920, 1080),
    "`second-order`, 1920×1080": partial(make_edge_job, "second-order", 1920, 1080),
    "Scoring 64 maps": make_scoring_job,
    "A training step of cnn-32-64-64": partial(make_network_job, "cnn-32-64-64", "step"),
    "A training step of resnet-50-half": partial(make_network_job, "resnet-50-half", "step"),
    "A training step of lstm-512": partial(make_network_job, "lstm-512", "step"),
    "A training step of dense-256-256": partial(make_network_job, "dense-256-256", "step"),
    "One sample through resnet-50-half": partial(make_network_job, "resnet-50-half", "predict one"),
    "One sample through lstm-512": partial(make_network_job, "lstm-512", "predict one"),
}
COMMAND_TITLE = "`cenn edges` on 600 photos, from start to exit"


def time_library_job(job: Job) -> Iterator[float]:
    for thread_count in THREAD_COUNTS:
        with use_workers(thread_count):
            job()  # The second call, the warm-up in `time_jobs`, is recorded for replay.
            yield time_jobs({"": job}, 0.3)[""]


def time_command() -> Iterator[float]:
    with TemporaryDirectory() as name:
        directory = write_sample_crops(Path(name, "photos"), 600)
        for thread_count in THREAD_COUNTS:
            yield time_batch_command(
                directory, Path(name), "-m", "cenn", "edges", f"--workers={thread_count}", "-o"
            )


def measure_scaling(filters: list[str]) -> Iterator[list[str]]:
    for name in *JOB_FACTORIES, COMMAND_TITLE:
        if not filters or any(substring in name for substring in filters):
            serial_seconds, *parallel_durations = (
                time_library_job(JOB_FACTORIES[name]()) if name in JOB_FACTORIES else time_command()
            )
            yield [
                name,
                format_duration(serial_seconds),
                *(f"{serial_seconds / seconds:.1f}x" for seconds in parallel_durations),
            ]


def main(filters: list[str]) -> None:
    print_table(["Job", "One thread", *map(str, THREAD_COUNTS[1:])], measure_scaling(filters))


if __name__ == "__main__":
    main(sys.argv[1:])
