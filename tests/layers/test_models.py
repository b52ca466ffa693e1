"""Whole models through every optimizer: what each parameter gets, and that it trains."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import kfac_family as kf
from layers.checks import both_precisions
from layers.training import (
    WITHOUT_LAYERS,
    Model,
    assert_same_update,
    every_layer_method,
    every_method,
    fallbacks_of,
    squared_error,
    summary_of,
    train,
    train_everything,
    update_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:Using padding='same'")


def convolutional():
    layers = nn.Sequential(
        nn.Conv2d(2, 4, 2, padding="same", padding_mode="reflect"),
        nn.Tanh(),
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 4, 3, stride=2, padding=2, dilation=2, groups=4),
        nn.GroupNorm(2, 4),
        nn.ConvTranspose2d(4, 2, 2, stride=2, groups=2),
    )
    return layers, torch.randn(6, 2, 4, 4)


def recurrent():
    def forward(m, tokens):
        packed = pack_padded_sequence(m.embedding(tokens), [3, 2, 3, 1], batch_first=True, enforce_sorted=False)
        last = m.rnn(m.gru(m.lstm(packed)[0])[0])[1][0]
        return m.cell(last, m.cell(last))[0]

    stack = {
        "lstm": nn.LSTM(2, 3, 2, bidirectional=True, proj_size=2),
        "gru": nn.GRU(4, 2, bias=False),
        "rnn": nn.RNN(2, 2),
    }
    return Model(forward, embedding=nn.Embedding(5, 2, sparse=True), **stack, cell=nn.LSTMCell(2, 2)), torch.randint(
        5, (4, 3)
    )


def transformer():
    def forward(m, x):
        x = m.decoder(x, m.encoder(x))
        return F.linear(m.norm(m.attention(x, x[..., :3], x[..., :2])[0]), m.weight)

    layers = {
        "encoder": nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0),
        "decoder": nn.TransformerDecoderLayer(4, 2, 6, dropout=0.0, norm_first=True),
        "attention": nn.MultiheadAttention(4, 2, kdim=3, vdim=2),
    }
    return Model(forward, **layers, norm=nn.RMSNorm(4), weight=nn.Parameter(torch.randn(2, 4) / 2)), torch.randn(
        3, 5, 4
    )


def placed(model, x, device, dtype):
    return model.to(device, dtype), x.to(device, dtype if x.is_floating_point() else None)


@every_method
@both_precisions
@pytest.mark.parametrize("build", [convolutional, recurrent, transformer])
def test_stock_models_train_without_a_fallback(device, dtype, method, build):
    model, x = placed(*build(), device, dtype)
    keys = list(model.state_dict())
    optimizer = train_everything(method, model, x, strict=True)
    assert list(model.state_dict()) == keys
    assert method in WITHOUT_LAYERS or not fallbacks_of(optimizer)


def test_the_summary_gives_the_factors_of_each_layer():
    def factors(build):
        return {name: (row.layer, row.factors) for name, row in summary_of(train("kfac", *build(), steps=1)).items()}

    assert (
        factors(convolutional).items()
        >= {"2.weight": ("norm", "4 x (2, 1)"), "3.weight": ("conv", "4 x (10, 1)")}.items()
    )
    assert (
        factors(recurrent).items()
        >= {
            "embedding.weight": ("embedding", "(5, 2)"),
            "lstm.weight_ih_l0": ("recurrent", "(6, 12)"),
            "lstm.weight_hh_l0": ("recurrent", "(6, 12)"),
            "lstm.weight_hr_l0": ("recurrent", "(3, 2)"),
            "gru.weight_ih_l0": ("recurrent", "(4, 6)"),
            "gru.weight_hh_l0": ("recurrent", "(2, 6)"),
        }.items()
    )
    assert (
        factors(transformer).items()
        >= {
            "encoder.self_attn.in_proj_weight": ("linear", "(5, 12)"),
            "decoder.multihead_attn.in_proj_weight": ("linear", "(5, 4) + (5, 8)"),
            "attention.k_proj_weight": ("linear", "(4, 4)"),
        }.items()
    )


@every_method
@both_precisions
def test_an_embedding_tied_to_the_head(device, dtype, method):
    model = Model(
        lambda m, x: m.head(m.hidden(m.embedding(x)).tanh()),
        embedding=nn.Embedding(5, 3),
        hidden=nn.Linear(3, 3),
        head=nn.Linear(3, 5),
    )
    model.head.weight = model.embedding.weight
    model, tokens = placed(model, torch.randint(5, (12,)), device, dtype)
    optimizer = train_everything(method, model, tokens, loss=lambda m, x: F.cross_entropy(m(x), (x + 1) % 5))
    if method not in WITHOUT_LAYERS:
        assert fallbacks_of(optimizer) == {"embedding.weight"}
        assert "tied" in summary_of(optimizer)["embedding.weight"].note


def with_odd_parameters():
    parts = {"shift": nn.Parameter(torch.randn(3)), "normed": weight_norm(nn.Linear(3, 3)), "norm": nn.LayerNorm(3)}
    return Model(lambda m, x: m.norm(m.normed(x + m.shift)), **parts), torch.randn(8, 3)


@every_method
@both_precisions
def test_parameters_outside_any_layer_train_and_are_named(device, dtype, method):
    optimizer = train_everything(method, *placed(*with_odd_parameters(), device, dtype))
    if method not in WITHOUT_LAYERS:
        odd = {"shift", *(f"normed.parametrizations.weight.original{index}" for index in (0, 1))}
        assert fallbacks_of(optimizer) == odd
        assert all(summary_of(optimizer)[name].note.startswith("fallback: no adapter") for name in odd)


@every_layer_method
def test_strict_raises_instead_of_falling_back(method):
    with pytest.raises(ValueError, match=r"strict=True, but (shift|normed\.parametrizations)"):
        train(method, *with_odd_parameters(), strict=True)


@every_method
@both_precisions
def test_an_idle_head_keeps_its_weights_and_its_factors(device, dtype, method):
    model, x = placed(
        nn.ModuleDict({name: nn.Linear(3, 3) for name in ("body", "a", "b")}), torch.randn(8, 3), device, dtype
    )
    optimizer = kf.METHODS[method](model, weight_decay=0.01)

    def step(head):
        optimizer.step(lambda: squared_error(nn.Sequential(model["body"], model[head]), x))

    def state_of(head):
        blocks = (
            [block for block in optimizer.preconditioner.blocks if f"{head}.weight" in block.layout.names]
            if optimizer.preconditioner
            else []
        )
        moments = [moment for block in blocks for moment in block.rule.moments.values()]
        return [tensor.detach().clone() for tensor in (*model[head].parameters(), *moments)]

    unused = state_of("b")
    step("a")
    step("a")
    assert_close(state_of("b"), unused, rtol=0, atol=0)
    idle = state_of("a")
    step("b")
    step("b")
    assert_close(state_of("a"), idle, rtol=0, atol=0)
    assert not torch.equal(model["b"].weight, unused[0])


@every_method
@both_precisions
def test_a_frozen_weight_with_a_trainable_bias(device, dtype, method):
    model, x = placed(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)), torch.randn(8, 3), device, dtype)
    weight, bias = model[0].weight.requires_grad_(False).clone(), model[0].bias.clone()
    optimizer = train(method, model, x, weight_decay=0.01, strict=True)
    assert torch.equal(model[0].weight, weight)
    assert not torch.equal(model[0].bias, bias)
    assert [parameter.requires_grad for parameter in model.parameters()] == [False, True, True, True]
    assert method in WITHOUT_LAYERS or summary_of(optimizer)["0.bias"].factors == "(1, 3)"


@every_method
@both_precisions
def test_a_layer_that_thaws_at_step_ten(device, dtype, method):
    model, x = placed(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)), torch.randn(16, 3), device, dtype)
    frozen = model[0].requires_grad_(False).weight.clone()
    optimizer = train(method, model, x, steps=10, strict=True)
    assert torch.equal(model[0].weight, frozen)
    model[0].requires_grad_(True)
    for _ in range(2):
        optimizer.step(lambda: squared_error(model, x))
    assert not torch.equal(model[0].weight, frozen)
    assert method in WITHOUT_LAYERS or summary_of(optimizer)["0.weight"].factors == "(4, 3)"


@every_layer_method
def test_only_the_oversized_side_loses_its_dense_factor(device, method):
    model = nn.Sequential(nn.Embedding(50_000, 4), nn.Linear(4, 50_000)).to(device)
    optimizer = train(
        method, model, torch.randint(50_000, (4,), device=device), steps=2, loss=lambda m, x: F.cross_entropy(m(x), x)
    )
    embedding, head = (summary_of(optimizer)[name] for name in ("0.weight", "1.weight"))
    assert head.note.startswith("the output side is")
    assert "diagonal" in embedding.approximation.lower().split(",")[0]
    assert "diagonal" not in (embedding.approximation.partition(",")[2] + head.approximation.split(",")[0]).lower()
    assert embedding.bytes + head.bytes < (2.1 * 5120**2 if method.endswith("paper") else 400 * 50_000) * 4


@both_precisions
def test_a_diagonal_side_is_exact_where_the_factor_is_diagonal(device, dtype):
    model, x = placed(Model(lambda m, x: m.layer(x), layer=nn.Linear(2, 6)), torch.randn(8, 2), device, dtype)
    narrow = update_of("kfac", model.written_as(model.run), x, fisher="exact", max_width=4)
    assert_same_update(narrow, update_of("kfac", model, x, fisher="exact"))


def test_the_fallback_of_a_matrix_has_its_kronecker_block_as_its_mean():
    """A copy hides the weight from the adapters. Under squared loss the block is exactly A ⊗ G."""
    x, mixing = torch.randn(30, 3).double() @ torch.randn(3, 3).double(), torch.randn(2, 2).double()
    model = Model(lambda m, x: x @ m.weight.clone().T @ mixing, weight=nn.Parameter(torch.randn(2, 3).double()))
    optimizer = kf.KFAC.paper(model, damping=1e-12)
    optimizer.warm_start([lambda: squared_error(model, x)] * 1000)
    (block,) = optimizer.preconditioner.blocks
    estimate = torch.kron(block.rule.moments["outputs"][0], block.rule.moments["inputs"][0])
    exact = torch.kron(2 * mixing @ mixing.T, x.T @ x) / 60
    assert (estimate - exact).norm() < 0.15 * exact.norm()
