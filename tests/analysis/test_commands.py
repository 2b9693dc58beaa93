"""`dcnn correlate` and `dcnn suggest`, from a checkpoint to what they print and write."""

import math
import shutil

import pytest
from PIL import Image

import dcnn
from dcnn.analysis.correlation import find_spatial_layers
from dcnn.checkpoint import read_checkpoint
from tests.support.synthetic_filters import create_window_convolution
from tests.support.trained_models import (
    run_cli,
    run_cli_expect_error,
    run_cli_json,
    train_tiny_model,
    write_imagenet_hub_directory,
    write_random_checkpoint,
)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [((), {}), (("--k", 2), {"k": 2}), (("--transform", "rotation"), {"transform": "rotation"})],
)
def test_correlate_prints_what_python_returns(capsys, finished_run, options, arguments):
    expected = dcnn.analysis.correlate(dcnn.load(finished_run), **arguments)
    layers = run_cli_json(capsys, "correlate", finished_run, *options)["layers"]
    assert len(layers) == 8
    assert [(layer["name"], layer["score"], layer["gaussian"]) for layer in layers] == [
        (layer.name, layer.score, layer.gaussian) for layer in expected
    ]


def test_correlate_draws_its_chart(capsys, finished_run, image_directory, tmp_path):
    assert (
        "features.conv4_2.conv"
        in run_cli(capsys, "correlate", finished_run, "--plot", tmp_path / "new" / "chart.PNG").out
    )
    with Image.open(tmp_path / "new" / "chart.PNG") as chart:
        assert (0, 0x72, 0xB2) in {color for _, color in chart.convert("RGB").getcolors(2**24)}
    image_path = shutil.copy(next(image_directory.rglob("*.*")), tmp_path / "image.png")
    assert "is not a chart" in run_cli_expect_error(capsys, "correlate", finished_run, "--plot", image_path)
    assert ".png, .svg or .pdf" in run_cli_expect_error(
        capsys, "correlate", finished_run, "--plot", finished_run / "recipe.yaml"
    )


def list_filter_shapes(model_path):
    return [tuple(layer.weight.shape) for layer in find_spatial_layers(dcnn.load(model_path)).values()]


@pytest.mark.slow
def test_suggested_recipe_trains_the_synthetic_structure(capsys, image_directory, tmp_path):
    model = {"name": "cnn_cifar", "args": {"width": 1 / 8}}
    cnn_run = train_tiny_model(tmp_path / "cnn", image_directory, model=model, **{"trainer.max_steps": 1})
    filter_shapes = [(16, 3, 3, 3)] + [(4, 16, 4, 4), (1, 16, 6, 6)] * 3 + [(4, 16, 4, 4)]
    checkpoint = read_checkpoint(cnn_run)
    for name, (filter_count, channel_count, meta_size, _) in zip(
        find_spatial_layers(dcnn.load(cnn_run)), filter_shapes, strict=True
    ):
        checkpoint.state_dict_ema[f"{name}.weight"] = create_window_convolution(
            filter_count, channel_count, meta_size, 3
        )[0].weight.data
    checkpoint.save(tmp_path / "synthetic.ckpt")

    output = run_cli(capsys, "suggest", tmp_path / "synthetic.ckpt", "--out", tmp_path / "dcnn.yaml").out
    assert output.count("DC-1-6-3-1") == 3
    run_cli(capsys, "fit", tmp_path / "dcnn.yaml", "--out", tmp_path / "dcnn")
    assert list_filter_shapes(tmp_path / "dcnn") == filter_shapes
    assert read_checkpoint(tmp_path / "dcnn").recipe["data"] == checkpoint.recipe["data"]


@pytest.mark.slow
def test_suggested_recipe_trains_for_a_timm_model(capsys, image_directory, tmp_path):
    hub_directory, recipe_path = write_imagenet_hub_directory(tmp_path / "hub"), tmp_path / "dcnn.yaml"
    assert (
        "--data.path" in run_cli(capsys, "suggest", hub_directory, "--budget", 0.4, "--out", recipe_path).out
    )
    options = (
        "--data.path",
        image_directory,
        "--data.image_size",
        32,
        "--data.batch_size",
        4,
        "--trainer.max_steps",
        1,
    )
    run_cli(capsys, "fit", recipe_path, "--out", tmp_path / "dcnn", *options)
    cnn_weight_count, dcnn_weight_count = (
        sum(map(math.prod, list_filter_shapes(model_path)))
        for model_path in (hub_directory, tmp_path / "dcnn")
    )
    assert 0.3 < dcnn_weight_count / cnn_weight_count <= 0.4


def test_suggest_replaces_only_its_own_recipes(capsys, finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint_path = write_random_checkpoint(tmp_path / "cnn.ckpt", name="cnn_cifar", args={"width": 1 / 32})
    for budget in (0.5, 0.8):
        run_cli(capsys, "suggest", checkpoint_path, "--budget", budget)
    assert "budget of 0.8" in (tmp_path / "suggested.yaml").read_text()
    (tmp_path / "foreign.yaml").write_text("base: quickstart")
    assert "is not a recipe that dcnn wrote" in run_cli_expect_error(
        capsys, "suggest", checkpoint_path, "--out", "foreign.yaml"
    )
    assert (tmp_path / "foreign.yaml").read_text() == "base: quickstart"
    assert "Give a trained CNN" in run_cli_expect_error(capsys, "suggest", finished_run)
