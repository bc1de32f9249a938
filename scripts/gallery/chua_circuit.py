"""Chua's circuit

The circuit's two voltages and one current are the states of three cells. The diode is the first
cell's saturation, and the linear elements are state feedback, `C`.
"""

import cenn

circuit = cenn.load_template("chua_circuit")
axes = cenn.plot_phase_portrait(circuit, x0=[0.1, 0, 0], cells=[0, 2], t_end=300)
axes.figure.savefig("chua_circuit.png", dpi=64)
