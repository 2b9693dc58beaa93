import pytest

from dcnn.analysis.charts import create_figure, save_chart
from dcnn.errors import UserError


@pytest.mark.parametrize("suffix", [".png", ".svg", ".PDF"])
def test_save_chart_replaces_only_its_own_files(tmp_path, suffix):
    figure, _ = create_figure(2, 2)
    dcnn_path, external_path = tmp_path / f"own{suffix}", tmp_path / f"foreign{suffix}"
    save_chart(figure, dcnn_path)
    save_chart(figure, dcnn_path)
    figure.savefig(external_path)
    content = external_path.read_bytes()
    with pytest.raises(UserError, match="is not a chart that dcnn wrote"):
        save_chart(figure, external_path)
    assert external_path.read_bytes() == content
