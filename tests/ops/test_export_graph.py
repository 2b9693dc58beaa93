"""The graphs that `torch.export` and ONNX get, and the FLOP count of the operator."""

from dataclasses import replace
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dcnn.ops.double_conv import export_graph
from tests.support.double_conv import ConvTestCase, run_with_gradients
from tests.support.gpu_algorithms import sample_case


class Layer(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, x, weight):
        return self.case.run_op(x, weight)


def count_flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


@pytest.mark.parametrize("min_shared_channels", [1, 1000], ids=["shared", "expanded"])
@pytest.mark.parametrize("seed", range(15))
def test_graph_equals_algorithm_1(seed, min_shared_channels, monkeypatch):
    monkeypatch.setattr(export_graph, "MIN_SHARED_CHANNELS", min_shared_channels)
    case = sample_case(seed)
    x, weight = (tensor.detach() for tensor in case.create_operands())
    x[0, 0, 2, 2] = torch.nan
    options = map(list, (case.kernel, case.pool, case.stride, case.padding, case.dilation))
    actual = export_graph.build_export_graph(x, weight, *options, case.groups)
    torch.testing.assert_close(actual, case.run_reference(x, weight), equal_nan=True, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_exported_wide_layer_shares_taps_with_dynamic_sizes(strict):
    case = ConvTestCase((2, 64, 8, 9), 4)
    dynamic_dims = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    operands = tuple(tensor.detach() for tensor in case.create_operands())
    program = torch.export.export(Layer(case), operands, dynamic_shapes=(dynamic_dims, None), strict=strict)
    assert "dcnn" not in program.graph_module.code
    x, weight = (tensor.detach() for tensor in replace(case, shape=(3, 64, 20, 30)).create_operands())
    assert torch.equal(program.module()(x, weight), case.run_reference(x, weight))
    assert count_flops(program.module(), x, weight) == 2 * 16 * 64 * 4 * (3 * 21 * 31)


@pytest.mark.parametrize("case", [ConvTestCase(), ConvTestCase(meta=(6, 6), filters=4, padding=(0, 2))])
def test_flop_counter_counts_one_product_per_tap(case, cpu_kernels_even_where_slower):
    x, weight = case.create_operands()
    # A plain convolution with the whole meta filters, padded to the same output size.
    padded = F.pad(x, (0, case.meta[1] - 3, 0, case.meta[0] - 3))
    convolve = partial(torch.conv2d, padding=case.padding)
    assert count_flops(case.run_op, x, weight) == count_flops(convolve, padded, weight)
    expected = count_flops(run_with_gradients, convolve, padded, weight)
    assert count_flops(run_with_gradients, case.run_op, x, weight) == expected


@pytest.mark.slow
def test_flop_counter_counts_whole_network():
    assert round(count_flops(timm.create_model("dcnn_cifar").eval(), torch.zeros(1, 3, 32, 32)) / 1e6) == 902
