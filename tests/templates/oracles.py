"""Reference implementations of the library templates, in NumPy and SciPy. True is black."""

import numpy as np
from scipy import ndimage
from scipy.linalg import expm

from tests import naive

SQUARE, CROSS = np.ones((3, 3), bool), ndimage.generate_binary_structure(2, 1)
L_SHAPE = np.array([[0, 1, 0], [0, 1, 1], [0, 0, 0]])
COMPASS = {"n": (-1, 0), "s": (1, 0), "e": (0, 1), "w": (0, -1)}
COMPASS |= {v + h: (COMPASS[v][0], COMPASS[h][1]) for v in "ns" for h in "ew"}


def count_neighbours(image, shape=SQUARE, outside=0):
    return ndimage.correlate(image * 1, shape * 1, mode="constant", cval=outside) - image


def get_neighbour(image, direction):
    return ndimage.shift(image, np.negative(COMPASS[direction]), order=0)


def match_patterns(image, *patterns):
    """Return where the 3×3 neighbourhood in `image` matches any of `patterns`.

    In a pattern, 1 is black, 0 is white and a dot is either. Pixels outside `image` are white.
    """
    window = naive.gather_neighbours(image, (3, 3), False)
    constraints = (zip(pattern.replace(" ", ""), window, strict=True) for pattern in patterns)
    is_match = [
        np.all([cells == int(sign) for sign, cells in constraint if sign != "."], 0)
        for constraint in constraints
    ]
    return np.any(is_match, 0)


def find_fixed_point(image, step):
    while not np.array_equal(image, image := step(image)):
        pass
    return image


def mark_run_count(line):
    dots = np.zeros_like(line)
    dots[::-2][: ndimage.label(line)[1]] = True
    return dots


def apply_to_diagonals(function, image):
    rows, columns = np.indices(image.shape)
    result = image.copy()
    for diagonal in np.unique(columns - rows):
        result[columns - rows == diagonal] = function(image[columns - rows == diagonal])
    return result


def detect_rising_diagonals(p):
    weights = [
        [-1, -1, -1, 0.5, 1],
        [-1, -1, 1, 1, 0.5],
        [-1, 1, 5, 1, -1],
        [0.5, 1, 1, -1, -1],
        [1, 0.5, -1, -1, -1],
    ]
    cells = np.where(p, 1.0, -1.0)
    initial_rate = ndimage.correlate(cells, weights, mode="constant", cval=-1) - 13 + cells
    return np.where(initial_rate == 0, p, initial_rate > 0)


THINNING_PATTERNS = [
    ["00. 0.1 .1."],
    ["000 ... 11.", "000 ... .11"],
    [".00 1.0 .1."],
    ["1.0 1.0 ..0", "..0 1.0 1.0"],
    [".1. 1.0 .00"],
    ["11. ... 000", ".11 ... 000"],
    [".1. 0.1 00."],
    ["0.1 0.1 0..", "0.. 0.1 0.1"],
]


def thin_once(image, pattern_groups=THINNING_PATTERNS):
    for patterns in pattern_groups:
        image = image & ~match_patterns(image, *patterns)
    return image


BINARY = {
    "edge": lambda p: p & ~ndimage.binary_erosion(p, SQUARE, border_value=1),
    "edge_white_frame": lambda p: p & ~ndimage.binary_erosion(p, SQUARE),
    "corner": lambda p: p & (count_neighbours(p) <= 3),
    "corner_chua": lambda p: p & (count_neighbours(p) <= 3),
    "right_contour": lambda p: match_patterns(p, "... 110 ..."),
    "not": np.logical_not,
    "fill_black": np.ones_like,
    "fill_white": np.zeros_like,
    "copy": np.copy,
    "erode4": ndimage.binary_erosion,
    "erode4_bistable": ndimage.binary_erosion,
    "dilate4": ndimage.binary_dilation,
    "dilate4_bistable": ndimage.binary_dilation,
    "erode8": lambda p: ndimage.binary_erosion(p, SQUARE, border_value=1),
    "dilate8": lambda p: ndimage.binary_dilation(p, SQUARE),
    "erode_L": lambda p: ndimage.binary_erosion(p, L_SHAPE),
    "dilate_L": lambda p: ndimage.binary_dilation(p, L_SHAPE),
    "peel_left": lambda p: match_patterns(p, "... 11. ..."),
    **{
        f"shift_{name}": lambda p, step=step: ndimage.shift(p, step, order=0, mode="nearest")
        for name, step in COMPASS.items()
    },
    "point_extract": lambda p: p & (count_neighbours(p) == 0),
    "point_remove": lambda p: p & (count_neighbours(p) > 0),
    "junction": lambda p: p & (count_neighbours(p) >= 3),
    "at_least_8_of_9": lambda p: count_neighbours(p) + p >= 8,
    "diagonal_line": lambda p: match_patterns(p, "0.1 .1. 1.0"),
    "diagonal_line_remove": lambda p: match_patterns(p, "0.0 .1. 0.0"),
    "diagonal_line_5x5": detect_rising_diagonals,
    "vertical_line_remove": lambda p: match_patterns(p, ".0. .1. .0."),
    "horizontal_line": lambda p: p & (ndimage.correlate(p * 1, [[1, 0, 1]], mode="nearest") > 0),
    "local_south": lambda p: match_patterns(p, "... .1. 000"),
    "local_concave": lambda p: match_patterns(p, "... 111 10.", "... 111 .01"),
    "pattern_match": lambda p: match_patterns(p, "101 .1. 101"),
    **{f"skeleton_{n + 1}": lambda p, n=n: thin_once(p, [THINNING_PATTERNS[n]]) for n in range(8)},
    "skeleton": lambda p: find_fixed_point(p, thin_once),
    "hole_fill": ndimage.binary_fill_holes,
    "dead_end_step": lambda p: p | (count_neighbours(p, CROSS, 1) >= 3),
    "dead_end_fill": lambda p: find_fixed_point(
        p, lambda p: p | (count_neighbours(p, CROSS, 1) >= 3)
    ),
    "concavity_fill": lambda p: find_fixed_point(p, lambda p: p | (count_neighbours(p) >= 4)),
    "ccd_horizontal": lambda p: np.apply_along_axis(mark_run_count, 1, p),
    "ccd_vertical": lambda p: np.apply_along_axis(mark_run_count, 0, p),
    "ccd_diagonal": lambda p: apply_to_diagonals(mark_run_count, p),
    "shadow_left": lambda p: np.logical_or.accumulate(p[:, ::-1], 1)[:, ::-1],
    "shadow_down": np.logical_or.accumulate,
    "shadow_diagonal": lambda p: find_fixed_point(p, lambda p: p | get_neighbour(p, "ne")),
    "shadow_vertical": lambda p: p | p.any(0),
    "grow_wave": lambda p: p | p.any(),
    "patch_maker": lambda p: p | p.any(),
}


def _reconstruct_marked(p, q, markers):
    return p & markers, ndimage.binary_propagation(p & markers, SQUARE, p)


def _make_deletion_oracle(shape):
    return lambda p, q, markers: (
        p & ~markers,
        p & ~ndimage.binary_propagation(p & markers, shape, p),
    )


def _erode_within_mask(p, q):
    return q & (p & (count_neighbours(q, CROSS) >= 2) | (count_neighbours(q, CROSS) == 4))


# Each function maps (input, second image, sparse markers) to (initial state, expected output).
WITH_STATE = {
    "and": lambda p, q, markers: (q, p & q),
    "or": lambda p, q, markers: (q, p | q),
    "difference": lambda p, q, markers: (q, q & ~p),
    "or_not": lambda p, q, markers: (q, q | ~p),
    "recall": _reconstruct_marked,
    "recall_figrec": _reconstruct_marked,
    "delete_marked": _make_deletion_oracle(CROSS),
    "delete_marked8": _make_deletion_oracle(SQUARE),
    "find_area": lambda p, q, markers: (
        ~markers,
        find_fixed_point(~markers, lambda q: _erode_within_mask(p, q)),
    ),
    "shadow_masked": lambda p, q, markers: (
        q & ~p,
        find_fixed_point(q & ~p, lambda q: q | get_neighbour(q, "e") & ~p),
    ),
    "erase_masked": lambda p, q, markers: (
        q,
        find_fixed_point(q, lambda q: q & (p | get_neighbour(q, "w"))),
    ),
}


def _apply_control(u, template):
    return np.clip(ndimage.correlate(u, template.B, mode="nearest"), -1, 1)


def _make_correlation_matrix(weights, shape):
    impulses = np.eye(np.prod(shape)).reshape(-1, *shape)
    return np.array(
        [ndimage.correlate(impulse, weights, mode="nearest").ravel() for impulse in impulses]
    ).T


def _solve_diffusion(u, template):
    jacobian = _make_correlation_matrix(template.A, u.shape) - np.eye(u.size)
    return (expm(2 * jacobian) @ u.ravel()).reshape(u.shape)


def _solve_anchored_diffusion(u, template):
    system = np.eye(u.size) - _make_correlation_matrix(template.A, u.shape)
    return np.linalg.solve(system, _apply_control(u, template).ravel()).reshape(u.shape)


GREY = {
    "edge_grey": lambda u, _: np.sign(9 * (u - ndimage.uniform_filter(u, 3, mode="nearest")) - 0.5),
    "threshold": lambda u, _: np.sign(u - 0.4),
    "median": lambda u, _: ndimage.median_filter(u, 3, mode="nearest"),
    "diffusion_anchored": _solve_anchored_diffusion,
    **dict.fromkeys(["diffusion", "diffusion_5", "heat_laplace"], _solve_diffusion),
    **dict.fromkeys(
        ["neighbour_mean", "lowpass", "laplacian", "horizontal_gradient"], _apply_control
    ),
    **dict.fromkeys(["inverse_halftone_3", "inverse_halftone_5"], _apply_control),
}
