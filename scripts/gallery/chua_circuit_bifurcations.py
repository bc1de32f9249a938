"""A bifurcation diagram

As α grows, Chua's circuit goes from a limit cycle through period doubling to chaos, and then its
orbit visits both scrolls. The 300 networks run side by side, one in each vector lane.
"""

import numpy as np

import cenn


def make_circuit(alpha: float) -> cenn.LayeredTemplate:
    A = np.diag([3 / 7 * alpha, 0, 0])
    C = np.array([[1 - 2 / 7 * alpha, alpha, 0], [1, 0, 1], [0, -100 / 7, 1]])
    return cenn.LayeredTemplate([[A.T]], None, [0, 0, 0], C=[[C.T]])


axes = cenn.plot_bifurcation_diagram(make_circuit, np.linspace(8, 9.2, 300), x0=[1.6, 0, -1.5])
axes.set_xlabel("α")
axes.figure.savefig("chua_circuit_bifurcations.png", dpi=80)
