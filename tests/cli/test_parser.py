"""From a command line to a command's arguments, and from its errors to messages."""

import errno
import logging
import sys
from collections.abc import Sequence

import pytest

from dcnn.cli import main as main_module
from dcnn.cli.main import main
from dcnn.cli.parser import CommandParser
from dcnn.errors import UserError
from dcnn.inference.options import LabeledData

NO_DATA = LabeledData()


def parse_command_line(command_line):
    """Return the arguments that a command with every kind of parameter receives."""

    def command(
        recipe: Sequence[str] = ("default",),
        *,
        out: str | None = None,
        count: int = 1,
        dry_run: bool = False,
        grid: list[str] | None = None,
        **overrides: str,
    ):
        """Return the arguments."""
        return {"recipe": recipe, "out": out, "count": count, "dry_run": dry_run, "grid": grid} | overrides

    return CommandParser("command", command).run(command_line.split())


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("", {"recipe": ("default",), "out": None, "count": 1, "dry_run": False, "grid": None}),
        ("--dry-run 010 1.10 --count=0", {"recipe": ["010", "1.10"], "dry_run": True, "count": 0}),
        ("--out 1.10", {"out": "1.10"}),
        ("--out null", {"out": "null"}),
        ("--grid seed=1,2 optim.lr=[3] a --grid=b=4", {"grid": ["seed=1,2", "optim.lr=[3]", "b=4"]}),
        ("--imports a.py b --imports c", {"imports": ["a.py", "c"], "recipe": ["b"]}),
        ("--model.compile --trainer.max-epochs 3", {"model.compile": "true", "trainer.max_epochs": "3"}),
        ("--model.class-weights.x-ray 2", {"model.class_weights.x-ray": "2"}),
    ],
)
def test_parser_accepts_every_form_of_option(command_line, expected):
    assert parse_command_line(command_line).items() >= expected.items()


@pytest.mark.parametrize("name", ["1.10", "010", "1e3", "no", "2024-01-05", "[1]", "a: b", "#1"])
def test_data_path_option_stays_the_typed_text(name):
    def command(model: str, *, data: LabeledData = NO_DATA):
        """Return the path."""
        return data.path

    assert CommandParser("command", command).run(["run", "--data.path", name]) == name


def test_imports_option_imports_before_the_command_runs(tmp_path, monkeypatch):
    def command(model: str):
        """Return a value of the user's module."""
        return sys.modules.pop("user_cli_module").VALUE

    (tmp_path / "user_cli_module.py").write_text("VALUE = 7")
    arguments = ["--imports", str(tmp_path / "user_cli_module.py"), "run"]
    assert CommandParser("command", command).run(arguments) == 7


@pytest.fixture
def run_failing_command(monkeypatch):
    def run(error, log_message=None):
        def command(model: str, *, out: str | None = None, overwrite: bool = False):
            """Raise `error`."""
            if log_message:
                logging.getLogger("dcnn.module").info(log_message)
            raise error

        monkeypatch.setattr(main_module, "_import_command", lambda name: command)
        return main(["export", "run"])

    return run


def test_error_names_parameters_as_flags(run_failing_command, capsys):
    message = "Set `data.out` or `overwrite=True`, not `size` or `dcnn list`. Add `imports=my net.py`."
    assert run_failing_command(UserError(message)) == 2
    assert capsys.readouterr().err == (
        "dcnn: Set --out or --overwrite, not `size` or `dcnn list`. Add --imports 'my net.py'.\n"
    )


def test_errors_and_log_records_escape_only_control_characters(run_failing_command, capsys):
    text = "a\x1b[2J\r\x9b\u202e\udcff\u00a0猫\nb"
    escaped = "a\\x1b[2J\\r\\x9b\\u202e\\udcff\u00a0猫\nb"
    handlers = list(logging.getLogger("dcnn").handlers)
    run_failing_command(UserError(text), log_message=text)
    assert capsys.readouterr().err == f"{escaped}\ndcnn: {escaped}\n"
    assert logging.getLogger("dcnn").handlers == handlers


def test_os_error_keeps_its_traceback_unless_the_user_can_fix_it(run_failing_command, capsys):
    assert run_failing_command(PermissionError(errno.EACCES, "Permission denied", "run")) == 2
    assert capsys.readouterr().err == "dcnn: [Errno 13] Permission denied: 'run'\n"
    assert run_failing_command(OSError(errno.ENOSPC, "No space left on device")) == 2
    with pytest.raises(OSError, match="Bad file descriptor"):
        run_failing_command(OSError(errno.EBADF, "Bad file descriptor"))
