"""Importing the user's code, and never importing what only a checkpoint names."""

import sys
from collections.abc import Callable

import pytest

from dcnn.errors import UserError
from dcnn.imports import import_user_modules, instantiate_class
from dcnn.recipe.loading import resolve_recipe

MODULE_SOURCE = """
from user_constants import OFFSET

class Shift:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, value):
        return value + self.amount + OFFSET
"""


@pytest.fixture
def module_file(tmp_path):
    (tmp_path / "user_constants.py").write_text("OFFSET = 100")
    (tmp_path / "user_shift.py").write_text(MODULE_SOURCE)
    yield tmp_path / "user_shift.py"
    for name in ("user_constants", "user_shift"):
        sys.modules.pop(name, None)


def test_file_is_imported_once_and_can_import_its_siblings(module_file):
    search_path = list(sys.path)
    import_user_modules([str(module_file)])
    module = sys.modules["user_shift"]
    import_user_modules([str(module_file), "user_shift"])
    assert sys.modules["user_shift"] is module
    assert sys.path == search_path
    spec = {"class_path": "user_shift.Shift", "init_args": {"amount": 10}}
    assert instantiate_class(spec, "data.transform", Callable)(1) == 111


def test_stored_recipe_imports_nothing(module_file, monkeypatch):
    monkeypatch.syspath_prepend(module_file.parent)
    spec = {"class_path": "user_shift.Shift", "init_args": {"amount": 1}}
    model = {"loss": spec, "args": {"nested": spec}}
    recipe = resolve_recipe({"imports": [str(module_file)], "model": model, "trainer": {"callbacks": [spec]}})
    assert recipe.model.args == {"nested": spec}
    with pytest.raises(UserError, match=f"`imports={module_file}`"):
        instantiate_class(recipe.model.loss, "model.loss", Callable, recipe.imports)
    assert "user_shift" not in sys.modules


@pytest.mark.parametrize(
    ("class_path", "init_args", "message"),
    [
        ("user_shift.Shfit", {}, r"Did you mean Shift\?"),
        ("user_shift.Shift", {"amount": 1, "scale": 2}, "unexpected keyword argument 'scale'"),
        ("os.getpid", {}, "not a subclass of Callable"),
        ("pathlib.Path", {}, "not a subclass of Callable"),
    ],
)
def test_instantiate_rejects_an_unsuitable_class(module_file, class_path, init_args, message):
    import_user_modules([str(module_file)])
    with pytest.raises(UserError, match=message):
        instantiate_class({"class_path": class_path, "init_args": init_args}, "model.loss", Callable)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.py", "the file does not exist"),
        ("user_shift", "give its path: `imports=user_shift.py`"),
        ("my directory/network", "neither a module name nor a path"),
        ("json.py", "the module name json belongs to"),
        ("network.v2.py", "cannot contain a dot"),
    ],
)
def test_import_rejects_an_unusable_source(module_file, monkeypatch, source, message):
    monkeypatch.chdir(module_file.parent)
    for name in ("json.py", "network.v2.py"):
        module_file.with_name(name).touch()
    with pytest.raises(UserError, match=message):
        import_user_modules([source])


def test_error_within_a_module_keeps_its_traceback(module_file, monkeypatch):
    module_file.with_name("user_constants.py").unlink()
    monkeypatch.syspath_prepend(module_file.parent)
    with pytest.raises(ModuleNotFoundError, match="user_constants"):
        import_user_modules(["user_shift"])
