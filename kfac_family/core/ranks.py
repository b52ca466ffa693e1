"""The few collective calls that keep data-parallel ranks identical. With one process they do nothing."""

import hashlib
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from inspect import currentframe
from traceback import walk_stack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

MESSAGE_BYTES = 512


class Ranks:
    """The processes over which DistributedDataParallel spreads each batch."""

    def __init__(self, model: nn.Module) -> None:
        self.size, self.index = 1, 0
        self.wrappers: list[DistributedDataParallel] = []
        self.apart = False  # statistics were taken with no wrapper, so each process may hold its own
        self._searched = False
        self._hold: Callable[[DistributedDataParallel], None] | None = None
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                self._adopt(module)

    @property
    def several(self) -> bool:
        """Whether there are other ranks, or may turn out to be."""
        return self.size > 1 or (not self._searched and self.unwrapped)

    @property
    def unwrapped(self) -> bool:
        """Whether other processes exist, but no wrapper is known."""
        return not self.wrappers and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    @property
    def synchronising(self) -> bool:
        """Whether a backward pass would now share its gradients."""
        return any(wrapper.require_backward_grad_sync for wrapper in self.wrappers)

    def searching(self, parameters: Iterable[Tensor]) -> AbstractContextManager[Any]:
        """A context that finds the wrapper around these parameters when it is called.

        Frameworks build the optimizer on the bare module, and wrap that afterwards.
        """
        if not self.unwrapped:
            return nullcontext()
        self._searched = True
        notice = partial(self._notice, set(map(id, parameters)))
        # Lightning's training_step, with its manual optimization, runs inside the wrapper's call.
        for frame, _ in walk_stack(currentframe()):
            if frame.f_globals.get("__name__") == DistributedDataParallel.__module__ and "self" in frame.f_locals:
                notice(frame.f_locals["self"], ())
        return register_module_forward_pre_hook(notice)

    def _notice(self, parameters: set[int], module: nn.Module, inputs: Any) -> None:
        is_new = isinstance(module, DistributedDataParallel) and module not in self.wrappers
        if is_new and not parameters.isdisjoint(map(id, module.parameters())):
            self._adopt(module)  # type: ignore[arg-type]

    def _adopt(self, wrapper: DistributedDataParallel) -> None:
        if self.apart:
            raise ValueError(
                "The warm start ran outside DistributedDataParallel, so each rank has its own factors. "
                "Build the optimizer on the wrapper, or call the wrapper in the warm start's closures."
            )
        if wrapper.static_graph:
            raise ValueError("static_graph=True allows none of the optimizer's extra backward passes. Leave it out.")
        self.wrappers.append(wrapper)
        self.size, self.index = dist.get_world_size(wrapper.process_group), dist.get_rank(wrapper.process_group)
        if self._hold is not None:
            self._hold(wrapper)

    @contextmanager
    def unsynchronised(self, buffers: bool = False) -> Iterator[None]:
        """A context in which gradients stay local. With `buffers`, their next broadcast waits until after it."""

        def hold(wrapper: DistributedDataParallel) -> None:
            stack.enter_context(wrapper.no_sync())
            if buffers:
                stack.callback(setattr, wrapper, "require_forward_param_sync", wrapper.require_forward_param_sync)
                wrapper.require_forward_param_sync = False

        with ExitStack() as stack:
            stack.callback(setattr, self, "_hold", self._hold)
            self._hold = hold
            for wrapper in self.wrappers:
                hold(wrapper)
            yield

    def prepare_for_replays(self) -> None:
        """Do together what a wrapper does in its second forward pass, which not every rank need run."""
        for wrapper in self.wrappers:
            wrapper.reducer._rebuild_buckets()

    def exchange(self, own: Any) -> list[Any]:
        """Each rank's nested lists of numbers, in the order of the ranks. Short ones take one call."""
        if self.size == 1:
            return [own]
        message = json.dumps(own, separators=(",", ":")).encode()
        rows = self._table(len(message).to_bytes(4) + message, MESSAGE_BYTES)
        lengths = [int.from_bytes(row[:4]) for row in rows]
        rows = [row[4:] for row in rows] if max(lengths) + 4 <= MESSAGE_BYTES else self._table(message, max(lengths))
        return [json.loads(row[:length]) for row, length in zip(rows, lengths, strict=True)]

    def _table(self, own: bytes, width: int) -> list[bytes]:
        """The first `width` bytes of each rank, in one call."""
        rows = torch.zeros(self.size, width, dtype=torch.uint8, device="cpu")
        rows[self.index] = torch.frombuffer(bytearray(own[:width].ljust(width)), dtype=torch.uint8)
        rows = rows.to(self.wrappers[0].device)
        dist.all_reduce(rows, group=self.wrappers[0].process_group)
        return [row.tobytes() for row in rows.cpu().numpy()]

    def gather[Key: Hashable](self, items: frozenset[Key]) -> list[frozenset[Key]]:
        """The ranks' sets of descriptions. They are mostly alike, and then only a digest is sent."""
        if self.size == 1:
            return [items]
        digest = hashlib.blake2b(repr(sorted(map(repr, items))).encode(), digest_size=8).digest()
        if len(set(self._table(digest, len(digest)))) == 1:
            return [items]
        everyone = [items] * self.size
        dist.all_gather_object(everyone, items, group=self.wrappers[0].process_group)
        return everyone

    def add_up(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The sums over the ranks, in one call."""
        if self.size == 1 or not tensors:
            return list(tensors)
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat, group=self.wrappers[0].process_group)
        pieces = flat.split([tensor.numel() for tensor in tensors])
        # Copies, so that no small tensor keeps the whole buffer alive.
        return [piece.view(tensor.shape).clone() for piece, tensor in zip(pieces, tensors, strict=True)]

    def merge[Key: Hashable](self, own: dict[Key, Tensor], like: Tensor) -> dict[Key, Tensor]:
        """The sums over the ranks of named tensors, which a rank may lack."""
        if self.size == 1:
            return own
        described = self.gather(frozenset((key, tuple(tensor.shape)) for key, tensor in own.items()))
        shapes = dict(sorted(frozenset().union(*described), key=repr))
        tensors = [own[key].to(like) if key in own else like.new_zeros(shape) for key, shape in shapes.items()]
        return dict(zip(shapes, self.add_up(tensors), strict=True))

    def pool[Key: Hashable](self, own: dict[Key, Any], like: Tensor) -> dict[Key, Any]:
        """What all the ranks hold under their distinct keys: tensors, in dicts and tuples."""
        if self.size == 1:
            return own
        flat: dict[tuple[Key, str, int, str], Tensor] = {}
        for key, tree in own.items():
            leaves, structure = pytree.tree_flatten((like, tree))  # never empty
            form = pytree.treespec_dumps(structure)
            flat |= {(key, form, at, str(leaf.dtype).removeprefix("torch.")): leaf for at, leaf in enumerate(leaves)}
        found: dict[tuple[Key, str], dict[int, Tensor]] = {}
        for (key, form, at, dtype), leaf in self.merge(flat, like).items():
            found.setdefault((key, form), {})[at] = leaf.to(getattr(torch, dtype))
        return {
            key: pytree.tree_unflatten([each[at] for at in range(len(each))], pytree.treespec_loads(form))[1]
            for (key, form), each in found.items()
        }


def share_out(costs: Sequence[float], size: int) -> list[int]:
    """The rank that does each job: the dearest first, each to the rank with the least work so far."""
    loads, owners = [0.0] * size, [0] * len(costs)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        owners[job] = loads.index(min(loads))
        loads[owners[job]] += costs[job]
    return owners
