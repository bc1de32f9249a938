"""A template's failures under noise

`hole_fill` keeps the inside of a closed outline black. From left to right: the input, and the
output with noise of intensity 0, 0.3, 0.35 and 0.4. One cell that noise flips starts a wave that
empties a whole hole.
"""

import numpy as np

import cenn

rows, columns = np.indices((96, 96)) % 24 - 11.5
u = np.where(abs(np.hypot(rows, columns) - 8) < 1.5, 1.0, -1.0)
fill = cenn.load_template("hole_fill")
outputs = [cenn.simulate(fill, u, t_end=50, noise=s, seed=0).output for s in (0, 0.3, 0.35, 0.4)]
panels = [np.pad(cells, 2) for cells in (u, *outputs)]
cenn.write_image("noise_failures.png", cenn.to_image(np.hstack(panels)))
