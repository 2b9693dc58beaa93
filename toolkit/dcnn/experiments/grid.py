"""Expansion of recipes, a grid of settings and seeds into a list of runs."""

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from dcnn.errors import UserError
from dcnn.recipe.loading import load_recipe
from dcnn.recipe.schema import Recipe

MAX_RUN_COUNT = 10_000
MAX_VALUE_LENGTH = 32  # of one grid value within a directory name

Grid = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Combination:
    """One recipe at one point of the grid.

    Attributes:
        name: The name of its run directories, without the seed.
        source: The built-in name or the file of the recipe.
        overrides: Its grid values and the overrides of the whole sweep, by dotted key.
        recipe: The result of applying `overrides` to `source`.
    """

    name: str
    source: str
    overrides: Mapping[str, Any]
    recipe: Recipe


@dataclass(frozen=True)
class SweepRun:
    combination: Combination
    seed: int
    directory: Path

    @property
    def recipe(self) -> Recipe:
        return replace(self.combination.recipe, seed=self.seed)

    @property
    def fit_options(self) -> dict[str, Any]:
        """The options with which `dcnn fit` trains this run from `combination.source`."""
        return {**self.combination.overrides, "seed": str(self.seed), "out": str(self.directory)}


def parse_grid(entries: Iterable[str]) -> dict[str, list[str]]:
    """Parse `KEY=V1,V2` entries. A comma within brackets, braces or quotes does not separate values."""
    grid: dict[str, list[str]] = {}
    for entry in entries:
        key, _, values = entry.partition("=")
        # Recipes ignore the letter case of a section and its key, but not that of a class's arguments.
        parts = key.strip().split(".", 2)
        key = ".".join([*map(str.lower, parts[:2]), *parts[2:]])
        if not key or not values.strip():
            raise UserError(f"A grid entry has the form KEY=V1,V2, such as optim.lr=0.1,0.01; got {entry!r}.")
        if key in grid:
            raise UserError(f"The grid has {key} twice. List all of its values in one entry.")
        grid[key] = _split_values(key, values)
    return grid


def expand_combinations(
    sources: Sequence[str], grid: Grid, overrides: Mapping[str, Any]
) -> list[Combination]:
    """Load and check each recipe at each point of `grid`. The last key of `grid` varies fastest."""
    if conflicts := sorted(grid.keys() & overrides.keys()):
        raise UserError(f"{conflicts[0]} has both a fixed value and grid values. Remove one of them.")
    _check_run_count(len(sources) * math.prod(map(len, grid.values())))
    short_keys = _shorten_keys(list(grid))
    combinations = []
    for source, *values in itertools.product(sources, *grid.values()):
        point = dict(zip(grid, values, strict=True))
        name = "-".join(
            [Path(source).stem, *(f"{short_keys[k]}={_encode_value(v)}" for k, v in point.items())]
        )
        settings = {**overrides, **point}
        try:
            combinations.append(Combination(name, source, settings, load_recipe(source, settings)))
        except UserError as error:
            raise UserError(f"{name}: {error}") from error
    name, count = Counter(combination.name for combination in combinations).most_common(1)[0]
    if count > 1:
        raise UserError(
            f"{count} combinations would share the directory {name}. "
            "Remove the repeated recipe or grid value, or rename one of the recipe files."
        )
    return combinations


def list_runs(
    combinations: Sequence[Combination], seeds: Sequence[int], output_directory: Path
) -> list[SweepRun]:
    """List every combination with the first seed, then every combination with the second, and so on."""
    _check_run_count(len(combinations) * len(seeds))
    return [
        SweepRun(combination, seed, output_directory / f"{combination.name}-seed{seed}")
        for seed, combination in itertools.product(seeds, combinations)
    ]


def plan_sweep(
    sources: Sequence[str],
    grid: Grid,
    overrides: Mapping[str, Any],
    output_directory: Path,
    seed_count: int | None = None,
    index: int | None = None,
) -> list[SweepRun]:
    """List the runs of a sweep, or only the run at `index`.

    The seeds are the grid's values for `seed`, or else `seed_count` consecutive integers that start at the
    override `seed` or at 0. `seed_count` defaults to 1, or to as many seeds as `index` requires.
    """
    grid, overrides = dict(grid), dict(overrides)
    if seed_count is not None and seed_count < 1:
        raise UserError(f"`seeds` must be at least 1; got {seed_count}.")
    if "seed" in grid and (seed_count is not None or "seed" in overrides):
        raise UserError("The grid lists the values of seed, so leave out both `seeds` and `seed`.")
    seeds: Sequence[int] = [_parse_seed(value) for value in grid.pop("seed", ())]
    if len(set(seeds)) < len(seeds):
        raise UserError(f"The grid repeats a seed: {seeds}. List each seed once.")
    first_seed = _parse_seed(overrides.pop("seed", "0"))
    combinations = expand_combinations(sources, grid, overrides)
    default_count = 1 if index is None else max(index, 0) // len(combinations) + 1
    seeds = seeds or range(first_seed, first_seed + (seed_count or default_count))
    runs = list_runs(combinations, seeds, output_directory)
    if index is None:
        return runs
    if not 0 <= index < len(runs):
        raise UserError(f"`index` is {index}, but the sweep has the indices 0 to {len(runs) - 1}.")
    return [runs[index]]


def _split_values(key: str, text: str) -> list[str]:
    sequence = f"[{text}]"
    try:
        root = yaml.compose(sequence, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(
            f"Cannot split the grid values {text!r} of {key}. Separate them with single commas, "
            "and put quotes around a value that has special characters."
        ) from error
    if not isinstance(root, yaml.SequenceNode):
        raise UserError(f"The grid values {text!r} of {key} have unbalanced brackets.")
    # Values stay text, so that the recipe parses them exactly as it parses an override.
    return [
        node.value
        if isinstance(node, yaml.ScalarNode)
        else sequence[node.start_mark.index : node.end_mark.index]
        for node in root.value
    ]


def _parse_seed(value: str) -> int:
    if not str(value).isdecimal():
        raise UserError(f"seed must be a non-negative integer; got {value!r}.")
    return int(value)


def _check_run_count(run_count: int) -> None:
    if run_count > MAX_RUN_COUNT:
        raise UserError(f"The sweep has {run_count:,} runs, but the limit is {MAX_RUN_COUNT:,}. Split it.")


def _shorten_keys(keys: Sequence[str]) -> dict[str, str]:
    """Map each dotted key to its last component, or to itself where that would be ambiguous."""
    names = {key: key.removesuffix(".name").rpartition(".")[2] for key in keys}
    counts = Counter(names.values())
    return {key: _encode_value(name if counts[name] == 1 else key) for key, name in names.items()}


def _encode_value(value: str) -> str:
    """Return `value` in a form that needs no shell quoting. A hash keeps altered values distinct."""
    sanitized = re.sub(r"[^A-Za-z0-9_.+-]+", "_", value).strip("_")[-MAX_VALUE_LENGTH:]
    if sanitized == value:
        return value
    return f"{sanitized}_{hashlib.sha256(value.encode(errors='surrogateescape')).hexdigest()[:6]}"
