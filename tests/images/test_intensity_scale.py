import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, integer_dtypes, unsigned_integer_dtypes
from PIL import Image

from cenn import CennError, detect_edges, read_image, to_cells
from cenn.images import Pictures, find_levels, read_picture, statistics, to_unit_range
from cenn.kernels.runtime.threads import use_workers

ROWS, COLUMNS = np.mgrid[:120, :160]
DISC = np.hypot(ROWS - 60, COLUMNS - 80) < 30


def normalize_image(image, range=None):
    return to_unit_range(find_levels(image, range).apply(image))


@pytest.fixture(scope="module")
def reference_image():
    return read_image("datasets/samples/coffee.jpg")[::2, ::2].astype(int)


@pytest.mark.parametrize(
    ("factor", "offset", "dtype"),
    [
        *((factor, 0, np.uint16) for factor in (1, 4, 16, 64, 256, 257)),
        (4096 / 255, 0, ">u2"),
        (1, 30_000, np.uint16),
        (1, 0, np.int64),
        (2**16, 0, np.uint32),
        (16, -20, np.int16),
        (128, 0, np.int16),
        (257, -32768, np.int16),
        (11, -800, np.int16),
        (1, -128, np.int8),
        *((white / 255, 0, np.float32) for white in (1, 2, 100, 255, 65535, 1e9)),
        (1, 0, np.float16),
        (2 / 255, -1, float),
        (0.01, 290, float),
    ],
)
def test_inferred_range_recovers_rescaled_image(reference_image, factor, offset, dtype):
    image = (reference_image * factor + offset).astype(dtype)
    assert np.abs(normalize_image(image) - reference_image / 255).mean() < 0.01


@pytest.mark.parametrize("shape", [(200, 300), (1500, 1300)])
def test_stretched_range_matches_numpy_percentiles(rng, shape):
    image = rng.normal(5000, 100, shape).astype(np.float32)
    assert find_levels(image).range == pytest.approx(np.percentile(image, [0.1, 99.9]), abs=12)


def test_8_bit_image_and_its_16_bit_copy_are_not_stretched(reference_image):
    image = reference_image.astype(np.uint8)
    assert find_levels(image).apply(image) is image
    assert np.array_equal(normalize_image(image * np.uint16(257)), to_unit_range(image))


@pytest.mark.parametrize("divisor", [3, 12, 40])
def test_faint_image_has_same_edges_as_floats_and_as_bytes(reference_image, divisor):
    faint = (reference_image // divisor + 90).astype(np.uint8)
    expected = detect_edges(faint, "second-order", thin=False)
    assert np.array_equal(detect_edges(faint / 255, "second-order", thin=False), expected)
    assert find_levels(faint / 255 + 1e-4).range == (0, 1)


@given(st.floats(8, 15.97), st.sampled_from([(np.uint16, 1), (np.int32, 2**15), (float, 2**-14)]))
def test_scale_is_continuous_in_brightness(reference_image, log_peak, encoding):
    dtype, unit = encoding
    dim, bright = (
        normalize_image((reference_image[::4, ::4] / 255 * peak * unit).astype(dtype))
        for peak in (2**log_peak, 1.01 * 2**log_peak)
    )
    assert np.abs(dim - bright).max() < 0.04


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_auto_range_stretches_any_dtype(dtype):
    image = (100 + 7 * DISC).astype(dtype) / (255 if dtype == np.float32 else 1)
    assert np.allclose(normalize_image(image.astype(dtype), "auto"), DISC)
    assert np.allclose(to_cells(image.astype(dtype), range="auto"), 1 - 2 * DISC)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--range", "auto"], "100 to 107"),
        (["--range=auto"], "100 to 107"),
        (["--range", "-20", "-1e-3"], "-20 to -0.001"),
        (["--range=0", "200"], "0 to 200"),
    ],
)
def test_range_option_takes_auto_or_two_numbers(cli, tmp_path, arguments, expected):
    Image.fromarray((100 + 7 * DISC).astype(np.uint8)).save(tmp_path / "a.png")
    result = cli("run", "threshold", *arguments, tmp_path / "a.png", "-o", tmp_path / "out")
    assert f"read as {expected}" in result.err


@pytest.mark.parametrize("values", [[], ["5"], ["5", "5"], ["0", "inf"], ["full", "x"]])
def test_invalid_range_option_is_rejected(cli, values):
    result = cli("edges", "a.png", "-o", "out", "--range", *values)
    assert result.status == 2
    assert "--range must be auto, or two finite numbers" in result.err


def test_floats_slightly_outside_range_are_clipped(reference_image):
    image = reference_image / 236 - 0.04
    assert np.allclose(normalize_image(image), image.clip(0, 1))


@pytest.mark.parametrize(
    "region", [np.s_[0, 0], np.s_[5::13, 7::11], np.s_[3:6, 8:11], np.s_[:, 40], np.s_[:, :45]]
)
@pytest.mark.parametrize("value", [0, 40_000, 65_535])
def test_hot_pixels_and_borders_do_not_affect_range(rng, region, value):
    image = (20_000 + 600 * DISC + rng.normal(0, 4, DISC.shape)).astype(np.uint16)
    expected = find_levels(image).range
    image[region] = value
    assert find_levels(image).range == pytest.approx(expected, abs=3)


@pytest.mark.parametrize(
    "levels", [(0, 1), (0, 1, 2), (0, 1, 2, 3, 4, 5), (100, 700, 40_000), (0, 20_000, 20_600)]
)
def test_few_levels_stay_distinct(levels):
    result = normalize_image(np.repeat(np.uint16([levels] * 30), 10, axis=1))
    assert np.diff(result[0, ::10]).min() > 0.19


@pytest.mark.parametrize("profile", [[900], [200, 500, 900, 500, 200]])
def test_spot_in_large_black_image_becomes_white(profile):
    image = np.zeros((1100, 1300), np.uint16)
    image[701, 333 : 333 + len(profile)] = profile
    result = normalize_image(image)
    assert result.max() == 1
    assert np.array_equal(result > 0, image > 0)


@pytest.mark.parametrize(
    "shape", [DISC, ROWS == 60, ROWS == COLUMNS, COLUMNS >= 64, np.hypot(ROWS - 9, COLUMNS - 9) < 3]
)
@pytest.mark.parametrize(("offset", "step", "noise"), [(0, 1, 0), (30_000, 300, 3), (-5000, 90, 1)])
def test_low_contrast_shape_is_stretched(monkeypatch, rng, shape, offset, step, noise):
    monkeypatch.setattr(statistics, "TILE_SIZE", 64)
    result = normalize_image(
        (offset + step * shape + rng.normal(0, noise, shape.shape)).astype(np.int16)
    )
    assert result[shape].mean() - result[~shape].mean() > 0.7


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.float32])
@pytest.mark.parametrize("noise_std", [0, 15])
def test_constant_or_noise_image_has_no_lines(rng, dtype, noise_std):
    image = rng.normal(1000, noise_std, DISC.shape).astype(dtype)
    assert not detect_edges(image, binary=True).any()


@given(
    arrays(
        integer_dtypes() | unsigned_integer_dtypes() | st.sampled_from([np.float16, np.float32]),
        array_shapes(min_dims=2, max_dims=2, max_side=40),
    ).filter(lambda image: (abs(image.astype(float)) < 1e30).all())
)
@pytest.mark.filterwarnings("error")
def test_inferred_scale_is_monotonic(image):
    result = normalize_image(image).ravel()[np.argsort(image, axis=None)]
    assert 0 <= result[0] <= result[-1] <= 1
    assert (np.diff(result) >= 0).all()


@pytest.mark.parametrize("chunks", [37, (120, 50, 1)])
def test_inferred_scale_is_independent_of_chunks_and_workers(monkeypatch, rng, chunks):
    da = pytest.importorskip("dask.array")
    monkeypatch.setattr(statistics, "TILE_SIZE", 64)
    image = np.dstack([rng.normal(7 + 50 * DISC), DISC])
    lazy = da.from_array(image, chunks)
    for worker_count in (1, 3):
        with use_workers(worker_count):
            assert find_levels(lazy) == find_levels(image)
    assert np.array_equal(find_levels(lazy).apply(lazy).compute(), normalize_image(image))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize(("left", "right"), [(255, 255), (235, 250), (0, 0), (0, 255), (128, 255)])
def test_background_contrasts_with_opaque_outline(dtype, left, right):
    colour = np.where(COLUMNS < 80, left, right)
    result = normalize_image(np.dstack([colour, colour, colour, 255 * DISC]).astype(dtype))
    assert np.abs(result[DISC] - result[0, 0]).min() > 0.4 - 1e-6
    assert np.ptp(result[~DISC]) == 0


def test_background_is_white_for_dark_outline():
    inside = np.hypot(ROWS - 60, COLUMNS - 80) < 27
    assert normalize_image(np.dstack([inside, DISC]) * np.uint8(255))[0, 0] == 1


def test_explicit_range_overrides_inference():
    image = np.array([[-5, 100, 150, 300]], np.int16)
    assert normalize_image(image, (100, 200)).tolist() == [[0, 0, 0.5, 1]]
    assert to_cells(image, range=(100, 200)).tolist() == [[1, 1, 0, -1]]


@pytest.mark.parametrize("range", [(5, 5), (9, 1), (0, np.inf), (0, np.nan), 255, "12", (1, 2, 3)])
def test_invalid_range_is_rejected(range):
    for function in (find_levels, to_cells):
        with pytest.raises(CennError, match="two numbers"):
            function(DISC, range=range)


@pytest.mark.parametrize(
    ("image", "message"),
    [(np.where(DISC, np.nan, 1), "nan_to_num"), (np.ma.masked_array(1.0 * DISC, DISC), "filled")],
)
def test_array_with_missing_pixels_is_rejected(image, message):
    for function in (find_levels, to_cells):
        with pytest.raises(CennError, match=message):
            function(image)


@pytest.mark.parametrize("lazy", [False, True])
def test_pages_share_one_range(tmp_path, lazy):
    if lazy:
        pytest.importorskip("dask")
    stack = np.array([COLUMNS, 20 * COLUMNS], np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stack, tile=(64, 64))
    reader = Pictures(tmp_path / "a.tif", lazy=lazy)
    assert np.allclose([np.asarray(page) for page in reader], stack / 3180, atol=0.01)
    assert reader.note.endswith("(stretched to the values)")


@pytest.mark.parametrize(
    "options",
    [
        {"extratags": [(281, "H", 1, 4095)]},
        {"ome": True, "metadata": {"SignificantBits": 12}},
        {"extratags": [(51123, "s", 0, '{"BitDepth": 12}')]},
    ],
)
def test_declared_bit_depth_sets_range(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", DISC * np.uint16(200), **options)
    result, note = read_picture(tmp_path / "a.tif")
    assert result.max() == np.float32(200 / 4095)
    assert "states" in note
    assert read_image(tmp_path / "a.tif").max() == 200
    assert read_picture(tmp_path / "a.tif", range=(0, 400))[0].max() == 0.5
    tifffile.imwrite(
        tmp_path / "a.tif", DISC * np.uint16(12_000), **options
    )  # These values contradict the depth.
    assert to_unit_range(read_picture(tmp_path / "a.tif")[0]).max() == 1


@pytest.mark.parametrize(
    ("fill_value", "dtype"), [(np.nan, "f4"), (-3.4e38, "f4"), (-9999, "f4"), (-32768, "i2")]
)
def test_missing_pixels_in_file_map_to_black(tmp_path, fill_value, dtype):
    heights = np.where(COLUMNS < 20, fill_value, 2000 + 30 * DISC).astype(dtype)
    tags = [(42113, "s", 0, str(fill_value))] if abs(fill_value) < 1e30 else []
    tifffile.imwrite(tmp_path / "a.tif", heights, extratags=tags)
    result, note = read_picture(tmp_path / "a.tif")
    assert np.array_equal(result, DISC)
    assert note.startswith("2000 to 2030")


def test_animation_frames_share_one_background(tmp_path):
    first, second = (
        Image.fromarray(np.dstack([0 * DISC + value, 255 * DISC]).astype(np.uint8))
        for value in (255, 0)
    )
    first.save(tmp_path / "a.png", save_all=True, append_images=[second])
    assert [page[0, 0] for page in Pictures(tmp_path / "a.png")] == [153, 153]
