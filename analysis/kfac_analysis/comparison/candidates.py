"""The methods under comparison, each brought to a state in which it can be measured."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

import kfac_family as kf
from kfac_analysis.checks import checking
from kfac_analysis.comparison.inverse import Inverse
from kfac_analysis.comparison.site import Site
from kfac_analysis.errors import InputError
from kfac_analysis.training.methods import METHODS
from kfac_family.core import settings, vectors
from kfac_family.core.vectors import Vector
from kfac_family.objective.batch import Batch, Closure
from kfac_family.objective.groups import l2_of
from kfac_family.objective.model import WrappedModel

Method = str | Callable[..., Optimizer] | Optimizer
Methods = Method | Iterable[Method] | Mapping[str, Method]


@dataclass(frozen=True)
class Protocol:
    """How a method that has not trained yet gets its statistics: by real steps, each of which is undone."""

    steps: int
    batches: Sequence[Closure]  # one for each step, in turn; if there are none, the site's whole batch
    seed: int

    @checking()
    def __post_init__(self) -> None:
        settings.count("steps", self.steps, 2)  # EKFAC and SOAP spend the first on their basis
        settings.count("seed", self.seed, 0)


class OwnDamping(NamedTuple):
    value: float
    l2: float  # of the first parameter group
    input_share: float

    @property
    def total(self) -> float:
        return self.value + self.l2


@dataclass(frozen=True)
class Candidate:
    name: str
    optimizer: Optimizer
    inverse: Inverse | None  # None if it has no preconditioner

    @property
    def damping(self) -> OwnDamping | None:
        return own_damping(self.optimizer)


def labelled(methods: Methods) -> dict[str, Method]:
    """Each method under a name of its own."""
    if isinstance(methods, Mapping):
        named = {str(name): method for name, method in methods.items()}
    else:
        named = {}
        for method in [methods] if isinstance(methods, str) or not isinstance(methods, Iterable) else methods:
            kind = getattr(method, "func", method)
            name = stem = method if isinstance(method, str) else getattr(kind, "__qualname__", type(kind).__name__)
            while name in named:
                name = f"{stem} ({sum(known.startswith(stem) for known in named) + 1})"
            named[name] = method
    for method in named.values():
        if not isinstance(method, Optimizer) and not callable(METHODS[method] if isinstance(method, str) else method):
            raise TypeError(f"A method is a name, an optimizer, or a function of the model, not {method!r}.")
    return named


def own_damping(optimizer: Optimizer) -> OwnDamping | None:
    """Lambda now; None unless it is added to an estimate of the loss's curvature."""
    if not isinstance(optimizer, kf.SecondOrder):
        return None
    policy, preconditioner = optimizer.recipe.damping, optimizer.preconditioner
    unit = optimizer.recipe.damping_unit
    if (preconditioner is not None and not preconditioner.records) or (policy.relative and unit is None):
        return None
    l2 = l2_of(optimizer.param_groups[0])
    value = policy.value * (float(unit) if policy.relative and unit is not None else 1.0)
    return OwnDamping(value, l2, float(policy.input_share))


def ready(optimizer: Optimizer, site: Site, protocol: Protocol) -> Optimizer:
    """An optimizer that has trained, as it is; otherwise a copy that has followed the protocol."""
    if optimizer.recipe.steps if isinstance(optimizer, kf.SecondOrder) else optimizer.state:
        return optimizer
    return rehearsed(_copied(optimizer, site), site, protocol)


def prepare(name: str, method: Method, site: Site, damping: float, protocol: Protocol) -> Candidate:
    """A method that is built here gets the common `damping`, unless its own is only an epsilon."""
    if isinstance(method, Optimizer):
        optimizer = method
    else:
        optimizer = METHODS[method](site.model, seed=protocol.seed) if isinstance(method, str) else method(site.model)
        if isinstance(optimizer, kf.SecondOrder) and (
            optimizer.preconditioner is None or optimizer.preconditioner.records
        ):
            optimizer.recipe.damping = kf.Constant(damping)
        rehearsed(optimizer, site, protocol)
    if not isinstance(optimizer, kf.SecondOrder) or optimizer.preconditioner is None:
        return Candidate(name, optimizer, None)
    inverse = Inverse(optimizer.preconditioner, site)
    if missing := inverse.uncovered():
        raise InputError(
            f"{name} has no estimate yet for {missing[0]}. It needs more steps, with a gradient that is not zero there."
        )
    return Candidate(name, optimizer, inverse)


def rehearsed(optimizer: Optimizer, site: Site, protocol: Protocol) -> Optimizer:
    batches = [[closure] for closure in protocol.batches] or [site.chunks]
    if not isinstance(optimizer, kf.SecondOrder):
        _steps_in_place(optimizer, site, batches, protocol.steps)
    elif optimizer.preconditioner is not None:
        # An iterative solver that was warm-started on its own answer would look exact.
        solver, optimizer.recipe.solver = optimizer.recipe.solver, kf.Direct()
        _steps_in_place(optimizer, site, batches, protocol.steps)
        optimizer.recipe.solver = solver
    return optimizer


def with_exact_statistics(candidate: Candidate, site: Site) -> Inverse | None:
    """A Fisher method's own rules and damping, on statistics that are neither sampled nor stale."""
    if candidate.inverse is None or (damping := candidate.damping) is None:
        return None
    blocks = candidate.inverse.preconditioner.blocks
    estimators = {}
    for index, estimator in enumerate(deepcopy(blocks.estimators)):
        if not isinstance(source := estimator.source, kf.Fisher):
            return None
        source.fisher = "exact" if source.fisher == "sampled" else source.fisher
        estimator.statistics = estimator.inverses = kf.Interval()
        estimator.subsample, estimator.decay = 1, 0.0
        if any(blocks.assigned[name] == index for name in site.parameters):
            estimators[blocks.patterns[index]] = estimator
    parameters = list(site.parameters.values())
    policy = kf.Constant(damping.value)
    policy.input_share = damping.input_share
    twin = kf.SecondOrder(site.model, estimators, lr=0, damping=policy, weight_decay=damping.l2, params=parameters)
    _steps_in_place(twin, site, [site.chunks], 2)  # EKFAC measures its scales in the basis of the step before
    assert twin.preconditioner is not None
    return Inverse(twin.preconditioner, site)


def direction(candidate: Candidate, site: Site) -> Tensor:
    """The method's answer to the site's gradient, before momentum and step control; for others, minus their step."""
    optimizer = candidate.optimizer
    if isinstance(optimizer, kf.SecondOrder) and type(optimizer.recipe.solver) is kf.Direct and candidate.inverse:
        return candidate.inverse.apply(site.gradient)
    optimizer, before = _copied(optimizer, site), vectors.flatten(site.parameters).detach().double()
    spy = _Spy()
    if isinstance(optimizer, kf.SecondOrder):
        optimizer.recipe.rules = [spy]
    with site.undoing():
        _step(optimizer, site, site.chunks)
        moved = before - vectors.flatten(site.parameters).detach()
    return vectors.flatten(vectors.recalled(spy.direction, site.parameters)).double() if spy.direction else moved


class _Spy(kf.StepRule):
    """Notes the solver's answer to the loss's gradient, and gives up the step."""

    def __init__(self) -> None:
        self.direction: Vector = {}

    def shape_signal(self, step: kf.Step) -> None:
        step.signal = step.loss_gradient

    def shape_update(self, step: kf.Step, update: Vector) -> None:
        self.direction = step.direction


def _copied(optimizer: Optimizer, site: Site) -> Optimizer:
    shared: list[object] = [*site.model.parameters(), *(p for group in optimizer.param_groups for p in group["params"])]
    shared += [optimizer.wrapped] if isinstance(optimizer, kf.SecondOrder) else [site.model]
    memo = {id(item): item for item in shared}
    copy = deepcopy(optimizer, memo)
    # Copying an optimizer drops its hooks, as it should here, but also the attributes that a subclass has added.
    for name in vars(optimizer).keys() - vars(copy).keys() - {"step"}:
        setattr(copy, name, deepcopy(getattr(optimizer, name), memo))
    return copy


def _steps_in_place(optimizer: Optimizer, site: Site, batches: Sequence[list[Closure]], steps: int) -> None:
    for chunks in islice(cycle(batches), steps):
        with site.undoing():
            _step(optimizer, site, chunks)


def _step(optimizer: Optimizer, site: Site, chunks: list[Closure]) -> None:
    if isinstance(optimizer, kf.SecondOrder):
        optimizer.step(chunks)
        return
    wrapped = WrappedModel(site.model)
    wrapped.include(site.parameters.values())
    optimizer.step(lambda: Batch(wrapped, chunks).differentiate((), lambda evaluation, accumulator: None))
