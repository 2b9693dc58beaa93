"""Progress as a bar on a terminal, as log lines, and in status.json."""

import logging
import math
import sys
import time
from collections.abc import Callable
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from dcnn.run_directory import MetricsRow
from dcnn.training.job import EVALUATION_SPLITS, WEIGHT_SUFFIXES, format_batch_limit
from dcnn.training.loop import StepSchedule

logger = logging.getLogger(__name__)

LINE_INTERVAL_SECONDS = 60


class ProgressReporter:
    """Reports the steps and epochs of one attempt.

    Args:
        first_step: The steps that were complete when the attempt started.
        is_global_zero: Other ranks report nothing.
        enable_bar: Whether a terminal gets a bar in place of a line every LINE_INTERVAL_SECONDS.
        on_progress: Called with the step and the steps per second, which are None at first.
    """

    def __init__(
        self,
        schedule: StepSchedule,
        first_step: int,
        is_global_zero: bool,
        enable_bar: bool,
        on_progress: Callable[[int, float | None], None],
    ) -> None:
        self._schedule, self._is_global_zero, self._on_progress = schedule, is_global_zero, on_progress
        self._epoch_count = math.ceil(schedule.total_steps / schedule.steps_per_epoch)
        self._first_report: tuple[int, float] | None = None  # step and time
        self._last_line_time = time.monotonic()
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (is_global_zero and enable_bar and sys.stderr.isatty()),
        )
        self._task = self._bar.add_task("", total=schedule.total_steps, completed=first_step)

    def report_step(self, step: int, loss: float, images_per_second: float) -> None:
        now = time.monotonic()
        # The first step includes the warm-up, so the estimate of the remaining time starts after it.
        self._first_report = self._first_report or (step, now)
        self._on_progress(step, self._compute_step_rate(step))
        text = f"{self._format_position(step)}  loss {loss:.4f}  {images_per_second:,.0f} images/s"
        text += self._format_remaining_time(step)
        if not self._bar.disable:
            self._bar.update(self._task, completed=step, description=text)
            self._bar.start()
            self._bar.refresh()
        elif now - self._last_line_time > LINE_INTERVAL_SECONDS:
            self.log_line(text)

    def report_epoch(self, row: MetricsRow, is_last: bool = False) -> None:
        step = int(row["step"])
        parts = [self._format_position(step), f"loss {row['train_loss']:.4f}"]
        for split in EVALUATION_SPLITS:
            if (raw_top1 := row.get(f"{split}_top1")) is not None:
                parts.append(f"{split} top-1 {raw_top1:.2f}%")
            if (averaged_top1 := row.get(f"{split}_top1{WEIGHT_SUFFIXES['averaged']}")) is not None:
                parts.append(f"averaged {averaged_top1:.2f}%")
        text = "  ".join(parts) + format_batch_limit(row) + f"  {row['images_per_second']:,.0f} images/s"
        self.log_line(text + (self._format_remaining_time(step) if self._bar.disable and not is_last else ""))

    def log_line(self, text: str) -> None:
        self._last_line_time = time.monotonic()
        if self._is_global_zero:
            self.close()  # the next report_step draws the bar again, below the line
            logger.info(text)

    def close(self) -> None:
        """Erase the bar."""
        if self._bar.live.is_started:
            self._bar.stop()

    def _compute_step_rate(self, step: int) -> float | None:
        if self._first_report is None or step <= self._first_report[0]:
            return None
        first_step, first_time = self._first_report
        return (step - first_step) / (time.monotonic() - first_time)

    def _format_position(self, step: int) -> str:
        epoch = math.ceil(step / self._schedule.steps_per_epoch)
        return f"epoch {epoch}/{self._epoch_count}  step {step:,}/{self._schedule.total_steps:,}"

    def _format_remaining_time(self, step: int) -> str:
        remaining_steps, step_rate = self._schedule.total_steps - step, self._compute_step_rate(step)
        if not (remaining_steps and step_rate):
            return ""
        return f"  {timedelta(seconds=round(remaining_steps / step_rate))} left"
