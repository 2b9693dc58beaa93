"""Polyak averaging: a second copy of the model that holds an average of the first one's weights."""

import copy
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from dcnn.recipe.optim import AveragingSettings

BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
DROPOUT_TYPES = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)


class PolyakAverage(nn.Module):
    """Holds the averaged copy of `model` as `self.model`, and the number of averaged steps as `count`."""

    def __init__(self, model: nn.Module, settings: AveragingSettings) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.settings = settings
        self.count = 0
        self._tensors: tuple[_FloatTensors, _FloatTensors] | None = None

    def forward(self, images: Tensor) -> Any:
        return self.model(images)

    def get_extra_state(self) -> int:
        return self.count

    def set_extra_state(self, count: int) -> None:
        self.count = count

    def clear_tensor_cache(self) -> None:
        """Make `update` collect the tensors again. Moving a model to another device replaces its buffers."""
        self._tensors = None

    @torch.no_grad()
    def update(self, model: nn.Module, step: int, total_steps: int) -> None:
        """Add the weights of `model` after `step` steps. Before `settings.start`, copy them instead."""
        default_start = 0.75 if self.settings.kind == "mean" else 0.0
        start_fraction = default_start if self.settings.start is None else self.settings.start
        self.count = self.count + 1 if step > start_fraction * total_steps else 0
        if self._tensors is None:
            # Interpolation would turn an infinite constant, such as an attention mask, into NaN.
            constant_names = {name for name, buffer in model.named_buffers() if buffer.isinf().any()}
            self._tensors = _FloatTensors(self.model, constant_names), _FloatTensors(model, constant_names)
        averaged, current = (tensors.to_list() for tensors in self._tensors)
        if self.count <= 1:
            torch._foreach_copy_(averaged, current)
        elif self.settings.kind == "mean":
            torch._foreach_lerp_(averaged, current, 1 / self.count)
        else:
            # The second term discounts the initial weights, so that one decay suits short and long runs.
            torch._foreach_lerp_(averaged, current, max(1 - self.settings.decay, 9 / (self.count + 8)))

    @torch.no_grad()
    def recalibrate(
        self,
        batches: Iterable[Tensor],
        forward_context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> list[Tensor]:
        """Measure the batch-norm statistics of the averaged weights, and return the buffers that hold them.

        An average of running statistics matches no set of weights. Frozen layers keep their statistics.

        Args:
            batches: Normalized training images (N, C, H, W). Not consumed if no layer tracks statistics.
            forward_context: Creates a context manager, such as autocast, for each forward pass.
        """
        was_training = self.model.training
        self.model.train()
        for module in self.model.modules():
            if isinstance(module, DROPOUT_TYPES):
                module.eval()
        norms = [module for module in self.model.modules() if isinstance(module, BATCH_NORM_TYPES)]
        momenta = {norm: norm.momentum for norm in norms if norm.training and norm.track_running_stats}
        try:
            for batch_count, images in enumerate(batches if momenta else (), start=1):
                for norm in momenta:
                    norm.momentum = 1 / batch_count
                    if batch_count == 1:
                        norm.reset_running_stats()
                with forward_context():
                    self.model(images)
        finally:
            for norm, momentum in momenta.items():
                norm.momentum = momentum
            self.model.train(was_training)
        return [
            buffer for norm in momenta for buffer in norm.buffers(recurse=False) if buffer.is_floating_point()
        ]


class _FloatTensors:
    """The floating-point parameters and buffers of a model, collected once rather than at every step."""

    def __init__(self, model: nn.Module, excluded_buffers: Container[str]) -> None:
        self._tensors: list[Tensor] = [tensor for tensor in model.parameters() if tensor.is_floating_point()]
        # Batch norm updates its buffers in place. Other modules may assign new tensors to theirs.
        self._buffer_owners: list[tuple[nn.Module, str]] = []
        for dotted_name, buffer in model.named_buffers():
            if buffer.is_floating_point() and dotted_name not in excluded_buffers:
                module_name, _, name = dotted_name.rpartition(".")
                if isinstance(module := model.get_submodule(module_name), BATCH_NORM_TYPES):
                    self._tensors.append(buffer)
                else:
                    self._buffer_owners.append((module, name))

    def to_list(self) -> list[Tensor]:
        return self._tensors + [getattr(module, name) for module, name in self._buffer_owners]
