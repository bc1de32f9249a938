from pathlib import Path

import dask.array as da
import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from scipy import ndimage

import cenn
from cenn.edges import load_model
from cenn.images import tiles
from cenn.network import Network, Stage, load_network, save_network, transform_image
from cenn.network.pixel_mapping import PixelMapping
from deep.cellular.architecture import Architecture
from deep.export import to_onnx

LUMA_WEIGHTS = [0.299, 0.587, 0.114]


def make_model(input_count=1, output_count=1, dtypes=("uint8", "uint8"), white=255, scale=1.0):
    """Return a two-scale image model with a random correction, multiplied by `scale`."""
    inputs, outputs = 4 * input_count, 4 * output_count
    architecture = Architecture({1: (8, (1,)), 2: (8, (1,))}, {1: (8, (1,))}, inputs, outputs)
    *stages, last = architecture.make_network(np.eye(9 * inputs)).stages
    B = np.random.default_rng(0).normal(0, 0.1, last.template.B.shape)
    last = last.replace(template=last.template.replace(B=B, z=B.sum((0, 1, 2)) - 1))
    mapping = PixelMapping(*dtypes, (0, white), correction_scale=scale * white / 10)
    return Network([*stages, last], pixel_mapping=mapping)


def make_swap_model():
    """Return a model that adds to each pixel a quarter of its horizontal neighbour in the block."""
    B = np.eye(4)[[1, 0, 3, 2]].reshape(1, 1, 4, 4)
    # The input cells are 1 - 2u, so the network's output, x + 1, is u.
    stage = Stage("swap", cenn.LayeredTemplate(None, -B / 2, [-0.5] * 4, -1.0), "picture")
    return Network([stage], pixel_mapping=PixelMapping("uint8", "uint16", (0, 200), 2, 7, 50))


def test_version3_file_matches_closed_form(rng):
    path = Path(__file__).parents[1] / "files/version3/network.safetensors"
    image = 4 * rng.integers(64, size=(5, 6), dtype=np.uint8)
    expected = 2.0 * image + 7 + image[:, [1, 0, 3, 2, 5, 4]] / 4
    assert load_network(path) == make_swap_model()
    np.testing.assert_array_equal(
        transform_image(image, path), expected.astype(np.uint16), strict=True
    )


def test_save_network_writes_oldest_version_that_holds_network(tmp_path):
    edge_model, image_model, path = (
        load_model("fine"),
        make_swap_model(),
        tmp_path / "a.safetensors",
    )
    for network, version in [
        (edge_model, "2"),
        (edge_model.replace(region_threshold=0.4), "3"),
        (image_model, "3"),
        (image_model.replace(pixel_mapping=None), "3"),
    ]:
        save_network(network, path)
        with safe_open(path, "numpy") as file:
            assert file.metadata()["version"] == version
        assert load_network(path) == network


@given(
    st.sampled_from(["uint8", "uint16", "int16", "int32", "float32", "float64"]),
    st.integers(1, 9),
    st.integers(1, 9),
)
def test_zero_correction_returns_stored_values_exactly(dtype, height, width):
    low, high = (-1e6, 1e6) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    image = np.random.default_rng(0).uniform(low, high, (height, width)).astype(dtype)
    network = make_model(dtypes=(dtype, dtype), white=100, scale=0)
    np.testing.assert_array_equal(transform_image(image, network), image, strict=True)


@pytest.mark.parametrize("channel_counts", [(1, 1), (1, 3), (3, 1), (3, 3)])
def test_tiles_chunks_and_onnx_match_whole_image(channel_counts, rng, monkeypatch):
    network = make_model(*channel_counts, ("uint16", "float32"), white=4000)
    image = rng.integers(4000, size=(131, 75, channel_counts[0]), dtype=np.uint16)
    expected = transform_image(image, network)
    assert expected.shape == (131, 75, 3)[: 2 + (channel_counts[1] == 3)]
    assert (
        abs(
            expected
            - transform_image(image, make_model(*channel_counts, ("uint16", "float32"), 4000, 0))
        ).mean()
        > 20
    )

    batch = np.float32(image / 65535).transpose(2, 0, 1)[None]
    for shape in None, (131, 75):
        session = onnxruntime.InferenceSession(to_onnx(network, shape).SerializeToString())
        exported = session.run(["result"], {"image": batch})[0][0].transpose(1, 2, 0).squeeze()
        np.testing.assert_allclose(exported, expected, atol=0.02)

    monkeypatch.setattr(tiles, "TILE_SIZES", (30,))
    np.testing.assert_allclose(transform_image(image, network), expected, atol=0.02)
    chunked = transform_image(da.from_array(image, chunks=(50, 40, 1)), network)
    assert (chunked.shape, chunked.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(chunked.compute(), transform_image(image, network))


def test_channel_count_of_image_is_adapted_to_model(rng):
    colour = rng.random((12, 10, 3), np.float32)
    grey, options = np.float32(colour @ LUMA_WEIGHTS), {"dtypes": ("float32",) * 2, "white": 1}
    network = make_model(1, 1, **options)
    channels = [transform_image(colour[..., index], network) for index in range(3)]
    np.testing.assert_array_equal(transform_image(colour, network), np.dstack(channels))
    network = make_model(1, 3, **options)
    expected = transform_image(grey, network)
    np.testing.assert_allclose(transform_image(colour, network), expected, atol=1e-5)
    network = make_model(3, 3, **options)
    expected = transform_image(np.dstack([grey] * 3), network) @ LUMA_WEIGHTS
    np.testing.assert_allclose(transform_image(grey, network), expected, atol=1e-5)


def test_other_dtype_is_scaled_by_its_white_value(rng):
    image, network = rng.integers(256, size=(8, 8), dtype=np.uint8), make_model()
    expected = transform_image(image, network)
    for converted in image / 255, image * np.uint16(257):
        np.testing.assert_allclose(transform_image(converted, network), expected, atol=1)
    with pytest.raises(cenn.CennError, match=r"trained on uint8.*Convert image to uint8"):
        transform_image(image.astype(float), network)


def test_nan_stays_in_its_pixel(rng):
    image = ndimage.gaussian_filter(rng.random((20, 20), np.float32), 2)
    image[5, 7] = np.nan
    result = transform_image(image, make_model(dtypes=("float32",) * 2, white=1))
    np.testing.assert_array_equal(np.isnan(result), np.isnan(image))


def test_wrong_type_of_model_names_right_function():
    image = np.zeros((8, 8), np.uint8)
    with pytest.raises(cenn.UsageError, match="detect_edges"):
        transform_image(image, load_model("fine"))
    with pytest.raises(cenn.UsageError, match="transform_image"):
        cenn.detect_edges(image, make_model())


@pytest.mark.parametrize(
    "arguments",
    [("bool", "uint8", (0, 1)), ("uint8", "uint8", (1, 1)), ("uint8", "uint8", (0, 1), np.nan)],
)
def test_invalid_pixel_mapping_is_refused(arguments):
    with pytest.raises(cenn.CennError, match="pixel mapping"):
        PixelMapping(*arguments)
