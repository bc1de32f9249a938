"""A parser for MatCNN `.tem` files. As in cenn, weights are correlated and black is +1."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cenn.errors import CennError
from cenn.templates.importers import Token, infer_initial_state, parse_numbers
from cenn.templates.layered import LayeredTemplate, assemble_weights
from cenn.templates.records import Weights
from cenn.templates.template import Nonlinear, Template, pad_weights

MAX_LAYERS, MAX_RADIUS = 64, 20
# A step function is approximated by a ramp of this width, far below one 16-bit grey level.
_STEP_RAMP_WIDTH = 1e-6

_SIGNATURE_PATTERN = re.compile(
    r"^[ \t]*((neighbou?rhood|nrlayers)[ \t:=]*\d+|(feedback|control)[ \t]*:?)[ \t]*(%|$)",
    re.I | re.M,
)
# The template field to which each section adds its numeric weights.
_MATRIX_KEYWORDS = {
    "feedback": "A",
    "control": "B",
    "nonlin_feedback": "A",
    "nonlin_control": "B",
    "delayed_feedback": "A_delayed",
    "delayed_control": "B_delayed",
}
_SCALAR_KEYWORDS = ("neighborhood", "neighbourhood", "nrlayers", "layer", "current", "delay")
_UNSUPPORTED_FEATURES = {
    "nonlin_d": "a nonlinear NONLIN_D section",
    "label": "a program of several templates",
    "template": "a program of several templates",
    "loop": "a program of several templates",
}


class _MatrixSection(NamedTuple):
    """A section of weights, and the definitions of the nonlinear functions that follow it."""

    keyword: str
    layer_pair: tuple[int, int]  # The source layer and the target layer.
    size: int
    tokens: list[Token]
    functions: dict[str, list[Token]]


def is_matcnn(text: str) -> bool:
    return bool(_SIGNATURE_PATTERN.search(text.replace("\r", "\n")))


def parse_matcnn(text: str) -> Template | LayeredTemplate:
    """Parse the MatCNN file `text`, taking the initial state and boundary from its header."""
    # The character 0x1A is the DOS end-of-file marker.
    text = text.replace("\r\n", "\n").replace("\r", "\n").partition("\x1a")[0]
    header = {key.lower(): value for key, value in re.findall(r"%[ \t]*(\w+)[ \t]*:(.*)", text)}
    setting_text = "".join(header.get("setting", "").lower().split())
    settings = dict(re.findall(r"\b(\w+):([^,;]*)", setting_text))
    matrices, z, delay = _parse_body(text)
    is_discrete = "dt-cnn" in header.get("cnnmodel", "").lower()
    boundary = _parse_boundary(settings.get("boundary", "zero-flux"))  # MatCNN's default.
    description = _make_description(header.get("function", ""), settings)
    A, B, A_delayed, B_delayed = (
        _sum_linear_weights(matrices, name) for name in ("A", "B", "A_delayed", "B_delayed")
    )
    template: Template | LayeredTemplate
    if len(z) > 1:
        input_count = 1 + max((source for source, _ in B | B_delayed), default=0)
        template = LayeredTemplate(
            assemble_weights(A, len(z), len(z)),
            assemble_weights(B, input_count, len(z)),
            z,
            A_delayed=assemble_weights(A_delayed, len(z), len(z)),
            B_delayed=assemble_weights(B_delayed, input_count, len(z)),
        )
    else:
        b = B.get((0, 0), 0.0)
        if settings.get("biasmap") == "p":  # The bias map is the input image, which adds 1 to B.
            b = b + pad_weights(np.ones((1, 1)), np.shape(b) or (1, 1))
        template = Template(
            A.get((0, 0), 0.0),
            b,
            z[0],
            nonlinear=[term for matrix in matrices for term in _iter_nonlinear_terms(matrix)],
            A_delayed=A_delayed.get((0, 0)),
            B_delayed=B_delayed.get((0, 0)),
        )
    output = "sign" if is_discrete else "saturation"
    template = template.replace(
        output=output, boundary=boundary, delay=delay, description=description
    )
    initial = (
        _parse_initial_state(settings) if "inistate" in settings else infer_initial_state(template)
    )
    return template.replace(initial=initial)


def _iter_statements(text: str) -> Iterator[list[Token]]:
    """Yield the tokens of each statement in `text`, starting with its keyword or function name."""
    tokens: list[Token] = []
    for line_number, line in enumerate(text.splitlines(), 1):
        first, *rest = re.findall(r"[^\s:=;]+", line.partition("%")[0].lower()) or ["comment"]
        if first == "comment":
            continue
        if feature := _UNSUPPORTED_FEATURES.get(first):
            raise _make_unsupported_error(feature)
        if re.fullmatch(r"[a-z_]+", first):
            if tokens:
                yield tokens
            tokens = []
        tokens += [(line_number, token) for token in (first, *rest)]
    yield tokens


def _parse_body(text: str) -> tuple[list[_MatrixSection], list[float], float]:
    """Parse `text` into its matrix sections, the bias of each layer, and the delay."""
    matrices: list[_MatrixSection] = []
    delays: set[float] = set()
    z, layer, radius, seen = [0.0], 0, 1, set()
    for tokens in _iter_statements(text):
        (line, key), source = tokens[0], 0
        if key in _MATRIX_KEYWORDS and tokens[1:] and tokens[1][1] == "from":
            source, tokens = (
                _parse_positive_integer(tokens[1:3], len(z)) - 1,
                [tokens[0], *tokens[3:]],
            )
        elif key in _MATRIX_KEYWORDS and "feedback" in key:
            source = layer
        if key in (*_MATRIX_KEYWORDS, "current", "nrlayers") and (key, source, layer) in seen:
            raise CennError(f"On line {line}, {key} is duplicated. Remove one occurrence.")
        seen.add((key, source, layer))
        if key in _MATRIX_KEYWORDS:
            matrices.append(_MatrixSection(key, (source, layer), 2 * radius + 1, tokens, {}))
        elif len(key) == 1 and matrices:
            if len(z) > 1:
                raise _make_unsupported_error("nonlinear terms in several layers")
            if matrices[-1].keyword.startswith("delayed"):
                raise _make_unsupported_error("a delayed nonlinear term")
            matrices[-1].functions[key] = tokens
        elif key not in _SCALAR_KEYWORDS:
            raise CennError(f"On line {line}, {key!r:.40} is not a MatCNN keyword. Remove it.")
        elif key == "current":
            z[layer] = parse_numbers(tokens, 1)[0]
        elif key == "delay":
            delays.update(parse_numbers(tokens, 1))
        elif key == "nrlayers":
            z += [0.0] * (_parse_positive_integer(tokens, MAX_LAYERS) - 1)
        elif key == "layer":  # The layer's name can follow its index.
            layer = _parse_positive_integer(tokens[:2], len(z)) - 1
        else:
            radius = _parse_positive_integer(tokens, MAX_RADIUS)
    if not matrices:
        raise CennError("The file has no weights. Add a FEEDBACK or a CONTROL section.")
    if len(delays) > 1:
        raise _make_unsupported_error("several different delays")
    if not delays and any(matrix.keyword.startswith("delayed") for matrix in matrices):
        raise CennError("The file has delayed weights, but no delay. Add a DELAY statement.")
    return matrices, z, max(delays, default=0.0)


def _parse_positive_integer(tokens: list[Token], maximum: int) -> int:
    (value,), (line, key) = parse_numbers(tokens, 1), tokens[0]
    if value not in range(1, maximum + 1):
        raise CennError(
            f"On line {line}, {key} must be followed by an integer from 1 to {maximum}, "
            f"but got {value:g}."
        )
    return int(value)


def _sum_linear_weights(
    matrices: list[_MatrixSection], field: str
) -> dict[tuple[int, int], Weights]:
    """Sum, for each pair of layers, the numeric weights of the `matrices` that belong to `field`.

    A nonlinear section can also contain numeric weights.
    """
    totals: dict[tuple[int, int], Weights] = {}
    for matrix in matrices:
        if _MATRIX_KEYWORDS[matrix.keyword] == field:
            function_tokens = [
                f"{letter}{suffix}" for letter in matrix.functions for suffix in "-0"
            ]
            tokens = [
                (line, "0" if token in function_tokens else token) for line, token in matrix.tokens
            ]
            weights = np.reshape(parse_numbers(tokens, matrix.size**2), (matrix.size, -1))
            previous = totals.get(matrix.layer_pair, 0 * weights)
            shape = max(previous.shape, weights.shape)
            totals[matrix.layer_pair] = pad_weights(previous, shape) + pad_weights(weights, shape)
    return totals


def _iter_nonlinear_terms(matrix: _MatrixSection) -> Iterator[Nonlinear]:
    """Yield a `Nonlinear` term for each function of `matrix`.

    The entry `a-` applies function a to centre - neighbour. `Nonlinear` uses neighbour - centre.
    """
    entries = np.reshape([token for _, token in matrix.tokens[1:]], (matrix.size, -1))
    field = "y" if "feedback" in matrix.keyword else "u"
    for letter, tokens in matrix.functions.items():
        if (entries == f"{letter}0").any():
            raise _make_unsupported_error(f"a nonlinear function of one cell's value ({letter}0)")
        count = _parse_positive_integer([tokens[0], *tokens[2:3]], 1000)
        is_interpolated, _, *values = parse_numbers(tokens, 2 + 2 * count)
        xs, ys = np.reshape(values, (-1, 2)).T
        # In a step function, each value applies up to its point, and the last one also after it.
        if not is_interpolated:
            if field == "y":
                raise _make_unsupported_error("a step function in the feedback")
            xs, ys = np.c_[xs, xs + _STEP_RAMP_WIDTH].ravel()[:-1], np.repeat(ys, 2)[1:]
        yield Nonlinear(entries == f"{letter}-", np.c_[0 - xs, ys][::-1], field, field)


def _parse_boundary(text: str) -> float | str:
    token = re.sub(r"[-_]", "", text)
    if token in ("zeroflux", "periodic", "torus"):
        return "zero_flux" if token == "zeroflux" else "periodic"
    return _parse_header_number("Boundary", text, "Fixed(VALUE), Zero-flux or Periodic")


def _parse_initial_state(settings: dict[str, str]) -> float | str:
    """Return the initial state in `settings`.

    An image (P, P1, ...) maps to "input", or to "required" if the input is a different image.
    """
    state, input_setting = settings["inistate"], settings.get("input", "")
    if re.fullmatch(r"p\d?", state):
        return (
            "required"
            if re.fullmatch(r"p\d?", input_setting) and input_setting != state
            else "input"
        )
    if state in ("-", "arbitrary"):
        return 0.0
    return _parse_header_number("IniState", state, "an image such as P, or a number")


def _parse_header_number(name: str, text: str, expected: str) -> float:
    if not (match := re.fullmatch(r"(?:(?:fixed|arbitrary)\()?([-+]?\d*\.?\d+)\)?", text)):
        raise CennError(f"The header's {name} must be {expected}, but got {text!r:.40}.")
    return float(match[1])


def _make_description(function: str, settings: dict[str, str]) -> str:
    descriptions = {"biasmap": "a bias map", "fixedstatemap": "a mask of frozen cells"}
    required_inputs = [
        description
        for key, description in descriptions.items()
        if settings.get(key, "-") not in ("-", "p")
    ]
    return " ".join(
        [function.strip(), *(f"It takes {description}." for description in required_inputs)]
    ).strip()


def _make_unsupported_error(feature: str) -> CennError:
    return CennError(f"The file uses {feature}, which cenn does not support.")
