"""Problems, optimizers and experiments for the tests in this folder."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.optim.lr_scheduler import LambdaLR
from torch.utils._python_dispatch import _get_current_dispatch_mode
from typer.testing import CliRunner

import kfac_analysis as ka
import kfac_family as kf
from cli.samples import small_problem
from kfac_analysis.cli import app

PROBLEM = "cli.samples:small_problem"
TUNED = {
    "problems": {"small": {"problem": PROBLEM}},
    "steps": 6,
    "evaluations": 3,
    "seeds": 2,
    "tuning": {"trials": 3},
    "methods": {"adam": {"search": {"lr": [1e-3, 0.1]}}, "kfac": {"search": {"lr": [0.01, 0.5], "damping": [0.1, 3]}}},
}


def run(experiment, out="out", **keywords):
    return ka.run_experiment(experiment, out, progress=False, **keywords)


def command(line):
    return CliRunner().invoke(app, line, catch_exceptions=False)


def one_run(method, **keys):
    return {"problems": [PROBLEM], "steps": 10, "seeds": [3], "methods": {"it": {"method": method}}} | keys


def stored_runs(folder):
    """Straight from the files: each ended run's settings and metrics, without the times."""
    runs = {}
    for path in Path(folder).glob("trials/*/result.json"):
        result = json.loads(path.read_text())
        metrics = [{name: x for name, x in row.items() if "seconds" not in name} for row in result["metrics"]]
        settings = json.loads(path.with_name("settings.json").read_text())["settings"]
        runs[path.parent.name] = SimpleNamespace(**settings, metrics=metrics, divergence=result["divergence"])
    return runs


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock"}


def by_hand(build, factor=lambda step: 1.0, l2_in_loss=False):
    """The training objective and the held-out loss after two epochs with seed 3."""
    problem = small_problem()
    x, y = problem.train.inputs.double(), problem.train.targets.double()
    torch.manual_seed(3)
    model = problem.model().double()
    optimizer = build(model)
    scheduler = LambdaLR(optimizer, factor)

    def penalty():
        return 0.005 * sum(p.square().sum() for p in model.parameters())

    for epoch in range(2):
        for rows in np.random.default_rng([3, epoch]).permutation(43)[:40].reshape(5, 8):
            if l2_in_loss:
                optimizer.zero_grad()
                (F.mse_loss(model(x[rows]), y[rows]) + penalty()).backward()
                optimizer.step()
            elif isinstance(optimizer, kf.SecondOrder):
                optimizer.step(lambda rows=rows: F.mse_loss(model(x[rows]), y[rows]))
            else:
                optimizer.zero_grad()
                F.mse_loss(model(x[rows]), y[rows]).backward()
                optimizer.step()
            scheduler.step()
    model.eval()
    objective = F.mse_loss(model(x), y) + penalty()
    held_out = F.mse_loss(model(problem.held_out.inputs.double()), problem.held_out.targets.double())
    return pytest.approx([objective.item(), held_out.item()], rel=1e-10)


def adamw(model, seed, **settings):
    return torch.optim.AdamW(model.parameters(), **settings)


def before_each_loss():
    """Tests replace it."""


def watched_problem():
    def loss(outputs, targets):
        before_each_loss()
        return F.mse_loss(outputs, targets)

    return small_problem(loss)


class Secretive(torch.optim.Optimizer):
    """Heavy-ball momentum that `state_dict()` knows nothing of."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})
        self.hidden = [SimpleNamespace(velocity=torch.zeros_like(p)) for p in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        for p, kept in zip(self.param_groups[0]["params"], self.hidden, strict=True):
            p.sub_(kept.velocity.mul_(0.9).add_(p.grad), alpha=self.param_groups[0]["lr"])


class Touchy(Secretive):
    highest_rate = 0.05

    def step(self):
        if self.param_groups[0]["lr"] > self.highest_rate:
            raise KeyError("too [/fast]")
        super().step()


class Shy(Secretive):
    def step(self):
        if _get_current_dispatch_mode() is not None:
            raise NotImplementedError("being watched")
        super().step()
