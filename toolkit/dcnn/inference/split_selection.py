"""Select the labeled images that a model is evaluated on.

| `split`    | The data has                    | Images                                  |
| ---------- | ------------------------------- | --------------------------------------- |
| None, val  | a validation split              | that split                              |
| None, val  | the images of the run's holdout | those that the run's manifest lists     |
| None, test | a test split                    | that split                              |
| val        | neither                         | a holdout, drawn with the run's seed    |
| None       | only class directories          | all of them                             |
| train      |                                 | the training split, without any holdout |
| all        |                                 | val, else test, else all directories    |

Except under `train` and `all`, every image that one of the models was trained on is then removed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from dcnn.data.dataset import Split
from dcnn.data.manifest import SampleMatch, match_samples
from dcnn.data.readers import builtin
from dcnn.data.readers.factory import check_label_keys, find_layout
from dcnn.data.readers.split_directories import SPLIT_NAMES
from dcnn.data.splits import open_run_splits
from dcnn.errors import UserError
from dcnn.inference.model import TrainedModel
from dcnn.inference.options import LabeledData
from dcnn.recipe.data import DataSettings

# The keys of a recipe's `data` section that say which images a run has.
_LOCATION_KEYS = ("path", "dataset", "val_labels", "labels", "classes", "class_depth")


@dataclass
class EvaluationData:
    """The selected images, a description such as "the val split of /data/imagenet", and any warnings."""

    split: Split
    origin: str
    warnings: list[str]

    @property
    def warning(self) -> str | None:
        return " ".join(self.warnings) or None


@dataclass
class _MatchedSplit:
    """The split `source` of the layout, and its match with each model's manifest (None without one)."""

    split: Split
    source: str
    matches: list[SampleMatch | None]


def open_evaluation_data(
    models: Sequence[TrainedModel], data: LabeledData, split: str | None = None
) -> EvaluationData:
    """Open the images that `data` names, or else those that the first run among `models` was validated on."""
    models = sorted(models, key=_get_data_priority, reverse=True)
    selector = _SplitSelector(models, data)
    split_name = None if split is None else SPLIT_NAMES.get(split.lower(), split.lower())
    return selector.select(split_name)


def _get_data_priority(model: TrainedModel) -> tuple[bool, bool]:
    """Rank a run, which records its data's path, above an export, and that above a pretrained model."""
    data_section = model.recipe.get("data", {})
    return bool(data_section.get("path")), bool(data_section)


class _SplitSelector:
    """Applies the module's table. The first of `models` supplies the default data and the holdout."""

    def __init__(self, models: Sequence[TrainedModel], data: LabeledData) -> None:
        self.models, self.settings = models, _resolve_settings(models[0], data)
        self.location = data.path or self.settings.dataset or self.settings.path
        self.is_own_data = not (data.path or data.val_labels or data.labels)
        check_label_keys(replace(data.to_settings(), path=self.settings.path, dataset=self.settings.dataset))
        self.layout = find_layout(self.settings, models[0].classes)
        if not self.layout:
            raise UserError(
                f"{self.location} has no labeled images. Give class directories or a label table."
            )
        self.manifests = [model.load_manifest(self.settings) for model in models]

    def select(self, requested: str | None) -> EvaluationData:
        layout, manifest = self.layout, self.manifests[0]
        if requested == "all":
            return self._select_all(
                self._open(next(name for name in ("val", "test", "train") if name in layout))
            )
        if requested in (None, "val") and "val" in layout:
            return self._select_unseen(self._open("val"), f"the val split of {self.location}")
        if requested in (None, "val") and "train" in layout and manifest and manifest.is_holdout:
            match = self._train_images.matches[0]
            if match and match.is_related:
                return self._select_unseen(
                    self._train_images, f"the held-out split of {self.location}", match.is_in("val")
                )
        if requested in (None, "test") and "test" in layout:
            return self._select_unseen(self._open("test"), f"the test split of {self.location}")
        if "train" not in layout or requested not in (None, "val", "train"):
            raise self._make_missing_split_error(requested)
        if requested == "train":
            return self._select_train()
        self._check_overlap_is_known(self._train_images)
        if requested == "val" or self.settings.dataset:
            return self._select_unseen(
                self._train_images, f"a new holdout of {self.location}", self._draw_holdout()
            )
        return self._select_unseen(self._train_images, f"all of {self.location}")

    @cached_property
    def _train_images(self) -> _MatchedSplit:
        """The training split on disk, including any holdout, or a bare directory of classes."""
        return self._open("train")

    def _open(self, split_name: str) -> _MatchedSplit:
        split = self.layout[split_name]()
        if pixel_range := self.settings.pixel_range:  # the match may decode images
            split = split.with_pixel_range((pixel_range[0], pixel_range[1]))
        matches = [
            None if manifest is None else match_samples(manifest, split, split_name)
            for manifest in self.manifests
        ]
        return _MatchedSplit(split, split_name, matches)

    def _select_unseen(
        self, images: _MatchedSplit, origin: str, mask: np.ndarray | None = None
    ) -> EvaluationData:
        """Select the images of `mask`, by default all, that none of the models was trained on."""
        mask = np.ones(len(images.split), bool) if mask is None else mask
        warnings = self._check_changes(images)
        for model, match in zip(self.models, images.matches, strict=True):
            if match is None:
                if model.fingerprint:
                    warnings.append(_describe_unknown_overlap(model))
            elif trained_count := int((mask & match.is_trained).sum()):
                mask = mask & ~match.is_trained
                warnings.append(
                    f"Left out {trained_count:,} of these images, which {model.source} was trained on."
                )
        if not mask.any():
            raise UserError(
                f"No image of {origin} is left to evaluate on. {' '.join(warnings)}\n"
                "Give other images with `data.path`, or include the training images with `split=all`."
            )
        return EvaluationData(images.split.subset(mask), origin, warnings)

    def _select_train(self) -> EvaluationData:
        split, match = self._train_images.split, self._train_images.matches[0]
        if match and match.is_related:
            split = split.subset(~match.is_in("val"))
        return EvaluationData(
            split, f"the train split of {self.location}", self._check_changes(self._train_images)
        )

    def _select_all(self, images: _MatchedSplit) -> EvaluationData:
        warnings = []
        for model, match in zip(self.models, images.matches, strict=True):
            if match is None and model.fingerprint:
                warnings.append(_describe_unknown_overlap(model))
            elif match and (trained_count := int(match.is_trained.sum())):
                warnings.append(
                    f"{model.source} was trained on {trained_count:,} of these {len(images.split):,} images, "
                    "so this is not a validation result."
                )
        scope = "all" if images.source == "train" else f"the {images.source} split"
        return EvaluationData(images.split, f"{scope} of {self.location}", warnings)

    def _check_changes(self, images: _MatchedSplit) -> list[str]:
        """Return a warning if the images differ from the run's. Relabeling of its own data is an error."""
        match = images.matches[0]
        if not (match and match.is_related and match.changes):
            return []
        description = match.changes.describe()
        message = f"{self.location} has changed since {self.models[0].source} was trained: {description}."
        if match.changes.relabeled and self.is_own_data:
            raise UserError(
                f"{message}\nRestore the labels, or pass `data.path` to evaluate with the new ones."
            )
        return [message]

    def _check_overlap_is_known(self, images: _MatchedSplit) -> None:
        """Refuse what may be the training images of a model that has no manifest to identify them."""
        for model, match in zip(self.models, images.matches, strict=True):
            train_count = model.fingerprint.get("train images", math.inf)
            # Far fewer images are likely its validation directory, which gets a warning instead.
            is_similar = (
                set(images.split.classes) <= set(model.classes) and 2 * len(images.split) > train_count
            )
            if match is None and is_similar:
                raise UserError(
                    f"{model.source} has no manifest, and {self.location} differs from the data that it was "
                    "trained on, so its training images cannot be excluded.\n"
                    "Evaluate its run once on the unchanged data, or pass `split=all` if all images are new."
                )

    def _draw_holdout(self) -> np.ndarray:
        """Return the mask of the images that a new run with the same seed would hold out."""
        splits = open_run_splits(self.settings, self.models[0].recipe.get("seed", 0)).splits
        if "val" not in splits:
            raise self._make_missing_split_error("val")
        return np.isin(self._train_images.split.rows, splits["val"].rows)

    def _make_missing_split_error(self, split_name: str | None) -> UserError:
        return UserError(f"{self.location} has no split {split_name}, only {', '.join(sorted(self.layout))}.")


def _describe_unknown_overlap(model: TrainedModel) -> str:
    return (
        f"{model.source} has no manifest. If it was trained on any of these images, the accuracy is too high."
    )


def _resolve_settings(model: TrainedModel, data: LabeledData) -> DataSettings:
    """Combine `data` with the run's own settings, which apply only to the run's own path."""
    data_section = model.recipe.get("data", {})
    run_settings = DataSettings(**{key: data_section.get(key) for key in (*_LOCATION_KEYS, "holdout")})
    overrides = replace(data.to_settings(), holdout=run_settings.holdout)
    if data.path is None and data.dataset in (None, run_settings.dataset):
        if not (run_settings.path or run_settings.dataset):
            raise UserError(f"{model.source} does not record where its images are. Pass `data.path`.")
        if run_settings.path and not run_settings.dataset and not Path(run_settings.path).exists():
            raise UserError(
                f"The data of {model.source} is no longer at {run_settings.path}. Pass `data.path`."
            )
        return replace(
            overrides,
            **{key: getattr(overrides, key) or getattr(run_settings, key) for key in _LOCATION_KEYS},
        )
    # A path that holds anything else must not become the directory of a download.
    if (
        data.path
        and not data.dataset
        and run_settings.dataset
        and builtin.is_downloaded(run_settings.dataset, Path(data.path).expanduser())
    ):
        return replace(overrides, dataset=run_settings.dataset)
    return overrides
