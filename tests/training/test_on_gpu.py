"""Part of `make gpu-check`."""

import json

import pytest

from dcnn.cli.main import main
from dcnn.training import fit, resume
from tests.support.runs import SendSignalCallback, assert_same_run, make_tiny_recipe

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2"])
def test_bfloat16_fit_under_nccl_is_stopped_resumed_and_evaluated(
    image_directory, tmp_path, strategy, capsys
):
    if strategy != "ddp":
        pytest.importorskip("deepspeed")
    trainer = {"accelerator": "gpu", "devices": 1, "strategy": strategy, "precision": "bf16-mixed"}
    recipe = make_tiny_recipe(
        image_directory, {"trainer": trainer, "model.args.width": 0.5, "data.image_size": 64}
    )
    fit(recipe, tmp_path / "alone")
    assert not fit(recipe, tmp_path / "stopped", callbacks=[SendSignalCallback(2)]).finished
    logged_metrics = resume(tmp_path / "stopped").metrics
    assert_same_run(tmp_path / "alone", tmp_path / "stopped")
    capsys.readouterr()
    assert main(["evaluate", str(tmp_path / "stopped"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["top1"] == logged_metrics["val_top1_averaged"]
