"""Products with the Jacobian of the model's outputs, for vectors stacked along a first axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._vmap_internals import _vmap
from torch.autograd.graph import GradientEdge

from kfac_family.core import vectors
from kfac_family.core.vectors import Vector
from kfac_layers.graph import Edge, add_to, dtype_of, edge_of
from kfac_layers.outputs import Outputs

ROWS_AT_ONCE = 256

type Results = Mapping[str, Tensor | Outputs]


def differentiate(outputs: Results, inputs: Vector, block: Vector, create_graph: bool = False) -> Vector:
    """Backpropagate each of the stacked vectors, and keep the graph. What is not reached is left out."""
    seeds = add_to({}, (seed for name in outputs if name in block for seed in _seeds(outputs[name], block[name])))
    if not seeds:
        return {}
    stacks = [stack.to(dtype_of(edge)) for edge, stack in seeds.items()]
    roots = [GradientEdge(*edge) for edge in seeds]

    def backward(*vectors: Tensor) -> tuple[Tensor | None, ...]:
        options = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
        return torch.autograd.grad(roots, list(inputs.values()), vectors, **options)

    def named(found: Sequence[Tensor | None]) -> Vector:
        return {name: tensor.to_dense() for name, tensor in zip(inputs, found, strict=True) if tensor is not None}

    if len(stacks[0]) == 1:
        return {name: tensor[None] for name, tensor in named(backward(*(stack[0] for stack in stacks))).items()}
    try:
        # What `is_grads_batched` does, which takes no edges.
        return named(_vmap(backward, allow_none_pass_through=True)(*stacks))
    except RuntimeError:  # sparse gradients and many hand-written backward passes cannot be vectorised
        singles = [named(backward(*vectors)) for vectors in zip(*stacks, strict=True)]
        return {name: torch.stack([single[name] for single in singles]) for name in singles[0]}


def _seeds(result: Tensor | Outputs, stack: Tensor) -> Sequence[tuple[Edge, Tensor]]:
    if isinstance(result, Outputs):
        return result.spread(stack)
    return [(edge_of(result), stack)] if result.requires_grad else []


def differentiable_gradient(outputs: Results, inputs: Vector, seeds: Vector) -> Vector:
    with torch.enable_grad():
        stacked = differentiate(outputs, inputs, {name: seed[None] for name, seed in seeds.items()}, create_graph=True)
        return {name: tensor.squeeze(0) for name, tensor in stacked.items()}


class AutodiffJacobian:
    """J' u is linear in u, so differentiating it by u gives J v on the one retained graph."""

    def __init__(self, outputs: Mapping[str, Outputs], parameters: Vector, device: torch.device) -> None:
        self.outputs, self.parameters = outputs, parameters
        self.dummies = {
            term: torch.zeros(each.shape, dtype=each.dtype, device=device, requires_grad=True)
            for term, each in outputs.items()
        }
        self._pulled = differentiable_gradient(outputs, parameters, self.dummies)

    def times(self, block: Vector) -> Vector:
        return differentiate(self._pulled, self.dummies, block)

    def transposed_times(self, block: Vector) -> Vector:
        return differentiate(self.outputs, self.parameters, block)


class StoredJacobian:
    """One row for each output of each example."""

    def __init__(self, source: AutodiffJacobian) -> None:
        self.outputs, self.parameters = source.dummies, source.parameters
        like = vectors.working_like(self.parameters.values())
        size = sum(tensor.numel() for tensor in self.outputs.values())
        self.matrix = like.new_zeros(size, sum(tensor.numel() for tensor in self.parameters.values()))
        for index, rows in enumerate(self.matrix.split(ROWS_AT_ONCE)):
            units = like.new_zeros(len(rows), size)
            units.diagonal(index * ROWS_AT_ONCE).fill_(1)
            targets = vectors.unflatten(rows, self.parameters)
            for name, columns in source.transposed_times(vectors.unflatten(units, self.outputs)).items():
                targets[name].copy_(columns)

    def times(self, block: Vector) -> Vector:
        flat = vectors.flatten({name: block[name] for name in self.parameters}, lead=1)
        return vectors.unflatten(flat @ self.matrix.T, self.outputs)

    def transposed_times(self, block: Vector) -> Vector:
        return vectors.unflatten(vectors.flatten(block, lead=1).to(self.matrix.dtype) @ self.matrix, self.parameters)


@dataclass(frozen=True)
class DenseJacobian:
    """The Jacobian of a batch's outputs. Its rows go by rank, chunk, term of the loss, example and output.

    Its columns are those of `flatten`. Outputs that several terms read may appear once for each.
    """

    matrix: Tensor  # J, (rows, weights)
    whitened: Tensor  # W = S'J for the loss's Hessian S S' at the outputs, so that W'W is the Gauss-Newton matrix
    output_gradient: Tensor  # r, (rows,), so that J'r is the gradient of the loss, penalties on the weights aside
    parameters: Vector

    def flatten(self, vector: Vector) -> Tensor:
        """A vector as one entry for each column."""
        return vectors.flatten({name: vector[name] for name in self.parameters})

    def unflatten(self, flat: Tensor) -> Vector:
        return vectors.unflatten(flat, self.parameters)
