"""Each side of each block against the exact one."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kfac_analysis.comparison.candidates import Candidate
from kfac_analysis.comparison.inverse import BlockInverse
from kfac_analysis.comparison.layers import INPUTS, OUTPUTS, Layer
from kfac_analysis.comparison.measures import distance, rescaled_distance
from kfac_analysis.comparison.site import GGN, HESSIAN, Tensors
from kfac_analysis.reporting.table import Row

SIDES = {INPUTS: "A", OUTPUTS: "G"}


def matched(candidate: Candidate, layer: Layer) -> Iterator[tuple[BlockInverse, Tensors]]:
    """The method's blocks that are some columns of the layer, each with the exact sides that it stands for."""
    for block, places in candidate.inverse.blocks if candidate.inverse and layer.factors else ():
        columns = (places[0, 0, :, None] == layer.places[0, 0]).byte().argmax(1)
        if torch.equal(layer.places[..., columns], places):
            secant = block.rule.learns or GGN not in layer.factors
            inputs = layer.factors[INPUTS][:, columns][..., columns]
            yield block, {INPUTS: inputs, OUTPUTS: layer.factors[HESSIAN if secant else GGN]}


def side_dampings(block: BlockInverse, candidate: Candidate) -> Tensors:
    """The multiple of the identity that a two-sided rule adds to each side."""
    shares = {} if candidate.damping is None else block.rule.side_dampings(candidate.damping)
    ones = {INPUTS: block.ones[:, 0], OUTPUTS: block.ones[..., 0]}
    return {side: share * torch.diag_embed(ones[side]) for side, share in shares.items()}


def factor_rows(candidate: Candidate, layers: Sequence[Layer]) -> Iterator[Row]:
    for layer in layers:
        for block, exact in matched(candidate, layer):
            dampings = side_dampings(block, candidate)
            inverses = block.rule.side_inverses() if dampings else {}
            for side, label in SIDES.items():
                factor = block.rule.second_moment(side)
                row: Row = {}
                if block.rule.learns and side in inverses:  # what a quasi-Newton inverse implies
                    factor = torch.linalg.inv_ex(inverses[side]).inverse - dampings[side]
                if factor is not None and factor.shape == (*exact[side].shape[:2], 1):
                    factor = torch.diag_embed(factor[..., 0])
                if factor is not None and factor.shape == exact[side].shape:
                    row |= _errors("factor", factor, exact[side])
                if side in inverses:
                    row |= _errors("inverse", inverses[side], torch.linalg.inv_ex(exact[side] + dampings[side]).inverse)
                if row:
                    yield {"method": candidate.name, "layer": layer.name, "side": label} | row


def _errors(name: str, own: Tensor, exact: Tensor) -> Row:
    return {name: distance(own, exact), f"{name}_scaled": rescaled_distance(own, exact)}
