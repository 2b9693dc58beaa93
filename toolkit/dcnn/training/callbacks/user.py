"""The user's callbacks: which ones a run accepts, their state, and the metrics that they log."""

import io
import pickle
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    Checkpoint,
    DeviceStatsMonitor,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelSummary,
    ProgressBar,
    StochasticWeightAveraging,
    ThroughputMonitor,
)
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from dcnn.distributed import get_cpu_group
from dcnn.errors import UserError
from dcnn.imports import instantiate_class
from dcnn.training.job import RunSpec
from dcnn.training.loop import StepTrainer

# These cannot change a result, so a resume may leave them out.
MONITORING_CALLBACKS = (DeviceStatsMonitor, LearningRateMonitor, ModelSummary, ThroughputMonitor)
# Each with the recipe key that does its job.
UNSUPPORTED_CALLBACKS = {
    Checkpoint: "trainer.checkpoint_minutes",
    GradientAccumulationScheduler: "trainer.accumulate_grad_batches",
    ProgressBar: "trainer.enable_progress_bar",
    StochasticWeightAveraging: "averaging.kind",
}


def create_user_callbacks(spec: RunSpec) -> list[Callback]:
    """Return the recipe's callbacks, followed by those passed from Python."""
    recipe = spec.recipe
    recipe_callbacks = [
        instantiate_class(class_spec, "trainer.callbacks", Callback, recipe.imports)
        for class_spec in recipe.trainer.callbacks
    ]
    callbacks = [*recipe_callbacks, *spec.callbacks]
    for callback in callbacks:
        _check_supported(callback)
    stateful_callbacks = (
        callback for callback in callbacks if is_overridden("state_dict", callback, Callback)
    )
    for key, count in Counter(callback.state_key for callback in stateful_callbacks).items():
        if count > 1:
            raise UserError(f"{count} callbacks have the state_key {key}. Give each its own state_key.")
    return callbacks


def list_required_callbacks(callbacks: Sequence[Callback]) -> list[str]:
    """Return the state keys of the `callbacks` that every later attempt at the run must pass again."""
    return sorted(
        callback.state_key
        for callback in callbacks
        if getattr(callback, "required_on_resume", type(callback) not in MONITORING_CALLBACKS)
    )


def _check_supported(callback: Callback) -> None:
    name = type(callback).__name__
    if not isinstance(callback, Callback):
        raise UserError(f"`callbacks` holds {callback!r}, which is no lightning.pytorch.Callback instance.")
    for base_class, recipe_key in UNSUPPORTED_CALLBACKS.items():
        if isinstance(callback, base_class):
            raise UserError(
                f"The callback {name} conflicts with the training loop. Use {recipe_key} instead."
            )
    for hook in ("on_save_checkpoint", "on_load_checkpoint"):
        if is_overridden(hook, callback, Callback):
            raise UserError(
                f"The callback {name} relies on {hook}, which a run never calls, so a resume would lose its "
                "state. Use state_dict and load_state_dict; for weight averaging, use averaging.kind."
            )


class UserCallbackState:
    """Captures and restores what the user's callbacks hold on this rank, and collects their metrics.

    Args:
        saved_states: From a checkpoint: one state per rank, a single one if all were equal, or none.
    """

    def __init__(self, callbacks: Sequence[Callback], saved_states: Sequence[dict[str, Any]]) -> None:
        self._callbacks, self._saved_states = callbacks, saved_states
        # The entries of `trainer.callback_metrics` as the last epoch left them. Lightning never clears it.
        self._stale_metrics: dict[str, Tensor] = {}

    def capture(self, trainer: StepTrainer) -> bytes:
        """Serialize this rank's state, so that later hooks cannot change the copy."""
        if not self._callbacks:
            return b""
        state = {
            "accumulators": trainer.export_epoch_accumulators(),
            "callbacks": {callback.state_key: _copy_callback_state(callback) for callback in self._callbacks},
            "metrics": {name: value.clone() for name, value in _get_scalar_metrics(trainer).items()},
            "epoch_metric_names": list(self._get_epoch_metrics(trainer)),
        }
        return _serialize_state(state)

    def serialize_saved_state(self, trainer: StepTrainer) -> bytes:
        """Return this rank's saved state in the form that `capture` returns."""
        saved_state = self._get_saved_state(trainer)
        return _serialize_state(saved_state) if self._callbacks else b""

    def check_saveable(self) -> None:
        """Raise a UserError now, not at the first save, if a state_dict holds an unsupported type."""
        for callback in self._callbacks:
            _copy_callback_state(callback)

    def gather(self, serialized_state: bytes) -> list[dict[str, Any]]:
        """Return the `saved_states` for a checkpoint on rank 0. Every rank must call it."""
        if not self._callbacks:
            return []
        states = [serialized_state]
        if (group := get_cpu_group()) is not None:
            states *= group.size()
            dist.gather_object(serialized_state, states if group.rank() == 0 else None, group=group)
        return [_deserialize_state(state) for state in (states[:1] if len(set(states)) == 1 else states)]

    def restore(self, trainer: StepTrainer) -> None:
        """Load the saved state into the callbacks. With another world size, every rank gets rank 0's."""
        saved_state = self._get_saved_state(trainer)
        for callback in self._callbacks:
            if state := saved_state.get("callbacks", {}).get(callback.state_key):
                callback.load_state_dict(deepcopy(state))

    def restore_metrics(self, trainer: StepTrainer, is_within_epoch: bool) -> None:
        """Restore the logged values and, within an epoch, their partial reductions."""
        if saved_state := self._get_saved_state(trainer):
            if is_within_epoch:
                trainer.import_epoch_accumulators(saved_state["accumulators"])
            metrics = saved_state["metrics"]
            trainer.callback_metrics.update(metrics)
            self._stale_metrics = {
                k: v for k, v in metrics.items() if k not in saved_state["epoch_metric_names"]
            }

    def pop_epoch_metrics(self, trainer: StepTrainer) -> dict[str, float]:
        """Return the latest value of each scalar that was logged since the previous call."""
        if not self._callbacks:
            return {}
        metrics = self._get_epoch_metrics(trainer)
        self._stale_metrics = _get_scalar_metrics(trainer)
        return {name: value.item() for name, value in metrics.items()}

    def _get_epoch_metrics(self, trainer: StepTrainer) -> dict[str, Tensor]:
        # By address, because Lightning detaches a value on each access, and a new value may equal the old.
        stale_addresses = {name: value.data_ptr() for name, value in self._stale_metrics.items()}
        return {
            name: value
            for name, value in _get_scalar_metrics(trainer).items()
            if value.data_ptr() != stale_addresses.get(name)
        }

    def _get_saved_state(self, trainer: StepTrainer) -> dict[str, Any]:
        if not (self._callbacks and self._saved_states):
            return {}
        return self._saved_states[trainer.global_rank if len(self._saved_states) == trainer.world_size else 0]


def _get_scalar_metrics(trainer: StepTrainer) -> dict[str, Tensor]:
    metrics = trainer.callback_metrics
    return {
        name: value for name, value in metrics.items() if isinstance(value, Tensor) and value.numel() == 1
    }


def _copy_callback_state(callback: Callback) -> dict[str, Any]:
    """Return a copy of the callback's state, which must be one that a checkpoint can load again."""
    state = callback.state_dict()
    try:
        return _deserialize_state(_serialize_state(state)) if state else {}
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise UserError(
            f"The state_dict of the callback {callback.state_key} cannot be saved. It may hold only tensors, "
            "Python numbers, strings, None, lists, tuples and dicts; convert NumPy values and paths."
        ) from error


def _serialize_state(state: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def _deserialize_state(content: bytes) -> dict[str, Any]:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
