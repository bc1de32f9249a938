"""An associative memory

Each of 12×12 cells learns its own 5×5 feedback weights by the perceptron rule, so that four
patterns become stable states. From a copy with a tenth of its pixels flipped, the network returns
to the pattern. [`A_map`](simulating.md#weights-that-vary-from-cell-to-cell) holds the weights.
"""

import matplotlib.pyplot as plt
import numpy as np

import cenn

rng = np.random.default_rng(0)
y, x = np.abs(np.indices((12, 12)) - 5.5)
masks = [np.minimum(x, y) < 2, abs(x - y) < 2, abs(np.hypot(x, y) - 4) < 1.2, (x + 1.5) % 4 < 2]
patterns = np.where(masks, 1.0, -1.0)
padded = np.pad(patterns, [(0, 0), (2, 2), (2, 2)], constant_values=-1)
neighbours = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), axis=(1, 2))
A_map = np.zeros((12, 12, 5, 5))
for _ in range(100):
    margins = patterns * np.einsum("ijkl,pijkl->pij", A_map, neighbours)
    A_map += 0.01 * np.einsum("pij,pijkl->ijkl", patterns * (margins < 2), neighbours)
    A_map[:, :, 2, 2] = 0  # Self-feedback would hold a wrong pixel too.

probes = np.where(rng.random(patterns.shape) < 0.1, -patterns, patterns)
recalled = [cenn.simulate(cenn.Template(0, 0, 0), x0=x0, A_map=A_map).output for x0 in probes]

figure, rows = plt.subplots(2, 4, figsize=(5, 2.6), layout="constrained")
for axes, cells in zip(rows.flat, [*probes, *recalled], strict=True):
    axes.imshow(cells, "gray_r", vmin=-1, vmax=1)
    axes.set(xticks=[], yticks=[])
rows[0, 0].set_ylabel("initial state")
rows[1, 0].set_ylabel("output")
figure.savefig("associative_memory.png", dpi=120)
