"""The blocks and the Jacobian, as a solver gets them from the step."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles
from methods.backwards import Backwards
from methods.woodbury import woodbury
from oracles import error

LOSSES = {
    "cross-entropy": F.cross_entropy,
    "summed": partial(F.cross_entropy, reduction="sum"),
    "by hand": lambda z, y: (z - y[:, None]).cosh().mean(),
    "two terms": lambda z, y: F.cross_entropy(z, y) + 0.3 * F.mse_loss(z, torch.ones_like(z)),
}


class Calling(kf.Solver):
    def __init__(self, function, needs=kf.Need.NOTHING):
        self.solve, self.needs = function, needs

    transient = ("needs",)

    def solve(self, step): ...


def test_blocks_come_in_forward_order_and_vectors_go_to_their_matrices_and_back(device):
    model, x = Backwards(2, 3, 4, 5).to(device), torch.randn(8, 2, device=device)

    def solve(step):
        assert [block.layout.names[0] for block in step.blocks] == [f"layers.{at}.weight" for at in (2, 1, 0)]
        matrices = step.to_matrices(step.gradient)
        for matrix, layer in zip(matrices, model.layers[::-1], strict=True):
            assert torch.equal(matrix[0], oracles.matrix_of(layer.weight.grad, layer.bias.grad))
        with pytest.raises(ValueError, match=r"layers.2.weight has shape \(1, 3, 3\), not \(1, 5, 5\)"):
            step.from_matrices(matrices[::-1])
        return step.from_matrices([matrix[0] for matrix in matrices])

    opt = kf.SecondOrder(model, kf.ESTIMATORS["kfac"](), lr=1.0, damping=1.0, solver=Calling(solve))
    expected = -oracles.gradient(model, model(x).square().mean())
    assert error(oracles.update_of(opt, model, lambda: model(x).square().mean()), expected) < 1e-5


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("way", ["whole", "chunks", "subsample", "recorded"])
def test_the_jacobian_is_autograds(loss, way, device):
    (model, x, y), loss_of = oracles.classification(8, device=device), LOSSES[loss]
    rows, scale = (3, 8 / 3 if loss == "summed" else 1) if way == "subsample" else (8, 1)
    matrix, start = oracles.jacobian(model(x[:rows]), oracles.trainable(model)), oracles.weights(model)
    slope, curvature, _ = oracles.newton_step(model, x[:rows], lambda z: scale * loss_of(z, y[:rows]), 0.1)
    expected = -torch.linalg.solve(oracles.damped(curvature, 0.1), oracles.gradient(model, loss_of(model(x), y)))
    whole, first, rest = (lambda at=at: loss_of(model(x[at]), y[at]) for at in (slice(8), slice(3), slice(3, 8)))
    opt = woodbury(model)
    if way == "recorded":
        with opt.record(whole):
            whole().backward()
    opt.step({"chunks": [first, rest], "recorded": None}.get(way, whole), curvature=first if rows == 3 else None)
    jacobian = opt.recipe.solver.jacobian
    assert loss == "two terms" or error(jacobian.matrix, matrix) < 1e-12
    assert error(jacobian.whitened.T @ jacobian.whitened, curvature) < 1e-10
    assert error(jacobian.output_gradient @ jacobian.matrix, slope) < 1e-12
    assert error(oracles.weights(model) - start, expected) < 1e-9


def test_a_loss_over_channels_and_a_second_head(device):
    model = nn.ModuleList([nn.Conv1d(2, 3, 2), nn.Linear(3, 1)]).to(device, torch.float64)
    x, y = torch.randn(4, 2, 3).to(device, torch.float64), torch.tensor([[0, 1], [2, -100]] * 2, device=device)

    def closure():
        return F.cross_entropy(z := model[0](x), y) + (model[1](z.tanh().mT) - 1).square().mean()

    slope, curvature = oracles.gradient(model, closure()), kf.ggn(model, closure).to_dense()
    (opt := woodbury(model, weight_decay=0.5)).step(closure)
    jacobian = opt.recipe.solver.jacobian
    assert error(jacobian.whitened.T @ jacobian.whitened, curvature) < 1e-10
    assert error(jacobian.output_gradient @ jacobian.matrix, slope) < 1e-12


@pytest.mark.parametrize(
    ("needs", "kind", "message"),
    [(kf.Need.CURVATURE, MemoryError, "48 x 43 Jacobian.*curvature="), (kf.Need.NOTHING, ValueError, "Need.CURVATURE")],
)
def test_a_jacobian_that_is_too_large_or_undeclared_is_refused(needs, kind, message):
    model, x, y = oracles.classification()
    opt = kf.SecondOrder(model, None, lr=1.0, damping=1.0, solver=Calling(lambda step: step.jacobian(30_000), needs))
    with pytest.raises(kind, match=message):
        opt.step([oracles.cross_entropy(model, *chunk) for chunk in zip(x.chunk(2), y.chunk(2), strict=True)])
