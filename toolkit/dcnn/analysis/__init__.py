"""Analysis of trained filters, comparison of runs, and reports."""

from dcnn.analysis.correlation import LayerCorrelation, correlate

__all__ = ["LayerCorrelation", "correlate"]
