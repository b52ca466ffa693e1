"""Through a custom autograd Function, an operator is exact or refuses."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

import kfac_family as kf
import oracles
from oracles import TOLERANCE, error


def tanh_with(backward):
    def forward(ctx, x):
        ctx.save_for_backward(x, x.tanh().square())
        return x.tanh()

    def forward_saving_its_input(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    first = forward if backward is from_intermediate else forward_saving_its_input
    return type(
        "Fused", (torch.autograd.Function,), {"forward": staticmethod(first), "backward": staticmethod(backward)}
    )


def whole(ctx, gradient):
    x = ctx.saved_tensors[0]
    return gradient * (torch.ones_like(x) - x.tanh() ** 2) * (x < 100).to(x)


def through_numpy(ctx, gradient):
    return torch.from_numpy(whole(ctx, gradient).detach().numpy())


def half_detached(ctx, gradient):
    return whole(ctx, (gradient + gradient.detach()) / 2)


def from_detached_input(ctx, gradient):
    return gradient * (1 - ctx.saved_tensors[0].detach().tanh() ** 2)


def from_intermediate(ctx, gradient):
    return gradient * (1 - ctx.saved_tensors[1])


# The orders of derivatives that autograd sees whole.
BACKWARDS = {
    whole: 2,
    from_detached_input: 1,
    from_intermediate: 1,
    once_differentiable(whole): 0,
    through_numpy: 0,
    half_detached: 0,
}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("operator", "order"), [(kf.hessian, 2), (kf.ggn, 1), (kf.empirical_fisher, 1)])
@pytest.mark.parametrize("backward", BACKWARDS)
def test_an_operator_is_exact_or_refuses(backward, operator, order, dtype):
    model, x, y = oracles.classification(dtype=dtype)

    def matrix(tanh):
        return operator(model, lambda: F.cross_entropy(model[2](tanh(model[0](x))), y)).to_dense()

    if BACKWARDS[backward] >= order:
        assert error(matrix(tanh_with(backward).apply), matrix(torch.tanh)) < TOLERANCE[dtype]
    else:
        with pytest.raises(NotImplementedError, match=r"backward pass of Fused\.apply"):
            matrix(tanh_with(backward).apply)


def test_newton_cg_refuses_and_kfac_needs_no_second_derivative():
    steps = []
    for tanh in (torch.tanh, tanh_with(once_differentiable(whole)).apply):
        torch.manual_seed(0)
        model, x, y = oracles.classification()

        def closure(model=model, tanh=tanh, x=x, y=y):
            return F.cross_entropy(model[2](tanh(model[0](x))), y)

        steps.append(oracles.update_of(kf.KFAC(model), model, closure))
    assert error(*steps) < 1e-12
    with pytest.raises(NotImplementedError, match="train with KFAC"):
        kf.NewtonCG(model).step(closure)
