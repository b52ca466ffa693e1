"""The examples' results, from dense matrices that are built without the library."""

import re
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.distributions import MultivariateNormal, Normal

from oracles import damped, error, gauss_newton, gradient, identity_like, jacobian, kfac_factors, trainable, weights


def run(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py")))


def dense(model, x, loss_of, corrected=False):
    """The K-FAC or EKFAC matrix of dense layers, in float64."""
    model, x, blocks, start = model.double(), x.double(), [], 0
    exact = gauss_newton(model, model(x), loss_of) if corrected else None
    for a, g in kfac_factors(model, x, loss_of):
        entries = torch.arange(len(g) * len(a)).view(len(g), len(a))
        order = torch.cat([entries[:, :-1].flatten(), entries[:, -1]])  # the weight, then the bias
        block, own = torch.kron(g, a)[order][:, order], slice(start, start := start + len(order))
        if corrected:
            basis = torch.kron(*(torch.linalg.eigh(each)[1].contiguous() for each in (g, a)))[order]
            block = basis * (basis.T @ exact[own, own] @ basis).diagonal() @ basis.T
        blocks.append(block.detach())
    return torch.block_diag(*blocks)


def test_laplace():
    found = run("laplace")
    model, x, y, precision = found.model, found.x.double(), found.y.double(), found.precision.double()
    evidence = found.log_evidence(found.precision)

    def likelihood(outputs):
        return Normal(outputs, found.noise).log_prob(y).sum()

    hessian = damped(dense(model, x, lambda outputs: -likelihood(outputs)), precision)
    mode = weights(model)
    prior = MultivariateNormal(0 * mode, precision_matrix=precision * identity_like(mode))
    posterior = MultivariateNormal(mode, precision_matrix=hessian)
    assert abs(evidence - (likelihood(model(x)) + prior.log_prob(mode) - posterior.log_prob(mode))) < 0.05
    j = jacobian(model(found.new.double()), trainable(model))
    assert error(found.variances, (j @ hessian.inverse() @ j.T).diagonal() + found.noise**2) < 0.01
    assert found.variances[2] > 3 * found.variances[0]


def test_influence():
    found = run("influence")
    model, x, y = found.model, found.x.double(), found.y
    curvature = damped(dense(model, x, partial(F.cross_entropy, target=y), corrected=True), found.damping)
    own = jacobian(F.cross_entropy(model(x), y, reduction="none"), trainable(model))
    test = gradient(model, F.cross_entropy(model(found.test_x.double()), found.test_y))
    assert error(found.scores, own @ torch.linalg.solve(curvature, test) / len(x)) < 1e-3
    assert (found.scores.argsort()[:8] < 10).sum() >= 6


def test_elastic_weight_consolidation(capsys):
    found = run("ewc")
    (x, y), moved = found.first, found.learners["plain"]
    pull = gradient(moved, found.penalty(moved))
    curvature = dense(found.model, x, partial(F.cross_entropy, target=y))
    assert error(pull, found.strength * curvature @ (weights(moved) - found.anchor).double()) < 1e-3
    plain, _, *consolidated = map(float, re.findall(r"\d\.\d\d", capsys.readouterr().out))
    assert plain < 0.6 < 0.85 < min(consolidated)
