"""Each side of each block against the exact one."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import kfac_family as kf
from kfac_analysis.comparison.candidates import Candidate
from kfac_analysis.comparison.inverse import BlockInverse
from kfac_analysis.comparison.layers import Layer
from kfac_analysis.comparison.measures import distance, rescaled_distance
from kfac_analysis.comparison.site import GGN, HESSIAN
from kfac_analysis.reporting.table import Row
from kfac_family.core.accumulator import Sums
from kfac_family.curvature.approximations.kronecker import TwoSided
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS
from kfac_family.damping.splits import Damping

SIDES = {INPUTS: "A", OUTPUTS: "G"}


def matched(candidate: Candidate, layer: Layer) -> Iterator[tuple[BlockInverse, Sums]]:
    """The method's blocks that are some columns of the layer, each with the exact sides that it stands for."""
    for block, places in candidate.inverse.blocks if candidate.inverse and layer.factors else ():
        columns = (places[0, 0, :, None] == layer.places[0, 0]).byte().argmax(1)
        if torch.equal(layer.places[..., columns], places):
            secant = isinstance(block.rule, kf.SecantKronecker) or GGN not in layer.factors
            inputs = layer.factors[INPUTS][:, columns][..., columns]
            yield block, {INPUTS: inputs, OUTPUTS: layer.factors[HESSIAN if secant else GGN]}


def side_dampings(block: BlockInverse, candidate: Candidate) -> Sums:
    """The multiple of the identity that a two-sided rule adds to each side."""
    rule, damping = block.rule, candidate.damping
    if not isinstance(rule, TwoSided) or damping is None:
        return {}
    own = Damping(block.ones.new_tensor(damping.value), damping.l2, damping.input_share)
    shares = rule.split.divide(own, rule.sizes(rule.moments))
    identities = (torch.diag_embed(ones) for ones in (block.ones[:, 0], block.ones[..., 0]))
    return {side: share * identity for side, share, identity in zip(SIDES, shares, identities, strict=True)}


def factor_rows(candidate: Candidate, layers: Sequence[Layer]) -> Iterator[Row]:
    for layer in layers:
        for block, exact in matched(candidate, layer):
            dampings = side_dampings(block, candidate)
            for side, label in SIDES.items():
                row: Row = {}
                if (factor := _factor(block, side, dampings, exact[side])) is not None:
                    row |= {
                        "factor": distance(factor, exact[side]),
                        "factor_scaled": rescaled_distance(factor, exact[side]),
                    }
                if dampings:
                    own, true = block.side(side), torch.linalg.inv_ex(exact[side] + dampings[side]).inverse
                    row |= {"inverse": distance(own, true), "inverse_scaled": rescaled_distance(own, true)}
                if row:
                    yield {"method": candidate.name, "layer": layer.name, "side": label} | row


def _factor(block: BlockInverse, side: str, dampings: Sums, exact: Tensor) -> Tensor | None:
    """The undamped side: its running average, or what a quasi-Newton inverse implies."""
    if isinstance(block.rule, kf.SecantKronecker):
        implied: Tensor = torch.linalg.inv_ex(block.side(side)).inverse
        return implied - dampings[side]
    moment = block.rule.moments.get(side)
    if moment is None or moment.shape == exact.shape:
        return moment
    return torch.diag_embed(moment[..., 0]) if moment.shape == (*exact.shape[:2], 1) else None
