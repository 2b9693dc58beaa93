import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from dcnn.data import ImageData
from dcnn.data.packing import pack_dataset
from dcnn.data.staging import stage_pack
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings
from tests.support.images import write_class_directories, write_file


@pytest.fixture
def settings(tmp_path, monkeypatch):
    for split in ("train", "val"):
        write_file(tmp_path / f"pack/{split}.beton", split.encode())
    monkeypatch.setenv("NODE_DISK", str(tmp_path / "local"))
    return DataSettings(str(tmp_path / "pack"), stage_to="$NODE_DISK")


def read_packs(settings):
    return {file.name: file.read_bytes() for file in Path(settings.path).glob("*.beton")}


def test_staging_copies_once_for_all_ranks_and_restarts(settings, tmp_path, monkeypatch):
    copied_paths, original_copyfile = [], shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: copied_paths.append(original_copyfile(*paths)))
    with ThreadPoolExecutor(4) as executor:
        [local_path] = {
            staged.path for staged in [*executor.map(stage_pack, [settings] * 4), stage_pack(settings)]
        }
    assert (Path(local_path).parent, len(copied_paths)) == (tmp_path / "local", 2)
    assert read_packs(DataSettings(local_path)) == read_packs(settings)


def test_staging_copies_rewritten_pack_again(settings):
    stage_pack(settings)
    os.utime(write_file(Path(settings.path, "val.beton"), b"new"), (0, 0))
    assert read_packs(stage_pack(settings))["val.beton"] == b"new"


def test_staging_discards_interrupted_copy(settings, tmp_path, monkeypatch):
    def fail_copy(_, target_path):
        target_path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", fail_copy)
        with pytest.raises(UserError, match="No space left"):
            stage_pack(settings)
    assert not list(tmp_path.glob("local/*/*.beton"))
    assert read_packs(stage_pack(settings)) == read_packs(settings)


def test_staging_errors_name_their_cause(settings, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="Run `dcnn pack` first"):
        stage_pack(DataSettings(str(tmp_path), stage_to="$NODE_DISK"))
    with pytest.raises(UserError, match="Cannot write to"):
        stage_pack(DataSettings(settings.path, stage_to=str(tmp_path / "pack/val.beton")))
    monkeypatch.delenv("NODE_DISK")
    with pytest.raises(UserError, match="not set"):
        stage_pack(settings)


def test_training_reads_local_copy(tmp_path):
    pack_dataset(DataSettings(str(write_class_directories(tmp_path / "directories"))), tmp_path / "pack")
    options = {"batch_size": 4, "image_size": 8}
    expected = list(ImageData(tmp_path / "pack", **options).train_dataloader())
    data = ImageData(tmp_path / "pack", stage_to=str(tmp_path / "local"), **options)
    data.prepare_data()
    data.setup()
    (tmp_path / "pack/train.beton").write_bytes(b"")
    torch.testing.assert_close(list(data.train_dataloader()), expected, rtol=0, atol=0)
