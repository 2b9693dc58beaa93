"""The recipe that trains a suggested network."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dcnn.analysis.correlation import find_spatial_layers
from dcnn.analysis.suggestion import LayerChoice, suggest
from dcnn.errors import UserError
from dcnn.fileio import atomic_write, check_replaceable
from dcnn.inference.loading import open_model
from dcnn.inference.model import TrainedModel
from dcnn.inference.options import WeightsKind
from dcnn.models.cifar import CifarNet
from dcnn.models.mnist import MnistNet
from dcnn.models.vgg import Vgg
from dcnn.recipe.loading import resolve_recipe
from dcnn.recipe.schema import Recipe

logger = logging.getLogger(__name__)

HEADER = "# Suggested by dcnn"


def write_suggested_recipe(
    source: str, destination: Path, budget: float = 0.5, weights: WeightsKind = "averaged"
) -> tuple[list[LayerChoice], Recipe]:
    """Choose the layers for the model `source` as `suggest` does, and write their recipe to `destination`."""
    check_replaceable(destination, HEADER, "a recipe")
    model = open_model(source, weights)
    choices = suggest(model.network, budget)
    recipe = create_suggested_recipe(model, choices)
    with atomic_write(destination) as temporary_path:
        temporary_path.write_text(
            f"{HEADER} for a budget of {budget:g}.\n{recipe.to_yaml()}", encoding="utf-8"
        )
    if modules := recipe.list_required_imports():
        logger.warning(
            f"Like the recipe of {source}, {destination} imports {', '.join(modules)} when it is trained."
        )
    return choices, recipe


def create_suggested_recipe(model: TrainedModel, choices: Sequence[LayerChoice]) -> Recipe:
    """Return the model's recipe, or the defaults if it has none, with the chosen layers and new weights."""
    architecture = model.architecture
    if architecture.convert is not None:
        raise UserError(f"{model.source} has been converted already. Give the CNN that it was made from.")
    data_dependent_keys = ("num_classes", "in_chans", "img_size")
    args = {key: value for key, value in architecture.args.items() if key not in data_dependent_keys}
    double_layers = [choice for choice in choices if choice.is_double]
    convert_settings: dict[str, Any] | None = None
    # Blocks keep the result a registered timm model, which a conversion is not.
    accepts_blocks = isinstance(model.network, CifarNet | MnistNet | Vgg)
    if accepts_blocks and len(choices) == len(find_spatial_layers(model.network)):
        args.pop("double_stages", None)
        args |= {"blocks": [choice.notation for choice in choices], "width": 1}
    elif double_layers:
        convert_settings = {
            "include": [choice.name for choice in double_layers],
            "meta_size": [choice.meta_size for choice in double_layers],
            "pool_size": [choice.pool_size for choice in double_layers],
            "warm_start": False,
        }
    model_settings: dict[str, Any] = {
        "name": architecture.name,
        "args": args,
        "convert": convert_settings,
        "pretrained": False,
        "init": None,
        "freeze": [],
    }
    return resolve_recipe(model.recipe | {"model": model.recipe.get("model", {}) | model_settings})
