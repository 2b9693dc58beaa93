"""`make gpu-check`: the CUDA tests and the GPU benchmarks, in under ten minutes.

Each section is a process of its own that writes its table line by line, so a failure loses nothing else.
Most of a section's time goes to compiling. So all first run side by side with the tests, which fills the
compilers' caches, and then one at a time to be measured.
"""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

IMAGES_PLACEHOLDER = object()  # Stands for the image directory among a section's arguments.
SECTIONS = {
    "step_32": ("gpu.steps", "compare_steps", 32),
    "candidates": ("gpu.layers", "measure_all_candidates"),
    "fit": ("gpu.training", "compare_fit_with_resident_step", IMAGES_PLACEHOLDER),
    "cifar": ("gpu.training", "compare_cifar_with_stock_lightning"),
    "loader": ("gpu.training", "measure_loader", IMAGES_PLACEHOLDER),
    "step_128": ("gpu.steps", "compare_steps", 128),
    "model_layers": ("gpu.layers", "compare_model_layers"),
    "other_layers": ("gpu.layers", "compare_other_layers"),
}
WARM_UP_TIMEOUT, SECTION_TIMEOUT, TOTAL_TIMEOUT = 240, 120, 570


def run_section(name: str, image_directory: Path) -> None:
    module_name, function_name, *arguments = SECTIONS[name]
    measure = getattr(importlib.import_module(f"benchmarks.{module_name}"), function_name)
    for line in measure(
        *(image_directory if argument is IMAGES_PLACEHOLDER else argument for argument in arguments)
    ):
        print(line, flush=True)


def start_process(
    arguments: Sequence[object], output_path: Path, **environment: str
) -> subprocess.Popen[bytes]:
    """Run Python in a new process group. Its stdout goes to `output_path`, and its stderr beside it."""
    with output_path.open("w") as stdout, output_path.with_suffix(".log").open("w") as stderr:
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(
            command, stdout=stdout, stderr=stderr, env=os.environ | environment, process_group=0
        )


def wait_for_process(process: subprocess.Popen[bytes], deadline: float) -> str:
    try:
        return "FAILED" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # Lets pytest print the failures so far.
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return "TIMED OUT"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_checks(
    section_names: Sequence[str], image_directory: Path, output_directory: Path, temp_directory: Path
) -> bool:
    start, statuses = time.monotonic(), []

    def start_section(name: str, output_path: Path, cache_name: str) -> subprocess.Popen[bytes]:
        arguments = ["-m", "benchmarks.gpu_check", "--section", name, "--images", image_directory]
        return start_process(arguments, output_path, XDG_CACHE_HOME=str(temp_directory / cache_name))

    def report_status(name: str, status: str) -> None:
        statuses.append(status)
        output_path = output_directory / f"{name}.md"
        print(
            f"\n## {name}: {status} at {time.monotonic() - start:.0f} s\n\n{output_path.read_text()}",
            flush=True,
        )
        if status != "passed":
            print(*output_path.with_suffix(".log").read_text().splitlines()[-12:], sep="\n", flush=True)

    # Choices that were tuned on a shared GPU must not reach the measurements, hence two cache directories.
    warm_up_processes = [
        start_section(name, temp_directory / f"{name}.md", "warm-up") for name in section_names
    ]
    # Only the files with GPU tests are collected, since others import packages that a container lacks.
    test_paths = [path for path in sorted(Path("tests").rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    arguments = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-m",
        "gpu",
        *test_paths,
        *["-n4"] * bool(find_spec("xdist")),
    ]
    test_process = start_process(
        arguments, output_directory / "tests.md", XDG_CACHE_HOME=str(temp_directory / "warm-up")
    )
    report_status("tests", wait_for_process(test_process, start + WARM_UP_TIMEOUT))
    for process in warm_up_processes:
        wait_for_process(process, start + WARM_UP_TIMEOUT)
    for name in section_names:
        deadline = min(time.monotonic() + SECTION_TIMEOUT, start + TOTAL_TIMEOUT)
        report_status(
            name, wait_for_process(start_section(name, output_directory / f"{name}.md", "measured"), deadline)
        )
    return set(statuses) == {"passed"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--images", type=Path, help="a directory with JPEG photos; by default, generated ones"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--only", choices=list(SECTIONS), nargs="+", default=list(SECTIONS))
    parser.add_argument("--section", choices=list(SECTIONS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.section:
        run_section(options.section, options.images)
        return 0

    import torch

    from benchmarks.timing import describe_hardware
    from tests.support.images import write_class_directories

    if not torch.cuda.is_available():
        sys.exit("make gpu-check needs a CUDA device.")
    print(describe_hardware("cuda"), flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temp_directory:
        image_directory = options.images or write_class_directories(
            Path(temp_directory, "images"), 2, 32, 0, 400
        )
        return 0 if run_checks(options.only, image_directory, options.out, Path(temp_directory)) else 1


if __name__ == "__main__":
    sys.exit(main())
