"""Motion detection

`motion` subtracts the input of one time unit ago from the current one, so only what has just become
darker turns black. Here a disc crosses a textured scene. For a video file, the command is
`cenn run motion clip.mp4 -o motion.mp4 --carry-state --t-end 1`.
"""

import numpy as np

import cenn

rows, columns = np.indices((96, 96))
scene = np.where((rows // 12 + columns // 12) % 2, -0.2, -0.8)
scene[70:85, 10:40] = 1  # a dark object that does not move
clip = [np.where(np.hypot(rows - 40, columns - 20 - 6 * n) < 14, 1, scene) for n in range(10)]
results = cenn.transient(cenn.load_template("motion"), lambda t: clip[int(t)], times=[2, 5, 8])
panels = np.block([clip[1:8:3], [result.output for result in results]])
cenn.write_image("motion_detection.png", cenn.to_image(panels))
