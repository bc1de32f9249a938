from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import cenn
from cenn.edges import model_names
from cenn.errors import UsageError
from cenn.images import tiles

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "datasets" / "samples"


@pytest.fixture
def sample_image():
    return cenn.read_image(SAMPLE_DIRECTORY / "astronaut.jpg")


@pytest.fixture
def square():
    image = np.full((64, 80), 255, np.uint8)
    image[16:48, 20:60] = 0
    return image


def test_classic_matches_chua_grey_edge_template(sample_image):
    u = cenn.to_cells(sample_image).astype(float)
    drive = 9 * u - ndimage.correlate(u, np.ones((3, 3)), mode="nearest") - 0.5
    is_unambiguous = np.abs(drive) > 1e-4
    edges = cenn.detect_edges(sample_image, "classic", thin=False)
    assert np.array_equal(edges[is_unambiguous], drive[is_unambiguous] > 0)


def test_classic_returns_complete_outline_at_full_strength(square):
    foreground = square == 0
    outline = foreground & ~ndimage.binary_erosion(foreground)
    assert np.array_equal(cenn.detect_edges(square, "classic"), outline)


@pytest.mark.parametrize("model", model_names())
class TestEveryModel:
    @pytest.mark.parametrize("shape", [(1, 1), (1, 40), (2, 3), (33, 1), (17, 19, 4)])
    def test_output_shape_matches_input(self, model, shape, rng):
        edges = cenn.detect_edges(rng.integers(0, 256, shape, np.uint8), model)
        assert (edges.shape, edges.dtype) == (shape[:2], np.float32)
        assert 0 <= edges.min() <= edges.max() <= 1

    @pytest.mark.parametrize("intensity", [0, 128, 255])
    def test_blank_image_has_no_edges_including_border(self, model, intensity):
        blank = np.full((50, 70), intensity, np.uint8)
        assert not cenn.detect_edges(blank, model, binary=True).any()

    def test_thinning_reduces_nonzero_count(self, model, sample_image):
        soft, thin = (cenn.detect_edges(sample_image, model, thin=thin) for thin in (False, True))
        assert 0 < np.count_nonzero(thin) < np.count_nonzero(soft)

    def test_output_is_independent_of_tile_size(self, model, sample_image, monkeypatch):
        wide = np.hstack([sample_image, sample_image])[:90]
        tiled = []
        for tile_size in (2048, 176):
            monkeypatch.setattr(tiles, "TILE_SIZES", (tile_size,))
            tiled.append(cenn.detect_edges(wide, model, thin=False))
        np.testing.assert_allclose(*tiled, rtol=0, atol=1e-4)

    def test_output_is_independent_of_worker_count(self, model, sample_image):
        assert np.array_equal(*(cenn.detect_edges(sample_image, model, workers=n) for n in (1, 3)))


def test_template_file_is_reloaded_after_modification(tmp_path, square):
    for gain, black_is_edge in [(1, True), (-10, False)]:
        cenn.Template(A=2, B=gain, z=0).save(tmp_path / "mine.json")
        edges = cenn.detect_edges(square, tmp_path / "mine.json", thin=False)
        assert np.array_equal(edges, (square == 0) == black_is_edge)


def test_template_with_feedback_is_not_tiled(tmp_path, square, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_SIZES", (8,))
    cenn.load_template("hole_fill").save(tmp_path / "fill.json")
    ring_image = square.copy()
    ring_image[18:46, 22:58] = 255
    assert np.array_equal(
        cenn.detect_edges(ring_image, tmp_path / "fill.json", thin=False), square == 0
    )


@pytest.mark.parametrize("name", ["edge_grey", "threshold,edge"])
def test_template_or_chain_is_accepted_as_model(name, square):
    template = cenn.load_template(name)
    black = cenn.simulate(template, cenn.to_cells(square)).output > 0
    assert np.array_equal(cenn.detect_edges(square, template, thin=False), black)


class WrongShapeModel:
    reach, alignment, threshold = 0, 1, 0.5

    def strength(self, rgb_image):
        return rgb_image


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "model must be .* type NoneType"),
        ({"model": WrongShapeModel}, "model must be .* type type"),
        ({"model": WrongShapeModel()}, "must return an array of shape"),
        ({"threshold": "0.5"}, "threshold must be"),
        ({"threshold": float("nan")}, "threshold must be"),
        ({"size": 0}, "size must be"),
        ({"size": 0.5}, "size must be"),
        ({"size": (64, 64)}, "size must be"),
        ({"size": 10**6}, "exceeds 250 megapixels"),
        ({"width": 0}, "width must be"),
        ({"width": 3, "thin": False}, "width=3 requires mask=False and thin=True"),
        ({"mask": True}, "mask=True requires a model trained on masks"),
        ({"range": (1, 0)}, "range must be"),
        ({"workers": 0}, "workers must be"),
    ],
)
def test_invalid_option_raises_usage_error(options, message, square):
    with pytest.raises(UsageError, match=message):
        cenn.detect_edges(square, **options)
