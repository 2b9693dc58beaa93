"""Timing alternatives against each other, and the Markdown table that every benchmark prints."""

import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch


def benchmark_interleaved(
    alternatives: Mapping[str, Callable[[], object]], seconds: float = 1.0, rounds: int = 3
) -> dict[str, float]:
    """Return the median seconds per call of each alternative, after one warm-up call.

    The calls alternate for at least `seconds` and `rounds`, so that a change in load affects all equally.
    """
    for function in alternatives.values():
        _measure_call(function)
    samples: dict[str, list[float]] = {name: [] for name in alternatives}
    deadline = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < deadline:
        for name, function in alternatives.items():
            samples[name].append(_measure_call(function))
        rounds -= 1
    return {name: statistics.median(times) for name, times in samples.items()}


def _measure_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


@dataclass(frozen=True)
class BenchmarkResult:
    """One comparison. `ratio` must reach `target`, or stay within it if `is_upper_limit`."""

    label: str
    measured: str
    baseline: str
    ratio: float
    target: float | None = None
    is_upper_limit: bool = False

    @classmethod
    def from_times(
        cls, label: str, measured: float, baseline: float, target: float | None = None
    ) -> "BenchmarkResult":
        return cls(label, format_duration(measured), format_duration(baseline), baseline / measured, target)

    def format_cells(self) -> list[str]:
        target_cells = ["", ""]
        if self.target is not None:
            is_met = self.ratio <= self.target if self.is_upper_limit else self.ratio >= self.target
            target_cells = [
                f"{'≤ ' if self.is_upper_limit else ''}{self.target:g}×",
                "yes" if is_met else "NO",
            ]
        return [self.label, self.measured, self.baseline, f"{self.ratio:.2f}×", *target_cells]


def log_rows(rows: Iterable[BenchmarkResult]) -> Iterator[BenchmarkResult]:
    """Print each row on stderr as soon as it is known, since a whole table takes minutes."""
    for row in rows:
        print(*row.format_cells(), sep="  ", file=sys.stderr)
        yield row


def format_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_header(*titles: str) -> str:
    return f"{format_row(*titles)}\n{format_row(*['---'] * len(titles))}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([format_header(*header), *(format_row(*cells) for cells in rows)])


def format_results(rows: Iterable[BenchmarkResult]) -> str:
    return format_table(
        ["Workload", "dcnn", "Baseline", "Ratio", "Target", "Met"], (row.format_cells() for row in rows)
    )


def describe_hardware(device: str = "cpu") -> str:
    """Return one line on the hardware and software, to print with a table."""
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu_name = next(
        (line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine()
    )
    thread_summary = f"{torch.get_num_threads()} thread(s) on {os.cpu_count()} cores"
    return (
        f"{cpu_name} ({torch.backends.cpu.get_cpu_capability()}), {thread_summary}, torch {torch.__version__}"
    )
