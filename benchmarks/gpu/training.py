"""`dcnn fit` end to end: against the same step on a resident batch, and against stock Lightning."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.gpu.steps import measure_steps
from benchmarks.loading_workers import benchmark_worker_counts
from benchmarks.timing import format_header, format_row
from benchmarks.workloads import create_expanded_copy, make_training_step
from dcnn.run_directory import RunDirectory
from dcnn.training import fit

EPOCH_COUNT = 3  # The first one warms up.
STEPS_PER_EPOCH = 50
CIFAR_BATCH_SIZE = 200


def compare_fit_with_resident_step(image_directory: Path) -> Iterator[str]:
    """Train on every visible GPU, from the JPEG files below `image_directory`."""
    gpu_count = torch.cuda.device_count()
    yield format_header(
        "Model", "Batch per GPU", "`dcnn fit` (images/s per GPU)", "Resident (images/s)", "Ratio"
    )
    for name, batch_size in (("dcnn_vgg16", 32), ("googlenet_bn", 128)):
        with tempfile.TemporaryDirectory() as temp_directory:
            data_path = _link_images(
                image_directory, Path(temp_directory, "data"), STEPS_PER_EPOCH * batch_size * gpu_count
            )
            overrides = {"model.name": name, "model.args": None, "data.batch_size": batch_size * gpu_count}
            throughput = _measure_fit("imagenet_dcnn", data_path, overrides) / gpu_count
        model = timm.create_model(name, num_classes=2).to("cuda", memory_format=torch.channels_last)
        images = torch.randn(batch_size, 3, 224, 224, device="cuda").contiguous(
            memory_format=torch.channels_last
        )
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):  # As in `dcnn fit`.
            [seconds] = measure_steps({name: make_training_step(model, images, torch.bfloat16)}).values()
        resident_throughput = batch_size / seconds
        yield format_row(
            f"`{name}`",
            batch_size,
            f"{throughput:,.0f}",
            f"{resident_throughput:,.0f}",
            f"{throughput / resident_throughput:.0%}",
        )


def compare_cifar_with_stock_lightning() -> Iterator[str]:
    """Train `cifar10_dcnn` on random pixels, since the speed does not depend on them."""
    shape = (STEPS_PER_EPOCH * CIFAR_BATCH_SIZE, 32, 32, 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    baseline_throughput = _measure_stock_lightning(pixels)
    yield format_header("`cifar10_dcnn`", "Images/s", "Speedup")
    yield format_row("stock Lightning, expanded form", f"{baseline_throughput:,.0f}", "1.00×")
    with tempfile.TemporaryDirectory() as temp_directory:
        for index, image in enumerate(pixels):
            path = Path(temp_directory, "data", f"class{index % 10}", f"{index}.bmp")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
        for compile_mode in (False, "reduce-overhead"):
            overrides = {"data.dataset": None, "data.in_memory": True, "model.compile": compile_mode}
            throughput = _measure_fit("cifar10_dcnn", Path(temp_directory, "data"), overrides)
            yield format_row(
                f"`dcnn fit --model.compile {compile_mode}`",
                f"{throughput:,.0f}",
                f"{throughput / baseline_throughput:.2f}×",
            )


def measure_loader(image_directory: Path) -> Iterator[str]:
    yield format_header("Loader", "Measured", "Baseline", "Ratio")
    with tempfile.TemporaryDirectory() as temp_directory:
        for result in benchmark_worker_counts(image_directory, Path(temp_directory), "cuda"):
            yield format_row(*result.format_cells()[:4])


def _measure_fit(recipe: str, data_path: Path, overrides: dict[str, Any]) -> float:
    """Return the images per second that the run reports after its first epoch."""
    overrides = overrides | {"data.path": data_path, "data.holdout": 0, "trainer.max_epochs": EPOCH_COUNT}
    with tempfile.TemporaryDirectory() as output_directory:
        fit(recipe, output_directory, overrides=overrides | {"trainer.enable_progress_bar": False})
        return statistics.mean(
            row["images_per_second"] for row in RunDirectory(Path(output_directory)).read_metrics()[1:]
        )


def _link_images(source_directory: Path, destination: Path, image_count: int) -> Path:
    """Repeat the JPEG files below `source_directory` as two classes of `image_count` images in all."""
    image_paths = sorted(
        path for path in source_directory.resolve().rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")
    )
    for index in range(image_count):
        path = destination / f"class{index % len(image_paths) % 2}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(image_paths[index % len(image_paths)])
    return destination


class _StockClassifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = create_expanded_copy(timm.create_model("dcnn_cifar")).to(
            memory_format=torch.channels_last
        )
        self.epoch_ends: list[float] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def on_train_epoch_end(self) -> None:
        torch.cuda.synchronize()
        self.epoch_ends.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adadelta(self.parameters())


def _measure_stock_lightning(pixels: np.ndarray) -> float:
    """Return the images per second with a `DataLoader` over tensors that are already normalized."""
    dataset = TensorDataset(
        torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, torch.arange(len(pixels)) % 10
    )
    loader = DataLoader(
        dataset, CIFAR_BATCH_SIZE, shuffle=True, num_workers=4, persistent_workers=True, pin_memory=True
    )
    module = _StockClassifier()
    options = {"devices": 1, "precision": "bf16-mixed", "benchmark": True, "barebones": True}
    lightning.Trainer(max_epochs=EPOCH_COUNT, **options).fit(module, loader)
    return len(pixels) * (EPOCH_COUNT - 1) / (module.epoch_ends[-1] - module.epoch_ends[0])
