"""The autograd graph of a loss, and passes over parts of it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

type Node = Any
type Edge = tuple[Node, int]  # a node, and which result of its operation
type Seeds = Mapping[Edge, Tensor]  # stands for the sum over the edges of <seed, the edge's tensor>


class Graph:
    """Every node that the root depends on, other than through the node `end`."""

    def __init__(self, root: Node, end: Node = None) -> None:
        self.operands: dict[Node, Sequence[Edge]] = {}  # a constant has None for its node
        self.users: dict[Node, list[Node]] = {root: []}
        pending = [root]
        while pending:
            node = pending.pop()
            operands = self.operands[node] = () if node is end else node.next_functions
            for child, _ in operands:
                if child in self.users:
                    self.users[child].append(node)
                elif child is not None:
                    self.users[child] = [node]
                    pending.append(child)

    def __contains__(self, node: Node) -> bool:
        return node in self.operands

    def __iter__(self) -> Iterator[Node]:
        return iter(self.operands)

    @cached_property
    def leaves(self) -> dict[int, Node]:
        """The nodes of the leaf tensors, by the tensors' ids."""
        ends = (node for node, operands in self.operands.items() if not operands)
        return {id(node.variable): node for node in ends if hasattr(node, "variable")}

    @cached_property
    def top_down(self) -> list[Node]:
        """Each node after all its users."""
        waiting = {node: len(users) for node, users in self.users.items()}
        order = [node for node, count in waiting.items() if not count]
        for node in order:
            for child in self.children(node):
                waiting[child] -= 1
                if not waiting[child]:
                    order.append(child)
        return order

    def children(self, node: Node) -> list[Node]:
        return [child for child, _ in self.operands[node] if child is not None]

    def below(self, nodes: Iterable[Node]) -> set[Node]:
        """What the nodes depend on."""
        return closure((child for node in nodes for child in self.children(node)), self.children)

    def above(self, nodes: Iterable[Node]) -> set[Node]:
        """What depends on the nodes."""
        return closure((user for node in nodes for user in self.users.get(node, ())), self.users.__getitem__)


def closure(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """All that can be reached. No recursion: a loss that was added up over time steps is as deep as they are many."""
    found, pending = set(), list(start)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found


def operation(node: Node) -> str:
    """The name of the node's forward operation."""
    name = type(node).__name__
    return (
        f"{name.removesuffix('Backward')}.apply" if isinstance(node, BackwardCFunction) else name.split("Backward")[0]
    )


def notes_on(node: Node) -> dict[str, Any]:
    return node.metadata  # type: ignore[no-any-return]


def next_node_number() -> int:
    """Autograd numbers its nodes as it makes them."""
    return torch._C._autograd._get_sequence_nr()


def edge_of(tensor: Tensor) -> Edge:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else get_gradient_edge(tensor)[:2]


def shape_of(edge: Edge) -> torch.Size:
    return torch.Size(edge[0]._input_metadata[edge[1]].shape)


def dtype_of(edge: Edge) -> torch.dtype:
    return edge[0]._input_metadata[edge[1]].dtype  # type: ignore[no-any-return]


def operands_of(node: Node) -> list[Edge]:
    """Those that are no constants."""
    return [edge for edge in node.next_functions if edge[0] is not None]


def signed(saved: int) -> int:
    """Autograd stores a negative axis or index as an unsigned number."""
    return saved - 2**64 if saved >= 2**63 else saved


def reduced_axes(node: Node) -> list[int]:
    """The axes of its operand along which the node works: all of them, unless it names some."""
    ndim = len(shape_of(operands_of(node)[0]))
    saved = getattr(node, "_saved_dim", None)
    axes = (saved,) if isinstance(saved, int) else saved or range(ndim)
    return [signed(axis) % max(ndim, 1) for axis in axes]


def add_to(seeds: dict[Edge, Tensor], more: Iterable[tuple[Edge, Tensor | None]]) -> dict[Edge, Tensor]:
    for edge, seed in more:
        if seed is not None:
            seeds[edge] = seeds[edge] + seed if edge in seeds else seed
    return seeds


def joined(all_seeds: Iterable[Seeds]) -> dict[Edge, Tensor]:
    return add_to({}, (item for seeds in all_seeds for item in seeds.items()))


def pull(
    seeds: Seeds, targets: Sequence[Edge], held: Collection[Edge] = (), create_graph: bool = False
) -> Sequence[Tensor | None]:
    """Backpropagate to the targets, and keep the graph. Nothing passes through the `held` edges."""
    if not seeds or not targets:
        return [None] * len(targets)
    roots, inputs = ([GradientEdge(*edge) for edge in edges] for edges in (seeds, targets))
    handles = [node.register_prehook(_no_gradients) for node in {node for node, _ in held}]
    try:
        return torch.autograd.grad(
            roots, inputs, list(seeds.values()), retain_graph=True, create_graph=create_graph, allow_unused=True
        )
    finally:
        for handle in handles:
            handle.remove()


def partials(seeds: Seeds, edges: Sequence[Edge], create_graph: bool = False) -> dict[Edge, Tensor]:
    """The derivative by each edge that the seeds reach, with the other edges held fixed."""
    found = zip(edges, pull(seeds, edges, held=edges, create_graph=create_graph), strict=True)
    return {edge: gradient for edge, gradient in found if gradient is not None}


def _no_gradients(gradients: Sequence[Tensor | None]) -> tuple[None, ...]:
    return (None,) * len(gradients)
