"""Statistics of groups of runs, and their differences from the first group."""

import logging
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dcnn.analysis.complexity import Complexity, measure_complexity
from dcnn.analysis.groups import RunGroup, group_runs
from dcnn.analysis.run_record import RunRecord, read_run_record
from dcnn.analysis.significance import Difference, compute_difference, compute_standard_deviation
from dcnn.errors import UserError
from dcnn.inference.model import check_is_registered
from dcnn.inference.options import WeightsKind

logger = logging.getLogger(__name__)

EvaluationSplit = Literal["val", "test"]
SPLIT_TITLES: dict[EvaluationSplit, str] = {"val": "validation", "test": "test"}


@dataclass(frozen=True)
class GroupResult:
    """The statistics of one group.

    Attributes:
        metric: The column of metrics.csv that `top1` comes from.
        top1: Each run's top-1 accuracy after its last step, in percent. Empty if the runs lack `metric`.
        difference: The difference from the baseline. None for the baseline, for an unfinished run and if
            `has_other_images` is set.
        has_other_images: Whether the group was evaluated on other images than the baseline.
    """

    group: RunGroup
    metric: str
    top1: list[float]
    complexity: Complexity
    difference: Difference | None = None
    has_other_images: bool = False

    @property
    def top1_mean(self) -> float | None:
        return statistics.fmean(self.top1) if self.top1 else None

    @property
    def top1_std(self) -> float | None:
        return compute_standard_deviation(self.top1)

    @property
    def images_per_second(self) -> float | None:
        """The median training throughput over all epochs of all runs."""
        rates = [rate for run in self.group.runs for rate in run.get_series("images_per_second").values()]
        return statistics.median(rates) if rates else None

    def to_dict(self) -> dict[str, Any]:
        run, difference = self.group.first_run, self.difference
        return {
            "name": self.group.name,
            "runs": len(self.group.runs),
            "paths": [str(run.path) for run in self.group.runs],
            "seeds": [run.seed for run in self.group.runs],
            "differences": self.group.differences,
            "parameters": self.complexity.parameters,
            "macs": self.complexity.macs,
            "shared_macs": self.complexity.shared_macs,
            "images_per_second": self.images_per_second,
            "metric": self.metric,
            "top1": self.top1,
            "top1_mean": self.top1_mean,
            "top1_std": self.top1_std,
            "difference": difference.value if difference else None,
            "difference_interval": difference.interval if difference else None,
            "p_value": difference.p_value if difference else None,
            "other_images": self.has_other_images,
            "limit_val_batches": run.batch_limit,
        }


@dataclass(frozen=True)
class Comparison:
    """Results on one split, of which the first is the baseline, and the reason for each excluded run."""

    split: EvaluationSplit
    weights: WeightsKind
    results: list[GroupResult]
    excluded: dict[Path, str]

    def to_dict(self) -> dict[str, Any]:
        return {
            "split": self.split,
            "weights": self.weights,
            "groups": [result.to_dict() for result in self.results],
            "excluded": [{"path": str(path), "reason": reason} for path, reason in self.excluded.items()],
        }


def compare_runs(
    paths: Iterable[Path], split: EvaluationSplit | None = None, weights: WeightsKind = "averaged"
) -> Comparison:
    """Compare the finished runs among `paths`, which are run directories or checkpoints.

    Args:
        paths: The runs. The first one's group is the baseline.
        split: The split to compare on. The default is val, or test if only that is common to all runs.
        weights: The weights to compare. A run without averaging contributes its raw weights.
    """
    runs = [read_run_record(path) for path in paths]
    split = split or select_split(runs)
    excluded = {run.path: run.error or "unfinished" for run in runs if not run.is_finished}
    for run in runs:
        if run.is_finished and f"{split}_top1" not in run.final_metrics:
            excluded[run.path] = f"no {split} split"
    if not (included_runs := [run for run in runs if run.path not in excluded]):
        path, reason = next(iter(excluded.items()))
        raise UserError(
            f"No run is finished and evaluated on the {split} split ({path}: {reason}). "
            "`dcnn status` shows their progress."
        )
    comparison = compare_groups(group_runs(included_runs), split, weights)
    comparison.excluded.update(excluded)
    return comparison


def compare_groups(groups: Sequence[RunGroup], split: EvaluationSplit, weights: WeightsKind) -> Comparison:
    """Compute the statistics of each group, and its difference from the first."""
    results: list[GroupResult] = []
    complexities: dict[str, Complexity] = {}
    for group in groups:
        run = group.first_run
        metric = run.select_column(f"{split}_top1", weights)
        top1 = [member.final_metrics[metric] for member in group.runs if metric in member.final_metrics]
        if (cache_key := repr((run.architecture, run.input_shape, run.weight_shapes))) not in complexities:
            complexities[cache_key] = _measure_run_complexity(run)
        difference, has_other_images = None, False
        if results and results[0].top1 and top1 and run.is_finished:
            has_other_images = not _has_same_evaluation(group, results[0].group, split)
            difference = None if has_other_images else compute_difference(top1, results[0].top1)
        results.append(
            GroupResult(group, metric, top1, complexities[cache_key], difference, has_other_images)
        )
    duplicates = {
        run.path: f"repeats seed {run.seed} of {group.name}" for group in groups for run in group.duplicates
    }
    return Comparison(split, weights, results, duplicates)


def select_split(runs: Sequence[RunRecord]) -> EvaluationSplit:
    """Return the split on which most of `runs` were evaluated. Of equal counts, val wins."""
    return max(SPLIT_TITLES, key=lambda split: sum(f"{split}_top1" in run.final_metrics for run in runs))


def _has_same_evaluation(group: RunGroup, baseline: RunGroup, split: EvaluationSplit) -> bool:
    run, baseline_run = group.first_run, baseline.first_run
    if run.batch_limit != baseline_run.batch_limit:
        return False
    if run.batch_limit and run.settings["data.batch_size"] != baseline_run.settings["data.batch_size"]:
        return False
    return run.data.has_same_split(baseline_run.data, split)


def _measure_run_complexity(run: RunRecord) -> Complexity:
    if run.architecture is None:
        return Complexity()
    try:
        check_is_registered(str(run.path), run.architecture.name, run.recipe["imports"])
        return measure_complexity(run.architecture, run.input_shape, run.weight_shapes)
    except UserError as error:
        logger.warning(f"Cannot count the parameters and multiply-adds of {run.path}. {error}")
        return Complexity()
