"""The `model` section of a recipe."""

from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal, get_args

from dcnn.errors import UserError
from dcnn.recipe.validation import check_choice, check_ranges

LossName = Literal["cross_entropy", "bce"]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


@dataclass
class ModelSettings:
    """The network, its initial weights and its loss.

    Args:
        name: A model in timm's registry, `hf-hub:REPOSITORY` or `local-dir:DIRECTORY`.
        args: Keyword arguments for `timm.create_model`, such as aux_logits or drop_rate.
        pretrained: Start from the pretrained weights of `name`.
        init: Weights to fine-tune: a run, checkpoint, export, pretrained timm name or state-dict file.
        convert: Keyword arguments for `dcnn.convert`; `{}` makes every spatial convolution double.
        freeze: Names or glob patterns of the modules and parameters that are not trained.
        aux_weight: The weight of each auxiliary loss.
        loss: cross_entropy, bce, or `{class_path, init_args}` of a callable `loss(logits, targets)`.
        class_weights: The loss weight of each class by name (1 if absent), or balanced for inverse frequency.
        teacher: A run, checkpoint, export or pretrained timm name to distill from.
        distillation_weight: The fraction of the loss that comes from `teacher`; the labels give the rest.
        distillation_temperature: The softmax temperature of the distillation loss.
        compile: Run the model under `torch.compile`: true, or the name of one of its modes.
    """

    name: str = "dcnn_vgg16"
    args: dict[str, Any] = field(default_factory=dict)
    pretrained: bool = False
    init: str | None = None
    convert: dict[str, Any] | None = None
    freeze: list[str] = field(default_factory=list)
    aux_weight: float = 0.3
    loss: str | dict[str, Any] = "cross_entropy"
    class_weights: str | dict[str, float] | None = None
    teacher: str | None = None
    distillation_weight: float = 0.5
    distillation_temperature: float = 1.0
    compile: bool | str = False

    def __post_init__(self) -> None:
        check_ranges("model", self, aux_weight=(0, inf), distillation_weight=(0, 1))
        if not 0 < self.distillation_temperature < inf:
            raise UserError(
                f"model.distillation_temperature is {self.distillation_temperature}, but must be positive."
            )
        if self.pretrained and self.init is not None:
            raise UserError(
                f"model.pretrained is true and model.init is {self.init}, but both give the initial weights. "
                "Set only one."
            )
        if isinstance(self.loss, str):
            check_choice("model.loss", self.loss, get_args(LossName))
        if isinstance(self.compile, str):
            check_choice("model.compile", self.compile, ("false", "true", *get_args(CompileMode)))
            self.compile = {"false": False, "true": True}.get(self.compile, self.compile)
        self._check_class_weights()

    def _check_class_weights(self) -> None:
        if isinstance(self.class_weights, str):
            check_choice("model.class_weights", self.class_weights, ("balanced",))
        elif self.class_weights is not None:
            for name, weight in self.class_weights.items():
                if not 0 <= weight < inf:
                    raise UserError(f"model.class_weights.{name} is {weight}, but must be at least 0.")
