"""The model under optimization, and the settings of torch that its evaluations need."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from kfac_family.core.ranks import Ranks
from kfac_family.core.vectors import Vector, working_like
from kfac_family.objective.buffers import Buffers
from kfac_family.objective.loss_terms import TermRow

OUTSIDE = "(outside the model)"
DATA_PARALLEL = "nn.DataParallel runs the layers in threads that the optimizer cannot watch. Use DDP, with torchrun."


class WrappedModel:
    """A model without its wrappers, and the chosen parameters under their names in it."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"The first argument is the model itself, not {type(model).__name__}: write Method(model), "
                "and pass any parameter groups as params=."
            )
        self.given, self.ranks = model, Ranks(model)
        if any(isinstance(module, nn.DataParallel) and len(module.device_ids) > 1 for module in model.modules()):
            raise ValueError(DATA_PARALLEL)
        while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
            model = model.module if isinstance(model, DistributedDataParallel) else model.get_submodule("_orig_mod")
        self.model, self.buffers = model, Buffers(model)
        self.parameters: Vector = {}
        self.terms: list[TermRow] = []  # of the last loss whose curvature was taken
        self.unready = True  # whether parameters may still be lazy, or on the meta device
        self._left_out: set[str] = set()  # the model's parameters that were not chosen
        self._members: list[tuple[Mapping[str, object], str, object]] = []

    @classmethod
    def whole(cls, model: nn.Module) -> "WrappedModel":
        """With all the parameters that require a gradient."""
        wrapped = cls(model)
        wrapped.include(tensor for tensor in model.parameters() if tensor.requires_grad)
        if not wrapped.parameters:
            raise ValueError("The model has no parameter that requires a gradient.")
        return wrapped

    def include(self, parameters: Iterable[Tensor]) -> list[str]:
        """Take on more parameters, and return their names."""
        known = {id(tensor): name.replace("_orig_mod.", "") for name, tensor in self.model.named_parameters()}
        named: Vector = {}
        for tensor in parameters:
            name = known.get(id(tensor), f"{OUTSIDE} {len(self.parameters) + len(named)}")
            if any(hasattr(tensor, mark) for mark in ("placements", "_fsdp_flattened", "_is_flat_param")):
                raise ValueError(f"{name} is sharded (FSDP or DTensor). Factors need whole parameters: use DDP.")
            if tensor.dtype.is_complex:
                raise ValueError(f"{name} is complex. Only real parameters are supported.")
            named[name] = tensor
        self.parameters = self.parameters | named
        self.unready, self._left_out = True, set(known.values()) - self.parameters.keys()
        self._note_members()
        return list(named)

    def has_lazy_modules(self) -> bool:
        return any(map(is_lazy, chain(self.model.parameters(), self.model.buffers())))

    def check_parameters(self) -> None:
        """Raise if the parameters are not, or are no longer, those that the model computes with."""
        if self.unready:
            for name, tensor in self.parameters.items():
                if tensor.is_meta:
                    raise ValueError(
                        f"The optimizer was built while {name} was on the meta device. to_empty() and "
                        "load_state_dict(assign=True) make new parameters, so build the optimizer after them."
                    )
            self.unready = self.has_lazy_modules()
        for members, name, member in self._members:
            if name not in members or members[name] is not member:
                self._refuse_replaced()
                self._note_members()
                break

    def _refuse_replaced(self) -> None:
        present = {id(tensor): (name, tensor) for name, tensor in self.model.named_parameters()}
        gone = [name for name, each in self.trainable().items() if id(each) not in present and OUTSIDE not in name]
        own = set(map(id, self.parameters.values()))
        for name, tensor in (each for key, each in present.items() if gone and key not in own):
            if tensor.requires_grad and name.replace("_orig_mod.", "") not in self._left_out:
                raise ValueError(
                    f"The optimizer holds a parameter {gone[0]} that has since been replaced, so the model's {name} "
                    "would never train. Build the optimizer again after load_state_dict(assign=True), to_empty(), "
                    "weight_norm or a change of layers."
                )

    def _note_members(self) -> None:
        """Where each module and parameter sits. Comparing these is far quicker than a walk over the model."""
        tables = (table for module in self.model.modules() for table in (module._parameters, module._modules))
        self._members = [(table, name, member) for table in tables for name, member in table.items()]

    def trainable(self) -> Vector:
        return {name: tensor for name, tensor in self.parameters.items() if tensor.requires_grad}

    def like(self) -> Tensor:
        return working_like(self.parameters.values())

    def has_gradient(self) -> bool:
        return any(tensor.grad is not None for tensor in self.parameters.values())

    def take_gradients(self) -> Vector:
        """Remove the gradients from the parameters, and return them."""
        taken = {name: tensor.grad for name, tensor in self.parameters.items() if tensor.grad is not None}
        for name in taken:
            self.parameters[name].grad = None
        return taken

    def put_gradients(self, gradients: Vector) -> None:
        for name, gradient in gradients.items():
            self.parameters[name].grad = gradient

    def save_randomness(self) -> Callable[[], None]:
        """Return a function that puts the global random streams back as they are now."""
        device = next(iter(self.parameters.values())).device
        backend = None if device.type == "cpu" else torch.get_device_module(device)
        host, python, numpy = torch.get_rng_state(), random.getstate(), np.random.get_state()
        accelerator = backend and backend.get_rng_state(device)

        def restore() -> None:
            torch.set_rng_state(host)
            random.setstate(python)
            np.random.set_state(numpy)
            if backend:
                backend.set_rng_state(accelerator, device)

        return restore

    @contextmanager
    def twice_differentiable(self) -> Iterator[None]:
        """Use kernels that have a double backward, which fused attention and fused RNNs lack."""
        with ExitStack() as stack:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if any(isinstance(module, nn.RNNBase) for module in self.model.modules()):
                for backend in (torch.backends.cudnn, torch.backends.mkldnn):
                    stack.callback(setattr, backend, "enabled", backend.enabled)
                    setattr(backend, "enabled", False)  # noqa: B010
            yield
