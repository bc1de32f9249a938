import pytest
from hypothesis import given
from hypothesis import strategies as st

from cenn.errors import CennError
from cenn.images.name_matching import match_names
from cenn.images.pairs import pair_directories


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def get_pair_names(*arguments, **options):
    return [pair.name for pair in pair_directories(*arguments, **options)]


@pytest.fixture
def archive(tmp_path):
    for split, name in {"train": 1, "val": 2, "test": 3}.items():
        create_files(
            tmp_path / "BSR/BSDS500/data",
            f"images/{split}/{name}.jpg",
            f"images/{split}/Thumbs.db",
            f"groundTruth/{split}/{name}.mat",
        )
    create_files(tmp_path, "BSR/bench/data/images/9.jpg", "BSR/bench/data/groundTruth/9.mat")
    return tmp_path


@pytest.mark.parametrize("subdirectory", [".", "BSR", "BSR/BSDS500", "BSR/BSDS500/data"])
def test_pair_directories_accepts_any_archive_level(archive, subdirectory):
    root = archive / subdirectory
    (pair,) = pair_directories(root, root)
    assert pair.path.match("images/test/3.jpg") and pair.ground_truth_path.match(
        "groundTruth/test/3.mat"
    )
    assert get_pair_names(root, root, default_split="train") == ["1"]
    assert get_pair_names(root, root, split="val") == ["2"]


def test_split_is_inferred_from_input_names(archive):
    create_files(archive, "flat/2.png", "tree/BSDS500/data/images/train/1.png")
    assert get_pair_names(archive / "flat", archive / "BSR") == ["2"]
    assert get_pair_names(archive / "tree", archive / "BSR") == ["1"]
    assert get_pair_names(archive / "flat/2.png", archive / "BSR") == ["2"]
    with pytest.raises(CennError, match="no val split"):
        pair_directories(archive / "tree", archive / "BSR", split="val")


def test_plain_directories_pair_by_relative_path(tmp_path):
    create_files(tmp_path / "a", "x.1.JPG", "x.2.npy", "test/é.png", "._x.1.JPG", "notes.txt")
    create_files(tmp_path / "b", "x.1.png", "x.2.mat", "test/é.bmp")
    assert get_pair_names(tmp_path / "a", tmp_path / "b") == ["test/é", "x.1", "x.2"]


def test_unmatched_or_duplicate_file_error_names_path(tmp_path):
    subset, superset = tmp_path / "subset", tmp_path / "superset"
    create_files(tmp_path, "subset/x.png", "superset/x.png", "superset/y.png")
    for directories in [(subset, superset), (superset, subset)]:
        with pytest.raises(CennError, match=r"y\.png has no matching file"):
            pair_directories(*directories)
    assert get_pair_names(subset, superset, allow_unmatched_ground_truth=True) == ["x"]
    create_files(subset, "x.npy")
    with pytest.raises(CennError, match="the same name"):
        pair_directories(subset, superset, allow_unmatched_ground_truth=True)
    with pytest.raises(CennError, match="does not exist"):
        pair_directories(tmp_path / "absent", superset)


AFFIXES = st.sampled_from(["", "_mask", "gt", "-manual1_", "scan ", "_v2_", ".seg."])


@given(st.sets(st.integers(3, 120), min_size=2, max_size=12), AFFIXES, AFFIXES, AFFIXES, AFFIXES)
def test_match_names_ignores_constant_affixes(
    numbers, prefix, suffix, target_prefix, target_suffix
):
    images = {number: f"{prefix}{number}{suffix}" for number in numbers}
    targets = {
        number: f"{target_prefix}{number:03}{target_suffix}" for number in sorted(numbers)[1:]
    }
    match = match_names(list(images.values()), list(targets.values()))
    assert match == {images[number]: name for number, name in targets.items()}


def test_match_names_matches_words_but_not_different_numbers():
    assert match_names(["cat", "rat"], ["RATmask", "catmask"])["rat"] == "RATmask"
    assert not match_names(["21_training"], ["22_training"])
    assert not match_names(["01_test", "02_test"], ["21_manual1", "22_manual1"])
    with pytest.raises(CennError, match="could pair as"):
        match_names(["1_test", "22_test"], ["22_manual1"])


def test_allow_unlabelled_skips_images_without_ground_truth(tmp_path):
    create_files(tmp_path, "a.jpg", "b.jpg", "c.jpg", "masks/a.png", "masks/c.png")
    pairs = pair_directories(tmp_path, tmp_path / "masks", allow_unlabelled=True)
    assert [pair.name for pair in pairs] == ["a", "c"]
    assert pairs.unlabelled == (tmp_path / "b.jpg",)


def test_ground_truth_may_share_the_image_directory(tmp_path):
    create_files(tmp_path, "a.png", "b.png")
    with pytest.raises(CennError, match="both images and ground truth"):
        pair_directories(tmp_path, tmp_path, allow_unlabelled=True)
    create_files(tmp_path, "a_mask.png")
    (pair,) = pair_directories(tmp_path, tmp_path, allow_unlabelled=True)
    assert (pair.path.name, pair.ground_truth_path.name) == ("a.png", "a_mask.png")


@pytest.mark.parametrize(
    ("annotation", "ground_truth", "format_name"),
    [
        ("images/a.json", "images", "LabelMe"),
        ("instances.json", "instances.json", "COCO"),
        ("labels/train/a.txt", "labels", "YOLO"),
    ],
)
def test_polygon_annotations_are_refused_by_name(tmp_path, annotation, ground_truth, format_name):
    create_files(tmp_path, "images/a.png", annotation)
    with pytest.raises(CennError, match=f"{format_name}.*PNG mask"):
        pair_directories(tmp_path / "images", tmp_path / ground_truth, allow_unlabelled=True)


def test_system_directories_are_skipped(tmp_path):
    create_files(tmp_path, "a/x.png", "a/@eaDir/x.png/thumbnail.jpg", "b/x.png", "b/#recycle/y.png")
    assert get_pair_names(tmp_path / "a", tmp_path / "b") == ["x"]
