"""Text for the cells and notes of a comparison table, shared by the terminal, LaTeX and the report."""

from collections.abc import Sequence

from dcnn.analysis.comparison import SPLIT_TITLES, Comparison, GroupResult

MISSING_CELL = "–"
LIMITED_MARK, DATA_MISMATCH_MARK = "*", "†"
MARK_NOTES = {
    LIMITED_MARK: "Evaluated on part of the split only (trainer.limit_val_batches).",
    DATA_MISMATCH_MARK: "Evaluated on other images than the first group.",
}

HEADER = (
    "Group",
    "Runs",
    "Parameters",
    "MACs",
    "Shared MACs",
    "Images/s",
    "Top-1 (%)",
    "Difference",
    "95% CI",
    "p",
)


def format_row(result: GroupResult) -> list[str]:
    """Return the cells under `HEADER`."""
    complexity, difference = result.complexity, result.difference
    interval = difference.interval if difference else None
    return [
        result.group.name,
        str(len(result.group.runs)),
        format_number(complexity.parameters, ","),
        format_count(complexity.macs),
        format_count(complexity.shared_macs),
        format_number(result.images_per_second, ",.0f"),
        _format_top1(result),
        format_number(difference.value if difference else None, "+z.2f"),
        f"[{interval[0]:+z.2f}, {interval[1]:+z.2f}]" if interval else MISSING_CELL,
        _format_p_value(difference.p_value if difference else None),
    ]


def format_notes(comparison: Comparison) -> list[str]:
    """Return the sentences that say what the table shows, and explain its marks."""
    results = comparison.results
    weight_kinds = sorted(
        {"averaged" if r.metric.endswith("_averaged") else "raw" for r in results if r.top1}
    )
    weights_text = (
        "averaged weights (raw without averaging)"
        if len(weight_kinds) > 1
        else f"{''.join(weight_kinds)} weights"
    )
    notes = []
    if weight_kinds:
        has_multiple_seeds = any(len(result.top1) > 1 for result in results)
        statistic = ", as mean ± standard deviation over seeds" if has_multiple_seeds else ""
        notes.append(f"Final {SPLIT_TITLES[comparison.split]} top-1 of the {weights_text}{statistic}.")
    if any(result.difference for result in results):
        notes.append("Differences are from the first group, by Welch's t-test.")
    runs = [run for result in results for run in result.group.runs]
    if comparison.split == "val" and any(run.data.has_redrawn_holdout(runs[0].data) for run in runs):
        notes.append("Each seed holds out its own validation images from the same data.")
    return notes + format_mark_notes(results)


def format_marks(result: GroupResult) -> str:
    """Return the footnote marks that qualify the result's accuracy."""
    is_limited = bool(result.top1 and result.group.first_run.batch_limit)
    return LIMITED_MARK * is_limited + DATA_MISMATCH_MARK * result.has_other_images


def format_mark_notes(results: Sequence[GroupResult]) -> list[str]:
    """Return the footnote of each mark that occurs in `results`."""
    marks = "".join(map(format_marks, results))
    return [f"{mark} {note}" for mark, note in MARK_NOTES.items() if mark in marks]


def format_number(value: float | None, specification: str) -> str:
    return MISSING_CELL if value is None else format(value, specification)


def format_count(count: float | None) -> str:
    """Format with three significant digits and a metric prefix, such as 1.58G."""
    if count is None:
        return MISSING_CELL
    rounded = float(f"{count:.3g}")
    for prefix, unit in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if rounded >= unit:
            return f"{rounded / unit:#.3g}".rstrip(".") + prefix
    return f"{rounded:g}"


def _format_top1(result: GroupResult) -> str:
    if result.top1_mean is None:
        return MISSING_CELL
    deviation = "" if result.top1_std is None else f" ± {result.top1_std:.2f}"
    return f"{result.top1_mean:.2f}{deviation}{format_marks(result)}"


def _format_p_value(p_value: float | None) -> str:
    return "<0.001" if p_value is not None and p_value < 0.001 else format_number(p_value, ".3f")
