"""A table of how each parameter is preconditioned, and one of where each term of the loss gets its curvature."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from torch.nn.parameter import is_lazy

from kfac_family.core import trees
from kfac_family.curvature.approximations.rule import INPUTS
from kfac_family.curvature.estimation.block import Block, sizes_of
from kfac_family.curvature.estimation.plan import WHOLE
from kfac_family.curvature.estimation.preconditioner import Preconditioner
from kfac_family.objective.loss_terms import TermRow
from kfac_family.objective.model import WrappedModel


class Row(NamedTuple):
    parameter: str
    shape: tuple[int, ...]
    layer: str
    approximation: str
    factors: str  # input width and output width
    bytes: int  # of its blocks' state; a shared block counts for its first parameter
    note: str  # the reason for any fallback, and any numerical trouble


class Summary(str):
    """The table as text, with its `rows`, and those for the loss's `terms`, as data."""

    rows: list[Row]
    terms: list[TermRow]

    def __repr__(self) -> str:
        return str(self)


def summarise(wrapped: WrappedModel, preconditioner: Preconditioner | None) -> Summary:
    rows = []
    for name, parameter in wrapped.parameters.items():
        blocks = [block for block in preconditioner.blocks if name in block.layout.names] if preconditioner else []
        if not parameter.requires_grad:
            details = ("", "frozen", "", 0, "")
        elif preconditioner is None:
            details = ("", "exact Gauss-Newton products", "", 0, "")
        elif not blocks:
            details = ("", "not used yet", "", 0, "its block is chosen by the first step or warm start that uses it")
        else:
            details = _describe(name, blocks, preconditioner)
        rows.append(Row(name, () if is_lazy(parameter) else tuple(parameter.shape), *details))
    cells = [("parameter", "shape", "layer", "approximation", "factors (in, out)", "memory", "note")]
    cells += [(row.parameter, "x".join(map(str, row.shape)), *row[2:5], _size(row.bytes), row.note) for row in rows]
    cells.append(("total", "", "", "", "", _size(sum(row.bytes for row in rows)), ""))
    terms = ["", _table([("loss term", "curvature"), *wrapped.terms])] if wrapped.terms else []
    summary = Summary("\n".join([_table(cells), *terms]))
    summary.rows, summary.terms = rows, wrapped.terms
    return summary


def _table(cells: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _describe(name: str, blocks: list[Block], preconditioner: Preconditioner) -> tuple[str, str, str, int, str]:
    first = blocks[0]
    layout, limit = first.layout, preconditioner.blocks.estimator(first).max_width
    notes = [f"fallback: {first.reason}"] if first.reason else []
    if layout.names[0] != name:
        notes.append(f"in the block of {layout.names[0]}")
    else:
        for side, size in sizes_of(layout).items():
            subject = f"the {side.removesuffix('s')} side is"
            if width := first.rule.block_widths.get(side):
                notes.append(f"{subject} in {ceil(size / width)} blocks of {width}")
            elif size > limit and not (first.widths[side] or first.reason or (side == INPUTS and layout.one_hot)):
                notes.append(f"{subject} wider than max_width={limit}")
    notes += [f"{event}: {count}" for block in blocks for event, count in block.events.items()]
    factors = " + ".join(
        (f"{block.layout.groups} x " if block.layout.groups > 1 else "")
        + f"({block.layout.inputs}, {block.layout.outputs})"
        for block in blocks
    )
    states = [block.state() for block in blocks if block.layout.names[0] == name]
    size = sum(tensor.nbytes for tensor in trees.tensors(states))
    kind = "" if layout.kind == WHOLE else layout.kind
    return kind, first.rule.describe(), factors if first.rule.reads_rows else "", size, "; ".join(notes)


def _size(count: int) -> str:
    return "" if not count else f"{count / 2**10:.1f} KiB" if count < 2**20 else f"{count / 2**20:.1f} MiB"
