"""The LightningModule under a stock Trainer."""

import copy

import pytest
import timm
import torch
from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.nn import functional as F

from dcnn.errors import UserError
from dcnn.recipe.optim import AveragingSettings, OptimSettings
from dcnn.training import Classifier
from dcnn.training.classifier.seeding import StepSeeder

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")

PLAIN_SGD = OptimSettings(lr=0.5, momentum=0, weight_decay=0, schedule="constant")
GENERATOR = torch.Generator().manual_seed(0)
IMAGES, LABELS = torch.randn(6, 3, 16, 16, generator=GENERATOR), torch.arange(6) % 3


class TwoHeadModel(nn.Module):
    """Returns a tuple in eval mode too, as inception_v3 with aux_logits=True does."""

    num_classes = 3

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.main, self.auxiliary = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, images):
        return self.main(images[:, :, 0, 0]), self.auxiliary(images[:, :, 1, 1])


def create_trainer(**options):
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(
        accelerator="cpu", enable_checkpointing=False, num_sanity_val_steps=0, **defaults | options
    )


def fit_steps(classifier, step_count=1, **options):
    """Train on one batch per epoch, and validate on it."""
    trainer = create_trainer(max_epochs=step_count, **options)
    trainer.fit(classifier, *(torch.utils.data.DataLoader([(IMAGES, LABELS)], batch_size=None),) * 2)
    return trainer


def assert_one_step_minimizes(classifier, compute_loss):
    expected = copy.deepcopy(classifier.model)
    compute_loss(*expected(IMAGES)).backward()
    torch.optim.SGD(expected.parameters(), PLAIN_SGD.lr).step()
    fit_steps(classifier)
    torch.testing.assert_close(classifier.model.state_dict(), expected.state_dict())


def test_loss_adds_weighted_auxiliary_losses():
    assert_one_step_minimizes(
        Classifier(TwoHeadModel(), PLAIN_SGD, aux_weight=0.25),
        lambda main, auxiliary: F.cross_entropy(main, LABELS) + 0.25 * F.cross_entropy(auxiliary, LABELS),
    )


def test_loss_can_be_overridden_in_a_subclass_or_on_an_instance():
    class SquaredLogits(Classifier):
        def loss(self, images, targets):
            return self.model(images)[0].square().mean()

    assert_one_step_minimizes(SquaredLogits(TwoHeadModel(), PLAIN_SGD), lambda main, _: main.square().mean())

    classifier = Classifier(TwoHeadModel(), PLAIN_SGD)
    classifier.loss = lambda images, targets: classifier(images)[0].abs().mean()
    assert_one_step_minimizes(classifier, lambda main, _: main.abs().mean())

    classifier = Classifier(TwoHeadModel(), PLAIN_SGD, aux_weight=0)
    classifier.loss = nn.MultiMarginLoss()
    assert_one_step_minimizes(classifier, lambda main, _: F.multi_margin_loss(main, LABELS))


@pytest.mark.parametrize(
    ("criterion", "message"),
    [(nn.CrossEntropyLoss(reduction="none"), r"the shape \(6,\)"), (nn.PReLU(), "has trainable parameters")],
)
def test_unusable_criterion_is_rejected(criterion, message):
    with pytest.raises(UserError, match=message):
        fit_steps(Classifier(TwoHeadModel(), criterion=criterion))


def test_metrics_use_the_main_logits_of_a_tuple():
    classifier = Classifier(TwoHeadModel(), PLAIN_SGD)
    trainer = fit_steps(classifier)
    logits, _ = classifier(IMAGES)
    expected_loss = F.cross_entropy(logits, LABELS).item()
    expected_top1 = 100 * (logits.argmax(1) == LABELS).double().mean().item()
    assert trainer.callback_metrics["lr"] == PLAIN_SGD.lr
    assert classifier.latest_metrics["val_loss"] == pytest.approx(expected_loss)
    loader = torch.utils.data.DataLoader([(IMAGES, LABELS)], batch_size=None)
    (metrics,) = trainer.test(classifier, loader, verbose=False)
    assert (metrics["test_loss"], metrics["test_top1"]) == pytest.approx((expected_loss, expected_top1))


@pytest.mark.parametrize(
    ("precision", "expected_bits"), [("bf16-mixed", [16, 16, 32]), ("32-true", [32] * 3)]
)
def test_only_the_last_validation_leaves_the_training_precision(precision, expected_bits):
    class RecordBits(Callback):
        def on_validation_end(self, trainer, classifier):
            reported_bits.append(classifier.latest_metrics["eval_bits"])

    def record_dtype(module, inputs, output):
        if not module.training:
            actual_bits.append(torch.finfo(output.dtype).bits)

    reported_bits, actual_bits = [], []
    classifier = Classifier(TwoHeadModel(), averaging=AveragingSettings(kind="none"))
    classifier.model.main.register_forward_hook(record_dtype)
    fit_steps(classifier, 3, precision=precision, callbacks=[RecordBits()])
    assert actual_bits == reported_bits == expected_bits


def test_layer_decay_scales_the_learning_rate_by_depth():
    model_args = {
        "img_size": 16,
        "patch_size": 8,
        "embed_dim": 8,
        "depth": 2,
        "num_heads": 1,
        "num_classes": 3,
    }
    model = timm.create_model("vit_tiny_patch16_224", **model_args)
    optimizer = fit_steps(Classifier(model, OptimSettings(lr=0.8, layer_decay=0.5))).optimizers[0]
    learning_rates = {
        parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]
    }
    parameters = (model.pos_embed, *(block.mlp.fc1.weight for block in model.blocks), model.head.weight)
    assert [learning_rates[parameter] for parameter in parameters] == pytest.approx([0.1, 0.2, 0.4, 0.8])


def test_state_dict_restores_the_average_and_its_count():
    trained, restored = Classifier(TwoHeadModel()), Classifier(TwoHeadModel())
    fit_steps(trained, 3)
    restored.load_state_dict(trained.state_dict())
    assert restored.average.count == 3
    assert torch.equal(restored.average.model.main.weight, trained.average.model.main.weight)


def test_seed_depends_only_on_the_step_and_the_stream():
    seeder, keys = StepSeeder(7), [(step, stream) for step in (*range(70), 3) for stream in (0, 1)]
    seeds = [seeder.get_seed(*key) for key in keys]
    assert seeds == [StepSeeder(7).get_seed(*key) for key in keys]
    assert len(set(seeds)) == len(set(keys))
    assert seeds[0] != StepSeeder(8).get_seed(0, 0)
