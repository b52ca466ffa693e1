"""The exact curvature matrices: Gauss-Newton, Hessian, Fisher and empirical Fisher."""

from collections.abc import Callable, Iterator, Sequence
from math import inf

import torch
from torch import Tensor, nn

from kfac_family.core import settings, vectors
from kfac_family.core.accumulator import Accumulator
from kfac_family.core.part import Need
from kfac_family.core.vectors import Vector
from kfac_family.curvature.exact.jacobians import (
    AutodiffJacobian,
    DenseJacobian,
    StoredJacobian,
    differentiable_gradient,
    differentiate,
)
from kfac_family.curvature.exact.matrix_free import CurvatureOperator, Product, refuse_hidden_derivatives
from kfac_family.curvature.exact.probes import uniform_source
from kfac_family.objective.batch import Batch, Closures
from kfac_family.objective.evaluation import Evaluation
from kfac_family.objective.model import WrappedModel
from kfac_layers.graph import pull, shape_of
from kfac_layers.outputs import Outputs, precise
from kfac_layers.terms.curvature import Curvature
from kfac_layers.terms.hessians import OutputHessian

MAX_STORED_BYTES = 2**31
# Up to this many numbers, two products with the stored Jacobian beat two passes over the graph.
FAST_STORED_ELEMENTS = 2**20

type Middle = tuple[Outputs, Callable[[Tensor], Tensor]]  # some outputs, and a matrix that acts on them


class HessianOperator(CurvatureOperator):
    def product(self, evaluation: Evaluation, chunk: int) -> Product:
        loss = evaluation.loss
        refuse_hidden_derivatives(evaluation.graph, order=2)
        gradient = differentiable_gradient({"loss": loss}, self.parameters, {"loss": torch.ones_like(loss)})
        return lambda block: differentiate(gradient, self.parameters, block)


class Sandwich:
    """J' H J for one evaluation, where H acts on each term's outputs."""

    jacobian: AutodiffJacobian | StoredJacobian

    def __init__(
        self, jacobian: AutodiffJacobian, middles: Sequence[Callable[[Tensor], Tensor]], store_after: float
    ) -> None:
        self.jacobian, self.middles, self._store_after = jacobian, middles, store_after

    def stored(self) -> StoredJacobian:
        return self.jacobian if isinstance(self.jacobian, StoredJacobian) else StoredJacobian(self.jacobian)

    def halves(self, block: Vector) -> tuple[Vector, Vector]:
        """J v and H J v."""
        self._store_after -= len(next(iter(block.values())))
        if self._store_after < 0:
            self.jacobian = self.stored()
        pushed = {term: precise(tensor) for term, tensor in self.jacobian.times(block).items()}
        return pushed, {term: self.middles[int(term)](tensor) for term, tensor in pushed.items()}

    def __call__(self, block: Vector) -> Vector:
        return self.jacobian.transposed_times(self.halves(block)[1])


class GaussNewtonOperator(CurvatureOperator):
    exact = True  # whether a term with no Hessian is refused, or gets a stand-in

    def __init__(self, batch: Batch, parameters: Vector, jacobians: str = "auto") -> None:
        super().__init__(batch, parameters)
        self.jacobians = settings.choice("jacobians", jacobians, ("auto", "autodiff", "stored"))
        self.keeps_chunks = jacobians == "stored"

    def middles(self, evaluation: Evaluation, chunk: int) -> list[Middle]:
        return [(hessian.outputs, hessian.times) for hessian in evaluation.terms.hessians(self.exact)]

    def product(self, evaluation: Evaluation, chunk: int) -> Sandwich:
        middles = self.middles(evaluation, chunk)
        outputs = {str(term): each for term, (each, _) in enumerate(middles)}
        ends = [node for each in outputs.values() for node, _ in each.edges]
        refuse_hidden_derivatives(evaluation.graph.below(ends).union(ends), order=1)
        rows = sum(each.shape.numel() for each in outputs.values())
        # Storing costs about a product for every few outputs, so it waits until as much has been spent.
        worthwhile = self.jacobians == "auto" and rows * self.shape[0] <= FAST_STORED_ELEMENTS
        store_after = 0 if self.jacobians == "stored" else rows / 4 if worthwhile else inf
        jacobian = AutodiffJacobian(outputs, self.parameters, self.device)
        return Sandwich(jacobian, [times for _, times in middles], store_after)

    def between(self, spanning: Sequence[Vector]) -> Tensor:
        """The matrix of `u' G v` over the given vectors, which needs only the Jacobian's forward products."""
        form = self.batch.like.new_zeros(len(spanning), len(spanning))

        def accumulate(product: Sandwich, evaluation: Evaluation, weight: float) -> None:
            halves = [product.halves({name: part[None] for name, part in vector.items()}) for vector in spanning]
            if halves[0][0]:
                pushed, weighted = (torch.stack([vectors.flatten(half[side]) for half in halves]) for side in (0, 1))
                form.add_(pushed @ weighted.T, alpha=weight)

        self.for_each(accumulate)
        return self.batch.wrapped.ranks.add_up([form])[0]

    def jacobian(self, max_bytes: int) -> DenseJacobian:
        """J and its whitened form over all chunks and ranks. The rows are counted before any is made."""
        like, ranks, columns = self.batch.like, self.batch.wrapped.ranks, self.shape[0]
        sizes: list[int] = []
        self.for_each(
            lambda product, *_: sizes.extend(each.shape.numel() for each in product.jacobian.outputs.values())
        )
        counts = ranks.exchange(sum(sizes))
        rows, start = sum(counts), sum(counts[: ranks.index])
        if (needed := 2 * rows * columns * like.itemsize) > max_bytes:
            raise MemoryError(
                f"A {rows} x {columns} Jacobian and its whitened form need {needed / 2**30:.3g} GiB, over the limit of "
                f"{max_bytes / 2**30:.3g} GiB. Give fewer examples as step(closure, curvature=...), or raise max_bytes."
            )
        results = like.new_zeros(rows, columns), like.new_zeros(rows, columns), like.new_zeros(rows)
        targets = zip(*(each[start : start + sum(sizes)].split(sizes or [0]) for each in results), strict=True)

        def fill(product: Sandwich, evaluation: Evaluation, weight: float) -> None:
            terms = [each for term in evaluation.terms.curvatures(self.exact) for each in _gradients(term, like)]
            own = product.stored().matrix.split([gradient.numel() for _, gradient in terms]) if terms else ()
            for (hessian, gradient), block in zip(terms, own, strict=True):
                matrix, whitened, residual = next(targets)
                width = gradient.shape[-1]
                units = torch.eye(width, dtype=like.dtype, device=like.device)
                root = torch.stack([hessian.root_times(unit.expand_as(gradient)) for unit in units], dim=-2)
                root = root.to(like).reshape(-1, width, width) * weight**0.5
                torch.bmm(root, matrix.copy_(block).view(-1, width, columns), out=whitened.view(-1, width, columns))
                residual.copy_(gradient.flatten() * weight)

        self.for_each(fill)
        matrix, whitened, residual = (ranks.add_up([each])[0] for each in results)
        return DenseJacobian(matrix, whitened, residual, self.parameters)


def _gradients(term: Curvature, like: Tensor) -> Iterator[tuple[OutputHessian, Tensor]]:
    """Each of the term's Hessians, with the gradient at its outputs unless an earlier one had that."""
    edges = list(dict.fromkeys(edge for hessian in term.hessians for edge in hessian.outputs.edges))
    found = dict(zip(edges, pull(term.seeds, edges, held=edges), strict=True)) if edges else {}
    for hessian in term.hessians:
        own = ((edge, found.pop(edge, None)) for edge in hessian.outputs.edges)
        yield (
            hessian,
            hessian.outputs.arrange(*(like.new_zeros(shape_of(e)) if g is None else g.to(like) for e, g in own)),
        )


class SampledFisherOperator(GaussNewtonOperator):
    def __init__(self, batch: Batch, parameters: Vector, jacobians: str, samples: int, seed: int) -> None:
        super().__init__(batch, parameters, jacobians=jacobians)
        self.samples, self.seed = settings.count("samples", samples), settings.count("seed", seed, 0)

    def middles(self, evaluation: Evaluation, chunk: int) -> list[Middle]:
        uniform = uniform_source(self.batch.like, self.seed, chunk, self.batch.wrapped.ranks.index)
        draws = range(self.samples)
        return [
            (each.outputs, _outer_products(torch.stack([each.sample(uniform(each.outputs.shape)) for _ in draws])))
            for each in evaluation.terms.hessians(self.exact)
        ]


class EmpiricalFisherOperator(GaussNewtonOperator):
    def middles(self, evaluation: Evaluation, chunk: int) -> list[Middle]:
        gradients = [vector for term in evaluation.terms.curvatures(exact=True) for vector in term.empirical()]
        return [(outputs, _outer_products(gradient[None])) for outputs, gradient in gradients]


def _outer_products(draws: Tensor) -> Callable[[Tensor], Tensor]:
    """The mean over the draws of g g', for each row of the outputs."""
    return lambda block: sum((g * (g * block).sum(-1, keepdim=True) for g in draws), block.new_zeros(())) / len(draws)


def _prepare(model: nn.Module, closure: Closures, jacobians: str | None) -> tuple[Batch, Vector]:
    """Evaluate once, and refuse what cannot work. Only the Hessian has no `jacobians`, and takes any loss."""
    wrapped = WrappedModel.whole(model)
    rows, columns = 0, sum(tensor.numel() for tensor in wrapped.parameters.values())

    def check(evaluation: Evaluation, accumulator: Accumulator) -> None:
        nonlocal rows
        evaluation.refuse_hidden_layers()
        if jacobians is not None:
            rows += sum(hessian.outputs.shape.numel() for hessian in evaluation.terms.hessians(exact=True))
        if jacobians == "stored" and (needed := rows * columns * batch.like.itemsize) > MAX_STORED_BYTES:
            raise MemoryError(
                f"A stored {rows} x {columns} Jacobian needs {needed / 2**30:.1f} GiB, over the limit of "
                f'{MAX_STORED_BYTES / 2**30:.0f} GiB. Use jacobians="autodiff", or fewer examples.'
            )

    batch = Batch(wrapped, closure, Need.CURVATURE)
    batch.survey((), check)
    return batch, wrapped.parameters


def ggn(model: nn.Module, closure: Closures, *, jacobians: str = "auto") -> CurvatureOperator:
    """The Gauss-Newton matrix J' H J of the loss that `closure` returns.

    `jacobians="autodiff"` differentiates for each product, and `"stored"` keeps J. `"auto"` starts with the
    first and moves to the second once that pays. The model, its gradients and the random streams stay as they are.
    """
    return GaussNewtonOperator(*_prepare(model, closure, jacobians), jacobians)


def hessian(model: nn.Module, closure: Closures) -> CurvatureOperator:
    """The Hessian of the loss that `closure` returns. Any twice differentiable loss will do."""
    return HessianOperator(*_prepare(model, closure, None))


def fisher(
    model: nn.Module, closure: Closures, *, samples: int | None = None, seed: int = 0, jacobians: str = "auto"
) -> CurvatureOperator:
    """The Fisher matrix: exact, where it equals `ggn`, or estimated from `samples` draws of the targets."""
    if samples is None:
        return ggn(model, closure, jacobians=jacobians)
    return SampledFisherOperator(*_prepare(model, closure, jacobians), jacobians, samples, seed)


def empirical_fisher(model: nn.Module, closure: Closures, *, jacobians: str = "auto") -> CurvatureOperator:
    """`c * sum(d d')` for a loss `c * sum(l)`, where `d` is the gradient of one example's or token's `l`."""
    return EmpiricalFisherOperator(*_prepare(model, closure, jacobians), jacobians)
