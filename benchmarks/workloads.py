"""Models with batches of the right shapes. Random data stands in where a problem's own is not at hand."""

import os
from dataclasses import dataclass
from functools import cache
from itertools import cycle, pairwise

import torch
import torch.nn.functional as F
from torch import nn

from kfac_analysis.problems import PROBLEMS, Examples, Problem, autoencoders, cnn, text


def mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def _classification(model, shape, batch, batches=8):
    inputs = torch.randn(batch * batches, *shape)
    examples = Examples(inputs, torch.randint(10, (len(inputs),)))
    return Problem(model, F.cross_entropy, examples, examples, batch)


def _characters(model):
    characters = torch.randint(65, (4096, 65))
    examples = Examples(characters[:, :-1], characters[:, 1:])
    return Problem(lambda: model(65), text.cross_entropy_per_character, examples, examples, 64)


def _pixels():
    pixels = torch.rand(8000, 784).pow(6)
    examples = Examples(pixels, pixels)
    return Problem(
        lambda: autoencoders.autoencoder(autoencoders.MNIST_WIDTHS),
        autoencoders.binary_entropy,
        examples,
        examples,
        1000,
        1e-5,
    )


SYNTHETIC = {
    "mnist-autoencoder": _pixels,
    "mnist-cnn": lambda: _classification(cnn.convolutional_network, (1, 28, 28), 128, 64),
    "shakespeare-lstm": lambda: _characters(text.CharacterLSTM),
    "shakespeare-transformer": lambda: _characters(text.CharacterTransformer),
    "tiny": lambda: _classification(lambda: mlp(32, 32, 32, 10), (32,), 32, 512),
    "deep": lambda: _classification(lambda: mlp(*[64] * 100, 10), (64,), 64, 64),
    "wide": lambda: _classification(lambda: mlp(320, 320, 320, 10), (320,), 320, 64),
}


@cache
def problem_named(name):
    torch.manual_seed(0)
    real = name not in SYNTHETIC or (name in PROBLEMS and os.environ.get("KFAC_FAMILY_DATA"))
    return PROBLEMS[name](None) if real else SYNTHETIC[name]()


@dataclass
class Workload:
    problem: Problem
    model: nn.Module
    batches: cycle

    @classmethod
    def of(cls, name, device, seed=0):
        problem = problem_named(name)
        torch.manual_seed(seed)
        train = problem.train[torch.randperm(len(problem.train))].to(device, torch.float32)
        return cls(
            problem,
            problem.model().to(device),
            cycle(train.split(problem.batch_size)[: len(train) // problem.batch_size]),
        )

    def closure(self, batch=None):
        batch = next(self.batches) if batch is None else batch
        return lambda: self.problem.loss(self.model(batch.inputs), batch.targets)

    def gradient(self):
        """The unit of time: one plain forward and backward pass."""
        self.model.zero_grad()
        self.closure()().backward()
