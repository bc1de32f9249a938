"""`cenn evaluate`: score edge maps, masks and label images against their ground truth."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from cenn.cli.console import print_message, show_progress
from cenn.cli.ground_truth_options import IgnoreClass, Marks, MatField, Regions
from cenn.cli.options import Overwrite, Workers
from cenn.cli.outputs import validate_output
from cenn.errors import CennError, UsageError, validate_same_size
from cenn.typing import Array

if TYPE_CHECKING:
    from cenn.images.labelled import LabelledDataset
    from cenn.images.masks import MaskOptions
    from cenn.scoring import EdgeScore, MaskScore

app = typer.Typer()

type _Results = list[dict[str, Any]]  # type: ignore[explicit-any]

_REGION_TITLES = {"covering": "Covering", "pri": "PRI", "vi": "VI", "object_f": "Object F"}


@app.command()
def evaluate_maps(
    maps: Annotated[
        list[Path],
        Argument(
            help="A directory of edge maps or label images (images, .npy or .mat), or several "
            "to compare."
        ),
    ],
    ground_truth: Annotated[
        Path, Argument(help="BSDS500, or a directory of ground-truth edges, masks or labels.")
    ],
    labels: Annotated[
        bool | None,
        Option(help="Score label images as regions.  [default: for uint32, as from cenn segment]"),
    ] = None,
    nms: Annotated[
        bool, Option("--nms", help="Thin soft maps by non-maximum suppression first.")
    ] = False,
    thresholds: Annotated[int, Option(help="The number of thresholds to evaluate.")] = 99,
    tolerance: Annotated[
        float, Option(help="The maximum matching distance, as a fraction of the image diagonal.")
    ] = 0.0075,
    thin_truth: Annotated[
        bool, Option(help="Thin wide ground truth in the same way as the maps.")
    ] = True,
    dice: Annotated[
        bool | None,
        Option(help="Also report Dice, IoU and centre-line Dice.  [default: for wide masks]"),
    ] = None,
    field_of_view: Annotated[
        Path | None, Option(help="A directory of masks that are bright at the pixels to score.")
    ] = None,
    marks: Marks = None,
    ignore_class: IgnoreClass = None,
    regions: Regions = False,
    mat_field: MatField = None,
    split: Annotated[
        str | None, Option(help="train, val or test.  [default: the split that matches the maps]")
    ] = None,
    allow_missing_maps: Annotated[
        bool, Option("--partial", help="Skip ground-truth files that have no map.")
    ] = False,
    invert: Annotated[bool | None, Option(help="Whether the maps are dark on light.")] = None,
    per_image: Annotated[bool, Option("--per-image", help="List each image's scores.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the full result as JSON.")] = False,
    plot: Annotated[Path | None, Option(help="Save the precision-recall curves.")] = None,
    published: Annotated[
        list[Path] | None,
        Option(
            help="Also plot a *_thr.txt file of the official benchmark, or a directory of them."
        ),
    ] = None,
    overwrite: Overwrite = False,
    workers: Workers = None,
) -> None:
    """Score edge maps with the BSDS500 benchmark (ODS, OIS and AP), and masks by Dice.

    Label images are scored by covering, PRI, VI and the F-measure of objects.
    """
    from cenn.images.masks import MaskOptions
    from cenn.scoring import plot_scores, read_curves, score_edges, score_masks
    from cenn.scoring.label_files import has_label_images
    from cenn.scoring.maps import read_maps
    from cenn.scoring.regions import REGION_MAT_FIELD

    if published and not plot:
        raise UsageError("--published requires --plot, which is missing. Add --plot FILE.")
    published_curves = read_curves(*published or ())
    labels = has_label_images(maps[0]) if labels is None else labels
    if labels:
        if nms or dice or invert or plot:
            raise UsageError(
                f"--nms, --dice, --invert and --plot require edge maps, but {maps[0]} is read as "
                "label images. Omit them, or pass --no-labels."
            )
        regions, mat_field = not marks, mat_field or (None if marks else REGION_MAT_FIELD)
    mask_options = MaskOptions(marks, regions, mat_field, ignore_class)
    datasets = {
        str(path): _read_dataset(path, ground_truth, mask_options, split, allow_missing_maps)
        for path in maps
    }
    ground_truth_sets = {
        frozenset(sample.ground_truth_path for sample in dataset.samples)
        for dataset in datasets.values()
    }
    if len(ground_truth_sets) > 1:
        raise CennError(
            f"MAPS must cover the same images, but {', '.join(datasets)} cover different ones. "
            "Evaluate each directory separately."
        )
    fields_of_view = {
        name: _read_dataset(
            Path(name), field_of_view, MaskOptions("bright"), split, allow_missing_maps=True
        )
        for name in datasets
        if field_of_view
    }
    all_datasets = (*datasets.values(), *fields_of_view.values())
    input_paths = [path for dataset in all_datasets for path in dataset.files]
    validate_output(None, input_paths, overwrite, plot=plot)
    if labels:
        results = [
            _score_label_images(name, dataset, fields_of_view.get(name))
            for name, dataset in datasets.items()
        ]
        if as_json:
            _print_json(results)
        else:
            _print_region_report(results, per_image)
        return
    first_dataset = datasets[str(maps[0])]
    print_message(first_dataset.summary)
    dice = first_dataset.has_wide_foreground if dice is None else dice

    def score_directory[Score](compute_score: partial[Score], name: str) -> Score:
        dataset, view = datasets[name], fields_of_view.get(name)
        with show_progress(name, len(dataset.samples)) as advance:
            return compute_score(
                dataset.read_images(read_maps),
                map(dataset.get_masks, dataset.samples),
                within=_iter_valid_masks(dataset, view),
                thresholds=thresholds,
                invert=invert,
                names=(sample.path for sample in dataset.samples),
                on_image=advance,
            )

    run_benchmark = partial(score_edges, tolerance=tolerance, nms=nms, thin_truth=thin_truth)
    scores = {name: score_directory(run_benchmark, name) for name in datasets}
    overlaps = {name: score_directory(partial(score_masks), name) for name in datasets if dice}
    settings = {
        **run_benchmark.keywords,
        "thresholds": thresholds,
        "invert": bool(invert),
        "read": first_dataset.summary,
        "truth": _get_ground_truth_path(first_dataset),
        "field_of_view": field_of_view and str(field_of_view),
    }
    results = [
        _serialize_scores(name, datasets[name], score, overlaps.get(name)) | {"settings": settings}
        for name, score in scores.items()
    ]
    if as_json:
        _print_json(results)
    else:
        _print_report(results, per_image)
    if plot:
        curves = {f"{name} (published)": curve for name, curve in published_curves.items()}
        plot_scores({**scores, **curves}, plot)


def _read_dataset(
    maps: Path,
    ground_truth: Path,
    mask_options: MaskOptions,
    split: str | None,
    allow_missing_maps: bool,
) -> LabelledDataset:
    from cenn.images.labelled import read_labelled
    from cenn.images.pairs import UnmatchedGroundTruth

    try:
        return read_labelled(
            maps,
            ground_truth,
            mask_options,
            split=split,
            usual_splits=["test"],
            partial=allow_missing_maps,
            unlabelled=False,
        )
    except UnmatchedGroundTruth as error:
        raise CennError(f"{error} To score only the existing maps, pass --partial.") from None


def _iter_valid_masks(dataset: LabelledDataset, view: LabelledDataset | None) -> Iterator[Array]:
    """Yield each sample's pixels that are not ignored, and are inside the field of `view`."""
    for index, sample in enumerate(dataset.samples):
        valid_mask = dataset.get_valid_mask(sample)
        if view:
            view_sample = view.samples[index]
            view_mask = view.get_masks(view_sample)[0]
            validate_same_size(
                sample.path, valid_mask.shape, view_sample.ground_truth_path, view_mask.shape
            )
            valid_mask &= view_mask
        yield valid_mask


def _score_label_images(
    name: str, dataset: LabelledDataset, view: LabelledDataset | None
) -> dict[str, object]:
    from cenn.scoring import score_regions
    from cenn.scoring.label_files import get_true_regions, read_label_pages

    valid_masks = _iter_valid_masks(dataset, view)
    if dataset.mask_rule.options.marks:
        print_message(f"{dataset.summary} The regions are what it encloses, and it is not scored.")
        valid_masks = (
            valid_mask & ~reduce(or_, dataset.get_masks(sample))
            for valid_mask, sample in zip(valid_masks, dataset.samples, strict=True)
        )
    with show_progress(name, len(dataset.samples)) as advance:
        score = score_regions(
            dataset.read_images(read_label_pages),
            (get_true_regions(dataset, sample) for sample in dataset.samples),
            within=valid_masks,
            names=(sample.path for sample in dataset.samples),
            on_image=advance,
        )
    images = [
        {"name": sample.name} | {key: getattr(image, key) for key in _REGION_TITLES}
        for sample, image in zip(dataset.samples, score.images, strict=True)
    ]
    return {key: getattr(score, key) for key in _REGION_TITLES} | {
        "maps": name,
        "truth": _get_ground_truth_path(dataset),
        "images": images,
    }


def _get_ground_truth_path(dataset: LabelledDataset) -> str:
    return os.path.commonpath([sample.ground_truth_path for sample in dataset.samples])


def _serialize_scores(
    name: str, dataset: LabelledDataset, score: EdgeScore, overlap: MaskScore | None
) -> dict[str, object]:
    points = zip(dataset.samples, score.images, strict=True)
    images = [{"name": sample.name, **point._asdict()} for sample, point in points]
    result: dict[str, object] = {"ods": score.ods, "ois": score.ois, "ap": score.ap}
    if overlap:
        result |= {key: getattr(overlap, key) for key in overlap.images[0]._fields}
        result["dice_threshold"] = overlap.threshold
        images = [
            image | image_overlap._asdict()
            for image, image_overlap in zip(images, overlap.images, strict=True)
        ]
    return result | {
        "maps": name,
        "true_pixels": score.true_pixels,
        "drawn_pixels": score.drawn_pixels,
        "best": score.best._asdict(),
        "images": images,
        "curve": {
            key: getattr(score, key).tolist() for key in ("thresholds", "recall", "precision")
        },
    }


def _print_table(
    rows: Sequence[Mapping[str, object]], titles: dict[str, str], label_key: str, label_title: str
) -> None:
    """Print the columns of `rows` that have `titles`, followed by the column `label_key`."""
    columns = {key: title for key, title in titles.items() if key in rows[0]}
    widths = {key: max(len(title) + 2, 11) for key, title in columns.items()}
    print("".join(title.ljust(widths[key]) for key, title in columns.items()) + label_title)
    for row in rows:
        print("".join(f"{row[key]:<{widths[key]}.4f}" for key in columns) + str(row[label_key]))
    print()


def _print_json(results: _Results) -> None:
    print(json.dumps(results[0] if len(results) == 1 else {"results": results}))


def _print_region_report(results: _Results, per_image: bool) -> None:
    for result in results if per_image else ():
        _print_table(result["images"], _REGION_TITLES, "name", f"Image in {result['maps']}")
    _print_table(results, _REGION_TITLES, "maps", "Labels")
    print(f"Images: {len(results[0]['images'])}, against {results[0]['truth']}")


def _print_report(results: _Results, per_image: bool) -> None:
    first_result, settings = results[0], results[0]["settings"]
    overlap_titles = {"dice": "Dice", "iou": "IoU", "centre_line_dice": "Centre-line Dice"}
    titles = {"threshold": "Threshold", "recall": "Recall", "precision": "Precision", "f": "F"}
    for result in results if per_image else ():
        label_title = f"Image in {result['maps']}"
        _print_table(result["images"], titles | overlap_titles, "name", label_title)
    benchmark_titles = {"ods": "ODS", "ois": "OIS", "ap": "AP", "threshold": "Threshold"}
    _print_table([result | result["best"] for result in results], benchmark_titles, "maps", "Maps")
    if "dice" in first_result:
        _print_table(results, overlap_titles | {"dice_threshold": "Threshold"}, "maps", "Maps")
    print("Each threshold is the best for these images. --thresholds 1 fixes it at 0.5.")
    if any(result["ods"] > 0 and result["ap"] == 0 for result in results):
        print("An AP of 0 means that the curve is a single point, as it is for binary maps.")

    thinned_count, original_count = first_result["true_pixels"], first_result["drawn_pixels"]
    thinning = (
        f"thinned from {original_count:,} pixels to {thinned_count:,}"
        if thinned_count < original_count
        else "as it was drawn"
    )
    print(
        f"Images: {len(first_result['images'])}, against {settings['truth']}"
        + (f", inside {settings['field_of_view']}" if settings["field_of_view"] else "")
        + f"\nFor ODS, OIS and AP: the maps thinned, and the truth {thinning}"
        + f"\nSettings: {settings['thresholds']} thresholds, tolerance {settings['tolerance']:g} "
        + f"of the diagonal, {'with' if settings['nms'] else 'no'} non-maximum suppression"
        + (", maps inverted" if settings["invert"] else "")
    )
