import csv
import io
import json
import math
import os
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dcnn.cli.main import main
from dcnn.inference.ensemble import Ensemble
from tests.support.images import encode_image, write_file
from tests.support.trained_models import (
    read_last_metrics,
    run_cli,
    run_cli_expect_error,
    run_cli_json,
    write_imagenet_hub_directory,
    write_random_checkpoint,
)


def test_predictions_reproduce_logged_loss(capsys, finished_run, image_directory):
    results = run_cli_json(capsys, "predict", finished_run, image_directory / "val", "--data.batch_size", 4)
    assert [result["path"] for result in results] == [
        str(file) for file in sorted(image_directory.glob("val/*/*"))
    ]
    losses = []
    for result in results:
        probabilities = {entry["label"]: entry["probability"] for entry in result["predictions"]}
        assert list(probabilities.values()) == sorted(probabilities.values(), reverse=True)
        assert sum(probabilities.values()) == pytest.approx(1)
        losses.append(-math.log(probabilities[Path(result["path"]).parent.name]))
    assert statistics.mean(losses) == pytest.approx(
        read_last_metrics(finished_run)["val_loss_averaged"], rel=1e-5
    )


def test_predictions_describe_synsets(capsys, image_directory, tmp_path):
    hub_path = write_imagenet_hub_directory(tmp_path / "hub")
    (result,) = run_cli_json(
        capsys, "predict", hub_path, image_directory / "val" / "class0" / "0.jpg", "--top_k", 1000
    )
    assert {entry["name"]: entry["label"] for entry in result["predictions"]}["n03445777"] == "golf ball"


def test_csv_and_table_escape_only_formulas_and_control_characters(
    capsys, image_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    classes = ["=1+1", "+2", "-3", "@sum", "\t=4", 'a,"b"', "[red]猫", "\x1b[2J"]
    model_path = write_random_checkpoint(tmp_path / "a.ckpt", classes)
    image_paths = [
        shutil.copy(image_directory / "val" / "class0" / "0.jpg", name)
        for name in ("=x.jpg", "9.41\u202fAM\u00a0\u3000.jpg", os.fsdecode(b"\xe9.jpg"))
    ]
    header, *rows = csv.reader(
        io.StringIO(run_cli(capsys, "predict", model_path, *image_paths, "--csv", "--top_k", 8).out)
    )
    assert header == ["path", "rank", "label", "probability"]
    assert {row[0] for row in rows} == {"'=x.jpg", "9.41\u202fAM\u00a0\u3000.jpg", r"\udce9.jpg"}
    assert {row[2] for row in rows} == {
        "'=1+1",
        "'+2",
        "'-3",
        "'@sum",
        r"\t=4",
        'a,"b"',
        "[red]猫",
        r"\x1b[2J",
    }

    table_output = run_cli(capsys, "predict", model_path, *image_paths, "--top_k", 8).out
    assert "[red]猫" in table_output
    assert "\x1b" not in table_output


def test_predict_errors_name_cause(capsys, finished_run, image_directory, tmp_path):
    (tmp_path / "notes.txt").write_text("not an image")
    for arguments, message in [
        ((finished_run, image_directory, "--json", "--csv"), "Choose one"),
        ((finished_run, image_directory, "--top_k", 0), "1 or more"),
        ((finished_run, tmp_path), "no images"),
        ((finished_run, tmp_path / "missing.jpg"), "does not exist"),
        ((image_directory / "val" / "class0" / "0.jpg", image_directory), "Use another copy"),
    ]:
        assert message in run_cli_expect_error(capsys, "predict", *arguments)


@pytest.mark.parametrize("crops", [1, 10])
def test_predict_prints_readable_files_and_names_each_unreadable_one(
    capsys, image_directory, tmp_path, crops
):
    model_path = write_random_checkpoint(tmp_path / "a.ckpt")
    data_path = shutil.copytree(image_directory / "val", tmp_path / "data")
    arguments = ["predict", model_path, data_path, "--crops", crops, "--data.batch_size", 2]
    expected = run_cli_json(capsys, *arguments)
    # The first two fill a batch by themselves.
    unreadable_paths = [
        write_file(data_path / name, b"junk") for name in ("a.jpg", "b.jpg", "class1/1a.png", "z.jpg")
    ]
    assert main([*map(str, arguments), "--json"]) == 2
    captured = capsys.readouterr()
    assert all(f"Cannot read {file}:" in captured.err for file in unreadable_paths)
    assert "4 of 13 files could not be read" in captured.err
    for actual_result, expected_result in zip(json.loads(captured.out), expected, strict=True):
        assert actual_result["path"] == expected_result["path"]
        assert actual_result["predictions"] == [
            entry | {"probability": pytest.approx(entry["probability"], rel=1e-4)}
            for entry in expected_result["predictions"]
        ]


def test_predict_prints_rows_before_last_batch_is_computed(capsys, image_directory, tmp_path, monkeypatch):
    original_compute, printed_line_counts = Ensemble.compute_log_probabilities, []

    def record_output(*arguments):
        printed_line_counts.append(capsys.readouterr().out.count("\n"))
        return original_compute(*arguments)

    monkeypatch.setattr(Ensemble, "compute_log_probabilities", record_output)
    model_path = write_random_checkpoint(tmp_path / "a.ckpt")
    run_cli(
        capsys, "predict", model_path, image_directory / "val", "--csv", "--top_k", 1, "--data.batch_size", 4
    )
    assert printed_line_counts == [1, 4, 4]


def test_model_and_export_scale_high_depth_images_by_pixel_range(capsys, tmp_path):
    gray_levels = np.random.default_rng(0).integers(256, size=(20, 20))
    for name, pixels in (
        ("8.png", gray_levels.astype(np.uint8)),
        ("12.png", (1000 + 4 * gray_levels).astype(np.uint16)),
    ):
        write_file(tmp_path / "data/class0" / name, encode_image(Image.fromarray(pixels), "PNG"))
    model_path = write_random_checkpoint(tmp_path / "a.ckpt", pixel_range=(1000, 2023))
    assert "[1000, 2023]" in run_cli(capsys, "export", model_path, tmp_path / "hub").err
    model_without_range = write_random_checkpoint(tmp_path / "b.ckpt")
    for source, *options in (
        [model_path],
        [tmp_path / "hub"],
        [model_without_range, "--data.pixel_range", "[1000, 2023]"],
    ):
        high_depth, low_depth = run_cli_json(capsys, "predict", source, tmp_path / "data", *options)
        assert high_depth["predictions"] == [pytest.approx(entry) for entry in low_depth["predictions"]]
        (probability,) = (
            entry["probability"] for entry in low_depth["predictions"] if entry["name"] == "class0"
        )
        metrics = run_cli_json(capsys, "evaluate", source, "--data.path", tmp_path / "data", *options)
        assert metrics["loss"] == pytest.approx(-math.log(probability), rel=1e-5)
