"""Whatever way a loss is written, every method sees the curvature of the scalar that it returns."""

from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles
from oracles import TOLERANCE, error

N, C = 6, 4
DAMPING = 0.05


class Targets:
    """For outputs z of shape (N, C), or for the first of them."""

    def __init__(self, z):
        draw = partial(torch.rand, generator=torch.Generator().manual_seed(1))
        self.real, self.soft = draw(N, C)[: len(z)].to(z), draw(N, C).softmax(1)[: len(z)].to(z)
        self.labels = torch.tensor([1, 3, 0, 2, 2, 1][: len(z)], device=z.device)
        self.ignoring = self.labels.masked_fill(self.labels == 2, -100)
        self.classes, self.rows = (draw(C) + 0.5).to(z), (draw(N) + 0.5)[: len(z)].to(z)


def on_grid(z):
    """Two classes at two positions."""
    return z.view(-1, 2, 1, 2)


bce = F.binary_cross_entropy_with_logits
RECOGNISED = {
    "mse": lambda z, t: F.mse_loss(z, t.real),
    "mse sum": lambda z, t: nn.MSELoss(reduction="sum")(z, t.real),
    "mse sum / N": lambda z, t: F.mse_loss(z, t.real, reduction="sum") / len(z),
    "half mse": lambda z, t: 0.5 * F.mse_loss(z, t.real),
    "mse swapped": lambda z, t: F.mse_loss(t.real, z),
    "mse by keyword": lambda z, t: F.mse_loss(target=t.real, input=z),
    "mse weighted": lambda z, t: F.mse_loss(z, t.real, weight=t.soft),
    "mse over axes": lambda z, t: F.mse_loss(on_grid(z), on_grid(t.real)),
    "mse flat": lambda z, t: F.mse_loss(z.flatten(), t.real.flatten()),
    "bce": lambda z, t: bce(z, t.real),
    "bce sum over axes": lambda z, t: bce(on_grid(z), on_grid(t.real), reduction="sum"),
    "bce weighted": lambda z, t: nn.BCEWithLogitsLoss(t.soft, pos_weight=t.classes)(z, t.real),
    "sigmoid then bce": lambda z, t: F.binary_cross_entropy(z.sigmoid(), t.real, t.classes),
    "ce": lambda z, t: nn.CrossEntropyLoss()(z, t.labels),
    "ce sum": lambda z, t: 3 * F.cross_entropy(z, t.labels, reduction="sum"),
    "ce over axes": lambda z, t: F.cross_entropy(on_grid(z), (t.real[:, None, :2] > 0.5).long()),
    "ce class weights": lambda z, t: F.cross_entropy(z, t.ignoring, t.classes),
    "ce smoothed": lambda z, t: F.cross_entropy(z, t.ignoring, t.classes, label_smoothing=0.2),
    "ce soft": lambda z, t: F.cross_entropy(z, t.soft),
    "ce soft weighted": lambda z, t: F.cross_entropy(z, t.real, t.classes, label_smoothing=0.1),
    "ce row weights": lambda z, t: (F.cross_entropy(z, t.labels, reduction="none") * t.rows).mean(),
    "ce unbatched": lambda z, t: sum(map(F.cross_entropy, z, t.labels)),
    "log_softmax then nll": lambda z, t: F.nll_loss(z.log_softmax(1), t.ignoring, t.classes),
    "log of softmax then nll": lambda z, t: nn.NLLLoss()(z.softmax(1).log(), t.labels),
    "two losses": lambda z, t: F.cross_entropy(z, t.labels) + 0.3 * F.mse_loss(z[:, :2], t.real[:, :2]),
}
HAND_WRITTEN = {
    "squares": lambda z, t: ((z - t.real) ** 2).mean(),
    "huber": lambda z, t: F.huber_loss(z, t.real, delta=0.5),
    "poisson": lambda z, t: F.poisson_nll_loss(z, t.real, reduction="sum"),
    "softmax": lambda z, t: (z.logsumexp(1) - (z * t.soft).sum(1)).mean(),
    "softmax over channels": lambda z, t: on_grid(z).logsumexp(1).mean(),
    "across examples": lambda z, t: z.logsumexp((0, 1)),
    "around a known loss": lambda z, t: F.cross_entropy(z, t.labels) + 0.1 * z.pow(4).mean(),
}
LOSSES = RECOGNISED | HAND_WRITTEN


def loss_of(name):
    return lambda z: LOSSES[name](z, Targets(z))


def closure_of(name, model, x):
    def closure():
        loss = loss_of(name)(z := model(x))
        return kf.mark_loss(loss, z) if name in HAND_WRITTEN else loss

    return closure


def problem(examples=N, device="cpu", dtype=torch.float64):
    torch.manual_seed(0)
    return oracles.classification(examples, (2, 3, C), device, dtype)[:2]


@cache
def exact(name):
    model, x = problem()
    return oracles.gauss_newton(model, model(x), loss_of(name))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", LOSSES)
def test_operator_and_newton_step_have_the_exact_curvature(name, dtype, device):
    model, x = problem(N, device, dtype)
    closure = closure_of(name, model, x)
    assert error(kf.ggn(model, closure).to_dense(), exact(name)) < TOLERANCE[dtype]
    expected = -torch.linalg.solve(oracles.damped(exact(name), 1.0).to(x), oracles.gradient(model, closure()))
    opt = kf.NewtonCG.paper(model, damping=1.0, tolerance=TOLERANCE[dtype] / 100, line_search=False)
    assert error(oracles.update_of(opt, model, closure), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", LOSSES)
def test_kfac_and_ekfac_equal_the_hessian_where_they_are_exact(name, dtype, device):
    """One layer and one example."""
    model, x = oracles.classification(1, (2, C), device, dtype)[:2]
    closure = closure_of(name, model, x)
    expected = oracles.damped(oracles.hessian(closure(), oracles.trainable(model)), DAMPING).inverse()
    for rule in (kf.Eigenbasis(), kf.CorrectedEigenbasis()):
        opt = kf.SecondOrder(model, kf.Estimator(kf.Fisher("exact"), rule), lr=0.0, damping=DAMPING)
        for _ in range(2):
            opt.step(closure)
        assert error(oracles.dense_inverse(opt, model), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "across examples"])
def test_kfac_factors_of_a_batch(name):
    model, x = problem()
    closure, factors = closure_of(name, model, x), oracles.kfac_factors(model, x, loss_of(name))
    expected = oracles.flat_of(
        oracles.kronecker_solve(*oracles.trace_ratio(*sides, DAMPING), oracles.gradient_matrix(layer, closure()))
        for sides, layer in zip(factors, oracles.layers_of(model), strict=True)
    )
    opt = kf.KFAC.paper(model, 1.0, DAMPING, 0.0, fisher="exact", split="trace-ratio")
    assert error(oracles.update_of(opt, model, closure), -expected) < 1e-9


# Without sampling, so that runs on different batches can be compared.
METHODS = {
    "kfac": partial(kf.KFAC, fisher="exact"),
    "kfac-empirical": partial(kf.KFAC, fisher="empirical"),
    "ekfac": partial(kf.EKFAC, fisher="exact"),
    "kbfgs": kf.KBFGS,
    "kbfgsl": kf.KBFGSL,
    "kbfgs-paper": kf.KBFGS.paper,
    "newton-cg": partial(kf.NewtonCG, preconditioner=kf.ESTIMATORS["kfac"](fisher="exact")),
    "newton-cg-paper": kf.NewtonCG.paper,
}


@cache
def trained(method, loss, build=problem):
    """The change of the weights over three steps on `loss(model, inputs)`."""
    model, x = build()
    opt = METHODS[method](model)
    return sum(oracles.update_of(opt, model, lambda: loss(model, x)) for _ in range(3))


def labels(x):
    return (x[:, 0] > 0).long() + (x[:, 1] > 0)


def plain(model, x):
    return F.cross_entropy(model(x), labels(x))


def marked(model, x):
    z = model(x)
    return kf.mark_loss((z.logsumexp(1) - z.gather(1, labels(x)[:, None])[:, 0]).mean(), z)


EQUIVALENT = {
    "duplicated batch": lambda model, x: plain(model, x.repeat(2, 1)),
    "sum / N": lambda model, x: F.cross_entropy(model(x), labels(x), reduction="sum") / len(x),
    "none then mean": lambda model, x: F.cross_entropy(model(x), labels(x), reduction="none").mean(),
    "nll": lambda model, x: F.nll_loss(model(x).log_softmax(1), labels(x)),
    "plus a constant": lambda model, x: plain(model, x) - 7,
    "beside a metric": lambda model, x: (F.mse_loss(z := model(x), z.detach() + 1), F.cross_entropy(z, labels(x)))[1],
}


@pytest.mark.parametrize("form", EQUIVALENT)
@pytest.mark.parametrize("method", METHODS)
def test_equivalent_losses_give_the_same_steps(method, form):
    assert error(trained(method, EQUIVALENT[form]), trained(method, plain)) < 1e-8


@pytest.mark.parametrize("method", ["kfac", "kbfgs"])
def test_probabilities_give_the_steps_of_their_logits(method):
    def on_logits(model, x):
        return bce(z := model(x), Targets(z).real)

    def on_probabilities(model, x):
        return F.binary_cross_entropy((z := model(x)).sigmoid(), Targets(z).real)

    assert error(trained(method, on_probabilities), trained(method, on_logits)) < 1e-8


@pytest.mark.parametrize("method", [name for name in METHODS if "paper" not in name and "empirical" not in name])
def test_default_methods_ignore_the_scale_of_the_loss(method):
    assert error(trained(method, lambda model, x: 1e3 * plain(model, x)), trained(method, plain)) < 1e-8


@pytest.mark.parametrize("operator", [kf.ggn, kf.empirical_fisher])
def test_marked_loss_has_the_matrices_of_the_built_in_one(operator):
    model, x = problem()
    ours, theirs = (operator(model, partial(loss, model, x)).to_dense() for loss in (marked, plain))
    assert error(ours, theirs) < 1e-12


def test_penalty_adds_curvature_only_as_a_known_loss():
    model, x = problem()
    w, closure = model[0].weight, closure_of("ce", model, x)
    assert error(kf.ggn(model, lambda: closure() + w.square().sum()).to_dense(), exact("ce")) < 1e-12
    with_known = kf.ggn(model, lambda: closure() + F.mse_loss(w, 0 * w.detach(), reduction="sum")).to_dense()
    on_w = 2.0 * (torch.arange(len(with_known)) < w.numel())
    assert error(with_known, exact("ce") + on_w.diag()) < 1e-12


def test_penalty_is_part_of_the_gradient_that_kfac_preconditions():
    model, x = problem()

    def closure():
        return plain(model, x) + model[0].weight.abs().sum()

    unpenalised, opt = (kf.KFAC.paper(model, lr, DAMPING, 0.0, fisher="exact") for lr in (0.0, 1.0))
    unpenalised.step(lambda: plain(model, x))
    expected = -oracles.dense_inverse(unpenalised, model) @ oracles.gradient(model, closure())
    assert error(oracles.update_of(opt, model, closure), expected) < 1e-12


@pytest.mark.parametrize("name", [name for name in HAND_WRITTEN if name != "around a known loss"])
@pytest.mark.parametrize("method", ["kfac", "ekfac", "kbfgs", "kbfgs-paper", "newton-cg"])
def test_marking_the_models_outputs_changes_no_step(method, name):
    as_written = trained(method, lambda model, x: loss_of(name)(model(x)))
    assert error(as_written, trained(method, lambda model, x: closure_of(name, model, x)())) < 1e-8


def test_marking_drops_negative_curvature():
    model, x = problem()
    j, z = oracles.jacobian(model(x), oracles.trainable(model)), 5 * model(x).detach().flatten()
    expected = j.T * (-25 * z.sin()).clamp(min=0) @ j
    assert error(kf.ggn(model, lambda: kf.mark_loss((5 * (z := model(x))).sin().sum(), z)).to_dense(), expected) < 1e-12


def test_each_of_two_heads_can_be_marked_and_the_result_left_unused():
    model, x = problem()

    def closure():
        mean, scale = model(x).chunk(2, dim=1)
        loss = mean.pow(4).mean() + scale.exp().mean()
        kf.mark_loss(kf.mark_loss(loss, mean), scale)
        loss *= 2
        return loss

    expected = oracles.gauss_newton(model, model(x), lambda z: 2 * (z[:, :2].pow(4).mean() + z[:, 2:].exp().mean()))
    assert error(kf.ggn(model, closure).to_dense(), expected) < 1e-12


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        (lambda z, other: kf.mark_loss(z, z.sum()), "scalar loss, then the outputs"),
        (lambda z, other: kf.mark_loss(z.sum(), z.detach()), "scalar loss, then the outputs"),
        (lambda z, other: kf.mark_loss(z.square().sum(), other), "not computed from the outputs"),
        (lambda z, other: kf.mark_loss((wide := z.repeat(1, 300)).norm(dim=1).sum(), wide), "couples more than 1024"),
    ],
)
def test_bad_mark_is_explained(mark, message):
    model, x = problem()
    with pytest.raises(ValueError, match=message):
        kf.ggn(model, lambda: mark(model(x), model(x)))


def by_autograd(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


DERIVATIVES = {
    "autograd": by_autograd,
    "func.grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
    "func.jacrev": lambda model, x: torch.func.vmap(torch.func.jacrev(model))(x),
    "func.jvp": lambda model, x: torch.func.jvp(model, (x,), (torch.ones_like(x),))[1],
}


def residual_loss(residual):
    return F.mse_loss(residual, torch.ones_like(residual))


@pytest.mark.parametrize("way", DERIVATIVES)
def test_residual_with_an_input_derivative_has_exact_products(way):
    model, x = problem()
    expected = oracles.gauss_newton(model, DERIVATIVES[way](model, x), residual_loss)
    assert error(kf.ggn(model, lambda: residual_loss(DERIVATIVES[way](model, x))).to_dense(), expected) < 1e-12


@pytest.mark.parametrize("way", DERIVATIVES)
@pytest.mark.parametrize("method", ["kfac", "ekfac", "kbfgs"])
def test_kronecker_factors_refuse_an_input_derivative(method, way):
    model, x = problem()
    with pytest.raises(ValueError, match=r"derivative of the model.*NewtonCG\(model, preconditioner=None\)"):
        kf.METHODS[method](model).step(lambda: residual_loss(DERIVATIVES[way](model, x)))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(5, 3), nn.GRU(3, 3, batch_first=True), nn.Linear(3, 5)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


def tagging():
    torch.manual_seed(0)
    return Tagger().double(), torch.randint(5, (2, 9))


def padded_to(length, masked=False, prompt=0):
    """Sequences of length 2 and 5. What stands after their ends is arbitrary."""

    def loss(model, tokens):
        time = torch.arange(length)
        live = (time < torch.tensor([[2], [5]])) & (time >= prompt)
        logits, targets = model(tokens[:, :length]).mT, (tokens[:, :length] + 1) % 5
        if masked:
            return (F.cross_entropy(logits, targets, reduction="none") * live).sum() / live.sum()
        return F.cross_entropy(logits, targets.masked_fill(~live, -100))

    return loss


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_extra_padding_changes_nothing(method, masked):
    assert error(trained(method, padded_to(9, masked), tagging), trained(method, padded_to(5), tagging)) < 1e-8


def last_state_of(length):
    def loss(model, tokens):
        states = model.rnn(model.embed(tokens[:, :length]))[0]
        return F.cross_entropy(model.head(states[[0, 1], [1, 4]]), tokens[:, 0])

    return loss


@pytest.mark.parametrize("method", METHODS)
def test_padding_that_the_model_skips_by_indexing_changes_nothing(method):
    assert error(trained(method, last_state_of(9), tagging), trained(method, last_state_of(5), tagging)) < 1e-8


def test_ignored_prompt_counts_where_later_tokens_read_it():
    """The embedding's A is each token's share of the 7 positions that reach the loss; the head reads only 5."""
    model, tokens = tagging()
    opt = kf.KFAC.paper(model, lr=0.0, fisher="exact")
    opt.step(lambda: padded_to(9, prompt=1)(model, tokens))
    a = {block.layout.names[0]: block.rule.moments["inputs"][0] for block in opt.preconditioner.blocks}
    read = torch.cat([tokens[0, :2], tokens[1, :5]])
    assert error(a["embed.weight"][:, 0], read.bincount(minlength=5).double() / 7) < 1e-12
    states = model.rnn(model.embed(tokens))[0]
    scored = oracles.with_ones(torch.cat([states[0, 1:2], states[1, 1:5]]))
    assert error(a["head.weight"], oracles.second_moment(scored)) < 1e-12


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    "method", ["kfac", "kfac-paper", "ekfac", "kbfgs", "kbfgs-paper", "newton-cg", "shampoo", "soap"]
)
def test_batch_with_every_label_ignored_leaves_no_trace(method, reduction):
    runs = []
    for interrupted in (False, True):
        model, x = problem()
        opt = kf.METHODS[method](model, weight_decay=0.01)
        for _ in range(3):
            if interrupted:
                opt.step(
                    partial(
                        lambda model, x: F.cross_entropy(model(x), labels(x) * 0 - 100, reduction=reduction), model, x
                    )
                )
                assert opt.diagnostics["skipped"]
            opt.step(partial(plain, model, x))
        runs.append(oracles.weights(model))
    assert torch.equal(*runs)
