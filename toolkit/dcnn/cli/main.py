"""Runs the command that the arguments name, and converts its result or error to an exit status."""

import errno
import importlib
import inspect
import os
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Collection, Sequence

from dcnn.console import log_to_stderr, print_to_stderr
from dcnn.distributed import RankZeroExitedError
from dcnn.errors import UserError, format_suggestion

Command = Callable[..., int | None]

# Each value is "module.function" within this package. Modules are imported on use.
COMMANDS = {
    "fit": "training.fit",
    "resume": "training.resume",
    "check": "training.check",
    "sweep": "experiments.sweep",
    "status": "experiments.status",
    "compare": "experiments.compare",
    "evaluate": "inference.evaluate",
    "predict": "inference.predict",
    "pack": "data.pack",
    "export": "inference.export",
    "report": "analysis.report",
    "correlate": "analysis.correlate",
    "suggest": "analysis.suggest",
    "list": "training.list_recipes_and_models",
}
SUGGESTED_COMMANDS = {"train": "fit", "test": "evaluate", "eval": "evaluate"}
EXIT_USER_ERROR = 2
EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default the process's own, and return the exit status."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help"):
        print(_format_overview())
        return 0
    if name == "--version":
        print(importlib.import_module("importlib.metadata").version("dcnn"))
        return 0
    if name not in COMMANDS:
        hint = format_suggestion(SUGGESTED_COMMANDS.get(name, name), COMMANDS) or " `dcnn --help` lists them."
        return _report_error(f"There is no command {name}.{hint}")
    from dcnn.cli.parser import CommandParser

    parser = CommandParser(name, _import_command(name))
    try:
        with log_to_stderr(), warnings.catch_warnings():
            # Pillow warns of large images and odd metadata, once for each file.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            return parser.run(arguments) or 0
    except BrokenPipeError:
        # The reader, such as `head`, has closed stdout. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except RankZeroExitedError:
        return EXIT_USER_ERROR  # rank zero has printed the cause
    except UserError as error:
        return _report_error(format_flags(str(error), parser.option_names))
    except OSError as error:
        # A path or a full disk is the user's to fix. Any other OSError may be a bug and keeps its traceback.
        if error.filename is None and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return _report_error(str(error))
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


def format_flags(message: str, option_names: Collection[str]) -> str:
    """Rewrite `name` and `name=value` in `message` as flags, for each name in `option_names`."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in option_names:
            name = name.removeprefix("data.")  # `dcnn pack` has these keys without their section
        if name not in option_names:
            return match[0]
        return f"--{name}" if value in (None, "True") else f"--{name} {shlex.quote(value)}"

    return re.sub(r"`([\w.]+)(?:=([^`]+))?`", format_flag, message)


def _report_error(message: str) -> int:
    print_to_stderr(f"dcnn: {message}")
    return EXIT_USER_ERROR


def _import_command(name: str) -> Command:
    module_name, function_name = COMMANDS[name].split(".")
    return getattr(importlib.import_module(f"dcnn.cli.{module_name}"), function_name)


def _format_overview() -> str:
    summaries = {name: (inspect.getdoc(_import_command(name)) or "").splitlines()[0] for name in COMMANDS}
    lines = [f"  {name:<11}{summary}" for name, summary in summaries.items()]
    return "\n".join(["usage: dcnn COMMAND ...", "", *lines, "", "`dcnn COMMAND --help` lists its options."])
