"""Time 100 Euler steps on an NVIDIA GPU, against torch.compile and a fused one-step CuPy kernel."""

from collections.abc import Callable, Iterator
from functools import partial

import cupy
import numpy as np
import torch
from inputs import DT, RNG, STEP_COUNT, make_random_cells
from timing import format_duration, print_table, time_jobs

import cenn
from cenn.typing import Cells, FloatArray

A, B = RNG.normal(0, 1 / 3, (2, 3, 3)).astype(np.float32)
TEMPLATE = cenn.Template(A, B, 0.1, initial="input", boundary="zero_flux")


type Taps = list[tuple[float, tuple[int, ...]]]
type Runner = Callable[[cupy.ndarray], cupy.ndarray]


def list_taps(weights: FloatArray) -> Taps:
    """Return each of `weights` with its row and column."""
    return [(float(weight), index) for index, weight in np.ndenumerate(weights)]


def make_cupy_kernel(
    weights: FloatArray, read_expression: str, result_expression: str
) -> cupy.RawKernel:
    """Make a kernel with one thread per cell and `weights` as constants.

    `result_expression` can use `sum`, the correlation of `weights` with `read_expression`.
    """
    terms = [
        (weight, read_expression.format(f"x[r{i} + c{j}]")) for weight, (i, j) in list_taps(weights)
    ]
    source = f"""extern "C" __global__ void step(
        const float* __restrict__ x, const float* __restrict__ drive, float* out, int h, int w) {{
      int c1 = blockIdx.x * 128 + threadIdx.x, row = blockIdx.y * 2 + threadIdx.y;
      if (c1 >= w || row >= h) return;
      int c0 = max(c1 - 1, 0), c2 = min(c1 + 1, w - 1);
      int r0 = max(row - 1, 0) * w, r1 = row * w, r2 = min(row + 1, h - 1) * w, index = r1 + c1;
      float sum = {" + ".join(f"{weight}f * {value}" for weight, value in terms)};
      out[index] = {result_expression};
    }}"""
    return cupy.RawKernel(source, "step")


CUPY_DRIVE = make_cupy_kernel(B, "{}", f"sum + {TEMPLATE.z}f")
CUPY_STEP = make_cupy_kernel(
    A, "fminf(fmaxf({}, -1.f), 1.f)", f"x[index] + {DT}f * (sum + drive[index] - x[index])"
)


def run_cupy(u: cupy.ndarray) -> cupy.ndarray:
    height, width = u.shape
    launch_shape = (-(-width // 128), -(-height // 2)), (128, 2)
    sizes = np.int32(height), np.int32(width)
    x, drive, next_x = u.copy(), cupy.empty_like(u), cupy.empty_like(u)
    CUPY_DRIVE(*launch_shape, (u, u, drive, *sizes))
    for _ in range(STEP_COUNT):
        CUPY_STEP(*launch_shape, (x, drive, next_x, *sizes))
        x, next_x = next_x, x
    return x.clip(-1, 1)


def correlate_torch(taps: Taps, grid: torch.Tensor) -> torch.Tensor:
    height, width = grid.shape
    padded = torch.nn.functional.pad(grid[None], (1, 1, 1, 1), mode="replicate")[0]
    return sum(weight * padded[i : i + height, j : j + width] for weight, (i, j) in taps)


A_TAPS, B_TAPS = list_taps(A), list_taps(B)


@torch.compile(dynamic=False)
def compute_torch_drive(u: torch.Tensor) -> torch.Tensor:
    return correlate_torch(B_TAPS, u) + 0.1


@torch.compile(dynamic=False)
def run_torch_step(x: torch.Tensor, drive: torch.Tensor) -> torch.Tensor:
    return x + DT * (correlate_torch(A_TAPS, x.clamp(-1, 1)) + drive - x)


def run_torch(u: cupy.ndarray) -> cupy.ndarray:
    x = torch.from_dlpack(u)
    drive = compute_torch_drive(x)
    for _ in range(STEP_COUNT):
        x = run_torch_step(x, drive)
    return cupy.from_dlpack(x.clamp(-1, 1))


def run_cenn(u: cupy.ndarray) -> cupy.ndarray:
    return cenn.simulate(
        TEMPLATE, u, t_end=STEP_COUNT * DT, dt=DT, method="euler", device="cuda"
    ).output


def run_on_device(runner: Runner, u: cupy.ndarray) -> None:
    runner(u)
    cupy.cuda.Device().synchronize()


def run_with_transfers(runner: Runner, u: Cells) -> Cells:
    return run_cenn(u) if runner is run_cenn else runner(cupy.asarray(u)).get()


def compare_with_peers() -> Iterator[list[str]]:
    for shape in (4096, 4096), (321, 481):
        u = make_random_cells(shape)
        runners = run_cenn, run_cupy, run_torch
        for peer in runners[1:]:
            np.testing.assert_allclose(run_with_transfers(peer, u), run_cenn(u), atol=1e-3)
        for label, call, input_cells in (
            ("", run_on_device, cupy.asarray(u)),
            (", with transfers", run_with_transfers, u),
        ):
            seconds, *peer_durations = time_jobs(
                {runner.__name__: partial(call, runner, input_cells) for runner in runners}
            ).values()
            comparisons = [
                f"{format_duration(peer_seconds)} ({peer_seconds / seconds:.1f}x)"
                for peer_seconds in peer_durations
            ]
            yield [f"{shape[1]}×{shape[0]}{label}", format_duration(seconds), *comparisons]


def main() -> None:
    print_table(
        [torch.cuda.get_device_name(), "cenn", "CuPy kernel", "torch.compile"], compare_with_peers()
    )


if __name__ == "__main__":
    main()
