"""What a run computes and writes, on one rank."""

import copy
import math
import os
import pty
import subprocess
import sys

import pytest
import timm
import torch
from lightning.pytorch import Callback, Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

from dcnn.checkpoint import read_checkpoint
from dcnn.data import ImageData
from dcnn.errors import UserError
from dcnn.recipe.loading import load_recipe
from dcnn.recipe.optim import OptimSettings
from dcnn.recipe.trainer import TrainerSettings
from dcnn.training import Classifier, fit, resume
from dcnn.training.preflight import run_preflight
from dcnn.training.runtime import translate_errors
from tests.support.images import write_class_directories
from tests.support.runs import (
    SIMPLE_MODEL_OVERRIDES,
    SendSignalCallback,
    assert_same_run,
    make_tiny_recipe,
    read_metrics,
)


class CopyInitialModelCallback(Callback):
    def on_fit_start(self, trainer, module):
        self.model = copy.deepcopy(module.model)


@pytest.mark.parametrize(
    ("name", "create_optimizer"),
    [
        ("sgd", lambda groups: torch.optim.SGD(groups, 0, momentum=0.9)),
        ("adam", lambda groups: torch.optim.Adam(groups)),
        ("adadelta", lambda groups: torch.optim.Adadelta(groups, rho=0.95)),
    ],
)
def test_fit_matches_plain_pytorch_loop(image_directory, tmp_path, name, create_optimizer):
    optim = {"name": name, "lr": 0.002, "reference_batch_size": 12, "weight_decay": 0.1, "warmup_epochs": 0}
    copy_callback = CopyInitialModelCallback()
    recipe = make_tiny_recipe(
        image_directory,
        SIMPLE_MODEL_OVERRIDES | {"optim": optim, "averaging": {"kind": "mean", "start": 0.5}},
    )
    fit(recipe, tmp_path, callbacks=[copy_callback])

    model, iterates, losses = copy_callback.model, [], []
    weights = [p for p in model.parameters() if p.ndim > 1]
    biases = [p for p in model.parameters() if p.ndim == 1]
    reference_optimizer = create_optimizer([{"params": weights, "weight_decay": 0.1}, {"params": biases}])
    data = ImageData(image_directory, batch_size=6, image_size=32, mixup=0.2, workers=0)
    for step, (images, targets) in enumerate(data.train_batches(range(8))):
        for group in reference_optimizer.param_groups:
            group["lr"] = 0.001 * (1 + math.cos(math.pi * step / 8)) / 2
        reference_optimizer.zero_grad()
        losses.append(F.cross_entropy(model(images), targets))
        losses[-1].backward()
        reference_optimizer.step()
        iterates.append(copy.deepcopy(model.state_dict()))

    checkpoint = read_checkpoint(tmp_path)
    mean_state = {key: torch.stack([iterate[key] for iterate in iterates[4:]]).mean(0) for key in iterates[0]}
    torch.testing.assert_close(checkpoint.state_dict, dict(iterates[-1]), rtol=0, atol=5e-5)
    torch.testing.assert_close(checkpoint.state_dict_ema, mean_state, rtol=0, atol=5e-5)
    assert checkpoint.history[1]["train_loss"] == pytest.approx(sum(losses[4:]).item() / 4, rel=1e-3)


def test_loss_adds_weighted_auxiliary_losses():
    model = timm.create_model("googlenet", width=0.125, aux_logits=True, num_classes=4)
    classifier, images, labels = Classifier(model), torch.randn(2, 3, 64, 64), torch.tensor([0, 3])
    torch.manual_seed(0)
    main_loss, *aux_losses = (F.cross_entropy(logits, labels) for logits in model(images))
    torch.manual_seed(0)
    torch.testing.assert_close(
        classifier.loss(images, labels), main_loss + 0.3 * aux_losses[0] + 0.3 * aux_losses[1]
    )


def test_gradient_accumulation_matches_full_batch(image_directory, tmp_path):
    fit(make_tiny_recipe(image_directory, SIMPLE_MODEL_OVERRIDES), tmp_path / "full")
    fit(
        make_tiny_recipe(image_directory, SIMPLE_MODEL_OVERRIDES | {"trainer.accumulate_grad_batches": 3}),
        tmp_path / "accumulated",
    )
    assert_same_run(tmp_path / "full", tmp_path / "accumulated", tolerance=1e-4)


def test_defaults_learn_two_classes_without_warnings(tmp_path, recwarn):
    image_directory = write_class_directories(tmp_path / "images", classes=2, train=40, val=10, size=16)
    recipe_path = tmp_path / "recipe.yaml"
    recipe_path.write_text(
        "model: {name: dcnn_cifar, args: {width: 0.0625}}\ndata: {batch_size: 4, image_size: 16}"
    )
    overrides = {"data.path": image_directory, "trainer.max_steps": 100, "optim.reference_batch_size": 16}
    metrics = fit(recipe_path, tmp_path / "run", overrides=overrides).metrics
    assert metrics["val_top1_averaged"] == metrics["val_top5"] == 100
    assert [str(warning.message) for warning in recwarn if warning.category is not DeprecationWarning] == []


def test_run_directory_holds_recipe_metrics_events_and_checkpoints(image_directory, tmp_path):
    overrides = {"trainer.logger": "tensorboard", "trainer.log_every_n_steps": 1, "trainer.max_steps": 10}
    recipe = make_tiny_recipe(
        image_directory, overrides | {"trainer.max_epochs": 5, "trainer.check_val_every_n_epoch": 2}
    )
    fit(recipe, tmp_path, callbacks=[SendSignalCallback(5)])
    resume(tmp_path)
    assert load_recipe(tmp_path / "recipe.yaml") == recipe
    rows = [(row["step"], row["epoch"], bool(row["val_top1_averaged"])) for row in read_metrics(tmp_path)]
    assert rows == [("4", "1", False), ("8", "2", True), ("10", "2.5", True)]
    assert {file.name for file in (tmp_path / "checkpoints").iterdir()} == {
        "last.ckpt",
        "previous.ckpt",
        "best.ckpt",
    }
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("batch_loss")] == list(range(10))
    assert [event.step for event in events.Scalars("val_top1_averaged")] == [7, 9]
    assert isinstance(torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True), dict)


def test_test_split_is_reported_but_selects_no_checkpoint(tmp_path):
    image_directory = write_class_directories(tmp_path / "images")
    (image_directory / "val").rename(image_directory / "test")
    result = fit(make_tiny_recipe(image_directory, {"averaging.kind": "none"}), tmp_path / "run")
    assert {key for key in result.metrics if "top1" in key} == {"test_top1"}
    assert not (tmp_path / "run/checkpoints/best.ckpt").exists()


def test_run_without_evaluation_split_saves(tmp_path):
    image_directory = write_class_directories(tmp_path / "images", val=0)
    assert fit(make_tiny_recipe(image_directory, {"data.holdout": 0}), tmp_path / "run").finished
    assert read_checkpoint(tmp_path / "run").step == 8


@pytest.mark.parametrize(("nan_step", "message"), [(5, "loss turned NaN"), (8, "weights turned NaN")])
def test_nan_stops_run_before_valid_checkpoint_is_replaced(image_directory, tmp_path, nan_step, message):
    class InjectNanCallback(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == nan_step:
                next(module.model.parameters()).data.fill_(math.nan)

    with pytest.raises(UserError, match=message):
        fit(make_tiny_recipe(image_directory), tmp_path, callbacks=[InjectNanCallback()])
    assert read_checkpoint(tmp_path).step == 4


@pytest.mark.filterwarnings("ignore")
def test_classifier_and_data_work_with_stock_trainer(image_directory, tmp_path):
    model = timm.create_model("dcnn_vgg11", width=0.0625, num_classes=3)
    classifier = Classifier(model, OptimSettings(lr=0.02))
    trainer = Trainer(max_epochs=8, accelerator="cpu", default_root_dir=tmp_path, enable_progress_bar=False)
    trainer.fit(classifier, ImageData(image_directory, batch_size=12, image_size=32, workers=0))
    assert trainer.callback_metrics["val_top1_averaged"] > 60


@pytest.mark.slow
def test_compiled_run_matches_eager_run(image_directory, tmp_path):
    fit(make_tiny_recipe(image_directory, SIMPLE_MODEL_OVERRIDES), tmp_path / "eager")
    fit(
        make_tiny_recipe(image_directory, SIMPLE_MODEL_OVERRIDES | {"model.compile": True}),
        tmp_path / "compiled",
    )
    assert_same_run(tmp_path / "eager", tmp_path / "compiled", tolerance=1e-3)


@pytest.mark.slow
def test_fit_draws_progress_bar_and_logs_to_wandb(tmp_path):
    controller_fd, terminal_fd = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "dcnn",
        "fit",
        "quickstart",
        "--trainer.max_steps=20",
        "--trainer.logger=wandb",
    ]
    wandb_variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    environment = os.environ | wandb_variables | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stderr=terminal_fd, cwd=tmp_path, env=environment) as process:
        os.close(terminal_fd)
        output = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 (a closed terminal raises EIO)
            while True:
                output += os.read(controller_fd, 4096)
    assert process.returncode == 0
    assert all(part in output.decode() for part in ("━", "images/s", " left"))
    assert list(tmp_path.glob("runs/quickstart-seed0/wandb/offline-run-*/*.wandb"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train_sizes": [[0, 8], [1, 32]]}, "train_sizes"),
        (
            {"model.name": "resnet10t", "model.args": None, "data.batch_size": 1},
            "cannot train on one 32×32 image",
        ),
    ],
)
def test_unusable_input_size_is_refused_by_check_and_fit(image_directory, tmp_path, overrides, message):
    recipe = load_recipe(make_tiny_recipe(image_directory, SIMPLE_MODEL_OVERRIDES), overrides)
    with pytest.raises(UserError, match=message):
        list(run_preflight(recipe, tmp_path / "run", 1))
    with pytest.raises(UserError, match=message):
        fit(recipe, tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def test_out_of_memory_error_keeps_message_and_names_key():
    settings = TrainerSettings(accumulate_grad_batches=2)
    expected = r"Tried to allocate 2 GiB\nPass `trainer\.accumulate_grad_batches=4`"
    with pytest.raises(UserError, match=expected), translate_errors(settings, torch.device("cpu")):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB")
