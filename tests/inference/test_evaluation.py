import json
import shutil
import subprocess
import sys

import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import f1_score
from torch.nn import functional as F
from torchvision.transforms import functional as TF

import dcnn
from dcnn.checkpoint import read_checkpoint
from dcnn.cli.main import main
from tests.support.images import write_class_directories
from tests.support.trained_models import (
    CLASSES,
    read_last_metrics,
    run_cli,
    run_cli_expect_error,
    run_cli_json,
    write_imagenet_hub_directory,
    write_random_checkpoint,
)


@torch.no_grad()
def compute_timm_probabilities(model_path, image_paths, flip=False):
    """Return the probability of each class name for each file, through timm's own transform."""
    model = dcnn.load(model_path)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(Image.open(path)) for path in image_paths])
    rows = model(TF.hflip(images) if flip else images).softmax(1).tolist()
    return [dict(zip(model.pretrained_cfg["label_names"], row, strict=True)) for row in rows]


@pytest.mark.parametrize(("weights", "suffix"), [("averaged", "_averaged"), ("raw", "")])
def test_checkpoint_file_reproduces_logged_metrics(capsys, finished_run, tmp_path, weights, suffix):
    checkpoint_file = shutil.copy(finished_run / "checkpoints" / "last.ckpt", tmp_path)
    metrics = run_cli_json(capsys, "evaluate", checkpoint_file, "--weights", weights)
    for key in ("top1", "top5", "loss"):
        assert metrics[key] == pytest.approx(read_last_metrics(finished_run)[f"val_{key}{suffix}"], rel=1e-5)
    assert metrics["samples"] == 9
    assert {name: entry["samples"] for name, entry in metrics["per_class"].items()} == dict.fromkeys(
        CLASSES, 3
    )
    assert sum(entry["top1"] for entry in metrics["per_class"].values()) / 3 == pytest.approx(metrics["top1"])


def test_table_shows_metrics_and_log_names_weights_and_data(capsys, finished_run, image_directory):
    captured = run_cli(capsys, "evaluate", finished_run, "--per_class")
    assert f"top-1   {read_last_metrics(finished_run)['val_top1_averaged']:.2f}%" in captured.out
    assert "class2" in captured.out
    assert f"averaged weights on the val split of {image_directory}" in captured.err


def test_ensemble_averages_softmax_over_crops_and_members(capsys, image_directory, tmp_path):
    members = [
        write_random_checkpoint(tmp_path / "a.ckpt"),
        write_random_checkpoint(
            tmp_path / "b.ckpt", CLASSES[1:] + CLASSES[:1], seed=1, image_size=24, crop_pct=1.0
        ),
        write_random_checkpoint(tmp_path / "c.ckpt", CLASSES[::-1], seed=2, mean=(0, 0, 0), std=(0.05,) * 3),
    ]
    image_paths = sorted(image_directory.glob("val/*/*"))
    outputs = [
        compute_timm_probabilities(member, image_paths, flip) for member in members for flip in (False, True)
    ]
    mean = torch.tensor([[[row[name] for name in CLASSES] for row in output] for output in outputs]).mean(0)
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in image_paths])

    metrics = run_cli_json(
        capsys, "evaluate", *members, "--data.path", image_directory, "--crops", 2, "--data.batch_size", 8
    )
    assert metrics["loss"] == pytest.approx(F.nll_loss(mean.log(), labels).item(), abs=1e-4)
    assert metrics["top1"] == pytest.approx(100 * (mean.argmax(1) == labels).double().mean().item())
    assert metrics["macro_f1"] == pytest.approx(100 * f1_score(labels, mean.argmax(1), average="macro"))
    assert metrics["models"] == list(map(str, members))

    captured = run_cli(capsys, "evaluate", *members[:2], "--data.path", image_directory)
    assert "an ensemble of 2 models" in captured.err
    assert captured.out.startswith(f"ensemble of {members[0]}, {members[1]}\n")


@pytest.mark.parametrize("crops", [10, 144])
def test_multi_crop_respects_batch_size_with_same_loss(capsys, tmp_path, crops):
    data_path = write_class_directories(tmp_path / "data", train=0, val=1)
    arguments = (
        "evaluate",
        write_random_checkpoint(tmp_path / "a.ckpt"),
        "--data.path",
        data_path,
        "--crops",
        crops,
    )
    expected = run_cli_json(capsys, *arguments, "--data.batch_size", 1000)
    batch_sizes = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda _, x: batch_sizes.append(len(x[0]))):
        assert run_cli_json(capsys, *arguments, "--data.batch_size", 7)["loss"] == pytest.approx(
            expected["loss"]
        )
    assert max(batch_sizes) == 7


def test_imagenet_model_matches_synsets_by_name(capsys, tmp_path):
    data_path, hub_path = (
        write_class_directories(tmp_path / "data", train=0) / "val",
        write_imagenet_hub_directory(tmp_path / "hub"),
    )
    for directory, synset in zip(CLASSES, ("n03888257", "n01440764", "n02979186"), strict=True):
        (data_path / directory).rename(data_path / synset)
    files = sorted(data_path.glob("*/*"))
    probabilities = [
        row[file.parent.name]
        for row, file in zip(compute_timm_probabilities(hub_path, files), files, strict=True)
    ]
    metrics = run_cli_json(capsys, "evaluate", hub_path, "--data.path", data_path)
    assert metrics["loss"] == pytest.approx(-torch.tensor(probabilities).log().mean().item(), abs=1e-4)
    assert list(metrics["per_class"]) == ["n01440764", "n02979186", "n03888257"]


def test_restrict_classes_renormalizes_each_member_over_data_classes(capsys, image_directory, tmp_path):
    classes = ["extra", "class2", "class0", "other", "class1"]
    members = [
        write_random_checkpoint(tmp_path / "a.ckpt", classes),
        write_random_checkpoint(tmp_path / "b.ckpt", classes[::-1], seed=1),
    ]
    image_paths = sorted(image_directory.glob("val/*/*"))
    outputs = [compute_timm_probabilities(member, image_paths) for member in members]
    probabilities = torch.tensor([[[row[name] for name in CLASSES] for row in output] for output in outputs])
    expected = F.normalize(probabilities, p=1, dim=2).mean(0)
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in image_paths])

    metrics = run_cli_json(capsys, "evaluate", *members, "--data.path", image_directory, "--restrict_classes")
    assert metrics["num_classes"] == 3
    assert metrics["loss"] == pytest.approx(F.nll_loss(expected.log(), labels).item(), abs=1e-4)
    assert metrics["top1"] == pytest.approx(100 * (expected.argmax(1) == labels).double().mean().item())


def test_synset_matched_by_word_is_printed(capsys, image_directory, tmp_path):
    for original_name, name in zip(CLASSES, ("plane", "mouse", "n01440764"), strict=True):
        shutil.copytree(image_directory / "val" / original_name, tmp_path / "data" / name)
    hub_path = write_imagenet_hub_directory(tmp_path / "hub")
    log = run_cli(capsys, "evaluate", hub_path, "--data.path", tmp_path / "data").err
    assert "plane is matched to n03954731 (plane, carpenter's plane, woodworking plane)" in log
    assert "mouse is matched to n03793489 (mouse, computer mouse)" in log
    assert log.count("is matched to") == 2


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(24, 24), (16, 32), (32, 20)])
def test_hub_model_gives_timm_probabilities_for_size_and_crop_mode(
    capsys, image_directory, tmp_path, size, crop_mode
):
    hub_path = write_imagenet_hub_directory(
        tmp_path / "hub", input_size=(3, *size), crop_mode=crop_mode, crop_pct=0.9
    )
    files = sorted(image_directory.glob("val/*/0.jpg"))
    network = timm.create_model(f"local-dir:{hub_path}", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(network)
    assert (config["input_size"], config["crop_mode"]) == ((3, *size), crop_mode)
    with torch.no_grad():
        expected = network(torch.stack([timm.data.create_transform(**config)(Image.open(f)) for f in files]))
    results = run_cli_json(capsys, "predict", hub_path, *files, "--top_k", 1000)
    actual = torch.tensor(
        [
            [entry["probability"] for entry in sorted(result["predictions"], key=lambda e: e["name"])]
            for result in results
        ]
    )
    error = (actual.log() - expected.log_softmax(1)).abs().max()
    assert error < 0.05 * (expected[0] - expected[1]).abs().max()


def test_unusable_gpu_stops_evaluate_before_model_is_opened(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert main(["evaluate", "missing-run"]) == 2
    assert "NVIDIA driver" in capsys.readouterr().err


def test_flat_directory_uses_label_file(capsys, finished_run, image_directory, tmp_path):
    (tmp_path / "flat").mkdir()
    lines = []
    for index, image_path in enumerate(image_directory.glob("val/*/*")):
        shutil.copy(image_path, tmp_path / "flat" / f"{index}.jpg")
        lines.append(f"{index}.jpg {image_path.parent.name}\n")
    (tmp_path / "labels.txt").write_text("".join(lines))
    options = ("--data.path", tmp_path / "flat", "--data.val_labels", tmp_path / "labels.txt")
    assert run_cli_json(capsys, "evaluate", finished_run, *options)["loss"] == pytest.approx(
        read_last_metrics(finished_run)["val_loss_averaged"]
    )


def test_evaluate_errors_name_cause(capsys, finished_run, image_directory, tmp_path):
    pets_model = write_random_checkpoint(tmp_path / "pets.ckpt", ["cat", "dog"])
    mean_image_model = write_random_checkpoint(tmp_path / "mean.ckpt", mean_image=torch.rand(3, 16, 16))
    checkpoint = read_checkpoint(finished_run)
    checkpoint.state_dict_ema["head.fc.bias"].fill_(torch.nan)
    checkpoint.save(tmp_path / "nan.ckpt")
    corrupt_directory = shutil.copytree(image_directory / "val", tmp_path / "corrupt")
    (corrupt_directory / "class1" / "1.jpg").write_bytes(b"not an image")
    for arguments, message in [
        ((pets_model,), "Pass --data.path"),
        ((pets_model, "--data.path", image_directory), "has no class named class0, class1, class2"),
        ((finished_run, pets_model), "cannot form an ensemble"),
        ((finished_run, "--split", "test"), "has no split test, only train, val"),
        ((finished_run, "--data.path", tmp_path / "nowhere"), "does not exist"),
        ((finished_run, "--data.path", corrupt_directory), "1.jpg"),
        ((finished_run, "--data.batch_size", 0), "data.batch_size is 0"),
        ((finished_run, "--crops", 5), "144"),
        ((finished_run, "--data.dataset", "digits", "--data.val_labels", "a.txt"), "has its own labels"),
        ((finished_run, image_directory), "--data.path"),
        (
            (mean_image_model, "--data.path", image_directory, "--data.image_size", 32),
            "takes 16×16 pixels, not 32×32",
        ),
        ((tmp_path / "nan.ckpt",), "NaN"),
    ]:
        assert message in run_cli_expect_error(capsys, "evaluate", *arguments)


def test_image_size_option_changes_loss(capsys, finished_run):
    assert (
        run_cli_json(capsys, "evaluate", finished_run, "--data.image_size", 32)["loss"]
        != run_cli_json(capsys, "evaluate", finished_run)["loss"]
    )


def test_single_process_in_slurm_allocation_does_not_wait(capsys, finished_run, monkeypatch):
    for key, value in {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(key, value)
    assert run_cli_json(capsys, "evaluate", finished_run)["samples"] == 9


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "image_count"), [(2, 7), (3, 2)])
def test_distributed_evaluation_counts_each_image_once(
    capsys, image_directory, tmp_path, world_size, image_count
):
    data_path = shutil.copytree(image_directory / "val", tmp_path / "data")
    for path in sorted(data_path.glob("*/*"), key=lambda path: path.name)[image_count:]:
        path.unlink()
    arguments = ["evaluate", write_random_checkpoint(tmp_path / "a.ckpt"), "--data.path", data_path]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={world_size}", "-m", "dcnn", *arguments, "--json"]
    actual = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    expected = run_cli_json(capsys, *arguments)
    assert expected["samples"] == image_count
    assert actual == expected | {"loss": pytest.approx(expected["loss"])}
