"""What an ordinary step of `fit` may not do, and the step under `torch.compile`."""

import traceback
from contextlib import ExitStack

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dcnn.training import fit
from dcnn.training.callbacks.run_control import RunControlCallback
from dcnn.training.classifier.compilation import CompiledLoss
from tests.support.runs import SendSignalCallback, assert_same_run, make_tiny_recipe

# 24 images in batches of 2 give an epoch of 12 steps, which is far shorter than the intervals of logging.
SHORT_EPOCH_OVERRIDES = {"data.batch_size": 2, "trainer.max_epochs": 1, "trainer.logger": "tensorboard"}
ONE_GPU_OVERRIDES = {"trainer.accelerator": "gpu", "trainer.devices": 1, "model.args.width": 0.25}
ORDINARY_STEPS = range(3, 11)
OPTIMIZER_CASES = {
    "sgd": {},
    "adamw": {"optim.name": "adamw", "optim.lr": 0.001, "model.loss": "bce"},
    "clipped": {"trainer.gradient_clip_val": 1, "trainer.accumulate_grad_batches": 2},
}


class StepContextCallback(Callback):
    """Enters a context manager from the start of each of ORDINARY_STEPS to the start of the next step."""

    def __init__(self, enter):
        self.enter, self.stack, self.entered_steps = enter, ExitStack(), set()

    def on_train_batch_start(self, trainer, *_):
        self.stack.close()
        if trainer.global_step in ORDINARY_STEPS:
            self.entered_steps.add(trainer.global_step)
            self.enter(self.stack, trainer.global_step)

    def on_exception(self, *_):
        self.stack.close()


class HostReadRecorder(TorchFunctionMode):
    """Records the calls that read a tensor on the host without an operator."""

    def __init__(self, record):
        super().__init__()
        self.record = record

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.tolist, torch.Tensor.cpu):
            self.record(func)
        return func(*args, **kwargs or {})


class SynchronizingOperatorRecorder(TorchDispatchMode):
    """Records the operators whose result, or its shape, the host must wait for on a GPU."""

    def __init__(self, record):
        super().__init__()
        self.record = record

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.record(func)
        return func(*args, **kwargs or {})


class ReadLossCallback(Callback):
    """Synchronizes in one step, to show that the tests detect it."""

    def on_train_batch_end(self, trainer, module, outputs, *_):
        if trainer.global_step == 6:
            self.read_loss(outputs["loss"])

    def read_loss(self, loss):
        return loss.item()


def record_forbidden_calls(recipe, directory, monkeypatch):
    """Return the calls in ordinary steps that would synchronize a GPU or traverse the modules."""
    calls = []

    def enter(stack, step):
        def record(function):
            frames = traceback.extract_stack()
            if not any("/dcnn/data/" in frame.filename for frame in frames):  # the loader works on the host
                calls.append(f"step {step}: {function} in {[frame.name for frame in frames[-12:]]}")

        def named_modules(*args, **kwargs):
            record("named_modules")
            return original_named_modules(*args, **kwargs)

        original_named_modules = nn.Module.named_modules
        stack.enter_context(monkeypatch.context()).setattr(nn.Module, "named_modules", named_modules)
        stack.enter_context(HostReadRecorder(record))
        stack.enter_context(SynchronizingOperatorRecorder(record))

    callback = StepContextCallback(enter)
    fit(recipe, directory, callbacks=[callback, ReadLossCallback()])
    assert callback.entered_steps == set(ORDINARY_STEPS)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("case", OPTIMIZER_CASES)
def test_ordinary_step_neither_synchronizes_nor_traverses_modules(
    image_directory, tmp_path, monkeypatch, case
):
    recipe = make_tiny_recipe(image_directory, SHORT_EPOCH_OVERRIDES | OPTIMIZER_CASES[case])
    # Poll for a stop at every step, but read the losses as on a GPU: not before 50 steps are pending.
    monkeypatch.setattr("dcnn.training.preemption.coordinator.SYNC_PERIOD_SECONDS", 0)
    monkeypatch.setattr(RunControlCallback, "_is_synchronization_due", lambda self: False)
    calls = record_forbidden_calls(recipe, tmp_path, monkeypatch)
    assert calls
    assert [call for call in calls if "read_loss" not in call] == []


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "ddp"])
@pytest.mark.parametrize("case", OPTIMIZER_CASES)
def test_ordinary_step_does_not_synchronize_the_gpu(image_directory, tmp_path, case, strategy):
    def enter(stack, step):
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")

    overrides = (
        SHORT_EPOCH_OVERRIDES | OPTIMIZER_CASES[case] | ONE_GPU_OVERRIDES | {"trainer.strategy": strategy}
    )
    recipe, callback = make_tiny_recipe(image_directory, overrides), StepContextCallback(enter)
    assert fit(recipe, tmp_path / "run", callbacks=[callback]).finished
    assert callback.entered_steps == set(ORDINARY_STEPS)
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        fit(recipe, tmp_path / "control", callbacks=[StepContextCallback(enter), ReadLossCallback()])


@pytest.mark.slow
def test_every_image_size_gets_a_static_graph():
    def record_shape(graph, inputs):
        shapes.append(tuple(inputs[0].shape))
        return graph

    shapes, sizes = [], range(2, 12)  # more than torch's default recompile_limit
    compiled_loss = CompiledLoss(lambda images, targets: (images.sum() - targets).square(), "default", [])
    with torch.compiler.set_stance(force_backend=record_shape):
        losses = [compiled_loss(torch.ones(size, size), torch.tensor(1.0), 0).item() for size in sizes]
    assert shapes == [(size, size) for size in sizes]
    assert losses == [(size**2 - 1) ** 2 for size in sizes]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("accumulation", "strategy"), [(1, "auto"), (3, "auto"), (3, "ddp")])
def test_cuda_graphs_change_no_result_and_resume_bit_identically(
    image_directory, tmp_path, accumulation, strategy
):
    """The recipe has dropout, so equal results show that each replay uses the seed of its step."""

    def create_recipe(mode):
        trainer = {"accumulate_grad_batches": accumulation, "strategy": strategy, "max_epochs": 3}
        return make_tiny_recipe(
            image_directory, ONE_GPU_OVERRIDES | {"trainer": trainer, "model.compile": mode}
        )

    def run(mode, name, callbacks=()):
        torch.compiler.reset()  # as in a new process
        return fit(create_recipe(mode), tmp_path / name, callbacks=callbacks)

    run("default", "kernels")
    with pytest.MonkeyPatch.context() as patch:
        replays, original_replay = [], torch.cuda.CUDAGraph.replay
        patch.setattr(
            torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(None) or original_replay(graph)
        )
        step_count = run("reduce-overhead", "graphs").step
    assert len(replays) >= 2 * (step_count * accumulation - 3)  # forward and backward, after the warm-up
    assert_same_run(tmp_path / "kernels", tmp_path / "graphs")

    assert not run("reduce-overhead", "stopped", [SendSignalCallback(6)]).finished
    assert run("reduce-overhead", "stopped").finished
    assert_same_run(tmp_path / "graphs", tmp_path / "stopped")
