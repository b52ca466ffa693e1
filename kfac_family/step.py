"""What the parts share during one step."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kfac_family import vectors
from kfac_family.batch import Batch, Observer
from kfac_family.curvature.operators import GaussNewtonOperator
from kfac_family.groups import l2_of
from kfac_family.precision import off_mps
from kfac_family.subject import Subject
from kfac_family.tally import Tally
from kfac_family.vectors import Vector
from kfac_layers import Layout

Group = tuple[dict[str, Any], list[str]]


class _StepOperator(GaussNewtonOperator):
    exact = False

    def _read_weights(self) -> dict[str, tuple[int, int]]:
        return {}  # the step puts the weights back before each product, whatever a replay wrote to them


class Step:
    """One step on its way: `gradient` to `signal` to `direction` to `update`.

    Vectors cover the parameters that have a gradient. Parts replace them and never change them in place.
    """

    direction: Vector  # the solver's answer to `signal`; it points uphill
    update: Vector | None = None  # what will be added to the weights; None undoes the step
    damping: Tensor  # lambda, in the units of the curvature
    input_share: Tensor | float = 1.0  # of lambda, for the input side of a Kronecker product
    damped_exactly = False  # whether the solver added lambda to the exact curvature
    too_long = False  # whether a rule found the direction longer than the curvature can vouch for
    headroom: Tensor | None = None  # about how far the loss could still fall
    measured_headroom: Tensor | None = None  # the same for this batch alone, on a step that takes statistics
    promise: Tensor | None = None  # the fall that the direction's slope usually promises, in headrooms
    pace: Tensor | None = None  # p in headroom ~ steps^-p, on a step that takes statistics
    output_layers: frozenset[Layout] = frozenset()  # the blocks that feed no other
    layouts: dict[str, Layout]  # the block of each parameter, if there is an estimator

    def __init__(
        self,
        index: int,
        subject: Subject,
        groups: Sequence[Group],
        loss: Any,
        batch: Batch | None,
        curvature: Batch | None,
    ) -> None:
        self.index, self.subject, self.loss = index, subject, loss
        self._batch, self._curvature = batch, curvature
        self.like = subject.like() if batch is None else batch.like
        self.parameters = {name: p for name, p in subject.parameters.items() if p.grad is not None and p.requires_grad}
        self.groups = [(group, kept) for group, names in groups if (kept := [n for n in names if n in self.parameters])]
        self.loss_gradient = {name: self._working(p.grad) for name, p in self.parameters.items() if p.grad is not None}
        self.gradient = self._plus_decay(self.loss_gradient, self.parameters)  # of the loss and its L2 term
        self.signal = self.gradient
        self.precondition: Callable[[Vector], Vector] = lambda vector: vector  # the estimator's inverse
        self.diagnostics: dict[str, Any] = {}
        self.watched: tuple[Collection[str], Observer | None] = ((), None)  # what every replay also observes
        # The latest two of each: a search ends on its last trial or on the one before.
        self._descents: list[tuple[Vector, Vector]] = []
        self._changes: list[tuple[Vector, float]] = []
        self._origin: Vector | None = None
        self._placed: Vector | None = None
        self._trial: tuple[Vector, Tensor, Tally] | None = None

    @property
    def origin(self) -> Vector:
        """The weights at which the step began."""
        return self.parameters if self._origin is None else self._origin

    def count(self, name: str, events: Tensor) -> None:
        """Add the true entries of `events` to a diagnostic. They are summed only if somebody reads them."""
        self.diagnostics.setdefault(name, []).append(events)

    def scaled_by(self, scale: Tensor | float) -> None:
        """Report that a rule has multiplied the update."""
        self.diagnostics["step_scale"] = (
            self.diagnostics["step_scale"] * scale if "step_scale" in self.diagnostics else scale
        )

    def l2(self, name: str) -> float:
        """The coefficient of a parameter's L2 term in the objective."""
        return next((l2_of(group) for group, names in self.groups if name in names), 0.0)

    def by_group(self, vector: Vector) -> Iterator[tuple[dict[str, Any], Vector]]:
        return ((group, {name: vector[name] for name in names}) for group, names in self.groups)

    def times_rate(self, vector: Vector, factor: float = 1.0) -> Vector:
        """Multiply each parameter's entries by `factor` and by its group's learning rate."""
        result = dict(vector)
        for group, part in self.by_group(vector):
            result |= vectors.scaled(part, factor * float(group["lr"]))
        return result

    def descent(self, direction: Vector) -> Vector:
        """Minus the learning rate times a direction. It is remembered, so that its replay can be too."""
        for known, update in self._descents:
            if known is direction:
                return update
        self._descents = [*self._descents[-1:], (direction, self.times_rate(direction, -1.0))]
        return self._descents[-1][1]

    def curvature_times(self, vector: Vector) -> Vector:
        """The Gauss-Newton matrix of the objective, its L2 term included, times a vector."""
        self._place(None)
        return self._plus_decay(self._operator.times(vector), vector)

    def curvature_between(self, spanning: Sequence[Vector]) -> Tensor:
        """The matrix of `u' B v` for that same matrix B, at half the cost of products."""
        self._place(None)
        form = self._operator.between(spanning)
        for group, names in self.groups:
            if l2_of(group):
                flat = torch.stack([vectors.flatten({name: vector[name] for name in names}) for vector in spanning])
                form = form + l2_of(group) * flat @ flat.T
        return form

    def objective(self) -> float:
        """The loss and its L2 term, where the step began."""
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

    def observed_after(self, update: Vector) -> Tally:
        """What the `watched` observer saw with the update applied."""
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

    def commit(self) -> None:
        """Move the weights by the update, and apply decoupled weight decay."""
        if self.update is None:
            return self.undo()
        weights = list(self.parameters.values())
        if self._origin is None:
            torch._foreach_add_(weights, [self.update[name] for name in self.parameters])
        else:
            self._place(self.update)
            torch.autograd.graph.increment_version(weights)
        for group, part in self.by_group(self.parameters):
            if group["decoupled_weight_decay"] and group["weight_decay"]:
                torch._foreach_mul_(list(part.values()), 1 - float(group["lr"]) * group["weight_decay"])
        return None

    def undo(self) -> None:
        self._place(None)

    @cached_property
    def _operator(self) -> GaussNewtonOperator:
        assert self._curvature is not None, "A part that takes Gauss-Newton products must declare Need.CURVATURE."
        return _StepOperator(self._curvature, self.parameters)

    def _try(self, update: Vector) -> tuple[Tensor, Tally]:
        assert self._batch is not None, "A part that evaluates the loss again must declare Need.REPLAY."
        if self._trial is None or self._trial[0] is not update:
            self._place(update)
            loss, tally = self._batch.replay(*self.watched)
            self._trial = (update, torch.as_tensor(loss, device=self.like.device).reshape(()), tally)
        return self._trial[1:]

    def _place(self, update: Vector | None) -> None:
        """Set the weights to where the step began, plus an update."""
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
