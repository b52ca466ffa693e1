"""Whether the backward pass of a custom `torch.autograd.Function` can itself be differentiated.

Where it cannot, autograd raises no error. It leaves out the part of the derivative that it does not see.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kfac_layers.graph import Node, operation
from kfac_layers.outputs import precise

RAW_ACCESS = frozenset({Tensor.data_ptr, Tensor.numpy, Tensor.item, Tensor.tolist, Tensor.__float__})
READS_NO_VALUES = re.compile("new_.*|.*_like|to|.*_as")  # of the tensor that gives the shape or the type


def hidden_derivative(nodes: Iterable[Node], order: int) -> str | None:
    """What stands in the way of products with the Jacobian (order 1), or with the Hessian (order 2)."""
    for node in nodes:
        if isinstance(node, BackwardCFunction) and not _is_differentiable(node, order):
            return f"autograd cannot see all of the backward pass of {operation(node)}"
    return None


def _is_differentiable(node: Node, order: int) -> bool:
    generator = torch.Generator().manual_seed(0)

    def noise(like: Any) -> Tensor:
        return torch.randn(tuple(like.shape), generator=generator, device="cpu").to(like.device, like.dtype)

    seeds = [noise(result).requires_grad_() for result in node._input_metadata]
    with torch.enable_grad():
        try:
            with _Exits() as exits:
                returned = node.apply(*(seed.clone() for seed in seeds))
        except RuntimeError as error:
            if "grad" not in str(error):  # numpy() and out= refuse a tensor that requires one
                raise
            return False
        results = [each.to_dense() for each in tree_leaves(returned) if isinstance(each, Tensor)]
        tracked = {result: noise(result) for result in results if result.requires_grad}
        pulled = torch.autograd.grad([*tracked], seeds, [*tracked.values()], allow_unused=True) if tracked else ()
    # The pass is a linear map B of its seeds s, so for any r, autograd's B'r must give s . B'r = r . Bs.
    forth = [precise(result) * tracked.get(result, noise(result)) for result in results]
    back = [precise(seed) * -each for seed, each in zip(seeds, pulled, strict=False) if each is not None]
    terms = torch.cat([torch.zeros(1, device="cpu"), *(each.flatten().cpu() for each in forth + back)])
    eps = max(torch.finfo(each.dtype).eps for each in [*seeds, *results] if each.dtype.is_floating_point)
    if terms.sum().abs() > eps**0.5 * terms.norm():
        return False
    return order == 1 or not (exits.taken or _keeps_intermediates(node))


def _keeps_intermediates(node: Node) -> bool:
    """Whether it kept more numbers without a graph than it was given. Its forward pass then made some of them."""
    kept = [
        value
        for value in tree_leaves([node.saved_tensors, vars(node)])
        if (_is_real(value) and not value.requires_grad) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
    ]
    return len(kept) > sum(child is None for child, _ in node.next_functions)


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class _Exits(TorchFunctionMode):
    """Notes whether real numbers were taken out of the graph. A mask that was is constant, and does no harm."""

    taken = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(_is_real(value) and value.requires_grad for value in tree_leaves([args, kwargs])):
            loose = any(_is_real(value) and not value.requires_grad for value in tree_leaves(result))
            self.taken |= func in RAW_ACCESS or (loose and not READS_NO_VALUES.fullmatch(func.__name__))
        return result
