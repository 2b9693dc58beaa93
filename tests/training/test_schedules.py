import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.scheduler import CosineLRScheduler, PolyLRScheduler
from torch.optim import lr_scheduler

from dcnn.recipe.optim import OptimSettings, compute_learning_rate

STEPS_PER_EPOCH, EPOCH_COUNT = 5, 20
TORCH_SCHEDULES = {
    "constant": lambda o: lr_scheduler.ConstantLR(o, 1.0),
    "exponential": lambda o: lr_scheduler.StepLR(o, 8 * STEPS_PER_EPOCH, 0.96),
    "step": lambda o: lr_scheduler.MultiStepLR(o, [3 * STEPS_PER_EPOCH, 12 * STEPS_PER_EPOCH], 0.1),
    "polynomial": lambda o: lr_scheduler.PolynomialLR(o, STEPS_PER_EPOCH * EPOCH_COUNT, 0.5),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS_PER_EPOCH * EPOCH_COUNT),
}


def compute_learning_rates(total_steps=STEPS_PER_EPOCH * EPOCH_COUNT, **optim_settings):
    return [
        compute_learning_rate(OptimSettings(**optim_settings), step, STEPS_PER_EPOCH, total_steps)
        for step in range(total_steps)
    ]


@pytest.mark.parametrize("name", TORCH_SCHEDULES)
def test_schedule_matches_torch(name):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler = TORCH_SCHEDULES[name](optimizer)
    for rate in compute_learning_rates(schedule=name, milestones=[12, 3]):
        assert rate == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_triangular_schedule_rises_and_falls_linearly():
    assert compute_learning_rates(8, schedule="triangular", lr=6, peak=0.25) == pytest.approx(
        [3, 6, 6, 5, 4, 3, 2, 1]
    )


def test_warmup_rises_to_the_peak_and_the_curve_follows():
    assert compute_learning_rates(10, schedule="polynomial", power=1, lr=5, warmup_epochs=1) == pytest.approx(
        [1, 2, 3, 4, 5, 5, 4, 3, 2, 1]
    )


def test_warmup_takes_at_most_half_of_a_short_run():
    assert max(compute_learning_rates(10, warmup_epochs=5)) == pytest.approx(0.1)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from([*TORCH_SCHEDULES, "triangular"]), st.integers(1, 60), st.floats(0, 20))
def test_learning_rate_is_positive_and_at_most_the_peak(name, total_steps, warmup_epochs):
    assert all(
        0 < rate <= 0.1 + 1e-12
        for rate in compute_learning_rates(total_steps, schedule=name, warmup_epochs=warmup_epochs)
    )


@pytest.mark.parametrize(
    ("name", "timm_class"), [("cosine", CosineLRScheduler), ("polynomial", PolyLRScheduler)]
)
def test_min_lr_matches_timm(name, timm_class):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler = timm_class(optimizer, t_initial=10, lr_min=0.02)
    for step, rate in enumerate(compute_learning_rates(10, schedule=name, min_lr=0.02)):
        scheduler.step(step)
        assert rate == pytest.approx(optimizer.param_groups[0]["lr"])


def test_min_lr_bounds_the_step_schedule():
    rates = compute_learning_rates(15, schedule="step", milestones=[1, 2], min_lr=0.005)
    assert rates[::STEPS_PER_EPOCH] == pytest.approx([0.1, 0.01, 0.005])


def test_reference_batch_size_scales_both_learning_rates():
    scaled = OptimSettings(lr=0.4, min_lr=0.2, reference_batch_size=256).scale_to_batch_size(64)
    assert (scaled.lr, scaled.min_lr) == (0.1, 0.05)
