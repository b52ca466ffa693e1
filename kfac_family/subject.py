"""The model under optimization, and the settings of torch that its evaluations need."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from kfac_family.loss_terms import TermRow
from kfac_family.ranks import Ranks
from kfac_family.vectors import Vector, working_like

DATA_PARALLEL = "nn.DataParallel runs the layers in threads that the optimizer cannot watch. Use DDP, with torchrun."


class Subject:
    """A model without its wrappers, and the chosen parameters under their names in it."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"The first argument is the model itself, not {type(model).__name__}: write Method(model), "
                "and pass any parameter groups as params=."
            )
        self.ranks = Ranks(model)
        if any(isinstance(module, nn.DataParallel) and len(module.device_ids) > 1 for module in model.modules()):
            raise ValueError(DATA_PARALLEL)
        while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
            model = model.module if isinstance(model, DistributedDataParallel) else model.get_submodule("_orig_mod")
        self.model = model
        self.parameters: Vector = {}
        self.terms: list[TermRow] = []  # of the last loss whose curvature was taken

    def include(self, parameters: Iterable[Tensor]) -> list[str]:
        """Take on more parameters, and return their names."""
        known = {id(tensor): name.replace("_orig_mod.", "") for name, tensor in self.model.named_parameters()}
        named: Vector = {}
        for tensor in parameters:
            name = known.get(id(tensor), f"(outside the model) {len(self.parameters) + len(named)}")
            if any(hasattr(tensor, mark) for mark in ("placements", "_fsdp_flattened", "_is_flat_param")):
                raise ValueError(f"{name} is sharded (FSDP or DTensor). Factors need whole parameters: use DDP.")
            if tensor.is_complex():
                raise ValueError(f"{name} is complex. Only real parameters are supported.")
            named[name] = tensor
        self.parameters = self.parameters | named
        return list(named)

    def trainable(self) -> Vector:
        return {name: tensor for name, tensor in self.parameters.items() if tensor.requires_grad}

    def like(self) -> Tensor:
        return working_like(self.parameters.values())

    def take_gradients(self) -> Vector:
        """Remove the gradients from the parameters, and return them."""
        taken = {name: tensor.grad for name, tensor in self.parameters.items() if tensor.grad is not None}
        for name in taken:
            self.parameters[name].grad = None
        return taken

    def put_gradients(self, gradients: Vector) -> None:
        for name, gradient in gradients.items():
            self.parameters[name].grad = gradient

    def save_buffers(self) -> Callable[[], None]:
        """Return a function that puts running statistics and other buffers back as they are now."""
        held = [
            (module._buffers, name, buffer)
            for module in self.model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]
        copies = [buffer.detach().clone() for _, _, buffer in held]

        def restore() -> None:
            for (buffers, name, buffer), copy in zip(held, copies, strict=True):
                # Through .data, because a retained graph would take a new version for a changed value.
                buffer.data.copy_(copy)
                buffers[name] = buffer

        return restore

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
