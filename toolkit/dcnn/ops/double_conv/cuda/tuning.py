"""Validates the candidate algorithms of a problem against the reference, and times them."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import triton.testing
from torch import Tensor
from triton.runtime.errors import OutOfResources

from dcnn.ops.double_conv.cuda import expanded
from dcnn.ops.double_conv.cuda.algorithms import (
    DEFAULT,
    FORWARD,
    INPUT_GRAD,
    REFERENCE,
    Algorithm,
    Unpool,
    list_algorithms,
    skip_unpooling,
)
from dcnn.ops.double_conv.cuda.problem import Problem

# Relative to the largest value. Half precision and TF32 err by under 0.01, and one wrong pixel by about 0.2.
TOLERANCE = 0.02
# Another algorithm must beat the default by this factor, so that noise seldom decides.
MIN_SPEEDUP = 1.03


class Measurement(NamedTuple):
    """The result for one candidate. Times are in milliseconds, and infinite if it did not run correctly."""

    name: str
    run_time: float = math.inf
    unpool: Unpool = skip_unpooling
    unpool_time: float = 0.0
    error: str = ""  # Set if it raised or gave wrong values.
    is_out_of_memory: bool = False  # Set if not even one image could be validated.

    @property
    def has_failed(self) -> bool:
        return math.isinf(self.run_time) and not self.is_out_of_memory


def measure_candidates(
    problem: Problem,
    pass_name: str,
    device: torch.device,
    names: Sequence[str] | None = None,
    time_limit: float = math.inf,
) -> list[Measurement]:
    """Validate and time candidates on random operands, without touching torch's global generators.

    Args:
        names: The candidates to try; by default all but the reference.
        time_limit: The seconds after which no further candidate starts. The first two always do.
    """
    algorithms = list_algorithms(problem, pass_name)
    names = [name for name in algorithms if name != REFERENCE] if names is None else names
    chunk = problem.chunks[0][1]
    while True:
        try:
            with torch.no_grad():
                return list(
                    _iter_measurements(_Harness(chunk, pass_name, device), algorithms, names, time_limit)
                )
        except torch.OutOfMemoryError:
            if chunk.batch_size == 1:
                return [Measurement(name, is_out_of_memory=True) for name in names]
        # Validation needs more memory than the pass itself, and a smaller batch ranks the candidates alike.
        chunk = replace(chunk, batch_size=chunk.batch_size // 2)


def choose_fastest(measurements: Sequence[Sequence[Measurement]]) -> list[str]:
    """Return one name for each pass, such that the passes take the least time together."""

    def compute_time(combination: Sequence[Measurement]) -> float:
        unpool_times = {candidate.unpool: candidate.unpool_time for candidate in combination}
        total_time = sum(candidate.run_time for candidate in combination) + sum(unpool_times.values())
        return (
            total_time
            if all(candidate.name == DEFAULT for candidate in combination)
            else total_time * MIN_SPEEDUP
        )

    def list_usable(candidates: Sequence[Measurement]) -> list[Measurement]:
        # Where nothing could be timed, the default still needs less memory than the reference.
        fallback_name = DEFAULT if candidates and not candidates[0].has_failed else REFERENCE
        return [candidate for candidate in candidates if math.isfinite(candidate.run_time)] or [
            Measurement(fallback_name, 0)
        ]

    return [candidate.name for candidate in min(product(*map(list_usable, measurements)), key=compute_time)]


def measure_latency(function: Callable[[], object]) -> float:
    """Return the median milliseconds of a call, from device events."""
    return triton.testing.do_bench(function, warmup=2, rep=10, return_mode="median")


def _iter_measurements(
    harness: "_Harness", algorithms: dict[str, Algorithm], names: Sequence[str], time_limit: float
) -> Iterator[Measurement]:
    expected = harness.compute_expected(algorithms[REFERENCE])
    deadline = time.monotonic() + time_limit
    unpool_times: dict[Unpool, float] = {skip_unpooling: 0.0}
    for index, name in enumerate(names):
        if index >= 2 and time.monotonic() > deadline:
            return
        algorithm = algorithms[name]
        try:
            if not all(_is_close(actual, expected) for actual in harness.compute_actual(algorithm)):
                yield Measurement(name, error="its result differs from the reference")
                continue
            if algorithm.unpool not in unpool_times:
                unpool_times[algorithm.unpool] = measure_latency(partial(harness.unpool, algorithm))
            run_time = measure_latency(harness.bind(algorithm))
            yield Measurement(name, run_time, algorithm.unpool, unpool_times[algorithm.unpool])
        except torch.OutOfMemoryError:
            raise
        except OutOfResources:  # The tile needs more shared memory than this GPU has.
            yield Measurement(name)
        except Exception as error:  # Triton's compiler and its C toolchain raise many unrelated types.
            yield Measurement(name, error=f"{type(error).__name__}: {str(error).strip()[-300:]}")


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs_().max() <= TOLERANCE * expected.abs().max())


class _Harness:
    """Random operands for one pass, and the calls of an algorithm on them."""

    def __init__(self, problem: Problem, pass_name: str, device: torch.device) -> None:
        self._problem, self._pass_name = problem, pass_name
        generator, geometry = torch.Generator(device).manual_seed(0), problem.geometry

        def allocate(*shape: int, dtype: torch.dtype = problem.dtype) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype, memory_format=torch.channels_last)

        input_shape = problem.batch_size, problem.channel_count, *problem.input_size
        weight_shape = problem.filter_count, problem.channel_count // geometry.conv_groups, *geometry.meta
        output_shape = problem.batch_size, problem.output_channel_count, *problem.output_size
        self._x, self._weight, self._output = (
            allocate(*shape).normal_(generator=generator)
            for shape in (input_shape, weight_shape, output_shape)
        )
        self._x_grad = allocate(*input_shape) if pass_name == INPUT_GRAD else None
        self._argmax = None
        if geometry.is_pooled:
            self._argmax = allocate(*output_shape, dtype=torch.uint8)
            self._argmax.random_(geometry.member_count, generator=generator)

    def unpool(self, algorithm: Algorithm) -> Any:
        return algorithm.unpool(self._problem, self._output, self._argmax)

    def bind(self, algorithm: Algorithm) -> Callable[[], Any]:
        """Return the pass as a function without arguments, with the unpooling already done."""
        if self._pass_name == FORWARD:
            return partial(algorithm.run, self._problem, self._x, self._weight, self._output, self._argmax)
        outputs = () if self._x_grad is None else (self._x_grad,)
        return partial(algorithm.run, self._problem, self.unpool(algorithm), self._x, self._weight, *outputs)

    def compute_expected(self, reference: Algorithm) -> Tensor:
        result = self.bind(reference)()
        return self._output.clone() if self._pass_name == FORWARD else result

    def compute_actual(self, algorithm: Algorithm) -> Iterator[Tensor]:
        """Run `algorithm` on outputs filled with NaN, and yield tensors that must equal the expected."""
        if self._pass_name != FORWARD:
            if self._x_grad is not None:
                self._x_grad.fill_(torch.nan)
            yield self.bind(algorithm)()
            return
        self._output.fill_(torch.nan)
        if self._argmax is not None:
            self._argmax.fill_(255)
        self.bind(algorithm)()
        yield self._output
        if self._argmax is not None:
            # Rounding can settle a near tie either way, so the argmax must only point at a maximal response.
            mask = expanded.unpool_reference(self._problem, torch.ones_like(self._output), self._argmax)
            selected = mask.mul_(expanded.convolve(self._problem, self._x, self._weight))
            yield expanded.split_members(self._problem, selected).sum(-2).flatten(3).permute(0, 3, 1, 2)
