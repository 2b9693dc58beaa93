import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dcnn.errors import UserError
from dcnn.layers.double_conv import DoubleConv2d
from tests.support.double_conv import has_kernel_node, make_integers, run_algorithm_1, run_with_gradients


@pytest.fixture
def layer():
    layer = DoubleConv2d(16, 16, 3, padding=1)
    layer.load_state_dict({name: make_integers(tensor.shape) for name, tensor in layer.state_dict().items()})
    return layer


def make_images(batch_size=2, height=5):
    return make_integers((batch_size, 16, height, 6)).float().requires_grad_()


def run_reference(layer, x):
    return run_algorithm_1(x, layer.weight, (3, 3), 2, padding=1) + layer.bias[:, None, None]


def assert_matches_reference(layer, module, x):
    actual = run_with_gradients(lambda x, _: module(x), x, layer.weight)
    assert all(
        map(torch.equal, actual, run_with_gradients(lambda x, _: run_reference(layer, x), x, layer.weight))
    )


def test_layer_matches_algorithm_1_and_uses_kernels(layer):
    assert_matches_reference(layer, layer, make_images())
    assert has_kernel_node(layer(make_images()))


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        ({}, (64, 8, 4, 4)),
        ({"meta_size": 6, "pool_size": 2}, (16, 8, 6, 6)),
        ({"meta_size": 10, "pool_size": 1}, (1, 8, 10, 10)),
        ({"meta_size": (3, 6), "pool_size": (1, 2), "groups": 4}, (32, 2, 3, 6)),
    ],
)
def test_weight_has_meta_filter_shape(sizes, shape):
    layer = DoubleConv2d(8, 64, 3, device="meta", dtype=torch.bfloat16, **sizes)
    assert layer.weight.shape == shape
    y = layer(torch.empty(2, 8, 7, 9, device="meta", dtype=torch.bfloat16))
    assert (y.shape, y.dtype, y.is_meta) == ((2, 64, 5, 7), torch.bfloat16, True)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"kernel_size": (2, 3), "padding": "same"},
        {"kernel_size": 3, "padding": "same", "dilation": (1, 2)},
        {"kernel_size": 3, "padding": "valid", "groups": 2, "bias": False},
        {"kernel_size": 3, "padding": (2, 1), "stride": (2, 1)},
    ],
)
def test_single_window_matches_conv2d(arguments, padding_mode):
    conv = nn.Conv2d(16, 4, padding_mode=padding_mode, **arguments)
    double_conv = DoubleConv2d(
        16, 4, padding_mode=padding_mode, meta_size=arguments["kernel_size"], **arguments
    )
    double_conv.load_state_dict(conv.state_dict())
    torch.testing.assert_close(double_conv(make_images()), conv(make_images()))


def test_effective_filters_are_row_major_windows(layer):
    windows = F.unfold(layer.weight, 3).unflatten(1, (16, 3, 3)).movedim(-1, 1)
    assert torch.equal(layer.effective_filters(), windows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"meta_size": 2}, "at least kernel_size"),
        ({"meta_size": 5, "pool_size": 2}, "must divide meta_size"),
        ({"out_channels": 6, "pool_size": 1}, "multiple of 4"),
        ({"groups": 3}, "groups must divide"),
        ({"groups": 0}, "must be positive"),
        ({"pool_size": 0}, "pool_size must be an integer"),
        ({"kernel_size": 2.5}, "kernel_size must be an integer"),
        ({"stride": (1, 1, 1)}, "stride must be"),
        ({"padding": -1}, "padding must be"),
        ({"padding": "same", "stride": 2}, "at stride 1"),
        ({"padding_mode": "mirror"}, "one of zeros"),
    ],
)
def test_constructor_rejects_invalid_arguments(arguments, message):
    with pytest.raises(UserError, match=message):
        DoubleConv2d(**{"in_channels": 8, "out_channels": 8, "kernel_size": 3} | arguments)


def test_layer_supports_deepcopy_and_pickle(layer):
    for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(clone(make_images()), layer(make_images()))


@pytest.mark.filterwarnings("ignore:`torch.jit.*` is deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "convert",
    [torch.fx.symbolic_trace, torch.jit.script, lambda layer: torch.jit.trace(layer, make_images())],
    ids=["fx", "script", "trace"],
)
def test_layer_supports_fx_and_torchscript(layer, convert):
    assert_matches_reference(layer, convert(layer), make_images(batch_size=3, height=4))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_has_dynamic_shapes_and_no_custom_op(layer, strict):
    dynamic_dim = torch.export.Dim.DYNAMIC
    program = torch.export.export(
        layer, (make_images(),), dynamic_shapes=[{0: dynamic_dim, 2: dynamic_dim}], strict=strict
    )
    assert "ops.dcnn" not in program.graph_module.code
    assert torch.equal(program.module()(make_images(3, 7)), layer(make_images(3, 7)))


@pytest.mark.slow
def test_onnx_export_matches_eager(layer):
    dynamic_dim = torch.export.Dim.DYNAMIC
    program = torch.onnx.export(
        layer.eval(), (make_images(),), dynamic_shapes=[{0: dynamic_dim}], verbose=False
    )
    assert torch.equal(program(make_images(3).detach())[0], layer(make_images(3)))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compile_keeps_kernels_in_one_graph(layer, backend, dynamic):
    torch.compiler.reset()
    module = torch.compile(layer, fullgraph=True, backend=backend, dynamic=dynamic)
    assert_matches_reference(layer, module, make_images())
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        assert_matches_reference(layer, module, make_images(3, 7) if dynamic else make_images())
    assert {"dcnn::double_conv", "dcnn::double_conv_backward"} <= {event.name for event in profile.events()}


@pytest.mark.filterwarnings("error")
def test_ddp_gradient_matches_reference(layer, capfd):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(layer)(make_images()).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert torch.equal(
        layer.weight.grad, torch.autograd.grad(run_reference(layer, make_images()).sum(), layer.weight)[0]
    )
    assert "strides" not in capfd.readouterr().err
