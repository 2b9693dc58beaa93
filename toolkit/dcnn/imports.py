"""The user's own code: importing modules and files, and instantiating the classes that a recipe names.

Only `import_user_modules` imports, and its arguments must come from a recipe file or a command line.
`instantiate` looks among the modules that are imported already, so a name in a checkpoint imports nothing.
"""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dcnn.errors import UserError, format_suggestion

# {"class_path": "module.Class", "init_args": {...}}, as in LightningCLI. Plain, so that checkpoints hold it.
ClassSpec = dict[str, Any]


def is_file_source(source: str) -> bool:
    """Return whether `source` is the path of a Python file rather than the name of a module."""
    return source.endswith(".py")


def get_module_name(source: str) -> str:
    """Return the key of `source` in `sys.modules`. A file is named by its stem."""
    return Path(source).stem if is_file_source(source) else source


def import_user_modules(sources: Iterable[str]) -> None:
    """Import each of `sources`, a module name or the path of a `.py` file, unless it is imported already.

    An exception from the module's own code propagates, since its traceback is what the author needs.
    """
    for source in sources:
        if is_file_source(source):
            _import_file(Path(source).expanduser().resolve())
        else:
            _import_module(source)


def _import_module(name: str) -> None:
    if not _is_dotted_name(name):
        raise UserError(f"Cannot import {name}: it is neither a module name nor a path that ends in .py.")
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UserError(
            f"Cannot import {name}: no such module is installed. "
            f"If it is a file, give its path: `imports={name.replace('.', '/')}.py`"
        ) from error


def _import_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"Cannot import {path}: the file does not exist.")
    name = path.stem
    if "." in name:
        raise UserError(f"Cannot import {path}: a module name cannot contain a dot. Rename the file.")
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None) or "Python itself"
    else:
        origin = getattr(importlib.util.find_spec(name), "origin", None)
    if origin and Path(origin).resolve() != path:
        raise UserError(f"Cannot import {path}: the module name {name} belongs to {origin}. Rename the file.")
    # As under `python FILE`, the file can import the modules in its directory.
    sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    try:
        importlib.import_module(name)
    finally:
        sys.path.remove(str(path.parent))


def make_missing_import_error(subject: str, sources: Sequence[str]) -> UserError:
    """Return the error for `subject`, such as "The model my_net", whose module is not imported.

    Args:
        subject: What is missing, as the start of a sentence.
        sources: The modules or files that probably define it. May be empty.
    """
    options = " ".join(f"`imports={source}`" for source in sources or ["MODULE_OR_FILE"])
    return UserError(
        f"{subject} is defined in a module that is not imported, and opening a checkpoint imports nothing.\n"
        f"If you trust that code, import it first: {options}"
    )


def parse_class_spec(value: Any, key: str) -> ClassSpec:
    """Validate `value`, a class path or a mapping, for the recipe key `key`. Imports nothing."""
    spec = dict(value) if isinstance(value, Mapping) else {"class_path": value}
    if unknown_keys := sorted(spec.keys() - {"class_path", "init_args"}):
        raise UserError(
            f"{key} has the key {unknown_keys[0]}, but takes only class_path and init_args. "
            "The constructor's arguments go under init_args."
        )
    class_path, init_args = spec.get("class_path"), spec.get("init_args") or {}
    if not (isinstance(class_path, str) and "." in class_path and _is_dotted_name(class_path)):
        raise UserError(f"{key}.class_path is {class_path}, but must have the form module.Class.")
    if not isinstance(init_args, Mapping):
        raise UserError(f"{key}.init_args is {init_args}, but must be a mapping of argument names to values.")
    return {"class_path": class_path, "init_args": dict(init_args)}


def instantiate_class(spec: ClassSpec, key: str, base_class: Any, sources: Sequence[str] = ()) -> Any:
    """Construct the class that `spec` names, from a module that is imported already.

    Args:
        spec: The class and its arguments.
        key: The recipe key that holds `spec`, for error messages.
        base_class: The class must be a subclass of this.
        sources: The recipe's `imports`, to name the module's file if it is not imported.
    """
    class_path, init_args = spec["class_path"], spec.get("init_args", {})
    module_name, _, class_name = class_path.rpartition(".")
    if (module := sys.modules.get(module_name)) is None:
        module_sources = [source for source in sources if get_module_name(source) == module_name]
        raise make_missing_import_error(f"The class {class_path} of {key}", module_sources or [module_name])
    if (cls := getattr(module, class_name, None)) is None:
        hint = format_suggestion(class_name, dir(module))
        raise UserError(f"{key} names {class_path}, but {module_name} has no class {class_name}.{hint}")
    if not (inspect.isclass(cls) and issubclass(cls, base_class)):
        raise UserError(f"{key} names {class_path}, which is not a subclass of {base_class.__name__}.")
    try:
        inspect.signature(cls).bind(**init_args)
    except TypeError as error:
        raise UserError(f"The init_args of {key} do not fit {class_path}: {error}.") from error
    return cls(**init_args)


def _is_dotted_name(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))
