"""The charts of the page: each metric by epoch, with one curve per group."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dcnn.analysis.charts import AxisScale, Curve, average_curves, draw_curves
from dcnn.analysis.groups import RunGroup
from dcnn.analysis.report.data_urls import encode_chart
from dcnn.recipe.loading import resolve_recipe
from dcnn.recipe.optim import compute_learning_rate

SCHEDULE_POINT_COUNT = 200

# The title, the column of metrics.csv and the scale of the vertical axis.
CHARTS: tuple[tuple[str, str, AxisScale], ...] = (
    ("Validation top-1 (%)", "val_top1", "linear"),
    ("Validation loss", "val_loss", "logarithmic"),
    ("Test top-1 (%)", "test_top1", "linear"),
    ("Test loss", "test_loss", "logarithmic"),
    ("Training loss", "train_loss", "logarithmic"),
    ("Learning rate", "lr", "from zero"),
    ("Images per second", "images_per_second", "from zero"),
)


def draw_metric_charts(groups: Sequence[RunGroup], colors: Sequence[str], show_raw: bool) -> dict[str, str]:
    """Return the data URL of each chart that has a curve, by title. `show_raw` adds dashed raw curves."""
    charts = {}
    for title, column, scale in CHARTS:
        curves: list[Curve | None] = []
        for group, color in zip(groups, colors, strict=True):
            selected_column = group.first_run.select_column(column, "averaged")
            if column == "lr":
                curves.append(compute_learning_rate_curve(group, color))
            else:
                curves.append(average_curves(group.runs, selected_column, color))
            if show_raw and selected_column != column:
                curves.append(average_curves(group.runs, column, color, is_dashed=True))
        if available_curves := [curve for curve in curves if curve]:
            charts[title] = encode_chart(draw_curves(available_curves, scale))
    return charts


def compute_learning_rate_curve(group: RunGroup, color: str) -> Curve | None:
    """Return the learning rate by step, which shows a warm-up that metrics.csv is too coarse for.

    The logged rates are returned instead if they do not follow the recipe, as after a change of length.
    """
    run, logged_curve = group.first_run, average_curves(group.runs[:1], "lr", color)
    if logged_curve is None or not run.total_steps:
        return logged_curve
    optim = resolve_recipe(run.recipe).optim.scale_to_batch_size(run.settings["data.batch_size"])

    def compute_rates(steps: Sequence[int]) -> np.ndarray:
        return np.array(
            [compute_learning_rate(optim, step, run.steps_per_epoch, run.total_steps) for step in steps]
        )

    last_steps = [int(row["step"]) - 1 for row in run.history]
    if not np.allclose(compute_rates(last_steps), [row["lr"] for row in run.history], atol=0):
        return logged_curve
    warmup_steps = min(round(optim.warmup_epochs * run.steps_per_epoch), last_steps[-1])
    steps = sorted({*np.linspace(0, last_steps[-1], SCHEDULE_POINT_COUNT, dtype=int).tolist(), warmup_steps})
    epochs = (np.array(steps) + 1) / run.steps_per_epoch
    return replace(logged_curve, epochs=epochs, values=compute_rates(steps), has_markers=len(steps) == 1)
