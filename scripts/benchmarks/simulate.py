"""Time the simulator against Halide, an in-place OpenCV loop, celnn and scipy.ndimage."""

import argparse
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import celnn
import cv2
import numpy as np
from inputs import (
    DT,
    RNG,
    STEP_COUNT,
    load_sample,
    make_dense_template,
    make_random_cells,
    make_smooth_noise,
    run_steps,
)
from peer_process import start_peer
from scipy import ndimage
from timing import Job, format_duration, print_table, time_jobs

import cenn
from cenn.simulation.grids import cpu
from cenn.typing import Cells

HALIDE_SCRIPT = Path(__file__).with_name("halide_peer.py")
TYPICAL_SHAPE, TEN_MEGAPIXEL_SHAPE = (321, 481), (2568, 3848)


def run_opencv(template: cenn.Template, u: Cells) -> Cells:
    A, B, border = template.A.astype(u.dtype), template.B.astype(u.dtype), cv2.BORDER_REPLICATE
    drive = cv2.filter2D(u, -1, B, delta=template.z, borderType=border)
    x, y, target_state = u.copy(), u.copy(), np.empty_like(u)
    for _ in range(STEP_COUNT):
        cv2.filter2D(y, -1, A, dst=target_state, borderType=border)
        cv2.add(target_state, drive, dst=target_state)
        cv2.addWeighted(x, 1 - DT, target_state, DT, 0, dst=x)
        np.clip(x, -1, 1, out=y)
    return y


def run_celnn(template: cenn.Template, u: Cells) -> Cells:
    network = celnn.CellularNetwork(
        u, u, template.A, template.B, template.z, boundary="nearest", dtype=u.dtype
    )
    return network.run(celnn.SimulationConfig(t_end=STEP_COUNT * DT, dt=DT)).output


def format_comparison(peer_seconds: float, seconds: float) -> str:
    return f"{format_duration(peer_seconds)} ({peer_seconds / seconds:.1f}x)"


def compare_with_peers() -> Iterator[list[str]]:
    template = make_dense_template()
    for shape in (32, 32), TYPICAL_SHAPE, (1000, 1500), TEN_MEGAPIXEL_SHAPE:
        u = make_random_cells(shape)
        runners = [run_steps, run_opencv, run_celnn][: 3 if u.size < 10**6 else 2]
        jobs = {runner.__name__: partial(runner, template, u) for runner in runners}
        np.testing.assert_allclose(jobs["run_steps"](), jobs["run_opencv"](), atol=1e-3)
        seconds, *peer_durations = time_jobs(jobs, 0.6).values()
        comparisons = [
            format_comparison(format_duration, seconds) for format_duration in peer_durations
        ]
        rate = f"{u.size * STEP_COUNT / seconds / 1e9:.2f}"
        yield [f"{shape[1]}×{shape[0]}", format_duration(seconds), rate, *[*comparisons, ""][:2]]


def compare_with_halide() -> Iterator[list[str]]:
    boundary = -1
    template = make_dense_template().replace(boundary=boundary)
    for shape, tile_shape in (TYPICAL_SHAPE, (81, 481)), ((2247, 3367), (64, 384)):
        u = make_random_cells(shape)
        job = partial(run_steps, template, u)
        arguments = template.A, template.B, template.z, boundary, u, tile_shape, STEP_COUNT, DT
        with start_peer(HALIDE_SCRIPT, "simulation", *arguments) as peer:
            np.testing.assert_allclose(job(), peer(), atol=1e-3)
            seconds, peer_seconds = time_jobs({"cenn": job, "peer": peer}).values()
        comparison = format_comparison(peer_seconds, seconds)
        yield [f"{shape[1]}×{shape[0]}", format_duration(seconds), comparison]


def measure_maps_and_layers() -> Iterator[list[str]]:
    baseline, u = make_dense_template(), make_random_cells(TYPICAL_SHAPE)
    A_map = RNG.normal(0, 0.01, (*TYPICAL_SHAPE, 3, 3)).astype(np.float32)
    jobs: dict[str, Job] = {
        "A template": partial(run_steps, baseline, u),
        "With A_map": partial(
            cenn.simulate, baseline, u, t_end=STEP_COUNT * DT, dt=DT, method="euler", A_map=A_map
        ),
    }
    multiplication_counts = [1, 1]
    for layer_count in 1, 2, 3, 16:
        A, B = (
            RNG.normal(0, 0.3 / layer_count, (3, 3, source_count, layer_count))
            for source_count in (layer_count, 1)
        )
        template = cenn.LayeredTemplate(A, B, RNG.normal(size=layer_count), boundary="zero_flux")
        jobs[f"Layers: {layer_count}"] = partial(run_steps, template, u)
        multiplication_counts.append(layer_count**2)
    durations = time_jobs(jobs, 0.3)
    for (name, seconds), count in zip(durations.items(), multiplication_counts, strict=True):
        ratio = seconds / durations["A template"]
        yield [name, format_duration(seconds), f"{ratio:.1f}", str(count)]


def measure_slowest_templates() -> Iterator[list[str]]:
    grey = cenn.to_cells(load_sample(*TYPICAL_SHAPE[::-1], "cat"))
    names = "halftone_5 halftone_5_sharp halftone_3 median ccd_horizontal small_object_remove"
    for name in names.split():
        u = grey if name.startswith(("halftone", "median")) else np.sign(grey)
        job = partial(cenn.simulate, cenn.load_template(name), u, workers=1)
        yield [name, str(job().steps), format_duration(time_jobs({name: job}, 0.01)[name])]


def measure_variations() -> Iterator[list[str]]:
    baseline, u = make_dense_template(), make_random_cells(TYPICAL_SHAPE)
    jobs: dict[str, Job] = {
        "3×3, zero flux": partial(run_steps, baseline, u),
        "fixed boundary": partial(run_steps, baseline.replace(boundary=-1), u),
        "periodic boundary": partial(run_steps, baseline.replace(boundary="periodic"), u),
        "radius 2": partial(run_steps, make_dense_template(radius=2), u),
        "second order": partial(run_steps, make_dense_template(order=2), u),
        "float64": partial(run_steps, baseline, u.astype(np.float64)),
        "Heun": partial(run_steps, baseline, u, "heun"),
        "RK4": partial(run_steps, baseline, u, "rk4"),
        "no feedback from neighbours": partial(run_steps, baseline.replace(A=2), u),
        "the same, to its steady state": partial(cenn.simulate, baseline.replace(A=2), u),
    }
    durations = time_jobs(jobs, 0.3)
    for name, seconds in durations.items():
        yield [name, format_duration(seconds), f"{seconds / durations['3×3, zero flux']:.2f}"]


def measure_propagation() -> Iterator[list[str]]:
    noise = make_smooth_noise(2048)
    sparse_mask, dense_mask = noise > 0.5, noise > -0.5
    marker = np.zeros_like(dense_mask)
    marker[1000:1048, 1000:1048] = dense_mask[1000:1048, 1000:1048]
    tasks = {
        "hole_fill": ([sparse_mask], partial(ndimage.binary_fill_holes, sparse_mask)),
        "recall": (
            [dense_mask, marker],
            partial(ndimage.binary_propagation, marker, np.ones((3, 3)), dense_mask),
        ),
    }
    for name, (masks, scipy_job) in tasks.items():
        images = [np.where(mask, 1, -1).astype(np.float32) for mask in masks]
        job = partial(cenn.simulate, cenn.load_template(name), *images)
        np.testing.assert_array_equal(job().output > 0, scipy_job())
        full_grid_job = patch.object(cpu.CpuGrid, "skips_inactive_cells", False)(job)
        jobs: dict[str, Job] = {"cenn": job, "full grid": full_grid_job, "scipy": scipy_job}
        seconds, *other_durations = time_jobs(jobs, 0.3).values()
        comparisons = [
            format_comparison(format_duration, seconds) for format_duration in other_durations
        ]
        yield [name, str(job().steps), format_duration(seconds), *comparisons]


def measure_overheads() -> Iterator[list[str]]:
    template = make_dense_template()
    small_u, large_u = make_random_cells((32, 32)), make_random_cells(TEN_MEGAPIXEL_SHAPE)
    job = partial(cenn.simulate, template, small_u, t_end=DT, dt=DT, method="euler")
    yield ["One step on 32×32, kernels included", format_duration(time_jobs({"": job}, 0.3)[""])]
    copy_count = measure_peak_bytes(partial(run_steps, template, large_u)) / large_u.nbytes
    yield ["Peak memory at 10 megapixels, beside the input", f"{copy_count:.1f} copies"]


def measure_peak_bytes(job: Job) -> int:
    tracemalloc.start()
    job()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


TABLES = {
    "peers": (
        ["100 Euler steps", "cenn", "Billion cell steps/s", "OpenCV", "celnn"],
        compare_with_peers,
    ),
    "halide": (["100 Euler steps", "cenn", "Halide"], compare_with_halide),
    "layers": (
        ["100 steps at 481×321", "Time", "Relative", "Multiplications"],
        measure_maps_and_layers,
    ),
    "library": (["Until settled at 481×321, one core", "Steps", "Time"], measure_slowest_templates),
    "variations": (["100 steps at 481×321", "Time", "Relative"], measure_variations),
    "waves": (["2048×2048", "Steps", "cenn", "Whole grid", "scipy.ndimage"], measure_propagation),
    "overheads": (["Overhead", "Measured"], measure_overheads),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of: {', '.join(TABLES)}")
    for name in parser.parse_args().tables or TABLES:
        header, measure_rows = TABLES[name]
        print_table(header, measure_rows())


if __name__ == "__main__":
    main()
