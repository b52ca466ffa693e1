"""Named optimizers that use every part of release 0.1.0, and parts written as its manual says.

`checkpoints/parts-version-1.pt` holds what that release saved for each. So this file keeps to that release's public
names, and a case that has to be rewritten means that users' code has to be too.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import kfac_family as kf
from loops.harness import Mixed, Run, mlp, seeded

FILE = Path(__file__).with_name("checkpoints") / "parts-version-1.pt"
METHODS = (
    *("kfac", "kfac-paper", "ekfac", "kbfgs", "kbfgs-paper", "kbfgsl", "kbfgsl-paper"),
    *("newton-cg", "newton-cg-paper", "shampoo", "soap"),
)


class Shrunk(kf.MomentFactor):
    def __init__(self, share):
        self.share = share

    def invert(self, moment, damping):
        identity = torch.eye(moment.shape[-1]).to(moment)
        return torch.linalg.inv(moment.lerp(moment * identity, self.share) + damping * identity)


class DFP(kf.PairFactor):
    def update(self, inverse, pair, accept):
        h_y = inverse @ pair.y
        change = pair.s @ pair.s.mT / (pair.s.mT @ pair.y) - h_y @ h_y.mT / (pair.y.mT @ h_y)
        return inverse + torch.where(accept, change, 0.0)


class GradientNorm(kf.Policy):
    def __init__(self, value):
        super().__init__(value)
        self.norms = []

    def adapt(self, step):
        self.norms = [*self.norms, float(torch.nn.utils.get_total_norm(step.gradient.values()))]
        self.value = sum(self.norms) / len(self.norms)


class Smoothed(kf.Rule):
    """Kronecker factors, with a running average of its results."""

    def __init__(self):
        super().__init__()
        self.average = None

    def measure_inputs(self, inputs, sample):
        return {"inputs": inputs.gram()}

    def measure_outputs(self, inputs, outputs):
        return {"outputs": outputs.gram()}

    def factorise(self, moments, damping):
        return {side: Shrunk(0.0).invert(moments[side], damping.total.sqrt()) for side in ("inputs", "outputs")}

    def apply(self, matrix):
        result = self.inverses["outputs"] @ matrix @ self.inverses["inputs"]
        self.average = result if self.average is None else self.average.lerp(result, 0.5)
        return self.average


class HeavyBall(kf.StepRule):
    def __init__(self):
        self.velocity = {}
        self._weight = torch.zeros((), dtype=torch.float64)

    def shape_update(self, step, update):
        self._weight = self._weight / 2 + 1
        self.velocity = {name: tensor + self.velocity.get(name, 0.0) / 2 for name, tensor in update.items()}
        return {name: tensor / self._weight for name, tensor in self.velocity.items()}


class Lopsided(kf.Split):
    def divide(self, damping, sizes):
        return (damping.value * damping.input_share).sqrt() / 2, 2 * damping.value.sqrt()


class Shifted(kf.Repair):
    def repair(self, pair, h_y, damping):
        return kf.SecantPair(pair.s, pair.y + 2 * damping * pair.s), {}


class Blended(kf.Solver):
    def __init__(self):
        self.solves = 0

    def solve(self, step):
        self.solves += 1
        direction = step.precondition(step.signal)
        return {name: tensor.lerp(step.signal[name], 1 / self.solves) for name, tensor in direction.items()}


class WarmingRegion(kf.TrustRegion):
    def __init__(self):
        super().__init__(0.02)
        self.calls = 0

    def shape_update(self, step, update):
        self.calls += 1
        share = self.calls / (self.calls + 1)
        return {name: share * tensor for name, tensor in super().shape_update(step, update).items()}


class Fading(kf.Relaxing):
    def __init__(self):
        super().__init__(0.1)
        self.rate = 0.99

    def adapt(self, step):
        super().adapt(step)
        self.value *= self.rate


class Scaled(kf.Kronecker):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def apply(self, matrix):
        return self.scale * super().apply(matrix)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.RNN(1, 3, batch_first=True), nn.Linear(3, 4)

    def forward(self, x):
        return self.head(self.rnn(x[..., None])[0][:, -1])


def without_batch_norm():
    model = Mixed()
    model.norm = nn.GroupNorm(1, 3)
    return model


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def narrowing():
    """With `max_width=4`, each layer has one side that is too wide."""
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 4), nn.ZeroPad1d((0, 1)), nn.Linear(5, 4))


class Case(NamedTuple):
    build: Callable  # from a model to its optimizer
    model: Callable = mlp
    steps: int = 5  # before the checkpoint
    warm_start: bool = False


class CaseRun(Run):
    def __init__(self, case):
        self.model, self.dtype, self.device = seeded(case.model), torch.float64, "cpu"
        self.start = self.weights
        self.case, self.optimizer = case, case.build(self.model)

    def later_weights(self):
        """A row for each of the three steps after the checkpoint."""
        return torch.stack([self.train([self.case.steps + index]).weights for index in range(3)])


def method(name, **options):
    quick = {"max_iterations": 3} if name.startswith("newton-cg") else {}
    return lambda model: kf.METHODS[name](model, **quick | options)


def composed(estimator, lr=0.1, damping=0.1, **parts):
    return partial(kf.SecondOrder, estimator=estimator, lr=lr, damping=damping, **parts)


def fisher(rule=None, **options):
    return kf.Estimator(kf.Fisher(), rule or kf.Kronecker(), **options)


def secant(*sides, **options):
    return kf.Estimator(kf.Secant(), kf.SecantKronecker(*sides, **options))


def grouped(name):
    def build(model):
        first = {"params": model[0].parameters(), "weight_decay": 0.01, "momentum": 0.5}
        second = {"params": model[2].parameters(), "lr": 0.02, "weight_decay": 0.1, "decoupled_weight_decay": True}
        return method(name, params=[first, second])(model)

    return build


BY_PATTERN = {
    "head.*": kf.ESTIMATORS["kbfgs"](),
    "rnn.weight_hh_l0": kf.Estimator(kf.GradientMoments(), kf.AdamEigenbasis(rotated=False)),
    "*": fisher(inverses=2),
}

CASES = {
    **{f"{name}, every kind of block": Case(method(name), Mixed) for name in METHODS},
    **{f"{name}, no batch norm": Case(method(name), without_batch_norm) for name in ("kbfgs", "kbfgs-paper", "kbfgsl")},
    **{f"{name}, no step yet": Case(method(name), steps=0) for name in ("kfac", "kbfgs", "newton-cg", "soap")},
    **{f"{name}, warm start": Case(method(name), steps=0, warm_start=True) for name in ("kfac", "ekfac", "kbfgs")},
    **{f"{name}, groups": Case(grouped(name)) for name in ("kfac", "shampoo")},
    **{f"{name}, frozen layer": Case(method(name), frozen) for name in ("kfac", "soap")},
    **{
        f"{name}, wide sides": Case(method(name, max_width=4), narrowing)
        for name in ("kfac", "ekfac", "kbfgs", "shampoo", "soap")
    },
    "kfac, with a pace": Case(method("kfac"), steps=23),
    "kfac, symmetric series": Case(method("kfac", time_series="symmetric"), Recurrent),
    "kfac, long series": Case(method("kfac", time_series="long"), Recurrent),
    "estimators by pattern": Case(composed(BY_PATTERN, lr=0.01), Recurrent),
    "eigenbasis, scheduled": Case(
        composed(
            fisher(kf.Eigenbasis(), statistics=kf.Interval(4, first=2, ramp=2), inverses=kf.Interval(None, first=3)),
            damping=kf.Scheduled(lambda index: 1 / (index + 1)),
            steps=[kf.NormConstraint()],
        )
    ),
    "quadratic model": Case(
        composed(
            fisher(kf.Kronecker(kf.Eigen(), kf.Diagonal(), kf.SquareRoot())),
            lr=1.0,
            damping=kf.LevenbergMarquardt(1.0),
            steps=[kf.QuadraticModel()],
        )
    ),
    "no estimator": Case(
        composed(None, solver=kf.ConjugateGradient(max_iterations=3, warm_start=0.9), steps=[kf.Backtracking()])
    ),
    "entrywise, grafted": Case(
        composed(
            kf.Estimator(kf.GradientMoments(), kf.Entrywise(0.5)),
            steps=[kf.Momentum(debias=True, delay=1), kf.Grafting("sgd")],
        )
    ),
    "powell": Case(composed(secant(kf.Cholesky(), kf.LBFGS(3), repair=kf.Powell()), steps=[kf.ChangeLimit()])),
    "towards identity": Case(composed(secant(kf.HessianAction(stored=False), repair=kf.TowardsIdentity()))),
    "undamped": Case(composed(secant(repair=kf.Undamped()), damping=kf.Constant(0.5, relative=True))),
    "own moment factor and split": Case(composed(fisher(kf.Kronecker(Shrunk(0.2), Shrunk(0.5), Lopsided())))),
    "own pair factor and repair": Case(composed(secant(kf.Cholesky(), DFP(), repair=Shifted()))),
    "own policy": Case(composed(fisher(), damping=GradientNorm(0.5))),
    "own rule": Case(composed(fisher(Smoothed(), inverses=2))),
    "own step rule and solver": Case(composed(fisher(), solver=Blended(), steps=[HeavyBall()])),
    "own subclasses": Case(
        composed(fisher(Scaled(0.5)), lr=1.0, damping=Fading(), steps=[WarmingRegion(), kf.Averaging()]), steps=23
    ),
}
