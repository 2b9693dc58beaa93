"""Run one or more models over images, and average their softmax outputs over crops and models."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from dcnn.data.dataset import Split
from dcnn.data.prefetch import get_default_worker_count
from dcnn.data.preprocessing import Preprocessing
from dcnn.data.readers.image_folder import format_names
from dcnn.distributed import DistributedContext
from dcnn.errors import UserError
from dcnn.inference.model import TrainedModel
from dcnn.inference.multi_crop import iter_crop_batches
from dcnn.inference.options import DEFAULT_BATCHING, Batching
from dcnn.metrics import get_logits
from dcnn.ops.cuda_driver import check_cuda_driver
from dcnn.ops.dispatch import disable_tf32
from dcnn.ops.double_conv import autotune


class Ensemble:
    """Models with the same classes, in any order, each with its own preprocessing.

    The networks move to the current GPU, if there is one.

    Args:
        members: One or more models.
        batching: The batch size, the worker count and any other image size.
        class_indices: The output classes, as indices into the first member's. The logits of all others are
            dropped before the softmax. By default, all classes.
    """

    def __init__(
        self,
        members: Sequence[TrainedModel],
        batching: Batching = DEFAULT_BATCHING,
        class_indices: Sequence[int] | None = None,
    ) -> None:
        check_cuda_driver()
        check_same_classes(members)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.members = [member.with_batching(batching) for member in members]
        self.class_indices = list(range(len(members[0].classes)) if class_indices is None else class_indices)
        self.classes = [members[0].classes[index] for index in self.class_indices]
        self.batch_size = batching.batch_size
        local_world_size = DistributedContext.from_environment().local_world_size
        self.worker_count = (
            get_default_worker_count(local_world_size) if batching.workers is None else batching.workers
        )
        # Members with the same crop key share one decoding of each image.
        self.preprocessing_by_key = {
            _get_crop_key(member.preprocessing): member.preprocessing for member in self.members
        }
        self._columns = [
            _find_logit_indices(member, members[0].classes)[self.class_indices] for member in members
        ]
        for member in members:
            member.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def get_images_per_batch(self, crop_count: int) -> int:
        """Return how many images fill one forward pass, but at least one."""
        return max(1, self.batch_size // crop_count)

    def iter_log_probabilities(
        self, split: Split, indices: Sequence[int], crop_count: int = 1
    ) -> Iterator[Tensor]:
        """Yield the result of `compute_log_probabilities` for each batch of `indices`, in order."""
        image_count = self.get_images_per_batch(crop_count)
        iterators = [
            iter_crop_batches(split, preprocessing, indices, crop_count, image_count, self.worker_count)
            for preprocessing in self.preprocessing_by_key.values()
        ]
        for batches in zip(*iterators, strict=True):
            yield self.compute_log_probabilities(dict(zip(self.preprocessing_by_key, batches, strict=True)))

    def compute_log_probabilities(self, crops_by_key: Mapping[Hashable, Tensor]) -> Tensor:
        """Map uint8 crops (N, crop_count, C, H, W) to the log of the mean softmax, float64 (N, classes).

        `crops_by_key` has the keys of `preprocessing_by_key`. The result is on the CPU.
        """
        outputs = []
        for member, columns in zip(self.members, self._columns, strict=True):
            logits = self._compute_logits(member, crops_by_key[_get_crop_key(member.preprocessing)])
            outputs.append(logits[..., columns].log_softmax(-1))
        log_probabilities = torch.cat(outputs, 1)
        return log_probabilities.logsumexp(1) - math.log(log_probabilities.shape[1])

    @torch.no_grad()
    def _compute_logits(self, member: TrainedModel, crops: Tensor) -> Tensor:
        """Map uint8 (N, crop_count, C, H, W) to float64 (N, crop_count, classes) on the CPU."""
        crop_count, outputs = crops.shape[1], []
        full_batch_size = min(self.get_images_per_batch(crop_count) * crop_count, self.batch_size)
        for batch in crops.flatten(0, 1).split(self.batch_size):
            # Autotuning pays off only for a shape that recurs, which that of a partial batch does not.
            with disable_tf32(), autotune.disable_tuning() if len(batch) < full_batch_size else nullcontext():
                try:
                    output = member.network(member.preprocessing.normalize(batch.to(self.device)))
                except torch.OutOfMemoryError as error:
                    raise UserError(
                        f"A batch of {len(batch)} crops does not fit in GPU memory. Lower `data.batch_size`."
                    ) from error
            outputs.append(get_logits(output))
        logits = torch.cat(outputs).cpu().double()
        if not logits.isfinite().all():
            raise UserError(f"{member.source} gives NaN or infinite logits. Use an earlier checkpoint.")
        return logits.unflatten(0, crops.shape[:2])


def check_same_classes(members: Sequence[TrainedModel]) -> None:
    """Raise a UserError unless all members have a classifier for the same set of classes."""
    for member in members:
        if not member.classes:
            raise UserError(f"{member.source} has no classifier. Fine-tune it first, with model.pretrained.")
        if unshared_classes := sorted(set(members[0].classes) ^ set(member.classes)):
            raise UserError(
                f"{members[0].source} and {member.source} cannot form an ensemble: only one of them has the "
                f"classes {format_names(unshared_classes)}. Evaluate them one at a time."
            )


def _get_crop_key(preprocessing: Preprocessing) -> Hashable:
    """Return the settings that determine the uint8 crops. The crop mode "border" pads with the mean."""
    ignored_keys = ("std",) if preprocessing.crop_mode == "border" else ("mean", "std")
    values = (value for key, value in preprocessing.to_timm().items() if key not in ignored_keys)
    return (*values, preprocessing.pixel_range)


def _find_logit_indices(member: TrainedModel, classes: list[str]) -> Tensor:
    """Return the index of each of `classes` in the member's logits."""
    if member.classes == classes:  # also right if two classes have the same name
        return torch.arange(len(classes))
    column_by_name = {name: column for column, name in enumerate(member.classes)}
    return torch.tensor([column_by_name[name] for name in classes])
