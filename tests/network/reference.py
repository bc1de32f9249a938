"""A naive float64 implementation of coupled layers and multiscale networks."""

import numpy as np
from scipy import ndimage


def correlate(cells, weights, boundary, stride=1):
    margins = [((length - stride) // 2,) * 2 for length in weights.shape[:2]] + [(0, 0)]
    modes = {"zero_flux": {"mode": "edge"}, "periodic": {"mode": "wrap"}}
    padded = np.pad(cells, margins, **modes.get(boundary, {"constant_values": boundary}))
    patches = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[:2], axis=(0, 1))
    return np.einsum("yxcij,ijco->yxo", patches[::stride, ::stride], weights)


def compute_state(template, u, steps, dt, bias=0.0):
    A, B, boundary = template.A, template.B, template.boundary
    drive = np.zeros(u.shape) if B is None else correlate(u, B, boundary, template.stride)
    drive = drive + template.z + bias
    x = u if template.initial == "input" else np.full(drive.shape, template.initial)
    for _ in range(steps):
        feedback = 0 if A is None else correlate(x.clip(-1, 1), A, boundary)
        x = x + dt * (-x + feedback + drive)
    return x


def downsample(cells):
    height, width, layers = cells.shape
    padded = np.pad(cells, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
    return padded.reshape(len(padded) // 2, 2, -1, 2, layers).mean(axis=(1, 3))


def upsample(cells, size, factor):
    rows, columns, layers = np.indices((*size, cells.shape[2]))
    coordinates = (rows + 0.5) / factor - 0.5, (columns + 0.5) / factor - 0.5, layers
    return ndimage.map_coordinates(cells, coordinates, order=1, mode="nearest")


def compute_strength(network, rgb_image):
    states, scales = {"picture": 1 - 2 * rgb_image.astype(float)}, network.scales
    for stage in network.stages:
        u, bias = states[stage.source].clip(-1, 1), 0.0
        u = downsample(u) if stage.shrinks else u
        if stage.bias:
            factor = scales[stage.bias] // scales[stage.name]
            bias = upsample(states[stage.bias] + 1, u.shape[:2], factor)
        states[stage.name] = compute_state(stage.template, u, stage.steps, stage.dt, bias)
    logits = upsample(states[stage.name] + 1, rgb_image.shape[:2], scales[stage.name])
    return 1 / (1 + np.exp(-logits[..., 0]))
