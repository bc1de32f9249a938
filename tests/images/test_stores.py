import io
import json
import re

import numpy as np
import pytest
import tifffile
from PIL import Image

from cenn import CennError, read_image, to_cells, to_image
from cenn.images import Metadata, Pictures, read_pages, read_stored, write_image

da = pytest.importorskip("dask.array")
zarr = pytest.importorskip("zarr")

from cenn.images import stores  # noqa: E402
from cenn.images.chunked.blocks import is_marked_as_cells  # noqa: E402


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(stores, "BLOCK_SIZE", 512)
    monkeypatch.setattr(stores, "ZARR_CHUNK_SIZE", 256)


@pytest.fixture
def rgb(rng):
    return rng.integers(0, 256, (530, 1100, 3), np.uint8)


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (lambda rgb: rgb, {"compression": "jpeg"}),
        (lambda rgb: rgb[..., 0], {"compression": "lzw", "predictor": True}),
        (lambda rgb: rgb[..., 0] > 99, {"photometric": "miniswhite"}),
        (lambda rgb: rgb.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
        (lambda rgb: rgb * np.uint16(257), {"byteorder": ">"}),
        (lambda rgb: rgb[..., [0, 1, 2, 0]], {"extratags": [(274, "H", 1, 6)]}),
    ],
)
def test_lazy_tiff_equals_eager_read(tmp_path, rgb, transform, options):
    tifffile.imwrite(tmp_path / "a.tif", transform(rgb), tile=(240, 112), **options)
    image = read_image(tmp_path / "a.tif", lazy=True)
    assert image.npartitions == 6
    assert np.array_equal(image.compute(), read_image(tmp_path / "a.tif"))


@pytest.mark.parametrize("version", [2, 3])
def test_read_image_opens_zarr_arrays_and_ome_groups(tmp_path, rgb, version):
    zarr.create_array(tmp_path / "a.zarr", data=rgb, chunks=(300, 200, 1), zarr_format=version)
    scales = {
        "multiscales": [{"axes": [{"name": a} for a in "tczyx"], "datasets": [{"path": "0"}]}]
    }
    attributes = {"ome": scales} if version == 3 else scales
    group = zarr.create_group(tmp_path / "b.zarr", zarr_format=version, attributes=attributes)
    group.create_array("0", data=rgb.transpose(2, 0, 1)[None, :, None])
    for name in ("a.zarr", "b.zarr"):
        assert np.array_equal(read_image(tmp_path / name, lazy=True).compute(), rgb)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (9, 9, 9)}, "channels"),
        ({"shape": (2, 9, 9, 3)}, "one image"),
        ({"shape": (10**6, 10**6)}, "gigapixels"),
        ({"shape": (10**5, 10**5), "chunks": (10**5, 10**5)}, "chunks"),
    ],
)
def test_invalid_zarr_shape_is_rejected(tmp_path, options, message):
    zarr.create_array(tmp_path / "a.zarr", dtype="uint8", **options)
    (tmp_path / "a.zarr/c/0").mkdir(parents=True)
    (tmp_path / "a.zarr/c/0/0").touch()
    with pytest.raises(CennError, match=message):
        read_image(tmp_path / "a.zarr", lazy=True)


@pytest.mark.parametrize(
    "codecs", [{"filters": [{"id": "pickle"}]}, {"compressor": {"id": "pickle"}}]
)
def test_zarr_with_pickle_codec_is_rejected(tmp_path, codecs):
    zarr.create_array(tmp_path / "a.zarr", shape=(9, 9), dtype="uint8", zarr_format=2)
    metadata_path = tmp_path / "a.zarr/.zarray"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | codecs))
    with pytest.raises(CennError, match=r"use the pickle codec|'pickle'"):
        read_image(tmp_path / "a.zarr", lazy=True)


def test_written_stores_are_readable_by_other_libraries(tmp_path, rgb):
    grey = rgb[..., 0]
    for image in (da.from_array(grey, (77, 301)), grey, grey[:1, :3]):  # Each overwrites the last.
        write_image(tmp_path / "a.tif", image)
        write_image(tmp_path / "a.zarr", image)
        with Image.open(tmp_path / "a.tif") as written:
            assert np.array_equal(written, np.asarray(image))
        assert np.array_equal(zarr.open_array(tmp_path / "a.zarr")[:], np.asarray(image))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tif", "a.zarr"]


@pytest.mark.parametrize("name", ["out.zarr", "out.tiff"])
def test_truncated_tile_error_names_source_and_leaves_no_output(tmp_path, rgb, name):
    source = tmp_path / "truncated.tif"
    tifffile.imwrite(source, rgb[..., 0], tile=(64, 64), compression="zlib")
    source.write_bytes(source.read_bytes()[:-9000])
    with pytest.raises(CennError, match=r"truncated\.tif.*damaged"):
        write_image(tmp_path / name, read_image(source, lazy=True))
    assert list(tmp_path.iterdir()) == [source]


def test_cell_conversions_are_lazy(rgb):
    image = to_image(to_cells(da.from_array(rgb, (300, 400, 2))))
    assert isinstance(image, da.Array)
    assert np.array_equal(image.compute(), to_image(to_cells(rgb)))


def write_ome_image(store, data, axes, **extra_attributes):
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in axes]
    attributes = {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}], **extra_attributes}
    zarr.create_group(store, zarr_format=2, attributes=attributes).create_array("0", data=data)


@pytest.mark.parametrize(
    ("shape", "axes", "extra_attributes"),
    [
        ((2,), "cyx", {}),
        ((4,), [{"name": "stain", "type": "channel"}, "row", "column"], {}),
        ((3,), "cyx", {"omero": {"channels": [{"label": name} for name in ("DAPI", "a", "b")]}}),
        ((2, 1, 3), "tczyx", {}),
        ((), ["row", "column"], {}),
    ],
)
def test_ome_channels_and_planes_are_pages(tmp_path, rng, shape, axes, extra_attributes):
    data = rng.integers(0, 256, (*shape, 5, 6), np.uint8)
    write_ome_image(tmp_path / "a.zarr", data, axes, **extra_attributes)
    for lazy in (False, True):
        pages = [np.asarray(page) for page in read_pages(tmp_path / "a.zarr", lazy=lazy)]
        assert np.array_equal(pages, data.reshape(-1, 5, 6))


@pytest.mark.parametrize(
    ("groups", "images"),
    [
        ({"": {"bioformats2raw.layout": 3}, "OME": {}}, ["2", "10"]),
        (
            {
                "": {"plate": {"wells": [{"path": "A/1"}]}},
                "A": {},
                "A/1": {"well": {"images": [{"path": "0"}, {"path": "1"}]}},
            },
            ["A/1/0", "A/1/1"],
        ),
    ],
)
def test_ome_collection_yields_every_image(tmp_path, groups, images):
    for name, attributes in groups.items():
        zarr.create_group(tmp_path / "a.zarr" / name, zarr_format=2, attributes=attributes)
    for value, name in enumerate(images):
        write_ome_image(tmp_path / "a.zarr" / name, np.full((5, 6), value, np.uint8), "yx")
    assert [page.max() for page in read_pages(tmp_path / "a.zarr")] == [0, 1]


def test_cells_mark_is_cleared_by_modification(rgb):
    cells = to_cells(da.from_array(rgb))
    assert is_marked_as_cells(cells)
    assert not is_marked_as_cells(2 * cells)
    cells[0, 0] = 5
    assert not is_marked_as_cells(cells)


def test_zarr_without_chunks_is_rejected(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(9, 9), dtype="uint8")
    (tmp_path / "a.zarr/c/0").mkdir(parents=True)  # An interrupted copy leaves the directories.
    with pytest.raises(CennError, match="no chunk was found"):
        read_image(tmp_path / "a.zarr")


def test_nested_chunks_are_read_without_declared_separator(tmp_path, rgb):
    encoding = {"name": "v2", "separator": "/"}
    zarr.create_array(tmp_path / "a.zarr", data=rgb, zarr_format=2, chunk_key_encoding=encoding)
    metadata = json.loads((tmp_path / "a.zarr/.zarray").read_text())
    del metadata["dimension_separator"]
    (tmp_path / "a.zarr/.zarray").write_text(json.dumps(metadata))
    assert np.array_equal(read_image(tmp_path / "a.zarr", lazy=True).compute(), rgb)


def test_dimension_names_identify_axes(tmp_path, rgb):
    planes = rgb.transpose(2, 0, 1)
    zarr.create_array(tmp_path / "c.zarr", data=planes, dimension_names=["c", "y", "x"])
    zarr.create_array(tmp_path / "z.zarr", data=planes, dimension_names=["z", "y", "x"])
    assert np.array_equal(read_image(tmp_path / "c.zarr"), rgb)
    assert np.array_equal(list(read_pages(tmp_path / "z.zarr")), planes)


def test_ome_scale_and_channel_reach_pages_and_written_zarr(tmp_path):
    axes = [{"name": "c"}, *({"name": name, "unit": "micrometer"} for name in "yx")]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 2, 0.5]}]}
    multiscales = [{"axes": axes, "datasets": [level]}]
    write_ome_image(tmp_path / "a.zarr", np.ones((2, 5, 6), np.uint8), "", multiscales=multiscales)
    first, second = Pictures(tmp_path / "a.zarr").iter_pages()
    assert (first.channel, second.channel) == (0, 1)
    write_image(tmp_path / "b.zarr", first.pixels, first.metadata)
    assert read_stored(tmp_path / "b.zarr").metadata.resolution == pytest.approx((2000, 500))


@pytest.mark.parametrize("name", ["a.tif", "a.zarr"])
def test_chunked_colour_round_trips(tmp_path, rgb, name):
    write_image(tmp_path / name, da.from_array(rgb, (300, 400, 1)), Metadata((4, 8)))
    page = read_stored(tmp_path / name)
    assert np.array_equal(page.pixels, rgb)
    assert page.metadata.resolution == pytest.approx((4, 8))


def test_lazy_pages_select_bands_and_mask_missing_pixels(tmp_path, rng):
    bands = rng.random((40, 50, 6), np.float32)
    bands[:9, :, 4] = np.nan
    options = {"photometric": "minisblack", "planarconfig": "contig", "tile": (16, 16)}
    tifffile.imwrite(tmp_path / "a.tif", bands, **options)
    pictures = Pictures(tmp_path / "a.tif", range=(0, 1), channels=[5, 4, 0], lazy=True)
    (page,) = pictures.iter_pages()
    assert np.array_equal(page.pixels.compute()[9:], bands[9:, :, [5, 4, 0]])
    assert np.array_equal(page.missing.compute(), np.isnan(bands[..., 4]))


def test_lazy_ndpi_equals_its_jpeg(tmp_path, rgb):
    buffer = io.BytesIO()
    Image.fromarray(rgb[:64, :128]).save(buffer, "JPEG", subsampling=0, restart_marker_blocks=4)
    write_ndpi(tmp_path / "a.tif", buffer.getvalue(), 64, 128)
    image = read_image(tmp_path / "a.tif", lazy=True)
    assert np.array_equal(image.compute(), Image.open(buffer))


def write_ndpi(path, jpeg, height, width):
    """Write `jpeg` as one strip, with the tags that list the offsets of its restart intervals."""
    scan_start = jpeg.index(b"\xff\xda") + 14
    starts = [scan_start, *(match.end() for match in re.finditer(rb"\xff[\xd0-\xd7]", jpeg))]
    tags = [(271, "s", 0, "Hamamatsu"), (65420, "I", 1, 1), (65421, "f", 1, 20)]
    options = {"compression": "jpeg", "subsampling": (1, 1), "rowsperstrip": height}
    tifffile.imwrite(
        path,
        iter([jpeg]),
        shape=(height, width, 3),
        dtype=np.uint8,
        extratags=[*tags, (65426, "I", len(starts), starts)],
        metadata=None,
        **options,
    )
