"""Time each shipped edge network against OpenVINO, ONNX Runtime, Canny and PiDiNet-tiny.

    python scripts/benchmarks/multilayer.py [MODEL...]

It requires the `peers` extra, and OpenVINO without its telemetry package:

    .venv/bin/pip install --no-deps openvino
"""

import sys
import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from edge_peers import PiDiNetTiny, make_onnx_runtime_runner
from inputs import load_sample
from openvino_peer import get_openvino_precisions, make_openvino_runner
from skimage import color, feature
from timing import Job, format_duration, print_table, time_jobs

import cenn
from cenn.edges import load_model, model_names
from cenn.images import to_rgb_image
from cenn.kernels.runtime.threads import get_worker_count
from cenn.network import Network
from deep.export import to_onnx


def compare_with_peers(network: Network) -> Iterator[list[str]]:
    image, model = load_sample(481, 321), to_onnx(network).SerializeToString()
    rgb_image, grey = to_rgb_image(image), color.rgb2gray(image)
    batch = np.ascontiguousarray(rgb_image.transpose(2, 0, 1)[None])
    runtime_jobs = {
        f"The same in OpenVINO, {name}, not thinned": make_openvino_runner(model, batch, precision)
        for name, precision in get_openvino_precisions().items()
    }
    runtime_jobs["The same in ONNX Runtime, float32, not thinned"] = make_onnx_runtime_runner(
        model, batch
    )
    errors = {
        name: abs(job() - network.strength(rgb_image)).max() for name, job in runtime_jobs.items()
    }
    if any(error > 1e-3 for name, error in errors.items() if "float32" in name):
        sys.exit(f"The error of each float32 peer must be at most 1e-3, but got {errors}.")

    detect = partial(cenn.detect_edges, image, network, size="full")
    pidinet = PiDiNetTiny().eval().to(memory_format=torch.channels_last)
    tensor = torch.from_numpy(batch).contiguous(memory_format=torch.channels_last)
    jobs: dict[str, Job] = {
        "`detect_edges`, thinned": detect,
        "`detect_edges`, thinned, one thread": partial(detect, workers=1),
        **runtime_jobs,
        "scikit-image Canny, σ 2": lambda: feature.canny(grey, sigma=2),
        "PiDiNet-tiny in PyTorch, not thinned": lambda: pidinet(tensor),
    }
    with torch.inference_mode():
        durations = time_jobs(jobs, 0.9)
    cenn_seconds = next(iter(durations.values()))
    for name, seconds in durations.items():
        error = f"{errors[name]:.0e}" if name in errors else ""
        yield [name, format_duration(seconds), f"{seconds / cenn_seconds:.2f}", error]


def measure_image_sizes(network: Network) -> Iterator[list[str]]:
    for width, height in (32, 32), (481, 321), (1920, 1080), (6000, 4000):
        detect = partial(cenn.detect_edges, load_sample(width, height), network)
        jobs = {"default": detect, "full": partial(detect, size="full")}
        tracemalloc.start()
        jobs["full"]()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        default_seconds, full_seconds = time_jobs(jobs, 0.2).values()
        per_pixel = f"{full_seconds / (width * height) * 1e9:.0f}"
        memory = f"{peak_bytes / 1e6:.0f} MB"
        yield [
            f"{width}×{height}",
            format_duration(default_seconds),
            format_duration(full_seconds),
            per_pixel,
            memory,
        ]


def main(names: list[str]) -> None:
    torch.set_num_threads(get_worker_count())
    for name in names or model_names():
        if isinstance(network := load_model(name), Network):
            header = [f"`{name}`, 481×321 photo", "Time", "Times ours", "Largest difference"]
            print_table(header, compare_with_peers(network))
            header = ["Photo", "By default", "At full size", "ns a pixel", "Memory allocated"]
            print_table(header, measure_image_sizes(network))


if __name__ == "__main__":
    main(sys.argv[1:])
