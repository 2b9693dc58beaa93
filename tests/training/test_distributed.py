"""Real ranks over gloo, with DDP and with DeepSpeed."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from dcnn.checkpoint import read_checkpoint
from dcnn.errors import UserError
from dcnn.training import fit, resume
from dcnn.training.distributed.deepspeed import import_deepspeed
from dcnn.training.distributed.spawn import RankDiedError
from tests.support.images import write_class_directories
from tests.support.runs import SIMPLE_MODEL_OVERRIDES, SendSignalCallback, assert_same_run, make_tiny_recipe
from tests.training.campaign import FAULTS, preload_rank_modules, run_fault_injection

pytestmark = pytest.mark.slow

# No dropout, whose masks depend on the rank, and a learning rate at which rounding errors do not grow.
DETERMINISTIC_OVERRIDES = {
    "model.args": {"aux_logits": None, "drop_rate": 0.0},
    "optim.lr": 1e-4,
    "data.batch_size": 12,
}


@pytest.fixture(scope="module", autouse=True)
def _fork_server():
    preload_rank_modules()


def make_trainer_overrides(world_size, strategy="ddp", **trainer):
    return {"trainer": {"devices": world_size, "strategy": strategy, **trainer}}


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2"])
def test_resume_after_signal_to_one_of_three_ranks_is_bit_exact(image_directory, tmp_path, strategy):
    recipe = make_tiny_recipe(
        image_directory, make_trainer_overrides(3, strategy) | {"model.args.width": 0.25}
    )  # wide enough for two buckets
    fit(recipe, tmp_path / "reference")
    for stop_callback in (
        SendSignalCallback(1, rank=2),
        SendSignalCallback(4, "on_validation_start", signal.SIGUSR1, rank=1),
    ):
        assert not fit(recipe, tmp_path / "stopped", callbacks=[stop_callback]).finished
    with pytest.raises(RankDiedError, match="Rank 1 died"):
        fit(recipe, tmp_path / "stopped", callbacks=[SendSignalCallback(6, number=signal.SIGKILL, rank=1)])
    assert fit(recipe, tmp_path / "stopped").finished
    assert_same_run(tmp_path / "reference", tmp_path / "stopped")


@pytest.mark.parametrize(
    ("stage", "trainer", "optim"),
    [
        (1, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}, {}),
        (2, {"accumulate_grad_batches": 2, "sync_batchnorm": True}, {}),
        (2, {"precision": "bf16-mixed"}, {"trainer.max_steps": 1}),
        (2, {"precision": "16-mixed"}, {"optim.name": "adadelta"}),
    ],
)
def test_zero_matches_ddp(image_directory, tmp_path, stage, trainer, optim):
    overrides = {"data.batch_size": 12, "optim.lr": 1e-3, "trainer.max_steps": 2} | optim
    fit(
        make_tiny_recipe(image_directory, make_trainer_overrides(2, "ddp", **trainer) | overrides),
        tmp_path / "ddp",
    )
    fit(
        make_tiny_recipe(
            image_directory, make_trainer_overrides(2, f"deepspeed_stage_{stage}", **trainer) | overrides
        ),
        tmp_path / "zero",
    )
    assert_same_run(tmp_path / "ddp", tmp_path / "zero", tolerance=1e-3)
    scaler_states = [read_checkpoint(tmp_path / run).training["precision"] for run in ("ddp", "zero")]
    assert scaler_states[0] == scaler_states[1]


@pytest.mark.parametrize("optim", [{"name": "sgd"}, {"name": "nadam", "layer_decay": 0.8}], ids=str)
def test_resume_changes_strategy_and_world_size(image_directory, tmp_path, optim):
    overrides = {
        "model.name": "cnn_mnist",
        "model.args.width": 1,
        "optim": optim,
        "trainer.max_epochs": 4,
    }
    recipe = make_tiny_recipe(image_directory, DETERMINISTIC_OVERRIDES | overrides)
    fit(recipe, tmp_path / "reference")
    run = tmp_path / "moved"
    fit(recipe, run, overrides=make_trainer_overrides(2), callbacks=[SendSignalCallback(1)])
    assert not resume(
        run, make_trainer_overrides(3, "deepspeed_stage_2"), callbacks=[SendSignalCallback(4)]
    ).finished
    assert resume(run, make_trainer_overrides(1, "auto", accumulate_grad_batches=2)).finished
    assert_same_run(tmp_path / "reference", run, tolerance=1e-4)


def test_zero_leaves_no_process_state_behind(image_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("DS_ACCELERATOR")
    op_table = import_deepspeed(torch.device("cpu")).ops.__compatible_ops__
    expected_table = dict(op_table)
    recipe = make_tiny_recipe(
        image_directory, SIMPLE_MODEL_OVERRIDES | make_trainer_overrides(1, "deepspeed_stage_2")
    )
    assert not fit(recipe, tmp_path, callbacks=[SendSignalCallback(1)]).finished
    assert fit(recipe, tmp_path).finished
    assert op_table == expected_table
    assert not {"DS_ACCELERATOR", "LOCAL_RANK"} & os.environ.keys()


def test_sync_batch_norm_matches_one_rank(image_directory, tmp_path):
    fit(
        make_tiny_recipe(image_directory, DETERMINISTIC_OVERRIDES | {"trainer.max_steps": 2}),
        tmp_path / "one",
    )
    fit(
        make_tiny_recipe(
            image_directory,
            DETERMINISTIC_OVERRIDES | make_trainer_overrides(3, sync_batchnorm=True, max_steps=2),
        ),
        tmp_path / "three",
    )
    assert_same_run(tmp_path / "one", tmp_path / "three", tolerance=2e-3)


@pytest.mark.parametrize(("image_count", "world_sizes"), [(7, (2, 3)), (2, (3,))])
def test_validation_counts_each_image_once(tmp_path, image_count, world_sizes):
    image_directory = write_class_directories(tmp_path / "image_directory", classes=7, train=1, val=1)
    for file in sorted(image_directory.glob("val/*/*"))[image_count:]:
        file.unlink()
        file.parent.rmdir()
    # With a learning rate of 0 and no batch norm, every run evaluates the same weights.
    overrides = DETERMINISTIC_OVERRIDES | {
        "model.name": "cnn_mnist",
        "optim.lr": 0,
        "data.batch_size": 6,
        "trainer.max_steps": 1,
    }
    expected = fit(make_tiny_recipe(image_directory, overrides), tmp_path / "1").metrics
    assert expected["val_top5"] * image_count / 100 == pytest.approx(
        round(expected["val_top5"] * image_count / 100)
    )
    for world_size in world_sizes:
        actual = fit(
            make_tiny_recipe(image_directory, overrides | make_trainer_overrides(world_size)),
            tmp_path / str(world_size),
        ).metrics
        assert (actual["val_top1"], actual["val_top5"]) == (expected["val_top1"], expected["val_top5"])
        assert actual["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-6)


def test_user_error_on_all_ranks_is_raised_once(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        fit(make_tiny_recipe(tmp_path / "nowhere", make_trainer_overrides(2)), tmp_path / "run")


def test_torchrun_matches_local_spawn(image_directory, tmp_path):
    fit(make_tiny_recipe(image_directory, make_trainer_overrides(2)), tmp_path / "spawned")
    torchrun_command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [
        *torchrun_command,
        "-m",
        "dcnn",
        "fit",
        tmp_path / "spawned/recipe.yaml",
        "--out",
        tmp_path / "torchrun",
    ]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("is finished") == 1
    assert "Warning" not in result.stderr
    assert_same_run(tmp_path / "spawned", tmp_path / "torchrun")


def test_random_interruptions_are_bit_exact(tmp_path):
    configurations = [(3, "ddp", "pack"), (2, "deepspeed_stage_2", "directories")]
    counts = run_fault_injection(tmp_path, len(FAULTS), configurations, width=0.125)
    assert [counts[fault] for fault in FAULTS] == [1] * len(FAULTS)
    assert counts["identical runs"] >= 2
