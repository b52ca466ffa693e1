"""The parts of one optimizer, checked against each other."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import reduce
from itertools import permutations
from operator import or_
from typing import Any, NamedTuple

from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.part import Need, Part, saved
from kfac_family.core.vectors import Vector
from kfac_family.curvature.estimation.estimator import Estimator
from kfac_family.curvature.estimation.preconditioner import Preconditioner
from kfac_family.damping.policies import Policy, as_policy
from kfac_family.objective.model import WrappedModel
from kfac_family.steps.rules import StepRule
from kfac_family.steps.solvers import Direct, Solver

type Estimators = Estimator | Mapping[str, Estimator] | None


class Choices(NamedTuple):
    """The parts that an optimizer is built from, before any step."""

    estimator: Estimators
    damping: float | Policy
    solver: Solver | None
    steps: Sequence[StepRule]

    def replace(self, **changes: Any) -> "Choices":
        """See `SecondOrder.replace`."""
        if isinstance(swaps := changes.get("steps"), Mapping):
            for kind in swaps:
                settings.instance("A key of steps", kind, type)
                if not any(isinstance(rule, kind) for rule in self.steps):
                    raise ValueError(f"There is no {kind.__name__} to replace among {list(self.steps)}.")
            swapped = (next((swaps[kind] for kind in swaps if isinstance(rule, kind)), rule) for rule in self.steps)
            changes["steps"] = [rule for rule in swapped if rule is not None]
        chosen = self._replace(**{name: changes.pop(name) for name in self._fields if name in changes})
        if not changes:
            return chosen
        if chosen.estimator is None:
            raise TypeError(f"This method has no estimator, and so no {next(iter(changes))!r} to replace.")
        if isinstance(chosen.estimator, Mapping):
            return chosen._replace(estimator={name: each.replace(**changes) for name, each in chosen.estimator.items()})
        return chosen._replace(estimator=chosen.estimator.replace(**changes))


class Recipe(Part, saved_as="recipe"):
    """An optimizer's live parts: `preconditioner`, `damping`, `solver` and `rules`. They hold all its state."""

    transient = ("needs", "choices")

    steps: int = saved("steps", 0)  # how many have been taken
    damping_unit: Tensor | None = saved("damping unit")  # the typical eigenvalue, if the policy is relative
    residuals: Vector = saved("rounding residuals", {})  # of the weights that have 16 bits
    began_in_format: int | None = saved("began in format")  # of the checkpoint that it came from, if an earlier one

    def __init__(self, model: WrappedModel, choices: Choices, strict: bool, seed: int) -> None:
        self.damping = deepcopy(as_policy(choices.damping))
        self.solver = deepcopy(settings.instance("solver", choices.solver or Direct(), Solver))
        self.rules = [deepcopy(settings.instance("A step rule", rule, StepRule)) for rule in choices.steps]
        self.preconditioner = None
        if choices.estimator is not None and choices.estimator != {}:
            self.preconditioner = Preconditioner(model, choices.estimator, strict=strict, seed=seed)
        self.choices = deepcopy(choices)
        self._connect()
        self._refuse_unmet_needs()
        self._refuse_clashing_controls()

    def load(self, state: dict[str, Any], place: Callable[[Tensor], Tensor]) -> None:
        super().load(state, place)
        self._connect()  # the settings may have changed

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
        sources = [each.source for each in self._estimators()]
        return [type(part).__name__ for part in (*sources, *self._controls()) if part.needs & ~Need.STATISTICS]

    def _controls(self) -> list[Part]:
        """In the order in which they act on the direction."""
        return [self.solver, *self.rules, self.damping]

    def _estimators(self) -> list[Estimator]:
        return self.preconditioner.blocks.estimators if self.preconditioner else []

    def _connect(self) -> None:
        self.needs = reduce(or_, (part.needs for part in self._controls()))
        if self.damping.relative:
            self.needs |= Need.STATISTICS
        if self.preconditioner is not None:
            self.preconditioner.serve(self.needs)
            self.needs |= self.preconditioner.needs

    def _refuse_unmet_needs(self) -> None:
        estimators, policy, solver = self._estimators(), self.damping, self.solver
        if not estimators and solver.needs_estimator:
            raise ValueError(
                f"The solver {type(solver).__name__} needs an estimator. Give one, or use solver=ConjugateGradient()."
            )
        is_curvature = all(each.source.measures_curvature for each in estimators)
        if Need.STATISTICS in self.needs and not (estimators and is_curvature):
            asking = [type(part).__name__ for part in self._controls() if Need.STATISTICS in part.needs]
            raise ValueError(
                f"{' and '.join(asking) or 'Relative damping'} needs the size of the loss's curvature, "
                "which only an estimator with a Fisher or Secant source measures."
            )
        if not is_curvature and (policy.needs or solver.needs):
            raise ValueError(
                f"{type(policy if policy.needs else solver).__name__} takes lambda as damping of the "
                "curvature, but for moments of the gradient or of the inputs it is only an epsilon."
            )
        for rule in () if policy.relative or policy.needs else (rule for each in estimators for rule in each.rules()):
            rule.check_damping(policy.value)
        reported: set[str] = set()
        for part in self._controls():
            kind = type(part).__name__
            for name, required in settings.instance(f"{kind}.consults", part.consults, Mapping).items():
                if required and name not in reported:
                    raise ValueError(f"{kind} consults {name!r}, which no solver or step rule before it reports.")
            reported.update(type(part).reports)

    def _refuse_clashing_controls(self) -> None:
        for rule, other in permutations([type(rule) for rule in self.rules], 2):
            for shared in sorted(set(rule.sets) & set(other.sets)) if rule.sets_alone else ():
                raise ValueError(f"{rule.__name__} cannot work with {other.__name__}: both set {shared}.")
