"""Means, standard deviations and Welch's t-test over seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import stats

CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class Difference:
    """The difference of two means, with its 95% confidence interval and two-sided p-value."""

    value: float
    interval: tuple[float, float] | None = None
    p_value: float | None = None


def compute_standard_deviation(values: Sequence[float]) -> float | None:
    """Return the sample standard deviation, or None for fewer than two values."""
    return statistics.stdev(values) if len(values) > 1 else None


def compute_difference(values: Sequence[float], baseline: Sequence[float]) -> Difference:
    """Compare the mean of `values` with that of `baseline` by Welch's t-test.

    The test needs two values on each side and some variance. Otherwise only the difference is returned.
    """
    difference = statistics.fmean(values) - statistics.fmean(baseline)
    if min(len(values), len(baseline)) < 2:
        return Difference(difference)
    # Computed from the moments, because scipy.stats.ttest_ind warns if one side is constant.
    variances = [statistics.variance(sample) / len(sample) for sample in (values, baseline)]
    if not any(variances):
        return Difference(difference)
    degrees_of_freedom = sum(variances) ** 2 / (
        variances[0] ** 2 / (len(values) - 1) + variances[1] ** 2 / (len(baseline) - 1)
    )
    distribution = stats.t(degrees_of_freedom, scale=sum(variances) ** 0.5)
    margin = float(distribution.interval(CONFIDENCE_LEVEL)[1])
    p_value = float(2 * distribution.sf(abs(difference)))
    return Difference(difference, (difference - margin, difference + margin), p_value)
