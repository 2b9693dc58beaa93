"""Packing and loading, compared with FFCV and with torchvision's ImageFolder."""

import io
from collections.abc import Callable, Iterator
from contextlib import closing, redirect_stderr
from pathlib import Path

import torch
from ffcv import DatasetWriter, Loader
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import CenterCropRGBImageDecoder, IntDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import OrderOption
from ffcv.transforms import RandomHorizontalFlip, ToTensor
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.loading_fixtures import (
    BATCH_SIZE,
    Epoch,
    consume_batches,
    create_eval_epoch,
    create_throughput_result,
    create_train_epoch,
    open_data,
)
from benchmarks.timing import BenchmarkResult, benchmark_interleaved
from dcnn.data.packing import Compression, pack_dataset
from dcnn.recipe.data import DataSettings

# The files that `benchmark_packing` writes in its scratch directory.
DEFAULT_PACK, LOSSY_PACK, FFCV_FILE = "default", "lossy", "ffcv.beton"


def benchmark_packing(
    dataset_root: Path, temp_directory: Path, worker_count: int
) -> Iterator[BenchmarkResult]:
    settings = DataSettings(path=str(dataset_root), workers=worker_count)
    times = benchmark_interleaved(
        {
            "default": lambda: pack_dataset(settings, temp_directory / DEFAULT_PACK, overwrite=True),
            "lossy": lambda: pack_dataset(
                settings, temp_directory / LOSSY_PACK, Compression(quality=90), overwrite=True
            ),
            "ffcv": lambda: write_with_ffcv(dataset_root, temp_directory / FFCV_FILE, worker_count),
        }
    )
    yield create_throughput_result("`dcnn pack` / FFCV's writer", times["default"], times["ffcv"], 1)
    yield create_throughput_result(
        "`dcnn pack --quality 90` / FFCV's writer", times["lossy"], times["ffcv"], 1
    )


def benchmark_training(
    dataset_root: Path, temp_directory: Path, image_size: int, worker_count: int
) -> Iterator[BenchmarkResult]:
    """Compare training batches, as uint8 and normalized. By default FFCV reads its own writer's file."""
    paths = temp_directory / DEFAULT_PACK, temp_directory / LOSSY_PACK, dataset_root
    default_data, lossy_data, unpacked_data = (open_data(path, image_size, worker_count) for path in paths)
    ffcv_loader, same_file_loader = (
        create_ffcv_loader(
            path,
            [RandomResizedCropRGBImageDecoder((image_size, image_size)), RandomHorizontalFlip()],
            worker_count,
        )
        for path in (temp_directory / FFCV_FILE, temp_directory / DEFAULT_PACK / "train.beton")
    )
    epochs = {
        "default": create_train_epoch(default_data),
        "ffcv": create_ffcv_epoch(ffcv_loader),
        "same file": create_ffcv_epoch(same_file_loader),
        "lossy": create_train_epoch(lossy_data),
        "normalized": create_train_epoch(default_data, is_normalized=True),
        "ffcv normalized": create_ffcv_epoch(ffcv_loader, default_data.preprocessing.normalize),
        "directories": create_train_epoch(unpacked_data),
        "pillow": create_pillow_epoch(dataset_root, image_size, worker_count),
    }
    with closing(default_data), closing(lossy_data), closing(unpacked_data):
        times = benchmark_interleaved(epochs)
    for label, name, baseline, target in [
        ("pack / FFCV", "default", "ffcv", 2),
        ("pack / FFCV on the same file", "default", "same file", 2),
        ("pack / FFCV, both normalized on the CPU", "normalized", "ffcv normalized", 2),
        ("pack of quality 90 / FFCV", "lossy", "ffcv", 2),
        ("directories / `ImageFolder`", "directories", "pillow", 1.7),
    ]:
        yield create_throughput_result(
            f"{image_size} px, training, {label}", times[name], times[baseline], target
        )


def benchmark_evaluation(
    temp_directory: Path, image_size: int, worker_count: int
) -> Iterator[BenchmarkResult]:
    """Compare evaluation batches with those of FFCV's center crop."""
    with closing(open_data(temp_directory / DEFAULT_PACK, image_size, worker_count)) as data:
        ffcv_loader, same_file_loader = (
            create_ffcv_loader(
                path, [CenterCropRGBImageDecoder((image_size, image_size), 0.875)], worker_count
            )
            for path in (temp_directory / FFCV_FILE, temp_directory / DEFAULT_PACK / "train.beton")
        )
        epochs = {
            "default": create_eval_epoch(data),
            "ffcv": create_ffcv_epoch(ffcv_loader),
            "same file": create_ffcv_epoch(same_file_loader),
            "normalized": create_eval_epoch(data, is_normalized=True),
            "ffcv normalized": create_ffcv_epoch(ffcv_loader, data.preprocessing.normalize),
        }
        times = benchmark_interleaved(epochs)
    for label, name, baseline in [
        ("pack / FFCV", "default", "ffcv"),
        ("pack / FFCV on the same file", "default", "same file"),
        ("pack / FFCV, both normalized on the CPU", "normalized", "ffcv normalized"),
    ]:
        yield create_throughput_result(
            f"{image_size} px, evaluation, {label}", times[name], times[baseline], 1.3
        )


def write_with_ffcv(dataset_root: Path, output_path: Path, worker_count: int) -> None:
    fields = {"image": RGBImageField(write_mode="jpg", jpeg_quality=90), "label": IntField()}
    with redirect_stderr(io.StringIO()):
        DatasetWriter(str(output_path), fields, num_workers=worker_count).from_indexed_dataset(
            ImageFolder(dataset_root)
        )


def create_ffcv_loader(path: Path, image_operations: list[object], worker_count: int) -> Loader:
    pipelines = {"image": [*image_operations, ToTensor()], "label": [IntDecoder(), ToTensor()]}
    return Loader(str(path), BATCH_SIZE, worker_count, order=OrderOption.RANDOM, pipelines=pipelines)


def create_ffcv_epoch(
    loader: Loader, normalize: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> Epoch:
    def run_epoch() -> None:
        thread_count = torch.get_num_threads()
        consume_batches(
            normalize(images.permute(0, 3, 1, 2)) if normalize else images for images, _ in loader
        )
        torch.set_num_threads(thread_count)  # FFCV changes it

    return run_epoch


def create_pillow_epoch(dataset_root: Path, image_size: int, worker_count: int) -> Epoch:
    operations = [
        transforms.RandomResizedCrop(image_size),
        transforms.RandomHorizontalFlip(),
        transforms.PILToTensor(),
    ]
    dataset = ImageFolder(dataset_root, transforms.Compose(operations))
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=worker_count, persistent_workers=True)
    return lambda: consume_batches(loader)
