"""The shards are written by webdataset and pyarrow."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

from dcnn.data.packing import pack_dataset
from dcnn.data.readers import shards
from dcnn.data.splits import open_source_splits
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings
from tests.support.images import encode_image, get_class_names, make_image, open_splits, write_file

IMAGES = [encode_image(make_image(16, 16, seed)) for seed in range(12)]
LABELS = [2, 0, 1, 1, 0, 2, 2, 1, 0, 2, 0, 1]
CLASSES = ["wolf", "cat", "dog"]
LABEL_NAMES = [CLASSES[label] for label in LABELS]
ROWS_BY_SHARD = {
    "train-00000-of-00002": range(5),
    "train-00001-of-00002": range(5, 9),
    "validation": range(9, 12),
}


def write_tar(path, rows, create_fields):
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file, webdataset.TarWriter(file) as writer:
        for row in rows:
            writer.write({"__key__": f"image{row}", "jpg": IMAGES[row], **create_fields(row)})


def write_parquet(path, rows, labels, classes=None):
    table = pa.table({"img": [{"bytes": IMAGES[row], "path": f"{row}.jpg"} for row in rows], "label": labels})
    if classes:
        features = {"img": {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=2)


def write_shards(root, kind):
    for name, rows in ROWS_BY_SHARD.items():
        if kind == "cls":
            write_tar(root / f"{name}.tar", rows, lambda row: {"cls": LABELS[row], "json": {"width": 16}})
        elif kind == "json":
            write_tar(root / f"{name}.tar", rows, lambda row: {"json": {"label": LABEL_NAMES[row]}})
        elif kind == "ClassLabel":
            write_parquet(root / f"data/{name}.parquet", rows, [LABELS[row] for row in rows], CLASSES)
        else:
            write_parquet(root / f"{name}.parquet", rows, [LABEL_NAMES[row] for row in rows])
    return root


@pytest.mark.parametrize("kind", ["cls", "json", "ClassLabel", "string"])
def test_pack_keeps_bytes_and_classes_of_shards(tmp_path, kind):
    root = write_shards(tmp_path / "shards", kind)
    classes = (
        str(write_file(tmp_path / "classes.txt", "\n".join(CLASSES).encode())) if kind == "cls" else None
    )
    pack_dataset(DataSettings(str(root), classes=classes, workers=3), tmp_path / "pack")
    splits = open_splits(tmp_path / "pack")
    assert [name for split in splits.values() for name in get_class_names(split)] == LABEL_NAMES
    assert [split.read(index).content for split in splits.values() for index in range(len(split))] == IMAGES
    assert len(splits["val"]) == 3
    with pytest.raises(UserError, match="Run: dcnn pack"):
        open_splits(root)


@pytest.mark.parametrize("kind", ["cls", "ClassLabel"])
def test_reader_returns_right_rows_in_any_order(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(shards, "_CACHE_BYTES", len(IMAGES[0]))
    monkeypatch.setattr(shards, "_MAX_SKIPPED_ROWS", 1)
    train_split = open_source_splits(DataSettings(str(write_shards(tmp_path, kind))))["train"]
    read_order = [0, 8, 7, 1, 2, 4, 3, 5, 6, 6, 0]
    assert [train_split.read(row).content for row in read_order] == [IMAGES[row] for row in read_order]
    assert train_split.labels.tolist() == LABELS[:9]


def test_unlabeled_test_shards_are_skipped(tmp_path, caplog):
    write_parquet(write_shards(tmp_path, "ClassLabel") / "data/test.parquet", [0], [-1], CLASSES)
    assert list(open_source_splits(DataSettings(str(tmp_path)))) == ["train", "val"]
    assert "test.parquet: they have no labels" in caplog.text


@pytest.mark.parametrize(("kind", "size"), [("cls", 0), ("cls", 700), ("cls", 4096), ("string", 300)])
def test_truncated_shard_is_refused(tmp_path, kind, size):
    [path] = write_shards(tmp_path, kind).glob("validation.*")
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(UserError, match=f"{path.name} is truncated"):
        open_source_splits(DataSettings(str(tmp_path)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda root: (root / "train-00001-of-00002.tar").unlink(), "one of 2 shards, but there are 1"),
        (lambda root: write_tar(root / "validation.tar", [0], lambda _: {}), "image0.jpg has no label"),
        (lambda root: write_tar(root / "extra.tar", [0], lambda _: {"cls": 0}), "extra.tar gives no split"),
        (lambda root: write_tar(root / "v2/val.tar", [0], lambda _: {"cls": 0}), "different data sets"),
        (
            lambda root: write_tar(root / "validation.tar", [0], lambda _: {"json": {"label": [0, 1]}}),
            "one class",
        ),
    ],
)
def test_invalid_shards_are_refused(tmp_path, edit, message):
    edit(write_shards(tmp_path, "cls"))
    with pytest.raises(UserError, match=message):
        open_source_splits(DataSettings(str(tmp_path)))


@pytest.mark.parametrize("figure", ["figure.jpg", "assets/figure.jpg"])
def test_image_file_does_not_hide_shards(tmp_path, caplog, figure):
    root = write_shards(tmp_path / "shards", "ClassLabel")
    write_file(root / figure, IMAGES[0])
    assert list(pack_dataset(DataSettings(str(root)), tmp_path / "pack").values()) == [9, 3]
    assert "Skipping the image files" in caplog.text
