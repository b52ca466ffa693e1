"""How far a loss with no known minimum could fall, judged along its gradient at the model's outputs."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from kfac_layers.graph import Edge, Seeds, partials
from kfac_layers.outputs import Outputs
from kfac_layers.terms.block_hessian import NoHessian, hessian_times

# A loss that crosses zero can still fall: by at least what moving every output this far would gain.
LEAST_MOVE = 0.03


def fall_along_gradient(seeds: Seeds, edges: Sequence[Edge], size: Tensor) -> Tensor:
    """What the best step along the gradient would gain, for a loss whose magnitude is `size`.

    The fall comes from the second derivative, and so ignores a constant. A nearly linear loss would promise any fall
    at all, so `size` caps it.
    """
    if not (reached := partials(seeds, edges, create_graph=True)):
        return torch.zeros_like(size)
    outputs = Outputs.joining(reached, slice(None))
    flat = outputs.arrange(*(gradient.detach().to(size) for gradient in reached.values()))
    slope, curvature = flat.square().sum(), torch.zeros_like(size)
    with suppress(NoHessian):
        curvature = (flat * hessian_times(outputs, reached, flat)).sum()
    limit = torch.maximum(size, LEAST_MOVE * flat.abs().sum())
    return torch.where(curvature > 0, torch.minimum(slope / curvature * slope / 2, limit), limit) * (slope > 0)
