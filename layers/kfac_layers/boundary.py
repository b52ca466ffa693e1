"""Where, in the graph of a scalar, the model ends and the loss begins."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from heapq import heappop, heappush

from torch import Tensor

from kfac_layers.graph import RESHAPES, Edge, Graph, Node, Seeds, add_to, closure, dtype_of, operation, shape_of
from kfac_layers.outputs import is_returned
from kfac_layers.terms import Mark

# An operation that is missing from these lists counts as curved, which costs time but changes no Hessian.
SUMS = RESHAPES | frozenset(
    {"Add", "Cat", "ConstantPadNd", "Cumsum", "Flip", "Gather", "Index", "IndexPut", "IndexSelect", "MaskedFill"}
    | {"MaskedSelect", "Mean", "Nansum", "Neg", "NllLoss", "NllLoss2D", "Repeat", "Roll", "Rsub", "Stack", "Sub"}
    | {"Sum", "Trace", "Tril", "Triu", "AvgPool2D", "AdaptiveAvgPool2D", "UpsampleBilinear2D", "UpsampleNearest2D"}
)
CONTRACTIONS = frozenset({"Addmm", "Addmv", "Baddbmm", "Bmm", "Convolution", "Dot", "Mm", "Mv"})
PRODUCTS = CONTRACTIONS | {"Mul", "Where"}  # linear in one operand at a time
LOOKUPS = frozenset({"Embedding", "EmbeddingBag", "Gather", "Index", "IndexSelect"})
KINKS = frozenset(
    {"Abs", "Amax", "Amin", "Clamp", "ClampMax", "ClampMin", "Hardtanh", "LeakyRelu", "Max", "Maximum", "Min"}
    | {"Minimum", "Relu", "Threshold", "Where"}
)
LOG_NORMALISERS = frozenset({"LogSoftmax", "Logsumexp", "LogSigmoid"})
NORMALISERS = frozenset({"Softmax", "Sigmoid"})
LOGITS = LOG_NORMALISERS | NORMALISERS  # their operands are
GUARDS = RESHAPES | {"Add", "Clamp", "ClampMin", "Gather", "Index", "Neg", "Rsub"}  # before a logarithm


def reads_examples(root: Node) -> bool:
    """Whether the node is more than a function of weights. It looks no deeper than it must."""
    pending, seen = deque([root]), {root, None}
    while pending:
        node = pending.popleft()
        if is_returned(node) or _brings_in_examples(node, lambda child: child is not None):
            return True
        new = {child for child, _ in node.next_functions} - seen
        seen |= new
        pending += new
    return False


def _brings_in_examples(node: Node, varies: Callable[[Node], bool]) -> bool:
    """Whether an operation on weights applies them to constants, as `x @ W` and `a * x` do."""
    name, operands = operation(node), node.next_functions
    varying = [edge for edge in operands if varies(edge[0])]
    if name in LOOKUPS or len(varying) == len(operands):
        return name in LOOKUPS
    return name in CONTRACTIONS or all(shape_of((node, 0)).numel() > shape_of(edge).numel() for edge in varying)


class Boundary:
    """Sorts the nodes that depend on the parameters. The others are constants, and are left out.

    Going down from the loss, the model begins at the first tensor that a module returned, that was marked, or that
    an operation on weights made. Log-probabilities still belong to the loss, and the model ends at their logits.
    """

    def __init__(
        self, graph: Graph, parameters: Collection[int], recognised: Collection[Node], marks: Sequence[Mark]
    ) -> None:
        leaves = {node for key, node in graph.leaves.items() if key in parameters}
        live = leaves | graph.above(leaves)
        self._order = [node for node in graph.top_down if node in live]
        self._rank = {node: rank for rank, node in enumerate(self._order)}
        self._operands, self._users = graph.operands, graph.users
        self.marked = frozenset().union(*(mark.between for mark in marks))
        self.recognised = live.intersection(recognised) - self.marked
        self.marks = live.intersection(mark.edge[0] for mark in marks)
        chosen = live.intersection(mark.outputs[0] for mark in marks) - self.marked

        ends = set(filter(is_returned, live)) - graph.above(self.recognised) - self.recognised - self.marked | chosen
        self.data = set(ends)  # the nodes that depend on the examples, and not on the weights alone
        self.weighted: set[Node] = set()  # those of them that take weights
        self.settled = set(self.recognised)  # they depend on the examples only through recognised or marked terms
        for node in self.bottom_up():
            self._sort(node)
        if not self.data and not self.recognised:  # a function of bare parameters
            self.data, ends = live, leaves
        self.ends = ends
        self._trace_log_probabilities(chosen)
        self.curved: set[Node] = set()  # the parts of the loss that are not linear in the model's outputs
        for node in self.bottom_up():
            if node in self.data and not self._is_layer(node) and self._bends(node):
                self.curved.add(node)

    def bottom_up(self) -> Iterator[Node]:
        yield from reversed(self._order)

    def edges(self, node: Node) -> list[Edge]:
        """The operands that depend on the examples."""
        return [edge for edge in self._operands[node] if edge[0] in self.data]

    def is_output(self, node: Node) -> bool:
        return node in self.ends or (node in self.weighted and node not in self.marked)

    def is_linear(self, node: Node) -> bool:
        """In the operands that depend on the examples."""
        name = operation(node)
        if name == "Div":
            return all(child not in self.data for child, _ in self._operands[node][1:])
        return name in SUMS or (name in PRODUCTS and len(self.edges(node)) <= 1)

    def passes(self, node: Node) -> bool:
        """Whether the node is a linear part of the loss. Weights may scale or shift a loss, as task weights do."""
        return node in self.data and self.is_linear(node) and (node in self.curved or not self.is_output(node))

    def region(self, roots: Iterable[Edge]) -> tuple[set[Node], tuple[Edge, ...]]:
        """The nodes from the roots down to the model's outputs, and those outputs."""
        edges = closure(roots, lambda edge: () if self.is_output(edge[0]) else self.edges(edge[0]))
        outputs = sorted((edge for edge in edges if self.is_output(edge[0])), key=self._position)
        return {node for node, _ in edges if not self.is_output(node)}, tuple(outputs)

    def bottleneck(self, roots: Iterable[Edge]) -> Edge | None:
        """The last tensor that is linear in the model's outputs and all that the roots read of them, if one is."""
        pending = set(roots)
        while open_edges := [edge for edge in pending if not self.is_output(edge[0])]:
            first = min(open_edges, key=self._position)
            if len(pending) == 1 and first[0] not in self.curved:
                return first
            pending = pending - {first} | set(self.edges(first[0]))
        return None

    def descend(self, seeds: Seeds, through: Callable[[Node], bool]) -> dict[Edge, Tensor]:
        """Backpropagate `through` some linear nodes, and return what arrives at the first others.

        Autograd would also add what reaches those by the ways through each other.
        """
        arrived: dict[Edge, Tensor] = {}
        queue: list[int] = []

        def send(gradients: Iterable[tuple[Edge, Tensor | None]]) -> None:
            for edge, gradient in gradients:
                if edge[0] in self._rank and gradient is not None:
                    add_to(arrived, [(edge, gradient.sum_to_size(shape_of(edge)))])
                    if through(edge[0]):
                        heappush(queue, self._rank[edge[0]])

        send(seeds.items())
        while queue:
            node = self._order[heappop(queue)]
            edges = [(node, index) for index in range(len(node._input_metadata))]
            if any(edge in arrived for edge in edges):
                results = node(*(arrived.pop(edge).to(dtype_of(edge)) if edge in arrived else None for edge in edges))
                send(zip(self._operands[node], results if isinstance(results, tuple) else (results,), strict=True))
        return arrived

    def upstream_of_outputs(self) -> set[Node]:
        """The nodes that act on the examples, and all that those depend on. Penalties on the weights are the rest."""
        loss = closure(self._order[:1], lambda node: self._children(node) if self.passes(node) else ())
        return closure((node for node in loss if node in self.data and not self.passes(node)), self._children)

    def _position(self, edge: Edge) -> tuple[int, int]:
        return self._rank[edge[0]], edge[1]

    def _children(self, node: Node) -> list[Node]:
        return [child for child, _ in self._operands[node] if child in self._rank]

    def _sort(self, node: Node) -> None:
        children = self._children(node)
        varying = [child for child in children if child in self.data or child in self.settled]
        if any(child in self.data for child in children) or _brings_in_examples(node, self._rank.__contains__):
            self.data.add(node)
            if len(varying) < len(children):
                self.weighted.add(node)
        if varying and all(child in self.settled or child in self.marks for child in varying):
            self.settled.add(node)

    def _is_layer(self, node: Node) -> bool:
        """Whether the node belongs to the model, whatever stands below it."""
        return node in self.ends or (self.is_output(node) and (operation(node) in CONTRACTIONS or not self.edges(node)))

    def _bends(self, node: Node) -> bool:
        if any(child in self.curved for child, _ in self.edges(node)):
            return self.is_linear(node) or not self.is_output(node)
        return not self.is_linear(node) and not self.is_output(node)

    def _trace_log_probabilities(self, chosen: set[Node]) -> None:
        """Move the model's end below each logarithm of probabilities that it returns, or that the loss takes."""
        for node in self._order:
            name = operation(node)
            way = [node] if name in LOG_NORMALISERS else self._way_to_logits(node) if name in ("Log", "Xlogy") else []
            if way and chosen.isdisjoint(way[1:]):
                way += closure(way[:1], self._linear_users)
                if not self.ends.isdisjoint(way):
                    self.marked |= set(way) if not chosen.isdisjoint(way) else set()
                    logits = (child for each in way if operation(each) in LOGITS for child, _ in self.edges(each))
                    self.ends = self.ends.difference(way).union(logits)

    def _way_to_logits(self, logarithm: Node) -> list[Node]:
        """The nodes from a logarithm down to a softmax or sigmoid, if it is taken of one."""
        way = [logarithm]
        while len(edges := self.edges(way[-1])) == 1 and way[-1] not in self.weighted:
            way.append(edges[0][0])
            if operation(way[-1]) in NORMALISERS:
                return way
            if operation(way[-1]) not in GUARDS:
                break
        return []

    def _linear_users(self, node: Node) -> list[Node]:
        return [user for user in self._users[node] if self.is_linear(user) and user not in self.weighted]
