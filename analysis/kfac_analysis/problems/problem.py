"""What a problem is, and the registry of those that have a name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from kfac_analysis.errors import InputError
from kfac_layers import Registry


@dataclass(frozen=True)
class Examples:
    """Inputs and their targets, one example for each index of the first axis."""

    inputs: Tensor
    targets: Tensor

    def __post_init__(self) -> None:
        if not 0 < len(self.inputs) == len(self.targets):
            raise InputError(
                f"Examples need one target for each input, and at least one input; "
                f"got {len(self.inputs)} inputs and {len(self.targets)} targets."
            )

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Tensor | slice) -> "Examples":
        return self._map(lambda tensor: tensor[rows])

    def split(self, size: int) -> list["Examples"]:
        """Consecutive chunks, which share memory with the whole."""
        return [self[start : start + size] for start in range(0, len(self), size)]

    def to(self, device: torch.device, dtype: torch.dtype) -> "Examples":
        """Move the examples, and cast those tensors that hold real numbers."""
        return self._map(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None))

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Examples":
        inputs = function(self.inputs)
        # An autoencoder's targets are its inputs: keep one copy.
        return Examples(inputs, inputs if self.targets is self.inputs else function(self.targets))


@dataclass(frozen=True)
class Problem:
    """A model to train on some data.

    `model()` builds a fresh network, and `loss(outputs, targets)` is a mean over the examples.
    The objective adds `weight_decay / 2` times the squares of all trainable parameters.
    """

    model: Callable[[], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]
    train: Examples
    held_out: Examples
    batch_size: int
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module):
            raise InputError("A Problem's model is a function that builds a fresh network, as in `lambda: Net()`.")
        if isinstance(self.loss, type):
            raise InputError(f"A Problem's loss is a function or an instance, as in `{self.loss.__name__}()`.")
        if not (isinstance(self.train, Examples) and isinstance(self.held_out, Examples)):
            raise InputError("A Problem's train and held_out are each `kfac_analysis.Examples(inputs, targets)`.")

    @cached_property
    def fingerprint(self) -> str:
        """Tells data sets apart, but not the rounding of generated data on different processors."""
        chunks = self.train.split(1000) + self.held_out.split(1000)
        total = sum(x.abs().sum(dtype=torch.float64).item() for c in chunks for x in (c.inputs, c.targets))
        return f"{len(self.train)} + {len(self.held_out)} examples of total magnitude {total:.6g}"


def sizes_in(fingerprint: str) -> tuple[int, int]:
    """The numbers of training and held-out examples."""
    if not (sizes := re.fullmatch(r"(\d+) \+ (\d+) examples of total magnitude \S+", fingerprint)):
        raise ValueError(f"{fingerprint!r} is no fingerprint of data")
    return int(sizes[1]), int(sizes[2])


# An entry takes the user's data folder, or None. The first line of its docstring describes it.
PROBLEMS: Registry[Callable[[Path | None], Problem]] = Registry("problem", "kfac_family.problems")
