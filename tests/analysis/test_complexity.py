import pytest

from dcnn.analysis.complexity import measure_complexity
from dcnn.analysis.formatting import format_count
from dcnn.models.factory import Architecture

# Output pixels × input channels, summed over the eight layers of a CIFAR network with 128 channels.
PIXEL_CHANNELS = 32**2 * (3 + 128) + 2 * 128 * (16**2 + 8**2 + 4**2)
HEAD_MACS = 128 * 10


@pytest.mark.parametrize(
    ("block", "expanded_products", "shared_products"),
    [
        ("C-128-3", 128 * 9, 128 * 9),
        ("MC-512-3-4", 512 * 9, 512 * 9),
        ("DC-128-4-3-2", 128 * 4 * 9, 128 * 16),
        ("DC-32-6-3-2", 32 * 16 * 9, 32 * 36),
        ("RC-128-3-4", 128 * 4 * 9, 128 * 4 * 9),
    ],
)
def test_measure_complexity_equals_the_closed_form(block, expanded_products, shared_products):
    complexity = measure_complexity(Architecture("dcnn_cifar", {"block": block}), (3, 32, 32))
    assert complexity.macs == PIXEL_CHANNELS * expanded_products + HEAD_MACS
    assert complexity.shared_macs == PIXEL_CHANNELS * shared_products + HEAD_MACS


@pytest.mark.parametrize(
    ("name", "parameter_count", "macs"),
    [("resnet18", 11_689_512, "1.81G"), ("deit_tiny_patch16_224", 5_717_416, "1.25G")],
)
def test_measure_complexity_equals_published_figures(name, parameter_count, macs):
    complexity = measure_complexity(Architecture(name), (3, 224, 224))
    assert (complexity.parameters, format_count(complexity.macs)) == (parameter_count, macs)


def test_format_count_rounds_to_three_digits():
    counts = [0, 950, 1000, 999_700, 123_456_789]
    assert [format_count(count) for count in counts] == ["0", "950", "1.00k", "1.00M", "123M"]
