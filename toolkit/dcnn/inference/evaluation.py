"""Evaluate a model or an ensemble on labeled images, on one rank or several."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dcnn.data.dataset import Split
from dcnn.distributed import DistributedContext, run_on_rank_zero
from dcnn.inference.ensemble import Ensemble, check_same_classes
from dcnn.inference.labels import log_synset_matches, match_classes
from dcnn.inference.loading import load_model_or_onnx
from dcnn.inference.model import TrainedModel
from dcnn.inference.options import DEFAULT_DATA, LabeledData, WeightsKind
from dcnn.inference.split_selection import open_evaluation_data
from dcnn.metrics import (
    ClassificationMetrics,
    compute_macro_metrics,
    compute_wilson_interval,
    count_per_class,
)
from dcnn.ops.cuda_driver import check_cuda_driver

logger = logging.getLogger(__name__)

# Called with the count of images done and the total count.
ProgressCallback = Callable[[int, int], None]


@dataclass
class Evaluation:
    """The metrics, and the result for each of N images.

    Args:
        metrics: `top1`, `top5`, `balanced_accuracy` and `macro_f1` in percent, `loss` and `samples`.
        classes: The class names that `labels` and `predicted` index.
        labels: The true classes, int64 (N,).
        predicted: The most probable classes, int64 (N,).
        confidence: Their probabilities, float64 (N,).
    """

    metrics: dict[str, float]
    classes: list[str]
    labels: Tensor
    predicted: Tensor
    confidence: Tensor

    def compute_per_class_metrics(self) -> dict[str, dict[str, float]]:
        """Return `top1` and `samples` for each class that has images."""
        correct_counts, sample_counts, _ = count_per_class(self.labels, self.predicted, len(self.classes))
        rows = zip(self.classes, correct_counts.tolist(), sample_counts.tolist(), strict=True)
        return {
            name: {"top1": 100 * correct / count, "samples": count} for name, correct, count in rows if count
        }

    def compute_interval(self, metric: str) -> tuple[float, float]:
        """Return Wilson's 95% interval of "top1" or "top5", in percent."""
        sample_count = int(self.metrics["samples"])
        return compute_wilson_interval(round(self.metrics[metric] * sample_count / 100), sample_count)

    def to_dict(self) -> dict[str, Any]:
        intervals = {f"{metric}_interval": self.compute_interval(metric) for metric in ("top1", "top5")}
        return {**self.metrics, "per_class": self.compute_per_class_metrics(), **intervals}


def evaluate_models(
    sources: Sequence[str | Path],
    data: LabeledData = DEFAULT_DATA,
    split: str | None = None,
    weights: WeightsKind = "averaged",
    crop_count: int = 1,
    restrict_classes: bool = False,
    progress: ProgressCallback | None = None,
) -> dict[str, Any] | None:
    """Evaluate the ensemble of `sources`. Under srun or torchrun the images are sharded over the ranks.

    Args:
        sources: Run directories, checkpoints, exports or pretrained timm names.
        data: The images, by default those of the first run.
        split: "train", "val", "test" or "all"; see `dcnn.inference.split_selection`.
        weights: Which weights of a run to use.
        crop_count: 1, 2, 10 or 144.
        restrict_classes: Whether to drop the logits of the classes that have no images.
        progress: Called on rank zero after each batch.

    Returns:
        On rank zero, `Evaluation.to_dict()` and a description of what was evaluated. On other ranks, None.
    """
    check_cuda_driver()
    context = DistributedContext.from_environment()
    if torch.cuda.is_available():
        torch.cuda.set_device(context.get_cuda_device())
    # The collectives carry only counts and predictions, so gloo is enough even if the ranks compute on GPUs.
    with context.init_process_group(torch.device("cpu")) if context.world_size > 1 else nullcontext():
        models = [load_model_or_onnx(source, weights) for source in sources]
        check_same_classes(models)
        selected_data = run_on_rank_zero(lambda: open_evaluation_data(models, data, split))
        index_by_name = _match_present_classes(selected_data.split, models[0])
        ensemble = Ensemble(models, data, sorted(set(index_by_name.values())) if restrict_classes else None)
        if context.is_global_zero:
            logger.info(
                f"Evaluating {_describe_models(models)} on {selected_data.origin}, "
                f"with {crop_count} crop{'s' * (crop_count > 1)} per image."
            )
            log_synset_matches(index_by_name, models[0].classes)
            for warning in selected_data.warnings:
                logger.warning(warning)
        result = evaluate(
            ensemble, selected_data.split, crop_count, progress=progress if context.is_global_zero else None
        )
    if not context.is_global_zero:
        return None
    return result.to_dict() | {
        "models": [model.source for model in models],
        "data": selected_data.origin,
        "num_classes": len(ensemble.classes),
        "warnings": selected_data.warnings,
    }


def evaluate(
    ensemble: Ensemble,
    split: Split,
    crop_count: int = 1,
    indices: Sequence[int] | None = None,
    progress: ProgressCallback | None = None,
) -> Evaluation:
    """Evaluate each image at `indices`, by default all, exactly once.

    In a gloo process group the images are sharded over the ranks, and every rank returns the complete result.
    """
    indices = range(len(split)) if indices is None else indices
    labels, num_classes = _convert_labels(split, ensemble)[list(indices)], len(ensemble.classes)
    predicted, confidence = torch.zeros_like(labels), torch.zeros(len(labels), dtype=torch.float64)
    metrics = ClassificationMetrics(num_classes)
    metrics.update(torch.empty(0, num_classes), labels[:0])  # a rank may have no images

    shard = slice(dist.get_rank(), None, dist.get_world_size()) if dist.is_initialized() else slice(None)
    positions, processed_count = torch.arange(len(indices))[shard], 0
    for log_probabilities in ensemble.iter_log_probabilities(split, indices[shard], crop_count):
        batch_positions = positions[processed_count : processed_count + len(log_probabilities)]
        metrics.update(log_probabilities, labels[batch_positions])
        top_classes = log_probabilities.topk(
            min(5, num_classes)
        )  # as in ClassificationMetrics, to break ties alike
        predicted[batch_positions], confidence[batch_positions] = (
            top_classes.indices[:, 0],
            top_classes.values[:, 0].exp(),
        )
        processed_count += len(batch_positions)
        if progress:
            progress(processed_count, len(positions))
    if dist.is_initialized():
        dist.all_reduce(predicted)
        dist.all_reduce(confidence)
    all_metrics = metrics.compute() | compute_macro_metrics(labels, predicted, num_classes)
    return Evaluation(all_metrics, ensemble.classes, labels, predicted, confidence)


def _match_present_classes(split: Split, model: TrainedModel) -> dict[str, int]:
    """Return the index in `model.classes` of each class that has images. The others need not be known."""
    names = [split.classes[label] for label in np.unique(split.labels)]
    return dict(zip(names, match_classes(names, model.classes, model.source), strict=True))


def _convert_labels(split: Split, ensemble: Ensemble) -> Tensor:
    """Return the labels of `split` as indices into `ensemble.classes`, int64 (N,)."""
    output_by_index = {index: output for output, index in enumerate(ensemble.class_indices)}
    index_by_name = _match_present_classes(split, ensemble.members[0])
    output_indices = [
        output_by_index[index_by_name[name]] if name in index_by_name else -1 for name in split.classes
    ]
    return torch.tensor(output_indices)[torch.tensor(split.labels)]


def _describe_models(models: Sequence[TrainedModel]) -> str:
    weights = f"{' and '.join(sorted({model.weights for model in models}))} weights"
    return weights if len(models) == 1 else f"an ensemble of {len(models)} models (mean softmax, {weights})"
