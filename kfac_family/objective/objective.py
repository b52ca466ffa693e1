"""One batch's loss and its L2 term, as a function of the weights."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kfac_family.core import vectors
from kfac_family.core.accumulator import Accumulator
from kfac_family.core.precision import off_mps
from kfac_family.core.vectors import Vector
from kfac_family.objective.batch import Batch, Observer
from kfac_family.objective.groups import l2_of
from kfac_family.objective.model import WrappedModel

type Group = tuple[dict[str, Any], list[str]]


class Objective:
    """The value and gradient at the present weights, and replays of the same batch at others.

    Vectors are dicts over the parameters that have a gradient. They are replaced, and never changed in place.
    """

    def __init__(self, model: WrappedModel, groups: Sequence[Group], loss: Any, batch: Batch | None) -> None:
        self.loss, self._batch = loss, batch
        self.like = model.like() if batch is None else batch.like
        self.parameters = {name: p for name, p in model.parameters.items() if p.grad is not None and p.requires_grad}
        self.groups = [(group, kept) for group, names in groups if (kept := [n for n in names if n in self.parameters])]
        self.loss_gradient = {name: self._working(p.grad) for name, p in self.parameters.items() if p.grad is not None}
        self.gradient = self._plus_decay(self.loss_gradient, self.parameters)  # of the loss and its L2 term
        self._watched: tuple[Collection[str], Observer | None] = ((), None)
        self._changes: list[tuple[Vector, float]] = []  # the latest two: a search ends on one of its last two trials
        self._origin: Vector | None = None
        self._placed: Vector | None = None
        self._trial: tuple[Vector, Tensor, Accumulator] | None = None

    @property
    def origin(self) -> Vector:
        """The weights at which the gradient was taken."""
        return self.parameters if self._origin is None else self._origin

    def l2(self, name: str) -> float:
        """The coefficient of a parameter's L2 term."""
        return next((l2_of(group) for group, names in self.groups if name in names), 0.0)

    def by_group(self, vector: Vector) -> Iterator[tuple[dict[str, Any], Vector]]:
        """Each parameter group, with its part of the vector."""
        return ((group, {name: vector[name] for name in names}) for group, names in self.groups)

    def watch_replays(self, names: Collection[str], observe: Observer) -> None:
        """Have every replay record these parameters, so that a line search and a secant pair can share one."""
        self._watched = names, observe

    def objective(self) -> float:
        """The loss and its L2 term, at `origin`."""
        total = float(self.loss)
        for group, part in self.by_group(self.origin):
            if l2_of(group):
                total += l2_of(group) / 2 * float(vectors.magnitude([self._working(each) for each in part.values()]))
        return total

    def change(self, update: Vector) -> float:
        """By how much the objective on this batch would change with an update. The answer is remembered."""
        for tried, known in self._changes:
            if tried is update:
                return known
        change = off_mps(self._try(update)[0]).double() - off_mps(self.loss)
        for group, part in self.by_group(update):
            if l2_of(group):
                origin = {name: self._working(self.origin[name]) for name in part}
                change = change + l2_of(group) * off_mps(vectors.dot(part, origin) + vectors.dot(part, part) / 2)
        self._changes = [*self._changes[-1:], (update, float(change.nan_to_num(torch.inf, torch.inf)))]
        return self._changes[-1][1]

    def observed_after(self, update: Vector) -> Accumulator:
        """What the observer of `watch_replays` saw with the update applied."""
        return self._try(update)[1]

    def replay_fault(self) -> str | None:
        """What is wrong with the closure, if its replays are not the loss as a function of the weights."""
        if self._batch is None or self._trial is None:
            return None
        loss = float(self.loss)
        epsilon = max(torch.finfo(each.dtype).eps for each in (self._trial[1], *self.parameters.values()))
        rounding = epsilon**0.5 * (abs(loss) + epsilon**0.5)
        self._place(None)
        again = float(self._batch.replay()[0])
        if abs(again - loss) > rounding:
            return (
                f"the closure gave {loss:.6g} and then {again:.6g} at the same weights. It must not keep state, "
                "such as a hidden state or the next batch: take those outside it."
            )
        return None

    def commit(self, update: Vector | None, residuals: Vector) -> None:
        """Move the weights by the update, if there is one, and apply decoupled weight decay.

        `residuals` carries from one call to the next what weights of 16 bits were too coarse to take.
        """
        if update is None:
            self.undo()
            return
        coarse = {name: each for name, each in self.parameters.items() if each.itemsize < 4}
        exact = {name: _unrounded(self.origin[name], residuals.get(name)).add_(update[name]) for name in coarse}
        weights = list(self.parameters.values())
        if self._origin is None:
            torch._foreach_add_(weights, [update[name] for name in self.parameters])
        else:
            self._place(update)
            torch.autograd.graph.increment_version(weights)
        for group, part in self.by_group(self.parameters | exact):
            if group["decoupled_weight_decay"] and group["weight_decay"]:
                torch._foreach_mul_(list(part.values()), 1 - float(group["lr"]) * group["weight_decay"])
        for name, weight in coarse.items():
            residuals[name] = exact[name].sub_(weight.copy_(exact[name]))

    def undo(self) -> None:
        """Put the weights back at `origin`."""
        self._place(None)

    def _try(self, update: Vector) -> tuple[Tensor, Accumulator]:
        if self._batch is None or not self._batch.needs:
            raise ValueError("A part that evaluates the loss again must declare `needs = kf.Need.REPLAY`.")
        if self._trial is None or self._trial[0] is not update:
            self._place(update)
            loss, accumulator = self._batch.replay(*self._watched)
            self._trial = (update, torch.as_tensor(loss, device=self.like.device).reshape(()), accumulator)
        return self._trial[1:]

    def _place(self, update: Vector | None) -> None:
        """Set the weights to `origin`, plus an update."""
        if update is self._placed:
            return
        # Through .data, so that a retained graph is valid again once the weights are back.
        weights = [parameter.data for parameter in self.parameters.values()]
        if self._origin is None:
            self._origin = {name: weight.clone() for name, weight in zip(self.parameters, weights, strict=True)}
        else:
            torch._foreach_copy_(weights, list(self._origin.values()))
        self._placed = update
        if update is not None:
            torch._foreach_add_(weights, [update[name] for name in self.parameters])

    def _working(self, tensor: Tensor) -> Tensor:
        return vectors.cast(tensor.to_dense() if tensor.is_sparse else tensor, self.like.dtype)

    def _plus_decay(self, vector: Vector, weights: Vector) -> Vector:
        result = dict(vector)
        for group, part in self.by_group(vector):
            if l2_of(group):
                result |= vectors.added(part, weights, l2_of(group))
        return result


def _unrounded(weight: Tensor, residual: Tensor | None) -> Tensor:
    """A residual counts only if it rounds away. If not, the weight has been set since, as by pruning or loading."""
    if residual is None:
        return weight.float()
    exact = weight + residual
    return torch.where(exact.to(weight.dtype) == weight, exact, weight)
