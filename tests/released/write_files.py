"""Write the files in `0.1.0/`. It runs only with release 0.1.0 (commit a5e64c0) on the Python path.

It is kept as the record of how they were made. Never regenerate them with a later version: add a directory.

    PYTHONPATH=CHECKOUT/toolkit:CHECKOUT python write_files.py OUTPUT_DIRECTORY
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from lightning.pytorch import Callback
from PIL import Image
from safetensors.torch import save_file
from tests.generated import write_class_folders

from dcnn.checkpoint import Checkpoint, read_checkpoint
from dcnn.cli.main import main
from dcnn.recipe.loading import resolve_recipe
from dcnn.training import fit, resume

NEUTRAL_DATA_PATH = "/data/images"
STOP_STEP = 5  # 18 training images give 3 steps per epoch
RECIPE = {
    "seed": 3,
    "model": {"name": "dcnn_mnist", "args": {"hidden": 8, "drop_rate": 0}},
    "data": {"holdout": 0.25, "image_size": 16, "batch_size": 6, "workers": 0, "mixup": 0.2},
    "optim": {"lr": 0.02, "warmup_epochs": 0.5},
    "trainer": {"max_epochs": 3, "accelerator": "cpu", "logger": []},
}


class StopCallback(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == STOP_STEP:
            os.kill(os.getpid(), signal.SIGTERM)


def run_cli(*arguments):
    with redirect_stdout(StringIO()) as output:
        assert main(list(map(str, arguments))) == 0
    return output.getvalue()


def write_files(output_directory, scratch_directory):
    images, run = output_directory / "images", output_directory / "run"
    shutil.move(write_class_folders(scratch_directory, train=8, val=0, size=20) / "train", images)
    Image.open(images / "class1/7.jpg").save(images / "class1/7.png")  # A pack stores this one raw.
    (images / "class1/7.jpg").unlink()

    fit(resolve_recipe(RECIPE, {"data.path": str(images)}), run, callbacks=[StopCallback()])
    run_cli("pack", images, output_directory / "pack")
    run_cli("export", run, output_directory / "hub")
    run_cli("export", run, output_directory / "model.onnx")
    finished_run = shutil.copytree(run, scratch_directory / "finished")
    resume(finished_run)
    finished = read_checkpoint(finished_run)
    save_file(
        {key: value.contiguous() for key, value in finished.state_dict.items()},
        output_directory / "final_weights.safetensors",
    )
    expected = {
        "evaluate": json.loads(run_cli("evaluate", run, "--json")),
        "predict": json.loads(run_cli("predict", run, images / "class2/0.jpg", "--json"))[0]["predictions"],
        "final_history": finished.history,
    }
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")

    for path in run.glob("checkpoints/*.ckpt"):
        checkpoint = Checkpoint.read(path)
        checkpoint.recipe["data"]["path"] = NEUTRAL_DATA_PATH
        checkpoint.save(path)
    recipe_file = run / "recipe.yaml"
    recipe_file.write_text(recipe_file.read_text().replace(str(images), NEUTRAL_DATA_PATH))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(sys.argv[1]).mkdir()
        write_files(Path(sys.argv[1]).resolve(), Path(scratch))
