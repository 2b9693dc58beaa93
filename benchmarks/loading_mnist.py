"""An MNIST epoch of `dcnn fit`, compared with stock Lightning and a DataLoader on the same small CNN."""

import logging
import statistics
import time
import warnings
from pathlib import Path

import lightning
import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.timing import BenchmarkResult
from dcnn.data.readers.builtin import get_download_root
from dcnn.training import fit

MODEL, MODEL_ARGS, BATCH_SIZE, EPOCH_COUNT = "cnn_mnist", {"pool": 2}, 200, 3


class EpochTimer(lightning.Callback):
    """Times each epoch from its start to its last step, which excludes validation and saving."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._start = 0.0

    def on_train_epoch_start(self, *_: object) -> None:
        self._start = time.perf_counter()
        self.seconds.append(0.0)

    def on_train_batch_end(self, *_: object) -> None:
        self.seconds[-1] = time.perf_counter() - self._start


class StockClassifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = timm.create_model(MODEL, **MODEL_ARGS)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def benchmark_mnist_epoch(root: str | None, temp_directory: Path, max_worker_count: int) -> BenchmarkResult:
    seconds = time_dcnn_epoch(root, temp_directory)
    baseline_seconds = min(time_stock_epoch(root, worker_count) for worker_count in (0, max_worker_count))
    return BenchmarkResult.from_times(
        "An MNIST epoch / Lightning with a `DataLoader`", seconds, baseline_seconds, 2
    )


def time_dcnn_epoch(root: str | None, temp_directory: Path) -> float:
    overrides = {
        "model.name": MODEL,
        "model.args": MODEL_ARGS,
        "data.path": root,
        "data.batch_size": BATCH_SIZE,
    }
    trainer_overrides = {
        "trainer.max_epochs": EPOCH_COUNT,
        "trainer.accelerator": "cpu",
        "trainer.enable_progress_bar": False,
    }
    timer = EpochTimer()
    fit(
        "mnist_dcnn",
        temp_directory / "mnist",
        overrides={**overrides, **trainer_overrides, "data.shift": 0},
        callbacks=[timer],
    )
    return statistics.median(timer.seconds)


def time_stock_epoch(root: str | None, worker_count: int) -> float:
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.1307, 0.3081)])
    dataset = datasets.MNIST(get_download_root(root), transform=transform)
    loader = DataLoader(
        dataset, BATCH_SIZE, shuffle=True, num_workers=worker_count, persistent_workers=worker_count > 0
    )
    timer = EpochTimer()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=EPOCH_COUNT, callbacks=[timer], barebones=True, deterministic=False
    )
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(StockClassifier(), loader)
    return statistics.median(timer.seconds)
