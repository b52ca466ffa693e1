"""K-FAC and EKFAC matrices fitted to data, with no optimizer."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import tee
from math import isclose
from typing import Any

from torch import Tensor, nn

from kfac_family.core import settings
from kfac_family.core.accumulator import Sums
from kfac_family.core.vectors import Vector
from kfac_family.curvature.approximations.block_diagonal import KroneckerOperator
from kfac_family.curvature.approximations.block_factors import BlockFactors
from kfac_family.curvature.approximations.eigenbasis import SCALES
from kfac_family.curvature.approximations.exact_scales import ExactScales
from kfac_family.curvature.approximations.kronecker import SQUARES, Kronecker
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS, Rule
from kfac_family.curvature.estimation import plan
from kfac_family.curvature.estimation.block import Block
from kfac_family.curvature.estimation.estimator import MAX_WIDTH, Estimator
from kfac_family.curvature.estimation.fisher import Fisher
from kfac_family.curvature.estimation.preconditioner import Preconditioner
from kfac_family.curvature.estimation.whole import as_curvature
from kfac_family.objective.batch import Closure, Closures, as_chunks
from kfac_layers import Layout, Rows, Sample

type Data = Closures | Iterable[Any]
type Loss = Callable[[Any], Any]
type Fitted = dict[Layout, BlockFactors]

CHANGED_USE = """\
A later chunk used {} in another way than an earlier one, so its factors must start again, and an iterator can be \
read only once. Pass a list of closures, or a DataLoader with loss=."""
OVERWRITTEN = """\
ekfac keeps a generator's batches for its second pass, but one has changed since, as when a buffer is reused. \
Yield copies, or pass something that can be read twice."""
CHANGED_DATA = "The second pass over the data did not use {} as the first did. Both must run the same layers."


def kfac(
    model: nn.Module,
    closures: Data,
    fisher: str = "exact",
    *,
    loss: Loss | None = None,
    sharing: str = "expand",
    params: Iterable[Tensor] | None = None,
    max_width: int = MAX_WIDTH,
    seed: int = 0,
) -> KroneckerOperator:
    """The K-FAC approximation of `ggn(model, closures)`: G ⊗ A for each layer.

    The data are read one chunk at a time. The model, its gradients and the random streams stay as they are.

    Args:
        model: The model, or its DistributedDataParallel wrapper.
        closures: A function that returns the loss, or one for each chunk of the data. With `loss`, the batches.
        fisher: "exact" takes a backward pass for each output, and "sampled" one random pass with the same mean.
            "empirical" approximates `empirical_fisher` instead.
        loss: A function from a batch to its loss.
        sharing: "expand" takes each position as a row; "reduce" pools an example's positions first.
        params: The parameters to cover, of those that require a gradient. They keep the model's order.
        max_width: A wider factor keeps only its diagonal.
        seed: Of the random probes.
    """
    fit = _Fit(model, fisher, sharing, params, max_width, seed)
    return fit.operator(fit.factors(_Passes(closures, loss, remember=False)))


def ekfac(
    model: nn.Module,
    closures: Data,
    fisher: str = "exact",
    *,
    loss: Loss | None = None,
    sharing: str = "expand",
    params: Iterable[Tensor] | None = None,
    max_width: int = MAX_WIDTH,
    seed: int = 0,
) -> KroneckerOperator:
    """The eigenvectors of `kfac`, with the scales that fit each block best. The arguments are the same.

    It reads the data twice, so it keeps the items of an iterator in between. Pass a DataLoader with `loss` instead.
    """
    fit = _Fit(model, fisher, sharing, params, max_width, seed)
    passes = _Passes(closures, loss, remember=True)
    return fit.operator(fit.corrected(fit.factors(passes), passes, many_probes=fisher == "exact"))


class _Fisher(Fisher):
    exact_terms = fewest_probes = True


class _Estimator(Estimator):
    def splits(self, rule: Rule, side: str) -> bool:
        return False  # `BlockFactors` are dense or diagonal


class _Kronecker(Kronecker):
    def measure_inputs(self, inputs: Rows, sample: Sample | None) -> Sums:
        if sample is None or self.inputs.is_diagonal or (moment := sample.sliding_gram()) is None:
            return super().measure_inputs(inputs, sample)
        return {INPUTS: inputs.as_second_moment(moment)}


class _Passes:
    """The closures for each pass over the data."""

    def __init__(self, data: Any, loss: Loss | None, remember: bool) -> None:
        if loss is not None and not (callable(loss) and hasattr(data, "__iter__")):
            raise TypeError("With loss=, pass an iterable of batches, and a function from one batch to its loss.")
        self._data, self._loss, self._losses = data, loss, dict[int, float]()
        self._kept = self._read() if remember and isinstance(data, Iterator) else None
        self.repeatable = remember or not isinstance(data, Iterator)

    def __iter__(self) -> Iterator[Closure]:
        if self._kept is None:
            return self._read()
        self._kept, closures = tee(self._kept)
        return (partial(self._unchanged, index, closure) for index, closure in enumerate(closures))

    def _unchanged(self, index: int, closure: Closure) -> Any:
        """A kept closure's loss. If it differs from the first pass's, and not by chance, its data were overwritten."""
        if isinstance(loss := closure(), Tensor) and loss.numel() == 1:
            now = loss.item()
            if not isclose(now, self._losses.setdefault(index, now), rel_tol=1e-4) and now == closure().item():
                raise ValueError(OVERWRITTEN)
        return loss

    def _read(self) -> Iterator[Closure]:
        loss = self._loss
        return as_chunks(self._data) if loss is None else (partial(loss, batch) for batch in self._data)


class _Fit:
    def __init__(
        self, model: nn.Module, fisher: str, sharing: str, params: Iterable[Tensor] | None, max_width: int, seed: int
    ) -> None:
        estimator = _Estimator(_Fisher(fisher), _Kronecker(), sharing=sharing, max_width=max_width)
        preconditioner = Preconditioner(model, estimator, seed=seed)
        self.measure, self.model, self.blocks = preconditioner.measure, preconditioner.model, preconditioner.blocks
        if params is not None:
            # The wrapped model keeps them all, since they decide where the model ends and a hand-written loss begins.
            self.blocks.include(self._chosen(params))

    def factors(self, passes: _Passes) -> Fitted:
        """The blocks that got statistics."""
        statistics = self.measure(passes)
        while outdated := [layout for layout in statistics if layout not in self.blocks.by_layout]:
            if not passes.repeatable:
                raise ValueError(CHANGED_USE.format(_first_name(outdated)))
            statistics = self.measure(passes)
        measured = (block for block in self.blocks if block.layout in statistics)
        return {block.layout: self._factors(block, as_curvature(statistics[block.layout])) for block in measured}

    def corrected(self, factors: Fitted, passes: _Passes, many_probes: bool) -> Fitted:
        """With EKFAC's scales, for the blocks that have rows from which to form each example's gradient."""
        layers, ranks = [layout for layout in factors if layout.kind != plan.WHOLE], self.model.ranks
        # One rank decomposes each block: eigenvectors are not unique, and all must measure in the same ones.
        own = {at: factors[layers[at]].bases for at in range(ranks.index, len(layers), ranks.size)}
        bases = {layers[at]: each for at, each in ranks.pool(own, self.model.like()).items()}
        for layout in layers:
            self.blocks.by_layout[layout].rule = ExactScales(bases[layout], many_probes)
        self.blocks.estimators[0].sharing = "expand"  # an example's gradient is exact only from rows not yet pooled
        statistics = self.measure(passes)
        if changed := statistics.keys() ^ factors.keys():
            raise ValueError(CHANGED_DATA.format(_first_name(changed)))
        return factors | {each: factors[each].with_scales(statistics[each][SCALES], bases[each]) for each in layers}

    def operator(self, factors: Fitted) -> KroneckerOperator:
        shapes = {name: tensor.shape for name, tensor in self.blocks.parameters.items()}
        self.blocks.cover(name for name, shape in shapes.items() if shape.numel())
        layouts = (block.layout for block in self.blocks.in_forward_order())
        return KroneckerOperator(shapes, (factors.get(layout) or self._zero(layout) for layout in layouts))

    def _factors(self, block: Block, sums: Sums) -> BlockFactors:
        layout, estimator = block.layout, self.blocks.estimator(block)
        notes = [f"a noisy estimate from whole gradients: {block.reason}"] * bool(block.reason)
        sides = [OUTPUTS] if layout.one_hot and estimator.sharing == "expand" else [INPUTS, OUTPUTS]
        if SQUARES in sums:  # a vector's diagonal
            sums = {INPUTS: sums[SQUARES].new_ones(1, 1, 1), OUTPUTS: sums[SQUARES]}
        elif any(sums[side].shape[1] > sums[side].shape[2] for side in sides):
            notes.append(f"wider than max_width={estimator.max_width}")
        return BlockFactors(layout, {side: sums[side] for side in (INPUTS, OUTPUTS)}, "; ".join(notes))

    def _zero(self, layout: Layout) -> BlockFactors:
        widths, like = {INPUTS: layout.inputs, OUTPUTS: layout.outputs}, self.model.like()
        zeros = {side: like.new_zeros(layout.groups, width, 1) for side, width in widths.items()}
        return BlockFactors(layout, zeros, "zero: no output that the loss reads depends on it")

    def _chosen(self, params: Iterable[Tensor]) -> Vector:
        given = [params] if isinstance(params, Tensor) else list(params)
        chosen = {id(settings.instance("Each of params", tensor, Tensor)) for tensor in given}
        if not chosen <= set(map(id, self.model.model.parameters())):
            raise ValueError("params holds a tensor that is not a parameter of the model.")
        if not (named := {name: tensor for name, tensor in self.model.parameters.items() if id(tensor) in chosen}):
            raise ValueError("params holds no parameter that requires a gradient.")
        return named


def _first_name(layouts: Iterable[Any]) -> str:
    return str(min(layout.names[0] for layout in layouts))
