"""The most probable classes of unlabeled images."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dcnn.data.decoding.image import UnreadableImageError
from dcnn.data.prefetch import map_range
from dcnn.data.splits import create_unlabeled_split
from dcnn.data.verify import capture_decode_error
from dcnn.errors import UserError
from dcnn.inference.ensemble import Ensemble
from dcnn.inference.labels import get_class_description
from dcnn.inference.multi_crop import check_crop_count, collate_crops, extract_crops

CropsByKey = dict[Hashable, np.ndarray]


@dataclass
class ClassPrediction:
    """The description of a class, its probability, and the model's name for it."""

    label: str
    probability: float
    name: str


@dataclass
class Prediction:
    path: str
    predictions: list[ClassPrediction]


def predict(
    ensemble: Ensemble, files: Sequence[Path], top_k: int = 5, crop_count: int = 1
) -> Iterator[Prediction | UnreadableImageError]:
    """Return an iterator over the `top_k` most probable classes of each file, in order.

    It yields the error in place of the prediction for an unreadable file, and continues with the next one.
    """
    if top_k < 1:
        raise UserError(f"`top_k` must be 1 or more, not {top_k}.")
    for preprocessing in ensemble.preprocessing_by_key.values():
        check_crop_count(crop_count, preprocessing)
    return _iter_predictions(ensemble, files, min(top_k, len(ensemble.classes)), crop_count)


def _iter_predictions(
    ensemble: Ensemble, files: Sequence[Path], top_k: int, crop_count: int
) -> Iterator[Prediction | UnreadableImageError]:
    split = create_unlabeled_split(files)

    def load_crops(index: int) -> CropsByKey:
        return {
            key: extract_crops(
                split.with_pixel_range(preprocessing.pixel_range).load_array(index), preprocessing, crop_count
            )
            for key, preprocessing in ensemble.preprocessing_by_key.items()
        }

    results = map_range(capture_decode_error(load_crops), len(files), ensemble.worker_count)
    paths = map(str, files)
    while batch := list(itertools.islice(results, ensemble.get_images_per_batch(crop_count))):
        decoded_crops = [result for result in batch if not isinstance(result, UnreadableImageError)]
        top_classes = _iter_top_classes(ensemble, decoded_crops, top_k, crop_count)
        for result in batch:
            path = next(paths)
            yield result if isinstance(result, UnreadableImageError) else Prediction(path, next(top_classes))


def _iter_top_classes(
    ensemble: Ensemble, image_crops: list[CropsByKey], top_k: int, crop_count: int
) -> Iterator[list[ClassPrediction]]:
    crops_by_key = {
        key: collate_crops([crops[key] for crops in image_crops], crop_count) for key in image_crops[0]
    }
    top_classes = ensemble.compute_log_probabilities(crops_by_key).exp().topk(top_k)
    for probabilities, indices in zip(top_classes.values.tolist(), top_classes.indices.tolist(), strict=True):
        names = [ensemble.classes[index] for index in indices]
        yield [
            ClassPrediction(get_class_description(name), probability, name)
            for name, probability in zip(names, probabilities, strict=True)
        ]
