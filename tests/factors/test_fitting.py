"""The fitted matrices against the exact ones, and how the data are read."""

import gc
import weakref
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kfac_family as kf
from analysis.networks import with_closure
from factors.cases import blocks_of, joined, mixed, positions
from oracles import TOLERANCE, classification, cross_entropy, error, gauss_newton, mlp

FITS = pytest.mark.parametrize("fit", [kf.kfac, kf.ekfac])


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


def squares(outputs):
    return F.mse_loss(outputs, torch.ones_like(outputs))


def first_class(outputs):
    return F.cross_entropy(outputs, torch.zeros_like(outputs[:, 0], dtype=torch.long))


def layers(*makers):
    return lambda: nn.Sequential(*(make() for make in makers))


L34, L42, L43 = (partial(nn.Linear, *widths) for widths in [(3, 4), (4, 2), (4, 3)])
EXACT = {  # the model, its input's shape or its tokens, the loss, and the sharing
    "linear maps by position": (layers(L34, L42), (6, 5, 3), squares, "expand"),
    "a hand-written loss": (layers(L34, L42), (6, 3), lambda z: (z - 1).square().sum(), "expand"),
    "pooled linear maps": (layers(L34, Mean, L42), (6, 5, 3), squares, "reduce"),
    "one example": (layers(L34, nn.Tanh, partial(nn.LayerNorm, 4), L43), (1, 3), first_class, "expand"),
    "one pooled example": (layers(L34, Mean, nn.Tanh, L43), (1, 5, 3), first_class, "reduce"),
    "grouped patches": (partial(nn.Conv2d, 4, 6, 2, groups=2), (6, 4, 3, 3), squares, "expand"),
    "transposed patches": (partial(nn.ConvTranspose1d, 2, 3, 2), (6, 2, 4), squares, "expand"),
    "one-hot rows": (layers(partial(nn.Embedding, 6, 4), L42), torch.arange(20).view(4, 5) % 5, squares, "expand"),
}


@FITS
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("case", EXACT)
def test_it_is_the_gauss_newton_block_where_kfac_is_exact(fit, case, dtype, device):
    build, x, loss_of, sharing = EXACT[case]
    model, x = build().to(device, dtype), x.to(device) if torch.is_tensor(x) else torch.randn(x).to(device, dtype)
    closures = [partial(lambda part: loss_of(model(part)), part) for part in x.split(4)]
    matrix = fit(model, closures, sharing=sharing)
    for exact in (kf.ggn(model, closures).to_dense(), gauss_newton(model, model(x), loss_of)):
        assert error(matrix.to_dense(), blocks_of(exact, matrix)) < TOLERANCE[dtype]


@pytest.mark.parametrize(("fisher", "operator"), [("exact", kf.ggn), ("empirical", kf.empirical_fisher)])
@pytest.mark.parametrize("options", [{}, {"sharing": "reduce"}, {"max_width": 4}], ids=str)
def test_ekfac_has_the_exact_diagonal_in_its_basis(device, fisher, operator, options):
    model, batches, loss = mixed(device)
    matrix = kf.ekfac(model, batches, fisher, loss=loss, **options)
    exact = operator(model, [partial(loss, batch) for batch in batches]).to_dense()
    assert [name for name, block in matrix.blocks.items() if not block.corrected] == [
        *("shift", "mixer", "unused.weight", "unused.bias")
    ]
    assert_exact_scales(matrix, exact)


def test_so_it_has_with_a_loss_for_each_token_of_a_recurrent_model(device):
    model, closure = with_closure("lstm", device)
    assert_exact_scales(kf.ekfac(model, closure), kf.ggn(model, closure).to_dense())


def assert_exact_scales(matrix, exact):
    for block in (block for block in matrix.blocks.values() if block.corrected):
        for group, index in enumerate(positions(matrix, block)):
            sides = zip(("outputs", "inputs"), index.shape, strict=True)
            bases = (block.bases[side][group] if side in block.bases else torch.eye(n).to(exact) for side, n in sides)
            basis, index = torch.kron(*(each.contiguous() for each in bases)), index.flatten()
            assert error(block.scales[group].flatten(), (basis.T @ exact[index][:, index] @ basis).diagonal()) < 1e-9


@pytest.mark.parametrize("length", [2, 40])
def test_sampled_scales_tend_to_the_exact_ones(device, length):
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Tanh(), nn.Flatten(), nn.Linear(3 * length, 2)).to(device)
    x, params = torch.randn(4, 2, length, device=device), list(model[0].parameters())
    for fit in (kf.kfac, kf.ekfac):
        exact = fit(model, lambda: first_class(model(x)), params=params).to_dense()
        one, same, other = (
            fit(model, lambda: first_class(model(x.repeat(1000, 1, 1))), "sampled", params=params, seed=seed).to_dense()
            for seed in (0, 0, 1)
        )
        assert error(one, same) < 1e-5 < error(one, other)
        assert error(one, exact) < 0.1


@FITS
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_chunks_padding_and_ignored_labels_change_nothing(fit, reduction, device):
    model = nn.Sequential(nn.Embedding(6, 3), nn.Tanh(), nn.Linear(3, 4)).to(device, torch.float64)
    x, y = torch.randint(6, (7, 5), device=device), torch.randint(4, (7, 5), device=device)
    y[:, 3:], y[0, 1:], y[3:5] = -100, -100, -100

    def loss(batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), reduction=reduction)

    batches = list(zip(x.split([3, 2, 2]), y.split([3, 2, 2]), strict=True))
    whole = fit(model, [(x[:, :3], y[:, :3])], loss=loss).to_dense()
    assert error(fit(model, batches, loss=loss).to_dense(), whole) < 1e-9
    assert not fit(model, batches[1:2], loss=loss).to_dense().any()


@FITS
def test_every_way_to_give_the_data_agrees(fit, device):
    model, x, y = classification(23, device=device)
    loader = DataLoader(TensorDataset(x, y), batch_size=5, shuffle=True, generator=torch.Generator())
    expected = fit(model, cross_entropy(model, x, y)).to_dense()

    def loss(batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    for matrix in (
        fit(model, loader, loss=loss),
        fit(model, iter(loader), loss=loss),
        fit(model, (lambda: loss(batch) for batch in loader)),  # noqa: B023
        fit(model, [partial(loss, batch) for batch in loader]),
    ):
        assert error(matrix.to_dense(), expected) < 1e-9


@pytest.mark.parametrize(
    ("fit", "form", "keeps_batches"),
    [
        (kf.kfac, "closures", False),
        (kf.kfac, "loader", False),
        (kf.ekfac, "loader", False),
        (kf.ekfac, "closures", True),
    ],
)
def test_memory_does_not_grow_with_the_data(fit, form, keeps_batches):
    model, batches, activations, peaks = mlp(3, 4, 2), [], [], []

    class Loader:
        def __iter__(self):
            for _ in range(8):
                batches.append(weakref.ref(batch := torch.randn(4, 3).double()))
                yield batch

    def loss(batch):
        peaks.append([sum(each() is not None for each in kind) for kind in (batches, activations)])
        hidden = model[:2](batch)
        activations.append(weakref.ref(hidden.untyped_storage()))
        return squares(model[2](hidden))

    gc.disable()
    try:
        matrix = (
            fit(model, Loader(), loss=loss) if form == "loader" else fit(model, (partial(loss, x) for x in Loader()))
        )
        assert all(each() is None for each in batches + activations), matrix
    finally:
        gc.enable()
    assert len(batches) == (16 if (fit, form) == (kf.ekfac, "loader") else 8)
    assert torch.tensor(peaks).amax(0).tolist() == [8 if keeps_batches else 1, 0]


@FITS
@pytest.mark.parametrize("once", [False, True])
def test_the_model_and_the_random_streams_are_untouched(fit, once, device):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2)).to(device)
    loader = DataLoader(torch.randn(12, 3, device=device), batch_size=4, shuffle=True)
    model[0].weight.grad = gradient = torch.ones_like(model[0].weight)
    batches = iter(loader) if once else loader
    before, stream = deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        fit(model, batches, "sampled", loss=lambda x: squares(model(x)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), stream)
    assert [each.grad for each in model.parameters() if each.grad is not None] == [gradient]
    assert gradient.eq(1).all()


@FITS
@pytest.mark.parametrize("loss_of", [first_class, lambda z: z.exp().mean()], ids=["recognised", "hand-written"])
def test_params_choose_blocks_in_the_models_order(fit, loss_of, device):
    model, x, _ = classification(widths=(4, 5, 4, 3), device=device)
    whole = fit(model, lambda: loss_of(model(x))).to_dense()
    first = fit(model, lambda: loss_of(model(x)), params=[model[0].bias, model[0].weight])
    assert error(first.to_dense(), whole[:25, :25]) < 1e-9
    bias = fit(model, lambda: loss_of(model(x)), params=[model[0].bias])
    assert error(bias.to_dense(), gauss_newton(model, model(x), loss_of)[20:25, 20:25]) < 1e-9


@FITS
def test_unused_parameters_are_zero_and_frozen_ones_absent(fit):
    model, batches, loss = mixed()
    model.head.weight.requires_grad_(False)
    matrix = fit(model, batches, loss=loss, params=model.parameters())
    exact = kf.ggn(model, partial(loss, *joined(batches)))
    assert list(matrix.parameters) == list(exact.parameters)
    assert torch.equal(matrix.diagonal()[:30] == 0, exact.to_dense().diagonal()[:30] == 0)
    assert matrix.blocks["head.bias"].layout.names == ("head.bias",)


def test_a_wide_side_keeps_its_diagonal_and_says_so():
    model, x, y = classification(widths=(9, 3))
    full, cut = (kf.kfac(model, cross_entropy(model, x, y), max_width=n).blocks["0.weight"] for n in (10, 9))
    assert error(cut.A.flatten(), full.A[0].diagonal()) < 1e-12
    assert repr(full) == "0.weight + 0.bias: linear, A dense 10, G dense 3"
    assert repr(cut) == "0.weight + 0.bias: linear, A diagonal 10, G dense 3 (wider than max_width=9)"


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.shift = nn.Embedding(5, 3), nn.Parameter(torch.randn(3))

    def forward(self, tokens):
        return F.linear((self.table(tokens) + self.shift.sin()).tanh(), self.table.weight)


@FITS
def test_whole_blocks_have_the_exact_size_over_single_examples(fit, device):
    model = Tied().to(device, torch.float64)
    closures = [partial(lambda x: first_class(model(x)), x) for x in torch.arange(5, device=device).split(1)]
    matrix, exact = fit(model, closures), kf.ggn(model, closures).to_dense()
    assert "tied" in matrix.blocks["table.weight"].note
    assert error(matrix.diagonal()[:3], exact.diagonal()[:3]) < 1e-9
    for traced in ("oipi->op", "oioj->ij"):
        assert (
            error(*(torch.einsum(traced, each[3:, 3:].reshape(5, 3, 5, 3)) for each in (matrix.to_dense(), exact)))
            < 1e-9
        )


USES = {
    "layer": lambda layer, x: layer(x),
    "without its bias": lambda layer, x: F.linear(x, layer.weight),
    "unknown": lambda layer, x: F.linear(x, layer.weight.tanh(), layer.bias.tanh()),
}


@FITS
@pytest.mark.parametrize("uses", [("without its bias", "layer"), ("layer", "unknown"), ("unknown", "layer")], ids=str)
def test_a_plan_that_changes_between_chunks_loses_none_of_them(fit, uses):
    model, x = nn.Linear(3, 2).double(), torch.randn(2, 1, 3).double()
    closures = [partial(lambda use, x: squares(USES[use](model, x)), *each) for each in zip(uses, x, strict=True)]
    assert error(fit(model, closures).diagonal()[:6].sum(), kf.ggn(model, closures).to_dense()[:6, :6].trace()) < 1e-9
    if fit is kf.ekfac:
        assert torch.equal(fit(model, iter(closures)).to_dense(), fit(model, closures).to_dense())
    else:
        with pytest.raises(ValueError, match=r"later chunk used \w+ in another way"):
            fit(model, iter(closures))


def test_a_second_pass_through_other_layers_is_refused():
    model, x = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)]), torch.randn(4, 3)
    turns = iter(model)
    with pytest.raises(ValueError, match="second pass"):
        kf.ekfac(model, lambda: squares(next(turns)(x)))


@FITS
@pytest.mark.parametrize("fisher", ["exact", "sampled", "empirical"])
def test_a_term_without_a_hessian_is_refused_as_by_ggn(fit, fisher):
    model, x, _ = classification()
    for operator in (kf.ggn, partial(fit, fisher=fisher)):
        with pytest.raises(ValueError, match="no Gauss-Newton matrix"):
            operator(model, lambda: model(x).abs().mean())


@FITS
def test_mistakes_get_a_message(fit):
    model, x, y = classification()
    closure = cross_entropy(model, x, y)
    for data, options, kind, message in [
        ([], {}, ValueError, "empty"),
        ([], {"loss": squares}, ValueError, "empty"),
        ([(x, y)], {}, TypeError, "A closure is a function"),
        (closure, {"loss": squares}, TypeError, "iterable of batches"),
        (closure, {"fisher": "true"}, ValueError, "fisher"),
        (closure, {"params": [x]}, ValueError, "not a parameter of the model"),
        (closure, {"params": ["0.weight"]}, TypeError, "Each of params"),
        (closure, {"params": []}, ValueError, "no parameter"),
        (cross_entropy(model, x / 0, y), {}, kf.NumericalFailure, "inf or nan"),
    ]:
        with pytest.raises(kind, match=message):
            fit(model, data, **options)
