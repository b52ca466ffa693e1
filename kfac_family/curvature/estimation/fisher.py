"""The source of K-FAC and EKFAC."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cache, partial

import torch
from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.accumulator import Accumulator, Sums
from kfac_family.curvature.estimation.block import Block
from kfac_family.curvature.estimation.plan import WHOLE
from kfac_family.curvature.estimation.source import Source, Targets, drop_padding
from kfac_family.curvature.estimation.whole import as_curvature, second_moments
from kfac_family.curvature.exact import probes
from kfac_family.objective.evaluation import Evaluation
from kfac_layers import Use
from kfac_layers.outputs import precise
from kfac_layers.terms.curvature import Vectors
from kfac_layers.terms.hessians import OutputHessian


class Fisher(Source):
    """Backpropagated probes, whose outer products estimate a Fisher matrix.

    `"exact"` takes one pass for each column of the output Hessian's square root, and `"empirical"` uses the true
    targets. `"sampled"` takes one pass: for targets drawn from the model if `noise="targets"`, or for the square
    root times random signs, which has the same mean, if `noise="signs"`.
    """

    provides = "probes"
    exact_terms = False  # whether a term with no Hessian is refused, or gets a stand-in
    fewest_probes = False  # see `exact_probes`. It rounds differently, and moves the noise of whole blocks

    def __init__(self, fisher: str = "sampled", noise: str = "signs") -> None:
        self.fisher = settings.choice("fisher", fisher, ("sampled", "exact", "empirical"))
        self.noise = settings.choice("noise", noise, ("signs", "targets"))

    def measure(
        self, evaluation: Evaluation, targets: Targets, accumulator: Accumulator, uniform: probes.Uniform
    ) -> None:
        evaluation.refuse_derivatives()
        layers, uses = targets.layers, _uses(targets)
        parameters = [parameter for _, parameter in targets.wholes]
        for index, probe in enumerate(self._probes(evaluation, targets, uniform)):
            gradients, whole_gradients = self._pull_back(evaluation, probe, uses, parameters, uniform)
            if index == 0:
                # One column of a square root misses rows that the other columns reach.
                by_all_columns = cache(partial(self._reach, evaluation, uses, uniform))
                reach = by_all_columns if self.fisher == "exact" else gradients.copy
                for block, sample in layers:
                    drop_padding(block, sample, evaluation.terms.padded, reach)
            self.measure_probe(targets, gradients, accumulator, first=index == 0)
            for (block, _), gradient in zip(targets.wholes, whole_gradients, strict=True):
                if gradient is not None:
                    # The examples' probes are independent, so their sum has the Fisher block as its covariance.
                    matrix = block.layout.gather({block.layout.names[0]: precise(gradient.to_dense())})
                    accumulator.add(block.layout, second_moments(block.rule, matrix), 1)

    def measure_probe(
        self, targets: Targets, gradients: dict[Use, Tensor], accumulator: Accumulator, first: bool
    ) -> None:
        """Add the layers' sums for one probe, whose `gradients` are at their outputs. Inputs count with the `first`."""
        for block, sample in targets.layers:
            inputs = sample.inputs()
            if first:
                block.add_inputs(accumulator, sample, inputs)
            block.add_outputs(accumulator, sample, inputs, sample.outputs(gradients))

    def complete(self, block: Block, sums: Sums, of_loss: Sums, gradient: Callable[[], Tensor]) -> Sums:
        if block.layout.kind != WHOLE:
            return sums
        # Nothing was added if no term's curvature depends on it.
        return as_curvature(sums or second_moments(block.rule, torch.zeros_like(gradient())))

    def without_sampling(self) -> Source:
        exact = copy(self)
        exact.fisher = "exact" if self.fisher == "sampled" else self.fisher
        return exact

    def _pull_back(
        self, evaluation: Evaluation, probe: Vectors, uses: list[Use], parameters: list[Tensor], uniform: probes.Uniform
    ) -> tuple[dict[Use, Tensor], Sequence[Tensor | None]]:
        if self.fisher != "empirical" or not parameters:
            return evaluation.pull_back(probe, uses, parameters)
        # True gradients have a mean, which the square of their sum would count once for each pair of examples.
        flipped = [(outputs, vector * probes.signs(uniform((*vector.shape[:-1], 1)))) for outputs, vector in probe]
        return evaluation.pull_back(probe, uses)[0], evaluation.pull_back(flipped, [], parameters)[1]

    def _probes(self, evaluation: Evaluation, targets: Targets, uniform: probes.Uniform) -> Iterator[Vectors]:
        terms, exact = evaluation.terms, self.exact_terms
        if self.fisher == "exact":
            examples, footprint = {use.examples for use in _uses(targets)}, partial(_footprint, evaluation, targets)
            for hessian in terms.hessians(exact):
                for vector in probes.exact_probes(hessian, examples, footprint, uniform, self.fewest_probes):
                    yield [(hessian.outputs, vector)]
        elif self.fisher == "empirical":
            yield [vector for term in terms.curvatures(exact) for vector in term.empirical()]
        elif self.noise == "targets":
            yield [(each.outputs, each.sample(uniform(each.outputs.shape))) for each in terms.hessians(exact)]
        else:
            yield _root_times(terms.hessians(exact), lambda shape: probes.signs(uniform(shape)))

    def _reach(self, evaluation: Evaluation, uses: list[Use], uniform: probes.Uniform) -> dict[Use, Tensor]:
        probe = _root_times(evaluation.terms.hessians(self.exact_terms), lambda shape: uniform(shape) - 0.5)
        return evaluation.pull_back(probe, uses)[0]


def _uses(targets: Targets) -> list[Use]:
    return list(dict.fromkeys(use for _, sample in targets.layers for use in sample.uses))


def _root_times(hessians: Sequence[OutputHessian], noise: probes.Uniform) -> Vectors:
    return [(each.outputs, each.root_times(noise(each.outputs.shape))) for each in hessians]


def _footprint(evaluation: Evaluation, targets: Targets, hessian: OutputHessian, vector: Tensor) -> list[Tensor]:
    """How strongly a probe reaches each row of each block, or each example where a block sums over positions."""
    gradients = evaluation.pull_back([(hessian.outputs, vector)], _uses(targets))[0]
    prints = []
    for block, sample in targets.layers:
        sizes = [rows.abs().sum((0, 3)) for rows in sample.outputs(gradients)]
        prints.append(torch.cat([size.sum(1) if block.rule.sums_positions else size.flatten() for size in sizes]))
    return prints
