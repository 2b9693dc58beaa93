import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dcnn.errors import UserError
from dcnn.experiments.grid import parse_grid, plan_sweep


def plan_runs(sources=("quickstart",), grid=(), overrides=None, **options):
    return plan_sweep(sources, parse_grid(grid), overrides or {}, Path("runs"), **options)


def list_run_names(runs):
    return [run.directory.name for run in runs]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("optim.lr=0.1, 1e-3", ["0.1", "1e-3"]),
        ("optim.milestones=[1,2],[3]", ["[1,2]", "[3]"]),
        ("model.convert=null,{meta_size: 4, pool_size: 2}", ["null", "{meta_size: 4, pool_size: 2}"]),
        ("data.path=007,'a,b',/x=y/z", ["007", "a,b", "/x=y/z"]),
        ("model.init=hf-hub:timm/resnet18", ["hf-hub:timm/resnet18"]),
    ],
)
def test_parse_grid_splits_only_at_top_level_commas(entry, expected):
    assert parse_grid([entry]) == {entry.partition("=")[0]: expected}


def test_plan_orders_runs_by_seed_and_names_them_by_what_differs():
    runs = plan_runs(
        ["quickstart", "mnist_dcnn"], ["optim.lr=0.1,0.2"], {"trainer.max_epochs": "2"}, seed_count=2
    )
    assert list_run_names(runs) == [
        f"{recipe}-lr={lr}-seed{seed}"
        for seed in (0, 1)
        for recipe in ("quickstart", "mnist_dcnn")
        for lr in (0.1, 0.2)
    ]
    recipe = runs[7].recipe
    assert (recipe.seed, recipe.optim.lr, recipe.data.dataset, recipe.trainer.max_epochs) == (
        1,
        0.2,
        "mnist",
        2,
    )


def test_plan_selects_by_index_without_a_seed_count():
    assert list_run_names(plan_runs(["mnist_dcnn", "quickstart"], index=5)) == ["quickstart-seed2"]


def test_plan_takes_seeds_from_override_or_grid():
    assert [run.recipe.seed for run in plan_runs(overrides={"seed": "5"}, seed_count=2)] == [5, 6]
    assert list_run_names(plan_runs(grid=["seed=7,3"])) == ["quickstart-seed7", "quickstart-seed3"]


def test_plan_keeps_ambiguous_keys_whole():
    (run,) = plan_runs(["cifar10_dcnn"], ["optim.decay=0.5", "averaging.decay=0.9", "model.name=cnn_cifar"])
    assert run.directory.name == "cifar10_dcnn-optim.decay=0.5-averaging.decay=0.9-model=cnn_cifar-seed0"


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.text("/._ $é;b", max_size=50).map("a{}a".format), min_size=2, max_size=2, unique=True))
def test_plan_gives_each_value_its_own_plain_directory(paths):
    runs = plan_sweep(["photos"], {"data.path": paths}, {}, Path("runs"))
    assert len({run.directory for run in runs}) == 2
    assert all(re.fullmatch(r"runs/[\w.=+-]{1,80}", str(run.directory), re.ASCII) for run in runs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": ["optim.lr"]}, "the form KEY=V1,V2"),
        ({"grid": ["optim.lr=1,,2"]}, "single commas"),
        ({"grid": ["optim.lr=1]: [2"]}, "unbalanced brackets"),
        ({"grid": ["optim.lr=1", "optim.lr=2"]}, "optim.lr twice"),
        ({"grid": ["optim.lr=0.1,-1"]}, "quickstart-lr=-1: optim.lr"),
        ({"grid": ["optim.rl=0.1"]}, "Did you mean optim.lr"),
        ({"grid": ["optim.lr=0.1,0.1"]}, "share the directory"),
        ({"grid": ["optim.lr=0.1"], "overrides": {"optim.lr": "1"}}, "both a fixed value and grid values"),
        ({"grid": ["seed=1,2"], "seed_count": 2}, "lists the values of seed"),
        ({"grid": ["seed=1,01"]}, "repeats a seed"),
        ({"seed_count": 0}, "at least 1"),
        ({"seed_count": 10**9}, "the limit is 10,000"),
        ({"seed_count": 2, "index": 2}, "indices 0 to 1"),
    ],
)
def test_plan_rejects_invalid_sweep(options, message):
    with pytest.raises(UserError, match=message):
        plan_runs(**options)


def test_grid_keys_ignore_case_except_in_class_arguments():
    assert list(parse_grid(["Optim.LR=1,2", "MODEL.Args.K=3"])) == ["optim.lr", "model.args.K"]
    assert [run.seed for run in plan_runs(grid=["Seed=3,7"])] == [3, 7]
