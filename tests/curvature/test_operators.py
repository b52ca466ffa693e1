"""Each matrix-free operator equals the dense matrix from autograd."""

import random
from copy import deepcopy
from functools import cache, partial

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import kfac_family as kf
import oracles
from oracles import TOLERANCE, error

N = 5


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 2, batch_first=True), nn.Linear(2, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.head = nn.Linear(2, 12), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(F.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1)).mean((1, 2)))


def cnn():
    return nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 3))


def stochastic():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.3), nn.Linear(4, 3))


MODELS = {
    "mlp": (partial(oracles.mlp, 3, 4, 3), (3,)),
    "cnn": (cnn, (1, 3, 3)),
    "lstm": (Recurrent, (3, 2)),
    "attention": (Attention, (3, 2)),
}
OPERATORS = ("ggn", "fisher", "hessian", "empirical_fisher")


def problem(kind, device="cpu", dtype=torch.float64):
    torch.manual_seed(0)
    build, shape = MODELS[kind]
    return build().to(device, dtype), torch.randn(N, *shape).to(device, dtype), torch.randint(3, (N,)).to(device)


def dense_matrices(model, outputs, y):
    gauss_newton = oracles.gauss_newton(model, outputs, partial(F.cross_entropy, target=y))
    losses = F.cross_entropy(outputs, y, reduction="none")
    return {
        "ggn": gauss_newton,
        "fisher": gauss_newton,
        "hessian": oracles.hessian(losses.mean(), oracles.trainable(model)),
        "empirical_fisher": oracles.second_moment(oracles.jacobian(losses, oracles.trainable(model))),
    }


@cache
def exact(kind):
    model, x, y = problem(kind)
    with sdpa_kernel(SDPBackend.MATH):
        return dense_matrices(model, model(x), y)


def chunks(model, x, y, sizes):
    return [oracles.cross_entropy(model, *chunk) for chunk in zip(x.split(sizes), y.split(sizes), strict=True)]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("sizes", [[N], [2, 3]], ids=["whole", "chunks"])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", OPERATORS)
def test_vector_block_and_dense_products(name, kind, sizes, dtype, device):
    model, x, y = problem(kind, device, dtype)
    expected, operator = exact(kind)[name].to(x), getattr(kf, name)(model, chunks(model, x, y, sizes))
    block = torch.randn(len(expected), 3).to(x)
    assert (operator.shape, operator.dtype) == (expected.shape, dtype)
    assert error(operator @ block[:, 0], expected @ block[:, 0]) < TOLERANCE[dtype]
    assert error(operator @ block, expected @ block) < TOLERANCE[dtype]
    assert error(operator.to_dense(), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("sizes", [[N], [2, 3]], ids=["whole", "chunks"])
@pytest.mark.parametrize("jacobians", ["stored", "autodiff"])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", ["ggn", "empirical_fisher"])
def test_both_ways_to_multiply(name, kind, jacobians, sizes, device):
    model, x, y = problem(kind, device, torch.float32)
    operator = getattr(kf, name)(model, chunks(model, x, y, sizes), jacobians=jacobians)
    for block in torch.randn(2, operator.shape[0], 4).double():
        assert error(operator @ block, exact(kind)[name] @ block) < 1e-5


def test_stored_jacobians_spare_the_model_further_passes():
    model, x, y = problem("mlp")
    operator, passes = kf.ggn(model, chunks(model, x, y, [2, 3]), jacobians="stored"), []
    operator @ oracles.weights(model)
    model.register_forward_hook(lambda *args: passes.append("forward"))
    model[0].weight.register_hook(lambda gradient: passes.append("backward"))
    assert error(operator.to_dense(), exact("mlp")["ggn"]) < 1e-12
    assert not passes


@pytest.mark.parametrize("sizes", [[N], [2, 3]], ids=["whole", "chunks"])
@pytest.mark.parametrize("name", ["ggn", "hessian"])
def test_dropout_and_batch_norm_are_the_same_in_every_product(name, sizes, device):
    _, x, y = problem("mlp", device)
    model = stochastic().to(x)
    twin = deepcopy(model)
    torch.manual_seed(1)
    expected = dense_matrices(twin, torch.cat([twin(part) for part in x.split(sizes)]), y)[name]
    torch.manual_seed(1)
    operator = getattr(kf, name)(model, chunks(model, x, y, sizes))
    for _ in range(2):
        torch.rand(3, device=device)
        assert error(operator.to_dense(), expected) < 1e-11


@pytest.mark.parametrize("sizes", [[N], [2, 3]], ids=["whole", "chunks"])
@pytest.mark.parametrize("name", [*OPERATORS, "sampled"])
def test_operator_leaves_no_trace(name, sizes):
    _, x, y = problem("lstm", dtype=torch.float32)
    model = nn.Sequential(Recurrent(), stochastic())
    F.cross_entropy(model(x), y).backward()
    model[0].head.bias.grad = None

    def everything():
        gradients = [p.grad.tolist() for p in model.parameters() if p.grad is not None]
        switches = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, torch.backends.cuda.flash_sdp_enabled()
        state = [tensor.tolist() for tensor in (*model.state_dict().values(), torch.get_rng_state())]
        return gradients, switches, state, random.getstate(), torch._C._len_torch_function_stack()

    before, build = everything(), partial(kf.fisher, samples=2) if name == "sampled" else getattr(kf, name)
    build(model, chunks(model, x, y, sizes)) @ oracles.weights(model)
    assert everything() == before


@pytest.mark.parametrize("name", ["ggn", "hessian"])
def test_frozen_unused_and_sparse_parameters_and_a_closure_that_calls_backward(name):
    model = nn.ModuleList([nn.Embedding(4, 2, sparse=True), oracles.mlp(2, 2, 3), nn.Linear(1, 1)]).double()
    model[1][0].bias.requires_grad_(False)
    tokens, y = torch.tensor([0, 3, 3, 1]), torch.tensor([0, 1, 2, 1])

    def closure():
        model.zero_grad()
        (loss := F.cross_entropy(model[1](model[0](tokens)), y)).backward()
        return loss

    expected = dense_matrices(model, model[1](model[0].weight[tokens]), y)[name]
    with torch.no_grad():
        assert error(getattr(kf, name)(model, closure).to_dense(), expected) < 1e-12


@pytest.mark.parametrize("name", ["ggn", "hessian"])
def test_checkpointed_attention(name):
    model, x, y = problem("attention", dtype=torch.float32)
    operator = getattr(kf, name)(model, lambda: F.cross_entropy(checkpoint(model, x, use_reentrant=False), y))
    assert error(operator.to_dense(), exact("attention")[name]) < 1e-5


def test_hessian_takes_any_loss_and_the_others_name_a_term_without_curvature():
    model, x, _ = problem("mlp")

    def closure():
        return model(x).abs().mean() + model[0].weight.pow(3).sum()

    assert error(kf.hessian(model, closure).to_dense(), oracles.hessian(closure(), oracles.trainable(model))) < 1e-12
    for operator in (kf.ggn, kf.fisher, kf.empirical_fisher):
        with pytest.raises(ValueError, match=r"term hand-written \(abs\).*piecewise linear.*mark_loss"):
            operator(model, closure)


def test_sampled_fisher_is_one_fixed_matrix_near_the_exact_one():
    model, x, y = problem("mlp")
    closures = chunks(model, x.repeat(1000, 1), y.repeat(1000), [2000, 3000])
    operator, block = kf.fisher(model, closures, samples=20), torch.randn(len(oracles.weights(model)), 2).double()
    product = operator @ block
    assert 0 < error(product, exact("mlp")["ggn"] @ block) < 0.02
    assert error(operator @ block[:, 0], product[:, 0]) < 1e-12
    assert error(kf.fisher(model, closures, samples=20, seed=1) @ block, product) > 1e-4


def test_scipy_finds_the_eigenvalues():
    model, x, y = problem("mlp")
    operator, expected = (
        kf.hessian(model, oracles.cross_entropy(model, x, y)).to_scipy(),
        exact("mlp")["hessian"].numpy(),
    )
    values = scipy.sparse.linalg.eigsh(operator, k=3, which="LA", v0=np.ones(len(expected)))[0]
    np.testing.assert_allclose(values, np.linalg.eigvalsh(expected)[-3:], rtol=1e-9)
    np.testing.assert_allclose(operator.T @ np.eye(len(expected), dtype=int)[::-1], expected[:, ::-1], atol=1e-13)


def test_sizes_and_shapes_are_checked_before_anything_is_allocated():
    model, x = nn.Linear(400, 500), torch.randn(4, 400)
    closure = oracles.cross_entropy(model, x, torch.arange(4))
    operator = kf.ggn(model, closure)
    with pytest.raises(MemoryError, match=r"200500 x 200500 matrix needs 149.8 GiB"):
        operator.to_dense()
    with pytest.raises(MemoryError, match=r"4000 x 200500 Jacobian needs 3.0 GiB"):
        kf.ggn(model, [closure] * 2, jacobians="stored")
    with pytest.raises(ValueError, match=r"Expected shape \(200500,\)"):
        operator @ torch.ones(3)
    with pytest.raises(ValueError, match="Did you mean 'stored'"):
        kf.ggn(model, closure, jacobians="store")
    with pytest.raises(ValueError, match="no parameter that requires a gradient"):
        kf.ggn(model.requires_grad_(False), closure)


@pytest.mark.parametrize("index", [0, 2], ids=["frozen", "trainable"])
def test_a_change_through_data_is_noticed(index):
    model, x, y = oracles.classification()
    model[0].requires_grad_(False)
    operator = kf.ggn(model, oracles.cross_entropy(model, x, y))
    model[index].weight.data.add_(1e-3)
    with pytest.raises(RuntimeError, match=rf"weights have changed .*{index}\.weight"):
        operator.to_dense()
