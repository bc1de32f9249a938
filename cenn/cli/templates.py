"""`cenn templates`: list or show the library's templates."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cenn.cli.outputs import validate_output
from cenn.errors import UsageError

if TYPE_CHECKING:
    from cenn.templates.layered import LayeredTemplate
    from cenn.templates.template import Chain, Template

app = typer.Typer()

_INITIAL_STATE_LABELS = {"input": "the input image", "required": "a second image (--state)"}


@app.command()
def show_templates(
    name: Annotated[
        str | None, typer.Argument(help="The template name, file or chain to show.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Also save the template to this file.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing --save file.")
    ] = False,
) -> None:
    """List the library's templates, or show one template's matrices and stability analysis."""
    from cenn.templates import load_families, load_template

    if name is None:
        if save:
            raise UsageError(f"--save {save} requires a template NAME, which is missing.")
        for family, entries in load_families().items():
            print(family)
            for entry_name, entry in entries.items():
                print(f"  {entry_name:<26}{entry['description']}")
        return
    template = load_template(name)
    validate_output(save, map(Path, name.split(",")), overwrite)
    print("\n".join(_iter_description_lines(template, name)))
    if save:
        template.save(save)


def _iter_description_lines(
    template: Template | LayeredTemplate | Chain, label: str
) -> Iterator[str]:
    from cenn.templates.library import requires_binary_input
    from cenn.templates.template import Chain

    yield ": ".join(filter(None, [template.name or label, template.description]))
    if isinstance(template, Chain):
        names = ", ".join(step.name or "(unnamed)" for step in template.steps)
        yield f"\nA chain{', repeated until unchanged' if template.repeat else ''}: {names}"
    else:
        yield from _iter_parameter_lines(template)
    if requires_binary_input(template):
        yield "Input: black and white. `cenn run` thresholds other images at mid-grey."
    if template.source:
        yield f"Source: {template.source}"


def _iter_parameter_lines(template: Template | LayeredTemplate) -> Iterator[str]:
    import numpy as np

    from cenn.simulation import describe_stability
    from cenn.templates.formatting import format_couplings, format_second_order
    from cenn.templates.records import LINEAR_WEIGHTS

    if is_second_order := template.A2 is not None or template.B2 is not None:
        yield from format_second_order(template.A, template.B, template.A2, template.B2)
    for name in LINEAR_WEIGHTS:
        weights = getattr(template, name)
        if weights is not None and not (is_second_order and name in ("A", "B")):
            yield from format_couplings(name, weights, name.startswith("B"))
    for term in template.nonlinear:
        title = f"weights of f({term.neighbour}[p] - {term.centre})"
        yield from format_couplings(title, term.weights, term.neighbour == "u")
        yield "f joins " + ", ".join(f"({x:g}, {y:g})" for x, y in term.points)
    yield ""
    for name in "z", "tau", "delay", "dt":
        if name == "z" or name in template.added_fields:
            values = np.ravel(getattr(template, name))
            label = "I" if is_second_order and name == "z" else name
            yield f"{label} = " + ", ".join(f"{value:g}" for value in values)
    yield ""
    if template.method:
        yield f"Method: {template.method}"
    yield f"Initial state: {_INITIAL_STATE_LABELS.get(str(template.initial), template.initial)}"
    yield f"Boundary: {template.boundary}"
    yield f"Output: {template.output}"
    yield "Runs until " + ("settled" if template.duration is None else f"t = {template.duration:g}")
    yield f"Stability: {describe_stability(template)}"
