"""The commands `report`, `correlate` and `suggest`."""

import logging
import shlex
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Literal

from dcnn.cli.output import print_table, show_image_progress
from dcnn.errors import UserError
from dcnn.experiments.discovery import find_runs
from dcnn.inference.options import DEFAULT_DATA, LabeledData, WeightsKind

logger = logging.getLogger(__name__)


def report(
    run: list[str], *, out: str = "report.html", data: LabeledData = DEFAULT_DATA, max_images: int = 10_000
) -> None:
    """Write one self-contained HTML page about one run or several.

    Args:
        run: Run directories, finished or not, directories to search for runs, or checkpoints.
        out: The page: a new file, or an earlier report to replace.
        data: The images in which to look for misclassifications.
        max_images: The maximum number of images to evaluate for each group of runs. 0 evaluates none.
    """
    paths = find_runs(run)

    from dcnn.analysis.report.page import write_report

    with show_image_progress() as progress:
        analyses = write_report(paths, Path(out).expanduser(), data, max_images, progress)
    for analysis in analyses:
        for warning in analysis.warnings:
            logger.warning(f"{analysis.record.name}: {warning}")
    print(f"Wrote {out}")


def correlate(
    model: str,
    *,
    k: int = 1,
    transform: Literal["translation", "rotation"] = "translation",
    weights: WeightsKind = "averaged",
    plot: str | None = None,
    json: bool = False,
) -> None:
    """Measure how nearly each layer's filters are shifted or rotated copies of one another.

    Args:
        model: A run directory, a checkpoint, an exported directory or a pretrained timm name.
        k: The largest shift, in pixels along each axis.
        transform: Translations with zero fill, or rotations by 90, 180 and 270 degrees.
        weights: Which weights of a run to use.
        plot: Draw the bar chart to this .png, .svg or .pdf file.
        json: Print JSON instead of the table.
    """
    from dcnn.analysis import charts, correlation
    from dcnn.inference.loading import load

    plot_file = Path(plot).expanduser() if plot else None
    if plot_file:
        charts.check_chart_destination(plot_file)
    layers = correlation.correlate(load(model, weights), k, transform)
    if not layers:
        raise UserError(f"{model} has no convolution with two filters larger than 1×1. Give a CNN or a DCNN.")
    if json:
        print(dumps({"layers": [asdict(layer) for layer in layers]}, indent=2))
    else:
        rows = [
            (
                str(number),
                layer.name,
                "×".join(map(str, layer.shape)),
                f"{layer.score:.3f}",
                f"{layer.gaussian:.3f}",
            )
            for number, layer in enumerate(layers, 1)
        ]
        print_table(("", "layer", "filters", "score", "Gaussian"), rows, "><<>>")
    if plot_file:
        measure = f"{k}-translation" if transform == "translation" else transform
        charts.save_chart(charts.draw_correlation(layers, measure), plot_file)


def suggest(
    model: str, *, budget: float = 0.5, out: str = "suggested.yaml", weights: WeightsKind = "averaged"
) -> None:
    """Choose each layer's meta filters from a trained CNN, and write the recipe of that DCNN.

    Args:
        model: A run directory, a checkpoint, an exported directory or a pretrained timm name.
        budget: The maximum weight count of the layers, as a ratio of their current count.
        out: The recipe file: a new one, or an earlier suggestion to replace.
        weights: Which weights of a run to use.
    """
    from dcnn.analysis.suggested_recipe import write_suggested_recipe

    choices, recipe = write_suggested_recipe(model, Path(out).expanduser(), budget, weights)
    rows = [
        (c.name, c.notation, f"{c.plain_weight_count:,}", f"{c.weight_count:,}", f"{c.fit_error:.1%}")
        for c in choices
    ]
    before, after = sum(c.plain_weight_count for c in choices), sum(c.weight_count for c in choices)
    total = ("total", f"{after / before:.3f} of the weights", f"{before:,}", f"{after:,}", "")
    print_table(("layer", "suggestion", "weights now", "suggested", "fit error"), [*rows, total], "<<>>>")
    has_data = recipe.data.path or recipe.data.dataset
    print(f"\nTrain it with: dcnn fit {shlex.quote(out)}{'' if has_data else ' --data.path DIRECTORY'}")
