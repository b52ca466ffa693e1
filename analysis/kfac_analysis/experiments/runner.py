"""Runs an experiment: every check first, then the tuning trials, then the seeds."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kfac_analysis.errors import InputError
from kfac_analysis.experiments.document import Node
from kfac_analysis.experiments.folder import ExperimentFolder, Outcome
from kfac_analysis.experiments.plan import Pairing, Plan
from kfac_analysis.experiments.reading import read_plan
from kfac_analysis.problems import Problem
from kfac_analysis.training.folder import BusyError, RunFolder
from kfac_analysis.training.memory import training_memory
from kfac_analysis.training.methods import Method
from kfac_analysis.training.progress import describe
from kfac_analysis.training.run import load_problem, run, with_defaults
from kfac_analysis.training.settings import Settings
from kfac_analysis.training.trainer import check_fit


def run_experiment(
    experiment: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    shard: str = "1/1",
    device: str | None = None,
    data_dir: str | Path | None = None,
    progress: bool = True,
) -> Outcome:
    """Run an experiment, as `kfac-family run` does. The same call continues one that was interrupted.

    Args:
        experiment: A TOML file, or a dictionary with the same keys.
        out: The folder for the results; by default `runs/` and the file's name.
        shard: "I/N" runs the I-th of N parts of the work.
        device: Replaces the file's.
        data_dir: Where the built-in problems' data is.
        progress: Whether to report on the terminal.
    """
    index, count = _read_shard(shard)
    file = Path("experiment") if isinstance(experiment, Mapping) else Path(experiment).expanduser()
    document = Node(experiment) if isinstance(experiment, Mapping) else Node.read(file)
    with _importing_from(file.parent):
        plan, places = read_plan(document, device)
        problems = _checked_problems(plan, places, data_dir)
        folder = ExperimentFolder(Path(out).expanduser() if out else Path("runs", file.stem), plan)
        folder.create()
        with _threads(plan.threads):
            _Runner(folder, problems, progress).run_shard(index, count)
    return folder.outcome()


class _Runner:
    def __init__(self, folder: ExperimentFolder, problems: dict[str, Problem], progress: bool) -> None:
        self.folder, self.problems, self.progress = folder, problems, progress

    def run_shard(self, index: int, count: int) -> None:
        pairings = self.folder.plan.pairings
        trials = [(pairing, number) for pairing in pairings for number in range(len(pairing.points))]
        runs = [(pairing, number) for pairing in pairings for number in range(len(pairing.seeds))]
        trials, runs = trials[index::count], runs[index::count]
        titles = (f"[{place}/{len(trials) + len(runs)}]" for place in range(1, len(trials) + len(runs) + 1))
        for (pairing, number), title in zip(trials, titles, strict=False):
            self._run(pairing, pairing.trials()[number], title, f"trial {number + 1}")
        for (pairing, number), title in zip(runs, titles, strict=False):
            if settings := self.folder.runs(pairing):
                self._run(pairing, settings[number], title, f"seed {pairing.seeds[number]}", memory=number == 0)

    def _run(self, pairing: Pairing, settings: Settings, count: str, which: str, memory: bool = False) -> None:
        problem, path = self.problems[settings.problem], self.folder.path_of(settings)
        title = f"{count} {pairing.problem}, {pairing.method}, {which}"
        result = RunFolder(path, with_defaults(settings, problem), problem.fingerprint).load_result()
        with suppress(BusyError):  # Another process has it, which is how several share one folder.
            if result is None:
                result = run(problem, settings, path, progress=self.progress, trial=title)
                ending = f"diverged {result.divergence}" if result.divergence else describe(result.metrics[-1])
                if self.progress:
                    print(f"{title}: {ending}", file=sys.stderr, flush=True)
            if memory and not result.divergence and self.folder.memory(settings) is None:
                self.folder.save_memory(settings, training_memory(problem, with_defaults(settings, problem)))


def _checked_problems(plan: Plan, places: list[Node], data_dir: str | Path | None) -> dict[str, Problem]:
    """Load each problem and build each optimizer on its model, so that no refusal comes hours into the work."""
    names = dict.fromkeys(pairing.settings.problem for pairing in plan.pairings)
    problems = {name: load_problem(name, data_dir) for name in names}
    with torch.random.fork_rng([]):
        models = {name: problem.model() for name, problem in problems.items()}
    for pairing, place in zip(plan.pairings, places, strict=True):
        problem, model = problems[pairing.settings.problem], models[pairing.settings.problem]
        for settings in pairing.trials() or [pairing.settings]:
            with place.blamed(f"On {pairing.problem}, "):
                check_fit(problem, settings)
                Method(with_defaults(settings, problem)).build(model)
    return problems


def _read_shard(shard: str) -> tuple[int, int]:
    parts = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise InputError(f"A shard is I/N with I from 1 to N, such as 2/4, not {shard!r}.")
    return int(parts[1]) - 1, int(parts[2])


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """An experiment may name modules that lie beside it."""
    sys.path.append(entry := str(folder.resolve()))
    try:
        yield
    finally:
        sys.path.remove(entry)


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count:
            torch.set_num_threads(before)
