"""What policies, solvers and step rules are given."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kfac_family.core import settings, vectors
from kfac_family.core.part import Need, Part
from kfac_family.core.vectors import Vector
from kfac_family.curvature.estimation.block import Block
from kfac_family.curvature.estimation.preconditioner import Preconditioner
from kfac_family.curvature.exact.jacobians import DenseJacobian
from kfac_family.curvature.exact.operators import MAX_STORED_BYTES, GaussNewtonOperator
from kfac_family.objective.batch import Batch
from kfac_family.objective.groups import l2_of
from kfac_family.objective.model import WrappedModel
from kfac_family.objective.objective import Group, Objective


class _StepOperator(GaussNewtonOperator):
    exact = False

    def _read_weights(self) -> dict[str, tuple[int, int]]:
        return {}  # the step puts the weights back before each product, whatever a replay wrote to them


class Step(Objective):
    """The batch's objective and its curvature, with the result of each stage of the step so far."""

    damping: Tensor  # lambda, in the units of the curvature
    signal: Vector  # the solver's right-hand side: the gradient, or its average
    direction: Vector  # the solver's answer; it points uphill
    update: Vector | None = None  # what will be added to the weights; None gives up the step

    def __init__(
        self,
        index: int,
        model: WrappedModel,
        groups: Sequence[Group],
        loss: Any,
        batch: Batch | None,
        curvature: Batch | None,
        preconditioner: Preconditioner | None,
        remaining_loss: Tensor | None,
    ) -> None:
        super().__init__(model, groups, loss, batch)
        self.index, self.preconditioner, self._curvature = index, preconditioner, curvature
        self.remaining_loss = remaining_loss  # of this batch, if a part needs STATISTICS and they were taken
        self._descents: list[tuple[Vector, Vector]] = []  # the latest two
        self.start_over()

    def start_over(self) -> None:
        """Forget what the solver and the rules have proposed."""
        self.signal, self.update = self.gradient, None
        self.diagnostics: dict[str, Any] = {}
        self._reports: dict[str, Any] = {}

    @property
    def blocks(self) -> list[Block]:
        """The estimator's blocks that have a gradient and statistics, in the order of the forward pass."""
        blocks = self.preconditioner.blocks.in_forward_order() if self.preconditioner else []
        return [block for block in blocks if block.factorised and block.covers_any(self.parameters)]

    def to_matrices(self, vector: Vector) -> list[Tensor]:
        """A vector as one matrix (groups, outputs, inputs) for each of `blocks`."""
        return [block.layout.gather(vector) for block in self.blocks]

    def from_matrices(self, matrices: Sequence[Tensor]) -> Vector:
        """The inverse of `to_matrices`. What is in none of `blocks` is zero."""
        vector = {name: self.like.new_zeros(each.shape) for name, each in self.parameters.items()}
        for block, matrix in zip(self.blocks, matrices, strict=True):
            layout = block.layout
            if (shape := (layout.groups, layout.outputs, layout.inputs))[-max(matrix.ndim, 2) :] != matrix.shape:
                raise ValueError(f"The block of {layout.names[0]} has shape {shape}, not {tuple(matrix.shape)}.")
            layout.scatter(matrix.contiguous().view(shape), vector)
        return vector

    def precondition(self, vector: Vector) -> Vector:
        """The estimator's inverse times a vector, or without an estimator the vector itself."""
        return vector if self.preconditioner is None else self.preconditioner.solve(vector)

    def checked(self, vector: Any, part: Part) -> Vector:
        """Raise unless what a part returned is a vector. Its entries are looked at only in the first step."""
        fits = isinstance(vector, dict) and vector.keys() >= self.parameters.keys()
        if fits and not self.index:
            fits = all(getattr(vector[name], "shape", None) == each.shape for name, each in self.parameters.items())
        if not fits:
            raise ValueError(
                f"{type(part).__name__} must return a dict with the names and shapes of step.gradient, "
                f"not {settings.sketch(vector)}."
            )
        return vector  # type: ignore[no-any-return]

    def report(self, part: Part, name: str, value: Any) -> None:
        """Tell later parts something that `part` declares in its `reports`."""
        if name not in type(part).reports:
            raise ValueError(f"{type(part).__name__} reports {name!r}, which is not among its declared `reports`.")
        self._reports[name] = value

    def reports_for(self, part: Part) -> dict[str, Any]:
        """What earlier parts have reported in this step, of what `part` declares that it `consults`."""
        return {name: self._reports[name] for name in part.consults if name in self._reports}

    def count(self, name: str, events: Tensor) -> None:
        """Add the true entries of `events` to a diagnostic. They are summed only if somebody reads them."""
        self.diagnostics.setdefault(name, []).append(events)

    def scaled_by(self, scale: Tensor | float) -> None:
        """Report that a rule has multiplied the update."""
        self.diagnostics["step_scale"] = (
            self.diagnostics["step_scale"] * scale if "step_scale" in self.diagnostics else scale
        )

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
        self.undo()
        return self._plus_decay(self._operator.times(vector), vector)

    def curvature_between(self, spanning: Sequence[Vector]) -> Tensor:
        """The matrix of `u' B v` for that same matrix B, at half the cost of products."""
        self.undo()
        form = self._operator.between(spanning)
        for group, names in self.groups:
            if l2_of(group):
                flat = torch.stack([vectors.flatten({name: vector[name] for name in names}) for vector in spanning])
                form = form + l2_of(group) * flat @ flat.T
        return form

    def jacobian(self, max_bytes: int = MAX_STORED_BYTES) -> DenseJacobian:
        """The outputs' Jacobian on the data of `curvature_times`, without the L2 term. Every rank gets all of it.

        Each call makes it anew. It raises `MemoryError` first, if it and its whitened form would exceed `max_bytes`.
        """
        self.undo()
        return self._operator.jacobian(max_bytes)

    @cached_property
    def _operator(self) -> GaussNewtonOperator:
        if self._curvature is None or Need.CURVATURE not in self._curvature.needs:
            raise ValueError("A part that takes products or the Jacobian must declare `needs = kf.Need.CURVATURE`.")
        return _StepOperator(self._curvature, self.parameters)
