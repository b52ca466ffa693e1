"""The pseudo-code of docs/methods.md, "The defaults", in plain torch."""

import re
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles


def is_due(t, share, longest):
    gap = min(longest, 2 ** max(0, ((t - 1) // share).bit_length() - 1))
    return (t - 1) % gap == 0


def observe(weights, x, y):
    """The loss, its curvature at the outputs, and each layer's D, A and G. With one output, probes are exact."""
    weights, inputs, outputs = [w.clone().requires_grad_() for w in weights], [], []
    for w in weights:
        inputs.append(F.pad(outputs[-1].tanh() if outputs else x, (0, 1), value=1.0))
        outputs.append(inputs[-1] @ w.T)
    loss, logits = F.binary_cross_entropy_with_logits(outputs[-1], y), outputs[-1].detach()
    curvature = logits.sigmoid() * (-logits).sigmoid() / len(x)
    probes = torch.autograd.grad(outputs[-1], outputs, curvature.sqrt(), retain_graph=True)
    factors = [(a.detach().T @ a.detach() / len(x), g.T @ g) for a, g in zip(inputs, probes, strict=True)]
    return loss.detach(), curvature.sum(), torch.autograd.grad(loss, weights), factors


def plain_kfac(W, batches, total_steps, acted):
    """Yields the weights after each step, and adds the name of each mechanism that acts to `acted`."""
    layers, eye = range(len(W)), lambda matrix: torch.eye(len(matrix), dtype=matrix.dtype)
    M, lead = ([torch.zeros_like(w) for w in W] for _ in range(2))  # lead is z - x, for a rate of 1
    A, G, curvatures, last, h, log_h, r, u, mean_q = [0] * len(W), [0] * len(W), [], 0, 0, 0, 1, 1, 0
    for t, (x, y) in enumerate(batches, 1):
        loss, c, D, factors = observe(W, x, y)
        w = min(1, 8 / t)
        if is_due(t, 8, 12):
            curvatures.append(c)
            new = 0.2 / (1 - 0.8 ** len(curvatures))
            for i in layers:
                A[i], G[i] = A[i] + new * (factors[i][0] - A[i]), G[i] + new * (factors[i][1] - G[i])
            recent_c = curvatures[0]
            for each in curvatures:
                recent_c = 0.8 * recent_c + 0.2 * each
            sigma = max(1, sum(curvatures) / len(curvatures) / (2 * recent_c))
            h += (1 - (last / t) ** 8) * (loss - h)
            log_h += (1 - last / t) * (h.log() - log_h)
            fall, last = log_h - h.log(), t
            p = max(fall, min(max(-fall - 1, 0), 1)) + t**-0.5
            acted |= {name for name, acts in {"saturation": sigma > 1, "rise": fall < -1}.items() if acts}
        if is_due(t, 4, 24):
            sizes = [(A[i].diagonal().mean(), G[i].diagonal().mean()) for i in layers]
            roots = sum(W[i].numel() * (sizes[i][0] * sizes[i][1]).sqrt() for i in layers)
            damping, r = 0.02 * sigma * (roots / sum(each.numel() for each in W)) ** 2, min(1, r * u)
            inverses, u = [], 0
            for a, g in zip(A, G, strict=True):
                a = a + 1e-4 * max(0, 1 - r / 1e-3) * a.diagonal().diag()  # the guard against rounding
                pi, k = (a.diagonal().mean() / g.diagonal().mean()).sqrt(), max(1, len(a) / len(x))
                damped = a + k * pi * (r * damping).sqrt() * eye(a), g + damping.sqrt() / pi * eye(g)
                inverses.append([each.inverse() for each in damped])
                acted |= {name for name, acts in {"relaxing": r < 1, "rows": k > 1}.items() if acts}
        M = [0.7 * M[i] + 0.3 * D[i] for i in layers]
        N = [(0.7 * M[i] + 0.3 * D[i]) / (1 - 0.7 ** (t + 1)) for i in layers]
        P = [inverses[i][1] @ N[i] @ inverses[i][0] for i in layers]
        new_q = torch.stack([(P[i] * N[i]).sum() / 0.3 for i in layers])
        q, kept = mean_q + w * (new_q - mean_q), w if w == 1 else min(w, mean_q.sum() / new_q.sum())
        mean_q = mean_q + kept * (new_q - mean_q)
        rho = [P[i].norm() / max(W[i].norm(), (len(W[i]) / 3) ** 0.5) / (3 if i == layers[-1] else 1) for i in layers]
        u = max(u, 0.1 * sigma * q.sum() / (2 * p * h), 0.1 * max(rho) / p**2)
        rate = min(1, t / (0.02 * total_steps), (abs(total_steps - t) + 1) / (0.2 * total_steps)) if total_steps else 1
        for i in layers:
            bounds = {
                "gain": 2 * p * h / (q[i].sqrt() * q.sqrt().sum()),
                "longest": 0.1 / sigma,
                "change": 0.1 / rho[i],
            }
            move = -min(bounds.values()) * P[i]
            lead[i] = lead[i] + move
            W[i], lead[i] = W[i] + rate * (0.3 * move + 0.7 * w * lead[i]), (1 - w) * lead[i]
            acted |= {min(bounds, key=bounds.get), *(["outlier"] if kept < w else [])}
        yield W


@pytest.mark.parametrize("total_steps", [None, 170])
def test_the_pseudo_code_takes_the_steps_of_the_default(total_steps):
    model = nn.Sequential(nn.Linear(5, 20), nn.Tanh(), nn.Linear(20, 6), nn.Tanh(), nn.Linear(6, 1)).double()
    inputs = torch.randn(200, 16, 5, dtype=torch.float64)
    inputs[:, :, 0] += inputs[:, :, 0].sign()
    labels = (inputs[:, :, :1] > 0).double()
    labels[140:] = 1 - labels[140:]  # a new task
    batches, acted = list(zip(inputs, labels, strict=True)), set()

    def matrices(network):
        return [torch.cat([each.weight, each.bias[:, None]], 1).detach() for each in network[::2]]

    opt = kf.KFAC(model, total_steps=total_steps)
    for (x, y), expected in zip(
        batches, plain_kfac(matrices(deepcopy(model)), batches, total_steps, acted), strict=True
    ):
        opt.step(lambda x=x, y=y: F.binary_cross_entropy_with_logits(model(x), y))
        assert max(map(oracles.error, matrices(model), expected)) < 1e-8, opt.recipe.steps
    assert acted == {"saturation", "rise", "relaxing", "rows", "gain", "longest", "change", "outlier"}


def test_the_pseudo_code_fits_on_a_screen():
    page = (Path(__file__).parents[2] / "docs" / "methods.md").read_text()
    listing = re.search(r"## The defaults.*?```text\n(.*?)```", page, re.DOTALL)[1]
    assert len(listing.splitlines()) <= 15
