"""The trust region, the limit on each layer's change and averaging, against their formulas."""

from copy import deepcopy
from typing import ClassVar

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles
from kfac_family.steps.decay_fit import DecayFit
from oracles import error


class Spy(kf.StepRule):
    """Shows the step as the rules before it left it."""

    transient = ("seen", "decrease")
    consults: ClassVar = {"predicted decrease": False}

    def shape_update(self, step, update):
        self.seen, self.decrease = (step, flat(update)), step.reports_for(self).get("predicted decrease")
        return update


def flat(vector):
    return torch.cat([part.flatten() for part in vector.values()])


def fitted_pace(steps, remaining_losses):
    """The size of the slope of the weighted least-squares line, plus its standard error."""
    weights = np.diff([0, *steps] ** np.array(3)) / steps[-1] ** 3
    x, y = np.log(steps), np.log(remaining_losses)
    line = np.polyfit(x, y, 1, w=weights**0.5)
    residual, spread = weights @ (y - np.polyval(line, x)) ** 2, weights @ (x - weights @ x) ** 2
    return (residual / spread * (weights @ weights)) ** 0.5 + abs(line[0])


def test_fit_is_the_slope_of_a_weighted_fit(device):
    steps, fit = [1, 2, 3, 5, 9, 21, 33, 45], DecayFit()
    remaining_losses = 7 * np.array(steps) ** -0.4 * np.random.default_rng(0).uniform(0.8, 1.2, len(steps))
    for step, remaining in zip(steps, remaining_losses, strict=True):
        fit.observe(step, torch.tensor(remaining, device=device))
        assert (fit.exponent() > 1e30) == (step == 1)
    assert float(fit.exponent()) == pytest.approx(fitted_pace(steps, remaining_losses))


@pytest.mark.parametrize(
    ("settings", "momentum", "binding"),
    [
        ({"fraction": 1e-3}, 0.0, "fraction"),
        ({"fraction": 1e-3}, 0.8, "fraction"),
        ({"fraction": 9.0, "max_gain": 0.05, "pace": None}, 0.0, "gain"),
        ({"fraction": 9.0, "pace": 0.3}, 0.5, "gain"),
        ({"fraction": 9.0, "max_change": 0.01}, 0.0, "change"),
    ],
)
def test_trust_region_follows_its_formula(settings, momentum, binding, device):
    model, x, y = oracles.classification(device=device)
    settings = {"max_gain": 2.5, "pace": 2.0, "max_change": None} | settings
    rules = [kf.Momentum(momentum), kf.TrustRegion(**settings), Spy()]
    opt = kf.SecondOrder(model, kf.ESTIMATORS["kfac"](statistics=3), lr=0.3, damping=0.01, steps=rules)
    layers, bound_by = [layer for layer in model if isinstance(layer, nn.Linear)], set()
    steps, losses, remaining, usual, peak, gain = [], [], None, None, None, settings["max_gain"]
    trust, cuts = 0.5, set()
    for t in range(1, 180 if binding == "fraction" and not momentum else 30):
        sizes = [oracles.weights(layer).norm().clamp(min=(layer.out_features / 3) ** 0.5) for layer in layers]
        rows = torch.randint(len(x), (6,))
        louder = {14: 3.5, 17: 30, 20: 900}.get(t, 1) if binding == "change" else 1  # not on a step that measures
        loss = float(opt.step(lambda rows=rows, louder=louder: louder * F.cross_entropy(model(x[rows]), y[rows])))
        step, update = opt.recipe.rules[-1].seen
        if t % 3 == 1:
            steps, losses, remaining = [*steps, t], [*losses, loss], (loss + (remaining or loss)) / 2
            if settings["pace"] and t > 1:
                gain = min(settings["max_gain"], settings["pace"] * max(fitted_pace(steps, losses), t**-0.5))
        length = max(
            1e-4, float(flat(step.direction) @ flat(step.signal)) / remaining * (1 + momentum) / (1 - momentum)
        )
        trust += (1 - trust) / (t + 7) if t > 1 else 0
        if t > 8:
            cuts.add(cut := np.clip(8 * peak / length, 1 / 3, 1))
            trust = max(0.1, trust * cut)
        usual = length if t <= 8 else usual + max(0.05, 8 / t) * (min(length, 8 * usual) - usual)
        peak = length if t <= 8 else max(length, 0.75 * peak)
        usual = min(usual, 4 * peak)
        length = max(usual, length / 8)
        assert float(opt.recipe.rules[-1].decrease) == pytest.approx(length)
        scales = {"none": 1, "fraction": (settings["fraction"] / length) ** 0.5, "gain": gain / length}
        parts = flat(step.direction).split([len(oracles.weights(layer)) for layer in layers])
        expected = []
        for layer, size, part in zip(layers, sizes, parts, strict=True):
            if settings["max_change"]:
                share = 3 if layer is layers[-1] else trust
                scales["change"] = float(settings["max_change"] * size / part.norm()) * share
            bound_by.add(min(scales, key=scales.get))
            expected.append(-0.3 * min(scales.values()) * part)
        assert error(update, torch.cat(expected)) < 1e-6
    assert binding in bound_by
    assert binding != "change" or {1 / 3, 1} < cuts


def test_the_input_side_relaxes_while_the_predicted_decrease_is_small(device):
    layer = nn.Linear(4, 3, bias=False).to(device, torch.float64)
    x = torch.randn(12, 4, dtype=torch.float64, device=device)
    y = 9 * x[:, :3]  # a fit can be perfect, so the decrease nears 2 as the damping falls
    estimator, rules = kf.ESTIMATORS["kfac"]("exact", statistics=1, inverses=2), [kf.TrustRegion(), Spy()]
    opt = kf.SecondOrder(layer, estimator, lr=0.0, damping=kf.Relaxing(0.04), steps=rules)
    share, decrease, losses, factors = 1.0, None, [], set()
    for t in range(1, 22):
        if t > 1 and t % 2:
            pace = fitted_pace(range(1, t), losses) if t > 17 else 0
            factors.add(factor := np.clip((decrease / (2 + 40 * min(1, pace / 1.25) ** 4)) ** 2, 0.1, 10))
            share = np.clip(share * factor, 1e-12, 1)
        losses.append(float(opt.step(lambda t=t: F.mse_loss(layer(x), y) / t**0.45)))
        assert float(opt.recipe.damping.input_share) == pytest.approx(share, rel=1e-6, abs=0)
        decrease = float(opt.recipe.rules[-1].decrease)  # the trust region's test checks it
    assert len(factors) > 1

    (block,) = opt.preconditioner.blocks
    a, g = (block.rule.moments[side][0] for side in ("inputs", "outputs"))
    a = a + 1e-4 * max(0, 1 - share / 1e-3) * a.diagonal().diag()
    relaxed, full = (oracles.trace_ratio(a, g, each * opt.diagnostics["damping"]) for each in (share, 1))
    assert error(oracles.dense_inverse(opt, layer), torch.kron(full[1], relaxed[0]).inverse()) < 1e-9


@pytest.mark.parametrize("method", [kf.KFAC, kf.EKFAC, kf.KBFGS])
def test_an_input_in_other_units_does_not_hide_the_rest(method):
    model, x = nn.Linear(10, 1), torch.randn(2048, 10)
    y = x @ torch.randn(10, 1) + 0.1 * torch.randn(2048, 1)
    x[:, 9] *= 1000
    rows = oracles.with_ones(x).double()
    least = F.mse_loss(rows @ torch.linalg.lstsq(rows, y.double()).solution, y.double())
    opt = method(model)
    for batch in torch.randint(len(x), (250, 64)):
        opt.step(lambda batch=batch: F.mse_loss(model(x[batch]), y[batch]))
    assert F.mse_loss(model(x), y) < 1.1 * least


@pytest.mark.parametrize("method", [kf.KFAC, kf.EKFAC, kf.KBFGS])
def test_a_converged_fit_of_collinear_inputs_stays_put(method):
    """The decrease vanishes at the optimum, so the input side's damping falls to its least."""
    features = torch.randn(256, 6)
    x = torch.cat([F.one_hot(torch.randint(12, (256,))).float(), features, features], dim=1)
    model, y = nn.Linear(24, 2), features[:, :2] + torch.randn(256, 2)
    rows = oracles.with_ones(x).double()
    least = F.mse_loss(rows @ torch.linalg.pinv(rows) @ y.double(), y.double())
    opt = method(model)
    for _ in range(200):
        opt.step(lambda: F.mse_loss(model(x), y))
    assert opt.recipe.damping.input_share < 1e-9
    assert F.mse_loss(model(x), y) < 1.0001 * least
    assert model.weight.abs().max() < 1.2


def plain(model, rule, **options):
    """The estimator is nothing but its damping, so the direction is the gradient."""
    estimator = kf.Estimator(kf.GradientMoments(), kf.Entrywise(power=0), fallback=kf.Entrywise(power=0))
    return kf.SecondOrder(model, estimator, lr=0.1, damping=1.0, steps=[rule], **options)


def test_averaging_is_the_schedule_free_recursion(device):
    model, x, y = oracles.classification(device=device)
    twin, opt = deepcopy(model), plain(model, kf.Averaging(0.7, recent=3))
    average = iterate = weights = oracles.weights(model)
    for t in range(1, 20):
        opt.step(oracles.cross_entropy(model, x, y))
        oracles.set_weights(twin, weights)
        gradient = torch.autograd.grad(oracles.cross_entropy(twin, x, y)(), list(twin.parameters()))
        iterate = iterate - 0.1 * nn.utils.parameters_to_vector(gradient)
        average = average + min(1, 3 / t) * (iterate - average)
        weights = 0.3 * iterate + 0.7 * average
        assert error(oracles.weights(model), weights) < 1e-12


def test_averaging_follows_the_rate_at_once_and_leaves_idle_parameters_alone():
    model, x = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)]).double(), torch.randn(8, 3).double()
    opt = plain(model, kf.Averaging(recent=1))
    for index in range(9):
        idle = oracles.weights(model[1 - index % 2])
        opt.step(lambda index=index: model[index % 2](x).square().mean())
        assert torch.equal(oracles.weights(model[1 - index % 2]), idle)
    updates = []
    for rate in (0.1, 0.025, 0.0):
        copy, again = deepcopy((model, opt))
        again.param_groups[0]["lr"] = rate
        updates.append(oracles.update_of(again, copy, lambda copy=copy: (copy[0](x) + copy[1](x)).square().mean()))
    assert error(4 * updates[1], updates[0]) < 1e-12
    assert not updates[2].any()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.skipped, self.trunk = (nn.Linear(4, 4) for _ in range(4))
        self.cell, self.offset = nn.GRU(4, 4), nn.Parameter(torch.ones(4))

    def forward(self, x):
        shared = self.trunk(x).tanh()
        skipped = self.skipped(shared)
        return self.first(shared) + self.second(skipped.relu()) + skipped + self.cell(shared)[0] + self.offset


def test_output_layers_are_those_that_feed_no_other():
    model, x = Branches(), torch.randn(5, 6, 4)
    opt, resumed = kf.KFAC(model), kf.KFAC(model)
    opt.step(lambda: F.mse_loss(model(x), x))
    resumed.load_state_dict(opt.state_dict())
    for each in (opt, resumed):
        names = {layout.names[0] for layout in each.preconditioner.blocks.output_layers}
        assert names == {"first.weight", "second.weight"}


def test_change_limit_keeps_the_direction_and_raises_lambda(device):
    model, x, y = oracles.classification(device=device)
    layers = [layer for layer in model if isinstance(layer, nn.Linear)]
    sizes = [oracles.weights(layer).norm().clamp(min=(layer.out_features / 3) ** 0.5) for layer in layers]
    updates, values = [], []
    for max_change in (1e9, 1e-3):
        copy, policy = deepcopy(model), kf.LevenbergMarquardt(1.0)
        opt = kf.SecondOrder(copy, kf.ESTIMATORS["kfac"](), lr=0.1, damping=policy, steps=[kf.ChangeLimit(max_change)])
        updates.append(oracles.update_of(opt, copy, oracles.cross_entropy(copy, x, y)))
        values.append(opt.recipe.damping.value)
    parts = updates[0].split([len(oracles.weights(layer)) for layer in layers])
    largest = max(part.norm() / size for part, size in zip(parts[:-1], sizes, strict=False))
    assert error(updates[1], updates[0] * 1e-3 / largest) < 1e-9
    assert values[0] < 1 < values[1]


def test_newton_keeps_the_weights_under_batch_norm_from_leaping():
    model = nn.Sequential(nn.Linear(20, 30), nn.BatchNorm1d(30), nn.ReLU(), nn.Linear(30, 10))
    opt = kf.NewtonCG(model, damping=kf.LevenbergMarquardt(1e-2, relative=True))
    x, y, before = torch.randn(16, 20), torch.randint(10, (16,)), oracles.weights(model[0])
    opt.step(lambda: F.cross_entropy(model(x), y))
    assert 0 < (oracles.weights(model[0]) - before).norm() <= 0.2001 * max(before.norm(), 10**0.5)


def test_a_rejected_step_leaves_no_pull_behind():
    model, x, y = oracles.classification()
    closure, opt = oracles.cross_entropy(model, x, y), plain(model, kf.Averaging(recent=1))
    opt.recipe.rules.append(kf.Backtracking(max_trials=1))
    opt = kf.SecondOrder(model, opt.preconditioner.blocks.estimators[0], lr=1e4, damping=1.0, steps=opt.recipe.rules)
    for _ in range(3):
        opt.step(closure)
        assert opt.diagnostics["rejected"]
    opt.param_groups[0]["lr"] = 0.1
    gradient = nn.utils.parameters_to_vector(torch.autograd.grad(closure(), list(model.parameters())))
    assert error(oracles.update_of(opt, model, closure), -0.1 * (0.25 + 0.75 / 4) * gradient) < 1e-12


def test_a_layer_that_is_thawed_between_measurements_is_found_to_be_inner():
    model, x, y = oracles.classification()
    model[0].requires_grad_(False)
    opt = kf.KFAC(model, statistics=4)
    for index in range(9):
        model[0].requires_grad_(index > 4)
        opt.step(oracles.cross_entropy(model, x, y))
    assert {layout.names[0] for layout in opt.preconditioner.blocks.output_layers} == {f"{len(model) - 1}.weight"}


def test_newton_fits_a_distant_linear_model_of_bare_parameters():
    model = nn.ParameterDict({"w": torch.zeros(4, 1).double(), "b": torch.zeros(1).double()})
    x, truth, opt = torch.randn(64, 4).double(), torch.randn(4, 1).double(), kf.NewtonCG(model)
    for _ in range(20):
        opt.step(lambda: F.mse_loss(x @ model["w"] + model["b"], x @ truth + 1000))
    assert error(model["w"].detach(), truth) < 1e-4


def test_a_rise_of_the_loss_is_no_stall():
    fit = DecayFit()
    for step in range(12, 1200, 12):
        fit.observe(step, torch.tensor(1.0 if step < 1100 else 30.0))
    assert fit.exponent() > 1


@pytest.mark.parametrize(
    ("options", "zero"),
    [
        ({}, 1e-3),  # the default shortens its steps as the loss saturates
        ({"damping": kf.Relaxing(), "momentum": 0.0, "trust_region": kf.TrustRegion()}, 1e-6),
    ],
)
def test_training_goes_on_when_new_data_follows_a_loss_of_zero(options, zero):
    x, model = torch.randn(2048, 8), nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    y, opt = (x @ torch.randn(8, 4)).argmax(1), kf.KFAC(model, **options)
    for rows in torch.randint(32, (500, 32)):
        opt.step(lambda rows=rows: F.cross_entropy(model(x[rows]), y[rows]))
    assert F.cross_entropy(model(x[:32]), y[:32]) < zero
    assert model(x).mean(1).abs().max() < 100  # rounding has not driven the logits' common offset
    for rows in torch.randint(len(x), (200, 32)):
        opt.step(lambda rows=rows: F.cross_entropy(model(x[rows]), y[rows]))
    assert (model(x).argmax(1) == y).float().mean() > 0.93  # the classes are linearly separable
