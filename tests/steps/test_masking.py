"""Entries whose gradient the user masks."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles
from loops.harness import Run

WITH_MOMENTUM = ["kfac", "ekfac", "kbfgs", "kbfgsl"]
every_default = pytest.mark.parametrize("method", [*WITH_MOMENTUM, "newton-cg"])
DECAYS = [{}, {"weight_decay": 0.01}, {"weight_decay": 0.01, "decoupled_weight_decay": True}]


def masked(run, prune=True):
    """A third of the first layer's weights, and which they are."""
    weight = run.model[0].weight
    held = torch.arange(weight.numel(), device=weight.device).view_as(weight) % 3 == 0
    weight.register_hook(lambda gradient: gradient.masked_fill(held, 0))
    if prune:
        weight.detach()[held] = 0
    return weight.detach(), held


@every_default
@pytest.mark.parametrize("earlier_steps", [0, 10])
@pytest.mark.parametrize(("dtype", "decay"), [*((torch.float32, each) for each in DECAYS), (torch.bfloat16, DECAYS[2])])
def test_pruned_weights_stay_zero_and_the_others_move(method, earlier_steps, dtype, decay, device):
    run = Run(method, dtype=dtype, device=device, **decay).train(range(earlier_steps))
    weight, held = masked(run)
    before = weight.clone()
    for index in range(10, 15):
        run.train([index])
        assert not weight[held].any()
    assert (weight != before)[~held].float().mean() > 0.7


@pytest.mark.parametrize("method", WITH_MOMENTUM)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_a_hook_freezes_keep_their_values(method, dtype, device):
    run = Run(method, dtype=dtype, device=device)
    weight, held = masked(run, prune=False)
    before = weight.clone()
    run.train(range(12))
    assert torch.equal(weight[held], before[held])
    assert (weight != before)[~held].float().mean() > 0.7


@pytest.mark.parametrize("method", WITH_MOMENTUM)
def test_a_hook_freezes_entries_of_a_bias(method):
    run = Run(method)
    bias, before = run.model[0].bias, run.model[0].bias.detach().clone()
    bias.register_hook(torch.tensor([0, 1, 0, 1]).mul)
    run.train(range(5))
    assert (bias != before).tolist() == [False, True, False, True]


def test_decoupled_decay_shrinks_frozen_weights_as_adamw_does():
    run = Run("kfac", weight_decay=0.1, decoupled_weight_decay=True)
    weight, held = masked(run, prune=False)
    before = weight[held]
    run.train(range(5))
    assert oracles.error(weight[held], before * 0.9**5) < 1e-12


@every_default
def test_it_changes_nothing_where_every_entry_has_a_gradient(method):
    run, without = Run(method), Run(method)
    without.optimizer.recipe.rules = [rule for rule in without.optimizer.recipe.rules if type(rule) is not kf.Masking]
    assert torch.equal(run.train(range(4)).weights, without.train(range(4)).weights)


@pytest.mark.parametrize(("momentum", "seen_before"), [(0.7, True), (0.0, True), (0.0, False)])
def test_an_entry_that_one_batch_misses_takes_its_whole_step(momentum, seen_before):
    layer, x, y = nn.Linear(3, 2).double(), torch.randn(16, 3).double(), torch.randn(16, 2).double()
    missing, moves = x * torch.tensor([0, 1, 1]), []
    for swaps in ({}, {kf.Masking: None}):
        opt = kf.KFAC(twin := deepcopy(layer), momentum=momentum).replace(steps=swaps)
        opt.warm_start(lambda twin=twin: F.mse_loss(twin(x), y))
        for batch in (x if seen_before else missing, missing):
            move = oracles.update_of(opt, twin, lambda twin=twin, batch=batch: F.mse_loss(twin(batch), y))
        moves.append(move)
    assert moves[0].all()
    assert torch.equal(*moves)


def test_a_row_that_was_seen_long_ago_still_gets_its_average():
    model, x = nn.Embedding(3, 2), torch.randn(2)
    opt = kf.SecondOrder(
        model,
        kf.ESTIMATORS["kfac"](),
        lr=0.1,
        damping=1.0,
        steps=[kf.Momentum(0.7), kf.Averaging(recent=1), kf.Masking()],
    )
    for index in range(330):
        before = model.weight[2].clone()
        opt.step(lambda index=index: F.mse_loss(model(torch.tensor([0, 2 if index == 40 else 1])), x.expand(2, 2)))
    assert (model.weight[2] != before).all()
