"""Class names: those of a pretrained model, their descriptions, and matching a data set's to a model's."""

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from dcnn.data.readers.image_folder import format_names
from dcnn.errors import UserError, format_suggestion

logger = logging.getLogger(__name__)

SYNSET_PATTERN = re.compile(r"n\d{8}")


def get_class_names(network: nn.Module) -> list[str]:
    """Return a timm model's label names, else ImageNet's synsets if `num_classes` fits, else the indices."""
    config = getattr(network, "pretrained_cfg", {})
    indices = [str(index) for index in range(getattr(network, "num_classes", 0))]
    if isinstance(names := config.get("label_names"), dict):
        return [names.get(index, index) for index in indices]
    if names:
        return list(names)
    subset = infer_imagenet_subset(network)
    return list(ImageNetInfo(subset).label_names()) if subset else indices


def get_class_description(name: str) -> str:
    """Return the description of a synset, such as "tench, Tinca tinca", and any other name unchanged."""
    try:
        return (
            _get_imagenet_info().label_name_to_description(name) if SYNSET_PATTERN.fullmatch(name) else name
        )
    except KeyError:
        return name


def match_classes(data_classes: Sequence[str], model_classes: Sequence[str], model_name: str) -> list[int]:
    """Return the index in `model_classes` of each of `data_classes`.

    An exact name takes precedence. Otherwise case and underscores are ignored, and a synset also matches any
    word of its description that no other synset has.
    """
    index_by_name = {name: index for index, name in enumerate(model_classes)}
    if _is_imagenet_numbering(data_classes, model_classes):
        synsets = sorted(model_classes)
        return [index_by_name[synsets[int(name)]] for name in data_classes]
    indices_by_alias = {} if index_by_name.keys() >= set(data_classes) else _index_aliases(model_classes)
    candidates = {
        name: {index_by_name[name]}
        if name in index_by_name
        else indices_by_alias.get(_normalize_name(name), set())
        for name in data_classes
    }
    if unknown_names := [name for name, indices in candidates.items() if not indices]:
        raise UserError(
            f"{model_name} has no class named {format_names(unknown_names)}."
            f"{format_suggestion(unknown_names[0], model_classes)}\n"
            f"Name the data's classes like the model's: {format_names(model_classes)}."
        )
    for name, indices in candidates.items():
        if len(indices) > 1:
            matches = " or ".join(model_classes[index] for index in sorted(indices))
            raise UserError(
                f"In {model_name}, the class {name} could be {matches}. Rename it to one of those."
            )
    return [min(candidates[name]) for name in data_classes]


def log_synset_matches(index_by_name: Mapping[str, int], model_classes: Sequence[str]) -> None:
    """Log each class that matched a synset by a word, since "plane" is a carpenter's tool in ImageNet."""
    if _is_imagenet_numbering(list(index_by_name), model_classes):
        logger.info(f"Classes 0 to {len(model_classes) - 1} are taken as ImageNet's synsets in sorted order.")
        return
    for name, index in index_by_name.items():
        if name != (synset := model_classes[index]) and SYNSET_PATTERN.fullmatch(synset):
            logger.warning(f"Class {name} is matched to {synset} ({get_class_description(synset)}).")


def _is_imagenet_numbering(data_classes: Sequence[str], model_classes: Sequence[str]) -> bool:
    """Return whether the data numbers all of the model's synsets, as FFCV files and ImageNet-V2 do."""
    is_numbered = set(data_classes) == set(map(str, range(len(model_classes))))
    return is_numbered and all(map(SYNSET_PATTERN.fullmatch, model_classes))


def _index_aliases(classes: Sequence[str]) -> dict[str, set[int]]:
    indices_by_alias = defaultdict(set)
    for index, name in enumerate(classes):
        description = get_class_description(name)
        for alias in (name,) if description == name else (description, *description.split(", ")):
            indices_by_alias[_normalize_name(alias)].add(index)
    return indices_by_alias


def _normalize_name(name: str) -> str:
    return name.casefold().replace("_", " ")


@functools.cache
def _get_imagenet_info() -> ImageNetInfo:
    return ImageNetInfo()
