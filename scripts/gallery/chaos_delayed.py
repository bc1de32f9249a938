"""Chaos from a delay

Two cells with a constant input cannot be chaotic, unless a delay makes their history part of the
state.
"""

import cenn

network = cenn.load_template("delayed_two_cell_chaos")
axes = cenn.plot_phase_portrait(network, x0=[0.4, 0.6])
axes.figure.savefig("chaos_delayed.png", dpi=64)
