"""Nested state as one JSON text and a flat dict of tensors, a form that torch.distributed.checkpoint leaves whole.

It would otherwise turn tuples into lists, drop empty dicts, and fail on any scalar that a new optimizer lacks.
"""

import json
from typing import Any

from torch import Tensor


def pack(state: Any) -> tuple[str, dict[str, Tensor]]:
    """The tensors are named by their paths, and have at least one axis."""
    tensors: dict[str, Tensor] = {}
    return json.dumps(_described(state, "", tensors)), tensors


def unpack(text: str, tensors: dict[str, Tensor]) -> Any:
    def restored(value: dict[str, Any]) -> Any:
        if "__tensor__" in value:
            return tensors[value["__tensor__"]].reshape(value["shape"])
        if "__keys__" in value:
            return dict(zip(value["__keys__"], value["values"], strict=True))
        return tuple(value["__tuple__"]) if "__tuple__" in value else value

    return json.loads(text, object_hook=restored)


def _described(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        while path in tensors:
            path += "'"
        tensors[path] = value if value.ndim else value[None]
        return {"__tensor__": path, "shape": list(value.shape)}
    if isinstance(value, dict):
        inner = {key: _described(each, f"{path}/{key}", tensors) for key, each in value.items()}
        if all(type(key) is str for key in inner):
            return inner
        return {"__keys__": _described(list(inner), path, tensors), "values": list(inner.values())}
    if isinstance(value, list | tuple):
        items = [_described(each, f"{path}/{index}", tensors) for index, each in enumerate(value)]
        return items if isinstance(value, list) else {"__tuple__": items}
    return value
