"""Yield against mismatch

The fraction of 32×32 [chips](hardware.md#yield-under-mismatch) with no wrong cell, when each weight
of each cell has its own random error. The bands are 95% confidence intervals.
"""

import matplotlib.pyplot as plt
import numpy as np

import cenn

u = np.random.default_rng(0).choice([-1, 1], (32, 32))
mismatches = np.linspace(0, 0.15, 21)
figure, axes = plt.subplots(figsize=(5.5, 3), layout="constrained")
for name in "corner_chua", "edge", "hole_fill", "erode4_bistable":
    estimates = [cenn.estimate_yield(cenn.load_template(name), u, m, 200) for m in mismatches]
    axes.plot(mismatches, [estimate.fraction for estimate in estimates], label=name)
    axes.fill_between(mismatches, *np.transpose([e.interval for e in estimates]), alpha=0.2)
axes.set(xlabel="relative standard deviation of each weight", ylabel="yield")
figure.legend(loc="outside upper center", ncols=4, fontsize=8, frameon=False)
figure.savefig("yield_against_mismatch.png", dpi=120)
