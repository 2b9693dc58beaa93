"""Knowledge distillation: a fixed teacher's predictions as a second target (Hinton et al., 2015)."""

from collections.abc import Sequence
from typing import Self

import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional as F

from dcnn.data.preprocessing import Preprocessing
from dcnn.errors import UserError
from dcnn.inference.labels import match_classes
from dcnn.inference.loading import open_model
from dcnn.metrics import get_logits
from dcnn.recipe.model import ModelSettings


class Teacher(nn.Module):
    """A frozen network that stays in eval mode.

    Args:
        network: Maps the student's input images to logits (N, num_classes) for the student's classes.
        weight: The fraction of the loss that comes from the teacher.
        temperature: Divides the logits of both networks before the softmax.
    """

    def __init__(self, network: nn.Module, weight: float = 0.5, temperature: float = 1.0) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()
        self.weight, self.temperature = weight, temperature
        hasher = xxhash.xxh3_128()
        for tensor in network.state_dict().values():
            hasher.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        self.digest = hasher.hexdigest()  # lets a resumed run detect that the teacher was replaced

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor, student_logits: Tensor, label_loss: Tensor) -> Tensor:
        """Return `label_loss` mixed with the Kullback-Leibler divergence of the student from the teacher."""
        with torch.no_grad():
            teacher_logits = get_logits(self.network(images)).float()
        divergence = F.kl_div(
            F.log_softmax(student_logits / self.temperature, dim=1),
            F.log_softmax(teacher_logits / self.temperature, dim=1),
            reduction="batchmean",
            log_target=True,
        )
        # The squared temperature keeps the gradient's scale independent of the temperature.
        return (1 - self.weight) * label_loss + self.weight * self.temperature**2 * divergence


class InputOutputAdapter(nn.Module):
    """Gives `network` the student's images in its own size and normalization, and selects its logits."""

    student_mean: Tensor
    student_std: Tensor
    mean: Tensor
    std: Tensor
    class_indices: Tensor

    def __init__(
        self, network: nn.Module, own: Preprocessing, student: Preprocessing, class_indices: Sequence[int]
    ) -> None:
        super().__init__()
        self.network = network
        self.size = tuple(own.to_timm()["input_size"][1:])
        for prefix, preprocessing in (("", own), ("student_", student)):
            mean = preprocessing.mean_image
            mean = torch.tensor(preprocessing.mean).view(-1, 1, 1) if mean is None else mean
            self.register_buffer(f"{prefix}mean", mean[None].float())
            self.register_buffer(f"{prefix}std", torch.tensor(preprocessing.std).view(1, -1, 1, 1))
        self.register_buffer("class_indices", torch.tensor(class_indices))

    def forward(self, images: Tensor) -> Tensor:
        pixels = _resize_images(images, self.size) * self.student_std + _resize_images(
            self.student_mean, self.size
        )
        # A gray image is broadcast to the network's three channels.
        inputs = ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        return get_logits(self.network(inputs))[:, self.class_indices]


def _resize_images(images: Tensor, size: tuple[int, ...]) -> Tensor:
    if images.shape[2:] in (size, (1, 1)):
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def load_teacher(settings: ModelSettings, classes: Sequence[str], preprocessing: Preprocessing) -> Teacher:
    """Open model.teacher for a student with these `classes` and `preprocessing`. Classes match by name."""
    assert settings.teacher is not None
    model = open_model(settings.teacher)
    if preprocessing.channels not in (1, model.preprocessing.channels):
        raise UserError(
            f"model.teacher {settings.teacher} takes {model.preprocessing.channels} channel(s), "
            f"but the data has {preprocessing.channels}."
        )
    class_indices = match_classes(classes, model.classes, f"model.teacher {settings.teacher}")
    adapter = InputOutputAdapter(model.network, model.preprocessing, preprocessing, class_indices)
    return Teacher(adapter, settings.distillation_weight, settings.distillation_temperature)
