"""How each command's time and memory grow with its input: `python -m benchmarks.commands IMAGES`."""

import argparse
import os
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import dcnn.training.runner  # noqa: F401 - Imported once, so that the times exclude start-up.
from benchmarks.loading_fixtures import symlink_images
from benchmarks.timing import format_duration, format_table
from dcnn.cli.main import main

# The image count, and the width of a second network. The larger one has ten times as many weights.
WORKLOAD_SIZES = ((500, 0.316), (5000, 1.0))
NARROW_MODEL_ARGUMENTS = (
    "photos --data.path images --model.args.width 0.125 --data.image_size 32 --trainer.max_epochs 1"
)
WIDE_MODEL_ARGUMENTS = (
    "photos --data.path images --model.name cnn_vgg16 --data.image_size 32 --trainer.max_steps 1"
)
COMMANDS = {
    "`pack`": "pack images pack",
    "`check`": f"check {NARROW_MODEL_ARGUMENTS} --all_images",
    "`fit`, an epoch": f"fit {NARROW_MODEL_ARGUMENTS} --out narrow",
    "`resume`, an epoch": "resume narrow --trainer.max_epochs 2",
    "`evaluate`": "evaluate narrow --split all",
    "`predict`": "predict narrow images --csv",
    "`report`": "report narrow",
    "`fit`, a step †": f"fit {WIDE_MODEL_ARGUMENTS} --trainer.limit_val_batches 1 --out wide "
    "--model.args.width WIDTH",
    "`export` †": "export wide exported",
    "`export` to ONNX †": "export wide model.onnx",
    "`correlate` †": "correlate wide",
    "`suggest` †": "suggest wide",
}


def measure_command(command: str) -> str:
    """Run `command` in a forked process, and return its time and peak memory."""
    start = time.perf_counter()
    if (child_pid := os.fork()) == 0:
        with open(os.devnull, "w") as sys.stdout:  # noqa: PTH123
            os._exit(main(command.split()))
    _, status, usage = os.wait4(child_pid, 0)
    if status:
        raise SystemExit(f"dcnn {command} failed.")
    return f"{format_duration(time.perf_counter() - start)}, {usage.ru_maxrss / 2**20:.2f} GiB"


def measure_commands(image_directory: Path, image_count: int, width: float) -> list[str]:
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        symlink_images(image_directory, Path("images"), image_count)
        return [measure_command(command.replace("WIDTH", str(width))) for command in COMMANDS.values()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of at least 5,000 distinct images")
    source = parser.parse_args().images.resolve()
    columns = [measure_commands(source, *size) for size in WORKLOAD_SIZES]
    print(format_table(["Command", "Small", "Ten times as large"], zip(COMMANDS, *columns, strict=True)))
