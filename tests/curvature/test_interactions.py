"""Curvature where two features meet: subsampling, padding, damping, groups and the fallback."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles
from kfac_analysis.comparison.layers import Layer
from kfac_analysis.comparison.stages import BEST_KRONECKER, EXACT_FACTORS, common_stages
from oracles import error


def moments(opt, name):
    return opt.preconditioner.blocks.of_name[name].rule.moments


@pytest.mark.parametrize("position", [0, 31])
def test_a_subsample_of_flattened_sequences_reads_every_position(position):
    layer, x = nn.Linear(3, 1), torch.randn(64 * 32, 3)
    opt = kf.KFAC(layer, lr=0.0)
    opt.step(lambda: F.mse_loss(layer(x).view(64, 32)[:, position], torch.zeros(64)))
    assert float(moments(opt, "weight")["outputs"]) == pytest.approx(2, rel=0.1)  # the second derivative of a square


def test_ekfac_takes_a_new_damping_between_statistics():
    model, x, y = oracles.classification()
    inverses = []
    for damping in (kf.Scheduled(lambda step: 1e-3 if step < 3 else 10.0), kf.Scheduled(lambda step: 10.0)):
        opt = kf.EKFAC(model, 0.0, damping, fisher="exact", statistics=2, inverses=100)
        for _ in range(4):
            opt.step(lambda: F.cross_entropy(model(x), y))
        inverses.append(oracles.dense_inverse(opt, model))
    assert error(*inverses) < 1e-10


def test_an_ignored_image_leaves_the_other_images_whole():
    layers = nn.Conv2d(1, 2, 3), nn.GroupNorm(1, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(18, 3)
    model, x, y = nn.Sequential(*layers).double(), torch.randn(5, 1, 8, 8).double(), torch.tensor([0, 1, 2, 0, -100])
    opt = kf.KFAC(model, lr=0.0)
    opt.step(lambda: F.cross_entropy(model(x), y))
    patches = oracles.with_ones(F.unfold(x[:4], 3).mT)
    assert error(moments(opt, "0.weight")["inputs"][0], oracles.second_moment(patches)) < 1e-10
    assert moments(opt, "1.weight")["row count"] == 4 * 36


def test_a_convolution_over_sequences_drops_padded_positions():
    layer, x, y = nn.Conv1d(2, 3, 1), torch.randn(4, 2, 6), F.pad(torch.randint(3, (4, 4)), (0, 2), value=-100)
    opt = kf.KFAC(layer, lr=0.0)
    opt.step(lambda: F.cross_entropy(layer(x), y))
    assert error(moments(opt, "weight")["inputs"][0], oracles.second_moment(oracles.with_ones(x[..., :4].mT))) < 1e-5


@pytest.mark.parametrize(("channels", "shape"), [(4, (4, 9, 9)), (5, (5, 9, 5))])
def test_all_groups_together_count_towards_the_width_limit(channels, shape):
    layer, x = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False), torch.randn(2, channels, 4, 4)
    opt = kf.KFAC(layer, max_width=18)
    opt.step(lambda: F.mse_loss(layer(x), x))
    assert moments(opt, "weight")["inputs"].shape == shape


def test_the_empirical_fisher_of_a_fallback_parameter_is_a_mean_of_squares():
    model, y = nn.ParameterDict({"shift": torch.zeros(5)}), torch.randn(32, 5) + 2
    opt = kf.KFAC(model, lr=0.0, fisher="empirical", statistics=1, decay=0.99)
    for _ in range(60):
        opt.step(lambda: F.mse_loss(model["shift"].expand_as(y), y))
    assert float(moments(opt, "shift")["squares"].sum()) == pytest.approx(float((2 * y).square().mean()), rel=0.4)


@pytest.mark.parametrize("by_class", [True, False])
def test_the_empirical_fisher_is_linear_in_the_weights_of_the_summands(by_class):
    model, x, y = oracles.classification(widths=(4, 3 if by_class else 1))
    if by_class:
        loss, weight = F.cross_entropy, torch.tensor([0.0, 2.0, 10.0]).double()
        shares = weight[y] / weight[y].sum()
    else:
        loss, weight, y = F.binary_cross_entropy_with_logits, 5 * torch.rand_like(x[:, :1]), torch.rand_like(x[:, :1])
        shares = weight / len(x)
    slopes = oracles.jacobian(loss(model(x), y, reduction="none").flatten(), list(model.parameters()))
    actual = kf.empirical_fisher(model, lambda: loss(model(x), y, weight=weight)).to_dense()
    assert error(actual, slopes.T @ (shares.view(-1, 1) * slopes)) < 1e-10


@pytest.mark.parametrize("method", [kf.KFAC, kf.EKFAC])
def test_a_derivative_beside_a_recognised_term_is_refused(method):
    model, x = oracles.mlp(1, 4, 1).float(), torch.randn(8, 1, requires_grad=True)

    def closure():
        u = model(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        return (slope - x.cos()).pow(2).mean() + F.mse_loss(u[:1], torch.zeros(1, 1))

    with pytest.raises(ValueError, match="derivative of the model"):
        method(model).step(closure)


def test_the_stages_give_a_fallback_matrix_kronecker_factors():
    product = torch.kron(*(oracles.second_moment(torch.randn(9, width).double()) for width in (2, 3)))
    layers = [Layer("tied", torch.arange(6).view(1, 2, 3), {})]
    assert error(common_stages({"hessian": product}, layers)[EXACT_FACTORS], product) < 1e-10
    block = oracles.second_moment(torch.randn(9, 6).double())
    stages = common_stages({"hessian": block}, layers)
    singular = torch.linalg.svdvals(block.view(2, 3, 2, 3).transpose(1, 2).reshape(4, 9))
    assert float((stages[BEST_KRONECKER] - block).norm()) == pytest.approx(float(singular[1:].norm()))
