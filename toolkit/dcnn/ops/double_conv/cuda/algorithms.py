"""The candidates for each pass, by name. All operands are channels-last.

All candidates share one argmax format, the uint8 index of the winning window within its pool, so each pass
can use another algorithm. A name is an algorithm followed by its tile configuration, if it has one.
"""

from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from dcnn.ops.double_conv.cuda import expanded, fused, shared
from dcnn.ops.double_conv.cuda.problem import Problem, TileConfig

FORWARD, INPUT_GRAD, WEIGHT_GRAD = "forward", "input_grad", "weight_grad"
DEFAULT, REFERENCE = "expanded", "reference"

Unpool = Callable[[Problem, Tensor, Tensor | None], Any]


class Algorithm(NamedTuple):
    """One way to compute a pass.

    Attributes:
        run: `(problem, x, weight, y, argmax)` fills the outputs of the forward pass.
            `(problem, upstream, x, weight, out)` returns the input gradient, which may or may not be `out`.
            `(problem, upstream, x, weight)` returns the weight gradient in float32.
        unpool: For a gradient, `(problem, grad, argmax)` returns `upstream`. If both gradients name the same
            function, it runs once.
    """

    run: Callable[..., Any]
    unpool: Unpool


def skip_unpooling(problem: Problem, grad: Tensor, argmax: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Leave the unpooling to a kernel that does it in registers."""
    return grad, argmax


class _AlgorithmFamily(NamedTuple):
    """A Triton algorithm. `run` takes one of the configurations from `list_tiles` as its first argument."""

    name: str
    run: Callable[..., Any]
    list_tiles: Callable[[Problem], list[TileConfig]]
    unpool: Unpool = skip_unpooling


_FAMILIES = {
    FORWARD: [
        _AlgorithmFamily("fused", fused.forward, fused.list_forward_tiles),
        _AlgorithmFamily("shared", shared.forward, shared.list_forward_tiles),
    ],
    INPUT_GRAD: [
        _AlgorithmFamily("shared", shared.compute_input_grad, shared.list_input_grad_tiles, shared.unpool),
        _AlgorithmFamily(
            "shared_fused", shared.compute_input_grad, partial(shared.list_input_grad_tiles, fused=True)
        ),
    ],
    WEIGHT_GRAD: [
        _AlgorithmFamily("shared", shared.compute_weight_grad, shared.list_weight_grad_tiles, shared.unpool),
        _AlgorithmFamily("fused", fused.compute_weight_grad, fused.list_weight_grad_tiles),
        _AlgorithmFamily(
            "shared_fused", shared.compute_weight_grad, partial(shared.list_weight_grad_tiles, fused=True)
        ),
    ],
}
_EXPANDED_FUNCTIONS: dict[str, Callable[..., Any]] = {
    FORWARD: expanded.forward,
    INPUT_GRAD: expanded.compute_input_grad,
    WEIGHT_GRAD: expanded.compute_weight_grad,
}


@cache
def list_algorithms(problem: Problem, pass_name: str) -> dict[str, Algorithm]:
    """Return the candidates that support `problem`: the reference, the default, and then the others."""
    reference = expanded.forward_reference if pass_name == FORWARD else _EXPANDED_FUNCTIONS[pass_name]
    algorithms = {REFERENCE: Algorithm(reference, expanded.unpool_reference)}
    if problem.has_32_bit_offsets:
        algorithms[DEFAULT] = Algorithm(_EXPANDED_FUNCTIONS[pass_name], expanded.unpool)
        # The first tile of every family precedes the second of any, in case tuning runs out of time.
        tiles = [
            (*tile, family)
            for family in _FAMILIES[pass_name]
            for tile in enumerate(family.list_tiles(problem))
        ]
        for _, tile, family in sorted(tiles, key=itemgetter(0)):
            algorithms[f"{family.name}-{tile}"] = Algorithm(partial(family.run, tile), family.unpool)
    return algorithms
