"""The model's layers, with their exact Kronecker factors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

import kfac_family as kf
from kfac_analysis.comparison.site import GGN, HESSIAN, Site, flaw_of
from kfac_family.core.accumulator import Accumulator, Sums
from kfac_family.core.vectors import Vector
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS
from kfac_family.curvature.estimation.plan import WHOLE
from kfac_family.curvature.estimation.source import Targets, drop_padding
from kfac_family.curvature.exact.jacobians import AutodiffJacobian, differentiable_gradient, differentiate
from kfac_family.curvature.exact.probes import Uniform, signs
from kfac_family.damping.splits import Damping
from kfac_family.objective.evaluation import Evaluation
from kfac_layers import Layout, Use

MAX_PRODUCTS = 4096  # for one use of a layer; past it, rows share products and G is an unbiased estimate
PRODUCTS_AT_ONCE = 64
SHARED = "shared"

Product = Callable[[Vector], Vector]


@dataclass(frozen=True)
class Layer:
    """`factors` has A under INPUTS, and G, the sum over rows of the curvature at the outputs, under HESSIAN and GGN."""

    name: str
    places: Tensor  # in a flat vector, (groups, outputs, inputs)
    factors: Sums  # empty for a parameter that no adapter shaped

    @property
    def index(self) -> Tensor:
        return self.places.flatten()

    @property
    def estimated(self) -> bool:
        return SHARED in self.factors

    def block_of(self, matrix: Tensor) -> Tensor:
        return matrix[self.index[:, None], self.index]


def exact_layers(site: Site) -> list[Layer]:
    """The blocks that K-FAC would form, found by one step of an optimizer that only observes."""
    estimator = kf.Estimator(_ExactFactors(), _Keep(), fallback=_Keep())
    observer = kf.SecondOrder(site.model, estimator, lr=0, damping=1, params=list(site.parameters.values()))
    with site.undoing():
        observer.step(site.chunks)
    assert observer.preconditioner is not None
    blocks = list(observer.preconditioner.blocks)
    return [
        Layer(name, site.places(block.layout), {key: moment.double() for key, moment in block.rule.moments.items()})
        for name, block in zip(layer_names([block.layout for block in blocks]), blocks, strict=True)
    ]


def layer_names(layouts: Sequence[Layout]) -> list[str]:
    """The module's name where that is enough, or else the first parameter's, numbered if it is cut in pieces."""
    modules = [layout.names[0].rpartition(".")[0] for layout in layouts]
    names = []
    for module, layout in zip(modules, layouts, strict=True):
        if not module or modules.count(module) > 1 or layout.kind == WHOLE:
            names.append(layout.names[0])
        else:  # nn.Sequential only numbers its modules
            names.append(f"{layout.kind} {module}" if module.isdigit() else module)
    return [f"{name}[{names[:at].count(name)}]" if names.count(name) > 1 else name for at, name in enumerate(names)]


class _Keep(kf.Rule):
    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        return {"damping": damping.value}

    def apply(self, matrix: Tensor) -> Tensor:
        return matrix


class _ExactFactors(kf.Source):
    provides = "probes"
    needs = kf.Need.CURVATURE

    def measure(self, evaluation: Evaluation, targets: Targets, accumulator: Accumulator, uniform: Uniform) -> None:
        makers = {HESSIAN: _hessian_at} if flaw_of(evaluation) else {HESSIAN: _hessian_at, GGN: _ggn_at}
        for block, sample in targets.layers:
            gradients = evaluation.gradients_at(sample.uses)
            if not gradients:
                continue
            drop_padding(block, sample, evaluation.terms.padded, gradients.copy)
            block.add_means(accumulator, sample, {INPUTS: sample.inputs().gram()})
            for use, gradient in gradients.items():
                outputs = {OUTPUTS: cast(Tensor, use.edge)}  # autograd differentiates by an edge as by a tensor
                for kind, make in makers.items():
                    total, shared = _sum_of_row_blocks(make(evaluation, outputs), use, gradient, uniform)
                    accumulator.add(block.layout, {kind: total} | ({SHARED: total.new_ones(())} if shared else {}), 1)


def _hessian_at(evaluation: Evaluation, outputs: Vector) -> Product:
    gradient = differentiable_gradient({"loss": evaluation.loss}, outputs, {"loss": torch.ones_like(evaluation.loss)})
    return lambda block: differentiate(gradient, outputs, block)


def _ggn_at(evaluation: Evaluation, outputs: Vector) -> Product:
    hessians = {str(term): hessian for term, hessian in enumerate(evaluation.terms.hessians(exact=True))}
    ends = {term: hessian.outputs for term, hessian in hessians.items()}
    jacobian = AutodiffJacobian(ends, outputs, evaluation.loss.device)
    return lambda block: jacobian.transposed_times(
        {term: hessians[term].times(pushed) for term, pushed in jacobian.times(block).items()}
    )


def _sum_of_row_blocks(product: Product, use: Use, like: Tensor, uniform: Uniform) -> tuple[Tensor, bool]:
    """Add up, over a use's rows, the diagonal blocks of a matrix over its outputs. Say if rows had to share products.

    One product serves all the rows of one colour, which must not interact. They carry random signs, so that
    the sum stays unbiased if they do.
    """
    numbers = torch.arange(1, like.numel() + 1, device=like.device, dtype=torch.float64).view(like.shape)
    places = use.arrange_output(numbers).long()  # 0 marks padding, and is a spare place in the vectors below
    places = places.reshape(len(places), use.examples, use.positions, -1)
    places = places if use.live is None else places * use.live[..., None]
    groups, _, _, width = places.shape

    def multiply(targets: Tensor, values: Tensor) -> Tensor:
        block = values.new_zeros(len(targets), 1 + like.numel()).scatter_(1, targets, values)
        responses = torch.zeros_like(block)
        for response in product({OUTPUTS: block[:, 1:].view(-1, *like.shape)}).values():
            responses[:, 1:] = response.reshape(len(block), -1)
        return responses

    rows = torch.arange(use.examples * use.positions, device=like.device)
    wanted = len(rows) if _examples_interact(multiply, places, uniform) else use.positions
    colours = min(wanted, max(1, MAX_PRODUCTS // (groups * width)))
    places, flips = places.flatten(1, 2), signs(uniform(rows.shape))
    total = flips.new_zeros(groups * width, width)
    for jobs in torch.arange(colours * groups * width, device=like.device).split(PRODUCTS_AT_ONCE):
        colour, column = jobs // len(total), jobs % len(total)
        chosen = flips * (rows % colours == colour[:, None])  # (jobs, rows)
        own = places[column // width]  # (jobs, rows, width)
        responses = multiply(places[column // width, :, column % width], chosen).gather(1, own.flatten(1))
        total.index_add_(0, column, (chosen[:, None] @ responses.view(own.shape))[:, 0])
    return total.view(groups, width, width), colours < wanted


def _examples_interact(multiply: Callable[[Tensor, Tensor], Tensor], places: Tensor, uniform: Uniform) -> bool:
    """Whether a change to some examples' outputs reaches the others', as under BatchNorm."""
    examples = torch.arange(places.shape[1], device=places.device)
    # Any two examples differ in some binary digit.
    digits = torch.arange(len(examples).bit_length(), device=places.device)
    moved = ((examples >> digits[:, None]) % 2 == 0)[:, None, :, None, None].expand(-1, *places.shape).flatten(1)
    targets = places.flatten().expand_as(moved)
    responses = multiply(targets, moved * (uniform(moved.shape) - 0.5)).gather(1, targets)
    return bool((responses * ~moved).any())
