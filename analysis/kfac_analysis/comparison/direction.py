"""What a method really makes of a gradient: its solver's answer, turned by any step rule that turns it."""

from contextlib import suppress
from copy import deepcopy
from time import perf_counter
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kfac_family as kf
from kfac_analysis.comparison.candidates import Candidate, copied_optimizer, take_step
from kfac_analysis.comparison.inverse import copied
from kfac_analysis.comparison.krylov import agree, is_linear, noise
from kfac_analysis.comparison.site import Site, Tensors

MAX_SECONDS = 60.0  # for the solves that make a matrix dense


class Direction(NamedTuple):
    vector: Tensor  # for the site's gradient, before momentum and step control
    preconditioned: bool = False  # whether the method only applies its preconditioner
    matrix: Tensor | None = None  # of a method that does more, if that is linear and affordable


def only_preconditions(optimizer: torch.optim.Optimizer) -> bool:
    """Whether that can be seen without a step: the solver just passes its signal on, and all rules are step control."""
    if isinstance(optimizer, kf.SecondOrder) and all(rule.only_controls() for rule in optimizer.recipe.rules):
        signal, answer = object(), object()
        step: Any = SimpleNamespace(signal=signal, precondition={signal: answer}.get)
        with suppress(Exception):  # from a solver that looks at anything else
            return deepcopy(optimizer.recipe.solver).solve(step) is answer
    return False


def direction(candidate: Candidate, site: Site) -> Direction:
    """For an optimizer of another library, minus its step."""
    if candidate.inverse and only_preconditions(candidate.optimizer):
        return Direction(candidate.inverse.apply(site.gradient), True)
    optimizer, before = copied_optimizer(candidate.optimizer, site), kf.flatten(site.parameters).detach().double()
    if isinstance(optimizer, kf.SecondOrder):
        optimizer.recipe.rules.insert(0, _Examiner(candidate, site))
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] or 1.0
    with kf.undoing(site.model):
        try:
            take_step(optimizer, site, site.chunks)
        except _Examined as examined:
            return Direction(*examined.args)
        return Direction(before - kf.flatten(site.parameters).detach())


class _Examined(Exception):
    """Ends the step. Its arguments are those of `Direction`."""


class _Examiner(kf.StepRule):
    """Inside a real step, tries the method's solver and step rules on one vector after another."""

    def __init__(self, candidate: Candidate, site: Site) -> None:
        self.candidate, self.site, self.tolerance = candidate, site, torch.finfo(site.dtype).eps ** 0.4
        self.turning: set[int] = set()  # the places of the rules that were seen to turn a vector

    def shape_signal(self, step: kf.Step) -> None:
        site, inverse, optimizer = self.site, self.candidate.inverse, self.candidate.optimizer
        assert isinstance(optimizer, kf.SecondOrder)
        recipe, gradient = optimizer.recipe, site.gradient
        tried = {place for place, rule in enumerate(recipe.rules) if not rule.only_controls()}

        def answer(flat: Tensor) -> Tensor:
            return self._answer(step, recipe, tried, flat)

        trials = gradient, noise(gradient, site.size) * gradient.norm() / site.size**0.5
        real = answer(gradient)
        # The step has taken in this batch, but a matrix is that of the statistics as they were.
        step.preconditioner = optimizer.preconditioner and copied(optimizer.preconditioner)
        if self.candidate.damping is not None:
            step.damping = self.candidate.damping.value.to(step.damping)
        if inverse and all(
            agree(answer(each), self._flat(step.precondition(self._named(step, each))), self.tolerance)
            for each in trials
        ):
            raise _Examined(inverse.apply(gradient), True)
        if is_linear(answer, *trials, self.tolerance):
            tried, columns, start = self.turning, [], perf_counter()
            for unit in torch.eye(site.size, dtype=torch.bool, device=gradient.device):
                columns.append(answer(unit))
                if (spent := perf_counter() - start) > 1 and spent * site.size > MAX_SECONDS * len(columns):
                    raise _Examined(real)
            raise _Examined(answer(gradient), False, torch.stack(columns, 1))
        raise _Examined(real)

    def _answer(self, step: kf.Step, recipe: kf.Recipe, tried: set[int], flat: Tensor) -> Tensor:
        """Each trial gets copies of the parts. A rule that is not tried still runs if others may need its reports."""
        rules = {place: deepcopy(rule) for place, rule in enumerate(recipe.rules) if place in tried or rule.reports}

        def followed(place: int, old: Tensors, new: Tensors | None) -> Tensors:
            if place not in tried or new is None:
                return old
            u, v = self._flat(old), self._flat(new)
            if u.any() and not agree(u * (u @ v).abs() / (u @ u), v, self.tolerance):
                self.turning.add(place)
            return new if place in self.turning else old  # even a rule that turns will only scale its eigenvectors

        step.gradient = step.loss_gradient = self._named(step, flat)
        step.start_over()
        for place, rule in rules.items():
            signal, step.signal = step.signal, dict(step.signal)
            step.signal = followed(place, signal, rule.shape_signal(step) or step.signal)
        step.direction = step.checked(deepcopy(recipe.solver).solve(step), recipe.solver)
        step.update = plain = step.descent(step.direction)
        for place, rule in rules.items():
            step.update = followed(place, step.update, rule.shape_update(step, dict(step.update)))
        if step.update is plain:
            return self._flat(step.direction)
        groups = step.by_group(step.update)
        return self._flat({name: -each / float(group["lr"]) for group, part in groups for name, each in part.items()})

    def _named(self, step: kf.Step, flat: Tensor) -> Tensors:
        given = kf.unflatten(flat.to(step.like.dtype, copy=True), self.site.parameters)
        return {name: given.get(name, torch.zeros_like(each)) for name, each in step.gradient.items()}

    def _flat(self, vector: Tensors) -> Tensor:
        parameters = self.site.parameters.items()
        return kf.flatten({name: vector.get(name, torch.zeros_like(each)).double() for name, each in parameters})
