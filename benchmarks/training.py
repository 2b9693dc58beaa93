"""Start-up time, the overhead of a training step, and whole epochs beside timm's train.py.

`python -m benchmarks.training` measures the step's overhead alone, and needs no data.
`python -m benchmarks.training IMAGES TIMM_TRAIN_PY` measures everything.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from lightning.pytorch import Callback
from PIL import Image
from timm.models import register_model
from torch import nn
from torch.nn import functional as F

from benchmarks.timing import (
    BenchmarkResult,
    benchmark_interleaved,
    describe_hardware,
    format_duration,
    format_results,
    log_rows,
)
from dcnn.data import ImageData
from dcnn.recipe.loading import load_recipe
from dcnn.recipe.schema import Recipe
from dcnn.training import fit

DCNN = str(Path(sys.executable).with_name("dcnn"))
BATCH_SIZE, IMAGE_SIZE = 32, 64
WARMUP_STEP_COUNT = 2


@register_model
def tiny_layers(num_classes: int, in_chans: int = 3, **_: Any) -> nn.Module:
    """Create 60 layers of convolution, batch norm and ReLU that are so small that only host time counts."""
    widths = [in_chans] + [4] * 60
    layers = [
        layer
        for in_width, out_width in pairwise(widths)
        for layer in (nn.Conv2d(in_width, out_width, 1, bias=False), nn.BatchNorm2d(out_width), nn.ReLU())
    ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], num_classes))
    model.num_classes = num_classes
    return model


def run_command(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def make_overhead_result(
    label: str, seconds: float, baseline_seconds: float, max_ratio: float
) -> BenchmarkResult:
    ratio = seconds / baseline_seconds
    return BenchmarkResult(
        label,
        format_duration(seconds),
        format_duration(baseline_seconds),
        ratio,
        max_ratio,
        is_upper_limit=True,
    )


def measure_start_up() -> Iterator[BenchmarkResult]:
    imports = {
        name: partial(run_command, sys.executable, "-c", f"import {name}")
        for name in ("torch", "timm", "dcnn")
    }
    times = benchmark_interleaved(imports | {"help": partial(run_command, DCNN, "--help")}, rounds=5)
    yield make_overhead_result("`dcnn --help` against `import torch`", times["help"], times["torch"], 0.2)
    yield make_overhead_result("`import dcnn` against `import timm`", times["dcnn"], times["timm"], 1.1)


def run_baseline_loop(recipe: Recipe) -> Generator[None, None, None]:
    """Train the recipe's model on its batches in plain PyTorch, and yield after each step."""
    with closing(ImageData.from_settings(recipe.data)) as data:
        model = timm.create_model(recipe.model.name, num_classes=len(data.classes))
        model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9, weight_decay=1e-4, fused=True)
        for images, labels in data.train_batches(range(recipe.trainer.max_steps)):
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
            yield


class InterleavedStepTimer(Callback):
    """Runs a step of `baseline` before each step of the Trainer, since a machine's speed drifts."""

    def __init__(self, baseline: Iterator[None], clock: Callable[[], float]) -> None:
        self.baseline, self.clock = baseline, clock
        self.switch_times: list[float] = []

    def on_train_batch_start(self, *_: object) -> None:
        # The baseline runs without deterministic mode. Switching it is timed for neither loop.
        end_time = self.clock()
        torch.use_deterministic_algorithms(False)
        baseline_start_time = self.clock()
        next(self.baseline)
        baseline_end_time = self.clock()
        torch.use_deterministic_algorithms(True)
        self.switch_times += [end_time, baseline_start_time, baseline_end_time, self.clock()]


def measure_step(
    model_name: str, data: dict[str, Any], step_count: int, max_ratio: float, clock: Callable[[], float]
) -> BenchmarkResult:
    """Time from the start of one step to the start of the next, so loading, averaging and logging count."""
    trainer = {"max_steps": step_count, "limit_val_batches": 1, "accelerator": "cpu"}
    recipe = load_recipe(
        Recipe(), {"model.name": model_name, "optim.lr": 1e-6, "data": data, "trainer": trainer}
    )
    with tempfile.TemporaryDirectory() as output_directory, closing(run_baseline_loop(recipe)) as baseline:
        timer = InterleavedStepTimer(baseline, clock)
        fit(recipe, output_directory, callbacks=[timer])
    intervals = [after - before for before, after in pairwise(timer.switch_times)][4 * WARMUP_STEP_COUNT :]
    fit_seconds, baseline_seconds = statistics.mean(intervals[3::4]), statistics.mean(intervals[1::4])
    label = f"A `{model_name}` step of `dcnn fit` against a bare loop's"
    return make_overhead_result(label, fit_seconds, baseline_seconds, max_ratio)


def measure_step_overhead(clock: Callable[[], float], step_count: int = 400) -> BenchmarkResult:
    batch_size, generator = 2, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        for index in range(batch_size * step_count):
            path = Path(directory, f"class{index % 2}", f"{index}.png")
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(generator.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(path)
        data = {"path": directory, "batch_size": batch_size, "in_memory": True, "holdout": 0}
        return measure_step("tiny_layers", data, step_count, 1.15, clock)


def measure_epoch(
    label: str, image_directory: Path, script_path: Path, dcnn_options: str, timm_options: str, target: float
) -> BenchmarkResult:
    """Time whole commands. Both average the weights, validate the raw and the averaged ones, and save."""
    num_classes = sum(path.is_dir() for path in (image_directory / "train").iterdir())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    worker_count = 8 if device == "cuda" else 1
    dcnn_options += (
        f" --data.batch_size {BATCH_SIZE} --data.workers {worker_count} --optim.warmup_epochs 0"
        " --trainer.max_epochs 1 --trainer.devices 1"
    )
    timm_options += (
        f" --num-classes {num_classes} --batch-size {BATCH_SIZE} --workers {worker_count} --warmup-epochs 0"
        f" --epochs 1 --color-jitter 0 --channels-last --model-ema --val-split val --device {device}"
        " --device-modules benchmarks.timm_expanded" + " --amp --amp-dtype bfloat16" * (device == "cuda")
    )
    # Through runpy, so that the working directory stays on sys.path and not that of train.py.
    launcher_code = f"import runpy; runpy.run_path({str(script_path)!r}, run_name='__main__')"
    times = []
    for command in (
        [DCNN, "fit", "imagenet_dcnn", *dcnn_options.split(), "--data.path", image_directory, "--out"],
        [
            sys.executable,
            "-c",
            launcher_code,
            *timm_options.split(),
            "--data-dir",
            image_directory,
            "--output",
        ],
    ):
        with tempfile.TemporaryDirectory() as output_directory:
            start_time = time.perf_counter()
            run_command(*command, output_directory)
            times.append(time.perf_counter() - start_time)
    return BenchmarkResult.from_times(f"{label}: `dcnn fit` against timm's `train.py`", *times, target)


def measure_training_epochs(image_directory: Path, script_path: Path) -> Iterator[BenchmarkResult]:
    for model, timm_model, target in (("resnet18", "resnet18", 1.0), ("dcnn_vgg16", "expanded_vgg16", 2.0)):
        dcnn_options = f"--model.name {model} --model.args null --data.image_size {IMAGE_SIZE}"
        timm_options = f"--model {timm_model} --img-size {IMAGE_SIZE} --lr 0.0125"
        yield measure_epoch(
            f"An epoch of `{model}`", image_directory, script_path, dcnn_options, timm_options, target
        )


def measure_finetuning_epochs(
    image_directory: Path, script_path: Path, image_size: int
) -> Iterator[BenchmarkResult]:
    """Fine-tune with AdamW and layer decay. The initial weights are random, which changes no timing."""
    for model, model_kwargs in (("resnet18", ""), ("vit_tiny_patch16_224", f"img_size={image_size}")):
        with tempfile.NamedTemporaryFile(suffix=".pth") as weights_file:
            torch.save(timm.create_model(model).state_dict(), weights_file.name)
            dcnn_options = (
                f"--model.name {model} --model.args null --model.init {weights_file.name}"
                f" --data.image_size {image_size} --optim.name adamw --optim.lr 3e-4"
                " --optim.reference_batch_size null --optim.weight_decay 0.05 --optim.layer_decay 0.75"
            )
            timm_options = (
                f"--model {model} --model-kwargs {model_kwargs} --pretrained --pretrained-path "
                f"{weights_file.name}"
                f" --img-size {image_size} --opt adamw --lr 3e-4 --weight-decay 0.05 --layer-decay 0.75"
            )
            yield measure_epoch(
                f"Fine-tuning `{model}`", image_directory, script_path, dcnn_options, timm_options, 1.0
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="?", help="train/ and val/ directories, as in Imagenette")
    parser.add_argument("train_py", type=Path, nargs="?", help="train.py from timm's repository")
    parser.add_argument("--only", nargs="+", help="overhead, start-up, step, epochs or finetuning")
    parser.add_argument("--finetuning-size", type=int, default=IMAGE_SIZE, help="the image size in pixels")
    parser.add_argument("--cpu-time", action="store_true", help="time steps by the main thread's CPU time")
    arguments = parser.parse_args()
    image_directory, script_path = arguments.images, arguments.train_py
    clock = time.thread_time if arguments.cpu_time else time.perf_counter
    data = {"path": image_directory, "batch_size": BATCH_SIZE, "image_size": IMAGE_SIZE}
    benchmarks = {"overhead": lambda: [measure_step_overhead(clock)]}
    if image_directory:
        benchmarks["start-up"] = measure_start_up
        benchmarks["step"] = lambda: [measure_step("dcnn_vgg16", data, 40, 1.05, clock)]
    if script_path:
        benchmarks["epochs"] = partial(measure_training_epochs, image_directory, script_path)
        benchmarks["finetuning"] = partial(
            measure_finetuning_epochs, image_directory, script_path, arguments.finetuning_size
        )
    if unavailable := set(arguments.only or ()) - benchmarks.keys():
        parser.error(f"--only is {min(unavailable)}, but these arguments allow {', '.join(benchmarks)}")
    results = (result for name in arguments.only or benchmarks for result in benchmarks[name]())
    print(describe_hardware(), format_results(log_rows(results)), sep="\n\n")


if __name__ == "__main__":
    main()
