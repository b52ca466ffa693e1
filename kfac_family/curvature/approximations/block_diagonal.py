"""A whole model's K-FAC or EKFAC matrix, which needs neither the model nor the data any more."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from math import inf
from typing import Any, Self

import torch
from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.part import CheckpointError
from kfac_family.core.precision import full_precision
from kfac_family.curvature.approximations.block_factors import BlockFactors
from kfac_family.curvature.exact.symmetric import BLOCK_ELEMENTS, SymmetricOperator
from kfac_layers import Layout

FORMAT, VERSION = "kfac-family factors", 1


class BlocksByName(Mapping[str, BlockFactors]):
    """Lists each block once, under its first parameter, and finds it under the others too.

    A parameter that is cut into several blocks has the keys `name[0]`, `name[1]` and so on.
    """

    def __init__(self, blocks: Sequence[BlockFactors]) -> None:
        owners: dict[str, list[BlockFactors]] = {}
        for block in blocks:
            for name in block.layout.names:
                owners.setdefault(name, []).append(block)

        def key(name: str, block: BlockFactors) -> str:
            return name if len(owners[name]) == 1 else f"{name}[{owners[name].index(block)}]"

        self._listed = [key(block.layout.names[0], block) for block in blocks]
        self._found = {key(name, block): block for block in blocks for name in block.layout.names}

    def __getitem__(self, name: str) -> BlockFactors:
        if f"{name}[0]" in self._found:
            raise KeyError(f"{name} is cut into several blocks: ask for {name}[0], {name}[1] and so on.")
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)

    def __repr__(self) -> str:
        return repr(dict(self))


class KroneckerOperator(SymmetricOperator):
    """A block-diagonal matrix K of Kronecker products, as `kfac` and `ekfac` return it. `number * K` scales it.

    Attributes:
        blocks: The `BlockFactors` by parameter name, in the order of the forward pass.
        parameters: Tensors on the meta device, with the names, shapes and order of a flat vector's parts.
    """

    def __init__(self, shapes: Mapping[str, Sequence[int]], blocks: Iterable[BlockFactors]) -> None:
        blocks = list(blocks)
        parameters = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        super().__init__(parameters, blocks[0].A.new_empty(0))
        self.blocks: Mapping[str, BlockFactors] = BlocksByName(blocks)
        self._shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self._starts = dict(zip(shapes, accumulate(map(Tensor.numel, parameters.values()), initial=0), strict=False))

    def __matmul__(self, other: Tensor) -> Tensor:
        """The product with a vector (size,) or a block of columns (size, k), differentiable with respect to them."""
        other = torch.as_tensor(other, device=self.device)
        if other.requires_grad:
            return _Product.apply(other, self)  # type: ignore[no-any-return]
        return super().__matmul__(other)

    def power(self, exponent: float, damping: float | Tensor = 0.0) -> Self:
        """(K + damping I)^exponent, exactly."""
        exponent, damping = _number("exponent", exponent, -inf), _number("damping", damping)
        return self._with_each(
            lambda block: block.with_scales(
                (block.damped_scales(damping) if exponent < 0 else block.scales + damping) ** exponent
            )
        )

    def inverse(self, damping: float | Tensor = 0.0) -> Self:
        """(K + damping I)^-1, exactly."""
        return self.power(-1, damping)

    def logdet(self, damping: float | Tensor = 0.0) -> Tensor:
        """log det(K + damping I). Autograd can differentiate it with respect to `damping`."""
        _number("damping", damping.detach() if isinstance(damping, Tensor) else damping)
        return torch.stack([block.damped_scales(damping).log().sum() for block in self.blocks.values()]).sum()

    def trace(self) -> Tensor:
        return self.diagonal().sum()

    def diagonal(self) -> Tensor:
        """The diagonal, as a flat vector."""
        result = self._like.new_zeros(1, self.shape[0])
        with full_precision(self.device):
            for block in self.blocks.values():
                self._scatter(block.diagonal()[None], result, block.layout)
        return result[0]

    def sample(self, n: int, damping: float | Tensor = 0.0, generator: torch.Generator | None = None) -> Tensor:
        """`n` rows from N(0, (K + damping I)^-1)."""
        root, device = self.power(-0.5, damping), self.device if generator is None else generator.device
        noise = torch.randn(settings.count("n", n), self.shape[0], generator=generator, dtype=self.dtype, device=device)
        return (root @ noise.T).T

    def __mul__(self, number: float | Tensor) -> Self:
        multiple = _number("The multiple", number)
        return self._with_each(lambda block: block * multiple)

    __rmul__ = __mul__

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The matrix on another device or in another dtype. The arguments are those of `Tensor.to`."""
        like = self._like.to(*args, **kwargs)
        if like.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"Factors are kept in float32 or float64, not in {like.dtype}.")
        return self._with_each(lambda block: block.to(like))

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, which `torch.load(..., weights_only=True)` reads."""
        blocks = [block.state_dict() for block in self.blocks.values()]
        return {"format": FORMAT, "version": VERSION, "shapes": dict(self._shapes), "blocks": blocks}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """The matrix that gave this `state_dict()`, on the device of its tensors."""
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise CheckpointError("This is not the state_dict() of a matrix from kfac or ekfac.")
        if (version := state.get("version")) != VERSION:
            raise CheckpointError(f"The factors have format version {version}, and this release reads {VERSION}.")
        try:
            matrix = cls(state["shapes"], map(BlockFactors.from_state_dict, state["blocks"]))
        except (LookupError, ValueError) as error:
            raise CheckpointError(f"The stored factors are damaged: {error!r}.") from error
        layouts = [block.layout for block in matrix.blocks.values()]
        if sum(each.groups * each.outputs * each.inputs for each in layouts) != matrix.shape[0]:
            raise CheckpointError("The stored factors are damaged: their blocks do not cover the parameters.")
        return matrix

    def __repr__(self) -> str:
        heading = f"{type(self).__name__} over {self.shape[0]} weights, {self.dtype} on {self.device}"
        return "\n  ".join([heading, *map(repr, self.blocks.values())])

    def _with_each(self, change: Callable[[BlockFactors], BlockFactors]) -> Self:
        return type(self)(self._shapes, map(change, self.blocks.values()))

    def _times_rows(self, rows: Callable[[int, int], Tensor], count: int) -> Tensor:
        result, step = self._like.new_zeros(count, self.shape[0]), max(1, BLOCK_ELEMENTS // self.shape[0])
        with full_precision(self.device):
            for start in range(0, count, step):
                some = rows(start, min(start + step, count)).contiguous()
                for block in self.blocks.values():
                    columns = [each.reshape(*each.shape[:3], -1) for each in self._windows(some, block.layout)]
                    self._scatter(block.times(torch.cat(columns, dim=3)), result[start : start + step], block.layout)
        return result

    def _scatter(self, matrices: Tensor, rows: Tensor, layout: Layout) -> None:
        for window, columns in zip(self._windows(rows, layout), matrices.split(layout.widths, dim=3), strict=True):
            window.copy_(columns.reshape(window.shape))

    def _windows(self, rows: Tensor, layout: Layout) -> list[Tensor]:
        """A view of each piece in contiguous, flat rows, as (rows, groups, outputs, *columns)."""
        return [
            rows[:, self._starts[piece.name] + piece.offset :].as_strided(
                (len(rows), *piece.size), (self.shape[0], *piece.stride)
            )
            for piece in layout.pieces
        ]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, other: Tensor, matrix: KroneckerOperator) -> Tensor:
        ctx.matrix = matrix
        return (matrix @ other.detach()).clone()  # autograd would refuse later writes to a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.matrix @ gradient, None


def _number(name: str, value: float | Tensor, low: float = 0.0) -> float:
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} would get no gradient, so detach it. Only logdet is differentiable, in its damping.")
    return settings.number(name, value.item() if isinstance(value, Tensor) and value.numel() == 1 else value, low)
