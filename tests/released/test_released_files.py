"""Files that release 0.1.0 wrote must open, resume and evaluate as they did. See `write_files.py`."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file

import dcnn
from dcnn.checkpoint import read_checkpoint
from dcnn.data import ImageData
from dcnn.training import fit, resume
from tests.support.trained_models import CLASSES, run_cli, run_cli_expect_error, run_cli_json

RELEASE_DIRECTORY = Path(__file__).with_name("0.1.0")
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())
# Other CPUs reorder float32 sums. A wrong sample order, holdout or optimizer state is off by over 1e-2.
TOLERANCE = 1e-3


@pytest.fixture
def released(tmp_path):
    """A writable copy of the released files."""
    return shutil.copytree(RELEASE_DIRECTORY, tmp_path / "released")


def assert_matches_released_metrics(metrics):
    expected = EXPECTED["evaluate"]
    assert metrics["per_class"] == expected["per_class"]
    for key in ("top1", "top5", "loss", "samples", "top1_interval", "top5_interval"):
        assert metrics[key] == pytest.approx(expected[key], rel=TOLERANCE)


def assert_matches_released_training(run_directory):
    checkpoint = read_checkpoint(run_directory)
    expected_weights = load_file(RELEASE_DIRECTORY / "final_weights.safetensors")
    torch.testing.assert_close(dict(checkpoint.state_dict), expected_weights, rtol=TOLERANCE, atol=TOLERANCE)
    for row, expected_row in zip(checkpoint.history, EXPECTED["final_history"], strict=True):
        for key in expected_row.keys() - {"images_per_second"}:
            assert row[key] == pytest.approx(expected_row[key], rel=5 * TOLERANCE), key


@pytest.mark.parametrize("data", ["images", "pack"])
@pytest.mark.parametrize("model", ["run", "run/checkpoints/last.ckpt", "hub", "model.onnx"])
def test_released_model_evaluates_on_its_holdout(capsys, released, model, data):
    metrics = run_cli_json(capsys, "evaluate", released / model, "--data.path", released / data)
    assert_matches_released_metrics(metrics)


@pytest.mark.parametrize("model", ["run", "hub", "model.onnx"])
def test_released_model_predicts_same_probabilities(capsys, released, model):
    (result,) = run_cli_json(capsys, "predict", released / model, released / "images/class2/0.jpg")
    assert result["predictions"] == [
        entry | {"probability": pytest.approx(entry["probability"], abs=TOLERANCE)}
        for entry in EXPECTED["predict"]
    ]


@pytest.mark.parametrize("data", ["images", "pack"])
def test_released_run_resumes_mid_epoch_to_released_weights(released, data):
    assert read_checkpoint(released / "run").step == 5
    assert resume(released / "run", {"data.path": str(released / data)}).finished
    assert_matches_released_training(released / "run")


def test_released_recipe_trains_to_released_weights(released, tmp_path):
    fit(released / "run/recipe.yaml", tmp_path / "new", overrides={"data.path": str(released / "images")})
    assert_matches_released_training(tmp_path / "new")


def test_released_run_exports_with_its_holdout_over_released_export(capsys, released):
    run_cli(capsys, "export", released / "run", released / "hub")
    metrics = run_cli_json(capsys, "evaluate", released / "hub", "--data.path", released / "images")
    assert_matches_released_metrics(metrics)


def test_released_hub_export_loads_in_timm(released):
    network = timm.create_model(f"local-dir:{released / 'hub'}", pretrained=True)
    assert network.pretrained_cfg["label_names"] == CLASSES
    torch.testing.assert_close(network.state_dict(), dcnn.load(released / "run").state_dict(), rtol=0, atol=0)


def test_released_pack_yields_batches_of_its_images(released):
    expected, actual = (
        list(ImageData(released / name, batch_size=7, image_size=16, workers=0).train_dataloader())
        for name in ("images", "pack")
    )
    assert len(expected) == 3
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("model", ["run", "hub"])
def test_released_model_refuses_edited_data_that_it_cannot_verify(capsys, released, model):
    shutil.copy(released / "images/class0/0.jpg", released / "images/class0/00.jpg")
    for options in ((), ("--split", "val")):
        arguments = ("evaluate", released / model, "--data.path", released / "images", *options)
        assert "training images cannot be excluded" in run_cli_expect_error(capsys, *arguments)


def test_released_run_keeps_holdout_once_it_was_opened(capsys, released):
    arguments = ("evaluate", released / "run", "--data.path", released / "images")
    run_cli(capsys, *arguments)
    (released / "images/class0/0.jpg").rename(released / "images/class0/9.jpg")
    assert_matches_released_metrics(run_cli_json(capsys, *arguments))
