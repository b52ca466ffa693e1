"""What the untuned methods promise."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles
from oracles import error

SCALE_FREE = [kf.KFAC, kf.EKFAC, kf.KBFGS, kf.KBFGSL]


def trajectory(method, model, loss, steps=24):
    model = deepcopy(model)
    start, opt = oracles.weights(model), method(model)
    for _ in range(steps):
        opt.step(lambda: loss(model))
    return oracles.weights(model) - start


def regression(device):
    layers = [nn.Linear(5, 8), nn.LayerNorm(8), nn.PReLU(), nn.Linear(8, 3)]
    model = nn.Sequential(*layers).to(device, torch.float64)
    return model, *(torch.randn(40, width, dtype=torch.float64, device=device) for width in (5, 3))


@pytest.mark.parametrize("method", SCALE_FREE)
@pytest.mark.parametrize(("factor", "constant"), [(1e3, 0.0), (1e-3, 0.0), (1.0, 1e6), (1.0, -50.0)])
@pytest.mark.parametrize("written", ["by torch", "by hand"])
def test_steps_ignore_the_scale_and_the_constant_of_the_loss(method, factor, constant, written, device):
    model, x, y = regression(device)

    def loss(model, factor=1.0, constant=0.0):
        outputs = model(x)
        if written == "by torch":
            return factor * F.mse_loss(outputs, y) + constant
        return kf.mark_loss(factor * (outputs - y).square().mean() + constant, outputs)

    changed = trajectory(method, model, lambda model: loss(model, factor, constant))
    assert error(changed, trajectory(method, model, loss)) < 1e-6


@pytest.mark.parametrize("method", SCALE_FREE)
def test_steps_ignore_the_scale_of_the_loss_when_layers_are_wider_than_the_batch(method, device):
    """The factors then have null spaces, whose eigenvectors are chosen by rounding."""
    model = nn.Sequential(nn.Linear(10, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 2))
    model, batches = model.to(device, torch.float64), torch.randn(12, 4, 12, dtype=torch.float64, device=device)
    moves = []
    for factor in (1.0, 1e3):
        opt = method(twin := deepcopy(model))
        for batch in batches:
            opt.step(lambda b=batch, twin=twin, factor=factor: factor * F.mse_loss(twin(b[:, :10]), b[:, 10:]))
        moves.append(oracles.weights(twin) - oracles.weights(model))
    assert error(*moves) < 1e-6


def test_ekfac_starts_as_kfac_with_the_same_factored_damping(device):
    model, x, y = regression(device)
    updates = [
        trajectory(lambda model, method=method: method(model, fisher="exact"), model, lambda m: F.mse_loss(m(x), y), 1)
        for method in (kf.EKFAC, kf.KFAC)
    ]
    assert error(*updates) < 1e-9


@pytest.mark.parametrize("method", [kf.KBFGS, kf.KBFGSL, kf.KBFGS.paper])
def test_noisy_pairs_do_not_freeze_a_norm_layer(method):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 3))
    x, y, opt = torch.randn(64, 6), torch.randint(3, (64,)), method(model)
    for rows in torch.randint(64, (48, 16)):
        opt.step(lambda rows=rows: F.cross_entropy(model(x[rows]), y[rows]))
        rule = opt.preconditioner.blocks.of_name["2.weight"].rule
        assert rule.outputs.solve(rule.learnt["outputs"], torch.ones(8, 1, 1)).min() > 0.24


def test_a_problem_without_noise_is_solved_exactly():
    x = torch.randn(256, 10) * torch.logspace(0, 1, 10)
    y, model = x @ torch.randn(10, 3) + torch.randn(256, 3), nn.Linear(10, 3)
    opt = kf.KFAC(model)
    for _ in range(120):
        opt.step(lambda: F.mse_loss(model(x), y))
    solution = torch.linalg.lstsq(F.pad(x, (0, 1), value=1.0), y).solution.T
    assert error(torch.cat([model.weight, model.bias[:, None]], dim=1).detach(), solution) < 1e-4


def composite_losses():
    def distance(model, x, y):
        return (model[0](x) - y).abs().mean()

    def marked(model, x, y):
        outputs = model[0](x)
        return kf.mark_loss(F.l1_loss(outputs, y) + 1e-4 * F.mse_loss(outputs, y), outputs)

    def smooth(model, x, y):
        outputs = model[0](x)
        return kf.mark_loss(((outputs - y).square() + 1e-6).sqrt().mean(), outputs)

    for method in (kf.KFAC, kf.KBFGS):
        yield method, marked
        yield method, smooth
        yield method, lambda model, x, y: distance(model, x, y) + 1e-4 * F.mse_loss(model[0](x), y)
    yield kf.KBFGS, lambda model, x, y: distance(model, x, y) + 1e-3 * model[1](x).square().mean()
    yield kf.KBFGS, lambda model, x, y: torch.cdist(model[0](x), y, p=1).diagonal().mean()  # no second derivative


@pytest.mark.parametrize(("method", "loss"), list(composite_losses()))
def test_nearly_linear_and_mixed_losses_reach_the_least_absolute_fit(method, loss):
    """The targets are an exact linear function, so every one of these losses has the same known minimiser."""
    x, truth = torch.randn(64, 4), torch.randn(1, 4)
    model = nn.ModuleList([nn.Linear(4, 1, bias=False), nn.Linear(4, 1)])
    opt = method(model)
    for _ in range(200):
        opt.step(lambda: loss(model, x, x @ truth.T))
    assert error(model[0].weight.detach(), truth) < 0.08


@pytest.mark.parametrize("method", [kf.KFAC, kf.KBFGS, kf.Shampoo])
def test_a_head_that_sits_out_the_due_steps_is_still_factorised(method):
    heads, x, y = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)]), torch.randn(16, 3), torch.randn(16, 2)
    opt, seen = method(heads, inverses=4), []
    for index in range(26):
        opt.step(lambda head=heads[index % 2]: F.mse_loss(head(x), y))
        seen.append(opt.preconditioner.blocks.of_name["1.weight"].rule.inverses["inputs"] if index else None)
    assert seen[-1] is not seen[-9]
