"""Multi-layer networks connected across several scales."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property, partial
from types import MappingProxyType
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cenn.errors import CennError, UsageError, validate_integer, validate_number
from cenn.files.versioned import ADDED_FIELD
from cenn.kernels.layers.elementwise import compile_elementwise
from cenn.kernels.layers.pointwise import sigmoid
from cenn.kernels.runtime.buffers import recycling
from cenn.kernels.runtime.replay import Replayer
from cenn.kernels.runtime.simd import Value, fma
from cenn.network.pixel_mapping import BLOCK_PIXELS, CHANNEL_COUNTS, PixelMapping
from cenn.network.resampling import downsample, upsample
from cenn.simulation.fixed_steps import Dynamics, validate_fixed_step_template
from cenn.templates.layered import LayeredTemplate
from cenn.templates.records import Record
from cenn.typing import Array, Shape

IMAGE_SOURCE = "picture"
MAX_STEPS = 1000
_MAX_REPLAY_PIXELS = 500_000  # Up to this size, a thread retains its buffers between calls.

type _Head = Callable[[Array], Array]  # An elementwise kernel that is applied to the output.


@dataclass(frozen=True, eq=False)
class Stage(Record):
    """One multi-layer network within a `Network`.

    Args:
        name: The identifier that the `source` and `bias` of later stages refer to.
        template: The weights. Its duration, dt and method are dropped, as `steps` and `dt` apply.
        source: The stage whose output is the input, or "picture" for the image as cells.
        steps, dt: The number of Euler steps, and the step size.
        shrinks: Whether the input is first downsampled by averaging 2×2 cells.
        bias: A stage at the same or a coarser scale, whose x + 1 is upsampled and added to z.
    """

    name: str
    template: LayeredTemplate
    source: str
    steps: int = 1
    dt: float = 1.0
    shrinks: bool = False
    bias: str | None = None

    def __post_init__(self) -> None:
        steps = validate_integer(f"The steps of {self.name}", self.steps, maximum=MAX_STEPS)
        validate_fixed_step_template(self.template)
        template = self.template.replace(duration=None, dt=None, method=None)
        self._set_fields(steps=steps, template=template)
        validate_number(f"The dt of {self.name}", self.dt, above=0, at_most=1)


@dataclass(frozen=True, eq=False)
class Network(Record):
    """An immutable sequence of stages. `replace(**changes)` returns a modified copy.

    `run` accepts any channel counts. A network with three inputs and one output is also an edge
    model, which is all that `strength`, the thresholds, `working_pixels` and `sharp` apply to. One
    with a `pixel_mapping` is an image model, for `transform_image`.

    Args:
        stages: The stages, in execution order.
        threshold: The minimum thinned strength of an edge in a binary map.
        notes: JSON metadata, such as the training settings. A read-only copy is stored.
        working_pixels: The pixel count to which a larger image is first downsampled.
        mask_threshold: For a network trained on masks, the minimum unthinned strength of a
            foreground pixel.
        sharp: Whether the lines are one pixel wide before thinning.
        region_threshold: The boundary strength up to which regions merge, or None for the default.
        pixel_mapping: The value scales of an image model.

    Raises:
        CennError: If `stages` are not connected correctly, or a threshold is out of range.
    """

    stages: Sequence[Stage] = field(repr=False)
    threshold: float = 0.5
    notes: Mapping[str, object] = field(default_factory=dict, compare=False, repr=False)
    _: KW_ONLY
    working_pixels: int | None = None
    mask_threshold: float | None = None
    sharp: bool = False
    region_threshold: float | None = field(default=None, metadata=ADDED_FIELD)
    pixel_mapping: PixelMapping | None = field(default=None, metadata=ADDED_FIELD)
    #: The cell size of each stage, in pixels.
    scales: Mapping[str, int] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        notes = _copy_json(self.notes or {}, MappingProxyType)
        self._set_fields(stages=tuple(self.stages), notes=notes)
        if self.working_pixels is not None:
            validate_integer("working_pixels", self.working_pixels)
        for name in "threshold", "mask_threshold", "region_threshold":
            if (value := getattr(self, name)) is not None:
                validate_number(name, value, above=0, at_most=1)
        if not self.stages:
            raise CennError("stages must have at least one stage, but got no stages.")
        scales, layer_counts = {IMAGE_SOURCE: 1}, {IMAGE_SOURCE: self.inputs}
        self._set_fields(scales=MappingProxyType(scales))
        for stage in self.stages:
            scales[stage.name] = self._validate_connections(stage, layer_counts)
            layer_counts[stage.name] = stage.template.layers
        sources = {stage.source for stage in self.stages}
        if unused := layer_counts.keys() - self.unsaturated_stages - sources:
            raise CennError(f"No stage uses {min(unused)!r} as its source or bias. Remove it.")
        block_counts = {BLOCK_PIXELS * count for count in CHANNEL_COUNTS}
        if self.pixel_mapping and not {self.inputs, self.outputs} <= block_counts:
            raise CennError(
                f"With pixel_mapping, inputs and outputs must each be in {sorted(block_counts)}, "
                f"but got inputs={self.inputs} and outputs={self.outputs}."
            )

    def __hash__(self) -> int:
        return hash(tuple(self.scales))

    def __reduce__(self) -> tuple[Callable[[], Self], tuple[()]]:
        """Pickle the constructor's arguments only, without packed weights or recordings."""
        arguments = {field.name: getattr(self, field.name) for field in fields(self) if field.init}
        arguments["notes"] = _copy_json(self.notes, dict)
        return partial(type(self), **arguments), ()

    @property
    def inputs(self) -> int:
        """The number of channels in the image."""
        return self.stages[0].template.inputs

    @property
    def outputs(self) -> int:
        """The number of channels in the result of `run`."""
        return self.stages[-1].template.layers

    @cached_property
    def unsaturated_stages(self) -> frozenset[str | None]:
        """The names of the stages whose result is the state x instead of the output y."""
        return frozenset([self.stages[-1].name, *(stage.bias for stage in self.stages)])

    def _validate_connections(self, stage: Stage, layer_counts: dict[str, int]) -> int:
        """Validate `stage` against the `layer_counts` of earlier stages, and return its scale."""
        name, template = stage.name, stage.template
        if name in layer_counts:
            raise CennError(f"Stage names must be unique, but got {name!r} twice.")
        if (
            layer_counts.get(stage.source) != template.inputs
            or stage.source in self.unsaturated_stages
        ):
            raise CennError(
                f"The source of {name} must be an earlier stage of {template.inputs} layers "
                f"that is not also a bias, but got {stage.source!r}."
            )
        if template.stride > 1 and (stage.source != IMAGE_SOURCE or stage.shrinks):
            raise CennError(
                f"stride={template.stride} in {name} requires source={IMAGE_SOURCE!r} and "
                f"shrinks=False, but got source={stage.source!r} and shrinks={stage.shrinks}."
            )
        scale = self.scales[stage.source] * template.stride * (2 if stage.shrinks else 1)
        if stage.bias is not None and (
            layer_counts.get(stage.bias) != template.layers or self.scales[stage.bias] < scale
        ):
            raise CennError(
                f"The bias of {name} must be an earlier stage of {template.layers} layers "
                f"at the same or a coarser scale, but got {stage.bias!r}."
            )
        return scale

    @property
    def alignment(self) -> int:
        """The cell size of the coarsest stage, in pixels."""
        return max(self.scales.values())

    @cached_property
    def reach(self) -> int | None:
        """The radius of the receptive field in pixels, or None if it is unbounded."""
        if any(stage.template.boundary == "periodic" for stage in self.stages):
            return None
        # For each stage, the width in pixels of the border that cropping the image affects.
        margins = {IMAGE_SOURCE: 0}

        def get_upsampled_margin(name: str, scale: int) -> int:
            return margins[name] + (self.scales[name] // 2 if self.scales[name] > scale else 0)

        for stage in self.stages:
            template, scale = stage.template, self.scales[stage.name]
            margin = margins[stage.source]
            if template.B is not None:
                radius = (max(template.B.shape[:2]) - template.stride) // 2
                margin += radius * scale // template.stride
            margin = max(margin, get_upsampled_margin(stage.bias, scale) if stage.bias else 0)
            radius = 0 if template.A is None else max(template.A.shape[:2]) // 2
            margins[stage.name] = (-(-margin // scale) + stage.steps * radius) * scale
        return get_upsampled_margin(self.stages[-1].name, 1)

    def run(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map `image`, (H, W, inputs) in 0..1, to the last stage's x + 1, (H, W, outputs)."""
        return self._run_stages(image, None)

    def strength(self, picture: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map `picture`, RGB (H, W, 3) in 0..1, to unthinned edge strengths (H, W) in 0..1."""
        self.validate_edge_model()
        return self._run_stages(picture, sigmoid)[..., 0]

    def validate_edge_model(self) -> None:
        """Raise `CennError` unless the network has the channel counts of an edge model."""
        if self.pixel_mapping:
            raise UsageError(
                "Expected an edge model, but got an image model, which `cenn train --task image` "
                "wrote. Apply it with `cenn run FILE INPUT -o DIR` or cenn.transform_image."
            )
        if (self.inputs, self.outputs) != (3, 1):
            raise CennError(
                "An edge model must have 3 inputs and end with a stage of one layer, "
                f"but got inputs={self.inputs} and outputs={self.outputs}."
            )

    def compute_stage_inputs(
        self, stage: Stage, activations: dict[str, Array]
    ) -> tuple[Array, Array | None]:
        """Return the input and bias map of `stage`, from earlier stages' shifted `activations`."""
        u = downsample(activations[stage.source]) if stage.shrinks else activations[stage.source]
        if stage.bias is None:
            return u, None
        shape = tuple(length // stage.template.stride for length in u.shape)
        factor = self.scales[stage.bias] // self.scales[stage.name]
        return u, upsample(activations[stage.bias], shape, factor)

    def _run_stages(self, image: Array, head: _Head | None) -> Array:
        if image.shape[2:] != (self.inputs,):
            raise CennError(f"image must have shape (H, W, {self.inputs}), but got {image.shape}.")
        height, width = image.shape[:2]
        if min(height, width) == 1:  # A strided stage needs at least two rows and columns.
            image = np.pad(image, [(0, height == 1), (0, width == 1), (0, 0)], "edge")
        compute_output = partial(self._compute_output, shape=(1, height, width), head=head)
        if min(height, width) > 1 and height * width <= _MAX_REPLAY_PIXELS:
            return self._replayer.run(compute_output, image, head)
        with recycling():
            return compute_output(image).copy()

    def _compute_output(self, image: Array, shape: Shape, head: _Head | None) -> Array:
        activations = {IMAGE_SOURCE: to_shifted_cells(image[None])}
        for stage, dynamics, released_names in self._execution_plan:
            u, bias = self.compute_stage_inputs(stage, activations)
            for name in released_names:
                del activations[name]
            saturate = stage.name not in self.unsaturated_stages
            activations[stage.name] = dynamics.run(u, stage.steps, stage.dt, bias, saturate)
        state, scale = activations[stage.name], self.scales[stage.name]
        output = state if scale == 1 else upsample(state, shape, scale)
        return (head(output) if head else output)[0, : shape[1], : shape[2]]

    @cached_property
    def _replayer(self) -> Replayer:
        return Replayer()

    @cached_property
    def _execution_plan(self) -> list[tuple[Stage, Dynamics, list[str]]]:
        """Each stage, its packed weights, and the names of the activations that it reads last."""
        last_readers = {
            name: stage for stage in self.stages for name in (stage.source, stage.bias) if name
        }
        return [
            (
                stage,
                Dynamics.from_template(stage.template),
                [name for name, reader in last_readers.items() if reader is stage],
            )
            for stage in self.stages
        ]


def _copy_json(value: object, make_mapping: Callable[[dict[str, object]], object]) -> object:
    """Copy `value` recursively, with lists as tuples and mappings built by `make_mapping`."""
    if isinstance(value, Mapping):
        return make_mapping({key: _copy_json(item, make_mapping) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return tuple(_copy_json(item, make_mapping) for item in value)
    return value


@compile_elementwise()
def to_shifted_cells(intensity: Value) -> Value:
    """Map `intensity` in 0..1 to a cell value plus 1, so that black is 2 and white is 0."""
    return fma(intensity, -2, 2)
