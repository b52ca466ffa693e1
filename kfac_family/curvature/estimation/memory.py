"""Refuses factors that cannot fit, before they are allocated."""

from collections.abc import Sequence

import psutil
import torch
from torch import Tensor

COPIES = 4  # a moment and an inverse, and the old ones that a failed step goes back to
WORKSPACE = 3  # copies of one side while it is factorised

TOO_LARGE = """\
The factors need about {need:.3g} GiB, and {free:.3g} GiB are free on {device}. Lower max_width: a side holds at most \
max_width² numbers, and the largest now has as many as {largest}²."""


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(psutil.virtual_memory().available) if device.type in ("cpu", "mps") else None


def refuse_oversized(kept: Sequence[int], measured: Sequence[int], like: Tensor) -> None:
    """Raise unless sides with these numbers of entries fit: as they will be kept, and as they are first measured."""
    if not kept or (free := free_bytes(like.device)) is None:
        return
    need = max(COPIES * sum(kept) + WORKSPACE * max(kept), sum(measured) + sum(kept)) * like.element_size()
    if need > free:
        largest = round(max(measured) ** 0.5)
        raise MemoryError(TOO_LARGE.format(need=need / 2**30, free=free / 2**30, device=like.device, largest=largest))
