"""Running the user's `data.transform` under the seed of a step."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from dcnn.data.sampler import BatchRng, RngStream, create_generator
from dcnn.errors import UserError


class CustomTransform:
    """Wraps `transform(images) -> images` or `transform(images, labels) -> (images, targets)`."""

    def __init__(self, transform: Callable[..., object]) -> None:
        self._transform = transform
        self._device: torch.device | None = None
        signature = inspect.signature(transform.forward if isinstance(transform, nn.Module) else transform)
        parameters = [p for p in signature.parameters.values() if p.default is p.empty]
        required_count = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
        is_variadic = required_count == 0 and any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self._takes_labels = required_count >= 2 or is_variadic

    @torch.no_grad()
    def __call__(self, images: Tensor, labels: Tensor, rng: BatchRng) -> tuple[Tensor, Tensor]:
        """Transform uint8 NCHW `images` as float32 in 0..1, and return float images in 0..255 and targets."""
        if isinstance(self._transform, nn.Module) and self._device != images.device:
            self._device = images.device
            self._transform.to(images.device)
        generator = create_generator(rng.seed, RngStream.TRANSFORM, rng.step)
        seed = int(generator.integers(2**32, size=rng.positions.start + 1)[-1])
        with _seed_global_generators(seed, images.device):
            if self._takes_labels:
                result = self._transform(images / 255, labels)
            else:
                result = self._transform(images / 255), labels
        match result:
            case (Tensor() as outputs, Tensor() as targets) if (
                outputs.is_floating_point()
                and outputs.ndim == 4
                and outputs.shape[:2] == images.shape[:2]
                and targets.shape[:1] == labels.shape
            ):
                return outputs.to(images.device) * 255, targets.to(images.device)
        expected = f"float images of shape ({len(images)}, {images.shape[1]}, H, W)"
        raise UserError(
            f"data.transform must return {expected}{' and their targets' if self._takes_labels else ''}, "
            f"but it returned {_describe_value(result if self._takes_labels else result[0])}."  # type: ignore[index]
        )


def _describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return (
        f"({', '.join(map(_describe_value, value))})"
        if isinstance(value, tuple | list)
        else type(value).__name__
    )


@contextmanager
def _seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and restore their states afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_states = [generator.get_state() for generator in generators]
    random.seed(seed)
    np.random.seed(seed)
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
