"""Hessian-free Newton."""

from collections.abc import Mapping
from typing import Self, Unpack

from torch import nn

from kfac_family.core import settings
from kfac_family.core.registries import ESTIMATORS, METHODS
from kfac_family.curvature.estimation.estimator import Estimator
from kfac_family.damping.policies import LevenbergMarquardt, Policy
from kfac_family.engine.recipe import Estimators
from kfac_family.methods.kfac import kfac_estimator
from kfac_family.methods.options import Common, checked_keywords, composed
from kfac_family.optimizer import SecondOrder
from kfac_family.steps.bounds import ChangeLimit
from kfac_family.steps.rules import Backtracking, Masking, Momentum, StepRule
from kfac_family.steps.solvers import ConjugateGradient

PRECONDITIONER = kfac_estimator(fisher="sampled", split="trace-ratio", statistics=1, inverses=1, decay=0.5, subsample=4)


def _steps(momentum: float, line_search: bool, *bounds: StepRule) -> list[StepRule]:
    settings.instance("line_search", line_search, bool)
    return [
        *([Momentum(momentum, debias=True)] if momentum else []),
        *bounds,
        *([Backtracking()] if line_search else []),
    ]


@METHODS.register("newton-cg")
class NewtonCG(SecondOrder):
    """Solves (G + lambda I) d = -gradient by preconditioned CG on exact Gauss-Newton products.

    It needs a closure, and works best on large batches: `opt.step(chunks, curvature=subset)`.

    Given neither `tolerance` nor `max_iterations`, CG also stops once it makes little progress, and an earlier iterate
    is taken if the loss is lower there. Given either, CG runs to those limits and d is its last iterate.

    Args:
        lr: The first length that the line search tries.
        damping: Lambda, as a number or a policy. The default is `LevenbergMarquardt` with `validate`.
        momentum: The decay of an average gradient, for noisy batches.
        preconditioner: An estimator, a registered one's name, or None. With one, `ChangeLimit` bounds the steps.
        tolerance: CG stops when its residual is this fraction of the gradient. The default is 0.05.
        max_iterations: The most iterations of CG in one step. The default is 50.
        line_search: Whether to backtrack along d.
    """

    @checked_keywords
    def __init__(
        self,
        model: nn.Module,
        lr: float = 1.0,
        damping: float | Policy | None = None,
        momentum: float = 0.0,
        *,
        preconditioner: Estimators | str = PRECONDITIONER,
        tolerance: float | None = None,
        max_iterations: int | None = None,
        line_search: bool = True,
        **common: Unpack[Common],
    ) -> None:
        estimator = ESTIMATORS[preconditioner]() if isinstance(preconditioner, str) else preconditioner
        if estimator is not None and not isinstance(estimator, Mapping):
            settings.instance("preconditioner", estimator, Estimator)
        if damping is None:
            damping = LevenbergMarquardt(1.0 if estimator is None else 10.0, estimator is not None, validate=True)
        untuned = tolerance is None and max_iterations is None
        solver = ConjugateGradient(
            0.05 if tolerance is None else tolerance,
            50 if max_iterations is None else max_iterations,
            warm_start=0.95,
            progress=0.1 if untuned else 0.0,
            window=2,
            backtrack=untuned,
        )
        steps = _steps(momentum, line_search, Masking(), *([] if estimator is None else [ChangeLimit()]))
        super().__init__(model, estimator, lr=lr, damping=damping, solver=solver, steps=steps, **common)

    @classmethod
    @checked_keywords
    def paper(
        cls,
        model: nn.Module,
        lr: float = 1.0,
        damping: float | Policy | None = None,
        momentum: float = 0.0,
        *,
        tolerance: float = 0.1,
        max_iterations: int = 250,
        line_search: bool = True,
        **common: Unpack[Common],
    ) -> Self:
        """The subsampled Newton method of Chih-Jen Lin's lectures, with the constants of simpleNN.

        Their term |w|^2 / (2 C) is `weight_decay=1 / C`. A number for `damping` turns Levenberg-Marquardt off.
        """
        if damping is None:
            damping = LevenbergMarquardt(1.0, accelerate=False, reject=False)
        solver = ConjugateGradient(tolerance, max_iterations)
        return composed(
            cls, model, None, lr=lr, damping=damping, solver=solver, steps=_steps(momentum, line_search), **common
        )


METHODS.register("newton-cg-paper")(NewtonCG.paper)
