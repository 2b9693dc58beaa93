"""A model as one ONNX file with a dynamic batch size, its class names and its preprocessing."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from dcnn.errors import UserError, import_extra
from dcnn.inference.graph import PRODUCER, make_trace_error, prepare_graph, suppress_exporter_warnings
from dcnn.inference.model import TrainedModel

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

MAX_ONNX_BYTES = 2**31 - 2**24  # Protobuf's limit, less 16 MiB for the graph


def write_onnx(model: TrainedModel, path: Path) -> None:
    """Write a graph that maps `images`, normalized by the mean and std in its metadata, to `logits`."""
    onnx = import_extra("onnx", "onnx")
    import_extra("onnxscript", "onnx")
    module, example_input, metadata = prepare_graph(model)
    weight_bytes = sum(tensor.nbytes for tensor in module.state_dict().values())
    if weight_bytes + sum(map(len, metadata.values())) > MAX_ONNX_BYTES:
        raise UserError(f"{model.source} exceeds the 2 GB limit of an ONNX file. Use `format=timm`.")
    try:
        with suppress_exporter_warnings():
            program = torch.onnx.export(
                module,
                (example_input,),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise make_trace_error(model, error.__cause__ or error) from error
    assert program is not None
    proto = program.model_proto
    proto.producer_name = PRODUCER
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, which hold local paths
    onnx.helper.set_model_props(proto, metadata)
    path.write_bytes(proto.SerializeToString())


def read_onnx(path: Path) -> TrainedModel:
    """Open an exported file, to be run by onnxruntime on the CPU."""
    onnxruntime = import_extra("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base class
        raise UserError(
            f"{path} is missing, corrupt or not an ONNX file. Check the path, or export it again."
        ) from error
    model_meta = session.get_modelmeta()
    if model_meta.producer_name != PRODUCER:
        raise UserError(
            f"{path} was not written by `dcnn export`, so its classes and preprocessing are unknown."
        )
    metadata = {key: json.loads(value) for key, value in model_meta.custom_metadata_map.items()}
    return TrainedModel.from_metadata(str(path), _OnnxModule(session), metadata)


class _OnnxModule(nn.Module):
    def __init__(self, session: "InferenceSession") -> None:
        super().__init__()
        self.session = session

    def forward(self, images: Tensor) -> Tensor:
        if list(images.shape[1:]) != (expected_shape := self.session.get_inputs()[0].shape[1:]):
            raise ValueError(
                f"The graph takes images of shape {expected_shape}, not {list(images.shape[1:])}."
            )
        return torch.from_numpy(self.session.run(None, {"images": images.cpu().contiguous().numpy()})[0])
