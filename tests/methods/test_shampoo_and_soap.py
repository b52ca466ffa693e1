"""Shampoo and SOAP against transcriptions that take one parameter's gradients in turn."""

import pytest
import torch
from torch import nn

import kfac_family as kf
import oracles
from oracles import error

LR, BETA1, BETA2, STEPS = 0.01, 0.9, 0.8, 12


def power(matrix, exponent):
    values, basis = torch.linalg.eigh(matrix)
    return basis * values**exponent @ basis.T


def shampoo(w, gradient_at, epsilon, every, grafting, decay, max_width):
    m = left = right = squares = adam = 0
    for k in range(1, STEPS + 1):
        d = (gradient_at(k, w) + decay * w).view(len(w), -1)
        m, adam = BETA1 * m + (1 - BETA1) * d, 0.999 * adam + 0.001 * d**2
        left, right, squares = (
            BETA2 * old + (1 - BETA2) * new for old, new in ((left, d @ d.T), (right, d.T @ d), (squares, d**2))
        )
        mean, weight = m / (1 - BETA1**k), 1 - BETA2**k
        if (k - 1) % every == 0:
            sides = [oracles.split_for(side, max_width) for side in (left, right)]
            roots = [power(oracles.damped(side / weight, epsilon), -1 / 4) for side in sides]
        p = mean / (squares / weight + epsilon).sqrt() if w.ndim == 1 else roots[0] @ mean @ roots[1]
        if grafting is not None:
            p = p / p.norm() * (mean if grafting == "sgd" else mean / ((adam / (1 - 0.999**k)).sqrt() + 1e-8)).norm()
        w = w - LR * p.view_as(w)
    return w


def soap(w, gradient_at, epsilon, every, decay, max_width):
    d, rotated = gradient_at(1, w).view(len(w), -1), w.ndim > 1
    sides = [(1 - BETA2) * oracles.split_for(side, max_width) for side in (d @ d.T, d.T @ d)]
    q = [torch.linalg.eigh(side)[1].flip(1) if rotated else oracles.identity_like(side) for side in sides]
    m = v = 0
    w = (1 - LR * decay) * w  # decoupled decay acts at every call, as in AdamW
    for k in range(1, STEPS):
        d = gradient_at(k + 1, w).view(len(w), -1)
        x = q[0].T @ d @ q[1]
        m, v = BETA1 * m + (1 - BETA1) * x, BETA2 * v + (1 - BETA2) * x**2
        p = q[0] @ (m / (v.sqrt() + epsilon)) @ q[1].T
        w = (1 - LR * decay) * (w - LR * (1 - BETA2**k) ** 0.5 / (1 - BETA1**k) * p.view_as(w))
        sides = [
            BETA2 * old + (1 - BETA2) * oracles.split_for(new, max_width)
            for old, new in zip(sides, (d @ d.T, d.T @ d), strict=True)
        ]
        if rotated and k % every == 0:
            unrotated = q[0] @ m @ q[1].T
            for axis, side in enumerate(sides):
                order = (q[axis].T @ side @ q[axis]).diagonal().argsort(descending=True)
                v, q[axis] = v.index_select(axis, order), torch.linalg.qr(side @ q[axis][:, order]).Q
            m = q[0].T @ unrotated @ q[1]
    return w


def distance(shape, device, optimizer, transcription):
    """On a quadratic whose centre and scales change at each step."""
    model = nn.ParameterList([torch.randn(shape)]).to(device, torch.float64)
    (w,), (centres, scales) = model, torch.randn(2, STEPS + 1, *shape).to(device, torch.float64)
    start = w.detach().clone()
    expected = transcription(start, lambda k, w: scales[k] ** 2 * (w - centres[k]))
    opt = optimizer(model)
    for k in range(1, STEPS + 1):
        opt.zero_grad()
        ((scales[k] * (w - centres[k])).square().sum() / 2).backward()
        opt.step()
    return error(w - start, expected - start)


@pytest.mark.parametrize("shape", [(4, 3), (5,), (3, 2, 2), (7, 5)])
@pytest.mark.parametrize(
    ("every", "grafting", "decay", "max_width"),
    [(1, None, 0.0, 9), (3, "adam", 0.0, 9), (2, "sgd", 0.0, 3), (1, None, 0.0, 4), (1, None, 0.1, 9)],
)
def test_shampoo_follows_the_transcription(shape, every, grafting, decay, max_width, device):
    def optimizer(model):
        options = {"grafting": grafting, "inverses": every, "weight_decay": decay, "max_width": max_width}
        return kf.Shampoo(model, LR, 1e-4, BETA1, decay=BETA2, **options)

    assert (
        distance(shape, device, optimizer, lambda *args: shampoo(*args, 1e-4, every, grafting, decay, max_width))
        < 1e-10
    )


# The matrices are square, because the first basis is arbitrary where the first gradient has a null space.
@pytest.mark.parametrize(("shape", "max_width"), [((4, 4), 9), ((5,), 9), ((4, 2, 2), 9), ((7, 8), 5)])
@pytest.mark.parametrize(("every", "decay"), [(10, 0.0), (3, 0.1), (1, 0.0)])
def test_soap_follows_the_transcription(shape, max_width, every, decay, device):
    def optimizer(model):
        options = {"weight_decay": decay, "decoupled_weight_decay": True, "max_width": max_width}
        return kf.SOAP(model, LR, 1e-3, BETA1, inverses=every, decay=BETA2, **options)

    assert distance(shape, device, optimizer, lambda *args: soap(*args, 1e-3, every, decay, max_width)) < 1e-10
