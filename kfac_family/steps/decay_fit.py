"""How fast the loss is still falling."""

from math import log

import torch
from torch import Tensor

from kfac_family.core.part import Part, saved

RECENCY = 3  # the last fifth of a run has half the weight


class DecayFit(Part, saved_as="decay fit"):
    """A running least-squares line through log(remaining loss) over log(steps).

    The measurement at step t that follows one at step s has the weight t^3 - s^3.
    """

    steps: int = saved("steps", 0)
    mean: Tensor | None = saved("mean")
    scatter: Tensor | float = saved("scatter", 0.0)
    squared_weights: float = saved("squared weights", 0.0)

    def observe(self, steps: int, loss: Tensor) -> None:
        weight, self.steps = 1 - (self.steps / steps) ** RECENCY, steps
        height = loss.clamp(min=torch.finfo(loss.dtype).tiny).log()
        point = torch.stack([torch.full_like(height, log(steps)), height])
        mean = point if self.mean is None else self.mean
        self.mean = mean.lerp(point, weight)
        self.scatter = (1 - weight) * (self.scatter + weight * torch.outer(point - mean, point - mean))
        self.squared_weights = (1 - weight) ** 2 * self.squared_weights + weight**2

    def exponent(self) -> Tensor:
        """The exponent p of loss ~ steps^-p, plus its standard error so that noise does not look like a stall.

        A rise counts as a fall does, since it means a new task. It is infinite after a single measurement.
        """
        assert isinstance(self.scatter, Tensor)
        run, joint, _, rise = self.scatter.flatten()
        slope = joint / run
        error = ((rise / run - slope.square()).clamp(min=0) * self.squared_weights).sqrt()
        return torch.nan_to_num(error + slope.abs(), torch.inf)
