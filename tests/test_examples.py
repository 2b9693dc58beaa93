"""The example of docs/extending.md, from training on two ranks to an export."""

import sys
from pathlib import Path

import pytest
import torch

import dcnn
from dcnn.checkpoint import read_checkpoint
from dcnn.cli.main import main
from dcnn.training import fit
from tests.support.runs import SendSignalCallback, assert_same_run, read_metrics
from tests.training.campaign import preload_rank_modules

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
RECIPE_PATH, MODULE_PATH = (
    EXAMPLES_DIRECTORY / "custom_training.yaml",
    EXAMPLES_DIRECTORY / "custom_training.py",
)


@pytest.mark.slow
def test_example_resumes_bit_identically_on_two_ranks_and_exports(image_directory, tmp_path, capsys):
    preload_rank_modules()
    overrides = {
        "model.args.width": 4,
        "data": {"dataset": None, "path": str(image_directory), "image_size": 16, "batch_size": 6},
        "trainer": {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "logger": []},
    }
    reference_run, run, export_directory = tmp_path / "reference", tmp_path / "run", tmp_path / "export"
    fit(RECIPE_PATH, reference_run, overrides=overrides)
    assert not fit(RECIPE_PATH, run, overrides=overrides, callbacks=[SendSignalCallback(3, rank=1)]).finished
    assert 0 < read_checkpoint(run).step < read_checkpoint(reference_run).step
    assert main(["resume", str(run), "--imports", str(MODULE_PATH)]) == 0
    assert_same_run(reference_run, run)
    first_gamma, last_gamma = (float(row["gamma"]) for row in read_metrics(run))
    assert 0 < first_gamma < last_gamma

    # Only the ranks have imported the module so far, and opening their checkpoint must not import it.
    assert main(["export", str(run), str(export_directory)]) == 2
    assert f"--imports {MODULE_PATH}" in capsys.readouterr().err
    assert MODULE_PATH.stem not in sys.modules
    assert main(["export", str(run), str(export_directory), "--imports", str(MODULE_PATH)]) == 0
    expected = sys.modules[MODULE_PATH.stem].small_dcnn(num_classes=3, in_chans=3, width=4).eval()
    expected.load_state_dict(read_checkpoint(run).state_dict_ema)
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(dcnn.load(export_directory)(images), expected(images))


def test_manual_quotes_example_verbatim():
    page_text = (EXAMPLES_DIRECTORY.parent / "docs" / "extending.md").read_text()
    assert RECIPE_PATH.read_text() in page_text
    for definition in MODULE_PATH.read_text().split("\n\n\n")[1:]:
        assert definition.strip() in page_text
