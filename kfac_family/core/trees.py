"""Tensors in nested dicts, lists and tuples. torch's pytrees do the same, but too slowly for each block and step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def mapped(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: mapped(function, inner) for key, inner in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([mapped(function, inner) for inner in tree])
    return tree


def tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, dict | list | tuple):
        branches = tree.values() if isinstance(tree, dict) else tree
        return [leaf for inner in branches for leaf in ((inner,) if type(inner) is Tensor else tensors(inner))]
    return [tree] if isinstance(tree, Tensor) else []
