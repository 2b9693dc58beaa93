"""DeepSpeed's ZeRO stages 1 and 2, on GPUs and CPUs.

DeepSpeed only reduces the gradients and steps a shard of the optimizer, whose update must be elementwise.
The forward pass, autocast, accumulation and checkpoints stay as under DDP, and so do the results.
"""

import logging
import os
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor, nn

from dcnn.distributed import DistributedContext
from dcnn.errors import import_extra
from dcnn.training.classifier import Classifier
from dcnn.training.distributed.ddp import GetBatches, PortableDDPStrategy
from dcnn.training.optim import OptimizerState

T = TypeVar("T")


def import_deepspeed(device: torch.device) -> ModuleType:
    """Import DeepSpeed, which binds to the type of `device` for the rest of the process."""
    with _override_item(os.environ, "DS_ACCELERATOR", device.type):
        deepspeed = import_extra("deepspeed", "deepspeed")
        deepspeed.get_accelerator()
    return deepspeed


class DeepSpeedZeroStrategy(PortableDDPStrategy):
    """ZeRO `stage` 1 or 2. All use of DeepSpeed's undocumented attributes is in this class."""

    def __init__(
        self,
        context: DistributedContext,
        device: torch.device,
        stage: int,
        get_batches: GetBatches,
    ) -> None:
        super().__init__(context, device, get_batches)
        self._deepspeed = import_deepspeed(device)
        self._stage = stage

    def configure_ddp(self) -> None:
        """Make the parameters contiguous for the flat buffers. The engine hooks them and needs no wrapper."""
        self._get_classifier().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        config = {
            "train_micro_batch_size_per_gpu": 1,  # only for its throughput report
            "managed_gradient_accumulation": False,
            "gradient_clipping": trainer.gradient_clip_val or 0.0,
            "zero_allow_untested_optimizer": True,
            # The default buckets take 2 GB each, many times these networks.
            "zero_optimization": {"stage": self._stage, "reduce_bucket_size": 2**23},
        }
        with (
            _silence_deepspeed_logger(),
            _override_item(os.environ, "LOCAL_RANK", str(self.root_device.index or 0)),
            # Its shared-memory collectives take over a minute to compile, and gloo needs no compilation.
            _override_item(self._deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False),
        ):
            self._engine, self._zero, *_ = self._deepspeed.initialize(
                model=self._get_classifier().model, optimizer=self.optimizers[0], config=config
            )

    def teardown(self) -> None:
        """Drop DeepSpeed's cached process groups, which a later run in this process must not reuse."""
        super().teardown()
        # Its public destroy_process_group would wait for ranks that are inside a collective after a failure.
        self._deepspeed.utils.groups._release_process_group_references(group=None)

    def backward(self, closure_loss: Tensor, *_: Any, **__: Any) -> Tensor:
        if scaler := self._get_scaler():
            self._zero.override_loss_scale(scaler.get_scale())
        self._engine.backward(closure_loss, scale_wrt_gas=False)  # Lightning has divided it already
        return closure_loss

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *_: Any, **__: Any) -> Any:
        loss = closure()
        with _silence_deepspeed_logger():
            self._engine.step()
        if scaler := self._get_scaler():
            _update_loss_scale(scaler, self._zero.overflow, self.root_device)
        return loss

    def export_optimizer(self, model: nn.Module) -> OptimizerState:
        """Gather the flat shards and split them by parameter. Each parameter gets a copy of scalar state."""
        names = {parameter: name for name, parameter in model.named_parameters()}
        exported_state: OptimizerState = {}
        for shard, offsets in self._get_shards():
            for key, value in self.optimizers[0].state.get(shard, {}).items():
                if value is None:
                    continue
                flat_buffer = _all_gather_flat(value) if value.ndim else None
                for parameter, offset in offsets.items():
                    parameter_state = (
                        value
                        if flat_buffer is None
                        else flat_buffer.narrow(0, offset, parameter.numel()).view_as(parameter)
                    )
                    exported_state.setdefault(names[parameter], {})[key] = parameter_state.clone()
        return exported_state

    def import_optimizer(self, model: nn.Module, saved_state: OptimizerState) -> None:
        """Flatten the state of each group, and keep this rank's shard of it."""
        names = {parameter: name for name, parameter in model.named_parameters()}
        state: dict[int, dict[str, Tensor]] = {}
        # The parameter tells a 0-dim moment from a scalar such as the step count, unless it is 0-dim too.
        scalar_keys = {
            key
            for parameter, name in names.items()
            for key, value in saved_state.get(name, {}).items()
            if value.shape != parameter.shape
        }
        for index, (shard, offsets) in enumerate(self._get_shards()):
            flat_buffers: dict[str, Tensor] = {}
            for parameter, offset in offsets.items():
                for key, value in saved_state.get(names[parameter], {}).items():
                    if key in scalar_keys:
                        state.setdefault(index, {})[key] = value.clone()
                        continue
                    if key not in flat_buffers:
                        flat_buffers[key] = value.new_zeros(self.world_size * len(shard))
                    flat_buffers[key].narrow(0, offset, value.numel()).copy_(value.flatten())
            for key, flat_buffer in flat_buffers.items():
                state.setdefault(index, {})[key] = flat_buffer.chunk(self.world_size)[
                    self.global_rank
                ].clone()
        self.optimizers[0].load_state_dict(self.optimizers[0].state_dict() | {"state": state})

    def _get_shards(self) -> list[tuple[Tensor, dict[nn.Parameter, int]]]:
        """Return, per group, this rank's shard, and the offset of each parameter in the flat buffer."""
        zero = self._zero
        groups = zip(zero.round_robin_bit16_groups, zero.round_robin_bit16_offsets, strict=True)
        offsets = [dict(zip(parameters, starts, strict=True)) for parameters, starts in groups]
        return list(zip(zero.single_partition_of_fp32_groups, offsets, strict=True))

    def _get_classifier(self) -> Classifier:
        return cast(Classifier, self.lightning_module)

    def _get_scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.precision_plugin, "scaler", None)


def _all_gather_flat(shard: Tensor) -> Tensor:
    shards = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, shard)
    return torch.cat(shards)


def _update_loss_scale(scaler: torch.amp.GradScaler, has_overflow: bool, device: torch.device) -> None:
    """Update the float16 loss scale as under DDP. A GradScaler detects overflow only in a gradient."""
    dummy = torch.zeros((), device=device, requires_grad=True)
    dummy.grad = scaler.scale(torch.tensor(torch.inf if has_overflow else 0.0, device=device))
    scaler.unscale_(torch.optim.SGD([dummy]))
    scaler.update()


@contextmanager
def _override_item(mapping: MutableMapping[str, T], key: str, value: T) -> Iterator[None]:
    previous = {key: mapping[key]} if key in mapping else {}
    mapping[key] = value
    try:
        yield
    finally:
        del mapping[key]
        mapping.update(previous)


@contextmanager
def _silence_deepspeed_logger() -> Iterator[None]:
    """Drop DeepSpeed's warnings, which go to stdout and concern features that this strategy does not use."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logging.getLogger("DeepSpeed").addFilter(is_error)
    try:
        yield
    finally:
        logging.getLogger("DeepSpeed").removeFilter(is_error)
