"""`make gpu-check` imports this file in a bare container, so it must need no optional package."""

import pytest
import torch

from tests.support.trained_models import read_last_metrics, run_cli_json


@pytest.mark.gpu
def test_gpu_reproduces_metrics_logged_on_cpu(capsys, finished_run):
    torch.cuda.reset_peak_memory_stats()
    metrics = run_cli_json(capsys, "evaluate", finished_run)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    assert metrics["loss"] == pytest.approx(read_last_metrics(finished_run)["val_loss_averaged"], rel=1e-2)
