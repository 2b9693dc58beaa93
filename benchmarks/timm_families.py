"""Run one small model from each of many timm families through fit, evaluate and export."""

import argparse
import contextlib
import io
import json
import math
import sys
import tempfile
from pathlib import Path

import timm
import yaml

from benchmarks.timing import format_table
from dcnn.cli.main import main as run_command
from tests.support.images import write_class_directories

# The smallest model of each family, with an image size that it accepts.
IMAGE_SIZES = {
    "test_resnet": 32,
    "test_byobnet": 32,
    "test_convnext": 32,
    "test_efficientnet": 32,
    "test_mambaout": 32,
    "test_nfnet": 32,
    "test_vit": 32,
    "mobilenetv3_small_050": 32,
    "regnetx_002": 32,
    "dla46_c": 32,
    "ghostnet_050": 32,
    "hardcorenas_a": 32,
    "repghostnet_050": 32,
    "rexnet_100": 32,
    "starnet_s050": 32,
    "fasternet_t0": 32,
    "edgenext_xx_small": 64,
    "mobilevit_xxs": 64,
    "efficientvit_b0": 64,
    "efficientvit_m0": 224,
    "efficientformerv2_s0": 64,
    "pvt_v2_b0": 64,
    "xcit_nano_12_p16_224": 32,
    "deit_tiny_distilled_patch16_224": 32,
    "pit_ti_224": 32,
    "convit_tiny": 32,
    "coat_lite_tiny": 32,
    "repvit_m0_9": 32,
    "fastvit_t8": 32,
    "hgnetv2_b0": 32,
    "swiftformer_xs": 32,
    "inception_next_atto": 32,
}


def capture_command_output(*arguments: object) -> str:
    """Run a dcnn command in this process and return its stdout. A failure raises with its last messages."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = run_command(list(map(str, arguments)))
    if status:
        raise RuntimeError(f"dcnn {arguments[0]} exited with status {status}: {stderr.getvalue()[-400:]}")
    return stdout.getvalue()


def check_model(name: str, image_size: int, image_directory: Path, output_directory: Path) -> None:
    """Train `name` for two steps, export it, and require the same loss from the run and from the export."""
    recipe = {
        "model": {"name": name},
        "data": {"path": str(image_directory), "image_size": image_size, "batch_size": 4, "workers": 0},
        "optim": {"name": "adamw", "lr": 1e-4},
        "averaging": {"recalibration_batches": 1},
        "trainer": {"max_steps": 2, "devices": 1, "logger": []},
    }
    recipe_path, run_path, export_path = (
        output_directory / entry for entry in ("recipe.yaml", "run", "export")
    )
    recipe_path.write_text(yaml.safe_dump(recipe))
    capture_command_output("fit", recipe_path, "--out", run_path)
    capture_command_output("export", run_path, export_path)
    run_loss, export_loss = (
        json.loads(capture_command_output("evaluate", model_path, "--data.path", image_directory, "--json"))[
            "loss"
        ]
        for model_path in (run_path, export_path)
    )
    if not math.isclose(run_loss, export_loss, rel_tol=1e-3):
        raise RuntimeError(f"The run's loss is {run_loss}, but the export's is {export_loss}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=IMAGE_SIZES, help="timm models; by default all listed")
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        image_directory = write_class_directories(Path(directory, "images"), classes=2, train=4, val=2)
        for name in parser.parse_args().names:
            try:
                with tempfile.TemporaryDirectory(dir=directory) as output_directory:
                    check_model(name, IMAGE_SIZES.get(name, 224), image_directory, Path(output_directory))
                result = "passed"
            except Exception as error:  # One family's failure must not hide the results of the others.
                result = repr(error)
            rows.append([timm.model_entrypoint(name).__module__.rpartition(".")[2], f"`{name}`", result])
            print(*rows[-1], file=sys.stderr)
    print(format_table(["Family", "Model", "Result"], rows))
    sys.exit(any(result != "passed" for *_, result in rows))


if __name__ == "__main__":
    main()
