"""Which checkpoint an attempt continues from, and whether it may."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from dcnn.checkpoint import Checkpoint, load_latest_checkpoint, read_checkpoint
from dcnn.errors import UserError
from dcnn.imports import get_module_name, make_missing_import_error
from dcnn.recipe.loading import resolve_recipe
from dcnn.recipe.schema import LENGTH_KEYS, Recipe, diff_recipes
from dcnn.run_directory import RunDirectory
from dcnn.training.job import RunSpec

# A checkpoint may name their classes without the user's consent, because no constructor runs its arguments.
TRUSTED_CLASS_MODULES = frozenset(["lightning.pytorch.callbacks", "timm.loss", "torch.nn"])


def load_resume_checkpoint(spec: RunSpec, directory: RunDirectory) -> Checkpoint | None:
    """Return the checkpoint that `spec` continues, with the recipe of `spec`, or None for a new run.

    The caller must hold the directory's lock.
    """
    latest = load_latest_checkpoint(directory)
    if latest and latest[0] != directory.last and directory.last.exists():
        directory.rename_corrupt_checkpoint()
    checkpoint = latest[1] if latest else None
    if spec.branch_source:
        checkpoint = _load_branch_checkpoint(spec, spec.branch_source, checkpoint)
    return apply_recipe(spec, checkpoint) if checkpoint else None


def apply_recipe(spec: RunSpec, checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with the recipe of `spec`, or raise a UserError if that is another experiment."""
    changes = diff_recipes(resolve_recipe(checkpoint.recipe), spec.recipe)
    is_length_change = changes.keys() <= LENGTH_KEYS
    if changes and not (is_length_change and spec.may_change_length):
        resume_hint = f", or change its length with: dcnn resume {spec.directory} --trainer.max_epochs N"
        raise UserError(
            f"{spec.directory} holds a run with other settings: {describe_changes(changes)}.\n"
            f"Choose another `out`{resume_hint if is_length_change else '.'}"
        )
    if changes and checkpoint.stopped_early:
        raise UserError(
            f"A callback finished {spec.directory} at step {checkpoint.step:,}, so its length cannot change. "
            "To train on from its weights, start a new run with it as model.init."
        )
    updated = replace(checkpoint, recipe=asdict(spec.recipe))
    # A run's last step closes a row of metrics, which a stop in the middle of an epoch did not.
    has_row = bool(updated.history) and updated.history[-1]["step"] == updated.step
    if updated.total_steps < updated.step + (not has_row):
        raise UserError(
            f"Cannot resume {spec.directory}: the recipe gives {updated.total_steps:,} total steps, but the "
            f"checkpoint is at step {updated.step:,}. Increase trainer.max_epochs or trainer.max_steps."
        )
    return updated


def check_resume_overrides(stored_recipe: Recipe, recipe: Recipe, source_path: Path) -> None:
    """Raise a UserError if `recipe` differs from `stored_recipe` in more than length and runtime keys."""
    changes = {
        key: values for key, values in diff_recipes(stored_recipe, recipe).items() if key not in LENGTH_KEYS
    }
    if changes:
        raise UserError(
            f"A resumed run keeps its settings, but {describe_changes(changes)}.\n"
            "To train on from its weights with other settings, use: dcnn fit RECIPE --model.init "
            f"{source_path}"
        )


def check_class_modules(recipe: Recipe, imports: Sequence[str], source_path: Path) -> None:
    """Raise a UserError if a checkpoint's `recipe` names a class from a module that `imports` lacks.

    That a module is imported already is not enough, since some library classes evaluate their arguments.
    """
    allowed_modules = TRUSTED_CLASS_MODULES.union(map(get_module_name, imports))
    if not allowed_modules.issuperset(recipe.list_class_modules()):
        missing_imports = [
            entry for entry in recipe.list_required_imports() if get_module_name(entry) not in allowed_modules
        ]
        raise make_missing_import_error(f"A class that {source_path} uses", [*imports, *missing_imports])


def check_required_callbacks(spec: RunSpec, checkpoint: Checkpoint, passed_keys: list[str]) -> None:
    """Raise a UserError if an earlier attempt had a Python callback whose key `passed_keys` lacks."""
    missing_keys = Counter(checkpoint.training.get("required_callbacks", [])) - Counter(passed_keys)
    if missing_keys:
        raise UserError(
            f"{spec.branch_source or spec.directory} was trained from Python with the callback "
            f"{', '.join(missing_keys)}, and could give another result without it.\n"
            "Continue it with dcnn.training.resume(run, callbacks=[...])."
        )


def describe_changes(changes: Mapping[str, tuple[object, object]]) -> str:
    return "; ".join(f"{key} was {old} and is now {new}" for key, (old, new) in changes.items())


def _load_branch_checkpoint(spec: RunSpec, source_path: Path, existing: Checkpoint | None) -> Checkpoint:
    """Return the checkpoint `source_path`, or the `existing` one if an earlier attempt started from it."""
    # A run directory moves on, so only a file is identified by its step.
    source_checkpoint = read_checkpoint(source_path) if source_path.is_file() or existing is None else None
    origin = {
        "path": str(source_path.resolve()),
        "step": source_checkpoint.step if source_checkpoint and source_path.is_file() else None,
    }
    if existing:
        # Format 1 records no origin, so there only a checkpoint of the run itself is known to be wrong.
        is_own_file = source_path.resolve().is_relative_to(spec.directory.resolve())
        if existing.training.get("origin", None if existing.manifest or is_own_file else origin) != origin:
            raise UserError(
                f"{spec.directory} holds a run at step {existing.step:,}, which continuing "
                f"{source_path} there "
                f"would overwrite.\nChoose another `out`, or continue that run: dcnn resume {spec.directory}"
            )
    checkpoint = existing or source_checkpoint
    assert checkpoint is not None
    return replace(checkpoint, training=checkpoint.training | {"origin": origin})
