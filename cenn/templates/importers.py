"""Parsers for CNNSim and celnn template files. Like cenn, both formats use correlation."""

import re
from typing import Any

import numpy as np

from cenn.errors import CennError, validate_choice
from cenn.templates.layered import LayeredTemplate
from cenn.templates.library import find_matching_template
from cenn.templates.records import make_array_error
from cenn.templates.template import Template

_CNNSIM_SECTIONS = {"a": "A", "b": "B", "z": "Z", "c": "C", "boundary": "C"}
_CELNN_OUTPUTS = {
    "piecewise_linear": "saturation",
    "saturated_linear": "saturation",
    "tanh_activation": "tanh",
}

type Token = tuple[int, str]  # The line number and the text.


def parse_cnnsim(text: str) -> Template:
    """Parse the sections A, B, Z and C of the CNNSim file `text`. As in cenn, black is +1."""
    sections: dict[str, list[Token]] = {}
    tokens: list[Token] = []  # Tokens before the first section are a title, and are discarded.
    for line_number, line in enumerate(text.splitlines(), 1):
        for position, token in enumerate(re.findall(r"[^\s;:=]+", line.partition("#")[0])):
            name = _CNNSIM_SECTIONS.get(token.lower())
            if name is None or (position > 0 and not sections):
                tokens.append((line_number, token))
            elif name in sections:
                raise CennError(
                    f"On line {line_number}, section {name} is duplicated. Remove one occurrence."
                )
            else:
                tokens = sections[name] = [(line_number, name)]
    for name in "ABZ":
        if name not in sections:
            raise CennError(
                "The file is neither JSON nor a MatCNN template, "
                f"and it lacks the section {name} that a CNNSim template requires."
            )
    template = Template(
        A=np.reshape(parse_numbers(sections["A"], 9), (3, 3)),
        B=np.reshape(parse_numbers(sections["B"], 9), (3, 3)),
        z=parse_numbers(sections["Z"], 1)[0],
        boundary=_parse_cnnsim_boundary(sections["C"]) if "C" in sections else 0.0,
    )
    return template.replace(initial=infer_initial_state(template))


def parse_numbers(section: list[Token], count: int) -> list[float]:
    """Parse the tokens after the name of `section` as exactly `count` numbers."""
    (first_line, name), *tokens = section
    numbers = []
    for line, token in tokens:
        try:
            numbers.append(float(token.rstrip(",")))
        except ValueError:
            raise CennError(
                f"On line {line}, {name} must contain numbers such as 0.5, but got {token!r:.40}."
            ) from None
    if len(numbers) != count:
        raise CennError(
            f"On line {first_line}, {name} must have {count} numbers, but got {len(numbers)}."
        )
    return numbers


def _parse_cnnsim_boundary(section: list[Token]) -> float | str:
    boundary_type = "".join(token for _, token in section[1:]).lower().replace("_", "")
    if boundary_type.startswith("constant"):
        return parse_numbers(section[1:], 1)[0]
    if boundary_type not in ("zeroflux", "periodic"):
        raise CennError(
            f"On line {section[0][0]}, C must be Constant VALUE, ZeroFlux or Periodic, "
            f"but got {boundary_type!r:.40}."
        )
    return boundary_type.replace("zero", "zero_")


def infer_initial_state(template: Template | LayeredTemplate) -> float | str:
    """Return the initial state of `template` if it is unambiguous, and otherwise "required"."""
    if isinstance(template, Template) and (library_template := find_matching_template(template)):
        return library_template.initial
    terms = template.nonlinear
    has_control = np.any(template.B) or np.any(template.B_delayed)
    if not (has_control or any("u" in (term.neighbour, term.centre) for term in terms)):
        return "input"  # Nothing reads u, so the image can enter only as the initial state.
    if np.any(template.A_delayed):
        return "required"
    A = np.zeros((1, 1)) if template.A is None else template.A
    A = A.reshape(*A.shape[:2], *A.shape[2:] or (1, 1))
    centres = A[len(A) // 2, A.shape[1] // 2].diagonal()
    is_contractive = (centres + np.abs(A).sum((0, 1, 2)) - np.abs(centres) <= 1).all()
    return 0.0 if is_contractive and all(term.neighbour == "u" for term in terms) else "required"


def parse_celnn(document: dict[str, Any]) -> Template:  # type: ignore[explicit-any]
    """Convert a celnn template or network `document` to a template with the same effect on images.

    In celnn, white is +1. Negating u, x and y leaves A and B unchanged, and negates the bias, the
    initial state and the boundary value.
    """
    for name in ("feedback", "control"):
        if name not in document:
            raise CennError(f"The required field {name!r} is missing.")
    activation = str(document.get("activation", "piecewise_linear"))
    validate_choice("activation", activation, _CELNN_OUTPUTS)
    bias, initial = (
        _read_negated_scalar(document, "bias"),
        _read_negated_scalar(document, "initial_state"),
    )
    if bias is None:
        raise CennError("bias must be one number, but got a map. Pass the map to simulate as bias.")
    template = Template(
        document["feedback"],
        document["control"],
        bias,
        initial="required" if initial is None else initial,
        output=_CELNN_OUTPUTS[activation],
        name=document.get("name", ""),
        description=document.get("description", ""),
    )
    # "mirror" repeats the edge cell, so at radius 1 it is equivalent to zero flux.
    boundaries = {"constant": _read_negated_scalar(document, "boundary_value"), "wrap": "periodic"}
    boundaries |= dict.fromkeys(["nearest", "mirror"][: 1 + (template.radius < 2)], "zero_flux")
    boundary = validate_choice("boundary", str(document.get("boundary", "constant")), boundaries)
    return template.replace(boundary=boundaries[boundary])


def _read_negated_scalar(document: dict[str, object], name: str) -> float | None:
    """Return the negated value of `document[name]`, or None if its values are not all equal."""
    try:
        values = np.unique(np.array(document.get(name) or 0.0, float))
    except TypeError, ValueError, OverflowError:
        raise make_array_error(name, document[name]) from None
    return 0.0 - values[0] if len(values) == 1 else None
