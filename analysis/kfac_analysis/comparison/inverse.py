"""An optimizer's approximate inverse, read through the code that trains."""

from copy import deepcopy
from functools import cached_property
from math import nan

import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

import kfac_family as kf
from kfac_analysis.comparison.krylov import MAX_STEPS, is_linear, lanczos, noise
from kfac_analysis.comparison.layers import INPUTS, OUTPUTS
from kfac_analysis.comparison.site import Site, Tensors

CG_TOLERANCE, CG_STEPS = 1e-8, 5000


def copied(preconditioner: kf.Preconditioner) -> kf.Preconditioner:
    shared = (preconditioner.model, *preconditioner.model.parameters.values())
    return deepcopy(preconditioner, {id(each): each for each in shared})


def in_float64(preconditioner: kf.Preconditioner) -> kf.Preconditioner:
    """A copy with the same stored numbers. In float32, `apply` rounds away the directions of large curvature."""
    copy = copied(preconditioner)
    for block in copy.blocks:
        block.rule.load(block.rule.state(), lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)
    return copy


def _rotated(matrix: Tensor, bases: Tensors, back: bool = False) -> Tensor:
    """V_g' M V_a, or V_g M V_a' to go back."""
    bases = {side: (basis.mT if back else basis).to(matrix.dtype) for side, basis in bases.items()}
    matrix = bases[OUTPUTS].mT @ matrix if OUTPUTS in bases else matrix
    return matrix @ bases[INPUTS] if INPUTS in bases else matrix


class BlockInverse:
    """One block's `rule.apply`, as a matrix P."""

    def __init__(self, rule: kf.Rule, device: torch.device) -> None:
        self.rule, layout = rule, rule.layout
        self.ones = torch.ones(layout.groups, layout.outputs, layout.inputs, dtype=torch.float64, device=device)
        self._trial = noise(self.ones, self.ones.numel())

    def is_linear(self) -> bool:
        return is_linear(self._apply_flat, self._trial, noise(self.ones, self.ones.numel(), 1), 1e-4)

    @cached_property
    def _diagonalised(self) -> tuple[Tensors, Tensor] | None:
        """Bases V and scales S with P^-1 M = V_g [(V_g' M V_a) / S] V_a', if `apply` bears that out."""
        rule, bases, trial = self.rule, self.rule.eigenbases(), self._trial.view_as(self.ones)
        duals = {side: torch.linalg.inv(basis).mT for side, basis in bases.items()}  # float32 is not quite orthogonal
        scales = _rotated(rule.apply(_rotated(self.ones, duals, back=True)), duals)
        applied, modelled = rule.apply(trial.clone()), _rotated(_rotated(trial, bases) * scales, bases, back=True)
        return (duals, scales) if (applied - modelled).norm() <= 1e-4 * applied.norm() else None

    def extremes(self) -> tuple[float, float]:
        """The smallest and largest eigenvalue. For a rule of unknown form they are Lanczos's, from the inside."""
        if self._diagonalised is not None:
            low, high = self._diagonalised[1].aminmax()
            return float(low), float(high)
        *_, ritz = lanczos(self._apply_flat, self._trial, MAX_STEPS)
        return float(ritz.values[0]), float(ritz.values[-1])

    def undo(self, matrix: Tensor) -> Tensor:
        """P^-1 times a matrix: the damped curvature that the block stands for. It is nan if CG fails."""
        if self._diagonalised is not None:
            duals, scales = self._diagonalised
            return _rotated(_rotated(matrix, duals).div(scales).to(matrix.dtype), duals, back=True)
        flat = matrix.flatten().double().cpu().numpy()
        operator = LinearOperator(
            (len(flat), len(flat)), lambda x: self._apply_flat(self.ones.new_tensor(x)).cpu().numpy(), dtype=flat.dtype
        )
        solution, failed = cg(operator, flat, rtol=CG_TOLERANCE, maxiter=CG_STEPS)
        return torch.full_like(matrix, nan) if failed else self.ones.new_tensor(solution).view_as(matrix)

    def _apply_flat(self, flat: Tensor) -> Tensor:
        return self.rule.apply(flat.view_as(self.ones).clone()).flatten()


class Inverse:
    """A whole preconditioner P as it is now, over the parameters of a site."""

    def __init__(self, preconditioner: kf.Preconditioner, site: Site) -> None:
        self.preconditioner, self.site = in_float64(preconditioner), site
        self.blocks = [
            (BlockInverse(block.rule, site.gradient.device), site.places(block.layout))
            for block in self.preconditioner.blocks
            if block.factorised and not site.parameters.keys().isdisjoint(block.layout.names)
        ]

    def uncovered(self) -> list[str]:
        """The parameters that P maps to zero."""
        applied = kf.unflatten(self.apply(noise(self.site.gradient, self.site.size)), self.site.parameters)
        return [name for name, part in applied.items() if part.numel() and not part.any()]

    def apply(self, flat: Tensor) -> Tensor:
        return kf.flatten(self.preconditioner.solve(kf.unflatten(flat, self.site.parameters)))

    def undo(self, flat: Tensor) -> Tensor:
        vector = kf.unflatten(flat, self.site.parameters)
        result = {name: torch.zeros_like(part) for name, part in vector.items()}
        for block, _ in self.blocks:
            block.rule.layout.scatter(block.undo(block.rule.layout.gather(vector)), result)
        return kf.flatten(result)

    def to_dense(self) -> tuple[Tensor, Tensor]:
        """P and its inverse. Blocks do not interact, so one call of `apply` yields a column of each."""
        indices = [places[places >= 0] for _, places in self.blocks]
        units = self.site.gradient.new_zeros(max(map(len, indices)), self.site.size)
        for index in indices:
            units[torch.arange(len(index), device=index.device), index] = 1
        responses = torch.stack([self.apply(unit) for unit in units])
        inverse, curvature = (units.new_zeros(self.site.size, self.site.size) for _ in range(2))
        for index in indices:
            block = responses[: len(index), index].T
            inverse[index[:, None], index] = block
            curvature[index[:, None], index] = torch.linalg.inv_ex(block).inverse
        return inverse, curvature
