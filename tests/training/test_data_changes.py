"""Runs whose images change or turn out to be corrupt between attempts."""

import json
import shutil
from pathlib import Path

import pytest

from dcnn.checkpoint import read_checkpoint
from dcnn.data.manifest import Manifest
from dcnn.data.run_manifest import require_run_manifest
from dcnn.data.sampler import get_step_samples
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings
from dcnn.recipe.loading import resolve_recipe
from dcnn.training import fit, resume
from tests.support.runs import SIMPLE_MODEL_OVERRIDES, SendSignalCallback, assert_same_run, make_tiny_recipe

pytestmark = pytest.mark.slow

OVERRIDES = SIMPLE_MODEL_OVERRIDES | {"data.workers": 0}
RELEASE_DIRECTORY = Path(__file__).parents[1] / "released/0.1.0"


@pytest.fixture(scope="module")
def reference_run(image_directory, tmp_path_factory):
    return fit(make_tiny_recipe(image_directory, OVERRIDES), tmp_path_factory.mktemp("reference")).directory


@pytest.fixture
def images(image_directory, tmp_path):
    """A copy of `image_directory` that the test may change."""
    return shutil.copytree(image_directory, tmp_path / "images")


def get_training_file(images, step_index, position):
    return sorted(images.glob("train/*/*"))[get_step_samples(0, step_index, 24, 6)[position]]


def truncate_file(path):
    content = path.read_bytes()
    path.write_bytes(content[:50])
    return content


def read_recorded_changes(run_directory):
    changes = Manifest.from_dict(read_checkpoint(run_directory).manifest).changes
    assert (
        json.loads((run_directory / "attempts.jsonl").read_text().splitlines()[-1])["data_changes"] == changes
    )
    return changes


def test_moved_and_renamed_images_resume_bit_exactly(image_directory, reference_run, images, tmp_path):
    run = tmp_path / "run"
    fit(make_tiny_recipe(image_directory, OVERRIDES), run, callbacks=[SendSignalCallback(2)])
    (images / "train/class0/0.jpg").rename(images / "train/class0/last.jpg")
    assert resume(run, {"data.path": str(images)}).finished
    assert_same_run(reference_run, run)
    assert "1 image renamed" in read_recorded_changes(run)[0]


@pytest.mark.parametrize(
    ("renames", "message"),
    [
        ([("class0", "x"), ("class1", "class0"), ("x", "class1")], "16 images relabeled"),
        ([("class1", "zebra")], "class class1 is gone and class zebra is new"),
    ],
)
def test_renamed_class_directories_are_refused(reference_run, images, renames, message):
    for old_name, new_name in renames:
        (images / "train" / old_name).rename(images / "train" / new_name)
    with pytest.raises(UserError, match=f"trained on other data.*{message}"):
        resume(reference_run, {"data.path": str(images)})


@pytest.mark.parametrize(("remedy", "change"), [("replace", "replaced"), ("remove", "removed")])
def test_corrupt_training_image_saves_run_which_continues(reference_run, images, tmp_path, remedy, change):
    file, run = get_training_file(images, step_index=2, position=4), tmp_path / "run"
    content = truncate_file(file)
    with pytest.raises(UserError, match=f"{file.parent.name}/{file.name}"):
        fit(make_tiny_recipe(images, OVERRIDES), run)
    assert read_checkpoint(run).step == 2
    if remedy == "replace":
        file.write_bytes(content)
    else:
        file.unlink()
    assert resume(run).finished
    assert read_recorded_changes(run) == [f"train: 1 image {change} ({file.parent.name}/{file.name})"]
    if remedy == "replace":
        assert_same_run(reference_run, run)


def test_corrupt_validation_image_saves_epoch_which_is_validated_later(images, tmp_path):
    run = tmp_path / "run"
    truncate_file(images / "val/class1/1.jpg")
    with pytest.raises(UserError, match=r"val/class1/1\.jpg"):
        fit(make_tiny_recipe(images, OVERRIDES), run)
    assert read_checkpoint(run).step == 4
    (images / "val/class1/1.jpg").unlink()
    assert resume(run).finished
    assert [row["val_top1"] % 12.5 for row in read_checkpoint(run).history] == [0, 0]  # of 8 images


def test_corrupt_image_on_one_rank_saves_run_and_ends_log(image_directory, images, tmp_path):
    overrides, run = OVERRIDES | {"trainer.devices": 2, "trainer.max_epochs": 1}, tmp_path / "run"
    file = get_training_file(images, step_index=2, position=4)  # in the shard of rank 1
    content = truncate_file(file)
    with pytest.raises(UserError, match=f"{file.parent.name}/{file.name}"):
        fit(make_tiny_recipe(images, overrides), run)
    assert read_checkpoint(run).step == 2
    *_, saved_line, last_line = (run / "train.log").read_text().splitlines()
    assert ("Saved step 2" in saved_line, str(file) in last_line) == (True, True)
    file.write_bytes(content)
    assert resume(run).finished
    assert_same_run(fit(make_tiny_recipe(image_directory, overrides), tmp_path / "reference").directory, run)


def test_released_run_gets_manifest_when_first_opened(tmp_path):
    run, images = (shutil.copytree(RELEASE_DIRECTORY / name, tmp_path / name) for name in ("run", "images"))
    checkpoint = read_checkpoint(run)
    expected = require_run_manifest(checkpoint, run, DataSettings(path=str(images))).split_sizes
    assert expected == checkpoint.split_sizes
    (images / "class0/0.jpg").unlink()  # which the fingerprint alone would refuse
    assert resume(run, {"data.path": str(images)}).finished
    assert read_recorded_changes(run) == ["train: 1 image removed (class0/0.jpg)"]


def test_fine_tuning_refuses_holdout_when_released_manifest_is_lost(tmp_path):
    run, images = (shutil.copytree(RELEASE_DIRECTORY / name, tmp_path / name) for name in ("run", "images"))
    (images / "class0/0.jpg").unlink()
    recipe = resolve_recipe(read_checkpoint(run).recipe, {"data.path": str(images), "model.init": str(run)})
    with pytest.raises(UserError, match="may have been trained on the images held out"):
        fit(recipe, tmp_path / "new")
