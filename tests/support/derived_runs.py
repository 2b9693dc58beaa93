"""Run directories that are edited copies of one real run, so that tests need not train many."""

from dataclasses import asdict

from dcnn.checkpoint import read_checkpoint, save_checkpoint
from dcnn.recipe.loading import resolve_recipe
from dcnn.run_directory import RunDirectory


def derive_run(source_run, output_directory, top1=50.0, changes=None, edit=None):
    """Copy the run `source_run` with another final accuracy and recipe. `edit` may modify the checkpoint."""
    checkpoint = read_checkpoint(source_run)
    checkpoint.recipe = asdict(resolve_recipe(checkpoint.recipe, changes or {}))
    checkpoint.history[-1] |= {"val_top1_averaged": top1, "val_top1": top1 - 1}
    if edit:
        edit(checkpoint)
    save_checkpoint(RunDirectory(output_directory), checkpoint, is_best=False)
    return output_directory


def derive_seeds(source_run, path_prefix, accuracies, changes=None, edit=None):
    """Derive the runs PREFIX-seed0, PREFIX-seed1, ..., one for each accuracy."""
    return [
        derive_run(
            source_run,
            path_prefix.with_name(f"{path_prefix.name}-seed{seed}"),
            top1,
            {"seed": seed, **(changes or {})},
            edit,
        )
        for seed, top1 in enumerate(accuracies)
    ]


def drop_last_epoch(checkpoint):
    checkpoint.history.pop()
    checkpoint.step = int(checkpoint.history[-1]["step"])
