"""What fitting K-FAC and EKFAC over a few batches costs, in units of curvlinops' time for the same matrix."""

from itertools import islice

import pytest
import torch
from torch import nn
from workloads import Workload

import kfac_family as kf

curvlinops = pytest.importorskip("curvlinops", reason="needs the peers extra")

CLASSES, TARGET = 10, 0.7
BATCHES = {32: 16, 512: 3}  # how many of each size


class MeanOverPositions(nn.Module):
    def forward(self, x):
        return x.mean(1)


def mlp():
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, CLASSES))


def cnn():
    stages = [(nn.Conv2d(*channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for channels in ((3, 16), (16, 32))]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(512, CLASSES))


def sequence():
    positionwise = nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.GELU()
    return nn.Sequential(*positionwise, MeanOverPositions(), nn.Linear(64, CLASSES))


MODELS = {"mlp": (mlp, (784,)), "cnn": (cnn, (3, 16, 16)), "sequence": (sequence, (32, 64))}


def random_batches(network, batch_size, device):
    build, shape = MODELS[network]
    data = [
        (torch.randn(batch_size, *shape, device=device), torch.randint(CLASSES, (batch_size,), device=device))
        for _ in range(BATCHES[batch_size])
    ]
    return build().to(device), data


def fits(method, fisher, model, data):
    """Ours and theirs. Theirs skips its checks and is told the sizes, so that it reads the data no more often."""
    loss_of = nn.CrossEntropyLoss()

    def ours():
        return getattr(kf, method)(model, data, fisher, loss=lambda batch: loss_of(model(batch[0]), batch[1]))

    def theirs():
        matrix = getattr(curvlinops, f"{method.upper()}LinearOperator")(
            model,
            loss_of,
            list(model.parameters()),
            data,
            fisher_type={"exact": "type-2", "sampled": "mc"}[fisher],
            separate_weight_and_bias=False,
            check_deterministic=False,
            num_data=sum(len(inputs) for inputs, _ in data),
            num_per_example_loss_terms=1,
        )
        return matrix.trace  # it fits on first use

    return ours, theirs


@pytest.mark.parametrize("batch_size", BATCHES)
@pytest.mark.parametrize("network", MODELS)
@pytest.mark.parametrize("fisher", ["exact", "sampled"])
@pytest.mark.parametrize("method", ["kfac", "ekfac"])
def test_fit(method, fisher, network, batch_size, device, ratio):
    ours, theirs = fits(method, fisher, *random_batches(network, batch_size, device))
    ratio(ours, theirs, rounds=5, unit="curvlinops fits", target=TARGET)


@pytest.mark.parametrize("fisher", ["exact", "sampled"])
@pytest.mark.parametrize("method", ["kfac", "ekfac"])
def test_fit_mnist_cnn(method, fisher, device, ratio):
    workload = Workload.of("mnist-cnn", device)
    data = [(batch.inputs, batch.targets) for batch in islice(workload.batches, 8)]
    ratio(*fits(method, fisher, workload.model, data), rounds=3, unit="curvlinops fits", target=TARGET, memory=False)
