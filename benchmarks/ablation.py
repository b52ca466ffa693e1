"""Takes one mechanism at a time out of the default `KFAC`, and writes benchmarks/results/ablation.csv.

Every figure is the median over the seeds, and lower is better. Runs count steps, so other jobs may run beside them.
"""

import argparse
import csv
import math
import statistics
import sys
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import soak
import torch
import torch.nn.functional as F
from torch import nn

import kfac_analysis as ka
import kfac_family as kf
from kfac_family.curvature.estimation import preconditioner
from kfac_family.steps import changes


def polyak(name, replacement):
    return patch.object(kf.Polyak, name, staticmethod(replacement))


def one_length(allowed, decreases, blocks):
    return (allowed / decreases.sum()).expand_as(decreases).clone()


def same_room(step, vector):
    blocks = changes.grouping(step, vector)
    return blocks._replace(room=torch.ones_like(blocks.room))


# Each variant is KFAC's keywords, or a patch of the library.
VARIANTS = {
    "The default": {},
    "No momentum": {"momentum": 0.0},
    "No averaging": {"averaging": 0.0},
    "p without the fall": polyak("_exponent", lambda fall, t: (-1 - fall).clamp(0, 1) + t**-0.5),
    "p without the rise": polyak("_exponent", lambda fall, t: fall.clamp(min=0) + t**-0.5),
    "p without 1/√t": polyak("_exponent", lambda fall, t: torch.maximum(fall, (-1 - fall).clamp(0, 1)) + 1e-6),
    "One length for all layers": polyak("_share_out", one_length),
    "Each batch's own q": polyak("_means", lambda old, new, weight: (new, new)),
    "q̄ may more than double": polyak("_means", lambda old, new, weight: (old.lerp(new, weight),) * 2),
    "Lengths up to 1": {"trust_region": kf.Polyak(longest=1.0)},
    "No bound on ρ": {"trust_region": kf.Polyak(max_change=None)},  # noqa: RUF001
    "No room for output layers": patch("kfac_family.steps.polyak.grouping", same_room),
    "No saturation": patch.object(preconditioner, "SATURATED", math.inf),
    "r = 1": patch.object(kf.Balanced, "prepare", lambda self: None),
    "u without ρ": polyak("_reach", lambda over_allowed, whole, exponent: 0.1 * over_allowed),  # noqa: RUF001
    "k = 1": {"split": "trace-ratio"},
    "No masking": patch.object(kf.Masking, "shape_update", lambda self, step, update: update),
    "Long gaps from the start": {"statistics": 12, "inverses": 24},
}


def fit(optimizer, loss, batches):
    for batch in batches:
        optimizer.step(partial(loss, batch))


@cache
def problem_named(name):
    return ka.PROBLEMS[name](None)


def built_in(name, steps, build, seed):
    """The held-out loss of a built-in problem."""
    problem = problem_named(name)
    torch.manual_seed(seed)
    model, train = problem.model(), problem.train

    def loss(examples):
        return problem.loss(model(examples.inputs), examples.targets)

    fit(build(model), loss, (train[rows] for rows in torch.randint(len(train), (steps, problem.batch_size))))
    model.eval()
    with torch.no_grad():
        return loss(problem.held_out[: 20 * problem.batch_size]).item()


def network(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:]))


def rare_class(build, seed):
    """The loss with one positive in 500, at batch 32. Guessing that rate gives 0.014."""

    def loss(count):
        labels = torch.bernoulli(torch.full((count, 1), 0.002))
        return F.binary_cross_entropy_with_logits(model(torch.randn(count, 20) + 0.8 * labels), labels)

    model = network(20, 32, 1)
    fit(build(model), loss, [32] * 4000)
    return loss(100_000).item()


def outlier(build, seed):
    """The loss of a regression 400 steps after one example was 1,000 times too large."""

    def loss(inputs):
        return F.mse_loss(model(inputs), inputs[:, :1].abs() + inputs[:, 1:2].tanh())

    model, batches = network(10, 32, 1), torch.randn(500, 32, 10)
    batches[100, 0] *= 1000
    fit(build(model), loss, batches)
    return loss(torch.randn(2000, 10)).item()


def other_units(build, seed):
    """The loss of a linear regression with one input that is 1,000 times the others. The noise is 1e-4."""

    def loss(inputs):
        return F.mse_loss(model(inputs * units), inputs.sum(1, keepdim=True) + 0.01 * torch.randn(len(inputs), 1))

    model, units = nn.Linear(10, 1), torch.tensor([1000.0] + [1.0] * 9)
    fit(build(model), loss, torch.randn(250, 64, 10))
    return loss(torch.randn(2000, 10)).item()


def refilled(build, seed):
    """The share of pruned weights that are no longer zero."""
    model, kept = network(10, 32, 1), torch.rand(32, 10) < 0.3
    model[0].weight.detach().mul_(kept)
    model[0].weight.register_hook(kept.mul)
    fit(build(model), lambda inputs: F.mse_loss(model(inputs), inputs[:, :1].abs()), torch.randn(20, 32, 10))
    return (model[0].weight[~kept] != 0).float().mean().item()


def soaked(name, batch, steps, figure, build, seed):
    """A figure of the last evaluation of a problem of the soak."""
    *_, last = soak.train(build, soak.PROBLEMS[name], batch, steps, seed)
    return getattr(last, figure)


FIGURES = {
    "Curves": partial(built_in, "generated-curves-autoencoder", 50),
    "Text": partial(built_in, "shakespeare-mlp", 200),
    "Lorenz": partial(built_in, "lorenz-forecast", 200),
    "Clicks": partial(built_in, "generated-recommender", 200),
    "Rare class": rare_class,
    "Outlier": outlier,
    "Units": other_units,
    "New task": partial(soaked, "change-of-task", 32, 600, "loss"),
    "Norm": partial(soaked, "heavy-tails", 1000, 800, "norm"),
    "Refilled": refilled,
}


def measured(figure, variant, seed):
    keywords = variant if isinstance(variant, dict) else {}
    torch.manual_seed(seed)
    with nullcontext() if variant is keywords else variant:
        try:
            return figure(partial(kf.KFAC, **keywords), seed)
        except kf.NumericalFailure:
            return math.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "ablation.csv")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = [["Variant", *FIGURES]]
    for name in options.variants:
        runs = ([measured(each, VARIANTS[name], seed) for seed in range(options.seeds)] for each in FIGURES.values())
        rows.append([name, *(f"{statistics.median(each):.4g}" for each in runs)])
        print(*rows[-1], sep="\t", file=sys.stderr)
    with options.out.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
