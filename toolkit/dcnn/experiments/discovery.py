"""Expansion of the paths that a user gives into the runs at or below them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from dcnn.errors import UserError
from dcnn.run_directory import find_run_directories


def find_runs(paths: Iterable[str | Path], allow_empty: bool = False) -> list[Path]:
    """Return each run once, in the order of `paths`. A file is taken to be a checkpoint.

    The runs below one directory are sorted by name, with the numbers in a name compared by value.
    Unless `allow_empty` is set, a directory without runs is an error.
    """
    runs: dict[str, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise UserError(
                f"{path} does not exist. Give a run directory, or a directory that contains runs."
            )
        run_paths = [path] if path.is_file() else [directory.path for directory in find_run_directories(path)]
        if not run_paths and not allow_empty:
            raise UserError(f"{path} is not a run and contains none. Give a directory that `dcnn fit` wrote.")
        for run_path in sorted(run_paths, key=_get_sort_key):
            runs.setdefault(os.path.realpath(run_path), run_path)
    return list(runs.values())


def _get_sort_key(path: Path) -> list[str | float]:
    # Without the seed, `name-seed0` sorts before `name-lr=0.1-seed0`.
    name, _, seed = str(path).rpartition("-seed")
    text = f"{name}\0{seed}" if seed.isdecimal() else str(path)
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
