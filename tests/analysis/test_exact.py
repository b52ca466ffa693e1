"""The exact matrices and factors, and the stages between them and a method."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import nn

import kfac_analysis as ka
import kfac_family as kf
import oracles
from analysis.networks import network, with_closure
from kfac_analysis.comparison import layers
from kfac_analysis.comparison.kronecker import nearest_kronecker
from kfac_analysis.comparison.site import visiting
from kfac_family.core.vectors import unflatten
from oracles import TOLERANCE, damped, error

DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)


@DTYPES
@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm"])
def test_the_references_are_those_of_autograd(device, dtype, name):
    model, x, loss_of = network(name, device, dtype)
    found = ka.compare(model, lambda: loss_of(model(x)), []).tensors

    model, x, loss_of = (
        model.cpu().double(),
        x.cpu().double(),
        partial(F.cross_entropy, target=loss_of.keywords["target"].cpu()),
    )
    named = dict(model.named_parameters())

    def loss(flat):
        return loss_of(torch.func.functional_call(model, unflatten(flat, named), x))

    each = oracles.jacobian(loss_of(model(x), reduction="none"), oracles.trainable(model))
    assert error(found["hessian"], torch.autograd.functional.hessian(loss, oracles.weights(model))) < TOLERANCE[dtype]
    assert error(found["ggn"], oracles.gauss_newton(model, model(x), loss_of)) < TOLERANCE[dtype]
    assert error(found["empirical"], each.T @ each / len(each)) < TOLERANCE[dtype]


def row_blocks(matrix, z):
    """The sum over examples and positions of the channels-by-channels blocks of a matrix over z."""
    examples, channels = z.shape[:2]
    return torch.einsum("nctndt->cd", matrix.view(examples, channels, z[0, 0].numel(), examples, channels, -1))


@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize("convolution", [False, True])
def test_g_is_the_sum_of_the_curvature_at_each_row_of_outputs(device, convolution, coupled):
    first, shape = (nn.Conv1d(2, 3, 2), (5, 2, 3)) if convolution else (nn.Linear(2, 3), (5, 2))
    norm = nn.BatchNorm1d(3, affine=False) if coupled else nn.Identity()
    rest = nn.Sequential(norm, nn.Tanh(), nn.Flatten(), nn.Linear(6 if convolution else 3, 2))
    model, x = nn.Sequential(first, rest).to(device, torch.float64), torch.randn(shape).to(device, torch.float64)
    loss_of = partial(F.cross_entropy, target=torch.randint(2, (5,)).to(device))
    with visiting(model, lambda: loss_of(model(x))) as site:
        factors = layers.exact_layers(site)[0].factors

    z = first(x).detach().requires_grad_()
    jacobian = oracles.jacobian(rest(z), [z])
    assert error(factors["hessian"][0], row_blocks(oracles.hessian(loss_of(rest(z)), [z]), z)) < 1e-10
    assert (
        error(factors["ggn"][0], row_blocks(jacobian.T @ oracles.output_hessian(rest(z), loss_of) @ jacobian, z))
        < 1e-10
    )
    rows = x.unfold(2, 2, 1).transpose(1, 2).reshape(-1, 4) if convolution else x
    a = oracles.second_moment(oracles.with_ones(rows))  # in some order of the columns
    assert error(torch.linalg.eigvalsh(factors["inputs"][0]), torch.linalg.eigvalsh(a)) < 1e-10


def test_a_g_that_is_only_estimated_is_named(monkeypatch):
    monkeypatch.setattr(layers, "MAX_PRODUCTS", 8)
    note = ka.compare(*with_closure("cnn"), [])["factors"].note
    assert "For conv 0 it would take over" in note


@DTYPES
def test_the_error_is_zero_where_kfac_is_exact(device, dtype):
    model = nn.Linear(4, 3).to(device, dtype)
    x, y = (torch.randn(20, width).to(device, dtype) for width in (4, 3))
    methods = {
        "exact": partial(kf.KFAC, fisher="exact", split="exact"),
        "ekfac": partial(kf.EKFAC, fisher="exact", split="exact"),
    }
    report = ka.compare(model, lambda: F.mse_loss(model(x), y), methods, reference="hessian", steps=3)
    tolerance = 1e-12 if dtype == torch.float64 else 1e-4
    assert max(report["stages"].column("frobenius")) < tolerance
    assert max(report["factors"].column("factor")) < tolerance
    for name in methods:
        row = report["methods"].row(method=name)
        assert max(row["frobenius"], row["spectral"], row["spectral_scaled"], row["angle"] / 100) < tolerance
        assert [row["condition"], row["decrease"], row["best_decrease"]] == pytest.approx([1, 1, 1], abs=tolerance)


def test_a_deep_linear_network_loses_only_what_lies_between_its_layers(device):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).to(device, torch.float64)
    x, y = (torch.randn(20, width).to(device, torch.float64) for width in (3, 2))
    stages = ka.compare(model, lambda: F.mse_loss(model(x), y), [])["stages"]
    assert stages.row(stage="block diagonal")["step"] > 0.1
    assert stages.row(stage="best Kronecker")["step"] + stages.row(stage="exact factors")["step"] < 1e-12


@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm"])
def test_neither_the_best_kronecker_product_nor_ekfac_is_worse_than_kfac(device, name):
    methods = {"kfac": partial(kf.KFAC, split="exact"), "ekfac": partial(kf.EKFAC, split="exact")}
    stages = ka.compare(*with_closure(name, device), methods, steps=2)["stages-by-layer"]
    best, factors, kfac, ekfac = (
        np.array(stages.where(method=method, stage=stage).column("frobenius"))
        for method, stage in [
            ("all", "best Kronecker"),
            ("all", "exact factors"),
            *((m, "exact statistics") for m in methods),
        ]
    )
    assert kfac == pytest.approx(factors)  # two separate computations of A and G
    assert (best <= kfac + 1e-12).all()
    assert (ekfac <= kfac + 1e-12).all()
    assert ekfac.sum() < kfac.sum() - 1e-4


@pytest.mark.parametrize(("outputs", "inputs"), [(2, 3), (3, 2)])
def test_the_nearest_kronecker_product_is_the_one_that_alternating_least_squares_finds(device, outputs, inputs):
    root = torch.randn(6, 6, dtype=torch.float64, device=device)
    block = (root @ root.T).view(outputs, inputs, outputs, inputs)
    a = oracles.identity_like(block[0, :, 0])
    for _ in range(300):
        g = torch.einsum("oipj,ij->op", block, a) / a.square().sum()
        a = torch.einsum("oipj,op->ij", block, g) / g.square().sum()
    assert error(nearest_kronecker(block.view(6, 6), 1, outputs), torch.kron(g.contiguous(), a.contiguous())) < 1e-9


@pytest.mark.parametrize(("method", "reference"), [("kfac", "ggn"), ("kbfgs", "hessian"), ("shampoo", "empirical")])
def test_the_measures_follow_their_definitions(device, method, reference):
    model, closure = with_closure("mlp", device)
    opt = kf.METHODS[method](model, damping=0.01)
    for _ in range(3):
        opt.step(closure)
    report = ka.compare(model, closure, {"it": opt}, reference=reference, damping=0.02)

    exact, p = report.tensors[reference].cpu(), oracles.dense_inverse(opt, model).cpu()
    r, c, g = damped(exact, 0.02), p.inverse(), oracles.gradient(model, closure()).cpu()
    values, basis = torch.linalg.eigh(exact)
    convex = damped(basis * values.abs() @ basis.T, 0.02)
    newton, step, spectrum = torch.linalg.solve(convex, g), p @ g, torch.linalg.eigvals(p @ convex).real

    def relative(scale, order):
        return float(torch.linalg.norm(scale * c - r, order) / torch.linalg.norm(r, order))

    def share(d):
        return float((g @ d - d @ convex @ d / 2) / (g @ newton / 2))

    expected = {
        "frobenius": relative(1, "fro"),
        "spectral": relative(1, 2),
        "frobenius_scaled": minimize_scalar(relative, (0, 1), args=("fro",)).fun,
        "spectral_scaled": minimize_scalar(relative, (0, 1), args=(2,)).fun,
        "condition": float(spectrum.max() / spectrum.min()),
        "angle": float(F.cosine_similarity(step, newton, 0).acos().rad2deg()),
        "decrease": share(step),
        "best_decrease": -minimize_scalar(lambda length: -share(length * step)).fun,
    }
    row = report["methods"].row(method="it")
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert report["distances"].row(method="it", layer="all")[reference] == pytest.approx(expected["frobenius"])
    last = slice(25, None)
    assert report["layers"].row(layer="linear 2")["frobenius"] == pytest.approx(error(c[last, last], r[last, last]))


def test_kbfgs_is_judged_against_the_hessian_at_the_outputs(device):
    model, x, loss_of = network("mlp", device)
    opt = kf.KBFGS.paper(model, lr=0.3, damping=0.09)
    for _ in range(4):
        opt.step(lambda: loss_of(model(x)))
    row = ka.compare(opt, lambda: loss_of(model(x)))["factors"].row(layer="linear 0", side="G")

    z = model[0](x).detach().requires_grad_()
    g = row_blocks(oracles.hessian(loss_of(model[1:](z)), [z]), z)
    learnt = next(iter(opt.preconditioner.blocks)).rule.learnt["outputs"][0]
    assert row["inverse"] == pytest.approx(error(learnt, damped(g, 0.3).inverse()))
    assert row["factor"] == pytest.approx(error(damped(learnt.inverse(), -0.3), g))
