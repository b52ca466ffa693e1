"""The preconditioner by itself, against Kronecker products written out."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
from loops.harness import METHODS, Mixed, Run, assert_identical, records_layers
from oracles import error


def regression(device="cpu"):
    torch.manual_seed(0)
    layer, x = nn.Linear(3, 2, bias=False).to(device, torch.float64), torch.randn(12, 3).to(device, torch.float64)
    chunks = [lambda part=part: F.mse_loss(layer(part), part[:, :2]) for part in x.split(5)]
    return layer, chunks, torch.kron(torch.eye(2).to(x), x.T @ x / 12)


EXACT = kf.Estimator(kf.Fisher("exact"), kf.Eigenbasis())


def alone(layer, chunks):
    preconditioner = kf.Preconditioner(layer, EXACT)
    preconditioner.update(iter(chunks))
    preconditioner.invert(0.1, weight_decay=0.2)
    return preconditioner


def warm_started(layer, chunks):
    opt = kf.SecondOrder(layer, EXACT, lr=1, damping=0.1, weight_decay=0.2)
    opt.warm_start(chunks)
    return opt.preconditioner


@pytest.mark.parametrize("make", [alone, warm_started])
@pytest.mark.parametrize("lead", [(), (1,), (2,), (0,)])
def test_it_inverts_the_damped_curvature_for_a_vector_or_a_stack(make, lead, device):
    layer, chunks, hessian = regression(device)
    vector = torch.randn(*lead, 2, 3).to(hessian)
    expected = vector.flatten(-2) @ torch.linalg.inv(hessian + 0.3 * torch.eye(6).to(hessian))
    torch.testing.assert_close(make(layer, chunks).apply({"weight": vector})["weight"].flatten(-2), expected)
    assert layer.weight.grad is None


@pytest.mark.parametrize("method", [method for method in METHODS if records_layers(method)])
def test_a_product_after_a_warm_start_changes_no_later_step(method):
    runs = Run(method, Mixed), Run(method, Mixed)
    for run in runs:
        run.optimizer.warm_start([run.closure(20), run.closure(21)])
    vector = {name: torch.ones_like(each) for name, each in runs[0].model.named_parameters() if name != "temperature"}
    product = runs[0].optimizer.preconditioner.apply(vector)
    assert all(each.any() and each.isfinite().all() for each in product.values())
    assert_identical(*(run.train(range(2)).state() for run in runs))


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        (torch.ones(6), "is a dict from parameter names"),
        ({"wieght": torch.ones(2, 3)}, "Did you mean 'weight'"),
        ({"weight": torch.ones(3, 2)}, r"weight has shape \(2, 3\)"),
        ({"weight": torch.ones(1, 1, 2, 3)}, r"weight has shape \(2, 3\)"),
    ],
)
def test_a_wrong_vector_is_named(vector, message):
    with pytest.raises((TypeError, ValueError), match=message):
        alone(*regression()[:2]).apply(vector)


def test_it_says_what_is_missing():
    layer, chunks, _ = regression()
    preconditioner, vector = kf.Preconditioner(layer, EXACT), {"weight": torch.ones(2, 3)}
    with pytest.raises(ValueError, match="weight has no statistics yet"):
        preconditioner.apply(vector)
    preconditioner.update(chunks)
    with pytest.raises(ValueError, match="not been inverted"):
        preconditioner.apply(vector)
    for name in ("shampoo", "kbfgs"):
        with pytest.raises(ValueError, match="come from an optimizer's steps"):
            kf.Preconditioner(layer, kf.ESTIMATORS[name]()).update(chunks)


@pytest.mark.parametrize("nested", [False, True])
def test_the_lambdas_of_a_generator_keep_their_own_chunks(nested):
    layer, _, _ = regression()
    x = torch.randn(12, 3).double()

    def chunks():
        inner = (lambda: F.mse_loss(layer(part), part[:, :2]) for part in x.split(5))  # noqa: B023
        yield from inner

    closures = chunks() if nested else (lambda: F.mse_loss(layer(part), part[:, :2]) for part in x.split(5))  # noqa: B023
    assert error(kf.ggn(layer, closures).to_dense(), torch.kron(torch.eye(2).double(), x.T @ x / 12)) < 1e-12


def test_ekfac_notices_a_generator_that_overwrites_its_batches_but_not_dropout():
    layer, _, _ = regression()
    x, buffer = torch.randn(12, 3).double(), torch.empty(4, 3).double()
    with pytest.raises(ValueError, match="buffer is reused"):
        kf.ekfac(layer, (buffer.copy_(part) for part in x.split(4)), loss=lambda part: layer(part).square().mean())
    noisy = (part + torch.randn_like(part) for part in x.split(4))
    assert kf.ekfac(layer, noisy, loss=lambda part: layer(F.dropout(part)).square().mean()).trace() > 0
