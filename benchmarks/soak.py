"""A soak of each default on small problems: 10,000 steps, batches of 4, 32 and 1,000, with rare classes, heavy tails,
separable data and a change of task.

Every batch is fresh, and the loss on fixed held-out data is evaluated every 100 steps. A run passes if:

- At no evaluation after the first hundred steps, so from step 200, is the loss over twice Adam's best so far plus a
  margin of 5% of the loss of the best constant answer. When the task changes, both counts start again.
- The norm of the weights is never over 3 times the largest that Adam's reach.

Adam has the constant rates 1e-3 and 1e-2, the same first weights and the same batches.
"""

import argparse
import csv
import math
import multiprocessing
import sys
from collections import namedtuple
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf

EVERY, GRACE = 100, 100
FACTOR, MARGIN, GROWTH = 2, 0.05, 3
ADAM_RATES = (1e-3, 1e-2)
INPUTS, WIDTH, OUTPUTS, HELD_OUT = 16, 32, 4, 10_000

# Each of the `tasks` draws examples, and has an equal part of the steps. `measure` is the held-out loss.
Problem = namedtuple("Problem", "tasks loss measure")
Evaluation = namedtuple("Evaluation", "step task loss norm")


def teacher(seed):
    generator = torch.Generator().manual_seed(seed)
    first, second = torch.randn(INPUTS, 8, generator=generator), torch.randn(8, OUTPUTS, generator=generator)
    return lambda inputs: (inputs @ first / INPUTS**0.5).tanh() @ second / 2


FIRST, SECOND = teacher(1), teacher(2)


def student(rows, columns, generator):
    """Student's t with three degrees of freedom, scaled to a variance of 1. Its fourth moment is infinite."""
    normal = torch.randn(4, rows, columns, generator=generator)
    return normal[0] / normal[1:].square().sum(0).sqrt()


def rare_classes(count, generator):
    """Overlapping normal clouds, with 94.5%, 4%, 1% and 0.5% of the examples."""
    classes = torch.multinomial(torch.tensor([0.945, 0.04, 0.01, 0.005]), count, True, generator=generator)
    return torch.randn(count, INPUTS, generator=generator) + 2 * F.one_hot(classes, INPUTS), classes


def heavy_tails(count, generator):
    inputs = student(count, INPUTS, generator)
    return inputs, FIRST(inputs) + 0.3 * student(count, OUTPUTS, generator)


def separable(count, generator):
    """The class is the largest of four inputs, which leads by at least 1. So the loss has no minimum."""
    inputs = torch.randn(count, INPUTS, generator=generator)
    classes = inputs[:, :OUTPUTS].argmax(1)
    return inputs + F.one_hot(classes, INPUTS), classes


def regression(function, count, generator):
    inputs = torch.randn(count, INPUTS, generator=generator)
    return inputs, function(inputs) + 0.1 * torch.randn(count, OUTPUTS, generator=generator)


PROBLEMS = {
    "rare-classes": Problem([rare_classes], F.cross_entropy, F.cross_entropy),
    # One outlier could rule a held-out squared error, but not Huber's loss.
    "heavy-tails": Problem([heavy_tails], F.mse_loss, F.huber_loss),
    "separable": Problem([separable], F.cross_entropy, F.cross_entropy),
    "change-of-task": Problem([partial(regression, FIRST), partial(regression, SECOND)], F.mse_loss, F.mse_loss),
}


def held_out(draw):
    return draw(HELD_OUT, torch.Generator().manual_seed(2**32 - 1))


def constant_loss(problem, draw):
    """The held-out loss of the best answer that ignores the inputs."""
    targets, answer = held_out(draw)[1], torch.zeros(OUTPUTS, requires_grad=True)
    optimizer = torch.optim.LBFGS([answer], max_iter=100, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = problem.measure(answer.expand(HELD_OUT, -1), targets)
        loss.backward()
        return loss

    optimizer.step(closure)
    return closure().item()


def train(build, problem, batch, steps, seed):
    """Yields the evaluations of a run with the optimizer `build(model)`."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(INPUTS, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, OUTPUTS)
    )
    optimizer, generator = build(model), torch.Generator().manual_seed(seed + 1000)
    length = steps // len(problem.tasks)

    def loss_of(function, inputs, targets):
        return function(model(inputs), targets)

    for task, draw in enumerate(problem.tasks):
        examples = held_out(draw)
        for step in range(task * length + 1, (task + 1) * length + 1):
            closure = partial(loss_of, problem.loss, *draw(batch, generator))
            if isinstance(optimizer, kf.SecondOrder):
                optimizer.step(closure)
            else:
                optimizer.zero_grad()
                closure().backward()
                optimizer.step()
            if step % EVERY == 0:
                with torch.no_grad():
                    loss, norm = loss_of(problem.measure, *examples), nn.utils.get_total_norm(model.parameters())
                yield Evaluation(step, task, loss.item(), norm.item())


def adam(model, lr):
    return torch.optim.Adam(model.parameters(), lr, fused=True)


def reference(case, steps, seed):
    """Adam's runs on a problem at a batch size, and the margin of each task."""
    name, batch = case
    problem = PROBLEMS[name]
    runs = [list(train(partial(adam, lr=lr), problem, batch, steps, seed)) for lr in ADAM_RATES]
    return runs, [MARGIN * constant_loss(problem, draw) for draw in problem.tasks]


def judge(run, adams, margins):
    """The verdict on a list of evaluations. Those that are missing or not finite count as infinite."""
    run = run + [each._replace(loss=math.inf, norm=math.inf) for each in adams[0][len(run) :]]
    best, starts, ratios = {}, {}, []
    for own, *theirs in zip(run, *adams, strict=True):
        start = starts.setdefault(own.task, own.step - EVERY)
        best[own.task] = min(best.get(own.task, math.inf), *(each.loss for each in theirs))
        if not math.isfinite(own.loss):
            ratios.append((math.inf, own.step))
        elif own.step > start + GRACE:
            ratios.append((own.loss / (FACTOR * best[own.task] + margins[own.task]), own.step))
    ratio, step = max(ratios, key=lambda pair: pair[0])
    norm = max(each.norm if math.isfinite(each.norm) else math.inf for each in run)
    adam_norm = max(each.norm for theirs in adams for each in theirs)
    return {
        "worst_ratio": ratio,
        "worst_step": step,
        "final_loss": run[-1].loss,
        "adam_final_loss": min(theirs[-1].loss for theirs in adams),
        "adam_best_loss": best[run[-1].task],
        "margin": margins[-1],
        "largest_norm": norm,
        "adam_largest_norm": adam_norm,
        "verdict": "pass" if ratio <= 1 and norm <= GROWTH * adam_norm else "fail",
    }


def soak(job, steps, seed):
    method, ((name, batch), (adams, margins)) = job
    run, error = [], ""
    try:
        for evaluation in train(kf.METHODS[method], PROBLEMS[name], batch, steps, seed):
            run.append(evaluation)
    except Exception as raised:  # It fails this run, and the others go on.
        error = " ".join(f"{type(raised).__name__}: {raised}".split())
    row = {"method": method, "problem": name, "batch": batch, **judge(run, adams, margins), "error": error}
    return {key: f"{cell:.4g}" if isinstance(cell, float) else cell for key, cell in row.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    defaults = ["kfac", "ekfac", "kbfgs", "kbfgsl", "newton-cg"]
    parser.add_argument("--methods", nargs="+", choices=list(kf.METHODS), default=defaults)
    parser.add_argument("--problems", nargs="+", choices=list(PROBLEMS), default=list(PROBLEMS))
    parser.add_argument("--batches", nargs="+", type=int, default=[4, 32, 1000])
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes, with one thread each")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "soak.csv")
    options = parser.parse_args(arguments)
    if options.steps < 2 * (GRACE + EVERY) or options.steps % (2 * EVERY):
        parser.error(f"--steps must be a multiple of {2 * EVERY}, from {2 * (GRACE + EVERY)} up")
    if min(options.jobs, *options.batches) < 1:
        parser.error("--jobs and --batches must be at least 1")

    cases, budget = list(product(options.problems, options.batches)), {"steps": options.steps, "seed": options.seed}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    with multiprocessing.get_context("spawn").Pool(options.jobs) if options.jobs > 1 else nullcontext() as pool:
        references = (pool.imap if pool else map)(partial(reference, **budget), cases)
        jobs = list(product(options.methods, zip(cases, references, strict=True)))
        for row in (pool.imap_unordered if pool else map)(partial(soak, **budget), jobs):
            csv.writer(sys.stdout, lineterminator="\n").writerows([row.values()] if rows else [row, row.values()])
            sys.stdout.flush()
            rows.append(row)
            rows.sort(key=lambda row: (row["method"], row["problem"], row["batch"]))
            with options.out.open("w", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows([row, *(each.values() for each in rows)])
    return int(any(row["verdict"] == "fail" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
