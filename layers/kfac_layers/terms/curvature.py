"""The terms of a loss: as the recorder notes them, and with their curvature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kfac_layers.graph import Edge, Node, Seeds
from kfac_layers.outputs import Outputs
from kfac_layers.terms.hessians import OutputHessian

CLOSED_FORM = "closed form"

type Vectors = Sequence[tuple[Outputs, Tensor]]


@dataclass(frozen=True)
class Curvature:
    """What one term contributes, or several that read the same outputs."""

    names: Sequence[str]
    source: str  # where it comes from, in words
    hessians: Sequence[OutputHessian]  # to be added
    seeds: Seeds  # the term itself, with its weight in the loss
    # The gradient at the true targets. A summand of weight c is scaled by sqrt(c), not c.
    empirical: Callable[[], Vectors]


@dataclass(frozen=True, eq=False)
class Recognised:
    """One call of a loss function whose Hessian is known.

    Its weight is the derivative of the final scalar with respect to what the call returned.
    """

    name: str
    edge: Edge  # where the weight arrives
    divisor: Callable[[], Tensor | float]  # the number of summands that a mean divides by, else 1
    hessian: Callable[[Tensor], OutputHessian]  # from the weight of each summand
    value: Tensor
    can_mask: bool  # whether some summands may have no weight

    def curvature(self, weight: Tensor) -> Curvature:
        """A term's sign is dropped."""
        hessian, seeds = self.hessian(weight.abs() / self.divisor()), {self.edge: weight}

        def empirical() -> Vectors:
            gradient, summands = hessian.outputs.gradient(seeds, weight), hessian.summand_weights()
            assert summands is not None
            return [(hessian.outputs, torch.where(summands > 0, gradient * summands.rsqrt(), 0.0))]

        return Curvature([self.name], CLOSED_FORM, [hessian], seeds, empirical)


@dataclass(frozen=True, eq=False)
class Mark:
    """The user's own split between the model and a loss."""

    edge: Edge  # of the loss
    outputs: Edge
    between: frozenset[Node]  # what is part of the loss, whatever it looks like
