"""The training passes under `torch.compile`, with CUDA graphs if its mode uses them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")
RECOMPILE_LIMIT = 256


class CompiledLoss:
    """Compiles `function(images, targets)` so that a resumed run executes the kernels of an unbroken one.

    Args:
        function: Runs the model and returns the loss.
        mode: True, or the name of one of `torch.compile`'s modes.
        parameters: The tensors that get gradients.
    """

    def __init__(
        self, function: Callable[[Tensor, Tensor], Tensor], mode: bool | str, parameters: Iterable[Tensor]
    ) -> None:
        # By default the second image size would get dynamic-shape kernels, but static ones after a resume.
        self._function = torch.compile(function, mode=mode if isinstance(mode, str) else None, dynamic=False)
        self._uses_cuda_graphs = mode in CUDA_GRAPH_MODES
        self._parameters = list(parameters)

    def __call__(self, images: Tensor, targets: Tensor, micro_batch_index: int) -> Tensor:
        if self._uses_cuda_graphs:
            # The first micro-batch's gradients lie in the graph's memory pool, which this replay overwrites.
            for parameter in self._parameters if micro_batch_index == 1 else ():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.clone()
            torch.compiler.cudagraph_mark_step_begin()
        # Past the default limit of 8 sizes torch would run eagerly, but compile again after a resume.
        with torch.compiler.config.patch(recompile_limit=RECOMPILE_LIMIT):  # type: ignore[attr-defined]
            return self._function(images, targets)
