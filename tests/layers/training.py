"""Small models and short runs, for the tests that go through the optimizers."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

import kfac_family as kf
from layers.checks import tensors_in

SECOND_ORDER = [name for name, build in kf.METHODS.items() if isinstance(build(nn.Linear(2, 2)), kf.SecondOrder)]
WITHOUT_LAYERS = {"shampoo", "soap", "muon", "kl-shampoo", "newton-cg-paper"}
every_method = pytest.mark.parametrize("method", SECOND_ORDER)
every_layer_method = pytest.mark.parametrize("method", sorted(set(SECOND_ORDER) - WITHOUT_LAYERS))


class Model(nn.Module):
    """Named layers and parameters, and a forward pass written as a function of the model and its input."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)

    def written_as(self, forward):
        twin = deepcopy(self)
        twin.run = forward
        return twin


def squared_error(model, x):
    """Against fixed targets, on the model's first output."""
    output = tensors_in(model(x))[0]
    return F.mse_loss(output, torch.arange(output.numel()).to(output).view(output.shape).sin())


def train(method, model, x, steps=2, loss=squared_error, **settings):
    optimizer = kf.METHODS[method](model, **settings)
    for _ in range(steps):
        optimizer.step(lambda: loss(model, x))
        assert not optimizer.diagnostics["skipped"]
    return optimizer


def weights_of(model):
    return parameters_to_vector(model.parameters()).detach()


def update_of(method, model, x, **settings):
    before = weights_of(model)
    train(method, model, x, **settings)
    return weights_of(model) - before


def assert_same_update(actual, expected):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= (1e-6 if expected.dtype == torch.float64 else 2e-2) * expected.norm()


def summary_of(optimizer):
    return {row.parameter: row for row in optimizer.summary().rows}


def fallbacks_of(optimizer):
    return {name for name, row in summary_of(optimizer).items() if not row.layer}


def train_everything(method, model, x, **settings):
    """Train, and check that every parameter moved and that the loss fell."""
    loss = settings.get("loss", squared_error)
    before, initial = deepcopy(model), loss(model, x).item()
    optimizer = train(method, model, x, steps=3, **settings)
    unmoved = [name for name, old in before.named_parameters() if torch.equal(old, model.get_parameter(name))]
    assert not unmoved
    assert loss(model, x) < initial
    return optimizer
