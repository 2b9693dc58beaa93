"""The LightningModule, and the parts of its training step."""

from dcnn.training.classifier.module import Classifier

__all__ = ["Classifier"]
