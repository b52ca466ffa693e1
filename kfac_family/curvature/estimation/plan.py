"""Divides the parameters into blocks, from the layouts in which they have been seen."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from kfac_layers import Layout, Piece

WHOLE = "parameter"  # the kind of a block that no adapter shaped

UNSEEN = "no adapter saw it used as a layer's weight or bias"
PARTLY = "an operation that no adapter knows uses it too"
TIED = "it is used in layouts that do not fit one matrix, as tied weights are, or only in part"


def whole(name: str, shape: torch.Size) -> Layout:
    """A parameter by itself, as its first axis longer than 1 against the rest."""
    rows = next((length for length in shape if length > 1), 1)
    return Layout(WHOLE, (Piece.of_view(name, torch.empty(shape, device="meta").view(1, rows, -1)),))


def plan(
    seen: Iterable[Layout], shapes: Mapping[str, torch.Size], estimators: Mapping[str, int], trainable: Collection[str]
) -> tuple[list[Layout], set[str]]:
    """Return the blocks, and the names of the parameters that were seen but fit none.

    Only the parameters in `shapes` count. Layouts that share a piece become one block.
    The result does not depend on the order of `seen`, so that ranks agree on it.
    """
    layouts = [replace(each, pieces=tuple(piece for piece in each.pieces if piece.name in shapes)) for each in seen]
    layouts.sort(key=repr)
    misfits = _misfits(layouts, shapes)
    blocks: list[Layout] = []
    for layout in layouts:
        pieces = [piece for piece in layout.pieces if piece.name not in misfits]
        # A wholly frozen layer keeps its block, for when it thaws.
        pieces = [piece for piece in pieces if piece.name in trainable] or pieces
        for estimator in dict.fromkeys(estimators[piece.name] for piece in pieces):
            block = replace(layout, pieces=tuple(piece for piece in pieces if estimators[piece.name] == estimator))
            for other in [other for other in blocks if not set(other.pieces).isdisjoint(block.pieces)]:
                blocks.remove(other)
                block = replace(other, pieces=tuple(dict.fromkeys(other.pieces + block.pieces)))
            blocks.append(block)
    return blocks, misfits


def _misfits(layouts: Sequence[Layout], shapes: Mapping[str, torch.Size]) -> set[str]:
    """The parameters whose pieces do not cover each entry exactly once, or that were also seen whole."""
    pieces: dict[str, set[tuple[Piece, bool]]] = {}
    for layout in layouts:
        for piece in layout.pieces:
            pieces.setdefault(piece.name, set()).add((piece, layout.one_hot))
    untiled = {name for name, own in pieces.items() if not _tiles([piece for piece, _ in own], shapes[name].numel())}
    return untiled.union(*(layout.names for layout in layouts if layout.kind == WHOLE))


def _tiles(pieces: list[Piece], size: int) -> bool:
    if sum(torch.Size(piece.size).numel() for piece in pieces) != size:
        return False
    covered = torch.zeros(size, dtype=torch.bool, device="cpu")
    for piece in pieces:
        piece.window(covered).fill_(True)
    return bool(covered.all())
