"""The figure of a comparison: accuracy against parameters, against multiply-adds and against epochs."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from dcnn.analysis.charts import COLORS, GRAY, average_curves, create_figure, plot_curves
from dcnn.analysis.comparison import SPLIT_TITLES, Comparison, GroupResult
from dcnn.analysis.formatting import format_mark_notes, format_marks

HIGHLIGHTED_COUNT = 4  # besides the baseline, if there are more groups than colors
MAX_LABEL_LENGTH = 100
LEGEND_WIDTH = 130  # in characters


def assign_colors(results: Sequence[GroupResult]) -> list[str]:
    """Return a color for each result. With more than ten, all but the baseline and the best are gray."""
    ranked_indices = sorted(
        range(1, len(results)),
        key=lambda index: (not results[index].group.first_run.is_finished, -(results[index].top1_mean or 0)),
    )
    colored_count = len(results) if len(results) <= len(COLORS) else HIGHLIGHTED_COUNT
    colors = dict(zip([0, *sorted(ranked_indices[:colored_count])], COLORS, strict=False))
    return [colors.get(index, GRAY) for index in range(len(results))]


def draw_comparison(comparison: Comparison) -> Figure:
    """Draw the three panels. Error bars and bands are one standard deviation over seeds."""
    results, colors = comparison.results, assign_colors(comparison.results)
    legend_entries = _create_legend_entries(results, colors)
    column_count = max(1, min(len(legend_entries), LEGEND_WIDTH // (max(map(len, legend_entries)) + 8)))
    figure, panels = create_figure(
        10, 2.9 + 0.22 * math.ceil(len(legend_entries) / column_count), panel_count=3
    )
    parameter_axes, mac_axes, curve_axes = panels
    mac_axes.sharey(parameter_axes)
    for result, color in zip(results, colors, strict=True):
        complexity = result.complexity
        _plot_point(parameter_axes, complexity.parameters, result, color)
        _plot_point(mac_axes, complexity.macs, result, color)
        if complexity.shared_macs != complexity.macs:
            _plot_point(mac_axes, complexity.shared_macs, result, color, is_hollow=True)
            mac_counts = np.array([complexity.shared_macs, complexity.macs])
            mac_axes.plot(
                mac_counts, np.full(2, result.top1_mean), color=color, linestyle=":", linewidth=1, zorder=1
            )
    has_sharing = any(result.complexity.shared_macs != result.complexity.macs for result in results)
    _format_count_axis(parameter_axes, "Parameters")
    _format_count_axis(mac_axes, "MACs per image" + " (hollow: shared taps)" * has_sharing)
    parameter_axes.set_ylabel(f"{SPLIT_TITLES[comparison.split].capitalize()} top-1 (%)")
    curves = [average_curves(r.group.runs, r.metric, color) for r, color in zip(results, colors, strict=True)]
    plot_curves(curve_axes, [curve for curve in curves if curve], "linear")
    legend_artist = figure.legend(
        legend_entries.values(),
        legend_entries.keys(),
        loc="outside lower center",
        ncols=column_count,
        frameon=False,
        fontsize=9,
    )
    for text in legend_artist.get_texts():
        text.set_parse_math(False)  # a dollar sign in a name is text
    return figure


def _create_legend_entries(results: Sequence[GroupResult], colors: Sequence[str]) -> dict[str, Line2D]:
    entries = {}
    for result, color in zip(results, colors, strict=True):
        name = "".join(character if character.isprintable() else "?" for character in result.group.name)
        label = name if len(name) <= MAX_LABEL_LENGTH else f"…{name[-MAX_LABEL_LENGTH:]}"
        label = f"{colors.count(GRAY)} other groups" if color == GRAY else label + format_marks(result)
        entries[label] = Line2D([], [], color=color, marker="o", markersize=5)
    sorted_entries = dict(sorted(entries.items(), key=lambda entry: entry[1].get_color() == GRAY))
    return sorted_entries | {note: Line2D([], [], linestyle="") for note in format_mark_notes(results)}


def _plot_point(
    axes: Axes, count: int | None, result: GroupResult, color: str, is_hollow: bool = False
) -> None:
    if count and result.top1_mean is not None:
        axes.errorbar(
            count,
            result.top1_mean,
            yerr=None if is_hollow else result.top1_std,
            color=color,
            marker="o",
            markersize=5,
            markerfacecolor="white" if is_hollow else color,
            elinewidth=1,
            capsize=2,
            zorder=2 if color == GRAY else 3,
        )


def _format_count_axis(axes: Axes, label: str) -> None:
    low, high = axes.dataLim.intervalx
    if 0 < 10 * low < high:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 300 * low else (1,)))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.set_xlim(0, 1.1 * max(high, 1))
        axes.xaxis.set_major_locator(MaxNLocator(nbins=4))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel(label)
