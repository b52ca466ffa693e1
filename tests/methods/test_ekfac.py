"""EKFAC's scales are the diagonal of the Fisher block in K-FAC's eigenbasis."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles
from oracles import TOLERANCE, error

DAMPING = 0.01


class Problem:
    """One layer at several positions, under a fixed non-linear head."""

    def __init__(self, like, positions):
        self.layer = nn.Linear(3, 4, bias=False).to(like)
        self.head = torch.randn(4 * positions, 3).to(like)
        self.batches = torch.randn(3, 7, positions, 3).to(like)
        self.labels = torch.randint(3, (7,)).to(like.device)

    def loss_of(self, z):
        return F.cross_entropy(z.tanh().flatten(1) @ self.head, self.labels)

    def closure(self, index):
        return lambda: self.loss_of(self.layer(self.batches[index]))

    def exact(self, index, fisher):
        """The Fisher block, A and G."""
        x = self.batches[index]
        z = self.layer(x)
        logits = z.tanh().flatten(1) @ self.head
        if fisher == "exact":
            probes = oracles.exact_probes(logits, lambda outputs: F.cross_entropy(outputs, self.labels), z)
        else:
            losses = F.cross_entropy(logits, self.labels, reduction="none")
            probes = oracles.jacobian(losses / len(x) ** 0.5, [z]).view(-1, *z.shape)
        per_probe, g = torch.einsum("knto,nti->koi", probes, x).flatten(1), probes.flatten(0, 2)
        return per_probe.T @ per_probe, oracles.second_moment(x), g.T @ g

    def optimizer(self, fisher, inverses, decay):
        return kf.EKFAC(
            self.layer,
            0.0,
            DAMPING,
            0.0,
            fisher=fisher,
            split="exact",
            sharing="expand",
            statistics=1,
            inverses=inverses,
            decay=decay,
            subsample=1,
        )

    def estimate(self, opt):
        return oracles.damped(oracles.dense_inverse(opt, self.layer).inverse(), -DAMPING)


def projected(matrix, a, g):
    """The nearest matrix that is diagonal in the eigenbasis of A and G."""
    basis = torch.kron(*(torch.linalg.eigh(side)[1].contiguous() for side in (g, a)))
    return basis * (basis.T @ matrix @ basis).diagonal() @ basis.T


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("fisher", ["exact", "empirical"])
@pytest.mark.parametrize("positions", [1, 3])
def test_scales_are_the_best_diagonal_and_beat_kfac(positions, fisher, dtype, device):
    problem = Problem(torch.empty(0, dtype=dtype, device=device), positions)
    opt = problem.optimizer(fisher, inverses=100, decay=0.9)
    block, a, g = problem.exact(0, fisher)
    opt.step(problem.closure(0))
    assert error(problem.estimate(opt), torch.kron(g, a)) < TOLERANCE[dtype]  # no basis to measure in yet
    opt.step(problem.closure(0))
    assert error(problem.estimate(opt), projected(block, a, g)) < TOLERANCE[dtype]
    assert error(problem.estimate(opt), block) < error(torch.kron(g, a), block)


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_a_new_basis_takes_over_the_correction_and_is_then_measured_in(decay):
    problem = Problem(torch.empty(0, dtype=torch.float64), 2)
    opt = problem.optimizer("exact", inverses=kf.Interval(None, first=2), decay=decay)
    (_, *first), (block, *second), (latest, *_) = (problem.exact(index, "exact") for index in range(3))
    second_share, third_share = ((1 - decay) / (1 - decay**count) for count in (2, 3))  # as in Adam
    a, g = (old.lerp(new, second_share) for old, new in zip(first, second, strict=True))
    for index in range(2):
        opt.step(problem.closure(index))
    kfac = torch.kron(g, a)
    measured, modelled = (oracles.damped(projected(projected(each, *first), a, g), DAMPING) for each in (block, kfac))
    carried = oracles.damped(oracles.damped(kfac, DAMPING) @ modelled.inverse() @ measured, -DAMPING)
    values, basis = torch.linalg.eigh(carried)
    carried = basis * values.clamp(min=0) @ basis.T
    assert error(problem.estimate(opt), carried) < 1e-10
    opt.step(problem.closure(2))
    assert error(problem.estimate(opt), carried.lerp(projected(latest, a, g), third_share)) < 1e-10


def test_an_unchanged_basis_keeps_its_scales():
    problem = Problem(torch.empty(0, dtype=torch.float64), 2)
    opt = problem.optimizer("exact", inverses=1, decay=0.5)
    for _ in range(4):
        opt.step(problem.closure(0))
    assert error(problem.estimate(opt), projected(*problem.exact(0, "exact"))) < 1e-10


def test_inputs_that_turn_out_of_the_old_basis_are_not_overshot():
    """The old basis spreads the new inputs over 200 directions, each of which looks 200 times too flat."""
    layer, targets = nn.Linear(200, 1, bias=False).double(), torch.ones(1, 1).double()
    opt = kf.EKFAC(layer, 0.0, 1e-4, momentum=0.0, trust_region=None, averaging=0.0, split="exact", decay=0.0)
    first, second = torch.randn(2, 1, 200).double()
    opt.step(lambda: F.mse_loss(layer(first), targets))
    opt.param_groups[0]["lr"] = 1.0
    before = opt.step(lambda: F.mse_loss(layer(second), targets))
    assert F.mse_loss(layer(second), targets) < 1e-6 * before
