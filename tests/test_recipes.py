"""Every shipped recipe trains, describes itself, and states only how it differs from its base."""

import math

import pytest

from dcnn.checkpoint import read_checkpoint
from dcnn.models import list_model_names
from dcnn.recipe.files import list_builtin_recipes, read_recipe_file, read_recipe_summary
from dcnn.recipe.loading import load_recipe
from dcnn.recipe.schema import flatten
from dcnn.training import fit
from tests.support.images import write_class_directories

RECIPE_PATHS = list_builtin_recipes()


@pytest.fixture(scope="module")
def tiny_image_directory(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("images"), classes=2, train=2, val=1, size=32)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPE_PATHS)
def test_recipe_trains_for_a_step(name, tiny_image_directory, tmp_path):
    overrides = {
        "data.path": str(tiny_image_directory),
        "data.batch_size": 2,
        "data.image_size": 32,
        "data.holdout": 0,
        "model.pretrained": False,
        "model.init": None,
        "trainer.max_steps": 1,
        "trainer.accelerator": "cpu",
        "trainer.logger": [],
        "trainer.enable_progress_bar": False,
    }
    if load_recipe(name).model.name in list_model_names():
        overrides["model.args.width"] = 1 / 16
    assert fit(name, tmp_path, overrides=overrides).finished
    checkpoint = read_checkpoint(tmp_path)
    assert checkpoint.step == 1
    assert math.isfinite(checkpoint.history[-1]["train_loss"])


def test_recipe_summaries_are_unique():
    assert all(path.read_text(encoding="utf-8").startswith("# ") for path in RECIPE_PATHS.values())
    assert len({read_recipe_summary(path) for path in RECIPE_PATHS.values()}) == len(RECIPE_PATHS)


@pytest.mark.parametrize(
    "name", [name for name, path in RECIPE_PATHS.items() if "base" in read_recipe_file(path)]
)
def test_recipe_states_only_how_it_differs_from_its_base(name):
    overrides = read_recipe_file(RECIPE_PATHS[name])
    base = overrides.pop("base")
    for key, value in flatten(overrides).items():
        assert load_recipe(base, {key: value}) != load_recipe(base), key
