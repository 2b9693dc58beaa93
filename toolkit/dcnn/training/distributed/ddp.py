"""The single-device and DDP strategies, with an optimizer state that every strategy can load."""

from collections.abc import Callable, Iterable

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dcnn.distributed import DistributedContext
from dcnn.training.losses import split_outputs
from dcnn.training.optim import OptimizerState, export_optimizer_state, import_optimizer_state

# Maps a range of steps to this rank's (images, targets) micro-batches.
GetBatches = Callable[[range], Iterable[tuple[Tensor, Tensor]]]


class PortableState:
    """A strategy mixin that saves the optimizer by parameter name, independently of the world size."""

    optimizers: list[torch.optim.Optimizer]

    def export_optimizer(self, model: nn.Module) -> OptimizerState:
        """Return the complete optimizer state. Every rank must call it."""
        return export_optimizer_state(self.optimizers[0], model)

    def import_optimizer(self, model: nn.Module, saved_state: OptimizerState) -> None:
        """Load a state that any strategy has exported."""
        import_optimizer_state(self.optimizers[0], model, saved_state)


class PortableSingleDeviceStrategy(PortableState, SingleDeviceStrategy):
    """Training on one rank, without a process group."""


class PortableDDPStrategy(PortableState, DDPStrategy):
    """DDP on ranks that are already running and have joined the process group."""

    def __init__(self, context: DistributedContext, device: torch.device, get_batches: GetBatches) -> None:
        super().__init__(
            # Lightning reads only the length and this rank's entry.
            parallel_devices=[device] * context.local_world_size,
            cluster_environment=ExternalClusterEnvironment(context),
        )
        self._get_batches = get_batches

    @property
    def launcher(self) -> None:
        return None

    def setup_distributed(self) -> None:
        """Do nothing, because the process group exists."""

    def configure_ddp(self) -> None:
        """Wrap the module. Lightning would use a side stream, which each backward pass synchronizes with."""
        self.model = DistributedDataParallel(
            self.model,
            self.determine_ddp_device_ids(),
            gradient_as_bucket_view=True,
            # Training does not read running statistics; they are broadcast once, before validation.
            broadcast_buffers=False,
        )

    def on_train_start(self) -> None:
        """Run a backward pass and discard it, so that DDP rebuilds its gradient buckets before step one.

        The buckets determine the order of summation. If they changed after the first step of each attempt, a
        resumed run on three or more ranks would not be bit-identical.
        """
        module = self.lightning_module
        if module is None or not isinstance(self.model, DistributedDataParallel):
            return
        saved_buffers = [buffer.clone() for buffer in module.buffers()]
        images, _ = next(iter(self._get_batches(range(module.global_step, module.global_step + 1))))
        with self.precision_plugin.forward_context():
            outputs = self.model(images)
        torch.stack([output.float().sum() for output in split_outputs(outputs)]).sum().backward()
        module.zero_grad()
        for buffer, saved_buffer in zip(module.buffers(), saved_buffers, strict=True):
            buffer.copy_(saved_buffer)


class ExternalClusterEnvironment(LightningEnvironment):
    """Reports a `DistributedContext` to Lightning, and keeps Lightning from detecting Slurm itself."""

    def __init__(self, context: DistributedContext) -> None:
        super().__init__()
        self._context = context

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self._context.world_size

    def global_rank(self) -> int:
        return self._context.rank

    def local_rank(self) -> int:
        return self._context.local_rank

    def node_rank(self) -> int:
        return self._context.rank // self._context.local_world_size

    def set_global_rank(self, rank: int) -> None:
        super().set_global_rank(self._context.rank)

    def teardown(self) -> None:
        """Keep torchrun's WORLD_SIZE variable, which the base class deletes."""
