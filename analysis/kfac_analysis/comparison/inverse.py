"""An optimizer's approximate inverse, read through the code that trains."""

from copy import deepcopy
from functools import cached_property
from itertools import islice
from math import nan

import torch
from torch import Tensor

import kfac_family as kf
from kfac_analysis.comparison.krylov import MAX_STEPS, lanczos, noise
from kfac_analysis.comparison.site import Site
from kfac_family.core import vectors
from kfac_family.core.accumulator import Sums
from kfac_family.curvature.approximations.eigenbasis import rotate
from kfac_family.curvature.approximations.kronecker import TwoSided
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS
from kfac_family.curvature.approximations.secant_rule import UNIT
from kfac_family.curvature.estimation.preconditioner import Preconditioner
from kfac_family.steps.cg import conjugate_gradients

CG_TOLERANCE, CG_STEPS = 1e-8, 5000


def in_float64(preconditioner: Preconditioner) -> Preconditioner:
    """A copy with the same stored numbers. In float32, `apply` rounds away the directions of large curvature."""
    copy = deepcopy(
        preconditioner, {id(each): each for each in (preconditioner.model, *preconditioner.model.parameters.values())}
    )
    for block in copy.blocks:
        block.rule.load(block.rule.state(), lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)
    return copy


class BlockInverse:
    """One block's `rule.apply`, as a matrix P."""

    def __init__(self, rule: kf.Rule, device: torch.device) -> None:
        self.rule, layout = rule, rule.layout
        self.ones = torch.ones(layout.groups, layout.outputs, layout.inputs, dtype=torch.float64, device=device)

    def side(self, side: str) -> Tensor:
        """H_a or H_g of a two-sided rule, P M = H_g M H_a, through the factor's own `solve`."""
        rule = self.rule
        assert isinstance(rule, TwoSided)
        if side == INPUTS:
            return rule.inputs.solve(rule.inverses[INPUTS], torch.diag_embed(self.ones[:, 0]))
        identity = torch.diag_embed(self.ones[..., 0])
        if isinstance(rule, kf.SecantKronecker):
            return rule.outputs.solve(rule.learnt[OUTPUTS], identity) / rule.inverses[UNIT]
        return rule.outputs.solve(rule.inverses[OUTPUTS], identity)

    @cached_property
    def _diagonalised(self) -> tuple[Sums, Tensor] | None:
        """Bases V and scales S with P^-1 M = V_g [(V_g' M V_a) / S] V_a', if `apply` bears that out."""
        rule = self.rule
        if isinstance(rule, TwoSided):
            factors = {INPUTS: rule.inputs, OUTPUTS: rule.outputs}
            dense = [side for side, factor in factors.items() if not isinstance(factor, kf.Diagonal)]
            bases = {side: torch.linalg.eigh(self.side(side)).eigenvectors for side in dense}
            duals = bases
        else:
            stored = rule.bases if isinstance(rule, kf.AdamEigenbasis) else rule.inverses
            bases = {
                side: stored[side] for side in (INPUTS, OUTPUTS) if isinstance(rule, kf.Eigenbasis) and side in stored
            }
            # Bases stored in float32 are not quite orthogonal.
            duals = {side: torch.linalg.inv(basis).mT for side, basis in bases.items()}
        scales = rotate(rule.apply(rotate(self.ones, duals, back=True)), duals)
        trial = noise(self.ones, self.ones.numel()).view_as(self.ones)
        applied, modelled = rule.apply(trial), rotate(rotate(trial, bases) * scales, bases, back=True)
        return (duals, scales) if (applied - modelled).norm() <= 1e-4 * applied.norm() else None

    def extremes(self) -> tuple[float, float]:
        """The smallest and largest eigenvalue. For a rule of unknown form they are Lanczos's, from the inside."""
        if self._diagonalised is not None:
            low, high = self._diagonalised[1].aminmax()
            return float(low), float(high)
        *_, ritz = lanczos(self._apply_flat, noise(self.ones, self.ones.numel()), MAX_STEPS)
        return float(ritz.values[0]), float(ritz.values[-1])

    def undo(self, matrix: Tensor) -> Tensor:
        """P^-1 times a matrix: the damped curvature that the block stands for. It is nan if CG fails."""
        if self._diagonalised is not None:
            duals = {side: basis.to(matrix.dtype) for side, basis in self._diagonalised[0].items()}
            return rotate(rotate(matrix, duals).div(self._diagonalised[1]).to(matrix.dtype), duals, back=True)
        goal = CG_TOLERANCE * float(matrix.norm())
        iterates = islice(conjugate_gradients(self._apply_flat, matrix.flatten().double()), CG_STEPS)
        solved = (iterate.solution.view_as(matrix) for iterate in iterates if iterate.residual_norm <= goal)
        return next(solved, torch.full_like(matrix, nan))

    def _apply_flat(self, flat: Tensor) -> Tensor:
        return self.rule.apply(flat.view_as(self.ones)).flatten()


class Inverse:
    """A whole preconditioner P as it is now, over the parameters of a site."""

    def __init__(self, preconditioner: Preconditioner, site: Site) -> None:
        self.preconditioner, self.site = in_float64(preconditioner), site
        self.blocks = [
            (BlockInverse(block.rule, site.gradient.device), site.places(block.layout))
            for block in self.preconditioner.blocks
            if block.factorised and not site.parameters.keys().isdisjoint(block.layout.names)
        ]

    def uncovered(self) -> list[str]:
        """The parameters that P maps to zero."""
        applied = self.preconditioner.solve(
            vectors.unflatten(noise(self.site.gradient, self.site.size), self.site.parameters)
        )
        return [name for name, part in applied.items() if part.numel() and not part.any()]

    def apply(self, flat: Tensor) -> Tensor:
        return vectors.flatten(self.preconditioner.solve(vectors.unflatten(flat, self.site.parameters)))

    def undo(self, flat: Tensor) -> Tensor:
        vector = vectors.unflatten(flat, self.site.parameters)
        result = {name: torch.zeros_like(part) for name, part in vector.items()}
        for block, _ in self.blocks:
            block.rule.layout.scatter(block.undo(block.rule.layout.gather(vector)), result)
        return vectors.flatten(result)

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
