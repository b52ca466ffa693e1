"""Where a layer's mean gradient or mean input is only rounding, K-BFGS must not learn from the noise."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles
from oracles import error


class Attention(nn.Module):
    """The softmax ignores a shift of all the keys."""

    def __init__(self):
        super().__init__()
        self.projections, self.head = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(F.scaled_dot_product_attention(*(layer(x) for layer in self.projections)).mean(1))


def normalised(norm):
    return nn.Sequential(nn.Linear(4, 6), norm, nn.Tanh(), nn.Linear(6, 3))


def convolving(norm):
    first, depthwise = nn.Conv1d(2, 4, 3), nn.Conv1d(4, 4, 2, groups=4)
    return nn.Sequential(first, norm(4), nn.Tanh(), depthwise, norm(4), nn.Tanh(), nn.Flatten(), nn.Linear(24, 3))


def behind_zeros():
    """The first layer has no gradient at all until the first step is taken."""
    model = normalised(nn.BatchNorm1d(6))
    nn.init.zeros_(model[1].weight)
    return model


MODELS = {
    "batch norm": (lambda: normalised(nn.BatchNorm1d(6)), (4,)),
    "layer norm": (lambda: normalised(nn.LayerNorm(6)), (4,)),
    "zero gain": (behind_zeros, (4,)),
    "conv, batch norm": (partial(convolving, nn.BatchNorm1d), (2, 9)),
    "conv, instance norm": (partial(convolving, nn.InstanceNorm1d), (2, 9)),
    "attention": (Attention, (5, 4)),
    "centred inputs": (lambda: nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Linear(4, 3, bias=False)), (4,)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("method", "dtype", "tolerance"),
    [
        (kf.KBFGS, torch.float64, 1e-10),
        (kf.KBFGS, torch.float32, 1e-3),
        (kf.KBFGSL, torch.float64, 1e-10),
        (kf.KFAC, torch.float64, 1e-10),
        (kf.KBFGS.paper, torch.float64, 1e-10),
    ],
)
def test_a_rounding_of_the_input_does_not_change_the_steps(name, method, dtype, tolerance, device):
    def moved(scale):
        torch.manual_seed(0)
        build, shape = MODELS[name]
        model, x, y = build().to(device, dtype), torch.randn(32, *shape), torch.randn(32, 3)
        start, opt = oracles.weights(model), method(model)
        for _ in range(4):
            opt.step(lambda: F.mse_loss(model(x.to(start) * scale), y.to(start)))
        return oracles.weights(model) - start

    assert error(moved(1 + 4 * torch.finfo(dtype).eps), moved(1)) < tolerance


def output_factors(opt):
    return {block.layout.names[0]: block.rule.learnt["outputs"][0] for block in opt.preconditioner.blocks}


@pytest.mark.parametrize("autocast", [False, True])
def test_only_the_layer_before_the_norm_keeps_its_initial_factor(autocast, device):
    model = normalised(nn.BatchNorm1d(6)).to(device)
    x, y, opt = torch.randn(32, 4).to(device), torch.randn(32, 3).to(device), kf.KBFGS(model)
    for _ in range(3):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            opt.step(lambda: F.mse_loss(model(x).float(), y))
    factors = output_factors(opt)
    assert torch.equal(factors["0.weight"].cpu(), torch.eye(6))
    assert not torch.equal(factors["3.weight"].cpu(), torch.eye(3))


def test_the_paper_recipe_learns_what_exact_arithmetic_would():
    """With y = 0, double damping gives the pair (s, sqrt(lambda) s)."""
    model = normalised(nn.BatchNorm1d(6)).double()
    x, y = torch.randn(32, 4).double(), torch.randn(32, 3).double()
    opt, before = kf.KBFGS.paper(model, damping=0.25), model[0](x).mean(0).detach()
    opt.step(lambda: F.mse_loss(model(x), y))
    s = model[0](x).mean(0).detach() - before
    assert error(output_factors(opt)["0.weight"], oracles.bfgs(oracles.identity_like(s), s, 0.5 * s)) < 1e-10


def test_a_gradient_that_changes_only_by_rounding_gives_no_pair():
    """The second term gives the first layer a mean gradient that is real, and constant."""
    model = normalised(nn.BatchNorm1d(6)).double()
    x, y, opt = torch.randn(32, 4).double(), torch.randn(32, 3).double(), kf.KBFGS(model)
    for _ in range(3):
        opt.step(lambda: F.mse_loss(model[1:](z := model[0](x)), y) + 0.1 * z.mean())
    assert torch.equal(output_factors(opt)["0.weight"], torch.eye(6).double())
