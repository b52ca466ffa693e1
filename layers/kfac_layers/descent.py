"""How far a loss with no known minimum could fall, judged along its gradient at the model's outputs."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from kfac_layers.block_hessian import NoHessian, gradient_by, hessian_times
from kfac_layers.graph import Edge, Seeds, shape_of
from kfac_layers.outputs import Outputs

# A loss that crosses zero can still fall: by at least what moving every output this far would gain.
LEAST_MOVE = 0.03


def fall_along_gradient(seeds: Seeds, edges: Sequence[Edge], size: Tensor) -> Tensor:
    """What the best step along the gradient would gain, for a loss whose magnitude is `size`.

    The fall comes from the second derivative, and so ignores a constant. A nearly linear loss would promise any fall
    at all, so `size` caps it.
    """
    reached = {edge: g for edge, g in zip(edges, gradient_by(seeds, edges), strict=True) if g is not None}
    if not reached:
        return torch.zeros_like(size)
    outputs = Outputs(tuple(reached), tuple(tuple(range(-len(shape_of(edge)), 0)) for edge in reached))
    flat = outputs.arrange(*(gradient.detach().to(size) for gradient in reached.values()))
    slope, curvature = flat.square().sum(), torch.zeros_like(size)
    with suppress(NoHessian):
        curvature = (flat * hessian_times(outputs, list(reached.values()), flat)).sum()
    limit = torch.maximum(size, LEAST_MOVE * flat.abs().sum())
    return torch.where(curvature > 0, torch.minimum(slope / curvature * slope / 2, limit), limit) * (slope > 0)
