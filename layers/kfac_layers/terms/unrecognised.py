"""The curvature of the summands that no adapter recognised."""

from collections.abc import Container, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from kfac_layers.graph import Edge, Seeds, closure, joined, operation, partials, reduced_axes
from kfac_layers.outputs import Outputs, precise
from kfac_layers.terms.block_hessian import IN_TRAINING, ON_REQUEST, NoHessian, TooLarge, block_hessian
from kfac_layers.terms.boundary import Boundary
from kfac_layers.terms.curvature import CLOSED_FORM, Curvature, Vectors
from kfac_layers.terms.functions import hidden_derivative
from kfac_layers.terms.hessians import Blockwise, Categorical, OutputHessian
from kfac_layers.terms.summands import Parts, Summand, softmax_of

AUTOGRAD, EMPIRICAL = "autograd", "empirical Fisher"
HUBER = frozenset({"HuberLoss", "SmoothL1Loss"})
NO_EXACT_CURVATURE = """\
The loss's term {names} has no Gauss-Newton matrix to give: {reason}. The optimizers use the empirical Fisher for it, \
which an exact operator does not. {advice}"""
ADVICE = "Leave the term out of the closure, or choose other outputs with kfac_family.mark_loss(loss, outputs)."
FLAT_ADVICE = "To count its Hessian as zero, mark it: loss = kfac_family.mark_loss(loss, outputs)."


class Flat(NoHessian):
    """A term whose Hessian is zero, and so says nothing of how far to step."""


class Search:
    """Finds each summand's Hessian. Where there is none it raises if it must be `exact`, or else takes a stand-in."""

    def __init__(self, boundary: Boundary, like: Tensor, exact: bool) -> None:
        self.boundary, self.like, self.exact = boundary, like, exact

    def curvatures(self, parts: Parts) -> Iterator[Curvature]:
        """Summands that read the same outputs go together, since their sum may be convex where one is not."""
        linear = [each for each in parts.summands if each.linear]
        kinked = [each for each in parts.summands if each.curved and each.piecewise_linear]
        groups = [*([each] for each in kinked), *_overlapping(parts.summands, without={*linear, *kinked})]
        hosts = {edge: group for group in groups for each in group for edge in each.outputs}
        known = set(self.boundary.region(term.edge for term, _ in parts.recognised)[1] if linear else ())
        for each in linear:  # such as the second half of `z.exp().mean() - (y * z).mean()`
            if all(edge in hosts for edge in each.outputs):
                hosts[each.outputs[0]].append(each)
            elif all(edge in hosts or edge in known for edge in each.outputs):
                yield Curvature([each.name], "none: it is linear", [], each.seeds, partial(self._empirical, [each]))
            else:
                groups.append([each])
        for group in groups:
            yield from self._together(group)

    def _together(self, group: Sequence[Summand]) -> Iterator[Curvature]:
        seeds = joined(each.seeds for each in group)
        softmaxes = dict.fromkeys(edge for each in group for edge in each.softmaxes)
        hessians: list[OutputHessian] = [_categorical(edge, seeds[edge]) for edge in softmaxes]
        curved = joined({edge: each.seeds[edge] for edge in each.curved} for each in group)
        source = AUTOGRAD if curved else CLOSED_FORM
        try:
            hessians += self._differentiated(group, curved, bool(hessians))
            if not self.exact and self._is_never_curved(hessians, curved):
                hessians = []
                raise Flat("it has no positive curvature on this batch")
        except NoHessian as flaw:
            bent = [each for each in group if not each.linear]
            if len(bent) > 1 and not isinstance(flaw, Flat):
                yield from self._together([bent[0], *(each for each in group if each.linear)])
                yield from (curvature for each in bent[1:] for curvature in self._together([each]))
                return
            source = f"{EMPIRICAL}: {flaw}"
            hessians += self._stand_in(group, curved if hessians else seeds, flaw)
        yield Curvature([each.name for each in group], source, hessians, seeds, partial(self._empirical, group))

    def _differentiated(self, group: Sequence[Summand], curved: Seeds, has_softmax: bool) -> list[OutputHessian]:
        if not curved and has_softmax:
            return []
        if all(each.piecewise_linear for each in group):
            raise Flat("it is piecewise linear" if curved else "it is linear")
        nodes, outputs = self.boundary.region(curved)
        if hidden := hidden_derivative(nodes, order=2):
            raise NoHessian(hidden)
        bottleneck = self.boundary.bottleneck(curved)
        budget = ON_REQUEST if self.exact or all(each.marked for each in group) else IN_TRAINING
        return [block_hessian(curved, [outputs, [bottleneck]] if bottleneck else [outputs], budget, self.like)]

    def _is_never_curved(self, hessians: Sequence[OutputHessian], curved: Seeds) -> bool:
        """Judged by this batch, except that Huber's tails lead to its curved part, and are crossed faster flat."""
        return not any(each.diagonal().any() for each in hessians) and HUBER.isdisjoint(operation(n) for n, _ in curved)

    def _stand_in(self, group: Sequence[Summand], seeds: Seeds, flaw: NoHessian) -> list[OutputHessian]:
        if not self.exact:
            # A term that couples all its rows is no sum over them, and is taken for their mean.
            vectors = self._empirical(group, seeds, as_mean=isinstance(flaw, TooLarge))
            return [Blockwise(outputs, vector.unsqueeze(-1)) for outputs, vector in vectors]
        if isinstance(flaw, Flat) and all(each.marked for each in group):
            return []
        names, advice = " + ".join(each.name for each in group), FLAT_ADVICE if isinstance(flaw, Flat) else ADVICE
        raise NoHessian(NO_EXACT_CURVATURE.format(names=names, reason=flaw, advice=advice)) from None

    def _empirical(self, group: Sequence[Summand], seeds: Seeds | None = None, as_mean: bool = False) -> Vectors:
        seeds = seeds or joined(each.seeds for each in group)
        gradients = partials(seeds, self.boundary.region(seeds)[1])
        reached = {Outputs.by_example(edge): precise(gradient) for edge, gradient in gradients.items()}
        whole = Outputs(tuple(gradients), tuple(each.axes[0] for each in reached))
        # The heads of one example share its row.
        rows = [(whole, [*reached.values()])] if whole.aligned else [(each, [g]) for each, g in reached.items()]
        vectors = []
        for outputs, parts in rows:
            count = outputs.shape[:-1].numel()
            shares = [torch.minimum(each.share, each.weight / count) if as_mean else each.share for each in group]
            share = torch.stack(shares).amax()
            vectors.append((outputs, torch.where(share > 0, share.rsqrt(), 0.0) * outputs.arrange(*parts)))
        return vectors


def _overlapping(summands: Sequence[Summand], without: Container[Summand]) -> Iterator[list[Summand]]:
    """The groups that are linked by outputs in common."""
    readers: dict[Edge, list[Summand]] = {}
    left = {each: index for index, each in enumerate(summands) if each not in without}
    for each in left:
        for edge in each.outputs:
            readers.setdefault(edge, []).append(each)
    for first in list(left):
        if first in left:
            group = closure([first], lambda each: [other for edge in each.outputs for other in readers.pop(edge, ())])
            yield sorted(group, key=left.pop)


def _categorical(edge: Edge, seed: Tensor) -> Categorical:
    """A loss that is linear in log(softmax(z)), or in logsumexp(z), has cross-entropy's Hessian for any width."""
    softmax = softmax_of(edge[0])
    outputs = Outputs.along(softmax.next_functions[0], *reduced_axes(softmax))
    if operation(softmax) == "Logsumexp":
        p, mass = outputs.arrange(precise(softmax._saved_self)).softmax(-1), precise(seed)
    else:
        p, mass = outputs.arrange(precise(softmax._saved_result)), -outputs.arrange(precise(seed)).sum(-1)
        p = p.softmax(-1) if softmax is edge[0] else p
    return Categorical(outputs, p, mass.reshape(*p.shape[:-1], 1).clamp(min=0))
