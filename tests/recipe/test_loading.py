import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dcnn.errors import UserError
from dcnn.recipe.loading import load_recipe
from dcnn.recipe.schema import diff_recipes

BASE_YAML = """\
base: quickstart
optim:
  lr: 0.001
  schedule: step
  milestones: [2, 4]
trainer:
  precision: 16-mixed
"""


def create_alias_bomb(template):
    """Return 40 short lines, each of which doubles the value of the previous one."""
    lines = [f"a{level}: &a{level} {template.format(f'*a{level - 1}')}" for level in range(1, 40)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


def load_recipe_text(tmp_path, content, **overrides):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe(path, overrides)


def test_recipe_overrides_its_base_and_options_override_both(tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/mine.yml").write_text(
        "seed: 3\nmodel: {args: {width: 2, drop_rate: 0.1}}\noptim: {lr: 1}"
    )
    options = {"model.args.drop_rate": "0.3", "seed": "4"}
    recipe = load_recipe_text(tmp_path, "base: bases/mine.yml\noptim: {momentum: 0.5}\nseed: 5", **options)
    assert (recipe.seed, recipe.optim.lr, recipe.optim.momentum) == (4, 1, 0.5)
    assert recipe.model.args == {"width": 2, "drop_rate": 0.3}


@pytest.mark.parametrize(
    "content",
    [
        BASE_YAML.replace("\n", "\r\n"),
        BASE_YAML.encode("utf-8-sig"),
        BASE_YAML.encode("utf-16"),
        "# My run\n\n---\n" + BASE_YAML.replace("\n", "  \n\n"),
        BASE_YAML.upper(),
        BASE_YAML.replace("0.001", "1e-3"),
        BASE_YAML.replace("0.001", "'0.001'"),
        BASE_YAML.replace("[2, 4]", "2, 4"),
        BASE_YAML.replace("16-mixed", "16"),
        BASE_YAML.replace("trainer:\n  precision", "trainer.precision"),
        BASE_YAML + "averaging:\n",
        BASE_YAML + "  max_epochs: 006\n",
        BASE_YAML.replace("lr: 0.001", "<<: {lr: &rate 0.001}"),
    ],
)
def test_recipe_variant_equals_the_clean_recipe(tmp_path, content):
    assert load_recipe_text(tmp_path, content) == load_recipe_text(tmp_path, BASE_YAML)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BASE_YAML + "optim:\n  lr: 1", "line 8 .* optim appears twice"),
        (BASE_YAML.replace("  lr", "\tlr"), "line 3 .* a tab"),
        (BASE_YAML.replace("0.001", "0,001"), "optim.lr is 0,001, but must be a number"),
        (BASE_YAML.replace("0.001", ""), "optim.lr has no value"),
        (BASE_YAML.replace("0.001", ".nan"), "optim.lr is nan"),
        (BASE_YAML.replace("  lr", "lr").replace("  s", "s").replace("  m", "m"), "Did you mean optim.lr"),
        ("optim: sgd", "optim is a section"),
        ("base: recipe.yaml", "is its own base"),
        ("base: quikstart", "Did you mean quickstart"),
        ("base:\nseed: 1", "base in .* must appear once, with the name"),
        (BASE_YAML.replace("base: ", "base:\N{NO-BREAK SPACE}"), "no-break spaces"),
        ("", "holds no settings"),
        ("# caf\xe9\nseed: 1".encode("latin-1"), "not UTF-8"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("#" * 2**21, "over 1 MiB"),
        (BASE_YAML + "OPTIM.LR: 1", "optim.lr appears twice"),
        ("model: &a {args: {x: *a}}", "line 1 .* an alias refers to itself"),
        ("model: &a {<<: *a}", "an alias refers to itself"),
        (create_alias_bomb("[{0}, {0}]"), "more than 100,000 values"),
        (create_alias_bomb("{{<<: [{0}, {0}]}}"), "more than 100,000 values"),
        ("seed: " + "[" * 600, "nested too deeply"),
        ("model: {loss: {class_path: a.B, gamma: 2}}", "go under init_args"),
        ("model: {class_weights: {cat: heavy}}", "model.class_weights.cat is heavy, but must be a number"),
        ("trainer: {callbacks: [EarlyStopping]}", "must have the form module.Class"),
        ("{optim: {name: lamb}, trainer: {strategy: deepspeed}}", "flat slices"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_invalid_recipe_is_rejected_with_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load_recipe_text(tmp_path, content)


def test_null_removes_an_argument_or_a_limit():
    recipe = load_recipe("imagenet_dcnn", {"model.args.aux_logits": "null", "trainer.max_epochs": "None"})
    assert (recipe.model.args, recipe.trainer.max_epochs) == ({}, None)


@pytest.mark.parametrize("name", ["2024_01", "007", "1.10", "1e3", "no", "None", "2024-01-05", "12:30", "~x"])
def test_path_stays_the_typed_text(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert load_recipe("imagenet_dcnn", {"data.path": name}).data.path == str(tmp_path / name)
    recipe = load_recipe_text(tmp_path, f"data:\n  path: {name}\n  stage_to: {name}x\nmodel.freeze: [{name}]")
    assert (recipe.data.path, recipe.model.freeze) == (str(tmp_path / name), [name])
    assert load_recipe_text(tmp_path, recipe.to_yaml()) == recipe


@pytest.mark.parametrize("name", ["my images [old]", "a: b", "#1", "{a}", "[1]"])
def test_path_on_the_command_line_is_not_yaml(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert load_recipe("imagenet_dcnn", {"data.path": name}).data.path == str(tmp_path / name)


def test_model_source_becomes_absolute_only_if_it_is_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    model = load_recipe("quickstart", {"model.init": "run", "model.teacher": "resnet18.a1_in1k"}).model
    assert (model.init, model.teacher) == (str(tmp_path / "run"), "resnet18.a1_in1k")


def test_class_names_stay_the_typed_text(tmp_path):
    content = "model:\n  class_weights: {001.Albatross: 2, 007: 3, no: 1e-1}"
    recipe = load_recipe_text(tmp_path, content, **{"model.class_weights.St. Bernard": "4"})
    assert recipe.model.class_weights == {"001.Albatross": 2, "007": 3, "no": 0.1, "St. Bernard": 4}


def test_class_spec_merges_its_arguments_until_the_class_changes(tmp_path):
    content = "model:\n  loss: {class_path: a.Focal, init_args: {gamma: 2, tag: '1'}}"
    loss = load_recipe_text(tmp_path, content, **{"model.loss.init_args.gamma": "0.5"}).model.loss
    assert loss == {"class_path": "a.Focal", "init_args": {"gamma": 0.5, "tag": "1"}}
    for key in ("model.loss", "model.loss.class_path"):
        loss = load_recipe_text(tmp_path, content, **{key: "b.Hinge"}).model.loss
        assert loss == {"class_path": "b.Hinge", "init_args": {}}
    assert load_recipe_text(tmp_path, content, **{"model.loss": "BCE"}).model.loss == "bce"


def test_imports_accumulate_and_are_relative_to_their_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/base.yaml").write_text("imports: [network.py, losses.py]")
    content = "base: bases/base.yaml\nimports: package.module\ntrainer: {callbacks: [losses.A, other.B]}"
    recipe = load_recipe_text(tmp_path, content, imports=["moved/losses.py"])
    expected = [str(tmp_path / "bases/network.py"), "package.module", str(tmp_path / "moved/losses.py")]
    assert recipe.imports == expected
    assert recipe.list_required_imports() == [*expected, "other"]


def test_diff_recipes_ignores_runtime_keys():
    runtime_overrides = {
        "data.path": "/other",
        "data.workers": 3,
        "trainer.devices": 4,
        "trainer.strategy": "deepspeed",
    }
    changed_recipe = load_recipe("imagenet_dcnn", runtime_overrides | {"model.args.width": 2})
    assert diff_recipes(load_recipe("imagenet_dcnn"), changed_recipe) == {"model.args.width": (None, 2)}


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.floats(0, 10), st.integers(0, 2**32 - 1), st.sampled_from(["none", "mean"]), st.booleans())
def test_printed_recipe_round_trips(tmp_path_factory, lr, seed, kind, convert):
    overrides = {
        "optim.lr": lr,
        "seed": seed,
        "averaging.kind": kind,
        "model.convert": {} if convert else None,
    }
    recipe = load_recipe("quickstart", overrides)
    assert recipe.model.convert == ({} if convert else None)
    assert load_recipe_text(tmp_path_factory.getbasetemp(), recipe.to_yaml()) == recipe
