import pytest
import torch
import torch.nn.functional as F

from dcnn.layers.auxiliary import pool_to_grid


def test_pool_to_grid_matches_paper_at_224_pixels():
    x = torch.randn(2, 3, 14, 14)
    assert torch.equal(pool_to_grid(x, 4), F.avg_pool2d(x, 5, stride=3))


@pytest.mark.parametrize("height", range(1, 30))
def test_pool_to_grid_covers_every_pixel_at_any_size(height):
    x = torch.ones(1, 1, height, 30 - height, requires_grad=True)
    pooled = pool_to_grid(x, 4)
    torch.testing.assert_close(pooled, torch.ones(1, 1, 4, 4))
    pooled.sum().backward()
    assert (x.grad > 0).all()
