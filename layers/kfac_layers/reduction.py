"""Reads from a loss's graph whether it is a mean, and what it was divided by."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from math import isclose, prod
from operator import mul
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

_TRANSPARENT = ("Add", "Sub", "Neg", "Clone", "Stack", "View", "Squeeze", "Unsqueeze", "ToCopy", "Reshape")
_MASKING = ("Mul", "Where", "MaskedFill")
_NONE, _MEAN = 0, 1  # how autograd stores a loss's reduction


@dataclass(frozen=True)
class Reduction:
    """The loss is a sum of `terms` numbers over `divisor`, which grows with the batch if the loss `averages`."""

    divisor: float = 1.0
    averages: bool = False
    terms: float = 1.0
    multiples: tuple[float, ...] = ()  # its constant divisors over its numbers of examples, tokens or elements

    def divides_by(self, multiple: float) -> bool:
        """Whether the sum was divided by this multiple of a count."""
        return _any_equal(self.multiples, (multiple,))


class _Summand(NamedTuple):
    node: Any
    reduction: Reduction  # of everything between the node and the loss
    divided_by: tuple[float, ...]  # those of the constants there that may be counts


def reduction_of(loss: Tensor) -> Reduction:
    """The reduction of the summand that speaks for the data. Call before `backward()`.

    Penalties on the weights come last. Of the rest, torch's own loss functions come first, and then means.
    """
    return min(
        _summands(loss),
        key=lambda each: (_is_penalty(each.node), not _is_loss(each.node), not each.reduction.averages),
        default=_Summand(None, Reduction(), ()),
    ).reduction


def _summands(loss: Tensor) -> Iterator[_Summand]:
    # No recursion: a loss that was added up over time steps is as deep as they are many.
    pending, seen = [_Summand(loss.grad_fn, Reduction(), ())] if loss.grad_fn else [], set()
    while pending:
        summand = pending.pop()
        if summand.node in seen or _constant(summand.node) == 0:
            continue
        seen.add(summand.node)
        below = _through(summand)
        if below is None or _is_loss(summand.node):
            yield below or summand
        else:
            pending += [below._replace(node=child) for child, _ in reversed(_children(summand.node))]


def _through(summand: _Summand) -> _Summand | None:
    """Take in what the node itself does. None if it is no part of the reduction."""
    node, above, divided_by = summand
    name, children = _name(node), _children(node)
    if not children:
        return None
    if (constant := _constant(node)) is not None:
        ratio = constant if name == "Div" else 1 / constant
        # `0.5 * loss` and `1.0 * loss` are far more often weights than means over two examples or one.
        counts = (ratio,) if name == "Div" or ratio > 2 else ()
        return _Summand(node, replace(above, divisor=above.divisor * ratio), divided_by + counts)
    size = prod(_shape(node))
    if _is_loss(node) and node._saved_reduction == _NONE:
        return summand
    if _is_loss(node) or name in ("Mean", "Sum") or size == 1 < prod(_shape(*children[0])):
        return summand._replace(reduction=_reduced(summand))
    if name in _MASKING:
        return summand._replace(reduction=_masked(summand))
    return summand if name in _TRANSPARENT or not _shape(node) else None


def _reduced(summand: _Summand) -> Reduction:
    node, above, divided_by = summand
    shape = _shape(*_children(node)[0])
    count = float(getattr(node, "_saved_total_weight", prod(shape) / max(1, prod(_shape(node)))))
    is_mean = _name(node) == "Mean" or (_is_loss(node) and node._saved_reduction == _MEAN)
    # The examples lie along the first axis. Autograd stores a negative axis as an unsigned number.
    axes = getattr(node, "_saved_dim", None) or (0,)
    over_examples = not isinstance(axes, tuple) or not {0, -len(shape), 2**64 - len(shape)}.isdisjoint(axes)
    sizes = (count, *accumulate(shape, mul), prod(shape[:1]) * prod(shape[2:]))
    averages = over_examples and (is_mean or _any_equal(divided_by, sizes))
    return Reduction(
        above.divisor * (count if is_mean else 1),
        above.averages or averages,
        above.terms * count,
        above.multiples + (_multiples(divided_by, sizes) if over_examples else ()),
    )


def _masked(summand: _Summand) -> Reduction:
    """A weighted sum over the sum of its weights, as in `(losses * mask).sum() / mask.sum()`, is a mean."""
    node, above, divided_by = summand
    for mask in _masks(node) if divided_by else ():
        total = float(mask.sum())
        if total == 0 and min(divided_by) <= 1:  # nothing is kept, and the count was clamped
            return Reduction(0.0, True, 0.0)
        sizes = (total, total * prod(_shape(node)) / max(1, mask.numel()))
        if _any_equal(divided_by, sizes):
            return replace(above, averages=True)
        above = replace(above, multiples=above.multiples + _multiples(divided_by, sizes))
    return above


def _multiples(divided_by: tuple[float, ...], sizes: tuple[float, ...]) -> tuple[float, ...]:
    # `sum / 2` is far more often half a sum than half a mean over one example.
    return tuple(value / size for value in divided_by if value > 2 for size in sizes if size)


def _masks(node: Any) -> list[Tensor]:
    if _name(node) == "Mul":
        return _fixed_operands(node)
    if _name(node) == "MaskedFill":
        return [~node._saved_mask]
    when_true, when_false = (child is not None for child, _ in node.next_functions)
    return [] if when_true and when_false else [node._saved_condition == when_true]


def _is_penalty(node: Any) -> bool:
    """Whether the node is an elementwise function of a parameter."""
    edge = _children(node)[0] if _is_loss(node) else (node, 0)
    while (children := _children(edge[0])) and _shape(*children[0]) == _shape(*edge):
        edge = children[0]
    return not children


def _any_equal(values: tuple[float, ...], others: tuple[float, ...]) -> bool:
    return any(isclose(value, other, rel_tol=1e-6) for value in values for other in others)


def _constant(node: Any) -> float | None:
    """The size of the fixed number by which the node multiplies or divides, if that is what it does."""
    for operand in _fixed_operands(node) if _name(node) in ("Mul", "Div") else ():
        if operand.ndim == 0:
            # `float` fails on a saved Python number under a dispatch mode.
            return abs(float(cast(float, operand.tolist())))
    return None


def _fixed_operands(node: Any) -> list[Tensor]:
    saved = (getattr(node, name, None) for name in ("_saved_other", "_saved_self"))
    operands = (
        torch.tensor(value, dtype=torch.float64, device="cpu") if isinstance(value, int | float) else value
        for value in saved
    )
    return [operand for operand in operands if operand is not None and not operand.requires_grad]


def _is_loss(node: Any) -> bool:
    return hasattr(node, "_saved_reduction")


def _name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _children(node: Any) -> list[tuple[Any, int]]:
    return [(child, index) for child, index in node.next_functions if child is not None]


def _shape(node: Any, index: int = 0) -> tuple[int, ...]:
    """Of a result of the node's forward operation."""
    return tuple(node._input_metadata[index].shape)
