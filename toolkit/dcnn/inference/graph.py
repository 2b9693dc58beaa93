"""What the ONNX and PT2 exports share: the module to trace, its example input and its metadata."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from dcnn.errors import UserError
from dcnn.inference.model import TrainedModel, summarize_error
from dcnn.metrics import get_logits

PRODUCER = "dcnn export"


class LogitsModule(nn.Module):
    """Map float32 (N, C, H, W) images, normalized by a per-channel mean and std, to logits (N, classes)."""

    def __init__(self, network: nn.Module, offset: Tensor | None) -> None:
        super().__init__()
        self.network = network
        self.offset = None if offset is None else nn.Buffer(offset.contiguous())

    def forward(self, images: Tensor) -> Tensor:
        return get_logits(self.network(images if self.offset is None else images + self.offset))


def prepare_graph(model: TrainedModel) -> tuple[LogitsModule, Tensor, dict[str, str]]:
    """Return the module to trace, an example batch, and the metadata as JSON text by key.

    The module subtracts the remainder of a mean image itself, so that all graphs take the same input.
    """
    channel_preprocessing = replace(model.preprocessing, mean_image=None)
    example_input = torch.zeros(
        2, *channel_preprocessing.input_size
    )  # a batch size of 1 would be specialized
    offset = None
    if model.preprocessing.mean_image is not None:
        offset = model.preprocessing.normalize(example_input[:1]) - channel_preprocessing.normalize(
            example_input[:1]
        )
    metadata = replace(model, preprocessing=channel_preprocessing).to_metadata()
    json_by_key = {key: json.dumps(value) for key, value in metadata.items()}
    return LogitsModule(model.network, offset).eval(), example_input, json_by_key


@contextmanager
def suppress_exporter_warnings() -> Iterator[None]:
    """Silence torch's warnings about its own internals. The logits of the result are checked instead."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def make_trace_error(model: TrainedModel, error: BaseException) -> UserError:
    """Return the error for a network that `torch.export` cannot trace, such as one that branches on data."""
    return UserError(
        f"Cannot trace {model.source} with a dynamic batch size ({summarize_error(error)}). "
        "Use `format=timm`."
    )
