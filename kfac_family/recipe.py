"""The parts of one optimizer, checked against each other."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import reduce
from operator import or_

from kfac_family import settings
from kfac_family.curvature.estimator import Estimator
from kfac_family.curvature.preconditioner import Preconditioner
from kfac_family.curvature.secant_rule import SecantKronecker
from kfac_family.damping.policies import Policy, as_policy
from kfac_family.damping.splits import SquareRoot
from kfac_family.part import Need, Part
from kfac_family.steps.rules import StepRule
from kfac_family.steps.solvers import Direct, Solver

Estimators = Estimator | Mapping[str, Estimator] | None


class Recipe(Part):
    """All the state of an optimizer. The parts are copied, so that several optimizers can be built from them."""

    transient = ("needs",)

    def __init__(
        self,
        estimator: Estimators,
        damping: float | Policy,
        solver: Solver | None,
        rules: Sequence[StepRule],
        strict: bool,
        seed: int,
    ) -> None:
        patterns = estimator if isinstance(estimator, Mapping) else {} if estimator is None else {"*": estimator}
        estimators = {
            name: deepcopy(settings.instance("estimator", each, Estimator)) for name, each in patterns.items()
        }
        self.steps = 0
        self.damping = deepcopy(as_policy(damping))
        self.solver = deepcopy(settings.instance("solver", solver or Direct(), Solver))
        self.rules = [deepcopy(settings.instance("A step rule", rule, StepRule)) for rule in rules]
        self.needs = reduce(or_, (part.needs for part in self._controls()))
        if self.damping.relative:
            self.needs |= Need.STATISTICS
        self._refuse_conflicts(list(estimators.values()))
        self.preconditioner = None
        if estimators:
            self.preconditioner = Preconditioner(estimators, self.needs, strict, settings.count("seed", seed, 0))
            self.needs |= self.preconditioner.needs

    def needs_now(self, measuring: bool) -> Need:
        """What the coming step needs of its closure."""
        if self.needs in (Need.NOTHING, Need.STATISTICS):  # the usual case, and sums of flags are slow
            return Need.NOTHING
        needs = reduce(or_, {part.needs_at(self.steps) for part in self._controls()})
        if measuring and self.preconditioner is not None:
            needs |= self.preconditioner.needs
        return needs & ~Need.STATISTICS

    def needing_a_closure(self) -> list[str]:
        """The names of the parts that evaluate the loss again, or differentiate it twice."""
        sources = [each.source for each in self.preconditioner.blocks.estimators] if self.preconditioner else []
        return [type(part).__name__ for part in (*sources, *self._controls()) if part.needs & ~Need.STATISTICS]

    def _controls(self) -> list[Part]:
        return [self.damping, self.solver, *self.rules]

    def _refuse_conflicts(self, estimators: list[Estimator]) -> None:
        policy = type(self.damping).__name__
        if not estimators and isinstance(self.solver, Direct):
            raise ValueError("The direct solver needs an estimator. Give one, or use solver=ConjugateGradient().")
        if Need.STATISTICS in self.needs and not (estimators and all(each.source.records for each in estimators)):
            asking = [type(part).__name__ for part in self._controls() if Need.STATISTICS in part.needs]
            raise ValueError(
                f"{' and '.join(asking) or 'Relative damping'} needs the size of the loss's curvature, "
                "which only an estimator with a Fisher or Secant source measures."
            )
        if not all(each.source.records for each in estimators) and (self.damping.needs or self.solver.needs):
            raise ValueError(
                f"{policy if self.damping.needs else type(self.solver).__name__} takes lambda as damping of the "
                "curvature, but for gradient moments it is only an epsilon."
            )
        for rule in (rule for each in estimators for rule in each.rules() if isinstance(rule, SecantKronecker)):
            limit = rule.repair.damping_limit
            if (
                isinstance(rule.split, SquareRoot)
                and not (self.damping.relative or self.damping.needs)
                and self.damping.value >= limit
            ):
                raise ValueError(
                    f"damping must lie in (0, {limit:g}) for {type(rule.repair).__name__}, not {self.damping.value:g}: "
                    "from there on it discards or explodes the secant pair. PowellLM has no such limit."
                )
        names = [type(rule).__name__ for rule in self.rules]
        for step_rule in self.rules:
            for other in step_rule.excludes.keys() & names:
                raise ValueError(f"{type(step_rule).__name__} cannot work with {other}: {step_rule.excludes[other]}.")
