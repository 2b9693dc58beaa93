"""Invalid command lines. Each gets its cause and its fix in one or two lines, and changes no file."""

import shlex
import shutil

import pytest
import torch

from dcnn.cli.main import main
from dcnn.training import fit
from tests.support.runs import make_tiny_recipe

FIT_COMMAND = "fit run/recipe.yaml --out new"
ERROR_CASES = {
    # Commands and options
    "train quickstart": "Did you mean fit?",
    "evalute run": "Did you mean evaluate?",
    "fit": "required: recipe",
    "fit quickstart 5": "unrecognized arguments: 5",
    "fit quickstart --lr 0.1": "Did you mean optim.lr?",
    "fit quickstart --epochs 3": "Did you mean trainer.max_epochs?",
    "fit quickstart --batch-size 8": "Did you mean data.batch_size?",
    "fit quickstart --trainer.max_epoch 3": "Did you mean trainer.max_epochs?",
    "fit quickstart --data.num_workers 3": "Did you mean data.workers?",
    "fit quickstart --output here": "Did you mean --out?",
    "fit quickstart optim.lr=0.1": "--optim.lr 0.1",
    "fit quickstart --optim.lr": "optim.lr has no value",
    "fit quickstart --data.path": "data.path has no value",
    "evaluate run --crop 10": "Did you mean --crops?",
    "evaluate run --crops 5": "144",
    "evaluate run --weights ema": "averaged",
    # Values
    "fit quickstart --optim.lr fast": "must be a number",
    "fit quickstart --optim.lr -0.1": "at least 0",
    "fit quickstart --optim.schedule cosin": "Did you mean cosine?",
    f"{FIT_COMMAND} --optim.name rmsporp": "Did you mean rmsprop?",
    "fit quickstart --trainer.max_epochs 2.5": "must be an integer",
    "fit quickstart --trainer.max_epochs 0": "at least 1",
    "fit quickstart --trainer.precision fp8": "bf16-mixed",
    "fit quickstart --trainer.strategy deepspeed_stage_3": "Use deepspeed_stage_2",
    "fit quickstart --trainer.devices 3": "Try 51",
    "fit quickstart --trainer.num_nodes 2": "srun or torchrun",
    "fit quickstart --seed -1": "seed is -1",
    f"{FIT_COMMAND} --model.name dcnn_vg16": "Did you mean dcnn_vgg16?",
    f"{FIT_COMMAND} --model.args.widht 2": "Did you mean width?",
    f"{FIT_COMMAND} --model.args.num_classes 10": "the data has 3",
    f"{FIT_COMMAND} --model.name resnet18 --model.args.width 2": "model.args.width is not a parameter",
    f"{FIT_COMMAND} --model.pretrained": "No pretrained weights",
    f"{FIT_COMMAND} --model.freeze nothing": "matches no module",
    f"{FIT_COMMAND} --data.batch_size 600": "only 24 training images",
    f"{FIT_COMMAND} --data.image_size 8 --model.name googlenet": "too small",
    f"{FIT_COMMAND} --data.batch_size 1 --model.name resnet18 --model.args null": "Raise data.batch_size",
    "fit quickstart --optim.milestones 2,4": "no effect with optim.schedule cosine",
    "fit quickstart --imports": "--imports has no value",
    # Recipes
    "fit quikstart": "Did you mean quickstart?",
    "fit missing.yaml": "no recipe missing.yaml",
    "fit run": "dcnn resume run",
    "fit run/checkpoints/last.ckpt": "dcnn resume",
    "fit imagenet_dcnn": "--data.path",
    # Paths and data
    f"{FIT_COMMAND} --data.path nowhere": "does not exist",
    f"{FIT_COMMAND} --data.path empty": "no images in",
    f"{FIT_COMMAND} --data.path photos/train/class0": "in no class directory",
    f"{FIT_COMMAND} --data.path photos/train/class0/0.jpg": "one subdirectory per class",
    f"{FIT_COMMAND} --data.path single": "only one class",
    "fit quickstart --data.path photos/train": "use the recipe photos",
    "fit mnist_dcnn --data.path photos/train": "--data.dataset null",
    f"{FIT_COMMAND} --data.path broken": "broken/train/class0/0.jpg",
    f"{FIT_COMMAND} --data.path unseen": "zebra",
    f"{FIT_COMMAND} --model.init nowhere": "no run, checkpoint, export",
    "fit run/recipe.yaml --out cut.ckpt": "is not a directory",
    "check run/recipe.yaml --out new --data.path broken": "broken/train/class0/0.jpg",
    "pack nowhere packed": "does not exist",
    "evaluate run --split test": "has no split test",
    "evaluate run --data.path unseen": "zebra",
    "predict run nowhere.jpg": "does not exist",
    # Runs and checkpoints
    "fit run/recipe.yaml --out run --optim.lr 1": "optim.lr was 0.02 and is now 1",
    "fit run/recipe.yaml --out run --data.path unseen/train": "other data",
    "resume nowhere": "no checkpoint",
    "resume photos": "holds no checkpoint",
    "resume run --optim.lr 1": "--model.init run",
    "resume cut.ckpt": "is corrupt",
    "evaluate cut.ckpt": "is corrupt",
    "evaluate weights.pt": "not written by dcnn",
    "evaluate future.ckpt": "Upgrade dcnn",
    "evaluate rn": "Did you mean run?",
    "export run photos": "would be lost",
    "report photos": "is not a run",
}


def list_modification_times(directory):
    return {path: path.is_file() and path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def working_directory(image_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("working")
    for name in ("photos", "broken", "unseen"):
        shutil.copytree(image_directory, directory / name)
    shutil.copytree(image_directory / "train/class0", directory / "single/train/class0")
    (directory / "empty").mkdir()
    (directory / "broken/train/class0/0.jpg").write_text("<html>404</html>")
    (directory / "unseen/val/class0").rename(directory / "unseen/val/zebra")
    fit(
        make_tiny_recipe(directory / "photos", {"trainer.max_steps": 4, "data.workers": 0}), directory / "run"
    )
    (directory / "cut.ckpt").write_bytes((directory / "run/checkpoints/last.ckpt").read_bytes()[:5000])
    torch.save({"weight": torch.zeros(1)}, directory / "weights.pt")
    torch.save({"format_version": 99}, directory / "future.ckpt")
    return directory


@pytest.mark.parametrize("command", ERROR_CASES)
def test_error_names_its_cause_and_changes_no_file(working_directory, command, monkeypatch, capsys):
    monkeypatch.chdir(working_directory)
    shutil.rmtree("new", ignore_errors=True)
    original_mtimes = list_modification_times(working_directory)
    assert main(shlex.split(command)) == 2
    output = capsys.readouterr()
    message = output.err[output.err.index("dcnn: ") :]
    assert ERROR_CASES[command] in message
    assert ERROR_CASES[command] not in command, "any error that repeats the argument would pass"
    assert len(message.splitlines()) <= 2
    assert original_mtimes.items() <= list_modification_times(working_directory).items()
