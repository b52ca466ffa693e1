"""Reads from a loss's graph the terms that it adds up, and what each was divided by."""

from collections.abc import Container, Iterator, Sequence
from itertools import accumulate
from math import isclose, isfinite, nan, prod
from operator import mul
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from kfac_layers.graph import Edge, Node, notes_on, operands_of, operation, reduced_axes, shape_of, signed
from kfac_layers.operations import MASKS, TRANSPARENT, UNREDUCED, VIEWS, is_loss, is_mean, reads_examples, reduced_count
from kfac_layers.reductions.counts import ORIGIN, TIME_FIRST, TORCH_MEAN, Origin

_DECLARED = "kfac_layers.declared"
_HANDING_ON = ("_DDPSinkBackward", "BackwardHookFunctionBackward")  # each input to the result of its number


def as_mean(loss: Tensor, count: float | Tensor) -> Tensor:
    """Say that this chunk's or rank's loss is a mean over `count` examples or tokens, and return it.

    The whole batch's loss is then the mean of the chunks' losses, weighted by their counts.
    """
    if not (isfinite(count := float(count)) and count >= 0):
        raise ValueError(f"count is the number of examples or tokens in the chunk, not {count}.")
    return _declare(loss, count)


def as_sum(loss: Tensor) -> Tensor:
    """Say that this chunk's or rank's loss adds to those of the others, just as it is, and return it."""
    return _declare(loss, None)


def _declare(loss: Tensor, count: float | None) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError("as_mean and as_sum take the loss as a tensor of one number.")
    if torch.compiler.is_compiling():  # an evaluation whose graph is read runs eagerly
        return loss
    if (node := (loss := loss.clone()).grad_fn) is not None:
        notes_on(node)[_DECLARED] = count
    return loss


class Reduction(NamedTuple):
    """A summand of the loss: a sum of `terms` numbers over `divisor`, which is 0 for a mean over nothing."""

    divisor: float = 1.0
    terms: float = 1.0
    size: float = 0.0  # the part of the divisor that is known to count the examples or tokens, if any is
    repeats: float = 1.0  # how many means are added up in it
    named: float = 0.0  # a length or a total that the divisor was computed from
    counts: Sequence[float] = ()  # each way to count them, in an order that depends only on the loss's formula
    doubts: Sequence[float] = ()  # numbers that may or may not have gone into the divisor as a count
    additive: bool = True  # false for a function of a sum, such as a root or a ratio, and for an unknown reduction
    penalty: bool = False  # whether it reads no data


class _Constant(NamedTuple):
    ratio: float  # as a divisor
    divides: bool
    origin: Origin


class _Path(NamedTuple):
    """What lies between the loss and a node."""

    node: Node
    output: int = 0  # which of its results
    branch: Any = None  # the first reduction on the way, and the divisor above it
    divisor: float = 1.0
    terms: float = 1.0
    size: float = 1.0
    repeats: float = 1.0
    constants: tuple[_Constant, ...] = ()
    counts: tuple[float, ...] = ()
    kept: tuple[float, ...] = ()  # totals of masks, and labels that are not ignored
    hints: tuple[float, ...] = ()  # counts that prove nothing
    mean: bool = False
    in_torch_mean: bool = False
    in_doubt: bool = False
    normalised: bool = False  # by weights that add up to 1, which may hide a division by their total

    @property
    def reduced(self) -> bool:
        return self.branch is not None


def summands_of(loss: Tensor, looped_over: Container[float]) -> list[Reduction]:
    """All the summands, those that were divided alike as one. Call before `backward()`."""
    merged: dict[tuple[float, bool, bool, bool], Reduction] = {}
    for _, each in _read(_Path(loss.grad_fn, loss.output_nr), declared=True):
        key = (each.divisor, bool(each.size), each.additive, each.penalty)
        if (known := merged.get(key)) is not None:
            # Means over one example each, added up, may be a sum over the examples.
            doubts = {*known.doubts, *each.doubts, *([each.divisor] if each.size == each.divisor == 1 else [])}
            each = known._replace(
                terms=known.terms + each.terms, repeats=known.repeats + each.repeats, doubts=tuple(doubts)
            )
        merged[key] = each
    # So may as many means as a loop took rows.
    return [
        each._replace(doubts=(*each.doubts, each.repeats)) if each.size and each.repeats in looped_over else each
        for each in merged.values()
    ]


def _read(root: _Path, declared: bool) -> list[tuple[_Path, Reduction]]:
    found = list(_walk(root, declared))
    data = [len(found) == 1 or reads_examples(path.node) for path, _ in found]
    # A parameter that is reduced along with the examples, as a log variance is, belongs to their sum or mean.
    branches = {path.branch for (path, _), reads in zip(found, data, strict=True) if reads and path.branch}
    return [  # in a model of bare parameters, data cannot be told from constants
        (path, each._replace(penalty=any(data) and not reads and path.branch not in branches))
        for (path, each), reads in zip(found, data, strict=True)
    ]


def _walk(root: _Path, declared: bool) -> Iterator[tuple[_Path, Reduction]]:
    # No recursion: a loss that was added up over time steps is as deep as they are many.
    pending, seen = [root] if root.node else [], set()
    while pending:
        path = pending.pop()
        node = path.node
        if (key := (node, path.output, path.branch or path.divisor)) in seen:
            continue
        seen.add(key)
        if declared and _DECLARED in node.metadata:
            count = node.metadata[_DECLARED]
            yield path, _sum_at(node) if count is None else _mean_over(count)
            continue
        constant = _constant(node)
        if constant == 0:
            if operation(node) == "Div":
                yield path, _mean_over(0.0)
            continue
        path, below = _through(path._replace(in_torch_mean=True) if TORCH_MEAN in node.metadata else path, constant)
        if below:
            pending += [path._replace(node=child, output=output) for child, output in reversed(below)]
        else:
            yield path, _conclude(path)


def _mean_over(count: float) -> Reduction:
    return Reduction(count, count, count)


def _sum_at(node: Node) -> Reduction:
    """One summand speaks for its terms: no penalty, and one of torch's own loss functions if there is one."""
    found = sorted(_read(_Path(node), declared=False), key=lambda each: (each[1].penalty, not is_loss(each[0].node)))
    return Reduction(terms=found[0][1].terms or 1.0) if found else Reduction()


def _through(path: _Path, constant: float | None) -> tuple[_Path, list[Edge]]:
    """Take in what the node itself does. Return the nodes below it in which the loss is linear."""
    node, name = path.node, operation(path.node)
    if not (below := operands_of(node)):
        return path, []
    if type(node).__name__ in _HANDING_ON:
        return path, [edge for edge in node.next_functions[path.output :][:1] if edge[0] is not None]
    if constant is not None:
        ratio = constant if name == "Div" else 1 / constant
        path = path._replace(divisor=path.divisor * ratio)
        if path.in_torch_mean:  # torch's own division is by the count, and its other constants are not
            counts = name == "Div" and not path.reduced
            return path._replace(size=path.size * ratio, mean=True) if counts else path, below
        origin = node.metadata.get(ORIGIN, Origin())
        return path._replace(constants=(*path.constants, _Constant(ratio, name == "Div", origin))), below
    if is_loss(node):
        if node._saved_reduction != UNREDUCED:
            path = _reduced(path, node)
        return path._replace(kept=path.kept + _labels(node)) if not path.mean else path, []
    if name in ("Mean", "Sum", "Nansum"):
        return _reduced(path, node) if shape_of(below[0]) else path, below
    if name == "Dot" and not path.reduced:
        totals = tuple(float(each.sum()) for each in _fixed_operands(node))
        return _reduced(path, node)._replace(kept=totals, normalised=_among(1, totals)), []
    if name == "Pow" and not path.reduced and getattr(below[0][0], "_saved_ord", nan) == node._saved_exponent:
        return _reduced(path, below[0][0]), []
    if name == "Stack" and not shape_of(below[0]):  # of the loss's terms, or of single examples
        doubt = path.in_doubt or path.mean
        return path._replace(terms=1.0, size=1.0, counts=(), branch=None, mean=False, in_doubt=doubt), below
    if name in ("Mul", "Div") and len(below) == 2:  # a learned weight leaves the loss linear in the other factor
        data = [edge for edge in below if reads_examples(edge[0])]
        return path, data if len(data) == 1 and (name == "Mul" or data[0] is below[0]) else []
    if name in MASKS:
        return path if path.mean else _masked(path), below
    return path, below if name in TRANSPARENT else []


def _reduced(path: _Path, node: Node) -> _Path:
    operand = operands_of(node)[0]
    shape, count, averages = shape_of(operand), reduced_count(node, operand), is_mean(node)
    over_examples = not shape or 0 in reduced_axes(node)  # they lie along the first axis
    repeats = path.terms / (path.size or 1.0)  # of the sums above this node
    scale, branch = count if averages else 1, path.branch or (node, path.divisor)
    path = path._replace(divisor=path.divisor * scale, size=path.size * scale, terms=path.terms * count, branch=branch)
    if not over_examples:
        may_be_time = TIME_FIRST in node.metadata or operation(operand[0]) == "Stack"
        return path._replace(in_doubt=True) if may_be_time and averages != path.mean else path
    if averages:
        return path._replace(mean=True, in_doubt=False, repeats=repeats, counts=(count, *shape[:1]))
    counts = (count, *accumulate(shape, mul), prod(shape[:1]) * prod(shape[2:]))
    # In `losses.sum(0).mean()`, either axis could be that of the examples.
    mean = path.mean and path.in_torch_mean
    return path._replace(
        counts=counts, hints=(_unflattened(operand),), mean=mean, in_doubt=path.in_doubt or path.mean > mean
    )


def _unflattened(edge: Edge) -> float:
    """The number of sequences, if the tensor's rows are their tokens."""
    rows = shape_of(edge)[:1]
    while (children := operands_of(edge[0])) and (shape := shape_of(children[0])):
        if shape[:1] != rows:
            return shape[0] if operation(edge[0]) in VIEWS else 0
        edge = children[0]
    return 0


def _labels(node: Node) -> tuple[float, ...]:
    if not hasattr(node, "_saved_ignore_index"):
        return ()
    if node._saved_reduction != UNREDUCED:
        return (float(node._saved_total_weight),)
    return (float((node._saved_target != signed(node._saved_ignore_index)).sum()),)


def _masked(path: _Path) -> _Path:
    for mask in _masks(path.node):
        total = float(mask.sum())
        path = path._replace(kept=(*path.kept, total, total * prod(shape_of((path.node, 0))) / max(1, mask.numel())))
        path = path._replace(normalised=path.normalised or (mask.is_floating_point() and _among(total, (1,))))
    return path


def _conclude(path: _Path) -> Reduction:
    """Decide which of the constants is a count, and which could be."""
    counts = (*path.counts, *path.kept)
    mean, size = path.mean, path.size
    named, doubts = 0.0, [path.divisor] if path.in_doubt or path.normalised else []
    for ratio, divides, origin in path.constants:
        if not mean and 0 in path.kept and divides and ratio <= 1 and (origin.total or not any(origin.lengths)):
            return _mean_over(0.0)  # nothing is kept, and the count was clamped
        total = (ratio if divides else 1 / ratio,) if origin.total else ()
        lengths = total or origin.lengths
        if not mean and len(lengths) == 1 and _is_multiple(ratio, lengths[0], counts):
            named = lengths[0]
            if _among(named, counts) or _among(ratio, counts) or (total and _among(named / 2, counts)):
                mean, size = True, size * ratio
                continue
        if mean:
            doubts += [length for length in lengths if _among(length, counts)]
        else:
            doubts += [*lengths, *origin.widths]
            if not _among(ratio, lengths) and not (origin.literal and ratio <= 2):  # nobody means 0.5 as 1 / len(x)
                suspects = (ratio, ratio / 2, *origin.earlier)
                doubts += [count for count in (*counts, *path.hints) if count and _among(count, suspects)]
    if mean and not path.mean:  # one constant is the count, so the others are in doubt only if they read it too
        others = [each.origin.lengths for each in path.constants if each.origin.lengths]
        doubts = [named] if sum(_among(named, lengths) for lengths in others) > 1 else []
    return Reduction(
        divisor=path.divisor,
        terms=path.terms,
        size=size if mean else 0.0,
        repeats=path.repeats,
        named=named,
        counts=(*path.hints, *counts),
        doubts=tuple(doubts),
        additive=path.reduced,
    )


def _is_multiple(ratio: float, length: float, counts: Sequence[float]) -> bool:
    """Whether a divisor is a whole multiple of a length, and not its square."""
    if not (length and isfinite(multiple := ratio / length) and _among(multiple, (max(1, round(multiple)),))):
        return False
    return multiple < 2.5 or not _among(multiple, (length,)) or _among(ratio, counts)


def _among(value: float, others: Sequence[float]) -> bool:
    return any(isclose(value, other, rel_tol=1e-6) for other in others)


def _masks(node: Node) -> list[Tensor]:
    if operation(node) == "Mul":
        return _fixed_operands(node)
    if operation(node) == "MaskedFill":
        return [~node._saved_mask]
    when_true, when_false = (child is not None for child, _ in node.next_functions)
    return [] if when_true and when_false else [node._saved_condition == when_true]


def _constant(node: Node) -> float | None:
    """The size of the fixed number by which the node multiplies or divides, if that is what it does."""
    name = operation(node)
    if name not in ("Mul", "Div") or len(operands_of(node)) > 1 or (name == "Div" and not node.next_functions[0][0]):
        return None
    for operand in _fixed_operands(node):
        if operand.ndim == 0 or (operand.numel() == 1 and not shape_of(operands_of(node)[0])):
            # `float` fails on a saved Python number under a dispatch mode.
            return abs(float(cast(float, (operand.reshape(()) if operand.ndim else operand).tolist())))
    return None


def _fixed_operands(node: Node) -> list[Tensor]:
    saved = (getattr(node, name, None) for name in ("_saved_other", "_saved_self", "_saved_tensor"))
    operands = (
        torch.tensor(value, dtype=torch.float64, device="cpu") if isinstance(value, int | float) else value
        for value in saved
    )
    return [operand for operand in operands if operand is not None and not operand.requires_grad]
