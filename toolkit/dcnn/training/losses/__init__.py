"""The training loss: criteria on the labels, and distillation from a teacher."""

from dcnn.training.losses.criteria import create_loss_arguments, split_outputs

__all__ = ["create_loss_arguments", "split_outputs"]
