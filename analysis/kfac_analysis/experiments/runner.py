"""Runs an experiment: every check first, then the tuning trials, then the seeds."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from kfac_analysis.errors import DamageError, InputError
from kfac_analysis.experiments.document import Node
from kfac_analysis.experiments.folder import ExperimentFolder, Outcome
from kfac_analysis.experiments.plan import Pairing, Plan
from kfac_analysis.experiments.reading import Places, read_plan
from kfac_analysis.experiments.trials import MEMORY, damage_in, holding, set_aside
from kfac_analysis.problems import Problem
from kfac_analysis.training.folder import CHECKPOINT, METRICS, BusyError, RunFolder
from kfac_analysis.training.memory import training_memory
from kfac_analysis.training.methods import Method
from kfac_analysis.training.progress import describe
from kfac_analysis.training.result import Result
from kfac_analysis.training.run import OUTDATED, change_of_defaults, is_outdated, load_problem, run, with_defaults
from kfac_analysis.training.settings import Settings
from kfac_analysis.training.trainer import check_fit, own_random_numbers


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
    document = Node.of(experiment) if isinstance(experiment, Mapping) else Node.read(file)
    with _importing_from(file.parent):
        plan, places = read_plan(document, device)
        folder = ExperimentFolder(Path(out).expanduser() if out else Path("runs", file.stem), plan)
        folder.refuse_if_foreign()
        with _threads(plan.threads):
            _Runner(folder, _checked_problems(plan, places, data_dir), progress).run_shard(index, count)
    return folder.outcome()


class _Runner:
    def __init__(self, folder: ExperimentFolder, problems: dict[str, Problem], progress: bool) -> None:
        self.folder, self.problems, self.progress = folder, problems, progress
        self.done = self.total = 0

    def run_shard(self, index: int, count: int) -> None:
        pairings = self.folder.plan.pairings
        # Results on other data are refused now, not hours into the work.
        stored = [self._stored(settings) for each in pairings for settings in each.trials() + self.folder.runs(each)]
        self.folder.create()
        if reused := sum(bool(result and not result.raised) for result in stored):
            self._say(f"Using {reused} stored runs. If you have changed the code behind them, choose a new --out.")

        trials = [(pairing, *trial) for pairing in pairings for trial in enumerate(pairing.trials(), 1)][index::count]
        runs = [(pairing, seed) for pairing in pairings for seed in pairing.seeds][index::count]
        self.total = len(trials) + len(runs)
        with self.folder.tuning():
            for pairing, number, settings in trials:
                self._run(pairing, settings, f"trial {number}")
        seeds = [(pairing, {seed for owner, seed in runs if owner is pairing}) for pairing in pairings]
        if undecided := [(pairing, own) for pairing, own in seeds if own and not self._run_seeds(pairing, own)]:
            if self.folder.others_are_tuning():
                self._say("Waiting for the trials of the other processes in this folder.")
                self.folder.wait_for_tuning()
            for pairing, own in undecided:
                self._run_seeds(pairing, own)

    def _run_seeds(self, pairing: Pairing, seeds: set[int]) -> bool:
        """Run these seeds if the search has a winner, and say whether it has."""
        runs = self.folder.runs(pairing)
        # A new winner may have stale seeds from an earlier search, whose memory must not count.
        measured = any(self._stored(settings) and self.folder.memory(settings) for settings in runs)
        for settings in (settings for settings in runs if settings.seed in seeds):
            result = self._run(pairing, settings, f"seed {settings.seed}")
            if result and not (result.divergence or measured):
                self._measure_memory(pairing, settings)
                measured = True
        return bool(runs)

    def _run(self, pairing: Pairing, settings: Settings, which: str) -> Result | None:
        self.done += 1
        if (result := self._stored(settings)) and not result.raised:
            return result
        title = f"[{self.done}/{self.total}] {pairing.problem}, {pairing.method}, {which}"
        problem, path = self.problems[settings.problem], self.folder.path_of(settings)
        with suppress(BusyError):  # Another process has it, which is how several share one folder.
            try:
                result = run(problem, settings, path, progress=self.progress, trial=title)
            except DamageError as error:  # Only loading a checkpoint shows whether it is sound.
                with holding(path):
                    set_aside(path, f"{error.path} {error.fault}.", CHECKPOINT)
                result = run(problem, settings, path, progress=self.progress, trial=title)
            ending = f"diverged {result.divergence}" if result.divergence else describe(result.metrics[-1])
            self._say(f"{title}: {ending}")
        return result

    def _stored(self, settings: Settings) -> Result | None:
        """What cannot be used is set aside, and so is made again."""
        problem, path = self.problems[settings.problem], self.folder.path_of(settings)
        folder = RunFolder(path, with_defaults(settings, problem), problem.fingerprint)
        if damage_in(path) or _why_stale(folder, problem):
            with holding(path):  # Look again, since another shard may have seen to it.
                for error in damage_in(path):
                    set_aside(path, error, error.path.name if error.path.name in (MEMORY, METRICS) else None)
                if why := _why_stale(folder, problem):
                    set_aside(path, why)
                if result := folder.load_result():
                    folder.save_metrics(result.metrics)
        return folder.load_result()

    def _measure_memory(self, pairing: Pairing, settings: Settings) -> None:
        problem = self.problems[settings.problem]
        try:
            memory = training_memory(problem, with_defaults(settings, problem))
        except Exception as error:  # Not every optimizer bears being watched, and its losses still count.
            self._say(f"{pairing.problem}, {pairing.method}: its memory could not be measured ({error!r}).")
        else:
            self.folder.save_memory(settings, memory)

    def _say(self, line: str) -> None:
        if self.progress:
            print(line, file=sys.stderr, flush=True)


def _why_stale(folder: RunFolder, problem: Problem) -> str | None:
    return f"{folder.path} {OUTDATED}." if is_outdated(folder, problem) else change_of_defaults(folder, problem)


def _checked_problems(plan: Plan, places: list[Places], data_dir: str | Path | None) -> dict[str, Problem]:
    """Load each problem and build each optimizer on its model, so that no refusal comes hours into the work."""
    problems: dict[str, Problem] = {}
    for pairing, given in zip(plan.pairings, places, strict=True):
        if (name := pairing.settings.problem) not in problems:
            with given.entries["problem"].blamed():
                problems[name] = load_problem(name, data_dir)
        problem = problems[name]
        with own_random_numbers(Settings()):
            model = problem.model()
            for settings in pairing.trials() + pairing.runs(pairing.points[0] if pairing.points else {})[:1]:
                try:
                    check_fit(problem, settings)
                    Method(with_defaults(settings, problem)).build(model)
                except InputError as error:
                    raise given.of(str(error)).error(f"{str(error).rstrip('.')} (on {pairing.problem}).") from error
    return problems


def _read_shard(shard: str) -> tuple[int, int]:
    parts = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise InputError(f"A shard is I/N with I from 1 to N, such as 2/4, not {shard!r}.")
    return int(parts[1]) - 1, int(parts[2])


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Like a script, an experiment finds the modules that lie beside it first."""
    sys.path.insert(0, entry := str(folder.resolve()))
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
