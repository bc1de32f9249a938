"""The PSNR and SSIM of an image model on its validation pairs, and their figure."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from cenn.files.plots import MAX_PLOTTED_IMAGES, plot_image_rows
from cenn.images.pixels import rescale_intensity
from cenn.network import Network, transform_image
from cenn.network.pixel_mapping import convert_channels
from cenn.typing import Image
from deep.cellular.image_examples import ImageExamples, pad_to_minimum


class Quality(NamedTuple):
    """The means over the validation pairs. The peak is the width of the targets' range."""

    psnr: float  # In decibels.
    ssim: float


def measure_quality(examples: ImageExamples, network: Network | None = None) -> Quality:
    """Compare the results of `network` with the validation targets of `examples`.

    Without `network`, compare the inputs themselves, in the targets' channels and units.
    """
    results = compute_results(examples, network)
    similarities = [
        structural_similarity(
            pad_to_minimum(pair.target.astype(float)),
            pad_to_minimum(result.astype(float)),
            data_range=np.ptp(examples.target_range),
            channel_axis=2,
        )
        for pair, result in zip(examples.validation, results, strict=True)
    ]
    return Quality(measure_psnr(examples, results), float(np.mean(similarities)))


def measure_psnr(examples: ImageExamples, results: Sequence[Image]) -> float:
    """Return the mean PSNR of `results` against the validation targets of `examples`."""
    peak = np.ptp(examples.target_range)
    with np.errstate(divide="ignore"):  # An exact result has an infinite PSNR.
        ratios = [
            peak_signal_noise_ratio(
                pair.target.astype(float), result.astype(float), data_range=peak
            )
            for pair, result in zip(examples.validation, results, strict=True)
        ]
    return float(np.mean(ratios))


def compute_results(examples: ImageExamples, network: Network | None) -> list[Image]:
    """Apply `network`, or else the identity, to the validation inputs of `examples`."""
    if network is None:
        return [
            convert_channels(image, target.shape[2]) * examples.identity_gain
            for _, image, target in examples.validation
        ]
    return [np.atleast_3d(transform_image(image, network)) for _, image, _ in examples.validation]


def plot_image_results(examples: ImageExamples, network: Network, path: Path) -> None:
    """Plot the first validation inputs, the results of `network` and the targets to `path`."""
    rows = [
        (
            rescale_intensity(image, examples.input_range),
            rescale_intensity(transform_image(image, network), examples.target_range),
            rescale_intensity(target, examples.target_range),
        )
        for _, image, target in examples.validation[:MAX_PLOTTED_IMAGES]
    ]
    plot_image_rows(path, rows, ("Input", "Result", "Target"))
