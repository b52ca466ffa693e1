"""The factorisation of blocks, shared out among the ranks, which does not give up."""

from collections.abc import Callable, Sequence
from copy import copy

import torch
from torch import Tensor

from kfac_family.curvature.block import Block
from kfac_family.curvature.factors import diagonal
from kfac_family.curvature.rule import INPUTS, Rule
from kfac_family.curvature.stacks import stacks
from kfac_family.damping.splits import Damping
from kfac_family.precision import off_mps
from kfac_family.ranks import Ranks, share_out
from kfac_family.tally import Sums

MORE_DAMPING = (1e2, 1e4, 1e8, 1e16)
EVENTS = ("retried in float64", "retried with more damping", "kept the last factorisation")


def factorise(
    blocks: Sequence[Block], damping: Callable[[Block], Damping], ranks: Ranks, like: Tensor, checked: bool
) -> Tensor | None:
    """Give each block new inverses.

    If `checked`, the host waits to see each result, and mends a failure at once. Otherwise the caller must look at
    the number returned, which is finite if all the inverses are.
    """
    checked |= ranks.size > 1  # they wait for each other anyway
    costs = [sum(m.numel() * m.shape[-1] for m in block.rule.moments.values() if m.ndim) for block in blocks]
    mine = {blocks[index]: index for index, owner in enumerate(share_out(costs, ranks.size)) if owner == ranks.index}
    attempts: dict[Block, Sums] = {}
    totals = [like.new_zeros(())]
    for stack in stacks(mine, like.is_cpu, lambda block: damping(block).l2):
        # A rule may hand on an inverse that it keeps.
        attempt = _attempt(stack.rule("moments", *stack.first.rule.applied_from), damping(stack.first), like.dtype)
        attempts |= zip(stack.blocks, stack.shares(attempt), strict=True)
        if not checked:
            totals += [tensor.sum() for tensor in attempt.values()]
    usable = _finite(list(attempts.values())) if checked else map(bool, attempts.values())
    own: dict[tuple[int, int, str], Tensor] = {}  # by block, number of `EVENTS` and name
    for (block, result), good in zip(attempts.items(), usable, strict=True):
        result, stage = (result, 0) if good else _recover(block.rule, damping(block), like.dtype)
        own |= {(mine[block], stage, name): tensor for name, tensor in (result or {"": like}).items()}
    results: dict[tuple[int, int], Sums] = {}
    for (index, stage, name), tensor in ranks.merge(own, like).items():
        results.setdefault((index, stage), {})[name] = tensor
    for (index, stage), result in results.items():
        block = blocks[index]
        block.events.update({event: block.events.get(event, 0) + 1 for event in EVENTS[:stage]})
        if stage < len(EVENTS):
            block.rule.install(result)
    return None if checked else torch.stack(totals).sum()


def _attempt(rule: Rule, damping: Damping, dtype: torch.dtype, working: torch.dtype | None = None) -> Sums:
    if damping.value.is_mps:
        moved = copy(rule)
        vars(moved).update(off_mps(vars(rule)))
        result = _attempt(moved, Damping(**off_mps(damping._asdict())), dtype, working)
        return {name: tensor.to(damping.value.device) for name, tensor in result.items()}
    moments = {name: moment.to(working or dtype) for name, moment in rule.moments.items()}
    if damping.relaxed and INPUTS in moments:
        moments[INPUTS] = moments[INPUTS].clone()
        diagonal(moments[INPUTS]).mul_(1 + damping.ridge)
    try:
        inverses = rule.factorise(moments, damping._replace(value=damping.value.to(working or dtype)))
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return {}
    # Contiguous, as they are after a checkpoint or an exchange: other strides would round differently.
    return {name: tensor.to(dtype).contiguous() for name, tensor in inverses.items()}


def _finite(results: Sequence[Sums]) -> list[bool]:
    """Whether each result is usable, with one synchronisation for them all."""
    sums = [torch.stack([tensor.sum() for tensor in result.values()]).sum() for result in results if result]
    flags = iter(torch.stack(sums).isfinite().tolist() if sums else [])
    return [bool(result) and next(flags) for result in results]


def _recover(rule: Rule, damping: Damping, dtype: torch.dtype) -> tuple[Sums, int]:
    """Return a usable result, or none, and how many of the `EVENTS` it took."""
    floor = damping.value.clamp(
        min=torch.finfo(dtype).eps ** 2 * rule.trace() / rule.layout.inputs / rule.layout.outputs
    )
    for stage, each in [(1, damping), *((2, Damping(floor * factor, damping.l2)) for factor in MORE_DAMPING)]:
        result = _attempt(rule, each, dtype, torch.float64)
        if _finite([result])[0]:
            return result, stage
    return {}, len(EVENTS)
