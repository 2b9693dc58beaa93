"""The commands `evaluate`, `predict` and `export`."""

import logging
import sys
import textwrap
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from csv import writer as create_csv_writer
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dcnn.cli.output import escape_csv_cell, measure_cell_width, print_row, print_table, show_image_progress
from dcnn.console import escape_control_characters
from dcnn.errors import UserError
from dcnn.inference.options import (
    DEFAULT_BATCHING,
    DEFAULT_DATA,
    Batching,
    CropCount,
    ExportFormat,
    LabeledData,
    WeightsKind,
)

if TYPE_CHECKING:
    from dcnn.inference.prediction import Prediction

logger = logging.getLogger(__name__)


def evaluate(
    model: list[str],
    *,
    data: LabeledData = DEFAULT_DATA,
    split: str | None = None,
    weights: WeightsKind = "averaged",
    crops: CropCount = 1,
    restrict_classes: bool = False,
    per_class: bool = False,
    json: bool = False,
) -> None:
    """Evaluate a model, or an ensemble of several, on labeled images.

    Under srun or torchrun the images are sharded over the ranks.

    Args:
        model: A run directory, a checkpoint, an export or a pretrained timm name. Several form one ensemble.
        data: The images to evaluate on.
        split: train, val, test, or all of a bare directory of classes. By default val, else test, else all.
        weights: Which weights of a run to use.
        crops: The center crop; with its horizontal flip; with the corners too; or GoogLeNet's 144 crops.
        restrict_classes: Drop the logits of the model's classes that have no images in the data.
        per_class: List every class in the table. JSON always does.
        json: Print JSON instead of the table.
    """
    from dcnn.inference.evaluation import evaluate_models

    with show_image_progress() as progress:
        summary = evaluate_models(model, data, split, weights, crops, restrict_classes, progress)
    if summary is None:  # rank zero prints
        return
    if json:
        print(dumps(summary, indent=2))
        return
    if per_class:
        _print_per_class_metrics(summary["per_class"])
    _print_metrics(summary, restrict_classes)


def _print_per_class_metrics(metrics_by_class: dict[str, dict[str, float]]) -> None:
    from dcnn.inference.labels import get_class_description

    rows = [
        (f"{metrics['top1']:.2f}%", str(metrics["samples"]), get_class_description(name))
        for name, metrics in metrics_by_class.items()
    ]
    print_table(("top-1", "images", "class"), rows, ">><")
    print()


def _print_metrics(summary: dict[str, Any], restrict_classes: bool) -> None:
    if len(summary["models"]) > 1:
        print(escape_control_characters(f"ensemble of {', '.join(summary['models'])}"))
    if restrict_classes:
        print(f"logits restricted to the data's {summary['num_classes']:,} classes")
    for k in (1, 5):
        low, high = summary[f"top{k}_interval"]
        print(f"top-{k}   {summary[f'top{k}']:.2f}%  (95% interval {low:.2f} to {high:.2f})")
    print(f"loss    {summary['loss']:.4f}")
    print(f"images  {summary['samples']}")
    print(f"balanced accuracy  {summary['balanced_accuracy']:.2f}%")
    print(f"macro F1           {summary['macro_f1']:.2f}%")


def predict(
    model: str,
    path: list[str],
    *,
    top_k: int = 5,
    data: Batching = DEFAULT_BATCHING,
    weights: WeightsKind = "averaged",
    crops: CropCount = 1,
    json: bool = False,
    csv: bool = False,
) -> None:
    """Print the most probable classes of images.

    Rows are printed as they are computed. Each unreadable file is named on stderr, and gives exit status 2.

    Args:
        model: A run directory, a checkpoint, an export or a pretrained timm name.
        path: Image files, or directories to search for them.
        top_k: The number of classes to list for each image.
        data: How images are decoded and batched.
        weights: Which weights of a run to use.
        crops: The center crop; with its horizontal flip; with the corners too; or GoogLeNet's 144 crops.
        json: Print JSON instead of the table.
        csv: Print CSV instead of the table.
    """
    if json and csv:
        raise UserError("--json and --csv exclude each other. Choose one.")
    from dcnn.data.readers.image_folder import find_images
    from dcnn.inference import prediction
    from dcnn.inference.ensemble import Ensemble
    from dcnn.inference.loading import load_model_or_onnx

    files = find_images(path)
    results = prediction.predict(Ensemble([load_model_or_onnx(model, weights)], data), files, top_k, crops)
    error_count = 0

    def iter_readable() -> Generator["Prediction", None, None]:
        nonlocal error_count
        # On a terminal the rows themselves show the progress, and a bar would overwrite them.
        with show_image_progress(allow_bar=not sys.stdout.isatty()) as progress:
            for done_count, result in enumerate(results, 1):
                if isinstance(result, prediction.Prediction):
                    yield result
                    sys.stdout.flush()
                else:
                    error_count += 1
                    logger.error(escape_control_characters(f"Cannot read {result.name}: {result.reason}."))
                progress(done_count, len(files))

    with closing(iter_readable()) as predictions:
        if json:
            _print_predictions_as_json(predictions)
        elif csv:
            _print_predictions_as_csv(predictions)
        else:
            _print_predictions_as_table(predictions, files)
    if error_count:
        raise UserError(f"{error_count:,} of {len(files):,} files could not be read. They are named above.")


def _print_predictions_as_json(results: Iterable["Prediction"]) -> None:
    print("[", end="")
    for index, result in enumerate(results):
        print("," if index else "", textwrap.indent(dumps(asdict(result), indent=2), "  "), sep="\n", end="")
    print("\n]")


def _print_predictions_as_csv(results: Iterable["Prediction"]) -> None:
    writer = create_csv_writer(sys.stdout)
    writer.writerow(("path", "rank", "label", "probability"))
    writer.writerows(
        (escape_csv_cell(result.path), rank, escape_csv_cell(entry.label), f"{entry.probability:.6g}")
        for result in results
        for rank, entry in enumerate(result.predictions, 1)
    )


def _print_predictions_as_table(results: Iterable["Prediction"], image_paths: Sequence[Path]) -> None:
    header = ("image", "probability", "class")
    widths = (max(measure_cell_width(str(cell)) for cell in (header[0], *image_paths)), len(header[1]), 0)
    print_row(header, widths, "<><")
    for result in results:
        for index, entry in enumerate(result.predictions):
            print_row(("" if index else result.path, f"{entry.probability:.2%}", entry.label), widths, "<><")


def export(
    model: str, dest: str, *, format: ExportFormat | None = None, weights: WeightsKind = "averaged"
) -> None:
    """Write a model as a timm hub directory, an ONNX file or a PT2 archive, and check the copy's logits.

    Args:
        model: A run directory, a checkpoint, an exported directory or a pretrained timm name.
        dest: A new directory or file, or an earlier export to replace.
        format: By default onnx or pt2 if that is the suffix of DEST, and otherwise timm.
        weights: Which weights of a run to export.
    """
    from dcnn.inference import exporting

    result = exporting.export(model, dest, format, weights)
    message = f"Wrote {result.weights} weights to {dest}. Its logits match within {result.difference:.1e}."
    print(escape_control_characters(message))
    for warning in result.warnings:
        logger.warning(warning)
