"""The scale of a loss, which makes the default steps independent of it."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kfac_family.evaluation import Evaluation
from kfac_layers.descent import Descent, descent_along_gradient
from kfac_layers.terms import precise

_REMAINDERS: WeakKeyDictionary[Evaluation, Descent | None] = WeakKeyDictionary()


def headroom(evaluation: Evaluation) -> Tensor:
    """About how far the loss could still fall."""
    known = _known_headroom(evaluation)
    rest = _remainder(evaluation)
    return known if rest is None else known + rest.fall


def trace_and_slope(evaluation: Evaluation) -> tuple[Tensor, Tensor]:
    """tr(H) and |g|^2 at the model's outputs. Their ratio turns a squared gradient into a curvature."""
    terms = zip(evaluation.weighted_terms, evaluation.hessians if evaluation.weighted_terms else (), strict=True)
    sizes = [each.trace_and_slope(evaluation.gradient_at(each, term.edge, weight)) for (term, weight), each in terms]
    if (rest := _remainder(evaluation)) is not None:
        sizes.append((rest.trace, rest.slope))
    trace, slope = (torch.stack(column).sum() for column in zip(*sizes, strict=True))
    return trace, slope


def _known_headroom(evaluation: Evaluation) -> Tensor:
    zero = precise(evaluation.loss.new_zeros(()))
    return sum((term.headroom(weight) for term, weight in evaluation.weighted_terms), start=zero)


def _remainder(evaluation: Evaluation) -> Descent | None:
    if evaluation not in _REMAINDERS:  # it costs passes over the graph, and K-BFGS asks twice
        _REMAINDERS[evaluation] = _measure_remainder(evaluation)
    return _REMAINDERS[evaluation]


def _measure_remainder(evaluation: Evaluation) -> Descent | None:
    """The part of the loss that reaches the layers by no recognised term, at the last layers on its way."""
    terms = evaluation.weighted_terms
    stops, edges = {term.edge.node for term, _ in terms}, {use.edge.node: use.edge for use in evaluation.uses}
    reached, seen = [], set()
    pending: list[Any] = [evaluation.loss.grad_fn]
    while pending:
        if (node := pending.pop()) is None or node in seen or node in stops:
            continue
        seen.add(node)
        if node in edges:
            reached.append(edges[node])
        else:
            pending += [child for child, _ in node.next_functions]
    if not reached and terms:
        return None
    size = (precise(evaluation.loss).reshape(()) - _known_headroom(evaluation)).abs()
    if not reached:  # a model of bare parameters
        return Descent(size, size.square(), size)
    # Seeding each term with minus its weight cancels it.
    roots: list[Any] = [evaluation.loss, *(term.edge for term, _ in terms)]
    seeds = [torch.ones_like(evaluation.loss), *(-weight for _, weight in terms)]
    return descent_along_gradient(roots, seeds, reached, size)
