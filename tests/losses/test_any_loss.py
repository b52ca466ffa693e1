"""Every term that reads the model's outputs has curvature, with no further line."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical
from transformers.trainer_pt_utils import LabelSmoother

import kfac_family as kf
import oracles
from oracles import TOLERANCE, error

N, C = 5, 4


def targets(z):
    return torch.arange(z.numel(), device=z.device).view(z.shape).to(z).sin()


def soft(z):
    return targets(z).softmax(-1)


def labels(z):
    return targets(z).argmax(-1)


def picked(z):
    return z.gather(-1, labels(z)[..., None])


def smoothed_as_hugging_face_does(z):
    ignoring = labels(z).masked_fill(torch.arange(len(z), device=z.device) == 1, -100)
    return LabelSmoother(0.2)({"logits": z}, ignoring)


CONVEX = {
    "mse": lambda z: F.mse_loss(z, targets(z)),
    "cross-entropy": lambda z: F.cross_entropy(z, labels(z)),
    "bce": lambda z: F.binary_cross_entropy_with_logits(z, soft(z), reduction="sum"),
    "huber": lambda z: F.huber_loss(z, targets(z), delta=0.7),
    "huber, all in the tails": lambda z: nn.HuberLoss()(z, targets(z) + 100),
    "smooth L1": lambda z: nn.SmoothL1Loss(reduction="sum")(z, targets(z)),
    "kl": lambda z: F.kl_div((z / 2).log_softmax(1), soft(z), reduction="batchmean"),
    "kl of the log of a softmax": lambda z: F.kl_div(
        z.softmax(0).log(), soft(z).log(), log_target=True, reduction="sum"
    ),
    "poisson": lambda z: F.poisson_nll_loss(z, soft(z)),
    "poisson in two means": lambda z: z.exp().mean() - (soft(z) * z).mean(),
    "gaussian": lambda z: F.gaussian_nll_loss(z, targets(z), soft(z)),
    "soft margin": lambda z: F.soft_margin_loss(z, targets(z).sign()),
    "multilabel": lambda z: F.multilabel_soft_margin_loss(z, soft(z)),
    "squares": lambda z: ((z - targets(z)) ** 2).sum(1).mean(),
    "masked squares": lambda z: (z - targets(z))[targets(z) > 0].square().mean(),
    "root mean square": lambda z: (z - targets(z)).square().mean().sqrt(),
    "distance": lambda z: (z - targets(z)).norm(dim=1).mean(),
    "squared hinge": lambda z: (1 - targets(z) * z).relu().square().mean(),
    "differences": lambda z: (z[1:] - z[:-1]).square().mean(),
    "variance": lambda z: z.square().mean() - z.mean() ** 2,
    "logsumexp": lambda z: z.logsumexp(1).mean() - picked(z).mean(),
    "picked log-probabilities": lambda z: -picked(z.log_softmax(-1)).sum() / len(z),
    "naive softmax": lambda z: -(picked(z).exp() / z.exp().sum(1, keepdim=True)).log().mean(),
    "stable bce": lambda z: (z.relu() - z * soft(z) + (-z.abs()).exp().log1p()).mean(),
    "hugging face's smoothing": smoothed_as_hugging_face_does,
    "nll of no log-probabilities": lambda z: F.nll_loss(z, labels(z)) + z.exp().sum() / 9,
    "one mean of two terms": lambda z: (F.cross_entropy(z, labels(z), reduction="none") + z.cosh().sum(1)).mean(),
    "example by example": lambda z: torch.stack([(row - 1).pow(4).sum() for row in z]).mean(),
    "a term and its square": lambda z: (term := z.exp().mean()) + term**2,
    "two rows": lambda z: z.square().mean() + (z[2] - z[0]).square().sum(),
    "logsumexp of squares": lambda z: (z - targets(z)).square().logsumexp(1).mean(),
    "in place": lambda z: z.clone().sub_(1).square_().mean().mul_(3),
}


def linear_problem(device="cpu", dtype=torch.float64):
    torch.manual_seed(0)
    return oracles.classification(N, (2, C), device, dtype)[:2]


def assert_ggn_is_the_hessian(model, closure, tolerance=1e-9):
    expected = oracles.hessian(closure(), oracles.trainable(model))
    assert (kf.ggn(model, closure).to_dense() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", CONVEX)
def test_on_a_linear_model_the_gauss_newton_matrix_is_the_hessian(name, dtype, device):
    model, x = linear_problem(device, dtype)
    # That smoother sums in float32.
    assert_ggn_is_the_hessian(model, lambda: CONVEX[name](model(x)), max(TOLERANCE[dtype], 1e-6 * ("hugging" in name)))


drawn_terms = st.tuples(
    st.sampled_from(sorted(CONVEX)),
    st.floats(0.01, 100),
    st.sampled_from([slice(None), slice(2), slice(1, None)]),
    st.sampled_from(["unmarked", "marked", "marked at its slice", "a pass of its own"]),
)


@settings(max_examples=150)
@given(st.lists(drawn_terms, min_size=1, max_size=4), st.booleans())
def test_a_sum_of_convex_terms_has_the_hessian_for_its_gauss_newton_matrix(terms, mark_the_sum):
    model, x = linear_problem()

    def closure():
        z, total = model(x), 0
        for name, weight, columns, how in terms:
            read = (model(x.flip(0)) if how == "a pass of its own" else z)[:, columns]
            term = CONVEX[name](read)
            if how.startswith("marked"):
                term = kf.mark_loss(term, z if how == "marked" else read)
            total = total + weight * term
        return kf.mark_loss(total, z) if mark_the_sum and terms[0][3] != "a pass of its own" else total

    assert_ggn_is_the_hessian(model, closure, 1e-6 if any("hugging" in term[0] for term in terms) else 1e-9)


def test_second_derivatives_between_heads_and_between_passes_count():
    heads, x = nn.ModuleList([nn.Linear(2, 3), nn.Linear(2, 3)]).double(), torch.randn(N, 2).double()
    assert_ggn_is_the_hessian(heads, lambda: torch.logaddexp(heads[0](x), heads[1](x)).mean())
    assert_ggn_is_the_hessian(heads, lambda: (heads[0](x) - heads[0](x.flip(0))).cosh().sum())


def test_outputs_that_feed_each_other_are_differentiated_apart():
    model, x, _ = oracles.classification(N, (2, 3, 3))

    def loss(both):
        return torch.logaddexp(*both).mean()

    def both():
        return (hidden := model[0](x)), model[1:](hidden)

    expected = oracles.gauss_newton(model, torch.stack(both()), loss)
    assert error(kf.ggn(model, lambda: loss(both())).to_dense(), expected) < 1e-12


class Wrapped(nn.Module):
    def __init__(self, inner, forward):
        super().__init__()
        self.inner, self.rest = inner, forward

    def forward(self, x):
        return self.rest(self.inner(x))


def squares(z):
    return (z - targets(z)).square().mean()


def bce_by_hand(p):
    return -(soft(p) * p.log() + (1 - soft(p)) * (1 - p).log()).mean()


def mse(z):
    return F.mse_loss(z, targets(z))


def cross_entropy(z):
    return F.cross_entropy(z, labels(z))


def negative_mean(log_probabilities):
    return -picked(log_probabilities).mean()


# The end of the model's forward pass, the loss of what it returns, and the same loss in torch's terms.
ENDINGS = {
    "tanh": (torch.tanh, squares, lambda z: mse(z.tanh())),
    "a dictionary": (lambda z: {"out": [z.tanh()]}, lambda out: squares(out["out"][0]), lambda z: mse(z.tanh())),
    "its own loss": (squares, lambda loss: loss, mse),
    "its own losses": (lambda z: F.cross_entropy(z, labels(z), reduction="none"), torch.mean, cross_entropy),
    "log_softmax": (lambda z: z.log_softmax(1), negative_mean, cross_entropy),
    "log_softmax, transposed": (lambda z: z.T.log_softmax(0).T.contiguous(), negative_mean, cross_entropy),
    "minus logsumexp": (lambda z: z - z.logsumexp(1, keepdim=True), negative_mean, cross_entropy),
    "softmax": (lambda z: z.softmax(1), lambda p: negative_mean(p.log()), cross_entropy),
    "softmax, picked first": (lambda z: z.softmax(1), lambda p: -picked(p).log().mean(), cross_entropy),
    "a distribution": (lambda z: z.softmax(1), lambda p: -Categorical(p).log_prob(labels(p)).mean(), cross_entropy),
    "a chosen sigmoid": (
        torch.sigmoid,
        lambda p: -torch.where(targets(p) > 0, p, 1 - p).log().mean(),
        lambda z: F.binary_cross_entropy_with_logits(z, soft(z)),
    ),
    "its own hand-written losses": (lambda z: (z - targets(z)).square().mean(1), torch.mean, mse),
    "capped log_softmax": (lambda z: z.tanh().log_softmax(1), negative_mean, lambda z: cross_entropy(z.tanh())),
    "sigmoid": (torch.sigmoid, bce_by_hand, CONVEX["multilabel"]),
    "marked log_softmax": (
        lambda z: z.log_softmax(1),
        lambda out: kf.mark_loss(negative_mean(out), out),
        cross_entropy,
    ),
    "marked logsigmoid": (
        F.logsigmoid,
        lambda out: kf.mark_loss(-out.mean(), out),
        lambda z: F.binary_cross_entropy_with_logits(z, torch.ones_like(z)),
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_model_ends_at_what_it_returns_or_at_the_logits_of_that(ending):
    (inner, x, _), (rest, loss, in_torch) = oracles.classification(N, (2, 3, C)), ENDINGS[ending]
    model = Wrapped(inner, rest)
    ours, theirs = kf.ggn(model, lambda: loss(model(x))), kf.ggn(inner, lambda: in_torch(inner(x)))
    assert error(ours.to_dense(), theirs.to_dense()) < 1e-12


def test_a_model_without_modules_ends_at_its_last_weights():
    weights = nn.ParameterList([torch.randn(2, 3), torch.randn(3, C), torch.randn(C), torch.randn(())]).double()
    x = torch.randn(N, 2).double()

    def outputs():
        return ((x @ weights[0]).tanh() @ weights[1] + weights[2]) * weights[3]

    for loss in (squares, CONVEX["poisson in two means"]):
        expected = oracles.gauss_newton(weights, outputs(), loss)
        assert error(kf.ggn(weights, lambda loss=loss: loss(outputs())).to_dense(), expected) < 1e-12


def test_a_function_of_bare_parameters_has_them_as_its_outputs():
    weights = nn.ParameterList([torch.randn(3), torch.randn(3)]).double()
    assert_ggn_is_the_hessian(weights, lambda: (weights[0] - 2 * weights[1]).cosh().sum())


def test_a_frozen_network_between_the_model_and_its_loss_is_part_of_the_model():
    generator, x, _ = oracles.classification(N, (2, 3))
    critic = oracles.mlp(3, 4, 1).requires_grad_(False)
    expected = oracles.gauss_newton(generator, critic(generator(x)), lambda z: F.softplus(-z).mean())
    assert error(kf.ggn(generator, lambda: F.softplus(-critic(generator(x))).mean()).to_dense(), expected) < 1e-12


def test_learned_weights_of_the_terms_scale_their_curvature():
    model, x = linear_problem()
    model.log_variance = nn.Parameter(torch.tensor([0.3, -0.5]).double())

    def closure():
        terms = torch.stack([cross_entropy(z := model(x)), squares(z)])
        return (terms * (-model.log_variance).exp() + model.log_variance).sum()

    expected = oracles.hessian(closure(), list(model[0].parameters()))
    assert error(kf.ggn(model, closure).to_dense()[2:, 2:], expected) < 1e-12


def focal(z):
    each = F.binary_cross_entropy_with_logits(z, soft(z), reduction="none")
    return (each * (z.sigmoid() - soft(z)).square()).mean()


@pytest.mark.parametrize(
    "loss",
    [
        focal,
        lambda z: F.gaussian_nll_loss(z[:, :2], targets(z)[:, :2], F.softplus(z[:, 2:])),
        lambda z: F.cross_entropy(z[:, :2], z[:, 2:].softmax(1)),
        lambda z: (z.softmax(1) * z.log_softmax(1)).sum(1).mean(),
    ],
    ids=["focal", "learned variance", "learned targets", "entropy"],
)
def test_a_term_that_is_not_convex_loses_its_negative_eigenvalues(loss):
    model, x, _ = oracles.classification(N, (2, 3, C))
    values, vectors = torch.linalg.eigh(oracles.output_hessian(model(x), loss))
    j = vectors.T @ oracles.jacobian(model(x), oracles.trainable(model))
    assert error(kf.ggn(model, lambda: loss(model(x))).to_dense(), j.T * values.clamp(min=0) @ j) < 1e-9


@pytest.mark.parametrize("name", ["kl", "logsumexp", "hugging face's smoothing"])
def test_a_softmax_of_any_width_has_a_closed_form(name):
    model, x = nn.Linear(2, 3000).double(), torch.randn(3, 2).double()
    vector, parameters = torch.randn(9000).double(), list(model.parameters())
    gradient = oracles.jacobian(CONVEX[name](model(x)), parameters, create_graph=True)[0]
    expected = oracles.jacobian(gradient @ vector, parameters)[0]
    assert error(kf.ggn(model, lambda: CONVEX[name](model(x))) @ vector, expected) < 1e-6
    opt = kf.KFAC(model)
    opt.step(lambda: CONVEX[name](model(x)))
    assert {row.curvature for row in opt.summary().terms} == {"closed form"}


class OpaqueSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z.square().mean()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def dice(z):
    return 1 - 2 * (z.sigmoid() * (targets(z) > 0)).sum() / (z.sigmoid() + (targets(z) > 0)).sum()


def ctc(z):
    text = torch.tensor([[1, 2], [3, 1]], device=z.device)
    return F.ctc_loss(z.view(-1, 2, C).log_softmax(2), text, [len(z) // 2] * 2, [2, 2])


ROWS = 300
# The loss, its name, the reason, and c in `c * sum(l)`.
WITHOUT_HESSIAN = {
    "L1": (lambda z: F.l1_loss(z, targets(z)), "l1_loss", "piecewise linear", 1 / (ROWS * C)),
    "hinge": (lambda z: 3 * (1 - picked(z)).relu().sum(), "hand-written (relu)", "piecewise linear", 3),
    "concave": (lambda z: (z.abs() + 1).log().mean(), "hand-written (log)", "no positive curvature", 1 / (ROWS * C)),
    "critic": (lambda z: (z * targets(z)).sum(1).mean(), "hand-written (linear)", "is linear", 1 / ROWS),
    "CTC": (ctc, "ctc_loss", "no second derivative", 1 / 2),
    "Dice": (dice, "hand-written (div)", "couples more than", 1 / ROWS),
    "opaque": (OpaqueSquares.apply, "hand-written (OpaqueSquares.apply)", "backward pass of OpaqueSquares", 1),
}


@pytest.mark.parametrize("case", WITHOUT_HESSIAN)
def test_the_empirical_fisher_stands_in_and_the_summary_says_so(case, device):
    loss, name, reason, c = WITHOUT_HESSIAN[case]
    model, x, _ = oracles.classification(ROWS, (2, C), device)
    other = oracles.mlp(2, 1).to(device)
    opt = kf.KFAC.paper(nn.ModuleList([model, other]), lr=0.0, fisher="exact")
    opt.step(lambda: loss(model(x)) + mse(other(x)))
    assert opt.summary().terms[0] == ("mse_loss", "closed form")
    assert opt.summary().terms[1].term == name
    assert opt.summary().terms[1].curvature.startswith("empirical Fisher: ")
    assert reason in opt.summary().terms[1].curvature
    assert opt.summary().terms[1].curvature in opt.summary()
    (g,) = torch.autograd.grad(loss(z := model(x)), z)
    assert error(next(iter(opt.preconditioner.blocks)).rule.moments["outputs"][0], g.T @ g / c) < 1e-9


@pytest.mark.parametrize("case", [case for case in WITHOUT_HESSIAN if case != "concave"])
@pytest.mark.parametrize("operator", [kf.ggn, kf.fisher, kf.empirical_fisher])
def test_an_exact_operator_leaves_no_term_out(operator, case):
    loss, name, reason, _ = WITHOUT_HESSIAN[case]
    model, x, _ = oracles.classification(ROWS, (2, C))
    with pytest.raises(ValueError, match=reason) as caught:
        operator(model, lambda: loss(model(x)) + mse(model(2 * x)))
    assert name in str(caught.value)


def test_terms_of_the_same_outputs_are_judged_one_by_one():
    model, x, _ = oracles.classification(ROWS, (2, C))
    opt = kf.KFAC(model)
    opt.step(lambda: squares(z := model(x)) + dice(z) + F.l1_loss(z, soft(z)) + model[0].weight.square().sum())
    assert {row.term: row.curvature.partition(":")[0] for row in opt.summary().terms} == {
        "hand-written (pow)": "autograd",
        "hand-written (div)": "empirical Fisher",
        "l1_loss": "empirical Fisher",
        "a function of the weights alone": "none",
    }


def test_a_marked_kink_has_its_hessian_of_zero():
    model, x = linear_problem()
    assert_ggn_is_the_hessian(model, lambda: mse(z := model(x)) + kf.mark_loss(z.abs().mean(), z))


@pytest.mark.parametrize("case", ["L1", "CTC", "Dice"])
@pytest.mark.parametrize("method", ["kfac", "ekfac", "kbfgs", "newton-cg"])
def test_a_stand_in_keeps_the_steps_independent_of_the_losss_scale(method, case):
    def moved(scale):
        torch.manual_seed(0)
        model, x, _ = oracles.classification(ROWS, (2, 3, C))
        opt, closure = kf.METHODS[method](model), lambda: scale * WITHOUT_HESSIAN[case][0](model(x))
        before, update = closure(), sum(oracles.update_of(opt, model, closure) for _ in range(3))
        assert closure() < before
        return update

    assert error(moved(1e3), moved(1.0)) < 1e-7


def test_the_empirical_fisher_of_a_hand_written_loss_is_that_of_torchs():
    model, x, _ = oracles.classification(N, (2, 3, C))
    for ours, theirs in ((squares, mse), (CONVEX["logsumexp"], cross_entropy)):
        matrices = (kf.empirical_fisher(model, partial(lambda f: f(model(x)), f)).to_dense() for f in (ours, theirs))
        assert error(*matrices) < 1e-12


def test_heads_share_a_row_of_the_empirical_fisher():
    model, x, _ = oracles.classification(N, (2, C))
    halves = [Wrapped(model, lambda z, columns=columns: z[:, columns]) for columns in (slice(2), slice(2, None))]

    def each():
        return torch.logaddexp(halves[0](x), halves[1](x)).sum(1)

    rows = oracles.jacobian(each(), oracles.trainable(model))
    assert error(kf.empirical_fisher(model, lambda: each().mean()).to_dense(), rows.T @ rows / N) < 1e-12


@pytest.mark.parametrize(
    "reduce",
    [lambda r: r.mean(0).sum(), lambda r: (r / len(r)).sum(), lambda r: C * r.mean(0).mean(), lambda r: (C * r).mean()],
)
def test_a_stand_in_does_not_depend_on_how_its_mean_is_written(reduce):
    def factor(reduce, chunks):
        torch.manual_seed(0)
        model, x, _ = oracles.classification(8, (2, C))
        opt = kf.KFAC.paper(model, lr=0.0, fisher="exact")
        opt.step([lambda x=x: reduce((model(x) - x[:, :1]).abs()) for x in x.split(chunks)])
        return next(iter(opt.preconditioner.blocks)).rule.moments["outputs"]

    expected = factor(lambda r: r.sum(1).mean(), [8])
    assert max(error(factor(reduce, chunks), expected) for chunks in ([8], [3, 5])) < 1e-12


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, a: ((z.square() * a).sum(1) + 1).sqrt().mean(),
        lambda z, a: (z.square().mean() + a.square()).sqrt(),
        lambda z, a: a.square() - (soft(z) * z).mean() + z.exp().mean(),
    ],
)
def test_a_learned_weight_inside_the_loss_does_not_end_the_model(loss):
    model, x = linear_problem()
    model.a = nn.Parameter(torch.tensor(0.7).double())
    expected = oracles.hessian(loss(model(x), model.a), list(model[0].parameters()))
    assert error(kf.ggn(model, lambda: loss(model(x), model.a)).to_dense()[1:, 1:], expected) < 1e-12


def test_a_curve_of_bare_parameters_has_the_classical_gauss_newton_matrix():
    weights, t = nn.ParameterList([torch.tensor(each) for each in (2.0, 0.5, 0.1)]).double(), torch.rand(9).double()

    def curve():
        return weights[0] * (-weights[1] * t).exp() + weights[2]

    expected = oracles.gauss_newton(weights, curve(), squares)
    assert error(kf.ggn(weights, lambda: squares(curve())).to_dense(), expected) < 1e-12


def test_an_unknown_operation_on_weights_and_data_is_a_model():
    weights, x = nn.ParameterList([torch.randn(3, 2)]).double(), torch.randn(3, 3).double()
    assert_ggn_is_the_hessian(
        weights, lambda: mse(x @ weights[0]) + squares(torch.sparse.mm(x.to_sparse(), weights[0]))
    )


def test_a_mark_on_hidden_outputs_takes_nothing_from_a_mark_on_later_ones():
    model, x, _ = oracles.classification(N, (2, 3, C))

    def closure():
        z = model[2](hidden := model[:2](x))
        return kf.mark_loss(kf.mark_loss(squares(z), z), hidden)

    assert error(kf.ggn(model, closure).to_dense(), oracles.gauss_newton(model, model(x), squares)) < 1e-12


def test_a_model_that_keeps_its_outputs_is_freed():
    model, x, _ = oracles.classification(N)
    model.register_forward_hook(lambda module, _, outputs: setattr(module, "last", outputs))
    kf.KFAC(model).step(partial(lambda model: squares(model(x)), model))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("method", ["kfac", "kbfgs", "newton-cg"])
@pytest.mark.parametrize(
    ("written", "plain"),
    [
        (lambda z: cross_entropy(z) + F.smooth_l1_loss(z[:0], soft(z)[:0], reduction="sum"), cross_entropy),
        (lambda z: cross_entropy(z) + F.l1_loss(z[:0], soft(z)[:0], reduction="sum"), cross_entropy),
        (
            lambda z: (z[:, :2].abs() + z[:, 2:].square()).mean(),
            lambda z: z[:, :2].abs().mean() + z[:, 2:].square().mean(),
        ),
        (lambda z: F.l1_loss(z, soft(z), weight=soft(z)), lambda z: ((z - soft(z)).abs() * soft(z)).sum() / len(z)),
    ],
    ids=["no boxes", "no boxes under L1", "a kink in one mean with a smooth term", "weighted L1"],
)
def test_two_spellings_give_one_step(written, plain, method):
    def moved(loss):
        torch.manual_seed(0)
        model, x, _ = oracles.classification(N, (2, 3, C))
        return oracles.update_of(kf.METHODS[method](model), model, lambda: loss(model(x)))

    assert error(moved(written), moved(plain)) < 1e-9


def test_a_chunk_in_hubers_tails_counts_as_in_the_whole_batch():
    def moved(chunks):
        torch.manual_seed(0)
        model, x, _ = oracles.classification(8, (2, C))
        y = 100 * (torch.arange(8)[:, None] >= 4).to(x).expand(8, C)
        closures = [
            lambda x=x, y=y: F.huber_loss(model(x), y) for x, y in zip(x.split(chunks), y.split(chunks), strict=True)
        ]
        return oracles.update_of(kf.KFAC.paper(model, fisher="exact"), model, closures)

    assert error(moved(4), moved(8)) < 1e-12
