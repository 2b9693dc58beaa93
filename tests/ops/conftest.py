import pytest

from dcnn.ops.double_conv import functional
from dcnn.ops.double_conv.cpu import backward_dense, backward_sparse, cost_model


@pytest.fixture
def cpu_kernels_even_where_slower(monkeypatch):
    monkeypatch.setattr(functional, "should_use_kernels", lambda *_: True)


@pytest.fixture(params=[backward_dense, backward_sparse], ids=["dense", "sparse"])
def each_backward(request, monkeypatch):
    def select_module(plan):
        return request.param if plan.geometry.is_pooled else backward_dense

    monkeypatch.setattr(
        cost_model, "select_input_gradient_kernel", lambda plan: select_module(plan).input_gradient_kernel
    )
    monkeypatch.setattr(
        cost_model, "select_weight_gradient_kernel", lambda plan: select_module(plan).weight_gradient_kernel
    )
