"""Sums that add up over the chunks of a batch and over ranks."""

from collections.abc import Hashable, Mapping

from torch import Tensor

from kfac_family.core.ranks import Ranks

Sums = dict[str, Tensor]

ROWS = "row count"


class Accumulator:
    """Named sums for each owner.

    A sum that scales with a `power` of the loss is weighted as the loss of its chunk is: by `weight`, which the
    batch sets before each chunk, and then by `settle`. A sum with no power ends up as a mean over the `ROWS`.
    """

    def __init__(self) -> None:
        self.weight = 1.0
        self._sums: dict[tuple[Hashable, str, int | None], Tensor] = {}

    def add(self, owner: Hashable, sums: Mapping[str, Tensor], power: int | None, factor: float = 1.0) -> None:
        factor *= self.weight ** (power or 0)
        for name, tensor in sums.items():
            key = (owner, name, power)
            if key in self._sums:
                self._sums[key] = self._sums[key].add(tensor, alpha=factor)
            else:
                self._sums[key] = tensor if factor == 1 else tensor * factor

    def settle(self, factor: float) -> None:
        """Multiply the loss that has been added so far."""
        if factor != 1:
            self._sums = {key: tensor * factor ** key[2] if key[2] else tensor for key, tensor in self._sums.items()}

    def take(self, other: "Accumulator") -> None:
        """Empty another accumulator into this one."""
        for key, tensor in other._sums.items():
            self._sums[key] = self._sums[key] + tensor if key in self._sums else tensor
        other._sums = {}

    def statistics(self, ranks: Ranks, like: Tensor) -> dict[Hashable, Sums]:
        """Empty the accumulator into its results over all ranks, by owner. Call it on every rank or on none."""
        sums, self._sums = ranks.merge(self._sums, like), {}
        result: dict[Hashable, Sums] = {}
        for owner, name, power in list(sums):
            value = sums[owner, name, power]
            if power is None:
                value = value.div_(sums[owner, ROWS, 0].clamp(min=1))
            if name in result.setdefault(owner, {}):
                raise ValueError(f"Two of a block's statistics are named {name!r}. Each side needs names of its own.")
            result[owner][name] = value.to(like.dtype)
        return result
