"""Newton-CG against a dense transcription of simpleNN, and against scipy's optimum."""

import gc
import weakref
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles
from oracles import error

METHODS = [pytest.param(kf.NewtonCG, id="default"), pytest.param(kf.NewtonCG.paper, id="paper")]


def squared(outputs, targets):
    return F.mse_loss(outputs, targets, reduction="sum") / len(outputs)


def transcription(model, x, targets, subsets, decay, damping):
    """Yield lambda, the CG count, alpha and rho of each iteration."""

    def objective(w):
        oracles.set_weights(model, w)
        return squared(model(x), targets) + decay * w @ w / 2

    for subset in subsets:
        w = oracles.weights(model)
        f, slope = objective(w), oracles.gradient(model, squared(model(x), targets)) + decay * w
        j = oracles.jacobian(model(x[subset]), oracles.trainable(model))
        g = oracles.damped(2 * j.T @ j / len(subset), decay)
        d, r, p, count = 0 * w, -slope, -slope, 0
        while r.norm() > 0.1 * slope.norm():
            product, size = g @ p + damping * p, r @ r
            d, r = d + size / (p @ product) * p, r - size / (p @ product) * product
            p, count = r + (r @ r) / size * p, count + 1
        alpha = 1.0
        while objective(w + alpha * d) - f > 1e-4 * alpha * slope @ d:
            alpha /= 2
        rho = float(((objective(w + alpha * d) - f) / (alpha * slope @ d + alpha**2 * d @ g @ d / 2)).detach())
        yield [damping, count, alpha, rho]
        damping *= 3 / 2 if rho < 0.25 else 2 / 3 if rho > 0.75 else 1


@pytest.mark.parametrize("sizes", [[24], [10, 10, 4]], ids=["whole", "chunks"])
def test_paper_recipe_follows_the_transcription(sizes, device):
    model, x, y = oracles.classification(24, device=device)
    targets, subsets = F.one_hot(y, 3).to(x), [torch.randperm(24)[:5] for _ in range(14)]
    twin, start = deepcopy(model), oracles.weights(model)
    expected = list(transcription(twin, x, targets, subsets, 0.01, 1.0))
    assert min(row[2] for row in expected) < 1  # the line search and both moves of lambda are covered
    assert min(row[3] for row in expected) < 0.25 < 0.75 < max(row[3] for row in expected)

    def closure(rows):
        return squared(model(x[rows]), targets[rows])

    opt = kf.NewtonCG.paper(model, weight_decay=0.01)
    for subset, row in zip(subsets, expected, strict=True):
        sample = [partial(closure, rows) for rows in subset.split(5 if len(sizes) == 1 else 3)]
        opt.step([partial(closure, rows) for rows in torch.arange(24).split(sizes)], curvature=sample)
        assert [opt.diagnostics[name] for name in ("damping", "cg_iterations", "step_scale", "rho")] == pytest.approx(
            row
        )
    assert error(oracles.weights(model) - start, oracles.weights(twin) - start) < 1e-8


def test_subsample_of_a_summed_loss_is_scaled_to_the_whole():
    model, x, y = oracles.classification(12)
    loss = partial(F.cross_entropy, reduction="sum")
    curvature = 3 * oracles.gauss_newton(model, model(x[:4]), lambda outputs: loss(outputs, y[:4]))
    expected = -torch.linalg.solve(oracles.damped(curvature, 1.0), oracles.gradient(model, loss(model(x), y)))
    opt = kf.NewtonCG.paper(model, tolerance=1e-12, damping=1.0, line_search=False)
    update = oracles.update_of(opt, model, lambda: loss(model(x), y), curvature=lambda: loss(model(x[:4]), y[:4]))
    assert error(update, expected) < 1e-9


@pytest.mark.parametrize("method", METHODS)
def test_reaches_the_optimum_of_logistic_regression(method, device):
    x = torch.randn(200, 10).double() * torch.logspace(-0.5, 0.5, 10)
    y = (x @ torch.randn(10).double()).sigmoid().bernoulli()
    a, labels = oracles.with_ones(x).numpy(), y.numpy()

    def objective(w):
        slope = a.T @ (scipy.special.expit(a @ w) - labels) / len(a) + 0.01 * w
        return np.mean(np.logaddexp(0, a @ w) - labels * (a @ w)) + 0.01 * w @ w / 2, slope

    optimum = scipy.optimize.minimize(objective, np.zeros(11), jac=True, method="BFGS", tol=1e-10).x
    model, x, y = nn.Linear(10, 1).to(device, torch.float64), x.to(device), y.to(device)
    opt = method(model, weight_decay=0.01)
    for _ in range(40):
        opt.step(lambda: F.binary_cross_entropy_with_logits(model(x)[:, 0], y))
    w = oracles.weights(model).cpu().numpy()
    assert np.linalg.norm(objective(w)[1]) < 1e-6
    np.testing.assert_allclose(w, optimum, atol=1e-5)


@pytest.mark.parametrize("spoiled", [1e3, torch.nan])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore:A step was rejected")  # its closure keeps state on purpose
def test_failed_line_search_is_bounded_and_restores_the_weights(method, spoiled):
    model, x, y = oracles.classification()
    start, calls = oracles.weights(model), []

    def closure():
        calls.append(None)
        return F.cross_entropy(model(x), y) + (0 if len(calls) == 1 else spoiled)

    opt = method(model, weight_decay=0.1)
    opt.step(closure)
    failed = opt.diagnostics
    assert torch.equal(oracles.weights(model), start)
    assert failed["rejected"]
    assert len(calls) < 60
    assert oracles.update_of(opt, model, oracles.cross_entropy(model, x, y)).any()
    assert opt.diagnostics["damping"] > failed["damping"]


@pytest.mark.parametrize("method", METHODS)
def test_graphs_alive_do_not_grow_with_the_chunks(method):
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)
            counts.append(len(alive))

    peaks = []
    gc.disable()  # a graph that only the cycle collector frees is memory too
    try:
        for chunks in (2, 8):
            torch.manual_seed(0)
            alive, counts, (model, x, y) = weakref.WeakSet(), [], oracles.classification()
            opt = method(model, max_iterations=3)
            with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
                for _ in range(2):
                    opt.step([oracles.cross_entropy(model, x, y)] * chunks)
            peaks.append(max(counts))
            assert not alive
    finally:
        gc.enable()
    assert 0 < peaks[1] <= peaks[0]


def test_default_stays_near_the_least_squares_loss_on_batches_smaller_than_the_width(device):
    x = torch.randn(4096, 24, device=device)
    y = x @ torch.randn(24, 1, device=device) + torch.randn(4096, 1, device=device)
    ones = F.pad(x, (0, 1), value=1.0)
    least = F.mse_loss(ones @ torch.linalg.lstsq(ones, y).solution, y)
    model = nn.Linear(24, 1).to(device)
    opt, losses = kf.NewtonCG(model), []
    for rows in torch.randint(4096, (80, 20)):
        opt.step(lambda rows=rows: F.mse_loss(model(x[rows]), y[rows]))
        losses.append(F.mse_loss(model(x), y).detach())
    assert torch.stack(losses[40:]).mean() < 2 * least


def ill_conditioned():
    model, x = oracles.mlp(6, 10, 3), torch.randn(40, 6).double() * torch.logspace(-1, 1, 6)
    return model, x, torch.randn(40, 3).double()


@pytest.mark.parametrize("options", [{}, {"preconditioner": None}], ids=["preconditioned", "plain"])
def test_tight_limits_give_the_dense_solution(options):
    model, x, y = ill_conditioned()
    opt = kf.NewtonCG(model, damping=1e-3, tolerance=1e-11, max_iterations=2000, line_search=False, **options)
    opt = opt.replace(steps=[])
    for _ in range(2):  # the second solve has a warm start
        curvature = oracles.gauss_newton(model, model(x), lambda outputs: squared(outputs, y))
        expected = -torch.linalg.solve(oracles.damped(curvature, 1e-3), oracles.gradient(model, squared(model(x), y)))
        assert error(oracles.update_of(opt, model, lambda: squared(model(x), y)), expected) < 1e-7
        assert 30 < opt.diagnostics["cg_iterations"] < 2000


def test_cg_stops_for_lack_of_progress_only_if_no_limit_is_given():
    (model, x, y), counts = ill_conditioned(), []
    for limits in {}, {"max_iterations": 25, "tolerance": 1e-9}, {"tolerance": 1e-9}:
        opt = kf.NewtonCG(copy := deepcopy(model), damping=1e-6, preconditioner=None, **limits)
        opt.step(lambda copy=copy: squared(copy(x), y))
        counts.append(opt.diagnostics["cg_iterations"])
    assert counts[0] < 25
    assert counts[1:] == [25, 50]


@pytest.mark.parametrize(
    ("size", "cost", "options"), [(1, 0.08, {}), (4, 0.04, {}), (4, 0.04, {"preconditioner": None})]
)
def test_small_batches_do_not_ruin_a_trained_model(size, cost, options):
    x, model = torch.randn(4096, 10), nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 3))
    y, adam = (x[:, :3] + x[:, 3:6].abs()).argmax(1), torch.optim.Adam(model.parameters(), 0.03)
    for rows in torch.randint(len(x), (200, 256)):
        adam.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        adam.step()
    opt, before = kf.NewtonCG(model, **options), (model(x).argmax(1) == y).float().mean()
    for rows in torch.randint(len(x), (80, size)):
        opt.step(lambda rows=rows: F.cross_entropy(model(x[rows]), y[rows]))
    assert (model(x).argmax(1) == y).float().mean() > before - cost > 0.85


def test_steps_on_small_batches_ignore_the_scale_of_the_loss_and_survive_a_checkpoint():
    start, x, y = oracles.classification(60)

    def run(scale, pause=None):
        model = deepcopy(start)
        build = partial(kf.NewtonCG(model).replace, steps=[])  # so that only the policy asks for the remaining loss
        opt = build()
        for index, rows in enumerate(torch.arange(60).split(4)):
            if index == pause:
                state, opt = opt.state_dict(), build()
                opt.load_state_dict(state)
                assert not opt.recipe.damping.relative
            opt.step(lambda rows=rows, model=model: scale * F.cross_entropy(model(x[rows]), y[rows]))
        return oracles.weights(model)

    plain = run(1.0)
    assert max(error(run(scale), plain) for scale in (1e-6, 1e6)) < 1e-6
    assert torch.equal(run(1.0, pause=10), plain)


def test_large_batches_without_noise_are_fitted_closely():
    teacher, model = oracles.mlp(4, 6, 2), oracles.mlp(4, 12, 2)
    opt, losses = kf.NewtonCG(model), []
    for x in torch.randn(40, 500, 4).double():
        losses.append(opt.step(lambda x=x: F.mse_loss(model(x), teacher(x).detach())))
    assert losses[-1] < 1e-5 * losses[0]


def test_a_new_task_is_learnt_after_the_loss_has_rounded_to_zero():
    x, model = torch.randn(32, 4), nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 2))
    opt, y = kf.NewtonCG(model), (x[:, 0] > 0).long()
    for labels, steps in (y, 60), (1 - y, 40):
        for _ in range(steps):
            opt.step(lambda labels=labels: F.cross_entropy(model(x), labels))
        assert F.cross_entropy(model(x), labels) < 1e-3


def test_validation_costs_and_changes_nothing_on_a_full_batch():
    def run(validate):
        torch.manual_seed(0)
        model, x, calls = oracles.mlp(4, 6, 2), torch.randn(32, 4).double(), []
        opt = kf.NewtonCG(model, damping=kf.LevenbergMarquardt(10.0, True, validate=validate), weight_decay=1e-2)
        for _ in range(6):
            opt.step(lambda: calls.append(1) or F.mse_loss(model(x), x[:, :2].sin()))
        return model.state_dict(), len(calls)

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


@pytest.mark.parametrize("heads", [1, 2])
def test_tasks_that_take_turns_do_not_drive_lambda_up(heads):
    x = torch.randn(128, 4)
    y = torch.stack([x[:, 0].sin(), x[:, 1] * x[:, 2]], dim=1)
    model = nn.ModuleList([nn.Linear(4, 24), *(nn.Linear(24, 2) for _ in range(heads))])

    def loss(task):
        return F.mse_loss(model[1 + task % heads](model[0](x).tanh())[:, task], y[:, task])

    opt = kf.NewtonCG(model)
    for index in range(60):
        opt.step(partial(loss, index % 2))
    assert opt.recipe.damping.value < 1e3
    assert max(loss(0), loss(1)) < 0.03
