"""Whether the losses of a batch's chunks and ranks add or average. Where both could be meant, it refuses."""

from collections.abc import Sequence
from itertools import zip_longest
from math import isclose, isfinite, nan
from typing import NamedTuple

from kfac_family.core.ranks import Ranks
from kfac_layers.reductions.reading import Reduction

type Chunk = Sequence[Reduction]  # the summands of its loss

NOTHING = Reduction(0.0, 0.0)
SAY_WHICH = """\
The losses of the chunks (or ranks) could be meant to be averaged or added: {}. Say which, where the loss is returned:

    kfac_family.as_mean(loss, len(x))  # the whole is their mean, weighted by these counts
    kfac_family.as_sum(loss)           # the whole is their sum"""


def speaker(chunk: Chunk) -> Reduction:
    """The summand whose divisor is the chunk's weight, up to a factor that all chunks share."""
    return next((each for each in chunk if each.divisor and not each.penalty), NOTHING)


def weight_of(chunk: Chunk) -> float:
    """Up to that factor. A sum of no terms weighs nothing, even if its examples count towards the others' mean."""
    return speaker(chunk).divisor if any(each.terms for each in chunk) else 0.0


def is_empty(chunk: Chunk) -> bool:
    """Whether it says nothing about the data, as when its labels are all ignored."""
    return not any(each.divisor and each.terms and not each.penalty for each in chunk)


class Extent(NamedTuple):
    """All the chunks of a batch, on all ranks."""

    chunks: int = 0
    factor: float = 0.0  # by which the sum of `divisor * loss` over them becomes the whole batch's loss
    terms: float = 0.0
    summed: bool = False  # whether the loss may grow with the batch

    @classmethod
    def of(cls, own: Sequence[Chunk], ranks: Ranks, average: bool = False) -> "Extent":
        """With `average`, the chunks are separate batches, whose mean is wanted whatever their reduction."""
        chunks = [[Reduction(*each) for each in chunk] for rank in ranks.exchange(own) for chunk in rank]
        live = [chunk for chunk in chunks if speaker(chunk).divisor]
        speakers = [speaker(chunk) for chunk in live]
        total = sum(each.divisor for each in speakers)
        if not all(isfinite(each.divisor) for chunk in live for each in chunk):
            total = nan  # the step is skipped, as for any other batch that is not finite
        elif len(live) > 1 and not average and not _averaged(live):
            total = speakers[0].divisor
        summed = not all(each.size for each in speakers)
        return cls(len(chunks), 1 / total if total else 0.0, sum(each.terms for each in speakers), summed)


def rank_shares(ranks: Sequence[Sequence[Reduction]]) -> list[float]:
    """Each rank's part in DDP's mean, from its backward passes: by their counts if those divide them, else equal."""
    divisors = [sum(each.divisor for each in passes) / max(1, len(passes)) for passes in ranks]
    live = [passes for passes, divisor in zip(ranks, divisors, strict=True) if divisor]
    counts = [
        [sum(way) for way in zip(*(_counts(each) for each in passes if each.divisor), strict=False)] for passes in live
    ]
    if not any(_proportional([each for each in divisors if each], way) for way in zip(*counts, strict=False)):
        divisors = [float(bool(each)) for each in divisors]
    return [each / (sum(divisors) or 1.0) for each in divisors]


def _averaged(chunks: Sequence[Chunk]) -> bool:
    speakers = [speaker(chunk) for chunk in chunks]
    weights = [each.divisor for each in speakers]
    columns = list(zip_longest(*([each for each in chunk if not each.penalty] for chunk in chunks), fillvalue=NOTHING))
    columns = [column for column in columns if any(each.divisor for each in column)]
    verdicts = {_is_mean([each for each in column if each.divisor]) for column in columns}
    if len(verdicts) > 1:
        raise _in_doubt("some terms of the loss are means and others are sums")
    averaged = verdicts.pop()
    if averaged and not all(_proportional([each.divisor for each in column], weights) for column in columns):
        raise _in_doubt("the loss's terms are means over different counts, so no one weight for a chunk suits them all")
    if not averaged and not _same(weights):
        raise _in_doubt("they do not have the same terms")
    penalties = [[each for each in chunk if each.penalty] for chunk in chunks]
    if any(penalties) and not averaged:
        raise _in_doubt("a penalty on the weights stands beside a sum, and adding would count it once for each chunk")
    for column in zip_longest(*penalties, fillvalue=NOTHING):
        by_count = any(doubt in speakers[0].counts for doubt in column[0].doubts)
        if by_count or not _same([each.divisor for each in column]):
            raise _in_doubt("a penalty on the weights depends on the chunk")
    return averaged


def _is_mean(column: Sequence[Reduction]) -> bool:
    """For one term of the loss, as each chunk has it."""
    if not all(each.additive for each in column):
        raise _in_doubt("a term is neither a sum nor a mean over the examples, or is a function of one")
    divisors = [each.divisor for each in column]
    ways = list(zip(*map(_counts, column), strict=False))
    sizes = [each.size for each in column]
    if any(sizes) and not _same([each.repeats for each in column]) and not _proportional(divisors, ways[0]):
        raise _in_doubt("each adds up another number of means")
    if not _same(divisors) or (any(sizes) and not _same(sizes)):
        if _same(divisors) or not any(_proportional(divisors, way) for way in (sizes, *ways)):
            raise _in_doubt("they are scaled by different constants, which are not their numbers of examples")
        return True
    for doubt in column[0].doubts:
        is_the_total = not any(sizes) and _is_total(doubt, column)
        if not is_the_total and all(any(_same([doubt, other]) for other in each.doubts) for each in column):
            raise _in_doubt(f"each is scaled by a number that may be a constant, or may follow its size of {doubt:g}")
    return all(sizes)


def _is_total(number: float, column: Sequence[Reduction]) -> bool:
    """Whether this is a count of the whole batch, as in `sum / len(all_labels)`, and of no single chunk."""
    ways = list(zip(*(each.counts for each in column), strict=False))
    return any(_same([number, sum(way)]) for way in ways) and not any(_same([number, *way]) for way in ways)


def _counts(reduction: Reduction) -> list[float]:
    return [reduction.terms, reduction.size, reduction.named, *reduction.counts]


def _proportional(values: Sequence[float], counts: Sequence[float]) -> bool:
    return all(counts) and _same([value / count for value, count in zip(values, counts, strict=True)])


def _same(values: Sequence[float]) -> bool:
    return all(isclose(value, values[0], rel_tol=1e-5) for value in values)


def _in_doubt(reason: str) -> ValueError:
    return ValueError(SAY_WHICH.format(reason))
