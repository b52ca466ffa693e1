"""Each layer's Kronecker factors, from exact products with the curvature at its outputs."""

import sys
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from kfac_family.core import settings
from kfac_family.core.accumulator import Accumulator, Sums
from kfac_family.core.part import Need
from kfac_family.core.vectors import Vector
from kfac_family.curvature.approximations.kronecker import Kronecker
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS
from kfac_family.curvature.estimation.estimator import Estimator
from kfac_family.curvature.estimation.preconditioner import Preconditioner
from kfac_family.curvature.estimation.source import Source, Targets, drop_padding
from kfac_family.curvature.exact.jacobians import AutodiffJacobian, differentiable_gradient, differentiate
from kfac_family.curvature.exact.probes import Uniform, signs
from kfac_family.objective.batch import Closures
from kfac_family.objective.evaluation import Evaluation
from kfac_layers import Layout, Use

PRODUCTS_AT_ONCE = 64
ESTIMATED = "estimated"

type Product = Callable[[Vector], Vector]


def exact_factors(
    model: nn.Module, closures: Closures, matrices: Sequence[str] = ("ggn",), *, max_products: int = 4096
) -> dict[Layout, Sums]:
    """For each block that K-FAC forms, the factors that its estimates stand for, each (groups, width, width).

    A is under "inputs". G is the sum over rows of the curvature at the layer's outputs, and is exact under BatchNorm
    too. It takes a product for each output, so this is for small models. A parameter outside any layer has no entries.

    Args:
        model: The model, which is left as it is.
        closures: A function that returns the loss, or several for the chunks of one batch.
        matrices: "ggn", "hessian" or both. Each G is under its matrix's name.
        max_products: For one call of a layer. Past it G is an unbiased estimate, and there is an entry "estimated".
    """
    kinds = [
        settings.choice("matrix", kind, _PRODUCTS) for kind in ([matrices] if isinstance(matrices, str) else matrices)
    ]
    source = _ExactFactors(kinds, settings.count("max_products", max_products))
    observer = Preconditioner(model, Estimator(source, Kronecker(), max_width=sys.maxsize))
    found = observer.measure(closures)
    layouts, names = [block.layout for block in observer.blocks], {INPUTS, ESTIMATED, *kinds}
    return {each: {name: value for name, value in found.get(each, {}).items() if name in names} for each in layouts}


class _ExactFactors(Source):
    provides = "probes"
    needs = Need.CURVATURE

    def __init__(self, kinds: list[str], max_products: int) -> None:
        self.kinds, self.max_products = kinds, max_products

    def measure(self, evaluation: Evaluation, targets: Targets, accumulator: Accumulator, uniform: Uniform) -> None:
        for block, sample in targets.layers:
            gradients = evaluation.gradients_at(sample.uses)
            if not gradients:
                continue
            drop_padding(block, sample, evaluation.terms.padded, gradients.copy)
            block.add_means(accumulator, sample, {INPUTS: sample.inputs().gram()})
            for use, gradient in gradients.items():
                outputs = {OUTPUTS: cast(Tensor, use.edge)}  # autograd differentiates by an edge as by a tensor
                for kind in dict.fromkeys(self.kinds):
                    product = _PRODUCTS[kind](evaluation, outputs)
                    total, shared = _sum_of_row_blocks(product, use, gradient, uniform, self.max_products)
                    flag = {ESTIMATED: total.new_ones(())} if shared else {}
                    accumulator.add(block.layout, {kind: total} | flag, 1)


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


_PRODUCTS = {"hessian": _hessian_at, "ggn": _ggn_at}


def _sum_of_row_blocks(product: Product, use: Use, like: Tensor, uniform: Uniform, most: int) -> tuple[Tensor, bool]:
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
    colours = min(wanted, max(1, most // (groups * width)))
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
