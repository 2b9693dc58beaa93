"""timm's model interface, checked for every model that dcnn registers."""

import copy

import pytest
import timm
import torch
from timm.models import create_feature_extractor, group_parameters
from timm.utils import reparameterize_model

from dcnn.models import list_model_names
from dcnn.ops.double_conv import autotune
from tests.support.small_models import REPRESENTATIVE_MODELS, create_small_model, make_images

all_models = pytest.mark.parametrize("name", list_model_names())
representative_models = pytest.mark.parametrize("name", REPRESENTATIVE_MODELS)
models_with_auxiliary_heads = pytest.mark.parametrize(
    "name", [n for n in list_model_names() if "vgg" in n or "googlenet" in n]
)


@all_models
@pytest.mark.slow
def test_pretrained_cfg_matches_model(name):
    model = timm.create_model(name, device="meta", dtype=torch.float64).eval()
    cfg = model.pretrained_cfg
    assert {(t.device.type, t.dtype) for t in model.parameters()} == {("meta", torch.float64)}
    assert model.get_submodule(cfg["classifier"]) is model.get_classifier()
    assert model.get_submodule(cfg["first_conv"]).weight is next(model.parameters())
    assert len(cfg["mean"]) == len(cfg["std"]) == cfg["input_size"][0] == model.in_chans

    features = model.forward_features(torch.empty(1, *cfg["input_size"], device="meta", dtype=torch.float64))
    assert features.shape == (1, model.num_features, *cfg["pool_size"])
    assert model.forward_head(features).shape == (1, cfg["num_classes"])


@all_models
def test_model_accepts_timm_arguments_and_odd_input_size(name):
    model = create_small_model(name, num_classes=5, in_chans=2, global_pool="catavgmax", drop_rate=0.25)
    logits = model(torch.randn(1, 2, 67, 35))
    logits.square().sum().backward()
    assert logits.shape == (1, 5)
    assert model.head.drop.p == 0.25
    assert model.head_hidden_size == 2 * model.num_features
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@all_models
def test_head_and_feature_methods_are_consistent(name):
    model = create_small_model(name).eval()
    x = make_images(model)
    features, levels = model.forward_intermediates(x)
    assert torch.equal(features, model.forward_features(x))
    assert torch.equal(model.forward_head(features), model(x))

    extractor = create_small_model(name, features_only=True).eval()
    torch.testing.assert_close(extractor(x), levels)
    assert [level.shape[1] for level in levels] == extractor.feature_info.channels()
    for level, reduction in zip(levels, extractor.feature_info.reduction(), strict=True):
        assert 0.5 < level.shape[2] * reduction / x.shape[2] <= 1

    pooled = model.forward_head(features, pre_logits=True)
    model.reset_classifier(0)
    assert torch.equal(model(x), pooled)
    model.reset_classifier(0, "")
    assert torch.equal(model(x), features)

    assert model.prune_intermediate_layers([1]) == [1]
    assert torch.equal(model(x), levels[1])


@all_models
@pytest.mark.parametrize("coarse", [False, True])
def test_group_matcher_orders_groups_by_depth(name, coarse):
    model = timm.create_model(name, device="meta")
    groups = group_parameters(model, model.group_matcher(coarse), reverse=True)
    group_indices = [groups[key] for key, _ in model.named_parameters()]
    assert group_indices == sorted(group_indices)
    assert group_indices[-1] > group_indices[-3] > group_indices[0]
    assert not coarse or group_indices[-1] == len(model.feature_info)


@pytest.mark.parametrize("name", sorted(set(list_model_names()) - {"googlenet_tv"}))
def test_missing_weights_and_unknown_arguments_raise(name):
    with pytest.raises(RuntimeError, match="No pretrained weights exist"):
        timm.create_model(name, pretrained=True, device="meta")
    with pytest.raises(TypeError, match="color"):
        timm.create_model(name, color=1)


@models_with_auxiliary_heads
def test_auxiliary_heads_run_only_in_training_and_reset_with_classifier(name):
    model = create_small_model(name, aux_logits=True)
    model.reset_classifier(3)
    outputs = model(make_images(model))
    assert [output.shape for output in outputs] == [(2, 3)] * 3
    sum(output.sum() for output in outputs).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())

    model_without_aux, x = create_small_model(name, num_classes=3).eval(), make_images(model)
    model_without_aux.load_state_dict(model.state_dict())
    assert torch.equal(model_without_aux(x), model.eval()(x))
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(model_without_aux.state_dict())


@pytest.mark.parametrize(("name", "args"), [("dcnn_cifar", {}), ("googlenet_bn", {"aux_logits": True})])
def test_gradient_checkpointing_saves_memory_and_preserves_gradients(name, args):
    def run_backward(enable):
        model, saved_sizes = create_small_model(name, **args), []
        model.set_grad_checkpointing(enable)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved_sizes.append(t.numel()) or t, lambda t: t
        ):
            outputs = model(make_images(model, size=64))
        sum(output.sum() for output in outputs).backward()
        return [parameter.grad for parameter in model.features.parameters()], sum(saved_sizes)

    (expected_grads, baseline_size), (actual_grads, checkpointed_size) = map(run_backward, (False, True))
    torch.testing.assert_close(actual_grads, expected_grads)
    assert checkpointed_size < baseline_size


@representative_models
def test_batch_norm_folding_preserves_logits(name):
    model = create_small_model(name).eval()
    x = make_images(model)
    torch.testing.assert_close(reparameterize_model(model)(x), model(x), rtol=1e-4, atol=1e-4)


def test_folding_removes_all_batch_norms_from_googlenet():
    folded = reparameterize_model(create_small_model("googlenet_tv").eval())
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    ("name", "args"),
    [
        *((name, {}) for name in REPRESENTATIVE_MODELS),
        ("dcnn_mnist", {"blocks": ["RC-2-3-2", "RDC-2-4-3-2-4"]}),
    ],
)
def test_model_supports_torchscript_and_fx(name, args):
    model = create_small_model(name, **args).eval()
    x = make_images(model)
    traced = create_feature_extractor(copy.deepcopy(model), {"head.fc": "logits"})
    torch.testing.assert_close(traced(x)["logits"], model(x))
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))


@pytest.mark.gpu
@all_models
def test_gradients_on_cuda_are_deterministic(name, monkeypatch, request):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(was_deterministic))
    torch.use_deterministic_algorithms(True)

    def compute_gradients():
        args = {"aux_logits": True} if "vgg" in name or "googlenet" in name else {}
        model = create_small_model(name, **args).cuda()
        outputs = model(make_images(model, size=28 if "mnist" in name else 96).cuda())
        sum(output.square().sum() for output in outputs).backward()
        return [parameter.grad for parameter in model.parameters()]

    with autotune.disable_tuning():
        torch.testing.assert_close(compute_gradients(), compute_gradients(), rtol=0, atol=0)
