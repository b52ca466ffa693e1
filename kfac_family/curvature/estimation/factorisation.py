"""The factorisation of blocks, shared out among the ranks, which does not give up."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kfac_family.core import settings, trees
from kfac_family.core.precision import off_mps
from kfac_family.core.ranks import Ranks, share_out
from kfac_family.curvature.approximations.factors import diagonal
from kfac_family.curvature.approximations.rule import DIAGONALS, INPUTS, Inverses, Rule
from kfac_family.curvature.estimation.block import Block
from kfac_family.curvature.estimation.stacks import stacks
from kfac_family.damping.splits import Damping
from kfac_layers.blockwise import diagonal_places

MORE_DAMPING = (1e2, 1e4, 1e8, 1e16)
EVENTS = ("retried in float64", "retried with more damping", "kept the last factorisation")
CHANGES_STATE = """\
The factorisation of {} changes its own state or its moments. It runs on one rank only, and may be retried: \
return what is new, and read it from `inverses` next time."""


def factorise(
    blocks: Sequence[Block], damping: Callable[[Block], Damping], ranks: Ranks, like: Tensor, checked: bool
) -> Tensor | None:
    """Give each block new inverses.

    If `checked`, the host waits to see each result, and mends a failure at once. Otherwise the caller must look at
    the number returned, which is finite if all the inverses are.
    """
    checked |= ranks.size > 1  # they wait for each other anyway
    owners = share_out(list(map(_cost, blocks)), ranks.size) if ranks.size > 1 else [0] * len(blocks)
    mine = {blocks[index]: index for index, owner in enumerate(owners) if owner == ranks.index}
    attempts: dict[Block, Inverses | None] = {}
    totals = [like.new_zeros(())]
    for stack in stacks(mine, like.is_cpu, lambda block: damping(block).l2):
        before = _state(stack.first.rule) if ranks.size > 1 else []
        attempt = _attempt(rule := stack.rule(), damping(stack.first), like.dtype)
        stack.hand_back(rule)
        if before and list(map(id, before)) != list(map(id, _state(stack.first.rule))):
            raise ValueError(CHANGES_STATE.format(rule.describe()))
        attempts |= zip(stack.blocks, stack.shares(attempt), strict=True)
        if not checked:
            totals += [tensor.sum() for tensor in trees.tensors(attempt)]
    usable = _finite(list(attempts.values())) if checked else (each is not None for each in attempts.values())
    own = {}  # by block and number of `EVENTS`
    for (block, result), good in zip(attempts.items(), usable, strict=True):
        result, events = (result, 0) if good else _recover(block.rule, damping(block), like.dtype)
        own[mine[block], events] = result if events < len(EVENTS) else ()
    for (index, events), result in ranks.pool(own, like).items():
        block = blocks[index]
        block.events = block.events | {event: block.events.get(event, 0) + 1 for event in EVENTS[:events]}
        if events < len(EVENTS):
            block.rule.install(result)
            block.factorised = True
    return None if checked else torch.stack(totals).sum()


def _state(rule: Rule) -> list[Any]:
    declared = [getattr(rule, name) for name in rule.state_names]
    return declared + [value for name, value in vars(rule).items() if name not in rule.transient]


def _cost(block: Block) -> int:
    return sum(moment.numel() * moment.shape[-1] for moment in trees.tensors(block.rule.moments) if moment.ndim)


def _attempt(rule: Rule, damping: Damping, dtype: torch.dtype, working: torch.dtype | None = None) -> Inverses | None:
    if damping.value.is_mps:
        moved = rule.with_state(lambda name: off_mps(getattr(rule, name)))
        result = _attempt(moved, off_mps(damping), dtype, working)
        return trees.mapped(lambda tensor: tensor.to(damping.value.device), result)
    moments = trees.mapped(partial(_cast, working or dtype), rule.moments)
    if damping.relaxed and INPUTS in moments and DIAGONALS[INPUTS] not in moments:  # so it is A itself
        moment = moments[INPUTS]
        moments[INPUTS] = moment.scatter(2, diagonal_places(moment), diagonal(moment) * (1 + damping.ridge))
    versions = [(tensor, tensor._version) for tensor in trees.tensors(rule.moments)]
    try:
        inverses = rule.factorise(moments, damping._replace(value=damping.value.to(working or dtype)))
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return None
    if any(tensor._version != version for tensor, version in versions):
        raise ValueError(CHANGES_STATE.format(rule.describe()))
    return {} if inverses is None else _as_stored(inverses, rule, dtype)


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _as_stored(result: Any, rule: Rule, dtype: torch.dtype) -> Any:
    """Contiguous tensors in plain dicts and tuples, as after a checkpoint: other strides would round differently."""
    if isinstance(result, Tensor):
        return _cast(dtype, result).contiguous()
    if isinstance(result, dict):
        return {name: _as_stored(inner, rule, dtype) for name, inner in result.items()}
    if isinstance(result, tuple | list):
        return tuple(_as_stored(inner, rule, dtype) for inner in result)
    raise TypeError(
        f"The factorisation of {rule.describe()} holds {settings.sketch(result)}. "
        "`factorise` and `invert` return tensors, or dicts or tuples of them."
    )


def _finite(results: Sequence[Inverses | None]) -> list[bool]:
    """Whether each result is usable, with one synchronisation for them all."""
    parts = [trees.tensors(result) for result in results]
    sums = [torch.stack([tensor.sum() for tensor in tensors]).sum() for tensors in parts if tensors]
    flags = iter(torch.stack(sums).isfinite().tolist() if sums else [])
    return [next(flags) if tensors else result is not None for result, tensors in zip(results, parts, strict=True)]


def _recover(rule: Rule, damping: Damping, dtype: torch.dtype) -> tuple[Inverses | None, int]:
    """Return a usable result, or none, and how many of the `EVENTS` it took."""
    floor = damping.value
    with suppress(LookupError):  # a rule on gradients need not know its trace
        floor = floor.clamp(min=torch.finfo(dtype).eps ** 2 * rule.trace() / rule.layout.inputs / rule.layout.outputs)
    for events, each in [(1, damping), *((2, Damping(floor * factor, damping.l2)) for factor in MORE_DAMPING)]:
        result = _attempt(rule, each, dtype, torch.float64)
        if _finite([result])[0]:
            return result, events
    return None, len(EVENTS)
