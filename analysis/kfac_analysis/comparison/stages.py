"""The way from the Hessian to a method's matrix, one approximation at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from kfac_analysis.comparison.candidates import Candidate, with_exact_statistics
from kfac_analysis.comparison.factors import matched, side_dampings
from kfac_analysis.comparison.kronecker import kronecker, nearest_kronecker
from kfac_analysis.comparison.layers import INPUTS, OUTPUTS, Layer
from kfac_analysis.comparison.measures import damped
from kfac_analysis.comparison.site import GGN, HESSIAN, Site

BLOCK_DIAGONAL, BEST_KRONECKER, EXACT_FACTORS = "block diagonal", "best Kronecker", "exact factors"
HESSIAN_FACTORS, EXACT_STATISTICS, AS_IT_IS = "Hessian factors", "exact statistics", "as it is"


def common_stages(references: Mapping[str, Tensor], layers: Sequence[Layer]) -> dict[str, Tensor]:
    """The undamped stages that owe nothing to a method."""
    kind = GGN if GGN in references else HESSIAN
    source = references[kind]

    def best(layer: Layer) -> Tensor:
        return nearest_kronecker(layer.block_of(source), *layer.places.shape[:2])

    stages = {name: references[name] for name in (HESSIAN, kind)}
    return stages | {
        BLOCK_DIAGONAL: _assembled(source, layers, lambda layer: layer.block_of(source)),
        BEST_KRONECKER: _assembled(source, layers, best),
        EXACT_FACTORS: _assembled(source, layers, lambda layer: _factored(layer, kind, source)),
    }


def method_stages(
    candidate: Candidate, site: Site, layers: Sequence[Layer], source: Tensor, damping: float
) -> Iterator[tuple[str, Tensor]]:
    """The damped stages between the exact factors and the method as it is. `source` is the last exact matrix."""
    if (twin := with_exact_statistics(candidate, site)) is not None:
        yield EXACT_STATISTICS, twin.to_dense()[1]
    elif candidate.inverse and any(block.rule.learns for block, _ in candidate.inverse.blocks):

        def split(layer: Layer) -> Tensor:
            for block, exact in matched(candidate, layer):
                if (shares := side_dampings(block, candidate)) and block.ones.shape == layer.places.shape:
                    return kronecker(exact[OUTPUTS] + shares[OUTPUTS], exact[INPUTS] + shares[INPUTS])
            return damped(_factored(layer, HESSIAN, source), damping)

        plain = _assembled(source, layers, lambda layer: _factored(layer, HESSIAN, source))
        yield HESSIAN_FACTORS, damped(plain, damping)
        yield EXACT_STATISTICS, _assembled(source, layers, split)


def _factored(layer: Layer, kind: str, source: Tensor) -> Tensor:
    """A parameter without factors gets what the fallback estimates: a vector's diagonal, a matrix's partial traces."""
    if layer.factors:
        return kronecker(layer.factors[kind], layer.factors[INPUTS])
    block, sides = layer.block_of(source), layer.places.shape[1:]
    if 1 in sides:
        return torch.diag(block.diagonal())
    entries, trace = block.view(*sides, *sides), block.trace()
    outputs, inputs = torch.einsum("oipi->op", entries), torch.einsum("oioj->ij", entries)
    return kronecker(outputs[None], inputs[None] / torch.where(trace != 0, trace, 1.0))


def _assembled(like: Tensor, layers: Sequence[Layer], block_for: Callable[[Layer], Tensor]) -> Tensor:
    matrix = torch.zeros_like(like)
    for layer in layers:
        matrix[layer.index[:, None], layer.index] = block_for(layer)
    return matrix
