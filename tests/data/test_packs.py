import collections
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from dcnn.cli.main import main
from dcnn.data import ImageData
from dcnn.data.packing import Compression, pack_dataset
from dcnn.data.readers.pack import open_pack
from dcnn.data.splits import open_source_splits
from dcnn.data.verify import verify_images
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings
from tests.support.image_formats import FORMAT_CASES
from tests.support.images import (
    compute_abs_error,
    encode_image,
    make_image,
    write_class_directories,
    write_file,
    write_tree,
)


@pytest.fixture
def source_directory(tmp_path):
    return write_class_directories(tmp_path / "source", size=64)


def write_pack(source_directory, *compression):
    pack_dataset(
        DataSettings(str(source_directory)), source_directory.parent / "pack", Compression(*compression)
    )
    return source_directory.parent / "pack"


@pytest.mark.parametrize("part", ["", "train"], ids=["with val", "holdout"])
def test_pack_yields_same_batches_as_source(source_directory, part):
    for name, (content, _) in FORMAT_CASES.items():
        write_file(source_directory / "train/odd kinds é" / name, content)
        write_file(source_directory / "val/odd kinds é" / name, content)
    shutil.rmtree(source_directory / "val/class1")
    options = {"batch_size": 6, "image_size": 24, "seed": 3, "normalize": "mean_std"}
    unpacked, packed = (
        ImageData(path, **options) for path in (source_directory / part, write_pack(source_directory / part))
    )
    assert (packed.classes, packed.split_sizes) == (unpacked.classes, unpacked.split_sizes)
    for get_loader in (ImageData.train_dataloader, ImageData.val_dataloader):
        torch.testing.assert_close(list(get_loader(packed)), list(get_loader(unpacked)), rtol=0, atol=0)


def test_compression_changes_only_training_images_that_shrink(source_directory):
    large_image, low_quality_jpeg = make_image(100, 200), encode_image(make_image(), quality=10)
    write_file(source_directory / "train/class0/large.png", encode_image(large_image, "PNG"))
    write_file(source_directory / "train/class0/low_quality.jpg", low_quality_jpeg)
    unpacked, packed = (
        open_source_splits(DataSettings(str(path)))
        for path in (source_directory, write_pack(source_directory, 60, 100))
    )
    assert all(packed["val"].read(index).content == unpacked["val"].read(index).content for index in range(6))
    assert len(packed["train"].read(0).content) < len(unpacked["train"].read(0).content)
    assert packed["train"].get_name(8).endswith("train.beton/class0/large.png")
    assert (
        compute_abs_error(
            packed["train"].load_array(8), Image.fromarray(large_image).resize((100, 50))
        ).mean()
        < 20
    )
    assert packed["train"].read(9).content == low_quality_jpeg


def test_truncated_pack_is_rejected(source_directory):
    pack_path = write_pack(source_directory) / "train.beton"
    content = pack_path.read_bytes()
    for size in (
        0,
        10,
        24,
        3000,
        len(content) // 2,
        len(content) - 2400,
        len(content) - 24,
        len(content) - 1,
    ):
        pack_path.write_bytes(content[:size])
        with pytest.raises(UserError, match=r"train\.beton is truncated"):
            open_pack(pack_path)


def test_flipped_bit_never_yields_wrong_data(source_directory):
    pack_path = write_pack(source_directory) / "val.beton"
    content, rng, error_counts = pack_path.read_bytes(), np.random.default_rng(0), collections.Counter()

    def read_all_samples():
        split = open_pack(pack_path)
        return [
            (
                split.read(index),
                split.get_name(index),
                split.reader.read_digest(index),
                split.classes[split.labels[index]],
            )
            for index in range(len(split))
        ]

    expected = read_all_samples()
    table_offsets = [
        *range(80),
        *range(1060, 1090),
        *range(2100, 2260),
        *range(len(content) - 330, len(content)),
    ]
    for offset in [*table_offsets, *rng.integers(len(content), size=100)]:
        pack_path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 1 << rng.integers(8)]) + content[offset + 1 :]
        )
        try:
            assert read_all_samples() == expected
        except UserError as error:
            error_counts["sample" if "bytes in the pack are corrupt" in str(error) else "tables"] += 1
    assert error_counts["tables"] > 400
    assert error_counts["sample"] > 50


def test_verify_images_names_each_corrupt_sample(source_directory):
    pack_path = write_pack(source_directory) / "train.beton"
    content, names = pack_path.read_bytes(), ["class0/1.jpg", "class2/7.jpg"]
    for name in names:
        image_bytes = (source_directory / "train" / name).read_bytes()
        content = content.replace(image_bytes, image_bytes[:-20] + bytes(20))
    pack_path.write_bytes(content)
    assert [error.name for error in verify_images(DataSettings(str(pack_path.parent)))] == [
        f"{pack_path}/{n}" for n in names
    ]


def test_pack_command_lists_unreadable_images_and_keeps_old_pack(
    source_directory, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("dcnn.cli.output.SECONDS_BETWEEN_LOG_LINES", 0)
    command = ["pack", str(source_directory), str(tmp_path / "pack")]
    assert main(command) == 0
    output = capsys.readouterr()
    assert "train.beton: 24 images" in output.out
    assert "val: 6 of 6 (100%)" in output.err
    original_contents = {file: file.read_bytes() for file in (tmp_path / "pack").iterdir()}
    assert main(command) != 0
    assert "--overwrite" in capsys.readouterr().err

    unreadable_paths = [
        write_file(source_directory / name, b"junk")
        for name in ("train/class0/a.jpg", "train/class2/b.png", "val/class1/c.jpg")
    ]
    assert main([*command, "--overwrite"]) != 0
    message = capsys.readouterr().err
    assert all(str(path) in message for path in unreadable_paths)
    assert {file: file.read_bytes() for file in (tmp_path / "pack").iterdir()} == original_contents


def test_pack_rejects_invalid_destination_before_writing(source_directory, tmp_path, monkeypatch):
    settings = DataSettings(str(source_directory))
    with pytest.raises(UserError, match="is a file"):
        pack_dataset(settings, write_file(tmp_path / "notes.txt", b""))
    with pytest.raises(UserError, match="would hide the images"):
        pack_dataset(settings, source_directory)
    with pytest.raises(UserError, match="read as part of this pack"):
        pack_dataset(settings, write_file(tmp_path / "old/test.beton", b"").parent, overwrite=True)
    with pytest.raises(UserError, match="`quality` is 0"):
        Compression(quality=0)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=20_000))
    with pytest.raises(UserError, match=r"needs about .* but only 20\.0 kB are free"):
        write_pack(source_directory)
    assert not (tmp_path / "pack").exists()


def test_pack_locks_destination(source_directory, tmp_path):
    errors = []

    def start_second_pack(*_):
        with pytest.raises(UserError, match="Another job") as error:
            write_pack(source_directory)
        errors.append(error)

    pack_dataset(DataSettings(str(source_directory)), tmp_path / "pack", progress=start_second_pack)
    assert len(errors) == 30
    assert not verify_images(DataSettings(str(tmp_path / "pack")))


def test_pack_removes_partial_files_before_space_check(source_directory, tmp_path, monkeypatch):
    (tmp_path / "pack").mkdir()
    (partial_path := tmp_path / "pack/.train.beton.partial").touch()
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=0 if partial_path.exists() else 10**9)
    )
    assert pack_dataset(DataSettings(str(source_directory)), tmp_path / "pack")


def test_pack_overwrite_keeps_files_that_dcnn_did_not_write(source_directory, tmp_path):
    external_path = write_file(tmp_path / "pack/train.beton", bytes(5000))
    with pytest.raises(UserError, match="is not a pack that dcnn wrote"):
        pack_dataset(DataSettings(str(source_directory)), external_path.parent, overwrite=True)
    assert external_path.read_bytes() == bytes(5000)


def test_lossy_pack_and_its_repack_keep_names_and_original_digests(source_directory, tmp_path):
    write_file(source_directory / "train/class0/large.png", encode_image(make_image(100, 200), "PNG"))
    pack_dataset(DataSettings(str(write_pack(source_directory, 30, 32))), tmp_path / "repack")
    expected = open_source_splits(DataSettings(str(source_directory)))["train"]
    for name in ("pack", "repack"):
        actual = open_pack(tmp_path / name / "train.beton")
        assert actual.get_relative_names() == expected.get_relative_names()
        assert list(map(actual.reader.read_digest, actual.rows)) == list(
            map(expected.reader.read_digest, expected.rows)
        )


def test_pack_scales_high_depth_images_and_records_pixel_range(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(8):
        pixels = rng.integers(1030, 1130, (20, 20)) + 120 * (index % 2)
        write_file(
            tmp_path / f"source/{index % 2}/{index}.tif", encode_image(pixels.astype(np.uint16), "TIFF")
        )
    expected, actual = (
        ImageData(path, batch_size=3, image_size=16, workers=0)
        for path in (tmp_path / "source", write_pack(tmp_path / "source"))
    )
    assert actual.preprocessing.pixel_range == expected.preprocessing.pixel_range == (1030, 1249)
    torch.testing.assert_close(
        list(actual.train_dataloader()), list(expected.train_dataloader()), rtol=0, atol=0
    )
    with pytest.raises(UserError, match=r"was packed with pixel_range \[1030, 1249\]"):
        open_pack(tmp_path / "pack/train.beton").with_pixel_range((0, 4095))


def test_pack_command_applies_label_table_and_class_list(tmp_path):
    write_tree(tmp_path / "source", "a.jpg", "b.jpg", "c.jpg", "d.jpg")
    labels_path = write_file(
        tmp_path / "labels.csv", b"image,label\na.jpg,rust\nb.jpg,blight\nc.jpg,healthy\nd.jpg,rust\n"
    )
    classes_path = write_file(tmp_path / "classes.txt", b"rust\nblight\n")
    arguments = [
        "pack",
        tmp_path / "source",
        tmp_path / "pack",
        "--labels",
        labels_path,
        "--classes",
        classes_path,
    ]
    assert main(list(map(str, arguments))) == 0
    split = open_pack(tmp_path / "pack/train.beton")
    assert split.classes == ["rust", "blight"]
    assert dict(zip(split.get_relative_names(), split.labels.tolist(), strict=True)) == {
        "a.jpg": 0,
        "b.jpg": 1,
        "d.jpg": 0,
    }


def test_packing_and_reading_need_no_ffcv(source_directory, monkeypatch):
    for name in ["ffcv", *(name for name in sys.modules if name.startswith("ffcv."))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert (
        len(
            list(
                ImageData(
                    write_pack(source_directory), batch_size=8, image_size=16, workers=0
                ).train_dataloader()
            )
        )
        == 3
    )
