"""Grouping of runs that differ only by seed."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dcnn.analysis.run_record import RunRecord
from dcnn.recipe.schema import RUNTIME_KEYS


@dataclass
class RunGroup:
    """Finished runs of one setting on the same data, each with another seed, or one unfinished run.

    Attributes:
        differences: This group's value for each recipe key on which the groups disagree.
        duplicates: Runs that repeat a seed of `runs`. They are not independent, so no statistic uses them.
    """

    runs: list[RunRecord]
    name: str = ""
    differences: dict[str, Any] = field(default_factory=dict)
    duplicates: list[RunRecord] = field(default_factory=list)

    @property
    def first_run(self) -> RunRecord:
        return self.runs[0]


def group_runs(runs: Iterable[RunRecord]) -> list[RunGroup]:
    """Group `runs` in the order of their first appearance. Unfinished runs come last, one per group."""
    runs = list(runs)
    candidates: list[list[RunRecord]] = []
    for run in (run for run in runs if run.is_finished):
        if members := next((members for members in candidates if _is_replicate(run, members)), None):
            members.append(run)
        else:
            candidates.append([run])
    groups = [group for members in candidates for group in _split_repeated_seeds(members)]
    groups += [RunGroup([run]) for run in runs if not run.is_finished]
    _assign_differences(groups)
    _assign_names(groups)
    return groups


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format settings as `key=value` pairs. Keys without a value are omitted."""
    return " ".join(f"{key}={format_value(value)}" for key, value in settings.items() if value is not None)


def format_value(value: object) -> str:
    """Format the value of a recipe key as it is written on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _select_experiment_settings(run: RunRecord) -> dict[str, Any]:
    return {key: value for key, value in run.settings.items() if key != "seed" and key not in RUNTIME_KEYS}


def _is_replicate(run: RunRecord, members: Sequence[RunRecord]) -> bool:
    return _select_experiment_settings(run) == _select_experiment_settings(members[0]) and all(
        run.data.has_same_images(member.data)
        and run.weight_shapes == member.weight_shapes
        and run.batch_limit == member.batch_limit
        and _has_same_schedule(run, member)
        for member in members
    )


def _has_same_schedule(run: RunRecord, other: RunRecord) -> bool:
    """Compare the logged learning rates. A run that `resume` extended has the recipe of a longer run."""
    rates, other_rates = run.get_series("lr"), other.get_series("lr")
    return all(math.isclose(rates[epoch], other_rates[epoch]) for epoch in rates.keys() & other_rates.keys())


def _split_repeated_seeds(runs: Sequence[RunRecord]) -> list[RunGroup]:
    """Make one group, unless a seed repeats, as in a sweep over a runtime key such as model.compile."""
    if len({run.seed for run in runs}) == len(runs):
        return [RunGroup(list(runs))]
    groups: dict[str, RunGroup] = {}
    for run in runs:
        runtime_settings = repr([run.settings.get(key) for key in sorted(RUNTIME_KEYS)])
        group = groups.setdefault(runtime_settings, RunGroup([]))
        is_duplicate = any(run.seed == member.seed for member in group.runs)
        (group.duplicates if is_duplicate else group.runs).append(run)
    return list(groups.values())


def _assign_differences(groups: Sequence[RunGroup]) -> None:
    runs = [group.first_run for group in groups]
    keys = _find_differing_keys([_select_experiment_settings(run) for run in runs])
    # Runtime keys, such as data.path, are shown only if nothing else tells two finished groups apart.
    signatures = [repr([run.settings.get(key) for key in keys]) for run in runs if run.is_finished]
    if len(set(signatures)) < len(signatures):
        keys = [key for key in _find_differing_keys([run.settings for run in runs]) if key != "seed"]
    for group in groups:
        group.differences = {key: group.first_run.settings.get(key) for key in keys}


def _find_differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    settings = [mapping for mapping in settings if mapping]
    keys = dict.fromkeys(key for mapping in settings for key in mapping)
    return [key for key in keys if any(mapping.get(key) != settings[0].get(key) for mapping in settings)]


def _assign_names(groups: Sequence[RunGroup]) -> None:
    """Name each group after its directories without `-seedN`, else after its settings, and number repeats."""
    for group in groups:
        stems = {re.sub(r"[-_]?seed\d+$", "", run.name) for run in group.runs}
        if not group.first_run.is_finished:
            group.name = group.first_run.name
        elif len(stems) == 1 and (stem := stems.pop()):
            group.name = stem
        else:
            group.name = format_settings(group.differences) or group.first_run.settings["model.name"]
    occurrences: Counter[str] = Counter()
    for group in groups:
        occurrences[group.name] += 1
        if (occurrence := occurrences[group.name]) > 1:
            group.name += f" ({occurrence})"
