"""A command's options, derived from the signature and docstring of its function.

jsonargparse converts the values and prints the help. Its `add_function_arguments` is not used, because it
has neither flags without a value nor variadic positionals, and cannot pass unknown options on to a recipe.
"""

import inspect
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NoReturn, get_args

from docstring_parser import parse as parse_docstring
from jsonargparse import ArgumentParser

from dcnn.errors import UserError, format_suggestion
from dcnn.imports import import_user_modules
from dcnn.recipe.schema import Recipe, get_key_types

# A command with one of these parameters opens models, which may be defined in the user's modules.
MODEL_PARAMETERS = frozenset(["model", "run", "path"])
IMPORTS_HELP = "A module or .py file that defines your own model or classes. May be repeated."


class _RaisingArgumentParser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{' '.join(message.split())}. See `{self.prog} --help`.") from ex


class CommandParser:
    """Calls `command` with the values of a command line.

    Parameters before `*` are positionals. Of the others, a bool is a flag, a `list[str]` is a repeatable
    option, a dataclass gives one dotted option per field, and `**overrides` takes any recipe key.
    """

    def __init__(self, name: str, command: Callable[..., int | None]) -> None:
        self._name, self._command = name, command
        self._parameters = dict(inspect.signature(command).parameters)
        self._takes_overrides = self._parameters.pop("overrides", None) is not None
        self._options = {"help"}
        self._repeatable_options: set[str] = set()
        self._text_options: set[str] = set()

        docstring = parse_docstring(inspect.getdoc(command) or "")
        help_texts = {
            entry.arg_name: (entry.description or "").replace("%", "%%") for entry in docstring.params
        }
        self._parser = _RaisingArgumentParser(
            prog=f"dcnn {name}", description=docstring.description, usage=self._format_usage()
        )
        for key, parameter in self._parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                self._add_option(key, parameter.annotation, parameter.default, help_texts.get(key))
            else:
                self._add_positional(parameter, help_texts.get(key))
        if self._takes_overrides or MODEL_PARAMETERS & self._parameters.keys():
            self._add_option("imports", list[str], None, IMPORTS_HELP)

    @property
    def option_names(self) -> set[str]:
        """The names of all options, without their dashes."""
        return self._options | (get_key_types().keys() if self._takes_overrides else set())

    def run(self, arguments: Sequence[str]) -> int | None:
        """Parse `arguments`, import the modules that `--imports` names, and call the command."""
        if self._takes_overrides and {"-h", "--help"} & set(arguments):
            self._parser.add_class_arguments(Recipe, skip={"imports"})
        typed_arguments, raw_values = self._split_arguments(arguments)
        repeated_values = {key: raw_values.pop(key) for key in self._repeatable_options & raw_values.keys()}
        overrides = {key: raw_values[key][-1] for key in raw_values if key not in self._text_options}
        for key in overrides:
            self._check_override(key)
        namespace = self._parser.parse_args(typed_arguments)
        for key in self._text_options & raw_values.keys():
            namespace[key] = raw_values[key][-1]
        values = self._parser.instantiate(namespace)
        if not self._takes_overrides:  # a recipe takes them as its `imports`, which every rank imports
            import_user_modules(repeated_values.pop("imports", []))
        kwargs = {
            key: parameter.default if values.get(key) in (None, []) else values[key]
            for key, parameter in self._parameters.items()
        }
        return self._command(**kwargs | repeated_values | overrides)

    def _add_positional(self, parameter: inspect.Parameter, description: str | None) -> None:
        is_required = parameter.default is parameter.empty
        if _is_string_list(parameter.annotation):
            nargs: str | None = "+" if is_required else "*"
        else:
            nargs = None if is_required else "?"
        self._parser.add_argument(
            parameter.name, nargs=nargs, metavar=parameter.name.upper(), help=description
        )

    def _add_option(self, key: str, annotation: Any, default: Any, description: str | None) -> None:
        self._options.add(key)
        if annotation is bool:
            self._parser.add_argument(f"--{key}", action="store_true", help=description)
        elif _is_string_list(annotation):
            self._repeatable_options.add(key)
            self._parser.add_argument(f"--{key}", help=description)
        else:
            self._parser.add_argument(f"--{key}", type=annotation, default=default, help=description)
            field_types = (
                {f"{key}.{field.name}": field.type for field in fields(annotation)}
                if is_dataclass(annotation)
                else {}
            )
            for option, option_type in (field_types | {key: annotation}).items():
                self._options.add(option)
                if option_type in (str, str | None):
                    self._text_options.add(option)

    def _format_usage(self) -> str:
        tokens = ["dcnn", self._name]
        for key, parameter in self._parameters.items():
            if parameter.kind is not parameter.KEYWORD_ONLY:
                metavar = key.upper() + "..." * _is_string_list(parameter.annotation)
                tokens.append(metavar if parameter.default is parameter.empty else f"[{metavar}]")
        return " ".join([*tokens, "[options]"])

    def _split_arguments(self, arguments: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
        """Return the arguments for jsonargparse, and the values of the options that it must not read as YAML.

        Those are text options, repeatable options, and options that the command does not define.
        """
        typed_options = self._options - self._text_options - self._repeatable_options
        typed_arguments: list[str] = []
        raw_values: dict[str, list[str]] = {}
        remaining = deque(arguments)
        while remaining:
            argument = remaining.popleft()
            option, separator, value = argument.partition("=")
            key = _get_option_key(option)
            if not option.startswith("--"):
                if separator and option in get_key_types():
                    raise UserError(f"Write {argument} as: --{option} {value}")
                typed_arguments.append(argument)
            elif key in typed_options:
                typed_arguments.append(f"--{key}{separator}{value}")
            else:
                if not separator and _starts_with_value(remaining):
                    value = remaining.popleft()
                elif not separator and key not in self._options and _is_flag(key):
                    value = "true"
                if not value and key in self._options:
                    raise UserError(f"--{key} has no value. See `dcnn {self._name} --help`.")
                raw_values.setdefault(key, []).append(value)
                takes_assignments = key in self._repeatable_options and "=" in value  # --grid A=1 B=2
                while takes_assignments and _starts_with_value(remaining) and "=" in remaining[0]:
                    raw_values[key].append(remaining.popleft())
        return typed_arguments, raw_values

    def _check_override(self, key: str) -> None:
        """Reject a misspelled option of the command. The recipe reports unknown keys of its own."""
        hint = format_suggestion(key, self._options).replace("mean ", "mean --")
        if not self._takes_overrides or (hint and "." not in key and key not in get_key_types()):
            hint = hint or f" See `dcnn {self._name} --help`."
            raise UserError(f"dcnn {self._name} has no option --{key}.{hint}")


def _get_option_key(option: str) -> str:
    """Return the key of `--trainer.max-epochs`. Deeper parts, such as class names, keep their hyphens."""
    parts = option.removeprefix("--").split(".")
    keeps_hyphens = parts[1:2] in (["class_weights"], ["class-weights"])
    return ".".join(p if keeps_hyphens and i > 1 else p.replace("-", "_") for i, p in enumerate(parts))


def _is_string_list(annotation: Any) -> bool:
    return annotation in (list[str], list[str] | None, Sequence[str])


def _is_flag(key: str) -> bool:
    """Return whether the recipe key may be given without a value, as in `--model.pretrained`."""
    key_type = get_key_types().get(key, bool)
    return bool in (key_type, *get_args(key_type))


def _starts_with_value(arguments: deque[str]) -> bool:
    return bool(arguments) and not arguments[0].startswith("--")
