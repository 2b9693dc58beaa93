"""The commands `sweep`, `status` and `compare`."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Sequence
from csv import writer as create_csv_writer
from datetime import timedelta
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from dcnn.cli.output import escape_csv_cell, print_table
from dcnn.errors import UserError
from dcnn.experiments.discovery import find_runs
from dcnn.experiments.status import RunSummary, summarize_run
from dcnn.inference.options import WeightsKind

if TYPE_CHECKING:
    from dcnn.analysis.comparison import Comparison

logger = logging.getLogger(__name__)

EXIT_RUN_FAILED = 1  # the exit status of a sweep in which a run failed
MAX_ERROR_LENGTH = 100  # in the status table


def sweep(
    recipe: list[str],
    *,
    seeds: int | None = None,
    grid: list[str] | None = None,
    out: str = "runs",
    index: int | None = None,
    runs_per_gpu: int = 1,
    dry_run: bool = False,
    **overrides: Any,
) -> int:
    """Train each recipe with each combination of settings and each seed.

    The same command continues an interrupted sweep, and skips the runs that are finished.

    Args:
        recipe: Built-in names or YAML files.
        seeds: The number of seeds, counted from --seed or 0. By default 1, or as many as --index needs.
        grid: Recipe keys with their values, such as optim.lr=0.1,0.01 model.args.width=0.5,1.
        out: The directory that holds the runs.
        index: Train only the run with this index, as a task of a job array does.
        runs_per_gpu: The number of concurrent runs on each GPU or, without GPUs, on the machine.
        dry_run: Validate the runs, list them with their indices, and train nothing.
    """
    from dcnn.training.preemption import signals

    with signals.catch_stop_signals():
        from dcnn.experiments.grid import parse_grid, plan_sweep

        if index is not None and runs_per_gpu != 1:
            raise UserError("--index trains a single run, so --runs_per_gpu has no effect. Leave one out.")
        runs = plan_sweep(recipe, parse_grid(grid or ()), overrides, Path(out).expanduser(), seeds, index)

        from dcnn.cli.training import fit
        from dcnn.experiments.sweep import record_startup_failure, run_sweep, validate_sweep

        if dry_run:
            validate_sweep(runs)
            rows = [(str(number), str(run.directory)) for number, run in enumerate(runs, index or 0)]
            print_table(("Index", "Run"), rows, "><")
            return 0
        if index is not None:
            with record_startup_failure(runs[0]):
                return fit(runs[0].combination.source, **runs[0].fit_options)
        summaries = run_sweep(runs, runs_per_gpu)
    _print_status_table(summaries)
    states = {summary.state for summary in summaries}
    if states & {"stopped", "running"}:
        logger.info("The sweep is incomplete. Run the same command to continue it.")
        return os.EX_TEMPFAIL
    return EXIT_RUN_FAILED if "failed" in states else 0


def status(path: Sequence[str] = ("runs",), *, json: bool = False) -> None:
    """List runs with their state, progress, latest accuracy, remaining time and Slurm job.

    Args:
        path: Run directories, or directories to search for runs.
        json: Print JSON instead of the table.
    """
    summaries = [summarize_run(run) for run in find_runs(path, allow_empty=True)]
    if json:
        print(dumps([vars(summary) for summary in summaries], indent=2))
    else:
        _print_status_table(summaries)


def compare(
    path: list[str],
    *,
    split: Literal["val", "test"] | None = None,
    weights: WeightsKind = "averaged",
    json: bool = False,
    csv: bool = False,
    latex: bool = False,
    plot: str | None = None,
) -> None:
    """Compare groups of runs that differ only by seed, with significance tests against the first group.

    Args:
        path: Run directories, or directories to search for runs. The first run's group is the baseline.
        split: The split to compare on. By default val, or test if more of the runs have that.
        weights: The weights to compare. A run without averaging contributes its raw weights.
        json: Print JSON instead of the table.
        csv: Print CSV instead of the table.
        latex: Print a LaTeX table, which needs the packages booktabs and graphicx.
        plot: Draw accuracy against parameters, multiply-adds and epochs to this .pdf, .svg or .png file.
    """
    if json + csv + latex > 1:
        raise UserError("Give only one of --json, --csv and --latex.")
    runs = find_runs(path)

    from dcnn.analysis import charts
    from dcnn.analysis.comparison import compare_runs
    from dcnn.analysis.comparison_chart import draw_comparison
    from dcnn.experiments.latex import format_latex_table

    plot_file = Path(plot).expanduser() if plot else None
    if plot_file:
        charts.check_chart_destination(plot_file)
    comparison = compare_runs(runs, split, weights)
    for run, reason in comparison.excluded.items():
        logger.warning(f"Excluded {run}: {reason}")
    if plot_file:
        charts.save_chart(draw_comparison(comparison), plot_file)
    if json:
        print(dumps(comparison.to_dict(), indent=2))
    elif csv:
        _print_comparison_csv(comparison)
    elif latex:
        print(format_latex_table(comparison))
    else:
        _print_comparison_table(comparison)


def _print_status_table(summaries: Sequence[RunSummary]) -> None:
    header = ("Run", "State", "Step", "Done", "Top-1", "Time left", "Job", "Error")
    rows = [_format_status_row(summary) for summary in summaries]
    column_indices = [column for column in range(len(header)) if any(row[column] for row in rows)]
    if rows:
        print_table(
            [header[column] for column in column_indices],
            [[row[column] for column in column_indices] for row in rows],
            "".join("<<>>>><<"[column] for column in column_indices),
        )
    state_counts = Counter(summary.state for summary in summaries)
    print(", ".join(f"{count:,} {state}" for state, count in state_counts.most_common()) or "No runs.")
    if any(summary.limit_val_batches for summary in summaries):
        print("* Evaluated on part of the split only (trainer.limit_val_batches).")


def _format_status_row(summary: RunSummary) -> tuple[str, ...]:
    total_steps, split = summary.total_steps, (summary.metric or "").partition("_")[0]
    error = (summary.error or "").partition("\n")[0]
    return (
        summary.path,
        summary.state,
        f"{summary.step:,}/{total_steps:,}" if total_steps else "",
        f"{100 * summary.step // total_steps}%" if total_steps else "",
        "" if summary.top1 is None else f"{split} {summary.top1:.2f}%{'*' * bool(summary.limit_val_batches)}",
        "" if summary.seconds_left is None else str(timedelta(seconds=round(summary.seconds_left))),
        summary.slurm_job_id or "",
        error if len(error) <= MAX_ERROR_LENGTH else f"{error[: MAX_ERROR_LENGTH - 3]}...",
    )


def _print_comparison_table(comparison: "Comparison") -> None:
    from dcnn.analysis.formatting import HEADER, MISSING_CELL, format_notes, format_row
    from dcnn.analysis.groups import format_value

    print_table(HEADER, [format_row(result) for result in comparison.results], "<" + ">" * (len(HEADER) - 1))
    groups = [result.group for result in comparison.results]
    if differing_keys := list(groups[0].differences):
        rows = [
            [
                group.name,
                *(
                    MISSING_CELL if value is None else format_value(value)
                    for value in group.differences.values()
                ),
            ]
            for group in groups
        ]
        print()
        print_table(["Group", *differing_keys], rows, "<" * (len(differing_keys) + 1))
    print("", *format_notes(comparison), sep="\n")


def _print_comparison_csv(comparison: "Comparison") -> None:
    from dcnn.analysis.groups import format_value

    rows = []
    for result in comparison.results:
        row = {key: value for key, value in result.to_dict().items() if not isinstance(value, list | dict)}
        row["difference_low"], row["difference_high"] = row.pop("difference_interval") or (None, None)
        rows.append(row | result.group.differences)
    writer = create_csv_writer(sys.stdout)
    for cells in [list(rows[0]), *(list(row.values()) for row in rows)]:
        writer.writerow(
            escape_csv_cell(format_value(cell)) if isinstance(cell, str | list) else cell for cell in cells
        )
