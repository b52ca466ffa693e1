"""`compare` for a registered problem, on one device or on several."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kfac_analysis.checks import count
from kfac_analysis.comparison.candidates import Method, Methods, Protocol, labelled
from kfac_analysis.comparison.compare import Options, compare
from kfac_analysis.comparison.defaults import DEFAULT_METHODS, EXAMPLES, STEPS
from kfac_analysis.comparison.measures import distance
from kfac_analysis.errors import InputError
from kfac_analysis.problems import Problem
from kfac_analysis.reporting.report import Report
from kfac_analysis.reporting.table import Table
from kfac_analysis.training.run import load_problem
from kfac_analysis.training.settings import DEFAULT_METHOD, Settings
from kfac_analysis.training.trainer import Trainer


def compare_problem(
    problem: str | Problem,
    methods: Methods = DEFAULT_METHODS,
    *,
    examples: int = EXAMPLES,
    batch_size: int | None = None,
    after: int = 0,
    trained_with: str = DEFAULT_METHOD,
    devices: str | Sequence[str] = "cpu",
    dtype: str = "float32",
    data_dir: str | Path | None = None,
    seed: int = 0,
    **options: Any,
) -> Report:
    """Compare methods on the first `examples` of a problem's training set. Other keywords go to `compare`.

    The model first trains for `after` steps of `trained_with`, whose optimizer then joins the methods. The other
    methods learn from random mini-batches of those examples, of `batch_size` or by default a quarter of them.
    With several `devices` the report is the first one's, with the agreement and the times in two more tables.
    """
    named = labelled(methods)
    names = [name.strip().lower() for name in (devices.split(",") if isinstance(devices, str) else devices)]
    count("after", after, 0)
    count("examples", examples)
    batch_size = count("batch_size", max(1, examples // 4) if batch_size is None else batch_size)
    steps = Protocol(options.get("steps", STEPS), [], seed).steps
    checked = Options(**{name: value for name, value in options.items() if name != "steps"})
    if batch_size > examples:
        raise InputError(f"batch_size is {batch_size:,}, but the comparison has {examples:,} examples.")
    loaded = problem if isinstance(problem, Problem) else load_problem(problem, data_dir)
    if examples > len(loaded.train):
        raise InputError(f"examples is {examples:,}, but there are {len(loaded.train):,} training examples.")
    loaded = replace(loaded, train=loaded.train if after else loaded.train[:examples], held_out=loaded.held_out[:1])
    base = Settings(
        method=trained_with, l2=loaded.weight_decay, dtype=dtype, seed=seed, batch_size=None if after else 1
    )
    with torch.random.fork_rng(range(torch.cuda.device_count()) if set(names) != {"cpu"} else []):
        first, *others = trainers = [Trainer(loaded, replace(base, device=name)) for name in names]
        checked.check_size(first.model.parameters(), len(named) + bool(after))
        for _ in range(after):
            first.step()
        for trainer in others:
            trainer.model.load_state_dict(first.model.state_dict())
            if after:
                trainer.optimizer.load_state_dict(first.optimizer.state_dict())
        random = np.random.default_rng(seed)
        draws = [torch.from_numpy(random.permutation(examples)[:batch_size]) for _ in range(steps)]
        results = []
        for trainer in trainers:
            live: dict[str, Method] = {f"{trained_with} (live)": trainer.optimizer} if after else {}
            results.append(_timed(trainer, live | named, examples, draws, options | {"seed": seed}))
    report = results[0][0]
    label = problem if isinstance(problem, str) else "The problem"
    report.heading = f"{label}, {examples:,} examples, after {after:,} steps: {report.heading}"
    report.settings |= {"problem": label, "examples": examples, "batch_size": batch_size, "after": after}
    if others:
        report.tables |= _device_tables(names, results)
    return report


def _timed(
    trainer: Trainer, methods: Methods, examples: int, draws: Iterable[torch.Tensor], options: dict[str, Any]
) -> tuple[Report, float]:
    data = trainer.train[:examples]
    closure, batches = trainer.closure(data), [trainer.closure(data[rows.to(trainer.device)]) for rows in draws]
    start = time.perf_counter()
    report = compare(trainer.model, closure, methods, batches=batches, **options)
    return report, time.perf_counter() - start  # the tables are on the host, so the device has finished


def _device_tables(names: Sequence[str], results: Sequence[tuple[Report, float]]) -> dict[str, Table]:
    first = results[0][0]
    times = [{"device": name, "seconds": seconds} for name, (_, seconds) in zip(names, results, strict=True)]
    agreement = [
        {"matrix": matrix, "device": name, "difference": distance(report.tensors[matrix].to(tensor), tensor)}
        for matrix, tensor in first.tensors.items()
        for name, (report, _) in zip(names[1:], results[1:], strict=True)
        if matrix in report.tensors
    ]
    note = (
        "Relative Frobenius differences. Each device has its own random numbers, so a method that samples "
        "differs by its sampling error as it is, and by rounding alone with exact statistics."
    )
    return {
        "agreement": Table(f"Agreement with {names[0]}", agreement, note),
        "devices": Table("Time for the whole comparison", times, "The first use of a device includes its start-up."),
    }
