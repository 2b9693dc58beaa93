import pytest
import torch
from sklearn import metrics as sklearn_metrics

from dcnn.metrics import compute_macro_metrics, compute_wilson_interval


@pytest.mark.filterwarnings("ignore::UserWarning")  # scikit-learn warns of predicted classes without images
@pytest.mark.parametrize("seed", range(10))
def test_macro_metrics_match_scikit_learn(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(torch.rand(8, generator=generator) ** 3, 25, True, generator=generator)
    noise = torch.randint(8, (25,), generator=generator)
    predicted = labels.where(torch.rand(25, generator=generator) < 0.6, noise)
    expected = {
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(labels, predicted),
        "macro_f1": sklearn_metrics.f1_score(labels, predicted, labels=labels.unique(), average="macro"),
    }
    assert compute_macro_metrics(labels, predicted, 8) == pytest.approx(
        {k: 100 * v for k, v in expected.items()}
    )


@pytest.mark.parametrize(
    ("correct_count", "sample_count", "expected"),
    # Newcombe's examples (Statistics in Medicine, 1998), and an accuracy of 100%.
    [(81, 263, (25.53, 36.62)), (15, 148, (6.24, 16.05)), (0, 20, (0, 16.11)), (20, 20, (83.89, 100))],
)
def test_wilson_interval_matches_published_examples(correct_count, sample_count, expected):
    assert compute_wilson_interval(correct_count, sample_count) == pytest.approx(expected, abs=0.006)
