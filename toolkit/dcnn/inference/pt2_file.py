"""A model as one `torch.export` archive, which loads with torch alone."""

import io
import json
import zipfile
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from dcnn.inference.graph import PRODUCER, make_trace_error, prepare_graph, suppress_exporter_warnings
from dcnn.inference.model import TrainedModel

_PRODUCER_FILE = "producer"


def write_pt2(model: TrainedModel, path: Path) -> None:
    """Write the program of `prepare_graph`, with each metadata key as the extra file KEY.json."""
    module, example, metadata = prepare_graph(model)
    try:
        with suppress_exporter_warnings():
            program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    except Exception as error:  # tracing runs the model's own code, and torch's errors have no common base
        raise make_trace_error(model, error) from error
    for submodule in program.graph_module.modules():
        for node in submodule.graph.nodes if isinstance(submodule, fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # holds local paths
    extra_files = {f"{key}.json": text for key, text in metadata.items()} | {_PRODUCER_FILE: PRODUCER}
    # Through a buffer, because torch aborts on a full disk, and names the archive's root after the file.
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=extra_files)
    path.write_bytes(buffer.getbuffer())


def read_pt2(path: Path) -> TrainedModel:
    """Open a file that this process has just written. `torch.export.load` unpickles, so it can run code."""
    extra_files = {_PRODUCER_FILE: ""}
    with suppress_exporter_warnings(), path.open("rb") as file:
        module = torch.export.load(file, extra_files=extra_files).module()
    del extra_files[_PRODUCER_FILE]
    metadata = {name.removesuffix(".json"): json.loads(text) for name, text in extra_files.items()}
    return TrainedModel.from_metadata(str(path), _ContiguousInput(module), metadata)


def is_pt2_export(path: Path) -> bool:
    """Return whether `write_pt2` wrote `path`."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read(f"archive/extra/{_PRODUCER_FILE}") == PRODUCER.encode()
    except (zipfile.BadZipFile, KeyError):
        return False


class _ContiguousInput(nn.Module):
    """Pass the memory format that the program was traced with, and that torchvision's transforms produce."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        return self.module(images.contiguous())
