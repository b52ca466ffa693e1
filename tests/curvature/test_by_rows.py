"""The split that damps an input side more where it is wider than a batch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_analysis as ka
import kfac_family as kf
import oracles
from oracles import error


def cnn():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))


@pytest.mark.parametrize("estimator", ["kfac", "ekfac"])
@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize(
    ("make", "shape", "factors"),
    [
        (partial(oracles.mlp, 11, 2, 3), (4, 11), [3, 1]),
        (partial(oracles.mlp, 11, 2, 3), (12, 11), [1, 1]),
        (cnn, (2, 1, 4, 4), [10 / 8, 9 / 2]),  # each of a convolution's positions is a row
    ],
)
def test_the_inputs_get_their_width_over_the_rows_times_the_damping(estimator, chunks, make, shape, factors, device):
    model, x = make().to(device, torch.float64), torch.randn(shape).to(device, torch.float64)
    y = torch.arange(len(x), device=device) % 3
    closures = [
        partial(lambda x, y: F.cross_entropy(model(x), y), *each)
        for each in zip(x.chunk(chunks), y.chunk(chunks), strict=True)
    ]
    preconditioner = kf.Preconditioner(model, kf.ESTIMATORS[estimator](fisher="exact"))
    preconditioner.update(closures)
    preconditioner.invert(0.01)
    vector = {name: torch.randn_like(each) for name, each in model.named_parameters()}
    given, found = list(vector.values()), list(preconditioner.apply(vector).values())
    for at, (a, g) in enumerate(oracles.kfac_factors(model, x, partial(F.cross_entropy, target=y))):
        damped_a, damped_g = oracles.trace_ratio(a, g, 0.01)
        damped_a = a + factors[at] * (damped_a - a)
        solved = oracles.kronecker_solve(damped_a, damped_g, oracles.matrix_of(*given[2 * at : 2 * at + 2]))
        assert error(oracles.matrix_of(*found[2 * at : 2 * at + 2]), solved) < 1e-9


def test_kbfgs_damps_its_inputs_likewise():
    layer, x = nn.Linear(11, 2).double(), torch.randn(4, 11).double()
    a, added = oracles.second_moment(oracles.with_ones(x)), []
    for by_rows in (True, False):
        opt = kf.KBFGS(layer, lr=0.0)
        opt = opt if by_rows else opt.replace(split=kf.TraceRatio(continuous=True))
        opt.step(lambda: F.mse_loss(layer(x), x[:, :2]))
        (block,) = opt.preconditioner.blocks
        added.append(block.rule.inverses["inputs"][0].inverse() - a)
    assert error(added[0], 3 * added[1]) < 1e-8


def test_compare_keeps_the_damping_of_the_methods_own_batches():
    """Each batch has the statistics of all the data, so only their number of rows tells the two apart."""
    layer, x, y = nn.Linear(11, 2).double(), torch.randn(4, 11).double(), torch.randn(4, 2).double()
    methods = {"kfac": partial(kf.KFAC, fisher="exact")}
    batches = [lambda: F.mse_loss(layer(x), y)]
    report = ka.compare(
        layer, lambda: F.mse_loss(layer(x.repeat(8, 1)), y.repeat(8, 1)), methods, batches=batches, steps=2
    )
    assert error(report.tensors["kfac, exact statistics"], report.tensors["kfac, as it is"]) < 1e-9
