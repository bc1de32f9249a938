from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import cenn
from cenn.edges import load_model
from cenn.edges.registry import MODEL_DIRECTORY
from tests.network import reference

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "datasets" / "samples"


@pytest.fixture(scope="module")
def sample_image():
    return cenn.read_image(SAMPLE_DIRECTORY / "astronaut.jpg")[:256, 96:352]


def detect_lines(image):
    return cenn.detect_edges(image, "multilayer", binary=True) > 0


def compute_matched_fraction(detected, expected):
    return (ndimage.distance_transform_edt(~expected)[detected] <= 3).mean()


@pytest.mark.parametrize("name", ["multilayer", "fine"])
def test_model_file_is_under_8_mb(name):
    assert (MODEL_DIRECTORY / f"{name}.safetensors").stat().st_size < 8_000_000


@pytest.mark.parametrize("name", ["multilayer", "fine"])
def test_model_strength_matches_reference(sample_image, name):
    network, rgb_image = load_model(name), np.float32(sample_image[40:75, 50:93] / 255)
    expected = reference.compute_strength(network, rgb_image)
    assert expected.max() > 0.5
    np.testing.assert_allclose(network.strength(rgb_image), expected, atol=1e-3)


def test_multilayer_detects_outline_and_ignores_texture(rng):
    inside = np.hypot(*(np.indices((160, 200)) - np.array([80, 100])[:, None, None])) < 50
    image = np.where(inside[..., None], (170, 110, 60), (70, 110, 60))
    image = (image + rng.integers(-45, 45, (160, 200, 1))).astype(np.uint8)
    outline = inside & ~ndimage.binary_erosion(inside)
    detected = detect_lines(image)
    assert compute_matched_fraction(detected, outline) > 0.95
    assert compute_matched_fraction(outline, detected) > 0.95


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (128, 128, 128), (250, 20, 20)])
@pytest.mark.parametrize("size", [(1, 1), (5, 3), (97, 130)])
def test_multilayer_finds_no_edges_in_uniform_image(colour, size):
    strength = cenn.detect_edges(np.full((*size, 3), colour, np.uint8), "multilayer", thin=False)
    assert strength.shape == size
    assert strength.max() < load_model("multilayer").threshold / 2


def test_multilayer_is_equivariant_to_mirroring(sample_image):
    original, mirrored = (
        cenn.detect_edges(image, "multilayer", thin=False)
        for image in (sample_image, sample_image[:, ::-1])
    )
    np.testing.assert_allclose(mirrored[:, ::-1], original, atol=0.01)


@pytest.mark.parametrize("perturbation", ["grey", "noise"])
def test_multilayer_is_robust_to_greyscale_and_noise(sample_image, perturbation, rng):
    perturbed = (
        sample_image.mean(axis=2)
        if perturbation == "grey"
        else sample_image + rng.normal(0, 10, sample_image.shape)
    )
    original, detected = (
        detect_lines(sample_image),
        detect_lines(perturbed.clip(0, 255).astype(np.uint8)),
    )
    assert compute_matched_fraction(detected, original) > 0.75
    assert compute_matched_fraction(original, detected) > 0.75


def test_multilayer_crop_matches_full_image_beyond_reach():
    network = load_model("multilayer")
    rgb_image = np.float32(cenn.read_image(SAMPLE_DIRECTORY / "coffee.jpg")[100:164] / 255)
    start = 5 * network.alignment
    crop_strength = network.strength(rgb_image[:, start:].copy())[:, network.reach :]
    full_strength = network.strength(rgb_image)[:, start + network.reach :]
    np.testing.assert_allclose(crop_strength, full_strength, atol=1e-4)
