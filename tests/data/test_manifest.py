"""The oracle is each file's content, which is unique, so it identifies an image under any name."""

import io
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dcnn.data.dataset import compute_fingerprint
from dcnn.data.manifest import DataChangedError, Manifest, match_samples, matching, record
from dcnn.data.packing import Compression, pack_dataset
from dcnn.data.readers.factory import find_layout
from dcnn.data.readers.image_folder import scan_classes
from dcnn.data.splits import open_run_splits, recover_manifest
from dcnn.recipe.data import DataSettings
from tests.support.images import encode_image, make_image, write_file

CLASSES = ("cat", "dog", "fox")


def write_images(root, count=10, first_seed=0, unique_names=False):
    for label, name in enumerate(CLASSES):
        for index in range(count):
            seed = first_seed + label * count + index
            stem = f"image{seed:03d}" if unique_names else index
            write_file(root / name / f"{stem}.jpg", encode_image(make_image(24, 24, seed)))
    return root


def open_run(root, seed=0, holdout=None, **options):
    """Open the splits, and pass the manifest through a checkpoint file."""
    run = open_run_splits(DataSettings(str(root), holdout=holdout), seed, **options)
    buffer = io.BytesIO()
    torch.save(run.manifest.to_dict(), buffer)
    run.manifest = Manifest.from_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    return run


def read_contents(split):
    return [split.read(index).content for index in range(len(split))]


def get_path(split, index=0):
    return Path(split.get_name(index))


def match_directory(manifest, root, split_name="train"):
    split = find_layout(DataSettings(str(root)))[split_name]()
    return split, match_samples(manifest, split, split_name)


def swap_paths(first, second):
    temporary_path = first.rename(first.with_name("temporary"))
    second.rename(first)
    temporary_path.rename(second)


@pytest.fixture
def root(tmp_path):
    return write_images(tmp_path / "images")


@pytest.fixture(autouse=True)
def short_name_blocks(monkeypatch):
    monkeypatch.setattr(matching, "_NAME_BLOCK_LENGTH", 4)


@pytest.fixture
def sparse_digests(monkeypatch):
    """Treat every data set as too large to hash completely."""
    monkeypatch.setattr(record, "MAX_FULLY_HASHED_SAMPLES", 0)
    monkeypatch.setattr(record, "_SPARSE_DIGEST_COUNT", 0)
    monkeypatch.setattr(record, "_PROBE_COUNT", 2)


def test_resume_ignores_added_images_and_follows_renamed_ones(root, caplog):
    run = open_run(root, holdout=0.3)
    expected = {name: (read_contents(split), split.labels.tolist()) for name, split in run.splits.items()}
    write_file(root / "cat/00.jpg", encode_image(make_image(seed=99)))
    get_path(run.splits["val"]).rename(root / "cat/renamed.jpg")
    swap_paths(get_path(run.splits["val"], -1), get_path(run.splits["train"], -1))
    moved_root = root.rename(root.with_name("moved"))

    resumed = open_run(moved_root, seed=5, manifest=run.manifest)
    actual = {name: (read_contents(split), split.labels.tolist()) for name, split in resumed.splits.items()}
    assert actual == expected
    [change] = resumed.manifest.changes
    assert "1 image added (cat/00.jpg); 3 images renamed (cat/renamed.jpg" in change
    assert change in caplog.text
    assert open_run(moved_root, manifest=resumed.manifest).manifest.changes == [change]


@pytest.mark.parametrize("name", ["train", "val"])
@pytest.mark.parametrize("remedy", ["removed", "replaced"])
def test_resume_continues_after_corrupt_image_is_repaired(root, name, remedy):
    path = get_path(open_run(root, holdout=0.3).splits[name], 1)
    path.write_bytes(b"corrupt")
    run = open_run(root, holdout=0.3)
    expected, new_content = read_contents(run.splits[name]), encode_image(make_image(seed=99))
    path.unlink() if remedy == "removed" else path.write_bytes(new_content)

    resumed = open_run(root, manifest=run.manifest)
    actual = read_contents(resumed.splits[name])
    assert resumed.manifest.changes == [f"train: 1 image {remedy} (cat/{path.name})"]
    if remedy == "replaced":
        assert actual.pop(1) == new_content
    elif name == "train":
        assert get_path(resumed.splits[name], 1).parent.name == "cat"
        assert actual.pop(1) in expected
    assert actual == [expected[0], *expected[2:]]


def remove_five_images(root):
    for index in range(5):
        (root / f"dog/{index}.jpg").unlink()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda root: swap_paths(root / "cat", root / "dog"), "20 images relabeled"),
        (lambda root: (root / "cat/3.jpg").rename(root / "dog/x.jpg"), r"1 image relabeled \(dog/x.jpg\)"),
        (lambda root: (root / "fox").rename(root / "wolf"), "class fox is gone and class wolf is new"),
        (remove_five_images, "5 images removed.*tolerates 4"),
        (lambda root: write_images(root, first_seed=100), "none of the training images of class cat"),
    ],
)
def test_resume_rejects_other_data(root, edit, message):
    manifest = open_run(root).manifest
    edit(root)
    with pytest.raises(DataChangedError, match=message):
        open_run(root, manifest=manifest)


def test_resume_tolerates_repair_of_all_reported_images(root):
    run = open_run(root)
    remove_five_images(root)
    resumed = open_run(root, manifest=run.manifest, repairable=[f"dog/{index}.jpg" for index in range(5)])
    assert resumed.splits["train"].labels.tolist() == run.splits["train"].labels.tolist()


@pytest.mark.usefixtures("sparse_digests")
@pytest.mark.parametrize("unique_names", [False, True])
def test_sparse_manifest_detects_swapped_class_directories(tmp_path, unique_names):
    manifest = open_run(write_images(tmp_path, unique_names=unique_names)).manifest
    assert len(manifest.get_digests(*record.Role)) == 6
    swap_paths(tmp_path / "cat", tmp_path / "dog")
    with pytest.raises(DataChangedError):
        open_run(tmp_path, manifest=manifest)
    assert match_directory(manifest, tmp_path)[1].changes.relabeled


@pytest.mark.usefixtures("sparse_digests")
def test_sparse_manifest_distrusts_renumbered_class(root):
    run = open_run(root, holdout=0.3)
    train_contents = set(read_contents(run.splits["train"]))
    for index in range(9):
        swap_paths(root / f"dog/{index}.jpg", root / f"dog/{index + 1}.jpg")
    split, match = match_directory(run.manifest, root)
    assert train_contents.isdisjoint(read_contents(split.subset(~match.is_trained)))
    assert match.is_in("val").sum() >= 6


@pytest.mark.usefixtures("sparse_digests")
def test_sparse_manifest_recognizes_file_names_only_of_same_images(tmp_path):
    train_directory = write_images(tmp_path / "train", unique_names=True)
    manifest = open_run(tmp_path, holdout=0).manifest
    shutil.copytree(train_directory, tmp_path / "test")
    assert match_directory(manifest, tmp_path, "test")[1].is_trained.all()
    for seed, path in enumerate(tmp_path.glob("test/*/*"), 100):
        write_file(path, encode_image(make_image(24, 24, seed)))
    assert not match_directory(manifest, tmp_path, "test")[1].is_trained.any()


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_pack_and_directory_are_interchangeable(root, tmp_path, suffix):
    for path in list(root.glob("*/*.jpg")) if suffix == ".png" else []:
        Image.open(path).save(path.with_suffix(suffix))
        path.unlink()
    pack_dataset(DataSettings(str(root)), tmp_path / "pack")
    pack_dataset(DataSettings(str(root)), tmp_path / "lossy", Compression(quality=60, max_side=20))
    directory_run, pack_run = open_run(root), open_run(tmp_path / "pack", seed=1)
    assert directory_run.manifest.get_source_digest("val") == pack_run.manifest.get_source_digest("val")
    for run, other_path in ((directory_run, tmp_path / "pack"), (pack_run, root)):
        resumed = open_run(other_path, manifest=run.manifest)
        assert resumed.manifest.changes == []
        assert resumed.splits["val"].rows.tolist() == run.splits["val"].rows.tolist()

    with pytest.raises(DataChangedError, match=r"the pixels of .* differ"):
        open_run(tmp_path / "lossy", manifest=directory_run.manifest)
    match = match_directory(directory_run.manifest, tmp_path / "lossy")[1]
    assert np.flatnonzero(match.is_in("val")).tolist() == directory_run.splits["val"].rows.tolist()


@pytest.mark.parametrize("anonymous", [False, True])
def test_names_count_for_converted_copies_but_not_for_other_images(root, tmp_path, anonymous):
    run = open_run(root)
    manifest = run.manifest.anonymize() if anonymous else run.manifest
    assert ("cat/0.jpg" in manifest.records["train"].get_names()) != anonymous
    for path in root.glob("*/*.jpg"):
        content = encode_image(Image.open(path).resize((40, 40)), "PNG")
        write_file(tmp_path / "converted" / path.relative_to(root).with_suffix(".png"), content)
    match = match_directory(manifest, tmp_path / "converted")[1]
    assert match.is_related
    assert np.flatnonzero(match.is_trained).tolist() == run.splits["train"].rows.tolist()

    other_root = write_images(tmp_path / "other", first_seed=100)
    shutil.copy(get_path(run.splits["train"]), other_root / "fox/z.jpg")
    match = match_directory(manifest, other_root)[1]
    assert (match.is_related, np.flatnonzero(match.is_trained).tolist()) == (False, [30])


def test_new_run_excludes_copies_of_training_images(root, tmp_path, caplog):
    write_images(tmp_path / "data/val", count=1, first_seed=100)
    train_directory = root.rename(tmp_path / "data/train")
    shutil.copy(train_directory / "dog/4.jpg", tmp_path / "data/val/dog/copy.jpg")
    run = open_run(tmp_path / "data")
    assert run.manifest.split_sizes == {"train": 30, "val": 3}
    assert "dog/copy.jpg: they are copies of training images" in caplog.text
    assert open_run(tmp_path / "data", manifest=run.manifest).manifest.changes == []

    for path in list(train_directory.glob("cat/*.jpg")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    splits = open_run(train_directory, holdout=0.5).splits
    assert set(read_contents(splits["train"])).isdisjoint(read_contents(splits["val"]))


def test_fine_tuning_keeps_holdout_and_remembers_ancestors(root, tmp_path):
    first = open_run(root, holdout=0.3)
    second = open_run(root, seed=1, parent=first.manifest)
    assert read_contents(second.splits["val"]) == read_contents(first.splits["val"])
    assert second.manifest.ancestors == []  # it was trained on nothing else

    third = open_run(write_images(tmp_path / "other", first_seed=100), parent=second.manifest)
    assert read_contents(third.splits["val"]) == read_contents(open_run(tmp_path / "other").splits["val"])
    fourth = open_run(root, seed=2, holdout=0.5, parent=third.manifest)
    assert set(read_contents(fourth.splits["val"])) <= set(read_contents(first.splits["val"]))
    assert list(open_run(root, parent=open_run(root, holdout=0).manifest).splits) == ["train"]


def test_manifest_is_recovered_only_from_unchanged_data(root):
    run, settings = open_run(root, seed=3), DataSettings(str(root))
    fingerprint = compute_fingerprint(run.splits)
    recovered = recover_manifest(settings, 3, fingerprint, list(CLASSES))
    assert np.array_equal(recovered.records["train"].roles, run.manifest.records["train"].roles)
    write_file(root / "cat/new.jpg", encode_image(make_image(seed=99)))
    with pytest.raises(DataChangedError, match="train images"):
        recover_manifest(settings, 3, fingerprint, list(CLASSES))


def test_manifest_is_recovered_beside_formerly_ignored_directory(root, tmp_path):
    fingerprint = compute_fingerprint(open_run(root).splits)
    write_images(tmp_path / "data/eval", count=1, first_seed=100)
    root.rename(tmp_path / "data/train")
    manifest = recover_manifest(DataSettings(str(tmp_path / "data")), 0, fingerprint, list(CLASSES))
    assert compute_fingerprint(open_run(tmp_path / "data", manifest=manifest).splits) == fingerprint


@pytest.mark.parametrize("classes", [["training_set", "test_set"], ["b", "m"]])
def test_manifest_is_recovered_from_tree_that_now_has_another_reading(tmp_path, classes):
    for index, name in enumerate(classes):
        write_images(tmp_path / name, count=2, first_seed=100 * index)
    train_split = scan_classes(tmp_path, 1, set, "data.labels")
    manifest = recover_manifest(
        DataSettings(str(tmp_path), holdout=0),
        0,
        compute_fingerprint({"train": train_split}),
        train_split.classes,
    )
    assert open_run(tmp_path, manifest=manifest).splits["train"].classes == sorted(classes)


def apply_random_edit(root, rng, operations):
    first_path, second_path = rng.sample(sorted(root.rglob("*.jpg")), 2)
    new_path = second_path.with_name(f"new{rng.getrandbits(32)}.jpg")
    new_content = encode_image(make_image(24, 24, rng.getrandbits(32)))
    {
        "add": lambda: write_file(new_path, new_content),
        "remove": first_path.unlink,
        "rename": lambda: first_path.rename(first_path.with_name(new_path.name)),
        "move": lambda: first_path.rename(second_path.with_name(first_path.name)),
        "replace": lambda: write_file(first_path, new_content),
        "copy": lambda: shutil.copy(first_path, new_path),
        "overwrite": lambda: shutil.copy(first_path, second_path),
        "swap": lambda: swap_paths(first_path, second_path),
    }[rng.choice(operations)]()


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("has_val", [False, True])
def test_random_edits_never_leak_trained_image_into_validation(tmp_path, request, has_val, is_sparse):
    operations = ["add", "remove", "rename", "move", "replace", "copy", "overwrite", "swap"]
    if is_sparse:  # without digests, only edits that names reveal can be detected
        request.getfixturevalue("sparse_digests")
        operations = ["add", "remove", "move"] if has_val else ["add", "remove", "rename", "move"]
    resume_count = validated_count = 0
    for seed in range(12):
        rng, root = random.Random(seed), tmp_path / str(seed)
        write_images(root / "train", count=6, unique_names=is_sparse)
        if has_val:
            write_images(root / "val", count=3, first_seed=100, unique_names=is_sparse)
        holdout = None if has_val else 0.4
        run = open_run(root, seed, holdout)
        train_contents, val_contents = (set(read_contents(run.splits[name])) for name in ("train", "val"))
        for _ in range(6):
            apply_random_edit(root, rng, operations)
            split, match = match_directory(run.manifest, root, "val" if has_val else "train")
            assert train_contents.isdisjoint(read_contents(split.subset(~match.is_trained)))
            assert train_contents.isdisjoint(read_contents(split.subset(match.is_in("val"))))
            try:
                run = open_run(root, manifest=run.manifest)
                assert val_contents.isdisjoint(read_contents(run.splits["train"]))
                resume_count += 1
            except DataChangedError:
                run = open_run(root, seed + 1, holdout, parent=run.manifest)
                val_contents = set(read_contents(run.splits["val"])) if "val" in run.splits else set()
            train_contents |= set(read_contents(run.splits["train"]))
            if "val" in run.splits:
                assert train_contents.isdisjoint(read_contents(run.splits["val"]))
                validated_count += len(run.splits["val"])
    assert resume_count > 24
    assert validated_count > 200
