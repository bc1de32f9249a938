"""A learned connected-component detector

Ten random 20×20 pairs show the task: one black cell for each run in a row, packed to the right.
The patterns must travel, so evolution finds the template. It is exact on wider images.
"""

import numpy as np
from matplotlib.figure import Figure

import cenn


def count_runs(cells: np.ndarray) -> np.ndarray:
    run_counts = (np.diff(cells, prepend=-1) > 0).sum(axis=1, keepdims=True)
    distances = np.arange(cells.shape[1])[::-1]
    return np.where((distances % 2 == 0) & (distances < 2 * run_counts), 1, -1)


rng = np.random.default_rng(0)
inputs = np.sign(rng.random((10, 20, 20)) - rng.uniform(0.2, 0.8, (10, 1, 1)))
fit = cenn.learn_template(inputs, list(map(count_runs, inputs)), rule="evolution", boundary=-1)

fresh = np.sign(rng.random((20, 60)) - np.linspace(0.5, 0.98, 20)[:, None])
output = cenn.simulate(fit.template, fresh).output
assert np.array_equal(output, count_runs(fresh))

figure = Figure((7, 1.6), layout="constrained")
panels = {"a fresh input": fresh, f"its output, with A's middle row {fit.template.A[1]}": output}
for axes, (title, cells) in zip(figure.subplots(1, 2), panels.items(), strict=True):
    axes.imshow(cells, "gray_r")
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, size=9)
figure.savefig("learned_component_detector.png", dpi=120)
