"""One training run, from its settings to its folder."""

import math
import sys
import time
from dataclasses import replace
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch

import kfac_family as kf
from kfac_analysis.errors import InputError
from kfac_analysis.problems import PROBLEMS, Problem
from kfac_analysis.training.description import other_defaults
from kfac_analysis.training.folder import RunFolder, folder_name
from kfac_analysis.training.methods import Method, builder_of
from kfac_analysis.training.naming import imported, is_import_path, normalised
from kfac_analysis.training.progress import progress_bar
from kfac_analysis.training.rehearsal import rehearse
from kfac_analysis.training.result import RAISED, Result, Row
from kfac_analysis.training.settings import BUDGETS, DEFAULT_EPOCHS, DEFAULT_METHOD, DEFAULT_PROBLEM, Settings
from kfac_analysis.training.trainer import DivergenceError, Trainer, own_random_numbers
from kfac_layers import canonical, signature

# Between checkpoints pass at least this many seconds, and this many times what the last one took.
CHECKPOINT_SECONDS = 2.0
CHECKPOINT_COST_RATIO = 50.0

OUTDATED = "holds a run of format 1, in which this method's weight decay had another meaning"
OPEN_OUTDATED = "To open one that had none of its own, add --option weight_decay=0. Or choose another --out."

_DIVERGENCES = (DivergenceError, kf.NumericalFailure, torch.linalg.LinAlgError)  # type: ignore[attr-defined]


def train(
    problem: str = DEFAULT_PROBLEM,
    method: str = DEFAULT_METHOD,
    *,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train a named problem with a named method, as `kfac-family train` does.

    The other keywords are the fields of `Settings`, such as `epochs` and `lr`. But `weight_decay` is the problem's,
    the objective's L2 coefficient, and the method's own goes in `options`. The same call continues a run that was
    interrupted, and returns the stored result of one that has ended.
    """
    if (l2 := settings.pop("weight_decay", None)) is not None and settings.setdefault("l2", l2) != l2:
        raise InputError("l2 is given twice: weight_decay sets it too. The method's own goes among the options.")
    options = dict(settings.pop("options", {}))
    for name in [name for name in options if canonical(name) == "weight-decay"]:
        settings["weight_decay"] = options.pop(name)
    chosen = Settings(normalised(problem), normalised(method), options=options, **settings)
    builder_of(chosen.method)  # A misspelt method is reported before any data is downloaded.
    loaded = load_problem(chosen.problem, data_dir)
    return run(loaded, chosen, Path(out).expanduser() if out else None, progress=progress)


def load_problem(name: str, data_dir: str | Path | None = None) -> Problem:
    """A registered problem, or the one that the user's `module:function` returns."""
    if not is_import_path(name):
        return PROBLEMS[name](Path(data_dir) if data_dir else None)
    build = imported(name)
    problem = build(Path(data_dir) if data_dir else None) if "data_dir" in signature(build).parameters else build()
    if not isinstance(problem, Problem):
        raise InputError(f"{name} returns a {type(problem).__name__}, not a kfac_analysis.Problem.")
    return problem


def run(
    problem: Problem, settings: Settings, out: Path | None = None, *, progress: bool = True, trial: str = ""
) -> Result:
    """Like `train`, for a problem that is loaded already and may serve many runs.

    A run with the title of a `trial` is one of many. It is rehearsed, leaves neither plots nor weights behind, and
    records an exception in a step as a divergence, which the next call tries again.
    """
    settings = with_defaults(settings, problem)
    folder = RunFolder(out or Path("runs", folder_name(settings)), settings, problem.fingerprint, bool(trial))
    with own_random_numbers(settings):
        # First, so that bad settings leave no folder behind. A trial's were checked, and it may well be taken.
        trainer = None if trial else Trainer(problem, settings)
        ours = isinstance(trainer.optimizer, kf.SecondOrder) if trainer else _follows_our_defaults(settings, problem)
        with folder.claimed(kf.DEFAULTS_VERSION if ours else None):
            if not trial and is_outdated(folder, problem):
                raise InputError(f"{folder.path} {OUTDATED}. {OPEN_OUTDATED}")
            result = folder.load_result()
            if change := change_of_defaults(folder, problem):
                sequel = "This is its stored result" if result else "It goes on from its checkpoint"
                print(f"{change} {sequel}; choose another --out for a new run.", file=sys.stderr, flush=True)
            if result and not result.raised:
                return result
            if trial:
                rehearse(problem, settings)
            return _train_to_the_end(trainer or Trainer(problem, settings), folder, progress, trial)


def is_outdated(folder: RunFolder, problem: Problem) -> bool:
    """Whether the run that is stored there is not the one that its settings ask for today."""
    if (described := folder.description()) is None or described.version != 1:
        return False
    with own_random_numbers(folder.settings):
        model = problem.model().to(folder.settings.device)
        return Method(folder.settings).differs_from_format_1(model)


def change_of_defaults(folder: RunFolder, problem: Problem) -> str | None:
    """A sentence, if the run that is stored there began with other defaults than its method has today."""
    described = folder.description()
    if described and described.has_other_defaults and _follows_our_defaults(folder.settings, problem):
        return f"{folder.path} {other_defaults(described.defaults, kf.DEFAULTS_VERSION)}."
    return None


def _follows_our_defaults(settings: Settings, problem: Problem) -> bool:
    with own_random_numbers(settings):
        return Method(settings).follows_our_defaults(lambda: problem.model().to(settings.device))


def _step(trainer: Trainer, one_of_many: bool) -> None:
    try:
        trainer.step()
    except Exception as error:
        if not one_of_many or isinstance(error, _DIVERGENCES):
            raise
        raise DivergenceError(f"{RAISED} {shorten(f'{type(error).__name__}: {error}', 1000)}") from error


def _evaluation_due(trainer: Trainer, done: int) -> bool:
    settings = trainer.settings
    if settings.evaluations:
        return trainer.spent >= min(1.0, done / settings.evaluations) ** 2
    since = trainer.steps - (settings.evaluate_from or 0)
    return trainer.spent >= 1 or (since >= 0 and since % (settings.evaluate_every or trainer.steps_per_epoch) == 0)


def _has_ended(trainer: Trainer, metrics: list[Row]) -> bool:
    goal = trainer.settings.stop_at
    return trainer.spent >= 1 or (goal is not None and metrics[-1]["train_loss"] <= goal)


def _train_to_the_end(trainer: Trainer, folder: RunFolder, progress: bool, trial: str) -> Result:
    settings = trainer.settings
    metrics = (folder.restore(trainer.load_state_dict) if trainer.resumable else []) or [trainer.measure()]
    checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS if trainer.resumable else math.inf
    try:
        with progress_bar(trial or settings.method, progress, passing=bool(trial)) as show:
            show(trainer.spent, metrics[-1])
            while not _has_ended(trainer, metrics):
                _step(trainer, one_of_many=bool(trial))
                if _evaluation_due(trainer, len(metrics)):
                    metrics.append(trainer.measure())
                    folder.save_metrics(metrics)
                    if not math.isfinite(loss := metrics[-1]["train_loss"]):
                        raise DivergenceError(f"the training loss is {loss}")
                show(trainer.spent, metrics[-1])
                if (start := time.monotonic()) >= checkpoint_due or (_has_ended(trainer, metrics) and not folder.lean):
                    folder.save_checkpoint(trainer.state_dict(), metrics)
                    end = time.monotonic()
                    checkpoint_due = end + max(CHECKPOINT_SECONDS, CHECKPOINT_COST_RATIO * (end - start))
        # Judged at the end alone, because a run may recover from a spike.
        first, last = metrics[0]["train_loss"], metrics[-1]["train_loss"]
        if last - first > abs(first):
            raise DivergenceError(f"the training loss rose from {first:.5g} to {last:.5g}")
    except _DIVERGENCES as error:
        return folder.save_result(metrics, f"after {trainer.steps} steps, {error}")
    return folder.save_result(metrics, None)


def with_defaults(settings: Settings, problem: Problem) -> Settings:
    unlimited = all(getattr(settings, name) is None for name in BUDGETS)
    return replace(
        settings,
        epochs=DEFAULT_EPOCHS if unlimited else settings.epochs,
        batch_size=settings.batch_size or problem.batch_size,
        l2=problem.weight_decay if settings.l2 is None else settings.l2,
    )
