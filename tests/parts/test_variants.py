"""`replace` changes what it is told to, and nothing else."""

import pytest
import torch

import kfac_family as kf
from loops.harness import Mixed, Run, assert_identical, every_method, leaves


def replaced(method, changes, **options):
    run = Run(method, Mixed, exact=False, **options)
    run.optimizer = run.optimizer.replace(**changes)
    return run


def by_module(model):
    first, *others = model.parameters()
    return [{"params": [first], "lr": 0.01, "weight_decay": 0.1}, {"params": others[:-1]}]


@every_method
def test_with_nothing_replaced_the_steps_are_the_same(method):
    options = {"groups": by_module, "seed": 3, "weight_decay": 0.01}
    expected = Run(method, Mixed, exact=False, **options).train(range(4))
    assert torch.equal(replaced(method, {}, **options).train(range(4)).weights, expected.weights)


@pytest.mark.parametrize(
    ("method", "changes", "options"),
    [
        ("kfac", {"source": kf.Fisher("exact")}, {"fisher": "exact"}),
        ("kfac", {"rule": kf.Eigenbasis(), "decay": 0.5}, {"split": "exact", "decay": 0.5}),
        ("kfac", {"split": kf.SquareRoot(), "damping": 0.1}, {"split": "square-root", "damping": 0.1}),
        ("kfac", {"steps": {kf.Momentum: kf.Nesterov(0.5, debias=True)}}, {"momentum": 0.5}),
        ("kfac", {"steps": {kf.Polyak: None}}, {"trust_region": None}),
        ("kfac", {"steps": {kf.Polyak: kf.TrustRegion(0.02)}}, {"trust_region": 0.02}),
        ("kbfgs-paper", {"outputs": kf.LBFGS(2)}, {"memory": 2}),
        ("newton-cg", {"estimator": kf.ESTIMATORS["ekfac"]()}, {"preconditioner": "ekfac"}),
    ],
)
def test_a_replaced_part_acts_as_the_method_s_own_setting(method, changes, options):
    expected, plain = (Run(method, Mixed, exact=False, **each).train(range(5)).weights for each in (options, {}))
    assert torch.equal(replaced(method, changes).train(range(5)).weights, expected)
    assert not torch.equal(plain, expected)


def test_one_factor_changes_one_place_in_the_recipe():
    own, other = (leaves(replaced("kfac", each).optimizer.recipe.state()) for each in ({}, {"outputs": kf.Diagonal()}))
    differing = {path for path in own | other if own.get(path) != other.get(path)}
    assert differing
    assert all("/rule/settings/outputs/" in path for path in differing)


def test_a_trained_optimizer_gives_a_new_one_and_is_left_alone():
    run = Run("kfac").train(range(3))
    before, fresh = run.state(), run.optimizer.replace(decay=0.1)
    assert (fresh.recipe.steps, list(fresh.preconditioner.blocks)) == (0, [])
    assert_identical(run.state(), before)


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("kfac", {"output": kf.Diagonal()}, "Did you mean 'outputs'"),
        ("kfac", {"outputs": kf.BFGS()}, "go in SecantKronecker"),
        ("kfac", {"outputs": kf.Diagonal}, "must be an instance of Factor"),
        ("kfac", {"steps": kf.Momentum()}, "steps must be an instance of Iterable"),
        ("kfac", {"rule": kf.Orthogonalised()}, "works from gradients"),
        ("kfac", {"decay": 2}, "decay must lie in"),
        ("kfac", {"steps": {kf.Grafting: None}}, "no Grafting to replace"),
        ("newton-cg-paper", {"decay": 0.5}, "no estimator"),
    ],
)
def test_a_change_that_does_not_fit_is_named(method, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replaced(method, changes)


def test_a_scheduler_s_rates_stay_behind():
    opt = Run("kfac", Mixed, groups=by_module).optimizer
    torch.optim.lr_scheduler.LinearLR(opt, 0.01)
    groups = opt.replace().param_groups
    assert [(group["lr"], "initial_lr" in group) for group in groups] == [(0.01, False), (1.0, False)]


def test_settings_that_a_subclass_passes_on_are_kept():
    class Mine(kf.Kronecker):
        def __init__(self, inputs=None, **others):
            super().__init__(inputs, **others)

    rule = Mine(split=kf.SquareRoot()).replace(outputs=kf.Diagonal())
    assert (type(rule), type(rule.split), type(rule.outputs)) == (Mine, kf.SquareRoot, kf.Diagonal)
