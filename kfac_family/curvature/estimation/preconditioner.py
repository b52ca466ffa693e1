"""Running estimates of one model's curvature, and their damped inverse."""

from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from functools import partial, reduce
from operator import or_

import torch
from torch import Tensor, nn

from kfac_family.core import settings, vectors
from kfac_family.core.accumulator import Accumulator
from kfac_family.core.part import Need, Part, saved, snapshot
from kfac_family.core.precision import full_precision
from kfac_family.core.ranks import Ranks
from kfac_family.core.vectors import NumericalFailure, Vector
from kfac_family.curvature.approximations.rule import DIAGONALS, Move, Rule
from kfac_family.curvature.estimation.block import Block
from kfac_family.curvature.estimation.blocks import Blocks
from kfac_family.curvature.estimation.estimator import Estimator
from kfac_family.curvature.estimation.factorisation import factorise
from kfac_family.curvature.estimation.measurement import Measurement, Statistics, curvature_left, remaining_loss
from kfac_family.curvature.estimation.source import LOSS
from kfac_family.curvature.estimation.stacks import Stack, stacks, withdraw
from kfac_family.damping.splits import Damping
from kfac_family.objective.batch import Batch, Closures
from kfac_family.objective.model import WrappedModel

LOSS_DECAY = 0.5
SATURATED, MOST_SATURATED = 2.0, 1e12  # most losses lose some curvature as a model learns the base rates
SLOPE_SHARE = 1e-2  # small, so that the floor under the typical eigenvalue acts only where curvature has vanished


class Preconditioner(Part, saved_as="preconditioner"):
    """Estimators at work on a model. Those that need no gradient or replay work without an optimizer.

        preconditioner = kf.Preconditioner(model, kf.ESTIMATORS["kfac"]())
        preconditioner.update(closures)
        preconditioner.invert(0.1)
        preconditioner.apply(vector)

    Args:
        model: The model. Its parameters that require a gradient are covered.
        estimator: An `Estimator`, or a mapping from patterns of parameter names to several. They are copied.
        strict: Raise where a parameter can get no factors from its layer, instead of using a fallback.
        seed: Of the probes.
    """

    transient = ("model", "measurement", "needs")
    _edits_containers = False

    remaining_loss: Tensor | None = saved("remaining loss")  # about how far it could still fall, averaged
    saturation: Tensor | float = saved("saturation", 1.0)
    """By how much the curvature of the loss's softmaxes and sigmoids has fallen below half of its mean so far."""
    _output_curvatures: tuple[int, Tensor, Tensor] | None = saved("output curvatures")  # count, mean, recent mean
    _damping: tuple[Tensor, Tensor | float, dict[str, float]] | None = saved("damping")  # the arguments of `damp`

    def __init__(
        self,
        model: nn.Module | WrappedModel,
        estimator: Estimator | Mapping[str, Estimator],
        *,
        strict: bool = False,
        seed: int = 0,
    ) -> None:
        patterns = estimator if isinstance(estimator, Mapping) else {"*": estimator}
        copies = {name: deepcopy(settings.instance("estimator", each, Estimator)) for name, each in patterns.items()}
        self.blocks, self.seed = Blocks(copies, strict), settings.count("seed", seed, 0)
        self.model = model if isinstance(model, WrappedModel) else WrappedModel.whole(model)
        self.blocks.include(self.model.parameters)
        if self.model.parameters:
            self.blocks.refuse_idle_patterns()
        self.serve(Need.NOTHING)

    def parts(self, idle: bool = False) -> list[Part]:
        return [self, *self.blocks.parts(idle)]

    def serve(self, others: Need) -> None:
        """Learn what its clients need, so as to measure no more than that."""
        self.measurement = Measurement(self.model, self.blocks, Need.STATISTICS in others)
        for estimator in self.blocks.estimators:
            estimator.source.serve(estimator.rules(), others)
        self.needs = reduce(or_, (estimator.source.needs for estimator in self.blocks.estimators))

    @property
    def records(self) -> bool:
        """Whether any source reads the layers' rows, and not only the gradient."""
        return any(estimator.source.records for estimator in self.blocks.estimators)

    @property
    def measures_curvature(self) -> bool:
        """Whether any source measures the loss's curvature, so that lambda is more than an epsilon."""
        return any(estimator.source.measures_curvature for estimator in self.blocks.estimators)

    def measure(self, closures: Closures, index: int = 0, average: bool = False) -> Statistics:
        """Each block's statistics over the chunks of one batch, or with `average` over separate batches.

        The closures are read once, one at a time. The probes depend on `index`. The model is left as it is.
        """
        self.model.check_parameters()
        batch, wanted = Batch(self.model, closures, self.needs & Need.CURVATURE), self.measurement.wanted()
        batch.survey(wanted, self.measurement.observer(wanted, self.seed, index), average)
        batches = batch.extent.chunks / self.model.ranks.size if average else 1.0
        statistics = self.measurement.collect(batch.accumulator, batches)
        if not all(tensor.isfinite().all() for sums in statistics.values() for tensor in sums.values()):
            raise NumericalFailure("The statistics held inf or nan, and were discarded. Check the data.")
        return statistics

    def update(self, closures: Closures, *, index: int | None = None, warm_start: bool = False) -> None:
        """Measure one batch, and move the running averages towards it.

        With `warm_start` the closures are separate batches. Their mean replaces the averages, and stands in for
        the next batch too.
        """
        if not self.records or (Need.REPLAY in self.needs and not warm_start):
            raise ValueError(
                "Secant pairs and moments of the gradient come from an optimizer's steps, and no other way."
            )
        restore = snapshot(self)
        try:
            if warm_start:
                self.blocks.forget()
            for block in self.blocks:
                block.statistics_due |= self.blocks.estimator(block).source.records
            index = max((block.updates for block in self.blocks), default=0) if index is None else index
            statistics = self.measure(closures, index, average=warm_start)
            with torch.no_grad(), full_precision(self.model.like().device):
                for block in [block for block in self.blocks if block.layout in statistics]:
                    self._absorb(Stack([block]), statistics, {})
                    block.warm_started = block.statistics_due = warm_start
        except BaseException:
            restore()
            raise
        self.model.ranks.apart = self.model.ranks.unwrapped

    def invert(self, damping: float, input_share: float = 1.0, weight_decay: float = 0.0) -> None:
        """Factorise every block that has statistics, with this lambda. The other arguments are those of `Damping`."""
        like = self.model.like()
        l2 = dict.fromkeys(self.model.parameters, settings.number("weight_decay", weight_decay))
        self.damp(like.new_full((), settings.positive("damping", damping)), input_share, l2)
        with torch.no_grad(), full_precision(like.device):
            self.factorise([block for block in self.blocks if block.updates], damping)

    def apply(self, vector: Vector) -> Vector:
        """The approximate inverse of the damped curvature times a vector, or times each of a stack of them.

        A vector is a dict from some parameters' names to tensors of their shapes. A stack has one more axis, first.
        """
        like, stacked = self.model.like(), self._is_stack(vector)
        blocks = [block for block in self.blocks if block.covers_any(vector)]
        for name in vector.keys() - {name for block in blocks if block.updates for name in block.layout.names}:
            raise ValueError(
                f"{name} has no statistics yet. Take a step or a warm start that uses it, or leave it out."
            )
        vector = {name: each.to(torch.promote_types(each.dtype, like.dtype)) for name, each in vector.items()}
        # Inverses that are made only for this call must not change what the next batch measures.
        waiting = [block for block in blocks if not block.factorised]
        restore = snapshot(self) if waiting else None
        try:
            with torch.no_grad(), full_precision(like.device):
                if waiting:
                    factorise(waiting, self.damping, Ranks(nn.Module()), like, checked=True)
                if not stacked:
                    return self.solve(vector)
                rows = [self.solve(dict(zip(vector, row, strict=True))) for row in zip(*vector.values(), strict=True)]
                return {name: torch.stack([row[name] for row in rows]) for name in vector} if rows else vector
        finally:
            if restore:
                restore()

    def solve(self, vector: Vector) -> Vector:
        """`apply` for one vector, without its checks. What has no inverse yet stays still."""
        blocks = [block for block in self.blocks if block.covers_any(vector)]
        whole = all(block.factorised for block in blocks) and vector.keys() <= self.blocks.of_name.keys()
        new = torch.empty_like if whole else torch.zeros_like
        result = {name: new(tensor, memory_format=torch.contiguous_format) for name, tensor in vector.items()}
        on_cpu = all(tensor.is_cpu for tensor in vector.values())
        for stack in stacks((block for block in blocks if block.factorised), on_cpu, products=True):
            product = (rule := stack.rule()).apply(matrix := stack.gather(vector))
            if not isinstance(product, Tensor) or product.shape != matrix.shape:
                raise ValueError(
                    f"{stack.first.rule.describe()}.apply must return a tensor of its argument's shape "
                    f"{tuple(matrix.shape)}, not {settings.sketch(product)}."
                )
            stack.scatter(product, result)
            stack.hand_back(rule)
        return result

    def absorb(self, statistics: Statistics, loss_gradient: Vector, gradient: Vector) -> list[Block]:
        """Take a batch into the averages of the blocks that have a gradient. Return those that now await a replay.

        `gradient` includes the L2 term, which belongs in its moments but says nothing about the loss's curvature.
        """
        blocks, known = self.blocks, self.blocks.by_layout
        blocks.cover(gradient)
        if blocks.by_layout is not known:
            new = {block: 0 for block in blocks if block.layout not in known}
            blocks.settle(new)
            blocks.refuse_oversized(new, self.model.like())
        active = [block for block in blocks if block.covers_any(gradient)]
        for block in set(blocks).difference(active) if len(active) < len(blocks.by_layout) else ():
            withdraw(block)
        if (measured := remaining_loss(statistics)) is not None:
            earlier = self.remaining_loss
            self.remaining_loss = measured if earlier is None else measured.lerp(earlier, LOSS_DECAY)
            self._follow_saturation(curvature_left(statistics))

        def apart(block: Block) -> Hashable:
            # Moments of the gradient are measured a stack at a time. Recorded statistics come for each block.
            source = blocks.estimator(block).source
            return block if source.records or source.mixing_methods else block.updates

        learners: list[Block] = []
        due = [block for block in active if block.statistics_due]
        for stack in stacks(due, next(iter(gradient.values())).is_cpu, apart) if due else ():
            records = blocks.estimator(stack.first).source.records
            if self._absorb(stack, statistics, loss_gradient if records else gradient) and stack.first.rule.learns:
                learners += stack.blocks
        return learners

    def due(self, names: Vector, index: int, damping: float) -> list[Block]:
        """Of the blocks over these names, those to factorise after batch `index`, when lambda is `damping`."""
        turn, due = [estimator.inverses.due(index) for estimator in self.blocks.estimators], []
        for block in self.blocks:
            block.inverse_due |= turn[block.estimator_index]
            if block.updates and block.covers_any(names):  # any other gets its turn when it is next used
                if _is_due(block, damping):
                    due.append(block)
                block.inverse_due = False
        return due

    def schedule(self, index: int) -> None:
        """Mark the blocks that the batch with this index is to measure."""
        due = [estimator.statistics.due(index) for estimator in self.blocks.estimators]
        for block in self.blocks if any(due) else ():
            block.statistics_due |= due[block.estimator_index]

    def typical_eigenvalue(self, loss_gradient: Vector) -> Tensor:
        """The square of the mean, over all weights, of the root of their block's mean eigenvalue.

        A plain mean would let one sharply curved block overdamp all the others.
        """
        like = self.model.like()
        roots, weights = [like], 0
        for stack in stacks((block for block in self.blocks if block.updates), like.is_cpu):
            size = stack.first.layout.groups * stack.first.layout.outputs * stack.first.layout.inputs
            roots.append(stack.traces() * size)
            weights += size * len(stack.blocks)
        typical = (torch.cat(roots).sqrt().sum() / weights).square()
        if self.remaining_loss is not None and loss_gradient:
            # A saturated softmax has no curvature, but still a slope: tr(F) >= |gradient|^2 / (2 loss) on a quadratic.
            least = vectors.magnitude(list(loss_gradient.values())) / (2 * self.remaining_loss * weights)
            typical = torch.maximum(typical, SLOPE_SHARE * least.nan_to_num(posinf=0.0))
        return torch.where(typical > 0, typical, 1.0)

    def damp(self, value: Tensor, input_share: Tensor | float, l2: dict[str, float]) -> None:
        """Set what later factorisations and secant pairs are damped by. `l2` has each parameter's coefficient."""
        self._damping = value, input_share, l2

    def damping(self, block: Block) -> Damping:
        """What this block is damped by."""
        if self._damping is None:
            raise ValueError("The factors have not been inverted yet. Call invert(damping), or take a step.")
        value, input_share, l2 = self._damping
        is_curvature = l2 and self.blocks.estimator(block).source.records
        return Damping(value, l2.get(block.layout.names[0], 0.0) if is_curvature else 0.0, input_share)

    def factorise(self, blocks: Sequence[Block], damping: float, checked: bool = True) -> Tensor | None:
        """Give these blocks new inverses, and note `damping` for `due`.

        Unless `checked`, the host does not wait for them, and a number is returned that is finite if they all are.
        """
        for block in blocks:
            block.inverse_stale, block.damped_at = False, damping
        return factorise(blocks, self.damping, self.model.ranks, self.model.like(), checked)

    def learn(
        self, learners: Sequence[Block], replay: Accumulator, weights: Vector, change: Vector
    ) -> list[tuple[str, Tensor]]:
        """Update quasi-Newton factors from a replay at `weights + change`. Return what happened to their pairs."""
        like, events = self.model.like(), list[tuple[str, Tensor]]()
        after = replay.statistics(self.model.ranks, like)
        replayed = (block for block in learners if block.layout in after)
        for stack in stacks(replayed, like.is_cpu, lambda block: self.damping(block).l2):
            move = Move(partial(stack.times, weights), partial(stack.times, change))
            seen, rule = stack.joined([after[block.layout] for block in stack.blocks]), stack.rule()
            events += rule.learn(seen, move, self.damping(stack.first)).items()
            stack.hand_back(rule)
        return events

    def _follow_saturation(self, left: Tensor) -> None:
        count, mean, recent = self._output_curvatures or (0, left, left)
        mean, recent = mean.lerp(left, 1 / (count + 1)), left.lerp(recent, self.blocks.estimators[0].decay)
        self._output_curvatures = count + 1, mean, recent
        self.saturation = (mean / recent / SATURATED).nan_to_num_(1.0).clamp_(1, MOST_SATURATED)

    def _absorb(self, stack: Stack, statistics: Statistics, gradient: Vector) -> bool:
        first, estimator = stack.first, self.blocks.estimator(stack.first)
        source, sums, block = estimator.source, statistics.pop(first.layout, {}), stack.block()
        complete, rule = (
            source.complete(block, sums, statistics.get(LOSS, {}), partial(stack.gather, gradient)),
            block.rule,
        )
        if source.records and not complete:
            if not first.updates and gradient and stack.gather(gradient).any():
                raise ValueError(
                    f"{type(source).__name__} gave no statistics for {first.layout.names[0]}, which would never train. "
                    "A source measures all of `targets.layers` and `targets.wholes`, or passes some on to `Fisher`."
                )
            return False
        weight = estimator.weight(first)
        diagonals = {name: complete.pop(name) for name in DIAGONALS.values() if name in complete}
        rule.absorb(complete, weight)
        if diagonals:  # the rule did not ask for them, so its own `absorb` need not keep them
            Rule.absorb(rule, diagonals, weight)
        stack.hand_back(rule)
        for block in stack.blocks:
            block.updates, block.awaits_rows = block.updates + 1, False
            block.inverse_stale, block.statistics_due, block.warm_started = True, False, False
        return True

    def _is_stack(self, vector: Vector) -> bool:
        if not isinstance(vector, Mapping) or not vector:
            raise TypeError(f"A vector is a dict from parameter names to tensors, not {settings.sketch(vector)}.")
        leads = set()
        for name, tensor in vector.items():
            shape = self.model.parameters[settings.choice("parameter", name, self.model.parameters)].shape
            if shape not in (tensor.shape, tensor.shape[1:]):
                raise ValueError(f"{name} has shape {tuple(shape)}, and the vector's entry {tuple(tensor.shape)}.")
            leads.add(tensor.shape[: tensor.ndim - len(shape)])
        if len(leads) > 1:
            raise ValueError("The entries of a stack of vectors must all have one further axis, of one length.")
        return bool(leads.pop())


def _is_due(block: Block, damping: float) -> bool:
    if not block.factorised:
        return True
    moved = max(damping / block.damped_at, block.damped_at / damping) > block.rule.damping_tolerance
    return moved or (block.inverse_stale and (block.rule.cheap or block.inverse_due))
