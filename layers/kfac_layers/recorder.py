"""Watches the torch calls of one evaluation. The model itself is never touched."""

import sys
import weakref
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from kfac_layers.graph import next_node_number
from kfac_layers.layout import Layout, Piece
from kfac_layers.reductions.counts import Counts
from kfac_layers.registry import Registry
from kfac_layers.terms.curvature import Mark, Recognised
from kfac_layers.use import Columns, Use
from kfac_layers.watching.overwrites import Overwrites
from kfac_layers.watching.unobtrusive import UnobtrusiveMode

type Call = Callable[..., Any]
type Backward = Callable[[float, bool], None]
"""Runs a backward pass, given a factor for the gradient and whether to keep the graph."""
type OnBackward = Callable[[Recorder, Tensor, Backward], Container[Any]]

SCALER_DEPTH = 11  # each enclosing recorder, and its adapter, stands between a GradScaler and this one


@dataclass(frozen=True)
class Adapter:
    """Stands in for some torch functions, as `handle(recorder, function, *args, **kwargs)`."""

    functions: tuple[Call, ...]
    handle: Call


ADAPTERS: Registry[Adapter] = Registry("adapter", "kfac_family.adapters")


def adapter[Handler: Call](name: str, *functions: Call) -> Callable[[Handler], Handler]:
    """Register a handler for calls of `functions`. It returns what the call would have returned."""

    def register(handle: Handler) -> Handler:
        entry = Adapter(functions, handle)
        vars(entry).update(__module__=handle.__module__, __qualname__=handle.__qualname__)
        ADAPTERS.register(name)(entry)
        return handle

    return register


class Recorder(UnobtrusiveMode):
    """While active, collects the uses of the `wanted` parameters and the terms of the loss.

    A call of `backward()` goes to `on_backward(recorder, scalar, backward)`, while the graph is still whole.
    That returns the nodes that the pass went through.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        wanted: Collection[str],
        on_backward: OnBackward | None = None,
    ) -> None:
        super().__init__()
        self.uses: list[Use] = []
        self.terms: list[Recognised] = []
        self.marks: list[Mark] = []
        self.first_node = next_node_number()
        self.recorded_nodes: dict[str, set[int]] = {}  # for each parameter, those of the calls that gave it a use
        self.overwrites = Overwrites()
        self.derivatives: list[Tensor] = []  # results of autograd.grad that the loss may go on to use
        self.transformed = False  # whether torch.func differentiated through a wanted layer
        self.loss_scale: Tensor | None = None  # a GradScaler's
        self.time_first: set[tuple[int, ...]] = set()  # leading shapes known to be (time, examples)
        self._names = {id(tensor): name for name, tensor in parameters.items() if tensor.requires_grad}
        self._parameters, self._wanted, self._on_backward = parameters, wanted, on_backward
        self.counts = Counts(self.time_first)
        self._handlers = {function: entry.handle for entry in ADAPTERS.values() for function in entry.functions}

    def __torch_function__(
        self, func: Call, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # A GradScaler tells the optimizer nothing, and its scale is no part of the objective.
        if func is Tensor.mul and args[0].numel() == 1 and _called_by_scaler():
            self.loss_scale = args[1].clone()
        self.overwrites.before(func, args, kwargs)
        handle = self._handlers.get(func)
        if handle is not None and torch.is_grad_enabled():
            return self.counts.note(func, args, kwargs, self._adapt(handle, func, args, kwargs))
        if (func is Tensor.backward or func is torch.autograd.backward) and self._on_backward is not None:
            return self._divert_backward(self._on_backward, args[0], **kwargs)
        result = self.counts.note(func, args, kwargs, func(*args, **kwargs))
        if func is torch.autograd.grad:
            self.derivatives += [tensor for tensor in result if tensor is not None and tensor.requires_grad]
        elif func is Tensor.register_hook:
            self.bystanders.hooks.append(args[0]._backward_hooks)
        elif func is Tensor.retain_grad and not args[0].is_leaf:
            self.bystanders.retaining.append(weakref.ref(args[0]))
        return result

    def twin(self) -> "Recorder":
        return Recorder(self._parameters, self._wanted)

    def _adapt(self, handle: Call, func: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first_node, first_use = next_node_number(), len(self.uses)
        result = handle(self, func, *args, **kwargs)
        if uses := self.uses[first_use:]:
            nodes = range(first_node, next_node_number())
            for name in {name for use in uses for name in use.layout.names}:
                self.recorded_nodes.setdefault(name, set()).update(nodes)
            self.overwrites.watch([*args, *kwargs.values()], uses, Use.copy_inputs)
        return result

    def wants(self, *weights: Tensor | None) -> bool:
        """Whether any of these is a wanted parameter, or a view of one."""
        return any(self._owner(weight)[0] in self._wanted for weight in weights)

    def use(
        self,
        kind: str,
        output: Tensor,
        arrange_output: Callable[[Tensor], Tensor],
        columns: Sequence[Columns],
        *,
        one_hot: bool = False,
        live: Tensor | None = None,
    ) -> Tensor:
        """Record that `output` is the sum of the columns' products, and return the tensor to go on with.

        `arrange_output` turns a tensor of the output's shape into (groups, examples, *positions, outputs).
        Weights that are frozen, absent or computed from other tensors are left out.
        """
        if not self.wants(*(part.weight for part in columns)) or not output.numel():
            return output
        if torch._C._functorch.is_functorch_wrapped_tensor(output):  # its edge is not in the loss's graph
            transforms = {each.key().name for each in torch._C._functorch.get_interpreter_stack()}
            self.transformed |= not transforms.isdisjoint(("Grad", "Jvp"))
            return output
        readers = {piece: part.read for part in columns if (piece := self._piece(part))}
        shape = arrange_output(output.detach()).shape
        output, edge = tap(output)
        layout = Layout(kind, tuple(readers), one_hot)
        self.uses.append(Use(layout, readers, edge, arrange_output, shape[1], shape[2:-1].numel(), live))
        return output

    def _owner(self, weight: Tensor | None) -> tuple[str | None, Tensor | None]:
        if weight is not None and weight.grad_fn is not None:
            weight = weight._base if weight._base is not None and weight._base.is_contiguous() else None
        return self._names.get(id(weight)) if weight is not None and weight.requires_grad else None, weight

    def _piece(self, columns: Columns) -> Piece | None:
        name, parameter = self._owner(columns.weight)
        if name is None or parameter is None or columns.weight is None:
            return None
        if parameter.is_contiguous():
            return Piece.of_view(name, columns.arrange(columns.weight.detach()), int(parameter.storage_offset()))
        return Piece.of_view(name, columns.arrange(torch.empty(parameter.shape, device="meta")))

    def _divert_backward(self, on_backward: OnBackward, tensors: Tensor | Sequence[Tensor], **options: Any) -> None:
        roots = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        given = options.pop("gradient", options.pop("grad_tensors", None))
        seeds = [given] * len(roots) if given is None or isinstance(given, Tensor) else list(given)
        passed = on_backward(self, self._objective(roots, seeds), backward_of(roots, seeds, **options))
        if not options.get("retain_graph") and not options.get("create_graph"):
            # The graph is gone, and its inputs must not pile up over the micro-batches of one block.
            self.uses = [use for use in self.uses if use.edge.node not in passed]
            self.terms = [term for term in self.terms if term.edge[0] not in passed]
            self.marks = [mark for mark in self.marks if mark.edge[0] not in passed]

    def _objective(self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> Tensor:
        with torch.enable_grad():
            parts = [root if seed is None else (root * seed).sum() for root, seed in zip(roots, seeds, strict=True)]
            scalar = sum(parts[1:], start=parts[0])
            return scalar if self.loss_scale is None else scalar / self.loss_scale


def _called_by_scaler() -> bool:
    frames = islice(walk_stack(sys._getframe(2)), SCALER_DEPTH)
    return any(frame.f_code.co_filename == torch.amp.grad_scaler.__file__ for frame, _ in frames)


def backward_of(roots: Sequence[Tensor], seeds: Sequence[Tensor | None], **options: Any) -> Backward:
    """`torch.autograd.backward(roots, seeds, **options)`, to be run later."""

    def run(factor: float, keep_graph: bool) -> None:
        scaled = [
            torch.full_like(root, factor) if seed is None else factor * seed
            for root, seed in zip(roots, seeds, strict=True)
        ]
        torch.autograd.backward(roots, scaled, **(options | {"retain_graph": True} if keep_graph else options))

    return run


def tap(output: Tensor) -> tuple[Tensor, GradientEdge]:
    """Return the tensor to go on with, and the edge at which its gradient will arrive."""
    # A later in-place operation on a view would route the gradient around the view's own node.
    if output._base is not None:
        output = output.clone()
    return output, get_gradient_edge(output)
