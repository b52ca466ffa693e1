"""Muon, KL-Shampoo and FOOF against plain transcriptions."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles
from layers.training import Model
from methods.backwards import Backwards
from methods.test_shampoo_and_soap import BETA1, BETA2, LR, STEPS, distance
from oracles import error


def muon(w, gradient_at, decay):
    m = v = 0
    for k in range(1, STEPS + 1):
        d = gradient_at(k, w).view(len(w), -1)
        m, v = 0.95 * m + 0.05 * d, 0.999 * v + 0.001 * d**2
        if w.ndim == 1:
            p = m / (1 - 0.95**k) / ((v / (1 - 0.999**k)).sqrt() + 1e-8)
        else:
            left, s, right = torch.linalg.svd(0.05 * d + 0.95 * m, full_matrices=False)
            s = s / s.norm()
            for _ in range(5):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            p = 0.2 * max(d.shape) ** 0.5 * left * s @ right
        w = (1 - LR * decay) * (w - LR * p.view_as(w))
    return w


@pytest.mark.parametrize("shape", [(4, 3), (2, 5), (5,), (3, 2, 2)])
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_muon_follows_the_transcription(shape, decay, device):
    optimizer = partial(kf.Muon, lr=LR, weight_decay=decay, decoupled_weight_decay=True)
    assert distance(shape, device, optimizer, partial(muon, decay=decay)) < 1e-10


def test_muon_is_torchs_muon_and_adamw(device):
    """The hidden matrices have the shape of the head, and must not be stacked with it."""
    model = oracles.mlp(8, 8, 8, 8).to(device, torch.float32)
    twin, start = deepcopy(model), deepcopy(model)
    hidden, rest = [twin[0].weight, twin[2].weight], [twin[0].bias, twin[2].bias, *twin[4].parameters()]
    optimizers = [
        kf.Muon(model, weight_decay=0.1, decoupled_weight_decay=True),
        torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, betas=(0.95, 0.999), weight_decay=0.1),
    ]
    for _ in range(10):
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            ours.grad, theirs.grad = (gradient := torch.randn_like(ours)), gradient.clone()
        for each in optimizers:
            each.step()
    for ours, theirs, first in zip(model.parameters(), twin.parameters(), start.parameters(), strict=True):
        assert error(ours - first, theirs - first) < (3e-2 if any(theirs is each for each in hidden) else 3e-4)


@pytest.mark.parametrize(("half_precision", "tolerance"), [(True, 3e-2), (False, 1e-4)])
def test_muon_in_half_precision_stays_near_float64(half_precision, tolerance, device):
    rule, matrix = kf.Orthogonalised(half_precision=half_precision), 1e-6 * torch.randn(1, 160, 128, device=device)
    assert error(rule.apply(matrix), rule.apply(matrix.double())) < tolerance


def choices(model, **settings):
    """The note on each matrix that takes Adam."""
    opt = kf.Muon(model, **settings)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    opt.step()
    rows = opt.summary().rows
    assert all(row.approximation == "Adam" for row in rows if len(row.shape) < 2)
    return {row.parameter: row.note for row in rows if row.approximation == "Adam" and len(row.shape) > 1}


def parts(**modules):
    return Model(None, **modules)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.Linear(3, 2), ["weight"]),
        (lambda: nn.Sequential(nn.Conv2d(1, 4, 3), nn.Linear(16, 5), nn.Linear(5, 16)), ["2.weight"]),
        (
            lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.LayerNorm((4, 2, 2)), nn.Conv2d(4, 3, 1)),
            ["1.weight", "1.bias", "2.weight"],
        ),
        (lambda: Backwards(4, 8, 8, 3), ["layers.0.weight"]),
        (lambda: parts(head=oracles.mlp(4, 4, 4), body=nn.Linear(4, 4)), ["head.2.weight"]),
        (
            lambda: parts(a_head=nn.Linear(4, 2), b_head=nn.Linear(4, 3), body=nn.Linear(4, 4)),
            ["a_head.weight", "b_head.weight"],
        ),
        (lambda: nn.Sequential(parts(head=nn.Linear(4, 4)), nn.Linear(4, 4)), ["1.weight"]),
        (
            lambda: parts(out=nn.Linear(6, 5), words=nn.Embedding(5, 4), rnn=nn.LSTM(4, 6)),
            ["out.weight", "words.weight"],
        ),
        (
            lambda: parts(pos=nn.Parameter(torch.ones(1, 3, 4)), qkv=nn.Linear(4, 12), out=nn.Linear(4, 4)),
            ["pos", "out.weight"],
        ),
    ],
)
def test_muon_gives_adam_the_embeddings_and_the_head(make, expected):
    assert list(choices(make().float())) == expected


@pytest.mark.parametrize("tied", [True, False])
def test_muon_asks_a_language_model_for_its_head(tied):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 4}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, tie_word_embeddings=tied))
    expected = {f"transformer.{name}.weight": "fallback: an embedding" for name in ("wte", "wpe")}
    assert choices(model) == expected | ({} if tied else {"lm_head.weight": "fallback: the head"})


def test_muon_takes_an_override():
    model = oracles.mlp(3, 3, 3, 3)
    assert choices(model, assign={"0.*": "adam", "*": "muon"}) == {"0.weight": "fallback: assigned by '0.*'"}
    with pytest.raises(ValueError, match="matches no parameter"):
        kf.Muon(model, assign={"head.*": "adam"})


def kl_shampoo(w, gradient_at, every, max_width):
    for k in range(1, STEPS + 1):
        d = gradient_at(k, w).view(len(w), -1)
        if k == 1:
            q, m, v = [oracles.identity_like(d), oracles.identity_like(d.T)], 0, d**2
            sides = [each * d.square().mean().sqrt() for each in q]
            e = [side.diagonal() for side in sides]
        m, v, z = BETA1 * m + (1 - BETA1) * d, BETA2 * v + (1 - BETA2) * d**2, q[0].T @ d @ q[1]
        new = d @ (q[1] / e[1] @ q[1].T) @ d.T / len(d.T), d.T @ (q[0] / e[0] @ q[0].T) @ d / len(d)
        sides = [old.lerp(each, 1 - BETA2) for old, each in zip(sides, new, strict=True)]
        e = [e[0].lerp((z**2 / e[1]).mean(1), 1 - BETA2), e[1].lerp((z.T**2 / e[0]).mean(1), 1 - BETA2)]
        if (k - 1) % every == 0:
            q = [
                torch.linalg.qr(oracles.split_for(side, max_width) @ old).Q for side, old in zip(sides, q, strict=True)
            ]
        p = q[0] @ (q[0].T @ m @ q[1] / (torch.outer(*e).sqrt() + 1e-3)) @ q[1].T
        w = w - LR * (m / (v.sqrt() + 1e-3) if w.ndim == 1 else p).view_as(w)
    return w


@pytest.mark.parametrize("shape", [(4, 3), (5,), (2, 3, 3), (11, 7)])
@pytest.mark.parametrize(("every", "max_width"), [(10, 9), (1, 9), (3, 3), (3, 1), (2, 6)])
def test_kl_shampoo_follows_the_transcription(shape, every, max_width, device):
    optimizer = partial(kf.KLShampoo, lr=LR, damping=1e-3, inverses=every, decay=BETA2, max_width=max_width)
    assert distance(shape, device, optimizer, partial(kl_shampoo, every=every, max_width=max_width)) < 1e-10


def test_kl_shampoo_keeps_its_step_length_through_zero_and_rank_one_gradients(device):
    model = nn.Linear(6, 4).to(device)
    model.bias.grad = torch.ones_like(model.bias)  # or a step with no gradient at all would be skipped
    opt, zero = kf.KLShampoo(model, lr=1.0, momentum=0.0, decay=0.5), torch.zeros_like(model.weight)
    rank_one = torch.outer(torch.randn(4), torch.randn(6)).to(device)
    for gradient, steps in [(zero, 3), (rank_one, 150), (zero, 150), (rank_one, 3), (None, 10)]:
        for _ in range(steps):
            model.weight.grad = torch.randn_like(zero) if gradient is None else gradient
            length = oracles.update_of(opt, model)[:24].square().mean().sqrt()
            assert length < 5
            assert not opt.diagnostics["skipped"]
        assert length == 0 if gradient is zero else length > 0.1


@pytest.mark.parametrize("bound", [None, 1e-5])
def test_foof_follows_the_transcription(bound, device):
    layers = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3))
    model = Model(lambda m, x: m.layers(x) * m.scale.exp(), scale=nn.Parameter(torch.zeros(3)), layers=layers)
    model.to(device, torch.float64)
    opt = kf.FOOF(model, norm_constraint=bound, statistics=1, inverses=1)
    moments, m = [0, 0], [0, 0, 0]
    for k, x in enumerate(torch.randn(4, 8, 2, 3, 3).to(device, torch.float64), 1):
        outputs, seen = oracles.traced(model, x)
        loss = outputs.sin().mean()
        d = [*(oracles.gradient_matrix(layer, loss) for layer in seen), *torch.autograd.grad(loss, model.scale)]
        m = [0.9 * old + 0.1 * new for old, new in zip(m, d, strict=True)]
        rows = [a for a, _ in seen.values()]
        moments = [0.8 * old + 0.2 * oracles.second_moment(a) for old, a in zip(moments, rows, strict=True)]
        p = [each @ oracles.damped(a / (1 - 0.8**k), 0.1).inverse() for each, a in zip(m, moments, strict=False)]
        p, mean = (torch.cat([m[2], oracles.flat_of(each)]) for each in (p, m[:2]))
        expected = -0.3 * p * (1 if bound is None else (bound / (0.09 * p @ mean)).sqrt().clamp(max=1))
        assert error(oracles.update_of(opt, model, lambda x=x: model(x).sin().mean()), expected) < 1e-10


def test_foof_takes_one_backward_pass_and_a_loss_with_derivatives(device):
    model, x, y = oracles.classification(device=device)
    passes = []

    def closure():
        hidden = model[:2](x)
        hidden.grad_fn.register_prehook(passes.append)
        return F.cross_entropy(model[2](hidden), y.masked_fill(y == 0, -100))

    kf.FOOF(model).step(closure)
    assert len(passes) == 1

    def residual():
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return (slope - 1).square().mean()

    opt = kf.FOOF(model)
    losses = [opt.step(residual) for _ in range(20)]
    assert losses[-1] < losses[0] / 2


def test_foof_shares_a_model_with_sources_that_need_the_graph():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    estimators = {f"{at}.*": kf.ESTIMATORS[name]() for at, name in enumerate(["foof", "kbfgs", "kfac"])}
    opt, closure = (
        kf.SecondOrder(model, estimators, lr=0.1, damping=0.1),
        oracles.cross_entropy(model, *[torch.arange(3)] * 2),
    )
    assert opt.step(closure) > opt.step(closure)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"rule": kf.Kronecker()}, "InputMoments provides inputs"),
        ({"fallback": None}, "Entrywise needs the size of the loss's curvature"),
        ({"steps": [kf.TrustRegion()]}, "TrustRegion needs the size of the loss's curvature"),
    ],
)
def test_foof_refuses_parts_that_need_curvature(change, reason):
    with pytest.raises(ValueError, match=reason):
        kf.FOOF(nn.Linear(2, 2)).replace(**change)
