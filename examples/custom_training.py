"""A network, a loss and a callback of your own. Run: dcnn fit examples/custom_training.yaml"""

import math

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from timm.models import register_model
from torch import nn

from dcnn import DoubleConv2d


@register_model
def small_dcnn(num_classes, in_chans, width=16, **timm_kwargs):
    """Create a plain nn.Module. dcnn takes `num_classes` and `in_chans` from the data."""
    layers = []
    for out_channels in (width, 2 * width, 4 * width):
        conv = DoubleConv2d(in_chans, out_channels, 3, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(out_channels), nn.ReLU(), nn.MaxPool2d(2)]
        in_chans = out_channels
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_chans, num_classes))


class FocalLoss(nn.Module):
    """Cross-entropy in which easy images count less (Lin et al., 2017). With gamma = 0, all count equally."""

    def __init__(self, gamma=0.0):
        super().__init__()
        self.gamma = gamma

    def forward(self, logits, targets):
        losses = F.cross_entropy(logits, targets, reduction="none")
        error_probabilities = (1 - torch.exp(-losses)).clamp(min=1e-6)
        return (error_probabilities**self.gamma * losses).mean()


class GammaScheduler(Callback):
    """Raises the gamma of FocalLoss toward `max_gamma` as a moving average of the training loss falls."""

    def __init__(self, max_gamma=2.0, momentum=0.1):
        self.max_gamma, self.momentum = max_gamma, momentum
        self.average_loss = 3.0

    def on_train_batch_start(self, trainer, classifier, batch, batch_idx):
        classifier.criterion.gamma = self.max_gamma * math.exp(-self.average_loss)
        classifier.log("gamma", classifier.criterion.gamma)  # becomes a column of metrics.csv

    def on_train_batch_end(self, trainer, classifier, outputs, batch, batch_idx):
        loss = trainer.strategy.reduce(outputs["loss"].clone()).item()  # the mean over all ranks
        self.average_loss += self.momentum * (loss - self.average_loss)

    # Every checkpoint holds this state, so an interrupted run resumes bit-identically.
    def state_dict(self):
        return {"average_loss": self.average_loss}

    def load_state_dict(self, state_dict):
        self.average_loss = state_dict["average_loss"]
