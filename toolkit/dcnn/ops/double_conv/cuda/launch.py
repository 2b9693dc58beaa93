"""The forward and backward passes on tensors: selects the algorithms and runs them on chunks of the batch.

No algorithm uses atomics, so the same choices on the same GPU model give the same bits.
"""

from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from dcnn.ops.dispatch import uses_tf32
from dcnn.ops.double_conv.cuda.algorithms import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from dcnn.ops.double_conv.cuda.problem import Problem, has_tma
from dcnn.ops.double_conv.cuda.selection import select_algorithms
from dcnn.ops.double_conv.geometry import Geometry

OptionalTensor = TypeVar("OptionalTensor", Tensor, Tensor | None)

_create_problem = cache(Problem)  # Equal problems share their cached properties.


def forward(geometry: Geometry, x: Tensor, weight: Tensor, y: Tensor, argmax: Tensor | None) -> None:
    problem, x, weight = get_problem(geometry, x, weight), _align_tensor(x), _align_tensor(weight)
    with torch.cuda.device_of(x):
        algorithm = select_algorithms(problem, (FORWARD,), x.device)[FORWARD]
        for batch_slice, chunk in problem.chunks:
            algorithm.run(
                chunk,
                _slice_batch(x, batch_slice),
                weight,
                _slice_batch(y, batch_slice),
                _slice_batch(argmax, batch_slice),
            )


def backward(
    geometry: Geometry,
    grad: Tensor,
    argmax: Tensor | None,
    x: Tensor,
    weight: Tensor,
    x_grad: Tensor | None,
    weight_grad: Tensor | None,
) -> None:
    problem, grad, x, weight = (
        get_problem(geometry, x, weight),
        _align_tensor(grad),
        _align_tensor(x),
        _align_tensor(weight),
    )
    argmax = None if argmax is None else _align_tensor(argmax)
    passes = (INPUT_GRAD,) * (x_grad is not None) + (WEIGHT_GRAD,) * (weight_grad is not None)
    weight_grad_sum = None
    with torch.cuda.device_of(x):
        algorithms = select_algorithms(problem, passes, x.device)
        for batch_slice, chunk in problem.chunks:
            unpool_functions = dict.fromkeys(algorithm.unpool for algorithm in algorithms.values())
            upstream = {
                unpool: unpool(chunk, _slice_batch(grad, batch_slice), _slice_batch(argmax, batch_slice))
                for unpool in unpool_functions
            }
            if x_grad is not None:
                (run, unpool), out = algorithms[INPUT_GRAD], _slice_batch(x_grad, batch_slice)
                _assign_output(
                    run(chunk, upstream[unpool], _slice_batch(x, batch_slice), weight, out),
                    out,
                    may_adopt=out is x_grad,
                )
            if weight_grad is not None:
                run, unpool = algorithms[WEIGHT_GRAD]
                chunk_grad = run(chunk, upstream[unpool], _slice_batch(x, batch_slice), weight)
                weight_grad_sum = chunk_grad if weight_grad_sum is None else weight_grad_sum + chunk_grad
            del upstream  # Frees the scratch memory before the next chunk allocates its own.
    if weight_grad is not None and weight_grad_sum is not None:
        weight_grad.copy_(weight_grad_sum)


def get_problem(geometry: Geometry, x: Tensor, weight: Tensor) -> Problem:
    batch_size, channel_count, height, width = x.shape
    tf32 = x.dtype == torch.float32 and uses_tf32()
    return _create_problem(
        batch_size, channel_count, (height, width), len(weight), geometry, x.dtype, tf32, has_tma(x.device)
    )


def _align_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` as channels-last, at an address that tensor descriptors accept."""
    tensor = tensor.contiguous(memory_format=torch.channels_last)
    # A view into a flat buffer, such as a parameter under ZeRO, can start anywhere.
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _slice_batch(tensor: OptionalTensor, batch_slice: slice) -> OptionalTensor:
    return tensor if tensor is None or batch_slice.start is None else tensor[batch_slice]


def _assign_output(result: Tensor, out: Tensor, may_adopt: bool) -> None:
    """Make `out` hold `result`. If `may_adopt`, it takes over the memory of `result` instead of a copy."""
    if result is out:
        return
    if may_adopt and result.stride() == out.stride():
        out.set_(result.untyped_storage(), result.storage_offset(), result.shape, result.stride())
    else:
        out.copy_(result)
