"""`status`, `compare` and `report` on the run that release 0.1.0 stopped in the middle of an epoch."""

import shutil
from pathlib import Path

import pytest

from dcnn.checkpoint import read_checkpoint
from dcnn.recipe.loading import resolve_recipe
from dcnn.training import fit, resume
from tests.support.trained_models import run_cli, run_cli_expect_error, run_cli_json


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "released" / "0.1.0", tmp_path / "released")


def test_stopped_released_run_is_listed_and_reported_but_not_compared(capsys, released):
    (status,) = run_cli_json(capsys, "status", released)
    assert (status["state"], status["total_steps"]) == (
        "stopped",
        read_checkpoint(released / "run").total_steps,
    )
    assert "unfinished" in run_cli_expect_error(capsys, "compare", released)
    run_cli(capsys, "report", released, "--data.path", released / "images", "--out", released / "a.html")
    assert "Confusion matrix" in (released / "a.html").read_text()


@pytest.mark.slow
def test_resumed_released_run_is_pooled_with_a_new_seed(capsys, released):
    overrides = {"data.path": str(released / "images")}
    resume(released / "run", overrides)
    fit(resolve_recipe(read_checkpoint(released / "run").recipe, {"seed": 99}), released / "new")
    assert [group["runs"] for group in run_cli_json(capsys, "compare", released)["groups"]] == [2]
