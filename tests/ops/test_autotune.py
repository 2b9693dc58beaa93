"""The selection of GPU algorithms. It is the same on any device, so the CPU runs it on PyTorch candidates."""

import logging
from functools import partial

import pytest
import torch

from dcnn.ops.dispatch import disable_tf32
from dcnn.ops.double_conv import autotune
from dcnn.ops.double_conv.cuda import expanded, selection, tuning
from dcnn.ops.double_conv.cuda.algorithms import FORWARD, INPUT_GRAD, WEIGHT_GRAD, Algorithm, skip_unpooling
from dcnn.ops.double_conv.cuda.tuning import Measurement, choose_fastest
from tests.support.double_conv import ConvTestCase, assert_equals_algorithm_1
from tests.support.gpu_algorithms import use_gpu_backend_on_cpu

CASE = ConvTestCase((4, 8, 5, 6), 8)
REFERENCES = {
    FORWARD: expanded.forward_reference,
    INPUT_GRAD: expanded.compute_input_grad,
    WEIGHT_GRAD: expanded.compute_weight_grad,
}
FAST_CHOICES = ["fast", "fast fast"]


class FakeDevice:
    """Candidates with a simulated latency. `hooks[name, pass]` receives the arguments and the result."""

    def __init__(self):
        self.name, self.clock, self.hooks = "first GPU", 0.0, {}
        self.latencies = {"reference": 9.0, "expanded": 5.0, "slow": 7.0, "fast": 2.0}

    def list_algorithms(self, problem, pass_name):
        functions = {name: partial(self.run, name, pass_name) for name in self.latencies}
        return {name: Algorithm(function, expanded.unpool_reference) for name, function in functions.items()}

    def run(self, name, pass_name, *arguments):
        self.clock += self.latencies[name]
        result = REFERENCES[pass_name](*arguments)
        self.hooks.get((name, pass_name), lambda *_: None)(arguments, result)
        return result

    def measure_latency(self, function):
        start = self.clock
        function()
        return self.clock - start


@pytest.fixture(autouse=True)
def device(tmp_path, monkeypatch):
    device = FakeDevice()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for module in (selection, tuning):
        monkeypatch.setattr(module, "list_algorithms", device.list_algorithms)
    monkeypatch.setattr(tuning, "measure_latency", device.measure_latency)
    selection._is_default_valid.cache_clear()
    with use_gpu_backend_on_cpu(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_name", lambda _: device.name)
        yield device
    selection._is_default_valid.cache_clear()


def run_layer(recorded_choices=()):
    """Run forward and backward as a new process would, check the results, and return the record."""
    with autotune.use_choices(dict(recorded_choices)):
        assert_equals_algorithm_1(CASE)
        return autotune.get_choices()


def test_each_pass_takes_fastest_candidate(caplog):
    with caplog.at_level(logging.INFO):
        assert list(run_layer().values()) == FAST_CHOICES
    assert "input_grad and weight_grad on 4×8×5×6: fast fast" in caplog.text
    assert autotune.get_choices() == {}


def test_default_wins_near_tie(device):
    device.latencies["fast"] = 4.9
    assert list(run_layer().values()) == ["expanded", "expanded expanded"]


def test_gradients_pay_for_shared_unpooling_once():
    stored, fused = Measurement("stored", 2, expanded.unpool, 3), Measurement("fused", 4, skip_unpooling)
    assert choose_fastest([[stored, fused]]) == ["fused"]
    assert choose_fastest([[stored, fused], [stored, fused]]) == ["stored", "stored"]


@pytest.mark.parametrize(
    ("pass_name", "inject_fault", "expected"),
    [
        (FORWARD, lambda arguments, _: arguments[3][1, :, -1, -1].zero_(), ["expanded", "fast fast"]),
        (FORWARD, lambda arguments, _: arguments[3][0, 0, 0, 0].fill_(torch.nan), ["expanded", "fast fast"]),
        (FORWARD, lambda arguments, _: arguments[4][1, :, -1].zero_(), ["expanded", "fast fast"]),
        (INPUT_GRAD, lambda _, result: result[1, :, -1, -1].zero_(), ["fast", "expanded fast"]),
        (WEIGHT_GRAD, lambda _, result: result[-1, :, 3, 3].zero_(), ["fast", "fast expanded"]),
        (WEIGHT_GRAD, lambda *_: 1 / 0, ["fast", "fast expanded"]),
    ],
    ids=["value", "nan", "argmax", "input gradient", "weight gradient", "exception"],
)
def test_faulty_candidate_is_rejected_and_not_cached(device, pass_name, inject_fault, expected):
    device.hooks["fast", pass_name] = inject_fault
    with pytest.warns(UserWarning, match="algorithm fast is not used"):
        assert list(run_layer().values()) == expected
    device.hooks.clear()
    assert list(run_layer().values()) == FAST_CHOICES


@pytest.mark.parametrize("is_tuning", [True, False])
def test_reference_takes_over_if_no_kernel_works(device, is_tuning):
    device.hooks = {(name, FORWARD): lambda *_: 1 / 0 for name in ("expanded", "slow", "fast")}
    with autotune.use_choices({}), pytest.warns(UserWarning, match="ZeroDivisionError"):  # noqa: PT031
        autotune.get_state().is_enabled = is_tuning
        assert_equals_algorithm_1(CASE)


@pytest.mark.parametrize(("max_batch_size", "expected"), [(2, "fast"), (0, "expanded")])
def test_tuning_survives_running_out_of_memory(device, max_batch_size, expected):
    def allocate(arguments, _):
        if arguments[0].batch_size > max_batch_size:
            raise torch.OutOfMemoryError

    device.hooks["reference", FORWARD] = allocate
    assert next(iter(run_layer().values())) == expected


def test_time_limits_skip_candidates_and_later_shapes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(selection, "MAX_SECONDS_PER_PASS", -1)
        patch.setattr(selection, "MAX_TOTAL_SECONDS", 0)
        assert list(run_layer().values()) == ["expanded", "expanded expanded"]
    assert list(run_layer().values()) == ["expanded", "fast fast"]  # Only what was timed is cached.


def test_tuning_leaves_global_generator_untouched():
    rng_state = torch.get_rng_state()
    with autotune.use_choices({}), torch.inference_mode(), torch.autocast("cpu"):
        CASE.run_op(*CASE.create_operands())
        assert list(autotune.get_choices().values()) == ["fast"]
    assert torch.equal(rng_state, torch.get_rng_state())


def test_choices_are_cached_by_gpu_model(device):
    run_layer()
    device.latencies["slow"] = 1.0
    assert list(run_layer().values()) == FAST_CHOICES
    device.name = "second GPU"
    assert list(run_layer().values()) == ["slow", "slow slow"]


def test_recorded_choices_override_timing(device):
    recorded_choices = run_layer()
    device.name, device.latencies["slow"] = "second GPU", 1.0
    assert run_layer(recorded_choices) == recorded_choices


@pytest.mark.parametrize("fault", ["differs from the reference", "no algorithm fast"])
def test_recorded_choice_that_fails_here_is_replaced(device, fault):
    recorded_choices = run_layer()
    device.name = "second GPU"
    device.hooks["fast", FORWARD] = lambda arguments, _: arguments[3].zero_()
    if fault == "no algorithm fast":
        del device.latencies["fast"]
    with pytest.warns(UserWarning, match="The (recorded )?GPU algorithm") as warnings:
        assert "expanded" in run_layer(recorded_choices).values()
    assert fault in str(warnings[0].message)


def test_choices_of_format_1_checkpoints_are_kept():
    key = "input=4x8x5x6 filters=8 meta=4x4 kernel=3x3 pool=2x2 padding=1x1 tf32 training"
    assert list(run_layer({key: "kernels"}).values()) == ["kernels", *FAST_CHOICES]


def test_disabled_tuning_uses_default_and_records_nothing(device):
    used_algorithms = []
    device.hooks = {
        (name, FORWARD): lambda *_, name=name: used_algorithms.append(name) for name in device.latencies
    }
    with autotune.use_choices(recorded_choices := run_layer()), autotune.disable_tuning():
        CASE.run_op(*CASE.create_operands())
        assert used_algorithms[-1] == "fast"
        with disable_tf32():  # Another problem, as far as the record goes.
            CASE.run_op(*CASE.create_operands())
        assert used_algorithms[-1] == "expanded"
        assert autotune.get_choices() == recorded_choices
