"""Decides which algorithms a call uses: from the record, from the cache, by tuning, or the default."""

import logging
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
import triton

from dcnn.ops import disk_cache
from dcnn.ops.double_conv import autotune
from dcnn.ops.double_conv.cuda.algorithms import DEFAULT, REFERENCE, Algorithm, list_algorithms
from dcnn.ops.double_conv.cuda.problem import Problem
from dcnn.ops.double_conv.cuda.tuning import Measurement, choose_fastest, measure_candidates

logger = logging.getLogger(__name__)

# Nearly all of the time goes to compiling, which takes about a second per candidate.
MAX_SECONDS_PER_PASS = 15
# After this much tuning, new shapes get the default. It bounds the cost of inputs whose size always varies.
MAX_TOTAL_SECONDS = 180

Passes = tuple[str, ...]


def select_algorithms(problem: Problem, passes: Passes, device: torch.device) -> dict[str, Algorithm]:
    """Return the algorithm for each of `passes`, which are tuned together because they can share work."""
    state = autotune.get_state()
    if (algorithms := state.resolved.get((problem, passes, device))) is not None:
        return algorithms
    key = f"{'+'.join(passes)} {problem}"
    # Validation and timing synchronize the device, which is illegal while a CUDA graph is being captured.
    can_measure = not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    recorded_choice = state.choices.get(key)
    if (
        recorded_choice
        and can_measure
        and (error := _find_choice_error(problem, passes, device, recorded_choice.split()))
    ):
        warnings.warn(
            f"The recorded GPU algorithm for {key} cannot be used here ({error}). "
            "Another one takes over, which rounds differently.",
            stacklevel=1,
        )
        del state.choices[key]
    if key not in state.choices and can_measure and state.is_enabled:
        state.choices[key] = _read_cache(problem, passes, device) or _tune_passes(
            problem, passes, device, state
        )

    if key in state.choices:
        names = state.choices[key].split()
    else:
        names = _get_default_names(problem, passes, device, validate=can_measure)
    algorithms = {
        pass_name: list_algorithms(problem, pass_name)[choice]
        for pass_name, choice in zip(passes, names, strict=True)
    }
    if key in state.choices:
        state.resolved[problem, passes, device] = algorithms
    return algorithms


def _tune_passes(
    problem: Problem, passes: Passes, device: torch.device, state: autotune.AutotuneState
) -> str:
    if state.seconds_spent > MAX_TOTAL_SECONDS:
        return " ".join(_get_default_names(problem, passes, device))
    if not state.seconds_spent:
        logger.warning(
            "Tuning the GPU kernels for each layer. This takes up to three minutes, and is cached."
        )
    start_time = time.monotonic()
    measurements = [
        measure_candidates(problem, pass_name, device, time_limit=MAX_SECONDS_PER_PASS)
        for pass_name in passes
    ]
    state.seconds_spent += time.monotonic() - start_time
    candidates = [candidate for candidates in measurements for candidate in candidates]
    for candidate in candidates:
        _warn_if_failed(candidate)
    # A concurrent job may have finished first. Taking its choice keeps runs with one seed bit-identical.
    choice = _read_cache(problem, passes, device) or " ".join(choose_fastest(measurements))
    shape = "×".join(map(str, (problem.batch_size, problem.channel_count, *problem.input_size)))
    logger.info("[%3.0f s] %s on %s: %s", state.seconds_spent, " and ".join(passes), shape, choice)
    # A missing C compiler or a lack of memory may be temporary.
    if not any(candidate.error or candidate.is_out_of_memory for candidate in candidates):
        disk_cache.write("gpu", _get_cache_key(problem, passes, device), choice.encode())
    return choice


def _find_choice_error(problem: Problem, passes: Passes, device: torch.device, names: Sequence[str]) -> str:
    """Return why recorded `names`, possibly from another GPU model or release, are unusable; else ""."""
    if _read_cache(problem, passes, device) == " ".join(names):
        return ""
    for pass_name, name in zip(passes, names, strict=True):
        if name not in list_algorithms(problem, pass_name):
            return f"there is no algorithm {name}"
        if name != REFERENCE:
            [result] = measure_candidates(problem, pass_name, device, [name])
            if result.has_failed:
                return f"{name}: {result.error or 'too little shared memory'}"
    return ""


def _get_default_names(
    problem: Problem, passes: Passes, device: torch.device, validate: bool = True
) -> list[str]:
    if not problem.has_32_bit_offsets:
        return [REFERENCE] * len(passes)
    # The default's kernels depend on neither the batch nor the image size, so a tiny problem validates them.
    halo = problem.geometry.halo
    minimal_problem = replace(problem, batch_size=1, input_size=(halo[0] + 2, halo[1] + 2))
    return [
        DEFAULT if not validate or _is_default_valid(minimal_problem, pass_name, device) else REFERENCE
        for pass_name in passes
    ]


@cache
def _is_default_valid(problem: Problem, pass_name: str, device: torch.device) -> bool:
    [result] = measure_candidates(problem, pass_name, device, [DEFAULT])
    _warn_if_failed(result)
    return not result.has_failed


def _warn_if_failed(candidate: Measurement) -> None:
    if candidate.error:
        warnings.warn(f"The GPU algorithm {candidate.name} is not used: {candidate.error}.", stacklevel=1)


def _read_cache(problem: Problem, passes: Passes, device: torch.device) -> str:
    return (disk_cache.read("gpu", _get_cache_key(problem, passes, device)) or b"").decode()


def _get_cache_key(problem: Problem, passes: Passes, device: torch.device) -> str:
    cudnn = torch.backends.cudnn
    modes = cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    versions = torch.__version__, triton.__version__, cudnn.version(), disk_cache.compute_source_digest()
    return f"{passes} {problem} {torch.cuda.get_device_name(device)} {versions} {modes}"
