"""Takes a loss apart: into the weights of its recognised terms, and the summands that are left."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn._reduction import get_enum

from kfac_layers.boundary import KINKS, Boundary
from kfac_layers.graph import Edge, Node, add_to, closure, notes_on, operation, pull, shape_of
from kfac_layers.terms import Recognised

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
    count: float  # of the numbers that it is the mean of; 1 for a sum
    marked: bool
    piecewise_linear: bool  # whether all that is `curved` is


@dataclass
class Parts:
    recognised: list[tuple[Recognised, Tensor]]  # each with the loss's derivative by it
    summands: list[Summand] = field(default_factory=list)
    penalised: bool = False  # whether it adds a function of the weights alone


def take_apart(boundary: Boundary, root: Edge, seed: Tensor, recognised: Sequence[Recognised]) -> Parts:
    """A marked loss is taken apart in its turn, with the size of the loss's derivative by it as its seed."""
    terms = [term for term in recognised if term.edge[0] in boundary.recognised]
    marks, parts = set(boundary.marks), Parts([])
    weights: dict[Edge, Tensor] = {}
    pending = {root: seed}

    def is_open(node: Node) -> bool:
        return node in boundary.data and node not in boundary.settled and node not in marks

    def passes(node: Node) -> bool:
        return is_open(node) and boundary.passes(node)

    scalars = _scalar_sums(boundary)
    while pending:
        top, seed = pending.popitem()
        marked = top[0] in boundary.marks
        marks = set(boundary.marks) - {top[0]}
        closed: dict[Edge, Tensor] = {}
        for edge, weight in boundary.descend({top: seed.abs()}, lambda node: node in scalars and passes(node)).items():
            seeds = boundary.descend({edge: weight}, passes)
            add_to(closed, [(each, seeds.pop(each)) for each in list(seeds) if not is_open(each[0])])
            if seeds:
                parts.summands.append(_summand(boundary, edge, weight, seeds, marked))
        parts.penalised |= any(node not in boundary.data and node not in boundary.settled for node, _ in closed)
        inner = [(node, 0) for node in marks]
        found = pull(closed, [*(term.edge for term in terms), *inner], held=inner)
        add_to(weights, zip((term.edge for term in terms), found, strict=False))
        add_to(pending, zip(inner, found[len(terms) :], strict=True))
    parts.recognised = [(term, weights[term.edge]) for term in terms if term.edge in weights]
    return parts


def _scalar_sums(boundary: Boundary) -> set[Node]:
    """The nodes that only combine scalars, be it by stacking them first."""
    found: set[Node] = set()
    for node in boundary.bottom_up():
        if node not in boundary.ends and all(edge[0] in found or not shape_of(edge) for edge in boundary.edges(node)):
            found |= {node} if boundary.passes(node) else set()
    return found


def _summand(boundary: Boundary, edge: Edge, weight: Tensor, seeds: dict[Edge, Tensor], marked: bool) -> Summand:
    bent = [each for each in seeds if not boundary.is_output(each[0])]
    softmaxes = [each for each in bent if _is_log_of_softmax(boundary, each[0], marked)]
    curved = [each for each in bent if each not in softmaxes]
    kinked = all(boundary.is_linear(node) or operation(node) in KINKS for node in boundary.region(curved)[0])
    name = _name(boundary, edge[0], bent)
    outputs, size = boundary.region(seeds)[1], weight.abs().amax().to(torch.promote_types(weight.dtype, torch.float32))
    return Summand(name, seeds, softmaxes, curved, outputs, size, _count(edge[0]), marked, kinked)


def _count(node: Node) -> float:
    if operation(node) != "Mean" and getattr(node, "_saved_reduction", None) != get_enum("mean"):
        return 1.0
    edge = next(edge for edge in node.next_functions if edge[0] is not None)
    return float(getattr(node, "_saved_total_weight", shape_of(edge).numel())) or 1.0


def softmax_of(node: Node) -> Node:
    return node.next_functions[0][0] if operation(node) == "Log" else node


def _is_log_of_softmax(boundary: Boundary, node: Node, marked: bool) -> bool:
    softmax = softmax_of(node)
    if operation(softmax) not in (("LogSoftmax", "Logsumexp") if softmax is node else ("Softmax",)):
        return False
    # The closed form ends the model at the logits, which must not overrule a mark.
    overrules = marked and (boundary.is_output(softmax) or boundary.edges(softmax)[0][0] in boundary.curved)
    return not overrules


def _name(boundary: Boundary, top: Node, bent: Sequence[Edge]) -> str:
    nodes = closure([top], lambda node: [child for child, _ in boundary.edges(node)] if boundary.passes(node) else ())
    if functions := {notes_on(node)[FUNCTION] for node in nodes if FUNCTION in notes_on(node)}:
        return " + ".join(sorted(functions))
    return f"hand-written ({', '.join(sorted({_spelt(operation(node)) for node, _ in bent})) or 'linear'})"


def _spelt(name: str) -> str:
    """As users write the operation: `log_softmax` for LogSoftmax."""
    return name if name.endswith(".apply") else re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
