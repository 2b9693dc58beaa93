"""The base class of dcnn's models, with timm's interface, and helpers that build its backbone."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import ClassifierHead, get_device_dtype
from timm.models import checkpoint
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from dcnn.errors import UserError
from dcnn.layers.auxiliary import AuxiliaryHead, AuxiliaryHeads
from dcnn.layers.block import BlockConfig
from dcnn.layers.max_pool import MaxPool
from dcnn.layers.memory_format import ChannelsLast
from dcnn.layers.notation import LayerSpec


class BackboneBuilder:
    """Collects named layers in order, and tracks the channel count and the cumulative stride."""

    def __init__(self, in_chans: int, block_config: BlockConfig) -> None:
        self.in_chans, self.block_config = in_chans, block_config
        self.out_channels, self.reduction = in_chans, 1
        self.layers: OrderedDict[str, nn.Module] = OrderedDict()
        self.out_channels_by_layer: dict[str, int] = {}
        self.feature_info: list[dict[str, Any]] = []

    def add_layer(
        self, name: str, layer: nn.Module, out_channels: int | None = None, stride: int = 1
    ) -> None:
        self.layers[name] = layer
        self.out_channels = self.out_channels_by_layer[name] = out_channels or self.out_channels
        self.reduction *= stride

    def add_block(self, name: str, spec: LayerSpec, stride: int = 1) -> None:
        # MaxoutConv2d and RotationConv2d have no stride argument.
        conv_kwargs = {"stride": stride} if stride > 1 else {}
        block = self.block_config.create_block(self.out_channels, spec, **conv_kwargs)
        self.add_layer(name, block, spec.out_channels, stride)

    def end_stage(self) -> None:
        """Register the last layer's output as one of timm's feature levels."""
        module_name = f"features.{next(reversed(self.layers))}"
        self.feature_info.append(
            {"num_chs": self.out_channels, "reduction": self.reduction, "module": module_name}
        )


class SequentialClassifier(nn.Module):
    """A classifier with timm's interface.

    With auxiliary heads, `forward` returns (logits, *auxiliary_logits) in training mode, unless scripted.

    Attributes:
        features: The backbone's layers.
        head: Global pooling, dropout and the linear classifier.
        aux: Auxiliary classifiers, keyed by the name of their input layer.
    """

    def __init__(
        self,
        backbone: BackboneBuilder,
        num_classes: int,
        global_pool: str,
        drop_rate: float,
        aux_input_layers: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.in_chans, self.num_classes, self.drop_rate = backbone.in_chans, num_classes, drop_rate
        self.grad_checkpointing = False
        self.feature_info = backbone.feature_info
        names = [f"features.{name}" for name in backbone.layers]
        self.stage_ends = [names.index(level["module"]) for level in self.feature_info]

        self.features = nn.Sequential(backbone.layers)
        self.head = ClassifierHead(
            backbone.out_channels, num_classes, global_pool, drop_rate, **backbone.block_config.factory_kwargs
        )
        self.aux = AuxiliaryHeads(
            {
                name: AuxiliaryHead(backbone.out_channels_by_layer[name], num_classes, backbone.block_config)
                for name in aux_input_layers
            }
        )
        self.num_features, self.head_hidden_size = backbone.out_channels, self.head.num_features

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips the branch only in this form.
            if self.training and len(self.aux):
                return self._forward_with_auxiliary(x)  # type: ignore[return-value]
        return self.forward_head(self.forward_features(x))

    def forward_features(self, x: Tensor) -> Tensor:
        if self.grad_checkpointing and not torch.jit.is_scripting():
            for layer in self.features:
                x = self._run_layer(layer, x)
            return x
        return self.features(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=True) if pre_logits else self.head(x)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Return the final features and those of the stages `indices`. `norm` has no effect here."""
        if output_fmt != "NCHW":
            raise ValueError(f"output_fmt must be NCHW; got {output_fmt}.")
        stages, last_stage = feature_take_indices(len(self.stage_ends), indices)
        output_indices = [self.stage_ends[stage] for stage in stages]
        intermediates = []
        for index, layer in enumerate(self.features):
            if not stop_early or index <= self.stage_ends[last_stage]:
                if self.grad_checkpointing and not torch.jit.is_scripting():
                    x = self._run_layer(layer, x)
                else:
                    x = layer(x)
                if index in output_indices:
                    intermediates.append(x)
        if intermediates_only:
            return intermediates
        return x, intermediates

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove the layers after the last of the stages `indices`, and return the stage indices."""
        stages, last_stage = feature_take_indices(len(self.stage_ends), indices)
        self.features = self.features[: self.stage_ends[last_stage] + 1].train(self.training)
        self.num_features = self.feature_info[last_stage]["num_chs"]
        self.aux.clear()
        if prune_head:
            self.reset_classifier(0, "")
        return stages

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head.reset(num_classes, global_pool, in_features=self.num_features, **get_device_dtype(self))
        self.head_hidden_size = self.head.num_features
        for head in self.aux.values():
            assert isinstance(head, AuxiliaryHead)
            head.reset_classifier(num_classes)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """Return the groups for layer-wise learning-rate decay: stages if `coarse`, otherwise layers."""
        names = [name for name, _ in self.features.named_children()]
        ends = self.stage_ends if coarse else range(len(names))
        starts = [0, *(end + 1 for end in ends)]
        groups = [names[start : end + 1] for start, end in zip(starts, ends, strict=False)]
        return {group[-1]: rf"^features\.(?:{'|'.join(group)})\." for group in groups if group}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def _run_layer(self, layer: nn.Module, x: Tensor) -> Tensor:
        return checkpoint(layer, x) if self.grad_checkpointing else layer(x)

    def _forward_with_auxiliary(self, x: Tensor) -> tuple[Tensor, ...]:
        auxiliary_logits = []
        for name, layer in self.features.named_children():
            x = self._run_layer(layer, x)
            if name in self.aux:
                auxiliary_logits.append(self.aux[name](x))
        return self.forward_head(x), *auxiliary_logits


def parse_blocks(blocks: Sequence[str], layer_count: int) -> list[LayerSpec]:
    if isinstance(blocks, str) or len(blocks) != layer_count:
        raise UserError(f"blocks must be a list of {layer_count}, one for each layer; got {blocks!r}.")
    return [LayerSpec.from_string(block) for block in blocks]


def plan_stages(
    depths: Sequence[int],
    stage_widths: Sequence[int],
    block: str,
    blocks: Sequence[str] | None,
    width: float,
    double_stages: Sequence[int] | None,
) -> list[list[LayerSpec]]:
    """Return each stage's layer specs: `blocks` if given, else `block` scaled by `stage_widths`."""
    layer_stages = [stage for stage, depth in enumerate(depths) for _ in range(depth)]
    if blocks is None:
        specs = [LayerSpec.from_string(block).scale_filters(stage_widths[stage]) for stage in layer_stages]
    else:
        specs = parse_blocks(blocks, sum(depths))
    all_stages = range(1, len(depths) + 1)
    selected_stages = all_stages if double_stages is None else double_stages
    if not isinstance(selected_stages, Sequence) or not set(selected_stages) <= set(all_stages):
        raise UserError(
            f"double_stages must be a list of integers from 1 to {len(depths)}; got {selected_stages!r}."
        )

    stages: list[list[LayerSpec]] = [[] for _ in depths]
    for stage, spec in zip(layer_stages, specs, strict=True):
        spec = spec.scale_filters(width)
        stages[stage].append(spec if stage + 1 in selected_stages else spec.to_plain())
    return stages


def add_stages(
    backbone: BackboneBuilder, stages: Sequence[Sequence[LayerSpec]], drop_rate: float = 0.0
) -> None:
    """Append each stage's blocks, a 2×2 max pool and, if `drop_rate` is positive, dropout."""
    backbone.add_layer("layout", ChannelsLast())
    for stage, specs in enumerate(stages, 1):
        for layer_index, spec in enumerate(specs, 1):
            backbone.add_block(f"conv{stage}_{layer_index}", spec)
        backbone.add_layer(f"pool{stage}", MaxPool(2, stride=2), stride=2)
        if drop_rate:
            backbone.add_layer(f"drop{stage}", nn.Dropout(drop_rate))
        backbone.end_stage()
