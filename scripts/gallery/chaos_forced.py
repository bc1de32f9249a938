"""Chaos from a periodic input

Alone, these two cells have a limit cycle. A sine wave into the first one makes them chaotic.
"""

import math

import cenn

network = cenn.load_template("forced_two_cell_chaos")
axes = cenn.plot_phase_portrait(network, lambda t: [math.sin(math.pi * t / 2)], dt=0.02)
axes.figure.savefig("chaos_forced.png", dpi=64)
