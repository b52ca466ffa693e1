"""One fitted block: G ⊗ A, or scales of its own in the eigenvectors of that product."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from opt_einsum import contract
from torch import Tensor

from kfac_family.core.accumulator import Sums
from kfac_family.core.precision import off_mps
from kfac_family.curvature.approximations.eigenbasis import NULL_ROUNDINGS, SCALES, rotate
from kfac_family.curvature.approximations.factors import diagonal, eigenpairs
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS
from kfac_layers import Layout


@dataclass(frozen=True, eq=False, repr=False)
class BlockFactors:
    """The curvature of the parameters that `layout` shows as a matrix M of shape (groups, outputs, inputs).

    It maps M to G M A. If `corrected`, it maps M to U_G [(U_G' M U_A) * scales] U_A' instead.
    """

    layout: Layout
    _moments: Sums
    note: str = ""  # what it lacks, and why
    corrected: bool = False
    _spectrum: Sums = field(default_factory=dict)  # filled on first use, and shared with its multiples
    _multiple: float = 1.0

    @property
    def A(self) -> Tensor:
        """The mean of a a' as (groups, inputs, inputs), or only its diagonal as (groups, inputs, 1)."""
        return self._moments[INPUTS]

    @property
    def G(self) -> Tensor:
        """The sum of g g' in the same way. It carries the scale of the loss."""
        return self._multiplied(self._moments[OUTPUTS])

    @property
    def bases(self) -> Sums:
        """U_A under "inputs" and U_G under "outputs". A diagonal factor has none."""
        return {side: basis for side, basis in self._decomposed().items() if side != SCALES}

    @property
    def scales(self) -> Tensor:
        """The block's eigenvalues, in the shape of M."""
        return self._multiplied(self._decomposed()[SCALES])

    def times(self, matrices: Tensor) -> Tensor:
        """The products with matrices (k, groups, outputs, inputs)."""
        if self.corrected:
            return rotate(rotate(matrices, self.bases) * self.scales, self.bases, back=True)
        rows, columns = "p" if _is_dense(self._moments[OUTPUTS]) else "o", "j" if _is_dense(self.A) else "i"
        product: Tensor = contract(f"gop,kg{rows}{columns},gij->kgoi", self.G, matrices, self.A)
        return product

    def diagonal(self) -> Tensor:
        """The block's diagonal, in the shape of M."""
        if self.corrected:
            return rotate(self.scales, {side: basis.square() for side, basis in self.bases.items()}, back=True)
        return diagonal(self.G) * diagonal(self.A).mT

    def damped_scales(self, damping: float | Tensor) -> Tensor:
        """The eigenvalues plus `damping`, fit to divide by."""
        scales = self.scales
        # The inverse of a rounding error would be finite, and meaningless.
        zero = 0.0 if damping else NULL_ROUNDINGS * torch.finfo(scales.dtype).eps * scales.amax((1, 2), keepdim=True)
        if ((damped := scales + damping) <= zero).any():
            raise ValueError(f"The block of {self.layout.names[0]} is singular in {scales.dtype}. Use more damping.")
        return damped

    def with_scales(self, scales: Tensor, bases: Sums | None = None) -> Self:
        """The block with these eigenvalues, in its own bases or in those given."""
        spectrum = (self.bases if bases is None else bases) | {SCALES: scales}
        return type(self)(self.layout, {INPUTS: self.A, OUTPUTS: self.G}, self.note, True, spectrum)

    def __mul__(self, number: float) -> Self:
        return replace(self, _multiple=self._multiple * number)

    def to(self, like: Tensor) -> Self:
        """The block in the dtype and on the device of `like`."""
        moments = {side: moment.to(like) for side, moment in self._moments.items()}
        # A decomposition is only as good as the precision that it was made in.
        kept = self._spectrum if self.corrected or like.itemsize <= self.A.itemsize else {}
        return replace(self, _moments=moments, _spectrum={name: each.to(like) for name, each in kept.items()})

    def state_dict(self) -> dict[str, Any]:
        state = {"layout": asdict(self.layout), "A": self.A, "G": self.G, "note": self.note}
        return state | {"scales": self.scales, "bases": self.bases} if self.corrected else state

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        layout = Layout.from_dict(state["layout"])
        for name, width in (("A", layout.inputs), ("G", layout.outputs)):
            if state[name].shape not in ((layout.groups, width, width), (layout.groups, width, 1)):
                raise ValueError(f"{name} of {layout.names[0]} has shape {tuple(state[name].shape)}")
        block = cls(layout, {INPUTS: state["A"], OUTPUTS: state["G"]}, state["note"])
        return block.with_scales(state["scales"], state["bases"]) if "scales" in state else block

    def __repr__(self) -> str:
        parts = [self.layout.kind, *[f"{self.layout.groups} groups"] * (self.layout.groups > 1)]
        for name, factor in (("A", self.A), ("G", self._moments[OUTPUTS])):
            parts.append(f"{name} {'dense' if _is_dense(factor) else 'diagonal'} {factor.shape[1]}")
        parts += ["own scales"] * self.corrected
        return f"{' + '.join(self.layout.names)}: {', '.join(parts)}" + (f" ({self.note})" if self.note else "")

    def _multiplied(self, tensor: Tensor) -> Tensor:
        return tensor if self._multiple == 1 else tensor * self._multiple

    def _decomposed(self) -> Sums:
        if not self._spectrum:
            values, bases = dict(self._moments), {}
            for side, moment in self._moments.items():
                if _is_dense(moment):
                    values[side], bases[side] = (each.to(moment) for each in _eigenpairs(off_mps(moment)))
            self._spectrum.update(bases | {SCALES: values[OUTPUTS] * values[INPUTS].mT})
        return self._spectrum


def _is_dense(factor: Tensor) -> bool:
    return factor.shape[-1] > 1


def _eigenpairs(moment: Tensor) -> tuple[Tensor, Tensor]:
    """In float32, `eigh` can fail on a matrix with many zero rows, such as dead units leave."""
    with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        values, basis = eigenpairs(moment)
        if (values.sum() + basis.sum()).isfinite():
            return values, basis
    return eigenpairs(moment.double())
