"""The losses that a recipe can name, and distillation."""

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.nn import functional as F

import dcnn
from dcnn.data.preprocessing import Preprocessing
from dcnn.errors import UserError
from dcnn.recipe.model import ModelSettings
from dcnn.training import Classifier, fit, resume
from dcnn.training.losses.criteria import (
    WeightedBinaryCrossEntropy,
    WeightedCrossEntropy,
    compute_class_weights,
)
from dcnn.training.losses.distillation import Teacher, load_teacher
from tests.support.runs import SendSignalCallback, assert_same_run, make_tiny_recipe, read_metrics

GENERATOR = torch.Generator().manual_seed(0)
LOGITS, TEACHER_LOGITS = torch.randn(2, 6, 3, generator=GENERATOR)
LABELS, CLASS_WEIGHTS = torch.tensor([0, 0, 0, 1, 2, 2]), torch.tensor([0.5, 4.0, 1.0])
ONE_HOT = F.one_hot(LABELS).float()


@pytest.mark.parametrize("targets", [LABELS, ONE_HOT], ids=["labels", "probabilities"])
@pytest.mark.parametrize(
    ("loss_class", "losses"),
    [
        (WeightedCrossEntropy, -(ONE_HOT * LOGITS.softmax(1)).sum(1).log()),
        (WeightedBinaryCrossEntropy, -(1 - ONE_HOT - LOGITS.sigmoid()).abs().log().mean(1)),
    ],
)
def test_weighted_loss_matches_its_formula_for_any_micro_batches(loss_class, losses, targets):
    criterion, expected = loss_class(CLASS_WEIGHTS), (losses * CLASS_WEIGHTS[LABELS]).mean()
    torch.testing.assert_close(criterion(LOGITS, targets), expected)
    halves = [criterion(*half) for half in zip(LOGITS.chunk(2), targets.chunk(2), strict=True)]
    torch.testing.assert_close(sum(halves) / 2, expected)


def test_balanced_weights_match_scikit_learn():
    expected = compute_class_weight("balanced", classes=np.arange(3), y=LABELS.numpy())
    assert compute_class_weights("balanced", "abcd", [3, 1, 2, 0]).tolist() == pytest.approx([*expected, 1])


def test_class_weights_match_by_name():
    assert compute_class_weights({"dog": 3}, ["cat", "dog"], [1, 1]).tolist() == [1, 3]
    with pytest.raises(UserError, match=r"Did you mean dog\?"):
        compute_class_weights({"dogs": 3}, ["cat", "dog"], [1, 1])


def test_distillation_loss_matches_its_formula():
    teacher = Teacher(nn.Dropout(), weight=0.75, temperature=2).train()
    target, predicted = (TEACHER_LOGITS / 2).softmax(1), (LOGITS / 2).softmax(1)
    divergence = (target * (target / predicted).log()).sum(1).mean()
    expected = 0.25 * 7 + 0.75 * 4 * divergence
    torch.testing.assert_close(teacher(TEACHER_LOGITS, LOGITS, torch.tensor(7.0)), expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_teacher_gets_its_own_preprocessing_and_the_student_classes(finished_run, channels):
    network = dcnn.load(finished_run)
    size, classes = network.preprocessing.image_size, network.pretrained_cfg["label_names"]
    mean_image = torch.rand(channels, size, size, generator=GENERATOR)
    student_preprocessing = Preprocessing(
        size, channels, (0.5,) * channels, (2.0,) * channels, 1, "bilinear", mean_image
    )
    teacher = load_teacher(
        ModelSettings(teacher=str(finished_run)), [classes[2], classes[0]], student_preprocessing
    )
    pixels = 255 * torch.rand(2, channels, size, size, generator=GENERATOR)
    expected = network(network.preprocessing.normalize(pixels.expand(-1, 3, -1, -1)))[:, [2, 0]]
    torch.testing.assert_close(
        teacher.network(student_preprocessing.normalize(pixels)), expected, atol=1e-4, rtol=1e-4
    )
    assert teacher.network(torch.zeros(2, channels, 20, 20)).shape == (2, 2)


def test_resume_rejects_a_teacher_with_other_weights(finished_run):
    started, resumed = (Classifier(dcnn.load(finished_run), teacher=Teacher(nn.Linear(2, 2))) for _ in "ab")
    started.load_training_state(started.get_training_state(), None)
    with pytest.raises(UserError, match="has other weights than when this run started"):
        resumed.load_training_state(started.get_training_state(), None)


class RunningMeanLoss(nn.Module):
    """Its buffer is state that a resume must restore."""

    def __init__(self, momentum):
        super().__init__()
        self.momentum = momentum
        self.register_buffer("mean", torch.ones(()))

    def forward(self, logits, targets):
        loss = F.cross_entropy(logits, targets)
        self.mean.lerp_(loss.detach(), self.momentum)
        return loss / self.mean.clone()


@pytest.mark.slow
def test_recipe_losses_change_the_run_and_resume_bit_identically(image_directory, finished_run, tmp_path):
    cases = {
        "default": {},
        "bce": {"model.loss": "bce", "model.class_weights": "balanced", "optim.name": "lamb"},
        "custom": {
            "model.loss": {"class_path": f"{__name__}.RunningMeanLoss", "init_args": {"momentum": 0.5}}
        },
        "teacher": {"model.teacher": str(finished_run)},
    }
    for name, overrides in cases.items():
        recipe = make_tiny_recipe(image_directory, overrides | {"trainer.max_steps": 3})
        fit(recipe, tmp_path / name)
        if overrides:
            assert not fit(recipe, tmp_path / f"{name}-stopped", callbacks=[SendSignalCallback(1)]).finished
            resume(tmp_path / f"{name}-stopped", {"imports": [__name__]})
            assert_same_run(tmp_path / name, tmp_path / f"{name}-stopped")
    assert len({read_metrics(tmp_path / name)[0]["train_loss"] for name in cases}) == len(cases)
