"""No edit of a data set puts a trained-on image into a validation score.

The oracle knows nothing of manifests: it identifies the images that reach the network by their pixels.
"""

import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook

from dcnn.cli.main import main
from tests.support.runs import SIMPLE_MODEL_OVERRIDES, make_tiny_recipe

IMAGE_SIZE = 32
CLASSES = ("ant", "bee", "cat")
# The network gets each image's own pixels.
DATA_OVERRIDES = {
    "crop": "center",
    "crop_pct": 1,
    "mirror": False,
    "mixup": 0,
    "normalize": "none",
    "workers": 0,
}


class EditableDataset:
    """Class directories of distinct noise images, with or without a val/ directory."""

    def __init__(self, root, rng, splits):
        self.root, self.rng, self.splits, self.pixels = root, rng, splits, []
        for split in splits:
            for name in CLASSES:
                (root / split / name).mkdir(parents=True)
                for index in range(3 if split == "val" else 8):
                    self.write_new_image(root / split / name / f"{index}.png")

    def write_new_image(self, path):
        generator = np.random.default_rng(self.rng.getrandbits(32))
        self.pixels.append(generator.integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8))
        Image.fromarray(self.pixels[-1]).save(path)

    def identify_images(self, batch):
        """Return the indices of the images in a float NCHW batch. Probes of zeros match none."""
        known_images = torch.from_numpy(np.stack(self.pixels)).permute(0, 3, 1, 2).flatten(1) / 255
        return set((torch.cdist(batch.flatten(1).float(), known_images) < 1).nonzero()[:, 1].tolist())

    def choose_file(self, directory=None):
        return self.rng.choice(sorted((directory or self.root).rglob("*.png")))

    def choose_new_path(self, class_name=None):
        directory = self.root / self.rng.choice(self.splits) / (class_name or self.rng.choice(CLASSES))
        return directory / f"{self.rng.randrange(10)}_{self.rng.getrandbits(32)}.png"

    def swap_paths(self, first_path, second_path):
        if first_path != second_path:
            temporary_path = first_path.rename(self.root / "temporary")
            second_path.rename(first_path)
            temporary_path.rename(second_path)

    def apply_random_edit(self):
        file = self.choose_file()
        directory = file.parent
        edits = ["add", "remove", "replace", "move", "copy", "overwrite", "swap", "renumber", "relocate"]
        match edit := self.rng.choice([*edits * 3, "relabel", "swap_classes"]):
            case "add":
                self.write_new_image(self.choose_new_path())
            case "remove":
                file.unlink()
            case "replace":
                self.write_new_image(file)
            case "move" | "relabel":
                file.rename(self.choose_new_path(directory.name if edit == "move" else None))
            case "copy":
                shutil.copy(file, self.choose_new_path(directory.name))
            case "overwrite":
                self.choose_file(directory).write_bytes(file.read_bytes())
            case "swap":
                self.swap_paths(
                    file, self.choose_file(self.root / self.rng.choice(self.splits) / directory.name)
                )
            case "renumber":
                contents = [path.read_bytes() for path in sorted(directory.iterdir())]
                self.rng.shuffle(contents)
                shutil.rmtree(directory)
                directory.mkdir()
                for index, content in enumerate(contents):
                    (directory / f"{index}.png").write_bytes(content)
            case "relocate":
                self.root = self.root.rename(self.root.with_name(f"{self.root.name}_"))
            case "swap_classes":
                self.swap_paths(directory, directory.with_name(self.rng.choice(CLASSES)))
        return edit


def run_scenario(seed, directory):
    """Alternate random edits and commands. Return how often each command computed a score."""
    rng = random.Random(seed)
    dataset = EditableDataset(directory / "images", rng, ["train", "val"] if seed % 3 == 2 else [""])
    overrides = {
        "data": DATA_OVERRIDES,
        "data.batch_size": 4,
        "trainer.max_epochs": 1,
        "averaging.kind": "none",
    }
    overrides |= {"data.holdout": None if "val" in dataset.splits else 0.3}
    recipe_path = directory / "recipe.yaml"
    recipe_path.write_text(make_tiny_recipe(dataset.root, SIMPLE_MODEL_OVERRIDES | overrides).to_yaml())
    trained_indices, scored_indices, log, score_counts = set(), set(), [], Counter()

    def record_images(module, arguments):
        if hasattr(module, "pretrained_cfg") and arguments[0].device.type == "cpu":
            (trained_indices if module.training else scored_indices).update(
                dataset.identify_images(arguments[0])
            )

    run = directory / "run0"
    commands = ["resume", "evaluate", "evaluate", "report", "fine-tune"]
    with register_module_forward_pre_hook(record_images):
        for index, command in enumerate(["fit", *rng.sample(commands, 5), "resume", "evaluate"]):
            new_run, report_path = directory / f"run{index}", directory / f"{index}.html"
            arguments = {
                "fit": ["fit", recipe_path, "--out", run],
                "resume": ["resume", run, "--trainer.max_epochs", index + 1],
                "evaluate": ["evaluate", run, *rng.choice([[], ["--split", "val"]])],
                "report": ["report", run, "--out", report_path],
                "fine-tune": ["fit", recipe_path, "--model.init", run, "--seed", index, "--out", new_run],
            }[command]
            scored_indices.clear()
            exit_code = main([*map(str, arguments), "--data.path", str(dataset.root)])
            log.append(f"{command}: {exit_code}")
            assert exit_code in (0, 2), ", ".join(log)
            assert not trained_indices & scored_indices, ", ".join(log)
            score_counts[command] += bool(scored_indices)
            run = new_run if command == "fine-tune" and exit_code == 0 else run
            log.append(dataset.apply_random_edit())
    assert len(trained_indices) >= 12, ", ".join(log)
    return score_counts


@pytest.mark.slow
def test_random_edits_never_put_trained_image_into_score(tmp_path):
    seeds = range(4)
    score_counts = sum((run_scenario(seed, tmp_path / str(seed)) for seed in seeds), Counter())
    # Refusing every command would pass the checks above.
    for command in ("fit", "resume", "evaluate", "report", "fine-tune"):
        assert score_counts[command] >= len(seeds) / 2, score_counts
