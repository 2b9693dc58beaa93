"""Keys without effect, and the arguments that a new model.name or optim.name leaves behind."""

from dataclasses import asdict

import pytest
import timm
import torch
import yaml

from dcnn.errors import UserError
from dcnn.models import list_model_names
from dcnn.recipe.dependencies import REQUIREMENTS, SHARED_MODEL_ARGUMENTS, is_model_argument_portable
from dcnn.recipe.loading import load_recipe, resolve_recipe
from dcnn.recipe.optim import OptimSettings
from dcnn.recipe.schema import Recipe

DIGITS, NO_AVERAGING = {"data.dataset": "digits"}, {"averaging.kind": "none"}
# For each key: a value, settings that disable the key, and the change that enables it.
CASES = {
    "model.aux_weight": (0.5, {}, {"model.args.aux_logits": True}),
    "model.class_weights": ("balanced", {"model.loss": "a.Loss"}, {"model.loss": "bce"}),
    "model.distillation_weight": (0.9, {}, {"model.teacher": "resnet18"}),
    "model.distillation_temperature": (4, {}, {"model.teacher": "resnet18"}),
    "data.labels": ("/a.csv", DIGITS, {"data.dataset": None}),
    "data.val_labels": ("/a.csv", DIGITS, {"data.path": "/images"}),
    "data.class_depth": (2, DIGITS, {"data.path": "/images"}),
    "data.pixel_range": ([0, 4095], DIGITS, {"data.path": "/images"}),
    "data.stage_to": ("/scratch", DIGITS, {"data.path": "/images"}),
    "data.min_area": (0.5, DIGITS, {"data.crop": "random"}),
    "data.max_aspect": (2, {"data.crop": "center"}, {"data.crop": None}),
    "data.randaugment_magnitude": (5, {}, {"data.randaugment": 2}),
    "optim.momentum": (0.5, {"optim.name": "adamw"}, {"optim.name": "rmsprop"}),
    "optim.nesterov": (True, {"optim.momentum": 0}, {"optim.momentum": 0.5}),
    "optim.decay_norms_and_biases": (True, {"optim.weight_decay": 0}, {"optim.weight_decay": 0.1}),
    "optim.decay": (0.5, {}, {"optim.schedule": "step"}),
    "optim.decay_every": (2, {"optim.schedule": "step"}, {"optim.schedule": "exponential"}),
    "optim.milestones": ([30, 60, 80], {}, {"optim.schedule": "step"}),  # the default value
    "optim.power": (2, {}, {"optim.schedule": "polynomial"}),
    "optim.peak": (0.5, {}, {"optim.schedule": "triangular"}),
    "optim.min_lr": (0.01, {"optim.schedule": "constant"}, {"optim.schedule": "step"}),
    "averaging.start": (0, NO_AVERAGING, {"averaging.kind": "mean"}),
    "averaging.decay": (0.5, {"averaging.kind": "mean"}, {"averaging.kind": "exponential"}),
    "averaging.recalibration_batches": (3, NO_AVERAGING, {"averaging.kind": "mean"}),
    "trainer.log_every_n_steps": (5, {"trainer.logger": []}, {"trainer.logger": "wandb"}),
}


@pytest.mark.parametrize("key", REQUIREMENTS)
def test_key_without_effect_is_rejected_unless_stored(key, tmp_path):
    value, disabling_settings, enabling_overrides = CASES[key]
    settings = disabling_settings | {key: value}
    path = tmp_path / "recipe.yaml"
    path.write_text(yaml.safe_dump(settings))
    for load in (lambda: load_recipe(path), lambda: load_recipe(Recipe(), settings)):
        with pytest.raises(UserError, match=f"{key} is .*, but has no effect"):
            load()
    assert load_recipe(path, enabling_overrides).get_value(key) == value
    assert resolve_recipe(settings) == load_recipe(Recipe(), disabling_settings)


def test_override_disables_the_keys_of_a_base():
    recipe = load_recipe("cifar10_cnn", {"optim.schedule": "cosine"})
    assert (recipe.optim.decay, recipe.optim.milestones) == (None, OptimSettings().milestones)


def test_printed_recipe_is_checked_only_where_it_was_edited(tmp_path):
    path, recipe_dict = tmp_path / "recipe.yaml", asdict(load_recipe("quickstart"))
    recipe_dict["optim"]["milestones"] = [2, 4]
    path.write_text(yaml.safe_dump(recipe_dict))
    with pytest.raises(
        UserError, match=r"no effect with optim.schedule cosine.\n.*needs optim.schedule step"
    ):
        load_recipe(path)


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ("imagenet_dcnn", {"model.name": "resnet18"}, {}),
        ("imagenet_dcnn", {"model.name": "vgg16"}, {}),
        ("imagenet_dcnn", {"model.name": "googlenet_bn"}, {"aux_logits": True}),
        ("photos", {"model.args.drop_rate": "0.5", "model.name": "resnet18"}, {"drop_rate": 0.5}),
        ("cifar10_small", {"model.name": "cnn_cifar"}, {"width": 0.125, "stage_drop_rate": 0}),
        ("cifar10_small", {"model.name": "cnn_vgg16"}, {"width": 0.125}),
        ("photos_pretrained", {"model.name": "resnet50"}, {"drop_rate": 0.2}),
        ("photos_pretrained", {"model.name": "my_network"}, {}),
    ],
)
def test_new_model_name_keeps_only_arguments_that_apply(recipe, overrides, expected, caplog):
    assert load_recipe(recipe, overrides).model.args == expected
    dropped_arguments = load_recipe(recipe).model.args.keys() - expected.keys()
    assert all(argument in caplog.text for argument in dropped_arguments)
    assert bool(caplog.text) == bool(dropped_arguments)


def test_new_optimizer_name_drops_the_old_arguments():
    recipe = Recipe(optim=OptimSettings(name="adamw", args={"betas": [0.9, 0.95]}))
    assert load_recipe(recipe, {"optim.name": "AdamW"}).optim.args == {"betas": [0.9, 0.95]}
    assert load_recipe(recipe, {"optim.name": "sgd"}).optim.args == {}


@pytest.mark.parametrize("name", list_model_names())
def test_shared_model_arguments_match_the_constructors(name):
    values = {"width": 0.1, "drop_rate": 0.1, "blocks": None, "block": "C-8-3", "double_stages": None}
    arguments = {
        argument: values.get(argument, False)
        for argument in SHARED_MODEL_ARGUMENTS
        if is_model_argument_portable(argument, "cnn_vgg16", name)
    }
    assert "width" in arguments
    assert isinstance(timm.create_model(name, device="meta", **arguments), torch.nn.Module)
