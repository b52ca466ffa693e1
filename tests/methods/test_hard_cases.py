"""Problems on which a step control without tuning is apt to stall, or to let the weights grow."""

from copy import deepcopy
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles

every_default = pytest.mark.parametrize("method", [kf.KFAC, kf.EKFAC, kf.KBFGS])


def adam(model, lr=1e-2):
    return torch.optim.Adam(model.parameters(), lr)


def network(*widths, seed=0):
    torch.manual_seed(seed)
    return oracles.mlp(*widths, activation=nn.ReLU).float()


def train(opt, loss, batches):
    def closure(batch):
        opt.zero_grad()
        (value := loss(*batch)).backward()
        return value

    for batch in batches:
        opt.step(partial(closure, batch))


def labelled(size):
    x = torch.randn(size, 12)
    return x, (x[:, :4] + x[:, 4:8].abs()).argmax(1)


def classifying(model):
    return lambda x, y: F.cross_entropy(model(x), y)


def accuracy(model):
    with torch.random.fork_rng():
        torch.manual_seed(99)
        x, y = labelled(4000)
    return float((model(x).argmax(1) == y).float().mean())


@cache
def good_model():
    model = network(12, 32, 32, 4)
    train(adam(model), classifying(model), (labelled(128) for _ in range(400)))
    return model


@pytest.mark.slow
@every_default
def test_a_rare_class_is_predicted_better_than_by_its_frequency(method):
    def draw(size):
        y = torch.bernoulli(torch.full((size, 1), 0.002))
        return torch.randn(size, 20) + 0.8 * y, y

    def loss(x, y):
        return F.binary_cross_entropy_with_logits(model(x), y)

    model = network(20, 32, 1)
    train(method(model), loss, (draw(32) for _ in range(4000)))
    x, y = draw(100_000)
    assert loss(x, y) < F.binary_cross_entropy(y.mean().expand_as(y), y)


@pytest.mark.slow
@every_default
def test_rare_words_generalise_about_as_under_adam(method):
    meanings = torch.randn(20_000, 4)
    texts = torch.multinomial(1 / torch.arange(1.0, 20_001), 310 * 128 * 6, replacement=True).view(310, 128, 6)
    start = nn.Sequential(nn.Embedding(20_000, 16), nn.AdaptiveAvgPool2d((1, None)), nn.Flatten(), nn.Linear(16, 4))
    nn.init.normal_(start[0].weight, std=0.1)
    labels, losses = meanings[texts].sum(2).argmax(2), []
    for build in (method, adam):
        loss = classifying(model := deepcopy(start))
        train(build(model), loss, zip(texts[:300], labels[:300], strict=True))
        losses.append(loss(texts[300:].flatten(0, 1), labels[300:].flatten()).item())
    assert losses[0] < 1.15 * losses[1]


@every_default
def test_a_pruned_network_learns_and_stays_pruned(method):
    model = network(12, 48, 4)
    weight, kept = model[0].weight, torch.rand(48, 12) < 0.3
    weight.detach().mul_(kept)
    weight.register_hook(kept.mul)
    train(method(model), classifying(model), (labelled(64) for _ in range(200)))
    assert not weight[~kept].any()
    assert accuracy(model) > 0.8


@pytest.mark.slow
@every_default
def test_the_weights_stay_small_long_after_the_data_is_fitted(method):
    (x, y), norms = labelled(300), []
    for build in (method, adam):
        model = network(12, 32, 4)
        train(build(model), classifying(model), ((x[rows], y[rows]) for rows in torch.randint(300, (5000, 32))))
        assert classifying(model)(x, y) < 0.01
        norms.append(oracles.weights(model).norm())
    assert norms[0] < 3 * norms[1]


@pytest.mark.parametrize("method", [kf.KFAC, kf.EKFAC, kf.KBFGS, pytest.param(kf.NewtonCG, marks=pytest.mark.slow)])
def test_batches_of_four_do_not_undo_a_trained_model(method):
    model = deepcopy(good_model())
    torch.manual_seed(1)
    train(method(model), classifying(model), (labelled(4) for _ in range(300)))
    assert accuracy(model) > accuracy(good_model()) - 0.05


@every_default
def test_good_weights_survive_being_loaded_under_a_live_optimizer(method):
    good, model = good_model(), network(12, 32, 32, 4, seed=3)
    opt = method(model)
    train(opt, classifying(model), [labelled(64)] * 30)
    model.load_state_dict(good.state_dict())
    train(opt, classifying(model), (labelled(64) for _ in range(5)))
    assert accuracy(model) > accuracy(good) - 0.05


@every_default
def test_bare_log_variances_find_the_noise_of_their_tasks(method):
    """Each one's optimum is the logarithm of its task's squared error."""
    model, truth, noise = nn.Linear(6, 2), torch.randn(6, 2), torch.tensor([0.1, 2.0])
    model.log_variance = nn.Parameter(torch.zeros(2))

    def errors(x):
        outputs, y = model(x), x @ truth + noise * torch.randn(len(x), 2)
        return torch.stack([F.mse_loss(outputs[:, task], y[:, task]) for task in range(2)])

    def loss(x):
        return (errors(x) * torch.exp(-model.log_variance) + model.log_variance).sum()

    train(method(model), loss, zip(torch.randn(300, 128, 6)))
    assert (model.log_variance - errors(torch.randn(4000, 6)).log()).abs().max() < 0.2


def test_wide_layers_between_narrow_ones_keep_a_small_state():
    model = network(12, *[5120, 64] * 3, 4)
    train(opt := kf.KFAC(model), classifying(model), [labelled(64)])
    assert sum(row.bytes for row in opt.summary().rows) < 12 * oracles.weights(model).nbytes


@pytest.mark.parametrize("method", [kf.KFAC, kf.KBFGS])
@pytest.mark.parametrize("loss", [F.mse_loss, F.poisson_nll_loss, F.binary_cross_entropy_with_logits])
def test_a_heavily_weighted_batch_is_not_taken_for_saturation(method, loss):
    model = network(6, 8, 1)
    batches = [(torch.randn(32, 6), torch.rand(32, 1), 1e5 if index == 0 else 1.0) for index in range(100)]
    train(opt := method(model), lambda x, y, weight: weight * loss(model(x), y), batches)
    assert opt.preconditioner.saturation == 1
