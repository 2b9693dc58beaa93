"""Finding recipe files, and parsing YAML within limits."""

import re
from pathlib import Path
from typing import Any

import yaml

from dcnn.errors import UserError, format_suggestion
from dcnn.recipe.schema import get_key_types, takes_mapping

# In a checkout this is a link to recipes/; a wheel holds the files themselves.
BUILTIN_DIRECTORY = Path(__file__).parent / "builtin"
MAX_FILE_BYTES = 2**20
MAX_NODE_COUNT = 100_000  # with every alias expanded

_TAG_PREFIX = "tag:yaml.org,2002:"
_IMPLICIT_TAGS = frozenset(_TAG_PREFIX + name for name in ("bool", "int", "float", "timestamp", "value"))


def list_builtin_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILTIN_DIRECTORY.glob("*.yaml"))}


def read_recipe_summary(path: Path) -> str:
    """Return the comment on a built-in recipe's first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def find_recipe(name: str, directory: Path = Path()) -> Path:
    """Return the built-in recipe `name`, or the file at `name`, which may be relative to `directory`."""
    recipes, path = list_builtin_recipes(), directory / Path(name).expanduser()
    if name.lower() in recipes:
        return recipes[name.lower()]
    if path.is_file():
        return path
    if path.is_dir():
        raise UserError(f"{name} is a directory, not a recipe. To continue a run, use: dcnn resume {name}")
    sibling_paths = [str(Path(name).with_name(file.name)) for file in path.parent.glob("*.y*ml")]
    hint = format_suggestion(name, [*recipes, *sibling_paths]) or " `dcnn list` shows the built-in ones."
    raise UserError(f"There is no recipe {name}.{hint}")


def read_recipe_file(path: Path, *, keep_text: bool = False) -> dict[str, Any]:
    """Return the nested settings in `path`.

    With `keep_text`, scalars stay strings, as on the command line, since only a key's type tells whether
    `1.10` is a number or a directory. Within mappings such as model.args they always have their YAML types.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over 1 MiB, the limit for a recipe. For a checkpoint, use `dcnn resume`.")
    file_bytes = path.read_bytes()
    try:
        content = yaml.load(file_bytes, _TextLoader if keep_text else _ValueLoader)
    except yaml.MarkedYAMLError as error:
        line_suffix = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "a tab; indent with spaces" if "'\\t'" in str(error.problem) else error.problem
        hint = (
            " Replace its no-break spaces by spaces." if "\N{NO-BREAK SPACE}".encode() in file_bytes else ""
        )
        raise UserError(f"{path}{line_suffix} is not valid YAML: {problem}.{hint}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not UTF-8 text. Save the recipe as UTF-8.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings. A recipe has lines such as `base: quickstart`.")
    return content


def parse_yaml_value(key: str, text: str, *, keep_text: bool = False) -> Any:
    """Parse `text`, the value of the recipe key `key`. With `keep_text`, scalars stay strings."""
    try:
        return yaml.load(text, _TextLoader if keep_text else _ValueLoader)
    except yaml.YAMLError as error:
        problem = getattr(error, "problem", None) or "it contains a control character"
        raise UserError(f"{key} is {text[:200]}, which is not valid YAML: {problem}.") from error


class _ValueLoader(yaml.SafeLoader):
    """Rejects duplicate keys and unbounded aliases. Mapping keys and dates stay text."""

    def get_single_node(self) -> yaml.Node | None:
        try:
            if (root := super().get_single_node()) is not None:
                _count_nodes(root, {})
                root = self.convert_node(root, "")
        except RecursionError:
            raise yaml.MarkedYAMLError(problem="it is nested too deeply") from None
        return root

    def convert_node(self, node: yaml.Node, key: str) -> yaml.Node:
        """Return a copy of `node`, the value of the dotted `key`, with text scalars retagged as strings."""
        if isinstance(node, yaml.SequenceNode):
            return yaml.SequenceNode(node.tag, [self.convert_node(item, key) for item in node.value])
        if isinstance(node, yaml.MappingNode):
            _check_unique_keys(node)
            pairs = []
            for key_node, value_node in node.value:
                is_merge = key_node.tag == _TAG_PREFIX + "merge"
                child_key = key if is_merge else f"{key}.{key_node.value}".removeprefix(".")
                pairs.append((_retag_as_text(key_node), self.convert_node(value_node, child_key)))
            return yaml.MappingNode(node.tag, pairs, node.start_mark)
        return _retag_as_text(node) if self.keeps_text(key) or node.tag.endswith("timestamp") else node

    def keeps_text(self, key: str) -> bool:
        return False


# PyYAML follows YAML 1.1, in which 1e-3 is a string.
_ValueLoader.add_implicit_resolver(
    _TAG_PREFIX + "float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


class _TextLoader(_ValueLoader):
    def keeps_text(self, key: str) -> bool:
        recipe_key = ".".join(key.lower().replace("-", "_").split(".")[:2])
        return not takes_mapping(get_key_types().get(recipe_key))


def _retag_as_text(node: yaml.Node) -> yaml.Node:
    if isinstance(node, yaml.ScalarNode) and node.tag in _IMPLICIT_TAGS:
        return yaml.ScalarNode(_TAG_PREFIX + "str", node.value, node.start_mark)
    return node


def _check_unique_keys(node: yaml.MappingNode) -> None:
    """PyYAML would silently keep the last of two `optim:` sections."""
    seen_keys = set()
    for key_node, _ in node.value:
        if not isinstance(key_node, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key_node.start_mark)
        if key_node.value in seen_keys:
            raise yaml.MarkedYAMLError(
                problem=f"{key_node.value} appears twice", problem_mark=key_node.start_mark
            )
        seen_keys.add(key_node.value)


def _count_nodes(node: yaml.Node, counts: dict[yaml.Node, int | None]) -> int:
    """Return the size of `node` with aliases expanded, in linear time. `counts` is None for its ancestors."""
    if node not in counts:
        counts[node] = None
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        counts[node] = 1 + sum(_count_nodes(child, counts) for child in children)
    count = counts[node]
    if count is None:
        raise yaml.MarkedYAMLError(problem="an alias refers to itself", problem_mark=node.start_mark)
    if count > MAX_NODE_COUNT:
        problem = f"it expands to more than {MAX_NODE_COUNT:,} values"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    return count
