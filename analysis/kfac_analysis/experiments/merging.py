"""Gathers the trials that an experiment's shards ran in several folders."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import kfac_family as kf
from kfac_analysis.atomic import replacing
from kfac_analysis.errors import DamageError, InputError
from kfac_analysis.experiments.folder import PLAN, ExperimentFolder
from kfac_analysis.experiments.trials import TRIALS, holding, read_trial, set_aside
from kfac_analysis.training.description import other_defaults, read_description
from kfac_analysis.training.folder import LOCK, RESULT, SETTINGS


def merge_experiments(out: str | Path, *shards: str | Path) -> Path:
    """Copy the finished trials of one experiment's shards into `out`, which may be one of them.

    The shards are left as they are, and so is any trial that `out` has finished, unless it is damaged. Trials
    of different versions of the defaults are not mixed: today's are taken, or else the newest.
    """
    out = Path(out).expanduser()
    folders = [ExperimentFolder.open(path) for path in (*shards, *([out] if (out / PLAN).exists() else []))]
    if not shards:
        raise InputError("Name at least one folder to merge.")
    for folder in folders:
        if folder.plan != folders[0].plan:
            raise InputError(
                f"{folder.path} and {folders[0].path} hold different experiments. "
                "Run every shard from the same file, with the same --device."
            )
    ExperimentFolder(out, folders[0].plan).create()
    trials = [result.parent for folder in folders for result in sorted(folder.path.glob(f"{TRIALS}/*/{RESULT}"))]
    trials = _of_one_version(trials, out)
    damages = {trial: _damage(trial) for trial in trials}
    for trial in (trial for trial, damage in damages.items() if not damage):
        copy = out / TRIALS / trial.name
        if damage := _damage(copy):
            with holding(copy):
                set_aside(copy, damage)
        if not (copy / RESULT).exists():
            _copy(trial, copy)
    for trial in (trial for trial, damage in damages.items() if damage and not trial.is_relative_to(out)):
        print(damages[trial], file=sys.stderr, flush=True)
        # Without it the search would seem not to have ended, and its seeds would be missing from the report.
        if not (copy := out / TRIALS / trial.name).exists():
            _copy(trial, copy)
    return out


def _of_one_version(trials: list[Path], out: Path) -> list[Path]:
    """Leave out the trials that have other defaults than the rest, and set aside those in `out`, ended or not."""
    own = sorted(out.glob(f"{TRIALS}/*"))
    versions = {trial: version for trial in (*trials, *own) if (version := _defaults_of(trial))}
    ended = {versions[trial] for trial in trials if trial in versions}
    if not ended:
        return trials
    wanted = kf.DEFAULTS_VERSION if kf.DEFAULTS_VERSION in ended else max(ended)
    stale = {trial: other_defaults(version, wanted) for trial, version in versions.items() if version != wanted}
    for trial, why in stale.items():
        if trial in own:
            with holding(trial):
                set_aside(trial, f"{trial} {why}.")
        elif not trial.resolve().is_relative_to(out.resolve()):
            print(f"{trial} {why}. It is left out.", file=sys.stderr, flush=True)
    return [trial for trial in trials if trial not in stale]


def _defaults_of(trial: Path) -> int | None:
    with suppress(DamageError):
        return read_description(trial / SETTINGS).defaults
    return None


def _damage(trial: Path) -> DamageError | None:
    try:
        read_trial(trial)
    except DamageError as error:
        return error
    return None


def _copy(trial: Path, copy: Path) -> None:
    try:
        shutil.copytree(trial, copy, ignore=shutil.ignore_patterns(RESULT, LOCK), dirs_exist_ok=True)
        with replacing(copy / RESULT) as partial:  # Last and whole, since it says that the trial has ended.
            shutil.copyfile(trial / RESULT, partial)
    except OSError as error:
        print(f"{trial} could not be copied ({error}).", file=sys.stderr, flush=True)
