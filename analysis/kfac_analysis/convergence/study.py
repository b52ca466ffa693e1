"""Empirical rates of convergence, with intervals over seeds."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike

import kfac_family as kf
from kfac_analysis.checks import count
from kfac_analysis.comparison.candidates import Method, Methods, labelled
from kfac_analysis.convergence import figures
from kfac_analysis.convergence.defaults import SEEDS, STEPS
from kfac_analysis.errors import InputError
from kfac_analysis.problems import Problem
from kfac_analysis.reporting.estimate import estimate
from kfac_analysis.reporting.report import Report
from kfac_analysis.reporting.table import Row, Table
from kfac_analysis.training.methods import Method as TrainingMethod
from kfac_analysis.training.settings import Settings
from kfac_analysis.training.trainer import DivergenceError, Trainer, own_random_numbers
from kfac_layers import UnknownNameError

LEVEL = 0.95
EXAMPLES_AT_ONCE = 1024
DIVERGED = 1e6  # times the first gap


def fitted_rate(gaps: ArrayLike) -> float:
    """Decades of the gap f - f* gained in a step: minus the least-squares slope over the second half of a run."""
    logarithms = np.log10(np.asarray(gaps, dtype=np.float64))
    tail = logarithms[(len(logarithms) - 1) // 2 :]
    return -float(np.polyfit(np.arange(len(tail)), tail, 1)[0])


def study(
    problems: Mapping[str, Problem],
    methods: Methods,
    *,
    optimum: float | Mapping[str, float] = 0.0,
    learning_rates: Mapping[str, Sequence[float]] | None = None,
    steps: int = STEPS,
    seeds: int = SEEDS,
    device: str = "cpu",
    dtype: str = "float64",
) -> Report:
    """Train each problem with each method from several seeds, and fit the linear rate of f - f*.

    A run ends early when the gap has shrunk by the precision of `dtype`.

    Args:
        problems: Under their labels. f is the loss on the whole training set, with any weight decay.
        methods: Registered names, or functions `(model, **settings) -> optimizer`, as a list or under labels.
        optimum: The least value f* of f, for all problems or by label.
        learning_rates: For some methods, the rates to choose from on each problem, by a run from one more seed.
    """
    named, grids = labelled(methods), learning_rates or {}
    steps, seeds = count("steps", steps), count("seeds", seeds)
    if given := [name for name, method in named.items() if isinstance(method, torch.optim.Optimizer)]:
        raise TypeError(f"A study builds its own optimizers: give a name or a function in place of {given[0]}.")
    for name in grids.keys() - named.keys():
        raise UnknownNameError("method", name, named)
    optima = {label: optimum[label] if isinstance(optimum, Mapping) else optimum for label in problems}
    rates: list[Row] = []
    curves: list[Row] = []
    base = Settings(steps=steps, device=device, dtype=dtype)
    for label, problem in problems.items():
        for name, method in named.items():
            runs = _Runs(problem, optima[label], method, replace(base, l2=problem.weight_decay))
            lr = min(grids[name], key=lambda lr: _shortfall(runs.gaps(seeds, lr))) if name in grids else None
            gaps = [runs.gaps(seed, lr) for seed in range(seeds)]
            key = {"problem": label, "method": name}
            rates.append(key | ({} if lr is None else {"lr": lr}) | _summary(gaps, steps))
            curves += [
                key | {"seed": seed, "step": step, "gap": gap}
                for seed, run in enumerate(gaps)
                for step, gap in enumerate(run)
            ]
    note = (
        "rate is in decades of f - f* for each step, fitted over the second half of a run, and decades is the whole "
        f"run's gain. Brackets are {LEVEL:.0%} intervals over the seeds that did not diverge."
    )
    tables = {
        "rates": Table("Rates of convergence", rates, note),
        "curves": Table("(f - f*) over its first value", curves),
    }
    about = {"steps": steps, "seeds": seeds, "device": device, "dtype": dtype}
    heading = f"{seeds} seeds, at most {steps} steps, {dtype} on {device}."
    return Report(heading, about, tables, {"curves": partial(figures.curves, tables["curves"])}, ("curves",))


@dataclass(frozen=True)
class _Runs:
    problem: Problem
    optimum: float
    method: Method
    settings: Settings

    def gaps(self, seed: int, lr: float | None) -> list[float]:
        """f - f* over its first value, after each step. It ends in inf if the run diverged."""
        with own_random_numbers(self.settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A step was skipped")
            name = self.method if isinstance(self.method, str) else "The method"
            builder = self.method if callable(self.method) else None
            chosen = replace(self.settings, seed=seed, lr=lr, method=name)
            return list(self._descend(Trainer(self.problem, chosen, TrainingMethod(chosen, builder))))

    def _descend(self, trainer: Trainer) -> Iterator[float]:
        first, precision = _objective(trainer), torch.finfo(getattr(torch, self.settings.dtype)).eps
        if not (start := first - self.optimum) > 0:
            raise InputError(f"The optimum, {self.optimum:g}, must lie below the first loss, {first:g}.")
        floor = precision * (1 + 10 * abs(self.optimum) / start)
        yield 1.0
        while trainer.steps < (self.settings.steps or 0):
            try:
                trainer.step()
                gap = (_objective(trainer) - self.optimum) / start
            except (DivergenceError, kf.NumericalFailure):
                gap = math.inf
            if gap < -(floor**0.5):
                raise InputError(f"The loss fell to {_objective(trainer):g}, below the optimum of {self.optimum:g}.")
            yield max(gap, floor) if gap < DIVERGED else math.inf
            if not floor < gap < DIVERGED:
                return


@torch.no_grad()
def _objective(trainer: Trainer) -> float:
    trainer.model.eval()
    objective = trainer.mean_loss(trainer.train, EXAMPLES_AT_ONCE) + trainer.penalty.value()
    trainer.model.train()
    return objective


def _shortfall(gaps: list[float]) -> float:
    """Minus the decades gained for each step."""
    return math.log10(gaps[-1]) / (len(gaps) - 1)


def _summary(runs: list[list[float]], steps: int) -> Row:
    good = [gaps for gaps in runs if gaps[-1] < math.inf]
    diverged = {"diverged": len(runs) - len(good)}
    if not good:
        return diverged
    # The last gap of a run that ended early was cut off at the precision, and would bias the slope.
    return {
        "rate": estimate([fitted_rate(gaps[:-1] if 2 < len(gaps) <= steps else gaps) for gaps in good], LEVEL),
        "decades": estimate([-math.log10(gaps[-1]) for gaps in good], LEVEL),
        "steps": float(np.mean([len(gaps) - 1 for gaps in good])),
    } | diverged
