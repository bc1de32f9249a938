"""Template simulation as an operation for `cenn.batch`."""

from collections.abc import Mapping
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, cast

import numpy as np

from cenn.batch import Outcome, OutputType
from cenn.batch.operations import ANIMATION_SUFFIX, Content
from cenn.errors import CennError, UsageError, validate_integer, validate_same_size
from cenn.images import Page, read_picture, to_cells, to_image, to_rgb_image
from cenn.images.metadata import Metadata
from cenn.images.pixels import Pixels
from cenn.simulation.api import run_simulation
from cenn.simulation.options import SimulationOptions
from cenn.simulation.plots import plot_transient
from cenn.simulation.stopping import Result
from cenn.simulation.visualization import make_animation_frames, select_layer
from cenn.templates.layered import LayeredTemplate
from cenn.templates.library import requires_binary_input
from cenn.templates.template import Chain, Template
from cenn.typing import Array

MAX_LAYERED_CELLS = 250_000_000  # Coupled layers are simulated in memory, even for chunked files.
THRESHOLD_NOTE = "thresholded at mid-grey, because the template requires black and white"
_OPTION_NAMES = {"x0": "--state", "bias": "--bias", "frozen": "--frozen"}


@dataclass(frozen=True)
class RunTemplate:
    """The options of `cenn run`. `options` and `auxiliary_images` are passed to `simulate`."""

    template: Template | LayeredTemplate | Chain
    options: SimulationOptions
    auxiliary_images: dict[str, Array]  # Every input is simulated with the same ones.
    animate: bool = False
    plot_path: Path | None = None
    plotted_cells: tuple[tuple[int, ...], ...] = ()
    layer_index: int = 0

    output_types: ClassVar[tuple[OutputType, ...]] = ("pixels", "values")

    def __post_init__(self) -> None:
        # Simulating a 2×2 grid with t_end=0 reports invalid options once, not once per image.
        x0 = 0.0 if "x0" in self.auxiliary_images else None
        options = replace(self.options, x0=x0, t_end=0)
        output = run_simulation(self.template, np.zeros((2, 2), np.float32), options).output
        layer_count = np.size(output[0, 0])
        if validate_integer("--layer", self.layer_index, minimum=0) >= layer_count:
            raise UsageError(
                f"--layer must be from 0 to {layer_count - 1}, but got {self.layer_index}."
            )

    @property
    def settings(self) -> Mapping[str, object]:
        options = {
            f"--{name.replace('_', '-')}": value for name, value in vars(self.options).items()
        }
        images = {_OPTION_NAMES[name]: image for name, image in self.auxiliary_images.items()}
        layer_index = self.layer_index or None
        return {"the template": self.template, "--layer": layer_index, **options, **images}

    def __call__(self, page: Page[Pixels], output_type: OutputType) -> Outcome:
        u, notes = self._to_input_cells(page.pixels), []
        stride = getattr(self.template, "stride", 1)
        for name, auxiliary_image in self.auxiliary_images.items():
            shape = tuple(length // stride for length in u.shape[:2])
            validate_same_size("The cell grid", shape, _OPTION_NAMES[name], auxiliary_image.shape)
        if (self.animate or self.plot_path) and not isinstance(u, np.ndarray):
            raise UsageError(
                "--animate and --plot require an image that fits in memory, but got a chunked "
                f"image of {u.shape[1]}×{u.shape[0]} pixels. Crop it first."
            )
        x0, bias, frozen = map(self.auxiliary_images.get, _OPTION_NAMES)
        if requires_binary_input(self.template) and (_has_grey(u) or _has_grey(x0)):
            u, x0 = _threshold_cells(u), None if x0 is None else np.asarray(_threshold_cells(x0))
            notes.append(THRESHOLD_NOTE)
        options = replace(self.options, x0=x0, bias=bias, frozen=frozen)
        result = self._simulate(u, options, page.channel)
        if result.status == "diverged":
            raise CennError(str(result.problem))
        if self.plot_path:
            plot_transient(self.template, u, self.plot_path, self.plotted_cells, **vars(options))
        side_files: dict[str, Content] = {}
        if self.animate:
            side_files[ANIMATION_SUFFIX] = make_animation_frames(
                self.template, cast("Array", u), result, self.layer_index, options
            )
        output = select_layer(result.output, self.layer_index)
        content = to_image(output) if output_type == "pixels" else output
        metadata = page.metadata
        if stride > 1:
            if metadata.geotiff_tags:
                notes.append("written without georeferencing, because the template has a stride")
            resolution = metadata.resolution
            metadata = Metadata(resolution and (resolution[0] / stride, resolution[1] / stride))
        return Outcome(content, result.problem, tuple(notes), side_files, metadata)

    def _simulate(self, u: Pixels, options: SimulationOptions, channel: int) -> Result:
        return run_simulation(self.template, u, options)

    def _to_input_cells(self, image: Pixels) -> Pixels:
        """Convert `image` to greyscale cells, or to RGB cells if B has three input channels."""
        template = self.template
        if not isinstance(template, LayeredTemplate):
            return to_cells(image)
        cell_count = image.shape[0] * image.shape[1] * template.layers
        if cell_count > MAX_LAYERED_CELLS:
            raise CennError(
                f"Coupled layers must have at most {MAX_LAYERED_CELLS:,} cells, "
                f"but got {cell_count:,}. Use a smaller image."
            )
        if template.B is not None and template.inputs == 3 and image.ndim == 3:
            return 1 - 2 * to_rgb_image(np.asarray(image))
        return to_cells(np.asarray(image))


def _has_grey(cells: Pixels | None) -> bool:
    """Return whether `cells` may have values other than ±1. A Dask array is not computed."""
    if cells is None:
        return False
    return not isinstance(cells, np.ndarray) or not np.allclose(np.abs(cells).min(), 1)


def _threshold_cells(cells: Pixels) -> Pixels:
    return to_cells(cells <= 0)  # True is white.


def read_auxiliary_images(
    state: Path | None, bias: Path | None, frozen: Path | None
) -> dict[str, Array]:
    """Read the images at `state`, `bias` and `frozen` as keyword arguments for `simulate`."""
    paths = {"x0": state, "bias": bias, "frozen": frozen}
    images: dict[str, Array] = {
        name: to_cells(read_picture(path)[0]) for name, path in paths.items() if path
    }
    if frozen:
        images["frozen"] = images["frozen"] > 0
    return images
