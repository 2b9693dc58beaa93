"""Resolution of the trainer settings on this machine, and validation of the way the job was launched."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from dcnn.data.sampler import ShardSpec
from dcnn.distributed import DistributedContext, MissingRankError, get_cores_per_rank, is_srun_task
from dcnn.errors import UserError
from dcnn.ops.cuda_driver import check_cuda_driver
from dcnn.recipe.schema import Recipe
from dcnn.recipe.trainer import TrainerSettings
from dcnn.training.preemption.signals import StopReason, get_stop_reason
from dcnn.training.preemption.slurm import requeue_if_interrupted


def count_gpus(settings: TrainerSettings) -> int:
    """Return the number of GPUs available for training, or 0 for the CPU. Creates no CUDA context."""
    if settings.accelerator == "cpu":
        return 0
    check_cuda_driver()
    if not (gpu_count := torch.cuda.device_count()) and settings.accelerator != "auto":
        raise UserError(
            f"No GPU was found, but trainer.accelerator is {settings.accelerator}. Request one "
            "(sbatch --gpus-per-node), or pass `trainer.accelerator=cpu`."
        )
    return gpu_count


def resolve_device(settings: TrainerSettings, context: DistributedContext) -> torch.device:
    return context.get_cuda_device() if count_gpus(settings) else torch.device("cpu")


def resolve_precision(settings: TrainerSettings, device: torch.device) -> str:
    if settings.precision != "auto":
        return settings.precision
    if device.type == "cpu":
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def get_process_count(settings: TrainerSettings) -> int:
    """Return the number of ranks to start on this machine when no launcher has started any."""
    gpu_count = count_gpus(settings)
    if settings.devices == "auto":
        return gpu_count or 1
    if 0 < gpu_count < settings.devices:
        raise UserError(f"trainer.devices is {settings.devices}, but there are {gpu_count} GPUs. Lower it.")
    return settings.devices


def is_distributed(settings: TrainerSettings, context: DistributedContext) -> bool:
    """Return whether the run needs a process group, which an explicit strategy does even on one rank."""
    return context.world_size > 1 or settings.strategy != "auto"


def check_launch(settings: TrainerSettings, context: DistributedContext) -> None:
    """Raise a UserError if the launch contradicts `settings`, or leaves allocated nodes or GPUs idle."""
    gpu_count, task_count = count_gpus(settings), context.local_world_size
    if settings.num_nodes not in ("auto", context.node_count):
        raise UserError(
            f"trainer.num_nodes is {settings.num_nodes}, but the job runs on {context.node_count}. "
            "Start it with srun or torchrun on that many nodes, or leave the key out."
        )
    if context.launcher is None:
        node_count = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        if node_count > 1 and settings.num_nodes == "auto" and not is_srun_task():
            raise UserError(
                f"This allocation has {node_count} nodes, but a command that the shell starts runs on one. "
                "Use `srun dcnn ...` (with --overlap inside `srun --pty`), or pass `trainer.num_nodes=1`."
            )
    elif settings.devices not in ("auto", task_count):
        raise UserError(
            f"trainer.devices is {settings.devices}, but {context.launcher} started {task_count} on each "
            "node. Make them equal, or leave the key out."
        )
    elif context.launcher == "srun" and settings.devices == "auto" and gpu_count > task_count:
        raise UserError(
            f"Each node has {gpu_count} GPUs but {task_count} tasks. Use --ntasks-per-node {gpu_count}, "
            f"or pass `trainer.devices={task_count}` to leave the others idle."
        )


def resolve_micro_batch_size(recipe: Recipe, world_size: int) -> int:
    """Return the micro-batch size, or raise a UserError if data.batch_size does not divide evenly."""
    shard = ShardSpec(0, world_size, recipe.trainer.accumulate_grad_batches)
    return shard.get_micro_batch_size(recipe.data.batch_size)


@contextmanager
def set_up_rank(
    settings: TrainerSettings, context: DistributedContext, device: torch.device
) -> Iterator[None]:
    """Limit this rank to its cores and join the process group, for the duration of the block."""
    with ExitStack() as stack:
        if context.local_world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(min(torch.get_num_threads(), get_cores_per_rank(context.local_world_size)))
        if is_distributed(settings, context):
            try:
                stack.enter_context(context.init_process_group(device, lambda: _should_stop_waiting(context)))
            except MissingRankError:
                if context.is_global_zero:
                    requeue_if_interrupted(get_stop_reason())
                raise
        yield


def _should_stop_waiting(context: DistributedContext) -> bool:
    # The supervisor of local ranks notices a dead one, so they can always wait and then stop together.
    return context.launcher != "dcnn" and get_stop_reason() > StopReason.TIME_LIMIT
