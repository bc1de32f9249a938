"""The application of an image model as an operation for `cenn.batch`."""

from collections.abc import Mapping
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from cenn.batch import Outcome, OutputType
from cenn.images import Page
from cenn.images.pixels import Pixels
from cenn.network import Network
from cenn.network.image_model import get_channel_counts, get_pixel_mapping, transform_page

PNG_DTYPES = ("uint8", "uint16")


@dataclass(frozen=True)
class RunImageModel:
    """The image model `network`, applied to pages that have their stored values."""

    network: Network

    output_types: ClassVar[tuple[OutputType, ...]] = ("pixels", "values")

    @property
    def settings(self) -> Mapping[str, object]:
        return {"the model": [self.network.stages, self.network.pixel_mapping]}

    @property
    def default_format(self) -> str:
        """The image format that holds the model's results."""
        return "png" if get_pixel_mapping(self.network).output_dtype in PNG_DTYPES else "tiff"

    def __call__(self, page: Page[Pixels], output_type: OutputType) -> Outcome:
        network = self._float_network if output_type == "values" else self.network
        result, notes = transform_page(page, network), []
        input_count, output_count = get_channel_counts(network)
        if page.pixels.ndim == 3 and input_count == 1:
            method = "converted to grey" if output_count == 3 else "processed channel by channel"
            notes.append(f"{method}, because the model was trained on grey")
        if page.pixels.dtype.name != (input_dtype := get_pixel_mapping(network).input_dtype):
            notes.append(f"in {page.pixels.dtype.name}, but the model was trained on {input_dtype}")
        return Outcome(result, notes=tuple(notes))

    @cached_property
    def _float_network(self) -> Network:
        mapping = replace(get_pixel_mapping(self.network), output_dtype="float32")
        return self.network.replace(pixel_mapping=mapping)
