"""Vectors in parameter space, as one tensor for each parameter's name."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

Vector = dict[str, Tensor]

SMALL_ON_CPU, SMALL_ELSEWHERE = 2**12, 2**19


class NumericalFailure(FloatingPointError):
    """Statistics, or too many steps in a row, met an `inf` or a `nan`."""


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # `to` is slow to find that it has nothing to do


def dot(left: Vector, right: Vector) -> Tensor:
    sides = list(left.values()), [right[name] for name in left]
    if _many_and_small(sides[0]):
        return torch.dot(*map(_flatten_dense_tensors, sides))
    return dots(left, right).sum()


def dots(left: Vector, right: Vector) -> Tensor:
    """One inner product for each tensor of `left`."""
    sides = list(left.values()), [right[name] for name in left]
    if not _many_and_small(sides[0]):
        return torch.stack([one.flatten().dot(other.flatten()) for one, other in zip(*sides, strict=True)])
    products: dict[int, Tensor] = {}
    for group in _by_shape(sides[0]).values():
        if len(group) == 1:
            products[group[0]] = torch.dot(*(side[group[0]].flatten() for side in sides))
            continue
        stacks = (torch.stack([side[index] for index in group]).view(len(group), -1) for side in sides)
        products |= zip(group, torch.linalg.vecdot(*stacks).unbind(), strict=True)
    return torch.stack([products[index] for index in range(len(left))])


def _by_shape(tensors: Sequence[Tensor]) -> dict[torch.Size, list[int]]:
    """Where there is no fused kernel, tensors of one shape go together."""
    alike: dict[torch.Size, list[int]] = {}
    for index, tensor in enumerate(tensors):
        alike.setdefault(tensor.shape, []).append(index)
    return alike


def _many_and_small(tensors: Sequence[Tensor]) -> bool:
    """Whether a call for each tensor would cost more than copying them all."""
    return sum(map(Tensor.numel, tensors)) < len(tensors) * (SMALL_ON_CPU if tensors[0].is_cpu else SMALL_ELSEWHERE)


def scaled(vector: Vector, factor: Tensor | float) -> Vector:
    tensors = list(vector.values())
    if tensors[0].is_cpu and not isinstance(factor, Tensor):  # or the number is converted again for each tensor
        factor = constants(factor, tensors[0])
    return dict(zip(vector, torch._foreach_mul(tensors, factor), strict=True))


def constants(numbers: float | tuple[float, ...], like: Tensor) -> Tensor:
    """The numbers as a tensor that must not be changed. It is not made, or sent to a device, again for each step."""
    return _constants(numbers, like.dtype, like.device)


@lru_cache(maxsize=16)
def _constants(numbers: float | tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, device=device)


def scaled_each(vector: Vector, factors: Tensor) -> Vector:
    """Each tensor times its own entry of `factors`."""
    tensors, scales = list(vector.values()), factors.unbind()
    if factors.is_cpu or not _many_and_small(tensors):
        return dict(zip(vector, torch._foreach_mul(tensors, scales), strict=True))
    products: dict[int, Tensor] = {}
    for shape, group in _by_shape(tensors).items():
        stacked, column = (torch.stack([each[index] for index in group]) for each in (tensors, scales))
        products |= zip(group, stacked.mul_(column.view(-1, *[1] * len(shape))).unbind(), strict=True)
    return {name: products[index] for index, name in enumerate(vector)}


def added(vector: Vector, other: Vector, factor: float = 1.0) -> Vector:
    """`vector + factor * other`, over the names of `vector`."""
    sums = torch._foreach_add(list(vector.values()), [other[name] for name in vector], alpha=factor)
    return dict(zip(vector, sums, strict=True))


def recalled(memory: Vector, like: Vector) -> Vector:
    """The entries of `memory` under the names of `like`, zero where there are none yet."""
    return {name: memory[name] if name in memory else torch.zeros_like(tensor) for name, tensor in like.items()}


def flatten(vector: Vector, lead: int = 0) -> Tensor:
    """Join the tensors along one last axis, keeping their first `lead` axes."""
    return torch.cat([tensor.reshape(*tensor.shape[:lead], -1) for tensor in vector.values()], dim=-1)


def unflatten(flat: Tensor, like: Mapping[str, Tensor]) -> Vector:
    """Split the last axis into views with the shapes of `like`."""
    pieces = flat.split([tensor.numel() for tensor in like.values()], dim=-1)
    return {
        name: piece.reshape(flat.shape[:-1] + tensor.shape)
        for (name, tensor), piece in zip(like.items(), pieces, strict=True)
    }


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    if tensors[0].is_cpu and not _many_and_small(tensors):  # BLAS is several times faster there than the norm kernel
        return torch.stack([(flat := tensor.flatten()).dot(flat) for tensor in tensors])
    return torch.stack(torch._foreach_norm(list(tensors))).square()


def magnitude(tensors: Sequence[Tensor]) -> Tensor:
    """A scalar that is finite if all entries are, and zero if all entries are."""
    if _many_and_small(tensors):
        return (flat := _flatten_dense_tensors(tensors)).dot(flat)  # type: ignore[no-any-return]
    return squared_norms(tensors).sum()


def working_like(parameters: Iterable[Tensor]) -> Tensor:
    """An empty tensor on the parameters' device, in the precision that the optimizer computes in."""
    parameters = list(parameters)
    devices = {parameter.device for parameter in parameters}
    if len(devices) != 1:
        raise ValueError(f"The parameters must be on one device, not on {sorted(map(str, devices))}.")
    double = any(parameter.dtype == torch.float64 for parameter in parameters)
    return torch.empty(0, dtype=torch.float64 if double else torch.float32, device=devices.pop())
