"""The Hessian of a term of the loss with respect to the model's outputs, or what stands in for it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from kfac_layers.graph import shape_of
from kfac_layers.outputs import Outputs


class OutputHessian(ABC):
    """A positive semidefinite H = S S' with one block for each row of `outputs`. Vectors have the rows' shape."""

    outputs: Outputs

    @property
    def columns(self) -> int:
        """Of each block of S."""
        return self.outputs.shape[-1]

    @abstractmethod
    def times(self, vector: Tensor) -> Tensor:
        """H times a vector, which may have further leading axes."""

    @abstractmethod
    def root_times(self, vector: Tensor) -> Tensor:
        """S times a vector."""

    @abstractmethod
    def diagonal(self) -> Tensor:
        """The diagonal of H."""

    def summand_weights(self) -> Tensor | None:
        """The whole weight of each summand, that of its class or element included, where the loss shows it."""
        return None

    def trace(self) -> Tensor:
        """tr(H). Where the loss was given probabilities or their logarithms, it is taken on the logits."""
        return self.diagonal().sum()

    def unsaturated_trace(self) -> Tensor:
        """A bound on `trace` for a softmax or a sigmoid, which lose curvature as they grow sure. Otherwise `trace`."""
        return self.trace()

    def slope(self, gradient: Tensor) -> Tensor:
        """|g|^2, taken where `trace` is."""
        return gradient.square().sum()

    def sample(self, uniform: Tensor) -> Tensor:
        """The gradient at targets drawn from the model, scaled to covariance H."""
        limit = 1 - torch.finfo(uniform.dtype).eps
        return self.root_times((2 * uniform - 1).clamp_(-limit, limit).erfinv_() * 2**0.5)


@dataclass
class Elementwise(OutputHessian):
    """H = diag(weight * curvature). With `probability`, targets are Bernoulli rather than Gaussian.

    The tensors are given in the outputs' own shape.
    """

    outputs: Outputs
    weight: Tensor
    curvature: Tensor | float
    probability: Tensor | None = None
    link: Tensor | None = None  # the derivative of the outputs by the logits, where they are no logits themselves

    def __post_init__(self) -> None:
        self._diagonal = self._rows(self.weight * self.curvature)

    def _rows(self, tensor: Tensor) -> Tensor:
        return self.outputs.arrange(tensor.expand(shape_of(self.outputs.edges[0])))

    def times(self, vector: Tensor) -> Tensor:
        return self._diagonal * vector

    def root_times(self, vector: Tensor) -> Tensor:
        return self._diagonal.sqrt() * vector

    def diagonal(self) -> Tensor:
        return self._diagonal

    def summand_weights(self) -> Tensor:
        return self._rows(self.weight)

    def trace(self) -> Tensor:
        return super().trace() if self.link is None else (self._diagonal * (link := self._rows(self.link)) * link).sum()

    def unsaturated_trace(self) -> Tensor:
        return self.trace() if self.probability is None else self.summand_weights().sum() / 4

    def slope(self, gradient: Tensor) -> Tensor:
        return super().slope(gradient if self.link is None else gradient * self._rows(self.link))

    def sample(self, uniform: Tensor) -> Tensor:
        if self.probability is None:
            return super().sample(uniform)
        p = self._rows(self.probability)
        residual = p - (uniform < p).to(p.dtype)
        return self.root_times(residual * (p * (1 - p)).clamp_(min=torch.finfo(p.dtype).tiny).rsqrt_())


@dataclass
class Categorical(OutputHessian):
    """H = mass * (diag(p) - p p') for each row, with `mass` of shape (..., 1)."""

    outputs: Outputs
    p: Tensor
    mass: Tensor
    normalised: bool = False  # whether the outputs are log-probabilities

    def _centre(self, vector: Tensor) -> Tensor:
        return vector - self.p * vector.sum(-1, keepdim=True)

    def times(self, vector: Tensor) -> Tensor:
        return self.mass * self._centre(self.p * vector)

    def root_times(self, vector: Tensor) -> Tensor:
        return self.mass.sqrt() * self._centre(self.p.sqrt() * vector)

    def diagonal(self) -> Tensor:
        return self.mass * self.p * (1 - self.p)

    def summand_weights(self) -> Tensor:
        return self.mass

    def unsaturated_trace(self) -> Tensor:
        return self.mass.expand(*self.p.shape[:-1], 1).sum()

    def slope(self, gradient: Tensor) -> Tensor:
        return super().slope(self._centre(gradient) if self.normalised else gradient)

    def sample(self, uniform: Tensor) -> Tensor:
        label = (self.p.cumsum(-1) <= uniform[..., :1]).sum(-1, keepdim=True).clamp_(max=self.p.shape[-1] - 1)
        return self.mass.sqrt() * (self.p - torch.zeros_like(self.p).scatter_(-1, label, 1.0))


@dataclass
class Blockwise(OutputHessian):
    """H given by a square root of each row's block, (..., width, columns)."""

    outputs: Outputs
    root: Tensor

    @property
    def columns(self) -> int:
        return self.root.shape[-1]

    def times(self, vector: Tensor) -> Tensor:
        return self.root_times(torch.einsum("...ij,...i->...j", self.root, vector))

    def root_times(self, vector: Tensor) -> Tensor:
        return torch.einsum("...ij,...j->...i", self.root, vector[..., : self.columns])

    def diagonal(self) -> Tensor:
        return self.root.square().sum(-1)
