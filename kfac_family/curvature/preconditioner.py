"""The estimators at work on one model: what to record, when to factorise, and the inverse itself."""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cache, partial

import torch
from torch import Tensor

from kfac_family import vectors
from kfac_family.batch import Observer
from kfac_family.curvature.block import Block
from kfac_family.curvature.blocks import Blocks
from kfac_family.curvature.estimator import Estimator
from kfac_family.curvature.factorisation import factorise
from kfac_family.curvature.plan import WHOLE
from kfac_family.curvature.probes import uniform_source
from kfac_family.curvature.secant_rule import SecantKronecker, learn_pairs
from kfac_family.curvature.source import LOSS, Targets
from kfac_family.curvature.stacks import Stack, stacks, withdraw
from kfac_family.damping.policies import Policy
from kfac_family.damping.splits import Damping
from kfac_family.evaluation import Evaluation
from kfac_family.part import Need, Part
from kfac_family.precision import full_precision
from kfac_family.step import Step
from kfac_family.subject import Subject
from kfac_family.tally import Sums, Tally
from kfac_family.vectors import Vector
from kfac_layers import Layout, Sample

HEADROOM = "headroom"
HEADROOM_DECAY = 0.5
SLOPE_SHARE = 1e-2  # small, so that the floor under the typical eigenvalue acts only where curvature has vanished

Statistics = dict[Hashable, Sums]


class Preconditioner(Part):
    transient = ("needs", "paired")

    def __init__(self, estimators: Mapping[str, Estimator], others: Need, strict: bool, seed: int) -> None:
        """`others` is what the optimizer's other parts need."""
        self.blocks, self.seed = Blocks(estimators, strict), seed
        for estimator in estimators.values():
            estimator.source.serve(estimator.rules(), others)
            self.needs |= estimator.source.needs
        self.sizes_steps = Need.STATISTICS in others  # whether other parts read the headroom and the output layers
        self.headroom: Tensor | None = None
        self.unit: Tensor | None = None  # of a relative lambda
        self.paired: list[Block] = []  # the blocks that await this step's replay

    @property
    def records(self) -> bool:
        return any(estimator.source.records for estimator in self.blocks.estimators)

    def wanted(self) -> set[str]:
        """The parameters to record in the coming step."""
        blocks = self.blocks
        blocks.follow_freezing()
        names = {name for block in blocks if block.awaited for name in block.layout.names}
        names |= blocks.trainable - blocks.of_name.keys()
        return {name for name in names & blocks.trainable if blocks.estimators[blocks.owners[name]].source.records}

    def observer(self, subject: Subject, wanted: Collection[str], index: int) -> Observer:
        """Return the function that tallies each evaluation of the step with this index."""
        blocks, like = self.blocks, subject.like()
        uniform = cache(lambda: uniform_source(like, self.seed, index, subject.ranks.index))

        def observe(evaluation: Evaluation, tally: Tally) -> None:
            blocks.see(use.layout for use in evaluation.uses)
            blocks.see_partly(evaluation.used_unseen(blocks.with_rows.intersection(wanted)))
            if self.sizes_steps:
                blocks.see_inner(name for use in evaluation.inner_uses() for name in use.layout.names)
            if unplaced := [name for name in wanted if name not in blocks.of_name]:
                blocks.cover(name for name in unplaced if evaluation.reaches(subject.parameters[name]))
            targets = self._targets(evaluation, [block for block in blocks if block.awaited], like)
            if targets and self.sizes_steps:
                tally.add(LOSS, {HEADROOM: evaluation.terms.headroom()}, 1)
            # Sources that read the real backward pass go last, because it frees the graph.
            for owner in sorted(targets, key=lambda owner: Need.REPLAY in blocks.estimators[owner].source.needs):
                blocks.estimators[owner].source.measure(evaluation, targets[owner], tally, uniform())

        return observe

    def collect(self, tally: Tally, subject: Subject) -> Statistics:
        """The tally's results over all ranks, which also learn of each other's layers."""
        for known in subject.ranks.gather(self.blocks.seen.union(self.blocks.inner)):
            self.blocks.see(each for each in known if isinstance(each, Layout))
            self.blocks.see_inner(each for each in known if isinstance(each, str))
        statistics = tally.statistics(subject.ranks, subject.like())
        self.blocks.cover(owner.names[0] for owner in statistics if isinstance(owner, Layout) and owner.kind == WHOLE)
        return statistics

    def warm_start(self, statistics: Statistics) -> None:
        """Set the averages of new blocks. The next step's own statistics are left out of them."""
        for block in self.blocks:
            if block.layout in statistics:
                self._absorb(Stack([block]), statistics, _no_gradient)
                block.warm = block.awaited = True

    def update(self, step: Step, statistics: Statistics, policy: Policy) -> list[Block]:
        """Take in the statistics, set the step's damping, and return the blocks that are due to be factorised."""
        blocks = self.blocks
        blocks.cover(step.parameters)
        active = [block for block in blocks if not step.parameters.keys().isdisjoint(block.layout.names)]
        measured = [
            block
            for stack in self._absorbing([block for block in active if block.awaited], step.like.is_cpu)
            if self._absorb(stack, statistics, self._gradient(stack, step))
            for block in stack.blocks
        ]
        if (headroom := statistics.get(LOSS, {}).get(HEADROOM)) is not None:
            self.headroom = headroom if self.headroom is None else headroom.lerp(self.headroom, HEADROOM_DECAY)

        for block in set(blocks).difference(active) if len(active) < len(blocks.by_layout) else ():
            withdraw(block)

        ready = [block for block in active if block.updates]
        # A block that sits out the step on which inverses are due gets its turn when it is next used.
        turn = [estimator.inverses.due(step.index) for estimator in blocks.estimators]
        for block in blocks:
            block.owed |= turn[block.owner]
        due = [block for block in ready if _is_due(block, policy.value)]
        for block in ready:
            block.owed = False
        if policy.relative and due:
            self.unit = _typical_eigenvalue([block for block in blocks if block.updates], step, self.headroom)
        if not all(block.rule.cheap for block in due):  # or it would change again before it took effect
            policy.prepare()
        step.input_share = policy.input_share
        unit = self.unit if policy.relative else None
        step.damping = step.like.new_full((), policy.value) if unit is None else unit * policy.value
        for block in due:
            block.fresh, block.damped_at = False, policy.value

        step.headroom, step.measured_headroom = self.headroom, headroom
        step.precondition, step.output_layers = self._apply, blocks.output_layers
        step.layouts = {name: block.layout for name, block in blocks.of_name.items()}
        self.paired = [block for block in measured if isinstance(block.rule, SecantKronecker)]
        if self.paired:
            step.watched = (
                {name for block in self.paired for name in block.layout.names},
                partial(self._observe_again, step.like),
            )
        return due

    def factorise(self, due: list[Block], step: Step, checked: bool) -> Tensor | None:
        return factorise(due, partial(self._damping, step=step), step.subject.ranks, step.like, checked)

    def apply(self, vector: Vector) -> Vector:
        """The approximate inverse of the damped curvature times a vector."""
        with full_precision(next(iter(self.blocks.parameters.values())).device):
            return self._apply(vector)

    def _apply(self, vector: Vector) -> Vector:
        blocks = [block for block in self.blocks if not vector.keys().isdisjoint(block.layout.names)]
        # What has no inverse yet stays still.
        whole = all(block.rule.inverses for block in blocks) and vector.keys() <= self.blocks.of_name.keys()
        new = torch.empty_like if whole else torch.zeros_like
        result = {name: new(tensor, memory_format=torch.contiguous_format) for name, tensor in vector.items()}
        on_cpu = all(tensor.is_cpu for tensor in vector.values())
        for stack in stacks((block for block in blocks if block.rule.inverses), on_cpu):
            rule = stack.rule(*stack.first.rule.applied_from)
            stack.scatter(rule.apply(stack.gather(vector)), result)
        return result

    def learn(self, step: Step) -> None:
        """Update the quasi-Newton factors from the step that was chosen, and mark what the next step measures."""
        if self.paired and step.update is not None:
            after = step.observed_after(step.update).statistics(step.subject.ranks, step.like)
            replayed = (block for block in self.paired if block.layout in after)
            for stack in stacks(replayed, step.like.is_cpu, lambda block: self._damping(block, step).l2):
                learn_pairs(stack, after, step, self._damping(stack.first, step))
        due = [estimator.statistics.due(step.index + 1) for estimator in self.blocks.estimators]
        for block in self.blocks:
            block.awaited |= due[block.owner]
        self.paired = []

    def _observe_again(self, like: Tensor, evaluation: Evaluation, tally: Tally) -> None:
        inverted = [block for block in self.paired if block.rule.inverses]
        for owner, targets in self._targets(evaluation, inverted, like, again=True).items():
            self.blocks.estimators[owner].source.measure_again(evaluation, targets, tally)

    def _targets(
        self, evaluation: Evaluation, blocks: list[Block], like: Tensor, again: bool = False
    ) -> dict[int, Targets]:
        uses = self.blocks.group(evaluation.uses)
        targets: dict[int, Targets] = {}
        for block in blocks:
            estimator, name = self.blocks.estimator(block), block.layout.names[0]
            if block in uses:
                # A replay reads the examples that the first pass read.
                sample = estimator.sample(block, uses[block], like, turn=block.updates - again)
                targets.setdefault(block.owner, Targets([], [])).layers.append((block, sample))
            elif block.layout.kind == WHOLE and estimator.source.records and name in self.blocks.trainable:
                targets.setdefault(block.owner, Targets([], [])).wholes.append((block, self.blocks.parameters[name]))
        Sample.share_inputs(sample for each in targets.values() for _, sample in each.layers)
        return targets

    def _absorbing(self, blocks: list[Block], on_cpu: bool) -> list[Stack]:
        """Moments of the gradient are measured a stack at a time. Recorded statistics come for each block."""

        def apart(block: Block) -> Hashable:
            return block.updates if self.blocks.estimator(block).source.completes_stacks else block

        return stacks(blocks, on_cpu, apart)

    def _absorb(self, stack: Stack, statistics: Statistics, gradient: Callable[[], Tensor]) -> bool:
        first, estimator = stack.first, self.blocks.estimator(stack.first)
        tallied = statistics.pop(first.layout, {})
        complete = estimator.source.complete(first, tallied, statistics.get(LOSS, {}), gradient)
        if complete:
            rule = stack.rule(*first.rule.absorbed_into)
            rule.absorb(complete, estimator.weight(first))
            stack.hand_back(rule, *rule.absorbed_into)
            for block in stack.blocks:
                block.updates, block.fresh, block.awaited, block.warm = block.updates + 1, True, False, False
        return bool(complete)

    def _gradient(self, stack: Stack, step: Step) -> Callable[[], Tensor]:
        """Weight decay belongs in the moments of a gradient, but says nothing about the loss's curvature."""
        is_curvature = self.blocks.estimator(stack.first).source.records
        return partial(stack.gather, step.loss_gradient if is_curvature else step.gradient)

    def _damping(self, block: Block, step: Step) -> Damping:
        is_curvature = self.blocks.estimator(block).source.records
        return Damping(step.damping, step.l2(block.layout.names[0]) if is_curvature else 0.0, step.input_share)


def _is_due(block: Block, damping: float) -> bool:
    if not block.rule.inverses:
        return True
    moved = max(damping / block.damped_at, block.damped_at / damping) > block.rule.damping_tolerance
    return moved or (block.fresh and (block.rule.cheap or block.owed))


def _no_gradient() -> Tensor:
    raise AssertionError("A block with tallied statistics needs no gradient to complete them.")


def _typical_eigenvalue(blocks: list[Block], step: Step, headroom: Tensor | None) -> Tensor:
    """The square of the mean, over all weights, of the root of their block's mean eigenvalue.

    A plain mean would let one sharply curved block overdamp all the others.
    """
    roots, weights = [], 0
    for stack in stacks(blocks, step.like.is_cpu):
        size = stack.first.layout.groups * stack.first.layout.outputs * stack.first.layout.inputs
        roots.append(stack.traces() * size)
        weights += size * len(stack.blocks)
    typical = (torch.cat(roots).sqrt().sum() / weights).square()
    if headroom is not None:
        # A saturated softmax has no curvature, but still a slope: tr(F) >= |gradient|^2 / (2 headroom) on a quadratic.
        least = vectors.magnitude(list(step.loss_gradient.values())) / (2 * headroom * weights)
        typical = torch.maximum(typical, SLOPE_SHARE * least.nan_to_num(posinf=0.0))
    return torch.where(typical > 0, typical, 1.0)
