import pytest
import torch

from dcnn.errors import UserError
from dcnn.layers.notation import LayerSpec


@pytest.mark.parametrize(
    ("text", "out_channels", "weight_shape"),
    [
        ("C-6-3", 6, (6, 2, 3, 3)),
        ("MC-12-3-4", 3, (12, 2, 3, 3)),
        ("DC-3-4-3-2", 3, (3, 2, 4, 4)),
        ("DC-3-6-3-2", 12, (3, 2, 6, 6)),
        ("DC-1-10-3-1", 64, (1, 2, 10, 10)),
        ("RC-3-5-4", 3, (3, 2, 5, 5)),
        ("RC-3-3-1", 12, (3, 2, 3, 3)),
        ("RDC-3-6-3-2-2", 24, (3, 2, 6, 6)),
    ],
)
def test_spec_creates_layer_with_expected_shapes(text, out_channels, weight_shape):
    spec = LayerSpec.from_string(text)
    layer = spec.create_layer(2)
    assert str(spec) == text
    assert layer.weight.shape == weight_shape
    assert (
        layer(torch.randn(1, 2, 6, 6)).shape[1]
        == spec.out_channels
        == spec.to_plain().filter_count
        == out_channels
    )


def test_parser_ignores_case_and_surrounding_whitespace():
    assert LayerSpec.from_string(" dc-8-4-3-2\n") == LayerSpec.from_string("DC-8-4-3-2")


@pytest.mark.parametrize("text", ["", "DC", "DC-8-4-3", "C-0-3", "C-8-3-", "XC-8-3", "C-8.5-3", 128, None])
def test_malformed_block_error_shows_syntax(text):
    with pytest.raises(UserError, match="Write C-c-z"):
        LayerSpec.from_string(text)


@pytest.mark.parametrize("text", ["DC-8-3-4-1", "DC-8-5-3-2", "MC-10-3-4", "RC-8-3-3", "RDC-8-4-3-2-8"])
def test_inconsistent_sizes_error_uses_paper_notation(text):
    with pytest.raises(UserError, match=f"In {text}, .* must"):
        LayerSpec.from_string(text)


def test_scale_filters_rounds_to_whole_maxout_groups():
    spec = LayerSpec.from_string("MC-20-3-4")
    assert [spec.scale_filters(width).filter_count for width in (0.01, 0.65, 2)] == [4, 12, 40]
    with pytest.raises(UserError, match="positive"):
        spec.scale_filters(0)
