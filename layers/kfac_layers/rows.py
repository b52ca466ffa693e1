"""The uses of one block as rows `a` and `g`, made a chunk at a time so that memory stays bounded."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain, starmap
from typing import TypeGuard

import torch
from torch import Tensor

from kfac_layers.blockwise import blockwise
from kfac_layers.gram import gram, slides, sliding_gram
from kfac_layers.layout import Layout, Piece
from kfac_layers.use import Use

CHUNK_ELEMENTS = {"cpu": 2**20 + 2**16}
ACCELERATOR_CHUNK_ELEMENTS = 2**24
# A wide layer gets larger chunks, up to a limit, or adding up their Gram matrices would cost more than making them.
EFFICIENT_ROWS, WIDE_CHUNK_ELEMENTS = 1024, 2**23
NARROW = 64

type Gradients = Mapping[Use, Tensor]
type Grams = dict[int | None, Tensor]  # by the width of their blocks
type Chunk = tuple[Sequence[Use], slice]
type Slabs = Callable[[Sequence[Use], slice], Iterator[Tensor]]


class Rows:
    """Vectors of one width, in chunks of shape (groups, examples, positions, width). Padding is zero.

    A chunk holds whole examples. Sums do not need that, and take it in `slabs` of positions if those are given.
    """

    def __init__(
        self, chunks: Sequence[Chunk], make: Callable[[Sequence[Use], slice], Tensor], slabs: Slabs | None = None
    ) -> None:
        self._chunks, self._make, self._slabs = chunks, make, slabs
        self.shared_gram: Grams | None = None  # where equal rows keep their Gram matrix, once it is made
        self._only: list[Tensor] = []  # a single chunk is made once
        self._moment: tuple[Tensor, int] | None = None

    @classmethod
    def of(cls, matrix: Tensor) -> "Rows":
        """The rows of a matrix (groups, rows, width), each an example of its own."""
        return cls([((), slice(None))], lambda uses, examples: matrix.unsqueeze(2))

    def __iter__(self) -> Iterator[Tensor]:
        if len(self._chunks) > 1:
            return (self._make(*chunk) for chunk in self._chunks)
        self._only = self._only or [self._make(*chunk) for chunk in self._chunks]
        return iter(self._only)

    def sum(self, term: Callable[[Tensor], Tensor]) -> Tensor:
        """Add up a new tensor computed from each chunk, given as (groups, rows, width)."""
        parts = chain.from_iterable(starmap(self._slabs, self._chunks)) if self._slabs else self
        return reduce(Tensor.add_, (term(part.flatten(1, 2)) for part in parts))

    def gram(self, block_width: int | None = None) -> Tensor:
        """The sum of x x', as (groups, width, width), or its diagonal blocks as (groups, width, block_width)."""

        def term(rows: Tensor) -> Tensor:
            return gram(rows) if block_width is None else blockwise(lambda x: x @ x.mT, block_width, rows.mT)

        if self.shared_gram is None:
            return self.as_second_moment(self.sum(term))
        if block_width not in self.shared_gram:
            self.shared_gram[block_width] = self.sum(term)
        return self.as_second_moment(self.shared_gram[block_width].clone())

    def squares(self) -> Tensor:
        """The diagonal of `gram`, as (groups, width, 1)."""
        return self.as_second_moment(self.sum(lambda rows: rows.square().sum(1).unsqueeze(-1)))

    def gave_second_moment(self, tensor: Tensor | None) -> bool:
        """Whether this very tensor, unchanged, is what `gram` or `squares` last returned."""
        return self._moment is not None and self._moment[0] is tensor and self._moment[1] == tensor._version

    def as_second_moment(self, moment: Tensor) -> Tensor:
        """Note that this is their Gram matrix or its diagonal, and return it."""
        self._moment = moment, moment._version
        return moment

    def total(self) -> Tensor:
        """The sum of x, as (groups, width, 1)."""
        return self.sum(lambda rows: rows.sum(1).unsqueeze(-1))

    def gram_times(self, vector: Tensor, block_width: int | None = None) -> Tensor:
        """`gram` times a vector, without forming the matrix."""
        return self.sum(lambda rows: blockwise(lambda x, v: x @ (x.mT @ v), block_width, rows.mT, vector))


class OneHotRows(Rows):
    """Rows whose sums are counts of indices, which need no dense chunk."""

    counts: Tensor

    def squares(self) -> Tensor:
        return self.as_second_moment(self.counts.clone())

    def total(self) -> Tensor:
        return self.counts.clone()


class Sample:
    """The rows of one block in one evaluation.

    Uses with equally many examples are taken to be further positions of the same examples, in the order
    of their calls: the time steps of a cell. `pooled` averages `a` and sums `g` over an example's positions.
    Only the examples `first::stride` are read.
    """

    def __init__(
        self,
        layout: Layout,
        uses: Sequence[Use],
        like: Tensor,
        *,
        pooled: bool = False,
        first: int = 0,
        stride: int = 1,
    ) -> None:
        self.layout, self.uses, self.like, self.pooled = layout, uses, like, pooled
        self._live = {use: use.live for use in uses if use.live is not None}
        self._shared_gram: Grams | None = None
        strands: dict[int, list[Use]] = {}
        for use in uses:
            strands.setdefault(use.examples, []).append(use)
        width = max(layout.inputs, layout.outputs)
        budget = CHUNK_ELEMENTS.get(like.device.type, ACCELERATOR_CHUNK_ELEMENTS)
        budget = max(budget, min(EFFICIENT_ROWS * width, WIDE_CHUNK_ELEMENTS))
        self._rows_at_once = max(1, budget // (layout.groups * width))
        # The patches of one volume or large image can take many times the memory of the whole training step.
        self._oversized = not layout.one_hot and any(use.positions > 2 * self._rows_at_once for use in uses)
        self._chunks: list[Chunk] = []
        for examples, strand in strands.items():
            span = stride * max(1, self._rows_at_once // _positions(strand))
            starts = range(first % min(stride, examples), examples, span)
            self._chunks += [(strand, slice(start, min(start + span, examples), stride)) for start in starts]
        read = sum(_length(examples) * _positions(strand) for strand, examples in self._chunks)
        self.rows = sum(use.examples * use.positions for use in uses)  # read or not, padding included
        self.coverage = read / self.rows

    def drop_unreached(self, gradients: Gradients, padded: Tensor | bool = True) -> None:
        """If the batch is `padded`, treat as padding the rows that have no influence on the loss.

        An image goes only as a whole, because ReLUs and max pooling cut off positions that are no padding.
        """
        for use in self.uses:
            if use not in gradients:
                continue
            largest = use.arrange_output(gradients[use]).abs().amax(dim=(0, -1))
            if self.layout.kind in ("conv", "norm") and sum(length > 1 for length in largest.shape[1:]) > 1:
                largest = largest.flatten(1).amax(1, keepdim=True).expand(-1, use.positions)
            reached = (largest.reshape(use.examples, use.positions) != 0) >= padded
            self._live[use] = reached if use.live is None else reached & use.live

    def lengths(self) -> Tensor:
        """How many positions of each example that is read are not padding."""
        return torch.cat([self._mask(*chunk).sum(1) for chunk in self._chunks])

    def count(self) -> Tensor:
        """The number of rows in `inputs`, padding aside."""
        lengths = self.lengths()
        return (lengths.sign() if self.pooled else lengths).sum().to(self.like.dtype)

    def inputs(self) -> Rows:
        if self.layout.one_hot and not self.pooled:
            rows = OneHotRows(self._chunks, self._read_inputs)
            rows.counts = self._count_indices()
            return rows
        if self.pooled:
            return Rows(self._chunks, self._average_inputs)
        plain = Rows(self._chunks, self._read_inputs, self._input_slabs if self._oversized else None)
        plain.shared_gram = None if self._live else self._shared_gram
        return plain

    @staticmethod
    def share_inputs(samples: Iterable["Sample"]) -> None:
        """Let dense layers that read the same memory in the same way, as query, key and value do, share one Gram."""
        dense = [each for each in samples if each.layout.kind == "linear" and len(each.uses) == 1]
        # All are held until the end, so that one address cannot stand for two of them.
        reads = [_values(each.uses[0], slice(None)) for each in dense]
        alike: dict[Hashable, list[Sample]] = {}
        for sample, values in zip(dense, reads, strict=True):
            columns = ((piece.width, _address(values.get(piece, 0.0))) for piece in sample.layout.pieces)
            read = sample.layout.groups, sample.uses[0].positions, *(rows.indices(2**62) for _, rows in sample._chunks)
            alike.setdefault((*columns, *read), []).append(sample)
        for group in alike.values():
            place: Grams | None = {} if len(group) > 1 else None
            for sample in group:
                sample._shared_gram = place

    def outputs(self, gradients: Gradients) -> Rows:
        """The rows of a gradient with respect to the outputs. A use that it does not reach gives zeros."""

        def read(strand: Sequence[Use], examples: slice) -> Tensor:
            values = [use.arrange_output(gradients[use])[:, examples] if use in gradients else 0.0 for use in strand]
            if len(values) == 1 and self._is_ready(only := values[0]):
                return only.view(len(only), _length(examples), -1, self.layout.outputs)
            rows = self._empty(_length(examples), _positions(strand), self.layout.outputs)
            for value, span in zip(values, rows.split([use.positions for use in strand], dim=2), strict=True):
                _fill(span, value)
            self._clear_padding(rows, strand, examples)
            return rows.sum(2, keepdim=True) if self.pooled else rows

        return Rows(self._chunks, read)

    def sliding_gram(self) -> Tensor | None:
        """`inputs().gram()` in fewer operations and with other rounding, if the rows are overlapping patches."""
        (use, *others), (kernel, *bias) = self.uses, self.layout.pieces
        whole = not (others or self._live or self.pooled or self._oversized) and self.coverage == 1
        if not whole or self.layout.kind != "conv" or list(use.readers) != list(self.layout.pieces):
            return None
        if (read := use.readers[kernel]) is None or [use.readers[each] for each in bias] not in ([], [None]):
            return None
        span = 2 * max(1, self._rows_at_once // use.positions)  # lines take at most half the room of patches
        if not slides(read(slice(0, span)), kernel.width):
            return None
        chunks = (read(slice(start, start + span)) for start in range(0, use.examples, span))
        return reduce(Tensor.add_, (sliding_gram(chunk, self.like.dtype, bool(bias)) for chunk in chunks))

    def input_total(self) -> Tensor:
        """`inputs().total()`. With no padding to leave out, the examples are summed before any row is made."""
        if self._live or self.pooled or self.layout.one_hot or self._oversized:
            return self.inputs().total()
        total = self.like.new_zeros(self.layout.groups, self.layout.inputs)
        for strand, examples in self._chunks:
            for use in strand:
                rows = self._empty(1, use.positions, self.layout.inputs)
                sums = {
                    piece: read(examples).sum(1, keepdim=True, dtype=total.dtype) if read else float(_length(examples))
                    for piece, read in use.readers.items()
                }
                self._write_inputs(rows, sums)
                total += rows.sum((1, 2))
        return total.unsqueeze(-1)

    def _is_ready(self, values: Tensor | float) -> TypeGuard[Tensor]:
        """Whether the values can serve as rows with no copy."""
        plain = isinstance(values, Tensor) and values.dtype == self.like.dtype and values.is_contiguous()
        return plain and not self._live and not self.pooled

    def _read_inputs(self, strand: Sequence[Use], examples: slice) -> Tensor:
        rows = self._empty(_length(examples), _positions(strand), self.layout.inputs)
        for use, span in zip(strand, rows.split([use.positions for use in strand], dim=2), strict=True):
            self._write_inputs(span, _values(use, examples))
        self._clear_padding(rows, strand, examples)
        return rows

    def _input_slabs(self, strand: Sequence[Use], examples: slice) -> Iterator[Tensor]:
        """The rows of `_read_inputs`, cut along the first axis of positions."""
        for use in strand:
            values, live = _values(use, examples), self._mask([use], examples)
            views = {piece: value for piece, value in values.items() if isinstance(value, Tensor)}
            depth = next((view.shape[2] for view in views.values() if use.positions > 1), 1)
            live = live.view(len(live), depth, -1)
            thickness = max(1, self._rows_at_once // live.shape[2])
            for start in range(0, depth, thickness):
                slab = slice(start, start + thickness) if depth > 1 else slice(None)
                mask = live[:, slab].flatten(1)
                rows = self._empty(len(mask), mask.shape[1], self.layout.inputs)
                self._write_inputs(rows, values | {piece: view[:, :, slab] for piece, view in views.items()})
                yield rows.masked_fill_(~mask[..., None], 0.0) if self._live else rows

    def _average_inputs(self, strand: Sequence[Use], examples: slice) -> Tensor:
        parts = self._input_slabs(strand, examples) if self._oversized else [self._read_inputs(strand, examples)]
        total = reduce(Tensor.add_, (part.sum(2, keepdim=True) for part in parts))
        return total / self._mask(strand, examples).sum(1).clamp(min=1)[:, None, None]

    def _write_inputs(self, rows: Tensor, values: Mapping[Piece, Tensor | float]) -> None:
        for piece, columns in zip(self.layout.pieces, rows.split(self.layout.widths, dim=3), strict=True):
            value = values.get(piece, 0.0)
            if self.layout.one_hot and isinstance(value, Tensor):
                columns.zero_().scatter_(3, value[None, ..., None].long(), 1.0)
            else:
                _fill(columns, value)

    def _count_indices(self) -> Tensor:
        counts = self.like.new_zeros(self.layout.inputs)
        for strand, examples in self._chunks:
            indices = [read(examples) for use in strand for read in use.readers.values() if read]
            live = self._mask(strand, examples).to(counts.dtype)
            counts.index_add_(0, torch.cat(indices, dim=1).flatten(), live.flatten())
        return counts.view(1, -1, 1)

    def _empty(self, examples: int, positions: int, width: int) -> Tensor:
        # A narrow row of a patch or a channel is a few short runs of memory, while its positions form long ones.
        if width <= NARROW and self.layout.kind in ("conv", "norm"):
            return self.like.new_empty(self.layout.groups, width, examples, positions).movedim(1, -1)
        return self.like.new_empty(self.layout.groups, examples, positions, width)

    def _mask(self, strand: Sequence[Use], examples: slice) -> Tensor:
        true = self.like.new_ones((), dtype=torch.bool)
        masks = [self._live.get(use, true).expand(use.examples, use.positions)[examples] for use in strand]
        return torch.cat(masks, dim=1)

    def _clear_padding(self, rows: Tensor, strand: Sequence[Use], examples: slice) -> None:
        if self._live:
            rows.masked_fill_(~self._mask(strand, examples)[..., None], 0.0)


def _values(use: Use, examples: slice) -> dict[Piece, Tensor | float]:
    return {piece: read(examples) if read else 1.0 for piece, read in use.readers.items()}


def _address(values: Tensor | float) -> Hashable:
    return (values.data_ptr(), values.shape, values.stride(), values.dtype) if isinstance(values, Tensor) else values


def _fill(target: Tensor, values: Tensor | float) -> None:
    if isinstance(values, Tensor):
        target.view(values.shape).copy_(values)
    else:
        target.fill_(values)


def _length(examples: slice) -> int:
    return len(range(examples.start, examples.stop, examples.step))


def _positions(strand: Sequence[Use]) -> int:
    return sum(use.positions for use in strand)
