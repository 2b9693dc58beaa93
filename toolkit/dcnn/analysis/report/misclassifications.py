"""A summary of a model's misclassifications whose size does not grow with the number of classes."""

from collections import Counter
from dataclasses import dataclass

import torch

from dcnn.analysis.report.data_urls import encode_image
from dcnn.inference.ensemble import Ensemble
from dcnn.inference.evaluation import ProgressCallback, evaluate
from dcnn.inference.labels import get_class_description
from dcnn.inference.model import TrainedModel
from dcnn.inference.options import LabeledData
from dcnn.inference.split_selection import open_evaluation_data

MAX_MATRIX_CLASSES = 20
MAX_TABLE_ROWS = 10
MAX_GALLERY_IMAGES = 24


@dataclass
class Misclassification:
    image_url: str
    file: str
    label: str
    predicted: str
    confidence: float


@dataclass
class ErrorAnalysis:
    """The accuracy on `evaluated_count` of the `available_count` images of `origin`, and the errors."""

    origin: str
    warning: str | None
    evaluated_count: int
    available_count: int
    top1: float
    interval: tuple[float, float]
    confusion_matrix: list[tuple[str, list[int]]] | None  # by true class; None past MAX_MATRIX_CLASSES
    confused_pairs: list[tuple[str, str, int]]  # true class, predicted class, image count
    hardest_classes: list[tuple[str, float, int]]  # class, top-1, image count
    most_confident: list[Misclassification]


def analyze_errors(
    model: TrainedModel, data: LabeledData, max_images: int, progress: ProgressCallback | None
) -> ErrorAnalysis:
    """Evaluate the images that `dcnn evaluate` would, or a seeded sample of `max_images` of them."""
    evaluation_data = open_evaluation_data([model], data)
    split = evaluation_data.split.with_pixel_range(model.preprocessing.pixel_range)
    permutation = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))
    indices = sorted(permutation[:max_images].tolist())
    result = evaluate(Ensemble([model], data), split, indices=indices, progress=progress)
    class_names = [_shorten_class_name(name) for name in result.classes]
    labels, predictions = result.labels.tolist(), result.predicted.tolist()
    confidences = result.confidence.tolist()

    pair_counts = Counter(zip(labels, predictions, strict=True))
    matrix = None
    if len(class_names) <= MAX_MATRIX_CLASSES:
        matrix = [
            (name, [pair_counts[row, column] for column in range(len(class_names))])
            for row, name in enumerate(class_names)
        ]
    confused_pairs = [
        (class_names[label], class_names[predicted], count)
        for (label, predicted), count in pair_counts.most_common()
        if label != predicted
    ]
    classes_with_errors = [
        (_shorten_class_name(name), metrics["top1"], int(metrics["samples"]))
        for name, metrics in result.compute_per_class_metrics().items()
        if metrics["top1"] < 100
    ]
    misclassified = [i for i, label in enumerate(labels) if label != predictions[i]]
    most_confident = [
        Misclassification(
            encode_image(split.load_tensor(indices[i])),
            split.get_name(indices[i]),
            class_names[labels[i]],
            class_names[predictions[i]],
            confidences[i],
        )
        for i in sorted(misclassified, key=lambda i: -confidences[i])[:MAX_GALLERY_IMAGES]
    ]
    return ErrorAnalysis(
        origin=evaluation_data.origin,
        warning=evaluation_data.warning,
        evaluated_count=len(indices),
        available_count=len(split),
        top1=result.metrics["top1"],
        interval=result.compute_interval("top1"),
        confusion_matrix=matrix,
        confused_pairs=confused_pairs[:MAX_TABLE_ROWS],
        hardest_classes=sorted(classes_with_errors, key=lambda entry: (entry[1], -entry[2]))[:MAX_TABLE_ROWS],
        most_confident=most_confident,
    )


def _shorten_class_name(name: str) -> str:
    """Return the first lemma of an ImageNet synset. Any other name is returned unchanged."""
    description = get_class_description(name)
    return name if description == name else description.partition(",")[0]
