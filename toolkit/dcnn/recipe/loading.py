"""Merging a recipe file, its bases and the user's overrides into a validated Recipe."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_origin

from dcnn.errors import UserError, format_suggestion
from dcnn.imports import get_module_name, is_file_source
from dcnn.recipe.dependencies import REQUIREMENTS, is_model_argument_portable
from dcnn.recipe.files import find_recipe, parse_yaml_value, read_recipe_file
from dcnn.recipe.schema import Recipe, get_key_types, takes_mapping
from dcnn.recipe.values import convert_value, is_null, make_absolute_path

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Layer:
    """One source of settings, nested or dotted. Files under `imports` are relative to `directory`."""

    kind: Literal["checkpoint", "recipe", "overrides"]
    settings: Mapping[str, Any]
    directory: Path = Path()


def load_recipe(name: str | Path | Recipe, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Return a built-in recipe, a YAML file or a Recipe, with overrides such as `{"optim.lr": 0.05}`."""
    if isinstance(name, Recipe):
        layers = [_Layer("recipe", asdict(name))]
    else:
        layers = _read_layers(find_recipe(str(name)))
    return _merge_layers([*layers, _Layer("overrides", overrides or {})])


def resolve_recipe(stored: Mapping[str, Any], *overrides: Mapping[str, Any]) -> Recipe:
    """Return the recipe that a checkpoint `stored`, with each of `overrides` applied in turn.

    Keys without effect are errors in `overrides` only, since dcnn 0.1 accepted and stored them.
    """
    layers = [_Layer("checkpoint", stored), *(_Layer("overrides", settings) for settings in overrides)]
    return _merge_layers(layers)


def _read_layers(path: Path, descendants: tuple[Path, ...] = ()) -> list[_Layer]:
    """Return the settings of the bases of `path`, outermost first, and then its own."""
    if path.resolve() in descendants:
        raise UserError(f"{path} is its own base. Remove one `base:` line.")
    content = read_recipe_file(path, keep_text=True)
    bases = [content.pop(key) for key in list(content) if str(key).lower() == "base"]
    layer = _Layer("recipe", content, path.parent)
    key_counts = Counter(".".join([key, *subkeys]) for key, subkeys, _ in _iter_settings(content))
    if duplicates := [key for key, count in key_counts.items() if count > 1]:
        raise UserError(f"{duplicates[0]} appears twice in {path}. Remove one.")
    if not bases:
        return [layer]
    if len(bases) > 1 or not (bases[0] and isinstance(bases[0], str)):
        raise UserError(f"base in {path} must appear once, with the name or the path of one recipe.")
    return [*_read_layers(find_recipe(bases[0], path.parent), (*descendants, path.resolve())), layer]


def _merge_layers(layers: Sequence[_Layer]) -> Recipe:
    values: dict[str, Any] = {}
    for layer in layers:
        merged = _apply_layer(values, layer)
        values = _drop_inherited_arguments(values, merged, layer) if layer.kind == "overrides" else merged
    values = {key: convert_value(key, value) for key, value in values.items()}
    ineffective_keys = _find_ineffective_keys(Recipe.from_dotted(values), layers)
    return Recipe.from_dotted({key: value for key, value in values.items() if key not in ineffective_keys})


def _apply_layer(values: Mapping[str, Any], layer: _Layer) -> dict[str, Any]:
    """Return `values`, which are unconverted and have dotted keys, updated with the settings of `layer`."""
    merged = dict(values)
    for key, subkeys, value in _iter_settings(layer.settings):
        if key == "imports":
            merged[key] = _merge_imports(merged.get(key, []), value, layer.directory)
        elif _has_subkeys(key):
            merged[key] = _merge_mapping(key, merged.get(key), subkeys, value)
        else:
            merged[key] = value
    return merged


def _drop_inherited_arguments(
    old_values: Mapping[str, Any], new_values: dict[str, Any], layer: _Layer
) -> dict[str, Any]:
    """Return `new_values` without the model.args and optim.args of a name that `layer` replaced."""
    layer_values = _apply_layer({}, layer)
    for section in ("model", "optim"):
        name_key, args_key = f"{section}.name", f"{section}.args"
        old_name, new_name = (
            convert_value(name_key, values.get(name_key, Recipe().get_value(name_key)))
            for values in (old_values, new_values)
        )
        if old_name == new_name or not isinstance(arguments := new_values.get(args_key), dict):
            continue
        dropped_arguments = [
            argument
            for argument in arguments
            if argument not in (layer_values.get(args_key) or {})
            and not (section == "model" and is_model_argument_portable(argument, old_name, new_name))
        ]
        if dropped_arguments:
            logger.warning(
                f"{name_key} is {new_name}, so the recipe's {args_key} for {old_name} are not used: "
                f"{', '.join(dropped_arguments)}."
            )
            new_values = new_values | {
                args_key: {key: arguments[key] for key in arguments if key not in dropped_arguments}
            }
    return new_values


def _find_ineffective_keys(recipe: Recipe, layers: Sequence[_Layer]) -> set[str]:
    """Return the keys that have no effect in `recipe`. Raise a UserError if the user asked for one of them.

    A key is not asked for if a later layer disabled it, as `optim.schedule: cosine` disables the milestones
    of a base, or if it is only there because a printed recipe lists every key.
    """
    keys_by_layer = [{key for key, _, _ in _iter_settings(layer.settings)} for layer in layers]
    layer_indices = {key: index for index, keys in enumerate(keys_by_layer) for key in keys}
    ineffective_keys = {key for key, requirement in REQUIREMENTS.items() if not requirement.is_met(recipe)}
    for key in sorted(ineffective_keys & layer_indices.keys()):
        index, requirement, value = layer_indices[key], REQUIREMENTS[key], recipe.get_value(key)
        is_disabled_later = any(layer_indices.get(other_key, -1) > index for other_key in requirement.keys)
        is_printed_recipe = len(keys_by_layer[index]) > len(get_key_types()) // 2
        is_neutral = value == Recipe().get_value(key) and (is_printed_recipe or not value)
        if not (layers[index].kind == "checkpoint" or is_disabled_later or is_neutral):
            causes = [
                f"{other_key} {recipe.get_value(other_key)}"
                for other_key in requirement.keys
                if recipe.get_value(other_key)
            ]
            raise UserError(
                f"{key} is {value}, but has no effect{' with ' * bool(causes)}{' and '.join(causes)}.\n"
                f"Remove it. It needs {requirement.description}."
            )
    return ineffective_keys


def _has_subkeys(key: str) -> bool:
    type_hint = get_key_types()[key]
    return takes_mapping(type_hint) and get_origin(type_hint) is not list


def _iter_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[str], Any]]:
    """Yield `(key, subkeys, value)`, such as `("model.args", ["width"], 2)`, for each setting."""
    for name, value in settings.items():
        dotted_key = f"{prefix}{name}"
        parts = dotted_key.split(".")
        key, subkeys = ".".join(parts[:2]).lower().replace("-", "_"), parts[2:]
        if key in get_key_types() and (not subkeys or _has_subkeys(key)):
            yield key, subkeys, value
        elif _list_section_keys(key) and (value is None or isinstance(value, Mapping)):
            yield from _iter_settings(value or {}, f"{dotted_key}.")
        else:
            raise UserError(f"There is no setting {dotted_key}.{_suggest_key(dotted_key)}")


def _merge_imports(sources: list[str], value: Any, directory: Path) -> list[str]:
    """Add a layer's modules. One with the name of an earlier module replaces it, and null removes all."""
    if is_null("imports", value):
        return []
    new_sources = convert_value("imports", value)
    new_sources = [
        make_absolute_path(source, directory) if is_file_source(source) else source for source in new_sources
    ]
    replaced_names = set(map(get_module_name, new_sources))
    return [source for source in sources if get_module_name(source) not in replaced_names] + new_sources


def _merge_mapping(key: str, current: Any, subkeys: list[str], value: Any) -> Any:
    """Return the value of a key such as model.args, after `value` is assigned to its entry `subkeys`."""
    if key == "model.class_weights" and subkeys:
        subkeys = [".".join(subkeys)]  # a class name may contain dots
    if len(subkeys) > 1 or (not subkeys and str(value).startswith("{")):
        value = _parse_entry(key, value)
    for subkey in reversed(subkeys):
        value = {subkey: value}
    if not isinstance(value, Mapping):
        return value
    value = {name: _parse_entry(key, item) for name, item in value.items()}
    if isinstance(current, str) and "." in current:
        current = {"class_path": current}
    if isinstance(current, Mapping) and value.get("class_path") not in (None, current.get("class_path")):
        current = None if "class_path" in current else current  # another class takes other init_args
    return _update_recursively(current, value)


def _parse_entry(key: str, item: Any) -> Any:
    """Give text such as "0.3" its YAML type. Other text, such as a glob pattern, stays text."""
    is_yaml = isinstance(item, str) and re.fullmatch(r"[\[{'\"].*|[-+]?[\w.][\w.+-]*|~", item, re.DOTALL)
    return parse_yaml_value(key, item) if is_yaml else item


def _update_recursively(current: Any, update: Mapping[str, Any]) -> dict[str, Any]:
    """Return `current` merged with `update`, in which null removes an entry. An empty `update` clears it."""
    merged = dict(current) if isinstance(current, Mapping) and update else {}
    for name, value in update.items():
        if value is None:
            merged.pop(name, None)
        else:
            merged[name] = (
                _update_recursively(merged.get(name), value) if isinstance(value, Mapping) else value
            )
    return merged


def _list_section_keys(section: str) -> list[str]:
    return [key for key in get_key_types() if key.startswith(f"{section}.")]


def _suggest_key(dotted_key: str) -> str:
    if section_keys := _list_section_keys(dotted_key):
        return f" {dotted_key} is a section, with keys such as {section_keys[0]}."
    name = dotted_key.rpartition(".")[2].lower().replace("learning_rate", "lr")
    for suffix in (f".{name}", f".max_{name}"):
        if len(matches := [key for key in get_key_types() if key.endswith(suffix)]) == 1:
            return f" Did you mean {matches[0]}?"
    return format_suggestion(dotted_key, get_key_types()) or " `dcnn fit --help` lists them."
