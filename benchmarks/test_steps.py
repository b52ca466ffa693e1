"""What a step costs, in gradient times."""

from itertools import product

import pytest
import torch
from workloads import Workload

import kfac_family as kf
from kfac_analysis.training.memory import peak_bytes

AVERAGED_TARGETS = {"mnist-autoencoder": 1.8, "mnist-cnn": 1.15, "shakespeare-lstm": 1.4}
DEFAULTS = ["kfac", "ekfac", "kbfgs", "kbfgsl", "shampoo", "soap", "kl-shampoo", "muon", "foof"]
SETTLED, CYCLE = 144, 48  # from this step on the default intervals repeat, with at most this period


# A skipped step does less work, and would flatter the figures.
pytestmark = pytest.mark.filterwarnings("error:A step was skipped")


def built(method, workload, **settings):
    return kf.METHODS[method](workload.model, weight_decay=workload.problem.weight_decay, **settings)


def stepping(opt, workload, interface="closure"):
    def ordinary():
        opt.zero_grad()
        with opt.record(closure := workload.closure()):
            closure().backward()
        opt.step()

    return ordinary if interface == "record" else lambda: opt.step(workload.closure())


def settle(opt, step):
    """Take the first steps, and move the clock past the early, more frequent statistics. Return their peak memory."""
    peak = peak_bytes(lambda: (step(), step()))
    opt.recipe.steps = SETTLED
    return peak


@pytest.mark.parametrize("method", ["kbfgs-paper", "kbfgsl-paper", "kfac-paper"])
def test_published_step(method, device, ratio):
    workload = Workload.of("mnist-autoencoder", device)
    opt = built(method, workload, lr=0.1)  # the published rates are close to diverging, and cost the same
    opt.warm_start(workload.closure() for _ in range(8))
    step = stepping(opt, workload)
    for _ in range(20):  # K-FAC inverts on each of these
        step()
    ratio(step, workload.gradient, rounds=40, average=True, target=2.7)


@pytest.mark.parametrize("problem", ["mnist-autoencoder", "mnist-cnn", "shakespeare-lstm", "shakespeare-transformer"])
def test_step_that_collects_statistics(problem, device, ratio):
    workload = Workload.of(problem, device)
    opt = built("kfac", workload, lr=1e-3, statistics=1, inverses=kf.Interval(None))
    step = stepping(opt, workload)
    step()
    ratio(step, workload.gradient, rounds=15, target=1.8 if problem == "mnist-cnn" else None)


@pytest.mark.parametrize(
    ("method", "problem"),
    [*product(DEFAULTS, ["wide", "deep"]), *product(["kfac", "kbfgs"], [*AVERAGED_TARGETS, "shakespeare-transformer"])],
)
def test_default_step(method, problem, device, ratio):
    workload = Workload.of(problem, device)
    opt = built(method, workload)
    step = stepping(opt, workload)
    peak = settle(opt, step)
    target = AVERAGED_TARGETS.get(problem) if method == "kfac" else None
    ratio(step, workload.gradient, rounds=CYCLE, average=True, target=target, peak=peak)


@pytest.mark.parametrize(("method", "problem"), [*product(DEFAULTS, ["wide"]), ("kfac", "deep"), ("kfac", "mnist-cnn")])
def test_ordinary_loop(method, problem, device, ratio):
    workload = Workload.of(problem, device)
    opt = built(method, workload)
    step = stepping(opt, workload, "record")
    peak = settle(opt, step)
    ratio(step, workload.gradient, rounds=CYCLE, average=True, target=AVERAGED_TARGETS.get(problem), peak=peak)


@pytest.mark.parametrize("problem", ["tiny", "wide", "deep"])
@pytest.mark.parametrize("method", ["newton-cg", "newton-cg-paper"])
def test_newton_step_of_at_most_ten_products(method, problem, device, ratio):
    workload = Workload.of(problem, device)
    step = stepping(built(method, workload, max_iterations=10), workload)
    step()
    ratio(step, workload.gradient, rounds=5, average=True)


@pytest.mark.parametrize(
    ("method", "interface"),
    [*product(DEFAULTS, ["closure", "record"])],
)
def test_tiny_model(method, interface, device, ratio):
    workload, other = Workload.of("tiny", device), Workload.of("tiny", device)
    opt, adam = built(method, workload), torch.optim.Adam(other.model.parameters())
    step = stepping(opt, workload, interface)
    peak = settle(opt, step)

    def adam_step():
        other.gradient()
        adam.step()

    target = 2.5 if method == "kfac" else None
    ratio(step, adam_step, rounds=4 * CYCLE, unit="Adam steps", average=True, target=target, peak=peak)


class Empty(kf.Cholesky):
    pass


class OwnInverse(kf.Cholesky):
    def invert(self, moment, damping):
        return super().invert(moment, damping)


class OwnProduct(kf.Cholesky):
    def solve(self, inverse, matrix):
        return inverse @ matrix


class GroupwiseProduct(kf.Cholesky, groupwise=True):
    solve = OwnProduct.solve


@pytest.mark.parametrize("factor", [Empty, OwnInverse, OwnProduct, GroupwiseProduct])
def test_subclass_step(factor, device, ratio):
    def settled(kind):
        workload = Workload.of("deep", device)
        opt = built("kfac", workload).replace(inputs=kind(), outputs=kind())
        settle(opt, step := stepping(opt, workload))
        return step

    ratio(settled(factor), settled(kf.Cholesky), rounds=3 * CYCLE, unit="median steps of its parent", memory=False)
