"""From the gradient to a direction."""

from abc import ABC, abstractmethod
from math import ceil

import torch
from torch import Tensor

from kfac_family.core import settings, vectors
from kfac_family.core.part import Need, Part, saved
from kfac_family.core.registries import SOLVERS
from kfac_family.core.vectors import Vector
from kfac_family.damping.policies import EXACTLY_DAMPED
from kfac_family.steps.cg import Iterate, conjugate_gradients
from kfac_family.steps.step import Step


class Solver(Part, ABC):
    """Turns the gradient into a direction."""

    needs_estimator = False  # whether it cannot work without one

    @abstractmethod
    def solve(self, step: Step) -> Vector:
        """Return about (curvature + lambda I)^-1 times `step.signal`."""


@SOLVERS.register("direct")
class Direct(Solver):
    """The estimator's own inverse."""

    needs_estimator = True

    def solve(self, step: Step) -> Vector:
        return step.precondition(step.signal)


@SOLVERS.register("cg")
class ConjugateGradient(Solver):
    """CG on exact Gauss-Newton products, preconditioned by the estimator if there is one.

    Args:
        tolerance: Stop when the residual's norm is this fraction of the gradient's.
        max_iterations: Stop after this many products.
        warm_start: Start from this multiple of the last step's final iterate, unless zero is a better start.
        progress: Stop when the quadratic model's value has improved by less than this fraction for each iteration,
            over the last tenth of the iterations and at least `window` of them.
        window: See `progress`.
        backtrack: Walk back through the iterates 5, 7, 9, 11, 15, ... while the true objective improves.
    """

    reports = (EXACTLY_DAMPED,)

    previous: Vector = saved("previous", {})

    def __init__(
        self,
        tolerance: float = 0.1,
        max_iterations: int = 250,
        *,
        warm_start: float = 0.0,
        progress: float = 0.0,
        window: int = 10,
        backtrack: bool = False,
    ) -> None:
        self.tolerance = settings.fraction("tolerance", tolerance)
        self.max_iterations = settings.count("max_iterations", max_iterations)
        self.warm_start = settings.number("warm_start", warm_start, 0, 1, ends="[]")
        self.progress, self.window = settings.fraction("progress", progress), settings.count("window", window)
        self.backtrack = backtrack

    @property
    def needs(self) -> Need:  # type: ignore[override]
        return Need.CURVATURE | Need.REPLAY if self.backtrack else Need.CURVATURE

    def solve(self, step: Step) -> Vector:
        def as_vector(flat: Tensor) -> Vector:
            return vectors.unflatten(flat, step.signal)

        def multiply(flat: Tensor) -> Tensor:
            return vectors.flatten(step.curvature_times(as_vector(flat))).addcmul_(flat, step.damping)

        def precondition(flat: Tensor) -> Tensor:
            return vectors.flatten(step.precondition(as_vector(flat)))

        target = vectors.flatten(step.signal)
        start = (
            self.warm_start * vectors.flatten(vectors.recalled(self.previous, step.signal)) if self.previous else None
        )
        goal = self.tolerance * float(target.norm())
        values: list[float] = []
        kept: list[Tensor] = []
        for index, iterate in enumerate(conjugate_gradients(multiply, target, precondition, start)):
            values.append(iterate.value)
            if index >= self.max_iterations or self._has_converged(iterate, goal, values):
                break
            if self.backtrack and index == ceil(5 * 1.3 ** len(kept)):
                kept.append(iterate.solution)
        step.diagnostics["cg_iterations"] = index
        step.report(self, EXACTLY_DAMPED, True)
        best = as_vector(iterate.solution)
        if self.warm_start:
            self.previous = self.previous | best
        if kept:
            best = _walk_back(step, best, [as_vector(flat) for flat in reversed(kept)])
        return best

    def _has_converged(self, iterate: Iterate, goal: float, values: list[float]) -> bool:
        done = len(values) - 1
        span = max(self.window, ceil(done / 10))
        comparable = self.progress > 0 and done > span and values[-1 - span] < 0
        stalled = comparable and values[-1 - span] - values[-1] < self.progress * span * -values[-1]
        return stalled or iterate.residual_norm <= goal


def _walk_back(step: Step, last: Vector, earlier: list[Vector]) -> Vector:
    best, lowest = last, step.change(step.descent(last))
    for direction in earlier:
        change = step.change(step.descent(direction))
        if change >= lowest < torch.inf:
            break
        best, lowest = direction, change
    return best
