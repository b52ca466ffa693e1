"""Checks, against the autograd graph, that the recorded uses of a parameter are all its uses."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from torch import Tensor

from kfac_layers.graph import Graph, Node, closure, operation, shape_of
from kfac_layers.operations import LOOKUPS, RESHAPES
from kfac_layers.terms.boundary import Boundary


class Coverage:
    """Autograd numbers its nodes as it makes them. `recorded` has those that an adapter made for each parameter."""

    def __init__(
        self,
        graph: Graph,
        parameters: Mapping[str, Tensor],
        recorded: Mapping[str, Collection[int]],
        boundary: Callable[[], Boundary],
    ) -> None:
        self._graph, self._boundary = graph, boundary
        self._unseen = [
            (name, node)
            for name, tensor in parameters.items()
            if id(tensor) in graph.leaves
            for node in _operations_on(graph.leaves[id(tensor)], graph)
            if node._sequence_nr() not in recorded.get(name, ())
        ]

    def used_unseen(self, names: Collection[str], layers: Iterable[Node]) -> set[str]:
        """Those of the parameters that act on the examples in some way that no adapter saw.

        A penalty does not, nor does one on the rows that a batch looks up: a term that reads none of the `layers`.
        """
        suspects = [(name, node) for name, node in self._unseen if name in names and shape_of((node, 0)).numel()]
        if not suspects:
            return set()
        in_any_term = self._boundary().upstream_of_outputs(self._graph)
        beside_layers = self._boundary().upstream_of_outputs(closure(layers, self._graph.users.__getitem__))
        return {
            name for name, node in suspects if node in (beside_layers if operation(node) in LOOKUPS else in_any_term)
        }

    def used_before(self, number: int) -> str | None:
        """A parameter that was applied to examples before the node with this number was made."""
        early = ((name, node) for name, node in self._unseen if node._sequence_nr() < number)
        return next((name for name, node in early if node in self._boundary().data), None)


def _operations_on(leaf: Node, graph: Graph) -> Iterator[Node]:
    """The nodes that take the parameter, or a view or cast of it."""
    pending = [leaf]
    while pending:
        for user in graph.users[pending.pop()]:
            if operation(user) in RESHAPES:
                pending.append(user)
            else:
                yield user
