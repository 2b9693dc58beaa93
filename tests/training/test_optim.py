"""Every optimizer in timm's registry, its options, and its state in a checkpoint."""

import copy
import io

import pytest
import timm
import torch
from torch import nn

from dcnn.errors import UserError
from dcnn.recipe.optim import OptimSettings
from dcnn.recipe.schema import ZERO_OPTIMIZERS
from dcnn.training.optim import (
    check_optimizer,
    create_optimizer,
    export_optimizer_state,
    import_optimizer_state,
)

# The excluded ones need apex, bitsandbytes or second-order gradients.
OPTIMIZER_NAMES = timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*", "adahessian"])


def create_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3))
    return model.to(memory_format=torch.channels_last)


def train(model, optimizer, steps):
    """Call the optimizer as Lightning does, with a closure."""

    def compute_gradients():
        optimizer.zero_grad()
        loss = model(torch.randn(4, 2, 4, 4)).square().mean()
        loss.backward()
        return loss

    for step in steps:
        torch.manual_seed(step)
        optimizer.step(closure=compute_gradients)


def save_and_load(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


@pytest.mark.filterwarnings("ignore:It is highly recommended to have 'opt_einsum'")
@pytest.mark.parametrize("name", OPTIMIZER_NAMES)
def test_optimizer_resumes_bit_identically(name):
    settings = OptimSettings(name=name, lr=0.01, weight_decay=0.01)
    check_optimizer(settings)
    with torch.compiler.set_stance("force_eager"):  # Kron would compile its update
        model = create_model()
        optimizer = create_optimizer(model, settings, fused=True)
        train(model, optimizer, range(3))
        resumed_model = copy.deepcopy(model)
        resumed_optimizer = create_optimizer(resumed_model, settings, fused=True)
        saved_state = save_and_load(export_optimizer_state(optimizer, model))
        import_optimizer_state(resumed_optimizer, resumed_model, saved_state)
        train(model, optimizer, range(3, 7))
        train(resumed_model, resumed_optimizer, range(3, 7))
    assert not torch.equal(model[0].weight, create_model()[0].weight)
    torch.testing.assert_close(resumed_model.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(
        export_optimizer_state(resumed_optimizer, resumed_model),
        export_optimizer_state(optimizer, model),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("name", [*ZERO_OPTIMIZERS, "lamb"])
def test_zero_optimizers_give_the_same_result_on_flat_slices(name):
    def optimize(shapes):
        generator = torch.Generator().manual_seed(0)
        model = nn.ParameterList(torch.ones(shape) for shape in shapes)
        settings = OptimSettings(name=name, weight_decay=0.1, decay_norms_and_biases=True)
        optimizer = create_optimizer(model, settings, fused=True)
        for _ in range(8):
            gradients = torch.randn(12, generator=generator).split([p.numel() for p in model])
            for parameter, gradient in zip(model, gradients, strict=True):
                parameter.grad = gradient.view_as(parameter)
            optimizer.step()
        return nn.utils.parameters_to_vector(model)

    assert torch.allclose(optimize([(3, 4)]), optimize([(5,), (7,)]), atol=1e-6) == (name in ZERO_OPTIMIZERS)


@pytest.mark.parametrize(
    ("keys", "create_expected"),
    [
        ({}, lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.5)),
        (
            {"nesterov": True, "momentum": 0.5},
            lambda p: torch.optim.SGD(p, 0.1, 0.5, weight_decay=0.5, nesterov=True),
        ),
        (
            {"name": "adamw", "args": {"betas": [0.5, 0.6], "eps": 0.1}},
            lambda p: torch.optim.AdamW(p, 0.1, (0.5, 0.6), 0.1, weight_decay=0.5),
        ),
        ({"name": "adadelta"}, lambda p: torch.optim.Adadelta(p, 0.1, rho=0.95, weight_decay=0.5)),
    ],
)
def test_optimizer_matches_torch(keys, create_expected):
    actual, expected = create_model(), create_model()
    settings = OptimSettings(weight_decay=0.5, decay_norms_and_biases=True, **keys)
    train(actual, create_optimizer(actual, settings, fused=False), range(3))
    train(expected, create_expected(expected.parameters()), range(3))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_weight_decay_skips_norms_biases_and_frozen_parameters():
    model = create_model()
    model[3].requires_grad_(False)
    optimizer = create_optimizer(model, OptimSettings(weight_decay=0.5), fused=False)
    names = {parameter: name for name, parameter in model.named_parameters()}
    decays = {names[p]: group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    assert decays == {"0.weight": 0.5, "0.bias": 0, "1.weight": 0, "1.bias": 0}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "adamww"}, r"no such optimizer\. Did you mean adamw\?"),
        ({"name": "adahessian"}, "second-order"),
        ({"name": "bnbadam8bit"}, "not available"),
        ({"name": "lamb", "momentum": 0.5}, "no effect on lamb. Set optim.args.betas"),
        ({"name": "sgd", "args": {"betas": [0.9, 0.99]}}, "optim.args.betas is not an argument of sgd"),
        ({"name": "adamw", "args": {"beta": 0.9}}, r"Did you mean betas\?"),
        ({"name": "adamw", "args": {"eps": -1}}, "Invalid epsilon"),
        ({"args": {"lr": 1}}, "its own key: optim.lr"),
        ({"lr": 0.1, "min_lr": 0.2}, "optim.min_lr is 0.2, but must be between 0 and 0.1"),
        ({"layer_decay": 0.5}, "optim.layer_decay is 0.5, but has no effect"),
    ],
)
def test_invalid_settings_are_rejected(keys, message):
    def create():
        settings = OptimSettings(**keys)
        check_optimizer(settings)
        create_optimizer(create_model(), settings, fused=True)

    with pytest.raises(UserError, match=message):
        create()
