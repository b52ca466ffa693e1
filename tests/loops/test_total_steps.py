"""The schedule that `total_steps` gives, against the same rates set by hand."""

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

import kfac_family as kf
from loops.harness import Run, assert_identical, assert_same_steps, every_method, through_a_file


def factor(index, total):
    """Straight lines between the corners of the schedule, which is mirrored at its last step."""
    rise = np.interp(index + 1, [0, 0.02 * total], [0, 1])
    fall = np.interp(index + 1, [0.8 * total + 1, total, 1.2 * total - 1], [1, 5 / total, 1])
    return float(min(rise, fall))


def by_hand(run, totals, steps, scheduler=lambda index: 1.0):
    rates = [group["lr"] for group in run.optimizer.param_groups]
    for index in range(steps):
        for group, rate, total in zip(run.optimizer.param_groups, rates, totals, strict=True):
            group["lr"] = rate * scheduler(index) * (factor(index, total) if total else 1.0)
        run.train([index])
    return run


def test_the_rate_rises_stays_falls_and_rises_again():
    opt = Run("kfac", lr=0.5, total_steps=1000).optimizer
    shares = {0: 0.05, 9: 0.5, 19: 1, 400: 1, 800: 1, 900: 0.5, 999: 0.005, 1000: 0.01, 1098: 0.5, 5000: 1}
    assert {index: 2 * opt.rates_at(index)[0] for index in shares} == pytest.approx(shares)


@every_method
def test_every_method_warms_up(method):
    assert_same_steps(Run(method, total_steps=150).train(range(4)), by_hand(Run(method), [150], 4))


@every_method
def test_decoupled_decay_and_a_scheduler_follow_it_past_the_end(method):
    options = {"weight_decay": 0.05, "decoupled_weight_decay": True}
    run = Run(method, total_steps=12, **options)
    scheduler, rate = ExponentialLR(run.optimizer, 0.9), run.optimizer.defaults["lr"]
    for index in range(15):
        run.train([index])
        scheduler.step()
    assert run.optimizer.param_groups[0]["lr"] == pytest.approx(rate * 0.9**15)
    assert_same_steps(run, by_hand(Run(method, **options), [12], 15, lambda index: 0.9**index), 1e-6)


@pytest.mark.parametrize("method", ["kfac", "kbfgs", "soap"])
@pytest.mark.parametrize("total", [1, 10])
def test_steps_past_the_end_still_train(method, total):
    run = Run(method, total_steps=total).train([0] * total)
    before = run.closure(0)()
    assert run.train([0] * 20).closure(0)() < 0.95 * before


@pytest.mark.parametrize("method", ["kfac", "kbfgs", "shampoo"])
@pytest.mark.parametrize("own", [200, None])
def test_a_group_may_have_its_own(method, own):
    def groups(**first):
        return lambda model: [{"params": model[0].parameters(), **first}, {"params": model[2].parameters()}]

    run = Run(method, groups=groups(total_steps=own), total_steps=10).train(range(11))
    assert_same_steps(run, by_hand(Run(method, groups=groups()), [own, 10], 11))


@every_method
def test_a_checkpoint_keeps_it(method):
    unbroken = Run(method, total_steps=200).train(range(2))
    resumed = Run(method, total_steps=7).load(through_a_file(unbroken.state()))
    assert_identical(resumed.train([2]).state(), unbroken.train([2]).state())


def test_a_run_without_an_end_is_given_one_when_it_resumes():
    saved = Run("kfac").train(range(5)).state()
    resumed = Run("kfac", total_steps=10).load(saved).train(range(5, 10))
    assert_identical(resumed.state(), Run("kfac", total_steps=10).train(range(10)).state())


def test_a_skipped_step_does_not_count():
    run = Run("kfac", total_steps=200)
    with pytest.warns(RuntimeWarning, match="skipped"):
        run.optimizer.step(lambda: run.closure(0)() * torch.nan)
    assert_identical(run.train(range(2)).state(), Run("kfac", total_steps=200).train(range(2)).state())


def test_replace_keeps_it():
    assert Run("kfac", total_steps=100).optimizer.replace(outputs=kf.Diagonal()).rates_at(0) == [0.5]


@pytest.mark.parametrize("value", [0, -3, 2.5, float("inf"), True, "100"])
def test_a_bad_value_is_named(value):
    with pytest.raises(ValueError, match="total_steps must be a whole number"):
        Run("kfac", total_steps=value)
    with pytest.raises(ValueError, match="total_steps must be a whole number"):
        Run("soap", groups=lambda model: [{"params": model.parameters(), "total_steps": value}])
