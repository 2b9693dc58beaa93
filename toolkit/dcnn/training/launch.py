"""`fit` and `resume`: turn the arguments into a RunSpec, and run it on as many ranks as it needs."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dcnn.checkpoint import load_latest_checkpoint, read_checkpoint
from dcnn.distributed import DistributedContext
from dcnn.recipe.loading import load_recipe, resolve_recipe
from dcnn.recipe.schema import LENGTH_KEYS, Recipe, flatten
from dcnn.run_directory import RunDirectory
from dcnn.training.distributed import environment
from dcnn.training.distributed.spawn import run_local_ranks
from dcnn.training.job import FitResult, RunSpec
from dcnn.training.preemption import signals
from dcnn.training.reporting.attempt import record_rank_failure
from dcnn.training.reporting.log_file import use_default_logging
from dcnn.training.resumption import check_class_modules, check_resume_overrides

if TYPE_CHECKING:
    from lightning.pytorch import Callback


def fit(
    recipe: Recipe | str | Path,
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Sequence["Callback"] = (),
) -> FitResult:
    """Start the run in `out`, continue it, or return its result if it is finished.

    Args:
        recipe: A built-in name, a YAML file or a Recipe.
        out: The run directory; runs/RECIPE-seedN by default.
        overrides: Recipe keys, such as `{"optim.lr": 0.05}`.
        callbacks: Lightning callbacks. Every later attempt at the run must pass them again.
    """
    loaded_recipe = load_recipe(recipe, overrides)
    recipe_name = loaded_recipe.model.name if isinstance(recipe, Recipe) else str(recipe)
    directory = Path(out).expanduser() if out else get_default_run_directory(recipe_name, loaded_recipe)
    return _launch_run(RunSpec(loaded_recipe, directory, callbacks, loaded_recipe.list_required_imports()))


def resume(
    run: str | Path,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    *,
    callbacks: Sequence["Callback"] = (),
) -> FitResult:
    """Continue a run directory or a checkpoint.

    Args:
        run: A run directory, or a checkpoint. Any checkpoint but a run's last continues in a new directory,
            because it would overwrite the later ones.
        overrides: Recipe keys for the length and the hardware. Only the `imports` given here are imported.
        out: The new directory, which leaves `run` as it is.
        callbacks: The Lightning callbacks that earlier attempts got from Python.
    """
    source_path = Path(run).expanduser()
    if (
        parent_run := RunDirectory.from_checkpoint_file(source_path)
    ) and source_path.resolve() == parent_run.last:
        source_path = parent_run.path
    # The runner reads the checkpoint again under the lock, and warns then.
    latest = load_latest_checkpoint(RunDirectory(source_path), warn=False) if source_path.is_dir() else None
    checkpoint = latest[1] if latest else read_checkpoint(source_path)
    changes = flatten(overrides or {})
    # A new length replaces the old one, in whichever unit that was given.
    length_reset = dict.fromkeys(LENGTH_KEYS if LENGTH_KEYS & changes.keys() else ())
    recipe = resolve_recipe(checkpoint.recipe, length_reset, changes)
    check_resume_overrides(resolve_recipe(checkpoint.recipe), recipe, Path(run))
    imports = resolve_recipe({"imports": changes.get("imports")}).imports
    check_class_modules(recipe, imports, Path(run))
    branch_path = Path("runs", f"{recipe.model.name}-seed{recipe.seed}-from-step{checkpoint.step}")
    directory = Path(out).expanduser() if out else source_path if source_path.is_dir() else branch_path
    del checkpoint, latest
    spec = RunSpec(
        recipe,
        directory,
        callbacks,
        imports=imports,
        may_change_length=True,
        branch_source=None if source_path.resolve() == directory.resolve() else source_path,
    )
    return _launch_run(spec)


def get_default_run_directory(recipe_name: str, recipe: Recipe) -> Path:
    return Path("runs", f"{Path(recipe_name).stem}-seed{recipe.seed}")


def _launch_run(spec: RunSpec) -> FitResult:
    with signals.catch_stop_signals(), use_default_logging():
        settings, context = spec.recipe.trainer, DistributedContext.from_environment()
        environment.check_launch(settings, context)
        process_count = environment.get_process_count(settings) if context.launcher is None else 1
        environment.resolve_micro_batch_size(spec.recipe, context.world_size * process_count)
        if process_count == 1:
            from dcnn.training.runner import run_training  # imports Lightning, which a supervisor can skip

            return run_training(spec, context)
        start_time = time.time()
        try:
            return run_local_ranks(spec, process_count)
        except Exception as error:
            record_rank_failure(RunDirectory(spec.directory), error, start_time)
            raise
