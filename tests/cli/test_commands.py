"""The console script, in a process of its own."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from dcnn.checkpoint import read_checkpoint
from dcnn.cli.main import COMMANDS, main
from tests.support.runs import make_tiny_recipe

DCNN = Path(sys.executable).with_name("dcnn")


def list_imported_modules(*command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *command], capture_output=True, text=True, check=True
    )
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    "arguments", [["--help"], ["fit", "--help"], ["fit", "quickstart", "--print_config"]]
)
def test_help_loads_no_torch(arguments):
    modules = list_imported_modules(DCNN, *arguments)
    assert "dcnn.errors" in modules
    assert "torch" not in modules


@pytest.mark.slow
def test_package_import_registers_models_and_loads_no_trainer_or_compiler():
    modules = list_imported_modules("-c", "import dcnn, timm; assert timm.is_model('dcnn_vgg16')")
    assert not modules & {"lightning", "ffcv", "deepspeed", "numba", "llvmlite", "matplotlib"}
    assert "dcnn.ops.double_conv.cuda" not in modules


@pytest.mark.slow
def test_user_module_can_import_from_the_package_under_the_launcher(tmp_path):
    (tmp_path / "user.py").write_text("from dcnn import DoubleConv2d\nprint(DoubleConv2d.__name__)\nexit()")
    command = [DCNN, "evaluate", "run", "--imports", "user.py"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "DoubleConv2d\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: dcnn {name}")


def test_list_names_recipes_and_models(capsys):
    assert main(["list"]) == 0
    assert {"quickstart", "imagenet_dcnn", "dcnn_vgg16", "googlenet_bn"} <= set(
        capsys.readouterr().out.split()
    )


def test_options_override_the_printed_recipe(capsys):
    options = ["--seed=7", "--model.compile", "--trainer.max-epochs", "3", "--optim.milestones", "1,2"]
    options += ["--optim.schedule", "step"]
    assert main(["fit", "--print-config", "quickstart", *options]) == 0
    recipe = yaml.safe_load(capsys.readouterr().out)
    assert (recipe["seed"], recipe["model"]["compile"], recipe["trainer"]["max_epochs"]) == (7, True, 3)
    assert recipe["optim"]["milestones"] == [1, 2]


def test_check_reports_and_writes_no_files(image_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("tiny.yaml").write_text(make_tiny_recipe(image_directory).to_yaml())
    assert main(["check", "tiny.yaml", "--trainer.devices", "3", "--trainer.num_nodes", "2"]) == 0
    report = capsys.readouterr().out
    for expected in ("6 × 1 × 1", "33 of 33 read", "for 8 steps", "MB per rank", "Ready."):
        assert expected in report
    assert not list(tmp_path.glob("runs/*"))
    assert main(["check", "tiny.yaml", "--trainer.devices", "4"]) == 2


def start_fit(tmp_path, *options):
    command = [DCNN, "fit", "quickstart", "--out", "run", "--trainer.accelerator", "cpu", *options]
    return subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True)


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1])
def test_signal_during_imports_stops_cleanly(tmp_path, signal_number):
    with start_fit(tmp_path) as process:
        wait_until(lambda: "libtorch" in Path(f"/proc/{process.pid}/maps").read_text())
        process.send_signal(signal_number)
        assert "Stopped at step" in process.stderr.read()
    assert process.returncode == 75


@pytest.mark.slow
def test_ctrl_c_reaches_every_process_and_stops_cleanly(tmp_path):
    with start_fit(tmp_path, "--trainer.devices", "2") as process:
        wait_until((tmp_path / "run/recipe.yaml").exists)
        os.killpg(process.pid, signal.SIGINT)
        log = process.stderr.read()
    assert process.returncode == 75
    assert f"Stopped at step {read_checkpoint(tmp_path / 'run').step}. Continue with dcnn resume run" in log
    assert "Traceback" not in log
    assert "arning" not in log
