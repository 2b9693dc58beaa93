"""The networks of the papers. Importing this package registers them with timm."""

from dcnn.models import cifar, googlenet, mnist, vgg
from dcnn.models.registry import list_model_names

__all__ = ["cifar", "googlenet", "list_model_names", "mnist", "vgg"]
