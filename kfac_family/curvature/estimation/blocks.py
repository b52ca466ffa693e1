"""Keeps the blocks in step with how the parameters are seen to be used."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import partial
from math import inf
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from kfac_family.core.accumulator import ROWS
from kfac_family.core.part import CheckpointError, Part, saved
from kfac_family.core.vectors import Vector
from kfac_family.curvature.approximations.rule import EXAMPLES
from kfac_family.curvature.estimation import plan
from kfac_family.curvature.estimation.block import Block, Widths
from kfac_family.curvature.estimation.estimator import Estimator
from kfac_family.curvature.estimation.memory import refuse_oversized
from kfac_layers import Layout, Use


class Blocks(Part, saved_as="blocks"):
    """A parameter belongs to the first estimator whose pattern matches its name."""

    transient = ("parameters", "assigned", "seen", "by_layout", "of_piece", "of_name", "trainable", "output_layers")
    _edits_containers = False

    inner: tuple[str, ...] = saved("inner parameters", ())  # those that were seen to feed another layer
    positions: dict[str, int] = saved("forward order", {})

    def __init__(self, estimators: Mapping[str, Estimator], strict: bool) -> None:
        self.patterns, self.estimators, self.strict = list(estimators), list(estimators.values()), strict
        self.parameters: Vector = {}
        self.assigned: dict[str, int] = {}
        self.trainable: frozenset[str] = frozenset()
        self.seen: frozenset[Layout] = frozenset()
        self._index({})

    def __iter__(self) -> Iterator[Block]:
        return iter(self.by_layout.values())

    def parts(self, idle: bool = False) -> list[Part]:
        inside = [*(estimator if idle else estimator.source for estimator in self.estimators), *self]
        return [self, *(part for each in inside for part in each.parts(idle))]

    def estimator(self, block: Block) -> Estimator:
        return self.estimators[block.estimator_index]

    def records(self, name: str) -> bool:
        """Whether this parameter's estimator reads the layers' rows."""
        return self.estimators[self.assigned[name]].source.records

    def in_forward_order(self) -> list[Block]:
        """By their first use. Blocks whose layers are not recorded come last, in the order of the parameters."""
        return sorted(self, key=lambda block: min(self.positions.get(name, inf) for name in block.layout.names))

    def include(self, parameters: Vector) -> None:
        assigned = {}
        for name in parameters:
            matches = [index for index, pattern in enumerate(self.patterns) if fnmatchcase(name, pattern)]
            if not matches:
                raise ValueError(f'No estimator\'s pattern matches the parameter {name}. End them with one for "*".')
            assigned[name] = matches[0]
        self.parameters, self.assigned = parameters, assigned

    def refuse_idle_patterns(self) -> None:
        for index, pattern in enumerate(self.patterns):
            if index not in self.assigned.values() and pattern != "*":
                raise ValueError(
                    f"The estimator for {pattern!r} gets no parameter. Patterns are tried in order, "
                    f"on names such as {next(iter(self.parameters))!r}."
                )

    def save_plan(self) -> Callable[[], None]:
        """Return a function that brings back the present division into blocks."""
        return partial(setattr, self, "__dict__", dict(vars(self)))

    def forget(self) -> None:
        """Drop the blocks that are measured from recorded layers. Gradient moments stay."""
        self.seen = frozenset()
        self._index({block.layout: block for block in self if not self.estimator(block).source.records})

    def follow_freezing(self) -> None:
        trainable = frozenset(name for name, tensor in self.parameters.items() if tensor.requires_grad)
        if trainable != self.trainable:
            self.trainable = trainable
            self._plan()

    def see(self, layouts: Iterable[Layout]) -> None:
        if new := set(layouts) - self.seen:
            self.seen |= new
            self._plan()

    @property
    def with_rows(self) -> set[str]:
        return {piece.name for piece in self.of_piece}

    def see_partly(self, names: Iterable[str]) -> None:
        """Note that these parameters are also used whole, by an operation that has no rows."""
        self.see(plan.whole(name, self.parameters[name].shape) for name in names)

    def see_inner(self, names: Iterable[str]) -> None:
        if new := set(names).difference(self.inner):
            self.inner = tuple(sorted(new.union(self.inner)))
            self._index(self.by_layout)

    def see_order(self, positions: Iterable[tuple[str, int]]) -> None:
        earliest = self.positions | {name: min(at, self.positions.get(name, at)) for name, at in positions}
        self.positions = dict(sorted(earliest.items()))  # so that all ranks save the same

    def cover(self, names: Iterable[str]) -> None:
        """Give a block of its own to each of these parameters that has none."""
        if missing := [name for name in names if name not in self.of_name]:
            self._index(self.by_layout | self._wholes(missing, plan.UNSEEN))

    def refuse_oversized(self, rows: Mapping[Block, int], like: Tensor) -> None:
        """Raise if the factors of these new blocks cannot fit, when their first batch has so many rows."""
        kept = [each for block in rows for each in block.entries(self.estimator(block).widths(block, rows[block]))]
        refuse_oversized(kept, [each for block in rows for each in block.entries(block.widths)], like)

    def settle(self, rows: Mapping[Block, int]) -> None:
        """Give these new blocks the widths that they keep, now that the rows of their first batch are known."""
        for block, count in rows.items():
            block.split_into(self.estimator(block).widths(block, count))
            block.awaits_rows = False

    def copy_widths(self, other: "Blocks") -> None:
        """Before the first batch, take over how another set of blocks has split its sides."""
        self.follow_freezing()
        shared = (block for block in other if self.assigned.keys() >= set(block.layout.names))
        self._index({block.layout: self._block(block.layout, block.reason, block.widths) for block in shared})

    def copy_counts(self, other: "Blocks") -> None:
        """After a batch, take over how many rows and examples another's batches have had, since a split reads them."""
        for block in (block for block in self if block.layout in other.by_layout):
            own, theirs = block.rule.moments, other.by_layout[block.layout].rule.moments
            shared = own.keys() & theirs.keys() & {ROWS, EXAMPLES}
            block.rule.moments = own | {name: theirs[name].to(own[name]) for name in shared}

    def group(self, uses: Iterable[Use]) -> dict[Block, list[Use]]:
        grouped: dict[Block, list[Use]] = {}
        for use in uses:
            for block in dict.fromkeys(self.of_piece.get(piece) for piece in use.layout.pieces):
                if block is not None:
                    grouped.setdefault(block, []).append(use)
        return grouped

    def _plan(self) -> None:
        recorded = filter(self.records, self.assigned)
        shapes = {name: self.parameters[name].shape for name in recorded if not is_lazy(self.parameters[name])}
        layouts, misfits = plan.plan(self.seen, shapes, self.assigned, self.trainable)
        blocks = {layout: self.by_layout.get(layout) or self._block(layout, "") for layout in layouts}
        placed = misfits.union(*(layout.names for layout in layouts))
        unseen = [block.layout.names[0] for block in self if block.layout.kind == plan.WHOLE]
        blocks |= self._wholes([name for name in unseen if name not in placed], plan.UNSEEN)
        partly = {layout.names[0] for layout in self.seen if layout.kind == plan.WHOLE} & misfits
        self._index(blocks | self._wholes(partly, plan.PARTLY) | self._wholes(misfits - partly, plan.TIED))

    def _wholes(self, names: Iterable[str], reason: str) -> dict[Layout, Block]:
        layouts = [plan.whole(name, self.parameters[name].shape) for name in names]
        return {layout: self.by_layout.get(layout) or self._block(layout, reason) for layout in layouts}

    def _block(self, layout: Layout, reason: str, widths: Widths | None = None) -> Block:
        index = self.assigned[layout.names[0]]
        reason = reason if self.estimators[index].source.records else ""
        if reason and self.strict:
            raise ValueError(f"strict=True, but {layout.names[0]} can get no factors from its layer: {reason}.")
        return self.estimators[index].block(layout, index, reason, widths)

    def _index(self, blocks: dict[Layout, Block]) -> None:
        # One order, however the blocks were found, so that ranks and resumed runs add up alike.
        order = {name: index for index, name in enumerate(self.parameters)}
        ordered = sorted(blocks, key=lambda layout: (order[layout.names[0]], layout.pieces[0].offset))
        self.by_layout = {layout: blocks[layout] for layout in ordered}
        self.of_piece = {
            piece: block for block in self if block.layout.kind != plan.WHOLE for piece in block.layout.pieces
        }
        self.of_name = {name: block for block in self for name in block.layout.names}
        inner = set(self.inner)
        self.output_layers = frozenset(
            layout for layout in ordered if layout.kind != plan.WHOLE and inner.isdisjoint(layout.names)
        )

    def state(self) -> dict[str, Any]:
        state = super().state()
        state["state"]["seen"] = [asdict(layout) for layout in sorted(self.seen, key=repr)]
        state["state"]["blocks"] = [{"layout": asdict(block.layout), "block": block.state()} for block in self]
        return state

    def load(self, state: dict[str, Any], place: Callable[[Tensor], Tensor]) -> None:
        if (patterns := state["settings"]["patterns"]) != self.patterns:
            raise CheckpointError(f"The checkpoint has estimators for {patterns}, not for {self.patterns}.")
        own = dict(state["state"])
        self.seen = frozenset(map(Layout.from_dict, own.pop("seen")))
        self.trainable, stored = frozenset(), own.pop("blocks")
        super().load(state | {"state": own}, place)
        blocks = {}
        for each in stored:
            layout = Layout.from_dict(each["layout"])
            blocks[layout] = self._block(layout, "", each["block"]["state"]["block widths"])
            blocks[layout].load(each["block"], place)
        self._index(blocks)
