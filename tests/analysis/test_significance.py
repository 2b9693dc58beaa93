import numpy as np
import pytest
from scipy import stats

from dcnn.analysis.significance import Difference, compute_difference, compute_standard_deviation


@pytest.mark.parametrize("seed", range(10))
def test_compute_difference_equals_scipy(seed):
    rng = np.random.default_rng(seed)
    values, baseline = (rng.normal(90, rng.uniform(0.1, 3), rng.integers(2, 9)) for _ in range(2))
    expected = stats.ttest_ind(values, baseline, equal_var=False)
    actual = compute_difference(values.tolist(), baseline.tolist())
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert actual.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_compute_difference_from_a_constant_baseline_is_a_one_sample_test():
    expected = stats.ttest_1samp([91, 92, 94], 90)
    assert compute_difference([91, 92, 94], [90, 90]).p_value == pytest.approx(expected.pvalue)


def test_statistics_are_undefined_without_variance():
    assert compute_difference([3], [1, 2]) == Difference(1.5)
    assert compute_difference([3, 3], [1, 1]) == Difference(2)
    assert compute_standard_deviation([3]) is None
