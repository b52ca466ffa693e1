"""The model's layers, with their exact Kronecker factors."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

import kfac_family as kf
from kfac_analysis.comparison.site import GGN, HESSIAN, Site, Tensors

MAX_PRODUCTS = 4096  # for one use of a layer; past it, G is an unbiased estimate
INPUTS, OUTPUTS = "inputs", "outputs"


@dataclass(frozen=True)
class Layer:
    """`factors` has A under INPUTS, and G, the sum over rows of the curvature at the outputs, under HESSIAN and GGN."""

    name: str
    places: Tensor  # in a flat vector, (groups, outputs, inputs)
    factors: Tensors  # empty for a parameter that no adapter shaped

    @property
    def index(self) -> Tensor:
        return self.places.flatten()

    def block_of(self, matrix: Tensor) -> Tensor:
        return matrix[self.index[:, None], self.index]


def exact_layers(site: Site) -> list[Layer]:
    """The blocks that K-FAC would form."""
    matrices = [HESSIAN] if site.flaw else [HESSIAN, GGN]
    blocks = kf.exact_factors(site.model, site.chunks, matrices, max_products=MAX_PRODUCTS)
    return [
        Layer(name, site.places(layout), {key: factor.double() for key, factor in blocks[layout].items()})
        for name, layout in zip(layer_names(list(blocks)), blocks, strict=True)
    ]


def layer_names(layouts: Sequence[kf.Layout]) -> list[str]:
    """The module's name where that is enough, or else the first parameter's, numbered if it is cut in pieces."""
    modules = [layout.names[0].rpartition(".")[0] for layout in layouts]
    names = []
    for module, layout in zip(modules, layouts, strict=True):
        if not module or modules.count(module) > 1 or layout.kind == "parameter":
            names.append(layout.names[0])
        else:  # nn.Sequential only numbers its modules
            names.append(f"{layout.kind} {module}" if module.isdigit() else module)
    return [f"{name}[{names[:at].count(name)}]" if names.count(name) > 1 else name for at, name in enumerate(names)]
