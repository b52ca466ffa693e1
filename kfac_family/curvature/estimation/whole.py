"""Curvature of a parameter from a gradient of the whole of it, where there are no rows of a layer to read."""

import torch
from torch import Tensor

from kfac_family.core.accumulator import Sums
from kfac_family.curvature.approximations.rule import INPUTS, Rule, diagonal_of, sides_of

INPUT_SIDE = "input side: "  # marks the sums that have a trace too many, whatever the rule calls them


def second_moments(rule: Rule, matrix: Tensor) -> Sums:
    """Z'Z and Z Z' of a gradient Z, or whatever else the rule measures."""
    if not rule.reads_rows:
        return rule.measure_gradient(matrix)
    inputs, outputs = sides_of(rule, matrix)
    return {INPUT_SIDE + name: tensor for name, tensor in inputs.items()} | outputs


def as_curvature(moments: Sums) -> Sums:
    """If Z has covariance A ⊗ G, the means of Z'Z and Z Z' are tr(G) A and tr(A) G: one trace too many."""
    inputs = {name.removeprefix(INPUT_SIDE): each for name, each in moments.items() if name.startswith(INPUT_SIDE)}
    if not inputs:
        return moments
    trace = diagonal_of(inputs, INPUTS).sum()
    outputs = {name: each for name, each in moments.items() if not name.startswith(INPUT_SIDE)}
    return {name: each / torch.where(trace > 0, trace, 1.0) for name, each in inputs.items()} | outputs
