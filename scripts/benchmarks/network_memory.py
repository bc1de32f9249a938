"""Measure peak memory in training with `deep` and with PyTorch, in a new process for each run."""

import multiprocessing
import re
from pathlib import Path

import networks
from timing import print_table

NETWORK_NAMES = (
    "cnn-32-64-64",
    "residual-32-64-128",
    "vgg-16-half",
    "resnet-50-half",
    "lstm-256-256",
)


def read_memory_megabytes(field: str) -> int:
    """Read `field` from /proc, since `getrusage` inherits the parent's peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def measure_peak_memory(library: str, name: str) -> str:
    make_jobs = networks.make_deep_jobs if library == "deep" else networks.make_torch_jobs
    make_jobs(networks.CASES["lenet"]._replace(step_count=1))[0]()  # Loads the library.
    initial_megabytes = read_memory_megabytes("VmRSS")
    make_jobs(networks.CASES[name]._replace(step_count=3))[0]()
    peak_megabytes = read_memory_megabytes("VmHWM")
    return f"{peak_megabytes} MB ({peak_megabytes - initial_megabytes})"


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = (
            [
                name,
                *(
                    pool.apply(measure_peak_memory, (library, name))
                    for library in ("deep", "torch")
                ),
            ]
            for name in NETWORK_NAMES
        )
        print_table(["Peak memory (and its rise in training)", "deep", "PyTorch"], rows)


if __name__ == "__main__":
    main()
