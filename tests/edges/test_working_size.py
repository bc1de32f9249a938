"""Edge detection in large images at a reduced working size."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.morphology import thin

import cenn
from cenn.edges import load_model, model_names, trace_edges
from cenn.edges.working_size import compute_working_shape
from cenn.kernels.edges.downsampling import downsample_image
from tests.edges.shapes import (
    SAMPLE_DIRECTORY,
    ShiftedGradientModel,
    compute_radii,
    count_regions,
    get_component_sizes,
    make_disc,
)

SHAPE, RADIUS = (600, 600), 200  # six times the working size of `ShiftedGradientModel`


@pytest.fixture(scope="module")
def disc_image():
    return make_disc(SHAPE, RADIUS)


@pytest.mark.parametrize(
    ("shape", "size", "expected"),
    [
        ((480, 640), None, (480, 640)),  # Below MIN_DOWNSAMPLING_FACTOR.
        ((3000, 6000), None, (300, 600)),
        ((3000, 30000), None, (300, 3000)),  # Above MAX_ASPECT_RATIO.
        ((40, 100_000), None, (40, 100_000)),
        ((16000, 16000), None, (16000, 16000)),  # Above MAX_PIXELS.
        ((3000, 6000), "full", (3000, 6000)),
        ((3000, 6000), 512, (256, 512)),
        ((200, 100), 512, (512, 256)),
        ((2, 6000), 512, (1, 512)),
    ],
)
def test_working_shape_matches_expected(shape, size, expected):
    assert compute_working_shape(shape, size, 180_000 if shape[0] != 480 else 200_000) == expected


@pytest.mark.parametrize("min_alpha", [255, 254])
def test_opaque_alpha_channel_does_not_change_result(min_alpha):
    image = np.array(Image.open(SAMPLE_DIRECTORY / "cat.jpg").resize((900, 700)))
    image[0, 0], alpha = 255, np.full((700, 900), 255, np.uint8)
    alpha[0, 0] = min_alpha
    assert np.array_equal(cenn.detect_edges(np.dstack([image, alpha])), cenn.detect_edges(image))


def test_only_multilayer_has_working_size():
    downsampling_models = [
        name for name in model_names() if getattr(load_model(name), "working_pixels", 0)
    ]
    assert downsampling_models == ["multilayer"]


@given(*[st.integers(1, 24)] * 4, st.sampled_from([1, 3]))
def test_downsample_image_computes_area_mean(height, width, max_rows, max_columns, channels):
    rows, columns = min(height, max_rows), min(width, max_columns)
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    fine = ((pixels.clip(50, 200) - 50) / 150).repeat(rows, 0).repeat(columns, 1)
    means = fine.reshape(rows, height, columns, width, channels).mean(axis=(1, 3))
    downsampled = downsample_image(pixels, (50, 200), (rows, columns))
    np.testing.assert_allclose(downsampled, np.broadcast_to(means, downsampled.shape), atol=1 / 256)


@pytest.mark.parametrize(("width", "expected"), [(None, 6), (2.5, 2.5), (12, 12)])
def test_line_lies_on_full_size_edge_with_requested_width(disc_image, width, expected):
    edges = cenn.detect_edges(disc_image, ShiftedGradientModel(), width=width)
    edge_distance = abs(compute_radii(SHAPE) - RADIUS)
    assert not edges[edge_distance > expected / 2 + 1].any()
    interior_strength = edges[edge_distance < expected / 2 - 1]
    assert interior_strength.min() > 0.8 * interior_strength.max()
    assert edges.sum() / interior_strength.mean() / (2 * np.pi * RADIUS) == pytest.approx(
        expected, rel=0.05
    )


def test_hairline_is_closed_and_one_pixel_wide(disc_image):
    lines = cenn.detect_edges(disc_image, ShiftedGradientModel(), binary=True, width=1)
    assert (count_regions(lines), len(get_component_sizes(lines))) == (2, 1)
    assert np.count_nonzero(lines != thin(lines)) <= 1  # One pixel may differ at the start point.
    assert abs(compute_radii(SHAPE)[lines > 0] - RADIUS).max() < 1


def test_large_disc_is_traced_within_half_pixel():
    (curve,) = trace_edges(make_disc((1800, 2400), 500))
    assert abs(compute_radii((1800, 2400), curve) - 500).max() < 0.5


@pytest.mark.parametrize("width", [None, 1])
def test_straight_edge_has_constant_columns_and_reaches_border(width):
    step = np.zeros((500, 500), np.uint8)
    step[:, 252:] = 255
    lines = cenn.detect_edges(step, ShiftedGradientModel(), binary=True, width=width)
    assert (lines[2:-2] == lines[250]).all()
    assert lines[250].sum() == (width or 5)
    assert count_regions(lines) == 2


def test_soft_map_equals_upsampled_working_size_map(disc_image):
    small = np.float32(disc_image.reshape(100, 6, 100, 6).mean(axis=(1, 3)) / 255)
    soft = Image.fromarray(cenn.detect_edges(small, ShiftedGradientModel(), thin=False))
    expected = soft.resize(SHAPE, Image.Resampling.BILINEAR)
    np.testing.assert_allclose(
        cenn.detect_edges(disc_image, ShiftedGradientModel(), thin=False), expected, atol=1e-4
    )


@pytest.mark.parametrize("encoding", ["12 bits", "range", "rgb", "alpha"])
def test_result_is_independent_of_pixel_encoding(disc_image, encoding):
    opaque = np.full_like(disc_image, 255)
    image, options = {
        "12 bits": (np.uint16(disc_image * (4095 / 255) + 0.5), {}),
        "range": (disc_image.astype(np.uint16) + 1000, {"range": (1000, 1255)}),
        "rgb": (np.dstack([disc_image] * 3), {}),
        "alpha": (np.dstack([disc_image, opaque]), {}),
    }[encoding]
    value_range = "auto" if encoding == "12 bits" else None  # 12 bits in 16 are stretched.
    expected = cenn.detect_edges(disc_image, ShiftedGradientModel(), range=value_range)
    np.testing.assert_allclose(
        cenn.detect_edges(image, ShiftedGradientModel(), **options), expected, atol=0.02
    )


@pytest.mark.parametrize("transform", [np.rot90, np.fliplr, np.flip])
def test_rotated_view_matches_contiguous_copy(transform):
    view = transform(cenn.read_image(SAMPLE_DIRECTORY / "coffee.jpg"))
    assert np.array_equal(
        *(cenn.detect_edges(image, ShiftedGradientModel()) for image in (view, view.copy()))
    )


@pytest.mark.parametrize("options", [{}, {"thin": False}, {"size": 777, "binary": True}])
def test_result_is_independent_of_dask_and_worker_count(disc_image, options):
    da = pytest.importorskip("dask.array")
    lazy = cenn.detect_edges(
        da.from_array(np.dstack([disc_image] * 3), (170, 250, 1)), ShiftedGradientModel(), **options
    )
    assert lazy.chunksize == (170, 250)
    for workers in 1, 3:
        edges = cenn.detect_edges(disc_image, ShiftedGradientModel(), workers=workers, **options)
        assert np.array_equal(lazy.compute(), edges)


def test_oversized_dask_array_is_never_loaded_into_memory():
    da = pytest.importorskip("dask.array")
    slide = da.zeros((16000, 16000), dtype=np.uint8, chunks=2048)
    assert max(cenn.detect_edges(slide).chunksize) < 4096
    for operation in trace_edges, lambda image: cenn.detect_edges(image, size=512):
        with pytest.raises(cenn.CennError, match="250 megapixels"):
            operation(slide)


def test_cli_reports_downsampling_and_matches_python_api(cli, tmp_path, disc_image):
    source, target = tmp_path / "disc.png", tmp_path / "out.png"
    cenn.write_image(source, disc_image)
    command = "edges", source, "-o", target, "--overwrite", "--model", "second-order"
    assert "downsampled" not in cli(*command, "--size", "full").err
    assert "1 downsampled" in cli(*command, "--size", 150, "--width", 7, "--invert").err
    expected = 255 * (1 - cenn.detect_edges(disc_image, "second-order", size=150, width=7))
    np.testing.assert_allclose(cenn.read_image(target), expected, atol=0.51)
    assert "size must be" in cli(*command, "--size", "50%").err
