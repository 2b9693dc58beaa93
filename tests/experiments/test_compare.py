import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch
from scipy import stats

import dcnn
from dcnn.analysis.data_identity import DataIdentity
from dcnn.experiments.latex import escape_latex
from tests.support.derived_runs import derive_run, derive_seeds, drop_last_epoch
from tests.support.images import write_class_directories
from tests.support.trained_models import run_cli, run_cli_expect_error, run_cli_json, train_tiny_model

BASELINE_TOP1, VARIANT_TOP1 = [90.0, 91.5, 90.25], [92.0, 95.0, 93.5, 92.25]
SPECIAL_NAME = "=x_1 & 50% $\\frac{$"
CUSTOM_MODEL_SOURCE = """
import timm, torch

@timm.models.register_model
def compared_linear(**_):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 3))
"""


@pytest.fixture(scope="module")
def runs(finished_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("compare")
    derive_seeds(finished_run, directory / "1", BASELINE_TOP1)
    derive_seeds(finished_run, directory / SPECIAL_NAME, VARIANT_TOP1, {"data.mixup": 0.2})
    return directory


def test_compare_agrees_with_scipy(capsys, runs, finished_run):
    baseline, variant = run_cli_json(capsys, "compare", runs)["groups"]
    expected = stats.ttest_ind(VARIANT_TOP1, BASELINE_TOP1, equal_var=False)
    assert (baseline["name"], baseline["runs"], baseline["p_value"]) == ("1", 3, None)
    assert (variant["name"], variant["runs"], variant["differences"]) == (
        SPECIAL_NAME,
        4,
        {"data.mixup": 0.2},
    )
    assert (variant["top1_mean"], variant["top1_std"]) == pytest.approx(
        (np.mean(VARIANT_TOP1), stats.tstd(VARIANT_TOP1))
    )
    assert variant["p_value"] == pytest.approx(expected.pvalue)
    assert variant["difference_interval"] == pytest.approx(list(expected.confidence_interval()))
    assert variant["parameters"] == sum(
        parameter.numel() for parameter in dcnn.load(finished_run).parameters()
    )


def test_compare_takes_the_baseline_from_the_first_path_and_the_chosen_weights(capsys, runs):
    groups = run_cli_json(capsys, "compare", runs / f"{SPECIAL_NAME}-seed2", runs, "--weights", "raw")[
        "groups"
    ]
    assert [sorted(group["top1"]) for group in groups] == [
        sorted(x - 1 for x in xs) for xs in (VARIANT_TOP1, BASELINE_TOP1)
    ]


def test_names_stay_text_in_every_format(capsys, runs, tmp_path):
    assert f"{SPECIAL_NAME}     4" in run_cli(capsys, "compare", runs, "--plot", tmp_path / "a.svg").out
    assert SPECIAL_NAME.replace("&", "&amp;") in (tmp_path / "a.svg").read_text()
    _, row = csv.DictReader(io.StringIO(run_cli(capsys, "compare", runs, "--csv").out))
    assert (row["name"], row["data.mixup"], float(row["top1_mean"])) == (
        f"'{SPECIAL_NAME}",
        "0.2",
        np.mean(VARIANT_TOP1),
    )
    latex = run_cli(capsys, "compare", runs, "--latex").out
    assert r"=x\_1 \& 50\% \$\textbackslash{}frac\{\$ & 4 & " in latex
    assert r"& 93.19 $\pm$ 1.38 & $+2.60$ & $[+" in latex
    assert escape_latex("[a]\n\\input{b}") == r"{[}a]\textbackslash{}n\textbackslash{}input\{b\}"


def test_compare_excludes_unfinished_runs_and_repeated_seeds(capsys, runs, finished_run, tmp_path):
    unfinished_run = derive_run(finished_run, tmp_path / "1-seed3", changes={"seed": 3}, edit=drop_last_epoch)
    copied_run = shutil.copytree(runs / "1-seed0", tmp_path / "copy")
    comparison = run_cli_json(capsys, "compare", *sorted(runs.glob("1-*")), tmp_path)
    assert [group["top1"] for group in comparison["groups"]] == [BASELINE_TOP1]
    reasons = {entry["path"]: entry["reason"] for entry in comparison["excluded"]}
    assert reasons == {str(unfinished_run): "unfinished", str(copied_run): "repeats seed 0 of 1"}
    assert "No run is finished" in run_cli_expect_error(capsys, "compare", unfinished_run)
    assert "no test split" in run_cli_expect_error(capsys, "compare", copied_run, "--split", "test")


def test_runtime_keys_separate_groups_only_if_seeds_repeat(capsys, finished_run, tmp_path):
    first_run = derive_run(finished_run, tmp_path / "a")
    other_seed_run = derive_run(finished_run, tmp_path / "b", changes={"seed": 1, "trainer.devices": 2})
    same_seed_run = derive_run(finished_run, tmp_path / "c", changes={"trainer.devices": 2})
    assert [
        group["runs"] for group in run_cli_json(capsys, "compare", first_run, other_seed_run)["groups"]
    ] == [2]
    groups = run_cli_json(capsys, "compare", first_run, same_seed_run)["groups"]
    assert [group["differences"] for group in groups] == [{"trainer.devices": "auto"}, {"trainer.devices": 2}]


def test_compare_does_not_pool_a_run_that_followed_another_schedule(capsys, finished_run, tmp_path):
    derive_run(
        finished_run, tmp_path / "extended", changes={"seed": 1}, edit=lambda c: c.history[0].update(lr=0)
    )
    assert [group["runs"] for group in run_cli_json(capsys, "compare", finished_run, tmp_path)["groups"]] == [
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("seed", "changed", "expected"),
    [
        (0, [], True),
        (1, ["train pixels", "val pixels"], True),
        (0, ["train pixels", "val pixels"], False),
        (1, ["val pixels"], False),
    ],
)
def test_data_identity_falls_back_on_the_fingerprint(seed, changed, expected):
    fingerprint = {"train pixels": "a", "val pixels": "b", "val images": 5}
    other = DataIdentity(fingerprint=fingerprint | dict.fromkeys(changed, "c"), seed=seed)
    assert DataIdentity(fingerprint=fingerprint).has_same_images(other) == expected


def test_compare_marks_a_limited_evaluation_and_does_not_test_it(capsys, runs, finished_run, tmp_path):
    overrides = {"trainer.limit_val_batches": 1}
    derive_seeds(
        finished_run,
        tmp_path / "trial",
        [1, 3],
        overrides,
        lambda c: c.history[-1].update(limit_val_batches=1),
    )
    output = run_cli(capsys, "compare", runs, tmp_path).out
    assert output.splitlines()[3].split()[-6:] == ["2.00", "±", "1.41*†", "–", "–", "–"]
    assert "* Evaluated on part of the split only" in output


def test_compare_counts_a_custom_model_only_with_imports(capsys, finished_run, tmp_path):
    (tmp_path / "compared_model.py").write_text(CUSTOM_MODEL_SOURCE)

    def replace_model(checkpoint, feature_count=3 * 16 * 16):
        checkpoint.architecture.update(name="compared_linear", args={})
        checkpoint.state_dict = {"1.weight": torch.zeros(3, feature_count), "1.bias": torch.zeros(3)}

    run = derive_run(finished_run, tmp_path / "run", edit=replace_model)
    output = run_cli(capsys, "compare", run, "--json")
    assert "imports" in output.err
    assert json.loads(output.out)["groups"][0]["macs"] is None
    (group,) = run_cli_json(capsys, "compare", run, "--imports", tmp_path / "compared_model.py")["groups"]
    assert (group["parameters"], group["macs"]) == (3 * 16 * 16 * 3 + 3, 3 * 16 * 16 * 3)

    # A seed that was trained with another version of the module is neither pooled nor counted.
    edited_run = derive_run(finished_run, tmp_path / "edited", 1, {"seed": 1}, lambda c: replace_model(c, 5))
    groups = run_cli_json(capsys, "compare", run, edited_run)["groups"]
    assert [entry["parameters"] for entry in groups] == [group["parameters"], None]


@pytest.mark.slow
def test_compare_pools_holdouts_of_the_same_images_only(capsys, tmp_path):
    data_path = write_class_directories(tmp_path / "data", train=6, val=0)
    overrides = {"trainer.max_steps": 1, "data.holdout": 0.5, "trainer.logger": []}
    for seed in (0, 1, 2):
        if seed == 2:
            first_path, second_path = (
                min((data_path / "train" / name).iterdir()) for name in ("class0", "class1")
            )
            contents = first_path.read_bytes(), second_path.read_bytes()
            second_path.write_bytes(contents[0])
            first_path.write_bytes(contents[1])
        train_tiny_model(tmp_path / "runs" / f"a-seed{seed}", data_path / "train", seed=seed, **overrides)
    groups = run_cli_json(capsys, "compare", tmp_path / "runs")["groups"]
    assert [(group["seeds"], group["other_images"]) for group in groups] == [([0, 1], False), ([2], True)]
    assert groups[1]["difference"] is None
    assert "Each seed holds out its own" in run_cli(capsys, "compare", tmp_path / "runs").out
