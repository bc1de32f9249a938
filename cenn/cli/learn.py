"""`cenn learn`: learn a template or a single-layer edge detector."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

import typer
from typer import Argument, Option

from cenn.cli.console import print_message, show_progress
from cenn.cli.ground_truth_options import IgnoreClass, Marks, MatField, Regions
from cenn.cli.options import Overwrite, Range, Workers
from cenn.cli.outputs import validate_output
from cenn.errors import CennError, UsageError

if TYPE_CHECKING:
    from cenn.edges.learned import LearnedModel
    from cenn.images.labelled import LabelledDataset
    from cenn.images.masks import Mask, MaskOptions
    from cenn.images.pairs import Pairs
    from cenn.learning import Fit
    from cenn.templates.template import Template
    from cenn.typing import FloatArray

app = typer.Typer()

_AUTOMATIC = "  [default: automatic]"
_DEFAULT_VALIDATION = 0.2
_EDGE_MODEL_OPTIONS = {"order", "feedback", "rule", "rate", "epochs", "seed"}


@app.command()
def learn_model(
    images: Annotated[
        Path, Argument(help="A directory of inputs, a single input, or the BSDS500 directory.")
    ],
    targets: Annotated[Path, Argument(help="The target outputs, with matching file names.")],
    output: Annotated[Path, Option("--output", "-o", help="The .json file to write.")],
    order: Annotated[
        int | None,
        Option(
            min=1,
            max=2,
            help="The template order; 2 adds A2 and B2.  [default: 1, or 2 for an edge detector]",
        ),
    ] = None,
    radius: Annotated[
        int | None, Option(min=0, help="The template radius: 1 is 3×3, 2 is 5×5.  [default: 1]")
    ] = None,
    edges: Annotated[
        bool, Option("--edges", help="Learn a model for `cenn edges`. Implied by .mat targets.")
    ] = False,
    states: Annotated[
        Path | None, Option(help="Initial-state images, such as markers, one per input.")
    ] = None,
    validation: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            help="The fraction of the pairs to hold out and score.  [default: 0.2 of five or more]",
        ),
    ] = None,
    validation_pairs: Annotated[
        tuple[Path, Path] | None,
        Option(metavar="IMAGES TARGETS", help="Other pairs to score, in place of --validation."),
    ] = None,
    duration: Annotated[
        float | None, Option(help="Learn the output at this time.  [default: the steady state]")
    ] = None,
    weight_bits: Annotated[
        int | None, Option(help="Limit each weight to this many bits, including its sign.")
    ] = None,
    feedback: Annotated[
        bool | None, Option(help="Whether cells depend on their neighbours' outputs." + _AUTOMATIC)
    ] = None,
    symmetry: Annotated[
        Literal["isotropic", "point", "none"] | None,
        Option(
            case_sensitive=False,
            help="The weight symmetry; point has the papers' 11 weights." + _AUTOMATIC,
        ),
    ] = None,
    stable: Annotated[
        bool, Option("--stable", help="Constrain the feedback to be symmetric.")
    ] = False,
    initial: Annotated[
        str | None, Option(help="The initial state: a number, or input." + _AUTOMATIC)
    ] = None,
    boundary: Annotated[
        str | None,
        Option(help="The boundary condition: a number, zero_flux or periodic." + _AUTOMATIC),
    ] = None,
    rule: Annotated[
        Literal["perceptron", "evolution", "plain", "lms"] | None,
        Option(
            case_sensitive=False,
            help="The learning rule; plain and lms are the published ones."
            "  [default: perceptron, or plain for an edge detector]",
        ),
    ] = None,
    rate: Annotated[float | None, Option(help="The learning rate for plain or lms.")] = None,
    start: Annotated[
        str | None, Option(help="For plain or lms: a template to start from, or evolution.")
    ] = None,
    constrain_centre: Annotated[
        bool, Option(help="For plain: raise A's centre after each update, so outputs stay binary.")
    ] = True,
    time_limit: Annotated[
        float | None,
        Option(help="Stop after this many seconds.  [default: 300, or none for plain or lms]"),
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, help="The maximum number of epochs per parameterization.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="The random seed, for reproducible templates.")] = 0,
    split: Annotated[str | None, Option(help="The BSDS500 split.  [default: train]")] = None,
    plot: Annotated[Path | None, Option(help="Save a plot of updates and errors by epoch.")] = None,
    marks: Marks = None,
    ignore_class: IgnoreClass = None,
    regions: Regions = False,
    mat_field: MatField = None,
    value_range: Range = None,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Learn a template from images and their targets, with the recurrent perceptron rule.

    The best template is always saved. The exit status is 1 if it gets a cell of binary targets
    wrong, or fits grey targets no better than a constant.
    """
    from cenn.images.labelled import read_labelled
    from cenn.images.masks import MaskOptions
    from cenn.images.pairs import pair_directories
    from cenn.templates import load_template

    if output.suffix.lower() != ".json":
        raise UsageError(f"--output must end in .json, but got {output}.")
    if validation_pairs and (states or validation is not None):
        raise UsageError(
            f"--validation-pairs cannot be combined with --{'states' if states else 'validation'}. "
            "Use --validation alone."
        )
    find_pairs = partial(
        pair_directories, split=split, default_split="train", allow_unlabelled=True
    )
    pairs, state_pairs = find_pairs(images, targets), find_pairs(images, states) if states else None
    held_out_pairs = find_pairs(*validation_pairs) if validation_pairs else None
    all_pairs = [*pairs, *(state_pairs or []), *(held_out_pairs or [])]
    input_paths = [path for pair in all_pairs for path in pair[1:]]
    validate_output(output, input_paths, overwrite, plot=plot)
    arguments: dict[str, object] = {
        "order": order,
        "radius": radius,
        "feedback": feedback,
        "symmetry": symmetry,
        "states": state_pairs,
        "stable": stable or None,
        "rule": rule,
        "rate": rate,
        "validation": validation,
        "validation_pairs": held_out_pairs,
        "duration": duration,
        "weight_bits": weight_bits,
        "start": start if start in (None, "evolution") else load_template(str(start)),
        "constrain_centre": None if constrain_centre else False,
        "time_limit": time_limit,
        "epochs": epochs,
        "seed": seed,
        "initial": _parse_number_or_keyword(initial),
        "boundary": _parse_number_or_keyword(boundary),
    }
    options = {name: value for name, value in arguments.items() if value is not None}

    mask_options = MaskOptions(marks, regions, mat_field, ignore_class)
    model: Template | LearnedModel
    is_success = True
    if edges := edges or pairs[0].ground_truth_path.suffix.lower() == ".mat":
        if unsupported := options.keys() - _EDGE_MODEL_OPTIONS:
            option = min(unsupported).replace("_", "-")
            raise UsageError(f"--{option} does not apply to an edge detector. Omit it.")
        dataset = read_labelled(images, targets, mask_options, split=split)
        model, fit = _learn_edge_model(dataset, value_range, options)
    else:
        model, fit, is_success = _learn_template(pairs, mask_options, value_range, options)
    model.save(output)
    print_message(f"Wrote {output}, for `cenn {'edges --model' if edges else 'run'}`.")
    if plot:
        from cenn.learning.plot import plot_fits

        plot_fits({output.stem: fit}, plot)
    if not is_success:
        raise typer.Exit(1)


def _learn_template(
    pairs: Pairs, mask_options: MaskOptions, value_range: Range, options: dict[str, object]
) -> tuple[Template, Fit, bool]:
    """Return the template, its training history, and whether it fits the targets."""
    from cenn.learning.files import read_cells, validate_sizes

    inputs, targets, valid_masks = _read_pairs(pairs, mask_options, value_range)
    options = options | {"within": valid_masks}
    if held_out_pairs := cast("Pairs | None", options.pop("validation_pairs", None)):
        if mask_options.ignore_class is not None:
            raise UsageError(
                "--validation-pairs cannot be combined with --ignore-class. Use --validation."
            )
        options["validation"] = _read_pairs(held_out_pairs, mask_options, value_range)[:2]
    if "states" in options:
        states_by_input = {pair.path: pair for pair in cast("Pairs", options["states"])}
        if unmatched := [pair.path for pair in pairs if pair.path not in states_by_input]:
            raise CennError(
                f"--states must have an image for every input, but has none for {unmatched[0]}."
            )
        state_pairs = [states_by_input[pair.path] for pair in pairs]
        states = read_cells([pair.ground_truth_path for pair in state_pairs], None, print_message)
        validate_sizes(state_pairs, inputs, states)
        options["states"] = states
    fit = _fit_and_validate(inputs, targets, options)
    if fit.margin is not None:
        print_message(f"The margin is {fit.margin:.2g}: z can change by that with no wrong cell.")
    if fit.status == "stalled" and not fit.score.is_grey:
        print_message("Try --order 2 or a larger --radius. For edge detection, pass --edges.")
    is_success = fit.converged or (fit.score.is_grey and _report_grey_fit(fit))
    return fit.template.replace(description=fit.reason), fit, is_success


def _read_pairs(
    pairs: Pairs, mask_options: MaskOptions, value_range: Range
) -> tuple[list[FloatArray], list[FloatArray], list[Mask] | None]:
    """Return the inputs and targets of `pairs`, and the valid cells of targets that are masks."""
    from cenn.learning.files import read_cells, read_targets, validate_sizes

    if pairs.unlabelled:
        print_message(
            f"Inputs skipped because they have no target: {len(pairs.unlabelled):,}, "
            f"such as {pairs.unlabelled[0]}."
        )
    inputs = read_cells([pair.path for pair in pairs], value_range, print_message)
    target_paths = [pair.ground_truth_path for pair in pairs]
    targets, valid_masks = read_targets(target_paths, mask_options, print_message)
    validate_sizes(pairs, inputs, targets)
    return inputs, targets, valid_masks


def _fit_and_validate(
    inputs: list[FloatArray], targets: list[FloatArray], options: dict[str, object]
) -> Fit:
    """Learn a template and print its errors. By default, some pairs are held out first."""
    from cenn.learning import learn_template
    from cenn.learning.rules.published import PUBLISHED_RULES

    def fit_template(**overrides: object) -> Fit:
        with _show_epoch_progress() as on_epoch:
            fit = learn_template(inputs, targets, **options, **overrides, on_epoch=on_epoch)  # type: ignore[arg-type]
        print_message(fit.reason)
        return fit

    if "validation" in options or options.get("rule") in PUBLISHED_RULES:
        return fit_template()
    if len(inputs) * _DEFAULT_VALIDATION < 1:
        print_message(
            "No pair is held out, so the error on other images is unknown. See --validation."
        )
        return fit_template()
    fit = fit_template(validation=_DEFAULT_VALIDATION)
    if fit.converged and fit.validation and fit.validation.errors:
        print_message(
            "The held-out pairs show cases that the others lack, so more pairs may be needed. "
            f"Learning again from all {len(inputs)}."
        )
        return fit_template()
    return fit


def _report_grey_fit(fit: Fit) -> bool:
    """Print the RMSE of the best constant, and return whether that of `fit` is lower."""
    import numpy as np

    constant_rmse = float(
        np.concatenate([pair.target[pair.valid_mask] for pair in fit.pairs]).std()
    )
    print_message(f"The targets are grey. The RMSE of the best constant is {constant_rmse:.3g}.")
    return fit.rmse < constant_rmse


def _learn_edge_model(
    dataset: LabelledDataset, value_range: Range, options: dict[str, object]
) -> tuple[LearnedModel, Fit]:
    from cenn.images import AS_IS
    from cenn.learning import learn_edge_model

    print_message(dataset.summary)
    if "feedback" in options:
        options = options | {"feedback": "linear" if options["feedback"] else "none"}
    images = (image for image, _ in dataset.iter_images_and_masks(value_range, print_message))
    masks = map(dataset.get_masks, dataset.samples)
    options = options | {"within": map(dataset.get_valid_mask, dataset.samples)}
    with _show_epoch_progress() as on_epoch:
        model, fit = learn_edge_model(images, masks, **options, range=AS_IS, on_epoch=on_epoch)  # type: ignore[arg-type]
    epoch_count, error_rate = len(fit.error_counts), fit.errors / fit.cells
    print_message(
        f"In the final epoch, {epoch_count}, the error rate was {error_rate:.0%} "
        f"over {fit.cells:,} evaluated cells."
    )
    return model, fit


@contextmanager
def _show_epoch_progress() -> Iterator[Callable[[int], object]]:
    with show_progress("Epochs", None) as advance:
        yield lambda error_count: advance(1, f"{error_count:,} misclassified cells")


def _parse_number_or_keyword(text: str | None) -> float | str | None:
    try:
        return text and float(text)
    except ValueError:
        return text
