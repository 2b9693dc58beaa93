"""Charts of metrics and filter correlation, and their files.

Figures are created without pyplot, so no window opens and no global setting changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from dcnn.analysis.correlation import LayerCorrelation
from dcnn.analysis.run_record import RunRecord
from dcnn.errors import UserError
from dcnn.fileio import atomic_write, check_replaceable

# Okabe and Ito's colors, which color-blind readers can tell apart, and three more.
COLORS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000000",
    "#8c564b",
    "#999933",
    "#6a3d9a",
)
GRAY = "#b4bac2"
MAX_POINTS_WITH_MARKERS = 15

# Stored in the metadata of each file, so that a later chart may replace it.
CREATOR = "dcnn plot"
_CREATOR_KEYS = {".pdf": "Creator", ".svg": "Creator", ".png": "Software"}
_SIGNATURES = {".pdf": "/Creator ({})", ".svg": "<dc:title>{}</dc:title>", ".png": "tEXtSoftware\0{}"}
_MAX_FILE_BYTES = 2**26

# A logarithmic scale is used only if the values span a factor of ten.
AxisScale = Literal["linear", "from zero", "logarithmic"]


@dataclass(frozen=True)
class Curve:
    """A metric by epoch. `deviations` is the half-width of a band around `values`."""

    epochs: np.ndarray
    values: np.ndarray
    color: str
    deviations: np.ndarray | None = None
    is_dashed: bool = False
    has_markers: bool = True


def average_curves(
    runs: Sequence[RunRecord], column: str, color: str, is_dashed: bool = False
) -> Curve | None:
    """Return the mean and standard deviation of `column` at the epochs that all `runs` have, if any."""
    series = [run.get_series(column) for run in runs]
    if not (epochs := sorted(set(series[0]).intersection(*series))):
        return None
    values = np.array([[run_series[epoch] for epoch in epochs] for run_series in series])
    deviations = values.std(axis=0, ddof=1) if len(runs) > 1 else None
    return Curve(np.array(epochs), values.mean(axis=0), color, deviations, is_dashed)


def plot_curves(axes: Axes, curves: Sequence[Curve], scale: AxisScale) -> None:
    """Draw `curves` on `axes`. Gray curves lie behind the others and have no band."""
    for curve in curves:
        is_background = curve.color == GRAY
        has_markers = curve.has_markers and len(curve.epochs) < (
            2 if is_background else MAX_POINTS_WITH_MARKERS
        )
        axes.plot(
            curve.epochs,
            curve.values,
            color=curve.color,
            linestyle="--" if curve.is_dashed else "-",
            linewidth=0.7 if is_background else 1.4,
            marker="o" if has_markers else "",
            markersize=2.5,
            zorder=1 if is_background else 3,
        )
    low = min(curve.values.min() for curve in curves)
    high = max(curve.values.max() for curve in curves)
    if scale == "logarithmic" and 0 < 10 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_ylim(axes.get_ylim())  # a band may reach zero, which would stretch the axis
    else:
        axes.ticklabel_format(axis="y", useOffset=False)
    for curve in curves:
        if curve.deviations is not None and curve.color != GRAY:
            bounds = curve.values - curve.deviations, curve.values + curve.deviations
            axes.fill_between(curve.epochs, *bounds, color=curve.color, alpha=0.15, linewidth=0, zorder=2)
    if scale == "from zero":
        axes.set_ylim(0, axes.get_ylim()[1])
    axes.xaxis.set_major_locator(MaxNLocator(nbins=7, integer=True, steps=[1, 2, 5, 10]))
    axes.set_xlabel("Epoch")


def draw_curves(curves: Sequence[Curve], scale: AxisScale) -> Figure:
    figure, (axes,) = create_figure(4.2, 2.6)
    plot_curves(axes, curves, scale)
    return figure


def draw_correlation(layers: Sequence[LayerCorrelation], measure_name: str = "1-translation") -> Figure:
    """Draw the paper's chart: for each layer, the bars of the trained and of Gaussian filters."""
    figure, (axes,) = create_figure(min(12, max(4.2, 1.5 + 0.42 * len(layers))), 2.8)
    layer_numbers = range(1, len(layers) + 1)
    axes.bar(
        layer_numbers,
        [layer.score for layer in layers],
        -0.38,
        align="edge",
        color=COLORS[0],
        label="trained",
    )
    axes.bar(
        layer_numbers, [layer.gaussian for layer in layers], 0.38, align="edge", color=GRAY, label="Gaussian"
    )
    axes.set(
        xlabel="Layer", ylabel=f"{measure_name} correlation", xticks=layer_numbers[:: len(layers) // 30 + 1]
    )
    axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.98))
    return figure


def create_figure(width: float, height: float, panel_count: int = 1) -> tuple[Figure, list[Axes]]:
    """Create a figure of `width` × `height` inches with a row of panels."""
    figure = Figure((width, height), layout="constrained")
    panels = list(figure.subplots(1, panel_count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.spines["bottom"].set_color(GRAY)
        axes.tick_params(which="both", length=0, pad=4, labelsize=9)
        axes.grid(axis="y", color="#e6e9ed")
        axes.set_axisbelow(True)
    return figure, panels


def check_chart_destination(path: Path) -> None:
    """Refuse an unknown format, and an existing file that `save_chart` did not write."""
    if path.suffix.lower() not in _CREATOR_KEYS:
        raise UserError(f"A chart's file name must end in .png, .svg or .pdf; got {path}.")
    check_replaceable(path, _is_own_chart, "a chart")


def save_chart(figure: Figure, path: Path) -> None:
    check_chart_destination(path)
    suffix = path.suffix.lower()
    # Type 42 embeds TrueType fonts. Many publishers reject matplotlib's default, Type 3.
    with atomic_write(path) as temporary_path, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(temporary_path, format=suffix[1:], dpi=150, metadata={_CREATOR_KEYS[suffix]: CREATOR})


def _is_own_chart(path: Path) -> bool:
    signature = _SIGNATURES[path.suffix.lower()].format(CREATOR).encode()
    return path.stat().st_size <= _MAX_FILE_BYTES and signature in path.read_bytes()
