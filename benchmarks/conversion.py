"""Measure the accuracy of a pretrained ResNet-18 directly after `dcnn.convert`, before any training."""

import argparse
import copy
from collections.abc import Iterator

import timm
import torch
from timm.data import ImageNetInfo
from torch import Tensor, nn

from benchmarks.timing import format_table
from dcnn import DoubleConv2d, convert
from dcnn.data.loader import iter_center_crops
from dcnn.data.preprocessing import Preprocessing
from dcnn.data.splits import open_source_splits
from dcnn.recipe.data import DataSettings

HEADER = ["Model", "Top-1 of 1,000 classes", "Top-1 of the data's classes", "Outputs from new windows"]
CONVERT_KWARGS = {
    "Not converted": None,
    "`convert(model)`": {},
    '`convert(model, exclude=["conv1"])`': {"exclude": ["conv1"]},
    '`convert(model, exclude=["conv1"], margin=32)`': {"exclude": ["conv1"], "margin": 32},
}
BATCH_SIZE = 10


def measure_new_window_fraction(converted: nn.Module, original: nn.Module, images: Tensor) -> float:
    """Return the fraction of outputs that exceed the original filter's, averaged over converted layers."""
    fractions = []

    def compare_outputs(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        expected = original.get_submodule(name_by_layer[layer])(*inputs)
        fractions.append((output - expected > 1e-3 * expected.std()).float().mean().item())

    name_by_layer = {
        layer: name for name, layer in converted.named_modules() if isinstance(layer, DoubleConv2d)
    }
    handles = [layer.register_forward_hook(compare_outputs) for layer in name_by_layer]
    converted(images)
    for handle in handles:
        handle.remove()
    return sum(fractions) / len(fractions)


@torch.no_grad()
def iter_rows(path: str) -> Iterator[list[str]]:
    original = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    split = open_source_splits(DataSettings(path=path))["val"]
    class_indices = torch.tensor([ImageNetInfo().label_names().index(name) for name in split.classes])
    labels = torch.as_tensor(split.labels)
    preprocessing = Preprocessing.from_timm(original.pretrained_cfg)
    batches = list(iter_center_crops(split, preprocessing, range(len(split)), BATCH_SIZE, 0))
    for description, kwargs in CONVERT_KWARGS.items():
        model, new_window_fraction = original, ""
        if kwargs is not None:
            model = convert(copy.deepcopy(original), **kwargs)
            images = preprocessing.normalize(torch.stack([batch[0] for batch in batches[::5]]))
            new_window_fraction = f"{measure_new_window_fraction(model, original, images):.1%}"
        model.to(memory_format=torch.channels_last)
        logits = torch.cat([model(preprocessing.normalize(batch)) for batch in batches])
        is_correct = logits.argmax(1) == class_indices[labels], logits[:, class_indices].argmax(1) == labels
        yield [description, *(f"{mask.double().mean():.1%}" for mask in is_correct), new_window_fraction]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a directory whose val/ holds ImageNet classes under their synset names")
    print(format_table(HEADER, iter_rows(parser.parse_args().path)))
