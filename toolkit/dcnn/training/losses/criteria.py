"""The training loss that a recipe describes. Each maps logits and targets to a mean over the images.

Logits are float32 (N, num_classes). Targets are int64 labels (N,), or float32 probabilities
(N, num_classes) under label smoothing, mixup or CutMix.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from timm.loss import BinaryCrossEntropy
from torch import Tensor, nn
from torch.nn import functional as F

from dcnn.data.datamodule import ImageData
from dcnn.errors import UserError, format_suggestion
from dcnn.imports import instantiate_class
from dcnn.recipe.schema import Recipe
from dcnn.training.losses.distillation import load_teacher

Criterion = Callable[[Tensor, Tensor], Tensor]


class WeightedCrossEntropy(nn.Module):
    """Cross-entropy with `class_weights` (num_classes,), divided by the number of images.

    torch divides by the sum of the batch's weights instead, so its gradient would depend on how the batch
    is split over ranks and micro-batches.
    """

    class_weights: Tensor

    def __init__(self, class_weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("class_weights", class_weights)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, self.class_weights, reduction="none").mean()


class WeightedBinaryCrossEntropy(nn.Module):
    """timm's one-vs-all loss, averaged over the classes. Each image has the weight of its target."""

    class_weights: Tensor

    def __init__(self, class_weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("class_weights", class_weights)
        self.elementwise_loss = BinaryCrossEntropy(smoothing=0.0, reduction="none")

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights = (targets * self.class_weights).sum(1) if targets.ndim > 1 else self.class_weights[targets]
        return (self.elementwise_loss(logits, targets).mean(1) * weights).mean()


def split_outputs(outputs: Tensor | Sequence[Tensor | None]) -> list[Tensor]:
    """Return a model's main logits followed by its auxiliary logits."""
    return [outputs] if isinstance(outputs, Tensor) else [logits for logits in outputs if logits is not None]


def create_loss_arguments(recipe: Recipe, data: ImageData) -> dict[str, Any]:
    """Return the `criterion` and `teacher` arguments of Classifier. Imports none of the user's modules."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)  # for a user's loss with random buffers
        criterion = create_criterion(recipe, data)
    teacher = load_teacher(recipe.model, data.classes, data.preprocessing) if recipe.model.teacher else None
    return {"criterion": criterion, "teacher": teacher}


def create_criterion(recipe: Recipe, data: ImageData) -> Criterion:
    loss, class_weights = recipe.model.loss, recipe.model.class_weights
    if not isinstance(loss, str):
        return instantiate_class(loss, "model.loss", Callable, recipe.imports)
    if loss == "cross_entropy" and class_weights is None:
        return F.cross_entropy
    weights = compute_class_weights(class_weights or {}, data.classes, data.train_class_counts)
    return WeightedBinaryCrossEntropy(weights) if loss == "bce" else WeightedCrossEntropy(weights)


def compute_class_weights(
    setting: str | dict[str, float], classes: Sequence[str], class_counts: Sequence[int]
) -> Tensor:
    """Return float32 weights (num_classes,) for model.class_weights: "balanced", or weights by class name."""
    if isinstance(setting, str):
        # As in scikit-learn, the mean weight of an image is 1. A class without images is never a label.
        counts = torch.tensor(class_counts, dtype=torch.float64)
        return torch.where(counts > 0, counts.sum() / (counts.count_nonzero() * counts), 1.0).float()
    if unknown_names := sorted(setting.keys() - set(classes)):
        hint = format_suggestion(unknown_names[0], classes)
        raise UserError(
            f"model.class_weights names {unknown_names[0]}, but the data has no such class.{hint}"
        )
    return torch.tensor([setting.get(name, 1.0) for name in classes], dtype=torch.float32)
