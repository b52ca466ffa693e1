"""What one run of an experiment computes, and what it is charged for."""

import math
import time
from dataclasses import replace
from itertools import count

import pytest
import torch

import kfac_analysis as ka
import kfac_family as kf
from cli.samples import small_problem
from experiments import samples
from experiments.samples import PROBLEM, by_hand, command, one_run, run, stored_runs
from kfac_analysis.training.memory import peak_bytes, training_memory
from kfac_analysis.training.settings import Settings


def final_losses(method, **keys):
    run(one_run(method, dtype="float64", **keys))
    (only,) = stored_runs("out").values()
    return [only.metrics[-1]["train_loss"], only.metrics[-1]["held_out_loss"]]


@pytest.mark.parametrize(
    ("method", "keys", "optimizer", "keywords"),
    [
        ("torch.optim:SGD", {"momentum": 0.5, "options": {"Nesterov": True}}, "SGD", {"momentum": 0.5, "nesterov": 1}),
        ("torch.optim.AdamW", {"damping": 0.1, "options": {"weight_decay": 0}}, "Adam", {"eps": 0.1}),
        ("experiments.samples:Secretive", {}, "SGD", {"momentum": 0.9}),  # it has no weight_decay
    ],
)
def test_an_imported_optimizer_minimises_the_objective_with_its_l2_term(method, keys, optimizer, keywords):
    expected = by_hand(lambda m: getattr(torch.optim, optimizer)(m.parameters(), 0.05, weight_decay=0.01, **keywords))
    assert final_losses(method, lr=0.05, **keys) == expected


def test_a_composition_equals_its_parts_put_together_in_python():
    def build(model):
        estimator, steps = kf.ESTIMATORS["kfac"](fisher="exact"), [kf.Momentum(), kf.NormConstraint(1e-3)]
        return kf.SecondOrder(model, estimator, lr=0.2, damping=0.5, steps=steps, weight_decay=0.01, seed=3)

    options = {
        "Estimator": {"Part": "KFAC", "Fisher": "Exact"},
        "steps": [{"part": "momentum"}, {"part": "NormConstraint", "bound": 1e-3}],
    }
    damping = {"part": "constant", "value": 0.5}
    assert final_losses("second-order", lr=0.2, damping=damping, options=options) == by_hand(build)


def test_none_turns_an_option_off():
    expected = by_hand(lambda model: kf.KFAC(model, 0.1, trust_region=None, weight_decay=0.01, seed=3))
    assert final_losses("kfac", lr=0.1, options={"trust_region": "None"}) == expected


@pytest.mark.parametrize(
    ("schedule", "left"),
    [("Linear", lambda share: 1 - share), ("cosine", lambda share: math.cos(math.pi * share / 2) ** 2)],
)
def test_a_schedule_equals_lambda_lr(schedule, left):
    expected = by_hand(
        lambda model: torch.optim.Adam(model.parameters(), 0.05, weight_decay=0.01),
        lambda step: left(step / 10) * min(1, (step + 1) / 4),
    )
    assert final_losses("adam", lr=0.05, warmup=4, schedule=schedule) == expected


@pytest.mark.parametrize(
    ("budget", "clock", "method", "expected"),
    [
        ("seconds", "perf_counter", "adam", list(range(9))),
        ("cpu_seconds", "process_time", "kfac-paper", [0, 7, 8]),  # a warm start over 6 batches
    ],
)
def test_the_clock_counts_warm_starts_but_not_evaluations_or_first_calls(monkeypatch, budget, clock, method, expected):
    now, calls = [0.0], count()

    def tick():
        now[0] += 100 if not torch.is_grad_enabled() else 1 if next(calls) else 1000

    monkeypatch.setattr(samples, "before_each_loss", tick)
    monkeypatch.setattr(time, clock, lambda: now[0])
    problems = ["experiments.samples:watched_problem"]
    run({"problems": problems, "methods": [method], "seeds": 1, budget: 8, "evaluate_every": 1})
    assert ka.report_experiment("out")["curves"].column(budget) == expected


def test_the_peak_of_known_allocations():
    given = torch.zeros(1000)

    def action():
        first = torch.zeros(100)
        second = first.view(10, 10) + given.add_(1)[:10]
        del first
        return second, torch.zeros(75, dtype=torch.float64)

    assert peak_bytes(action) == 400 + 600


@pytest.mark.parametrize(
    ("method", "copies", "counters"), [("adam", 2, 8), ("experiments.samples:Secretive", 1, 0), ("sgd", 1, 0)]
)
def test_the_state_is_counted_wherever_it_is_kept(method, copies, counters):
    problem = replace(small_problem(), model=lambda: torch.nn.Sequential(*map(torch.nn.Linear, (4, 99), (99, 2))))
    weights = 4 * (5 * 99 + 100 * 2)
    memory = training_memory(problem, Settings(method=method, steps=5, batch_size=1))
    assert (memory["weights"], memory["state"]) == (weights, copies * weights + 2 * counters)
    # The weights, the state and the gradients, and the activations of one example.
    assert 0 <= memory["peak"] - (2 + copies) * weights < weights


def test_a_run_stops_at_the_first_late_evaluation_that_meets_its_goal():
    run(one_run("sgd", lr=0.01, steps=20, evaluate_every=1), "whole")
    (whole,) = stored_runs("whole").values()
    goal = whole.metrics[11]["train_loss"]
    run(one_run("sgd", lr=0.01, steps=20, evaluate_from=7, evaluate_every=2, stop_at=goal))
    (stopped,) = stored_runs("out").values()
    assert stopped.metrics == [whole.metrics[step] for step in (0, 7, 9, 11)]


def test_measuring_memory_leaves_compiled_functions_compiled():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    def doubled(x):
        return 2 * x

    x = torch.ones(25)
    assert peak_bytes(lambda: doubled(x)) == 100
    assert (doubled(x).sum(), len(graphs)) == (50, 1)


def test_the_command_and_an_experiment_pass_on_total_steps():
    expected = by_hand(lambda model: kf.KFAC(model, seed=3, weight_decay=0.01), lambda step: 0.5 if step == 9 else 1.0)
    line = f"train {PROBLEM} --steps 10 --seed 3 --dtype float64 --option total-steps=10 --out trials/a"
    assert command(line).exit_code == 0
    run(one_run("kfac", dtype="float64", options={"total_steps": 10}))
    for result in (stored_runs(".")["a"], *stored_runs("out").values()):
        assert [result.metrics[-1]["train_loss"], result.metrics[-1]["held_out_loss"]] == expected
