import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat
from scipy.ndimage import gaussian_filter, label
from skimage.draw import disk

from cenn.errors import CennError
from cenn.images.labelled import read_labelled
from cenn.images.masks import MaskOptions, as_annotations, read_truth

ROWS, COLUMNS = np.mgrid[:90, :120]
SLOPED_LINE = np.abs(ROWS - 20 - COLUMNS / 6) < 2
HORIZONTAL_LINE = np.abs(ROWS - 70) < 2
LINES = SLOPED_LINE | HORIZONTAL_LINE
CLASSES = (SLOPED_LINE + 2 * HORIZONTAL_LINE).astype(np.uint8)
BLURRED_LINES = gaussian_filter(LINES * 1.0, 0.6)
PATCH = (ROWS < 14) & (COLUMNS > 100)


def colour_classes(*class_values, dtype=np.uint8):
    return np.array(class_values, dtype)[np.minimum(CLASSES, len(class_values) - 1)]


def blend_colours(background, foreground):
    return np.rint(
        background + BLURRED_LINES[..., None] * np.subtract(foreground, background)
    ).astype(np.uint8)


def add_palette(indices):
    image = Image.fromarray(indices)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0] + [224, 224, 192] * 253)
    return image


@pytest.fixture
def read_dataset(tmp_path):
    def read_dataset(*annotations, suffix=".png", **mask_options):
        for directory in ("images", "ground_truth"):
            (tmp_path / directory).mkdir(exist_ok=True)
        for number, annotation in enumerate(annotations):
            Image.new("L", (120, 90)).save(tmp_path / f"images/{number}.png")
            path = tmp_path / f"ground_truth/{number}_mask{suffix}"
            if isinstance(annotation, dict):
                savemat(path, annotation)
            else:
                (
                    annotation
                    if isinstance(annotation, Image.Image)
                    else Image.fromarray(annotation)
                ).save(path)
        dataset = read_labelled(
            tmp_path / "images", tmp_path / "ground_truth", MaskOptions(**mask_options)
        )
        return dataset, [masks[0] for _, masks in dataset.iter_images_and_masks()]

    return read_dataset


ENCODINGS = {
    "white on black.png": colour_classes(0, 255),
    "one on zero.png": colour_classes(0, 1),
    "dark on white.png": colour_classes(255, 0),
    "one bit.png": ~LINES,
    "two on one.png": colour_classes(1, 2),
    "classes.png": CLASSES,
    "greys.png": colour_classes(0, 100, 255),
    "16-bit classes.tif": colour_classes(0, 500, 1000, dtype=np.uint16),
    "float classes.tif": colour_classes(0, 0.25, 1, dtype=np.float32),
    "blurred floats.tif": BLURRED_LINES.astype(np.float32),
    "palette.png": add_palette(CLASSES),
    "palette.gif": add_palette(CLASSES),
    "palette.tif": add_palette(CLASSES),
    "blue on black.png": colour_classes([0, 0, 0], [0, 0, 255]),
    "yellow on white.png": colour_classes([255, 255, 255], [255, 255, 0]),
    "white on transparent.png": colour_classes([0, 0, 0, 0], [255, 255, 255, 255]),
    "black on transparent.png": colour_classes([0, 0, 0, 0], [0, 0, 0, 255]),
    "translucent colours on transparent.tif": colour_classes(
        [9, 9, 9, 0], [255, 255, 255, 90], [0, 0, 0, 90]
    ),
    "blurred red on transparent.png": blend_colours([0, 0, 0, 0], [255, 0, 0, 255]),
    "blurred red on white.png": blend_colours([255, 255, 255], [255, 0, 0]),
    "white on black.jpg": colour_classes(0, 255),
    "dark on white.jpg": colour_classes(255, 0),
}
REQUIRED_MARKS = {
    "dark on white.png": "dark",
    "dark on white.jpg": "dark",
    "one bit.png": "dark",
    "yellow on white.png": "dark",
    "blurred red on white.png": "dark",
    "greys.png": "all",
    "float classes.tif": "all",
    "blurred floats.tif": "bright",
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_mask_encoding_gives_the_same_foreground(read_dataset, encoding):
    if marks := REQUIRED_MARKS.get(encoding):
        with pytest.raises(CennError, match="--marks"):
            read_dataset(ENCODINGS[encoding], suffix=encoding[-4:])
    dataset, (mask,) = read_dataset(ENCODINGS[encoding], suffix=encoding[-4:], marks=marks)
    assert np.array_equal(mask, LINES)
    assert dataset.has_wide_foreground and dataset.foreground_width == pytest.approx(3.5, abs=0.3)


def test_jpeg_artefacts_are_not_classes(read_dataset):
    line = ROWS == 48
    assert np.array_equal(read_dataset(line * np.uint8(255), suffix=".jpg")[1][0], line)


def test_dark_foreground_is_read_from_mixed_bit_depths_and_blank_files(read_dataset):
    blank, mask_16_bit = (
        np.full((90, 120), 255, np.uint8),
        colour_classes(65535, 0, dtype=np.uint16),
    )
    transparent = colour_classes([0, 0, 0, 0], [0, 0, 0, 255])
    dataset, masks = read_dataset(
        colour_classes(255, 0), blank, mask_16_bit, transparent, transparent * 0, marks="dark"
    )
    assert np.array_equal(masks, [LINES, blank == 0, LINES, LINES, blank == 0])
    assert dataset.summary.startswith(
        "Read 5 pairs, starting with 0.png and 0_mask.png; the foreground is 0, on a background of"
    )


def test_object_that_covers_most_of_the_image_is_foreground(read_dataset):
    ellipse = np.hypot((ROWS - 45) / 45, (COLUMNS - 60) / 60) < 0.9
    assert ellipse.mean() > 0.6
    assert np.array_equal(read_dataset(ellipse * np.uint8(255))[1][0], ellipse)


@given(st.integers(0, 999), st.floats(0.01, 0.99), st.integers(0, 100), st.integers(101, 255))
def test_darker_value_is_never_foreground_by_default(seed, fraction, dark, bright):
    is_bright = np.random.default_rng(seed).random((40, 40)) < fraction
    plane = np.where(is_bright, bright, dark).astype(np.uint8)
    try:
        (mask,) = as_annotations(plane)
    except CennError as error:
        assert fraction > 0.4 and "--marks dark" in str(error)
    else:
        assert fraction < 0.6 and np.array_equal(mask, is_bright)


def test_soft_mask_is_thresholded_halfway(read_dataset):
    soft = np.uint8(255 * np.clip(30 - np.hypot(ROWS - 45, COLUMNS - 60), 0, 1))
    assert np.array_equal(read_dataset(soft)[1][0], soft > 127)


def test_palette_class_is_selected_by_colour_or_index(read_dataset):
    for marks in ("#800000", "1"):
        assert np.array_equal(read_dataset(add_palette(CLASSES), marks=marks)[1][0], SLOPED_LINE)


@pytest.mark.parametrize("encode", [np.uint8, add_palette])
def test_ignored_class_is_invalid_and_not_foreground(read_dataset, encode):
    annotation = encode(np.where(COLUMNS > 70, 255, colour_classes(0, 1)))
    with pytest.raises(CennError, match="--ignore-class 255"):
        read_dataset(annotation)
    dataset, (mask,) = read_dataset(annotation, ignore_class="255")
    assert np.array_equal(mask, LINES & (COLUMNS <= 70)) and "ignoring" in dataset.summary
    assert np.array_equal(dataset.get_valid_mask(dataset.samples[0]), COLUMNS <= 70)


def test_scribbles_are_read_with_zero_ignored(read_dataset):
    dataset, (mask,) = read_dataset(CLASSES, marks="1", ignore_class="0")
    assert np.array_equal(mask, SLOPED_LINE)
    assert np.array_equal(dataset.get_valid_mask(dataset.samples[0]), LINES)


def test_border_of_ignored_pixels_is_no_region_boundary(read_dataset):
    regions = np.uint8(np.where(PATCH, 255, 1 + (ROWS > 40)))
    assert np.array_equal(read_dataset(regions, regions=True, ignore_class="255")[1][0], ROWS == 40)


def test_inverted_mask_error_names_file(read_dataset):
    with pytest.raises(CennError, match=r"2_mask\.png may be dark on light"):
        read_dataset(colour_classes(0, 255), colour_classes(0, 255), colour_classes(255, 0))


@pytest.mark.parametrize(
    ("annotations", "marks", "expected"),
    [
        ([np.where(PATCH, 255, colour_classes(0, 1))], "1", LINES),
        ([colour_classes(0, 1, 255)], "1", SLOPED_LINE),
        ([colour_classes(255, 0, 253)], "dark", SLOPED_LINE),
        ([add_palette(colour_classes(0, 1, 255))], "1", SLOPED_LINE),
        ([np.pad(colour_classes(255, 0)[2:-2, 2:-2], 2)], "bright", np.pad(~LINES[2:-2, 2:-2], 2)),
        ([np.full((90, 120), 255, np.uint8)], "bright", ROWS >= 0),
        ([np.uint8(ROWS * (ROWS % 3 == 1))], "all", ROWS % 3 == 1),
    ],
)
def test_ambiguous_ground_truth_requires_marks(read_dataset, annotations, marks, expected):
    with pytest.raises(CennError, match="--marks"):
        read_dataset(*annotations)
    assert np.array_equal(read_dataset(*annotations, marks=marks)[1][0], expected)


def test_missing_class_and_continuous_tone_image_are_rejected(read_dataset, rng):
    with pytest.raises(CennError, match="no class 7, only 0, 1 and 2"):
        read_dataset(CLASSES, marks="1,7")
    with pytest.raises(CennError, match="photo"):
        read_dataset(rng.integers(0, 256, (90, 120), np.uint8))


def test_regions_option_gives_instance_boundaries(read_dataset):
    objects = np.zeros((90, 120), np.uint16)
    for number, centre in enumerate([(30, 30), (30, 48), (65, 90)]):
        objects[disk(centre, 12)] = 300 + number
    assert np.array_equal(read_dataset(objects)[1][0], objects > 0)
    dataset, (mask,) = read_dataset(objects, regions=True)
    assert (
        label(~mask)[1] == 4 and not dataset.has_wide_foreground
    )  # Touching instances are separated.
    assert label(~read_dataset(objects, regions=True, marks="302")[1][0])[1] == 2


def test_mat_field_selects_ground_truth_field(read_dataset):
    annotation = {"groundTruth": {"Segmentation": colour_classes(1, 2), "Boundaries": SLOPED_LINE}}
    dataset, (mask,) = read_dataset(annotation, suffix=".mat")
    assert np.array_equal(mask, SLOPED_LINE) and "--mat-field" in dataset.summary
    assert np.array_equal(
        read_dataset(annotation, suffix=".mat", mat_field="segmentation")[1][0], LINES
    )
    with pytest.raises(CennError, match=r"contains cracks, road.*--mat-field"):
        read_dataset({"cracks": SLOPED_LINE, "road": HORIZONTAL_LINE}, suffix=".mat")


@pytest.mark.parametrize("inputs", [("a.tif", "b.tif"), ("a", "b.tif"), ("a.tif", "b")])
def test_stacks_are_paired_page_by_page(tmp_path, inputs):
    foreground = np.array([page == ROWS for page in range(11)])
    for name, stack in {"a": foreground * np.uint8(200), "b": ~foreground * np.uint8(255)}.items():
        tifffile.imwrite(tmp_path / f"{name}.tif", stack, photometric="minisblack")
        (tmp_path / name).mkdir()
        for number, page in enumerate(stack, 1):
            Image.fromarray(page).save(tmp_path / f"{name}/{name}-page{number}.png")
    dataset = read_labelled(*(tmp_path / name for name in inputs), MaskOptions("dark"))
    images, masks = zip(*dataset.iter_images_and_masks(), strict=True)
    assert np.array_equal(images, foreground * 200) and np.array_equal(masks, foreground[:, None])
    assert "11 pairs, page by page" in dataset.summary


@pytest.mark.parametrize("page_count", [1, 3])
def test_stacks_with_different_page_counts_are_rejected(tmp_path, page_count):
    for name, count in {"a": 2, "b": page_count}.items():
        tifffile.imwrite(tmp_path / f"{name}.tif", [CLASSES] * count, photometric="minisblack")
    with pytest.raises(CennError, match=f"has 2 pages, but .* has {page_count}"):
        list(read_labelled(tmp_path / "a.tif", tmp_path / "b.tif").iter_images_and_masks())


@pytest.mark.parametrize("centres", [[(45, 60)], [(30, 30), (60, 90)]])
def test_width_of_solid_discs_is_near_their_diameter(read_dataset, centres):
    mask = np.zeros(ROWS.shape, np.uint8)
    for centre in centres:
        mask[disk(centre, 15)] = 255
    assert read_dataset(mask)[0].foreground_width == pytest.approx(30, rel=0.15)


def test_read_truth_applies_the_rule_to_one_file(tmp_path):
    Image.fromarray(~LINES * np.uint8(255)).save(tmp_path / "mask.png")
    assert np.array_equal(read_truth(tmp_path / "mask.png", MaskOptions("dark")), [LINES])
    with pytest.raises(CennError, match="--marks dark"):
        read_truth(tmp_path / "mask.png")
