"""The terms of one evaluation's loss: their curvature, and their size, which makes the default steps scale-free."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_layers.graph import Edge, Graph, closure, edge_of, joined, partials, pull
from kfac_layers.outputs import precise
from kfac_layers.terms.boundary import Boundary
from kfac_layers.terms.curvature import Curvature, Mark, Recognised
from kfac_layers.terms.descent import fall_along_gradient
from kfac_layers.terms.hessians import OutputHessian
from kfac_layers.terms.summands import Parts, take_apart
from kfac_layers.terms.unrecognised import Search


class TermRow(NamedTuple):
    term: str
    curvature: str  # where it comes from, with the reason for a stand-in


PENALTY = TermRow("a function of the weights alone", "none")


class LossTerms:
    """Everything is found when it is first asked for, and must be asked for while the graph is whole."""

    def __init__(
        self,
        loss: Tensor,
        graph: Graph,
        parameters: Iterable[Tensor],
        recognised: Sequence[Recognised],
        marks: Sequence[Mark],
    ) -> None:
        self._loss, self._graph, self._parameters = loss, graph, set(map(id, parameters))
        self._recognised = [term for term in recognised if term.edge[0] in graph]
        self._marks = [mark for mark in marks if mark.edge[0] in graph]
        self._found: dict[bool, list[Curvature]] = {}

    @cached_property
    def boundary(self) -> Boundary:
        return Boundary(self._graph, self._parameters, {term.edge[0] for term in self._recognised}, self._marks)

    def curvatures(self, exact: bool = False) -> list[Curvature]:
        """Where a term has no Hessian to give, the empirical Fisher stands in, or if `exact` an error is raised."""
        if exact not in self._found:
            others = Search(self.boundary, self._like, exact).curvatures(self._parts) if self._parts.summands else ()
            self._found[exact] = [*self._closed_forms, *others]
        return self._found[exact]

    def hessians(self, exact: bool = False) -> list[OutputHessian]:
        """Those of all the terms, with respect to the model's outputs."""
        return [hessian for term in self.curvatures(exact) for hessian in term.hessians]

    def describe(self) -> list[TermRow] | None:
        """What each term got, if an optimizer has asked."""
        if False not in self._found:
            return None
        rows = [TermRow(name, each.source) for each in self._found[False] for name in each.names]
        return list(dict.fromkeys(rows + [PENALTY] * (not self._is_plain and self.boundary.penalised)))

    def remaining_loss(self) -> Tensor:
        """About how far the loss could still fall."""
        known = sum(((weight * term.value).abs().sum() for term, weight in self._parts.recognised), start=self._like)
        if not self._parts.summands:
            return known
        return known + fall_along_gradient(*self._unrecognised, (precise(self._loss).reshape(()) - known).abs())

    @cached_property
    def trace(self) -> Tensor:
        """tr(H) at the model's outputs."""
        return sum((hessian.trace() for hessian in self.hessians()), start=self._like)

    def unsaturated_trace(self) -> Tensor:
        """The most that it could be, if no softmax or sigmoid were sure of itself."""
        return sum((hessian.unsaturated_trace() for hessian in self.hessians()), start=self._like)

    def slope(self) -> Tensor:
        """|g|^2 there. The trace over it turns a squared gradient into a curvature."""
        pairs = ((hessian, each.seeds) for each in self.curvatures() for hessian in each.hessians)
        return sum((each.slope(each.outputs.gradient(seeds, self._like)) for each, seeds in pairs), start=self._like)

    @cached_property
    def padded(self) -> Tensor | None:
        """Whether the loss masks out some outputs; None if it is known, without stalling a device, that it does not."""
        can_mask = any(term.can_mask for term, _ in self._parts.recognised)
        weights = [each.hessians[0].summand_weights() for each in self._closed_forms] if can_mask else []
        if self._parts.summands:
            weights += partials(*self._unrecognised).values()
        if not (flags := [(weight == 0).any() for weight in weights if weight is not None]):
            return None
        flag = torch.stack(flags).any()
        return None if flag.is_cpu and not flag else flag

    @cached_property
    def _like(self) -> Tensor:
        return precise(self._loss.new_zeros(()))

    @cached_property
    def _closed_forms(self) -> list[Curvature]:
        return [term.curvature(weight) for term, weight in self._parts.recognised]

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the loss is made of recognised terms alone, as it usually is."""
        ends, graph = {term.edge[0] for term in self._recognised}, self._graph
        before = closure([edge_of(self._loss)[0]], lambda node: () if node in ends else graph.children(node))
        return not self._marks and all(map(graph.children, before))

    @cached_property
    def _parts(self) -> Parts:
        root, one, terms = edge_of(self._loss), torch.ones_like(self._loss), self._recognised
        if not self._is_plain:
            return take_apart(self.boundary, root, one, terms)
        weights = zip(terms, pull({root: one}, [term.edge for term in terms]), strict=True)
        return Parts([(term, precise(weight)) for term, weight in weights if weight is not None], [])

    @cached_property
    def _unrecognised(self) -> tuple[dict[Edge, Tensor], list[Edge]]:
        """The sum of the other terms, and the outputs that it reads."""
        summands = self._parts.summands
        seeds = joined(each.seeds for each in summands)
        return seeds, list(dict.fromkeys(edge for each in summands for edge in each.outputs))
