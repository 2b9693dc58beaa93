"""The GPU algorithms and their selection on a real GPU."""

import pytest
import torch

from dcnn.ops.double_conv import autotune
from dcnn.ops.double_conv.cuda import launch
from tests.support.double_conv import ConvTestCase, run_with_gradients
from tests.support.gpu_algorithms import (
    ALL_ALGORITHMS,
    assert_candidates_equal_algorithm_1,
    assert_candidates_propagate_nan_and_infinity,
    iter_forced_algorithms,
    sample_case,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

WIDE_CASE = ConvTestCase((4, 128, 14, 14), 128)


@pytest.fixture(autouse=True)
def empty_record():
    with autotune.use_choices({}):
        yield


@pytest.mark.parametrize("seed", range(6))
def test_candidates_equal_algorithm_1_on_random_cases(seed):
    assert_candidates_equal_algorithm_1(sample_case(seed), [torch.float16, torch.float32][seed == 4], "cuda")


@pytest.mark.parametrize(
    "case", [ConvTestCase((33, 64, 5, 3), 64), ConvTestCase((5, 264, 3, 7), 272)], ids=["narrow", "wide"]
)
@pytest.mark.parametrize("uses_descriptors", [True, False])
def test_candidates_equal_algorithm_1_on_the_main_geometry(case, uses_descriptors, monkeypatch):
    has_tma = uses_descriptors and launch.has_tma(torch.device("cuda"))
    monkeypatch.setattr(launch, "has_tma", lambda device: has_tma)
    tested_algorithms = assert_candidates_equal_algorithm_1(case, torch.bfloat16, "cuda")
    assert tested_algorithms >= {pair for pair in ALL_ALGORITHMS if pair[1] in ("expanded", "shared")}


def test_candidates_propagate_nan_and_infinity():
    assert_candidates_propagate_nan_and_infinity(torch.bfloat16, "cuda")


def test_candidates_are_deterministic():
    operands = [
        torch.randn_like(tensor, requires_grad=True)
        for tensor in WIDE_CASE.create_operands(torch.bfloat16, "cuda")
    ]
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for names in iter_forced_algorithms(WIDE_CASE, torch.bfloat16, "cuda"):
            first, second = (run_with_gradients(WIDE_CASE.run_op, *operands) for _ in range(2))
            assert all(map(torch.equal, first, second)), names


def test_batch_of_more_than_2_to_the_31_elements():
    images, weight = (tensor.detach() for tensor in WIDE_CASE.create_operands(torch.bfloat16, "cuda"))
    batch = images.new_zeros(2**31 // images[0].numel() + 5, 14, 14, 128).permute(0, 3, 1, 2)
    batch[-4:] = images
    with autotune.disable_tuning():
        assert torch.equal(WIDE_CASE.run_op(batch, weight)[-4:], WIDE_CASE.run_op(images, weight))


@pytest.mark.filterwarnings("error:The GPU algorithm")
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_tuned_algorithms_are_recorded_and_correct(compiles, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    function = torch.compile(WIDE_CASE.run_op, fullgraph=True) if compiles else WIDE_CASE.run_op
    actual = run_with_gradients(function, *WIDE_CASE.create_operands(torch.bfloat16, "cuda"))
    expected = run_with_gradients(WIDE_CASE.run_reference, *WIDE_CASE.create_operands())
    torch.testing.assert_close([tensor.cpu().float() for tensor in actual], list(expected), atol=0.5, rtol=0)
    assert [key.split()[0] for key in autotune.get_choices()] == ["forward", "input_grad+weight_grad"]
