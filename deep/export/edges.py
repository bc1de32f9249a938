"""ONNX graphs of edge models, from RGB (N, 3, H, W) in 0..1 to unthinned strengths (N, 1, H, W)."""

import math

import numpy as np

from cenn.edges.learned import (
    COLOURS,
    FEEDBACK_STEP_COUNT,
    LearnedModel,
    compute_diffusion_taps,
    iter_diffusion_increments,
)
from cenn.kernels.edges.planes import CUBE_ROOT_BITS
from cenn.kernels.layers.convolution import Filter
from cenn.network.multiscale import IMAGE_SOURCE, Network
from cenn.simulation.fixed_steps import SATURATION_BOUNDS, Dynamics
from cenn.typing import FloatArray
from deep.export.graph import Graph

# From linear RGB to the normalised XYZ of CIELAB, and from its cube roots to `COLOURS`.
_RGB_TO_XYZ = [[0.4339, 0.3762, 0.1899], [0.2126, 0.7152, 0.0722], [0.0178, 0.1095, 0.8727]]
_ROOTS_TO_OPPONENTS = [[0, -2, 0], [4, -4, 0], [0, 2, -2]]


def emit_network_output(graph: Graph, network: Network, image: str) -> str:
    """Add the equivalent of `network.run(image)` to `graph`."""
    size, scales = graph.get_size(image), network.scales
    # A single row or column is duplicated, because it is smaller than a stride.
    padding = graph("Sub", graph("Max", size, [2, 2]), size)
    image = graph("Pad", image, graph("Concat", [0] * 6, padding, axis=0), mode="edge")
    shifted_states = {IMAGE_SOURCE: graph("Add", graph("Mul", image, -2.0), 2.0)}
    is_strided = {IMAGE_SOURCE: False}  # Whether a stride has dropped an odd last row or column.

    def upsample_stage(source: str, target: str, size: str) -> str:
        cells, factor = shifted_states[source], scales[source] // scales[target]
        if is_strided[source] > is_strided[target]:
            cells = graph("Pad", cells, [0] * 6 + [1, 1], mode="edge")
        return graph.crop(graph.upsample(cells, (factor, factor)) if factor > 1 else cells, size)

    for stage in network.stages:
        u, stride, bias = shifted_states[stage.source], stage.template.stride, None
        is_strided[stage.name] = is_strided[stage.source] or stride > 1
        if stage.shrinks:  # The average excludes padding, so an odd last cell keeps its value.
            u = graph("AveragePool", u, kernel_shape=(2, 2), strides=(2, 2), pads=(0, 0, 1, 1))
        if stage.bias is not None:
            stage_size = (
                graph("Div", graph.get_size(u), [stride] * 2) if stride > 1 else graph.get_size(u)
            )
            bias = upsample_stage(stage.bias, stage.name, stage_size)
        dynamics = Dynamics.from_template(stage.template)
        saturate = stage.name not in network.unsaturated_stages
        shifted_states[stage.name] = emit_euler_steps(
            graph, dynamics, u, stage.steps, stage.dt, bias, saturate
        )
    return upsample_stage(stage.name, IMAGE_SOURCE, size)


def emit_euler_steps(
    graph: Graph,
    dynamics: Dynamics,
    u: str,
    step_count: int,
    dt: float,
    bias: str | None = None,
    saturate: bool = True,
) -> str:
    """Add the equivalent of `dynamics.run` to `graph`, unrolled for `step_count` steps of `dt`."""

    def apply_filter(filter: Filter, cells: str, z: FloatArray | None, addend: str | None) -> str:
        cells = graph("Sub", cells, dynamics.boundary_value) if dynamics.boundary_value else cells
        sums = graph.convolve(cells, filter, z)
        return graph("Add", sums, addend) if addend else sums

    control, feedback = dynamics.control, dynamics.feedback
    drive = apply_filter(control, u, None if feedback else dynamics.z, bias) if control else bias
    if not feedback and dt == 1:
        x, step_count = str(drive), 0
    elif dynamics.initial is None:
        x = u
    else:
        x = graph("Add", graph("Mul", drive or u, 0.0), dynamics.initial)
    for _ in range(step_count):
        target_state = str(drive)
        if feedback:
            target_state = apply_filter(
                feedback, x if x == u else graph("Clip", x, *SATURATION_BOUNDS), dynamics.z, drive
            )
        x = (
            target_state
            if dt == 1
            else graph("Add", x, graph("Mul", graph("Sub", target_state, x), float(dt)))
        )
    return graph("Clip", x, *SATURATION_BOUNDS) if saturate else x


def emit_learned_strength(graph: Graph, model: LearnedModel, image: str) -> str:
    """Add the equivalent of `model.strength(image)` to `graph`."""
    xyz = _mix_channels(graph, graph("Mul", image, image), np.array(_RGB_TO_XYZ), np.full(3, 0.004))
    colours = _mix_channels(
        graph, _emit_cube_root(graph, xyz), np.array(_ROOTS_TO_OPPONENTS), np.eye(3)[0]
    )
    drive: str | float = float(sum(template.z for template in model.templates))
    diffused: dict[str, str] = {}
    for (colour, step_count), template in zip(
        iter_diffusion_increments(model.channels), model.templates, strict=True
    ):
        index = COLOURS.index(colour)
        cells = diffused.get(colour) or graph("Slice", colours, [index], [index + 1], [1])
        cells = diffused[colour] = (
            _emit_separable_filter(graph, cells, compute_diffusion_taps(step_count))
            if step_count
            else cells
        )
        drive = graph("Add", _emit_quadratic_filter(graph, cells, template.B, template.B2), drive)
    x, A, A2 = drive, model.templates[0].A, model.templates[0].A2
    for _ in range(FEEDBACK_STEP_COUNT - 1 if np.any(A) or np.any(A2) else 0):
        x = graph("Add", _emit_quadratic_filter(graph, graph("Clip", x, -1.0, 1.0), A, A2), drive)
    excess = graph("Relu", graph("Sub", x, float(model.floor)))
    return graph("Div", excess, graph("Add", excess, float(model.half)))


def _emit_cube_root(graph: Graph, value: str) -> str:
    """Approximate the cube root of `value` with the CPU kernel's estimate and Newton steps.

    An exact root would not match, because second-order weights amplify the kernel's error.
    """
    exponent = graph("Floor", graph("Div", graph("Log", value), math.log(2)))
    bits = graph("Add", exponent, graph("Div", value, graph("Pow", 2.0, exponent)))
    estimate = graph("Sub", CUBE_ROOT_BITS / 2**23 - 127 - 126 / 3, graph("Div", bits, 3.0))
    integer_part = graph("Floor", estimate)
    inverse = graph(
        "Mul",
        graph("Pow", 2.0, integer_part),
        graph("Add", graph("Sub", estimate, integer_part), 1.0),
    )
    for _ in range(2):
        cube = graph("Mul", graph("Mul", value, inverse), graph("Mul", inverse, inverse))
        inverse = graph("Mul", inverse, graph("Div", graph("Sub", 4.0, cube), 3.0))
    return graph("Mul", value, graph("Mul", inverse, inverse))


def _mix_channels(graph: Graph, x: str, matrix: FloatArray, bias: FloatArray | None = None) -> str:
    """Compute `matrix @ channels + bias` at each pixel of `x`."""
    return graph.convolve(x, Filter(matrix.T[None, None].astype(float)), bias)


def _emit_separable_filter(graph: Graph, cells: str, taps: FloatArray) -> str:
    """Filter `cells` along both axes, with mirrored borders. `taps` start at the centre."""
    radius, taps = len(taps) - 1, np.r_[taps[:0:-1], taps]
    for shape, padding in ((-1, 1), (radius, 0)), ((1, -1), (0, radius)):
        padded = graph.pad(cells, padding, "mirror")
        cells = graph.convolve(padded, Filter(taps.reshape(*shape, 1, 1)))
    return cells


def _emit_quadratic_filter(
    graph: Graph, cells: str, linear: FloatArray, quadratic: FloatArray | None
) -> str:
    """Compute Σp v[p] (linear[p] + Σq quadratic[p, q] v[q]) for each 3×3 patch v of `cells`."""
    if quadratic is None:
        return graph.convolve(cells, Filter(linear[..., None, None], padding=1, border="edge"))
    # Products of raw cells would lose precision, so use the centre and the differences from it.
    basis = np.eye(9)
    basis[:, 4] = 1
    taps = np.linalg.inv(basis).T.reshape(3, 3, 1, 9)
    features = graph.convolve(cells, Filter(taps, padding=1, border="edge"))
    factors = _mix_channels(
        graph, features, basis.T @ quadratic.reshape(9, 9) @ basis, linear.ravel() @ basis
    )
    return graph("ReduceSum", graph("Mul", features, factors), [1])
