"""Takes a loss apart: into the weights of its recognised terms, and the summands that are left."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_layers.graph import Edge, Node, add_to, notes_on, operation, pull, shape_of
from kfac_layers.operations import is_mean, reduced_count
from kfac_layers.outputs import precise
from kfac_layers.terms.boundary import Boundary
from kfac_layers.terms.curvature import Recognised

FUNCTION = "kfac_layers.function"  # in a node's metadata: the loss function of torch that made it


@dataclass(frozen=True, eq=False)
class Summand:
    """A scalar that the loss adds, and that reads the model's outputs other than through a recognised term."""

    name: str
    seeds: dict[Edge, Tensor]  # the same scalar, as a linear function of the first tensors in it that are not
    softmaxes: list[Edge]  # those of them that are a softmax's logarithm, or that of its denominator
    curved: list[Edge]  # and the others that are not the model's outputs themselves
    outputs: tuple[Edge, ...]
    weight: Tensor  # the size of its coefficient in the loss
    share: Tensor  # c, if it is `c * sum(l)`: the weight, with every mean and constant factor inside it
    marked: bool
    piecewise_linear: bool

    @property
    def linear(self) -> bool:
        return not self.softmaxes and not self.curved


class Parts(NamedTuple):
    recognised: list[tuple[Recognised, Tensor]]  # each with the loss's derivative by it
    summands: list[Summand]


def take_apart(boundary: Boundary, root: Edge, seed: Tensor, recognised: Sequence[Recognised]) -> Parts:
    """A marked loss is taken apart in its turn, with the size of the loss's derivative by it as its seed."""
    terms = [term for term in recognised if term.edge[0] in boundary.recognised]
    marks = {node for node, _ in boundary.marks}
    summands: list[Summand] = []
    weights: dict[Edge, Tensor] = {}
    pending, top = {root: seed}, root

    def is_open(node: Node) -> bool:
        return node in boundary.data and node not in boundary.settled and (node is top[0] or node not in marks)

    def passes(node: Node) -> bool:
        return is_open(node) and boundary.passes(node)

    scalars = _scalar_sums(boundary)
    while pending:
        top, seed = pending.popitem()
        marked = top in boundary.marks
        closed: dict[Edge, Tensor] = {}
        for edge, weight in boundary.descend({top: seed.abs()}, lambda node: node in scalars and passes(node)).items():
            seeds = boundary.descend({edge: weight}, passes)
            add_to(closed, [(each, seeds.pop(each)) for each in list(seeds) if not is_open(each[0])])
            seeds = {each: seed for each, seed in seeds.items() if _reads_anything(boundary, each)}
            summands += _summands(boundary, edge, precise(weight).abs().amax(), seeds, marked) if seeds else []
        inner = [edge for edge in boundary.marks if edge != top] if closed else []
        found = pull(closed, [*(term.edge for term in terms), *inner], held=inner)
        add_to(weights, zip((term.edge for term in terms), found, strict=False))
        add_to(pending, zip(inner, found[len(terms) :], strict=True))
    return Parts([(term, precise(weights[term.edge])) for term in terms if term.edge in weights], summands)


def _scalar_sums(boundary: Boundary) -> set[Node]:
    """The nodes that only combine scalars, be it by stacking them first."""
    found: set[Node] = set()
    for node in boundary.bottom_up():
        if boundary.passes(node) and all(edge[0] in found or not shape_of(edge) for edge in boundary.edges(node)):
            found.add(node)
    return found


def _reads_anything(boundary: Boundary, edge: Edge) -> bool:
    """A term over an empty selection, such as the boxes of a batch that has none, does not."""
    while shape_of(edge).numel() and edge[0] not in boundary.outputs and len(below := boundary.edges(edge[0])) == 1:
        edge = below[0]
    return bool(shape_of(edge).numel())


def _summands(boundary: Boundary, top: Edge, weight: Tensor, seeds: dict[Edge, Tensor], marked: bool) -> list[Summand]:
    """Kinks stand apart from the smooth terms of the same sum, unless those have kinks too, which may cancel them."""
    nodes = boundary.linear_part(top[0])
    regions = {each: boundary.region([each])[0] for each in seeds if each[0] not in boundary.outputs}
    kinked = [each for each, region in regions.items() if all(map(boundary.is_piecewise_linear, region))]
    smooth = [each for each in regions if each not in kinked]
    may_cancel = any(boundary.is_kink(node) for each in smooth for node in regions[each])

    def summand(own: Sequence[Edge], named_from: Sequence[Node]) -> Summand:
        bent = [each for each in own if each in regions]
        softmaxes = [each for each in bent if _is_log_of_softmax(boundary, each[0], marked)]
        return Summand(
            name=_name(named_from, bent),
            seeds={each: seeds[each] for each in own},
            softmaxes=softmaxes,
            curved=[each for each in bent if each not in softmaxes],
            outputs=boundary.region(own)[1],
            weight=weight,
            share=_share(boundary, nodes, weight, bent or own),
            marked=marked,
            piecewise_linear=all(each in kinked for each in bent),
        )

    if not kinked or not smooth or may_cancel:
        return [summand(list(seeds), nodes)]
    groups = kinked, [each for each in seeds if each not in kinked]
    return [summand(own, [node for node, _ in own]) for own in groups]


def _share(boundary: Boundary, nodes: Sequence[Node], weight: Tensor, ends: Iterable[Edge]) -> Tensor:
    """The largest product of means and scalar factors on a way to the ends. Masks and the like belong to `l`."""
    shares = {nodes[0]: weight}
    for node in nodes:
        shares[node] = shares[node] * _factor(boundary, node, weight)
        for child, _ in boundary.edges(node) if boundary.passes(node) else ():
            shares[child] = torch.maximum(shares.get(child, shares[node]), shares[node])
    return torch.stack([shares[node] for node, _ in ends]).amax()


def _factor(boundary: Boundary, node: Node, like: Tensor) -> Tensor | float:
    name = operation(node)
    if name in ("Mul", "Div") and boundary.passes(node):
        other = node._saved_other if node.next_functions[0][0] in boundary.data else node._saved_self
        if torch.is_tensor(other) and other.numel() != 1:
            return 1.0
        size = torch.as_tensor(other, dtype=like.dtype, device=like.device).reshape(()).abs()
        return size if name == "Mul" else 1 / size
    if node in boundary.outputs or not is_mean(node):
        return 1.0
    return 1 / (reduced_count(node, boundary.edges(node)[0]) or 1.0)


def softmax_of(node: Node) -> Node:
    return node.next_functions[0][0] if operation(node) == "Log" else node


def _is_log_of_softmax(boundary: Boundary, node: Node, marked: bool) -> bool:
    softmax = softmax_of(node)
    if operation(softmax) not in (("LogSoftmax", "Logsumexp") if softmax is node else ("Softmax",)):
        return False
    # The closed form ends the model at the logits. That must not overrule a mark, and a logsumexp may have no logits.
    is_cut_higher = softmax in boundary.outputs or boundary.edges(softmax)[0][0] in boundary.curved
    return not (is_cut_higher and (marked or operation(softmax) == "Logsumexp"))


def _name(nodes: Sequence[Node], bent: Sequence[Edge]) -> str:
    if functions := {notes_on(node)[FUNCTION] for node in nodes if FUNCTION in notes_on(node)}:
        return " + ".join(sorted(functions))
    return f"hand-written ({', '.join(sorted({_spelt(operation(node)) for node, _ in bent})) or 'linear'})"


def _spelt(name: str) -> str:
    """As users write the operation: `log_softmax` for LogSoftmax."""
    return name if name.endswith(".apply") else re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
