"""Creation of the Lightning strategy that the trainer settings name."""

import torch

from dcnn.distributed import DistributedContext
from dcnn.recipe.trainer import TrainerSettings
from dcnn.training.distributed.ddp import GetBatches, PortableDDPStrategy, PortableSingleDeviceStrategy
from dcnn.training.distributed.deepspeed import DeepSpeedZeroStrategy
from dcnn.training.distributed.environment import is_distributed


def create_strategy(
    settings: TrainerSettings, context: DistributedContext, device: torch.device, get_batches: GetBatches
) -> PortableSingleDeviceStrategy | PortableDDPStrategy:
    """Return the strategy for this rank. DDP reads one batch from `get_batches` before the first step."""
    if settings.strategy.startswith("deepspeed"):
        return DeepSpeedZeroStrategy(context, device, int(settings.strategy[-1]), get_batches)
    if is_distributed(settings, context):
        return PortableDDPStrategy(context, device, get_batches)
    return PortableSingleDeviceStrategy(device)
