"""Repairs of a secant pair, which keep a quasi-Newton factor positive definite and bounded."""

from abc import ABC, abstractmethod
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.part import Part

# Stands in for a floor of 1 or more, at which the published second stage discards or explodes the pair.
LARGEST_FLOOR = 0.99


class SecantPair(NamedTuple):
    """A change `s` and the change `y` of the gradient that came with it, as columns (groups, width, 1)."""

    s: Tensor
    y: Tensor


def powell_weight(along: Tensor, reference: Tensor, floor: Tensor | float) -> Tensor:
    """The theta at which `theta * along + (1 - theta) * reference` reaches `floor * reference`, at most 1."""
    # torch.where, not `if`: a branch on a tensor would stall an accelerator once for each layer.
    return torch.where(along < floor * reference, (1 - floor) * reference / (reference - along), 1.0)


class Repair(Part, ABC, groupwise=True):
    """Changes a secant pair before a factor learns from it."""

    damping_limit = inf  # a fixed lambda must stay under it

    @abstractmethod
    def repair(self, pair: SecantPair, h_y: Tensor, damping: Tensor) -> tuple[SecantPair, dict[str, Tensor]]:
        """Return the pair to update with, and where each stage fired. `h_y` is the present inverse times y."""


class Undamped(Repair, groupwise=True):
    """The pair as it was measured. Only the skip rule guards the factor."""

    def repair(self, pair: SecantPair, h_y: Tensor, damping: Tensor) -> tuple[SecantPair, dict[str, Tensor]]:
        return pair, {}


class Powell(Repair, groupwise=True):
    """Move s towards Hy until s'y >= floor * y'Hy."""

    def __init__(self, floor: float = 0.2) -> None:
        self.floor = settings.number("floor", floor, 0, 1, ends="()")

    def repair(self, pair: SecantPair, h_y: Tensor, damping: Tensor) -> tuple[SecantPair, dict[str, Tensor]]:
        theta = powell_weight(pair.s.mT @ pair.y, pair.y.mT @ h_y, self.floor)
        return SecantPair(torch.lerp(h_y, pair.s, theta), pair.y), {"pairs_damped_s": theta < 1}


class TowardsIdentity(Repair, groupwise=True):
    """Move y towards s until s'y >= damping * s's."""

    damping_limit = 1.0

    def repair(self, pair: SecantPair, h_y: Tensor, damping: Tensor) -> tuple[SecantPair, dict[str, Tensor]]:
        floor = torch.where(damping < 1, damping, LARGEST_FLOOR)  # only an adapted lambda gets that far
        theta = powell_weight(pair.s.mT @ pair.y, pair.s.mT @ pair.s, floor)
        return SecantPair(pair.s, torch.lerp(pair.s, pair.y, theta)), {"pairs_damped_y": theta < 1}


class DoubleDamping(Powell, groupwise=True):
    """`Powell`, then `TowardsIdentity`."""

    damping_limit = TowardsIdentity.damping_limit

    def repair(self, pair: SecantPair, h_y: Tensor, damping: Tensor) -> tuple[SecantPair, dict[str, Tensor]]:
        pair, first = super().repair(pair, h_y, damping)
        pair, second = TowardsIdentity().repair(pair, h_y, damping)
        return pair, first | second


class PowellLM(Powell, groupwise=True):
    """`Powell`, then y + damping * s, so that the factor tracks (G + damping I)^-1 for any damping."""

    def repair(self, pair: SecantPair, h_y: Tensor, damping: Tensor) -> tuple[SecantPair, dict[str, Tensor]]:
        pair, fired = super().repair(pair, h_y, damping)
        return SecantPair(pair.s, pair.y + damping * pair.s), fired
