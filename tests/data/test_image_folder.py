import unicodedata

import pytest

from dcnn.data.packing import pack_dataset
from dcnn.data.readers.factory import find_layout
from dcnn.data.readers.image_folder import find_images
from dcnn.data.verify import verify_images
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings
from tests.support.images import get_class_names, open_splits, write_file, write_tree

SCENE_PATHS = ["b/barn/1.jpg", "b/bay/1.jpg", "m/mill/1.jpg", "m/moor/1.jpg"]
VEHICLE_PATHS = [
    "car/sedan/1.jpg",
    "car/van/1.jpg",
    "plane/jet/1.jpg",
    "train/diesel/1.jpg",
    "train/steam/1.jpg",
]


def read_class_names(root, **options):
    return {name: get_class_names(split) for name, split in open_splits(root, holdout=0, **options).items()}


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("Train", "Valid", "TEST"),
        ("training", "VALIDATION", "testing"),
        ("train", "eval", "test"),
        ("training_set", "dev-set", "Test Set"),
        ("train2017", "val2017", "test2017"),
        ("TrainingImages", "ValidationImages", "images_test"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
        ("archive/train", "archive/val", "archive/test"),
    ],
)
def test_split_directories_are_found_under_common_names(tmp_path, train, val, test):
    write_tree(tmp_path, f"{train}/a/1.jpg", f"{train}/b/1.jpg", f"{val}/b/1.jpg", f"{test}/a/1.jpg")
    assert read_class_names(tmp_path) == {"train": ["a", "b"], "val": ["b"], "test": ["a"]}


def test_skipped_directories_are_named(tmp_path, caplog):
    skipped = ["notes/x/1.jpg", "eval/a/1.jpg", "test/images/1.jpg", "preview.jpg"]
    write_tree(tmp_path, "train/a/1.jpg", "val/a/1.jpg", "docs/readme.txt", *skipped)
    with caplog.at_level("INFO", "dcnn"):
        assert read_class_names(tmp_path) == {"train": ["a"], "val": ["a"]}
    *warnings, summary = caplog.messages
    assert summary == "Classes: 1 (a). Images: 1 train, 1 val."
    assert len(warnings) == len(skipped)
    for name in skipped:
        assert any(name.split("/")[0] in warning.replace(str(tmp_path), "") for warning in warnings)


def test_split_directory_beside_pack_files_is_named(tmp_path, caplog):
    write_tree(tmp_path, "train/a/1.jpg", "val/a/1.jpg")
    pack_dataset(DataSettings(str(tmp_path / "train")), tmp_path)
    assert list(find_layout(DataSettings(str(tmp_path)))) == ["train"]
    [message] = caplog.messages
    assert message.startswith(f"Skipping the images in {tmp_path / 'val'}:")


def test_class_missing_from_val_shifts_no_label(tmp_path):
    write_tree(tmp_path, "train/a/1.jpg", "train/b/1.jpg", "train/c/1.jpg", "val/a/1.jpg", "val/c/1.jpg")
    assert open_splits(tmp_path)["val"].labels.tolist() == [0, 2]


def test_system_files_are_neither_classes_nor_images(tmp_path):
    ignored = ["a/._1.jpg", "a/Thumbs.db", "a/.ipynb_checkpoints/1.jpg", "a/@eaDir/1.jpg/thumb.jpg"]
    ignored += ["a/notes.txt", ".DS_Store", "__MACOSX/a/1.jpg", ".cache/1.jpg", "$RECYCLE.BIN/1.jpg"]
    write_tree(tmp_path, "a/1.jpg", "b/1.jpg", *ignored)
    (tmp_path / "New Folder").mkdir()
    assert read_class_names(tmp_path) == {"train": ["a", "b"]}


def test_unusual_names_links_and_nesting_are_read(tmp_path):
    root, nfd_name = tmp_path / "my [data]", unicodedata.normalize("NFD", "café")
    write_tree(root, "train/café/ü [1].JPG", "train/猫 (big)/day 1/x.Jpeg", f"val/{nfd_name}/1.PNG")
    write_tree(tmp_path, "elsewhere/1.jpg")
    (root / "train/linked").symlink_to(tmp_path / "elsewhere")
    (root / "train/café/link.jpg").symlink_to(tmp_path / "elsewhere/1.jpg")
    (root / "train/café/loop").symlink_to(root / "train")
    splits = open_splits(root)
    assert get_class_names(splits["train"]) == ["café", "café", "linked", "猫 (big)"]
    assert get_class_names(splits["val"]) == ["café"]
    assert all(splits["train"].load_tensor(index).shape == (3, 16, 16) for index in range(4))


@pytest.mark.parametrize(
    "classes",
    [["car", "train"], ["invalid", "valid"], ["bullet_train", "test_tube"], ["test1", "test2"]],
)
def test_class_may_have_split_word_in_its_name(tmp_path, classes):
    write_tree(tmp_path, *(f"{name}/1.jpg" for name in classes))
    assert read_class_names(tmp_path) == {"train": classes}


def test_unlabeled_test_directory_and_empty_val_are_skipped(tmp_path):
    write_tree(tmp_path, "train/a/1.jpg", "train/a/2.jpg", "test/1.jpg")
    (tmp_path / "val").mkdir()
    assert {name: len(split) for name, split in open_splits(tmp_path).items()} == {"train": 1, "val": 1}


def test_tiny_imagenet_needs_no_option(tmp_path):
    names = [
        "train/n01/images/1.JPEG",
        "train/n02/images/2.JPEG",
        "val/images/val_0.JPEG",
        "test/images/t.JPEG",
    ]
    write_file(write_tree(tmp_path, *names) / "val/val_annotations.txt", b"val_0.JPEG\tn02\t0\t32\t44\t62\n")
    assert read_class_names(tmp_path) == {"train": ["n01", "n02"], "val": ["n02"]}


@pytest.mark.parametrize(
    ("names", "class_depth", "expected"),
    [
        (SCENE_PATHS, 1, ["b", "b", "m", "m"]),
        (SCENE_PATHS, 2, ["barn", "bay", "mill", "moor"]),
        (["cat/1.jpg", "dog/1.jpg", "test/1.jpg"], 1, ["cat", "dog", "test"]),
        (VEHICLE_PATHS, 1, ["car", "car", "plane", "train", "train"]),
        (VEHICLE_PATHS, 2, ["sedan", "van", "jet", "diesel", "steam"]),
        ([f"site{site}/{name}/1.jpg" for site in "12" for name in ("cat", "dog")], 2, ["cat", "dog"] * 2),
        (
            ["b/barn/1.jpg", "c/church/indoor/1.jpg", "c/church/outdoor/1.jpg", "m/market/indoor/1.jpg"],
            3,
            ["b/barn", "c/church/indoor", "c/church/outdoor", "m/market/indoor"],
        ),
    ],
)
def test_ambiguous_tree_is_refused_until_class_depth_is_given(tmp_path, names, class_depth, expected):
    root = write_tree(tmp_path / "images", *names)
    with pytest.raises(UserError, match=f"data.class_depth={class_depth}` gives .*{min(expected)}"):
        open_splits(root)
    assert read_class_names(root, class_depth=class_depth) == {"train": expected}
    assert get_class_names(find_layout(DataSettings(str(root)), set(expected))["train"]()) == expected
    pack_dataset(DataSettings(str(root), class_depth=class_depth), tmp_path / "pack")
    assert read_class_names(tmp_path / "pack") == {"train": expected}


def test_val_may_hold_nested_classes_at_another_depth(tmp_path):
    write_tree(tmp_path, *(f"train/{name}" for name in SCENE_PATHS), "val/moor/1.jpg", "test/b/bay/1.jpg")
    splits = read_class_names(tmp_path, class_depth=2)
    assert (splits["val"], splits["test"]) == (["moor"], ["bay"])


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        (["train/cat/1.jpg", "val/Cat/1.jpg"], {}, "no class Cat.*Did you mean cat"),
        (["train/a/1.jpg", "val/1.jpg"], {}, "no class directory.*data.val_labels"),
        (["train/a/1.jpg", "train/1.jpg"], {}, "1.jpg is in no class directory"),
        (["train/a/1.jpg", "val/a/1.jpg", "valid/a/1.jpg"], {}, "could be the val split"),
        (["val/a/1.jpg"], {}, "no training split"),
        (["a/notes.txt"], {}, "no images"),
        ([], {}, "does not exist"),
        (VEHICLE_PATHS, {}, "train/ could be a split, or a class like car/, plane/"),
        (["train/a/1.jpg", "train/b/1.jpg", "holdout/a/1.jpg"], {}, "rename them to train, val or test"),
        (["train_images/1.jpg", "test_images/1.jpg", "train.csv"], {}, "data.labels"),
        (["images/1.jpg", "labels.csv"], {}, r"data.labels=.*labels\.csv"),
        (["images_part_1/1.jpg", "images_part_2/2.jpg", "metadata.csv"], {}, "data.labels"),
        (
            ["train/1.jpg", "test/1.jpg", "extra/1.jpg", "sample.csv", "train.csv"],
            {},
            r"data.labels=.*train\.csv",
        ),
        ([*SCENE_PATHS, "m/1.jpg"], {"class_depth": 2}, "m holds images beside its class directories"),
        (
            ["train/a/1.jpg", "val/a/1.jpg"],
            {"holdout": 0.2},
            "data.holdout is 0.2, but .* has a validation split",
        ),
    ],
)
def test_invalid_tree_is_refused_with_its_cause(tmp_path, names, keys, message):
    with pytest.raises(UserError, match=message):
        open_splits(write_tree(tmp_path / "data", *names), **keys)


def test_broken_link_to_class_is_refused(tmp_path):
    write_tree(tmp_path, "a/1.jpg")
    (tmp_path / "b").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match="b is a broken link"):
        open_splits(tmp_path)


@pytest.fixture
def unsplit_directory(tmp_path):
    counts = {"many": 40, "few": 3, "single": 1}
    return write_tree(tmp_path, *(f"{name}/{index}.jpg" for name in counts for index in range(counts[name])))


def test_holdout_is_stratified_seeded_and_disjoint(unsplit_directory):
    splits = open_splits(unsplit_directory, seed=1)
    assert get_class_names(splits["val"]) == ["few", "many", "many", "many", "many"]
    assert sorted([*splits["train"].rows, *splits["val"].rows]) == list(range(44))
    assert open_splits(unsplit_directory, seed=1)["val"].rows.tolist() == splits["val"].rows.tolist()
    assert open_splits(unsplit_directory, seed=2)["val"].rows.tolist() != splits["val"].rows.tolist()


def test_holdout_can_be_resized_or_disabled(unsplit_directory):
    assert len(open_splits(unsplit_directory, holdout=0.5)["val"]) == 22
    assert list(open_splits(unsplit_directory, holdout=0)) == ["train"]


def test_find_images_takes_files_and_directories(tmp_path):
    write_tree(tmp_path, "album/b.jpg", "album/deep/a.png", "album/.hidden.jpg", "no_suffix")
    image_paths = find_images([tmp_path / "no_suffix", tmp_path / "album"])
    assert image_paths == [tmp_path / name for name in ("no_suffix", "album/b.jpg", "album/deep/a.png")]
    with pytest.raises(UserError, match="does not exist"):
        find_images([tmp_path / "missing.jpg"])


def test_verify_images_finds_all_unreadable_images_in_one_pass(tmp_path):
    write_tree(tmp_path, *(f"{split}/a/{index}.jpg" for split in ("train", "val") for index in range(9)))
    corrupt_paths = [
        write_file(tmp_path / name, b"?") for name in ("train/a/2.jpg", "train/a/x.heic", "val/a/8.jpg")
    ]
    errors = verify_images(DataSettings(path=str(tmp_path)))
    assert [error.name for error in errors] == list(map(str, corrupt_paths))
    assert errors.checked == errors.total == 19
    assert verify_images(DataSettings(path=str(tmp_path)), seconds=0).checked == 2


def test_find_images_keeps_broken_link(tmp_path):
    (link := tmp_path / "link.jpg").symlink_to(tmp_path / "missing.jpg")
    assert find_images([link]) == find_images([tmp_path]) == [link]
