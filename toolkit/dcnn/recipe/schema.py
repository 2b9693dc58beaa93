"""The Recipe dataclass, the types of its keys, and the difference between two recipes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

import yaml

from dcnn.errors import UserError
from dcnn.imports import get_module_name
from dcnn.recipe.data import DataSettings
from dcnn.recipe.model import ModelSettings
from dcnn.recipe.optim import AveragingSettings, OptimSettings
from dcnn.recipe.trainer import TrainerSettings

# A run may resume with other values for these keys.
RUNTIME_KEYS = frozenset(
    ["imports", "model.compile"]
    + [f"data.{key}" for key in DataSettings.RUNTIME_KEYS]
    + [f"trainer.{key}" for key in TrainerSettings.RUNTIME_KEYS]
)
LENGTH_KEYS = frozenset(["trainer.max_epochs", "trainer.max_steps"])
# These hold a dcnn.imports.ClassSpec, or a list of them.
CLASS_KEYS = frozenset(["model.loss", "data.transform", "trainer.callbacks"])
# These update each element independently, so the result under ZeRO equals that under DDP.
ZERO_OPTIMIZERS = (
    *("sgd", "momentum", "nesterov", "rmsprop", "lion", "adadelta"),
    *("adam", "adamw", "adamax", "nadam", "radam", "radamw"),
)


@dataclass
class Recipe:
    """All the settings of a run.

    Args:
        seed: The only source of randomness: initial weights, sample order, augmentation and dropout.
        imports: Modules or .py files to import on every rank. A file's path is relative to the recipe.
    """

    seed: int = 0
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    averaging: AveragingSettings = field(default_factory=AveragingSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    imports: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise UserError(f"seed is {self.seed}, but must be between 0 and {2**32 - 1}.")
        if self.trainer.strategy.startswith("deepspeed") and self.optim.name not in ZERO_OPTIMIZERS:
            raise UserError(
                f"optim.name is {self.optim.name}, but trainer.strategy {self.trainer.strategy} gives the "
                "optimizer flat slices of the parameters.\n"
                f"Use ddp, or an optimizer that works on such slices: {', '.join(ZERO_OPTIMIZERS)}."
            )

    @classmethod
    def from_dotted(cls, values: Mapping[str, Any]) -> "Recipe":
        """Construct a recipe from typed values such as `{"optim.lr": 0.05}`."""
        arguments = {key: value for key, value in values.items() if "." not in key}
        for name, section in get_type_hints(cls).items():
            if is_dataclass(section) and isinstance(section, type):
                keys = [key for key in values if key.startswith(f"{name}.")]
                arguments[name] = section(**{key.partition(".")[2]: values[key] for key in keys})
        return cls(**arguments)

    def get_value(self, key: str) -> Any:
        """Return the value of a dotted key such as optim.lr."""
        section, _, name = key.rpartition(".")
        return getattr(getattr(self, section) if section else self, name)

    def list_required_imports(self) -> list[str]:
        """Return `imports`, followed by the other modules that a class_path names."""
        imports_by_module = {get_module_name(source): source for source in self.imports}
        for module_name in self.list_class_modules():
            imports_by_module.setdefault(module_name, module_name)
        return list(imports_by_module.values())

    def list_class_modules(self) -> list[str]:
        """Return the module name of each class_path."""
        values = (self.get_value(key) for key in sorted(CLASS_KEYS))
        specs = (spec for value in values for spec in (value if isinstance(value, list) else [value]))
        return [spec["class_path"].rpartition(".")[0] for spec in specs if isinstance(spec, Mapping)]

    def to_yaml(self) -> str:
        return yaml.safe_dump(asdict(self), sort_keys=False, allow_unicode=True)


@cache
def get_key_types() -> dict[str, Any]:
    """Return the type hint of every dotted key."""
    key_types: dict[str, Any] = {}
    for name, section in get_type_hints(Recipe).items():
        if is_dataclass(section):
            key_types |= {f"{name}.{field.name}": field.type for field in fields(section)}
        else:
            key_types[name] = section
    return key_types


def takes_mapping(hint: Any) -> bool:
    """Return whether a key of type `hint` can hold a dict or a list of dicts."""
    return any(get_origin(part) is dict for part in (hint, *get_args(hint)))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested mappings to dotted keys. An empty mapping stays a value."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        is_branch = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{key}.") if is_branch else {f"{prefix}{key}": value}
    return flat


def diff_recipes(old: Recipe, new: Recipe) -> dict[str, tuple[Any, Any]]:
    """Return `(old value, new value)` for each key that makes `new` another experiment than `old`."""
    old_values, new_values = flatten(asdict(old)), flatten(asdict(new))
    changed_keys = (key for key in old_values | new_values if old_values.get(key) != new_values.get(key))
    return {
        key: (old_values.get(key), new_values.get(key)) for key in changed_keys if key not in RUNTIME_KEYS
    }
