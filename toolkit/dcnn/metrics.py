"""The classification metrics that training, evaluation and reports share. Accuracies are in percent."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric


def get_logits(output: Tensor | Sequence[Tensor]) -> Tensor:
    """Return the main logits of a network's output. In a tuple they come first, as in timm."""
    return output if isinstance(output, Tensor) else output[0]


class ClassificationMetrics(Metric):
    """Top-1 and top-5 accuracy and mean cross-entropy. With five classes or fewer, top-5 is 100.

    The states are sums, so the result does not depend on how images are split over batches and ranks.
    """

    full_state_update = False
    top1: Tensor
    top5: Tensor
    loss: Tensor
    samples: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        for name in ("top1", "top5", "loss", "samples"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        """Add logits or log-probabilities (N, num_classes) and int64 labels (N,). N may be 0."""
        is_correct = logits.topk(min(5, self.num_classes)).indices == labels[:, None]
        self.top1 += is_correct[:, 0].sum()
        self.top5 += is_correct.sum()
        self.loss += F.cross_entropy(logits.double(), labels, reduction="sum")
        self.samples += len(labels)

    def compute(self) -> dict[str, float]:
        sample_count = int(self.samples)
        return {
            "top1": 100 * self.top1.item() / sample_count,
            "top5": 100 * self.top5.item() / sample_count,
            "loss": self.loss.item() / sample_count,
            "samples": sample_count,
        }


def count_per_class(labels: Tensor, predicted: Tensor, num_classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the counts (num_classes,) of true positives, labels and predictions, from int64 tensors (N,)."""
    return (
        labels[labels == predicted].bincount(minlength=num_classes),
        labels.bincount(minlength=num_classes),
        predicted.bincount(minlength=num_classes),
    )


def compute_macro_metrics(labels: Tensor, predicted: Tensor, num_classes: int) -> dict[str, float]:
    """Return the mean recall (`balanced_accuracy`) and mean F1 (`macro_f1`) of the classes in `labels`.

    A class without images is left out of both means. Predicting it is a false negative of the true class.
    """
    counts = torch.stack(count_per_class(labels, predicted, num_classes)).double()
    true_positives, label_counts, prediction_counts = counts[:, counts[1] > 0]
    return {
        "balanced_accuracy": 100 * (true_positives / label_counts).mean().item(),
        "macro_f1": 100 * (2 * true_positives / (label_counts + prediction_counts)).mean().item(),
    }


def compute_wilson_interval(correct_count: int, sample_count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval of an accuracy. It covers the sampling of images, not that of seeds."""
    from scipy.stats import binomtest  # slow to import, and training does not need it

    interval = binomtest(correct_count, sample_count).proportion_ci(method="wilson")
    return 100 * float(interval.low), 100 * float(interval.high)
