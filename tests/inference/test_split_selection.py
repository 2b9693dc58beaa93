"""No image that a model was trained on may count in a validation result, whatever happens to the data."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from dcnn.data.packing import Compression, pack_dataset
from dcnn.inference.exporting import export
from dcnn.inference.loading import open_model
from dcnn.inference.options import LabeledData
from dcnn.inference.split_selection import open_evaluation_data
from dcnn.recipe.data import DataSettings
from tests.support.images import encode_image, make_image, write_class_directories, write_file
from tests.support.trained_models import (
    read_last_metrics,
    run_cli,
    run_cli_expect_error,
    run_cli_json,
    train_tiny_model,
    write_random_checkpoint,
)


@dataclass
class HoldoutRun:
    run: Path
    hub: Path
    data: Path
    held_out: set[str]  # relative names


def train_holdout_run(directory, data_path, seed):
    overrides = {"seed": seed, "trainer.max_epochs": 1, "data.holdout": 0.25}
    return train_tiny_model(directory, data_path, **overrides)


def select_image_names(models, path, split=None):
    return set(open_evaluation_data(models, LabeledData(path=str(path)), split).split.get_relative_names())


@pytest.fixture(scope="module")
def holdout(tmp_path_factory, image_directory):
    """A run on a bare directory of 24 images, of which it held out 6, and its export."""
    root = tmp_path_factory.mktemp("holdout")
    data_path = shutil.copytree(image_directory / "train", root / "data")
    run = train_holdout_run(root / "run", data_path, seed=5)
    export(run, root / "hub")
    return HoldoutRun(run, root / "hub", data_path, select_image_names([open_model(run)], data_path))


@pytest.fixture
def data_copy(holdout, tmp_path):
    return shutil.copytree(holdout.data, tmp_path / "copy")


@pytest.mark.parametrize("model", ["run", "hub"])
@pytest.mark.parametrize("options", [(), ("--split", "val")])
def test_holdout_reproduces_logged_loss_after_image_is_added(capsys, holdout, data_copy, model, options):
    write_file(data_copy / "class0/00.jpg", encode_image(make_image()))
    metrics = run_cli_json(capsys, "evaluate", getattr(holdout, model), "--data.path", data_copy, *options)
    assert metrics["samples"] == 6
    assert metrics["loss"] == pytest.approx(read_last_metrics(holdout.run)["val_loss_averaged"], rel=1e-5)
    assert "has changed" in metrics["warnings"][0]


@pytest.mark.parametrize("seed", range(12))
def test_random_edits_never_put_trained_image_into_validation(holdout, data_copy, tmp_path, seed):
    rng = random.Random(seed)
    names = (str(file.relative_to(data_copy)) for file in data_copy.glob("*/*"))
    role_by_name = {name: "val" if name in holdout.held_out else "train" for name in names}
    for step in range(rng.randint(1, 6)):
        name, other_name = rng.sample(sorted(role_by_name), 2)
        new_name = f"{Path(name).parent}/new{step}.jpg"
        match rng.choice(["add", "remove", "rename", "duplicate", "swap", "overwrite"]):
            case "add":
                write_file(data_copy / new_name, encode_image(make_image(seed=step)))
                role_by_name[new_name] = "new"
            case "remove":
                (data_copy / name).unlink()
                del role_by_name[name]
            case "rename":
                (data_copy / name).rename(data_copy / new_name)
                role_by_name[new_name] = role_by_name.pop(name)
            case "duplicate":
                shutil.copy(data_copy / name, data_copy / new_name)
                role_by_name[new_name] = role_by_name[name].replace("val", "new")
            case "swap":
                contents = [(data_copy / file_name).read_bytes() for file_name in (name, other_name)]
                write_file(data_copy / name, contents[1])
                write_file(data_copy / other_name, contents[0])
                role_by_name[name], role_by_name[other_name] = role_by_name[other_name], role_by_name[name]
            case "overwrite":
                shutil.copy(data_copy / other_name, data_copy / name)
                role_by_name[name] = role_by_name[other_name].replace("val", "new")
    compression = Compression(quality=rng.choice([None, 40]))
    pack_dataset(DataSettings(str(data_copy), workers=0), tmp_path / "pack", compression)
    for model_path in (holdout.run, holdout.hub):
        for path in (data_copy, tmp_path / "pack"):
            roles = [role_by_name[name] for name in select_image_names([open_model(model_path)], path)]
            assert "train" not in roles
            assert len(roles) >= list(role_by_name.values()).count("val") > 0


def test_train_split_excludes_holdout_and_all_warns(capsys, holdout):
    model = open_model(holdout.run)
    assert (
        select_image_names([model], holdout.data, "train")
        == select_image_names([model], holdout.data, "all") - holdout.held_out
    )
    metrics = run_cli_json(capsys, "evaluate", holdout.run, "--split", "all")
    assert metrics["samples"] == 24
    assert "trained on 18 of these 24 images" in metrics["warnings"][0]


def test_new_directory_with_same_file_names_is_evaluated_completely(capsys, holdout, tmp_path):
    other_directory = write_class_directories(tmp_path / "other", val=0, seed=1) / "train"
    (other_directory / "class0/0.jpg").unlink()
    assert run_cli_json(capsys, "evaluate", holdout.run, "--data.path", other_directory)["samples"] == 23


def test_validation_directory_excludes_copies_of_training_images(
    capsys, finished_run, image_directory, tmp_path
):
    data_path = shutil.copytree(image_directory, tmp_path / "data")
    shutil.copy(data_path / "train/class0/5.jpg", data_path / "val/class0/copy.jpg")
    for path in (data_path, data_path / "val"):
        metrics = run_cli_json(capsys, "evaluate", finished_run, "--data.path", path)
        assert metrics["loss"] == pytest.approx(
            read_last_metrics(finished_run)["val_loss_averaged"], rel=1e-5
        )
        assert any("Left out 1 of these images" in warning for warning in metrics["warnings"])
    assert "--split all" in run_cli_expect_error(
        capsys, "evaluate", finished_run, "--data.path", data_path / "train"
    )


def test_ensemble_uses_only_images_that_no_member_was_trained_on(holdout, data_copy, tmp_path):
    # The first run holds out a quarter and this one half, so their holdouts overlap in part.
    overrides = {"seed": 6, "trainer.max_epochs": 1, "data.holdout": 0.5}
    models = [open_model(holdout.run), open_model(train_tiny_model(tmp_path / "run", data_copy, **overrides))]
    expected = holdout.held_out & select_image_names(models[1:], data_copy)
    assert 0 < len(expected) < 6
    assert select_image_names(models, data_copy) == select_image_names(models[::-1], data_copy) == expected


def test_swapped_class_directories_and_moved_data_are_errors(capsys, data_copy, tmp_path):
    run = train_holdout_run(tmp_path / "run", data_copy, seed=0)
    for old_name, new_name in (("class0", "swap"), ("class1", "class0"), ("swap", "class1")):
        (data_copy / old_name).rename(data_copy / new_name)
    assert "Restore the labels" in run_cli_expect_error(capsys, "evaluate", run)
    assert "has changed" in run_cli(capsys, "evaluate", run, "--data.path", data_copy).err
    data_copy.rename(tmp_path / "moved")
    assert "no longer at" in run_cli_expect_error(capsys, "evaluate", run)


def test_model_without_training_data_gets_holdout_only_on_request(holdout, tmp_path):
    models = [open_model(write_random_checkpoint(tmp_path / "a.ckpt"))]
    assert [len(select_image_names(models, holdout.data, split)) for split in (None, "val")] == [24, 3]


@pytest.mark.parametrize(("dtype", "pixel_range"), [(np.uint16, None), (np.uint8, [0, 255])])
def test_training_images_are_recognized_in_high_depth_copy(tmp_path, dtype, pixel_range):
    for index in range(12):
        values, name = make_image(seed=index)[..., 0], f"class{index % 2}/{index}"
        write_file(tmp_path / f"original/{name}.tif", encode_image(values.astype(dtype), "TIFF"))
        write_file(tmp_path / f"copy/{name}.png", encode_image(values.astype(np.uint16), "PNG"))
    models = [open_model(train_holdout_run(tmp_path / "run", tmp_path / "original", seed=0))]
    expected = {name.replace(".tif", ".png") for name in select_image_names(models, tmp_path / "original")}
    selected = open_evaluation_data(models, LabeledData(path=str(tmp_path / "copy"), pixel_range=pixel_range))
    assert len(expected) == 4
    assert set(selected.split.get_relative_names()) == expected


@pytest.mark.parametrize("key", ["labels", "val_labels", "class_depth"])
def test_label_options_are_refused_for_pack(capsys, holdout, tmp_path, key):
    pack_path = tmp_path / "pack"
    run_cli(capsys, "pack", holdout.data, pack_path)
    for arguments in (
        ("evaluate", holdout.run, "--data.path", pack_path, f"--data.{key}", 2),
        ("pack", pack_path, tmp_path / "repacked", f"--{key}", 2),
    ):
        assert f"{key} is 2, but {pack_path} has its own labels" in run_cli_expect_error(capsys, *arguments)


@pytest.mark.parametrize("options", [(), ("--split", "all")])
def test_unlabeled_test_directory_alone_is_refused(capsys, holdout, tmp_path, options):
    write_file(tmp_path / "test/1.jpg", encode_image(make_image()))
    message = run_cli_expect_error(capsys, "evaluate", holdout.run, "--data.path", tmp_path, *options)
    assert "has no labeled images" in message


def test_ensemble_takes_data_from_run_that_follows_export(capsys, holdout):
    assert run_cli_json(capsys, "evaluate", holdout.hub, holdout.run)["samples"] == 6
