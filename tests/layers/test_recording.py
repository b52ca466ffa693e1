"""Recording changes nothing and misses nothing."""

import warnings
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import kfac_family as kf
import oracles
from layers.training import (
    Model,
    assert_same_update,
    every_layer_method,
    fallbacks_of,
    squared_error,
    summary_of,
    train,
    update_of,
)
from oracles import error

some_methods = pytest.mark.parametrize("method", ["kfac", "ekfac", "kbfgs", "newton-cg"])


def stepped(method, model, closure, interface="closure", **settings):
    opt = kf.METHODS[method](model, **settings)
    if interface == "closure":
        return opt.step(closure)
    with opt.record(closure):
        (loss := closure()).backward()
    opt.step()
    return loss


def selective(*operations):
    return partial(create_selective_checkpoint_contexts, list(operations))


def in_checkpoint(block, x, **options):
    return checkpoint(block, x, use_reentrant=False, **options)


aten = torch.ops.aten
RECOMPUTED = {
    "compiled": lambda block, x: in_checkpoint(torch.compile(block, backend="aot_eager"), x),
    "selective": partial(in_checkpoint, context_fn=selective(aten.addmm.default, aten.mm.default)),
    "selective of copies": partial(in_checkpoint, context_fn=selective(aten.clone.default, aten.view.default)),
    "nested": lambda block, x: in_checkpoint(partial(in_checkpoint, block), x),
    "with a loss inside": lambda block, x: in_checkpoint(lambda x: (block(x) * (1 + 0 * F.mse_loss(x, -x))).mul(1), x),
}


@some_methods
@pytest.mark.parametrize("interface", ["closure", "record"])
@pytest.mark.parametrize("way", RECOMPUTED)
def test_a_recomputed_block_has_the_gradient_and_the_step_of_the_plain_one(way, interface, method, device):
    """Every length is 4, so that no check of shapes would notice tensors that changed places."""
    parts = {"first": nn.Linear(4, 4), "block": oracles.mlp(4, 4, 4, activation=nn.GELU), "last": nn.Linear(4, 4)}
    plain = Model(lambda m, x: m.last(m.block(m.first(x)).tanh()), **parts).to(device, torch.float64)
    model = plain.written_as(lambda m, x: m.last(RECOMPUTED[way](m.block, m.first(x)).tanh()))
    x = torch.randn(4, 4, 4).to(device, torch.float64)
    expected = oracles.gradient(plain, squared_error(plain, x))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        for each in (plain, model):
            stepped(method, each, partial(squared_error, each, x), interface)
    assert error(oracles.flatten(p.grad for p in model.parameters()), expected) < 1e-12
    assert way == "with a loss inside" or error(oracles.weights(model), oracles.weights(plain)) < 1e-9


@some_methods
def test_extra_passes_through_a_checkpoint_move_no_running_statistics(method):
    model = Model(
        lambda m, x: m.b(in_checkpoint(m.norm, m.a(x))), a=nn.Linear(3, 3), norm=nn.BatchNorm1d(3), b=nn.Linear(3, 2)
    )
    plain, x = deepcopy(model), torch.randn(8, 3)
    squared_error(plain, x).backward()
    train(method, model, x, steps=1)
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()), rtol=0, atol=0)


def overwritten(layer, view, write):
    """The layer reads a view of `h` that autograd copies, and `h` is then written to."""

    def forward(m, x):
        h = m.first(x)
        return m.last(write(h, view(m.layer, h)))

    return Model(forward, first=nn.Linear(4, 4), layer=layer, last=nn.Linear(4, 2))


class Mixing(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.weight, self.product = nn.Parameter(torch.randn(5, 5) / 2), product

    def forward(self, h):
        return self.product(self.weight, h)


READERS = {
    "linear": lambda: (nn.Linear(5, 5), lambda layer, h: layer(h.mT).mT),
    "matmul": lambda: (Mixing(torch.matmul), lambda layer, h: layer(h)),
    "einsum": lambda: (Mixing(partial(torch.einsum, "st,btc->bsc")), lambda layer, h: layer(h)),
    "convolution": lambda: (nn.Conv1d(5, 5, 2, padding="same"), lambda layer, h: layer(h)),
    "recurrent": lambda: (nn.GRU(4, 4, batch_first=True), lambda layer, h: layer(h)[0]),
}


def assigned(h, new):
    h[:] = h + new
    return h


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("method", ["kfac", "ekfac", "kbfgs"])
@pytest.mark.parametrize("write", [torch.Tensor.add_, assigned])
@pytest.mark.parametrize("reader", READERS)
def test_an_input_that_is_overwritten_is_read_as_it_was(reader, write, method, device):
    layer, view = READERS[reader]()
    model, x = overwritten(layer, view, write).to(device, torch.float64), torch.randn(6, 5, 4).to(device, torch.float64)
    twin = model.written_as(overwritten(layer, view, torch.add).run)
    assert_same_update(update_of(method, model, x), update_of(method, twin, x))


def test_logits_that_are_overwritten_after_the_loss_keep_its_curvature():
    model, x, y = oracles.classification()

    def closure():
        loss = F.cross_entropy(z := model(x), y)
        z.detach().mul_(5)
        return loss

    assert error(kf.ggn(model, closure).to_dense(), kf.ggn(model, oracles.cross_entropy(model, x, y)).to_dense()) == 0


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


UNSEEN = {
    "a copy": lambda h, w: h @ (w * 1.0),
    "a view": lambda h, w: torch.tensordot(h, w.T, 1),
    "a Function": Product.apply,
    "its norm": lambda h, w: h * w.norm(),
    "looked-up rows": lambda h, w: h * w[[0, 1] * 4],
    "one row": lambda h, w: h + w[0],
    "as an input": lambda h, w: h + F.linear(w, torch.eye(3)).sum(0),
}


def used_twice(second):
    return Model(
        lambda m, x: m.last(second(m.layer(x).tanh(), m.layer.weight)), layer=nn.Linear(3, 3), last=nn.Linear(3, 2)
    )


@every_layer_method
@pytest.mark.parametrize("way", UNSEEN)
def test_a_weight_that_an_unseen_operation_also_uses_gets_the_fallback(way, method):
    model, x = used_twice(UNSEEN[way]), torch.randn(8, 3)
    with pytest.raises(ValueError, match=r"layer\.weight .* no adapter knows uses it too"):
        train(method, model, x, strict=True)
    optimizer = train(method, model, x)
    assert fallbacks_of(optimizer) == {"layer.weight"}
    resumed = kf.METHODS[method](model)
    resumed.load_state_dict(optimizer.state_dict())
    resumed.step(lambda: squared_error(model, x))
    assert "uses it too" in summary_of(resumed)["layer.weight"].note


def test_a_cast_that_autocast_shares_with_an_unseen_operation_is_found():
    model, x = used_twice(lambda h, w: torch.addmm(h, h, w, alpha=2)), torch.randn(8, 3)
    with torch.autocast("cpu"):
        assert fallbacks_of(train("kfac", model, x, loss=lambda m, x: m(x).float().square().mean())) == {"layer.weight"}


@pytest.mark.parametrize(
    "penalty",
    [
        lambda w: w.square().sum(),
        lambda w: w[[0, 2, 0]].square().sum(),
        lambda w: (w @ w.T - torch.eye(3)).norm(),
        lambda w: F.mse_loss(w, torch.ones(3, 3)),
        lambda w: F.l1_loss(w, torch.ones(3, 3)),
        lambda w: torch.stack([w.norm(), w.abs().sum()]).mean(),
    ],
)
@pytest.mark.parametrize("data", [squared_error, lambda m, x: kf.mark_loss((z := m(x)).cosh().mean(), z)])
def test_a_penalty_is_no_unseen_use(penalty, data):
    model = used_twice(lambda h, w: h)
    assert not fallbacks_of(
        train("kfac", model, torch.randn(8, 3), loss=lambda m, x: data(m, x) + penalty(m.layer.weight))
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@some_methods
@pytest.mark.parametrize("interface", ["closure", "record"])
@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "no_grad"])
def test_a_transformer_that_needs_no_gradient_keeps_its_fused_path(frozen, interface, method, device):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval().requires_grad_(not frozen).to(device)
    head, x = nn.Linear(4, 2).to(device), torch.randn(5, 3, 4, device=device)
    padding, seen = (torch.arange(3) > torch.arange(5)[:, None] % 3).to(device), []

    def closure():
        with torch.set_grad_enabled(frozen):
            seen.append(encoder(x, src_key_padding_mask=padding))
        return squared_error(head, seen[-1])

    closure()
    stepped(method, head, closure, interface)
    torch.testing.assert_close(seen[1:], [seen[0]] * len(seen[1:]))


@some_methods
@pytest.mark.parametrize("interface", ["closure", "record"])
def test_hooks_and_retained_gradients_get_the_losss_gradient_alone(interface, method, device):
    (model, x, y), passes = oracles.classification(device=device), []
    model.extra = nn.ParameterList([torch.zeros(3).to(x)])
    model[2].register_full_backward_hook(lambda module, _, gradients: passes[-1]["module"].append(gradients[0]))
    model.extra[0].register_hook(lambda gradient: passes[0]["parameter"].append(gradient))

    def closure():
        passes.append(seen := {"hidden": model[1](model[0](x)), "tensor": [], "module": [], "parameter": []})
        seen["hidden"].retain_grad()
        seen["hidden"].register_hook(seen["tensor"].append)
        z = model[2](seen["hidden"]) + model.extra[0]
        return F.cross_entropy(z, y) + z.cosh().mean()

    closure().backward()
    plain = passes.pop()
    model.zero_grad()
    stepped(method, model, closure, interface)
    torch.testing.assert_close(passes[0]["hidden"].grad, plain["hidden"].grad)
    for kind in ("tensor", "module", "parameter"):
        torch.testing.assert_close(passes[0][kind], plain[kind])


def test_a_hook_that_clips_gradients_does_not_bend_an_operator():
    model, x, y = oracles.classification()
    expected = oracles.hessian(F.cross_entropy(model(x), y), oracles.trainable(model))
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    assert error(kf.hessian(model, oracles.cross_entropy(model, x, y)).to_dense(), expected) < 1e-12
    F.cross_entropy(model(x), y).backward()
    assert model[0].weight.grad.abs().max() == 1e-3


@pytest.mark.parametrize("method", ["kfac", "ekfac", "kbfgs", "kbfgs-paper", "newton-cg", "newton-cg-paper"])
@pytest.mark.parametrize("interface", ["closure", "record"])
@pytest.mark.parametrize("outside", [1, 3])
def test_a_forward_pass_outside_the_closure_is_refused(outside, interface, method):
    model, x, y = oracles.classification()
    hidden, before = model[:outside](x), oracles.weights(model)
    with pytest.raises(ValueError, match=r"forward pass through 0\.weight .* inside the closure"):
        stepped(method, model, lambda: F.cross_entropy(model[outside:](hidden), y), interface)
    assert torch.equal(oracles.weights(model), before)


def test_what_other_weights_or_a_penalty_made_beforehand_is_welcome():
    model, x, y = oracles.classification()
    hidden, penalty = model[:2](x), model[2].weight.square().sum()
    opt = kf.KFAC(model[2], strict=True)
    with opt.record():
        (F.cross_entropy(model[2](hidden), y) + penalty).backward()
    assert oracles.update_of(opt, model[2]).any()


def test_torch_is_left_as_it_was_when_blocks_end_out_of_order():
    def replaceable():
        modules = nn.modules.module
        functions = [value for value in vars(torch.utils.checkpoint).values() if callable(value)]
        return torch.overrides.has_torch_function, functions, modules.BackwardHook, modules._has_any_global_hook()

    (model, x, y), before = oracles.classification(), replaceable()
    first, second = kf.KFAC(model[0]), kf.KFAC(model[2], strict=True)
    with first.record(), second.record():
        F.cross_entropy(model(x), y).backward()
        first.step()
        F.cross_entropy(model(x), y).backward()
        second.step()
    assert replaceable() == before
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("method", ["kbfgs", "newton-cg"])
@pytest.mark.parametrize("interface", ["closure", "record"])
def test_the_buffers_of_a_module_outside_the_model_advance_once(interface, method):
    generator, x, seen = nn.Linear(3, 3), torch.randn(8, 3), []
    critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)), nn.BatchNorm1d(3), nn.Linear(3, 1))
    plain = deepcopy(critic)
    squared_error(plain, generator(x))
    stepped(
        method, generator, lambda: seen.append(squared_error(critic, generator(x))) or seen[-1], interface, lr=1e-12
    )
    assert len(seen) > 1
    torch.testing.assert_close(seen, [seen[0]] * len(seen))
    torch.testing.assert_close(list(critic.buffers()), list(plain.buffers()))
