"""Where, in the graph of a scalar, the model ends and the loss begins."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from math import inf

from torch import Tensor

from kfac_layers.graph import Edge, Graph, Node, Seeds, add_to, closure, dtype_of, operation, shape_of
from kfac_layers.operations import (
    ELEMENTWISE,
    GUARDS,
    KINKS,
    LOG_NORMALISERS,
    LOGARITHMS,
    NORMALISERS,
    PRODUCTS,
    SUMS,
    brings_in_examples,
    normalises,
)
from kfac_layers.outputs import is_returned
from kfac_layers.terms.curvature import Mark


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
        self._marked = frozenset().union(*(mark.between for mark in marks))
        self.recognised = live.intersection(recognised) - self._marked
        self.marks = {mark.edge for mark in marks if mark.edge[0] in live}
        chosen = live.intersection(mark.outputs[0] for mark in marks)
        returned = set(filter(is_returned, live)) - graph.above(self.recognised) - self.recognised - self._marked

        self._ends = returned | chosen
        self.data = set(self._ends)  # the nodes that depend on the examples, and not on the weights alone
        self._weighted: set[Node] = set()  # those of them that take weights
        self.settled = set(self.recognised)  # they depend on the examples only through recognised or marked terms
        for node in self.bottom_up():
            self._sort(node)
        if not self.data and not self.recognised:  # a function of bare parameters
            self.data, self._ends = live, leaves
        self._summed = self._linearly_summed()
        # What a module returns, and the loss only adds up, is the loss of each example.
        self._ends -= {node for node in returned & self._summed if self.edges(node)} - chosen
        self._trace_log_probabilities(chosen)
        self.outputs: set[Node] = set()
        self.curved: set[Node] = set()  # the parts of the loss that are not linear in the outputs
        self._divide()

    def bottom_up(self) -> Iterator[Node]:
        yield from reversed(self._order)

    def edges(self, node: Node) -> list[Edge]:
        """The operands that depend on the examples."""
        return [edge for edge in self._operands[node] if edge[0] in self.data]

    def is_linear(self, node: Node) -> bool:
        """In the operands that depend on the examples."""
        name = operation(node)
        if name == "Div":
            return all(child not in self.data for child, _ in self._operands[node][1:])
        return name in SUMS or (name in PRODUCTS and len(self.edges(node)) <= 1)

    def is_kink(self, node: Node) -> bool:
        is_norm = abs(getattr(node, "_saved_ord", 2)) in (1, inf)
        return is_norm or (operation(node) in KINKS and not self.is_linear(node))

    def is_piecewise_linear(self, node: Node) -> bool:
        return self.is_kink(node) or self.is_linear(node)

    def passes(self, node: Node) -> bool:
        """Whether the node is a linear part of the loss."""
        return node in self.data and node not in self.outputs and self.is_linear(node)

    def linear_part(self, top: Node) -> list[Node]:
        """The nodes that the top is linear in, down to the first that do not pass, each after its users."""
        nodes = closure([top], lambda node: (child for child, _ in self.edges(node) if self.passes(node)))
        return sorted(nodes, key=self._rank.__getitem__)

    @property
    def penalised(self) -> bool:
        """Whether the loss adds a function of the weights alone."""
        sums = (node for node in self._summed if operation(node) in ("Add", "Sub") and not shape_of((node, 0)))
        return any(c not in self.data and c not in self.settled for node in sums for c in self._children(node))

    def region(self, roots: Iterable[Edge]) -> tuple[set[Node], tuple[Edge, ...]]:
        """The nodes from the roots down to the model's outputs, and those outputs."""
        edges = closure(roots, lambda edge: () if edge[0] in self.outputs else self.edges(edge[0]))
        outputs = sorted((edge for edge in edges if edge[0] in self.outputs), key=self._position)
        return {node for node, _ in edges if node not in self.outputs}, tuple(outputs)

    def bottleneck(self, roots: Iterable[Edge]) -> Edge | None:
        """The last tensor that is linear in the model's outputs and all that the roots read of them, if one is."""
        pending = set(roots)
        while open_edges := [edge for edge in pending if edge[0] not in self.outputs]:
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

    def upstream_of_outputs(self, among: Container[Node]) -> set[Node]:
        """All that the loss's terms depend on, if they read the examples and are `among` some nodes."""
        ends = (node for node in self.linear_part(self._order[0]) if node in self.data and not self.passes(node))
        return closure((node for node in ends if node in among), self._children)

    def _position(self, edge: Edge) -> tuple[int, int]:
        return self._rank[edge[0]], edge[1]

    def _children(self, node: Node) -> list[Node]:
        return [child for child, _ in self._operands[node] if child in self._rank]

    def _sort(self, node: Node) -> None:
        children = self._children(node)
        varying = [child for child in children if child in self.data or child in self.settled]
        if any(child in self.data for child in children) or brings_in_examples(node, self._rank.__contains__):
            self.data.add(node)
            if len(varying) < len(children):
                self._weighted.add(node)
        if varying and (node not in self._weighted or operation(node) in ELEMENTWISE):
            operands = (edge for edge in self._operands[node] if edge[0] in varying)
            if all(edge[0] in self.settled or edge in self.marks for edge in operands):
                self.settled.add(node)

    def _linearly_summed(self) -> set[Node]:
        """The nodes that the loss is a linear function of, by every way."""
        found: set[Node] = set()
        for node in self._order:
            if all(user in found and self.is_linear(user) for user in self._users[node]):
                found.add(node)
        return found

    def _divide(self) -> None:
        """Find the outputs. A weight that scales or shifts part of a loss, as a learned variance does, makes none."""
        after_an_end = set(self._ends)  # with no layer in between
        for node in filter(self.data.__contains__, self.bottom_up()):
            children = {child for child, _ in self.edges(node)}
            is_layer = node in self._weighted and node not in self._marked
            if not is_layer or operation(node) in ELEMENTWISE:
                if not after_an_end.isdisjoint(children):
                    after_an_end.add(node)
                in_a_loss = not self.curved.isdisjoint(children) and (node in self._summed or node in after_an_end)
                if in_a_loss or (children and not shape_of((node, 0))):
                    is_layer = False
            if is_layer or node in self._ends:
                self.outputs.add(node)
            elif not self.is_linear(node) or not self.curved.isdisjoint(children):
                self.curved.add(node)

    def _trace_log_probabilities(self, chosen: set[Node]) -> None:
        """Move the model's end below each logarithm of probabilities that it returns, or that the loss takes."""
        probabilities: set[Node] = set()
        for node in self.bottom_up():
            keeps = self._is_plain(node) or (operation(node) in GUARDS and node not in self._weighted)
            if (operation(node) in NORMALISERS or (keeps and self._takes(node, probabilities))) and node not in chosen:
                probabilities.add(node)
        returned = closure(self._ends, lambda node: (each for each, _ in self.edges(node) if self._is_plain(node)))
        logarithms, ways = [], set[Node]()
        for node in self._order:
            name = operation(node)
            if name in LOG_NORMALISERS or (name in LOGARITHMS and self._takes(node, probabilities)):
                way = closure([node], lambda each: () if normalises(each) else self._children(each))
                if not returned.isdisjoint(way):
                    logarithms.append(node)
                    ways |= way
        logits = [child for node in filter(normalises, ways) for child, _ in self.edges(node)]
        ways |= closure(logarithms, lambda node: filter(self._is_plain, self._users[node]))
        self._ends = self._ends.difference(ways).union(logits)

    def _takes(self, node: Node, nodes: set[Node]) -> bool:
        """Whether the node's operands are all among the nodes."""
        return bool(children := self._children(node)) and nodes.issuperset(children)

    def _is_plain(self, node: Node) -> bool:
        return node not in self._weighted and self.is_linear(node)
