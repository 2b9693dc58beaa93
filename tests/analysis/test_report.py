import os
import shutil
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest
from selenium import webdriver

from dcnn.analysis.groups import group_runs
from dcnn.analysis.report import page
from dcnn.analysis.report.curves import compute_learning_rate_curve
from dcnn.analysis.report.page import write_report
from dcnn.analysis.run_record import read_run_record
from dcnn.checkpoint import read_checkpoint
from dcnn.inference.options import LabeledData
from dcnn.run_directory import RunDirectory
from tests.support.derived_runs import derive_run, derive_seeds, drop_last_epoch
from tests.support.images import write_class_directories
from tests.support.trained_models import (
    CLASSES,
    read_last_metrics,
    run_cli,
    run_cli_expect_error,
    run_cli_json,
    train_tiny_model,
    write_random_checkpoint,
)

MARKUP = '<img src=x onerror="alert(1)">$\\frac{猫$ {{7*7}}'


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def write_untrained_checkpoint(run, path, data_path, classes):
    """Write the run's recipe and history with other data and random weights, which misclassify often."""
    run_checkpoint, checkpoint = read_checkpoint(run), read_checkpoint(write_random_checkpoint(path, classes))
    run_checkpoint.recipe["data"]["path"] = str(data_path)
    checkpoint.recipe, checkpoint.history, checkpoint.training = (
        run_checkpoint.recipe,
        run_checkpoint.history,
        run_checkpoint.training,
    )
    checkpoint.save(path)
    return path


def test_report_has_every_section_and_no_external_links(capsys, finished_run, tmp_path):
    run_cli(capsys, "report", finished_run, "--out", tmp_path / "a.html")
    report = ParsedPage(tmp_path / "a.html")
    sections = (
        "Validation top-1",
        "Learning rate",
        "Images per second",
        "Confusion matrix",
        "meta filters",
        "Filter correlation",
    )
    assert all(section in report.text for section in sections)
    assert f"{read_last_metrics(finished_run)['val_top1_averaged']:.2f}%" in report.text
    assert "omitted" not in report.text
    assert "unfinished" not in report.text
    links = [attributes[key] for _, attributes in report.tags for key in ("src", "href") if key in attributes]
    assert all(link.startswith(("data:", "#")) for link in links)


def test_misclassifications_equal_those_of_predict(capsys, finished_run, image_directory, tmp_path):
    checkpoint_path = write_untrained_checkpoint(
        finished_run, tmp_path / "a.ckpt", image_directory, CLASSES[::-1]
    )
    results = run_cli_json(capsys, "predict", checkpoint_path, image_directory / "val", "--top_k", 1)
    outcomes = [
        (Path(result["path"]).parent.name, result["predictions"][0], result["path"]) for result in results
    ]
    counts = Counter((label, prediction["label"]) for label, prediction, _ in outcomes)
    expected = sorted((-p["probability"], path) for label, p, path in outcomes if p["label"] != label)

    errors = write_report([checkpoint_path], tmp_path / "a.html")[0].errors
    assert errors.confusion_matrix == [
        (row, [counts[row, column] for column in CLASSES[::-1]]) for row in CLASSES[::-1]
    ]
    assert expected
    assert [error.file for error in errors.most_confident] == [path for _, path in expected]

    sampled_errors = write_report([checkpoint_path], tmp_path / "a.html", max_images=5)[0].errors
    assert sampled_errors.most_confident
    assert {error.file for error in sampled_errors.most_confident} < {path for _, path in expected}
    assert "a random 5 of the 9 images" in ParsedPage(tmp_path / "a.html").text


def test_report_groups_seeds_and_keeps_unfinished_runs_apart(capsys, finished_run, tmp_path):
    derive_seeds(finished_run, tmp_path / "runs" / "a", [90, 92])
    derive_seeds(finished_run, tmp_path / "runs" / "b", [94, 98], {"data.mixup": 0.2})
    derive_run(finished_run, tmp_path / "runs" / "a-seed2", changes={"seed": 2}, edit=drop_last_epoch)
    run_cli(capsys, "report", tmp_path / "runs", "--out", tmp_path / "a.html", "--max_images", 0)
    text = ParsedPage(tmp_path / "a.html").text
    for expected in (
        "5 runs in 3 groups",
        "91.00 ± 1.41",
        "96.00 ± 2.83",
        "+5.00",
        "data.mixup=0.2",
        "a-seed2 unfinished",
    ):
        assert expected in text


@pytest.fixture(scope="module")
def holdout_run(tmp_path_factory):
    """A run on `data/train` that holds out half of the images and warms up for half of its epoch."""
    directory = tmp_path_factory.mktemp("holdout")
    data_path = write_class_directories(directory / "data", train=8, val=0) / "train"
    overrides = {
        "data.holdout": 0.5,
        "data.batch_size": 2,
        "optim.warmup_epochs": 0.5,
        "trainer.max_epochs": 1,
    }
    return train_tiny_model(
        directory / "run", data_path, **overrides, **{"optim.lr": 0.03, "trainer.logger": []}
    )


@pytest.mark.slow
def test_learning_rate_curve_shows_a_warmup_within_the_first_epoch(holdout_run, tmp_path):
    curve = compute_learning_rate_curve(*group_runs([read_run_record(holdout_run)]), "black")
    assert curve.values == pytest.approx([0.01, 0.02, 0.03, 0.03, 0.0225, 0.0075])
    # If the logged rates contradict the recipe, they are shown instead.
    edited_run = derive_run(holdout_run, tmp_path / "run", changes={"optim.lr": 1})
    assert compute_learning_rate_curve(
        *group_runs([read_run_record(edited_run)]), "black"
    ).values == pytest.approx([0.0075])


@pytest.mark.slow
def test_report_keeps_the_holdout_after_an_image_is_added(holdout_run, tmp_path):
    before = write_report([holdout_run], tmp_path / "a.html")[0].errors
    data_path = shutil.copytree(holdout_run.parent / "data" / "train", tmp_path / "moved")
    image_path = min((data_path / "class0").iterdir())
    shutil.copy(image_path, image_path.with_stem("!added"))
    after = write_report([holdout_run], tmp_path / "a.html", LabeledData(path=str(data_path)))[0].errors
    assert (after.evaluated_count, after.confusion_matrix) == (12, before.confusion_matrix)
    names = [[Path(error.file).parts[-2:] for error in errors.most_confident] for errors in (before, after)]
    assert names[0] == names[1] != []


@pytest.mark.parametrize(
    ("has_metrics", "expected"), [(True, "Validation top-1"), (False, "No epoch has ended")]
)
def test_report_without_checkpoint_shows_metrics(capsys, finished_run, tmp_path, has_metrics, expected):
    directory = RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))
    shutil.rmtree(directory.checkpoints)
    if not has_metrics:
        directory.metrics_file.unlink()
        directory.recipe_file.unlink()
    run_cli(capsys, "report", directory.path, "--out", tmp_path / "a.html")
    assert all(text in ParsedPage(tmp_path / "a.html").text for text in ("no checkpoint yet", expected))


def test_report_omits_misclassifications_if_the_data_has_moved(
    capsys, finished_run, image_directory, tmp_path
):
    run = derive_run(finished_run, tmp_path / "run", changes={"data.path": str(tmp_path / "missing")})
    report_path = tmp_path / "a.html"
    assert "Misclassifications are omitted" in run_cli(capsys, "report", run, "--out", report_path).err
    assert all(text in ParsedPage(report_path).text for text in ("no longer at", "Filter correlation"))
    run_cli(capsys, "report", run, "--out", report_path, "--data.path", image_directory)
    assert "Confusion matrix" in ParsedPage(report_path).text


def test_report_rejects_invalid_arguments(capsys, finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_GROUP_COUNT", 0)
    (tmp_path / "foreign.html").write_text("foreign")
    for arguments, message in [
        (("--out", tmp_path / "foreign.html"), "is not a report that dcnn wrote"),
        (("--out", tmp_path), "must end in .html"),
        ((tmp_path, "--out", tmp_path / "a.html"), "is not a run"),
        (("--max_images", -1), "0 or more"),
        (("--out", tmp_path / "a.html"), "shows at most 0"),
    ]:
        assert message in run_cli_expect_error(capsys, "report", finished_run, *arguments)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["foreign"]


@pytest.fixture
def browser(tmp_path):
    options = webdriver.ChromeOptions()
    disabled_features = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    for flag in (
        flags
        + [f"--disable-{feature}" for feature in disabled_features]
        + ["--no-sandbox"] * (os.geteuid() == 0)
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.mark.slow
@pytest.mark.browser
@pytest.mark.filterwarnings("error")
def test_browser_shows_1000_classes_and_markup_as_text(browser, finished_run, tmp_path):
    data_path = write_class_directories(tmp_path / "data", classes=1000, train=0, val=1, size=16)
    for directory in list(data_path.glob("val/*")):
        directory.rename(directory.with_name(f"{MARKUP} {directory.name} {'long' * 30}"))
    classes = sorted(directory.name for directory in data_path.glob("val/*"))
    checkpoint_path = write_untrained_checkpoint(
        finished_run, tmp_path / f"{MARKUP}.ckpt", data_path, classes
    )
    write_report([finished_run, checkpoint_path], tmp_path / "a.html")
    assert (tmp_path / "a.html").stat().st_size < 1_000_000

    browser.get((tmp_path / "a.html").as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")
    assert MARKUP in browser.find_element("css selector", "#group2 h2").text
    assert MARKUP in browser.find_element("css selector", "#group2 .pairs td").get_attribute("title")
    assert len(browser.find_elements("css selector", "#group2 .gallery img")) == 24
    assert len(browser.find_elements("css selector", "#group2 .matrix")) == 0
    assert len(browser.find_elements("css selector", "#group1 .matrix td")) == 9
    for width in (500, 1300):
        browser.set_window_size(width, 900)
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    assert browser.execute_script(
        "return [...document.querySelectorAll('.scroll')].every(e => e.scrollWidth <= e.clientWidth)"
    )
    assert browser.execute_script("return document.documentElement.scrollHeight") < 4500
