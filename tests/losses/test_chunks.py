"""Chunks are weighted so that they give the loss, gradient and curvature of the whole batch."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import kfac_family as kf
import oracles
from oracles import error


def each(z, y):
    return F.cross_entropy(z, y, reduction="none")


def squares(z, y):
    return (z - y[:, None]) ** 2


def mask(y):
    return (y != 2).double()


def kept(y):
    return (y != 2).sum().clamp(min=1)


def weight(y):
    return 0.3 + y.double()


def soft(y):
    return F.one_hot(y, 3).double()


def over_a_variable(z, y, w):
    examples = z.size(0)
    return each(z, y).sum() / examples


# Functions of the outputs, the labels and a weight matrix.
FORMS = {
    "mean": lambda z, y, w: F.cross_entropy(z, y),
    "scaled mean": lambda z, y, w: 4 * F.cross_entropy(z, y),
    "sum": lambda z, y, w: F.cross_entropy(z, y, reduction="sum"),
    "sum / N": lambda z, y, w: F.cross_entropy(z, y, reduction="sum") / len(z),
    "sum * (1 / N)": lambda z, y, w: 1 / len(z) * each(z, y).sum(),
    "sum / constant": lambda z, y, w: each(z, y).sum() / 1000,
    "half sum": lambda z, y, w: 0.5 * F.mse_loss(z, soft(y), reduction="sum"),
    "tenth of a product": lambda z, y, w: 0.1 * (z * z).sum(),
    "ignored labels": lambda z, y, w: F.cross_entropy(z, y, ignore_index=2),
    "class weights": lambda z, y, w: F.cross_entropy(z, y, weight(torch.arange(3)), label_smoothing=0.1),
    "soft targets": lambda z, y, w: F.cross_entropy(z, soft(y)),
    "bce": lambda z, y, w: F.binary_cross_entropy_with_logits(z, soft(y)),
    "kl batchmean": lambda z, y, w: F.kl_div(z.log_softmax(1), soft(y), reduction="batchmean"),
    "weighted L1": lambda z, y, w: F.l1_loss(z, soft(y), weight=1.5 + soft(y)),
    "weighted mse": lambda z, y, w: F.mse_loss(z, soft(y), weight=1.5 + soft(y)),
    "masked mean": lambda z, y, w: (each(z, y) * mask(y)).sum() / mask(y).sum().clamp(min=1),
    "selected mean": lambda z, y, w: torch.where(y != 2, each(z, y), 0).sum() / (y != 2).sum().clamp(min=1),
    "filled mean": lambda z, y, w: each(z, y).masked_fill(y == 2, 0).sum() / (y != 2).sum().clamp(min=1),
    "weighted mean": lambda z, y, w: (each(z, y) * weight(y)).sum() / weight(y).sum(),
    "mean of weighted": lambda z, y, w: (each(z, y) * weight(y)).mean(),
    "sum then mean": lambda z, y, w: squares(z, y).sum(1).mean(),
    "mean then sum": lambda z, y, w: squares(z, y).mean(1).sum(),
    "norm": lambda z, y, w: z.norm() ** 2 / len(z),
    "mean plus a penalty": lambda z, y, w: squares(z, y).mean() + 0.1 * w.square().sum(),
    "penalty plus a mean": lambda z, y, w: 0.1 * w.square().mean() + squares(z, y).mean(),
    "sum / a variable": over_a_variable,
    "sum / shape[0]": lambda z, y, w: squares(z, y).sum() / z.shape[0],
    "sum / size(0)": lambda z, y, w: squares(z, y).sum() / z.size(0),
    "sum / elements": lambda z, y, w: squares(z, y).sum() / z.numel(),
    "sum / twice N": lambda z, y, w: squares(z, y).sum() / (2 * len(z)),
    "halved first": lambda z, y, w: 1 / (2 * z.numel()) * squares(z, y).sum(),
    "half sum / N": lambda z, y, w: 0.5 * squares(z, y).sum() / len(z),
    "divided before the sum": lambda z, y, w: (each(z, y) / len(z)).sum(),
    "sum / labels": lambda z, y, w: F.cross_entropy(z, y, ignore_index=2, reduction="none").sum() / kept(y),
    "sum / an item": lambda z, y, w: (each(z, y) * mask(y)).sum() / max(1, mask(y).sum().item()),
    "ignored labels / N": lambda z, y, w: F.cross_entropy(z, y, ignore_index=2, reduction="sum") / len(z),
    "masked sum / N": lambda z, y, w: (each(z, y) * mask(y)).sum() / len(z),
    "sum / all the labels": lambda z, y, w: each(z, y).sum() / len(LABELS),
    "two means": lambda z, y, w: F.cross_entropy(z, y) + 3 * F.l1_loss(z, soft(y)),
    "two sums": lambda z, y, w: F.cross_entropy(z, y, ignore_index=2, reduction="sum") + squares(z, y).sum(),
    "a mean and a sum / N": lambda z, y, w: F.cross_entropy(z, y) + 0.1 * squares(z, y).sum() / len(z),
    "stacked means": lambda z, y, w: torch.stack([F.cross_entropy(z, y), squares(z, y).mean()]).mean(),
    "learned weight": lambda z, y, w: F.cross_entropy(z, y) * w.mean().exp() - w.mean(),
    "mean plus norms": lambda z, y, w: F.cross_entropy(z, y) + w.norm() + (w @ w.T - torch.eye(len(w))).abs().sum(),
    "learned variance": lambda z, y, w: (squares(z, y) * (-w.mean()).exp() + w.mean()).mean(),
    "learned weights": lambda z, y, w: (torch.stack([F.cross_entropy(z, y), z.mean()]) * w.sum(1).exp().mean()).sum(),
    "declared mean": lambda z, y, w: kf.as_mean(each(z, y).sum() / len(y.tolist()), len(y)),
    "declared sum": lambda z, y, w: kf.as_sum(each(z, y).sum() / 4),
    "switched-off term": lambda z, y, w: 0 * z[:1].mean() + each(z, y).mean(),
}
SPLITS = {"unequal": [3, 5], "equal": [4, 4], "pairs": [2] * 4, "singles": [1] * 8, "ragged": [1, 2, 5]}
CASES = [(form, split) for form in FORMS for split in SPLITS]
LABELS = torch.tensor([0, 1, 2, 0, 2, 1, 1, 0])


def closures(loss, model, x, y, sizes):
    def closure(x, y):
        return loss(model(x), y, model[0].weight)

    return [partial(closure, *chunk) for chunk in zip(x.split(sizes), y.split(sizes), strict=True)]


def check_loss_and_gradient(loss, sizes, y=LABELS):
    model, x, _ = oracles.classification(len(y))
    (whole,) = closures(loss, model, x, y, [len(y)])
    combined = kf.Shampoo(model, lr=0.0).step(closures(loss, model, x, y, sizes))
    assert error(combined, whole()) < 1e-12
    assert error(oracles.flatten(p.grad for p in model.parameters()), oracles.gradient(model, whole())) < 1e-12


@pytest.mark.parametrize(("form", "split"), CASES)
def test_chunks_give_the_loss_and_gradient_of_the_whole(form, split):
    check_loss_and_gradient(FORMS[form], SPLITS[split])


def test_loss_added_up_over_many_time_steps():
    check_loss_and_gradient(lambda z, y, w: sum(F.cross_entropy(z, y) for _ in range(1100)), [3, 5])


def test_constant_divisor_that_equals_the_size_of_one_chunk_is_no_mean():
    check_loss_and_gradient(lambda z, y, w: each(z, y).sum() / 2, [3, 3, 2])


@pytest.mark.parametrize("form", ["mean", "sum", "half sum", "ignored labels", "class weights", "masked mean"])
@pytest.mark.parametrize("operator", [kf.ggn, kf.empirical_fisher])
def test_chunks_give_the_curvature_of_the_whole(operator, form):
    model, x, _ = oracles.classification(8)
    whole, chunked = (operator(model, closures(FORMS[form], model, x, LABELS, sizes)) for sizes in ([8], [2, 1, 5]))
    assert error(chunked.to_dense(), whole.to_dense()) < 1e-12


def bookkeeping(z, y, w):
    total = each(z, y).sum()
    _examples = len(z)
    return total / 4


def length_read_first(z, y, w):
    examples = len(z)
    return 0.7 / examples * each(z, y).sum()


def tokens(z, y):
    return F.cross_entropy(torch.stack([z, 2 * z, -z], 1).flatten(0, 1), y.repeat_interleave(3), reduction="sum")


# Each form, with the chunks over which it could be meant in two ways, or has no whole that a weight could give.
IN_DOUBT = {
    "a quarter": (lambda z, y, w: 0.25 * each(z, y).sum(), {"equal", "pairs"}),
    "sum / 4": (lambda z, y, w: each(z, y).sum() / 4, {"equal", "pairs"}),
    "sum / a tensor of 4": (lambda z, y, w: each(z, y).sum() / torch.tensor(4.0), {"equal", "pairs"}),
    "sum / 2": (lambda z, y, w: each(z, y).sum() / 2, {"pairs", "singles"}),
    "sum / the classes": (lambda z, y, w: each(z, y).sum() / z[:, :2].shape[1], set(SPLITS)),
    "bookkeeping": (bookkeeping, {"equal", "pairs", "singles"}),
    "length read first": (length_read_first, {"equal", "pairs", "singles"}),
    "hidden length": (lambda z, y, w: each(z, y).sum() / len(y.tolist()), {"equal", "pairs", "singles"}),
    "tokens / N": (lambda z, y, w: tokens(z, y) / len(z), {"equal", "pairs", "singles"}),
    "tokens / hidden N": (lambda z, y, w: tokens(z, y) / len(y.tolist()), {"equal", "pairs", "singles"}),
    "mean * N": (lambda z, y, w: F.cross_entropy(z, y) * len(z), set(SPLITS)),
    "sum / root of N": (lambda z, y, w: each(z, y).sum() / (len(z) + 1) ** 0.5, set(SPLITS)),
    "own constants": (lambda z, y, w: each(z, y).sum() * float(z.detach().square().sum()), set(SPLITS)),
    "mean and sum": (lambda z, y, w: F.cross_entropy(z, y) + squares(z, y).sum(), set(SPLITS)),
    "mean and sum of one tensor": (lambda z, y, w: (losses := each(z, y)).mean() + losses.sum(), set(SPLITS)),
    "sum and penalty": (lambda z, y, w: each(z, y).sum() + w.square().sum(), set(SPLITS)),
    "penalty / N": (lambda z, y, w: (each(z, y).sum() + w.square().sum()) / len(z), set(SPLITS)),
    "root": (lambda z, y, w: squares(z, y).mean().sqrt(), set(SPLITS)),
    "ratio": (lambda z, y, w: squares(z, y).sum() / z.exp().sum(), set(SPLITS)),
    "maximum": (lambda z, y, w: each(z, y).max(), set(SPLITS)),
    "stacked sums": (lambda z, y, w: torch.stack([each(z, y).sum(), z.sum()]).mean(), set(SPLITS)),
    "sum(0) then mean": (lambda z, y, w: squares(z, y).sum(0).mean(), set(SPLITS)),
    "normalised weights": (lambda z, y, w: (each(z, y) * (weight(y) / weight(y).sum())).sum(), set(SPLITS)),
    "a dot with normalised weights": (lambda z, y, w: each(z, y) @ (weight(y) / weight(y).sum()), set(SPLITS)),
    "a mean for each row": (lambda z, y, w: sum(row.square().mean() for row in z), set(SPLITS)),
    "stacked steps": (
        lambda z, y, w: torch.stack([each(z, y), each(-z, y)]).mean(1).sum(),
        {"equal", "pairs", "singles"},
    ),
    "two counts": (
        lambda z, y, w: (each(z, y) * mask(y)).sum() / kept(y) + squares(z, y).mean(),
        {"unequal", "pairs", "singles", "ragged"},
    ),
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("form", IN_DOUBT)
def test_a_loss_with_two_readings_is_refused(form, split):
    loss, refused = IN_DOUBT[form]
    with pytest.raises(ValueError, match=r"(?s)averaged or added.*as_mean") if split in refused else nullcontext():
        check_loss_and_gradient(loss, SPLITS[split])


@pytest.mark.parametrize("form", ["sum / 4", "mean and sum", "sum and penalty", "root"])
@pytest.mark.parametrize("sizes", [[4, 4], [3, 5]])
def test_a_declared_loss_is_weighted_as_it_says(form, sizes):
    model, x, _ = oracles.classification(8)
    loss = IN_DOUBT[form][0]
    parts = closures(loss, model, x, LABELS, sizes)
    for declare, weights in [(kf.as_mean, [size / 8 for size in sizes]), (lambda loss, _: kf.as_sum(loss), [1, 1])]:
        declared = closures(lambda z, y, w, say=declare: say(loss(z, y, w), len(y)), model, x, LABELS, sizes)

        def whole(weights=weights):
            return sum(weight * part() for weight, part in zip(weights, parts, strict=True))

        assert error(kf.Shampoo(model, lr=0.0).step(declared), whole()) < 1e-12
        assert error(oracles.flatten(p.grad for p in model.parameters()), oracles.gradient(model, whole())) < 1e-12
        vector = oracles.gradient(model, whole())
        assert error(kf.hessian(model, declared) @ vector, kf.hessian(model, whole) @ vector) < 1e-12


def test_the_first_axis_is_told_from_another_of_the_same_length():
    labels = LABELS[:6]
    check_loss_and_gradient(lambda z, y, w: squares(z, y).sum() / z.shape[0], [3, 3], labels)
    for loss in (lambda z, y, w: squares(z, y).sum() / z.shape[1], lambda z, y, w: squares(z, y).sum() / z.size(-1)):
        with pytest.raises(ValueError, match="averaged or added"):
            check_loss_and_gradient(loss, [3, 3], labels)


def test_means_that_are_added_up_over_the_examples_are_refused():
    with pytest.raises(ValueError, match="another number of means"):
        check_loss_and_gradient(lambda z, y, w: sum(row.square().mean() for row in z), [3, 5])


def test_one_closure_and_a_warm_start_are_never_in_doubt():
    model, x, _ = oracles.classification(8)
    loss, opt = IN_DOUBT["mean and sum"][0], kf.KFAC(model)
    opt.warm_start(closures(loss, model, x, LABELS, [4, 4]))
    opt.step(closures(loss, model, x, LABELS, [8]))
    assert not opt.diagnostics["skipped"]


def test_a_partial_mean_of_time_first_sequences_is_refused():
    model, x = torch.nn.GRU(2, 1).double(), torch.randn(3, 8, 2).double()

    def chunked(reduce):
        parts = [partial(lambda x: reduce(model(x)[0][..., 0].square()), x) for x in x.split(4, 1)]
        return kf.Shampoo(model, lr=0.0).step(parts)

    assert error(chunked(lambda z: z.mean(1).mean()), model(x)[0].square().mean()) < 1e-12
    for reduce in (lambda z: z.mean(1).sum(), lambda z: z.sum(1).mean(), lambda z: z.sum(0).mean()):
        with pytest.raises(ValueError, match="averaged or added"):
            chunked(reduce)
