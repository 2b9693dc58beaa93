"""Rendering and writing of the page."""

from collections.abc import Sequence
from pathlib import Path

import jinja2
import yaml

from dcnn.analysis import formatting
from dcnn.analysis.charts import GRAY, draw_correlation
from dcnn.analysis.comparison import Comparison, compare_groups, select_split
from dcnn.analysis.comparison_chart import assign_colors
from dcnn.analysis.groups import format_settings, group_runs
from dcnn.analysis.report.curves import draw_metric_charts
from dcnn.analysis.report.data_urls import encode_chart
from dcnn.analysis.report.run_analysis import RunAnalysis, analyze_run
from dcnn.analysis.run_record import read_run_record
from dcnn.errors import UserError
from dcnn.fileio import atomic_write, check_replaceable
from dcnn.inference.evaluation import ProgressCallback
from dcnn.inference.options import DEFAULT_DATA, LabeledData

GENERATOR_META_TAG = '<meta name="generator" content="dcnn report">'
MAX_GROUP_COUNT = 100
MAX_EXPANDED_GROUPS = 2  # with more, the raw curves are omitted and the groups' sections start collapsed

ACCURACY_COLUMNS = {
    "val_top1": "Validation, raw",
    "val_top1_averaged": "Validation, averaged",
    "test_top1": "Test, raw",
    "test_top1_averaged": "Test, averaged",
}


def write_report(
    paths: Sequence[Path],
    destination: Path,
    data: LabeledData = DEFAULT_DATA,
    max_images: int = 10_000,
    progress: ProgressCallback | None = None,
) -> list[RunAnalysis]:
    """Write the page for these run directories or checkpoints, and return the analysis of each group.

    The first run of each group is evaluated, on at most `max_images` images.
    """
    if max_images < 0:
        raise UserError(f"`max_images` must be 0 or more; got {max_images}.")
    if destination.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"A report's file name must end in .html; got {destination}.")
    check_replaceable(destination, GENERATOR_META_TAG, "a report")
    runs = [read_run_record(path) for path in paths]
    groups = group_runs(runs)
    if len(groups) > MAX_GROUP_COUNT:
        raise UserError(
            f"The runs form {len(groups):,} groups, but a report shows at most {MAX_GROUP_COUNT}. "
            "Write several reports, or use `dcnn compare`."
        )
    comparison = compare_groups(groups, select_split(runs), "averaged")
    analyses = [analyze_run(group.first_run, data, max_images, progress) for group in groups]
    with atomic_write(destination) as temporary_path:
        temporary_path.write_text(
            render_page(comparison, analyses), encoding="utf-8", errors="backslashreplace"
        )
    return analyses


def render_page(comparison: Comparison, analyses: Sequence[RunAnalysis]) -> str:
    """Return the HTML. `analyses` has one entry for each result of `comparison`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["yaml"] = lambda tree: yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    environment.filters["correlation_chart"] = lambda layers: encode_chart(draw_correlation(layers))
    groups = [result.group for result in comparison.results]
    colors, is_expanded = assign_colors(comparison.results), len(groups) <= MAX_EXPANDED_GROUPS
    rows = [formatting.format_row(result) for result in comparison.results]
    column_indices = [
        i for i in range(1, len(formatting.HEADER)) if any(row[i] != formatting.MISSING_CELL for row in rows)
    ]
    return environment.get_template("page.html").render(
        groups=groups,
        analyses=analyses,
        run_count=sum(len(group.runs) for group in groups),
        header=[formatting.HEADER[column] for column in column_indices],
        rows=[[row[column] for column in column_indices] for row in rows],
        notes=formatting.format_notes(comparison),
        excluded=comparison.excluded,
        colors=colors,
        gray=GRAY,
        is_expanded=is_expanded,
        charts=draw_metric_charts(groups, colors, show_raw=is_expanded),
        accuracy_columns=ACCURACY_COLUMNS,
        formatting=formatting,
        format_settings=format_settings,
    )
