import json
import resource
import subprocess
import sys
import zipfile

import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional as F

import dcnn
from dcnn.checkpoint import read_checkpoint
from dcnn.errors import UserError
from dcnn.imports import import_user_modules
from dcnn.inference import exporting
from dcnn.inference import hub as hub_module
from dcnn.inference.loading import open_model
from dcnn.inference.model import REQUIRED_METADATA_KEYS
from tests.support.images import write_file
from tests.support.trained_models import (
    CLASSES,
    read_last_metrics,
    run_cli,
    run_cli_expect_error,
    run_cli_json,
    write_imagenet_hub_directory,
    write_random_checkpoint,
)


def assert_reproduces_logged_metrics(finished_run, image_directory, network, classes, data_config):
    transform = timm.data.create_transform(**data_config)
    image_paths = sorted(image_directory.glob("val/*/*"))
    labels = torch.tensor([classes.index(path.parent.name) for path in image_paths])
    logits = network(torch.stack([transform(Image.open(path)) for path in image_paths]))
    logged_metrics = read_last_metrics(finished_run)
    assert 100 * (logits.argmax(1) == labels).double().mean().item() == pytest.approx(
        logged_metrics["val_top1_averaged"]
    )
    assert F.cross_entropy(logits, labels).item() == pytest.approx(
        logged_metrics["val_loss_averaged"], rel=2e-3
    )


def test_hub_export_reproduces_logged_metrics_in_timm(capsys, finished_run, image_directory, tmp_path):
    assert run_cli(capsys, "export", finished_run, tmp_path / "hub").err == ""
    assert sorted(file.name for file in (tmp_path / "hub").iterdir()) == ["config.json", "model.safetensors"]
    assert len({file.stat().st_mode for file in (tmp_path / "hub").iterdir()}) == 1
    assert str(image_directory) not in (tmp_path / "hub" / "config.json").read_text()
    model = timm.create_model(f"local-dir:{tmp_path / 'hub'}", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    assert_reproduces_logged_metrics(
        finished_run, image_directory, model, model.pretrained_cfg["label_names"], config
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_onnx_export_reproduces_logged_metrics_in_onnxruntime(capfd, finished_run, image_directory, tmp_path):
    assert run_cli(capfd, "export", finished_run, tmp_path / "model.onnx").err == ""
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    config = {key: metadata["preprocessing"][key] for key in ("mean", "std", "crop_pct", "interpolation")}
    config["input_size"] = metadata["preprocessing"]["image_size"]

    def network(images):
        return torch.from_numpy(session.run(["logits"], {"images": images.numpy()})[0])

    assert_reproduces_logged_metrics(finished_run, image_directory, network, metadata["classes"], config)
    assert "only averaged" in run_cli_expect_error(
        capfd, "evaluate", tmp_path / "model.onnx", "--weights", "raw"
    )
    assert "takes 16×16 pixels" in run_cli_expect_error(
        capfd, "evaluate", tmp_path / "model.onnx", "--data.path", image_directory, "--data.image_size", 32
    )


@pytest.mark.parametrize("name", ["hub", pytest.param("model.onnx", marks=pytest.mark.slow)])
def test_export_keeps_mean_image(capsys, image_directory, tmp_path, name):
    checkpoint_path = write_random_checkpoint(tmp_path / "a.ckpt", mean_image=torch.rand(3, 16, 16))
    assert ("mean image" in run_cli(capsys, "export", checkpoint_path, tmp_path / name).err) == (
        name == "hub"
    )
    expected, actual = (
        run_cli_json(capsys, "evaluate", path, "--data.path", image_directory)
        for path in (checkpoint_path, tmp_path / name)
    )
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-5)


def test_converted_network_export_opens_with_load(capsys, tmp_path):
    checkpoint_path = write_random_checkpoint(tmp_path / "a.ckpt", name="test_resnet", convert={})
    assert "dcnn.load" in run_cli(capsys, "export", checkpoint_path, tmp_path / "hub").err
    torch.testing.assert_close(
        dcnn.load(tmp_path / "hub").state_dict(), dcnn.load(checkpoint_path).state_dict()
    )


def test_export_removes_auxiliary_heads(capsys, tmp_path):
    args = {"width": 1 / 32, "aux_logits": True}
    run_cli(
        capsys,
        "export",
        write_random_checkpoint(tmp_path / "a.ckpt", name="cnn_vgg16", args=args),
        tmp_path / "hub",
    )
    model = timm.create_model(f"local-dir:{tmp_path / 'hub'}", pretrained=True).train()
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 3)


def test_pretrained_model_export_adds_synset_descriptions(capsys, tmp_path):
    run_cli(capsys, "export", write_imagenet_hub_directory(tmp_path / "foreign"), tmp_path / "exported")
    config = timm.create_model(f"local-dir:{tmp_path / 'exported'}").pretrained_cfg
    assert config["label_descriptions"][config["label_names"][574]] == "golf ball"


def test_export_replaces_only_earlier_export(capsys, tmp_path):
    checkpoint_path, hub_path = write_random_checkpoint(tmp_path / "a.ckpt"), tmp_path / "hub"
    run_cli(capsys, "export", checkpoint_path, hub_path)
    assert "only averaged weights" in run_cli_expect_error(
        capsys, "export", hub_path, hub_path, "--weights", "raw"
    )
    (hub_path / "README.md").write_text("user content")
    run_cli(capsys, "export", checkpoint_path, hub_path, "--weights", "raw")
    torch.testing.assert_close(
        dcnn.load(hub_path).state_dict(), dcnn.load(checkpoint_path, "raw").state_dict()
    )
    assert (hub_path / "README.md").read_text() == "user content"

    foreign_hub_path = write_imagenet_hub_directory(tmp_path / "foreign")
    (tmp_path / "foreign.onnx").write_text("user content")
    (tmp_path / "foreign.pt2").write_text("user content")
    project_directories = []
    for index, value in enumerate((True, {"width": 2}, ["classes"])):
        project_directories.append(
            write_file(tmp_path / f"project{index}/config.json", json.dumps({"dcnn": value}).encode()).parent
        )
    original_contents = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for destination in (
        foreign_hub_path,
        tmp_path,
        checkpoint_path,
        tmp_path / "foreign.onnx",
        tmp_path / "foreign.pt2",
        *project_directories,
    ):
        for format in ("timm", "onnx", "pt2"):
            assert "Choose" in run_cli_expect_error(
                capsys, "export", checkpoint_path, destination, "--format", format
            )
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == original_contents


def test_export_with_different_logits_is_discarded(capsys, tmp_path, monkeypatch):
    checkpoint_path = write_random_checkpoint(tmp_path / "a.ckpt")
    run_cli(capsys, "export", checkpoint_path, tmp_path / "hub")
    original_contents = {file.name: file.read_bytes() for file in (tmp_path / "hub").iterdir()}
    original_save = hub_module.save_for_hf
    monkeypatch.setattr(
        hub_module,
        "save_for_hf",
        lambda _, *args, **kwargs: original_save(dcnn.load(checkpoint_path, "raw"), *args, **kwargs),
    )
    for name in ("hub", "new"):
        assert "logits differ" in run_cli_expect_error(capsys, "export", checkpoint_path, tmp_path / name)
    assert {file.name: file.read_bytes() for file in (tmp_path / "hub").iterdir()} == original_contents
    assert not list(tmp_path.glob("new/*"))


def test_predict_rejects_invalid_onnx_file(capsys, image_directory, tmp_path):
    (tmp_path / "a.onnx").write_text("no graph")
    assert "not an ONNX file" in run_cli_expect_error(capsys, "predict", tmp_path / "a.onnx", image_directory)


def test_timm_export_rejects_file_suffix(capsys, finished_run, tmp_path):
    assert "is a directory" in run_cli_expect_error(capsys, "export", finished_run, tmp_path / "model.pt")


LOAD_PT2_SCRIPT = """
import json, sys, torch
sys.modules["dcnn"] = sys.modules["timm"] = None
files = {"classes.json": "", "preprocessing.json": ""}
network = torch.export.load("model.pt2", extra_files=files).module()
images = torch.load("images.pt")
logits = torch.cat([network(batch) for batch in images.split([1, 5])])
metadata = [json.loads(files[name]) for name in ("classes.json", "preprocessing.json")]
print(json.dumps([logits.tolist(), *metadata]))
"""


@pytest.mark.slow
def test_pt2_export_runs_with_torch_alone_at_any_batch_size(capfd, finished_run, tmp_path):
    for _ in range(2):  # the second export replaces the first
        assert run_cli(capfd, "export", finished_run, tmp_path / "model.pt2").err == ""
    with zipfile.ZipFile(tmp_path / "model.pt2") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    for path in (sys.prefix, dcnn.__path__[0], str(finished_run.parents[1])):
        assert path.encode() not in content
    images = torch.randn(6, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    torch.save(images, tmp_path / "images.pt")
    output = subprocess.check_output([sys.executable, "-c", LOAD_PT2_SCRIPT], cwd=tmp_path)
    logits, classes, preprocessing = json.loads(output)
    network = dcnn.load(finished_run)
    torch.testing.assert_close(torch.tensor(logits), network(images), rtol=1e-4, atol=1e-4)
    assert (classes, preprocessing) == (CLASSES, network.preprocessing.to_dict())
    assert "can run code" in run_cli_expect_error(capfd, "evaluate", tmp_path / "model.pt2")


PLAIN_MODULE_SOURCE = """
import torch
from timm.models import register_model


class Net(torch.nn.Module):
    def __init__(self, num_classes, in_chans, branches=False):
        super().__init__()
        self.conv, self.branches = torch.nn.Conv2d(in_chans, num_classes, 3), branches

    def forward(self, images):
        features = self.conv(images)
        if self.branches and features.sum() > 0:
            features = -features
        return features.mean((2, 3)), features


@register_model
def plain_export_net(pretrained=False, num_classes=3, in_chans=3, branches=False, **kwargs):
    return Net(num_classes, in_chans, branches)
"""


@pytest.fixture(scope="module")
def plain_module_file(tmp_path_factory):
    """The imported source file of a registered plain nn.Module that returns a tuple."""
    file = write_file(
        tmp_path_factory.mktemp("plain") / "plain_export_module.py", PLAIN_MODULE_SOURCE.encode()
    )
    import_user_modules([str(file)])
    return file


@pytest.mark.parametrize(
    "name", ["hub", *(pytest.param(name, marks=pytest.mark.slow) for name in ("model.onnx", "model.pt2"))]
)
def test_plain_module_with_tuple_output_exports(capsys, plain_module_file, image_directory, tmp_path, name):
    checkpoint_path = write_random_checkpoint(
        tmp_path / "a.ckpt", name="plain_export_net", image_size=(16, 24)
    )
    log = run_cli(capsys, "export", checkpoint_path, tmp_path / name, "--imports", plain_module_file).err
    assert ("timm cannot load a plain nn.Module" in log) == (name == "hub")
    if name == "hub":
        with pytest.raises(KeyError):  # rather than random weights
            timm.create_model(f"local-dir:{tmp_path / name}", pretrained=True)
    if name != "model.pt2":
        expected, actual = (
            run_cli_json(capsys, "evaluate", path, "--data.path", image_directory)["loss"]
            for path in (checkpoint_path, tmp_path / name)
        )
        assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_untraceable_network_gets_user_error(capsys, plain_module_file, tmp_path):
    checkpoint_path = write_random_checkpoint(
        tmp_path / "a.ckpt", name="plain_export_net", args={"branches": True}
    )
    with pytest.raises(UserError, match=r"Cannot trace .* Use `format=timm`"):
        exporting.export(checkpoint_path, tmp_path / "model.pt2")
    assert list(tmp_path.iterdir()) == [checkpoint_path]


def test_unimported_model_error_names_imports_option(capsys, plain_module_file, tmp_path, monkeypatch):
    checkpoint = read_checkpoint(write_random_checkpoint(tmp_path / "a.ckpt", name="plain_export_net"))
    checkpoint.recipe["imports"] = [str(plain_module_file)]
    checkpoint.save(tmp_path / "a.ckpt")
    run_cli(capsys, "export", tmp_path / "a.ckpt", tmp_path / "hub")
    assert str(plain_module_file.parent) not in (tmp_path / "hub/config.json").read_text()
    monkeypatch.delitem(timm.models._registry._model_entrypoints, "plain_export_net")
    for model_name, module in (("a.ckpt", plain_module_file), ("hub", plain_module_file.name)):
        assert f"--imports {module}" in run_cli_expect_error(capsys, "evaluate", tmp_path / model_name)


@pytest.mark.parametrize("name", ["hub", pytest.param("model.pt2", marks=pytest.mark.slow)])
def test_failed_write_gets_user_error_and_leaves_no_file(capsys, tmp_path, name):
    checkpoint_path = write_random_checkpoint(tmp_path / "a.ckpt")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, original_limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .* Free some space"):
            exporting.export(checkpoint_path, tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [checkpoint_path]


def test_large_manifest_is_exported_as_separate_file(finished_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hub_module, "MAX_INLINE_MANIFEST_BYTES", 10)
        exporting.export(finished_run, tmp_path)
    assert "manifest" not in json.loads((tmp_path / "config.json").read_text())["dcnn"]
    assert open_model(tmp_path).load_manifest(None).split_sizes == {"train": 24, "val": 9}
    exporting.export(finished_run, tmp_path)
    assert not (tmp_path / hub_module.HUB_MANIFEST).exists()


def test_export_holds_no_run_records(finished_run, tmp_path):
    exporting.export(finished_run, tmp_path)
    metadata = json.loads((tmp_path / "config.json").read_text())["dcnn"]
    assert metadata.keys() == REQUIRED_METADATA_KEYS | {"manifest"}
    assert metadata["recipe"] == {"seed": 0, "data": {"dataset": None, "holdout": None}}
