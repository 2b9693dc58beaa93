"""A comparison as a LaTeX table."""

import re

from dcnn.analysis.comparison import Comparison
from dcnn.analysis.formatting import DATA_MISMATCH_MARK, HEADER, MISSING_CELL, format_notes, format_row
from dcnn.analysis.groups import format_settings
from dcnn.console import escape_control_characters

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these would be arguments of the preceding \\ or rule.
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
        MISSING_CELL: "--",
        DATA_MISMATCH_MARK: r"\dag{}",
    }
)


def escape_latex(text: str) -> str:
    """Return LaTeX source that typesets `text` literally, on one line."""
    return escape_control_characters(text).translate(_ESCAPES)


def format_latex_table(comparison: Comparison) -> str:
    """Return a `table` environment with the notes as its caption. It needs booktabs and graphicx."""
    rows = [
        [escape_latex(name), *map(_format_numeric_cell, cells)]
        for name, *cells in map(format_row, comparison.results)
    ]
    comment_lines = [
        escape_control_characters(f"% {result.group.name}: {format_settings(result.group.differences)}")
        for result in comparison.results
        if result.group.differences
    ]
    return "\n".join(
        [
            *comment_lines,
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape_latex(' '.join(format_notes(comparison)))}}}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(HEADER) - 1)}}}",
            r"\toprule",
            _join_cells([escape_latex(title) for title in HEADER]),
            r"\midrule",
            *map(_join_cells, rows),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    )


def _format_numeric_cell(cell: str) -> str:
    """Set a cell that has signs in math mode, where a hyphen is a minus sign."""
    return f"${cell}$" if re.search("[-+<]", cell) else escape_latex(cell)


def _join_cells(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
