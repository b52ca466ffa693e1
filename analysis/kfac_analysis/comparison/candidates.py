"""The methods under comparison, each brought to a state in which it can be measured."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import kfac_family as kf
from kfac_analysis.checks import count
from kfac_analysis.comparison.inverse import Inverse
from kfac_analysis.comparison.site import Closure, Site
from kfac_analysis.errors import InputError
from kfac_analysis.training.methods import builder_of
from kfac_analysis.training.naming import keywords_of
from kfac_layers import signature

type Method = str | Callable[..., Optimizer] | Optimizer
type Methods = Method | Iterable[Method] | Mapping[str, Method]


@dataclass(frozen=True)
class Protocol:
    """How a method that has not trained yet gets its statistics: by real steps, each of which is undone."""

    steps: int
    batches: Sequence[Closure]  # one for each step, in turn; if there are none, the site's whole batch
    seed: int

    def __post_init__(self) -> None:
        count("steps", self.steps, 2)  # EKFAC and SOAP spend the first on their basis
        count("seed", self.seed, 0)


@dataclass(frozen=True)
class Candidate:
    name: str
    optimizer: Optimizer
    inverse: Inverse | None  # its preconditioner, if it has one
    linear: bool = False  # whether that is a matrix

    @property
    def damping(self) -> kf.Damping | None:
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
        if not isinstance(method, Optimizer) and not callable(
            builder_of(method) if isinstance(method, str) else method
        ):
            raise TypeError(f"A method is a name, an optimizer, or a function of the model, not {method!r}.")
    return named


def own_damping(optimizer: Optimizer) -> kf.Damping | None:
    """Lambda now; None unless it is added to an estimate of the loss's curvature."""
    if not isinstance(optimizer, kf.SecondOrder):
        return None
    policy, preconditioner = optimizer.recipe.damping, optimizer.preconditioner
    unit = optimizer.recipe.damping_unit
    if (preconditioner is not None and not preconditioner.measures_curvature) or (policy.relative and unit is None):
        return None
    group = optimizer.param_groups[0]
    value = policy.value * (float(unit) if policy.relative and unit is not None else 1.0)
    l2 = 0.0 if group["decoupled_weight_decay"] else float(group["weight_decay"])
    return kf.Damping(group["params"][0].new_tensor(value, dtype=torch.float64), l2, float(policy.input_share))


def ready(optimizer: Optimizer, site: Site, protocol: Protocol) -> Optimizer:
    """An optimizer that has trained, as it is; otherwise a copy that has followed the protocol."""
    if optimizer.recipe.steps if isinstance(optimizer, kf.SecondOrder) else optimizer.state:
        return optimizer
    return rehearsed(copied_optimizer(optimizer, site), site, protocol)


def prepare(name: str, method: Method, site: Site, damping: float, protocol: Protocol) -> Candidate:
    """A method that is built here gets the common `damping`, unless its own is only an epsilon."""
    if isinstance(method, Optimizer):
        optimizer = method
    else:
        optimizer = _built(method, site, protocol) if isinstance(method, str) else method(site.model)
        if isinstance(optimizer, kf.SecondOrder) and (
            optimizer.preconditioner is None or optimizer.preconditioner.measures_curvature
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
    return Candidate(name, optimizer, inverse, all(block.is_linear() for block, _ in inverse.blocks))


def _built(name: str, site: Site, protocol: Protocol) -> Optimizer:
    builder = builder_of(name)
    keywords, takes_any = keywords_of(builder)
    seed = {"seed": protocol.seed} if takes_any or "seed" in keywords else {}
    takes_parameters = next(iter(signature(builder).parameters), "") == "params"
    return builder(site.model.parameters() if takes_parameters else site.model, **seed)


def rehearsed(optimizer: Optimizer, site: Site, protocol: Protocol) -> Optimizer:
    solvers: list[kf.Part] = []
    if isinstance(optimizer, kf.SecondOrder):
        if optimizer.preconditioner is None:
            return optimizer
        solvers = optimizer.recipe.solver.parts()
    as_built = deepcopy([vars(part) for part in solvers])
    for chunks in islice(cycle([[closure] for closure in protocol.batches] or [site.chunks]), protocol.steps):
        with kf.undoing(site.model):
            take_step(optimizer, site, chunks)
        # An iterative solver that was warm-started on its own answer would look exact. Its other state stays.
        for part, first in zip(solvers, as_built, strict=True):
            for name in [name for name, value in vars(part).items() if _is_vector(value, site)]:
                delattr(part, name)
                vars(part).update({name: copy(first[name])} if name in first else {})
    return optimizer


def _is_vector(value: object, site: Site) -> bool:
    if isinstance(value, dict):
        return all(getattr(value.get(name), "shape", None) == each.shape for name, each in site.parameters.items())
    return isinstance(value, Tensor) and value.shape == (site.size,)


def with_exact_statistics(candidate: Candidate, site: Site) -> Inverse | None:
    """A Fisher method's own rules and damping, on statistics that are neither sampled nor stale."""
    if candidate.inverse is None or (damping := candidate.damping) is None:
        return None
    blocks = candidate.inverse.preconditioner.blocks
    estimators = {}
    for index, estimator in enumerate(deepcopy(blocks.estimators)):
        if (source := estimator.source.without_sampling()) is None:
            return None
        estimator.source, estimator.subsample, estimator.decay = source, 1, 0.0
        if any(blocks.assigned[name] == index for name in site.parameters):
            estimators[blocks.patterns[index]] = estimator
    twin = kf.Preconditioner(site.model, estimators)
    twin.blocks.copy_widths(blocks)
    for _ in range(2):  # EKFAC measures its scales in the basis of the time before
        twin.update(site.chunks)
        twin.blocks.copy_counts(blocks)
        twin.invert(float(damping.value), float(damping.input_share), damping.l2)
    return Inverse(twin, site)


def copied_optimizer(optimizer: Optimizer, site: Site) -> Optimizer:
    shared: list[object] = [*site.model.parameters(), *(p for group in optimizer.param_groups for p in group["params"])]
    shared += [optimizer.wrapped] if isinstance(optimizer, kf.SecondOrder) else [site.model]
    memo = {id(item): item for item in shared}
    twin = deepcopy(optimizer, memo)
    # Copying an optimizer drops its hooks, as it should here, but also the attributes that a subclass has added.
    for name in vars(optimizer).keys() - vars(twin).keys() - {"step"}:
        setattr(twin, name, deepcopy(getattr(optimizer, name), memo))
    return twin


def take_step(optimizer: Optimizer, site: Site, chunks: list[Closure]) -> None:
    def closure() -> Any:
        loss, gradients = kf.loss_and_gradient(site.model, chunks)
        for name, parameter in site.parameters.items():
            parameter.grad = gradients.get(name)
        return loss

    if isinstance(optimizer, kf.SecondOrder):
        optimizer.step(chunks)
    else:
        optimizer.step(closure)
