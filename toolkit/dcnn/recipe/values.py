"""Converting the value of one recipe key, in any form that users write, to the key's type."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser

from dcnn.errors import UserError
from dcnn.imports import parse_class_spec
from dcnn.recipe.files import parse_yaml_value
from dcnn.recipe.schema import CLASS_KEYS, get_key_types, takes_mapping
from dcnn.recipe.validation import check_choice, get_choices, get_literals

# These are stored as absolute paths, so that a run resumes and evaluates from any working directory.
PATH_KEYS = frozenset(["data.path", "data.val_labels", "data.labels", "data.classes"])
# These hold a path or the name of a pretrained model.
MODEL_KEYS = frozenset(["model.init", "model.teacher"])

# Other spellings that Lightning's users know.
ALIASES: dict[str, dict[str, Any]] = {
    "trainer.precision": {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"},
    "trainer.strategy": {"deepspeed": "deepspeed_stage_2"},
    "trainer.devices": {"-1": "auto"},
    "trainer.max_steps": {"-1": None},
    "trainer.logger": {"false": [], "none": []},
}


def convert_value(key: str, value: Any) -> Any:
    """Return `value` with the type of the recipe key `key`. Imports nothing and instantiates nothing."""
    hint = get_key_types()[key]
    value = ALIASES.get(key, {}).get(str(value).lower(), value)
    if is_null(key, value):
        if get_origin(hint) in (dict, list):
            return get_origin(hint)()
        if type(None) in get_args(hint):
            return None
    if value is None or value == "":
        raise UserError(f"{key} has no value. Give it one, or remove the key.")
    if hint in (str, str | None):
        return _convert_string(key, value)
    if get_origin(hint) is list:
        value = _convert_to_list(key, value)
    if hint == list[str]:
        return [_convert_string(key, item) for item in value]
    if key in CLASS_KEYS and get_origin(hint) is list:
        return [parse_class_spec(item, key) for item in value]
    if takes_mapping(hint):
        return _convert_mapping(key, value, hint)
    return _convert_to_type(key, value, hint)


def is_null(key: str, value: Any) -> bool:
    """Return whether `value` unsets `key`. So does the word none, unless it can be a choice or a path."""
    if not isinstance(value, str):
        return value is None
    is_none_literal = key in PATH_KEYS or "none" in get_literals(get_key_types()[key])
    return value.lower() == "null" or (value.lower() == "none" and not is_none_literal)


def make_absolute_path(path: str, directory: Path = Path()) -> str:
    # Path.expanduser raises for a name such as ~backup, which is no user's home directory.
    return str((directory / os.path.expanduser(path)).absolute())  # noqa: PTH111


def _convert_string(key: str, value: Any) -> str:
    if value is None or isinstance(value, Mapping | list):
        raise UserError(f"{key} is {value}, but must be text. Put it in quotes.")
    text = str(value)
    if key in PATH_KEYS or (key in MODEL_KEYS and Path(make_absolute_path(text)).exists()):
        return make_absolute_path(text)
    if text.startswith("local-dir:"):
        return "local-dir:" + make_absolute_path(text.removeprefix("local-dir:"))
    return text.lower() if key == "optim.name" else text


def _convert_to_list(key: str, value: Any) -> list[Any]:
    """Accept a list, one item, or text such as `1,2`."""
    if isinstance(value, str):
        keep_text = not takes_mapping(get_key_types()[key])
        value = parse_yaml_value(key, value if value.startswith("[") else f"[{value}]", keep_text=keep_text)
    return list(value) if isinstance(value, list | tuple) else [value]


def _convert_mapping(key: str, value: Any, hint: Any) -> Any:
    """These bypass jsonargparse, which would import every class_path that it finds, also in a checkpoint."""
    takes_name = str in get_args(hint) or bool(get_literals(hint))
    if isinstance(value, str) and takes_name and not (key in CLASS_KEYS and "." in value):
        return value.lower()  # the section checks the name
    if key in CLASS_KEYS:
        return parse_class_spec(value, key)
    if not isinstance(value, Mapping):
        raise UserError(f"{key} is {value}, but must be a mapping such as {{name: value}}.")
    if dict[str, float] in get_args(hint):
        return {str(name): _convert_to_type(f"{key}.{name}", item, float) for name, item in value.items()}
    return dict(value)


def _convert_to_type(key: str, value: Any, hint: Any) -> Any:
    if key == "trainer.strategy" and "stage_3" in str(value):
        raise UserError(
            f"trainer.strategy is {value}, but ZeRO stage 3 shards the weights, which averaging and the "
            "single-file checkpoint need unsharded. Use deepspeed_stage_2."
        )
    value = _normalize_spelling(value)
    check_choice(key, value, get_choices(hint))
    try:
        return _create_parser(hint).parse_object({"value": value})["value"]
    except ArgumentError as error:
        raise UserError(f"{key} is {value}, but must be {_describe_type(hint)}.") from error


def _normalize_spelling(value: Any) -> Any:
    """Convert text to lower case, and remove leading zeros, with which YAML would read 010 as 8."""
    if isinstance(value, list | tuple):
        return [_normalize_spelling(item) for item in value]
    return re.sub(r"^0+(?=\d+$)", "", value.strip().lower()) if isinstance(value, str) else value


@cache
def _create_parser(hint: Any) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=hint)
    return parser


def _describe_type(hint: Any) -> str:
    type_names = {
        bool: "true or false",
        int: "an integer",
        float: "a number",
        str: "text",
        type(None): "null",
    }
    if get_origin(hint) is list:
        return f"a list, with each item {_describe_type(get_args(hint)[0])}"
    if isinstance(hint, str) or hint in type_names:
        return type_names.get(hint, str(hint))  # type: ignore[arg-type]
    return " or ".join(map(_describe_type, get_args(hint)))
