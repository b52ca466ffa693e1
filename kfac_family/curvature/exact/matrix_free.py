"""A curvature matrix that exists only as its products with vectors."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from kfac_family.core import vectors
from kfac_family.core.precision import full_precision
from kfac_family.core.vectors import Vector
from kfac_family.curvature.exact.symmetric import BLOCK_ELEMENTS, SymmetricOperator
from kfac_family.objective.batch import Batch
from kfac_family.objective.evaluation import Evaluation
from kfac_layers.graph import Node
from kfac_layers.terms.block_hessian import NO_SECOND_DERIVATIVE
from kfac_layers.terms.functions import hidden_derivative

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # their sums do not depend on the order

NO_DOUBLE_BACKWARD = """\
Exact curvature products differentiate the backward pass, which torch cannot do here: {}. Write that operation \
with others, such as F.relu6(x + 3) / 6 for Hardsigmoid, or train with KFAC, EKFAC, KBFGS, Shampoo or SOAP at \
their default settings, which take no such products."""


class Product(Protocol):
    def __call__(self, block: Vector) -> Vector:
        """The matrix times vectors that are stacked along a first axis."""


class CurvatureOperator(SymmetricOperator):
    """A symmetric matrix over the trainable parameters, flattened in the order of `model.parameters()`.

    Over one closure the graph is kept, and products are cheap. Over several, each product evaluates
    them again, one at a time, so that memory does not grow with their number.
    """

    keeps_chunks = False  # whether to keep every chunk's product all the same

    def __init__(self, batch: Batch, parameters: Vector) -> None:
        super().__init__(parameters, batch.like)
        self.batch = batch
        self._kept: list[tuple[Product, Evaluation, float]] | None = None
        self._weights = self._read_weights()

    @abstractmethod
    def product(self, evaluation: Evaluation, chunk: int) -> Product:
        """Prepare products with the matrix of one evaluation."""

    def _times_rows(self, rows: Callable[[int, int], Tensor], count: int) -> Tensor:
        result = self.batch.like.new_zeros(count, self.shape[0])

        def accumulate(product: Product, evaluation: Evaluation, weight: float) -> None:
            size = 1 if count == 1 else max(1, BLOCK_ELEMENTS // (self.shape[0] + _graph_elements(evaluation)))
            for start in range(0, count, size):
                stop = min(start + size, count)
                block = product(vectors.unflatten(rows(start, stop), self.parameters))
                for name, target in vectors.unflatten(result[start:stop], self.parameters).items():
                    if name in block:
                        target.add_(block[name], alpha=weight)

        self.for_each(accumulate)
        return self.batch.wrapped.ranks.add_up([result])[0]

    def for_each(self, visit: Callable[[Any, Evaluation, float], None]) -> None:
        """Call `visit(product, evaluation, weight)` for each chunk."""
        # Activation checkpointing repeats the forward pass inside a product, and must pick the same kernels.
        with self._checked(), torch.no_grad(), full_precision(self.device), self.batch.wrapped.twice_differentiable():
            if not (self.batch.kept or self.keeps_chunks):
                self._prepare_each(visit)
                return
            if self._kept is None:
                kept: list[tuple[Product, Evaluation, float]] = []
                self._prepare_each(lambda *chunk: kept.append(chunk))
                self._kept = kept
            for product, evaluation, weight in self._kept:
                with evaluation.aside():
                    visit(product, evaluation, weight)

    def _read_weights(self) -> dict[str, tuple[int, int]]:
        """Each parameter's version, and a checksum, since a write through `.data` leaves the version as it was."""
        parameters = self.batch.wrapped.model.named_parameters()
        named = {name: p for name, p in parameters if not (is_lazy(p) or p.is_sparse) and p.device == self.device}
        sums = torch.stack([(bits := p.data.view(INTEGERS[p.itemsize])).sum(dtype=bits.dtype) for p in named.values()])
        return {name: (p._version, total) for (name, p), total in zip(named.items(), sums.tolist(), strict=True)}

    @contextmanager
    def _checked(self) -> Iterator[None]:
        for name, now in self._read_weights().items():
            if self._weights.get(name) != now:
                raise RuntimeError(f"The weights have changed since this operator was made ({name}). Make a new one.")
        try:
            yield
        except RuntimeError as error:
            if NO_SECOND_DERIVATIVE.search(str(error)):
                raise NotImplementedError(NO_DOUBLE_BACKWARD.format(str(error).rstrip("."))) from error
            raise
        finally:
            if not self.batch.kept:  # a forward pass may itself write, as Embedding's max_norm does
                self._weights = self._read_weights()

    def _prepare_each(self, visit: Callable[[Any, Evaluation, float], None]) -> None:
        chunks = itertools.count()

        def prepare(evaluation: Evaluation, weight: float) -> None:
            if weight:
                visit(self.product(evaluation, next(chunks)), evaluation, weight)

        for evaluation in self.batch.kept:
            with evaluation.aside():
                prepare(evaluation, self.batch.weights[0])
        if not self.batch.kept:
            self.batch.replay((), lambda evaluation, accumulator: prepare(evaluation, accumulator.weight))


def refuse_hidden_derivatives(nodes: Iterable[Node], order: int) -> None:
    if reason := hidden_derivative(nodes, order):
        raise NotImplementedError(NO_DOUBLE_BACKWARD.format(reason))


def _graph_elements(evaluation: Evaluation) -> int:
    return sum(prod(metadata.shape) for node in evaluation.graph for metadata in node._input_metadata)
