"""`compare` takes every method and layer, and changes nothing."""

import random
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import kfac_analysis as ka
import kfac_family as kf
import oracles
from analysis.networks import network, with_closure
from layers.test_models import convolutional, recurrent, transformer, with_odd_parameters
from oracles import error


def test_every_registered_method_is_measured(device):
    report = ka.compare(*with_closure("mlp", device), list(ka.METHODS), steps=4)
    rows = {row["method"]: row for row in report["methods"].rows}
    assert list(rows) == [*ka.METHODS, "identity"]
    assert all(0 < row["best_decrease"] <= 1 + 1e-9 for name, row in rows.items() if name != "soap")
    without_matrix = {"newton-cg-paper", "muon", "sgd", "adam", "rmsprop"}
    assert all(("frobenius" in row) == (name not in without_matrix) for name, row in rows.items())
    assert rows["sgd"]["angle"] == pytest.approx(rows["identity"]["angle"])
    assert rows["newton-cg-paper"]["decrease"] > 0.9
    assert rows["kfac"]["damping"] == rows["kbfgs-paper"]["damping"] == report.settings["damping"]
    assert set(report["factors"].column("method")) >= {"kfac", "ekfac", "kbfgsl", "shampoo", "soap"}


@pytest.mark.parametrize("build", [convolutional, recurrent, transformer, with_odd_parameters])
def test_every_kind_of_layer_is_measured_through_the_optimizers_own_apply(device, build):
    model, x = build()
    model, x = model.to(device, torch.float64), x.to(device, torch.float64 if x.is_floating_point() else None)
    if build is recurrent:
        model.embedding.sparse = False  # sparse gradients are slow, one vector at a time
    target = torch.randn_like(model(x))

    def closure():
        return F.mse_loss(model(x), target)

    opt = kf.KFAC(model, damping=0.01, split="exact")
    opt.step(closure)
    report = ka.compare(opt, closure)
    found = report.tensors["KFAC (live), as it is"]
    assert error(found.inverse(), oracles.dense_inverse(opt, model)) < 1e-8
    names = report["layers"].column("layer")
    assert len(set(names)) == len(names) == len(list(opt.preconditioner.blocks))
    assert sum(report["references-by-layer"].where(matrix="ggn").column("trace")) == pytest.approx(
        float(report.tensors["ggn"].trace())
    )
    stages = report["stages"]
    assert stages.row(stage="best Kronecker")["frobenius"] <= stages.row(stage="exact factors")["frobenius"]
    if build in (recurrent, transformer):  # BatchNorm and the diagonal fallback keep some noise
        assert stages.row(stage="exact statistics")["step"] < 1e-8


class Spherical(kf.MomentFactor):
    """The mean eigenvalue alone."""

    def invert(self, moment, damping):
        return 1 / (moment.diagonal(dim1=1, dim2=2).mean(1).view(-1, 1, 1) + damping)

    def solve(self, inverse, matrix):
        return inverse * matrix


class Lopsided(kf.Kronecker):
    """A faulty rule."""

    def apply(self, matrix):
        return super().apply(matrix) + matrix.roll(1, 2)


def made_of(rule):
    return lambda model: kf.SecondOrder(model, kf.Estimator(kf.Fisher("exact"), rule), lr=0.1, damping=1.0)


def test_a_users_factor_appears_and_a_lost_symmetry_is_shown(device):
    model, x, loss_of = network("mlp", device)
    methods = {"spherical": made_of(kf.Kronecker(Spherical(), split=kf.SquareRoot())), "faulty": made_of(Lopsided())}
    report = ka.compare(model, lambda: loss_of(model(x)), methods, damping=0.04, steps=2)
    a = oracles.damped(oracles.second_moment(oracles.with_ones(x)), 0.2)
    row = report["factors"].row(method="spherical", layer="linear 0", side="A")
    assert row["inverse"] == pytest.approx(error(oracles.identity_like(a) / a.diagonal().mean(), a.inverse()))
    assert [row["method"] for row in report["methods"].rows if "asymmetry" in row] == ["faulty"]


def everything(model, *optimizers):
    streams = torch.get_rng_state(), hash(random.getstate()), np.random.get_state()[1:3]
    cuda = torch.cuda.get_rng_state() if next(model.parameters()).is_cuda else None
    flags = [(p.requires_grad, p.grad, p._version) for p in model.parameters()]
    states = [repr(opt.state_dict()) for opt in optimizers]
    return (
        deepcopy((model.state_dict(), flags, streams, cuda)),
        states,
        [getattr(opt, "diagnostics", 0) for opt in optimizers],
    )


@pytest.mark.parametrize("fails_at", [None, 1, 3, 9])
def test_nothing_changes_even_after_an_exception(device, fails_at):
    model, x, loss_of = network("normalised", device)
    model.register_parameter("idle", nn.Parameter(x.new_ones(2)))
    live = [kf.KBFGS(model), kf.NewtonCG(model), torch.optim.Adam(model.parameters()), kf.EKFAC(model)]
    for opt in live[:3]:
        opt.step(lambda: loss_of(model(x)))
    calls = iter(range(1, 1000))

    def closure():
        random.random(), np.random.rand()
        loss = loss_of(model(x))
        if next(calls) == fails_at:
            raise KeyboardInterrupt
        return loss

    before = everything(model, *live)
    if fails_at:
        with pytest.raises(KeyboardInterrupt):
            ka.compare(model, closure, [*live, "kbfgs-paper"], steps=3)
    else:
        assert ka.compare(model, closure, [*live, "kbfgs-paper"], steps=3).settings["parameters"] == 26
    after = everything(model, *live)
    assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1:] == before[1:]


@pytest.mark.parametrize("method", ["kbfgs", "newton-cg", "soap"])
def test_a_run_goes_on_as_if_it_had_not_been_compared(method):
    def train(look):
        torch.manual_seed(1)
        model, closure = with_closure("normalised")
        opt = kf.METHODS[method](model)
        for step in range(5):
            opt.step(closure)
            if look and step == 2:
                ka.compare(opt, closure, ["kfac"], steps=2, matrix_free=method == "soap", probes=4)
        return model.state_dict()

    assert_close(train(True), train(False), rtol=0, atol=0)


def test_chunks_give_the_report_of_the_whole_batch(device):
    model, x, y = oracles.classification(device=device)

    def summed(rows):
        return lambda: F.cross_entropy(model(x[rows]), y[rows], reduction="sum")

    methods = {"kfac": partial(kf.KFAC, fisher="exact"), "kbfgs": "kbfgs"}
    whole = ka.compare(model, summed(slice(None)), methods, steps=3)
    chunked = ka.compare(model, (summed(rows) for rows in (slice(5), slice(5, None))), methods, steps=3)
    assert_close(chunked.tensors, whole.tensors)


def test_an_optimizer_of_some_parameters_is_compared_on_those_at_its_own_damping():
    model, closure = with_closure("mlp")
    opt = kf.KFAC(model, damping=0.03, weight_decay=0.01, params=model[2].parameters())
    opt.step(closure)
    report = ka.compare(opt, closure)
    assert report.settings["damping"] == pytest.approx(0.04)
    assert error(report.tensors["hessian"], oracles.hessian(closure(), list(model[2].parameters()))) < 1e-10


def test_a_loss_without_a_gauss_newton_matrix_is_compared_with_its_hessian():
    model, x, _ = network("mlp")

    def closure():
        return (model(x) - 1).abs().mean()

    report = ka.compare(model, closure, ["kbfgs"], steps=3)
    assert report.settings["reference"] == "hessian"
    assert error(report.tensors["hessian"], oracles.hessian(closure(), oracles.trainable(model))) < 1e-10
    with pytest.raises(ka.InputError, match="mark_loss"):
        ka.compare(model, closure, ["kbfgs"], reference="ggn")


def test_a_large_model_is_refused_before_it_is_evaluated():
    with pytest.raises(MemoryError, match=r"1,001,000 parameters needs about [\d,.]+ GiB.*matrix_free=True"):
        ka.compare(nn.Linear(1000, 1000), lambda: pytest.fail("evaluated"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["kfca"]}, "Did you mean 'kfac'"),
        ({"methods": [3]}, "A method is a name"),
        ({"methods": [torch.optim.SGD(nn.Linear(1, 1).parameters())]}, "this model's optimizer"),
        ({"reference": "hesian"}, "Did you mean 'hessian'"),
        ({"damping": 0}, "damping must lie"),
        ({"steps": 1}, "steps must be"),
        ({"closure": lambda: torch.ones((), requires_grad=True) * 2}, "depends on none"),
    ],
)
def test_mistakes_are_named(options, message):
    model, closure = with_closure("mlp")
    with pytest.raises((ValueError, TypeError), match=message):
        ka.compare(model, **{"closure": closure} | options)


@pytest.mark.parametrize("method", [kf.KFAC, kf.EKFAC, kf.KBFGS])
def test_a_live_default_is_judged_by_the_damping_and_the_directions_of_its_last_step(method):
    model, x, y = oracles.classification()
    closure, opt = oracles.cross_entropy(model, x, y), method(model, momentum=0.0, averaging=0.0)
    for _ in range(62):
        opt.step(closure)
    assert opt.preconditioner.saturation > 1
    report, gradient = ka.compare(opt, closure), oracles.gradient(model, closure())
    judged = torch.linalg.solve(report.tensors[f"{method.__name__} (live), as it is"], gradient)
    move = oracles.update_of(opt, model, closure)  # it neither measures nor inverts
    assert report["methods"].rows[0]["damping"] == pytest.approx(opt.diagnostics["damping"])
    sizes = [len(oracles.weights(layer)) for layer in oracles.layers_of(model)]
    for real, expected in zip(move.split(sizes), judged.split(sizes), strict=True):
        assert error(-real / real.norm(), expected / expected.norm()) < 1e-8
