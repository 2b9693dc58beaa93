"""The commands `fit`, `resume`, `check` and `list`."""

import os
import shlex
from typing import TYPE_CHECKING, Any

from dcnn.console import print_to_stderr

if TYPE_CHECKING:
    from dcnn.training.job import FitResult

IMAGE_CHECK_TIMEOUT_SECONDS = 15


def fit(recipe: str, *, out: str | None = None, print_config: bool = False, **overrides: Any) -> int:
    """Train a model, or continue the run that the same command began.

    Args:
        recipe: A built-in name, or a YAML file.
        out: The run directory; runs/RECIPE-seedN by default.
        print_config: Print the resolved recipe and stop.
    """
    from dcnn.training.preemption import signals

    with signals.catch_stop_signals():
        from dcnn.recipe.loading import load_recipe

        settings = load_recipe(recipe, overrides)
        if print_config:
            print(settings.to_yaml(), end="")
            return 0
        from dcnn.training import launch

        result = launch.fit(settings, out or launch.get_default_run_directory(recipe, settings))
        return _print_result(result, settings.list_required_imports())


def resume(run: str, *, out: str | None = None, **overrides: Any) -> int:
    """Continue a run, on other hardware or for longer if asked.

    Args:
        run: A run directory or a checkpoint.
        out: Continue in this new directory, and leave the old one as it is.
    """
    from dcnn.training.preemption import signals

    with signals.catch_stop_signals():
        from dcnn.training import launch

        return _print_result(launch.resume(run, overrides, out), overrides.get("imports") or [])


def check(recipe: str, *, out: str | None = None, all_images: bool = False, **overrides: Any) -> None:
    """Find in a minute what would fail after hours in the queue.

    Give it the options of the `dcnn fit` line, and the job's --trainer.devices and --trainer.num_nodes.

    Args:
        recipe: A built-in name, or a YAML file.
        out: The run directory; runs/RECIPE-seedN by default.
        all_images: Read every image, however long that takes, and not only as many as 15 seconds allow.
    """
    from pathlib import Path

    from dcnn.recipe.loading import load_recipe

    settings = load_recipe(recipe, overrides)

    from dcnn.training.launch import get_default_run_directory
    from dcnn.training.preflight import run_preflight

    directory = Path(out).expanduser() if out else get_default_run_directory(recipe, settings)
    for line in run_preflight(settings, directory, None if all_images else IMAGE_CHECK_TIMEOUT_SECONDS):
        print(line, flush=True)
    print("Ready.")


def list_recipes_and_models() -> None:
    """Show the built-in recipes and models."""
    from dcnn.recipe.files import list_builtin_recipes, read_recipe_summary

    recipes = list_builtin_recipes()
    width = max(map(len, recipes))
    print("Recipes")
    for name, path in recipes.items():
        print(f"  {name:<{width}}  {read_recipe_summary(path)}", flush=True)

    from dcnn.models import list_model_names

    print("\nModels (any other timm model trains too)")
    for name in list_model_names():
        print(f"  {name}")


def _print_result(result: "FitResult", imports: list[str]) -> int:
    """Print the result on rank 0, and return the exit status: 0 if finished, 75 if stopped."""
    if result.is_global_zero and result.finished:
        cause = ", when a callback stopped it" if result.stopped_early else ""
        print(f"{result.directory} is finished after {result.step:,} steps{cause}.")
        for line in result.format_metrics():
            print(line)
    elif result.is_global_zero:
        options = [token for module in imports for token in ("--imports", module)]
        command = shlex.join(["dcnn", "resume", str(result.directory), *options])
        print_to_stderr(
            f"Stopped at step {result.step:,}. Continue with {command if result.step else 'the same command'}"
        )
    return 0 if result.finished else os.EX_TEMPFAIL
