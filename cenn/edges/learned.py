"""Edge models trained by the perceptron rule: colour conversion, diffusion and one cell layer."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from cenn.errors import CennError, validate_choice, validate_integer
from cenn.files.atomic import atomic_path
from cenn.files.versioned import validate_format
from cenn.kernels.edges import planes
from cenn.templates.json_format import from_fields
from cenn.templates.loading import MAX_FILE_BYTES
from cenn.templates.records import format_json, to_fields
from cenn.templates.template import Template
from cenn.typing import FloatArray, StrPath

FORMAT, VERSION = "cenn-edge-model", 1
COLOURS = ("darkness", "red-green", "yellow-blue")
MAX_CHANNELS, MAX_DIFFUSION = 32, 400
# With this gain, each step at least halves the distance to the steady state, so the result is
# within 2% of it.
MAX_FEEDBACK_GAIN, FEEDBACK_STEP_COUNT = 0.5, 6

_BINOMIAL = np.array([1, 2, 1]) / 4
DIFFUSION = Template(np.outer(_BINOMIAL, _BINOMIAL), 0, 0, initial="input", boundary="zero_flux")


class Channel(NamedTuple):
    """A layer input: one of `COLOURS`, after `diffusion` Euler steps of `DIFFUSION` at dt = 1."""

    colour: str
    diffusion: int


@dataclass(frozen=True, eq=False)
class LearnedModel:
    """An `EdgeModel` with a 3×3 template per channel. The first template holds the feedback.

    The edge strength is 0 up to the state `floor`, and 0.5 at `floor + half`.
    """

    channels: tuple[Channel, ...]
    templates: tuple[Template, ...]
    floor: float = -1.0
    half: float = 1.0
    threshold: float = 0.5
    description: str = ""
    alignment = 1

    def __post_init__(self) -> None:
        validate_channels(self.channels)
        for index, template in enumerate(self.templates):
            _validate_template(template, index)
        if not (math.isfinite(self.floor) and 0 < self.half < math.inf and 0 < self.threshold <= 1):
            raise CennError(
                "floor must be finite, half above 0, and threshold from 0 to 1, but got "
                f"floor={self.floor!r}, half={self.half!r} and threshold={self.threshold!r}."
            )

    @cached_property
    def reach(self) -> int:
        radii = dict.fromkeys(COLOURS, 0)
        for colour, step_count in iter_diffusion_increments(self.channels):
            radii[colour] += len(compute_diffusion_taps(step_count)) - 1
        return max(radii.values()) + (FEEDBACK_STEP_COUNT if self._has_feedback else 1)

    def strength(self, picture: NDArray[np.float32]) -> NDArray[np.float32]:
        return planes.compress_states(
            self._compute_state_plane(picture), picture.shape[1], self.floor, self.half
        )

    def compute_state(self, rgb_image: FloatArray) -> FloatArray:
        """Return the steady state of the layer for `rgb_image`."""
        return planes.strip_margins(self._compute_state_plane(rgb_image), rgb_image.shape[1]).copy()

    def with_templates(self, *templates: Template) -> LearnedModel:
        """Return a copy with `templates`, shifting `floor` so that a blank image has no edges."""
        other = replace(self, templates=templates)
        return replace(other, floor=self.floor + other.blank_state - self.blank_state)

    def without_feedback(self) -> LearnedModel:
        """Return a copy with A and A2 set to zero, which needs no feedback steps."""
        first, *others = self.templates
        return self.with_templates(first.replace(A=0, A2=None), *others)

    @property
    def blank_state(self) -> float:
        """The state of every cell for a black image."""
        return float(self.compute_state(np.zeros((1, 1, 3), np.float32))[0, 0])

    def save(self, path: StrPath) -> None:
        """Write the model to `path` as versioned JSON, which `cenn edges --model` reads."""
        pairs = zip(self.channels, self.templates, strict=True)
        document = {
            "format": FORMAT,
            "version": VERSION,
            **{name: getattr(self, name) for name in ("description", "floor", "half", "threshold")},
            "channels": [
                {**channel._asdict(), "template": to_fields(template)}
                for channel, template in pairs
            ],
        }
        with atomic_path(path) as temporary:
            temporary.write_text(format_json(document) + "\n", encoding="utf-8")

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> LearnedModel:  # type: ignore[explicit-any]
        """Build a model from `document`, the parsed JSON that `save` wrote."""
        validate_format(document, FORMAT, VERSION, "a learned edge model")
        try:
            entries = document["channels"]
            return cls(
                tuple(Channel(entry["colour"], entry["diffusion"]) for entry in entries),
                tuple(cast(Template, from_fields(entry["template"])) for entry in entries),
                **{name: document[name] for name in ("floor", "half", "threshold")},
                description=document.get("description", ""),
            )
        except KeyError as error:
            raise CennError(f"The required field {error} is missing.") from None
        except (TypeError, OverflowError) as error:
            raise CennError(f"A model field has a value of the wrong type: {error}.") from None

    @cached_property
    def _has_feedback(self) -> bool:
        return bool(self._weights[0].any())

    @cached_property
    def _weights(self) -> tuple[FloatArray, list[FloatArray]]:
        first = self.templates[0]
        controls = [planes.pack_weights(template.B, template.B2) for template in self.templates]
        return planes.pack_weights(first.A, first.A2), controls

    def _compute_state_plane(self, rgb_image: FloatArray) -> FloatArray:
        (height, width, _), (feedback, controls) = rgb_image.shape, self._weights
        drive, *scratch_planes = planes.get_scratch_planes(len(COLOURS) + 2, height, width)
        total = np.full_like(drive[:1], sum(template.z for template in self.templates))
        for plane, weights in zip(
            _iter_diffused_planes(rgb_image, self.channels, scratch_planes), controls, strict=True
        ):
            planes.add_template(plane, width, weights, total, math.inf, drive)
            total = drive
        if not self._has_feedback:
            return drive
        output, next_output, *_ = scratch_planes
        # The first step, from a state of 0.
        np.clip(drive, -1, 1, out=output)
        # The last step leaves the state unclipped.
        for limit in [1.0] * (FEEDBACK_STEP_COUNT - 2) + [math.inf]:
            planes.add_template(output, width, feedback, drive, limit, next_output)
            output, next_output = next_output, output
        return output


def load_learned_model(path: Path) -> LearnedModel | None:
    """Load the model in `path`, or return None if the file does not declare `FORMAT`."""
    try:
        document = json.loads(path.read_bytes()) if path.stat().st_size <= MAX_FILE_BYTES else None
    except ValueError, RecursionError:
        return None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        return None
    try:
        return LearnedModel.from_document(document)
    except CennError as error:
        raise CennError(f"{path}: {error}") from None


def compute_channel_cells(rgb_image: FloatArray, channels: Sequence[Channel]) -> FloatArray:
    """Compute the layer inputs for `rgb_image`, with shape (len(channels), H, W)."""
    height, width, _ = rgb_image.shape
    scratch_planes = list(planes.get_scratch_planes(len(COLOURS) + 1, height, width))
    return np.array(
        [
            planes.strip_margins(plane, width).copy()
            for plane in _iter_diffused_planes(rgb_image, channels, scratch_planes)
        ]
    )


def validate_channels(pairs: Iterable[tuple[str, int]]) -> tuple[Channel, ...]:
    """Validate `pairs` of a colour and a diffusion step count, and return them as channels."""
    try:
        channels = [Channel(*pair) for pair in pairs]
    except TypeError:
        raise CennError(
            f"channels must be pairs of a colour and a diffusion step count, but got {pairs!r:.80}."
        ) from None
    validate_integer("The number of channels", len(channels), maximum=MAX_CHANNELS)
    for colour, step_count in channels:
        validate_choice("colour", colour, COLOURS)
        validate_integer("diffusion", step_count, minimum=0, maximum=MAX_DIFFUSION)
    if any(step_count < 0 for _, step_count in iter_diffusion_increments(channels)):
        raise CennError(
            "channels of the same colour must be sorted by increasing diffusion, "
            f"but got {[tuple(channel) for channel in channels]}."
        )
    return tuple(Channel(colour, int(step_count)) for colour, step_count in channels)


def _validate_template(template: object, index: int) -> None:
    arrays = [getattr(template, name, None) for name in ("A", "B", "A2", "B2")]
    if not (
        isinstance(template, Template)
        and all(array is None or array.shape in ((3,) * 2, (3,) * 4) for array in arrays)
        and (template.initial, template.boundary, template.output) == (0, "zero_flux", "saturation")
        and (template.duration, template.nonlinear, template.added_fields) == (None, (), [])
    ):
        raise CennError(
            f"The template of channel {index} must be a 3×3 Template with initial=0, "
            "boundary='zero_flux', output='saturation', and no duration, nonlinear terms, C, tau, "
            "delay, dt or method."
        )
    gain = np.abs(template.A).sum() + (0 if template.A2 is None else 2 * np.abs(template.A2).sum())
    max_gain = MAX_FEEDBACK_GAIN if index == 0 else 0
    if gain > max_gain * (1 + 1e-9):
        raise CennError(
            f"The feedback gain of channel {index} must be at most {max_gain}, but got {gain:g}. "
            "Only the first channel may have feedback."
        )


def iter_diffusion_increments(channels: Sequence[Channel]) -> Iterator[tuple[str, int]]:
    """Yield each channel's colour, and its diffusion steps since the last one of that colour."""
    applied_steps: dict[str, int] = {}
    for colour, step_count in channels:
        yield colour, step_count - applied_steps.get(colour, 0)
        applied_steps[colour] = step_count


def _iter_diffused_planes(
    rgb_image: FloatArray, channels: Sequence[Channel], scratch_planes: list[FloatArray]
) -> Iterator[FloatArray]:
    """Yield the plane of each of `channels`, valid until the next one is requested.

    `scratch_planes` holds one plane per colour and one temporary plane.
    """
    *colours, temporary = scratch_planes
    planes.convert_to_opponent_colours(rgb_image, *colours)
    latest = dict(zip(COLOURS, colours, strict=True))
    for colour, step_count in iter_diffusion_increments(channels):
        if step_count:
            planes.smooth_plane(
                latest[colour], rgb_image.shape[1], compute_diffusion_taps(step_count), temporary
            )
            latest[colour], temporary = temporary, latest[colour]
        yield latest[colour]


@cache
def compute_diffusion_taps(step_count: int) -> FloatArray:
    """Return one half of the binomial filter that equals `step_count` steps of `DIFFUSION`.

    `DIFFUSION` is linear and separable, so its steps compose into one filter along each axis.
    """
    taps = np.array(
        [
            math.comb(2 * step_count, step_count + distance) / 4**step_count
            for distance in range(step_count + 1)
        ]
    )
    taps = taps[taps > 1e-5]
    return (taps / (2 * taps.sum() - taps[0])).astype(np.float32)
