"""A few of timm's families through the commands. `python -m benchmarks.timm_families` runs many more."""

import pytest

from benchmarks.timm_families import check_model


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet"])
def test_export_of_trained_model_reproduces_its_loss(name, image_directory, tmp_path):
    check_model(name, 32, image_directory, tmp_path)
    assert (tmp_path / "export" / "model.safetensors").is_file()
